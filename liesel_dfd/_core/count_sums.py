"""Sums over all counts 0, 1, 2, ..., at a cost that does not depend on where their mass lies.

A range that is short enough is summed term by term. A longer one takes the trapezoid rule on
nodes that start as consecutive counts and then spread out smoothly. By Poisson's summation
formula, its error falls exponentially with the number of nodes if the terms are smooth.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from .._jax.arrays import AnyArray
from .spaces import along_moves

NEGLIGIBLE = 20.0
"""Terms whose log is this far below the largest are left out."""
# The number of nodes over which the spacing grows by a factor of e.
_EASING = 1.25
# Nodes for a conditional of any shape: one for each row, or one that serves all rows.
_NODES, _SHARED_NODES = 128, 4096
# Tails are followed up to 2 to this power: for each row, for all rows, and in 32-bit integers.
_OCTAVES, _SHARED_OCTAVES, _INTEGER_OCTAVES = 40, 60, 30
_REFINING_NODES = 32
_OTHER_ROWS = 8
# The most that log q may bend down between nodes. It puts nodes one sd apart in a normal
# peak, where the rule's error is exp(-2π²).
_SHARPEST = 1.0


def spread_nodes(length: AnyArray, size: int, head: int) -> tuple[AnyArray, AnyArray]:
    """`size` nodes from 0 to at least `length`, along a new first axis, and their weights.

    They stay one apart until shortly before node number `head`.
    """
    number = np.arange(size).reshape(-1, *[1] * length.ndim)
    beyond, dtype = (number - head) / _EASING, length.dtype
    extra = ((length - head) / (size - 1 - head) - 1).clip(0)
    nodes = number.astype(dtype) + extra * (_EASING * np.logaddexp(0, beyond)).astype(dtype)
    return nodes, 1 + extra * special.expit(beyond).astype(dtype)


def conditional_terms(
    log_ratios: Callable[[jax.Array, jax.Array], jax.Array],
    y: jax.Array,
    shared: bool,
    integer: bool,
) -> jax.Array:
    """Minus the log of each site's full conditional, for any q and for y (sites, rows).

    `log_ratios(y, shift)` is log q(moved y) - log q(y). With `shared`, all rows have the same
    conditional. A term is infinite if q has no normaliser, and NaN if the sum would be inexact.
    """
    if shared:
        first, others = y[:, :1], y.T[..., None]
    else:
        # Other rows show where a mode lies that is far from a row's own count.
        places = np.linspace(0, y.shape[1] - 1, _OTHER_ROWS).astype(int)
        first, others = y, jnp.sort(y, axis=1)[:, places].T[..., None]

    def log_q(counts: jax.Array) -> jax.Array:
        return log_ratios(first, counts - first)

    def probe(counts: jax.Array) -> jax.Array:
        return jnp.nan_to_num(jax.lax.stop_gradient(log_q(counts)), nan=-jnp.inf, neginf=-jnp.inf)

    octaves = _INTEGER_OCTAVES if integer else _SHARED_OCTAVES if shared else _OCTAVES
    low, high, falls = _range(probe, first, others, octaves)
    size = _SHARED_NODES if shared else _NODES
    head = 3 * size // 8
    nodes, weights = spread_nodes(high - low, size, head)
    whole = jnp.round(nodes)
    values, bend = _between_counts(log_q(low + whole), whole, nodes)
    log_z = jax.nn.logsumexp(values + jnp.log(weights), axis=0)

    matters = (weights > 1.01) & (values > log_z - NEGLIGIBLE)
    rough = jnp.any(matters & (-bend * (weights**2 - 1) > _SHARPEST), axis=0)
    terms = log_z - log_q(others)[..., 0].T if shared else log_z
    # A peak between two nodes shows at the observations that it has produced.
    spacing = jnp.clip(1 + (y - low - head) / _EASING + jnp.log(weights[-1]), 1, weights[-1])
    steps = jnp.stack([-jnp.minimum(y, 1), jnp.ones_like(y)])
    own_bend = -jax.lax.stop_gradient(log_ratios(y, steps)).sum(0)
    rounding = 8 * jnp.finfo(y.dtype).eps * y * jnp.log1p(y)
    rough |= (terms < NEGLIGIBLE) & ((own_bend - rounding) * (spacing**2 - 1) > _SHARPEST)
    return jnp.where(falls, jnp.where(rough | ~jnp.isfinite(high), jnp.nan, terms), jnp.inf)


def _range(log_q: Callable, y: jax.Array, others: jax.Array, octaves: int) -> tuple[jax.Array, ...]:
    """Counts that enclose the mass, and whether it has an end. `high` is NaN if that is too far."""
    ladder = along_moves(2.0 ** np.arange(octaves + 1)).astype(y.dtype)
    near = ladder[:16]
    parts: list[AnyArray] = [
        0 * ladder[:1],
        others,
        y[None],
        y + near,
        jnp.maximum(y - near, 0),
        ladder,
    ]
    counts = jnp.concatenate([jnp.broadcast_to(part, (len(part), *y.shape)) for part in parts])
    values = log_q(counts)
    falls = (values[-1] + np.log(2) < values[-2]) | (values[-1] == -jnp.inf)

    def ends(counts: jax.Array, values: jax.Array) -> tuple[jax.Array, jax.Array]:
        peak = jnp.take_along_axis(counts, values.argmax(0)[None], 0)
        # A term far from the peak stands for about as many terms as it is away.
        live = values + jnp.log1p(jnp.abs(counts - peak)) >= values.max(0) - NEGLIGIBLE
        least, most = (
            counts.min(0, where=live, initial=np.inf),
            counts.max(0, where=live, initial=0),
        )
        low = counts.max(0, where=counts < least, initial=0)
        return low, counts.min(0, where=counts > most, initial=np.inf)

    low, high = ends(counts, values)
    high = jnp.minimum(high, 2.0**octaves)
    shares = along_moves(np.linspace(0, 1, _REFINING_NODES)).astype(y.dtype)
    finer = jnp.round(low + shares * (high - low))
    low, high = ends(jnp.concatenate([counts, finer]), jnp.concatenate([values, log_q(finer)]))
    return low, jnp.where(jnp.isfinite(high), high, jnp.nan), falls


def _between_counts(
    values: jax.Array, counts: jax.Array, nodes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """log q at the nodes, from parabolas through its values at the nearest whole numbers.

    Also its second derivative there. A log q need not be defined between counts.
    """
    # Where q has underflowed, a parabola would be undefined.
    floor = jax.lax.stop_gradient(values.max(0)) - 50 * NEGLIGIBLE
    values, gaps = jnp.maximum(values, floor), jnp.diff(counts, axis=0)
    slopes = jnp.diff(values, axis=0) / gaps
    half_bend = jnp.diff(slopes, axis=0) / (gaps[1:] + gaps[:-1])
    off = (nodes - counts)[1:-1]
    change, ends = off * (slopes[:-1] + half_bend * (gaps[:-1] + off)), ((1, 1), (0, 0), (0, 0))
    return values + jnp.pad(change, ends), 2 * jnp.pad(half_bend, ends)
