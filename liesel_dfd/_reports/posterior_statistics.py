"""Columns of a table, from draws of shape (entries, chain, draw)."""

import numpy as np
from scipy import special

from .mixing import ess_and_rhat
from .posterior import tails

type Columns = dict[str, np.ndarray]

# ESS needs four draws in each half of a chain.
_FEWEST_DRAWS = 8


def by_entry(draws: np.ndarray) -> np.ndarray:
    """From shape (chain, draw, ...) to (entries, chain, draw)."""
    return np.ascontiguousarray(np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0))


def location(draws: np.ndarray, level: float) -> Columns:
    flat = draws.reshape(len(draws), -1).astype(np.result_type(draws, np.float32), copy=False)
    lower, upper = np.quantile(np.sort(flat), tails(level), axis=1).astype(float)
    sd = flat.std(1, float, ddof=1) if flat.shape[1] > 1 else np.full(len(flat), np.nan)
    return {"mean": flat.mean(1, float), "sd": sd, "lower": lower, "upper": upper}


def _moving(draws: np.ndarray) -> np.ndarray:
    """The entries that have diagnostics."""
    varies = (draws != draws[:, :1, :1]).any((1, 2)) & np.isfinite(draws).all((1, 2))
    return np.flatnonzero(varies & (draws.shape[2] >= _FEWEST_DRAWS))


def convergence(draws: np.ndarray) -> Columns:
    """Bulk ESS and rank-normalised split R-hat; NaN for an entry that never moves."""
    ess, rhat = np.full((2, len(draws)), np.nan)
    if len(moving := _moving(draws)):
        ess[moving], rhat[moving] = ess_and_rhat(draws[moving])
    return {"ess": ess, "rhat": rhat}


def odds_given_the_rest(
    included: np.ndarray, effects: np.ndarray, a: float, b: float
) -> np.ndarray:
    """Each entry's prior odds under a Beta(a, b) rate, as the other effects have updated them.

    `effects` are all that share the rate. Given k others of m, the odds are (a + k) / (b + m - 1 -
    k). Weighting each draw by the inverse of its entry's prior probability gives the posterior at
    even odds for that entry alone, and so the Bayes factor for switching it on.
    """
    on, size = included.reshape(len(included), -1), len(effects)
    count = np.count_nonzero(effects, axis=0).ravel()

    def mean_inverse(where: np.ndarray, weight: np.ndarray) -> np.ndarray:
        # Half a typical draw stands in where there is none.
        return (where @ (1 / weight) + np.mean(1 / weight) / 2) / (where.sum(1) + 1 / 2)

    inside, outside = a + np.maximum(count - 1, 0), b + np.maximum(size - 1 - count, 0)
    return mean_inverse(~on, outside) / mean_inverse(on, inside)


def inclusion(draws: np.ndarray, prior_odds: float | np.ndarray) -> Columns:
    """Evidence that effects are not zero, given the prior odds of that."""
    included = draws != 0
    count, share = included[0].size, included.mean((1, 2))
    ess = np.full(len(draws), count if draws.shape[2] >= _FEWEST_DRAWS else np.nan, float)
    if len(moving := _moving(included)):
        known = ess_and_rhat(included[moving])[0]
        # An indicator that never moved has no ESS of its own, so it takes a typical one.
        ess[:] = min(np.median(known), count)
        ess[moving] = known
    # A share of 0 or 1 is neither certainty nor free of error: count half a draw against it.
    capped = np.clip(share, 0.5 / count, 1 - 0.5 / count)
    variance = capped * (1 - capped)
    error = np.sqrt(variance / ess)
    factor = capped / (1 - capped) / prior_odds
    return {
        "inclusion": share,
        "inclusion_mcse": error,
        "bayes_factor": factor,
        "bayes_factor_mcse": factor * error / variance,
        "bayes_factor_capped": capped != share,
        "selected": share >= 0.5,
    }


def clear_if_included(draws: np.ndarray, level: float) -> np.ndarray:
    """Whether most draws are not zero, and the interval of those excludes it."""
    above, below = (draws > 0).mean((1, 2)), (draws < 0).mean((1, 2))
    return (above + below >= 0.5) & (np.minimum(above, below) < tails(level)[0] * (above + below))


def excludes_zero(columns: Columns) -> np.ndarray:
    return (columns["lower"] > 0) | (columns["upper"] < 0)


def clear_of_zero(draws: np.ndarray, columns: Columns, level: float) -> np.ndarray:
    """Whether intervals exclude zero, other than merely because no draw can cross it.

    Draws that pile up against zero have a mean of 1 to 1.3 sds. So where they all have one sign,
    the normal interval must exclude zero too, which it then does for about 1 - `level` of true
    zeros.
    """
    both_signs = (draws.min((1, 2)) < 0) & (draws.max((1, 2)) > 0)
    far = np.abs(columns["mean"]) > special.ndtri(tails(level)[1]) * np.nan_to_num(columns["sd"])
    return excludes_zero(columns) & (both_signs | far)
