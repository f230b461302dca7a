"""What calibration leaves on a node. Saved models name these classes and their fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._program import float_type, times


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


@dataclass(frozen=True, eq=False)
class Stretch:
    """The affine map x + left @ right @ (x - centre), on flat vectors."""

    centre: np.ndarray
    left: np.ndarray
    right: np.ndarray

    def __call__(self, x: jax.Array) -> jax.Array:
        centre, left, right = (a.astype(float_type()) for a in (self.centre, self.left, self.right))
        return x + times(left, times(right, x - centre))


@dataclass(frozen=True, eq=False)
class Correction:
    """A temperature, perhaps a stretch, and what they were computed from."""

    temperature: float
    data: bytes
    """The fingerprint of the observations."""
    estimate: dict[str, np.ndarray]
    """Of the variables that identify the loss."""
    probe: dict[str, np.ndarray]
    """Values of those variables near the estimate."""
    probed_inputs: dict[str, np.ndarray]
    """The node's inputs at `probe`. Any change of covariates or of the graph shows in them."""
    stretch: Stretch | None = None
    shapes: dict[str, tuple[int, ...]] | None = None
    """The variables that are stretched, if it is not the log-ratios."""
    rows: np.ndarray | None = None
    """The distinct rows whose log-ratios are stretched."""
    counts: np.ndarray | None = None

    def __deepcopy__(self, memo: dict) -> "Correction":
        return self
