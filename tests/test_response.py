"""`response`: its priors, its losses, its regressions, and what it refuses."""

from functools import partial

import exact
import jax
import liesel.model as lsl
import numpy as np
import pandas as pd
import public_data
import pytest
import statsmodels.api as sm
import tensorflow_probability.substrates.jax.distributions as tfd
from cases import CASES, SIZES
from helpers import normal, shared
from scipy import ndimage, stats

import liesel_dfd as dfd

RNG = np.random.default_rng(0)
X = pd.DataFrame({"age": RNG.normal(50, 10, 200), "arm": RNG.choice(["a", "b"], 200)})
DESIGN = np.stack([X["age"], X["arm"] == "b"], 1)
BITS = (RNG.logistic(size=(200, 2)) < (DESIGN @ [0.08, -1] - 3.5)[:, None]).astype(int)


def model_for(family, data, **options):
    return lsl.Model([dfd.response(family, data, **options)])


def prior_of(model, name):
    return model.vars[name].dist_node.init_dist()


@pytest.mark.parametrize(
    ("name", "loss", "scales"),
    [
        ("ising", dfd.Pseudolikelihood, {"field": 5, "coupling": 1}),
        ("ordinal_mrf", dfd.Pseudolikelihood, {"thresholds": [5, 10, 15], "coupling": 1 / 3}),
        ("potts", dfd.Pseudolikelihood, {"field": 2.5, "coupling": 1}),
        ("masked_labels", dfd.Pseudolikelihood, {"field": 2.5, "coupling": 1}),
        ("cmp", dfd.Pseudolikelihood, {"log_rate": 10, "dispersion": 5}),
        ("count_mrf", dfd.Pseudolikelihood, {"field": 2.5, "dispersion": 2, "repulsion": None}),
        ("hypergeometric", dfd.Pseudolikelihood, {"log_odds": 2.5}),
        ("exponential", dfd.Pseudolikelihood, {"natural": 5}),
    ],
)
def test_each_family_has_its_stated_priors_and_takes_covariates(name, loss, scales):
    case, rng = CASES[name], np.random.default_rng(1)
    y = case.draw(rng, case.inputs(rng), 200)
    options = {"space": case.space} | ({"sizes": SIZES} if name == "hypergeometric" else {})
    model = model_for(case.energy, y, **options)
    assert type(model.vars["y"].dist_node) is loss
    assert set(model.parameters) == set(scales)
    np.testing.assert_array_equal(model.vars["y"].value, y)
    # Priors on counts widen by a rough estimate of the dispersion.
    tight = (
        prior_of(model, "dispersion").scale / scales["dispersion"] if "dispersion" in scales else 1
    )
    assert 1 <= tight < 3
    if name == "count_mrf":
        scales = scales | {"field": 2.5 * np.log(y.mean(0).max() + 0.5)}
    for key, scale in scales.items():
        np.testing.assert_allclose(
            prior_of(model, key).scale / tight, scale or 0.1 / y.mean(), rtol=1e-6
        )

    # With slopes of zero, the regression is the model without covariates.
    covariates = {"x": rng.normal(size=y.shape[1:])} if name == "masked_labels" else X
    regression = model_for(case.energy, y, covariates=covariates, **options)
    # They start at a dispersion of 1, where a CMP's rate is its mean.
    np.testing.assert_allclose(dfd.pointwise_loss(regression), dfd.pointwise_loss(model), rtol=1e-4)


def test_independent_sites_are_logistic_regressions():
    result = dfd.calibrate(model_for(dfd.Ising(), BITS, covariates=X, coupling=None))
    reference = sm.Logit(BITS[:, 1], sm.add_constant(DESIGN)).fit(disp=False)
    rows = result.table().loc[["intercept[1]", "slopes[age, 1]", "slopes[arm[b], 1]"]]
    np.testing.assert_allclose(rows["estimate"], reference.params, rtol=0.02)
    np.testing.assert_allclose(rows["std_error"], reference.bse, rtol=0.2)


def test_the_intercepts_prior_holds_at_the_means():
    model = model_for(dfd.Ising(), BITS, covariates=X)
    model.vars["slopes"].value = slopes = np.float32([[0.1, 0.2], [1, -1]])
    np.testing.assert_allclose(prior_of(model, "intercept").loc, -DESIGN.mean(0) @ slopes, 1e-5)
    np.testing.assert_allclose(prior_of(model, "slopes").scale[:, 0], 2.5 / DESIGN.std(0), 1e-5)


@pytest.mark.parametrize(
    ("family", "first", "slopes"),
    [
        (dfd.OrdinalMRF(3), "thresholds", np.ones((1, 2))),
        (dfd.Ising(), "field", np.ones((1, 2))),
        (dfd.CMP(), "log_mean", np.ones((1, 2))),
    ],
)
def test_an_offset_is_a_covariate_with_slope_one(family, first, slopes):
    offset = DESIGN[:, 0] / 100
    with_offset = model_for(family, BITS, offset=offset)
    with_slope = model_for(family, BITS, covariates=offset, slopes=slopes)
    with_offset.vars["intercept"].value = with_slope.vars["intercept"].value
    np.testing.assert_allclose(with_offset.vars[first].value, with_slope.vars[first].value, 1e-5)


def test_replacing_inputs():
    field = normal("mine", 2)
    model = model_for(dfd.Ising(), BITS, field=field, coupling=lsl.Dist(tfd.Laplace, 0.0, 0.5))
    assert set(model.parameters) == {"mine", "coupling"}
    assert model.log_prior == pytest.approx(2 * stats.norm(0, 2.5).logpdf(0), rel=1e-5)
    sparse = model_for(dfd.Ising(), BITS, field=0.2, coupling=partial(dfd.horseshoe, scale=1.0))
    assert set(sparse.parameters) == {"coupling_z", "coupling_local", "coupling_global"}


def test_two_responses_share_a_model():
    first = dfd.response(dfd.Ising(), BITS, covariates=X, name="a", temperature=1.0)
    second = dfd.response(dfd.Ising(), BITS, name="b", temperature=2.0)
    model = lsl.Model([first, second])
    assert {"a_slopes", "a_coupling", "b_field", "b_coupling"} <= set(model.parameters)
    assert model.log_lik == pytest.approx(-3 * BITS.size * np.log(2), rel=1e-5)


def test_covariates_follow_the_rows_that_encode_kept():
    table = pd.DataFrame(BITS, dtype=float)
    table.iloc[[0, 7], 0] = np.nan
    model = model_for(dfd.Ising(), dfd.encode(table, missing="drop"), covariates=X)
    np.testing.assert_allclose(model.vars["covariates"].value, np.delete(DESIGN, [0, 7], 0), 1e-6)


@pytest.mark.parametrize(
    ("family", "data", "options", "message"),
    [
        (dfd.Ising, BITS, {}, "parentheses"),
        (dfd.Ising(), BITS, {"couplings": 0.0}, "takes the inputs"),
        (dfd.Ising(), BITS, {"covariates": X, "field": 0.0}, "intercept="),
        (dfd.Ising(), BITS[:150], {"covariates": X}, "200 rows, but the data have 150"),
        (dfd.Ising(), dfd.encode(BITS[:150]), {"covariates": X}, "200 rows, but the data have 150"),
        (dfd.Ising(), pd.DataFrame(BITS), {"covariates": X[::-1]}, "different orders"),
        (dfd.CMP(), BITS, {"offset": np.full(200, -np.inf)}, "finite"),
        (dfd.CMP(), dfd.encode(BITS + 1), {}, "needs counts"),
        (dfd.CountMRF(), BITS, {"offset": np.ones(200)}, "not a log mean"),
        (dfd.CMP(), BITS, {"log_rate": 0.0, "log_mean": 0.0}, "in place of log_rate"),
        (dfd.Potts(2), BITS, {"offset": np.ones(200)}, "changes nothing"),
        (dfd.Lattice(), BITS, {"covariates": X}, "dict of arrays"),
        (dfd.Lattice(), BITS, {"offset": np.ones((3, 3))}, r"\(200, 2\).*\(3, 3\)"),
        (dfd.NoncentralHypergeometric(), BITS, {}, "sizes"),
    ],
)
def test_refusals(family, data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dfd.response(family, data, **options)


def test_a_lattice_with_covariates_under_a_mask():
    rng = np.random.default_rng(2)
    soil, mask = rng.normal(size=(30, 30)), rng.random((30, 30)) < 0.1
    image = np.where(mask, np.nan, rng.logistic(size=soil.shape) < soil)
    covariates = {"soil": np.where(mask, np.nan, soil)}
    model = model_for(dfd.Lattice(mask=mask), image, covariates=covariates, coupling=0.0)
    found = dfd.minimize(model).position
    reference = sm.Logit(image[~mask], sm.add_constant(soil[~mask])).fit(disp=False).params
    np.testing.assert_allclose([found["intercept"], *found["slopes"]], reference, atol=1e-3)


def test_the_lattices_pseudolikelihood_is_a_logistic_regression_on_the_neighbours():
    image = public_data.brambles()
    found = dfd.minimize(model_for(dfd.Lattice(), image)).position
    pull = ndimage.convolve(2 * image - 1, [[0, 1, 0], [1, 0, 1], [0, 1, 0]], mode="constant")
    reference = sm.Logit(image.ravel(), sm.add_constant(pull.ravel())).fit(disp=False).params
    np.testing.assert_allclose([found["field"], found["coupling"]], reference, atol=1e-3)


@pytest.mark.slow
def test_the_endive_field():
    image = shared("endive.csv").pivot(index="row", columns="col", values="disease")
    found = dfd.minimize(model_for(dfd.Lattice(), image)).position
    on_spins = [found["field"] / 2, found["coupling"] / 2]
    np.testing.assert_allclose(on_spins, shared("exact.json")["endive"]["mple"], atol=1e-3)


def test_the_admission_tables():
    cases, sizes = public_data.admissions()
    found = dfd.minimize(model_for(dfd.NoncentralHypergeometric(), cases, sizes=sizes)).position
    assert found["log_odds"] == pytest.approx(
        exact.common_log_odds(cases, sizes).estimate[0], abs=1e-3
    )


@pytest.mark.parametrize("to_float32", [True, False])
@pytest.mark.slow
def test_x64(to_float32):
    with jax.enable_x64():
        y = dfd.response(dfd.Ising(), BITS, covariates=X, coupling=None)
        model = lsl.Model([y], to_float32=to_float32)
        slopes = dfd.calibrate(model).estimate["slopes"]
        assert np.isfinite(model.log_prob)
        assert dfd.simulate(model, seed=1, draws=2).shape == (2, 200, 2)
    reference = sm.Logit(BITS[:, 0], sm.add_constant(DESIGN)).fit(disp=False)
    np.testing.assert_allclose(slopes[:, 0], reference.params[1:], rtol=0.02)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ({"covariate": {"age": [1, 2, 3]}}, r"\['covariate'\].*field, coupling"),
        ({"slopes": 0.0}, r"\['slopes'\]"),
        ({"edges": [(0, 1)]}, r"dfd.Ising\(edges="),
        ({"coupling": "spike_and_slab"}, "`coupling` is the text"),
        ({"covariates": "age"}, "`covariates` is the text"),
        ({"loss": "DFD"}, "`loss` must be dfd.DFD"),
    ],
)
def test_slips_in_the_arguments_are_named(slip, message):
    with pytest.raises(TypeError, match=message):
        dfd.response(dfd.Ising(), np.eye(3), **slip)
