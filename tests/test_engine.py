"""`dfd.LieselMCMC` as a drop-in for Goose's own."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import (
    coin_flips,
    coin_model,
    compilations,
    fit,
    forget_programs,
    ising_rows,
    normal,
    run,
)
from workloads import build

import liesel_dfd as dfd


@pytest.mark.parametrize(
    ("family", "calibrated"),
    [
        *(pytest.param(family, False, marks=pytest.mark.slow) for family in (True, False)),
        (True, True),
    ],
)
def test_new_data_and_temperatures_compile_nothing_and_are_used(family, calibrated):
    def alpha(y, temperature):
        model = build("coins", y, None if calibrated else temperature, family)
        if calibrated:
            dfd.calibrate(model)
        return fit(model, adaptation=100, posterior=100, positions_included=["alpha"])["alpha"]

    forget_programs()
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(1.0)
        first = alpha(coin_flips(1), 0.1)
        assert seen
        seen.clear()
        second = alpha(1 - coin_flips(2), 2.0)
    assert not seen
    assert first[..., 0].mean() < -0.5 and second[..., 0].mean() > 0.5
    assert calibrated or second.std((0, 1)).mean() < first.std((0, 1)).mean() / 3


def test_a_changed_constant_in_log_q_is_never_served_from_the_cache():
    def log_prob(weights):
        inner = jax.jit(lambda y: y @ weights)
        node = dfd.DFD(lambda y, a: a * inner(y), space=dfd.Binary(), temperature=1.0, a=0.5)
        return lsl.Model([lsl.Var.new_obs(np.ones((1, 1), int), node, name="y")]).log_prob

    for weight in (1.0, 2.0):
        expected = 2 * np.exp(weight / 2) - np.exp(-weight)
        assert log_prob(np.full(1, weight)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_results_are_ordinary_and_reproducible(tmp_path):
    model = coin_model(temperature=0.1)
    dfd.attach_nuts(model)
    options = {"adaptation": 101, "burnin": 7, "posterior": 66, "posterior_thinning": 3}
    results = run(model, **options, save_path=tmp_path / "results", positions_excluded=["mu"])
    draws = results.get_posterior_samples()
    assert {k: v.shape for k, v in draws.items()} == {"sigma": (4, 22), "z": (4, 22, 10)}
    assert results.get_samples()["sigma"].shape == (4, 1 + 101 + 7 + 22)
    assert len(gs.Summary(gs.SamplingResults.pkl_load(tmp_path / "results")).to_dataframe()) == 11
    np.testing.assert_array_equal(run(model, **options).get_posterior_samples()["z"], draws["z"])
    assert not np.any(run(model, **options, seed=2).get_posterior_samples()["z"] == draws["z"])


@pytest.mark.slow
def test_stock_kernels_run_and_adapt():
    wide, narrow = normal("wide", 2, 30.0), normal("narrow", scale=0.5)
    wide.inference = gs.MCMCSpec(
        gs.NUTSKernel, {"initial_step_size": 1.0}, jitter_dist=tfd.Normal(0.0, 1.0)
    )
    narrow.inference = gs.MCMCSpec(gs.IWLSKernel)
    results = run(lsl.Model([wide, narrow]), posterior=3000, store_kernel_states=True)
    draws = results.get_posterior_samples()
    assert draws["wide"].std() == pytest.approx(30, rel=0.1)
    assert draws["narrow"].std() == pytest.approx(0.5, rel=0.1)
    tuned = results.get_warmup_kernel_states()[results.get_kernels_by_pos_key()["wide"]]
    assert tuned["inverse_mass_matrix"][:, -1].mean() == pytest.approx(900, rel=0.3)


@pytest.mark.slow
def test_the_builder_takes_a_state_for_each_chain_and_further_epochs():
    model = build("coins", coin_flips(), 0.1)
    dfd.attach_nuts(model)
    builder = dfd.LieselMCMC(model).get_engine_builder(seed=1, num_chains=2)
    temperatures = {"y_temperature": np.array([0.1, 0.4], np.float32)}
    builder.set_initial_values(jax.vmap(model.update_state)(temperatures), multiple_chains=True)
    builder.positions_included = ["alpha"]
    builder.add_adaptation(300)
    engine = builder.build()
    engine.sample_all_epochs()
    engine.append_epoch(gs.EpochConfig(gs.EpochType.POSTERIOR, 3000, 1, None))
    engine.sample_all_epochs()
    cool, hot = engine.get_results().get_posterior_samples()["alpha"].std(1).mean(1)
    assert cool / hot == pytest.approx(2, rel=0.12)


def test_a_write_that_would_be_lost_is_refused():
    x, counter = normal("x"), lsl.Var.new_value(0.0, name="counter")
    factory = gs.GibbsKernel.with_transition_fn(lambda key, state: {"x": 1.0, "counter": 1.0})
    x.inference = gs.MCMCSpec(factory)
    with pytest.raises(ValueError, match=r"counter_value.*would be lost"):
        run(lsl.Model([x, counter]))


def test_too_many_draws_are_refused_at_once():
    model = lsl.Model([normal("x", 50)])
    dfd.attach_nuts(model)
    with pytest.raises(ValueError, match=r"would need about [\d,]+ GB"):
        run(model, posterior=10**10)


@pytest.mark.slow
def test_a_request_for_coarse_matrix_products_does_not_reach_the_posterior():
    rng = np.random.default_rng(0)
    y = ising_rows(rng, np.zeros(16), rng.normal(0, 0.1, 120), 20_000, sweeps=10)

    def at(precision):
        with jax.default_matmul_precision(precision):
            model = build("network", y, 0.05)
            position = {"coupling": np.linspace(-0.1, 0.1, 120, dtype=np.float32)}
            program = jax.jit(lambda p: model.update_state(p)["_model_log_lik"].value)
            draws = fit(model, num_chains=2, adaptation=60, posterior=50)["coupling"]
            return program.lower(position).as_text(), draws

    (code, coarse), (_, exact) = at("bfloat16"), at("highest")
    assert code.count("dot_general") == code.count("precision = [HIGHEST") > 0
    assert np.all(np.abs(coarse.mean((0, 1)) - exact.mean((0, 1))) < exact.std((0, 1)))


def launch(*arguments, devices):
    script = Path(__file__).with_name("on_devices.py")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, script, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def report(process):
    try:
        output = process.communicate(timeout=900)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def on_one_device():
    return report(launch(devices=1))


def assert_matches(reports, alone):
    for found, expected in [(found, alone[k][0]) for k in alone for found in reports[k]]:
        np.testing.assert_allclose(found["first"], expected["first"], atol=1e-3)
        assert np.all(np.abs(np.subtract(found["mean"], expected["mean"]) / expected["sd"]) < 0.15)
        np.testing.assert_allclose(found["sd"], expected["sd"], rtol=0.12)


@pytest.mark.slow
def test_several_devices_match_one(on_one_device):
    assert_matches(report(launch(devices=4)), on_one_device)


@pytest.mark.slow
def test_two_processes_match_one(on_one_device):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [launch(port, rank, devices=1) for rank in range(2)]
    try:
        first, second = map(report, processes)
    finally:
        processes[1].kill()
    assert first == second
    assert_matches(first, on_one_device)


@pytest.mark.slow
def test_a_regression_on_new_data_compiles_nothing():
    for seed in range(2):
        rng = np.random.default_rng(seed)
        y = dfd.response(dfd.CMP(), rng.poisson(3, 50), covariates=rng.normal(size=50))
        with compilations() as seen:
            dfd.fit(y, seed=1, ess=100)
    assert not seen
