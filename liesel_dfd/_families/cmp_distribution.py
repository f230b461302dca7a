"""The normalised Conway-Maxwell-Poisson distribution, accurate in float32 at any size of count.

Everything is written around a *centre* c near the mass. With z = y + 1 and d = z - c,

    log p(y) = d tilt - dispersion excess(z, c) - log_sum,

where excess is log Γ(z) - z log c up to a constant, and tilt = log rate - dispersion log c. No
term is then much larger than their sum. Arrays have shape (sites, rows), or broadcast to it.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._core.count_sums import NEGLIGIBLE, spread_nodes
from .._core.spaces import MAX_COUNT
from .._jax.arrays import AnyArray
from .._jax.interpolation import by_table

_NODES, _HEAD = 40, 16
# A distribution whose mode is past this counts as having no normaliser.
_FARTHEST = 1e9
_MOST_NEWTON_STEPS = 60
# The continued fraction of Stirling's remainder (Abramowitz and Stegun, 6.1.48), from the inside.
_STIRLING = (22999 / 22737, 195 / 371, 53 / 210, 1 / 30, 1 / 12)


def _divergence(z: jax.Array, centre: AnyArray, d: jax.Array) -> jax.Array:
    """z log(z / c) - d, by Loader's (2000) series where the two nearly cancel."""
    v = d / (z + centre)
    series = d * v + 2 * z * v**3 * sum(v ** (2 * k) / (2 * k + 3) for k in range(5))
    return jnp.where(jnp.abs(v) < 0.1, series, z * jnp.log(z / centre) - d)


def _excess(z: jax.Array, centre: AnyArray, d: jax.Array) -> jax.Array:
    rest: AnyArray = 0.0
    for numerator in _STIRLING:
        rest = numerator / (z + rest)
    rest = jnp.where(z < 1.5, 1 - math.log(2 * math.pi) / 2, rest)
    return _divergence(z, centre, d) - jnp.log(z / centre) / 2 + rest


class _Nodes(NamedTuple):
    """The terms of the normaliser's sum, along a first axis."""

    d: jax.Array
    excess: jax.Array
    log_weight: jax.Array

    @classmethod
    def around(cls, mean: jax.Array, dispersion: jax.Array, geometric_reach: jax.Array) -> "_Nodes":
        """For the centre mean + 1. No tail is longer than that of a geometric distribution."""
        near, dispersion, most = jax.lax.stop_gradient((mean, dispersion, geometric_reach))
        centre, depth = near + 1, NEGLIGIBLE / jnp.maximum(dispersion, 1e-9)
        low = jnp.maximum(jnp.floor(near - jnp.sqrt(2 * depth * centre)) - 1, 0)
        # Bernstein's bound, and Newton steps that stay outside the end of the mass.
        reach = depth / 3 + jnp.sqrt(depth**2 / 9 + 2 * depth * centre)
        for _ in range(2):
            reach -= (_divergence(centre + reach, centre, reach) - depth) / jnp.log1p(
                reach / centre
            )
        steps, weights = spread_nodes(near + jnp.minimum(reach, most) + 1 - low, _NODES, _HEAD)
        d = (low - mean) + steps
        return cls(d, _excess(low + 1 + steps, mean + 1, d), jnp.log(weights))

    def log_terms(self, tilt: jax.Array, dispersion: jax.Array) -> jax.Array:
        return self.d * tilt - dispersion * self.excess + self.log_weight

    def log_sum(self, tilt: jax.Array, dispersion: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(self.log_terms(tilt, dispersion), axis=0)

    def means(self, tilt: jax.Array, dispersion: jax.Array, *values: jax.Array) -> list[jax.Array]:
        terms = self.log_terms(tilt, dispersion)
        terms = jnp.exp(terms - jax.lax.stop_gradient(terms.max(0)))
        return [(terms * value).sum(0) / terms.sum(0) for value in values]


def _nodes_for_mean(mean: jax.Array, dispersion: jax.Array) -> _Nodes:
    return _Nodes.around(mean, dispersion, NEGLIGIBLE * (mean + 1))


@jax.custom_jvp
def _at_mean(mean: jax.Array, dispersion: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tilt that gives this mean, and the log sum, for the centre mean + 1."""
    nodes, geometric = _nodes_for_mean(mean, dispersion), -jnp.log1p(1 / mean)
    tolerance = 2 * jnp.finfo(mean.dtype).eps ** 0.5

    def newton(state: Any) -> Any:
        count, tilt, low, high, _ = state
        gap, square = nodes.means(tilt, dispersion, nodes.d, nodes.d**2)
        low, high = jnp.where(gap < 0, tilt, low), jnp.where(gap > 0, tilt, high)
        new = tilt - jnp.log1p(gap / mean) * (mean + gap) / (square - gap**2)
        near = jnp.abs(gap) <= tolerance * jnp.minimum(mean, jnp.sqrt(square))
        # A tight distribution's mean rises in steps, so Newton needs bisection beside it.
        new = jnp.where((new >= low) & (new <= high), new, jnp.where(near, tilt, (low + high) / 2))
        return count + 1, new, low, high, jnp.all(near | jnp.isnan(gap))

    # Right for the geometric and Poisson distributions, and for small and large means.
    rounded = jnp.log1p(jnp.maximum(mean - 0.5, 0)) - jnp.log1p(mean)
    start = geometric + jnp.maximum(dispersion - 1, 0) * rounded
    low = geometric - dispersion * jnp.log1p(mean) - 1 / (mean + 1)
    high = geometric + (dispersion + 1) * jnp.log1p(1 / (mean + 1))
    tilt = jax.lax.while_loop(
        lambda state: ~state[-1] & (state[0] < _MOST_NEWTON_STEPS),
        newton,
        (0, start, low, high, False),
    )[1]
    return tilt, nodes.log_sum(tilt, dispersion)


@_at_mean.defjvp
def _(primals: tuple, tangents: tuple) -> Any:
    # Moments give the slopes, so no pass goes back through the nodes or the Newton steps.
    (mean, dispersion), (d_mean, d_dispersion) = primals, tangents
    (tilt, log_sum), nodes = _at_mean(*primals), _nodes_for_mean(*primals)
    excess, variance, covariance = nodes.means(
        tilt, dispersion, nodes.excess, nodes.d**2, nodes.d * nodes.excess
    )
    variance, shift = jnp.maximum(variance, 1e-15), dispersion / (mean + 1)
    d_tilt = (1 / variance - shift) * d_mean + covariance / variance * d_dispersion
    return (tilt, log_sum), (d_tilt, -(tilt + shift / 2) * d_mean - excess * d_dispersion)


def _mode(log_rate: jax.Array, dispersion: jax.Array) -> jax.Array:
    log_mode = jnp.minimum(log_rate / jnp.maximum(dispersion, 1e-30), math.log(_FARTHEST))
    return jax.lax.stop_gradient(jnp.floor(jnp.exp(log_mode)))


def _nodes_for_rate(mode: jax.Array, tilt: jax.Array, dispersion: jax.Array) -> _Nodes:
    return _Nodes.around(mode, dispersion, NEGLIGIBLE / jnp.maximum(-tilt, 1 / _FARTHEST))


@jax.custom_jvp
def _log_sum(mode: jax.Array, tilt: jax.Array, dispersion: jax.Array) -> jax.Array:
    """For the centre mode + 1, which is a whole number and has no slope."""
    return _nodes_for_rate(mode, tilt, dispersion).log_sum(tilt, dispersion)


@_log_sum.defjvp
def _(primals: tuple, tangents: tuple) -> Any:
    nodes = _nodes_for_rate(*primals)
    gap, excess = nodes.means(*primals[1:], nodes.d, nodes.excess)
    return _log_sum(*primals), gap * tangents[1] - excess * tangents[2]


def _around_mode(log_rate: jax.Array, dispersion: jax.Array) -> tuple[jax.Array, ...]:
    """The mode, its tilt, and what the log sum gains if the centre is 1 in its place."""
    mode = _mode(log_rate, dispersion)
    factorial = _divergence(mode + 1, 1.0, mode) - jnp.log1p(mode) / 2
    return mode, log_rate - dispersion * jnp.log1p(mode), mode * log_rate - dispersion * factorial


def _solve_rate(log_rate: jax.Array, dispersion: jax.Array, for_table: AnyArray) -> jax.Array:
    mode, tilt, to_centre_one = _around_mode(log_rate, dispersion)
    # The mode moves in jumps, so a table has a fixed centre.
    return (_log_sum(mode, tilt, dispersion) + jnp.where(for_table, to_centre_one, 0))[None]


def _spread(log_mean: jax.Array, dispersion: jax.Array) -> jax.Array:
    centre = jnp.exp(log_mean) + 1
    return centre * jax.lax.rsqrt(1 + dispersion * centre)


def _solve_mean(log_mean: jax.Array, dispersion: jax.Array, for_table: AnyArray) -> jax.Array:
    tilt, log_sum = _at_mean(*jnp.broadcast_arrays(jnp.exp(log_mean), dispersion))
    # Times about one sd, an error in the tilt is one in log p.
    return jnp.stack([tilt * jnp.where(for_table, _spread(log_mean, dispersion), 1), log_sum])


def _floats(place: jax.Array, dispersion: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.broadcast_arrays(place, dispersion)[0].astype(float), dispersion.astype(float)


def mean_at_rate(log_rate: jax.Array, dispersion: jax.Array) -> jax.Array:
    """The slope of the log normaliser, which is -log p(0); NaN where there is no distribution."""
    log_rate, dispersion = _floats(log_rate, dispersion)

    def log_normaliser(log_rate: jax.Array) -> jax.Array:
        return -Distribution.with_rate(log_rate, dispersion).log_prob(jnp.zeros_like(log_rate))

    value, mean = jax.jvp(log_normaliser, (log_rate,), (jnp.ones_like(log_rate),))
    return jnp.where(jnp.isfinite(value), mean, jnp.nan)


class Distribution(NamedTuple):
    """`middle` is the centre - 1. Where `exists` is False, the rest is finite but meaningless."""

    middle: jax.Array
    tilt: jax.Array
    dispersion: jax.Array
    log_sum: jax.Array
    exists: jax.Array

    @staticmethod
    @jax.jit
    def with_rate(log_rate: jax.Array, dispersion: jax.Array) -> "Distribution":
        log_rate, dispersion = _floats(log_rate, dispersion)
        exists = (dispersion >= 0) & (log_rate < dispersion * math.log(_FARTHEST))
        dispersion = jnp.where(dispersion >= 0, dispersion, 1)

        (log_sum,), interpolated = by_table(_solve_rate, log_rate, dispersion)
        mode, tilt, to_centre_one = _around_mode(log_rate, dispersion)
        log_sum -= jnp.where(interpolated, to_centre_one, 0)
        return Distribution(mode, tilt, dispersion, log_sum, exists)

    @staticmethod
    @jax.jit
    def with_mean(log_mean: jax.Array, dispersion: jax.Array) -> "Distribution":
        log_mean, dispersion = _floats(log_mean, dispersion)
        exists = (dispersion >= 0) & (log_mean < math.log(_FARTHEST))
        dispersion = jnp.where(dispersion >= 0, dispersion, 1)
        # Far below any mean that data can tell from 0, log p goes on as a straight line.
        bounded = jnp.clip(log_mean, -30, math.log(_FARTHEST))

        (tilt, log_sum), interpolated = by_table(_solve_mean, bounded, dispersion)
        tilt /= jnp.where(interpolated, _spread(bounded, dispersion), 1)
        tilt += jnp.where(log_mean < -30, log_mean + 30, 0)
        return Distribution(jnp.exp(bounded), tilt, dispersion, log_sum, exists)

    @property
    def log_rate(self) -> jax.Array:
        return self.tilt + self.dispersion * jnp.log1p(self.middle)

    def log_prob(self, y: jax.Array) -> jax.Array:
        d = y - self.middle
        value = d * self.tilt - self.dispersion * _excess(y + 1, self.middle + 1, d) - self.log_sum
        return jnp.where(self.exists, value, -jnp.inf)

    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Exact draws, by Devroye's (1987) rejection method for log-concave distributions."""
        mode = _mode(self.log_rate, self.dispersion)
        log_peak = self.log_prob(mode)
        peak, usable = jnp.exp(log_peak), jnp.isfinite(log_peak) & (mode < MAX_COUNT)
        flat = 1 + peak / 2

        def attempt(state: Any) -> Any:
            number, y = state
            place, level = jax.random.uniform(jax.random.fold_in(key, number), (2, *shape), y.dtype)
            # The envelope is flat, and then exponential. One uniform gives side and distance.
            area = jnp.abs(2 * place - 1) * (flat + 1)
            height = jnp.clip(flat + 1 - area, 1e-30, 1)
            distance = (jnp.minimum(area, flat) - jnp.log(height)) / peak
            new = mode + jnp.where(place < 0.5, -1, 1) * jnp.round(distance)
            chance = jnp.exp(self.log_prob(jnp.maximum(new, 0)) - log_peak)
            return number + 1, jnp.where((y < 0) & (level * height < chance), new, y)

        start = jnp.broadcast_to(jnp.where(usable, -1, MAX_COUNT).astype(mode.dtype), shape)
        return jax.lax.while_loop(lambda state: jnp.any(state[1] < 0), attempt, (0, start))[1]
