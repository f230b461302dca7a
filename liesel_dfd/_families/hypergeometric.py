"""Fisher's noncentral hypergeometric distribution."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from .._core.energy import Inputs, Layout
from .._core.spaces import MAX_COUNT, FixedTotal, Labels
from .._jax.arrays import AnyArray
from .base import Accepts, Family, Prior, log_factorial_ratio


@dataclass(frozen=True, eq=False)
class NoncentralHypergeometric(Family):
    r"""Fisher's noncentral hypergeometric distribution: group counts given their total.

    .. math:: \log q(y) = \sum_g \log\binom{m_g}{y_g} + \sum_{g < G} \theta_g y_g

    A row of the data holds the number of cases in each of G groups, and keeps its own total.
    For a 2 x 2 table it is the first line, such as (men admitted, women admitted).

    Inputs: ``sizes`` m, the groups' sizes, of shape (G,) or (rows, G); 1 gives binary rows with
    a fixed number of ones. ``log_odds`` θ compares each group with the last, so it has shape
    (G - 1,) or (rows, G - 1). With two groups it may be one number, or one for each table.

    exp(θ) is the conditional odds ratio of R's ``fisher.test``, and the ``odds`` of
    ``scipy.stats.nchypergeom_fisher``. With two groups `Pseudolikelihood` is the exact
    likelihood; the neighbour losses weigh large and small tables alike.
    """

    space = FixedTotal()

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        groups = self.vector_size(site_shape)
        odds: list[tuple[int, ...]] = [(groups - 1,), ()] if groups == 2 else [(groups - 1,)]
        return {
            "log_odds": Accepts(odds, odds),
            "sizes": Accepts([(groups,), ()], [(groups,)]),
        }

    def check(self, y: np.ndarray, inputs: Inputs) -> None:
        if "sizes" not in inputs:
            return
        sizes = np.broadcast_to(np.asarray(inputs["sizes"]), y.shape)
        wrong = ~((y <= sizes) & (sizes <= MAX_COUNT) & (sizes == np.round(sizes)))
        if wrong.any():
            row, group = np.argwhere(wrong)[0]
            raise ValueError(
                f"Row {row} has {y[row, group]} cases in group {group}, whose size is given as "
                f"{sizes[row, group]:,.9g}. `sizes` must hold whole numbers up to {MAX_COUNT:,} "
                "that count cases and non-cases together."
            )

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        return {"log_odds": Prior(() if y.shape[1] == 2 else (y.shape[1] - 1,), 2.5)}

    def log_q(self, y: jax.Array, log_odds: AnyArray, sizes: AnyArray) -> jax.Array:
        ways = gammaln(sizes + 1.0) - gammaln(y + 1.0) - gammaln(sizes - y + 1.0)
        return jnp.sum(ways) + jnp.sum(log_odds * y[:-1])

    def _pairs(self, y: AnyArray, blocks: AnyArray) -> jax.Array:
        return jnp.asarray(self.space.block_sites(len(y)))[blocks].T

    def capacity(self, y: jax.Array, inputs: Inputs) -> jax.Array:
        return jnp.broadcast_to(jnp.asarray(inputs["sizes"], y.dtype), y.shape[::-1]).T

    def allows(self, y: AnyArray, shift: AnyArray, blocks: AnyArray, inputs: Inputs) -> AnyArray:
        first, second = self._pairs(y, blocks)
        room = self.capacity(y, inputs) - y
        return (shift <= room[first]) & (-shift <= room[second])

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        room = self.capacity(y, inputs) - y
        log_odds = jnp.pad(jnp.reshape(inputs["log_odds"], (-1, len(y) - 1)).T, ((0, 1), (0, 0)))

        def gain(group: jax.Array, by: jax.Array) -> jax.Array:
            cases = log_factorial_ratio(y[group], by, layout)
            others = log_factorial_ratio(room[group], -by, layout)
            return -(cases + others)

        first, second = self._pairs(y, blocks)
        ways = gain(first, shift) + gain(second, -shift)
        return ways + shift * (log_odds[first] - log_odds[second])

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        *groups, last = labels.names
        return [[f"{g} vs {last}" for g in groups]] if shape == (len(groups),) else []
