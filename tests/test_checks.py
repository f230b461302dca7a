"""`predictive_check`."""

import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
from helpers import fit, ising_rows, slow_except
from scipy.stats.contingency import association, crosstab

import liesel_dfd as dfd
from liesel_dfd._reports.check_statistics import Statistic, standard_statistics
from liesel_dfd._reports.checks import _verdicts


def at(**values):
    """A posterior of one draw."""
    return {name: np.asarray(value, float)[None, None] for name, value in values.items()}


def model(family, data, **options):
    return lsl.Model([dfd.response(family, data, **options)])


def coins(**options):
    y = pd.DataFrame({"<b>x</b>": [0, 1] * 20, "$x$": [0, 1] * 20, "c": [0, 0, 1, 1] * 10})
    independent = model(dfd.Ising(), y, coupling=None)
    return dfd.predictive_check(independent, at(field=np.zeros(3)), **{"seed": 1} | options)


@pytest.mark.slow
def test_flags_independence_on_dependent_data_and_passes_the_network():
    y = ising_rows(np.random.default_rng(0), np.full(5, -1.0), [1, 0, 0, 1, 1, 0, 0, 1, 0, 1], 500)
    checks = []
    for options in ({"coupling": None}, {}):
        fitted = model(dfd.Ising(), y, **options)
        dfd.calibrate(fitted)
        draws = fit(fitted, num_chains=2, adaptation=200, posterior=100)
        checks.append(dfd.predictive_check(fitted, draws, seed=1))
    verdicts = checks[0].verdicts["passed"].to_dict()
    assert verdicts == {"margins": True, "association": False, "row totals": False}
    assert checks[1].passed and not checks[0].passed


@pytest.mark.slow
def test_a_true_model_fails_at_the_stated_rate_despite_many_entries_and_ties():
    rng = np.random.default_rng(0)
    shares = np.geomspace(0.005, 0.5, 12)
    node = model(dfd.Ising(), np.eye(12)).vars["y"].dist_node
    failures = 0
    for _ in range(400):
        y = (rng.random((40, 30, 12)) < shares).astype(int)
        failures += not _verdicts(standard_statistics(node, y, y[0] >= 0), {}, 0.89)["passed"].all()
    assert 0.06 < failures / 400 < 0.145


@pytest.mark.parametrize(("entries", "shift"), [(1, 7.0), (500, 0.9)])
def test_one_bad_entry_or_many_slightly_bad_ones_are_found(entries, shift):
    values = np.random.default_rng(0).normal(size=(201, 500))
    values[0, :entries] += shift
    assert not _verdicts({"s": Statistic(values, [""] * 500)}, {}, 0.95)["passed"].item()


def test_the_table_holds_known_values():
    check = coins(draws=2000)
    np.testing.assert_allclose(check.observed["association"], [1, 0, 0], atol=1e-12)
    assert check.verdicts.loc["association", "worst"] == "<b>x</b>-$x$"
    totals = check.table.loc["row totals"]
    assert totals["observed"].to_dict() == {"0": 10, "1": 10, "2": 10, "3": 10}
    np.testing.assert_allclose(totals["mean"], [5, 15, 15, 5], atol=0.25)
    # One in eight replicates ties with the observed margin, which is the centre.
    np.testing.assert_allclose(check.table.loc["margins", "tail_probability"], 0.5, atol=0.035)
    assert check.replicated["margins"].shape == (2000, 3)
    assert "<b>" not in check._repr_html_() and "&lt;b&gt;x" in check._repr_html_()
    assert "misfit in association" in repr(check)


def test_own_statistics():
    def spoil(y):
        y[:] = 0
        return 3

    statistics = {
        "constant": spoil,
        "by site": lambda y: y.sum(0),
        "named": lambda y: {"twins": np.mean(y[:, 0] == y[:, 1]), "ones": y.mean()},
    }
    check = coins(statistics=statistics)
    assert check.verdicts.loc["constant", "passed"]
    assert check.table.loc["constant", "tail_probability"].item() == 0.5
    assert check.table.loc["by site", "observed"].to_dict() == {"<b>x</b>": 20, "$x$": 20, "c": 20}
    assert check.verdicts.loc["named", ["worst", "passed"]].tolist() == ["twins", False]


def test_labels_without_order_get_shares_and_cramers_v():
    codes = np.random.default_rng(0).integers(0, 3, (200, 3))
    codes[:150, 1] = np.array([1, 0, 2])[codes[:150, 0]]
    frame = pd.DataFrame(np.array(["blue", "green", "red"])[codes], columns=list("abc"))
    draws = at(field=np.zeros((3, 3)), coupling=np.zeros(3))
    check = dfd.predictive_check(model(dfd.Potts(3), frame), draws, seed=1)
    assert check.verdicts["passed"].to_dict() == {"margins": True, "association": False}
    assert check.table.loc[("margins", "b, red"), "observed"] == np.mean(frame["b"] == "red")
    expected = association(crosstab(codes[:, 0], codes[:, 1]).count)
    assert check.table.loc[("association", "a-b"), "observed"] == pytest.approx(expected)


def test_ordinal_items_with_different_numbers_of_levels():
    y = np.random.default_rng(0).integers(0, [3, 5], (200, 2))
    draws = at(thresholds=np.zeros((2, 4)), coupling=[0])
    check = dfd.predictive_check(model(dfd.OrdinalMRF([3, 5]), y), draws, seed=1)
    assert check.passed and check.verdicts["entries"].tolist() == [8, 1, 7]


@pytest.mark.parametrize("mean", slow_except([3.0, 400.0], 3.0))
def test_one_column_of_counts(mean):
    rng, poisson = np.random.default_rng(0), at(log_rate=np.log(mean), dispersion=1)
    for y, fits in ((rng.poisson(mean, 300), True), (rng.poisson(rng.gamma(3, mean / 3, 300)), 0)):
        check = dfd.predictive_check(model(dfd.CMP(), y), poisson, seed=1)
        assert list(check.observed) == ["margins", "spread", "zeros", "counts"]
        assert check.passed == check.verdicts.loc["counts", "passed"] == fits
        assert check.observed["counts"].sum() == 300 and len(check.observed["counts"]) <= 40
        assert (check.replicated["counts"].sum(1) == 300).all()


def test_one_masked_image_is_checked_by_neighbour_agreement():
    stripes = np.tile(np.arange(12.0) % 2, (10, 1))
    mask = np.zeros((10, 12), bool)
    mask[2:6, 4:8] = True
    lattice = model(dfd.Lattice(mask=mask), np.where(mask, np.nan, stripes))
    hidden = {"hidden": lambda y: y[:, mask].sum()}
    check = dfd.predictive_check(lattice, at(field=0, coupling=0), seed=1, statistics=hidden)
    assert check.observed["margins"].tolist() == [0.5]
    assert check.observed["association"].tolist() == [0, 1, 0, 0, 1, 1]
    np.testing.assert_allclose(check.replicated["association"].mean(0), 0.5, atol=0.02)
    assert check.verdicts["passed"].tolist() == [True, False, True]
    assert not check.replicated["hidden"].any()


@pytest.mark.slow
def test_fixed_totals_are_not_checked():
    first = np.random.default_rng(0).hypergeometric(10, 10, 8, 100)
    tables = model(dfd.NoncentralHypergeometric(), np.stack([first, 8 - first], 1), sizes=10)
    check = dfd.predictive_check(tables, at(log_odds=0), seed=1)
    assert check.passed and "row totals" not in check.observed
    assert not dfd.predictive_check(tables, at(log_odds=0.7), seed=1).passed


def test_the_number_of_pairs_is_bounded():
    y = np.random.default_rng(0).integers(0, 2, (2, 20, 1000))
    node = model(dfd.Ising(), y[0], coupling=None).vars["y"].dist_node
    pairs = standard_statistics(node, y, y[0] >= 0)["association"]
    assert len(pairs.labels) == pairs.values.shape[1] < 45_000
    expected = np.corrcoef(y[1, :, 998], y[1, :, 999])[0, 1]
    assert pairs.values[1, pairs.labels.index("998-999")] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"draws": 10}, ValueError, "at least 19"),
        ({"statistics": [np.max]}, TypeError, "functions by name"),
        ({"statistics": {"s": lambda y: np.nan}}, ValueError, "not finite"),
        ({"statistics": {"s": np.flatnonzero}}, ValueError, "same entries"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        coins(**options)


def test_missing_draws_are_refused():
    with pytest.raises(ValueError, match=r"needs draws of \['coupling'\]"):
        dfd.predictive_check(model(dfd.Ising(), np.eye(3)), at(field=np.zeros(3)), seed=1)
