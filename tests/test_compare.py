"""`cross_validate`: closed forms, priors that decide a comparison, and no leak between folds."""

import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import ising_rows, model_of
from scipy import special, stats

import liesel_dfd as dfd
from liesel_dfd._fit.folds import _Training

COIN = np.repeat([[1], [0]], [8, 12], axis=0)


def ising(y, **options):
    return lsl.Model([dfd.response(dfd.Ising(), y, **options)])


@pytest.mark.slow
def test_leave_one_out_without_a_prior_has_its_closed_form():
    y = COIN[::2]
    coin = dfd.response(dfd.Ising(), y, field=lsl.Var.new_param(np.zeros(1), name="field"))
    table = dfd.cross_validate({"coin": coin}, folds=10)
    assert coin.model is None
    losses = -np.log(np.where(y[:, 0], 3, 5) / 9)
    assert table.held_out_loss["coin"] == pytest.approx(losses.mean(), rel=1e-3)
    assert table.std_error["coin"] == pytest.approx(losses.std(ddof=1) / np.sqrt(10), rel=0.02)


@pytest.mark.parametrize(
    ("prior", "log_density"),
    [
        ((tfd.Normal, 2.0, 0.5), stats.norm(2, 0.5).logpdf),
        pytest.param((tfd.Uniform, 1.0, 4.0), stats.uniform(1, 3).logpdf, marks=pytest.mark.slow),
    ],
    ids=["informative", "bounded"],
)
def test_the_held_out_loss_is_that_of_the_posterior_predictive(prior, log_density):
    field = lsl.Var.new_param(np.full(1, 2.0), lsl.Dist(*prior), name="field")
    model = ising(COIN, field=field, temperature=1.0)
    state = model.log_prob
    found = dfd.cross_validate({"coin": model}, folds=2, seed=3).held_out_loss["coin"]
    fold, grid = np.random.default_rng(3).permutation(20) % 2, np.linspace(-3, 6, 2000)
    losses = []
    for k in (0, 1):
        seen, chance = COIN[fold != k].sum(), special.expit(grid)
        posterior = special.softmax(log_density(grid) + stats.binom.logpmf(seen, 10, chance))
        losses += [-stats.bernoulli.logpmf(COIN[fold == k], posterior @ chance)]
    assert found == pytest.approx(np.mean(losses), abs=0.03)
    assert model.log_prob == state and field.inference is None


def test_a_fold_sees_its_own_rows_of_the_data_and_of_each_input():
    x = np.linspace(-1, 1, 20)
    slope = lsl.Var.new_param(1.0, name="slope")
    inputs = {"rate": lsl.Var.new_calc(lambda b: b * x, slope), "temperature": 1.0}
    node = dfd.Pseudolikelihood(
        lambda y, rate: rate * y.sum(), space=dfd.Binary(), per_row="rate", **inputs
    )
    model, rows = model_of(COIN, node), np.array([0, 3, 11, 19])
    training = _Training(node)
    training.leave_out(1 - np.isin(np.arange(training.whole.count), rows))
    assert training.model.log_lik == pytest.approx(-dfd.pointwise_loss(model)[rows].sum(), 1e-5)


@pytest.mark.parametrize("prior", [dfd.spike_and_slab, dfd.horseshoe])
@pytest.mark.slow
def test_a_sparse_network_with_one_edge_beats_independence_and_the_dense_one(prior):
    y = ising_rows(np.random.default_rng(0), np.full(12, -0.7), 2.0 * np.eye(66)[0], 200)
    models = {"free": ising(y, coupling=None), "sparse": ising(y, coupling=prior), "net": ising(y)}
    assert list(dfd.cross_validate(models, folds=3).index) == ["sparse", "free", "net"]


@pytest.mark.slow
def test_a_real_random_intercept_beats_pooling():
    rng, group = np.random.default_rng(1), np.repeat(np.arange(60), 4)
    y = rng.poisson(np.exp(1 + rng.normal(0, 0.5, 60)[group]))
    models = {
        name: lsl.Model([dfd.response(dfd.CMP(), y, **options)])
        for name, options in {"pooled": {}, "mixed": {"random_intercept": group}}.items()
    }
    table = dfd.cross_validate(models, folds=4)
    assert table.difference["pooled"] > 2 * table.difference_std_error["pooled"] > 0


@pytest.mark.slow
def test_the_true_structure_wins_under_the_dfd():
    y = ising_rows(np.random.default_rng(0), np.full(4, -0.5), [1, 0, 0, 1, 0, -1], 1500)
    priors = {"free": None, "net": lsl.Dist(tfd.Normal, 0.0, 10.0)}
    models = {name: ising(y, coupling=prior, loss=dfd.DFD) for name, prior in priors.items()}
    dfd.calibrate(models["net"])
    dfd.attach_nuts(models["net"])
    table = dfd.cross_validate(models, folds=3)
    assert table.index[0] == "net" and "DFD" in table.columns.name
    assert table.difference["free"] > 3 * table.difference_std_error["free"]
    fold, losses = np.random.default_rng(0).permutation(1500) % 3, []
    for k in range(3):
        position = dfd.minimize(ising(y[fold != k], loss=dfd.DFD)).position
        losses += [dfd.pointwise_loss(models["net"], position)[fold == k]]
    assert table.held_out_loss["net"] == pytest.approx(np.mean(losses), abs=0.05)


def test_losses_on_different_scales_are_refused():
    y = np.random.default_rng(0).binomial(1, 0.5, (30, 2))
    with pytest.raises(ValueError, match="different scales"):
        dfd.cross_validate({"a": ising(y), "b": ising(y, loss=dfd.DFD)})
    with pytest.raises(ValueError, match="different data"):
        dfd.cross_validate({"a": ising(y), "b": ising(1 - y)})
