"""Metropolis moves that switch one spike-and-slab effect on or off.

An effect in doubt has a valley between zero and its best value, which NUTS rarely crosses. A flip
jumps it, and shifts the other parameters, such as intercepts, to where that effect wants them. One
gradient scores all flips under a quadratic approximation, so that likely ones are tried most.
The approximation only proposes: the posterior stays exact.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy import linalg, special, stats

from .._jax.arrays import times

type LogDensity = Callable[[jax.Array], jax.Array]
"""Of the effects followed by their partners, without the effects' prior."""


class Lines(NamedTuple):
    """The line along which each effect moves."""

    shifts: jax.Array
    """How far the partners move for each unit of the effect, shape (effects, partners)."""
    curvature: jax.Array


class _Point(NamedTuple):
    x: jax.Array
    value: jax.Array
    best: jax.Array
    """The mean of each effect's proposal."""
    chances: jax.Array
    """Of trying each flip."""


def lines_at(log_density: LogDensity, x: jax.Array, count: int) -> Lines:
    """The lines of the first `count` entries of x, from the Hessian there."""
    along = jax.linearize(jax.grad(log_density), x)[1]

    def row(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        whole = -along(jax.nn.one_hot(i, len(x), dtype=x.dtype))
        return whole[i], whole[count:]

    diagonal, rows = jax.lax.map(row, jnp.arange(len(x)))
    size = jnp.sqrt(jnp.abs(diagonal[count:]))
    unit = rows[count:] / size / size[:, None] + 1e-4 * jnp.eye(len(size), dtype=x.dtype)
    shifts = -linalg.cho_solve(linalg.cho_factor(unit), (rows[:count] / size).T).T / size
    shifts = jnp.where(jnp.isfinite(shifts).all(), shifts, 0)
    curvature = diagonal[:count] + jnp.sum(shifts * rows[:count], axis=1)
    return Lines(shifts, jnp.where(jnp.isfinite(curvature), jnp.abs(curvature), 0))


def flip(
    key: jax.Array,
    log_density: LogDensity,
    x: jax.Array,
    lines: Lines,
    rate: jax.Array,
    scale: jax.Array,
    tries: int,
) -> jax.Array:
    """x after some tries. Each effect is N(0, scale) with probability `rate`, and else zero."""
    count, spread = len(scale), (lines.curvature + scale**-2) ** -0.5

    def point(x: jax.Array) -> _Point:
        value, slope = jax.value_and_grad(log_density)(x)
        pull = slope[:count] + times(lines.shifts, slope[count:]) + lines.curvature * x[:count]
        log_odds = special.logit(rate) + jnp.log(spread / scale) + (pull * spread) ** 2 / 2
        weights = special.expit(jnp.where(x[:count] == 0, log_odds, -log_odds)) + 1e-3 / count
        return _Point(x, value, pull * spread**2, weights / weights.sum())

    def attempt(here: _Point, noise: jax.Array) -> tuple[_Point, None]:
        j = jnp.minimum(jnp.sum(jnp.cumsum(here.chances) < noise[0]), count - 1)
        entering = here.x[j] == 0
        new = jnp.where(entering, here.best[j] + spread[j] * special.ndtri(noise[1]), 0)
        partners = here.x[count:] + (new - here.x[j]) * lines.shifts[j]
        there = point(here.x.at[j].set(new).at[count:].set(partners))
        effect, best = new + here.x[j], jnp.where(entering, here.best[j], there.best[j])
        gain = special.logit(rate) + stats.norm.logpdf(effect, 0, scale[j])
        gain -= stats.norm.logpdf(effect, best, spread[j])
        log_ratio = there.value - here.value + jnp.where(entering, gain, -gain)
        log_ratio += jnp.log(there.chances[j] / here.chances[j])
        accepted = jnp.isfinite(log_ratio) & (jnp.log(noise[2]) < log_ratio)
        return jax.tree.map(lambda a, b: jnp.where(accepted, a, b), there, here), None

    return jax.lax.scan(attempt, point(x), jax.random.uniform(key, (tries, 3), x.dtype))[0].x
