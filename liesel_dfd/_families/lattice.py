"""Labels on a regular grid."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import Description, Inputs, Layout
from .._core.spaces import Binary, Categorical, Labels, Space
from .._jax.arrays import AnyArray
from .._jax.program import compiled
from .base import (
    NO_OFFSET_ON_LABELS,
    Accepts,
    Family,
    Prior,
    Regression,
    by_site,
    level_change,
    stack_groups,
)


@dataclass(frozen=True, eq=False)
class Lattice(Family):
    r"""The Ising or Potts model on a grid, where each cell touches its four nearest ones.

    .. math:: \log q(y) = \sum_i h_{i, y_i} + J \sum_{i \sim j} [y_i = y_j]

    Data have shape (replicates, height, width); a single image is ``image[None]``.

    Inputs: ``coupling`` J, one number. For binary labels, ``field`` is the log odds h of a 1:
    one number, or (height, width) or (replicates, height, width) for covariates. For K > 2 it
    has a further last axis of length K, as in `Potts`. It may be left out.

    On spins s = ±1 with log q = α Σ s + β Σ s s', α is field / 2 and β is coupling / 2.

    Parameters
    ----------
    K
        The number of labels.
    periodic
        Whether opposite edges touch. By default edges are free.
    mask
        Booleans of shape (height, width), True for cells that are left out, as in `numpy.ma`.
        They may hold anything, NaN too, and are nobody's neighbour.
    """

    K: int = 2
    periodic: bool = field(default=False, kw_only=True)
    mask: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.mask is not None:
            mask = np.array(self.mask)
            if mask.dtype != bool or mask.ndim != 2 or mask.all():
                raise ValueError(
                    "`mask` must be booleans of shape (height, width), True for the cells to leave "
                    f"out, and keep some; got {mask.dtype} values of shape {mask.shape}."
                )
            object.__setattr__(self, "mask", mask)

    @property
    def space(self) -> Space:
        return Binary() if self.K == 2 else Categorical(self.K)

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        if len(site_shape) != 2:
            raise ValueError(
                "Lattice needs data of shape (replicates, height, width), but each observation "
                f"has shape {site_shape}. Give a single image as image[None]."
            )
        if self.periodic and min(site_shape) < 3:
            raise ValueError(f"A periodic lattice needs sides of 3 or more, got {site_shape}.")
        labels = () if self.K == 2 else (self.K,)
        cells = (*site_shape, *labels)
        return {
            "field": Accepts([labels, cells], [cells, (1, 1, *labels)], required=False),
            "coupling": Accepts([()]),
        }

    def active(self, layout: Layout) -> AnyArray:
        if self.mask is None:
            return True
        if self.mask.shape != layout.site_shape:
            raise ValueError(
                f"`mask` has shape {self.mask.shape}, but one lattice has shape "
                f"{layout.site_shape}. They must be equal."
            )
        return ~self.mask.reshape(-1, 1)

    def _holds(self, y: jax.Array) -> jax.Array:
        """Whether each cell has each label: shape (K, height, width, rows), 0 where masked."""
        holds = y == jnp.arange(self.K, dtype=y.dtype)[:, None, None, None]
        return (holds if self.mask is None else holds & ~self.mask[..., None]).astype(float)

    def _next_to(self, cells: jax.Array, axis: int, step: int) -> jax.Array:
        if self.periodic:
            return jnp.roll(cells, step, axis)
        widths = [(0, 0, 0)] * cells.ndim
        widths[axis] = (step, -step, 0)
        return jax.lax.pad(cells, jnp.zeros((), cells.dtype), widths)

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        return {"field": Prior(() if self.K == 2 else (self.K,), 2.5), "coupling": Prior((), 1.0)}

    def regression(self, site_shape: tuple[int, ...]) -> Regression:
        cells = np.ones(site_shape, bool) if self.mask is None else ~self.mask
        return Regression("field", cells=cells, no_offset=NO_OFFSET_ON_LABELS * (self.K > 2))

    def arrange(self, y: np.ndarray) -> np.ndarray:
        return y[None] if y.ndim == 2 else y

    def wraps_around(self) -> bool:
        return self.periodic

    def log_q(self, y: jax.Array, coupling: AnyArray, field: AnyArray = 0.0) -> jax.Array:
        holds = self._holds(y[..., None])[..., 0]
        agreements = sum(jnp.sum(holds * self._next_to(holds, axis, 1)) for axis in (1, 2))
        labelled = holds[1] if self.K == 2 else jnp.moveaxis(holds, 0, -1)
        return jnp.sum(field * labelled) + coupling * agreements

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        holds = self._holds(y.reshape(*layout.site_shape, -1))
        if self.K == 2:
            holds = holds[1] - holds[0]
        near: Any = sum(self._next_to(holds, axis, step) for axis in (-3, -2) for step in (1, -1))
        pull = inputs["coupling"] * near.reshape(*holds.shape[:-3], *y.shape)[..., blocks, :]
        if "field" in inputs:
            pull = pull + by_site("field", inputs, layout, blocks, trailing=int(self.K > 2))
        return shift * pull if self.K == 2 else level_change(pull, y[blocks], shift)

    def describe(
        self, y: np.ndarray, shift: Callable[[AnyArray], AnyArray], inputs: Inputs, layout: Layout
    ) -> Description | None:
        if "field" in inputs and inputs["field"].ndim > 1:
            return None
        names = sorted(inputs)

        def slopes(y: jax.Array) -> jax.Array:
            # The log-ratios are linear in a handful of inputs, with small whole slopes.
            at_zero = {k: jnp.zeros(v.shape) for k, v in inputs.items()}
            by_input = jax.jacfwd(
                lambda values: self.log_ratios(y, shift(y), slice(None), values, layout)
            )(at_zero)
            parts = [by_input[k].reshape(*by_input[k].shape[:3], -1) for k in names]
            return jnp.moveaxis(jnp.concatenate(parts, -1), -1, 1).astype(jnp.int8)

        keys = np.asarray(compiled(slopes, y, quick=y.size < 10**6)(y))

        def ratios(flat: AnyArray, inputs: Inputs) -> jax.Array:
            values = jnp.concatenate([jnp.ravel(inputs[k]) for k in names])
            return (flat.reshape(*keys.shape[:2], -1) * values[:, None]).sum(1)

        return Description(keys.reshape(-1, *y.shape), ratios)

    def colours(self, layout: Layout) -> np.ndarray:
        height, width = layout.site_shape
        count = 3 if self.periodic and (height % 2 or width % 2) else 2

        def stripes(side: int) -> np.ndarray:
            colour = np.arange(side) % 2
            if self.periodic and side % 2:
                colour[-1] = 2
            return colour

        return stack_groups(((stripes(height)[:, None] + stripes(width)) % count).ravel())

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        return []
