"""Each site's distribution given all other sites, as a few numbers that can be averaged."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from .._jax.arrays import AnyArray
from .energy import ALL, Energy, Inputs, Layout
from .mixed_space import Mixed
from .spaces import along_moves


@dataclass(frozen=True, eq=False)
class Conditionals:
    """The probabilities of the values below `levels`, or the mean, at some sites.

    A continuous site has the mean of its z-score, and with `levels`, then that of its square.
    """

    energy: Energy
    layout: Layout
    sites: np.ndarray
    levels: int
    """On counts, the last one takes in all that are larger. With 0, the mean."""
    scores: np.ndarray | None = None
    """For the mean of finitely many values: the number that each stands for, (values, sites)."""

    @property
    def size(self) -> int:
        """About how many numbers one row takes to calculate."""
        return self.layout.sites * max(self.levels, 2 if self.scores is None else len(self.scores))

    def __call__(self, y: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        """The numbers (levels or 1, sites, rows); and the log-probability of each cell of y."""
        space, sites = self.energy.space, self.sites
        if space.keeps_total:
            # The other sites leave no choice.
            values = (
                y[None, sites] if not self.levels else y[sites] == along_moves(range(self.levels))
            )
            return values.astype(y.dtype), jnp.zeros_like(y[sites])
        if space.endless:
            own = -self.energy.count_terms(y, inputs, self.layout)[sites]
            if not self.levels:
                return self.energy.count_means(y, inputs, self.layout)[None, sites], own
            chances = jnp.exp(own + self._log_weights(y, self.levels - 1, inputs))
            return jnp.concatenate([chances, jnp.maximum(1 - chances.sum(0), 0)[None]]), own
        values, own = self._of_levels(y, inputs)
        if not (real := np.flatnonzero(np.isin(sites, space.continuous))).size:
            return values, own
        moments, density = self._of_normals(y, sites[real], inputs)
        moments = jnp.pad(moments, ((0, len(values)), (0, 0), (0, 0)))[: len(values)]
        return values.at[:, real].set(moments), own.at[real].set(density)

    def _of_normals(
        self, y: jax.Array, sites: np.ndarray, inputs: Inputs
    ) -> tuple[jax.Array, jax.Array]:
        space = self.energy.space
        assert isinstance(space, Mixed)
        mean, sd = self.energy.normal_conditionals(y, sites, inputs, self.layout)
        centre, scale = (np.array(v, y.dtype)[sites, None] for v in (space.centres, space.scales))
        z = (mean - centre) / scale
        return jnp.stack([z, z**2 + (sd / scale) ** 2]), norm.logpdf(y[sites], mean, sd)

    def _of_levels(self, y: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        count = self.levels if self.scores is None else len(self.scores)
        log_weights = self._log_weights(y, count, inputs)
        largest = log_weights.max(0)
        weights = jnp.exp(log_weights - largest)
        total = weights.sum(0)
        if self.scores is not None:
            weights = jnp.sum(weights * self.scores[..., None].astype(y.dtype), 0, keepdims=True)
        return weights / total, -largest - jnp.log(total)

    def _log_weights(self, y: jax.Array, count: int, inputs: Inputs) -> jax.Array:
        every = np.array_equal(self.sites, np.arange(self.layout.sites))
        blocks: AnyArray = ALL if every else self.sites
        shift = along_moves(range(count)).astype(y.dtype) - y[blocks]
        return self.energy.log_weights(y, shift, blocks, inputs, self.layout)
