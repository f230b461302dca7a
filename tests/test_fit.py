"""`dfd.fit`: when it stops, what it says, and what it keeps."""

import json
import pickle
import subprocess
import sys
import zipfile
from functools import partial

import arviz as az
import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import ising_rows, normal
from matplotlib import pyplot as plt
from scipy import stats

import liesel_dfd as dfd
from liesel_dfd._engine import engine, placement
from liesel_dfd._fit import run, storage
from liesel_dfd._reports.mixing import ess_and_rhat

ROWS = ising_rows(np.random.default_rng(0), np.zeros(3), [1.0, 0.0, -0.5], 400)
FRAME = pd.DataFrame(ROWS, columns=["<b>a</b>", "b/c", "d"])


def autoregression(prng_key, model_state, model, rho):
    x = model.extract_position(["x"], model_state)["x"]
    return {"x": rho * x + np.sqrt(1 - rho**2) * jax.random.normal(prng_key, x.shape)}


def slow_model(rho=0.9, scale=1.0):
    """Chains whose ESS is known: (1 - rho) / (1 + rho) of the draws."""
    x = normal("x", 2, scale)
    dfd.attach_gibbs(x, partial(autoregression, rho=rho))
    return lsl.Model([x])


def draws_of(fit, name="x"):
    return np.asarray(fit.results.get_posterior_samples()[name])


def unconverged(*args, match, **options):
    with pytest.warns(dfd.ConvergenceWarning, match=match):
        fit = dfd.fit(*args, seed=1, **options)
    assert not fit.converged
    return fit


def interrupt_at(monkeypatch, call, error=KeyboardInterrupt):
    """Raise `error` in place of one round of 40 draws."""
    epoch, calls = placement.Threads.epoch, iter(range(1000))

    def interrupted(self, *args):
        if next(calls) == call:
            raise error
        return epoch(self, *args)

    monkeypatch.setattr(placement.Threads, "epoch", interrupted)
    monkeypatch.setattr(engine.Engine, "_round", property(lambda _: 40, lambda *_: None), False)


@pytest.fixture(scope="module")
def network():
    model = lsl.Model([dfd.response(dfd.Ising(), FRAME)])
    return model, dfd.fit(model, seed=1, ess=2000)


@pytest.mark.parametrize("length", [8, 9, 101, 400])
def test_ess_and_rhat_are_those_of_arviz(length):
    draws = np.random.default_rng(length).normal(size=(60, 3, length))
    for i in range(1, length):
        draws[:, :, i] += np.linspace(-0.9, 1, 60)[:, None] * draws[:, :, i - 1]
    draws[::3] = np.round(draws[::3])
    ess, rhat = ess_and_rhat(draws)
    np.testing.assert_allclose(ess, az.ess(draws, chain_axis=1, draw_axis=2))
    np.testing.assert_allclose(rhat, az.rhat(draws, chain_axis=1, draw_axis=2))


@pytest.mark.parametrize(("rho", "ess"), [(0.0, 400), (0.0, 5000), (0.9, 1000)])
def test_it_runs_as_long_as_the_goal_needs_and_little_longer(rho, ess):
    fit = dfd.fit(slow_model(rho), seed=1, ess=ess)
    table = dfd.summary(fit)
    assert fit.converged and table["ess"].min() >= ess and table["rhat"].max() <= 1.01
    assert draws_of(fit)[..., 0].size < 2.2 * ess * (1 + rho) / (1 - rho)


def test_a_network_is_calibrated_on_a_copy(network):
    model, fit = network
    assert fit.converged and model.log_prob == -np.inf
    assert all(var.inference is None for var in model.vars.values())
    table, expected = dfd.edges(fit), fit.calibration
    np.testing.assert_allclose(table["sd"], expected.std_error["coupling"], rtol=0.15)
    assert np.all(np.abs(table["mean"] - expected.estimate["coupling"]) < 0.4 * table["sd"])
    pd.testing.assert_frame_equal(dfd.edges(model, fit.results), table)
    model.vars["y"].value = 1 - ROWS
    pd.testing.assert_frame_equal(dfd.edges(fit), table)


def test_it_prints_a_verdict_and_keeps_names_as_text(network):
    fit = network[1]
    assert repr(fit).startswith("Converged: 4 chains") and "<b>a</b>-b/c" in repr(fit)
    assert "<b>" not in fit._repr_html_() and "&lt;b&gt;a" in fit._repr_html_()


@pytest.mark.slow
def test_a_temperature_and_a_kernel_of_the_user_are_kept():
    p = lsl.Var.new_param(0.5, lsl.Dist(tfd.Beta, 2.0, 2.0), name="p")
    dfd.attach_conjugate_gibbs(p)
    flips = lsl.Var.new_obs(ROWS[:20, 0], lsl.Dist(tfd.Bernoulli, probs=p), name="flips")
    cool = dfd.response(dfd.Ising(), ROWS[:, :1], temperature=0.25, name="cool")
    plain = dfd.response(dfd.Ising(), ROWS[:, :1], name="plain")
    fit = dfd.fit([flips, cool, plain], seed=1, ess=4000)
    assert p.model is None and list(fit.calibration.temperatures) == ["plain"]
    sd = dfd.summary(fit)["sd"].droplevel(1)
    heads = ROWS[:20, 0].sum()
    assert sd["p"] == pytest.approx(stats.beta(2 + heads, 22 - heads).std(), rel=0.08)
    assert sd["cool_field"] / sd["plain_field"] == pytest.approx(2, rel=0.12)
    assert dfd.pointwise_loss(cool, fit).shape[-1] == len(ROWS)


def test_it_stops_at_its_limit_and_can_go_on():
    fit = unconverged(slow_model(), max_draws=120, match=r"(?s)limit.*120 draws.*x\[\d\].*extend")
    first = draws_of(fit)
    assert fit.extend() is fit and fit.converged
    np.testing.assert_array_equal(draws_of(fit)[:, :120], first)
    length = draws_of(fit).shape[1]
    assert draws_of(fit.extend()).shape[1] == 2 * length
    assert dfd.summary(fit.extend(ess=1500))["ess"].min() >= 1500


REPORTS = [dfd.summary, dfd.edges, dfd.plot_intervals, dfd.plot_network, dfd.plot_couplings]
REPORTS += [dfd.pointwise_loss, partial(dfd.to_arviz, draws=0)]
REPORTS += [partial(dfd.simulate, seed=1, draws=2), partial(dfd.predictive_check, seed=1)]


def test_every_report_takes_a_fit_and_warns_if_it_has_not_converged():
    fit = unconverged(dfd.response(dfd.Ising(), FRAME), max_draws=20, match="limit")
    for report in REPORTS:
        with pytest.warns(dfd.ConvergenceWarning, match="Not converged"):
            made = report(fit)
    with pytest.warns(dfd.ConvergenceWarning, match="Not converged"):
        dfd.plot_check(made)
    with pytest.warns(dfd.ConvergenceWarning, match="Not converged"):
        dfd.plot_temperatures(fit.model, {1.0: fit, 2.0: fit})
    with pytest.raises(TypeError, match="its own results"):
        dfd.summary(fit, fit.results)
    plt.close("all")


def with_spec(kernel, scale=1.0, **options):
    x = normal("x", 2, np.array([1.0, scale], np.float32))
    x.inference = gs.MCMCSpec(kernel, options, jitter_dist=tfd.Normal(0.0, 1.0))
    return lsl.Model([x])


def drawn_by(draw):
    x = normal("x")
    dfd.attach_gibbs(x, draw)
    return lsl.Model([x])


def half_nan(key, state):
    return {"x": jnp.log(jax.random.normal(key))}


def walled():
    x = normal("x", scale=1.0)
    inside = lsl.Var.new_calc(lambda x: jnp.where(jnp.abs(x) < 0.5, 0.0, 1e3), x)
    return lsl.Model([lsl.Var.new_obs(0.0, lsl.Dist(tfd.Normal, inside, 1.0), name="y")])


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: drawn_by(lambda key, state: {"x": 0.0}), "4 of 4 chains are frozen: 'x'"),
        (lambda: indicators(np.zeros(2), np.zeros(2)), "frozen: 'z'"),
        (lambda: drawn_by(half_nan), 'kernel of x reported "draw is NaN'),
        pytest.param(walled, "divergent.*da_target_accept", marks=pytest.mark.slow),
        pytest.param(
            lambda: with_spec(gs.NUTSKernel, 1e4, max_treedepth=1),
            "maximum tree depth.*max_treedepth",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_it_stops_at_once_when_more_draws_cannot_help(model, cause):
    assert "after 4 chains of 100 draws" in unconverged(model(), match=cause).verdict


def test_a_chain_that_hardly_moves_is_not_taken_for_a_rare_indicator():
    def rarely(key, state, model):
        x = model.extract_position(["x"], state)["x"]
        return {"x": jnp.where(jax.random.uniform(key) < 0.98, x * (jnp.abs(x) > 2), x + 1)}

    unconverged(drawn_by(rarely), max_draws=300, ess=2000, match="limit")


def indicators(enter, leave):
    def flip(key, state, model):
        z = model.extract_position(["z"], state)["z"]
        return {"z": z ^ (jax.random.uniform(key, z.shape) < jnp.where(z, leave, enter))}

    z = lsl.Var.new_param(np.zeros(len(enter), bool), name="z")
    dfd.attach_gibbs(z, flip)
    return lsl.Model([z])


def test_indicators_count_by_their_monte_carlo_error():
    rare = dfd.fit(indicators(np.array([0.5, 2e-4, 0]), np.array([0.5, 0.05, 1])), seed=1)
    even = dfd.fit(indicators(np.array([0.5, 0.05, 0]), np.array([0.5, 0.05, 1])), seed=1)
    assert rare.converged and draws_of(rare, "z").shape[1] < 1000
    assert even.converged and dfd.summary(even)["ess"].iloc[1] >= 400


def test_a_discrete_variable_that_never_moves_is_named():
    model, k = slow_model(0.0), lsl.Var.new_param(3, name="k")
    dfd.attach_gibbs(k, lambda key, state: {"k": 3})
    fit = dfd.fit(model.add(k), seed=1)
    assert fit.converged and "1 of 1 entries of k never moved" in fit.verdict


def test_a_warm_up_that_proves_too_short_is_made_longer():
    model = slow_model(0.96)
    model.vars["x"].value = np.full(2, 1e4, np.float32)
    fit = dfd.fit(model, seed=1)
    assert fit.results.get_warmup_samples()["x"].shape[1] == 500
    assert fit.converged and np.abs(draws_of(fit)).max() < 6


@pytest.mark.slow
def test_divergences_are_met_with_smaller_steps():
    def skewed():
        """The log of a gamma variable: a long tail on one side, and a cliff on the other."""
        return lsl.Var.new_param(1.0, lsl.Dist(tfd.ExpGamma, 0.1, 1.0), name="x")

    unconverged(skewed(), adaptation=150, ess=1000, match="divergent")
    fit = dfd.fit(skewed(), seed=1, ess=1000)
    assert fit.converged
    assert draws_of(fit).mean() == pytest.approx(stats.loggamma(0.1).mean(), abs=1.2)


def test_an_interrupted_fit_keeps_its_draws(monkeypatch):
    whole = draws_of(dfd.fit(slow_model(0.5), seed=1))
    interrupt_at(monkeypatch, 7)
    fit = unconverged(slow_model(0.5), match="Interrupted after 80 draws")
    np.testing.assert_array_equal(draws_of(fit), whole[:, :80])
    assert "interrupted" in fit.verdict and fit.extend().converged
    interrupt_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        dfd.fit(slow_model(), seed=1)


@pytest.mark.parametrize("call", [2, 6, 9])
def test_a_killed_run_resumes_to_the_same_draws(call, monkeypatch, tmp_path):
    whole = draws_of(dfd.fit(slow_model(0.5), seed=1))
    file, kept = tmp_path / "fit", []
    with monkeypatch.context() as patch:
        write = storage.write
        patch.setattr(storage, "write", lambda *a: [write(*a), kept.append(file.read_bytes())])
        patch.setattr(run.Run, "_next_checkpoint", property(lambda _: 0, lambda *_: None))
        interrupt_at(patch, call, SystemExit)
        with pytest.raises(SystemExit):
            dfd.fit(slow_model(0.5), seed=1, save_path=file)
    # A kill leaves no time for the last one.
    file.write_bytes(kept[-2])
    assert not dfd.load(file).converged and "Not converged" in repr(dfd.load(file))
    np.testing.assert_array_equal(draws_of(dfd.fit(slow_model(0.5), seed=1, save_path=file)), whole)
    assert dfd.load(file).converged and [path.name for path in tmp_path.iterdir()] == ["fit"]


def test_a_resumed_run_keeps_to_this_call_s_limit(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        interrupt_at(patch, 7)
        unconverged(slow_model(0.5), ess=5000, save_path=tmp_path / "fit", match="after 80 draws")
    unconverged(
        slow_model(0.5), ess=5000, max_draws=90, save_path=tmp_path / "fit", match="of 90 draws"
    )


def test_the_checkpoint_of_another_fit_is_refused(network, tmp_path):
    fit, file = network[1], tmp_path / "fit"
    fit.save(file)
    before = file.read_bytes()
    for y, seed, found in [
        (dfd.response(dfd.Ising(), 1 - FRAME), 1, "other data"),
        (dfd.response(dfd.Ising(), FRAME, temperature=0.1), 1, "another temperature"),
        (dfd.response(dfd.Ising(), FRAME), 2, "seed=1"),
    ]:
        with pytest.raises(ValueError, match=found):
            dfd.fit(y, seed=seed, save_path=file)
    assert file.read_bytes() == before
    again = dfd.fit(dfd.response(dfd.Ising(), FRAME), seed=1, save_path=file)
    pd.testing.assert_frame_equal(dfd.edges(again), dfd.edges(fit))


def test_a_checkpoint_is_not_returned_for_a_mended_kernel(tmp_path):
    file = tmp_path / "fit"
    first = draws_of(dfd.fit(slow_model(0.0), seed=1, save_path=file))
    other_nuts = lsl.Model([normal("x", 2, 1.0)])
    dfd.attach_nuts(other_nuts, da_target_accept=0.99)
    other_code = normal("x", 2, 1.0)
    dfd.attach_gibbs(other_code, partial(lambda key, state, model, rho: {"x": rho}, rho=0.0))
    for model in (slow_model(0.5), other_nuts, other_code, normal("x", 2, 1.0)):
        with pytest.raises(ValueError, match="other kernels"):
            dfd.fit(model, seed=1, save_path=file)
    with pytest.raises(ValueError, match="adaptation=150"):
        dfd.fit(slow_model(0.0), seed=1, save_path=file, adaptation=1000)
    np.testing.assert_array_equal(draws_of(dfd.fit(slow_model(0.0), seed=1, save_path=file)), first)


def test_a_calibration_made_by_hand_is_the_fit_s_own(tmp_path):
    model = lsl.Model([dfd.response(dfd.Ising(), FRAME)])
    calibration = dfd.calibrate(model, "scalar", resamples=10)
    assert dfd.fit(model, seed=1, save_path=tmp_path / "fit").calibration is calibration
    assert dfd.load(tmp_path / "fit").calibration.temperature == calibration.temperature
    with pytest.raises(ValueError, match="another temperature or calibration"):
        dfd.fit(dfd.response(dfd.Ising(), FRAME), seed=1, save_path=tmp_path / "fit")


def test_bad_paths_and_files_get_clear_messages(tmp_path, monkeypatch):
    fit, file = dfd.fit(slow_model(0.0), seed=1), tmp_path / "fit"
    never = drawn_by(lambda key, state: pytest.fail("sampled"))
    for path in (tmp_path, tmp_path / "absent" / "fit"):
        with pytest.raises(OSError, match="Cannot write"):
            dfd.fit(never, seed=1, save_path=path)
    fit.save(file)
    whole = file.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(storage.Pickler, "dump", lambda *_: 1 / 0)
        fit.save(file)
    assert file.read_bytes() == whole and len(list(tmp_path.iterdir())) == 1
    middle = len(whole) // 2
    for damaged in (b"a,b\n", whole[:middle], whole[:middle] + b"flip" + whole[middle + 4 :]):
        file.write_bytes(damaged)
        for read in (dfd.load, lambda path: dfd.fit(never, seed=1, save_path=path)):
            with pytest.raises(ValueError, match="is damaged, or was not written"):
                read(file)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("liesel_dfd.json", json.dumps({"format": 99}))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        dfd.load(file)


def test_a_full_disk_does_not_cost_the_draws(tmp_path, monkeypatch, caplog):
    def write(file, content):
        if content["chains"]["epochs"][-1][0].type == gs.EpochType.POSTERIOR:
            raise OSError("No space left on device")

    monkeypatch.setattr(storage, "write", write)
    assert dfd.fit(slow_model(0.0), seed=1, save_path=tmp_path / "fit").converged
    assert "No space left" in caplog.text


def test_a_fit_in_double_precision_keeps_it_when_loaded_and_resumed_without_names(tmp_path):
    def unnamed():
        x = normal("x")
        dfd.attach_conjugate_gibbs(x)
        return lsl.Var.new_obs(np.arange(3.0), lsl.Dist(tfd.Normal, x, 1.0))

    with jax.enable_x64():
        first = dfd.summary(dfd.fit(unnamed(), seed=1, save_path=tmp_path / "fit"))
        dfd.fit(unnamed(), seed=1, save_path=tmp_path / "fit")
    fit = dfd.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(dfd.summary(fit), first, rtol=1e-12)
    assert draws_of(fit.extend()).dtype == np.float64


def test_a_fit_can_be_pickled_and_refuses_to_extend_a_changed_model():
    fit = dfd.fit(slow_model(0.0), seed=1)
    other = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(draws_of(other.extend(300)), draws_of(fit.extend(300)))
    fit.model.vars["x"].dist_node.inputs[1].value = 3.0
    with pytest.raises(ValueError, match="another prior"):
        fit.extend()


@pytest.mark.parametrize(
    "options",
    [{"ess": 0}, {"ess": "many"}, {"num_chains": 1}, {"max_draws": 1.5}, {"adaptation": 5}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        dfd.fit(slow_model(), seed=1, **options)


SCRIPT = """
import sys, jax.numpy as jnp, liesel.model as lsl, numpy as np, liesel_dfd as dfd
import tensorflow_probability.substrates.jax.distributions as tfd
def log_q(y, alpha):
    return jnp.dot(alpha, y)
alpha = dfd.spike_and_slab(3, name="alpha")
y = np.random.default_rng(0).binomial(1, [0.2, 0.5, 0.6], (200, 3))
node = dfd.LogisticRatio(log_q, space=dfd.Binary(), alpha=alpha)
fit = dfd.fit(lsl.Var.new_obs(y, node, name="y"), seed=1)
fit.save(sys.argv[1])
dfd.summary(fit).to_pickle(sys.argv[1] + ".first")
dfd.summary(fit.extend(200)).to_pickle(sys.argv[1] + ".second")
"""


@pytest.mark.slow
def test_a_new_process_gets_the_same_tables_and_continues_the_same_chains(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "fit"], check=True)
    fit = dfd.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(dfd.summary(fit), pd.read_pickle(tmp_path / "fit.first"))
    longer = dfd.summary(fit.extend(200))
    pd.testing.assert_frame_equal(longer, pd.read_pickle(tmp_path / "fit.second"))
