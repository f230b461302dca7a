"""A costly smooth function of many numbers, from a table that is made anew at each call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import AnyArray

type Entrywise = Callable[[jax.Array, jax.Array, AnyArray], jax.Array]
"""(x of shape (columns, n), a parameter, whether x are knots) -> (results, columns, n)."""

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
    than 2e-5. Derivatives past the first are in forward mode only, as in `jax.hessian`.
    """
    if x.shape[1] < 4 * _KNOTS or parameter.shape[1] > 1:
        return function(x, parameter, False), False
    values, interpolated = _tabulated(function, x, parameter)
    return values, interpolated > 0


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tabulated(function: Entrywise, x: jax.Array, parameter: jax.Array) -> Any:
    (values,), interpolated = _table_or_all(
        lambda *arguments: function(*arguments)[None], x, parameter
    )
    return values, interpolated


@_tabulated.defjvp
def _(function: Entrywise, primals: tuple, tangents: tuple) -> Any:
    # The slopes are tabulated too, which spares a slow scatter on the way back.
    def with_slopes(at: jax.Array, parameter: jax.Array, knots: jax.Array) -> jax.Array:
        values, along = jax.linearize(lambda x, by: function(x, by, knots), at, parameter)
        one, other = jnp.ones_like(at), jnp.ones_like(parameter)
        return jnp.stack([values, along(one, 0 * other), along(0 * one, other)])

    (values, *slopes), interpolated = _table_or_all(with_slopes, *primals)
    change = slopes[0] * tangents[0] + slopes[1] * tangents[1]
    return (values, interpolated), (change, jnp.zeros_like(interpolated))


def _table_or_all(function: Entrywise, x: jax.Array, parameter: jax.Array) -> tuple[jax.Array, ...]:
    """One loop takes the knots, and then x in the columns that need it. So it is compiled once."""
    fixed, (columns, count) = jax.lax.stop_gradient(x), x.shape
    low, high = fixed.min(1, keepdims=True), fixed.max(1, keepdims=True)
    # Knots that move only in jumps keep the interpolant a smooth function of x.
    step = 2 ** jnp.ceil(jnp.log2(jnp.maximum(high - low, 1 / 8) / (_CELLS - 1)))
    start = jnp.floor(low / step) * step
    knots = start + step * (np.arange(_KNOTS) + _STENCIL[0]).astype(x.dtype)
    # The work comes in tiles of the knots' length, and a batch takes one tile for each column.
    tiles, every = -(-count // _KNOTS), np.arange(columns)
    padded = jnp.hstack([x, jnp.repeat(x[:, :1], -count % _KNOTS, axis=1)])
    points = jnp.vstack([knots, padded.reshape(-1, _KNOTS)])
    unused, parameter = knots[:, 2:-4] > high, jnp.broadcast_to(parameter, (columns, 1))

    def batch(state: Any) -> Any:
        done, results, good = state
        turn, tile = jnp.divmod(jnp.maximum(done, 0) + every, tiles)
        column = jnp.where(done < 0, every, jnp.argsort(good)[turn]) if columns > 1 else every
        place = jnp.where(done < 0, every, columns + column * tiles + tile)
        found = function(points[place], parameter[column], done < 0)
        error = _ERROR_FACTOR * jnp.abs(jnp.diff(found[0], len(_STENCIL)))
        error += jnp.finfo(x.dtype).eps * jnp.abs(found[0, ..., 3:-3])
        good = jnp.where(done < 0, jnp.all(unused | (error < _TOLERANCE), (0, 2)), good)
        return done + columns, results.at[place].set(found.transpose(2, 0, 1, 3)), good

    leading = jax.eval_shape(function, knots, parameter, jnp.asarray(True)).shape[:2]
    _, results, good = jax.lax.while_loop(
        lambda state: state[0] < tiles * jnp.sum(~state[2]),
        batch,
        (-columns, jnp.zeros((len(points), *leading, _KNOTS), x.dtype), jnp.zeros(columns, bool)),
    )
    table = results[:columns].transpose(0, 3, 1, 2).reshape(columns * _KNOTS, -1)
    windows = jnp.stack([jnp.roll(table, -k, 0) for k in range(len(_STENCIL))], axis=1)
    own = windows[:, -_STENCIL[0], None]
    powers = (_COEFFICIENTS[:-1, :, None].astype(x.dtype) * (windows - own)[:, None]).sum(2)
    place = (x - start) / step
    cell = jnp.floor(place)
    index = cell.astype(np.int32) + _KNOTS * np.arange(columns, dtype=np.int32)[:, None]
    found = jnp.hstack([powers, own]).at[index].get(mode="clip").transpose(2, 3, 0, 1)
    value: AnyArray = 0.0
    for coefficient in found:
        value = value * (place - cell) + coefficient
    direct = results[columns:].transpose(1, 2, 0, 3).reshape(*leading, columns, -1)[..., :count]
    good = good[:, None]
    return jnp.where(good, value.reshape(direct.shape), direct), good.astype(x.dtype)
