"""`attach_nuts` and its kernel, on posteriors that are known."""

import io

import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.bijectors as tfb
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import coin_model, fit, model_of, normal, run, slow_except, worst_rhat
from scipy import linalg

import liesel_dfd as dfd
from liesel_dfd._estimation.density import Density
from liesel_dfd._estimation.unconstrained import Unconstrained

# Czyż (2024), from runs with an effective sample size near 200: (mean, sd) of sigma, mu, z[0].
PUBLISHED = {
    0.01: [(0.43, 0.29), (-0.13, 0.26), (-0.85, 0.99)],
    0.1: [(0.91, 0.28), (-0.14, 0.33), (-1.75, 0.58)],
    0.5: [(0.92, 0.25), (-0.13, 0.27), (-1.76, 0.51)],
    1.0: [(0.92, 0.24), (-0.19, 0.27), (-1.70, 0.51)],
    2.0: [(0.93, 0.25), (-0.21, 0.33), (-1.66, 0.54)],
}


def parameter(name, start, *prior):
    return lsl.Var.new_param(start, lsl.Dist(*prior), name=name)


@pytest.mark.parametrize("temperature", slow_except(PUBLISHED, 0.1))
def test_coins_match_the_published_posterior(temperature):
    draws = fit(coin_model(temperature=temperature), posterior=4000)
    values = draws["sigma"], draws["mu"], draws["z"][..., 0]
    for value, (mean, sd) in zip(values, PUBLISHED[temperature], strict=True):
        assert value.mean() == pytest.approx(mean, abs=3 * sd / np.sqrt(200))
        assert value.std() == pytest.approx(sd, rel=0.22)
    assert worst_rhat(draws) < 1.01


@pytest.mark.parametrize("engine", [gs.LieselMCMC, dfd.LieselMCMC])
@pytest.mark.slow
def test_scales_far_apart_need_few_steps(engine):
    """Goose's own kernel permutes the mass matrix here, and floors each variance at 0.001."""
    scales = {"c": 1e-4, "a": 10.0, "b": 0.1}
    model = lsl.Model([normal(name, scale=scale) for name, scale in scales.items()])
    # A wrong start shows that adaptation finds the scales too.
    dfd.attach_nuts(model, initial_inverse_mass_matrix=np.full(3, 1e-3))
    results = run(model, engine)
    for name, scale in scales.items():
        assert results.get_posterior_samples()[name].std() == pytest.approx(scale, rel=0.1)
        assert len(np.unique(results.get_samples()[name][:, 0])) == 4
    assert results.get_posterior_transition_infos()["kernel_00"].leapfrog.mean() < 10


@pytest.mark.slow
def test_constrained_parameters_keep_their_names_and_distributions():
    top = parameter("top", 2.0, tfd.Uniform, 1.0, 3.0)
    logged = parameter("logged", 1.0, tfd.Gamma, 4.0, 2.0)
    logged.transform(tfb.Exp())
    variables = [
        parameter("small", 1.0, tfd.Exponential, 1000.0),
        parameter("share", 0.5, tfd.Beta, 2.0, 6.0),
        parameter("simplex", np.full(3, 1 / 3), tfd.Dirichlet, np.array([1.0, 2.0, 5.0])),
        parameter("below", 0.5, tfd.Uniform, 0.0, top),
        parameter("right", 1.0, tfd.TruncatedNormal, 0.0, 1.0, 0.0, np.inf),
        parameter("left", -1.0, tfd.TruncatedNormal, 0.0, 1.0, -np.inf, 0.0),
        logged,
    ]
    draws = fit(lsl.Model(variables), posterior=4000)
    means = {
        "small": 1e-3,
        "share": 0.25,
        "simplex": [1 / 8, 2 / 8, 5 / 8],
        "below": 1,
        "logged": 2,
    }
    means |= {"right": np.sqrt(2 / np.pi), "left": -np.sqrt(2 / np.pi)}
    for name, mean in means.items():
        np.testing.assert_allclose(draws[name].mean((0, 1)), mean, rtol=0.08)
    assert np.all(draws["below"] < draws["top"])


@pytest.mark.slow
def test_a_simplex_can_feed_a_loss():
    shares = parameter("shares", np.full(3, 1 / 3), tfd.Dirichlet, np.ones(3))
    node = dfd.DFD(
        lambda y, p: jax.numpy.log(p[y]), space=dfd.Categorical(3), temperature=0.1, p=shares
    )
    draws = fit(model_of(np.repeat([0, 1, 2], [200, 300, 500]), node))["shares"]
    np.testing.assert_allclose(draws.mean((0, 1)), [0.2, 0.3, 0.5], atol=0.01)


@pytest.mark.slow
def test_a_centred_funnel_is_explored_to_its_neck():
    log_scale = normal("log_scale", scale=1.5)
    x = parameter("x", np.zeros(9), tfd.Normal, 0.0, lsl.Var.new_calc(jax.numpy.exp, log_scale))
    draws = fit(lsl.Model([x]), posterior=4000)["log_scale"]
    np.testing.assert_allclose(np.quantile(draws, [0.025, 0.5, 0.975]), [-2.94, 0, 2.94], atol=0.3)


@pytest.mark.slow
def test_specs_are_kept_and_parameters_without_a_prior_stay_fixed():
    fixed = lsl.Var.new_param(3.0, name="fixed")
    own, free, alone = (
        normal("own"),
        parameter("free", 0.0, tfd.Normal, fixed, 1.0),
        normal("alone"),
    )
    own.inference = spec = gs.MCMCSpec(gs.RWKernel)
    model = lsl.Model([own, free, alone])
    dfd.attach_nuts(alone, max_treedepth=5)
    dfd.attach_nuts(model)
    assert own.inference is spec and fixed.inference is None
    kernels = {k.position_keys: k for k in gs.LieselMCMC(model).get_kernel_list()}
    assert set(kernels) == {("own",), ("free",), ("alone",)}
    assert kernels["alone",].max_treedepth == 5
    draws = run(model).get_posterior_samples()
    assert draws["free"].mean() == pytest.approx(3, abs=0.1)
    assert draws["own"].std() == pytest.approx(2.5, rel=0.15)


@pytest.mark.parametrize("engine", slow_except([gs.LieselMCMC, dfd.LieselMCMC], dfd.LieselMCMC))
def test_warmup_states_and_energies_are_recorded(engine):
    model = lsl.Model([normal("x", 3, 10.0)])
    dfd.attach_nuts(model)
    results = run(model, engine, adaptation=100, store_kernel_states=True)
    (state,) = results.get_warmup_kernel_states().values()
    np.testing.assert_allclose(state["metric"].scale[:, -1], 10, rtol=0.05)
    (info,) = results.get_posterior_transition_infos().values()
    potential = -tfd.Normal(0.0, 10.0).log_prob(results.get_posterior_samples()["x"]).sum(-1)
    assert np.min(info.energy - potential) > 0
    assert np.mean(info.energy - potential) == pytest.approx(3 / 2, rel=0.08)


@pytest.mark.slow
def test_a_saved_model_samples_as_the_original_does():
    model, file = coin_model(temperature=0.1), io.BytesIO()
    dfd.attach_nuts(model)
    lsl.save_model(model, file)
    loaded = lsl.load_model(io.BytesIO(file.getvalue()))
    first, second = (run(m, posterior=50).get_posterior_samples()["z"] for m in (model, loaded))
    np.testing.assert_array_equal(first, second)


@pytest.mark.slow
def test_a_gibbs_variance_beside_the_loss_matches_nuts():
    def variance_draws(gibbs):
        variance = parameter("variance", 1.0, tfd.InverseGamma, 3.0, 2.0)
        alpha = parameter(
            "alpha", np.zeros(10), tfd.Normal, 0.0, lsl.Var.new_calc(jax.numpy.sqrt, variance)
        )
        model = model_of(
            coin_model().vars["y"].value, dfd.DFD(dfd.Ising(), temperature=0.1, field=alpha)
        )
        if gibbs:
            dfd.attach_conjugate_gibbs(variance)
            with pytest.raises(ValueError, match="alpha"):
                dfd.attach_conjugate_gibbs(alpha)
        return fit(model, posterior=4000)["variance"]

    assert variance_draws(True).mean() == pytest.approx(variance_draws(False).mean(), rel=0.05)


@pytest.mark.slow
def test_a_million_rows_are_as_accurate_in_float32():
    y = np.random.default_rng(0).binomial(1, np.linspace(0.2, 0.7, 10), (10**6, 10))
    node = dfd.Pseudolikelihood(dfd.Ising(), temperature=1.0, field=normal("field", 10))
    draws, share = fit(model_of(y, node), posterior=2000)["field"].astype(float), y.mean(0)
    error = (len(y) * share * (1 - share)) ** -0.5
    assert np.all(np.abs(draws.mean((0, 1)) - np.log(share / (1 - share))) < 0.1 * error)
    np.testing.assert_allclose(draws.std((0, 1)), error, rtol=0.07)


@pytest.mark.slow
def test_float64():
    with jax.enable_x64():
        y = dfd.response(dfd.CMP(), np.random.default_rng(0).poisson(4, 500), dispersion=1.0)
        model = lsl.Model([y], to_float32=False)
        dfd.calibrate(model)
        draws = fit(model)["log_rate"]
    assert draws.dtype == np.float64
    assert draws.std() == pytest.approx(2000**-0.5, rel=0.15)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: parameter("k", 1.0, tfd.Poisson, 2.0), {}, "discrete"),
        (lambda: lsl.Var.new_param(1.0, name="k"), {}, "No parameter"),
        (lambda: normal("k"), {"tree_depth": 3}, "Unknown kernel options"),
        (lambda: normal("k"), {"max_treedepth": 0}, "positive whole number"),
    ],
)
def test_refusals(make, options, message):
    model = lsl.Model([make()])
    with pytest.raises((ValueError, TypeError), match=message):
        dfd.attach_nuts(model, **options)
    assert model.vars["k"].inference is None


def test_a_start_where_nothing_is_finite_is_an_error():
    mean = normal("mean")
    model = model_of(np.array([np.inf]), lsl.Dist(tfd.Normal, mean, 1.0))
    with pytest.raises(ValueError, match="not finite at the starting values"):
        fit(model)


@pytest.mark.slow
def test_known_curvature_stands_in_for_differences():
    """Only the columns under a prior that ties entries together are still measured."""
    tied = np.eye(15, dtype="f") + 0.5 * np.tri(15, dtype="f")
    field = parameter("field", np.zeros(15), tfd.MultivariateNormalTriL, np.zeros(15), tied / 20)
    coupling = parameter("coupling", np.full(105, 0.1), tfd.TruncatedNormal, 0.0, 0.2, -1.0, 1.0)
    y = np.random.default_rng(0).integers(0, 2, (3000, 15))
    model = model_of(y, dfd.DFD(dfd.Ising(), temperature=0.05, field=field, coupling=coupling))

    def density():
        space = Unconstrained.of([field, coupling], {})
        return Density(model, space, lambda state, more: state["_model_log_prob"].value + more)

    measuring, x = density(), np.random.default_rng(1).normal(0, 0.02, 120)
    measured = measuring.curvature(x)
    dfd.attach_nuts(model)
    reusing = density()
    ratios = linalg.eigvalsh(reusing.curvature(x), measured)
    assert 0.6 < ratios.min() < ratios.max() < 1.6
    np.testing.assert_array_equal(reusing._assembled(x)[1], np.arange(105, 120))
    model.vars["y"].dist_node.observations.derived["curvature"][1][:] *= 3
    np.testing.assert_allclose(reusing.curvature(x), measured, atol=0.01 * measured.max())
