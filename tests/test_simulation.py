"""Simulation against enumeration and closed forms, through every entry point."""

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from cases import CASES
from helpers import model_of, normal, slow_except
from jax.scipy.special import gammaln
from scipy import special, stats

import liesel_dfd as dfd
from liesel_dfd._core import simulator

ALWAYS_GIBBS = ["counts", "count_mrf", "fixed_total", "fixed_ones", "hypergeometric"]
LISTED = [name for name in CASES if name not in ALWAYS_GIBBS]


@pytest.fixture
def by_gibbs(monkeypatch):
    monkeypatch.setattr(simulator, "_MAX_LISTED_CELLS", 0)


def assert_follows(y, case, inputs):
    states, expected = case.states(), case.chances(inputs) * len(y)
    index = {tuple(state.ravel()): i for i, state in enumerate(states)}
    seen = np.bincount([index[tuple(row.ravel())] for row in y], minlength=len(states))
    common = expected >= 5
    seen, expected = (np.append(v[common], v[~common].sum()) for v in (seen, expected))
    statistic = np.sum((seen - expected) ** 2 / np.maximum(expected, 2))
    assert stats.chi2.sf(statistic, common.sum()) > 1e-4


def model_at(case, inputs, rows=1, **options):
    y = np.repeat(case.states()[:1], rows, axis=0)
    return model_of(y, case.node(dfd.LogisticRatio, inputs, **options))


def check_case(case):
    inputs = case.inputs(np.random.default_rng(5))
    y = dfd.simulate(model_at(case, inputs), seed=1, draws=1, rows=4000)
    assert_follows(y[0], case, inputs)


@pytest.mark.parametrize("name", slow_except(LISTED, "ising", "ordinal_mrf", "cmp"))
def test_listed_draws_match_enumeration(name):
    check_case(CASES[name])


@pytest.mark.parametrize("name", slow_except(CASES, "ising", "masked_labels", "count_mrf"))
def test_gibbs_draws_match_enumeration(name, by_gibbs):
    check_case(CASES[name])


@pytest.mark.parametrize(("sites", "gibbs"), [(13, False), (19, False), (19, True)])
def test_larger_ising_networks_match_enumeration(sites, gibbs):
    rng = np.random.default_rng(sites)
    field, coupling = rng.normal(size=sites), rng.normal(0, 0.5, sites * (sites - 1) // 2)
    matrix = np.zeros((sites, sites))
    matrix[np.triu_indices(sites, 1)] = coupling
    states = (np.arange(2**sites)[:, None] >> np.arange(sites) & 1).astype(np.float32)
    chances = special.softmax(states @ field + np.sum(states @ matrix * states, axis=1))
    model = model_of(states[:1], dfd.LogisticRatio(dfd.Ising(), field=field, coupling=coupling))
    rows = 500 if gibbs else 20_000
    y = dfd.simulate(model, seed=1, draws=20_000 // rows, rows=rows).reshape(-1, sites)
    expected = states.T * chances @ states * len(y)
    assert stats.binom.cdf(y.T @ y, len(y), expected / len(y)).min() > 1e-5
    assert stats.binom.sf(y.T @ y - 1, len(y), expected / len(y)).min() > 1e-5
    common = np.argsort(-chances)[:50]
    seen = np.bincount(y @ 2 ** np.arange(sites), minlength=len(states))[common]
    expected = len(y) * chances[common]
    assert stats.chi2.sf(np.sum((seen - expected) ** 2 / expected), len(common)) > 1e-4


def test_a_strongly_coupled_model(by_gibbs):
    case, inputs = CASES["ising"], {"field": np.full(4, -4.3), "coupling": np.full(6, 3.0)}
    assert case.chances(inputs)[[0, -1]].sum() > 0.95
    y = dfd.simulate(model_at(case, inputs), seed=1, draws=1, rows=2000)
    assert_follows(y[0], case, inputs)


@pytest.mark.slow
def test_modes_that_chains_cannot_leave_are_refused(by_gibbs):
    model = model_at(CASES["ising"], {"field": -30.0, "coupling": 20.0})
    with pytest.raises(dfd.SimulationError, match="had not met"):
        dfd.simulate(model, seed=1, draws=1)
    assert not dfd.simulate(model, seed=1, draws=2, sweeps=5).any()


@pytest.mark.parametrize(
    ("name", "gibbs"),
    [("ordinal_mrf", False), ("potts", True), ("cmp", False), ("hypergeometric", True)],
)
@pytest.mark.slow
def test_inputs_for_each_row(name, gibbs, request):
    if gibbs:
        request.getfixturevalue("by_gibbs")
    case, rng = CASES[name], np.random.default_rng(6)
    pair = [case.inputs(rng)]
    pair.append(pair[0] | {case.per_row: case.inputs(rng)[case.per_row]})
    by_row = np.stack([inputs[case.per_row] for inputs in pair] * 1500)
    y = dfd.simulate(model_at(case, pair[0] | {case.per_row: by_row}, 3000), seed=2, draws=1)[0]
    for start, inputs in enumerate(pair):
        assert_follows(y[start::2], case, inputs)


def counts_model(y=(0, 3, 1)):
    return lsl.Model([dfd.response(dfd.CMP(), list(y))])


@pytest.mark.parametrize("observed", [(0, 3, 1), (499_000, 500_700)])
@pytest.mark.slow
def test_huge_counts_wherever_the_data_lie(observed):
    poisson = {"log_rate": np.log(5e5), "dispersion": 1.0}
    y = dfd.simulate(counts_model(observed), poisson, seed=1, draws=1, rows=2000)[0]
    assert stats.kstest(y, stats.norm(5e5, np.sqrt(5e5)).cdf).pvalue > 1e-3
    assert np.abs(y - 5e5).max() < 5 * np.sqrt(5e5)


@pytest.mark.slow
def test_huge_table_margins():
    sizes = np.array([2_500_000, 2_000_000])
    node = dfd.LogisticRatio(dfd.NoncentralHypergeometric(), log_odds=0.1, sizes=sizes)
    y = dfd.simulate(model_of(np.array([[800, 1_500_000]]), node), seed=1, draws=1, rows=1000)[0]
    values = np.arange(1_500_801)
    log_q = stats.binom.logpmf(values, sizes[0], special.expit(0.1))
    log_q += stats.binom.logpmf(1_500_800 - values, sizes[1], 0.5)
    cdf = np.cumsum(special.softmax(log_q))
    assert np.all(y.sum(1) == 1_500_800)
    assert stats.kstest(y[:, 0], lambda x: cdf[x.astype(int)]).pvalue > 1e-3


def test_a_geometric_tail():
    geometric = {"log_rate": np.log(0.99), "dispersion": 0.0}
    y = dfd.simulate(counts_model(), geometric, seed=1, draws=1, rows=3000)[0]
    assert stats.kstest(y + 1, stats.geom(0.01).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("log_rate", "dispersion"), [(0.1, 0.0), (-1.0, -0.1), (1.0, 0.01), (np.nan, 1.0)]
)
def test_counts_without_a_normaliser_are_refused(log_rate, dispersion):
    values = {"log_rate": log_rate, "dispersion": dispersion}
    with pytest.raises(dfd.SimulationError, match="no normaliser"):
        dfd.simulate(counts_model(), values, seed=1, draws=1)


def attracting(y, strength):
    return strength * y[0] * y[1] - gammaln(y + 1.0).sum()


@pytest.mark.slow
def test_attracting_counts_are_refused():
    for node in (
        dfd.DFD(dfd.CountMRF(), field=0.0, repulsion=-0.01),
        dfd.DFD(attracting, space=dfd.Counts(), strength=0.01),
    ):
        with pytest.raises(dfd.SimulationError, match="no normaliser"):
            dfd.simulate(model_of(np.array([[0, 1]]), node), seed=1, draws=1)


@pytest.mark.slow
def test_a_tail_that_underflows_has_a_normaliser():
    node = dfd.DFD(lambda y, a: a * y - jnp.exp(y), space=dfd.Counts(), a=2.0)
    y = dfd.simulate(model_of(np.array([0, 1]), node), seed=1, draws=1, rows=4000)
    values = np.arange(9)
    mean = values @ special.softmax(2 * values - np.exp(values))
    assert y.mean() == pytest.approx(mean, abs=0.04)


def coins():
    field = lsl.Var.new_param(np.zeros(1), lsl.Dist(tfd.Normal, 1.0, 2.0), name="field")
    return model_of(np.zeros((200, 1), int), dfd.Pseudolikelihood(dfd.Ising(), field=field))


def test_the_prior_predictive():
    model = coins()
    shares = dfd.simulate(model, seed=1, draws=400).mean((1, 2))
    quartiles = special.expit(stats.norm(1, 2).ppf([0.25, 0.5, 0.75]))
    np.testing.assert_allclose(np.quantile(shares, [0.25, 0.5, 0.75]), quartiles, atol=0.08)
    assert not model.vars["y"].value.any()


def test_the_posterior_predictive_spreads_over_the_draws():
    model, draws = coins(), {"field": np.repeat([-20.0, 20.0], 50).reshape(2, 50, 1)}
    shares = dfd.simulate(model, draws, seed=1, draws=4).mean((1, 2))
    assert shares.tolist() == [0, 0, 1, 1]


def test_seeds():
    model = coins()
    first, again, other = (
        dfd.simulate(model, {"field": [0.0]}, seed=seed, draws=2)
        for seed in (1, jax.random.PRNGKey(1), 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not np.array_equal(*first)


def test_given_values_are_neither_rounded_nor_ignored():
    dispersion = lsl.Var.new_value(1, name="dispersion")
    node = dfd.DFD(dfd.CMP(), log_rate=normal("log_rate"), dispersion=dispersion)
    model = model_of(np.array([0, 1]), node)
    y = dfd.simulate(model, {"dispersion": 0.5}, seed=1, draws=1, rows=4000)
    values = np.arange(60)
    mean = values @ special.softmax(-0.5 * special.gammaln(values + 1))
    assert y.mean() == pytest.approx(mean, abs=0.1)
    with pytest.raises(ValueError, match="lograte"):
        dfd.simulate(model, {"dispersion": 0.5, "lograte": 2.0}, seed=1)


def test_new_covariates():
    old = pd.DataFrame({"dose": [0.0, 1.0, 2.0, 4.0], "arm": list("abab")})
    y = dfd.response(dfd.CMP(), [1, 0, 2, 5], covariates=old, offset=np.zeros(4))
    model, values = lsl.Model([y]), {"intercept": 0.5, "slopes": [0.3, -1.0], "dispersion": 1.0}
    new = {"covariates": pd.DataFrame({"arm": ["b", "b"], "dose": [1, 8]}), "offset": [0, 0.5]}
    means = dfd.simulate(model, values, seed=1, draws=3000, newdata=new).mean(0)
    np.testing.assert_allclose(means, np.exp([-0.2, 2.4]), rtol=0.06)
    for newdata, message in [
        ({"covariates": new["covariates"]}, "offsets too"),
        (new | {"covariates": new["covariates"].assign(arm="c")}, "not seen"),
        (new | {"covariates": new["covariates"][["arm"]]}, "dose"),
        ({"dose": [1.0]}, "also needs"),
        ({"doses": [1.0]}, "depends on"),
    ]:
        with pytest.raises(ValueError, match=message):
            dfd.simulate(model, values, seed=1, newdata=newdata)


@pytest.mark.parametrize("temperature", slow_except([None, 1.0], 1.0))
@pytest.mark.slow
def test_liesels_own_sampling(temperature):
    field = normal("field", 2, scale=1e3)
    node = dfd.DFD(dfd.Ising(), temperature=temperature, field=field, coupling=0.1)
    model, key = model_of(np.zeros((5, 2), int), node), jax.random.key(1)

    def assert_follows_the_field(y, field):
        expected = np.broadcast_to(np.asarray(field)[..., None, :] > 0, y.shape)
        np.testing.assert_array_equal(y, expected)

    drawn = model.sample((6,), key)
    assert drawn["y"].shape == (6, 5, 2)
    assert_follows_the_field(drawn["y"], drawn["field"])
    posterior = {"field": drawn["field"].reshape(2, 3, 2)}
    y = model.vars["y"].sample((), key, posterior, newdata={"y": np.zeros((7, 2), int)})["y"]
    assert y.shape == (2, 3, 7, 2)
    assert_follows_the_field(y, posterior["field"])
    model.simulate(key)
    assert_follows_the_field(model.vars["y"].value, field.value)


@pytest.mark.slow
def test_liesels_own_sampling_of_counts():
    model, key = counts_model([1] * 999 + [2]), jax.random.key(1)
    poisson = {"log_rate": np.full((1, 2), np.log(40.0)), "dispersion": np.ones((1, 2))}
    y = model.sample((), key, poisson)["y"]
    assert (y.mean(), y.var()) == pytest.approx((40, 40), rel=0.1)
    model.vars["dispersion"].value = -1.0
    with pytest.raises(Exception, match="no normaliser"):
        jax.block_until_ready(model.sample((1,), key, fixed=["log_rate", "dispersion"]))


@pytest.mark.slow
def test_liesels_own_sampling_with_new_covariates():
    rng = np.random.default_rng(7)
    y = dfd.response(dfd.Ising(), rng.integers(0, 2, (50, 2)), covariates=rng.normal(size=50))
    model = lsl.Model([y])
    assert model.sample((3,), jax.random.key(1), fixed=["y"])["slopes"].shape == (3, 1, 2)
    dfd.calibrate(model)
    posterior = {"slopes": np.float32([50, -50]).reshape(1, 1, 1, 2)}
    newdata = {"y": np.zeros((3, 2), int), "covariates": np.float32([[1], [-1], [1]])}
    drawn = model.sample((), jax.random.key(1), posterior, ["intercept", "coupling"], newdata)
    assert drawn["y"][0, 0].tolist() == [[1, 0], [0, 1], [1, 0]]


def test_a_quadratic_log_q_gives_single_sites_the_ratios_of_its_values():
    rng = np.random.default_rng(0)
    inputs = {"a": rng.normal(size=4), "b": rng.normal(size=(4, 4))}
    y, shift, blocks = rng.integers(0, 5, (4, 6)), rng.integers(-2, 3, (3, 2, 6)), np.array([3, 1])

    def log_q(y, a, b):
        return a @ y + y @ b @ y

    energy = dfd.DFD(log_q, space=dfd.Counts()).energy
    layout = energy.layout((6, 4), False, inputs, frozenset())
    found = jax.jit(lambda y: energy.log_ratios(y, shift, blocks, inputs, layout))(1.0 * y)
    for move, block, row in np.ndindex(shift.shape):
        moved = y[:, row] + shift[move, block, row] * np.eye(4)[blocks[block]]
        expected = log_q(moved, **inputs) - log_q(y[:, row], **inputs)
        assert found[move, block, row] == pytest.approx(expected, abs=1e-4)
