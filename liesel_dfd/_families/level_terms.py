"""What an ordinal item's thresholds add to a linear term: free departures, or a parabola."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import Inputs
from .._core.spaces import Labels
from .base import Accepts, Prior


class LevelTerms(NamedTuple):
    """The inputs ``departures``, for each level from the third on, and ``quadratic``."""

    sizes: Sequence[int]
    """The number of ordered levels of each site, or 0."""
    baselines: Mapping[int, int]
    """The code of the baseline level, by the position of each Blume-Capel item."""

    @property
    def _free(self) -> np.ndarray:
        """The site and level of each departure."""
        sites = [site for site in range(len(self.sizes)) if site not in self.baselines]
        cells = [(site, level) for site in sites for level in range(2, self.sizes[site])]
        return np.array(cells, int).reshape(-1, 2).T

    def accepts(self) -> dict[str, Accepts]:
        counts = {"departures": self._free.shape[1], "quadratic": len(self.baselines)}
        return {name: Accepts([(count,), ()]) for name, count in counts.items() if count}

    def priors(self, widening: np.ndarray) -> dict[str, Prior]:
        """`widening` multiplies the scales of each site."""
        sites, levels = self._free
        scales = {
            "departures": 5.0 * (levels - 1) * widening[sites],
            "quadratic": 2.5 * widening[sorted(self.baselines)],
        }
        return {name: Prior(scale.shape, scale) for name, scale in scales.items() if scale.size}

    def table(self, inputs: Inputs) -> jax.Array:
        """The term of each level and site, shape (levels, sites, 1)."""
        (sites, levels), shape = self._free, (max(*self.sizes, 1), len(self.sizes))
        index, factor = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        index[levels, sites], factor[levels, sites] = 1 + np.arange(len(sites)), 1
        for number, (site, baseline) in enumerate(sorted(self.baselines.items())):
            index[:, site] = 1 + len(sites) + number
            factor[:, site] = (np.arange(shape[0]) - baseline) ** 2
        parts = [jnp.broadcast_to(inputs[k], rule.shared[0]) for k, rule in self.accepts().items()]
        return (jnp.concatenate([jnp.zeros(1), *parts])[index] * factor)[..., None]

    def at(self, y: jax.Array, inputs: Inputs) -> jax.Array:
        """The sum of the terms of one observation."""
        table = self.table(inputs)[..., 0]
        return jnp.where(y == np.arange(len(table))[:, None], table, 0).sum()

    def labels(self, name: str, labels: Labels) -> list[str]:
        if name == "quadratic":
            return [labels.names[site] for site in sorted(self.baselines)]
        return [f"{labels.names[g]}, {level_name(labels, g, k)}" for g, k in self._free.T]


def level_name(labels: Labels, site: int, code: int) -> str:
    levels = labels.levels[site] if labels.levels else ()
    return str(levels[code]) if code < len(levels) else f"level {code}"


def baselines_of(blume_capel: Any, sizes: Sequence[int], labels: Labels | None) -> dict[int, int]:
    """Positions and codes, from one baseline for all items or a mapping by name or position."""
    if blume_capel is None:
        return {}
    if isinstance(blume_capel, bool | np.bool_) or np.ndim(blume_capel):
        raise TypeError(
            "`blume_capel` must be the baseline level of all items, such as 3 or 'neutral', or a "
            f"dict of baselines by column name; got {blume_capel!r}."
        )
    if not isinstance(blume_capel, Mapping):
        blume_capel = {site: blume_capel for site, size in enumerate(sizes) if size > 2}
    labels, found = labels or Labels.numbered(len(sizes)), {}
    for column, level in blume_capel.items():
        site = labels.names.index(column) if column in labels.names else column
        if not isinstance(site, int | np.integer) or not 0 <= site < len(sizes):
            raise ValueError(
                f"`blume_capel` names {column!r}, but the columns are {list(labels.names)}."
            )
        site = int(site)
        name, levels = labels.names[site], [*(labels.levels[site] if labels.levels else ())]
        if sizes[site] < 3:
            raise ValueError(
                f"A Blume-Capel item needs three ordered levels or more, which {name!r} lacks. "
                "Leave it out of `blume_capel`."
            )
        if level not in (levels := levels or [*range(sizes[site])]):
            raise ValueError(
                f"The baseline {level!r} is not among the levels of {name!r}, which are {levels}."
            )
        found[site] = levels.index(level)
    if not found:
        raise ValueError("`blume_capel` needs an ordinal column with three levels or more.")
    return found
