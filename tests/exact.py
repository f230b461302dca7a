"""Exact maximum likelihood in NumPy and SciPy, written apart from the package.

Estimates are in the families' own order and coding. Standard errors come from the information.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess


class Exact(NamedTuple):
    estimate: np.ndarray
    error: np.ndarray


def _with_errors(estimate, information):
    return Exact(estimate, np.sqrt(np.diag(np.linalg.inv(information))))


def _exponential_family(observed, every, base=0.0, repeats=1):
    """Fits p(state) ∝ exp(base + statistics · θ) to the summed statistics `observed`.

    `every` is (distributions, states, statistics), and each distribution is drawn `repeats` times.
    """

    def loss(theta):
        log_q = base + every @ theta
        means = np.einsum("ds,dsk->k", special.softmax(log_q, axis=1), every)
        value = repeats * special.logsumexp(log_q, axis=1).sum() - observed @ theta
        return value, repeats * means - observed

    def information(theta):
        chances = special.softmax(base + every @ theta, axis=1)[..., None]
        scaled = np.sqrt(chances) * (every - np.sum(chances * every, axis=1, keepdims=True))
        scaled = scaled.reshape(-1, len(theta))
        return repeats * scaled.T @ scaled

    start = np.zeros(len(observed))
    found = optimize.minimize(loss, start, jac=True, hess=information, method="trust-exact")
    assert found.jac @ np.linalg.solve(found.hess, found.jac) < 1e-6, "no maximum"
    return _with_errors(found.x, found.hess)


def ordinal_network(y, levels):
    """Each item's thresholds and then the couplings, by enumeration. Codes start at 0."""
    y = np.asarray(y)
    states = np.indices([levels] * y.shape[1]).reshape(y.shape[1], -1).T
    first, second = np.triu_indices(y.shape[1], 1)

    def statistics(rows):
        at_level = (rows[:, :, None] == np.arange(1, levels)).reshape(len(rows), -1)
        return np.hstack([at_level, rows[:, first] * rows[:, second]]).astype(float)

    return _exponential_family(statistics(y).sum(0), statistics(states)[None], repeats=len(y))


def ising(y):
    """The fields and then the couplings, by enumeration."""
    return ordinal_network(y, 2)


def cmp_on_log_rate(y, covariates, largest=150):
    """The intercept, slopes and dispersion, with the normaliser summed up to `largest`."""
    y, counts = np.asarray(y), np.arange(largest + 1)
    design = np.column_stack([np.ones(len(y)), covariates]).astype(float)
    every = np.empty((len(y), len(counts), design.shape[1] + 1))
    every[..., :-1] = design[:, None] * counts[:, None]
    every[..., -1] = -special.gammaln(counts + 1)
    found = _exponential_family(every[np.arange(len(y)), y].sum(0), every)
    assert special.softmax(every @ found.estimate, axis=1)[:, -1].max() < 1e-8, "raise `largest`"
    return found


def cmp_with_mean(mean, dispersion):
    """All counts that hold any mass, their log-probabilities, and the log rate."""
    reach = 45 * min(np.sqrt((mean + 1) / max(dispersion, 1e-12)), mean + 1) + 50
    counts = np.arange(max(0, int(mean - reach)), int(mean + reach))
    base, geometric = -dispersion * special.gammaln(counts + 1), np.log(mean / (1 + mean))
    log_rate = optimize.brentq(
        lambda log_rate: special.softmax(counts * log_rate + base) @ counts - mean,
        geometric - 1 / (mean + 1),
        geometric + dispersion * np.log(mean + 2) + 1,
        xtol=1e-14,
    )
    return counts, special.log_softmax(counts * log_rate + base), log_rate


def common_log_odds(cases, sizes):
    """The log odds ratio that 2 x 2 tables share, given their margins. Both are (tables, 2)."""
    cases, sizes = np.asarray(cases), np.asarray(sizes)
    first = np.arange(sizes[:, 0].max() + 1)
    base = stats.hypergeom.logpmf(first, sizes.sum(1)[:, None], sizes[:, :1], cases.sum(1)[:, None])
    return _exponential_family(
        cases[:, :1].sum(0), np.tile(first, (len(cases), 1))[..., None], base
    )


def lattice_log_normaliser(shape, field, coupling):
    """log Z of a binary lattice with free edges, by a transfer matrix that adds one cell a step."""
    width, length = sorted(shape)
    ones, agree = np.exp([0, field]), np.exp(coupling * np.eye(2))
    # Indexed by the latest cell of each column. The first line has no neighbours before it.
    weights, log_z = np.full(2**width, 0.5**width), 0.0
    for line in range(length):
        step = (agree if line else np.ones((2, 2))) * ones
        for column in range(width):
            old = weights.reshape(2**column, 2, -1)
            weights = old[:, :1] * step[0, :, None] + old[:, 1:] * step[1, :, None]
            if column:
                weights = weights.reshape(2 ** (column - 1), 2, 2, -1) * agree[..., None]
        log_z += np.log(weights.sum())
        weights /= weights.sum()
    return log_z


def lattice(image):
    """The field and the coupling of one binary image, whose shorter side is at most about 16."""
    image = np.asarray(image)
    agreements = np.sum(image[1:] == image[:-1]) + np.sum(image[:, 1:] == image[:, :-1])

    def loss(theta):
        return lattice_log_normaliser(image.shape, *theta) - theta @ [image.sum(), agreements]

    estimate = optimize.minimize(loss, np.zeros(2), tol=1e-3).x
    return _with_errors(estimate, approx_hess(estimate, loss))


def ordinal_network_with_gaps(y, levels):
    """The same as `ordinal_network`, from the likelihood of the cells that are not NaN."""
    y = np.asarray(y, float)
    states = np.indices([levels] * y.shape[1]).reshape(y.shape[1], -1).T
    first, second = np.triu_indices(y.shape[1], 1)
    at_level = (states[:, :, None] == np.arange(1, levels)).reshape(len(states), -1)
    every = np.hstack([at_level, states[:, first] * states[:, second]]).astype(float)
    numbers = np.arange(len(states)).reshape([levels] * y.shape[1])
    agreeing = [numbers[tuple(slice(None) if np.isnan(v) else int(v) for v in row)] for row in y]
    several = [own.ravel() for own in agreeing if own.size > 1]
    observed = every[[own.item() for own in agreeing if own.size == 1]].sum(0)

    def moments(theta, statistics):
        log_q = statistics @ theta
        chances = special.softmax(log_q)
        mean = chances @ statistics
        centred = statistics - mean
        return special.logsumexp(log_q), mean, centred.T * chances @ centred

    def parts(theta):
        whole, given = moments(theta, every), [moments(theta, every[own]) for own in several]
        value, slope, bend = (len(y) * whole[k] - sum(g[k] for g in given) for k in range(3))
        return value - observed @ theta, slope - observed, bend

    found = optimize.minimize(
        lambda theta: parts(theta)[:2],
        np.zeros(every.shape[1]),
        jac=True,
        hess=lambda theta: parts(theta)[2],
        method="trust-exact",
    )
    assert found.jac @ np.linalg.solve(found.hess, found.jac) < 1e-6, "no maximum"
    return _with_errors(found.x, found.hess)
