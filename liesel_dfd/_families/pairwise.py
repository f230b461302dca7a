"""Networks on finite spaces: Ising, ordinal and Potts models."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np

from .._energy import Inputs, Layout
from .._spaces import AnyArray, Binary, Categorical, Labels, Ordinal, Space
from .base import Accepts, Family, by_site, level_change, stack_groups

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
        """The two sites of each coupling, of shape (couplings, 2)."""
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
        names = labels.names
        if name == self.coupling_name and len(shape) == 1:
            return [[f"{names[g]}-{names[h]}" for g, h in self.pairs(len(names))]]
        return super().input_labels(name, shape, labels)


@dataclass(frozen=True, eq=False)
class Ising(Network):
    r"""The Ising model on y in {0, 1}.

    .. math:: \log q(y) = \sum_g h_g y_g + \sum_{g<h} J_{gh} y_g y_h

    Inputs: ``field`` h, of shape (sites,), or (rows, sites) for a field that depends on
    covariates; and ``coupling`` J, a symmetric matrix (its diagonal is not read), a vector in
    ``np.triu_indices(sites, 1)`` order, or one number. Without ``coupling`` the sites are
    independent.

    A coupling is the log odds ratio of a pair given all other sites, the scale of IsingFit.
    Physics texts use spins s = 2y - 1, where couplings are a quarter as large: see `to_spins`.

    Parameters
    ----------
    edges
        Pairs of column positions. With it, ``coupling`` has one entry for each edge.

    Examples
    --------
    >>> float(dfd.Ising().log_q(jnp.array([1, 1, 0]), field=jnp.ones(3), coupling=0.5))
    2.5
    """

    @property
    def space(self) -> Space:
        return Binary()

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        sites = self.vector_size(site_shape)
        return {
            "field": Accepts([(sites,), ()], [(sites,), (1,)]),
            "coupling": self.accepts_coupling(sites)._replace(required=False),
        }

    def log_q(self, y: jax.Array, field: AnyArray, coupling: AnyArray = 0.0) -> jax.Array:
        return jnp.sum(field * y) + self.pair_sum(y, coupling)

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        log_odds = by_site("field", inputs, layout, blocks)
        if "coupling" in inputs:
            log_odds = log_odds + self.pull(y, inputs["coupling"], blocks)
        return shift * log_odds

    def to_spins(self, field: AnyArray, coupling: AnyArray) -> tuple[np.ndarray, np.ndarray]:
        """The field and coupling of the same model on spins ±1.

        `coupling` is in vector form. Both may have leading axes, such as chain and draw.
        """
        totals = self._site_totals(field, coupling)
        return np.asarray(field) / 2 + totals / 4, np.asarray(coupling) / 4

    def from_spins(self, field: AnyArray, coupling: AnyArray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `to_spins`."""
        totals = self._site_totals(field, coupling)
        return 2 * np.asarray(field) - 2 * totals, 4 * np.asarray(coupling)

    def _site_totals(self, field: AnyArray, coupling: AnyArray) -> np.ndarray:
        pairs = self.pairs(np.shape(field)[-1])
        totals = np.zeros(np.shape(field))
        if np.shape(coupling) != (*totals.shape[:-1], len(pairs)):
            raise ValueError(
                f"For a field of shape {totals.shape}, give the coupling as a vector of shape "
                f"{(*totals.shape[:-1], len(pairs))}; got {np.shape(coupling)}."
            )
        for end in pairs.T:
            np.add.at(totals, (..., end), np.asarray(coupling))
        return totals


def _level_labels(labels: Labels, count: int, first: int) -> list[str]:
    shared = set(labels.levels or ())
    levels = shared.pop() if len(shared) == 1 else ()
    return [str(levels[k]) if k < len(levels) else f"level {k}" for k in range(first, count)]


@dataclass(frozen=True, eq=False)
class OrdinalMRF(Network):
    r"""A network of ordinal items, with y_g in 0 to K_g - 1.

    .. math:: \log q(y) = \sum_g \mu_{g, y_g} + \sum_{g<h} J_{gh} y_g y_h, \quad \mu_{g,0} = 0

    Inputs: ``thresholds`` μ, of shape (sites, K - 1) for the largest K, or with a first axis
    of rows; entries past an item's own K are not read. ``coupling`` J is as in `Ising`.

    A coupling is the log odds ratio of adjacent levels of two items given the rest. Software
    that sums over ordered pairs g ≠ h reports half of it.

    Parameters
    ----------
    K
        The number of levels: one number, or one for each item.
    edges
        As in `Ising`.
    """

    K: int | Sequence[int]

    @property
    def space(self) -> Space:
        return Ordinal(self.K)

    def on(self, space: Space) -> Any:
        same = isinstance(space, Ordinal) and set(np.ravel(space.K)) == {*np.ravel(self.K)}
        return self if same and len({*np.ravel(self.K)}) == 1 else super().on(space)

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        shape = (self.vector_size(site_shape), int(np.max(self.space.highest or 0)))
        return {
            "thresholds": Accepts([shape], [shape]),
            "coupling": self.accepts_coupling(shape[0]),
        }

    def log_q(self, y: jax.Array, thresholds: AnyArray, coupling: AnyArray) -> jax.Array:
        own = jnp.pad(thresholds, ((0, 0), (1, 0)))[jnp.arange(y.size), y.astype(int)]
        return own.sum() + self.pair_sum(y, coupling)

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        thresholds = by_site("thresholds", inputs, layout, blocks, trailing=1)
        thresholds = jnp.pad(thresholds, ((1, 0), (0, 0), (0, 0)))
        pull = self.pull(y, inputs["coupling"], blocks)
        return level_change(thresholds, y[blocks], shift) + shift * pull

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        if name == "thresholds" and len(shape) == 2:
            return [list(labels.names), _level_labels(labels, shape[1] + 1, first=1)]
        return super().input_labels(name, shape, labels)


@dataclass(frozen=True, eq=False)
class Potts(Network):
    r"""A network of labels 0 to K-1 that have no order.

    .. math:: \log q(y) = \sum_g h_{g, y_g} + \sum_{g<h} J_{gh} [y_g = y_h]

    Inputs: ``field`` h, of shape (sites, K), (K,) or (rows, sites, K); ``coupling`` J as in
    `Ising`. No label is a reference, so renaming the labels only permutes the field. The data
    tell differences within a row of h: subtract a column to get log odds against that label.
    With K = 2, J is twice the coupling of spins ±1.

    Parameters
    ----------
    K
        The number of labels.
    edges
        As in `Ising`.
    """

    K: int

    @property
    def space(self) -> Space:
        return Categorical(self.K)

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        shape = (self.vector_size(site_shape), self.K)
        return {
            "field": Accepts([shape, shape[1:]], [shape]),
            "coupling": self.accepts_coupling(shape[0]),
        }

    def log_q(self, y: jax.Array, field: AnyArray, coupling: AnyArray) -> jax.Array:
        own = jnp.sum(field * jax.nn.one_hot(y.astype(int), self.K))
        return own + self.pair_sum(y, coupling, jnp.equal)

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        holds = (y == jnp.arange(self.K, dtype=y.dtype)[:, None, None]).astype(y.dtype)
        pull = self.pull(holds, inputs["coupling"], blocks)
        field = by_site("field", inputs, layout, blocks, trailing=1)
        return level_change(field + pull, y[blocks], shift)

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        if name == "field" and len(shape) <= 2:
            return [list(labels.names), _level_labels(labels, self.K, first=0)][-len(shape) :]
        return super().input_labels(name, shape, labels)
