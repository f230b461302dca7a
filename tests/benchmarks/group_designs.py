"""Designs for the coverage study in which priors or bounds matter, so that it needs MCMC.

Each design takes a generator and returns an observed variable and the truth by variable name.
"""

import itertools
from functools import partial

import liesel.model as lsl
import liesel_gam as gam
import numpy as np
import pandas as pd
import tensorflow_probability.substrates.jax.distributions as tfd
from scipy.special import softmax

import liesel_dfd as dfd


def drawn(rng, log_q):
    """One index for each row of unnormalised log-probabilities."""
    return (softmax(log_q, axis=1).cumsum(1) < rng.random((len(log_q), 1))).sum(1)


def network_in_groups(rng, groups, rows, sd):
    """Six binary sites in a chain, whose fields share one normal effect for each group."""
    states = np.array(list(itertools.product((0, 1), repeat=6)))
    first, second = np.triu_indices(6, 1)
    truth = {"intercept": np.full(6, -0.7), "coupling": 0.5 * (second == first + 1), "group_sd": sd}
    group = np.repeat(np.arange(groups), rows)
    log_q = states @ truth["intercept"] + (states[:, first] * states[:, second]) @ truth["coupling"]
    effects = rng.normal(0, sd, groups)[group, None]
    return states[drawn(rng, log_q + effects * states.sum(1))], group, truth


def network(groups, rows, sd, rng):
    y, group, truth = network_in_groups(rng, groups, rows, sd)
    return dfd.response(dfd.Ising(), y, random_intercept=group), truth


def counts(groups, rows, rng, **options):
    """Poisson counts, with one covariate that varies within groups and one between them."""
    group = np.repeat(np.arange(groups), rows)
    x = np.column_stack([rng.normal(size=len(group)), group % 2])
    truth = {"intercept": 1.0, "slopes": np.array([0.3, -0.2]), "group_sd": 0.5}
    y = rng.poisson(np.exp(1 + x @ truth["slopes"] + rng.normal(0, 0.5, groups)[group]))
    truth |= {} if "dispersion" in options else {"dispersion": 1.0}
    return dfd.response(dfd.CMP(), y, covariates=x, random_intercept=group, **options), truth


def smooth(rng, rows=400):
    """Poisson counts along a sine, under a P-spline. The truth is the curve at ten points."""
    frame = pd.DataFrame({"x": np.linspace(0, 1, rows)})
    curve = 1 + 0.7 * np.sin(2 * np.pi * frame["x"].to_numpy())
    intercept = lsl.Var.new_param(0.0, lsl.Dist(tfd.Normal, 0.0, 10.0), name="intercept")
    log_mean = gam.AdditivePredictor("log_mean", intercept=intercept)
    log_mean += gam.TermBuilder.from_df(frame, default_inference=None).ps("x", k=12)
    y = dfd.response(dfd.CMP(), rng.poisson(np.exp(curve)), log_mean=log_mean)
    points = np.where(np.arange(rows) % (rows // 10) == rows // 20, curve, np.nan)
    return y, {"log_mean": points, "dispersion": 1.0}


def geometric(rng, rows=400):
    """Counts whose dispersion is 0, at the bound of its prior."""
    x = rng.normal(size=(rows, 2))
    truth = {"intercept": 1.0, "slopes": np.array([0.3, 0.0])}
    y = rng.geometric(1 / (1 + np.exp(1 + x @ truth["slopes"]))) - 1
    return dfd.response(dfd.CMP(), y, covariates=x), truth


def positive_couplings(rng, rows=500):
    """A network whose couplings cannot be negative, with ten of fifteen close to that bound."""
    states = np.array(list(itertools.product((0, 1), repeat=6)))
    first, second = np.triu_indices(6, 1)
    truth = {"field": np.full(6, -0.7), "coupling": np.where(second == first + 1, 0.8, 0.15)}
    log_q = states @ truth["field"] + (states[:, first] * states[:, second]) @ truth["coupling"]
    y = states[drawn(rng, np.tile(log_q, (rows, 1)))]
    coupling = lsl.Var.new_param(np.full(15, 0.1), lsl.Dist(tfd.HalfNormal, 1.0), name="coupling")
    return dfd.response(dfd.Ising(), y, coupling=coupling), truth


GROUP_DESIGNS = {
    "counts_200x1": partial(counts, 200, 1, dispersion=1.0),
    "counts_200x3": partial(counts, 200, 3),
    "counts_50x10": partial(counts, 50, 10),
    "neighbours_50x10": partial(counts, 50, 10, loss=dfd.LogisticRatio),
    "smooth": smooth,
    "network_150x4": partial(network, 150, 4, 1.0),
    "network_60x10": partial(network, 60, 10, 0.7),
    "geometric": geometric,
    "positive_couplings": positive_couplings,
}
