"""The selection kernel's moves keep a posterior that is known exactly."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

from liesel_dfd._kernels.sparse_bundles import Bundles
from liesel_dfd._kernels.sparse_moves import Priors, Surrogate, beta_from, gibbs_blocks, glide

# Two effects and a partner under a normal likelihood.
PRECISION, PULL = np.array([[30, 8, 20], [8, 12, 9], [20, 9, 25.0]]), np.array([18, 11, 15.0])
SCALE, A, B, CHAINS = np.array([0.7, 1.5]), 1.0, 2.0, 40_000


def log_density(z):
    return z @ PULL - z @ PRECISION @ z / 2


def exact_draws(rng, positive):
    """From the four graphs' closed forms. A half-normal slab doubles what is left of a normal."""
    draws, weights = [], []
    for graph in itertools.product((False, True), repeat=2):
        kept, count = np.array([*graph, True]), sum(graph)
        covariance = np.linalg.inv((PRECISION + np.diag([*SCALE**-2, 0]))[np.ix_(kept, kept)])
        mean, part = covariance @ PULL[kept], np.zeros((10 * CHAINS, 3), np.float32)
        part[:, kept] = rng.multivariate_normal(mean, covariance, len(part))
        prior = special.beta(A + count, B + 2 - count) / np.prod(SCALE[kept[:2]])
        evidence = prior * np.sqrt(np.linalg.det(covariance)) * np.exp(mean @ PULL[kept] / 2)
        draws.append(part)
        weights.append(evidence * np.where(positive & graph[0], 2.0 * (part[:, 0] > 0), 1))
    weights = np.concatenate(weights)
    return rng.choice(np.concatenate(draws), CHAINS, p=weights / weights.sum())


@pytest.mark.parametrize(
    ("move", "positive"), [("gibbs", False), ("gibbs", True), ("glide", True)], ids=str
)
def test_moves_keep_the_posterior_though_the_approximation_is_wrong(move, positive):
    rng = np.random.default_rng(0)
    before = exact_draws(rng, positive)
    wrong = Surrogate(np.array([0.1, 0.3, 0]), 0.7 * PULL - 2, PRECISION + np.eye(3), 0.6)
    priors = Priors(
        np.array([*SCALE**-2, 0]),
        np.array([positive, False, False]),
        np.array([0, 0, -1]),
        np.full(3, A),
        np.full(3, B + 1),
        np.array([True, True, False]),
    )

    def moved(z, uniforms):
        if move == "gibbs":
            return gibbs_blocks(log_density, z, wrong, priors, uniforms, 8, 2)[0].z
        return glide(log_density, z, priors, uniforms[0, :4], 0.2, 5)[0]

    after = jax.jit(jax.vmap(moved))(before, rng.uniform(1e-7, 1 - 1e-7, (CHAINS, 4, 16)))
    assert np.mean(before != after) > 0.4
    assert not positive or after[:, 0].min() == 0
    for statistic in (lambda x: x != 0, np.asarray, np.square):
        np.testing.assert_allclose(statistic(after).mean(0), statistic(before).mean(0), atol=0.008)


def test_bundles_keep_the_posterior_though_the_approximation_is_wrong():
    """Bundles of three and two effects, a single effect and a partner, under a learnt rate."""
    rng, leader = np.random.default_rng(1), np.array([0, 1, 0, 3, 0, 3])
    design, scale = rng.normal(size=(12, 7)), rng.uniform(0.4, 1, 6)
    design[:, [0, 2, 4]] -= design[:, [0, 2, 4]].mean(1, keepdims=True)  # one flat direction
    precision, pull = design.T @ design, design.T @ rng.normal(0, 1.4, 12)
    parts, weights = [], []
    for graph in itertools.product((False, True), repeat=3):
        kept = np.append(np.array(graph)[np.unique(leader, return_inverse=True)[1]], True)
        covariance = np.linalg.inv((precision + np.diag([*scale**-2, 0]))[np.ix_(kept, kept)])
        mean, part = covariance @ pull[kept], np.zeros((CHAINS, 7), np.float32)
        part[:, kept] = rng.multivariate_normal(mean, covariance, CHAINS)
        prior = special.beta(A + sum(graph), B + 3 - sum(graph)) / np.prod(scale[kept[:6]])
        weights.append(prior * np.sqrt(np.linalg.det(covariance)) * np.exp(mean @ pull[kept] / 2))
        parts.append(part)
    before = np.array(parts)[rng.choice(8, CHAINS, p=weights / np.sum(weights)), range(CHAINS)]
    curvature, selected = (precision + np.eye(7)).astype(np.float32), np.arange(7) < 6
    bundles = Bundles.of(leader, curvature)
    wrong = Surrogate(np.zeros(7), 0.8 * pull, curvature, 0.8)
    odds = np.full(7, A), np.full(7, B + 2)
    priors = Priors(np.append(scale**-2, 0), np.zeros(7, bool), selected - 1, *odds, selected)

    def moved(z, uniforms):
        joint = bundles.updates(curvature, 0.8, priors.precision, uniforms[4:].ravel())
        runs = uniforms[:4], 7, 4, False
        return gibbs_blocks(
            lambda z: z @ pull - z @ precision @ z / 2, z, wrong, priors, *runs, joint
        )[0].z

    after = jax.jit(jax.vmap(moved))(before, rng.uniform(1e-7, 1 - 1e-7, (CHAINS, 6, 28)))
    on = np.asarray(after != 0)
    assert np.array_equal(on[:, :6], on[:, leader])
    assert np.mean(on != (before != 0), axis=0)[:6].min() > 0.05
    for statistic in (lambda x: x != 0, np.asarray, np.square):
        np.testing.assert_allclose(statistic(after).mean(0), statistic(before).mean(0), atol=0.01)


def test_a_positive_effect_that_the_data_push_far_below_zero():
    pull, count = np.array([-40.0]), 40_000
    priors = Priors(np.ones(1), np.ones(1, bool), np.zeros(1, int), *np.array([[50], [1], [0]]))
    surrogate = Surrogate(np.zeros(1), pull, np.zeros((1, 1)), 1.0)

    def moved(uniforms):
        start = jax.numpy.zeros(1)
        return gibbs_blocks(lambda z: z @ pull, start, surrogate, priors, uniforms, 1, 1)[0].z[0]

    after = jax.jit(jax.vmap(moved))(np.random.default_rng(0).uniform(1e-7, 1, (count, 4, 1)))
    odds = 50 * special.erfcx(40 / np.sqrt(2))
    assert np.mean(after != 0) == pytest.approx(odds / (1 + odds), abs=0.01)
    slab = stats.truncnorm(40, np.inf, loc=-40)
    assert stats.kstest(np.asarray(after[after != 0], float), slab.cdf).pvalue > 0.001


@pytest.mark.parametrize(("a", "b"), [(0.2, 0.5), (1, 1), (1, 5000), (1.01, 3), (500, 4500)])
def test_beta_draws(a, b):
    uniforms = np.random.default_rng(0).uniform(1e-7, 1 - 1e-7, (20_000, 2, 64))
    draws = jax.jit(jax.vmap(beta_from, (0, None, None)))(uniforms, float(a), float(b))
    assert stats.kstest(draws, stats.beta(a, b).cdf).pvalue > 0.001
