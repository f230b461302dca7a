"""The loss node inside a Liesel model: it stays right, or refuses, whatever the model does."""

import copy

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import coin_flips, model_of, normal
from scipy import special, stats

import liesel_dfd as dfd
from liesel_dfd._core.summed_loss import SummedLoss

ALPHA = np.linspace(-1, 1, 10)
FLIPS, OTHER = coin_flips(), coin_flips(7)[:40]


def linear(y, alpha):
    return alpha @ y


def coin_loss(y, alpha=ALPHA):
    ratio = np.exp((1 - 2 * y) * alpha)
    return np.sum(ratio**2 - 2 / ratio)


def coins(y=FLIPS, temperature=0.5, kind=dfd.DFD, name="y", alpha=None):
    if alpha is None:
        alpha = lsl.Var.new_param(ALPHA, lsl.Dist(tfd.Normal, 0.0, 5.0), name="alpha")
    node = kind(linear, space=dfd.Binary(), temperature=temperature, alpha=alpha)
    return lsl.Var.new_obs(y, node, name=name)


def coin_model(*args, **options):
    return lsl.Model([coins(*args, **options)])


def close(value):
    return pytest.approx(float(value), rel=2e-5)


def log_lik_at(model, position):
    return model.update_state(position)["_model_log_lik"].value


def test_the_published_loss_of_the_coins():
    assert coin_model(temperature=1).log_lik == close(1570.3746)


def test_new_data_by_assignment_and_by_update_state():
    model = coin_model()
    for evaluate in (log_lik_at, jax.jit(log_lik_at, static_argnums=0)):
        assert evaluate(model, {"y": OTHER}) == close(-0.5 * coin_loss(OTHER))
        assert evaluate(model, {"alpha": -ALPHA}) == close(-0.5 * coin_loss(FLIPS, -ALPHA))
    assert model.log_lik == close(-0.5 * coin_loss(FLIPS))
    model.vars["y"].value = OTHER
    assert model.log_lik == close(-0.5 * coin_loss(OTHER))


def test_traced_data_outside_the_space_have_no_probability():
    evaluate = jax.jit(log_lik_at, static_argnums=0)
    assert evaluate(coin_model(), {"y": 2 * OTHER}) == -np.inf


def test_update_state_reuses_the_table(monkeypatch):
    model, built, build = coin_model(), [], SummedLoss.of
    monkeypatch.setattr(SummedLoss, "of", lambda *args: built.append(1) or build(*args))
    model.update_state({"alpha": -ALPHA})
    assert not built
    model.update_state({"y": OTHER})
    assert built


def test_predict_with_new_data():
    draws = {"alpha": np.stack([ALPHA, -ALPHA])[None]}
    predicted = coin_model().predict(draws, ["y_log_prob"], newdata={"y": OTHER})
    expected = [[-0.5 * coin_loss(OTHER, alpha) for alpha in draws["alpha"][0]]]
    np.testing.assert_allclose(predicted["y_log_prob"], expected, rtol=2e-5)


@pytest.mark.slow
def test_minibatches_find_the_minimum():
    model = coin_model(kind=dfd.LogisticRatio, temperature=1.0)
    stopper = gs.Stopper(max_iter=400, patience=400)
    found = gs.optim_flat(model, ["alpha"], batch_size=50, stopper=stopper, progress_bar=False)
    np.testing.assert_allclose(found.position["alpha"], special.logit(FLIPS.mean(0)), atol=0.05)


def test_traced_data_are_refused_where_the_loss_needs_to_see_them():
    evaluate = jax.jit(log_lik_at, static_argnums=0)
    model = coin_model(kind=dfd.LogisticRatio)
    dfd.calibrate(model)
    with pytest.raises(dfd.NotCalibratedError, match="inside a compiled program"):
        evaluate(model, {"y": FLIPS})
    tables = np.array([[1, 2], [3, 0]])
    node = dfd.Pseudolikelihood(
        dfd.NoncentralHypergeometric(), temperature=1.0, log_odds=0.0, sizes=5
    )
    with pytest.raises(ValueError, match="LogisticRatio"):
        evaluate(model_of(tables, node), {"y": tables})


def saved_and_loaded(model, folder):
    lsl.save_model(model, str(folder / "model.pkl"))
    return lsl.load_model(str(folder / "model.pkl"))


COPIES = {
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "copy": lambda model, _: model.copy(),
    "rebuilt": lambda model, _: lsl.Model([model.copy_vars()["y"]]),
    "saved": saved_and_loaded,
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_are_right_guarded_and_independent(how, tmp_path):
    model = coin_model()
    other = COPIES[how](model, tmp_path)
    assert other.log_lik == close(-0.5 * coin_loss(FLIPS))
    other.vars["y"].value = OTHER
    other.vars["y_temperature"].value = 2.0
    with pytest.raises(ValueError, match="row 0"):
        other.vars["y"].value = OTHER + 2
    assert other.log_lik == close(-2 * coin_loss(OTHER))
    assert model.log_lik == close(-0.5 * coin_loss(FLIPS))


@pytest.fixture(scope="module")
def calibrated():
    x = np.random.default_rng(0).normal(size=(100, 1))
    model = lsl.Model([dfd.response(dfd.Ising(), FLIPS[:, 4:6], covariates=x)])
    dfd.calibrate(model)
    return model


@pytest.mark.parametrize("how", COPIES)
def test_copies_keep_their_calibration(how, calibrated, tmp_path):
    other, position = COPIES[how](calibrated, tmp_path), {"coupling": np.float32([0.4])}
    assert np.isfinite(calibrated.log_lik)
    assert log_lik_at(other, position) == close(log_lik_at(calibrated, position))


@pytest.mark.parametrize("name", ["y", "covariates"])
def test_a_calibration_holds_only_for_its_own_data(name, calibrated):
    model = copy.deepcopy(calibrated)
    old = model.vars[name].value
    model.vars[name].value = 1 - old
    with pytest.raises(dfd.NotCalibratedError, match="stale"):
        jax.grad(lambda at: log_lik_at(model, at))({"coupling": np.float32([0.4])})
    model.vars[name].value = old
    assert model.log_lik == close(calibrated.log_lik)


@pytest.mark.parametrize("calibrate", [False, True])
def test_replacing_the_node(calibrate):
    model = coin_model(pd.DataFrame(FLIPS, columns=list("abcdefghij")), kind=dfd.LogisticRatio)
    y, alpha = model.vars["y"], model.vars["alpha"]
    if calibrate:
        dfd.calibrate(model)
    y.dist_node = dfd.DFD(linear, space=dfd.Binary(), temperature=2.0, alpha=alpha)
    assert model.log_lik == close(-2 * coin_loss(FLIPS))
    with pytest.raises(ValueError, match="column 'a'"):
        y.value = FLIPS + 2

    y.dist_node = lsl.Dist(tfd.Normal, alpha, 1.0)
    y.value = FLIPS + 0.5
    assert model.log_lik == close(stats.norm(ALPHA).logpdf(FLIPS + 0.5).sum())


def test_several_nodes_beside_ordinary_distributions():
    first = coins()
    alpha = first.dist_node.kwinputs["alpha"].var
    second = coins(OTHER, 2.0, name="other", alpha=alpha)
    measured = lsl.Var.new_obs(np.ones(10), lsl.Dist(tfd.Normal, alpha, 1.0), name="measured")
    model = lsl.Model([first, second, measured])
    alpha.value = -ALPHA
    expected = -0.5 * coin_loss(FLIPS, -ALPHA) - 2 * coin_loss(OTHER, -ALPHA)
    expected += stats.norm(-ALPHA).logpdf(1).sum()
    assert model.log_lik == close(expected)
    assert model.log_prob == close(expected + stats.norm(0, 5).logpdf(ALPHA).sum())
    assert "other" in model.diagnose().to_string()
    with pytest.raises(ValueError, match="2 loss nodes"):
        dfd.pointwise_loss(model)
    assert dfd.pointwise_loss(second).sum() == close(coin_loss(OTHER, -ALPHA))


def test_calculated_temperature_and_data():
    root = lsl.Var.new_value(2.0, name="root")
    raw = lsl.Var.new_value(FLIPS + 1, name="raw")
    model = coin_model(lsl.Calc(lambda raw: raw - 1, raw), lsl.Var.new_calc(lambda r: r**3, root))
    root.value, raw.value = 0.5, OTHER + 1
    assert model.log_lik == close(-0.125 * coin_loss(OTHER))
    assert jax.jit(log_lik_at, static_argnums=0)(model, {"root": -1.0}) == -np.inf
    with pytest.raises(ValueError, match="temperature must be"):
        model.update_state({"root": -1.0})


@pytest.mark.parametrize("temperature", [0, -1.0, np.nan, np.inf, "1", True, [1.0, 2.0]])
def test_bad_temperatures(temperature):
    with pytest.raises(ValueError, match="temperature must be"):
        coins(temperature=temperature)


@pytest.mark.parametrize("to_float32", [True, False])
@pytest.mark.slow
def test_x64(to_float32):
    with jax.enable_x64():
        model = lsl.Model([coins(FLIPS.astype(float))], to_float32=to_float32)
        tolerance = 1e-5 if to_float32 else 1e-12
        assert model.log_lik == pytest.approx(-0.5 * coin_loss(FLIPS), rel=tolerance)
        value = jax.jit(log_lik_at, static_argnums=0)(model, {"y": OTHER})
        assert value == pytest.approx(-0.5 * coin_loss(OTHER), rel=tolerance)
        estimate = dfd.minimize(model).position["alpha"]
        np.testing.assert_allclose(estimate, special.logit(FLIPS.mean(0)), atol=1e-3)
        y = dfd.simulate(model, {"alpha": estimate}, seed=1, draws=50)
        np.testing.assert_allclose(y.mean((0, 1)), FLIPS.mean(0), atol=0.03)


def test_the_loss_is_not_taken_for_a_likelihood():
    model, draws = coin_model(), {"alpha": np.zeros((2, 5, 10))}
    with pytest.raises(ValueError, match="per_obs"):
        gs.loo(lsl.log_prob_pointwise(model.observed, draws), draws)
    with pytest.raises(ValueError, match=r"not a log-likelihood.*cross_validate"):
        model.vars["y"].dist_node.per_obs = True
    assert dfd.pointwise_loss(model, draws).shape == (2, 5, 100)


@pytest.mark.parametrize("alpha", [100.0, -100.0, np.inf, np.nan])
def test_totals_that_are_not_finite_have_no_probability(alpha):
    # All ones: at +100 only the reward overflows, which would make the log-probability +inf.
    model = coin_model(np.ones((3, 10), int))
    assert log_lik_at(model, {"alpha": np.full(10, alpha)}) == -np.inf


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("y", FLIPS + 1, "from 0 to 1"),
        ("y", FLIPS / 2, "whole number"),
        ("y", np.where(FLIPS, np.nan, 0), "missing"),
        ("y", FLIPS + 2**32, "4294967296"),
        ("y", FLIPS[:, :4], "shape"),
        ("y", FLIPS[:0], "shape"),
        ("y", pd.DataFrame(FLIPS).iloc[:, ::-1], "order"),
        ("y_temperature", -1.0, "temperature"),
    ],
)
def test_a_failed_assignment_leaves_the_model_as_it_was(name, value, message):
    model = coin_model(pd.DataFrame(FLIPS))
    with pytest.raises(ValueError, match=message):
        model.vars[name].value = value
    np.testing.assert_array_equal(model.vars["y"].value, FLIPS)
    assert model.update().log_lik == close(-0.5 * coin_loss(FLIPS))


def test_rows_and_their_inputs_change_together():
    alpha = lsl.Var.new_value(np.tile(ALPHA, (100, 1)), name="alpha")
    node = dfd.DFD(linear, space=dfd.Binary(), temperature=1.0, per_row="alpha", alpha=alpha)
    model = model_of(FLIPS, node)
    with pytest.raises(ValueError, match=r"\(100, 10\).*\(40, 10\)"):
        model.vars["y"].value = OTHER
    assert log_lik_at(model, {"y": OTHER, "alpha": alpha.value[:40]}) == close(-coin_loss(OTHER))


@pytest.mark.parametrize("kernel", [gs.NUTSKernel, gs.RWKernel])
def test_stock_kernels_refuse_an_uncalibrated_node(kernel):
    model = coin_model(temperature=None)
    model.vars["alpha"].inference = gs.MCMCSpec(kernel)
    with pytest.raises(dfd.NotCalibratedError, match=r"dfd\.calibrate\(model\)"):
        gs.LieselMCMC(model).run_for_epochs(
            seed=1, num_chains=1, adaptation=200, posterior=25, show_progress=False
        )


def test_an_uncalibrated_model_predicts(calibrated):
    x = calibrated.vars["covariates"].value
    model = lsl.Model([dfd.response(dfd.Ising(), FLIPS[:, :2], covariates=np.asarray(x))])
    draws = {"slopes": np.ones((1, 3, 1, 2))}
    np.testing.assert_allclose(model.vars["field"].predict(draws)[0, 0], np.tile(x, 2))
    np.testing.assert_allclose(model.predict(draws, ["field"])["field"][0, 0], np.tile(x, 2))


@pytest.mark.parametrize("family", [False, True])
def test_memory_does_not_grow_as_rows_times_sites_squared(family):
    rows, sites = 500, 400
    y = np.random.default_rng(0).integers(0, 2, (rows, sites))
    alpha = normal("alpha", sites)
    if family:
        node = dfd.DFD(dfd.Ising(), temperature=1.0, field=alpha, coupling=0.001)
    else:
        node = dfd.DFD(
            lambda y, a: jnp.tanh(jnp.cumsum(a * y)[::50]).sum(),
            space=dfd.Binary(),
            temperature=1.0,
            a=alpha,
        )
    model = model_of(y, node)
    gradient = jax.jit(jax.grad(lambda at: log_lik_at(model, at)))
    memory = gradient.lower({"alpha": alpha.value}).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * rows * sites**2 / 8


def test_a_node_that_does_not_fit_the_data_can_be_replaced_again():
    model = coin_model()
    y, alpha = model.vars["y"], model.vars["alpha"]
    with pytest.raises(ValueError, match="outside the space"):
        y.dist_node = dfd.DFD(linear, space=dfd.FixedTotal(1), temperature=1.0, alpha=alpha)
    y.dist_node = dfd.DFD(linear, space=dfd.Binary(), temperature=2.0, alpha=alpha)
    assert model.log_lik == close(-2 * coin_loss(FLIPS))


@pytest.mark.parametrize("kind", [dfd.DFD, dfd.Pseudolikelihood])
@pytest.mark.slow
def test_many_rows_give_the_sum_of_their_parts_to_the_second_derivative(kind):
    """Two graphs in turn, since a derivative rule could keep the first one's edges."""
    rng = np.random.default_rng(0)
    y, at = rng.integers(0, 2, (11_003, 100)), rng.normal(0, 0.3, 99).astype(np.float32)
    for gap in (1, 37):
        family = dfd.Ising(edges=[(g, (g + gap) % 100) for g in range(99)])

        def derivatives(rows, family=family):
            node = kind(family, temperature=0.01, field=0.1, coupling=normal("coupling", 99))
            model = model_of(rows, node)
            both = jax.value_and_grad(
                lambda x: model.update_state({"coupling": x})["_model_log_lik"].value
            )
            assert ("scan" in str(jax.make_jaxpr(both)(at))) == (len(rows) == len(y))
            (value, slope), (_, curvature) = jax.jit(lambda x: jax.jvp(both, [x], [x]))(at)
            return np.concatenate([[value], slope, curvature])

        parts = derivatives(y[:5500]) + derivatives(y[5500:11_000]) + derivatives(y[11_000:])
        np.testing.assert_allclose(derivatives(y), parts, rtol=2e-4, atol=0.02)
