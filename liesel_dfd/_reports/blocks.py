"""Edges that are blocks of couplings, which have a size but no sign."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from .._families.network import Network
from .evidence import savage_dickey


def _blocks(
    family: Network, sites: int, coupling: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each block's edge, its couplings' positions, and their draws (draws, couplings)."""
    edge = family.edge_of(sites)
    for number in np.flatnonzero(~family.signed(sites)).tolist():
        own = np.flatnonzero(edge == number)
        yield number, own, coupling.reshape(-1, len(edge))[:, own].astype(float)


def _along_axes(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means and sds along the principal axes in which the draws vary by more than rounding."""
    _, lengths, axes = np.linalg.svd(draws - draws.mean(0), full_matrices=False)
    varies = lengths > 1e-4 * lengths.max()
    return axes[varies] @ draws.mean(0), lengths[varies] / np.sqrt(len(draws))


def selected_edges(
    family: Network, sites: int, coupling: np.ndarray, by_value: np.ndarray, level: float
) -> np.ndarray:
    """`by_value` for edges with a sign. The size of a block is never near zero, so it cannot tell.

    A block is selected if most of its draws (chain, draw, couplings) are not zero, and the
    credible ellipsoid of those excludes zero.
    """
    selected = by_value.copy()
    for number, _, draws in _blocks(family, sites, coupling):
        included = draws[draws.any(1)]
        selected[number] = 2 * len(included) >= len(draws)
        if selected[number]:
            mean, sd = _along_axes(included)
            selected[number] = stats.chi2.cdf(np.sum((mean / sd) ** 2), len(sd)) > level
    return selected


def block_factors(
    family: Network, sites: int, coupling: np.ndarray, by_value: np.ndarray, prior_sd: np.ndarray
) -> np.ndarray:
    """The Bayes factors `by_value`, with the joint Savage-Dickey ratio for each block."""
    factors = by_value.copy()
    for number, own, draws in _blocks(family, sites, coupling):
        mean, sd = _along_axes(draws)
        with np.errstate(over="ignore"):
            product = np.prod(savage_dickey(mean, sd, np.full(len(sd), prior_sd[own].mean())))
        factors[number] = min(product, np.finfo(float).max)
    return factors
