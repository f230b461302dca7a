"""Networks of binary items."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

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
