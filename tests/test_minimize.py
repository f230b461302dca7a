import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import coin_flips, coin_model, model_of, normal
from scipy import optimize
from scipy.special import logit

import liesel_dfd as dfd


@pytest.mark.parametrize("kind", [dfd.DFD, dfd.LogisticRatio, dfd.Pseudolikelihood])
def test_coins_give_the_maximum_likelihood_estimate(kind):
    model = coin_model(kind=kind)
    estimate = dfd.minimize(model)
    np.testing.assert_allclose(estimate.position["alpha"], logit(coin_flips().mean(0)), atol=1e-4)
    assert list(estimate.position) == ["alpha"]
    assert not model.vars["z"].value.any()


def test_published_loss_of_the_coins():
    node = dfd.DFD(lambda y, a: a @ y, space=dfd.Binary(), temperature=1, a=np.linspace(-1, 1, 10))
    assert model_of(coin_flips(), node).log_prob == pytest.approx(1570.3746, abs=1e-3)


def test_a_parameter_needs_no_prior():
    alpha = lsl.Var.new_param(np.zeros(10), name="alpha")
    position = dfd.minimize(model_of(coin_flips(), dfd.DFD(dfd.Ising(), field=alpha))).position
    np.testing.assert_allclose(position["alpha"], logit(coin_flips().mean(0)), atol=1e-4)


def odds_model(y, transform=False, temperature=1.0):
    odds = lsl.Var.new_param(1.0, lsl.Dist(tfd.Gamma, 3.0, 4.0), name="odds")
    if transform:
        odds.transform()
    field = lsl.Var.new_calc(jnp.log, odds)
    return model_of(y, dfd.Pseudolikelihood(dfd.Ising(), temperature=temperature, field=field))


@pytest.mark.parametrize("transform", [False, True])
def test_the_mode_is_on_the_parameters_own_scale(transform):
    model = odds_model(np.repeat([[1], [0]], [7, 3], axis=0), transform)
    assert dfd.minimize(model).position["odds"] == pytest.approx(7 / 3, rel=1e-4)
    mode = optimize.brentq(lambda o: 7 / o - 10 / (1 + o) + 2 / o - 4, 0.1, 5)
    assert dfd.minimize(model, prior=True).position["odds"] == pytest.approx(mode, rel=5e-3)


def test_the_estimate_stays_in_the_priors_support():
    field = lsl.Var.new_param(np.ones(10), lsl.Dist(tfd.HalfNormal, 1.0), name="field")
    position = dfd.minimize(model_of(coin_flips(), dfd.DFD(dfd.Ising(), field=field))).position
    np.testing.assert_allclose(position["field"], logit(coin_flips().mean(0)).clip(0), atol=1e-4)


def test_an_ordinary_likelihood_counts_too():
    theta = normal("theta")
    node = dfd.Pseudolikelihood(dfd.Ising(), temperature=1.0, field=theta)
    more = lsl.Var.new_obs(np.ones(10), lsl.Dist(tfd.Bernoulli, logits=theta), name="more")
    model = lsl.Model([lsl.Var.new_obs(np.eye(10, 1, dtype=int), node, name="y"), more])
    assert dfd.minimize(model).position["theta"] == pytest.approx(logit(11 / 20), abs=5e-3)


def test_separation_is_not_reported_as_a_minimum():
    y = coin_flips()
    y[y[:, 0] == 1, 1] = 0
    model = lsl.Model([dfd.response(dfd.Ising(), y[:, :4])])
    with pytest.raises(dfd.ConvergenceError, match=r"along coupling\[0-1\]"):
        dfd.minimize(model)
