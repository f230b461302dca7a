"""The default priors of a mixed network, and the data that no such network describes."""

import numpy as np

from .base import Prior
from .features import Features
from .level_terms import LevelTerms

# The share of a column's variance that rounding may leave unexplained.
_DETERMINED = 1e-4
# Beyond so many sds from zero, float32 rounds a value by more than 1% of an sd.
_FAR = 1e5


def mixed_priors(
    features: Features, terms: LevelTerms, y: np.ndarray, design: np.ndarray | None
) -> dict[str, Prior]:
    """Those of `Ising` and `OrdinalMRF` if all columns are discrete.

    A coupling with a continuous column gets the unit-information prior: its sd is the standard
    error that one row would give. Where continuous columns tell much about a discrete one, that
    one's other parameters are large too, so their priors widen by the ratio of variances.
    """
    space, site, (a, b) = features.space, features.site, features.ends
    real, unordered = space.is_continuous, features.unordered
    # The difference between two labels is to vary like the effect of a binary column.
    unit = np.where(unordered, np.sqrt(2), np.sqrt(np.maximum(space.highest, 1)))
    variance, widening = np.ones((2, len(real)))
    if real.any():
        variance, without = (
            features.by_site(np.diag(features.residual_covariance(y, design, given)))
            for given in (None, ~real)
        )
        widening = np.maximum(np.where(real, 1, without / variance), 1)
    # A nearly constant column says little, which is no reason to expect huge couplings.
    spread = np.sqrt(np.where(real, variance, np.maximum(variance, 0.02 / widening)))[site]
    spread *= np.where(unordered, np.sqrt(features.counts / np.maximum(space.highest, 1)), 1)[site]
    discrete = (np.sqrt(widening) / unit)[site]
    scale = np.where(
        real[site[a]] | real[site[b]], 1 / (spread[a] * spread[b]), discrete[a] * discrete[b]
    )
    reach = np.where(real[site], 1 / spread, widening[site])
    # A continuous column's field makes up for the mean pull of the codes.
    means = np.nan_to_num(features.of(y.T.astype(float), np)).mean(1)
    pulls = np.append(scale**2, 0)[features.index] @ means**2
    priors = {
        "field": Prior(site.shape, np.hypot(5 * reach, real[site] * np.sqrt(pulls))),
        **terms.priors(widening),
        "coupling": Prior(scale.shape, scale, blocks=features.edge if unordered.any() else None),
    }
    if real.any():
        usual = 1 / variance[real]
        priors["precision"] = Prior(usual.shape, 5 * usual, positive=True, start=usual)
    if design is not None:
        slopes = 2.5 * np.where(real[site], reach**2, reach)
        priors["slopes"] = Prior((), slopes, by_default=False)
    return priors


def check_continuous(features: Features, y: np.ndarray, wide: bool) -> None:
    """Refuse a continuous column that rounding would ruin, or that its neighbours determine."""
    space = features.space
    assert space.labels is not None
    for site in space.continuous:
        name, distance = space.labels.names[site], abs(space.centres[site]) / space.scales[site]
        if distance > _FAR and not wide:
            raise ValueError(
                f"Column {name!r} lies {distance:,.0f} standard deviations from zero, where single "
                f"precision would round it. Subtract a constant near {space.centres[site]:.6g}."
            )
    rows = ~np.isnan(y).any(1)
    x = features.of(y[rows].T.astype(float), np).T
    if not space.continuous or len(x) <= min(x.shape[1] + 1, len(y) - 1):
        return
    x -= x.mean(0)
    gram = x.T @ x
    for site in space.continuous:
        own = features.first[site]
        others = np.flatnonzero(features.index[own] < len(features.edge))
        slopes = np.linalg.lstsq(gram[np.ix_(others, others)], gram[others, own])[0]
        if gram[own, own] - slopes @ gram[others, own] < _DETERMINED * gram[own, own]:
            sizes = np.abs(slopes) * np.sqrt(np.diag(gram)[others])
            sites = np.unique(features.site[others[sizes > 0.01 * sizes.max()]])
            names = [space.labels.names[g] for g in sites]
            reason = (
                f"with only {len(x)} rows. Use fewer columns, or a sparse graph through `edges`"
                if len(x) <= len(others) + 1
                else "as a total is by its parts. Drop one of these columns"
            )
            raise ValueError(
                f"The continuous column {space.labels.names[site]!r} is determined by "
                f"{', '.join(map(repr, names[:6]))}{', ...' * (len(names) > 6)}, {reason}."
            )
