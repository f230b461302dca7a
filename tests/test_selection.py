"""Spike-and-slab and horseshoe priors."""

import time
from functools import partial

import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import public_data
import pytest
import selection_study
from helpers import fit, ising_rows, shared
from scipy import stats
from scipy.special import expit

import liesel_dfd as dfd
from liesel_dfd._families.base import Prior
from liesel_dfd._model.parameters import Parameters


def scale_of(model, name):
    return np.asarray(model.vars[f"{name}_scale"].value)


def test_the_slab_follows_the_default_prior_that_it_replaces():
    rng = np.random.default_rng(0)
    items, x = rng.integers(0, 6, (50, 3)), rng.normal(size=(50, 2)) * [1, 1e4]

    def mine(shape, name):
        return dfd.spike_and_slab(shape, name=name, rate=0.5)

    def network(**priors):
        return lsl.Model([dfd.response(dfd.OrdinalMRF(6), items, covariates=x, **priors)])

    model = network(coupling=mine, slopes=dfd.spike_and_slab)
    np.testing.assert_allclose(scale_of(model, "coupling"), 0.2)
    np.testing.assert_allclose(scale_of(model, "slopes").T, [2.5 / x.std(0)] * 3, rtol=1e-5)
    given = network(coupling=partial(dfd.spike_and_slab, scale=0.7))
    np.testing.assert_allclose(scale_of(given, "coupling"), 0.7)


@pytest.mark.slow
@pytest.mark.parametrize("prior", [dfd.spike_and_slab, dfd.horseshoe])
def test_prior_draws_follow_the_scale_and_the_sign_of_the_default(prior):
    def draws(default):
        model = lsl.Model([Parameters("", {"effect": prior}, {}).make("effect", default)])
        return model.predict(model.sample((50,), jax.random.key(0)), ["effect"])["effect"]

    scale = np.array([1e-4, 3])
    plain, scaled = draws(Prior((2,), 1.0)), draws(Prior((2,), scale))
    np.testing.assert_allclose(scaled, scale * plain, rtol=1e-4)
    positive = draws(Prior((2,), 1.0, positive=True))
    assert plain.min() < 0 <= positive.min() < positive.max()


def test_positive_couplings_that_pile_up_against_zero_are_not_selected():
    model = lsl.Model([dfd.response(dfd.CountMRF(), np.arange(12).reshape(4, 3))])
    scores = np.array([-3.0, 0.5, 3.0])
    draws = stats.truncnorm(-scores, np.inf, scores).rvs((2, 500, 3), random_state=0)
    assert dfd.edges(model, {"repulsion": draws})["selected"].tolist() == [False, False, True]


def test_what_cannot_handle_a_point_mass_is_refused():
    y = dfd.response(dfd.Ising(), np.eye(3), coupling=dfd.spike_and_slab, temperature=1.0)
    model = lsl.Model([y])
    with pytest.raises(ValueError, match="no mode"):
        dfd.minimize(model, prior=True)
    model.vars["coupling_latent"].inference = gs.MCMCSpec(gs.NUTSKernel)
    with pytest.raises(ValueError, match="exact zero"):
        dfd.attach_nuts(model)
    assert model.vars["field"].inference is None


@pytest.mark.slow
def test_a_slope_is_selected_in_any_unit():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3))
    y = rng.poisson(np.exp(1 + 0.3 * x[:, 0]))
    inclusion = []
    for unit in (1, 1e4):
        response = dfd.response(dfd.CMP(), y, covariates=unit * (x + 5), slopes=dfd.spike_and_slab)
        result = dfd.fit(response, seed=1, ess=4000, show_progress=False)
        assert result.converged
        inclusion.append(dfd.summary(result).loc["slopes", "inclusion"].to_numpy())
    np.testing.assert_allclose(inclusion, [[1, 0, 0]] * 2, atol=0.1)
    np.testing.assert_allclose(*inclusion, atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("prior", [..., dfd.spike_and_slab], ids=["half-normal", "spike"])
def test_one_repulsion_among_independent_counts(prior):
    rng = np.random.default_rng(0)
    y = rng.poisson(2, (600, 6))
    y[:, 1] = rng.poisson(np.exp(1 - 0.15 * y[:, 0]))
    result = dfd.fit(dfd.response(dfd.CountMRF(), y, repulsion=prior), seed=1, show_progress=False)
    selected = dfd.edges(result)["selected"].to_numpy()
    assert result.converged and selected[0] and selected.sum() <= 3


@pytest.mark.slow
@pytest.mark.parametrize("sd", [0.0, 1.0])
def test_edges_mix_beside_a_random_intercept(sd):
    rng = np.random.default_rng(0)
    y = [ising_rows(rng, np.full(4, h), [1, 0, 0, 0.5, 0, 0], 30) for h in rng.normal(-0.5, sd, 10)]
    options = {"random_intercept": np.arange(300) // 30, "coupling": dfd.spike_and_slab}
    response = dfd.response(dfd.Ising(), np.vstack(y), **options)
    result = dfd.fit(response, seed=1, max_draws=2000, show_progress=False)
    print(result.verdict)
    assert result.converged


@pytest.mark.slow
def test_burden_explains_away_the_edges():
    rng = np.random.default_rng(0)
    burden = rng.normal(size=500)
    y = rng.binomial(1, expit(-1 + 1.5 * burden[:, None]), (500, 6))

    def edges(**options):
        model = lsl.Model([dfd.response(dfd.Ising(), y, coupling=dfd.spike_and_slab, **options)])
        dfd.calibrate(model)
        draws = fit(model, num_chains=2, adaptation=200, posterior=2000)
        return np.sum(draws["coupling_included"].mean((0, 1)) > 0.5)

    without, with_burden = edges(), edges(covariates={"burden": burden})
    print("edges without and with burden", without, with_burden)
    assert without >= 8 and with_burden == 0


@pytest.mark.slow
def test_both_priors_pick_the_real_slope():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(400, 8))
    y = rng.poisson(np.exp(1 + 0.4 * x[:, 0]))
    sizes = {}
    for key, prior in {
        "spike": partial(dfd.spike_and_slab, scale=0.5),
        "shoe": dfd.horseshoe,
        "flat": ...,
    }.items():
        model = lsl.Model([dfd.response(dfd.CMP(), y, covariates=x, dispersion=1.0, slopes=prior)])
        dfd.calibrate(model)
        slopes = fit(model, num_chains=2, posterior=300, positions_included=["slopes"])["slopes"]
        assert slopes[..., 0].mean() == pytest.approx(0.4, abs=0.1)
        sizes[key] = np.abs(slopes[..., 1:]).mean()
    assert sizes["spike"] < sizes["shoe"] < 0.8 * sizes["flat"]


@pytest.mark.parametrize(
    "options", [{"rate": 0}, {"rate": (1, -1)}, {"scale": -1}, {"scale": [1, 2]}]
)
def test_bad_hyperparameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        dfd.spike_and_slab(3, name="coupling", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "load",
    [lambda: public_data.aggression().iloc[:, :10], lambda: shared("adhd.csv").iloc[:, 1:]],
    ids=["aggression", "adhd"],
)
def test_indicators_mix_on_real_items(load):
    model = lsl.Model([dfd.response(dfd.Ising(), load(), coupling=dfd.spike_and_slab)])
    dfd.calibrate(model)
    began = time.perf_counter()
    first, second = (fit(model, seed=seed)["coupling_included"].mean((0, 1)) for seed in (1, 2))
    print("largest difference", np.abs(first - second).max(), time.perf_counter() - began, "s")
    assert np.abs(first - second).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("case", ["10% of edges", "50% of edges"])
def test_the_default_rate_recovers_sparse_and_dense_networks(case):
    data = [selection_study.draw(selection_study.CASES[case], seed) for seed in range(2)]
    found = np.array([selection_study.spike_and_slab(y) for y, _ in data])
    truth = np.array([edges for _, edges in data])
    assert found[truth].mean() >= 0.9
    assert np.mean(~truth[found]) <= 0.1


@pytest.mark.slow
def test_rare_genres_give_a_network_with_the_known_pairs():
    model = lsl.Model(
        [dfd.response(dfd.Ising(), public_data.genres(), coupling=dfd.spike_and_slab)]
    )
    dfd.calibrate(model)
    edges = dfd.edges(model, fit(model, num_chains=2, adaptation=300, posterior=1500))
    selected = edges.query("selected")
    print(selected[["mean", "inclusion"]])
    assert 0 < len(selected) < len(edges)
    assert selected.loc["Animation-Short", "mean"] > 0 > selected.loc["Drama-Documentary", "mean"]


@pytest.mark.slow
def test_rare_mutations_give_a_sparse_network_with_the_known_pair():
    frame = shared("leukaemia.csv")
    genes, burden = frame.drop(columns=["fab", "n_nonsyn"]), np.log1p(frame["n_nonsyn"])
    model = lsl.Model(
        [dfd.response(dfd.Ising(), genes, covariates=burden, coupling=dfd.spike_and_slab)]
    )
    dfd.calibrate(model)
    draws = fit(model, num_chains=2, adaptation=300, posterior=300)
    selected = dfd.edges(model, draws).query("selected")
    print(selected[["mean", "inclusion", "bayes_factor"]])
    assert 0 < len(selected) < 20
    assert selected.loc["DNMT3A-NPM1", "mean"] > 0
