"""`summary` and `edges`."""

from functools import partial

import arviz as az
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import coin_model, model_of, normal

import liesel_dfd as dfd

GENES = ["FLT3", "NPM1", "TP53", "<b>x</b>"]
PAIRS = ["FLT3-NPM1", "FLT3-TP53", "FLT3-<b>x</b>", "NPM1-TP53", "NPM1-<b>x</b>", "TP53-<b>x</b>"]
FRAME = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (30, 4)), columns=GENES)


def network(family=None, **options):
    return lsl.Model([dfd.response(family or dfd.Ising(), FRAME, **options)])


def noise(model, draws=50):
    rng = np.random.default_rng(1)
    return {
        name: rng.uniform(0.1, 0.9, (2, draws, *np.shape(var.value))).astype(np.float32)
        for name, var in model.parameters.items()
    }


def shown(model):
    return list(dfd.summary(model, noise(model)).index.unique("variable"))


def switching(rng, shape, share, stay):
    """A two-state chain along axis 1, whose autocorrelation at lag k is stay**k."""
    on = rng.random(shape) < share
    for t in range(1, shape[1]):
        on[:, t] = np.where(rng.random(on[:, t].shape) < stay, on[:, t - 1], on[:, t])
    return on.astype(float)


def test_rows_carry_the_names_of_the_columns():
    draws = np.random.default_rng(0).normal(np.arange(6), 2, (4, 5000, 6))
    table = dfd.summary(network(), {"coupling": draws}, level=0.9)
    assert list(table.index) == [("coupling", pair) for pair in PAIRS]
    row = table.loc[("coupling", "NPM1-TP53"), ["mean", "sd", "lower", "upper"]]
    np.testing.assert_allclose(row, [3, 2, 3 - 3.29, 3 + 3.29], atol=0.08)
    assert "<b>" not in table._repr_html_()


@pytest.mark.parametrize("length", [101, 200])
def test_diagnostics_equal_arviz(length):
    draws = np.random.default_rng(length).normal(size=(3, length, 6))
    draws[..., 1] = draws[..., 1].cumsum(1)
    draws[..., 2] = np.round(draws[..., 2])
    draws[..., 3] *= draws[..., 4] > 0.5
    draws[0, :, 4] *= 5
    table = dfd.summary(network(), {"coupling": draws})
    np.testing.assert_allclose(table["ess"], az.ess(draws, chain_axis=0, draw_axis=1))
    np.testing.assert_allclose(table["rhat"], az.rhat(draws, chain_axis=0, draw_axis=1))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("leading", [(1, 1), (2, 3), (2, 50)])
def test_constant_or_short_chains_have_no_diagnostics(leading):
    table = dfd.summary(network(coupling=dfd.spike_and_slab), {"coupling": np.ones((*leading, 6))})
    assert table[["ess", "rhat"]].isna().all().all()
    assert (table["mean"] == 1).all()


def test_effects_are_calculated_and_their_parts_hidden():
    assert shown(network(coupling=dfd.horseshoe)) == ["coupling", "coupling_global", "field"]
    selection = network(coupling=partial(dfd.spike_and_slab, rate=(1, 1)))
    assert shown(selection) == ["coupling", "coupling_rate", "field"]
    model = coin_model(temperature=1.0)
    draws = noise(model)
    alpha = draws["mu"][..., None] + draws["sigma"][..., None] * draws["z"]
    table = dfd.summary(model, draws)
    np.testing.assert_allclose(table.loc["alpha", "mean"], alpha.mean((0, 1)), rtol=1e-5)


def test_a_bijected_variable_is_shown_on_its_own_scale():
    dispersion = lsl.Var.new_param(1.0, lsl.Dist(tfd.HalfNormal, 1.0), name="dispersion")
    dispersion.transform()
    model = lsl.Model([dfd.response(dfd.CMP(), [0, 3, 1], dispersion=dispersion)])
    assert shown(model) == ["dispersion", "log_rate"]


def test_values_for_each_row_are_shown_only_on_request():
    model = network(covariates=pd.DataFrame({"age": np.arange(30.0)}))
    table = dfd.summary(model, noise(model))
    assert list(table.index.unique("variable")) == ["coupling", "intercept", "slopes"]
    assert ("slopes", "age, TP53") in table.index
    assert len(dfd.summary(model, noise(model), variables="field")) == 30 * 4
    rate = lsl.Var.new_calc(lambda u: 2 * u, normal("u", 5), name="log_rate")
    assert shown(model_of(np.arange(5), dfd.DFD(dfd.CMP(), log_rate=rate, dispersion=1.0))) == ["u"]


def test_an_effect_is_not_calculated_from_some_of_its_parts():
    model = coin_model(temperature=1.0)
    draws = {name: value for name, value in noise(model).items() if name != "sigma"}
    assert "alpha" not in dfd.summary(model, draws).index
    with pytest.raises(ValueError, match=r"needs draws of \['sigma'\]"):
        dfd.summary(model, draws, variables="alpha")


def test_inclusion_bayes_factors_and_the_median_probability_graph():
    model = network(coupling=partial(dfd.spike_and_slab, rate=0.2))
    shares = np.array([0, 0.2, 0.49, 0.5, 0.8, 1])
    ranks = np.random.default_rng(0).permutation(1000).reshape(2, 500, 1)
    draws = noise(model, 500) | {"coupling": -0.3 * (ranks < 1000 * shares)}
    table = dfd.edges(model, draws)
    np.testing.assert_allclose(table["inclusion"], shares)
    np.testing.assert_allclose(table["bayes_factor"], [4 / 1999, 1, 4 * 49 / 51, 4, 16, 4 * 1999])
    assert table["selected"].tolist() == [False] * 3 + [True] * 3
    assert table["bayes_factor_capped"].tolist() == [True, *[False] * 4, True]
    assert (table["bayes_factor_mcse"] >= table["bayes_factor"]).iloc[[0, -1]].all()
    assert (table["inclusion_mcse"] > 0).all()
    both = dfd.summary(model, draws)
    assert list(both[both["selected"]].index) == [("coupling", pair) for pair in PAIRS[3:]]


def test_monte_carlo_errors_match_the_spread_of_repeated_runs():
    effect = dfd.spike_and_slab(400, name="beta")
    draws = switching(np.random.default_rng(0), (4, 500, 400), share=0.3, stay=0.8)
    table = dfd.summary(lsl.Model([effect]), {"beta": draws})
    assert table["inclusion_mcse"].mean() == pytest.approx(np.sqrt(0.21 * 9 / 2000), rel=0.08)
    assert table["bayes_factor_mcse"].mean() == pytest.approx(table["bayes_factor"].std(), rel=0.12)


def test_edges_of_a_sparse_graph_a_scalar_and_a_repulsion():
    draws = np.random.default_rng(0).normal([-2, 0], 0.1, (2, 50, 2))
    table = dfd.edges(network(dfd.Ising(edges=[(2, 0), (1, 3)])), {"coupling": draws})
    rows = table[["site_1", "site_2", "selected"]].to_numpy().tolist()
    assert rows == [["TP53", "FLT3", True], ["NPM1", "<b>x</b>", False]]
    table = dfd.edges(network(coupling=normal("shared")), {"shared": draws[..., 0]})
    np.testing.assert_allclose(table["mean"], np.full(6, draws[..., 0].mean()))
    model = network(dfd.CountMRF())
    table = dfd.edges(model.vars["y"], noise(model))
    assert list(table.index) == PAIRS
    np.testing.assert_allclose(table["mean"], noise(model)["repulsion"].mean((0, 1)), rtol=1e-5)


@pytest.mark.parametrize("shift", [0.0, 0.1])
def test_a_matrix_has_inclusion_probabilities_if_effects_switch_its_entries(shift):
    def matrix(beta):
        upper = jnp.zeros((4, 4)).at[np.triu_indices(4, 1)].set(2 * beta[::-1] + shift)
        return upper + upper.T

    model = network(coupling=lsl.Var.new_calc(matrix, dfd.spike_and_slab(6, name="beta"), name="J"))
    beta = switching(np.random.default_rng(0), (2, 50, 6), np.linspace(0, 1, 6), 0)
    table, shares = dfd.edges(model, {"beta": beta}), beta.mean((0, 1))[::-1]
    np.testing.assert_allclose(table["mean"], 2 * shares + shift, rtol=1e-5)
    assert ("inclusion" in table) == (shift == 0)
    if not shift:
        np.testing.assert_allclose(table["inclusion"], shares)


@pytest.mark.parametrize(
    ("draws", "options", "message"),
    [
        ({"other": np.ones((2, 9))}, {}, "from this model"),
        ({"coupling": np.ones((9, 6))}, {}, r"\(chain, draw\)"),
        ({"coupling": np.ones((2, 9, 6)), "field": np.ones((2, 8, 4))}, {}, "same two axes"),
        ({"coupling": np.ones((2, 9, 6))}, {"level": 95}, "between 0 and 1"),
        ({"coupling": np.ones((2, 9, 6))}, {"variables": ["copling"]}, "'coupling'"),
    ],
)
def test_bad_arguments(draws, options, message):
    with pytest.raises(ValueError, match=message):
        dfd.summary(network(), draws, **options)


@pytest.mark.parametrize(("coupling", "message"), [(None, "with couplings"), (0.5, "is fixed")])
def test_edges_need_drawn_couplings(coupling, message):
    model = network(coupling=coupling)
    with pytest.raises(ValueError, match=message):
        dfd.edges(model, noise(model))


def test_a_lone_chain_that_drifts_has_a_large_rhat():
    draws = np.random.default_rng(0).normal(size=(1, 201, 6))
    draws[..., 0] += np.linspace(0, 5, 201)
    rhat = dfd.summary(network(), {"coupling": draws})["rhat"].to_numpy()
    assert rhat[0] > 1.2 and rhat[1:].max() < 1.05
