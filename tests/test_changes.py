"""Changing a model after it is built or calibrated."""

import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.bijectors as tfb
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import coin_flips, model_of

import liesel_dfd as dfd

FLIPS = coin_flips()[:, :3]


def coins(method):
    scale = lsl.Var.new_param(1.0, lsl.Dist(tfd.HalfNormal, 2.0), name="scale")
    prior = lsl.Dist(tfd.Normal, lsl.Var.new_value(0.0, name="centre"), scale)
    field = lsl.Var.new_param(np.zeros(3), prior, name="field")
    model = model_of(FLIPS, dfd.Pseudolikelihood(dfd.Ising(), field=field, coupling=0.0))
    dfd.calibrate(model, method, resamples=20)
    return model


@pytest.mark.parametrize(
    ("name", "attribute", "new"),
    [
        ("centre", "value", lambda: 1.0),
        ("field", "dist_node", lambda: lsl.Dist(tfd.Laplace, 0.0, 1.0)),
        ("scale", "dist_node", lambda: lsl.Dist(tfd.HalfNormal, 0.1)),
    ],
)
def test_a_new_prior_makes_a_scalar_calibration_stale(name, attribute, new):
    model = coins("scalar")
    setattr(model.vars[name], attribute, new())
    with pytest.raises(dfd.NotCalibratedError, match=r"stale.*prior"):
        dfd.attach_nuts(model)
    dfd.calibrate(model, "scalar", resamples=20)
    assert np.isfinite(model.log_prob)


def test_moving_or_transforming_a_parameter_is_no_new_prior():
    model = coins("scalar")
    before = model.log_lik
    model.vars["scale"].value = 3.0
    model.vars["scale"].transform(tfb.Exp())
    assert model.update_graph().log_lik == before > -np.inf


def test_the_default_calibration_rests_on_the_priors_of_group_effects_alone():
    spread = lsl.Var.new_param(0.5, name="spread")
    groups = np.arange(len(FLIPS)) % 10
    model = lsl.Model([dfd.response(dfd.Ising(), FLIPS, random_intercept=groups, group_sd=spread)])
    dfd.calibrate(model)
    model.vars["coupling"].dist_node = lsl.Dist(tfd.Laplace, 0.0, 1.0)
    model.vars["group_effects"].name = "people"
    # As a kernel of the user's would move it.
    spread.value = 0.7
    assert np.isfinite(model.log_prob)
    model.vars["people"].dist_node = lsl.Dist(tfd.Normal, 0.0, 10.0)
    with pytest.raises(dfd.NotCalibratedError, match=r"stale.*prior"):
        dfd.attach_nuts(model)


@pytest.mark.parametrize("method", ["sandwich", "scalar"])
def test_new_names_keep_the_calibration(method):
    model = coins(method)
    model.vars["field"].value = np.float32([0.3, -0.2, 0.1])
    before = model.log_prob
    model.prefix_names("first_")
    model.vars["first_field"].name = "bias"
    assert model.log_prob == before > -np.inf
    model.vars["first_y"].value = FLIPS[:50]
    assert model.log_prob == -np.inf


def test_a_refused_value_does_not_stay():
    x = lsl.Var.new_obs(np.ones((100, 2)), name="x")
    slopes = lsl.Var.new_param(np.ones((2, 3)), name="slopes")
    inputs = {
        "field": lsl.Var.new_calc(lambda x, slopes: x @ slopes, x, slopes),
        "coupling": lsl.Var.new_value(np.zeros((3, 3)), name="coupling"),
    }
    model = model_of(FLIPS, dfd.Pseudolikelihood(dfd.Ising(), temperature=1.0, **inputs))
    before = model.log_prob
    for name, value in [("coupling", np.tri(3)), ("x", np.ones((9, 2))), ("slopes", np.ones(5))]:
        old = model.vars[name].value
        with pytest.raises((ValueError, RuntimeError)):
            model.vars[name].value = value
        assert model.vars[name].value is old
        assert model.update().log_prob == before
    slopes.value = np.zeros((2, 3))
    assert model.log_prob == pytest.approx(-FLIPS.size * np.log(2))
