"""What the networks share: one coupling for each pair of sites."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np

from .._core.energy import Inputs, Layout
from .._core.spaces import Labels
from .._jax.arrays import AnyArray
from .base import Accepts, Family, Prior, stack_groups

# Up to this many sites a matrix product beats a sum over the edges of a sparse graph.
_DENSE_SITES = 400


@dataclass(frozen=True, eq=False)
class Network(Family):
    """A family with one coupling for each pair of sites, or for each edge of a given graph."""

    edges: Any = field(default=None, kw_only=True)
    coupling_name: ClassVar[str] = "coupling"

    def __post_init__(self) -> None:
        if self.edges is None:
            return
        edges = np.asarray(list(self.edges))
        if edges.ndim != 2 or edges.shape[1] != 2 or edges.dtype.kind not in "iu":
            raise ValueError(
                "`edges` must list pairs of column positions, such as [(0, 1), (1, 2)]; got "
                f"{edges.dtype} values of shape {edges.shape}. For an adjacency matrix A, pass "
                "np.argwhere(np.triu(A, 1)); for names, map(frame.columns.get_indexer, pairs)."
            )
        unique = np.unique(np.sort(edges, axis=1), axis=0)
        if len(unique) < len(edges) or (edges[:, 0] == edges[:, 1]).any() or edges.min() < 0:
            raise ValueError(
                "`edges` must join two different sites, numbered from 0, and list each pair "
                f"once in either direction; got {edges[:8].tolist()}."
            )
        object.__setattr__(self, "edges", edges)

    def pairs(self, sites: int) -> np.ndarray:
        if self.edges is None:
            return np.stack(np.triu_indices(sites, 1), axis=1)
        if self.edges.max() >= sites:
            raise ValueError(
                f"`edges` names site {self.edges.max()}, but the data have {sites} sites, "
                f"numbered 0 to {sites - 1}."
            )
        return self.edges

    def accepts_coupling(self, sites: int) -> Accepts:
        shapes: list[tuple[int, ...]] = [(len(self.pairs(sites)),), ()]
        return Accepts(shapes if self.edges is not None else [*shapes, (sites, sites)])

    def coupling_prior(self, y: np.ndarray, scale: float) -> Prior:
        return Prior((len(self.pairs(y.shape[1])),), scale)

    def check(self, y: np.ndarray, inputs: Inputs) -> None:
        matrix = np.asarray(inputs.get(self.coupling_name, 0))
        if matrix.ndim == 2 and not np.allclose(matrix, matrix.T, atol=1e-6, equal_nan=True):
            g, h = np.unravel_index(np.abs(matrix - matrix.T).argmax(), matrix.shape)
            raise ValueError(
                f"`{self.coupling_name}` must be symmetric, but [{g}, {h}] is {matrix[g, h]:g} "
                f"and [{h}, {g}] is {matrix[h, g]:g}. Symmetrise it, or pass a vector in "
                "np.triu_indices(sites, 1) order."
            )

    def weights(self, coupling: AnyArray, sites: int) -> jax.Array:
        """The couplings as a vector in the order of `pairs`."""
        coupling, pairs = jnp.asarray(coupling), self.pairs(sites)
        if coupling.ndim == 2:
            return coupling[pairs[:, 0], pairs[:, 1]]
        return jnp.broadcast_to(coupling, len(pairs))

    def pull(self, y: jax.Array, coupling: AnyArray, blocks: AnyArray) -> jax.Array:
        """The sum over h of coupling[g, h] y[..., h, :], for each site g in `blocks`."""
        sites = y.shape[-2]
        weights, (first, second) = self.weights(coupling, sites), self.pairs(sites).T
        if self.edges is not None and sites > _DENSE_SITES:
            weights, total = weights[:, None], jnp.zeros_like(y)
            total = total.at[..., first, :].add(weights * y[..., second, :])
            return total.at[..., second, :].add(weights * y[..., first, :])[..., blocks, :]
        index = np.full((sites, sites), len(first), np.int32)
        index[first, second] = index[second, first] = np.arange(len(first))
        return jnp.append(weights, 0)[index][blocks] @ y

    def pair_sum(self, y: jax.Array, coupling: AnyArray, term: Any = jnp.multiply) -> jax.Array:
        """The sum over pairs of coupling x term(y_g, y_h), for one observation."""
        first, second = self.pairs(y.size).T
        return jnp.sum(self.weights(coupling, y.size) * term(y[first], y[second]))

    def colours(self, layout: Layout) -> np.ndarray:
        if self.edges is None:
            return super().colours(layout)
        graph = nx.empty_graph(layout.sites)
        graph.add_edges_from(self.edges.tolist())
        colour = nx.greedy_color(graph)
        return stack_groups(np.array([colour[site] for site in range(layout.sites)]))

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        if name == self.coupling_name and len(shape) == 1:
            return [self.edge_labels(labels)]
        return super().input_labels(name, shape, labels)

    def edge_labels(self, labels: Labels) -> list[str]:
        names = labels.names
        return [f"{names[g]}-{names[h]}" for g, h in self.pairs(len(names))]

    def edge_of(self, sites: int) -> np.ndarray:
        """For each entry of a vector of couplings, the number of its pair."""
        return np.arange(len(self.pairs(sites)))

    def signed(self, sites: int) -> np.ndarray:
        """Which pairs have one coupling, and not a block of them."""
        return np.ones(len(self.pairs(sites)), bool)

    def edge_values(self, coupling: np.ndarray, sites: int) -> np.ndarray:
        """From couplings along a last axis to one number for each pair, in the data's units."""
        return coupling


def level_labels(labels: Labels, count: int, first: int) -> list[str]:
    shared = set(labels.levels or ())
    levels = shared.pop() if len(shared) == 1 else ()
    return [str(levels[k]) if k < len(levels) else f"level {k}" for k in range(first, count)]
