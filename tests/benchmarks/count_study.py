"""Do the 95% intervals of default fits to counts cover 95%?

    python tests/benchmarks/count_study.py [DESIGN ...] [--sets 100] [--loss LogisticRatio]

Data come from plain sums over the counts, not from the package. Intervals are quantiles of the
draws of `dfd.fit`; with --normal, they are the calibration's normal approximation.
"""

import argparse
import sys
import time
import warnings
from functools import cache, partial
from pathlib import Path

import liesel.model as lsl
import numpy as np
from scipy import special

import liesel_dfd as dfd

sys.path.insert(0, str(Path(__file__).parents[1]))
from exact import cmp_with_mean

ROWS = 300
ARM = np.arange(ROWS) % 2
distribution = cache(cmp_with_mean)


def cmp_rows(rng, means, dispersions):
    y = np.zeros(len(means), int)
    means, dispersions = np.broadcast_arrays(means, dispersions)
    for case in sorted(set(zip(means, dispersions, strict=True))):
        counts, log_p, _ = distribution(*case)
        rows = (means == case[0]) & (dispersions == case[1])
        y[rows] = rng.choice(counts, rows.sum(), p=special.softmax(log_p))
    return y


def alone(mean, dispersion, rng):
    truth = {"dispersion": dispersion, "log_rate": distribution(mean, dispersion)[2]}
    return dfd.CMP(), cmp_rows(rng, np.full(ROWS, mean), dispersion), {}, truth


def two_arms(mean, dispersion, rng):
    truth = {"intercept": np.log(mean), "slopes": 0.4}
    # No interval holds the bound itself.
    truth |= {"dispersion": dispersion} if dispersion else {}
    y = cmp_rows(rng, mean * np.exp(0.4 * ARM), dispersion)
    return dfd.CMP(), y, {"covariates": ARM}, truth


def exposure(dispersion, rng):
    exposures = np.resize([1, 1, 2], ROWS) * (1 + 2 * ARM)
    truth = {"dispersion": dispersion, "intercept": np.log(2), "slopes": 0.0}
    y = cmp_rows(rng, 2.0 * exposures, dispersion)
    return dfd.CMP(), y, {"covariates": ARM, "offset": np.log(exposures)}, truth


def extra_zeros(rng):
    y = cmp_rows(rng, 6 * np.exp(0.4 * ARM), 0.5 * np.exp(ARM)) * (rng.random(ROWS) > 0.25)
    truth = {"intercept": np.log(6), "slopes": 0.4, "zero_inflation": 0.25}
    truth |= {"dispersion_intercept": np.log(0.5), "dispersion_slopes": 1.0}
    return dfd.CMP(zero_inflated=True), y, {"covariates": ARM, "dispersion_covariates": ARM}, truth


def network(rng):
    truth = {
        "dispersion": np.array([0.5, 1.0, 1.5]),
        "field": np.array([0.8, 1.3, 1.8]),
        "repulsion": np.array([0.05, 0.02, 0.035]),
    }
    states = np.indices((35, 20, 15)).reshape(3, -1).T
    pairs = states[:, [0, 0, 1]] * states[:, [1, 2, 2]]
    log_q = states @ truth["field"] - pairs @ truth["repulsion"]
    log_q -= special.gammaln(states + 1) @ truth["dispersion"]
    return dfd.CountMRF(), rng.choice(states, ROWS, p=special.softmax(log_q)), {}, truth


# A mean of 1 with a dispersion of 30 gives nothing but ones.
DESIGNS = {
    **{
        f"mean_{mean:g}_dispersion_{dispersion:g}": partial(two_arms, mean, dispersion)
        for mean in (1, 10, 100, 1e5)
        for dispersion in (0.02, 1, 30 if mean > 1 else 5)
    },
    "geometric": partial(two_arms, 5, 0),
    "wide": partial(alone, 100, 0.02),
    "tight": partial(alone, 28, 30),
    "huge": partial(alone, 1e5, 1),
    "moderate": partial(alone, 10, 0.5),
    "exposure_overdispersed": partial(exposure, 0.2),
    "exposure_underdispersed": partial(exposure, 4.0),
    "extra_zeros": extra_zeros,
    "network": network,
}


def intervals(model, names, seed, normal):
    """The lower and upper ends, and whether the chains converged."""
    if normal:
        found = dfd.calibrate(model, seed=seed)
        estimate, error = (
            np.concatenate([np.ravel(values[name]) for name in names])
            for values in (found.estimate, found.std_error)
        )
        return estimate - 1.96 * error, estimate + 1.96 * error, True
    fit = dfd.fit(model, seed=seed, num_chains=2, show_progress=False)
    draws = fit.results.get_posterior_samples()
    draws = np.concatenate([np.reshape(draws[k], (*draws[k].shape[:2], -1)) for k in names], 2)
    return *np.quantile(draws, [0.025, 0.975], axis=(0, 1)), fit.converged


def study(design, sets, loss=None, normal=False):
    covered, converged = [], []
    for seed in range(sets):
        family, y, options, truth = design(np.random.default_rng([seed, 2027]))
        model = lsl.Model([dfd.response(family, y, loss=loss, **options)])
        try:
            lower, upper, settled = intervals(model, list(truth), seed, normal)
        except dfd.IllPosedError:
            continue
        values = np.concatenate([np.ravel(value) for value in truth.values()])
        covered.append((lower <= values) & (values <= upper))
        converged.append(settled)
    coverage = np.mean(covered, axis=0) if covered else np.full(1, np.nan)
    return {
        "refused": sets - len(covered),
        "unconverged": len(converged) - sum(converged),
        "mean": coverage.mean(),
        "worst": coverage.min(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--sets", type=int, default=100)
    parser.add_argument("--loss", type=partial(getattr, dfd))
    parser.add_argument("--normal", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", dfd.ConvergenceWarning)
    for name in args.designs:
        began, figures = (
            time.process_time(),
            study(DESIGNS[name], args.sets, args.loss, args.normal),
        )
        figures["cpu_seconds"] = time.process_time() - began
        print(name, *(f"{k}={v:.4g}" for k, v in figures.items()), flush=True)
