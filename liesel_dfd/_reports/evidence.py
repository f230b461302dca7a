"""Bayes factors for differences against none, from draws along a last axis."""

from typing import Any

import numpy as np
from scipy import linalg, special

_FOLDS = 4
_LARGEST_LOG = 700.0


def savage_dickey(mean: np.ndarray, sd: np.ndarray, prior_sd: np.ndarray) -> np.ndarray:
    """The prior's density at zero over the posterior's, with both taken to be normal."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.exp(np.minimum(np.log(sd / prior_sd) + (mean / sd) ** 2 / 2, _LARGEST_LOG))


def any_included(included: np.ndarray, prior: dict[str, Any]) -> tuple[float, bool]:
    """For some effect being included, against none; and whether that is only a bound.

    `included` has shape (indicators, draws), and `prior` holds the notes of `spike_and_slab`.
    """
    size, count = included.shape
    if "rate_prior" in prior:
        a, b = prior["rate_prior"]
        log_none = special.betaln(a, b + size) - special.betaln(a, b)
    else:
        log_none = size * np.log1p(-prior["inclusion_rate"])
    share = included.any(0).mean()
    capped = np.clip(share, 0.5 / count, 1 - 0.5 / count)
    factor = capped / (1 - capped) * np.exp(log_none) / -np.expm1(log_none)
    # If the prior all but rules out equality, draws that never reach it show nothing.
    return np.nan if share == 1 and factor < 1 else factor, bool(capped != share)


def chi_square(draws: np.ndarray) -> tuple[float, float]:
    """The squared distance of zero from the draws (entries, draws), and its degrees of freedom.

    A covariance from few draws overstates distances. So each part of the draws is held out in
    turn, and the scale and the degrees of freedom match its distances (Satterthwaite 1946).
    """
    scaled = draws / draws.std(1, keepdims=True)
    mean = scaled.mean(1, keepdims=True)
    parts, zero, held_out = np.array_split(scaled - mean, _FOLDS, axis=1), [], []
    for fold, part in enumerate(parts):
        rest = np.hstack(parts[:fold] + parts[fold + 1 :])
        root = linalg.cholesky((rest @ rest.T + len(rest) * np.eye(len(rest))) / rest.shape[1])
        squares = np.sum(linalg.solve_triangular(root, np.hstack([mean, part]), trans="T") ** 2, 0)
        zero.append(squares[0])
        held_out.append(squares[1:])
    distances = np.concatenate(held_out)
    scale = distances.var() / (2 * distances.mean())
    return np.mean(zero) / scale, distances.mean() / scale


def from_chi_square(statistic: float, freedom: float) -> float:
    """Against zero, under a prior that is g times the estimate's covariance (Johnson 2005).

    g has the hyper-g prior of Liang et al. (2008), with a = 3.
    """
    shape, half = (freedom + 1) / 2, max(statistic / 2, 1e-12)
    lower = special.gammainc(shape, half)
    if lower < 1e-250:
        return special.hyp1f1(1, shape + 1, half) / (2 * shape)
    log_factor = half - shape * np.log(half) + special.gammaln(shape) + np.log(lower / 2)
    return np.exp(min(log_factor, _LARGEST_LOG))
