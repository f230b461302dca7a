"""The numbers through which the columns of a mixed network act on each other.

A binary or ordinal column has its code, and a continuous one its z-score. An unordered column has
an indicator less 1 / K for each of its K labels. So no label is a reference, and adding the same
number to the parameters of all labels changes nothing.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._core.mixed_space import Mixed
from .._core.spaces import Labels
from .._jax.arrays import AnyArray
from .level_terms import level_name

# In rows of unit variance. It keeps the linear regressions defined where columns outnumber rows.
_RIDGE = 0.01
_FILLING_ROUNDS = 15
_MOST_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class Features:
    space: Mixed
    pairs: np.ndarray

    @cached_property
    def unordered(self) -> np.ndarray:
        return self.space.unordered_sites(len(self.space.kinds))

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of features of each site."""
        return np.where(self.unordered, self.space.sizes, 1)

    @cached_property
    def first(self) -> np.ndarray:
        return self.counts.cumsum() - self.counts

    @cached_property
    def site(self) -> np.ndarray:
        """The site of each feature."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def level(self) -> np.ndarray:
        return np.arange(len(self.site)) - self.first[self.site]

    @cached_property
    def edge(self) -> np.ndarray:
        """The pair of sites to which each coupling belongs."""
        return np.repeat(np.arange(len(self.pairs)), self.counts[self.pairs].prod(1))

    @cached_property
    def ends(self) -> np.ndarray:
        """The two features of each coupling, shape (2, couplings)."""
        g, h = self.pairs[self.edge].T
        within = np.arange(len(g)) - np.searchsorted(self.edge, self.edge)
        return self.first[np.stack([g, h])] + np.divmod(within, self.counts[h])

    @cached_property
    def index(self) -> np.ndarray:
        """The coupling of each two features; one past the last where there is none."""
        index, (a, b) = np.full((len(self.site),) * 2, len(self.edge), np.int32), self.ends
        index[a, b] = index[b, a] = np.arange(len(a))
        return index

    def matrix(self, coupling: AnyArray) -> Any:
        return jnp.append(jnp.broadcast_to(coupling, len(self.edge)), 0)[self.index]

    def of(self, y: AnyArray, xp: Any = jnp) -> Any:
        """From y (sites, rows) to (features, rows)."""
        space, site = self.space, self.site
        centres, scales = (np.array(v, y.dtype)[:, None] for v in (space.centres, space.scales))
        scores = (y - centres) / scales if space.continuous else y
        if not self.unordered.any():
            return scores
        level, share = (v.astype(y.dtype)[:, None] for v in (self.level, 1 / self.counts[site]))
        scores = scores[site]
        return xp.where(self.unordered[site, None], (scores == level) - share, scores)

    def names(self, labels: Labels) -> list[str]:
        forms = {"categorical": "{}[{}]", "continuous": "z({})"}
        return [
            forms.get(self.space.kinds[g], "{}").format(labels.names[g], level_name(labels, g, k))
            for g, k in zip(self.site, self.level, strict=True)
        ]

    @cached_property
    def centring(self) -> np.ndarray:
        """The matrix that takes from the features of each unordered column their mean."""
        same = self.unordered[self.site] & (self.site == self.site[:, None])
        return np.eye(len(same)) - same / self.counts[self.site]

    def residual_covariance(
        self, y: np.ndarray, design: np.ndarray | None = None, given: np.ndarray | None = None
    ) -> np.ndarray:
        """Each site's features' covariance given the others, by linear regression; block diagonal.

        y (rows, sites) has NaN in missing cells. Only the `given` sites take part. The result is
        a yardstick for priors and weights, and no estimate of the model.
        """
        rows = slice(None, None, 1 + len(y) // _MOST_ROWS)
        y, given = y[rows].astype(float), np.ones(y.shape[1], bool) if given is None else given
        gaps = np.isnan(y)
        x = np.where(gaps[:, self.site], 0, self.of(y.T, np).T)
        seen = np.maximum(np.sum(~gaps, axis=0), 1)[self.site]
        x = np.where(gaps[:, self.site] | ~given[self.site], 0, x - x.sum(0) / seen)
        # The labels of a column share one unit, so that none of them stands out.
        unit = np.sqrt(self.by_site((np.sum(x**2, axis=0) + 1e-3) / seen))[self.site]
        x /= unit
        if design is not None:
            design = design[rows] - design[rows].mean(0)
            x = np.hstack([x, design / np.maximum(design.std(0), 1e-300)])
        blocks = [np.flatnonzero(self.site == g) for g in range(y.shape[1])]
        found, filled = np.zeros((2, x.shape[1], x.shape[1]))
        for _ in range(_FILLING_ROUNDS if gaps.any() else 1):
            precision = np.linalg.inv(x.T @ x + filled + _RIDGE * np.eye(len(found)))
            for own, missing in zip(blocks, gaps.T, strict=True):
                block = np.ix_(own, own)
                found[block] = np.linalg.inv(precision[block])
                # A mean-field EM step: each gap gets its mean and variance given the other cells.
                x[np.ix_(missing, own)] -= x[missing] @ precision[:, own] @ found[block]
                filled[block] = missing.mean() * found[block]
        freedom = max(len(x) - len(found), 0) + _RIDGE
        return found[: len(unit), : len(unit)] / freedom * unit * unit[:, None]

    def by_site(self, values: np.ndarray) -> np.ndarray:
        """The mean over each site's features."""
        return np.bincount(self.site, values) / self.counts
