"""Posteriors on so many rows that a plain float32 sum of the loss is too coarse to sample."""

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
from helpers import model_of, normal, run, worst_rhat
from jax.scipy.special import gammaln

import liesel_dfd as dfd
from liesel_dfd._jax.precision import in_float64

ROWS = 10**6


def coins(rng, kind=dfd.DFD):
    y = rng.binomial(1, np.linspace(0.1, 0.6, 10), (ROWS, 10))
    node = kind(lambda y, alpha: alpha @ y, space=dfd.Binary(), alpha=normal("alpha", 10))
    return model_of(y, node)


def large_counts(rng):
    """Each log q is 200 times its differences, and calibration stretches the log-ratios."""

    def log_q(y, a, b):
        return jnp.sum(a * y - jnp.exp(b) * gammaln(y + 1))

    node = dfd.LogisticRatio(log_q, space=dfd.Counts(), a=normal("a"), b=normal("b"))
    return model_of(rng.poisson(300, (ROWS // 10, 1)), node)


def ratings(rng):
    return lsl.Model([dfd.response(dfd.OrdinalMRF(3), rng.binomial(2, 0.3, (ROWS, 3)))])


def counts(rng):
    return lsl.Model([dfd.response(dfd.CMP(), rng.poisson(5, ROWS), loss=dfd.DFD)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "engine"),
    [
        (coins, gs.LieselMCMC),
        *((m, dfd.LieselMCMC) for m in (coins, large_counts, ratings, counts)),
    ],
)
def test_the_posterior_is_the_normal_limit_that_float64_gives(make, engine):
    model = make(np.random.default_rng(0))
    limit = dfd.calibrate(model)
    log_prob = model.log_prob
    dfd.attach_nuts(model, max_treedepth=5)
    results = run(model, engine, adaptation=200, posterior=800)
    draws = jax.device_get(results.get_posterior_samples())
    for name, error in limit.std_error.items():
        scores = (draws[name] - limit.estimate[name]) / error
        np.testing.assert_allclose(scores.mean((0, 1)), 0, atol=0.2)
        np.testing.assert_allclose(scores.std((0, 1)), 1, rtol=0.1)
    assert worst_rhat(draws) < 1.02
    assert model.update().log_prob == log_prob


def test_a_float64_part_can_be_vectorised_and_differentiated_twice():
    def cube(inputs):
        return (inputs["x"] ** 3 + 1e9) - 1e9 + inputs["k"]

    def function(x):
        return in_float64(cube, cube, {"x": x, "k": jnp.int32(1)})

    x = np.float32([0.5, 2])
    for expected in (x**3 + 1, 3 * x**2, 6 * x):
        np.testing.assert_allclose(jax.jit(jax.vmap(function))(x), expected, rtol=1e-6)
        function = jax.grad(function)
