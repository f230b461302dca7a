"""What calibration leaves on a node. Saved models name these classes and their fields."""

from dataclasses import dataclass

import jax
import numpy as np

from .._jax.arrays import float_type, times
from .completions import Completions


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
    completions: Completions | None = None
    """What takes the place of the rows, if cells are missing."""

    def __deepcopy__(self, memo: dict) -> "Correction":
        return self
