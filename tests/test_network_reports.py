"""Centrality and the figures, for networks by group and for mixed ones."""

import liesel.model as lsl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.legend import Legend
from scipy.special import expit

import liesel_dfd as dfd

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def constant_draws(model, **values):
    given = {name: var.value for name, var in model.parameters.items()} | values
    return {name: np.broadcast_to(v, (2, 4, *np.shape(v))) for name, v in given.items()}


def test_each_group_has_its_own_edges_on_one_layout():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 2, (60, 3)), columns=[*"abc"])
    by = pd.Series(np.resize(["f", "m"], 60), name="sex")
    model = lsl.Model([dfd.response(dfd.Ising(), frame, by=by)])
    difference = np.array([1.0, -2, 0])
    draws = constant_draws(model, coupling=np.array([1.0, 0, 2]), coupling_difference=difference)
    shared = list(dfd.network_layout(model, draws).values())
    rings = pd.DataFrame({"predictability": 0.5}, pd.MultiIndex.from_product([[*"fm"], [*"abc"]]))
    for group, row, strengths in [
        ("f", [0, 0.5, 1], [1.5, 2.5, 3]),
        ("m", [0, 1.5, -1], [2.5, 3.5, 3]),
    ]:
        assert dfd.adjacency(model, draws, group=group)["a"].tolist() == row
        assert dfd.to_networkx(model, draws, group=group).edges["a", "c"]["weight"] == row[2]
        assert dfd.centrality(model, draws, group=group)["mean"]["strength"].tolist() == strengths
        assert dfd.compare_centrality(model, draws, group=group).loc["b", "c"] == (group == "m")
        ax = dfd.plot_network(model, draws, group=group, rings=rings)
        np.testing.assert_allclose([text.get_position() for text in ax.texts], shared)
        assert dfd.plot_couplings(model, draws, group=group).images[0].get_array()[0, 1] == row[1]
        assert dfd.plot_centrality(model, draws, group=group).get_title().startswith(group)
    with pytest.raises(ValueError, match="shared edges"):
        dfd.plot_evidence(model, draws, group="f")
    with pytest.raises(ValueError, match="Choose a `group`"):
        dfd.plot_network(model, draws, rings=rings)


def test_each_group_has_a_curve_of_a_formula_s_effect():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"dose": rng.uniform(1, 5, 60), "unused": np.nan})
    by = pd.Series(np.resize(["f", "m"], 60), name="sex")
    answers = pd.DataFrame({"ill": rng.integers(0, 2, 60), "old": rng.integers(0, 2, 60)})
    y = dfd.response(dfd.Ising(), answers, covariates=x, formula="log(dose)", by=by, coupling=None)
    model = lsl.Model([y])
    draws = {
        name: np.zeros(np.shape(var.value))
        for name, var in model.vars.items()
        if name.endswith(("_difference", "intercept"))
    }
    draws |= {"slopes": np.array([[2.0, 0]]), "field_difference": np.array([1.0, 0])}
    ax = dfd.plot_effect(model, draws, sites="ill")
    expected = expit(2 * np.log(ax.lines[0].get_xdata()) + [[-0.5], [0.5]])
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected, rtol=1e-4)
    assert [text.get_text() for text in ax.get_legend().texts] == ["sex = f", "sex = m"]
    (line,) = dfd.plot_effect(model, draws, sites="ill", group="m").lines
    np.testing.assert_allclose(line.get_ydata(), expected[1], rtol=1e-4)


def test_an_edge_without_a_sign_adds_to_strength_alone():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"arm": rng.choice([*"xyz"], 60), "ill": rng.random(60) < 0.5, "kg": rng.normal(70, 9, 60)}
    )
    y = dfd.response(
        dfd.MixedMRF(), frame, coupling=dfd.spike_and_slab, covariates={"age": rng.normal(size=60)}
    )
    model = lsl.Model([y])
    coupling = np.array([0.4, 0, -0.4, 0, 0, 0, -0.5])
    draws = constant_draws(model, coupling=coupling)
    weights = dfd.adjacency(model, draws)
    block, signed = weights.loc["arm", "ill"], weights.loc["ill", "kg"]
    assert block > 0 > signed and weights.loc["arm", "kg"] == 0
    means = dfd.centrality(model, draws)["mean"]
    np.testing.assert_allclose(means["strength"], [block, block - signed, -signed], rtol=1e-5)
    np.testing.assert_allclose(means["expected_influence"], [np.nan, signed, signed], rtol=1e-5)
    assert not dfd.to_networkx(model, draws).edges["arm", "ill"]["signed"]
    (legend,) = dfd.plot_network(model, draws).findobj(Legend)
    assert legend.texts[-1].get_text().endswith("no sign")
    assert "no sign" in dfd.plot_couplings(model, draws).get_title()
    assert dfd.plot_evidence(model, draws).get_legend().texts[0].get_text() == "2 present"
    assert len(dfd.plot_centrality(model, draws, measure="expected_influence").get_yticks()) == 2
    curves = dfd.plot_effect(model, draws).get_legend().texts
    assert [text.get_text() for text in curves] == ["ill", "kg", "arm = x", "arm = y", "arm = z"]
