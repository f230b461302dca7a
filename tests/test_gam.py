"""Predictors of liesel_gam: they feed the nodes, calibrate, sample and predict."""

import liesel.model as lsl
import liesel_gam as gam
import numpy as np
import pandas as pd
import pytest
from helpers import run
from scipy.special import expit

import liesel_dfd as dfd

ROWS, GROUPS = 480, 12


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    group, effects = np.arange(ROWS) % GROUPS, rng.normal(0, 0.6, GROUPS)
    frame = pd.DataFrame({"x": rng.uniform(size=ROWS), "site": [f"site {g:02}" for g in group]})
    return frame, effects, np.sin(2 * np.pi * frame["x"].to_numpy()) + effects[group]


def predictor(frame, **options):
    terms, total = gam.TermBuilder.from_df(frame), gam.AdditivePredictor("eta")
    total += terms.ps("x", k=10, **options)
    total += terms.ri("site")
    return total


@pytest.mark.slow
def test_its_own_kernels_sample_and_new_labels_predict(data):
    frame, effects, eta = data
    counts = np.random.default_rng(1).poisson(np.exp(1 + eta))
    model = lsl.Model([dfd.response(dfd.CMP(), counts, log_mean=predictor(frame))])
    dfd.calibrate(model)
    dfd.attach_nuts(model)
    results = run(model, num_chains=1, adaptation=150, posterior=150)
    samples = results.get_posterior_samples()
    assert samples["dispersion"].mean() == pytest.approx(1, abs=0.2)

    new = pd.DataFrame({"x": [0.25, 0.75, 0.5], "site": ["site 03", "site 03", "site 07"]})
    truth = 1 + np.array([1, -1, 0]) + effects[[3, 3, 7]]
    predicted = model.predict(samples, predict=["eta"], newdata=new.to_dict("list"))["eta"]
    np.testing.assert_allclose(predicted.mean((0, 1)), truth, atol=0.3)
    simulated = dfd.simulate(model, results, seed=1, draws=600, newdata=new.to_dict("list"))
    np.testing.assert_allclose(simulated.mean(0), np.exp(predicted).mean((0, 1)), rtol=0.15)


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_smooth_under_a_network_is_shrunk(data, centred):
    frame, _, eta = data
    y = np.random.default_rng(1).binomial(1, expit(eta)[:, None], (ROWS, 3))
    total = predictor(frame, factor_scale=not centred)
    field = lsl.Var.new_calc(lambda eta: eta[:, None], total, name="field")
    model = lsl.Model([dfd.response(dfd.Ising(), y, field=field)])
    calibration = dfd.calibrate(model)
    assert np.abs(calibration.estimate["coupling"] / calibration.std_error["coupling"]).max() < 3
    (smooth,) = (value for name, value in calibration.estimate.items() if "ps(x)" in name)
    curve = total.terms["ps(x)"].basis.value @ smooth
    # Nine free coefficients would leave an error near 0.17.
    assert np.std(curve - np.sin(2 * np.pi * frame["x"].to_numpy())) < 0.15
