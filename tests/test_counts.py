"""Full conditionals on counts, against plain sums in double precision."""

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
from exact import cmp_with_mean
from helpers import model_of, normal, run
from jax.scipy.special import gammaln, logsumexp
from scipy import special, stats

import liesel_dfd as dfd
from liesel_dfd._jax.interpolation import by_table

GRID = [
    (mean, dispersion)
    for mean in (1e-4, 0.9, 3.3, 30, 1e3, 1e5)
    for dispersion in (0, 1e-3, 0.02, 0.3, 1, 30)
    if mean < 1e5 or dispersion > 0
]


def losses(y, energy=dfd.CMP(), **inputs):  # noqa: B008
    return dfd.pointwise_loss(model_of(y, dfd.Pseudolikelihood(energy, **inputs)))


@pytest.fixture(scope="module")
def grid():
    """For each mean and dispersion: the log rate, and three counts with their log-probabilities."""
    rows = []
    for mean, dispersion in GRID:
        counts, log_p, log_rate = cmp_with_mean(mean, dispersion)
        for i in np.searchsorted(np.cumsum(np.exp(log_p)), [0.01, 0.5, 0.99]):
            rows.append((counts[i], log_p[i], np.log(mean), log_rate, dispersion))
    return dict(
        zip(["y", "log_p", "log_mean", "log_rate", "dispersion"], np.transpose(rows), strict=True)
    )


@pytest.mark.parametrize("place", ["log_mean", "log_rate"])
def test_cmp_is_exact_at_every_size_and_dispersion(place, grid):
    found = losses(grid["y"], dispersion=grid["dispersion"], **{place: grid[place]})
    # What rounding the inputs to float32 does to a count 2.3 sd from its mean.
    rounding = 3e-6 * np.sqrt(np.exp(grid["log_mean"]) * grid["dispersion"])
    assert np.all(np.abs(found + grid["log_p"]) < 2e-5 + rounding)


def test_a_plain_log_q_is_exact_too(grid):
    y, log_p, _, log_rate, dispersion = (v[grid["y"] < 3000] for v in grid.values())
    inputs = {"a": log_rate, "b": dispersion}
    found = losses(
        y,
        lambda y, a, b: a * y - b * gammaln(y + 1.0),
        space=dfd.Counts(),
        per_row=inputs,
        **inputs,
    )
    assert np.all(np.abs(found + log_p) < 1e-4 + 2e-6 * y * dispersion)


@pytest.mark.parametrize(
    ("place", "centre", "dispersion"),
    [("log_mean", 1.5, 0.03), ("log_mean", 1.0, 30.0), ("log_rate", 1.0, 0.9)],
)
@pytest.mark.slow
def test_many_rows_have_the_value_and_slopes_of_their_parts(place, centre, dispersion):
    """Many rows are interpolated, unless the distribution is so tight that it has steps."""
    rng = np.random.default_rng(0)
    x = rng.normal(centre, 0.6, 300).astype(np.float32)
    y = np.round(np.exp(x) * rng.uniform(0.8, 1.2, 300))

    def derivatives(rows):
        shifted = lsl.Var.new_calc(lambda shift: x[rows] + shift, normal("shift"))
        inputs = {place: shifted, "dispersion": lsl.Var.new_param(dispersion, name="dispersion")}
        model = model_of(y[rows], dfd.Pseudolikelihood(dfd.CMP(), temperature=1.0, **inputs))
        both = jax.value_and_grad(lambda at: model.update_state(at)["_model_log_lik"].value)
        return np.array(jax.tree.leaves(jax.jit(both)({"shift": 0.0, "dispersion": dispersion})))

    parts = derivatives(slice(150)) + derivatives(slice(150, None))
    np.testing.assert_allclose(derivatives(slice(None)), parts, rtol=2e-5, atol=5e-3)


def test_a_column_that_no_table_fits_is_worked_out_by_itself():
    def wave(x, frequency, _):
        return jnp.sin(frequency * x)[None]

    x = np.random.default_rng(0).uniform(0, 1, (4, 300)).astype(np.float32)
    frequency = np.float32([[1], [90], [2], [70]])
    values, interpolated = jax.jit(lambda *both: by_table(wave, *both))(x, frequency)
    np.testing.assert_array_equal(interpolated, frequency < 10)
    np.testing.assert_allclose(values[0], np.sin(frequency * x), atol=2e-5)


def test_a_table_has_the_second_derivatives_of_its_function():
    x = np.random.default_rng(0).uniform(0, 1, (1, 300)).astype(np.float32)

    def total(at):
        values, _ = by_table(lambda x, by, _: jnp.exp(by * x)[None], at[0] * x, at[1, None, None])
        return values.sum()

    a, b = 0.7, 1.5
    first, second = (np.sum(x**k * np.exp(a * b * x)) for k in (1, 2))
    expected = second * np.outer([b, a], [b, a]) + first * (1 - np.eye(2))
    found = jax.jit(jax.jacrev(jax.grad(total)))(np.float32([a, b]))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def poisson_mixture(y, rates):
    return logsumexp(y * jnp.log(rates) - rates) - gammaln(y + 1.0)


@pytest.mark.parametrize(
    ("log_q", "inputs", "y", "distribution"),
    [
        (lambda y, a: -a * jnp.log1p(y), {"a": 1.6}, [0, 5, 4000], stats.zipf(1.6, loc=-1).logpmf),
        (
            poisson_mixture,
            {"rates": np.array([2.2, 3000.0])},
            [0, 3, 2950],
            lambda y: special.logsumexp(stats.poisson([[2.2], [3000]]).logpmf(y), 0, 0.5),
        ),
        (
            lambda y, a: jnp.where(y > 0, a * y, -1e6),
            {"a": -0.01},
            [1, 40, 700],
            stats.geom(-np.expm1(-0.01)).logpmf,
        ),
    ],
    ids=["power tail", "distant modes", "no zeros"],
)
@pytest.mark.slow
def test_other_shapes(log_q, inputs, y, distribution):
    found = losses(np.array(y), log_q, space=dfd.Counts(), **inputs)
    np.testing.assert_allclose(found, -distribution(y), atol=3e-3)


@pytest.mark.parametrize(
    ("log_q", "message"),
    [
        (lambda y, a: a * y, "no normaliser"),
        (lambda y, a: -jnp.log1p(y) * (1 + a), "cannot be taken exactly"),
        (lambda y, a: 2.0 * (y % 10 == 0) - a * y / 100, "cannot be taken exactly"),
    ],
    ids=["rising", "too long a tail", "heaped"],
)
@pytest.mark.slow
def test_a_sum_that_would_be_wrong_is_refused(log_q, message):
    with pytest.raises(ValueError, match=message):
        losses(np.array([3, 500]), log_q, space=dfd.Counts(), per_row="a", a=np.full(2, 0.1))


@pytest.mark.slow
def test_a_chain_that_meets_an_inexact_sum_reports_it():
    power = lsl.Var.new_param(2.0, name="power")
    power.inference = gs.MCMCSpec(gs.RWKernel)
    node = dfd.Pseudolikelihood(
        lambda y, power: -power * jnp.log1p(y), space=dfd.Counts(), temperature=1.0, power=power
    )
    results = run(model_of(np.array([0, 3, 900, 40]), node), adaptation=100, posterior=100)
    assert gs.Summary(results, which=["mean"]).error_df()["count"].sum() > 10


@pytest.mark.slow
def test_zero_inflation():
    y, extra = np.array([0, 0, 2, 7]), np.array([0.3, 0.0, 0.3, 0.9])
    counts, log_p, _ = cmp_with_mean(4.0, 0.5)
    chances = extra[:, None] * (counts == 0) + (1 - extra[:, None]) * np.exp(log_p)
    inputs = {"log_mean": np.log(4.0), "dispersion": 0.5, "zero_inflation": extra}
    own = chances[range(4), y]
    np.testing.assert_allclose(losses(y, **inputs), -np.log(own), rtol=1e-5)
    near = np.log1p(chances[range(4), y + 1] / own) + (y > 0) * np.log1p(
        chances[range(4), y - 1] / own
    )
    model = model_of(y, dfd.LogisticRatio(dfd.CMP(), **inputs))
    np.testing.assert_allclose(dfd.pointwise_loss(model), near, rtol=1e-4)
    zeros = np.mean(dfd.simulate(model, seed=1, draws=3000) == 0, axis=0)
    np.testing.assert_allclose(zeros, chances[:, 0], atol=0.025)


def test_draws_follow_the_distribution_at_every_size_and_dispersion():
    mean, dispersion = np.transpose(GRID)
    node = dfd.Pseudolikelihood(dfd.CMP(), log_mean=np.log(mean), dispersion=dispersion)
    draws = dfd.simulate(model_of(np.round(mean), node), seed=1, draws=2000)
    rng = np.random.default_rng(0)
    for case, y in zip(GRID, draws.T, strict=True):
        counts, log_p, _ = cmp_with_mean(*case)
        index = y - int(counts[0])
        uniform = np.cumsum(np.exp(log_p))[index] - rng.random(len(y)) * np.exp(log_p)[index]
        assert stats.kstest(uniform, "uniform").pvalue > 1e-4, case
