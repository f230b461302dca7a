"""Energies: anything that gives log-ratios of an unnormalised probability q."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import AnyArray
from .._jax.batches import map_in_batches
from .count_sums import conditional_terms
from .mixed_space import Mixed
from .spaces import Labels, Space

type Inputs = Mapping[str, AnyArray]
type Shapes = Mapping[str, tuple[int, ...]]

ALL = slice(None)
# Site values held at once while a log q is evaluated at neighbours.
_CELLS_AT_ONCE = 2**20
# Numbers that may be precomputed for the terms of one data set.
MAX_PRECOMPUTED = 2**25


class Layout(NamedTuple):
    """How one data set meets an energy."""

    site_shape: tuple[int, ...]
    per_row: frozenset[str]
    integer: bool
    """Whether a plain log q gets its observation as integers."""
    unit_steps: bool = True
    """Whether counts only ever move by one, which makes ratios of factorials cheap."""

    @property
    def sites(self) -> int:
        return math.prod(self.site_shape)

    def row_inputs(self, inputs: Inputs, row: AnyArray) -> dict[str, AnyArray]:
        """The inputs for the given row or rows."""
        return {k: jnp.asarray(v)[row] if k in self.per_row else v for k, v in inputs.items()}

    def observation(self, flat: jax.Array) -> jax.Array:
        return flat.reshape(self.site_shape).astype(int if self.integer else flat.dtype)


class Description(NamedTuple):
    """All that the log-ratios need from the data. Terms with equal keys are evaluated once."""

    keys: np.ndarray
    """Shape (k, blocks, rows)."""
    ratios: Callable[[AnyArray, Inputs], jax.Array]
    """From keys (k, terms) and the inputs to log-ratios (moves, terms)."""


@dataclass(frozen=True, eq=False)
class Energy:
    """An unnormalised distribution on a space. Only `space` and `log_q` are required."""

    coupling_name: ClassVar[str | None] = None
    """The input with one entry for each of the `pairs` of sites, if this is a network."""

    @property
    def space(self) -> Space:
        raise NotImplementedError

    def log_q(self, y: jax.Array, *args: Any, **inputs: Any) -> jax.Array:
        """The unnormalised log-probability of one observation."""
        raise NotImplementedError

    def __deepcopy__(self, memo: dict) -> Self:
        # Liesel copies its graph for each `update_state`, and tables are kept by energy.
        return self

    def _takes_floats(self, layout: Layout, inputs: Inputs) -> bool:
        """Whether log q accepts an observation of floats. One that indexes by it does not."""
        y = jax.ShapeDtypeStruct(layout.site_shape, jnp.result_type(float))
        try:
            jax.eval_shape(lambda y, v: self.log_q(y, **layout.row_inputs(v, 0)), y, dict(inputs))
        except (TypeError, ValueError, IndexError):
            return False
        return True

    def on(self, space: Space) -> Self:
        """This energy on the space that the user has named."""
        if space != self.space:
            raise ValueError(
                f"{type(self).__name__} lives on {self.space!r}, but got space={space!r}. "
                "Leave `space` out, or choose a family for that space."
            )
        return self

    def layout(
        self, shape: tuple[int, ...], integer: bool, inputs: Inputs, declared: frozenset[str]
    ) -> Layout:
        """Check the inputs' shapes against data of this shape. `declared` ones run over rows."""
        shapes = {name: np.shape(value) for name, value in inputs.items()}
        per_row = self.per_row(shape, shapes) | declared
        for name in per_row:
            if shapes[name][:1] != shape[:1]:
                raise ValueError(
                    f"`{name}` has one entry per row, but its shape is {shapes[name]} and the "
                    f"data's is {shape}. To change both, set model.auto_update = False first."
                )
        layout = Layout(shape[1:], frozenset(per_row), False)
        # Powers and products of unbounded counts would wrap around as integers.
        if integer and self.space.highest is None:
            integer = self.differences_log_q(False) and not self._takes_floats(layout, inputs)
        return layout._replace(integer=integer)

    def pairs(self, sites: int) -> np.ndarray:
        """The two sites of each coupling of a network, of shape (couplings, 2)."""
        raise NotImplementedError

    def per_row(self, shape: tuple[int, ...], inputs: Shapes) -> set[str]:
        """Check the inputs' shapes against the data's, and name those that run over rows."""
        return set()

    def check(self, y: np.ndarray, inputs: Inputs) -> None:
        """Refuse values of the data (rows, sites) or inputs that make no sense together.

        Inputs that depend on parameters may be left out.
        """

    def wraps_around(self) -> bool | None:
        """Whether opposite edges of a grid touch; None if the sites are not known to form one."""
        return None

    def active(self, layout: Layout) -> AnyArray:
        """Which sites are part of the model: True, or shape (sites, 1)."""
        return True

    def allows(self, y: AnyArray, shift: AnyArray, blocks: AnyArray, inputs: Inputs) -> AnyArray:
        """Which moves, of those that the space allows, lead to states with q > 0."""
        return True

    def capacity(self, y: jax.Array, inputs: Inputs) -> jax.Array:
        """The most that each site of each row can hold, where the rows' totals are fixed."""
        highest = self.space.highest
        most = y.sum(0) if highest is None else np.reshape(highest, (-1, 1))
        return jnp.broadcast_to(jnp.asarray(most, y.dtype), y.shape)

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        """log q(moved y) - log q(y), for y (sites, rows) and shift (moves, blocks, rows)."""

        def log_q(flat: jax.Array, row: jax.Array) -> jax.Array:
            return self.log_q(layout.observation(flat), **layout.row_inputs(inputs, row))

        here, there = at_neighbours(log_q, self.space, y, shift, blocks)
        return there - here

    def normal_conditionals(
        self, y: jax.Array, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> tuple[jax.Array, jax.Array]:
        """The mean and sd of continuous sites given the others, each of shape (blocks, rows)."""
        assert isinstance(self.space, Mixed)
        step = jnp.asarray(self.space.scales, y.dtype)[blocks, None]
        up, down = self.log_ratios(y, jnp.stack([step, -step]), blocks, inputs, layout)
        variance = -1 / (up + down)
        return y[blocks] + step * variance * (up - down) / 2, step * jnp.sqrt(variance)

    def log_weights(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        """`log_ratios` for any moves: -inf for those that lead to no state."""
        valid = self.space.allows(y, shift, blocks) & self.allows(y, shift, blocks, inputs)
        ratios = self.log_ratios(y, jnp.where(valid, shift, 0), blocks, inputs, layout)
        return jnp.where(valid & ~jnp.isnan(ratios), ratios, -jnp.inf)

    def count_terms(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array:
        """Minus the log of each site's full conditional on `Counts`, for y (sites, rows)."""
        return self._tilted_terms(y, inputs, layout)

    def count_means(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array:
        """The mean of each of those conditionals; NaN where it has none."""
        zero = jnp.zeros((), y.dtype)
        terms, gap = jax.jvp(partial(self._tilted_terms, y, inputs, layout), (zero,), (zero + 1,))
        return jnp.where(jnp.isfinite(terms), y + gap, jnp.nan)

    def _tilted_terms(
        self, y: jax.Array, inputs: Inputs, layout: Layout, tilt: AnyArray = None
    ) -> jax.Array:
        """`count_terms` for q times exp(tilt x count)."""
        layout, shared = layout._replace(unit_steps=False), layout.sites == 1 and not layout.per_row

        def ratios(y: jax.Array, shift: jax.Array) -> jax.Array:
            plain = self.log_ratios(y, shift, ALL, inputs, layout)
            return plain if tilt is None else plain + tilt * shift

        return conditional_terms(ratios, y, shared, layout.integer)

    def natural_parameters(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array | None:
        """The few numbers that fix each full conditional on `Counts`, shape (k, sites, rows)."""
        return None

    def natural_terms(self, y: AnyArray, natural: jax.Array) -> jax.Array:
        """`count_terms`, from the `natural_parameters`."""
        raise NotImplementedError

    def differences_log_q(self, described: bool) -> bool:
        """Whether log-ratios lose digits as log q grows, with or without `describe`."""
        return type(self).log_ratios is Energy.log_ratios and not described

    def independent(self, inputs: Collection[str]) -> bool:
        """Whether the sites are independent, with inputs of these names."""
        return False

    def draw(self, key: jax.Array, inputs: Inputs, layout: Layout, rows: int) -> jax.Array | None:
        """Exact draws of shape (sites, rows), where the energy has its own way to them."""
        return None

    def describe(
        self, y: np.ndarray, shift: Callable[[AnyArray], AnyArray], inputs: Inputs, layout: Layout
    ) -> Description | None:
        """Precompute what depends on the data alone, where that pays."""
        return None

    def colours(self, layout: Layout) -> np.ndarray:
        """Groups of blocks that can be resampled at once, one group to a row."""
        return np.arange(len(self.space.block_sites(layout.sites)))[:, None]

    def normalisable(self, inputs: Inputs) -> AnyArray | None:
        """Whether q has a finite sum, or None where only simulation can tell."""
        return None if self.space.endless else True

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        """A label for each position along each axis of an input; empty if there are none."""
        names = list(labels.names)
        return [names] * len(shape) if shape and set(shape) == {len(names)} else []

    def identified(self, name: str, values: np.ndarray) -> np.ndarray:
        """Values of an input, along a last axis, less any part that changes nothing."""
        return values


def at_neighbours(
    function: Callable[[jax.Array, jax.Array], jax.Array],
    space: Space,
    y: jax.Array,
    shift: AnyArray,
    blocks: AnyArray,
) -> tuple[jax.Array, jax.Array]:
    """`function(state, row number)` at each row, and at each of its neighbours.

    Neighbours are built a batch at a time, and again for a gradient, so that memory does not
    grow as rows x sites².
    """
    y = jnp.asarray(y).T
    blocks = jnp.arange(len(space.block_sites(y.shape[1])))[blocks]
    rows = jnp.arange(len(y))
    shift = jnp.broadcast_to(shift, (len(shift), len(blocks), len(y)))

    def at_block(row: jax.Array, block: jax.Array, shifts: jax.Array) -> jax.Array:
        return jax.vmap(lambda by: function(space.move(y[row], block, by), row))(shifts)

    def at_row(row: jax.Array, shifts: jax.Array) -> jax.Array:
        batch = _CELLS_AT_ONCE // (len(shift) * y.shape[1])
        return map_in_batches(lambda block, by: at_block(row, block, by), batch, blocks, shifts)

    batch = _CELLS_AT_ONCE // (len(shift) * len(blocks) * y.shape[1])
    there = map_in_batches(at_row, batch, rows, shift.T)
    return jax.vmap(function)(y, rows), jnp.swapaxes(there, 0, 2)
