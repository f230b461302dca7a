"""Spike-and-slab and horseshoe priors."""

import itertools
import time
from functools import partial

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import public_data
import pytest
import selection_study
from helpers import fit, ising_rows, model_of, shared, slow_except
from scipy.special import betaln, expit
from scipy.stats import norm

import liesel_dfd as dfd
from liesel_dfd._kernels.flips import flip, lines_at

PAIRS = list(itertools.combinations(range(3), 2))


def integrated_inclusion(y, field, scale, log_prior):
    """Inclusion probabilities on three sites, by a grid over each graph's couplings."""
    rows, counts = np.unique(y, axis=0, return_counts=True)
    grid = np.linspace(-4, 4, 81)
    weights = norm.pdf(grid, 0, scale) * (grid[1] - grid[0])
    graphs, evidence = list(itertools.product((0, 1), repeat=3)), []
    for graph in graphs:
        couplings = np.meshgrid(*(grid if edge else [0.0] for edge in graph), indexing="ij")
        prior = np.einsum("i,j,k->ijk", *(weights if edge else [1.0] for edge in graph))
        log_pseudo = 0.0
        for (row, count), g in itertools.product(zip(rows, counts, strict=True), range(3)):
            pull = sum(
                c * row[sum(pair) - g]
                for c, pair in zip(couplings, PAIRS, strict=True)
                if g in pair
            )
            log_pseudo += count * np.log(2 * expit((2 * row[g] - 1) * (field + pull)))
        evidence.append(np.exp(log_prior(sum(graph))) * np.sum(prior * np.exp(0.5 * log_pseudo)))
    return np.average(graphs, axis=0, weights=evidence)


@pytest.mark.parametrize(
    ("rate", "log_prior", "engine"),
    [
        (0.3, lambda k: k * np.log(0.3) + (3 - k) * np.log(0.7), dfd.LieselMCMC),
        ((1, 2), lambda k: betaln(1 + k, 2 + 3 - k), dfd.LieselMCMC),
        ((1, 2), lambda k: betaln(1 + k, 5 - k), gs.LieselMCMC),
    ],
)
@pytest.mark.slow
def test_inclusion_matches_numerical_integration(rate, log_prior, engine):
    y = ising_rows(np.random.default_rng(3), np.full(3, -0.3), [0.9, 0.5, 0.0], 80)
    coupling = dfd.spike_and_slab(3, name="coupling", scale=0.8, rate=rate)
    model = model_of(
        y, dfd.Pseudolikelihood(dfd.Ising(), temperature=0.5, field=-0.3, coupling=coupling)
    )
    draws = fit(model, engine=engine, posterior=10000)
    expected = integrated_inclusion(y, -0.3, 0.8, log_prior)
    print("sampled", draws["coupling_included"].mean((0, 1)), "integrated", expected)
    assert np.any((expected > 0.15) & (expected < 0.85))
    np.testing.assert_allclose(draws["coupling_included"].mean((0, 1)), expected, atol=0.02)
    np.testing.assert_array_equal(draws["coupling"] != 0, draws["coupling_included"])


@pytest.mark.parametrize("error", slow_except([1.0, 0.4], 0.4))
def test_flips_keep_an_exact_posterior_whatever_their_lines(error):
    """Two effects and a partner under a normal likelihood, whose four graphs have closed forms."""
    rng, rate, scale = np.random.default_rng(0), 0.2, np.array([0.7, 1.5])
    precision, pull = np.array([[30, 8, 20], [8, 12, 9], [20, 9, 25.0]]), np.array([18, 11, 15.0])
    odds, draws = [], []
    for graph in itertools.product((False, True), repeat=2):
        kept = np.array([*graph, True])
        covariance = np.linalg.inv((precision + np.diag([*scale**-2, 0]))[np.ix_(kept, kept)])
        mean, prior = covariance @ pull[kept], np.prod(np.where(graph, rate / scale, 1 - rate))
        odds.append(prior * np.sqrt(np.linalg.det(covariance)) * np.exp(mean @ pull[kept] / 2))
        draws.append(np.zeros((40_000, 3), np.float32))
        draws[-1][:, kept] = rng.multivariate_normal(mean, covariance, 40_000)
    before = np.array(draws)[rng.choice(4, 40_000, p=odds / np.sum(odds)), np.arange(40_000)]

    def log_density(x):
        return x @ pull - x @ precision @ x / 2

    lines = lines_at(log_density, jnp.zeros(3), 2)
    np.testing.assert_allclose(lines.shifts[:, 0], [-20 / 25, -9 / 25], rtol=1e-3)
    lines = jax.tree.map(lambda part: error * part, lines)
    keys = jax.random.split(jax.random.key(0), len(before))
    settings = {"lines": lines, "rate": rate, "scale": jnp.asarray(scale), "tries": 15}
    after = jax.vmap(partial(flip, log_density=log_density, **settings))(keys, x=before)
    assert np.mean((before != 0) != (after != 0)) > 0.15
    for statistic in (lambda x: x != 0, np.asarray, np.square):
        np.testing.assert_allclose(statistic(after).mean(0), statistic(before).mean(0), atol=0.01)


@pytest.mark.slow
def test_burden_explains_away_the_edges():
    rng = np.random.default_rng(0)
    burden = rng.normal(size=500)
    y = rng.binomial(1, expit(-1 + 1.5 * burden[:, None]), (500, 6))

    def edges(**options):
        model = lsl.Model([dfd.response(dfd.Ising(), y, coupling=dfd.spike_and_slab, **options)])
        dfd.calibrate(model)
        draws = fit(model, num_chains=2, adaptation=200, posterior=300)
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
def test_the_median_probability_graph_recovers_a_sparse_network():
    data = [selection_study.draw(np.random.default_rng([seed, 19]), 19) for seed in range(3)]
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
    edges = dfd.edges(model, fit(model, num_chains=2, adaptation=300, posterior=300))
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
