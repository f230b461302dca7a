"""Bulk ESS and rank-normalised split R-hat (Vehtari et al. 2021), for many entries at once.

The values are ArviZ's. It takes one entry at a time, which for a network takes longer than the
sampling itself.
"""

import numpy as np
from scipy import fft, special

_VALUES_PER_BATCH = 2**18


def ess_and_rhat(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From shape (entries, chain, draw), with at least 8 draws. A constant entry gets NaN."""
    half = draws.shape[2] // 2
    count = 2 * draws.shape[1] * half
    # The normal score of each rank, in steps of a half because ties share theirs.
    scores = special.ndtri((1 + np.arange(2 * count - 1) / 2 - 3 / 8) / (count + 1 / 4))
    ess, rhat = np.empty((2, len(draws)))
    size = max(1, _VALUES_PER_BATCH // count)
    for start in range(0, len(draws), size):
        part = slice(start, start + size)
        split = np.concatenate([draws[part, :, :half], draws[part, :, -half:]], 1, dtype=float)
        flat, shape = split.reshape(len(split), -1), split.shape
        bulk, ordered = _normal_scores(flat, scores)
        median = ordered[:, count // 2 - 1 : count // 2 + 1].mean(1, keepdims=True)
        tail = _normal_scores(np.abs(flat - median), scores)[0]
        with np.errstate(divide="ignore", invalid="ignore"):
            rhat[part] = np.fmax(_rhat(bulk.reshape(shape)), _rhat(tail.reshape(shape)))
            ess[part] = _ess(bulk.reshape(shape))
    return np.where(np.isnan(rhat), np.nan, ess), rhat


def _normal_scores(values: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The score of each value's rank within its row, and the sorted rows."""
    count = values.shape[1]
    order = (values.argsort(1) + count * np.arange(len(values))[:, None]).ravel()
    ordered = values.ravel()[order]
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    is_first[::count] = True
    firsts = np.flatnonzero(is_first)
    ties = np.diff(firsts, append=values.size)
    normal = np.empty(values.size)
    normal[order] = np.repeat(scores[2 * (firsts % count) + ties - 1], ties)
    return normal.reshape(values.shape), ordered.reshape(values.shape)


def _rhat(draws: np.ndarray) -> np.ndarray:
    between, within = draws.mean(2).var(1, ddof=1), draws.var(2, ddof=1).mean(1)
    return np.sqrt(between / within + 1 - 1 / draws.shape[2])


def _ess(draws: np.ndarray) -> np.ndarray:
    """Autocorrelations are summed over Geyer's initial monotone sequence."""
    entries, chains, length = draws.shape
    means, size = draws.mean(2), fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(draws - means[..., None], size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    covariance = fft.irfft(power, size)[:, :length] / length
    variance = covariance[:, :1]
    pooled = variance + means.var(1, ddof=1, keepdims=True)
    rho = 1 - (variance * length / (length - 1) - covariance) / pooled
    rho[:, 0] = 1
    pairs = rho[:, : (length - 1) // 2 * 2].reshape(entries, -1, 2).sum(2)
    goes_on = pairs > 0
    goes_on[:, -1] = False
    rows, end = np.arange(entries), goes_on.argmin(1)
    summed = np.minimum.accumulate(pairs, 1).sum(1, where=np.arange(pairs.shape[1]) < end[:, None])
    last = rho[rows, 2 * end]
    time = 2 * summed - 1 + np.where((last > 0) | (pairs[rows, end] >= 0), last, 0)
    return chains * length / np.maximum(time, 1 / np.log10(chains * length))
