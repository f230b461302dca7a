"""Find the variables that identify a loss: the narrowest part of the graph above it.

For alpha = mu + sigma z that is alpha, and for rates X beta it is beta.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import liesel.model as lsl
import networkx as nx
import numpy as np

from .._jax.arrays import unflatten
from .._model.graph import is_sampled, key_of, upstream
from .._model.labels import entry_labels, variable_labels
from .._model.nodes import LossNode
from .._model.supports import range_of, require_float_start


@dataclass(frozen=True, eq=False)
class Cut:
    """Variables through which all that is estimated reaches the loss, as one flat vector."""

    shapes: dict[str, tuple[int, ...]]
    start: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    held: dict[str, Any]
    """Discrete variables among them, which keep their current values."""
    dtypes: dict[str, Any]
    labels: dict[str, list[list[str]]]

    def position(self, flat: Any) -> dict[str, Any]:
        return unflatten(flat, self.shapes)

    def nudged(self, x: np.ndarray, share: float = 0.01) -> np.ndarray:
        """A position near x and within the bounds, at which no entry is zero."""
        step = np.random.default_rng(0).uniform(share, 2 * share, len(x))
        step = np.minimum(step * np.where(x == 0, 1, np.abs(x)), (self.upper - self.lower) / 2)
        return np.where(x + step < self.upper, x + step, x - step)

    def names(self) -> list[str]:
        """A name for each entry of the flat vector."""
        return [
            f"{name}[{entry}]" if shape else name
            for name, shape in self.shapes.items()
            for entry in entry_labels(shape, self.labels.get(name))
        ]


def find_cut(nodes: Sequence[LossNode], is_free: Callable[[lsl.Var], bool]) -> Cut:
    """The smallest set of variables that separates the free parameters from the nodes' inputs.

    Of equally small sets it is the one nearest to the parameters, on the user's own scale.
    """
    inputs = [node for loss in nodes for node in loss.energy_inputs.values()]
    variables = {node.var.name: node.var for node in upstream(inputs) if node.var}
    sources = {name: var for name, var in variables.items() if is_free(var)}
    for var in sources.values():
        require_float_start(var)
    for name, var in variables.items():
        latent = var.bijected_var if var.has_bijected_var else None
        if latent and latent.name in sources and np.shape(latent.value) == np.shape(var.value):
            sources[name] = var
        # A calculated variable that states its range stands in for its parameters.
        if "range" in var.info and any(key_of(n) in sources for n in upstream([var.value_node])):
            sources[name] = var
    above = upstream(inputs, stop=sources)
    values = {key_of(node): node.value for node in above}
    chosen = _narrowest(above, [key_of(node) for node in inputs], sources, values)
    moving = [name for name in chosen if _is_continuous(values[name])]
    ends = [range_of(sources.get(name), values[name]) for name in moving]

    def flat(arrays: list) -> np.ndarray:
        return np.concatenate([np.zeros(0), *map(np.ravel, arrays)], dtype=float)

    return Cut(
        {name: np.shape(values[name]) for name in moving},
        flat([np.asarray(values[name]) for name in moving]),
        flat([low for low, _ in ends]),
        flat([high for _, high in ends]),
        {name: values[name] for name in chosen if name not in moving},
        {name: jnp.result_type(values[name]) for name in moving},
        variable_labels(nodes),
    )


def sampled_cut(node: LossNode) -> Cut:
    """The cut of what MCMC will move; or of all parameters, if none has a prior or kernel yet."""
    cut = find_cut([node], is_sampled)
    if not cut.shapes and not cut.held:
        cut = find_cut([node], lambda var: var.parameter and var.strong)
    if not cut.shapes and not cut.held:
        raise ValueError(
            f"No parameter feeds {node.title}. Make its inputs with lsl.Var.new_param."
        )
    return cut


def _is_continuous(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)


def _narrowest(
    nodes: list[lsl.Node], sinks: list[str], sources: dict[str, lsl.Var], values: dict[str, Any]
) -> list[str]:
    graph = nx.DiGraph()
    graph.add_nodes_from(values)
    for node in nodes:
        if key_of(node) not in sources:
            parents = {key_of(parent) for parent in node.all_input_nodes()} - {key_of(node)}
            graph.add_edges_from((parent, key_of(node)) for parent in parents)
    flow = nx.DiGraph()
    flow.add_nodes_from(["source", "sink"])
    for depth, generation in enumerate(nx.topological_generations(graph)):
        for key in generation:
            size = np.size(values[key]) if _is_continuous(values[key]) else 10**9
            flow.add_edge((key, "in"), (key, "out"), capacity=int(size) * 10**6 + depth)
    flow.add_edges_from(((a, "out"), (b, "in")) for a, b in graph.edges)
    flow.add_edges_from(("source", (key, "in")) for key in sources if key in values)
    flow.add_edges_from(((key, "out"), "sink") for key in sinks)
    _, (near, far) = nx.minimum_cut(flow, "source", "sink")
    moved = nx.descendants(flow, "source")
    return sorted(k for k in values if (k, "in") in near & moved and (k, "out") in far)
