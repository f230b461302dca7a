"""Calibration under hierarchical priors, at bounds, and with latent classes."""

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from group_designs import network_in_groups
from helpers import model_of, normal, shared, slow_except
from scipy import optimize, stats
from scipy.special import expit, logsumexp

import liesel_dfd as dfd


def draws_of(target):
    fit = dfd.fit(target, seed=1, ess=1000, show_progress=False)
    return jax.device_get(fit.results.get_posterior_samples())


def half_normal(name, start=0.5):
    return lsl.Var.new_param(start, lsl.Dist(tfd.HalfNormal, 2.5), name=name)


def row_effects(form, group):
    """One normal effect for each group, in each of the ways that users write it."""
    size, sd = group.max() + 1, half_normal("sd")
    if form == "centred":
        effects = lsl.Var.new_param(np.zeros(size), lsl.Dist(tfd.Normal, 0.0, sd), name="u")
    elif form == "student":
        effects = lsl.Var.new_param(np.zeros(size), lsl.Dist(tfd.StudentT, 30.0, 0.0, sd), name="u")
    elif form == "scaled":
        effects = lsl.Var.new_calc(jnp.multiply, sd, normal("z", size, 1.0), name="u")
    else:
        return lsl.Var.new_calc(
            lambda sd, z: sd * z[group], sd, normal("z", size, 1.0), name="by_row"
        )
    return lsl.Var.new_calc(lambda u: u[group], effects, name="by_row")


@pytest.mark.parametrize("rows", [1, 3])
def test_a_likelihood_with_small_groups_is_left_exact(rows):
    rng, group = np.random.default_rng(0), np.arange(200 * rows) % 200
    y = rng.poisson(np.exp(1 + rng.normal(0, 0.5, 200)[group]))
    model = lsl.Model([dfd.response(dfd.CMP(), y, random_intercept=group)])
    calibration = dfd.calibrate(model)
    assert calibration.table().empty and "exact Bayes" in repr(calibration)
    effects = model.vars["group_effects"].value = rng.normal(0, 0.5, 200)
    mean = np.exp(model.vars["intercept"].value + effects[group])
    model.vars["dispersion"].value = 1.0
    assert model.log_lik == pytest.approx(stats.poisson.logpmf(y, mean).sum(), rel=1e-5)


@pytest.mark.slow
def test_a_wrong_likelihood_with_larger_groups_is_widened():
    rng, group = np.random.default_rng(0), np.arange(800) % 40
    x = rng.normal(size=800)
    mean = np.exp(1 + 0.3 * x + rng.normal(0, 0.5, 40)[group])
    y = 3 * rng.poisson(mean / 3)
    options = {"covariates": {"x": x}, "random_intercept": group, "dispersion": 1.0}
    calibration = dfd.calibrate(lsl.Model([dfd.response(dfd.CMP(), y, **options)]))
    within = x - (np.bincount(group, mean * x) / np.bincount(group, mean))[group]
    assert calibration.temperatures["y"] == pytest.approx(1 / 3, rel=0.15)
    assert calibration.std_error["slopes"] == pytest.approx(
        (3 / (mean @ within**2)) ** 0.5, rel=0.15
    )


@pytest.mark.parametrize("form", slow_except(["centred", "scaled", "inline", "student"], "inline"))
def test_every_form_of_a_group_effect_leaves_the_couplings_unbiased(form):
    y, group, truth = network_in_groups(np.random.default_rng(0), 316, 4, 1.0)
    field = lsl.Var.new_calc(lambda h, u: h + u[:, None], normal("h", 6), row_effects(form, group))
    node = dfd.Pseudolikelihood(dfd.Ising(), field=field, coupling=normal("coupling", 15))
    calibration = dfd.calibrate(model_of(y, node))
    errors = calibration.estimate["coupling"] - truth["coupling"]
    # Free effects would take 0.3 from each coupling, and none at all would add 0.5.
    assert abs(errors.mean()) < 0.06
    assert np.abs(errors / calibration.std_error["coupling"]).max() < 3
    # By enumeration, a group's score has 0.82 of the variance that its curvature implies.
    assert calibration.temperatures["y"] == pytest.approx(1.22, abs=0.12)


@pytest.mark.slow
def test_a_network_with_four_rows_for_each_person():
    y, group, truth = network_in_groups(np.random.default_rng(0), 316, 4, 1.0)
    draws = draws_of(dfd.response(dfd.Ising(), y, random_intercept=group))
    assert draws["group_sd"].mean() == pytest.approx(1, abs=0.15)
    lower, upper = np.quantile(draws["coupling"], [0.025, 0.975], axis=(0, 1))
    assert np.sum((lower < truth["coupling"]) & (truth["coupling"] < upper)) >= 14


def test_a_network_with_two_rows_for_each_person_is_refused():
    y, group, _ = network_in_groups(np.random.default_rng(0), 100, 2, 1.0)
    model = lsl.Model([dfd.response(dfd.Ising(), y, random_intercept=group)])
    with pytest.raises(ValueError, match=r"'group_effects' has about 2 of the 200 rows.*cluster="):
        dfd.calibrate(model)
    assert model.vars["y"].dist_node.correction is None


def test_ten_rows_suffice_for_an_effect_at_each_site():
    y, group, _ = network_in_groups(np.random.default_rng(0), 20, 10, 1.0)
    prior = lsl.Dist(tfd.Normal, normal("mean", 6), half_normal("sd"))
    effects = lsl.Var.new_param(np.zeros((20, 6)), prior, name="u")
    field = lsl.Var.new_calc(lambda u: u[group], effects, name="by_row")
    node = dfd.Pseudolikelihood(dfd.Ising(), field=field, coupling=normal("coupling", 15))
    assert np.isfinite(dfd.calibrate(model_of(y, node)).std_error["coupling"]).all()


@pytest.mark.slow
def test_a_slope_at_its_bound_does_not_drag_the_others():
    """The other slope's posterior is that of the fit without the bounded one."""
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 2000)
    y = rng.poisson(np.exp(0.5 + x @ [-0.5, 0.3]) * rng.gamma(1 + 3 * (x[:, 0] > 0), size=2000))
    parts = normal("a"), half_normal("bounded"), normal("free")
    log_mean = lsl.Var.new_calc(lambda a, b, c: a + b * x[:, 1] * -1 + c * x[:, 0], *parts)
    model = model_of(y, dfd.Pseudolikelihood(dfd.CMP(), log_mean=log_mean, dispersion=1.0))
    calibration = dfd.calibrate(model)

    design = np.column_stack([np.ones(2000), x[:, 0]])
    fit = optimize.root(lambda b: design.T @ (y - np.exp(design @ b)), [1, 0]).x
    mean = np.exp(design @ fit)
    bread = np.linalg.inv((design.T * mean) @ design)
    errors = np.diag(bread @ (design.T * (y - mean) ** 2) @ design @ bread) ** 0.5

    def log_lik(b):
        position = {"a": b[0], "free": b[1], "bounded": 0.0}
        return model.update_state(position)["_model_log_lik"].value

    at = jnp.asarray(fit, float)
    slope, hessian = jax.jit(lambda b: (jax.grad(log_lik)(b), jax.hessian(log_lik)(b)))(at)
    assert calibration.estimate["bounded"] == 0
    np.testing.assert_allclose(np.linalg.solve(hessian, slope) / errors, 0, atol=0.05)
    np.testing.assert_allclose(np.diag(np.linalg.inv(-hessian)) ** 0.5, errors, rtol=0.05)


@pytest.mark.slow
def test_couples_with_the_dispersion_at_its_bound():
    frame = shared("couple.csv")
    covariates = frame[["EDUCATION", "ANXIETY"]]
    y = dfd.response(dfd.CMP("rate"), frame["UPB"], covariates=covariates)
    education = draws_of(y)["slopes"][..., 0]
    # Exact maximum likelihood gives -0.06, with a standard error of 0.04.
    assert education.mean() == pytest.approx(-0.06, abs=0.02)
    assert 0.03 < education.std() < 0.08


def two_classes():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.where(rng.random(300) < 0.4, 2.2, 8.2))

    def loss(p):
        shares = np.log([expit(p[2]), expit(-p[2])])
        return -logsumexp(shares + stats.poisson.logpmf(y[:, None], np.exp(p[:2])), axis=1).sum()

    exact = optimize.minimize(loss, [0.7, 2.0, 0.0])
    prior = lsl.Dist(tfd.Normal, np.array([0.5, 2.5]), 1.0)
    log_rates = lsl.Var.new_param(np.array([0.5, 2.5]), prior, name="log_rates")
    return y, log_rates, exact.x[:2], np.diag(exact.hess_inv)[:2] ** 0.5


def class_model(kind):
    y, log_rates, *exact = two_classes()
    share = lsl.Var.new_param(0.5, lsl.Dist(tfd.Beta, 1.0, 1.0), name="share")
    z = lsl.Var.new_param(1 * (y > 4), lsl.Dist(tfd.Bernoulli, probs=share), name="z")
    log_rate = lsl.Var.new_calc(jnp.take, log_rates, z)
    return model_of(y, kind(dfd.CMP(), log_rate=log_rate, dispersion=1.0)), y, *exact


@pytest.mark.slow
@pytest.mark.parametrize("form", ["gibbs", "log_q"])
def test_two_latent_classes_of_counts(form):
    if form == "gibbs":
        model, y, estimate, error = class_model(dfd.Pseudolikelihood)

        def draw(key, state, interface):
            log_rates, share = interface.extract_position(["log_rates", "share"], state).values()
            log_odds = y * jnp.diff(log_rates) - jnp.diff(jnp.exp(log_rates))
            chance = jax.nn.sigmoid(log_odds + jnp.log(share / (1 - share)))
            return {"z": jax.random.bernoulli(key, chance)}

        dfd.attach_gibbs(model.vars["z"], draw)
    else:
        y, log_rates, estimate, error = two_classes()

        def log_q(y, log_rates, log_odds):
            parts = y * log_rates - jnp.exp(log_rates) + jnp.array([log_odds, 0])
            return jax.nn.logsumexp(parts) - jax.scipy.special.gammaln(y + 1.0)

        inputs = {"log_rates": log_rates, "log_odds": normal("log_odds")}
        model = model_of(y, dfd.Pseudolikelihood(log_q, space=dfd.Counts(), **inputs))
    draws = draws_of(model)["log_rates"]
    np.testing.assert_allclose((draws.mean((0, 1)) - estimate) / error, 0, atol=0.3)
    np.testing.assert_allclose(draws.std((0, 1)), error, rtol=0.2)


def test_latent_classes_under_a_neighbour_loss_are_refused():
    with pytest.raises(ValueError, match=r"discrete parameters \['z'\].*dfd.Pseudolikelihood"):
        dfd.calibrate(class_model(dfd.LogisticRatio)[0])


def test_an_indicator_that_reaches_a_network_by_itself_is_refused():
    on = lsl.Var.new_param(0, lsl.Dist(tfd.Bernoulli, probs=0.5), name="on")
    node = dfd.Pseudolikelihood(
        lambda y, on, coupling: on * coupling * y[0] * y[1],
        space=dfd.Binary(),
        on=on,
        coupling=normal("coupling"),
    )
    with pytest.raises(ValueError, match=r"discrete parameters \['on'\].*own lsl.Var.new_calc"):
        dfd.calibrate(model_of(np.random.default_rng(0).integers(0, 2, (50, 2)), node))
