"""A costly smooth function of many numbers, from a table that is made anew at each call."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import times

_KNOTS = 64
_STENCIL = np.arange(-2, 4)
# From a cell's six values to the coefficients of the quintic through them.
_COEFFICIENTS = np.linalg.inv(np.vander(_STENCIL))
# The quintic's largest error, for each unit of the function's sixth difference.
_ERROR_FACTOR = 5 / 1024
_TOLERANCE = 2e-5


def by_table(
    function: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    finish: Callable[[jax.Array], jax.Array],
    direct: Callable[[], jax.Array],
) -> jax.Array:
    """`finish(function(x))` by interpolation, or else `direct()`, which must equal it.

    `function` maps (columns, n) to (results, columns, n), entry by entry. The table is for many
    entries in float32, and only where it is off by at most 2e-5.
    """
    if x.shape[1] < 4 * _KNOTS or x.dtype != np.float32:
        return direct()
    fixed, cells = jax.lax.stop_gradient(x), _KNOTS - len(_STENCIL)
    low, high = fixed.min(1, keepdims=True), fixed.max(1, keepdims=True)
    # Knots that move only in jumps keep the interpolant a smooth function of x.
    step = 2 ** jnp.ceil(jnp.log2(jnp.maximum(high - low, 1) / (cells - 1)))
    start = jnp.floor(low / step) * step
    table = function(start + step * (np.arange(_KNOTS, dtype=x.dtype) + int(_STENCIL[0])))
    windows = jnp.stack([table[..., k : k + cells] for k in range(len(_STENCIL))], axis=-1)
    own = windows[..., -_STENCIL[0], None]
    coefficients = times(_COEFFICIENTS[:-1].astype(x.dtype), (windows - own)[..., None, :])
    coefficients = jnp.concatenate([coefficients, own], axis=-1)

    size = jax.lax.stop_gradient(table)
    error = _ERROR_FACTOR * jnp.abs(jnp.diff(size, len(_STENCIL)))
    error += jnp.finfo(x.dtype).eps * jnp.abs(size[..., 3:-3])
    unused = start + step * np.arange(cells, dtype=x.dtype) > high

    def interpolate() -> jax.Array:
        place = (x - start) / step
        cell = jnp.floor(jax.lax.stop_gradient(place))
        index = cell.astype(np.int32) + cells * np.arange(len(x), dtype=np.int32)[:, None]
        by_cell = coefficients.transpose(1, 2, 0, 3).reshape(-1, len(table), len(_STENCIL))
        found = by_cell.at[index].get(mode="clip").transpose(3, 2, 0, 1)
        return finish(jnp.polyval(found, place - cell))

    good = jnp.all(unused | (error < _TOLERANCE))
    return jax.lax.cond(good, interpolate, direct)
