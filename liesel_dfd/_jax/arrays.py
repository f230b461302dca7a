"""Small helpers for NumPy and JAX arrays."""

from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

type AnyArray = Any
"""A NumPy or JAX array, or a tracer of one."""


def is_traced(tree: Any) -> bool:
    """Whether any array in the pytree is a tracer, so that its value cannot be read."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def float_type() -> np.dtype:
    """float32, or float64 where JAX has it switched on."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def unwrapped(value: Any) -> Any:
    """Whole numbers that int32 would wrap around, as floats. All else stays as it is."""
    if isinstance(value, int | list | np.ndarray | np.integer) and not is_traced(value):
        numbers = np.asarray(value)
        if numbers.dtype.kind in "iu" and numbers.itemsize > 4 and (abs(numbers) >= 2**31).any():
            return numbers.astype(float)
    return value


def with_new_views(value: Any, depth: int = 3) -> Any:
    """A function that reaches its NumPy arrays through new views, to be traced in any precision.

    JAX keeps the type that it first gave an array for as long as some trace holds that array.
    """
    if not depth or not isinstance(value, FunctionType):
        return value.view() if isinstance(value, np.ndarray) else value
    renew, code = partial(with_new_views, depth=depth - 1), value.__code__
    scope = {k: renew(v) if k in code.co_names else v for k, v in value.__globals__.items()}
    cells = tuple(CellType(renew(cell.cell_contents)) for cell in value.__closure__ or ())
    defaults = tuple(map(renew, value.__defaults__ or ()))
    return FunctionType(code, scope, None, defaults, cells, value.__kwdefaults__)


def times(matrix: Any, vector: Any) -> Any:
    """matrix @ vector. On a CPU, XLA runs this form up to twenty times as fast."""
    return (matrix * vector).sum(-1)


def flatten(position: Mapping[str, Any], names: Mapping[str, tuple[int, ...]]) -> Any:
    return jnp.concatenate([jnp.ravel(position[name]) for name in names])


def unflatten(flat: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Split the last axis of a NumPy or JAX array into named arrays."""
    position, start = {}, 0
    for name, shape in shapes.items():
        size = int(np.prod(shape))
        position[name] = flat[..., start : start + size].reshape((*flat.shape[:-1], *shape))
        start += size
    return position


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of a matrix, and for each row its position among them."""
    rows = np.ascontiguousarray(rows)
    as_bytes = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    _, first, position = np.unique(as_bytes, return_index=True, return_inverse=True)
    return rows[first], position


def padded(rows: np.ndarray, most: int) -> np.ndarray:
    """Repeat the first row up to a round length, so that new data reuse compiled code."""
    length = min(most, max(64, 1 << (len(rows) - 1).bit_length()))
    return np.concatenate([rows, np.repeat(rows[:1], length - len(rows), axis=0)])


def as_key(seed: Any) -> jax.Array:
    """A typed PRNG key, from a whole number or from a key of either style."""
    if isinstance(seed, int | np.integer):
        return jax.random.key(seed)
    if not hasattr(seed, "dtype"):
        raise TypeError(f"`seed` must be a whole number or a PRNG key, but got {seed!r}.")
    return jax.random.wrap_key_data(seed) if seed.dtype == np.uint32 else seed


def put(tree: Any, mesh: Mesh, axis: int | None = None) -> Any:
    """Copy arrays to every device of a mesh, or split them along `axis`."""
    spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, *mesh.axis_names)
    sharding = NamedSharding(mesh, spec)

    def one(leaf: Any) -> jax.Array:
        values = np.asarray(leaf, jax.typeof(leaf).dtype)
        return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])

    return jax.tree.map(one, tree)
