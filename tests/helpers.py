"""Data, models and a sampler call that several test files share."""

import contextlib
import json
from pathlib import Path

import arviz as az
import jax
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd

import liesel_dfd as dfd
from liesel_dfd._jax import program

SHARED = Path(__file__).parents[2] / "shared" / "data"


def shared(name):
    """A table or stored answers from an optional folder beside the clone."""
    if not SHARED.exists():
        pytest.skip("needs the real data in ../shared/data")
    path = SHARED / name
    return json.loads(path.read_text()) if path.suffix == ".json" else pd.read_csv(path)


def slow_except(values, *fast):
    """Cases of one test argument, of which only `fast` are in the fast suite."""
    assert set(fast) <= set(values)
    return [pytest.param(v, marks=() if v in fast else pytest.mark.slow) for v in values]


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def forget_programs():
    """Start the cache afresh, so that it is not emptied in the middle of a test."""
    program._compiled_once.cache_clear()


def normal(name, shape=(), scale=2.5):
    return lsl.Var.new_param(np.zeros(shape), lsl.Dist(tfd.Normal, 0.0, scale), name=name)


def model_of(y, node):
    return lsl.Model([lsl.Var.new_obs(y, node, name="y")])


def cmp_regression(y, covariates, **options):
    """A CMP model whose covariates act on the log rate."""
    return lsl.Model([dfd.response(dfd.CMP("rate"), y, covariates=covariates, **options)])


def coin_flips(seed=42):
    return np.random.default_rng(seed).binomial(1, np.linspace(0.2, 0.7, 10), (100, 10))


def coin_model(y=None, kind=dfd.DFD, **options):
    """Coins with the non-centred hierarchical prior of the first tutorial."""
    sigma = lsl.Var.new_param(1.0, lsl.Dist(tfd.HalfCauchy, 0.0, 3.0), name="sigma")
    y = coin_flips() if y is None else y
    parts = normal("mu", scale=5.0), sigma, normal("z", y.shape[1], 1.0)
    alpha = lsl.Var.new_calc(lambda mu, sigma, z: mu + sigma * z, *parts, name="alpha")
    return model_of(y, kind(lambda y, alpha: alpha @ y, space=dfd.Binary(), alpha=alpha, **options))


def ising_rows(rng, field, coupling, rows, sweeps=60):
    """Rows from an Ising model, by a plain Gibbs sampler. `coupling` is the upper triangle."""
    sites = len(field)
    matrix = np.zeros((sites, sites))
    matrix[np.triu_indices(sites, 1)] = coupling
    matrix += matrix.T
    y = rng.integers(0, 2, (sites, rows)).astype(float)
    for _ in range(sweeps):
        for g, noise in enumerate(rng.logistic(size=y.shape)):
            y[g] = noise < field[g] + matrix[g] @ y
    return y.T.astype(int)


def run(model, engine=dfd.LieselMCMC, **options):
    options = {"seed": 1, "num_chains": 4, "adaptation": 500, "posterior": 1000} | options
    return engine(model).run_for_epochs(show_progress=False, **options)


def fit(model, **options):
    """Posterior draws by name, after attaching NUTS."""
    dfd.attach_nuts(model)
    return jax.device_get(run(model, **options).get_posterior_samples())


def worst_rhat(draws):
    return max(
        float(np.nanmax(az.rhat(value, chain_axis=0, draw_axis=1))) for value in draws.values()
    )
