"""The NUTS transition leaves a distribution as it is, however badly the metric suits it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from liesel_dfd._kernels.metric import Metric
from liesel_dfd._kernels.trajectory import LONGEST_STEP, POSITION, ROWS, transition

CHAINS = 20_000
UNIT = Metric(np.ones(4, "f"), np.zeros((4, 0), "f"), np.ones(0, "f"))
MARGINS = [stats.norm(50, 0.4), stats.norm(0, 5), stats.cauchy(), stats.loggamma(0.5)]


def awkward(x):
    narrow, wide = (x[0] - 50) / 0.4, x[1] / 5
    return -(narrow**2 + wide**2) / 2 - jnp.log1p(x[2] ** 2) + x[3] / 2 - jnp.exp(x[3])


def chains(log_density, depth, count, metric=UNIT):
    def chain(x, key, angle):
        def draw(point, numbered):
            drawn = transition(log_density, metric, point, *numbered, angle, depth)
            return drawn.point, drawn

        keys = jax.random.split(jax.random.key(key, impl="philox4x32"), count)
        # The first draw must find its own gradient, and the others reuse the last.
        return jax.lax.scan(draw, jnp.tile(x, (ROWS, 1)), (np.arange(count) > 0, keys))[1]

    run = jax.jit(jax.vmap(chain, (0, 0, None)))
    return lambda x, angle: jax.device_get(run(np.float32(x), np.arange(len(x)), angle))


@pytest.mark.slow
def test_exact_draws_stay_exact():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(4, 2)))[0].astype("f")
    run = chains(awkward, 4, 5, UNIT._replace(axes=axes, lengths=np.float32([0.6, 1.2])))
    start = np.stack([margin.rvs(CHAINS, rng) for margin in MARGINS], 1)
    for angle in (0.3, 0.7):
        drawn = run(start, angle)
        assert drawn.moved.mean() > 0.6 and len(np.unique(drawn.steps)) > 2
        for values, margin in zip(drawn.point[:, -1, POSITION].T, MARGINS, strict=True):
            assert stats.kstest(values, margin.cdf).pvalue > 0.001


def test_a_standard_normal_is_integrated_exactly_and_left_after_a_quarter_turn():
    metric = Metric(np.ones(100, "f"), np.zeros((100, 0), "f"), np.ones(0, "f"))
    start = np.random.default_rng(0).normal(7, 1, (200, 100))
    drawn = chains(lambda x: -jnp.sum((x - 7) ** 2) / 2, 6, 1, metric)(start, LONGEST_STEP)
    assert drawn.acceptance.min() > 0.999 and np.all(drawn.steps == 3)
    assert abs(np.corrcoef(start.ravel(), drawn.point[:, 0, POSITION].ravel())[0, 1]) < 0.1
