"""The moves of the selection kernel. All leave the exact posterior as it is.

`gibbs_blocks` does the work. On a quadratic approximation, an effect's indicator and value have a
joint Gibbs update in closed form. A run of such updates, taken forwards or backwards at random, is
reversible for the approximate posterior. So Metropolis accepts the whole run by the change in
(log-density - quadratic), at the cost of one evaluation of the model: the surrogate
transitions of Liu (2001).

`glide` is Hamiltonian Monte Carlo on what is included. It reaches and leaves the tails in which
the approximation is too thin.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from .._jax.arrays import AnyArray, times
from .sparse_bundles import JointUpdates

type LogDensity = Callable[[jax.Array], jax.Array]
"""Of all coordinates, without the effects' prior."""


class Surrogate(NamedTuple):
    """The quadratic slope (z - centre) - factor (z - centre)' curvature (z - centre) / 2."""

    centre: AnyArray
    slope: AnyArray
    curvature: AnyArray
    factor: AnyArray


class Priors(NamedTuple):
    """One entry for each coordinate. Those with a precision of zero are not selected."""

    precision: AnyArray
    positive: np.ndarray
    group: np.ndarray
    """Effects of one group share an inclusion rate."""
    inside: AnyArray
    outside: AnyArray
    learning: np.ndarray
    """With k others of its group included, an effect's prior odds are (inside + learning k) /
    (outside - learning k). That integrates a beta-distributed rate out."""


class Point(NamedTuple):
    z: jax.Array
    value: jax.Array
    slopes: jax.Array
    """The surrogate's gradient."""


def spreads(surrogate: Surrogate, priors: Priors) -> jax.Array:
    """The sd of each coordinate given the others, if it is included."""
    return (surrogate.factor * jnp.diagonal(surrogate.curvature) + priors.precision) ** -0.5


def _chance(log_ratio: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(log_ratio), jnp.exp(jnp.minimum(log_ratio, 0)), 0)


def beta_from(uniforms: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """A draw from Beta(a, b), by algorithm BA of Cheng (1978) on two rows of uniforms.

    Each column is accepted with a probability of at least 1/4. `jax.random.beta` would take 1.5
    seconds to compile, a quarter of a small fit.
    """
    least = jnp.minimum(a, b)
    width = jnp.where(least <= 1, 1 / least, jnp.sqrt((a + b - 2) / (2 * a * b - a - b)))
    step = width * special.logit(uniforms[0])
    log_ratio = (a + 1 / width) * step - (a + b) * jnp.log1p(a * jnp.expm1(step) / (a + b))
    accepted = log_ratio >= jnp.log(4 * uniforms[0] ** 2 * uniforms[1])
    return special.expit(step[jnp.argmax(accepted)] + jnp.log(a / b))


def _above_zero(mean: jax.Array, uniform: jax.Array) -> jax.Array:
    """A draw from N(mean, 1), given that it is positive."""
    near = mean - special.ndtri(uniform * special.ndtr(mean))
    # Further out that underflows, and Mills' ratio gives the tail to within 1 / mean⁴.
    rate, energy = -mean - 1 / mean, -2 * jnp.log(uniform)
    far = energy / (jnp.sqrt(rate**2 + energy) + rate)
    return jnp.where(mean > -9, jnp.maximum(near, 1e-7), far)


def gibbs_blocks(
    log_density: LogDensity,
    z: jax.Array,
    surrogate: Surrogate,
    priors: Priors,
    uniforms: jax.Array,
    blocks: jax.Array,
    size: jax.Array,
    forced: AnyArray = False,
    joint: JointUpdates | None = None,
) -> tuple[Point, jax.Array]:
    """The point after `blocks` runs of `size` updates, and the mean acceptance.

    `uniforms` has four rows, with an entry for each update. `forced` skips the Metropolis test.
    """
    length, spread = len(z), spreads(surrogate, priors)
    # Neighbours in z often act on the same site, which makes a run of them less quadratic.
    order = jnp.asarray(np.random.default_rng(0).permutation(length), jnp.int32)
    first = (uniforms[3, -1] * length).astype(jnp.int32)
    selected = priors.precision > 0
    occam = jnp.where(selected, jnp.log(spread**2 * priors.precision) / 2, jnp.inf)
    curvature = jnp.asarray(surrogate.curvature)
    columns = surrogate.factor * jnp.diagonal(curvature), spread, occam
    table = jnp.stack([*columns, *priors[1:]], axis=1).astype(z.dtype)
    noise = jnp.stack([special.logit(uniforms[0]), special.ndtri(uniforms[1]), uniforms[1]], 1)
    members = priors.group == np.arange(priors.group.max() + 1)[:, None]
    members &= True if joint is None else joint.bundles.leads

    def run(block: jax.Array, size: jax.Array, start: Point) -> tuple[Point, jax.Array]:
        backwards = uniforms[3, block] < 0.5

        def update(i: jax.Array, carry: tuple) -> tuple:
            z, slopes, counts, gain = carry
            place = first + block * size + jnp.where(backwards, size - 1 - i, i)
            j = order[place % length]
            own, sd, log_odds, positive, group, inside, outside, learning = table[j]
            threshold, normal, uniform = noise[block * size + i]
            old, slope, is_mine = z[j], slopes[j], group == np.arange(len(members))
            score = sd * (slope + own * old)
            others = learning * (jnp.sum(counts * is_mine) - (old != 0))
            prior_odds = jnp.log((inside + others) / (outside - others))
            log_odds += score**2 / 2 + prior_odds
            new = score + normal
            if priors.positive.any():
                log_odds += positive * (special.log_ndtr(score) + np.log(2.0).item())
                new = jnp.where(positive, _above_zero(score, uniform), new)
            included = threshold < log_odds
            if joint is not None:
                # By itself, an effect of a bundle moves only its value.
                bundle = jnp.asarray(joint.bundles.number)[j]
                included = jnp.where(bundle < 0, included, old != 0)
            new = jnp.where(included, sd * new, 0)
            counts += is_mine * (1.0 * (new != 0) - (old != 0))
            # Most effects stay at zero. Reading the same row for all those spares the memory bus.
            slopes -= surrogate.factor * (new - old) * curvature[j * (new != old)]
            gain += (new - old) * (slope - own * (new - old) / 2)
            z = z.at[j].set(new)
            if joint is None:
                return z, slopes, counts, gain

            def switch(_: Any, carry: tuple) -> tuple:
                sweep, bar = place // length, threshold - prior_odds
                z, slopes, more, on = joint.apply(bundle, sweep, bar, *carry[:2])
                return z, slopes, carry[2] + is_mine * (1.0 * on - (old != 0)), carry[3] + more

            # A loop of no or one turn, since a branch would copy the arrays.
            turns = ((bundle >= 0) & jnp.asarray(joint.bundles.leads)[j]).astype(jnp.int32)
            return jax.lax.fori_loop(0, turns, switch, (z, slopes, counts, gain))

        counts = jnp.sum(members & (start.z != 0), axis=1, dtype=zero.dtype)
        z, slopes, _, gain = jax.lax.fori_loop(
            0, size, update, (start.z, start.slopes, counts, zero)
        )
        return Point(z, log_density(z), slopes), gain

    def attempt(block: jax.Array, carry: tuple) -> tuple:
        # Block -1 is empty. It finds the starting value without a second copy of the model.
        (old, total), real = carry, block >= 0
        new, gain = run(block, size * real, old)
        chance = _chance(new.value - old.value - gain)
        accepted = ~real | (uniforms[2, block] < chance) | (forced & jnp.isfinite(new.value))
        return jax.tree.map(partial(jnp.where, accepted), new, old), total + real * chance

    zero = jnp.zeros((), z.dtype)
    slopes = surrogate.slope - surrogate.factor * times(curvature, z - surrogate.centre)
    end, total = jax.lax.fori_loop(-1, blocks, attempt, (Point(z, zero, slopes), zero))
    return end, total / blocks


def glide(
    log_density: LogDensity,
    z: jax.Array,
    priors: Priors,
    uniforms: jax.Array,
    step: jax.Array,
    evaluations: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """z after one trajectory, the gradient at its start, and the probability of acceptance.

    `step` has an entry for each coordinate, and `uniforms` one more. The first of the `evaluations`
    is at the start, so with fewer than two nothing moves.
    """
    step = jnp.where((z != 0) | (priors.precision == 0), step, 0)

    def fold(z: jax.Array) -> jax.Array:
        """Mirroring the density at zero makes a positive effect bounce off it."""
        return jnp.where(priors.positive & (z < 0), -z, z)

    def leap(i: jax.Array, carry: tuple) -> tuple:
        here, momentum, _, _, start = carry
        value, slope = jax.value_and_grad(lambda z: log_density(fold(z)))(here)
        kick = step * (slope - priors.precision * here) / 2
        momentum += (i > 0) * kick
        energy = jnp.sum(momentum**2 + priors.precision * here**2) / 2
        start = jax.tree.map(lambda a, b: jnp.where(i == 0, a, b), (value, energy, slope), start)
        momentum += kick
        log_ratio = (value - start[0]) - (energy - start[1])
        return here + step * momentum, momentum, here, log_ratio, start

    zero = jnp.zeros((), z.dtype)
    carry = z, special.ndtri(uniforms[1:]), z, zero, (zero, zero, jnp.zeros_like(z))
    _, _, end, log_ratio, start = jax.lax.fori_loop(0, evaluations, leap, carry)
    chance = _chance(log_ratio)
    return jnp.where(uniforms[0] < chance, fold(end), z), start[2], chance
