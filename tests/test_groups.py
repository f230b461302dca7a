"""`by`: the loss of each group, the reports on their differences, and what is refused."""

import inspect

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from cases import CASES, slow_loss
from helpers import ising_rows, model_of, normal, slow_except
from matplotlib.figure import Figure
from scipy import integrate, stats

import liesel_dfd as dfd
from liesel_dfd._core import summed_loss
from liesel_dfd._core.energy import Energy
from liesel_dfd._core.grouped import Grouped
from liesel_dfd._jax.batches import batches_of_one_kind
from liesel_dfd._reports.evidence import any_included, chi_square, from_chi_square

FIELD, COUPLING = np.full(4, -0.5), np.array([0.8, 0.0, -0.6, 0.5, 0.0, 0.0])


def survey(*changes, rows=400, seed=0):
    """A group for each change in the coupling a-b."""
    rng = np.random.default_rng(seed)
    parts = [ising_rows(rng, FIELD, COUPLING + np.eye(6)[0] * by, rows) for by in changes]
    frame = pd.DataFrame(np.vstack(parts), columns=list("abcd"))
    return frame, pd.Series(np.repeat(list("pqrs")[: len(changes)], rows), name="arm")


def grouped(*args, family=None, **options):
    return lsl.Model([dfd.response(family or dfd.Ising(), *args, **options)])


@pytest.mark.parametrize("name", slow_except(CASES, "ordinal_mrf", "lattice"))
def test_each_row_has_the_loss_of_its_own_group(name):
    case, rng = CASES[name], np.random.default_rng(0)
    count = 2 + len(name) % 2
    shared, groups = case.inputs(rng), np.arange(24) % count
    changes = {k: rng.normal(0, 0.03, (count, *np.shape(v))) for k, v in shared.items()}
    changes = {k: v - v.mean(0) for k, v in changes.items() if k != "sizes"}
    given = {f"{k}_difference": v if count > 2 else v[1] - v[0] for k, v in changes.items()}
    y = case.draw(rng, shared, 24)
    # A group in which an item never varies would take the other groups' couplings.
    while name == "blume_capel" and not all(np.ptp(y[k::count], 0).all() for k in range(count)):
        y = case.draw(rng, shared, 24)
    own = [shared | {k: shared[k] + v[group] for k, v in changes.items()} for group in groups]
    kind = case.losses()[list(CASES).index(name) % 3]
    model = model_of(y, case.node(kind, shared | given, by=groups, temperature=1.0))
    expected = [slow_loss(case, kind, *row) for row in zip(y, own, strict=True)]
    np.testing.assert_allclose(dfd.pointwise_loss(model), expected, rtol=2e-4, atol=2e-4)
    assert model.log_prob == pytest.approx(-sum(expected), rel=2e-4)


@pytest.mark.parametrize("name", slow_except(CASES, "ordinal_mrf"))
def test_batches_of_one_group_give_the_same_loss_and_slope(name, monkeypatch):
    case, rng = CASES[name], np.random.default_rng(1)
    shared, groups = case.inputs(rng), rng.permutation(np.repeat([0, 1, 2], [170, 95, 35]))
    y, weights = case.draw(rng, shared, 300), rng.uniform(0.5, 2, 300)
    changes = {k: rng.normal(0, 0.03, (3, *np.shape(v))) for k, v in shared.items() if k != "sizes"}
    changes = {f"{k}_difference": (v - v.mean(0)).astype(np.float32) for k, v in changes.items()}

    def loss_and_slope():
        given = {k: lsl.Var.new_value(v, name=k) for k, v in changes.items()}
        options = {"by": groups, "weights": weights, "temperature": 1.0}
        model = model_of(y, case.node(case.losses()[0], shared | given, **options))
        both = jax.value_and_grad(lambda x: model.update_state(x)["_model_log_prob"].value)
        return np.concatenate([np.ravel(part) for part in jax.tree.leaves(both(changes))])

    at_once = loss_and_slope()
    monkeypatch.setattr(summed_loss, "_FEW_RATIOS", 0)
    np.testing.assert_allclose(loss_and_slope(), at_once, rtol=2e-4, atol=2e-3)


def test_batches_hold_each_row_once_and_never_mix_groups():
    rng = np.random.default_rng(0)
    for _ in range(20):
        groups = rng.choice(6, rng.integers(1, 3000), p=rng.dirichlet(np.full(6, 0.5)))
        rows, real = batches_of_one_kind(groups, 400)
        assert sorted(rows[real]) == list(range(len(groups)))
        assert rows.shape[1] <= 400 and not np.ptp(groups[rows], axis=1).any()


def test_the_wrapper_passes_on_whatever_a_family_overrides():
    families = [f for f in vars(dfd).values() if inspect.isclass(f) and issubclass(f, Energy)]
    hooks = {name for name in vars(Energy) if not name.startswith("_")}
    overridden = {k for k in hooks for f in families if getattr(f, k) is not getattr(Energy, k)}
    # These two are asked of the family itself.
    assert overridden - set(vars(Grouped)) == {"on", "per_row"}


def test_repeated_rows_are_evaluated_once_in_each_group_and_follow_new_groups():
    frame, arm = survey(0, 0, rows=2000)
    model = grouped(frame, by=arm, temperature=1.0)
    model.vars["coupling_difference"].value = np.full(6, 0.5, np.float32)
    assert model.vars["y"].dist_node.table().rows == 64
    before = dfd.pointwise_loss(model)
    model.vars["by"].value = 1 - model.vars["by"].value
    assert not np.allclose(dfd.pointwise_loss(model), before)
    model.vars["coupling_difference"].value = np.full(6, -0.5, np.float32)
    np.testing.assert_allclose(dfd.pointwise_loss(model), before, rtol=1e-6)
    with pytest.raises(ValueError, match="holds the codes 0 to 1"):
        model.vars["by"].value = 1 + model.vars["by"].value


@pytest.mark.slow
def test_calibration_is_that_of_separate_fits():
    frame, arm = survey(0, 1, rows=1500)
    joint = dfd.calibrate(grouped(frame, by=arm))
    p, q = (dfd.calibrate(grouped(frame[arm == label])) for label in "pq")
    difference = q.estimate["coupling"] - p.estimate["coupling"]
    error = np.hypot(q.std_error["coupling"], p.std_error["coupling"])
    np.testing.assert_allclose(joint.estimate["coupling_difference"], difference, atol=1e-3)
    np.testing.assert_allclose(joint.std_error["coupling_difference"], error, rtol=0.01)


@pytest.mark.slow
def test_new_rows_are_drawn_from_their_own_group():
    frame, arm = survey(0, 0, 0, rows=20)
    model = grouped(frame, by=arm, coupling=None)
    values = {"field": np.zeros(4), "field_difference": np.repeat([[-20.0], [0], [20]], 4, 1)}
    y = dfd.simulate(model, values, seed=0, draws=1, newdata={"by": ["r", "p", "r"]})
    assert y[0].tolist() == [[1] * 4, [0] * 4, [1] * 4]
    with pytest.raises(ValueError, match=r"no group 's'\. The model has 'p', 'q', 'r'"):
        dfd.simulate(model, values, seed=0, newdata={"by": ["s"]})


def test_reports_of_known_draws():
    frame, arm = survey(0, 0, rows=50)
    model, rng = grouped(frame, by=arm), np.random.default_rng(0)
    shared, change = rng.normal([[0.5] * 6, [0.4, 0, 0, 0, 0, 0]], 0.1, (4, 2000, 2, 6)).T.swapaxes(
        0, 1
    )
    draws = {"coupling": shared.T, "coupling_difference": change.T}
    for group, sign in (("p", -1), (None, 0), ("q", 1)):
        expected = (shared + sign * change / 2).mean((1, 2))
        np.testing.assert_allclose(dfd.edges(model, draws, group=group)["mean"], expected, 1e-5)
    own = dfd.summary(model, draws, group="q").loc["coupling"]
    np.testing.assert_allclose(own["mean"], expected, 1e-5)
    table = dfd.differences(model, draws).loc["coupling"]
    exact = stats.norm.pdf(0) / stats.norm.pdf(0, [0.4, 0, 0, 0, 0, 0], 0.1)
    np.testing.assert_allclose(np.log(table.bayes_factor / exact), 0, atol=0.4)
    assert list(table.query("selected").index) == ["a-b"]
    assert set(table.contrast) == {"q - p"}


def test_any_two_of_several_groups_have_the_prior_of_two():
    frame, arm = survey(0, 0, 0, rows=50)
    model = grouped(frame, by=arm)
    draws = np.random.default_rng(0).normal(0, 0.5**0.5, (4, 2000, 3, 6))
    table = dfd.differences(model, {"coupling_difference": draws})
    np.testing.assert_allclose(table[["sd", "bayes_factor"]], 1, rtol=0.08)
    assert list(table.contrast.unique()) == ["q - p", "r - p", "r - q"]


@pytest.mark.parametrize(("statistic", "freedom"), [(0.0, 1), (4.0, 1), (45.0, 45), (900.0, 300)])
def test_the_overall_bayes_factor_is_its_integral(statistic, freedom):
    def integrand(u):
        return u ** ((freedom - 1) / 2) * np.exp((1 - u) * statistic / 2) / 2

    exact = integrate.quad(integrand, 0, 1, points=[0.2, 0.4])[0]
    assert from_chi_square(statistic, freedom) == pytest.approx(exact, rel=1e-6)


def test_few_draws_of_many_correlated_entries_do_not_pass_for_evidence():
    rng, p_values = np.random.default_rng(0), []
    root = np.eye(100) + rng.normal(0, 0.1, (100, 100))
    for _ in range(100):
        draws = root @ (rng.normal(size=(100, 1)) + rng.normal(size=(100, 300)))
        p_values.append(stats.chi2.sf(*chi_square(draws)))
    assert stats.kstest(p_values, "uniform").pvalue > 1e-3


def test_draws_from_a_selection_prior_are_no_evidence():
    rng = np.random.default_rng(0)
    included = rng.random((45, 20_000)) < rng.beta(1, 16, 20_000)
    assert any_included(included, {"rate_prior": (1, 16)})[0] == pytest.approx(1, abs=0.08)
    assert np.isnan(any_included(rng.random((45, 1000)) < 0.5, {"inclusion_rate": 0.5})[0])


def untold(model, name):
    shape = model.vars[f"{name}_difference"].value.shape
    draws = {f"{name}_difference": np.random.default_rng(0).normal(3, 0.1, (2, 100, *shape))}
    table = dfd.differences(model, draws).loc[name]
    hidden = table[~table.comparable]
    assert hidden.bayes_factor.isna().all() and not hidden.selected.any()
    assert dfd.overall_difference(model, draws).entries[name] == table.comparable.sum()
    return list(hidden.index)


def test_a_symptom_that_one_group_never_shows_is_no_difference():
    frame, arm = survey(0, 0, rows=60)
    frame.loc[arm == "q", "b"] = 0
    model = grouped(frame, by=arm)
    assert untold(model, "field") == ["b"]
    assert untold(model, "coupling") == ["a-b", "b-c", "b-d"]
    draws = {"coupling": np.ones((2, 9, 6)), "coupling_difference": np.ones((2, 9, 6))}
    assert dfd.edges(model, draws, group="p")["mean"].tolist() == [1, 0.5, 0.5, 1, 1, 0.5]


@pytest.mark.slow
def test_nor_is_a_level_or_a_pair_that_it_never_shows():
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 3, (80, 3)), columns=list("abc"))
    frame.loc[40:, "a"] = frame.a.clip(1)
    frame = frame.astype(float)
    frame.loc[:19, "b"] = frame.loc[20:39, "c"] = np.nan
    model = grouped(frame, family=dfd.OrdinalMRF(3), by=frame.index >= 40, missing="impute")
    assert untold(model, "thresholds") == ["a, 1", "a, 2"]
    assert untold(model, "coupling") == ["b-c"]


def test_a_log_q_keeps_its_own_argument_by_and_positive_inputs_stay_positive():
    def log_q(y, by):
        return by * y.sum()

    y = np.array([[0, 1], [1, 1]])
    model = model_of(y, dfd.Pseudolikelihood(log_q, space=dfd.Binary(), by=0.0))
    assert model.vars["y"].dist_node.row_groups is None

    rate = lsl.Var.new_param(2.0, lsl.Dist(tfd.HalfNormal, 1.0), name="rate")
    prior = lsl.Dist(tfd.Normal, 0.0, 1.0)
    node = dfd.Pseudolikelihood(
        lambda y, rate: jnp.log(rate) * y.sum(),
        space=dfd.Binary(),
        by=["x", "y"],
        rate=rate,
        rate_difference=prior,
    )
    losses = dfd.pointwise_loss(model_of(y, node), {"rate_difference": np.log(100)})
    np.testing.assert_allclose(losses, [np.log(1.2**2 / 0.2), 2 * np.log(21 / 20)], rtol=1e-5)


FRAME, ARM = survey(0, 0, rows=40)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": ["p"] * 80}, "from 2 to 30 groups, but has 1"),
        ({"by": range(80)}, "but has 80.*random_intercept"),
        ({"by": ARM.mask(ARM.index == 3)}, "no label in 1 of 80 rows"),
        ({"by": ARM.mask(ARM.index == 3, "NA")}, "'NA' in row 3"),
        ({"by": ARM[1:].to_numpy()}, "79 rows"),
        ({"by": "arm"}, "is the text 'arm'"),
        ({"by": FRAME.sum(axis=1) > 1}, r"by\[True\]"),
        ({"by": None, "coupling_difference": dfd.horseshoe}, "`by` gives none"),
        ({"covariates": ARM}, r"'arm\[q\]' is collinear with 'by\[q\]'"),
        ({"cluster": np.arange(80) // 10}, "Group 'p' of `by` lies in 4"),
        ({"weights": (ARM == "p") * 1}, "Group 'q' of `by` has no row"),
        ({"coupling": None, "coupling_difference": dfd.horseshoe}, "needs `coupling`"),
        ({"field_difference": None, "coupling_difference": None}, "some input must differ"),
        ({"coupling_difference": normal("change", 5)}, r"has shape \(5,\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dfd.response(dfd.Ising(), FRAME, **{"by": ARM} | options)


def test_the_plot_shows_the_edges_that_differ_between_two_named_groups():
    frame, arm = survey(0, 0, 0, rows=50)
    model, rng = grouped(frame, by=arm), np.random.default_rng(0)
    change = rng.normal(np.outer([0, 0, 2], np.eye(6)[0]), 0.1, (2, 200, 3, 6))
    draws = {"coupling": np.ones((2, 200, 6)), "coupling_difference": change}
    for groups, title in (("pq", "0 of 6"), ("rq", "1 of 6")):
        ax = dfd.plot_differences(model, draws, groups=list(groups), ax=Figure().subplots())
        assert ax.get_title().startswith(title)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["−2"]
    with pytest.raises(ValueError, match="must name two of"):
        dfd.plot_differences(model, draws)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [(0, 1.5), (0, 0, 1.5)])
def test_selection_finds_the_edge_that_differs_whichever_group_is_first(changes):
    frame, arm = survey(*changes, rows=1000)
    last = arm.iloc[-1]
    backwards = pd.Categorical(arm, sorted(set(arm), reverse=True))
    tables = []
    for by in (arm, backwards):
        y = dfd.response(dfd.Ising(), frame, by=by, coupling=dfd.spike_and_slab)
        fit = dfd.fit(y, seed=1, show_progress=False)
        table = dfd.differences(fit).loc["coupling"]
        tables.append(table[table.contrast.isin([f"{last} - p", f"p - {last}"])])
        assert dfd.overall_difference(fit).differ["coupling"]
    first, second = tables
    assert first.selected["a-b"] and first["mean"]["a-b"] == pytest.approx(1.5, abs=0.5)
    np.testing.assert_allclose(first["mean"], -second["mean"], atol=0.06)
    np.testing.assert_allclose(first.inclusion, second.inclusion, atol=0.15)


def test_the_networks_of_groups_differ_only_where_a_difference_is_selected():
    frame, arm = survey(0, 0, rows=50)
    model, rng = grouped(frame, by=arm, coupling=dfd.spike_and_slab), np.random.default_rng(0)
    shared, change = np.zeros((2, 2, 500, 6))
    # Only q has a-b. Both have a-c, which a tenth of the draws give a large difference.
    shared[..., :2], change[..., 0], change[:, :50, 1] = 0.5, rng.normal(1, 0.1, (2, 500)), 2
    draws = {"coupling": shared, "coupling_difference": change}
    found = [list(dfd.edges(model, draws, group=g).query("selected").index) for g in "pq"]
    assert found == [["a-c"], ["a-b", "a-c"]]
