"""Priors onto whose support TFP has no usable bijector: mixtures, and infinite bounds."""

import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.bijectors as tfb
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import fit, model_of
from scipy import optimize, stats

import liesel_dfd as dfd

INF, HALF = np.inf, np.sqrt(2 / np.pi)
f32 = np.float32


def cut(low, high):
    return tfd.TruncatedNormal(0.0, 1.0, f32(low), f32(high))


def mean_of_cut(low, high):
    return stats.truncnorm(low, high).mean()


def mixed(parts):
    weights = tfd.Categorical(probs=f32([0.25, 0.75]))
    kind = tfd.Mixture if isinstance(parts, list) else tfd.MixtureSameFamily
    return kind(weights, parts)


ENDS = [0, 0, -INF, -INF], [1, INF, 1, INF]
# A prior, a start and the mean.
PRIORS = {
    "normals": (lambda: mixed(tfd.Normal(f32([-1, 1]), 1.0)), 0, 0.5),
    "gammas": (lambda: mixed(tfd.Gamma(f32([2, 6]), 4.0)), 1, 1.25),
    "unlike": (lambda: mixed([tfd.Uniform(0.0, 1.0), tfd.HalfNormal(1.0)]), 1, 0.125 + 0.75 * HALF),
    "cuts": (lambda: mixed(cut([0, -INF], [1, 1])), 0, mean_of_cut([0, -INF], 1) @ [0.25, 0.75]),
    "sampled_mixture": (lambda: tfd.Sample(mixed(tfd.Normal(f32([-1, 1]), 1.0)), 2), [0, 0], 0.5),
    "sampled": (lambda: tfd.Sample(cut(0, INF), 2), [1, 1], HALF),
    "entries": (lambda: cut(*ENDS), [0.5] * 4, mean_of_cut(*ENDS)),
    "independent": (lambda: tfd.Independent(cut(*ENDS), 1), [0.5] * 4, mean_of_cut(*ENDS)),
    "batch": (lambda: tfd.Sample(cut(*ENDS), 3), [[0.5] * 3] * 4, mean_of_cut(*ENDS)[:, None]),
    "shifted": (lambda: tfd.TransformedDistribution(cut(0, INF), tfb.Shift(1.0)), 2, 1 + HALF),
}


def parameter(name, prior, start):
    return lsl.Var.new_param(f32(start), lsl.Dist(prior), name=name)


@pytest.mark.slow
def test_each_is_sampled_over_its_whole_support():
    floor = parameter("floor", lambda: tfd.Uniform(-1.0, 1.0), 0)
    moving = lsl.Var.new_param(
        2.0, lsl.Dist(tfd.TruncatedNormal, 0.0, 1.0, floor, INF), name="moving"
    )
    variables = [parameter(name, *case[:2]) for name, case in PRIORS.items()]
    draws = fit(lsl.Model([moving, *variables]), adaptation=300, posterior=2000)
    means = {name: case[2] for name, case in PRIORS.items()}
    means["moving"] = mean_of_cut(np.linspace(-1, 1, 201), INF).mean()
    for name, mean in means.items():
        assert np.abs(draws[name].mean((0, 1)) - mean).max() < 0.08 * draws[name].std(), name
    assert np.all(draws["moving"] > draws["floor"])


def test_the_mode_under_a_mixture():
    field = parameter("field", lambda: mixed(tfd.Normal(f32([-1, 1]), 1.0)), [0])
    node = dfd.Pseudolikelihood(dfd.Ising(), temperature=1.0, field=field)
    mode = dfd.minimize(model_of(np.repeat([[0], [1]], [4, 16], 0), node), prior=True)

    def negative(x):
        return 20 * np.logaddexp(0, x) - 16 * x - np.log(stats.norm([-1, 1]).pdf(x) @ [1, 3])

    assert mode.position["field"] == pytest.approx(optimize.minimize_scalar(negative).x, abs=5e-3)


def test_a_loss_is_minimised_within_bounds_that_differ_by_entry():
    field = parameter("field", lambda: tfd.Independent(cut(0, [1, INF]), 1), [0.5, 0.5])
    y = np.repeat([[0, 0], [1, 1]], [2, 18], 0)
    estimate = dfd.minimize(model_of(y, dfd.Pseudolikelihood(dfd.Ising(), field=field)))
    np.testing.assert_allclose(estimate.position["field"], [1, np.log(9)], atol=1e-3)


@pytest.mark.parametrize(
    "prior",
    [
        lambda: mixed(tfd.Poisson(f32([1, 2]))),
        lambda: mixed([tfd.Deterministic(0.0), tfd.Normal(0.0, 1.0)]),
        lambda: tfd.Inflated(tfd.Poisson(1.0), inflated_loc_probs=0.5),
    ],
)
def test_a_mixture_with_an_atom_is_discrete(prior):
    with pytest.raises(ValueError, match="discrete"):
        dfd.attach_nuts(lsl.Model([parameter("k", prior, 1)]))
