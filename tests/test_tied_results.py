"""Results belong to the model that they were drawn from."""

import logging
from functools import partial

import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import normal, run

import liesel_dfd as dfd

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.integers(0, 2, (60, 3)), columns=["a", "b", "c"])
AGE = pd.DataFrame({"age": RNG.normal(size=60)})
SHORT = {"num_chains": 2, "adaptation": 50, "posterior": 20}


def network(frame=FRAME, covariates=AGE, prior=tfd.Normal, scale=1.0, temperature=1.0, **options):
    coupling = lsl.Var.new_param(np.zeros(3), lsl.Dist(prior, 0.0, scale), name="coupling")
    options |= {"coupling": coupling, "covariates": covariates, "temperature": temperature}
    return lsl.Model([dfd.response(dfd.Ising(), frame, **options)])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, file = network(), tmp_path_factory.mktemp("results") / "file"
    dfd.attach_nuts(model)
    return run(model, save_path=file, **SHORT), file


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({"frame": FRAME.assign(a=abs(FRAME["a"] - (FRAME.index == 0)))}, "other data"),
        ({"covariates": AGE + 1}, "other data"),
        ({"frame": FRAME.set_axis(["b", "a", "c"], axis=1)}, "other columns"),
        ({"covariates": AGE.set_axis(["income"], axis=1)}, "other columns"),
        ({"prior": tfd.Laplace}, "another prior or distribution of 'coupling'"),
        ({"scale": 1.00001}, "other priors"),
        ({"loss": dfd.DFD}, "another family, loss"),
    ],
)
def test_another_model_is_refused(saved, change, found):
    (results, file), other = saved, network(**change)
    for report in (dfd.edges, dfd.summary, dfd.pointwise_loss, partial(dfd.simulate, seed=1)):
        with pytest.raises(ValueError, match=found):
            report(other, results)
    with pytest.raises(ValueError, match=found):
        run(other, save_path=file, **SHORT)
    assert len(dfd.edges(other, results.get_posterior_samples())) == 3


def test_the_same_model_is_accepted_when_built_again_or_moved(saved):
    (results, file), again = saved, network()
    again.vars["coupling"].value = np.ones(3, np.float32)
    again.add(lsl.Var.new_calc(lambda c: 2 * c, again.vars["coupling"], name="twice"))
    loaded = run(again, save_path=file, **SHORT)
    pd.testing.assert_frame_equal(dfd.edges(again, loaded), dfd.edges(network(), results))


def test_a_temperature_matters_to_a_file_but_not_to_labels(saved):
    (results, file), cooler = saved, network(temperature=0.5)
    assert len(dfd.edges(cooler, results)) == 3
    with pytest.raises(ValueError, match="another temperature"):
        run(cooler, save_path=file, **SHORT)


def test_a_model_without_a_loss_is_tied_too(tmp_path):
    def model(y):
        x = normal("x")
        dfd.attach_conjugate_gibbs(x)
        return lsl.Model([lsl.Var.new_obs(y, lsl.Dist(tfd.Normal, x, 1.0), name="y")])

    with pytest.raises(OSError, match="Cannot write"):
        run(model(1.0), save_path=tmp_path / "absent" / "file", **SHORT)
    run(model(1.0), save_path=tmp_path / "file", **SHORT)
    with pytest.raises(ValueError, match="other data"):
        run(model(2.0), save_path=tmp_path / "file", **SHORT)


def test_results_that_name_no_model_still_open(saved, tmp_path, caplog):
    results = gs.SamplingResults.pkl_load(saved[1])
    del results.model_signature
    results.pkl_save(tmp_path / "old")
    with caplog.at_level(logging.WARNING):
        loaded = run(network(), save_path=tmp_path / "old", **SHORT)
    assert "do not record their model" in caplog.text and len(dfd.edges(network(), loaded)) == 3
