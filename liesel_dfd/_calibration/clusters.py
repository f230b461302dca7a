"""J where the rows of a cluster depend on each other in any way.

The squared scores of whole clusters estimate it (Liang and Zeger 1986), but they are noisy, and
singular where parameters outnumber clusters. So they only give design effects, which multiply the
J of independent rows: one for each entry given those before it, with the variables that clusters
affect most coming first. The design effects of a variable are pooled as far as they agree (Smyth
2004), and their correlations are shrunk as far as they are noise (Schäfer and Strimmer 2005).
"""

import numpy as np
from scipy import linalg, sparse, stats

from .._core.loss_table import LossTable
from .._estimation.matrices import positive_root
from .._estimation.surface import Surface
from .._estimation.weights import Weights

# The least variance of the log design effects of one variable, about their mean.
_LEAST_SPREAD = 0.05
_LEAST_FREEDOM = 2.0
_PROBES, _STEP, _MOST_LEVERAGE = 12, 1e-5, 0.7


def _cluster_sums(table: LossTable, by_row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each cluster's centred score, and the variance that it would have from independent rows."""
    rows = table.observed
    assert rows.cluster is not None
    used = np.flatnonzero(rows.mass() > 0)
    cluster = np.unique(rows.cluster[used], return_inverse=True)[1]
    by_observation = table.members[used] @ by_row
    by_observation -= np.average(by_observation, axis=0, weights=rows.mass()[used])
    sums, squares = (
        sparse.csr_array((rows.mass(power)[used], (cluster, np.arange(len(used)))))
        for power in (1, 2)
    )
    return sums @ by_observation, squares @ by_observation**2


def design_effects(table: LossTable, by_row: np.ndarray) -> np.ndarray:
    """For each column of scores by itself, and at least 1."""
    sums, squares = _cluster_sums(table, by_row)
    effects = np.sum(sums**2, 0) / np.maximum(squares.sum(0), np.finfo(float).tiny)
    return np.maximum(effects * _allowance(_freedom(sums, squares), 1.0), 1)


def with_clusters(
    surface: Surface,
    x: np.ndarray,
    basis: np.ndarray,
    by_row: np.ndarray,
    axes: np.ndarray,
    variance: np.ndarray,
    small: np.ndarray,
) -> np.ndarray:
    """The `variance` of independent rows, times the design effects.

    The rows of `axes` are the directions of the parameters' entries. If some are `small` groups'
    effects, the variance has a part from them, which the scores of clusters hold but not of rows.
    """
    table, root = surface.table, positive_root(variance)
    entries = [
        v for v in surface.cut.position(np.arange(surface.size)).values() if not small[v].any()
    ]
    whole = bool(small.any())

    def mean_effect(places: np.ndarray) -> float:
        sums, squares = _cluster_sums(table, by_row @ axes[places.ravel()].T)
        return float(np.sum(sums**2) / max(squares.sum(), np.finfo(float).tiny))

    entries.sort(key=mean_effect, reverse=True)
    order = np.concatenate([places.ravel() for places in entries])
    variable = np.repeat(np.arange(len(entries)), [places.size for places in entries])
    rotation, _ = linalg.qr(root @ axes[order].T, mode="economic")
    turned, variable = linalg.solve_triangular(root, rotation), variable[: rotation.shape[1]]
    sums, squares = _cluster_sums(table, by_row @ turned)

    lengths = np.sqrt(np.sum(sums**2, 0) + 1e-12)
    effects = lengths**2 / (1.0 if whole else squares.sum(0) + 1e-12)
    freedom = _freedom(sums, squares)
    left = freedom / (freedom + 1)
    if not whole:
        moves = sums @ (rotation.T @ root) @ basis.T
        # Squared, as in the jackknife: a nonlinear fit to few clusters also overshoots.
        left = np.minimum(
            left, (1 - _leverage(surface, x, moves, basis @ turned, sums, variable)) ** 2
        )
    effects, trust = _pooled(effects / left, freedom, variable)
    effects = np.maximum(effects, float(whole)) * _allowance(freedom, trust)
    unit = sums / lengths
    correlation, count = unit.T @ unit, len(unit)
    noise = (np.sum(np.sum(unit**2, 1) ** 2) - np.sum(unit**4)) * count / (count - 1)
    signal = np.sum(correlation**2) - np.sum(np.diag(correlation) ** 2)
    correlation *= np.clip(1 - noise / max(signal, 1e-12), 0, 1)
    np.fill_diagonal(correlation, 1)
    back = np.sqrt(effects)[:, None] * (rotation.T @ root)
    return back.T @ correlation @ back


def _leverage(
    surface: Surface,
    x: np.ndarray,
    moves: np.ndarray,
    directions: np.ndarray,
    sums: np.ndarray,
    variable: np.ndarray,
) -> np.ndarray:
    """The share of a cluster's score that the fit absorbs, pooled over each variable.

    It is that of Bell and McCaffrey (2002), for `moves` of the estimate without each cluster.
    """
    table, cluster, mass = (
        surface.table,
        surface.table.observed.cluster,
        surface.table.observed.mass(),
    )
    assert cluster is not None
    codes = np.unique(cluster[mass > 0])
    # Clusters are drawn in proportion to their squared scores, so that none that matters is missed.
    sizes = np.sum(sums**2, axis=1) + np.finfo(float).tiny
    steps = (np.arange(_PROBES) + 0.5) / _PROBES
    drawn, times = np.unique(
        np.searchsorted(sizes.cumsum(), steps * sizes.sum()), return_counts=True
    )
    absorbed, total = np.zeros((2, sums.shape[1]))
    for number, weight in zip(drawn, times / sizes[drawn], strict=True):
        own = Weights(own=(mass * (cluster == codes[number])) @ table.members @ table.incidence)
        ahead, here = (surface.at(x + step * moves[number], "slope", own) for step in (_STEP, 0))
        absorbed += weight * sums[number] * np.nan_to_num((ahead - here) @ directions / _STEP)
        total += weight * sums[number] ** 2
    share = np.bincount(variable, absorbed) / np.maximum(np.bincount(variable, total), 1e-300)
    return np.clip(share, 0, _MOST_LEVERAGE)[variable]


def _freedom(sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Satterthwaite's degrees of freedom, less one for the fit.

    The rows' squares show how many clusters matter, unless large scores cancel within a cluster.
    Then the clusters' own squares do, given that normal scores have a kurtosis of 3.
    """
    of_rows, of_clusters = (
        values.sum(0) ** 2 / np.maximum(np.sum(values**2, 0), np.finfo(float).tiny)
        for values in (squares, sums**2)
    )
    informative = np.maximum(of_rows, np.minimum(3 * of_clusters - 2, len(sums)))
    return np.maximum(informative - 1, _LEAST_FREEDOM)


def _pooled(
    effects: np.ndarray, freedom: np.ndarray, variable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each moved towards the mean of its variable; and the share of its noise that is left."""
    pooled, left = effects.copy(), np.ones(len(effects))
    for own in (variable == number for number in np.unique(variable)):
        noise, weights = 2 / freedom[own], freedom[own] / freedom[own].sum()
        mean = weights @ effects[own]
        logs = np.log(np.maximum(effects[own], mean / 50))
        spread = max(weights @ ((logs - weights @ logs) ** 2 - noise), _LEAST_SPREAD)
        # A few entries cannot show that they agree.
        spread += 2 / own.sum()
        trust = spread / (spread + noise)
        pooled[own] = np.exp(trust * logs) * mean ** (1 - trust)
        left[own] = trust + (1 - trust) * weights
    return pooled, left


def _allowance(freedom: np.ndarray, left: np.ndarray | float) -> np.ndarray:
    """What gives a normal 95% interval the width of Student's."""
    return (stats.t.ppf(0.975, freedom / left) / stats.norm.ppf(0.975)) ** 2
