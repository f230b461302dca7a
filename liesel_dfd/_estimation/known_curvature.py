"""The curvature that calibration or the basin check found, kept for the start of sampling.

It stays with the data and is not saved. Whoever reads it checks that it still fits.
"""

import liesel.model as lsl
import numpy as np

from .._jax.arrays import unflatten
from .._model.nodes import LossNode, loss_nodes

type Shapes = dict[str, tuple[int, ...]]


def keep_curvature(node: LossNode, shapes: Shapes, matrix: np.ndarray) -> None:
    """Note the Hessian of the node's loss in these variables, at a temperature of 1."""
    node.observations.derived["curvature"] = shapes, matrix.astype(np.float32)


def with_curvature(model: lsl.Model, shapes: Shapes) -> list[LossNode]:
    """The nodes whose curvature is known in some of these variables."""
    nodes = [node for node in loss_nodes(model) if "curvature" in node.observations.derived]
    return [n for n in nodes if n.observations.derived["curvature"][0].items() & shapes.items()]


def known_curvature(nodes: list[LossNode], shapes: Shapes) -> np.ndarray:
    """The Hessian of the tempered losses in these variables; zero where it is not known."""
    size = sum(int(np.prod(shape)) for shape in shapes.values())
    total, places = np.zeros((size, size)), unflatten(np.arange(size), shapes)
    for node in nodes:
        own, matrix = node.observations.derived["curvature"]
        sources, names = (
            unflatten(np.arange(len(matrix)), own),
            sorted(own.items() & shapes.items()),
        )
        to, of = (np.concatenate([p[k].ravel() for k, _ in names]) for p in (places, sources))
        total[np.ix_(to, to)] += float(node.temperature) * matrix[np.ix_(of, of)]
    return total
