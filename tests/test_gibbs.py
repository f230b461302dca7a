import copy
import pickle

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd

from liesel_dfd._kernels.conjugate import attach_conjugate_gibbs
from liesel_dfd._kernels.gibbs import attach_gibbs


def regression():
    rng = np.random.default_rng(42)
    x = rng.uniform(size=500)
    response = 1 + 2 * x + rng.normal(size=500)
    design = lsl.Var.new_obs(np.column_stack([np.ones(500), x]), name="X")
    beta = lsl.Var.new_param(jnp.zeros(2), lsl.Dist(tfd.Normal, 0.0, 100.0), name="beta")
    a, b = lsl.Var.new_param(0.01, name="a"), lsl.Var.new_param(0.01, name="b")
    variance = lsl.Var.new_param(1.0, lsl.Dist(tfd.InverseGamma, a, b), name="variance")
    loc = lsl.Var.new_calc(jnp.dot, design, beta, name="loc")
    scale = lsl.Var.new_calc(jnp.sqrt, variance, name="scale")
    return lsl.Model([lsl.Var.new_obs(response, lsl.Dist(tfd.Normal, loc, scale), name="y")])


def draw_variance(prng_key, model_state, model):
    now = model.extract_position(["a", "b", "y", "loc"], model_state)
    gamma = jax.random.gamma(prng_key, now["a"] + now["y"].size / 2)
    return {"variance": (now["b"] + jnp.sum((now["y"] - now["loc"]) ** 2) / 2) / gamma}


def small_model():
    count = lsl.Var.new_param(jnp.array([1, 2]), name="count")
    flag = lsl.Var.new_param(False, name="flag")
    rate = lsl.Var.new_param(1.0, lsl.Dist(tfd.Gamma, 2.0, 1.0), name="rate")
    double = lsl.Var.new_calc(lambda rate: 2 * rate, rate, name="double")
    y = lsl.Var.new_obs(jnp.array([1.0, 3.0]), lsl.Dist(tfd.Poisson, double), name="y")
    return lsl.Model([y, count, flag])


def step(model):
    """One compiled transition of the model's only kernel: its error code and the new values."""
    (kernel,) = gs.LieselMCMC(model).get_kernel_list()
    kernel.set_model(gs.LieselInterface(model))
    outcome = jax.jit(kernel.transition)(jax.random.key(0), {}, model.state, None)
    return outcome.info.error_code, model.extract_position(list(model.vars), outcome.model_state)


@pytest.mark.parametrize("kernels", ["user", "derived", "all derived"])
@pytest.mark.slow
def test_regression_matches_the_published_posterior(kernels):
    model = regression()
    if kernels == "user":
        attach_gibbs(model.vars["variance"], draw_variance)
    else:
        attach_conjugate_gibbs(model.vars["variance"])
    if kernels == "all derived":
        attach_conjugate_gibbs(model.vars["beta"])
    else:
        model.vars["beta"].inference = gs.MCMCSpec(gs.NUTSKernel, {"initial_step_size": 0.05})
    results = gs.LieselMCMC(model).run_for_epochs(
        seed=1, num_chains=4, adaptation=0, burnin=200, posterior=1000, show_progress=False
    )
    samples = pickle.loads(pickle.dumps(results)).get_posterior_samples()
    draws = np.column_stack([samples["beta"].reshape(-1, 2), samples["variance"].ravel()])
    published_sd = np.array([0.093, 0.159, 0.066])
    assert np.all(np.abs(draws.mean(0) - [0.983, 1.912, 1.043]) < 0.15 * published_sd)
    np.testing.assert_allclose(draws.std(0), published_sd, rtol=0.1)


@pytest.mark.slow
def test_nan_draws_show_in_the_error_summary():
    def draw(prng_key, model_state):
        value = jax.random.uniform(prng_key)
        return {"rate": jnp.where(value < 0.3, jnp.nan, value)}

    model = small_model()
    attach_gibbs(model.vars["rate"], draw)
    results = gs.LieselMCMC(model).run_for_epochs(
        seed=1, num_chains=2, adaptation=100, posterior=200, show_progress=False
    )
    rate = np.asarray(results.get_posterior_samples()["rate"])
    errors = gs.Summary(results).error_df().reset_index()
    (row,) = errors[errors["phase"] == "posterior"].to_dict("records")
    assert "NaN" in row["error_msg"]
    assert rate.min() >= 0.3
    repeats = np.sum(np.diff(rate) == 0)
    assert 80 < repeats <= row["count"] <= repeats + 2


@pytest.mark.parametrize(
    ("change", "expected_code"),
    [
        ({}, 0),
        ({"rate": np.inf}, 1),
        ({"count": [np.nan, 1.0]}, 1),
        ({"count": [0.5, 1.0]}, 2),
        ({"flag": 2}, 2),
        ({"rate": -1.0}, 3),
    ],
)
def test_a_block_is_cast_and_moves_as_a_whole_or_not_at_all(change, expected_code):
    model = small_model()
    drawn = {"rate": 3, "count": [4.0, 5.0], "flag": 1} | change
    attach_gibbs([model.vars[name] for name in drawn], lambda key, state: drawn)
    code, values = step(model)
    assert code == expected_code
    for name, value in (drawn | {"double": 6.0}).items():
        np.testing.assert_array_equal(values[name], model.vars[name].value if code else value)
        assert values[name].dtype == model.vars[name].value.dtype


def test_a_chain_can_leave_an_impossible_start():
    model = small_model()
    model.vars["rate"].value = -1.0
    attach_gibbs(model.vars["count"], lambda key, state: {"count": [7, 7]})
    assert step(model)[1]["count"].tolist() == [7, 7]


def test_a_block_attached_before_the_model_survives_copying_and_saving(tmp_path):
    def swap(prng_key, model_state, model):
        now = model.extract_position(["u", "v"], model_state)
        return {"u": now["v"], "v": now["u"]}

    u, v = lsl.Var.new_param(1.0, name="u"), lsl.Var.new_param(2.0, name="v")
    attach_gibbs((u, v), swap, order=3)
    model = lsl.Model([u, v])
    lsl.save_model(model, str(tmp_path / "model"))
    for other in (model.copy(), copy.deepcopy(model), lsl.load_model(str(tmp_path / "model"))):
        other.vars["v"].value = 5.0
        assert step(other)[1] == {"u": 5.0, "v": 1.0}
        ((name, group),) = gs.LieselMCMC(other).get_kernel_groups().items()
        assert name.startswith("_dfd_") and group.order == 3


def test_an_optional_third_parameter_keeps_its_default():
    model = small_model()
    attach_gibbs(model.vars["rate"], lambda key, state, value=4.0: {"rate": value})
    assert step(model)[1]["rate"] == 4.0


def test_draw_may_use_names_that_are_defined_later():
    model, later = small_model(), {}
    attach_gibbs(model.vars["rate"], lambda key, state: {"rate": later["rate"]})
    later["rate"] = 4.0
    assert step(model)[1]["rate"] == 4.0


@pytest.mark.parametrize(
    ("drawn", "error", "message"),
    [
        ({"rat": 1.0}, ValueError, r"keys \['rate'\], but returned \['rat'\]"),
        ({"rate": 1.0, "flag": True}, ValueError, "exactly the keys"),
        ({"rate": [1.0]}, ValueError, r"shape \(1,\) for 'rate', which has shape \(\)"),
        ({"rate": None}, TypeError, "an array for 'rate'"),
        (1.0, TypeError, "must return a dictionary"),
    ],
)
def test_a_malformed_draw_is_refused_before_the_first_transition(drawn, error, message):
    rate = lsl.Var.new_param(1.0, name="rate")
    attach_gibbs(rate, lambda key, state: drawn)
    with pytest.raises(error, match=message):
        step(lsl.Model([rate]))


def test_unsuitable_arguments_are_refused_and_change_nothing():
    model, other = small_model(), small_model()
    count = model.vars["count"]
    model.vars["rate"].transform()
    model.vars["flag"].inference = gs.MCMCSpec(gs.RWKernel)
    for second, message in [
        (model.vars["y"], "is observed"),
        (model.vars["double"], "is weak"),
        (model.vars["rate"], "transformed.*attach_gibbs before attach_nuts"),
        (model.vars["flag"], "already has"),
        (other.vars["flag"], "different models"),
        (count, "name of its own"),
        (lsl.Var.new_param(1.0), "name of its own"),
    ]:
        with pytest.raises(ValueError, match=message):
            attach_gibbs([count, second], draw_variance)
    with pytest.raises(ValueError, match="at least one"):
        attach_gibbs([], draw_variance)
    with pytest.raises(TypeError, match=r"lsl\.Var.*'count'"):
        attach_gibbs("count", draw_variance)
    with pytest.raises(TypeError, match="order must"):
        attach_gibbs(count, draw_variance, order="first")
    for draw in (None, lambda key: {}, lambda a, b, c, d: {}):
        with pytest.raises(TypeError, match="draw must take"):
            attach_gibbs(count, draw)
    assert count.inference is None
