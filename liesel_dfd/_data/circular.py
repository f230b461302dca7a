"""Covariates that were calculated from the responses, such as a tumour's own mutation count.

Given its row's total, each site is determined by the others, so a model that conditions on the
total as if it were a covariate finds negative couplings between independent sites.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

# So many rows on each side of a step, or beyond those that any fit matches, rule out chance.
_EVIDENCE = 5
# The share of variance that rounding to two decimals may leave unexplained.
_ROUNDING = 1e-4


def check_not_circular(x: np.ndarray, names: Sequence[str], y: np.ndarray) -> None:
    """Refuse a column of x (rows, covariates) that is a function of y (rows, sites)."""
    if y.shape[1] < 2:
        return
    total = y.sum(1, dtype=float)
    found = _are_linear(x, y) | _are_steps(x, total)
    for form in (total, np.log(np.maximum(total, 0.5)), np.log1p(total)):
        found |= _are_linear(x, form[:, None])
    if found.any():
        raise ValueError(
            f"{names[int(found.argmax())]!r} is calculated from the responses of its own row, such "
            "as their total, so it would explain them by themselves and push the couplings below "
            "zero. Measure it on other items than these, such as the genes outside the table, "
            "or leave it out."
        )


def _are_linear(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x = x - x.mean(0)
    y = y - y.mean(0)
    cross = y.T @ x
    explained = np.sum(cross * np.linalg.lstsq(y.T @ y, cross)[0], axis=0)
    # Rare events coincide by chance, so only the rows off a covariate's usual value count.
    unusual = np.sum(x != np.median(x, axis=0), axis=0)
    evident = (unusual >= _EVIDENCE) & (len(x) > 2 * (y.shape[1] + _EVIDENCE))
    return evident & (explained > (1 - _ROUNDING) * np.sum(x**2, axis=0))


def _are_steps(x: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Which columns are constant within each total, and change between two adjacent ones."""
    groups = pd.DataFrame(x).groupby(total)
    low, sizes = groups.min(), groups.size()
    full = sizes.to_numpy() >= _EVIDENCE
    adjacent = (np.diff(sizes.index) == 1) & full[1:] & full[:-1]
    steps = (np.diff(low, axis=0) != 0)[adjacent].any(0)
    return steps & (low == groups.max()).all().to_numpy()
