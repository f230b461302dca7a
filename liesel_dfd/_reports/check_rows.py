"""How a predictive check reads rows that have weights, clusters or gaps."""

from collections.abc import Callable

import numpy as np

from .._core.rows import Rows
from .._model.nodes import LossNode
from .check_statistics import Statistic

_RESAMPLES = 40


def by_weight(rows: Rows) -> np.ndarray:
    """Positions among the repeated rows, each about as often as its weight says."""
    weights = rows.each[rows.repeated()]
    if np.isclose(weights[weights > 0], weights.max()).all():
        return np.flatnonzero(weights)
    steps = (np.arange(2 * len(weights)) + 0.5) / (2 * len(weights))
    return np.searchsorted(weights.cumsum() / weights.sum(), steps)


def completed_codes(node: LossNode, rng: np.random.Generator) -> np.ndarray | None:
    """The data with one of each row's completions, if calibration has made any."""
    seen = node.observations
    if (filled := node.total(seen, node.input_values()).table.completions) is None:
        return None
    places = np.arange(len(seen.codes)) + rng.uniform(1e-6, 1 - 1e-6, len(seen.codes))
    return filled.y[np.searchsorted(filled.share.cumsum(), places)]


def design_factors(
    measure: Callable[[np.ndarray], dict[str, Statistic]],
    y: np.ndarray,
    cluster: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, float]:
    """How many times as much each statistic varies over resampled clusters as over rows."""
    order = cluster.argsort(kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(cluster[order])) + 1)
    picks = rng.integers(len(members), size=(_RESAMPLES, len(members)))
    whole = [np.resize(np.concatenate([members[k] for k in some]), len(y)) for some in picks]
    single = rng.integers(len(y), size=(_RESAMPLES, len(y)))
    factors = {}
    for name, statistic in measure(y[np.vstack([whole, single])]).items():
        of_clusters, of_rows = (half.var(0).sum() for half in np.split(statistic.values, 2))
        factors[name] = float(np.sqrt(of_clusters / of_rows)) if of_clusters > of_rows > 0 else 1.0
    return factors
