"""Networks of ratings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import Inputs, Layout
from .._core.spaces import Labels, Ordinal, Space
from .._jax.arrays import AnyArray
from .base import Accepts, Prior, Regression, by_site, level_change
from .network import Network, level_labels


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

    kind: ClassVar[str] = "ordinal"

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

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        shape = self.accepts(y.shape[1:])["thresholds"].shared[0]
        thresholds = Prior(shape, 5 * np.arange(1, shape[1] + 1, dtype=np.float32))
        return {"thresholds": thresholds, "coupling": self.coupling_prior(y, 1 / shape[1])}

    def regression(self, site_shape: tuple[int, ...]) -> Regression:
        return Regression("thresholds", levels=int(np.max(self.K)) - 1)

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
            return [list(labels.names), level_labels(labels, shape[1] + 1, first=1)]
        return super().input_labels(name, shape, labels)
