"""Networks of ratings."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import Inputs, Layout
from .._core.spaces import Labels, Ordinal, Space
from .._jax.arrays import AnyArray
from .base import Accepts, Prior, Regression, by_site, level_change
from .level_terms import LevelTerms, baselines_of
from .network import Network, level_labels


@dataclass(frozen=True, eq=False)
class OrdinalMRF(Network):
    r"""A network of ordinal items, with y_g in 0 to K_g - 1.

    .. math:: \log q(y) = \sum_g \mu_{g, y_g} + \sum_{g<h} J_{gh} y_g y_h, \quad \mu_{g,0} = 0

    Inputs: ``thresholds`` μ, of shape (sites, K - 1) for the largest K, or with a first axis
    of rows; entries past an item's own K are not read. ``coupling`` J is as in `Ising`.

    A coupling is the log odds ratio of adjacent levels of two items given the rest. Software
    that sums over ordered pairs g ≠ h reports half of it.

    The thresholds of a Blume-Capel item with the baseline b lie on a parabola,
    :math:`\mu_{g,k} = h_g k + \beta_g (k - b_g)^2`, where β < 0 draws answers to the baseline
    and β > 0 to the ends. With such items, ``field`` h and ``quadratic`` β replace ``thresholds``.
    Other items then have :math:`\mu_{g,k} = h_g k + d_{g,k}`, with ``departures`` d from k = 2 on.

    Parameters
    ----------
    K
        The number of levels: one number, or one for each item.
    blume_capel
        The baseline level of all items, as the data write it, or a dict of baselines by column
        name for some of them. On a node that you build yourself, give positions and codes.
    edges
        As in `Ising`.
    """

    K: int | Sequence[int]
    blume_capel: Any = field(default=None, kw_only=True)
    _labels: Labels | None = field(default=None, kw_only=True, repr=False)

    kind: ClassVar[str] = "ordinal"

    @property
    def space(self) -> Space:
        return Ordinal(self.K)

    def on(self, space: Space) -> Any:
        same = isinstance(space, Ordinal) and set(np.ravel(space.K)) == {*np.ravel(self.K)}
        return self if same and len({*np.ravel(self.K)}) == 1 else super().on(space)

    def for_table(self, y: np.ndarray, space: Space, kinds: Sequence[str]) -> "OrdinalMRF":
        return self if self.blume_capel is None else replace(self, _labels=space.labels)

    def _terms(self, sites: int) -> LevelTerms:
        sizes = np.broadcast_to(self.K, sites).tolist()
        return LevelTerms(sizes, baselines_of(self.blume_capel, sizes, self._labels))

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        sites = self.vector_size(site_shape)
        shape, coupling = (sites, int(np.max(self.K)) - 1), self.accepts_coupling(sites)
        if self.blume_capel is None:
            return {"thresholds": Accepts([shape], [shape]), "coupling": coupling}
        linear = Accepts([(sites,), ()], [(sites,)])
        return {"field": linear, **self._terms(sites).accepts(), "coupling": coupling}

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        sites, top = y.shape[1], int(np.max(self.K)) - 1
        if self.blume_capel is None:
            own = {"thresholds": Prior((sites, top), 5 * np.arange(1, top + 1, dtype=np.float32))}
        else:
            own = {"field": Prior((sites,), 5.0), **self._terms(sites).priors(np.ones(sites))}
        return own | {"coupling": self.coupling_prior(y, 1 / top)}

    def regression(self, site_shape: tuple[int, ...]) -> Regression:
        if self.blume_capel is not None:
            return Regression("field")
        return Regression("thresholds", levels=int(np.max(self.K)) - 1)

    def log_q(
        self, y: jax.Array, thresholds: AnyArray = None, coupling: AnyArray = 0.0, **inputs: Any
    ) -> jax.Array:
        if self.blume_capel is None:
            own = jnp.pad(thresholds, ((0, 0), (1, 0)))[jnp.arange(y.size), y.astype(int)].sum()
        else:
            own = jnp.sum(inputs["field"] * y) + self._terms(y.size).at(y, inputs)
        return own + self.pair_sum(y, coupling)

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        pull = self.pull(y, inputs["coupling"], blocks)
        if self.blume_capel is None:
            table = by_site("thresholds", inputs, layout, blocks, trailing=1)
            table = jnp.pad(table, ((1, 0), (0, 0), (0, 0)))
        else:
            table = self._terms(len(y)).table(inputs)[:, blocks]
            pull += by_site("field", inputs, layout, blocks)
        return level_change(table, y[blocks], shift) + shift * pull

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        if name == "thresholds" and len(shape) == 2:
            return [list(labels.names), level_labels(labels, shape[1] + 1, first=1)]
        if name in ("departures", "quadratic") and shape:
            return [self._terms(len(labels.names)).labels(name, labels)]
        return super().input_labels(name, shape, labels)
