"""Whole models under `spike_and_slab`, against enumeration and quadrature."""

import itertools
from functools import partial

import arviz as az
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import fit, ising_rows, model_of, normal
from scipy.special import betaln, expit, logsumexp, softmax
from scipy.stats import halfnorm, invgamma, multivariate_normal, norm

import liesel_dfd as dfd

PAIRS = list(itertools.combinations(range(3), 2))
slow = partial(pytest.param, marks=pytest.mark.slow)


def assert_means(draws, expected, least_ess=500):
    """Within four Monte Carlo errors, of chains that mix."""
    draws = np.asarray(draws, float)
    ess = az.ess(draws, method="mean", chain_axis=0, draw_axis=1)
    print("sampled", draws.mean((0, 1)), "exact", expected, "ESS", ess)
    assert np.min(ess) > least_ess
    # An indicator that seldom switches shows too little of its own spread.
    binary = np.isin(draws, (0, 1)).all()
    sd = np.sqrt(expected * (1 - expected)) if binary else draws.std((0, 1))
    assert np.all(np.abs(draws.mean((0, 1)) - expected) < 4 * sd / ess**0.5 + 1e-3)


def graph_evidence(y, field, scale):
    """The eight graphs on three sites, and their evidence by a grid over their couplings."""
    rows, counts = np.unique(y, axis=0, return_counts=True)
    grid = np.linspace(-4, 4, 41)
    weights = norm.pdf(grid, 0, scale) * (grid[1] - grid[0])
    graphs, evidence = np.array(list(itertools.product((0, 1), repeat=3))), []
    for graph in graphs:
        couplings = np.meshgrid(*(grid if edge else [0.0] for edge in graph), indexing="ij")
        prior = np.einsum("i,j,k->ijk", *(weights if edge else [1.0] for edge in graph))
        log_pseudo = 0.0
        for (row, count), g in itertools.product(zip(rows, counts, strict=True), range(3)):
            edges = zip(couplings, PAIRS, strict=True)
            pull = sum(c * row[sum(pair) - g] for c, pair in edges if g in pair)
            log_pseudo += count * np.log(2 * expit((2 * row[g] - 1) * (field + pull)))
        evidence.append(np.sum(prior * np.exp(0.5 * log_pseudo)))
    return graphs, np.array(evidence)


@pytest.mark.parametrize(
    ("rate", "engine"),
    [(None, dfd.LieselMCMC), slow(0.3, dfd.LieselMCMC), slow((1, 2), gs.LieselMCMC)],
)
def test_inclusion_and_bayes_factors_on_three_sites(rate, engine):
    y = ising_rows(np.random.default_rng(3), np.full(3, -0.3), [0.9, 0.5, 0.0], 80)
    coupling = dfd.spike_and_slab(3, name="coupling", scale=0.8, rate=rate)
    model = model_of(
        y, dfd.Pseudolikelihood(dfd.Ising(), temperature=0.5, field=-0.3, coupling=coupling)
    )
    draws = fit(model, engine=engine, posterior=5000)
    np.testing.assert_array_equal(draws["coupling"] != 0, draws["coupling_included"])

    def prior(count, size):
        if rate == 0.3:
            return 0.3**count * 0.7 ** (size - count)
        return np.exp(betaln(1 + count, 2 + size - count))

    graphs, evidence = graph_evidence(y, -0.3, 0.8)
    counts = graphs.sum(1)
    weights = evidence * prior(counts, 3)
    assert_means(draws["coupling_included"], np.average(graphs, 0, weights), 5000)
    if rate != 0.3:
        assert_means(draws["coupling_rate"], np.average((1 + counts) / 6, 0, weights), 5000)
    # The evidence with an edge and without it, while the other two keep their prior.
    others = evidence[:, None] * prior(counts[:, None] - graphs, 2)
    factors = np.sum(others * graphs, 0) / np.sum(others * (1 - graphs), 0)
    table = dfd.edges(model, draws)
    assert np.all(np.abs(table["bayes_factor"] - factors) < 4 * table["bayes_factor_mcse"])
    assert np.all(table["bayes_factor_mcse"] < 0.05 * factors)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"da_target_accept": 0.9}], ids=["alone", "beside NUTS"])
@pytest.mark.parametrize("cells", [(170, 14, 9, 0), (28, 2, 0, 0)], ids=["separated", "constant"])
def test_fields_and_a_wide_slab_where_the_posterior_is_far_from_normal(cells, options):
    y = np.repeat([[0, 0], [1, 0], [0, 1], [1, 1]], cells, axis=0)
    prior = partial(dfd.spike_and_slab, scale=3.0, rate=0.5)
    model = lsl.Model([dfd.response(dfd.Ising(), y, coupling=prior, temperature=1.0)])
    dfd.attach_nuts(model, **options)
    results = dfd.LieselMCMC(model).run_for_epochs(
        seed=1, num_chains=4, adaptation=500, posterior=5000, show_progress=False
    )
    assert len(results.kernel_classes.unwrap()) == 1 + len(options)
    draws = results.get_posterior_samples()

    fields, slab = np.linspace(-25, 3, 281), np.linspace(-14, 14, 140)
    first, second, coupling = np.ix_(fields, fields, [0, *slab])
    log_p = norm.logpdf(first, 0, 5) + norm.logpdf(second, 0, 5)
    log_p = log_p + np.log([1, *norm.pdf(slab, 0, 3) * (slab[1] - slab[0])])
    for (a, b), count in zip([(0, 0), (1, 0), (0, 1), (1, 1)], cells, strict=True):
        log_p -= count * np.logaddexp(0, (1 - 2 * a) * (first + b * coupling))
        log_p -= count * np.logaddexp(0, (1 - 2 * b) * (second + a * coupling))
    weights = softmax(log_p)
    sampled = [draws["field"][..., 0], draws["field"][..., 1], draws["coupling"][..., 0]]
    for values, grid in zip(sampled, (first, second, coupling), strict=True):
        assert_means(values, np.sum(weights * grid), 1000)
        assert_means(values**2, np.sum(weights * grid**2), 1000)
    assert_means(draws["coupling_included"], 1 - weights[..., 0].sum(), 1000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "start", "conjugate", "engine"),
    [
        (5, 1.0, False, dfd.LieselMCMC),
        (40, 1e3, True, gs.LieselMCMC),
        (40, 1e-3, True, dfd.LieselMCMC),
    ],
)
def test_two_selected_variables_in_a_normal_regression(rows, start, conjugate, engine):
    """Covariates far from zero, a variance that starts badly, and more effects than rows."""
    rng = np.random.default_rng(2)
    x = 10 + rng.normal(size=(rows, 6)) + rng.normal(size=(rows, 1))
    y = x @ [0.8, 0, 0.3, 0, -0.3, 0] + rng.normal(size=rows)
    first = dfd.spike_and_slab(4, name="first", rate=(1, 1))
    second = dfd.spike_and_slab((2, 1), name="second", scale=0.5, rate=0.4)
    variance = lsl.Var.new_param(start, lsl.Dist(tfd.InverseGamma, 3.0, 3.0), name="variance")
    parts = normal("intercept", scale=20.0), first, second
    mean = lsl.Var.new_calc(lambda a, b, c: a + x[:, :4] @ b + x[:, 4:] @ c[:, 0], *parts)
    model = model_of(y, lsl.Dist(tfd.Normal, mean, lsl.Calc(lambda v: v**0.5, variance)))
    if conjugate:
        dfd.attach_conjugate_gibbs(variance)
    draws = fit(model, engine=engine, posterior=1000)

    graphs, grid = np.array(list(itertools.product((0, 1), repeat=6))), np.geomspace(0.1, 30, 60)
    log_p = np.zeros((len(graphs), len(grid)))
    for i, graph in enumerate(graphs):
        shared = 400 + (x * graph * [1, 1, 1, 1, 0.25, 0.25]) @ x.T
        log_p[i] = [multivariate_normal.logpdf(y, cov=shared + v * np.eye(rows)) for v in grid]
        log_p[i] += betaln(1 + graph[:4].sum(), 5 - graph[:4].sum()) + graph[4:].sum() * np.log(
            4 / 6
        )
    weights = softmax(log_p + invgamma.logpdf(grid, 3, scale=3) + np.log(grid))
    included = np.concatenate([draws["first_included"], draws["second_included"][..., 0]], -1)
    assert_means(included, weights.sum(1) @ graphs)
    assert_means(draws["variance"], weights.sum(0) @ grid)


@pytest.mark.slow
def test_a_repulsion_is_zero_or_positive():
    y = np.random.default_rng(0).poisson(2, (60, 2))
    fixed = {"field": 0.8, "dispersion": 1.0, "temperature": 1.0, "loss": dfd.LogisticRatio}
    prior = partial(dfd.spike_and_slab, rate=0.5)
    model = lsl.Model([dfd.response(dfd.CountMRF(), y, repulsion=prior, **fixed)])
    draws = fit(model, posterior=3000)["repulsion"]
    assert draws.min() == 0

    edges, scale = np.linspace(0, 0.3, 151), model.vars["repulsion_scale"].value.item()
    grid = np.array([0, *(edges[1:] + edges[:-1]) / 2])
    plain = lsl.Model([dfd.response(dfd.CountMRF(), y, **fixed)])
    states = (plain.update_state({"repulsion": np.float32([r])}) for r in grid)
    log_p = [state["_model_log_lik"].value for state in states]
    log_p = log_p + np.log([1, *np.diff(halfnorm.cdf(edges, 0, scale))])
    weights = np.exp(log_p - logsumexp(log_p))
    assert_means(draws != 0, 1 - weights[0])
    assert_means(draws / scale, weights @ grid / scale)
