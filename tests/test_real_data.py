"""Posteriors on real data, against quadrature and exact maximum likelihood.

The cases that call `shared` add data sets that no package holds, and skip without them.
"""

import exact
import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import public_data
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import cmp_regression, fit, model_of, normal, shared, worst_rhat
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from workloads import build

import liesel_dfd as dfd


def slow(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def calibrated_fit(model, ess=3000):
    """By default, precise enough that Monte Carlo error moves no sd by 5%."""
    found = dfd.fit(model, seed=1, ess=ess, show_progress=False)
    assert found.converged
    return jax.device_get(found.results.get_posterior_samples())


def response_fit(family, data, **options):
    return calibrated_fit(lsl.Model([dfd.response(family, data, **options)]))


def moments(draws, *names):
    flat = np.concatenate([draws[k].reshape(*draws[k].shape[:2], -1) for k in names], axis=2)
    return flat.mean((0, 1)), flat.std((0, 1))


def beside(reference, draws, *names):
    """The means' distances from the last entries of `reference`, and the sds, in its errors."""
    mean, sd = moments(draws, *names)
    estimate, error = (part[-len(mean) :] for part in reference)
    distance, ratio = np.abs(mean - estimate) / error, sd / error
    print(f"distance: median {np.median(distance):.2f}, largest {distance.max():.2f};", end=" ")
    print(f"sd / SE: median {np.median(ratio):.2f}; R-hat {worst_rhat(draws):.3f}")
    return distance, ratio


def articles():
    return public_data.articles().to_numpy()


def sales(paper=False):
    table = shared("sales.csv")
    counts = np.repeat(table["count"], table.stores).to_numpy()
    # The paper's script drops the zeros and one of the ones, and subtracts 1.
    return counts[counts > 0][1:] - 1 if paper else counts


def cmp_dfd(y, log_rate, dispersion):
    """The DFD of each count, from its definition."""
    rate = np.exp(log_rate)
    return (y > 0) * (np.maximum(y, 1) ** dispersion / rate) ** 2 - 2 * (y + 1) ** dispersion / rate


@pytest.mark.parametrize(
    "load",
    [slow(articles, id="articles"), slow(sales, id="sales"), slow(lambda: sales(True), id="paper")],
)
def test_counts_through_stock_goose_match_quadrature(load):
    y = load()
    grid = np.stack(np.meshgrid(np.linspace(0.5, 2, 400), np.linspace(0.001, 1, 400)))
    loss = sum(
        times * cmp_dfd(count, np.log(grid[0]), grid[1])
        for count, times in zip(*np.unique(y, return_counts=True), strict=True)
    )
    weights = special.softmax(stats.chi2(3).logpdf(grid).sum(0) - 1.64 * loss)
    means = np.sum(weights * grid, (1, 2))
    sds = np.sqrt(np.sum(weights * grid**2, (1, 2)) - means**2)

    draws = fit(build("sales", y, 1.64, family=False), engine=gs.LieselMCMC, posterior=3000)
    distance, ratio = beside((means, sds), draws, "rate", "dispersion")
    assert distance.max() < 0.15
    np.testing.assert_allclose(ratio, 1, rtol=0.1)
    assert worst_rhat(draws) < 1.01


def test_the_scalar_rule_is_near_its_limit_on_real_counts():
    """With a flat prior the rule tends to the loss's curvature over its gradient's variance."""
    y = public_data.goals(since=1963).HomeGoals.to_numpy()
    best = optimize.minimize(lambda at: cmp_dfd(y, *at).mean(), [0.0, 1.0]).x
    curvature = approx_hess(best, lambda at: cmp_dfd(y, *at).sum())
    scores = approx_fprime(best, lambda at: cmp_dfd(y, *at))
    inputs = {name: normal(name, scale=100.0) for name in ("log_rate", "dispersion")}
    found = dfd.calibrate(model_of(y, dfd.DFD(dfd.CMP(), **inputs)), "scalar", resamples=400)
    assert found.temperature == pytest.approx(np.trace(curvature) / np.sum(scores**2), rel=0.2)


@pytest.mark.slow
def test_scalar_rule_on_the_papers_sales_data():
    model = build("sales", sales(paper=True), None)
    found = [dfd.calibrate(model, "scalar", seed=seed).temperature for seed in range(8)]
    print("temperatures", np.round(found, 2))
    assert 2.3 < np.median(found) < 3.4


def assert_couplings_match(frame, reference):
    draws = response_fit(dfd.Ising(), frame, coupling=lsl.Dist(tfd.Normal, 0.0, 2.5))
    distance, ratio = beside(reference, draws, "coupling")
    assert distance.max() < 1
    assert 0.85 < np.median(ratio) < 1.2


@pytest.mark.parametrize(
    "load",
    [
        pytest.param(lambda: public_data.aggression().iloc[:, :6], id="aggression6"),
        slow(lambda: public_data.aggression().iloc[:, :14], id="aggression14"),
        slow(lambda: shared("adhd.csv").iloc[:, 1:7], id="adhd6"),
    ],
)
def test_binary_networks_match_enumeration(load):
    assert_couplings_match(load(), exact.ising(load()))


@pytest.mark.slow
def test_eighteen_symptoms_match_the_exact_likelihood():
    stored = shared("exact.json")["ising"]["adhd18"]
    assert_couplings_match(
        shared("adhd.csv").iloc[:, 1:], np.array([stored["estimate"], stored["se"]])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load", "levels"),
    [(public_data.neuroticism, 6), (lambda: shared("boredom.csv").iloc[:, 1:6], 7)],
    ids=["neuroticism", "boredom"],
)
def test_ordinal_networks_match_enumeration(load, levels):
    draws = response_fit(dfd.OrdinalMRF(levels), load())
    distance, _ = beside(exact.ordinal_network(load() - 1, levels), draws, "thresholds", "coupling")
    assert worst_rhat(draws) < 1.01
    assert np.median(distance) < 1


def assert_lattice_matches(image, reference):
    distance, ratio = beside(reference, response_fit(dfd.Lattice(), image), "field", "coupling")
    assert np.all(distance < 1)
    assert np.all((ratio > 0.85) & (ratio < 1.5))


@pytest.mark.slow
def test_one_plot_of_brambles_matches_the_transfer_matrix():
    assert_lattice_matches(public_data.brambles(), exact.lattice(public_data.brambles()))


@pytest.mark.slow
def test_one_endive_field_matches_the_transfer_matrix():
    on_spins = shared("exact.json")["endive"]
    image = shared("endive.csv").pivot(index="row", columns="col", values="disease")
    assert_lattice_matches(image, 2 * np.array([on_spins["estimate"], on_spins["se"]]))


@pytest.mark.slow
def test_admissions_common_log_odds():
    admitted, sizes = public_data.admissions()
    draws = response_fit(dfd.NoncentralHypergeometric(), admitted, sizes=sizes)
    distance, ratio = beside(exact.common_log_odds(admitted, sizes), draws, "log_odds")
    assert distance < 1
    assert ratio == pytest.approx(1, rel=0.15)


@pytest.mark.slow
def test_takeover_bids_regression():
    data = public_data.takeover_bids()
    draws = calibrated_fit(cmp_regression(*data))
    distance, _ = beside(exact.cmp_on_log_rate(*data), draws, "intercept", "slopes", "dispersion")
    assert np.median(distance) < 0.6


def mutations():
    frame = shared("leukaemia.csv")
    return dfd.response(dfd.Ising(), frame.iloc[:, 2:], covariates=frame[["n_nonsyn"]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: dfd.response(dfd.CountMRF(), public_data.goals()),
        lambda: dfd.response(dfd.Ising(), public_data.genres()),
        lambda: dfd.response(dfd.CountMRF(), shared("brca_10.csv")),
        mutations,
    ],
    ids=["goals", "genres", "brca_10", "leukaemia"],
)
def test_networks_converge_on_default_settings(make):
    """Within a third of the default limit, and by ArviZ's own R-hat."""
    draws = calibrated_fit(make(), ess=400)
    assert worst_rhat(draws) <= 1.01
    assert next(iter(draws.values())).shape[1] < 3000
