"""How a calibration acts on a graph, and notices changes to it. Saved models name these classes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import liesel.model as lsl
import numpy as np

from .._core.correction import Correction
from .._core.energy import Inputs
from .._jax.arrays import flatten, is_traced, unflatten
from .graph import distribution_at, evaluate, fixed_sources, is_sampled, key_of, upstream
from .spike import is_selected


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Unchanged:
    """In the state of a `WatchNode`, in place of None."""


class WatchNode(lsl.Node):
    """Tells whether covariates and other fixed inputs are still those of the calibration."""

    named: Mapping[str, Any] = {}
    """The variables under the names that the calibration knows them by."""
    priors_of: tuple[str, ...] = ()
    """The variables whose priors, at any level, the calibration has read."""
    prior_probe: Mapping[str, Any] = {}
    probed_priors: Mapping[str, np.ndarray] | None = None
    """Each prior's log density at `prior_probe`, if the calibration depends on the priors."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(_name=name)
        self.owner = owner

    def remember(self, priors_of: Iterable[str]) -> None:
        """Take note of the graph on which the owner's correction was found."""
        probe, above = self.owner.correction.probe, _above(self.owner.kwinputs.values())
        self.named = {key_of(node): node.var or node for node in above}
        self.priors_of, self.prior_probe, self.probed_priors = tuple(priors_of), {}, None
        if self.priors_of:
            # A parameter without a prior may yet be moved, by a kernel of the user's.
            moving = {n.var.name for n in above if n.var and (n.var.parameter or is_sampled(n.var))}
            self.prior_probe = {k: self.named[k].value for k in {*moving, *self._priors()}} | probe
            self.probed_priors = self._log_priors()

    def _priors(self) -> dict[str, lsl.Dist]:
        above = upstream(self.owner.kwinputs.values())
        return _priors(_above(node for node in above if key_of(node) in self.priors_of))

    def all_input_nodes(self) -> tuple[lsl.Node, ...]:
        self._follow_new_names()
        inputs = self.owner.kwinputs.values()
        sources = fixed_sources(inputs, self.owner.correction.probe)
        if self.probed_priors is not None:
            for dist in self._priors().values():
                sources += fixed_sources([*dist.inputs, *dist.kwinputs.values()], self.prior_probe)
        return tuple(dict.fromkeys(sources))

    def _follow_new_names(self) -> None:
        new = {old: item.name for old, item in self.named.items() if item.name != old}
        present = {node.var or node for node in _above(self.owner.kwinputs.values())} if new else ()
        if not (new := {old: name for old, name in new.items() if self.named[old] in present}):
            return

        def renamed(values: Any) -> Any:
            return values and {new.get(name, name): value for name, value in values.items()}

        correction = self.owner.correction
        fields = {k: v for k, v in vars(correction).items() if isinstance(v, dict)}
        del fields["probed_inputs"]
        self.owner.correction = replace(correction, **{k: renamed(v) for k, v in fields.items()})
        self.named, self.prior_probe = renamed(self.named), renamed(self.prior_probe)
        self.probed_priors = renamed(self.probed_priors)
        self.priors_of = tuple(new.get(name, name) for name in self.priors_of)

    def update(self) -> "WatchNode":
        self.state = lsl.NodeState(_Unchanged() if self._unchanged() else None, False)
        return self

    def _unchanged(self) -> bool:
        correction = self.owner.correction
        if is_traced([node.value for node in self.all_input_nodes()]):
            return False
        with jax.core.eval_context():
            now = evaluate(self.owner.kwinputs, correction.probe, recompute=True)
            priors = None if self.probed_priors is None else self._log_priors()
        return _alike(now, correction.probed_inputs) and _alike(priors, self.probed_priors)

    def _log_priors(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, dist in self._priors().items():
            if name not in self.prior_probe:
                return {name: None}
            prior = distribution_at(dist, self.prior_probe, recompute=True)
            prior = prior if key_of(dist) == name else prior.distribution
            found[name] = np.asarray(prior.log_prob(self.prior_probe[name]))
        return found


def _alike(now: Mapping[str, Any] | None, then: Mapping[str, np.ndarray] | None) -> bool:
    now, then = now or {}, then or {}
    return now.keys() == then.keys() and all(
        np.shape(now[name]) == value.shape
        and np.allclose(now[name], value, rtol=1e-5, atol=1e-6, equal_nan=True)
        for name, value in then.items()
    )


def _above(nodes: Iterable[lsl.Node]) -> list[lsl.Node]:
    """All that the nodes are calculated from, with their priors and what those depend on."""
    above = upstream(nodes)
    while new := {n.var.dist_node for n in above if n.var and n.var.dist_node} - set(above):
        above = upstream([*above, *new])
    return above


def _priors(nodes: list[lsl.Node]) -> dict[str, lsl.Dist]:
    """By variable. A transformed one keeps its name, so that a transform is no new prior."""
    variables = {node.var for node in nodes if node.var and not node.var.observed}
    originals = {
        var.bijected_var: var
        for var in variables
        if var.has_bijected_var and not is_selected(var.bijected_var)
    }
    priors = {originals.get(var, var).name: var.dist_node for var in variables if var.dist_node}
    return dict(sorted(priors.items()))


def stretched_position(
    correction: Correction | None, inputs: Mapping[str, lsl.Node], position: Inputs
) -> Inputs:
    """The position at which a loss with these input nodes is evaluated."""
    if correction is None or correction.shapes is None or correction.stretch is None:
        return position
    shapes = correction.shapes
    above = {key_of(node): node for node in upstream(inputs.values(), shapes)}
    values = evaluate({name: above[name] for name in shapes}, position)
    moved = unflatten(correction.stretch(flatten(values, shapes)), shapes)
    return {**position, **{k: v.astype(values[k].dtype) for k, v in moved.items()}}
