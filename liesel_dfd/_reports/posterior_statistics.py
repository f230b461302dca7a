"""Columns of a table, from draws of shape (entries, chain, draw)."""

import numpy as np

from .posterior import tails

type Columns = dict[str, np.ndarray]

# ArviZ needs four draws in each half of a chain.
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
    import arviz as az

    ess, rhat = np.full((2, len(draws)), np.nan)
    if len(moving := _moving(draws)):
        ess[moving] = az.ess(draws[moving].astype(float), chain_axis=1, draw_axis=2)
        # ArviZ needs two chains, so a lone chain gives its halves.
        half = draws.shape[2] // 2
        chains = draws if draws.shape[1] > 1 else draws[..., : 2 * half].reshape(-1, 2, half)
        with np.errstate(divide="ignore", invalid="ignore"):
            rhat[moving] = az.rhat(chains[moving].astype(float), chain_axis=1, draw_axis=2)
    return {"ess": ess, "rhat": rhat}


def inclusion(draws: np.ndarray, prior: float | np.ndarray) -> Columns:
    """Evidence that effects are not zero, given the prior probability of that."""
    import arviz as az

    included = draws != 0
    count, share = included[0].size, included.mean((1, 2))
    ess = np.full(len(draws), count if draws.shape[2] >= _FEWEST_DRAWS else np.nan, float)
    if len(moving := _moving(included)):
        known = az.ess(included[moving], method="mean", chain_axis=1, draw_axis=2)
        # An indicator that never moved has no ESS of its own, so it takes a typical one.
        ess[:] = min(np.median(known), count)
        ess[moving] = known
    # A share of 0 or 1 is neither certainty nor free of error: count half a draw against it.
    capped = np.clip(share, 0.5 / count, 1 - 0.5 / count)
    variance = capped * (1 - capped)
    error = np.sqrt(variance / ess)
    factor = capped / (1 - capped) * (1 - prior) / prior
    return {
        "inclusion": share,
        "inclusion_mcse": error,
        "bayes_factor": factor,
        "bayes_factor_mcse": factor * error / variance,
        "bayes_factor_capped": capped != share,
        "selected": share >= 0.5,
    }


def excludes_zero(columns: Columns) -> np.ndarray:
    return (columns["lower"] > 0) | (columns["upper"] < 0)
