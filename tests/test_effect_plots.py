"""A covariate's effect on the mean, against closed forms and enumeration."""

import itertools

import liesel.model as lsl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import liesel_dfd as dfd

RNG = np.random.default_rng(0)
X = pd.DataFrame({"age in $": np.linspace(-1, 1, 81), "arm": np.resize([*"abb"], 81)})


@pytest.fixture(autouse=True)
def _close_figures():
    plt.close("all")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def counts():
    extras = {"offset": np.resize([0, 0.5, 3], 81), "random_intercept": np.arange(81) % 4}
    y = dfd.response(dfd.CMP(), RNG.poisson(3, 81), covariates=X, **extras)
    draws = {
        "intercept": np.linspace(0, 1, 100).reshape(2, 50),
        "slopes": np.full((2, 50, 2), [0.7, -1]),
        "dispersion": np.ones((2, 50)),
        "group_sd": np.ones((2, 50)),
        "group_effects": np.full((2, 50, 4), 2.0),
    }
    return lsl.Model([y]), draws


def test_a_curve_holds_the_rest_at_typical_values(counts):
    ax = dfd.plot_effect(*counts, covariate="age in $", level=0.9)
    x, mean = ax.lines[0].get_xydata().T
    rest = np.exp(0.7 * x - 1 + 0.5)
    np.testing.assert_allclose(mean, rest * (np.e - 1), rtol=2e-3)
    band = ax.collections[0].get_paths()[0].vertices
    ends = np.unique(band[band[:, 0] == 1, 1])
    np.testing.assert_allclose(ends, rest[-1] * np.exp([0.05, 0.95]), rtol=2e-3)
    assert " ".join(ax.get_title().split()) == "At arm = b, offset = 0.5, random intercept = 0"
    assert not ax.xaxis.label.get_parse_math()


@pytest.mark.slow
def test_labels_get_points_and_a_list_gets_a_series_each(counts):
    ax = dfd.plot_effect(*counts, covariate="arm", at={"age in $": [0, 1], "offset": 0})
    expected = (np.e - 1) * np.exp([[0, -1], [0.7, -0.3]])
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected, rtol=2e-3)
    assert [text.get_text() for text in ax.get_legend().texts] == ["age in $ = 0", "age in $ = 1"]
    assert [text.get_text() for text in ax.get_xticklabels()] == ["a", "b"]


@pytest.mark.slow
def test_in_a_network_the_other_items_are_summed_out():
    answers = pd.DataFrame(RNG.integers(0, 2, (81, 3)), columns=[*"uvw"])
    model = lsl.Model(
        [dfd.response(dfd.Ising(), answers, covariates=X.to_numpy()[:, :1].astype(float))]
    )
    values = {"intercept": [0.0, -1, 0.5], "slopes": [[2.0, 0, 0]], "coupling": [1.5, 0, -1]}
    ax = dfd.plot_effect(model, values, sites=["w", "v"])
    u, v, w = np.array(list(itertools.product([0, 1], repeat=3))).T
    x = ax.lines[0].get_xdata()[:, None]
    chance = softmax(2 * x * u - v + 0.5 * w + 1.5 * u * v - v * w, axis=1)
    np.testing.assert_allclose(
        [one.get_ydata() for one in ax.lines], [chance @ w, chance @ v], 1e-4
    )


@pytest.mark.slow
def test_an_unordered_item_has_a_curve_for_each_level():
    answers = pd.DataFrame({"vote": RNG.choice([*"lmr"], 81)})
    y = dfd.response(dfd.Potts(3), answers, covariates=X[["age in $"]])
    ax = dfd.plot_effect(
        lsl.Model([y]),
        {"intercept": np.zeros((1, 3)), "slopes": [[[-1.0, 0, 2]]], "coupling": np.zeros(0)},
    )
    expected = softmax(np.outer([-1, 0, 2], ax.lines[0].get_xdata()), axis=0)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected, rtol=1e-4)
    assert ax.get_legend().texts[2].get_text() == "vote = r"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Name one `covariate`"),
        ({"covariate": "age"}, "'age in \\$', 'arm'"),
        ({"covariate": "arm", "at": {"sex": 1}}, "`at` names 'sex'"),
        ({"covariate": "arm", "at": {"offset": []}}, "no value"),
        ({"covariate": "arm", "at": {"arm": ["c"]}}, "'c'"),
        ({"covariate": "arm", "group": "a"}, "`by`"),
    ],
)
def test_bad_options_leave_no_figure(counts, options, message):
    with pytest.raises(ValueError, match=message):
        dfd.plot_effect(*counts, **options)
    assert not plt.get_fignums()
