"""Posteriors on real data, against quadrature and exact maximum likelihood."""

import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import fit, shared, worst_rhat
from workloads import build

import liesel_dfd as dfd


def calibrated_fit(y, **options):
    model = lsl.Model([y])
    dfd.calibrate(model)
    return fit(model, **options)


def moments(draws, *names):
    flat = np.concatenate([draws[k].reshape(*draws[k].shape[:2], -1) for k in names], axis=2)
    return flat.mean((0, 1)), flat.std((0, 1))


def sales(paper):
    table = shared("sales.csv")
    counts = np.repeat(table["count"], table.stores).to_numpy()
    # The paper's script drops the zeros and one of the ones, and subtracts 1.
    return counts[counts > 0][1:] - 1 if paper else counts


@pytest.mark.parametrize(
    ("paper", "means", "sds"),
    [(False, [0.9919, 0.1391], [0.0180, 0.0119]), (True, [0.9232, 0.1137], [0.0168, 0.0125])],
)
def test_sales_through_stock_goose_match_quadrature(paper, means, sds):
    draws = fit(build("sales", sales(paper), 1.64, family=False), engine=gs.LieselMCMC)
    mean, sd = moments(draws, "rate", "dispersion")
    print("shift", (mean - means) / sds, "sd ratio", sd / sds, "R-hat", worst_rhat(draws))
    assert np.all(np.abs(mean - means) < 0.15 * np.array(sds))
    np.testing.assert_allclose(sd, sds, rtol=0.1)
    assert worst_rhat(draws) < 1.01


def test_scalar_rule_on_the_papers_sales_data():
    model = build("sales", sales(paper=True), None)
    found = [dfd.calibrate(model, "scalar", seed=seed).temperature for seed in range(8)]
    print("temperatures", np.round(found, 2))
    assert 2.3 < np.median(found) < 3.4


@pytest.mark.parametrize("items", [6, pytest.param(18, marks=pytest.mark.slow)])
def test_adhd_couplings_match_the_exact_likelihood(items):
    exact = shared("exact.json")["ising"][f"adhd{items}"]
    frame = shared("adhd.csv").iloc[:, 1 : items + 1]
    y = dfd.response(dfd.Ising(), frame, coupling=lsl.Dist(tfd.Normal, 0.0, 2.5))
    mean, sd = moments(calibrated_fit(y), "coupling")
    estimate, error = (np.array(exact[key][items:]) for key in ("estimate", "se"))
    distance, ratio = np.abs(mean - estimate) / error, np.median(sd / error)
    print("worst distance", distance.max(), "median sd ratio", ratio)
    assert distance.max() < 1
    assert 0.85 < ratio < 1.2


def test_one_endive_field_matches_the_transfer_matrix():
    exact = shared("exact.json")["endive"]
    image = shared("endive.csv").pivot(index="row", columns="col", values="disease")
    mean, sd = moments(calibrated_fit(dfd.response(dfd.Lattice(), image)), "field", "coupling")
    distance, ratio = np.abs(mean / 2 - exact["estimate"]) / exact["se"], sd / 2 / exact["se"]
    print("distance", distance, "sd ratio", ratio)
    assert np.all(distance < 1)
    assert np.all((ratio > 0.85) & (ratio < 1.5))


def test_admissions_common_log_odds():
    exact = shared("exact.json")["noncentral_hypergeometric"]["ucb_common"]
    tables = shared("ucb_admissions.csv")
    admitted, sizes = (tables.filter(like=part) for part in ("admitted", "total"))
    y = dfd.response(dfd.NoncentralHypergeometric(), admitted, sizes=sizes.to_numpy())
    mean, sd = moments(calibrated_fit(y), "log_odds")
    print("distance", (mean - exact["log_odds"]) / exact["se"], "sd ratio", sd / exact["se"])
    assert abs(mean - exact["log_odds"]) < exact["se"]
    assert sd == pytest.approx(exact["se"], rel=0.15)


def test_takeover_bids_regression():
    exact, table = shared("exact.json")["cmp"]["takeoverbids"], shared("takeoverbids.csv")
    y = dfd.response(dfd.CMP(), table.numbids, covariates=table[exact["terms"][1:-1]])
    mean, _ = moments(calibrated_fit(y), "intercept", "slopes", "dispersion")
    distance = np.median(np.abs(mean - exact["estimate"]) / exact["se"])
    print("median distance", distance)
    assert distance < 0.6


def exact_ordinal_fit(y, levels):
    """Maximum likelihood and its standard errors, by Newton steps over all states."""
    states = np.indices([levels] * y.shape[1]).reshape(y.shape[1], -1).T
    first, second = np.triu_indices(y.shape[1], 1)

    def statistics(rows):
        at_level = (rows[:, :, None] == np.arange(1, levels)).reshape(len(rows), -1)
        return np.hstack([at_level, rows[:, first] * rows[:, second]]).astype(float)

    every, target = statistics(states), statistics(y).mean(0)
    estimate = np.zeros(len(target))
    for _ in range(60):
        chances = np.exp(every @ estimate - (every @ estimate).max())
        chances /= chances.sum()
        information = np.cov(every.T, aweights=chances, ddof=0)
        estimate += 0.4 * np.linalg.solve(information, target - chances @ every)
    return estimate, np.sqrt(np.diag(np.linalg.inv(information)) / len(y))


@pytest.mark.slow
def test_boredom_items_match_enumeration():
    frame = shared("boredom.csv").iloc[:, 1:6]
    draws = calibrated_fit(dfd.response(dfd.OrdinalMRF(7), frame))
    estimate, error = exact_ordinal_fit(frame.to_numpy() - 1, 7)
    mean, sd = moments(draws, "thresholds", "coupling")
    distance = np.abs(mean - estimate) / error
    print("R-hat", worst_rhat(draws), "distance", np.median(distance), distance.max())
    print("median sd ratio", np.median(sd / error))
    assert worst_rhat(draws) < 1.01
    assert np.median(distance) < 1


@pytest.mark.slow
@pytest.mark.parametrize("data", ["brca_10", "leukaemia"])
def test_networks_converge_on_default_settings(data):
    frame = shared(f"{data}.csv")
    if data == "leukaemia":
        y = dfd.response(dfd.Ising(), frame.iloc[:, 2:], covariates=frame[["n_nonsyn"]])
    else:
        y = dfd.response(dfd.CountMRF(), frame)
    rhat = worst_rhat(calibrated_fit(y))
    print("R-hat", rhat)
    assert rhat < 1.01
