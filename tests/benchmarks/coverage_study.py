"""Do calibrated 95% intervals cover 95%?

    python tests/benchmarks/coverage_study.py [DESIGN ...] [--sets 400] [--mcmc]

Data come from enumeration or from a plain Gibbs sampler, not from the package. Intervals are the
calibration's normal approximation times the normal prior, or with --mcmc quantiles of NUTS draws.
Width is the root mean square half-width over 1.96 times the estimate's error across data sets.
The designs with groups, smooths and bounds always use MCMC, and print a line for each variable.
"""

import argparse
import itertools
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import liesel.model as lsl
import numpy as np
from scipy.special import gammaln, logit, softmax

import liesel_dfd as dfd

sys.path.insert(0, str(Path(__file__).parents[1]))
from group_designs import GROUP_DESIGNS
from helpers import fit, ising_rows, model_of, normal


@dataclass
class Design:
    draw: Callable  # rng -> data, truth by name
    node: Callable  # loss class, variables by name -> node
    prior_sd: dict
    losses: tuple


def listed(states, log_q, rows):
    return lambda rng: states[rng.choice(len(states), rows, p=softmax(log_q))]


def family(energy):
    return lambda kind, variables: kind(energy, **variables)


def coins(biases, rows):
    def draw(rng):
        return rng.binomial(1, biases, (rows, len(biases))), {"field": logit(biases)}

    return Design(draw, family(dfd.Ising()), {"field": 5.0}, (dfd.DFD, dfd.Pseudolikelihood))


def pairs_of(states):
    first, second = np.triu_indices(states.shape[1], 1)
    return states[:, first] * states[:, second]


def ising(ones, rows):
    states = np.array(list(itertools.product((0, 1), repeat=10)))
    coupling = np.random.default_rng(0).normal(0, 0.3, 45)
    field = np.zeros(10)
    for _ in range(200):
        field += 0.5 * (
            logit(ones) - logit(softmax(states @ field + pairs_of(states) @ coupling) @ states)
        )
    sample = listed(states, states @ field + pairs_of(states) @ coupling, rows)
    losses = (dfd.DFD,) * (ones == 0.5 and rows >= 1000) + (dfd.Pseudolikelihood,)
    truth, priors = {"field": field, "coupling": coupling}, {"field": 5.0, "coupling": 1.0}
    return Design(lambda rng: (sample(rng), truth), family(dfd.Ising()), priors, losses)


def ordinal(rows=1000):
    rng, states = np.random.default_rng(0), np.array(list(itertools.product(range(4), repeat=4)))
    coupling = rng.normal(0, 0.1, 6)
    thresholds = np.array([0.4, 0.4, 0.0]) + rng.normal(0, 0.2, (4, 3))
    own = np.pad(thresholds, ((0, 0), (1, 0)))[np.arange(4), states].sum(1)
    sample = listed(states, own + pairs_of(states) @ coupling, rows)
    truth, priors = (
        {"thresholds": thresholds, "coupling": coupling},
        {"thresholds": 5.0, "coupling": 1.0},
    )
    losses = (dfd.DFD, dfd.LogisticRatio, dfd.Pseudolikelihood)
    return Design(lambda rng: (sample(rng), truth), family(dfd.OrdinalMRF(4)), priors, losses)


def regression(rows=1000):
    rng, counts = np.random.default_rng(0), np.arange(100)
    x = np.column_stack([np.ones(rows), rng.uniform(-1, 1, rows), rng.integers(0, 2, rows)])
    truth = {"beta": np.array([1.2, 0.4, -0.3]), "dispersion": np.array(0.9)}
    log_q = np.outer(x @ truth["beta"], counts) - truth["dispersion"] * gammaln(counts + 1)
    below = softmax(log_q, axis=1).cumsum(1)

    def node(kind, variables):
        log_rate = lsl.Var.new_calc(lambda x, beta: (x * beta).sum(1), x, variables["beta"])
        return kind(dfd.CMP(), log_rate=log_rate, dispersion=variables["dispersion"])

    def draw(rng):
        return (below < rng.random((rows, 1))).sum(1), truth

    return Design(draw, node, {"beta": 5.0, "dispersion": 5.0}, (dfd.DFD, dfd.LogisticRatio))


def from_prior(sites=30, rows=150):
    priors = {"field": 0.5, "coupling": 0.3}

    def draw(rng):
        field = rng.normal(0, priors["field"], sites)
        coupling = rng.normal(0, priors["coupling"], sites * (sites - 1) // 2)
        return ising_rows(rng, field, coupling, rows, 200), {"field": field, "coupling": coupling}

    return Design(draw, family(dfd.Ising()), priors, (dfd.Pseudolikelihood,))


def one_lattice(side=50, field=-0.3, coupling=0.5):
    black = np.indices((side, side)).sum(0) % 2 == 0

    def draw(rng):
        spins = np.pad(rng.choice([-1.0, 1.0], (side, side)), 1)
        for colour in [black, ~black] * 150:
            near = spins[:-2, 1:-1] + spins[2:, 1:-1] + spins[1:-1, :-2] + spins[1:-1, 2:]
            chances = 1 / (1 + np.exp(-field - coupling * near[colour]))
            spins[1:-1, 1:-1][colour] = np.where(rng.random(len(chances)) < chances, 1, -1)
        truth = {"field": np.array(field), "coupling": np.array(coupling)}
        return (spins[None, 1:-1, 1:-1] > 0).astype(int), truth

    priors = {"field": 2.5, "coupling": 1.0}
    return Design(draw, family(dfd.Lattice()), priors, (dfd.Pseudolikelihood,))


DESIGNS = {
    "ten_coins": lambda: coins(np.linspace(0.2, 0.7, 10), 100),
    "rare_coins": lambda: coins(np.geomspace(0.02, 0.5, 10), 1000),
    "balanced_1000": lambda: ising(0.5, 1000),
    "balanced_200": lambda: ising(0.5, 200),
    "sparse_1000": lambda: ising(0.1, 1000),
    "sparse_200": lambda: ising(0.1, 200),
    "ordinal": ordinal,
    "regression": regression,
    "from_prior": from_prior,
    "one_lattice": one_lattice,
}


def flat(values, names, lead=()):
    return np.concatenate([np.reshape(values[name], (*lead, -1)) for name in names], axis=-1)


def interval(model, design, mcmc, seed):
    """The estimate and the interval's ends, for the variables in alphabetical order."""
    calibration, names = dfd.calibrate(model, seed=seed), sorted(design.prior_sd)
    if mcmc:
        draws = flat(
            fit(model, seed=seed, num_chains=2, adaptation=150, posterior=400), names, (800,)
        )
        return draws.mean(0), *np.quantile(draws, [0.025, 0.975], axis=0)
    sds = {k: np.full(v.shape, design.prior_sd[k]) for k, v in calibration.estimate.items()}
    prior, data = np.diag(flat(sds, names) ** 2), calibration.covariance
    gain = np.linalg.solve(prior + data, prior).T
    mean, sd = gain @ flat(calibration.estimate, names), np.sqrt(np.diag(gain @ data))
    return mean, mean - 1.96 * sd, mean + 1.96 * sd


def study(design, kind, sets, mcmc=False):
    errors, covered, widths = [], [], []
    for seed in range(sets):
        y, truth = design.draw(np.random.default_rng(seed + 1))
        variables = {k: normal(k, np.shape(truth[k]), sd) for k, sd in design.prior_sd.items()}
        model = model_of(y, design.node(kind, variables))
        try:
            estimate, lower, upper = interval(model, design, mcmc, seed)
        except dfd.IllPosedError:
            continue
        truth = flat(truth, sorted(truth))
        errors.append(estimate - truth)
        covered.append((lower <= truth) & (truth <= upper))
        widths.append((upper - lower) / 2 / 1.96)
    coverage = np.mean(covered, axis=0)
    width = np.sqrt(np.mean(np.square(widths), 0) / np.mean(np.square(errors), 0))
    return {
        "refused": sets - len(errors),
        "mean": coverage.mean(),
        "worst": coverage.min(),
        "width": width.mean(),
        "widest": width.max(),
    }


def posterior_study(design, sets):
    """By variable: the coverage, and the mean and sd of errors in posterior sds."""
    found, refused = {}, 0
    for seed in range(sets):
        y, truth = design(np.random.default_rng(seed + 1))
        try:
            with warnings.catch_warnings(action="ignore", category=dfd.ConvergenceWarning):
                run = dfd.fit(
                    y, seed=seed, ess=150, num_chains=2, max_draws=500, show_progress=False
                )
        except dfd.IllPosedError:
            refused += 1
            continue
        samples = dict(run.results.get_posterior_samples())
        if calculated := [name for name in truth if name not in samples]:
            samples |= run.model.predict(samples, predict=calculated)
        for name, true in truth.items():
            known = np.isfinite(np.ravel(true))
            true = np.ravel(true)[known]
            draws = np.reshape(samples[name], (-1, len(known)))[:, known]
            lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
            error = (draws.mean(0) - true) / draws.std(0)
            found.setdefault(name, []).append([(lower <= true) & (true <= upper), error])
    figures = {}
    for name, values in found.items():
        covered, errors = np.swapaxes(values, 0, 1)
        figures[name] = {
            "refused": refused,
            "intervals": covered.size,
            "mean": covered.mean(),
            "worst": covered.mean(0).min(),
            "bias": errors.mean(),
            "spread": errors.std(),
        }
    return figures


def show(*title, figures):
    print(*title, *(f"{key}={value:.4g}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=[*DESIGNS, *GROUP_DESIGNS])
    parser.add_argument("--sets", type=int, default=400)
    parser.add_argument("--mcmc", action="store_true")
    args = parser.parse_args()
    for name in args.designs:
        if name in GROUP_DESIGNS:
            for variable, figures in posterior_study(GROUP_DESIGNS[name], args.sets).items():
                show(name, variable, figures=figures)
            continue
        design = DESIGNS[name]()
        for kind in design.losses:
            show(name, kind.__name__, figures=study(design, kind, args.sets, args.mcmc))
