"""Sums and maps taken a batch at a time, so that their temporaries stay in a CPU's cache."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from .program import Program, stage

# What a batch costs by itself, in rows.
_OVERHEAD = 50


def sum_in_batches(
    function: Callable[..., tuple[jax.Array, jax.Array]],
    inputs: Mapping[str, Any],
    weight: Any,
    by_row: Any,
    size: int,
) -> tuple[jax.Array, jax.Array]:
    """Add up both results of `function(inputs, weight, by_row)`, over batches of `size` rows.

    Rows run along the last axis. Only the first result has a slope, and only in `inputs`.
    """
    arguments = dict(inputs), *jax.eval_shape(partial(_batch, size), 0, weight, by_row)
    # As a program, the function's constants are arguments, which a derivative rule needs.
    return _total(size, stage(function, *arguments), dict(inputs), weight, by_row)


def batches_of_one_kind(kinds: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each batch, shape (batches, size), and which of them are not mere padding."""
    counts, sizes = np.unique(kinds, return_counts=True)[1], np.arange(1, most + 1)
    size = int(sizes[np.argmin(np.ceil(counts / sizes[:, None]).sum(1) * (sizes + _OVERHEAD))])
    members = np.split(np.argsort(kinds, kind="stable"), np.cumsum(counts)[:-1])
    rows = np.concatenate([np.pad(own, (0, -len(own) % size), "edge") for own in members])
    return rows.reshape(-1, size), (np.diff(rows, prepend=-1) != 0).reshape(-1, size)


def _batch(size: int, number: Any, weight: jax.Array, by_row: Any) -> tuple[jax.Array, Any]:
    """The last batch overlaps the one before it, and gives those rows no weight."""
    start = jnp.minimum(number * size, len(weight) - size)
    weight, by_row = jax.tree.map(
        lambda array: jax.lax.dynamic_slice_in_dim(array, start, size, -1), (weight, by_row)
    )
    return jnp.where(start + jnp.arange(size) >= number * size, weight, 0), by_row


def _add_up(size: int, function: Callable[..., Any], weight: jax.Array, by_row: Any) -> Any:
    def part(number: Any) -> Any:
        return function(*_batch(size, number, weight, by_row))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(part, 0))
    batches = -(-len(weight) // size)
    return jax.lax.fori_loop(0, batches, lambda i, s: jax.tree.map(jnp.add, s, part(i)), zeros)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(
    size: int, program: Program, inputs: Mapping[str, Any], weight: jax.Array, by_row: Any
) -> Any:
    return _add_up(size, partial(program, inputs), weight, by_row)


@partial(_total.defjvp, symbolic_zeros=True)
def _(size: int, primals: tuple, tangents: tuple) -> Any:
    # Each batch gives its slope at once, so nothing is kept or recomputed for a backward pass.
    program, inputs, weight, by_row = primals
    moving = {k: inputs[k] for k, t in tangents[1].items() if not isinstance(t, SymbolicZero)}
    both = jax.value_and_grad(lambda x, *rows: program({**inputs, **x}, *rows), has_aux=True)
    results, slopes = _add_up(size, partial(both, moving), weight, by_row)
    change = sum(jnp.sum(slopes[name] * tangents[1][name]) for name in moving)
    return results, (jnp.asarray(change, results[0].dtype), jnp.zeros_like(results[1]))


def map_in_batches(function: Callable[..., jax.Array], size: int, *arrays: jax.Array) -> jax.Array:
    if size >= len(arrays[0]):
        return jax.vmap(function)(*arrays)
    recomputed = jax.checkpoint(lambda items: function(*items), prevent_cse=False)
    return jax.lax.map(recomputed, arrays, batch_size=max(size, 1))
