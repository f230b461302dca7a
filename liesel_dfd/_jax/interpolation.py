"""A costly smooth function of many numbers, from a table that is made anew at each call."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import AnyArray

type Entrywise = Callable[[jax.Array, jax.Array, AnyArray], jax.Array]
"""(x of shape (columns, n), a parameter, whether x are knots) -> (results, columns, n)."""

type Derivatives = dict[tuple[int, int], jax.Array]
"""By how often the function is differentiated in x and in the parameter."""

_KNOTS = 64
_STENCIL = np.arange(-2, 4)
_CELLS = _KNOTS - len(_STENCIL)
# From a cell's six values to the coefficients of the quintic through them.
_COEFFICIENTS = np.linalg.inv(np.vander(_STENCIL))
# The quintic's largest error, for each unit of the function's sixth difference.
_ERROR_FACTOR = 5 / 1024
_TOLERANCE = 2e-5


def by_table(function: Entrywise, x: jax.Array, parameter: jax.Array) -> tuple[jax.Array, AnyArray]:
    """The function at x, and which columns were interpolated. A table may use a smoother form.

    Many entries that share their parameter are interpolated, unless that would be off by more
    than 2e-5.
    """
    if x.shape[1] < 4 * _KNOTS or parameter.shape[1] > 1:
        return function(x, parameter, False), False
    found, interpolated = _tabulated(function, 0, x, parameter)
    return found[0, 0], interpolated > 0


def _derivatives(
    function: Entrywise, order: int, x: jax.Array, parameter: jax.Array, knots: jax.Array
) -> Derivatives:
    if not order:
        return {(0, 0): function(x, parameter, knots)}
    lower = partial(_derivatives, function, order - 1, knots=knots)
    found, along = jax.linearize(lower, x, parameter)
    one, other = jnp.ones_like(x), jnp.ones_like(parameter)
    in_x, in_parameter = along(one, jnp.zeros_like(other)), along(jnp.zeros_like(one), other)
    higher = {(i, j + 1): in_parameter[i, j] for i, j in found}
    return higher | {(i + 1, j): in_x[i, j] for i, j in found} | found


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _tabulated(
    function: Entrywise, order: int, x: jax.Array, parameter: jax.Array
) -> tuple[Derivatives, jax.Array]:
    """All derivatives up to an order, and which columns were interpolated."""
    keys = [(i, j) for i in range(order + 1) for j in range(order + 1 - i)]

    def stacked(*arguments: jax.Array) -> jax.Array:
        found = _derivatives(function, order, *arguments)
        return jnp.stack([found[key] for key in keys])

    values, interpolated = _table_or_all(stacked, x, parameter)
    return dict(zip(keys, values, strict=True)), interpolated


@_tabulated.defjvp
def _(function: Entrywise, order: int, primals: tuple, tangents: tuple) -> Any:
    # Slopes are tabulated too. So no pass, of any order, goes through the table or its loop.
    found, interpolated = _tabulated(function, order + 1, *primals)
    values = {key: value for key, value in found.items() if sum(key) <= order}
    changes = {
        (i, j): found[i + 1, j] * tangents[0] + found[i, j + 1] * tangents[1] for i, j in values
    }
    return (values, interpolated), (changes, jnp.zeros_like(interpolated))


def _table_or_all(function: Entrywise, x: jax.Array, parameter: jax.Array) -> tuple[jax.Array, ...]:
    """One loop takes the knots, and then x in the columns that need it. So it is compiled once."""
    columns, count = x.shape
    low, high = x.min(1, keepdims=True), x.max(1, keepdims=True)
    # Knots that move only in jumps keep the interpolant a smooth function of x.
    step = 2 ** jnp.ceil(jnp.log2(jnp.maximum(high - low, 1 / 8) / (_CELLS - 1)))
    start = jnp.floor(low / step) * step
    knots = start + step * (np.arange(_KNOTS) + _STENCIL[0]).astype(x.dtype)
    # The work comes in tiles of the knots' length, and a batch takes one tile for each column.
    tiles, every = -(-count // _KNOTS), np.arange(columns)
    padded = jnp.hstack([x, jnp.repeat(x[:, :1], -count % _KNOTS, axis=1)])
    points = jnp.vstack([knots, padded.reshape(-1, _KNOTS)])
    unused, parameter = knots[:, 2:-4] > high, jnp.broadcast_to(parameter, (columns, 1))
    # The shape and the loop need the same trace.
    function = jax.jit(function)

    def batch(state: Any) -> Any:
        done, results, good = state
        turn, tile = jnp.divmod(jnp.maximum(done, 0) + every, tiles)
        column = jnp.where(done < 0, every, jnp.argsort(good)[turn]) if columns > 1 else every
        place = jnp.where(done < 0, every, columns + column * tiles + tile)
        found = function(points[place], parameter[column], done < 0)
        error = _ERROR_FACTOR * jnp.abs(jnp.diff(found[0], len(_STENCIL)))
        error += jnp.finfo(x.dtype).eps * jnp.abs(found[0, ..., 3:-3])
        good = jnp.where(done < 0, jnp.all(unused | (error < _TOLERANCE), (0, 2)), good)
        # An entry's numbers lie side by side, which makes them several times as quick to look up.
        found = found.reshape(-1, columns, _KNOTS).transpose(1, 2, 0)
        return done + columns, results.at[place].set(found), good

    leading = function.eval_shape(knots, parameter, np.True_).shape[:2]
    empty = jnp.zeros((len(points), _KNOTS, math.prod(leading)), x.dtype)
    _, results, good = jax.lax.while_loop(
        lambda state: state[0] < tiles * jnp.sum(~state[2]),
        batch,
        (np.int32(-columns), empty, jnp.zeros(columns, bool)),
    )
    looked_up = _interpolated(results[:columns], (x - start) / step)
    direct = results[columns:].reshape(columns, tiles * _KNOTS, -1)[:, :count]
    values = jnp.where(good[:, None, None], looked_up, direct).transpose(2, 0, 1)
    return values.reshape(*leading, columns, count), good[:, None].astype(x.dtype)


def _interpolated(table: jax.Array, place: jax.Array) -> jax.Array:
    """A table (columns, knots, numbers) at places (columns, n), counted from its first cell."""
    flat = table.reshape(-1, table.shape[-1])
    cells = len(flat) - len(_STENCIL)
    windows = jnp.stack([flat[k : k + cells] for k in range(len(_STENCIL))])
    own, cell = windows[-_STENCIL[0]], jnp.floor(place)
    index = cell.astype(np.int32) + _KNOTS * np.arange(len(table), dtype=np.int32)[:, None]
    powers = jnp.tensordot(_COEFFICIENTS[:-1].astype(table.dtype), windows - own, 1)
    value: AnyArray = 0.0
    for coefficient in (*powers, own):
        found = coefficient.at[index].get(mode="clip", wrap_negative_indices=False)
        value = value * (place - cell)[..., None] + found
    return value
