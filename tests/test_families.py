"""What is particular to each family. `test_losses.py` holds all of them to their definitions."""

import itertools

import jax
import liesel.model as lsl
import numpy as np
import pytest
from cases import CASES, grid
from helpers import model_of
from scipy import special, stats

import liesel_dfd as dfd


def summed_loss(family, y, kind=dfd.Pseudolikelihood, **inputs):
    return -float(model_of(y, kind(family, temperature=1.0, **inputs)).log_lik)


def symmetric(vector, sites, pairs=None):
    matrix = np.zeros((sites, sites))
    matrix[np.triu_indices(sites, 1) if pairs is None else tuple(pairs.T)] = vector
    return matrix + matrix.T


@pytest.mark.parametrize("name", ["ising", "ordinal_mrf", "potts", "count_mrf"])
def test_a_matrix_is_read_like_its_upper_triangle(name):
    case, rng = CASES[name], np.random.default_rng(0)
    inputs, key, sites = case.inputs(rng), case.energy.coupling_name, case.shape[0]
    y, matrix = case.draw(rng, inputs, 20), symmetric(inputs[key], sites) + 9 * np.eye(sites)
    as_vector = summed_loss(case.energy, y, dfd.DFD, **inputs)
    as_matrix = summed_loss(case.energy, y, dfd.DFD, **inputs | {key: matrix})
    assert as_matrix == pytest.approx(as_vector, rel=1e-5)
    with pytest.raises(ValueError, match="must be symmetric"):
        summed_loss(case.energy, y, dfd.DFD, **inputs | {key: np.triu(matrix)})


def test_fixed_inputs_are_checked_again_when_they_change():
    sizes = lsl.Var.new_value([5, 5], name="sizes")
    node = dfd.DFD(dfd.NoncentralHypergeometric(), temperature=1.0, log_odds=0.0, sizes=sizes)
    model = model_of(np.array([[1, 4]]), node)
    with pytest.raises(ValueError, match="4 cases in group 1"):
        model.vars["sizes"].value = [5, 3]


@pytest.mark.slow
def test_a_large_sparse_graph():
    sites, rng = 450, np.random.default_rng(1)
    edges = rng.permuted(np.stack([np.arange(sites - 1), np.arange(1, sites)], 1), axis=1)
    field, coupling = rng.normal(size=sites), rng.normal(size=len(edges))
    y, family = rng.integers(0, 2, (30, sites)), dfd.Ising(edges=edges)
    log_odds = field + y @ symmetric(coupling, sites, edges)
    expected = np.logaddexp(0, (1 - 2 * y) * log_odds).sum()
    assert summed_loss(family, y, field=field, coupling=coupling) == pytest.approx(expected, 1e-5)

    # Without a field, the agreements along a chain of labels are independent.
    model = model_of(y, dfd.DFD(dfd.Potts(3, edges=edges), field=np.zeros(3), coupling=1.0))
    drawn = dfd.simulate(model, seed=1, draws=2)
    agreement = np.mean(drawn[..., 1:] == drawn[..., :-1])
    assert agreement == pytest.approx(np.e / (np.e + 2), abs=0.012)


@pytest.mark.parametrize(
    "edges", [[(0, 0)], [(0, 1), (1, 0)], [(-1, 0)], [(0, 3)], [(0.0, 1.0)], np.eye(3, dtype=int)]
)
def test_bad_edges(edges):
    with pytest.raises(ValueError, match="`edges`"):
        summed_loss(dfd.Ising(edges=edges), np.eye(3), field=0.0, coupling=0.0)


@pytest.mark.parametrize("name", ["ising", "sparse_ising"])
def test_spins_describe_the_same_distribution(name):
    case = CASES[name]
    inputs, family = case.inputs(np.random.default_rng(2)), case.energy
    field, coupling = family.to_spins(inputs["field"].tolist(), inputs["coupling"].tolist())
    on_spins = [case.log_q(2 * y - 1, field, coupling) for y in case.states()]
    np.testing.assert_allclose(special.softmax(on_spins), case.chances(inputs))
    back = family.from_spins(np.stack([field] * 2), np.stack([coupling] * 2))
    for values, original in zip(back, inputs.values(), strict=True):
        np.testing.assert_allclose(values[1], original)


@pytest.mark.parametrize("loss", [dfd.DFD, dfd.LogisticRatio, dfd.Pseudolikelihood])
@pytest.mark.slow
def test_relabelling_does_not_change_a_potts_fit(loss):
    rng, renamed = np.random.default_rng(3), np.array([2, 0, 1, 3])
    y = rng.choice(4, (800, 3), p=[0.2, 0.2, 0.25, 0.35])
    y[:200, 1] = y[:200, 0]
    first, second = (
        dfd.minimize(lsl.Model([dfd.response(dfd.Potts(4), codes, loss=loss)])).position
        for codes in (y, renamed[y])
    )
    assert first["coupling"][0] > 0.5
    np.testing.assert_allclose(first["coupling"], second["coupling"], atol=2e-3)
    contrasts = np.diff(second["field"][:, renamed])
    np.testing.assert_allclose(np.diff(first["field"]), contrasts, atol=2e-3)


def test_hypergeometric_probabilities():
    family, first = dfd.NoncentralHypergeometric(), np.arange(11)
    node = dfd.Pseudolikelihood(family, log_odds=np.log(2.5), sizes=[10, 15])
    chances = np.exp(-dfd.pointwise_loss(model_of(np.stack([first, 12 - first], 1), node)))
    np.testing.assert_allclose(chances, stats.nchypergeom_fisher(25, 10, 12, 2.5).pmf(first), 1e-4)

    sizes, odds = np.array([8, 10, 12]), np.array([1, 2, 0.5])
    states = np.array([s for s in itertools.product(*map(range, sizes + 1)) if sum(s) == 10])
    log_odds = np.log(odds[:-1] / odds[-1])
    log_q = jax.jit(jax.vmap(lambda y: family.log_q(y, log_odds, sizes)))(states)
    # Independent binomials with these odds, given their total.
    expected = special.softmax(stats.binom.logpmf(states, sizes, odds / (1 + odds)).sum(1))
    np.testing.assert_allclose(special.softmax(log_q), expected, rtol=1e-4)


@pytest.mark.slow
def test_binary_rows_with_a_fixed_number_of_ones():
    node = dfd.DFD(dfd.NoncentralHypergeometric(), log_odds=np.log([4.0, 2.0]), sizes=1)
    y = dfd.simulate(model_of(np.array([[1, 0, 0], [0, 1, 1]]), node), seed=1, draws=1500)
    np.testing.assert_allclose(y.mean(0), [[4 / 7, 2 / 7, 1 / 7], [6 / 7, 5 / 7, 3 / 7]], atol=0.04)


@pytest.mark.parametrize(("labels", "periodic"), [(2, False), (2, True), (3, True)])
def test_masked_cells_may_hold_anything(labels, periodic):
    rng = np.random.default_rng(4)
    image, mask = rng.integers(0, labels, (4, 5)), rng.random((4, 5)) < 0.3
    field = rng.normal(size=(4, 5, labels))

    def log_q(y):
        return grid(y, lambda i, j, v: field[i, j, v], 0.6, periodic, mask)

    expected = 0.0
    for cell in np.flatnonzero(~mask):
        at_cell = np.arange(20).reshape(4, 5) == cell
        others = [log_q(np.where(at_cell, label, image)) for label in range(labels)]
        expected += special.logsumexp(others) - log_q(image)
    family = dfd.Lattice(labels, periodic=periodic, mask=mask)
    given = np.diff(field)[..., 0] if labels == 2 else field
    for filler in (np.nan, -99):
        y = np.where(mask, filler, image)[None]
        assert summed_loss(family, y, field=given, coupling=0.6) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("mask", [np.ones((2, 2), bool), np.eye(2), np.eye(3, dtype=bool)])
def test_bad_masks(mask):
    with pytest.raises(ValueError, match="`mask`"):
        summed_loss(dfd.Lattice(mask=mask), np.zeros((1, 2, 2)), coupling=0.0)


def test_a_rate_that_could_run_over_rows_or_columns_is_refused():
    with pytest.raises(ValueError, match="rows or the sites"):
        summed_loss(dfd.CMP(), np.eye(3), dfd.DFD, log_rate=np.zeros(3), dispersion=1.0)


def test_an_exponential_family_fits_like_the_binomial():
    y = stats.binom(6, 0.3).rvs(200, random_state=5)
    family = dfd.ExponentialFamily(
        lambda y: y, base=lambda y: -jax.lax.lgamma(y + 1.0) - jax.lax.lgamma(7.0 - y)
    )
    model = lsl.Model([dfd.response(family, y, space=dfd.Ordinal(7))])
    expected = special.logit(y.mean() / 6)
    assert dfd.minimize(model).position["natural"] == pytest.approx([expected], abs=1e-3)


class Binomial(dfd.Family):
    space = dfd.Ordinal(6)

    def accepts(self, site_shape):
        return {"logit": dfd.Accepts([()], each_row=[()])}

    def log_q(self, y, logit):
        return y * logit - jax.lax.lgamma(y + 1.0) - jax.lax.lgamma(6.0 - y)


def test_a_users_family_works_with_response():
    arm = np.arange(200) % 2
    y = np.random.default_rng(0).binomial(5, 0.3 + 0.4 * arm)
    model = lsl.Model([dfd.response(Binomial(), y, covariates={"arm": arm})])
    found, logits = dfd.minimize(model).position, special.logit(np.bincount(arm, y) / 500)
    assert [found["intercept"], *found["slopes"]] == pytest.approx(
        [logits[0], *np.diff(logits)], abs=1e-3
    )
    assert dfd.simulate(model, found, seed=1).mean() == pytest.approx(y.mean(), abs=0.03)
