"""The draws that reports show: checked against the model, labelled, and calculated if need be."""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
import liesel.model as lsl
import numpy as np

from .._core.grouped import BY_GROUP, aligned
from .._core.mixed_space import Mixed
from .._jax.memory import require_memory
from .._jax.program import compiled
from .._model.differences import differences_in, shared_inputs
from .._model.graph import evaluate, is_sampled, key_of, upstream
from .._model.labels import site_labels, variable_labels
from .._model.nodes import LossNode, loss_node_of, loss_nodes
from .draws import posterior_of

_VALUES_PER_BATCH = 2**20


class Posterior:
    """A model and its draws, each of shape (chain, draw, *the variable's shape)."""

    def __init__(self, target: lsl.Var | lsl.Model, results: Any) -> None:
        model: Any = loss_node_of(target).model if isinstance(target, lsl.Var) else target
        self.nodes = loss_nodes(model)
        self.model: lsl.Model = model
        given = posterior_of(results, model)
        self.draws = {name: given[name] for name in given if name in self.model.vars}
        if not self.draws:
            raise ValueError(
                f"None of the samples {sorted(given)} is a variable of the model, whose parameters "
                f"are {sorted(self.model.parameters)}. Are they from this model?"
            )
        self.leading = next(iter(self.draws.values())).shape[:2]
        for name, value in self.draws.items():
            own = np.shape(self.model.vars[name].value)
            if value.ndim < 2 or value.shape != (*self.leading, *own) or not all(self.leading):
                raise ValueError(
                    f"The draws of {name!r} have shape {value.shape}, but the variable has shape "
                    f"{own}. All must have the same two axes (chain, draw) before their own."
                )

    def sources(self, node: lsl.Node) -> list[str]:
        """The drawn variables from which a node is calculated."""
        return sorted({key_of(n) for n in upstream([node], self.draws)} & self.draws.keys())

    def missing(self, nodes: Iterable[lsl.Node]) -> list[str]:
        """The sampled variables that the nodes need and the draws lack."""
        above = {n.var for n in upstream(nodes, self.draws) if n.var}
        lacking = [var for var in above if is_sampled(var) and var.name not in self.draws]
        # Where others have a kernel, a parameter without one stayed at its value.
        if any(var.inference is not None for var in self.model.vars.values()):
            lacking = [var for var in lacking if var.inference is not None]
        return sorted(var.name for var in lacking)

    def require(self, nodes: Iterable[lsl.Node], what: str) -> None:
        if missing := self.missing(nodes):
            raise ValueError(
                f"{what} needs draws of {missing}, but the results hold only {sorted(self.draws)}. "
                "Keep them when sampling, or add them to the dict."
            )

    def values(self, node: lsl.Node, name: str) -> np.ndarray:
        """A node's value at each draw."""
        if key_of(node) in self.draws:
            return self.draws[key_of(node)]
        self.require([node], repr(name))
        flat = {k: self.draws[k].reshape(-1, *self.draws[k].shape[2:]) for k in self.sources(node)}
        if not flat:
            raise ValueError(f"{name!r} is fixed: none of the draws {sorted(self.draws)} moves it.")
        require_memory(
            16.0 * np.prod(self.leading) * np.size(node.value),
            f"Calculating {name!r} at every draw",
            "Pass fewer draws.",
        )
        # Batches of one size, so that longer chains need no new compilation.
        count = int(np.prod(self.leading))
        size = int(np.clip(_VALUES_PER_BATCH // max(np.size(node.value), 1), 1, 256))
        batches = [
            {k: v.take(range(start, start + size), 0, mode="clip") for k, v in flat.items()}
            for start in range(0, count, size)
        ]
        at = jax.vmap(lambda one: evaluate({name: node}, one)[name])
        values = np.concatenate(list(map(compiled(at, batches[0], quick=True), batches)))[:count]
        return values.reshape(*self.leading, *values.shape[1:])

    def input_draws(
        self, node: LossNode, name: str, group: int | None = None, or_fixed: bool = False
    ) -> np.ndarray:
        """An input at each draw: in the group of this code, or else what the groups share."""
        inputs = node.energy_inputs
        if group is None or name + BY_GROUP not in inputs:
            read = self.values_or_fixed if or_fixed else self.values
            return read(shared_inputs(inputs)[name], name)
        own = self.values_or_fixed(inputs[name + BY_GROUP], name)[:, :, group]
        if name not in inputs:
            return own
        shared = self.values_or_fixed(inputs[name], name)
        parts = (
            aligned(v.reshape(-1, *v.shape[2:]), max(own.ndim, shared.ndim) - 2)
            for v in (shared, own)
        )
        total = np.add(*parts)
        return total.reshape(*self.leading, *total.shape[1:])

    def values_or_fixed(self, node: lsl.Node, name: str) -> np.ndarray:
        self.require([node], repr(name))
        if self.sources(node):
            return self.values(node, name)
        return np.broadcast_to(node.value, (*self.leading, *np.shape(node.value)))

    def variables(self, names: str | Iterable[str] | None) -> dict[str, np.ndarray]:
        """The draws of the named variables, or of those that a reader cares about."""
        names = self._shown() if names is None else [names] if isinstance(names, str) else [*names]
        if not names or not all(isinstance(n, str) and n in self.model.vars for n in names):
            known = sorted(name for name in self.model.vars if not name.startswith("_"))
            raise ValueError(f"`variables` must hold names from {known}, but got {names!r}.")
        found = {name: self.values(self.model.vars[name].value_node, name) for name in names}
        for node in (node for node in self.nodes if isinstance(node.energy.space, Mixed)):
            labels = self.labels()
            for key, name in itertools.product(("field", "coupling"), found.keys() & labels.keys()):
                # Slopes, intercepts and differences have the labels of their input.
                own = node.family.input_labels(key, found[name].shape[-1:], site_labels(node))
                if labels[name][-1:] == own:
                    found[name] = node.family.identified(key, found[name])
        return found

    def labels(self) -> dict[str, list[list[str]]]:
        """By variable name, a label for each position along each axis, where there are any."""
        own = {k: var.info["labels"] for k, var in self.model.vars.items() if "labels" in var.info}
        labels = variable_labels(self.nodes) | own
        return {
            name: [list(map(str, axis)) for axis in axes]
            for name, axes in labels.items()
            if tuple(map(len, axes)) == np.shape(self.model.vars[name].value)
        }

    def _shown(self) -> list[str]:
        variables = self.model.vars
        wholes = {
            key_of(var.value_node.inputs[part]): var.name
            for var in variables.values()
            for part in getattr(getattr(var.value_node, "function", None), "parts", ())
        } | {var.bijected_var.name: k for k, var in variables.items() if var.has_bijected_var}
        # The data do not tell the mean of the entries of several groups, only their departures.
        wholes |= {
            key_of(part.effect): key_of(part.departures)
            for node in self.nodes
            for part in differences_in(node.energy_inputs).values()
            if part.departures.var is not None
        }
        effects = {var.name for node in self.nodes for var in self._effects(node)}
        nodes = {k: variables[k].value_node for k in {*self.draws, *wholes.values(), *effects}}
        names = {k for k, node in nodes.items() if self.sources(node) and not self.missing([node])}
        return sorted(name for name in names if wholes.get(name) not in names)

    def _effects(self, node: LossNode) -> Iterable[lsl.Var]:
        """The named steps from the parameters to a loss that neither run over rows nor add size."""
        seen = node.observations
        per_row = node.own_layout().per_row
        for name, source in node.energy_inputs.items():
            for var in {n.var for n in upstream([source]) if n.var and n.var.weak}:
                above = {n.var for n in upstream([var.value_node]) if n.var}
                by_row = name in per_row and np.shape(var.value)[:1] == seen.shape[:1]
                if by_row or var.name.startswith("_") or any(v.observed for v in above):
                    continue
                if np.size(var.value) <= sum(np.size(v.value) for v in above if v.parameter):
                    yield var


def tails(level: float) -> list[float]:
    """The probabilities at the ends of a central interval."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, such as 0.95; got {level!r}.")
    return [(1 - level) / 2, (1 + level) / 2]
