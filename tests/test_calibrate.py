"""Calibration against closed forms, and its life cycle."""

import io

import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from coverage_study import DESIGNS, study
from helpers import coin_flips, coin_model, fit, ising_rows, model_of, normal, run
from scipy.special import expit
from workloads import build

import liesel_dfd as dfd

LOSSES = [dfd.DFD, dfd.LogisticRatio, dfd.Pseudolikelihood]


def binomial_error(y):
    return 1 / np.sqrt(len(y) * y.mean(0) * (1 - y.mean(0)))


def curvature(model, position):
    """The Hessian of minus the calibrated loss's log-probability."""
    flat, unflatten = jax.flatten_util.ravel_pytree(position)
    hessian = jax.hessian(lambda x: -model.update_state(unflatten(x))["_model_log_lik"].value)
    return np.asarray(jax.jit(hessian)(flat))


@pytest.mark.parametrize("kind", LOSSES)
def test_every_coin_gets_its_binomial_error(kind):
    y = np.random.default_rng(0).binomial(1, [0.02, 0.1, 0.5], (5000, 3))
    model = model_of(y, kind(dfd.Ising(), field=normal("field", 3)))
    result = dfd.calibrate(model)
    np.testing.assert_allclose(expit(result.estimate["field"]), y.mean(0), rtol=1e-4)
    np.testing.assert_allclose(result.std_error["field"], binomial_error(y), rtol=0.03)
    at_estimate = curvature(model, {"field": np.float32(result.estimate["field"])})
    np.testing.assert_allclose(np.diag(at_estimate) ** -0.5, binomial_error(y), rtol=0.03)


def test_repeated_sites_carry_no_more_information():
    y = np.random.default_rng(0).binomial(1, 0.3, (2000, 1))
    model = model_of(np.tile(y, 5), dfd.Pseudolikelihood(dfd.Ising(), field=normal("field")))
    assert dfd.calibrate(model).std_error["field"] == pytest.approx(binomial_error(y)[0], rel=0.02)


@pytest.mark.slow
def test_the_hierarchical_posterior_matches_exact_bayes():
    model = coin_model()
    assert list(dfd.calibrate(model).estimate) == ["alpha"]
    draws = fit(model, posterior=3000)
    # The published posterior under the exact likelihood.
    for value, (mean, sd) in [
        (draws["sigma"], (0.92, 0.29)),
        (draws["mu"], (-0.18, 0.31)),
        (draws["z"][..., 0], (-1.59, 0.56)),
    ]:
        assert value.mean() == pytest.approx(mean, abs=0.3 * sd)
        assert value.std() == pytest.approx(sd, rel=0.2)


@pytest.mark.slow
def test_a_strong_prior_keeps_its_meaning():
    y = np.repeat([[1], [0]], [150, 250], axis=0)
    model = model_of(y, dfd.DFD(dfd.Ising(), field=normal("field", scale=0.1)))
    dfd.calibrate(model)
    draws, grid = fit(model)["field"], np.linspace(-1, 1, 2001)
    weights = np.exp(150 * grid - 400 * np.logaddexp(0, grid) - grid**2 / 0.02 + 250)
    mean = np.average(grid, weights=weights)
    sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5
    assert draws.mean() == pytest.approx(mean, abs=0.3 * sd)
    assert draws.std() == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize("where", ["calculation", "log_q"])
@pytest.mark.slow
def test_a_hierarchy_that_has_no_variable_of_its_own(where):
    rng = np.random.default_rng(0)
    group = np.arange(600) % 4
    y = rng.binomial(1, np.array([0.1, 0.3, 0.5, 0.7])[group])[:, None]
    sigma = lsl.Var.new_param(1.0, lsl.Dist(tfd.HalfNormal, 2.0), name="sigma")
    parts = {"mu": normal("mu"), "sigma": sigma, "z": normal("z", 4, 1.0), "group": group}

    def log_odds(mu, sigma, z, group):
        return mu + sigma * z[group]

    if where == "log_q":
        node = dfd.DFD(
            lambda y, **inputs: y[0] * log_odds(**inputs),
            space=dfd.Binary(),
            per_row="group",
            **parts,
        )
    else:
        node = dfd.DFD(
            dfd.Ising(), field=lsl.Var.new_calc(lambda **p: log_odds(**p)[:, None], **parts)
        )
    model = model_of(y, node)
    assert np.isinf(dfd.calibrate(model).std_error["sigma"])
    draws = fit(model)
    effects = draws["mu"][..., None] + draws["sigma"][..., None] * draws["z"]
    np.testing.assert_allclose(effects.std((0, 1)), binomial_error(y.reshape(-1, 4)), rtol=0.15)


@pytest.mark.slow
def test_numpy_indices_in_closures_work_in_both_precisions():
    group, order = np.arange(200) % 4, np.array([1, 0])
    y = np.random.default_rng(0).binomial(1, 0.2 + 0.2 * group[:, None], (200, 2))
    field = lsl.Var.new_calc(lambda effect: effect[group], normal("effect", 4))
    node = dfd.LogisticRatio(
        lambda y, field: field * y[order].sum(), space=dfd.Binary(), per_row="field", field=field
    )
    model = model_of(y, node)
    # A live trace in single precision, such as an engine's, fixes the type of `group` in JAX.
    trace = jax.make_jaxpr(lambda effect: effect[group])(np.zeros(4))
    assert trace.consts[0].dtype == np.int32
    for engine in (gs.LieselMCMC, dfd.LieselMCMC):
        estimate = dfd.calibrate(model).estimate["effect"]
        np.testing.assert_allclose(expit(estimate), y.reshape(-1, 4, 2).mean((0, 2)), rtol=1e-4)
        draws = fit(model, engine=engine, num_chains=2, adaptation=100, posterior=100)["effect"]
        np.testing.assert_allclose(draws.mean((0, 1)), estimate, atol=0.1)


@pytest.mark.slow
def test_many_small_groups_keep_their_variance_component():
    """With one binary site the pseudolikelihood is the likelihood, which quadrature integrates."""
    rng, group = np.random.default_rng(0), np.arange(300) % 100
    y = rng.binomial(1, expit(rng.normal(-0.5, 1.5, 100)[group]))
    ones, groups = np.unique(np.bincount(group, y), return_counts=True)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    sds, means = np.meshgrid(np.linspace(0.01, 4, 200), np.linspace(-3, 2, 100))
    chance = expit(means[..., None] + sds[..., None] * nodes)[..., None]
    density = np.log(weights @ (chance**ones * (1 - chance) ** (3 - ones))) @ groups
    density = np.exp(density - density.max() - (sds / 2) ** 2 / 2 - (means / 2.5) ** 2 / 2)

    sd = lsl.Var.new_param(1.0, lsl.Dist(tfd.HalfNormal, 2.0), name="sd")
    effect = lsl.Var.new_param(np.zeros(100), lsl.Dist(tfd.Normal, normal("mean"), sd), name="u")
    field = lsl.Var.new_calc(lambda u: u[group, None], effect)
    model = model_of(y[:, None], dfd.Pseudolikelihood(dfd.Ising(), field=field))
    dfd.calibrate(model)
    draws = fit(model, num_chains=2, adaptation=200, posterior=3000)["sd"]
    assert draws.mean() == pytest.approx(
        np.average(sds, weights=density), abs=0.2 * float(draws.std())
    )


@pytest.mark.parametrize("attached_first", [False, True])
@pytest.mark.slow
def test_a_bound_that_is_itself_sampled_does_not_confine_the_estimate(attached_first):
    top = lsl.Var.new_param(1.0, lsl.Dist(tfd.LogNormal, 1.0, 1.0), name="top")
    odds = lsl.Var.new_param(0.5, lsl.Dist(tfd.Uniform, 0.0, top), name="odds")
    y, field = np.repeat([[1], [0]], [300, 100], axis=0), lsl.Var.new_calc(jax.numpy.log, odds)
    model = model_of(y, dfd.Pseudolikelihood(dfd.Ising(), temperature=1.0, field=field))
    if attached_first:
        dfd.attach_nuts(model)
    assert dfd.calibrate(model).estimate["odds"] == pytest.approx(3, rel=1e-3)


def test_a_whole_starting_value_under_a_continuous_prior_is_refused():
    field = lsl.Var.new_param(0, lsl.Dist(tfd.Normal, 0.0, 1.0), name="field")
    with pytest.raises(ValueError, match="Start it at a float"):
        dfd.calibrate(model_of(coin_flips(), dfd.DFD(dfd.Ising(), field=field)))


def test_an_effect_for_each_count_is_refused():
    node = dfd.LogisticRatio(dfd.CMP(), log_rate=normal("effect", 40), dispersion=1.0)
    with pytest.raises(ValueError, match=r"about 1 of the 40 rows.*Use dfd.Pseudolikelihood"):
        dfd.calibrate(model_of(np.random.default_rng(0).poisson(3, 40), node))


def test_a_regression_is_corrected_on_its_coefficients():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    y = rng.binomial(1, expit(0.3 + 0.6 * x))
    model = lsl.Model([dfd.response(dfd.Ising(), y, covariates={"x": x}, loss=dfd.LogisticRatio)])
    result, design = dfd.calibrate(model), np.column_stack([np.ones_like(x), x])
    fitted = expit(design @ result.table().estimate)
    fisher = np.linalg.inv((design.T * fitted * (1 - fitted)) @ design)
    np.testing.assert_allclose(result.table().std_error, np.diag(fisher) ** 0.5, rtol=0.04)


@pytest.mark.slow
def test_a_group_of_one_row_is_not_overconfident():
    y = np.random.default_rng(0).poisson(20, 200)
    y[0] = 20
    covariates = {"alone": np.arange(200) == 0}
    model = lsl.Model([dfd.response(dfd.CMP(), y, covariates=covariates, dispersion=1.0)])
    assert dfd.calibrate(model).std_error["slopes"][0] == pytest.approx(20**-0.5, rel=0.35)


def test_nodes_that_share_a_parameter_add_their_information():
    field, halves = normal("field", 10), {"a": coin_flips(1), "b": np.tile(coin_flips(2), (3, 1))}
    kinds = {"a": dfd.DFD, "b": dfd.Pseudolikelihood}
    model = lsl.Model(
        [lsl.Var.new_obs(y, kinds[k](dfd.Ising(), field=field), name=k) for k, y in halves.items()]
    )
    error = dfd.calibrate(model).std_error["field"]
    np.testing.assert_allclose(error, binomial_error(np.vstack(list(halves.values()))), rtol=0.1)


@pytest.mark.slow
def test_constant_columns_and_more_parameters_than_rows():
    y = np.random.default_rng(0).binomial(1, 0.3, (14, 12))
    y[:, 0], y[:, 1] = 0, 1
    model = lsl.Model([dfd.response(dfd.Ising(), y)])
    assert np.isfinite(dfd.calibrate(model).table().estimate).all()
    draws = fit(model, num_chains=2, adaptation=200, posterior=200)
    assert 0.6 < np.median(draws["coupling"].std((0, 1))) < 1
    assert draws["field"][..., 0].mean() < -2 and draws["field"][..., 1].mean() > 2


@pytest.mark.slow
def test_an_estimate_on_the_boundary_gives_a_truncated_posterior():
    y = np.repeat([[1], [0]], [190, 210], axis=0)
    field = lsl.Var.new_param(1.0, lsl.Dist(tfd.HalfNormal, 10.0), name="field")
    model = model_of(y, dfd.DFD(dfd.Ising(), field=field))
    assert dfd.calibrate(model).estimate["field"] == 0
    grid = np.linspace(0, 1, 2001)
    weights = np.exp(190 * grid - 400 * np.logaddexp(0, grid) + 277)
    assert fit(model)["field"].mean() == pytest.approx(np.average(grid, weights=weights), rel=0.1)


def test_calibrating_twice_and_saving_change_nothing():
    model = coin_model()
    first, log_prob, nodes = dfd.calibrate(model), model.log_prob, set(model.nodes)
    assert dfd.calibrate(model).table().equals(first.table())
    assert (model.log_prob, set(model.nodes)) == (log_prob, nodes)
    assert "alpha[9]" in repr(first)
    file = io.BytesIO()
    lsl.save_model(model, file)
    for other in (lsl.load_model(io.BytesIO(file.getvalue())), model.copy()):
        for each in (model, other):
            each.vars["z"].value = np.linspace(-1, 1, 10)
        assert other.log_prob == model.log_prob != log_prob


@pytest.mark.parametrize("change", ["y", "covariates", "dispersion"])
@pytest.mark.slow
def test_a_stale_calibration_is_refused_until_renewed(change):
    rng = np.random.default_rng(0)
    dispersion = lsl.Var.new_value(1.0, name="dispersion")
    y = dfd.response(
        dfd.CMP(), rng.poisson(3, 60), covariates=rng.normal(size=60), dispersion=dispersion
    )
    model = lsl.Model([y])
    dfd.calibrate(model)
    dfd.attach_nuts(model)
    old, log_prob = model.vars[change].value, model.log_prob
    model.vars[change].value = old + 1
    for engine in (gs.LieselMCMC, dfd.LieselMCMC):
        with pytest.raises(dfd.NotCalibratedError, match="stale"):
            run(model, engine)
    model.vars[change].value = old
    assert model.log_prob == log_prob
    model.vars[change].value = old + 1
    dfd.calibrate(model)
    assert np.isfinite(model.log_prob)


def test_no_temperature_no_sampling():
    with pytest.raises(dfd.NotCalibratedError, match=r"dfd\.calibrate\(model\)"):
        dfd.attach_nuts(coin_model())


@pytest.mark.slow
def test_the_scalar_rule_has_its_closed_form_for_one_coin():
    y = np.repeat([[1], [0]], [3000, 7000], axis=0)
    model = model_of(y, dfd.DFD(dfd.Ising(), field=normal("field")))
    odds = 3 / 7
    result = dfd.calibrate(model, "scalar", resamples=2000)
    assert result.temperature == pytest.approx(0.3 / (2 * (odds**2 + 1 / odds)), rel=0.1)
    assert model.log_lik == pytest.approx(result.temperature * len(y), rel=1e-5)


def test_the_scalar_rule_refuses_refits_that_run_away():
    model = model_of(np.eye(40, 1, dtype=int), dfd.Pseudolikelihood(dfd.Ising(), field=normal("a")))
    with pytest.raises(dfd.ConvergenceError, match="resamples"):
        dfd.calibrate(model, "scalar")


@pytest.mark.slow
def test_the_scalar_rule_on_the_papers_ising_model():
    path = np.eye(10, k=1) + np.eye(10, k=-1)
    adjacent = np.kron(path, np.eye(10)) + np.kron(np.eye(10), path)
    coupling, found = 0.8 * adjacent[np.triu_indices(100, 1)], []
    for seed in range(5):
        y = ising_rows(np.random.default_rng(seed), -0.4 * adjacent.sum(0), coupling, 1000, 30)
        found.append(dfd.calibrate(build("lattice", y, None), "scalar").temperature)
    print("temperatures", np.round(found, 4))
    assert 0.012 <= np.median(found) <= 0.019


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ten_coins", "rare_coins", "sparse_1000", "ordinal", "regression"]
)
def test_coverage_on_forty_data_sets(name):
    design = DESIGNS[name]()
    for loss in design.losses:
        figures = study(design, loss, sets=40)
        # Wider than the full study's bounds by the Monte Carlo error of 40 sets.
        assert 0.91 < figures["mean"] < 0.99
        assert figures["width"] < 1.25
        assert figures["refused"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sets", "least"), [("from_prior", 4, 0.92), ("one_lattice", 25, 0.86)]
)
def test_coverage_with_few_rows(name, sets, least):
    figures = study(DESIGNS[name](), dfd.Pseudolikelihood, sets)
    assert figures["mean"] >= least
    assert figures["width"] < 1.4
