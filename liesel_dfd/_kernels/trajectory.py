"""One NUTS transition (Hoffman and Gelman 2014; Betancourt 2017), for a whitened posterior.

Two things make use of the whitening, and neither changes the distribution of the draws.

The step. Under a standard normal, position and momentum rotate. Split HMC (Shahbaba et al. 2014)
takes that rotation exactly, and kicks only by the rest of the gradient. With a kick of
tan(angle / 2) before and after, the two collapse into a leapfrog that drifts by sin(angle). That
is exact for a standard normal wherever its centre is, and also where the density is flat, so a
chain does not stick in a heavy tail.

The length. A quarter turn gives an independent draw, and the half turn at which NUTS stops gives
the mirror image of the last. So a trajectory also stops once it has lasted a quarter turn and the
momenta at its ends are more than a right angle apart.

BlackJAX's NUTS has no place for that rule, and takes about twice as long to compile as this loop.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import AnyArray
from .metric import Metric

# Three steps this long, the shortest trajectory, move a draw by a quarter turn on average.
LONGEST_STEP = np.pi / 4
_DIVERGENCE = 1000

# A point of a trajectory is one array with these rows. The last holds one number, repeated.
POSITION, SLOPE, _OFFSET, _MOMENTUM, _FORCE, _LOG_DENSITY = range(ROWS := 6)


class Transition(NamedTuple):
    point: AnyArray
    energy: AnyArray
    acceptance: AnyArray
    moved: AnyArray
    divergent: AnyArray
    turning: AnyArray
    depth: AnyArray
    steps: AnyArray


class _Tree(NamedTuple):
    count: AnyArray
    """The points so far. A doubling begins whenever this is a power of two."""
    ends: AnyArray
    """The end that grows, and the other."""
    picks: AnyArray
    """The point drawn from the doubling under way, and that from the tree before it."""
    firsts: AnyArray
    """Offset and momentum at the first point of the current subtree of each size."""
    sums: AnyArray
    """The log-weights of those two parts, the first energy, and the summed acceptance."""
    divergent: AnyArray
    turning: AnyArray


def transition(
    log_density: Callable[[jax.Array], jax.Array],
    metric: Metric,
    start: jax.Array,
    known: jax.Array,
    key: jax.Array,
    angle: jax.Array,
    max_depth: int,
) -> Transition:
    """Move on from the point `start`. Unless it is `known`, only its position is read."""
    origin, dtype = start[POSITION], start.dtype
    rows, sizes = np.arange(ROWS)[:, None], 2 ** np.arange(2, max(max_depth, 2) + 1)
    # All random numbers come from one call: each further one adds a tenth to the compilation.
    lowest = np.nextafter(np.array(-1, dtype), 0)
    noise = jax.random.uniform(key, (2**max_depth + 2 * max_depth + len(origin),), dtype, lowest)
    momentum = np.sqrt(2).astype(dtype) * jax.lax.erf_inv(noise[-len(origin) :])
    start = jnp.where(rows == _MOMENTUM, momentum, jnp.where(known & (rows != _OFFSET), start, 0))
    reverse = np.where(rows == _MOMENTUM, -1, 1).astype(dtype)

    def step(point: jax.Array, angle: jax.Array) -> jax.Array:
        kick = jnp.tan(angle / 2)
        momentum = point[_MOMENTUM] + kick * point[_FORCE]
        offset = point[_OFFSET] + jnp.sin(angle) * momentum
        position = origin + metric.stretch(offset)
        value, slope = jax.value_and_grad(log_density)(position)
        force = metric.pull_back(slope)
        value = jnp.broadcast_to(value, origin.shape)
        return jnp.stack([position, slope, offset, momentum + kick * force, force, value])

    def grow(tree: _Tree) -> _Tree:
        n = tree.count
        opens, closes = n & (n - 1) == 0, n & (n + 1) == 0
        own = 2**max_depth + jnp.maximum(_depth(n) - 1, 0)
        within, between, side = (_entry(noise, i) for i in (n, own, own + max_depth))
        so_far, before, first_energy, acceptance = tree.sums
        front, back = jnp.where(opens & (side < 0), reverse * tree.ends[::-1], tree.ends)
        # A step of no length evaluates the start, so that the gradient is compiled only once.
        new = step(front, jnp.where(n == 0, 0, angle))
        back = jnp.where(n == 0, new, back)
        energy = _energy(new)
        first_energy = jnp.where(n == 0, energy, first_energy)
        log_weight = jnp.where(jnp.isfinite(energy), first_energy - energy, -jnp.inf)
        divergent = log_weight < -_DIVERGENCE

        begins, whole = (n & (sizes - 1) == 0)[:, None, None], (sizes > n)[:, None, None]
        phase = slice(_OFFSET, _MOMENTUM + 1)
        firsts = jnp.where(whole, back[phase], jnp.where(begins, new[phase], tree.firsts))
        turned = ((n + 1) & (sizes - 1) == 0) & _turned(firsts, new, (sizes - 1) * angle)
        sound = ~divergent & ~jnp.any(turned & (sizes <= n))

        doubling = jnp.logaddexp(jnp.where(opens, -jnp.inf, so_far), log_weight)
        pick = jnp.where(opens | (jnp.log(abs(within)) < log_weight - doubling), new, tree.picks[0])
        taken = closes & sound & (jnp.log(abs(between)) < doubling - before)
        before = jnp.where(closes, jnp.logaddexp(before, doubling), before)
        acceptance += jnp.where(n == 0, 0, jnp.exp(jnp.minimum(log_weight, 0)))
        return _Tree(
            n + 1,
            jnp.stack([new, back]),
            jnp.stack([pick, jnp.where(taken | (n == 0), pick, tree.picks[1])]),
            firsts,
            jnp.stack([doubling, before, first_energy, acceptance]),
            divergent,
            turned.any(),
        )

    twice = jnp.broadcast_to(start, (2, *start.shape))
    tree = jax.lax.while_loop(
        lambda tree: ~tree.divergent & ~tree.turning & (tree.count < 2**max_depth),
        grow,
        _Tree(
            known.astype(np.int32),
            twice,
            twice,
            np.zeros((len(sizes), 2, len(origin)), dtype),
            jnp.stack([0, jnp.where(known, 0, -np.inf), _energy(start), 0], dtype=dtype),
            np.False_,
            np.False_,
        ),
    )
    point, steps = tree.picks[1], tree.count - 1
    return Transition(
        point,
        _energy(point),
        tree.sums[-1] / jnp.maximum(steps, 1),
        jnp.any(point[_OFFSET] != 0),
        tree.divergent,
        tree.turning,
        _depth(steps),
        steps,
    )


def _depth(steps: jax.Array) -> jax.Array:
    return 32 - jax.lax.clz(steps)


def _entry(vector: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(vector, index, keepdims=False, allow_negative_indices=False)


def _energy(point: jax.Array) -> jax.Array:
    return jnp.sum(point[_MOMENTUM] ** 2) / 2 - point[_LOG_DENSITY, 0]


def _turned(firsts: jax.Array, last: jax.Array, angles: AnyArray) -> jax.Array:
    """Whether each stretch of a trajectory, from its first point to the `last`, should end it."""
    span, first, final = last[_OFFSET] - firsts[:, 0], firsts[:, 1], last[_MOMENTUM]
    leaving, arriving, alike = jnp.stack([span * first, span * final, first * final]).sum(-1)
    return (leaving < 0) | (arriving < 0) | ((alike < 0) & (angles > np.pi / 2))
