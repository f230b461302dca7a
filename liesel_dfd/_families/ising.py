"""Networks of binary items."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import Inputs, Layout
from .._core.spaces import Binary
from .._jax.arrays import AnyArray
from .base import Accepts, Prior, by_site
from .network import Network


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

    kind: ClassVar[str] = "binary"
    space = Binary()

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        sites = self.vector_size(site_shape)
        return {
            "field": Accepts([(sites,), ()], [(sites,), (1,)]),
            "coupling": self.accepts_coupling(sites)._replace(required=False),
        }

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        return {"field": Prior(y.shape[1:], 5.0), "coupling": self.coupling_prior(y, 1.0)}

    def independent(self, inputs: Collection[str]) -> bool:
        return "coupling" not in inputs

    def log_q(self, y: jax.Array, field: AnyArray, coupling: AnyArray = 0.0) -> jax.Array:
        return jnp.sum(field * y) + self.pair_sum(y, coupling)

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        log_odds = by_site("field", inputs, layout, blocks)
        if "coupling" in inputs:
            log_odds = log_odds + self.pull(y, inputs["coupling"], blocks)
        return shift * log_odds

    def draw(self, key: jax.Array, inputs: Inputs, layout: Layout, rows: int) -> jax.Array | None:
        """From a table of all states, with half of the sites on each axis."""
        sites = layout.sites
        # Listing a state costs about a fiftieth of drawing a cell by Gibbs sampling.
        affordable = min(max(2**18, 50 * rows * sites), 2**22)
        if layout.per_row or not 2**12 < 2**sites <= affordable:
            return None
        bits = np.arange(sites)[:, None]
        size = 2 ** (sites // 2)
        low, high = ((n >> bits & 1) * 1.0 for n in (np.arange(size), np.arange(0, 2**sites, size)))
        field, coupling = jnp.reshape(inputs["field"], (-1, 1)), inputs.get("coupling", 0.0)
        pulls = [self.pull(jnp.asarray(half), coupling, slice(None)) for half in (low, high)]
        log_q = jnp.sum(low * (field + pulls[0] / 2), 0)[:, None] + low.T @ pulls[1]
        log_q += jnp.sum(high * (field + pulls[1] / 2), 0)
        first, second = _cells(key, jnp.exp(log_q - log_q.max()), rows)
        return ((first + size * second) >> bits & 1).astype(log_q.dtype)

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


def _cells(key: jax.Array, weights: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The rows and columns of cells drawn by weight: a column, then by bisection a row in it."""
    column_key, key = jax.random.split(key)
    totals, running = jax.lax.scan(lambda s, w: (s + w,) * 2, jnp.zeros_like(weights[0]), weights)
    column = jax.random.choice(column_key, len(totals), (count,), p=totals)
    level = (1 - jax.random.uniform(key, (count,))) * totals[column]

    def halve(depth: Any, row: jax.Array) -> jax.Array:
        step = len(weights) >> (depth + 1)
        return row + step * (running[row + step - 1, column] < level)

    depths = len(weights).bit_length() - 1
    return jax.lax.fori_loop(0, depths, halve, jnp.zeros_like(column)), column
