"""Do 95% intervals cover with missing cells, clusters and sampling weights?

    python tests/benchmarks/rows_study.py [DESIGN ...] [--kinds binary] [--sets 200] [--mcmc]

Data come from enumeration. Intervals are the calibration's normal approximation times the default
priors, or with --mcmc quantiles from `fit`. `plain` is the same analysis with incomplete rows
dropped, or with clusters or weights ignored.
"""

import argparse
import logging
import sys
from pathlib import Path

import liesel.model as lsl
import numpy as np

import liesel_dfd as dfd

sys.path.insert(0, str(Path(__file__).parents[1]))
from surveys import Network, blanked, by_answers, by_chance, in_turn

KINDS = {"binary": (8, 2), "ordinal": (5, 4)}
ROWS = 1000


def with_gaps(pattern):
    def draw(network, rng):
        y = network.rows(rng, ROWS)
        return blanked(y, pattern(rng, y)), {"missing": "impute"}, {"missing": "drop"}

    return draw


def with_clusters(clusters, size):
    def draw(network, rng):
        y, label = network.clustered(rng, clusters, size)
        return y, {"cluster": label}, {}

    return draw


def with_weights(network, rng):
    y, weights = network.weighted(rng, ROWS)
    return y, {"weights": weights}, {}


DESIGNS = {
    "chance_10": with_gaps(lambda rng, y: by_chance(y.shape, 0.1)),
    "chance_30": with_gaps(lambda rng, y: by_chance(y.shape, 0.3)),
    "answers_10": with_gaps(lambda rng, y: by_answers(rng, y, 0.1)),
    "answers_30": with_gaps(lambda rng, y: by_answers(rng, y, 0.3)),
    "none_complete": with_gaps(lambda rng, y: in_turn(y.shape)),
    "300_of_4": with_clusters(300, 4),
    "30_of_20": with_clusters(30, 20),
    "10_of_60": with_clusters(10, 60),
    "weights": with_weights,
}


def interval(network, y, options, mcmc, seed):
    """The estimates and the intervals' ends: the couplings, and then the fields or thresholds."""
    top = network.levels - 1
    family = dfd.Ising() if top == 1 else dfd.OrdinalMRF(network.levels)
    var = dfd.response(family, y, **options)
    if mcmc:
        fit = dfd.fit(var, seed=seed, num_chains=2, show_progress=False)
        return dfd.summary(fit)[["mean", "lower", "upper"]].to_numpy().T
    found = dfd.calibrate(lsl.Model([var]), seed=seed)
    own = np.tile(5.0 * np.arange(1, top + 1), network.sites)
    prior = np.diag(np.append(np.full(len(network.truth[1]), 1 / top), own) ** 2)
    gain = np.linalg.solve(prior + found.covariance, prior).T
    mean, sd = gain @ found.table()["estimate"], np.sqrt(np.diag(gain @ found.covariance))
    return mean, mean - 1.96 * sd, mean + 1.96 * sd


def study(network, design, sets, mcmc, plain_sets):
    truth, found = np.append(network.truth[1], network.truth[0]), {"": [], "plain_": []}
    for seed in range(sets):
        y, options, plain = design(network, np.random.default_rng(seed + 1))
        found[""].append(interval(network, y, options, mcmc, seed))
        if seed < plain_sets and not np.isnan(y).any(1).all():
            found["plain_"].append(interval(network, y, plain, False, seed))
    figures = {}
    for name, values in found.items():
        if values:
            mean, lower, upper = np.swapaxes(values, 0, 1)
            coverage = np.mean((lower <= truth) & (truth <= upper), axis=0)
            error = np.sqrt(np.mean((mean - truth) ** 2, axis=0))
            width = np.sqrt(np.mean((upper - lower) ** 2, axis=0)) / 3.92 / error
            own = {"mean": coverage.mean(), "worst": coverage.min(), "rmse": error.mean()}
            figures |= {name + key: value for key, value in (own | {"width": width.mean()}).items()}
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=DESIGNS)
    parser.add_argument("--kinds", nargs="*", default=KINDS)
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--plain-sets", type=int, default=50)
    parser.add_argument("--mcmc", action="store_true")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in args.designs:
        for kind in args.kinds:
            network = Network(*KINDS[kind])
            figures = study(network, DESIGNS[name], args.sets, args.mcmc, args.plain_sets)
            print(name, kind, *(f"{key}={value:.3f}" for key, value in figures.items()), flush=True)
