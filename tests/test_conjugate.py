import copy

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.bijectors as tfb
import tensorflow_probability.substrates.jax.distributions as tfd
from scipy import stats

from liesel_dfd._kernels.conjugate import attach_conjugate_gibbs

Y = np.array([0.3, -1.2, 2.0, 0.7, -0.4, 1.5], np.float32)
COINS = np.array([1, 0, 1, 1, 0, 1])
GROUP = np.array([0, 0, 1, 1, 1, 1])
WEIGHTS = np.array([0.5, 1.0, 2.0, 1.0, 3.0, 0.7], np.float32)
PRIORS = {
    "variance": (tfd.InverseGamma, 3.0, 2.0),
    "precision": (tfd.Gamma, 3.0, 2.0),
    "mean": (tfd.Normal, 1.0, 2.0),
    "probability": (tfd.Beta, 3.0, 2.0),
}


class Loss(lsl.Dist):
    """Stands in for a loss node, which may wrap any distribution object."""


def parameter(kind, shape=()):
    return lsl.Var.new_param(np.full(shape, 0.5, np.float32), lsl.Dist(*PRIORS[kind]), name="x")


def normal_child(loc, scale, name="y"):
    return lsl.Var.new_obs(Y, lsl.Dist(tfd.Normal, loc=loc, scale=scale), name=name)


def model_of(kind, function, shape=()):
    """x reaches one child through function(x, other), where other is a parameter at 0."""
    link = lsl.Var.new_calc(function, parameter(kind, shape), lsl.Var.new_param(0.0, name="other"))
    if kind == "probability":
        return lsl.Model([lsl.Var.new_obs(COINS, lsl.Dist(tfd.Bernoulli, probs=link), name="y")])
    return lsl.Model([normal_child(link, 1.5) if kind == "mean" else normal_child(0.2, link)])


def draws(model, size=4000, **changes):
    """Draws of x, after changes to the state that follow the construction of the kernel."""
    if model.vars["x"].inference is None:
        attach_conjugate_gibbs(model.vars["x"])
    (kernel,) = gs.LieselMCMC(model).get_kernel_list()
    kernel.set_model(gs.LieselInterface(model))

    def one(key, state):
        outcome = kernel.transition(key, {}, state, None)
        return kernel.position(outcome.model_state)["x"], outcome.info.error_code

    keys = jax.random.split(jax.random.key(0), size)
    values, codes = jax.jit(jax.vmap(one, (0, None)))(keys, model.update_state(changes))
    assert not np.any(codes)
    return np.asarray(values)


def assert_follows(values, distribution):
    assert stats.kstest(values, distribution.cdf).pvalue > 1e-3


def test_variance_of_data_and_of_a_prior_reads_the_current_state():
    a, b, c = (lsl.Var.new_param(1.0, name=name) for name in "abc")
    x = lsl.Var.new_param(1.0, lsl.Dist(tfd.InverseGamma, a, scale=b), name="x")
    root = lsl.Var.new_calc(jnp.power, x, 0.5, name="root")
    effects = lsl.Var.new_param(np.zeros(2, "f"), lsl.Dist(tfd.Normal, 1.0, root), name="effects")
    scale = lsl.Var.new_calc(lambda x, c: jnp.sqrt(c * x / WEIGHTS), x, c, name="s", cache=False)
    model = lsl.Model([normal_child(0.2, scale), effects])
    values = draws(model, a=3.0, b=2.0, c=4.0, effects=jnp.array([2.0, -1.0]))
    squares = np.sum(WEIGHTS * (Y - 0.2) ** 2) / 4 + 1 + 4
    assert_follows(values, stats.invgamma(3 + 8 / 2, scale=2 + squares / 2))


@pytest.mark.slow
def test_precision_by_group_leaves_out_observations_with_another_scale():
    def scale(x, other):
        return jnp.where(np.arange(6) < 5, 1 / jnp.sqrt(x[GROUP]), 9.0)

    values = draws(model_of("precision", scale, (2,)))
    for column, y in zip(values.T, (Y[:2], Y[2:5]), strict=True):
        rate = 2 + np.sum((y - 0.2) ** 2) / 2
        assert_follows(column, stats.gamma(3 + y.size / 2, scale=1 / rate))


def test_mean_is_broadcast_over_rows_and_children():
    x = parameter("mean", (3,))
    table = lsl.Var.new_obs(Y.reshape(2, 3), lsl.Dist(tfd.Normal, x, 0.5), name="table")
    single = lsl.Var.new_obs(4.0, lsl.Dist(tfd.Normal, x, 1.0), name="single")
    values = draws(lsl.Model([table, single]))
    precision = 1 / 4 + 2 * 4 + 1
    means = (1 / 4 + 4 * Y.reshape(2, 3).sum(0) + 4) / precision
    assert_follows((values - means).ravel(), stats.norm(0, precision**-0.5))


@pytest.mark.slow
def test_long_mean_follows_the_model_where_an_index_is_clamped():
    index = jnp.array([0, 1023, 1024, 2049, 2999, 3000])
    x = parameter("mean", (3000,))
    loc = lsl.Var.new_calc(lambda x: WEIGHTS * x[index] - 1, x)
    means = draws(lsl.Model([normal_child(loc, 0.001)]), size=20).mean(0)
    expected = (Y + 1) / WEIGHTS
    expected[4] = np.average(expected[4:], weights=WEIGHTS[4:] ** 2)
    np.testing.assert_allclose(means[index[:5]], expected[:5], atol=0.005)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_regression_coefficients_are_drawn_jointly(seed):
    design = np.random.default_rng(seed).normal(1, 1, (6, 3)).astype("f")
    model = model_of("mean", lambda x, other: other + design @ x / 2 - x.sum(), (3,))
    values = draws(model, other=2.0)
    effective = (design / 2 - 1) / 1.5
    precision = np.eye(3) / 4 + effective.T @ effective
    mean = np.linalg.solve(precision, 1 / 4 + effective.T @ (Y - 2) / 1.5)
    white = (values - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(white.mean(0), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(white.T), np.eye(3), atol=0.08)


@pytest.mark.slow
def test_probability_of_bernoulli_and_binomial_children():
    x = parameter("probability")
    coins = lsl.Var.new_obs(COINS, lsl.Dist(tfd.Bernoulli, probs=x), name="coins")
    binomial = lsl.Dist(tfd.Binomial, np.float32([5, 9]), probs=x)
    model = lsl.Model([coins, lsl.Var.new_obs(np.float32([1, 2]), binomial, name="counts")])
    assert_follows(draws(model), stats.beta(3 + 4 + 3, 2 + 2 + 11))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("variance", lambda x, other: x**0.5 * jnp.exp(other)),
        ("variance", lambda x, other: x / jnp.sqrt(x + x)),
        ("variance", lambda x, other: jnp.tile(jnp.stack([jnp.sqrt(x), 1.0]), 3)),
        ("precision", lambda x, other: x**-0.5),
        ("precision", lambda x, other: jnp.sqrt(WEIGHTS * x**-1)),
        ("precision", lambda x, other: jax.lax.rsqrt(x)),
        ("mean", lambda x, other: jnp.cumsum(jnp.zeros(6).at[2].set(-x)) + other * x),
        ("probability", lambda x, other: jnp.where(GROUP == 1, x, 0.1)),
    ],
)
def test_other_spellings_match_quadrature_of_the_model(kind, function):
    model = model_of(kind, function)
    low, high = {"mean": (-10, 10), "probability": (1e-3, 0.999)}.get(kind, (0.01, 30))
    grid = np.linspace(low, high, 20_000, dtype="f")

    def log_prob(x):
        return model.update_state({"x": x})["_model_log_prob"].value

    mass = np.cumsum(np.exp(np.asarray(jax.jit(jax.vmap(log_prob))(grid), float)))
    assert stats.kstest(draws(model), lambda x: np.interp(x, grid, mass / mass[-1])).pvalue > 1e-3


@pytest.mark.parametrize(
    ("kind", "function", "shape"),
    [
        ("variance", lambda x, other: x, ()),
        ("variance", lambda x, other: 1 / jnp.sqrt(x), ()),
        ("variance", lambda x, other: jnp.sqrt(x + 1e-9), ()),
        ("variance", lambda x, other: jnp.sqrt(x) + other * x, ()),
        ("variance", lambda x, other: x ** (0.5 + other), ()),
        ("variance", lambda x, other: 2.0**x, ()),
        ("variance", lambda x, other: jnp.sqrt(jnp.clip(x, max=1e6)), ()),
        ("variance", lambda x, other: jnp.where(x < 1e6, jnp.sqrt(x), 1.0), ()),
        ("variance", lambda x, other: jnp.where(GROUP == 1, jnp.sqrt(x), x), ()),
        ("variance", lambda x, other: jnp.where(GROUP == 1, x, 1.0) / jnp.sqrt(x), ()),
        ("variance", lambda x, other: jnp.sqrt(x[0] + x[1]), (2,)),
        ("variance", lambda x, other: (x[0] * x[1]) ** 0.25, (2,)),
        ("precision", lambda x, other: jnp.sqrt(x), ()),
        ("mean", lambda x, other: x + other * x**2, ()),
        ("mean", lambda x, other: jnp.sqrt(x**2), ()),
        ("mean", lambda x, other: jax.nn.relu(x), ()),
        ("mean", lambda x, other: 1 / x, ()),
        ("mean", lambda x, other: x.astype(int).astype(float), ()),
        ("mean", lambda x, other: x + jax.lax.stop_gradient(x), ()),
        ("mean", lambda x, other: x @ x, (2,)),
        ("mean", lambda x, other: x[jnp.argmax(x)], (2,)),
        ("probability", lambda x, other: x * (1 + other), ()),
        ("probability", lambda x, other: x**2, ()),
    ],
)
def test_maps_that_are_not_conjugate_everywhere_are_refused(kind, function, shape):
    model = model_of(kind, function, shape)
    with pytest.raises(ValueError, match=r"for 'x': its child 'y' does not qualify"):
        attach_conjugate_gibbs(model.vars["x"])
    assert model.vars["x"].inference is None


def transformed_child(scale):
    child = lsl.Var.new_param(1.0, lsl.Dist(tfd.Normal, 0.0, scale), name="z")
    return child.transform(tfb.Exp())


@pytest.mark.parametrize(
    ("second_child", "message"),
    [
        (lambda s: normal_child(s, s, "z"), "enters the loc of 'z'"),
        (lambda s: lsl.Var.new_obs(Y, Loss(tfd.Normal, 0.0, s), name="z"), "'z' is a Loss"),
        (lambda s: lsl.Var.new_obs(Y, lsl.Dist(tfd.Laplace, 0.0, s), name="z"), "'z' is a Laplace"),
        (lambda s: lsl.Var(s, lsl.Dist(tfd.Normal, 0.0, 1.0), name="z"), "the value of 'z'"),
        (transformed_child, "'z_transformed' is a .*TransformedDistribution"),
    ],
)
def test_a_child_that_breaks_conjugacy_is_named_even_if_added_later(second_child, message):
    x = parameter("variance")
    scale = lsl.Var.new_calc(jnp.sqrt, x)
    model = lsl.Model([normal_child(0.0, scale)])
    attach_conjugate_gibbs(x)
    model.add(second_child(scale))
    with pytest.raises(ValueError, match=message):
        gs.LieselMCMC(model).get_kernel_list()


def test_unsuitable_variables_are_refused():
    logit, wide = parameter("probability"), lsl.Dist(tfd.Normal, np.zeros(2, "f"), 1.0)
    model = lsl.Model(
        lsl.Var.new_obs(COINS, lsl.Dist(tfd.Bernoulli, logit), name="y"),
        lsl.Var.new_param(0.0, wide, name="narrow"),
    )
    for var, message in [
        (logit, "enters the logits of 'y'"),
        (model.vars["y"], "is observed"),
        (model.vars["narrow"], r"prior has shape \(2,\)"),
        (lsl.Var.new_param(1.0), "no prior"),
        (lsl.Var.new_param(1.0, lsl.Dist(tfd.HalfCauchy, 0.0, 1.0)), "prior is a HalfCauchy"),
        (lsl.Var.new_param(1, lsl.Dist(*PRIORS["variance"])), "dtype is int"),
    ]:
        with pytest.raises(ValueError, match=message):
            attach_conjugate_gibbs(var)


@pytest.mark.slow
def test_kernel_survives_building_transforming_copying_and_saving(tmp_path):
    x = parameter("mean")
    attach_conjugate_gibbs(x)
    scale = lsl.Var.new_param(1.0, lsl.Dist(tfd.HalfNormal, 1.0), name="scale")
    model = lsl.Model([normal_child(x, scale)])
    scale.transform(tfb.Exp())
    model.add(lsl.Var.new_calc(jnp.exp, x, name="reported"))
    lsl.save_model(model, str(tmp_path / "model"))
    others = [model.copy(), copy.deepcopy(model), lsl.load_model(str(tmp_path / "model"))]
    model.add(normal_child(0.0, x, "breaks_only_the_original"))
    precision = 1 / 4 + 6 / 9
    expected = stats.norm((1 / 4 + Y.sum() / 9) / precision, precision**-0.5)
    for other in others:
        assert_follows(draws(other, scale_transformed=np.log(3.0)), expected)


@pytest.mark.parametrize("kind", PRIORS)
def test_chains_start_apart_inside_the_support(kind):
    x = parameter(kind)
    attach_conjugate_gibbs(x)
    starts = jax.vmap(x.inference.apply_jitter, (0, None))(
        jax.random.split(jax.random.key(0), 50), x.value
    )
    assert np.unique(starts).size == 50
    assert np.all(np.isfinite(x.dist_node.init_dist().log_prob(starts)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_draws_keep_the_dtype_under_x64(dtype):
    with jax.enable_x64():
        x = lsl.Var.new_param(np.zeros(2), lsl.Dist(tfd.Normal, dtype(1), dtype(2)), name="x")
        attach_conjugate_gibbs(x)
        loc = lsl.Var.new_calc(jnp.sum, x, name="loc")
        y = lsl.Var.new_obs(dtype(4), lsl.Dist(tfd.Normal, loc, dtype(1)), name="y")
        model = lsl.Model([y], to_float32=dtype is np.float32)
        assert x.inference.apply_jitter(jax.random.key(0), x.value).dtype == dtype
        values = draws(model)
    assert values.dtype == dtype
    assert_follows(values.sum(1), stats.norm((2 / 8 + 4) / (9 / 8), (9 / 8) ** -0.5))
