"""Draws from any energy: exact where the states can be listed, else by Gibbs sampling."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import AnyArray, as_key, float_type
from .._jax.program import compiled
from .._jax.progress import Step, progress
from .energy import ALL, Energy, Inputs, Layout
from .normal_sites import Collapsed
from .spaces import MAX_COUNT, along_moves

MAX_LISTED_STATES = 2**18
_MAX_LISTED_CELLS = 2**22
_WINDOW = 16
_PILOT_ROWS = 32
MAX_PILOT_SWEEPS = 2000
_MIN_SWEEPS = 10
_MOST_SETTLED_SWEEPS = 200


class Status(IntEnum):
    OK = 0
    LIST_TOO_SHORT = 1
    NOT_MIXED = 2
    NO_NORMALISER = 3


class SimulationError(ValueError):
    """The model cannot be simulated at the given parameters."""


def raise_unless_ok(status: AnyArray) -> None:
    status = np.ravel(status)
    which = f"{np.count_nonzero(status == status.max())} of {status.size} parameter sets"
    if status.max() == Status.NO_NORMALISER:
        raise SimulationError(
            f"The model has no normaliser at {which}: q is not finite, or does not fall as counts "
            "grow, so there is no distribution to draw from. A dispersion must be positive, or 0 "
            f"with a rate below 1; repulsions must not be negative; counts end at {MAX_COUNT:,}; "
            "the precision matrix of continuous columns must be positive definite. "
            "Use priors that keep the parameters there."
        )
    if status.max() != Status.OK:
        raise SimulationError(
            f"At {which}, Gibbs chains from opposite starts had not met after "
            f"{MAX_PILOT_SWEEPS:,} sweeps: the model has modes that the sampler cannot travel "
            "between. Use tighter priors, or pass `sweeps=` to dfd.simulate to accept draws from "
            "the modes of the observed rows."
        )


def _choose(uniform: jax.Array, log_weights: jax.Array) -> jax.Array:
    """An index along axis 0 for each position on the other axes, from one uniform each."""
    cumulative = jnp.cumsum(jax.nn.softmax(log_weights, axis=0), axis=0)
    level = (1 - uniform) * cumulative[-1]
    return jnp.sum(cumulative < level, axis=0)


@dataclass(frozen=True, eq=False)
class Simulator:
    """Draws a data set shaped like `template`, whose rows also give each row's fixed total."""

    energy: Energy
    layout: Layout
    template: np.ndarray
    sweeps: int | None = None
    """Run Gibbs chains for this long from the template, in place of the checked default."""
    list_counts: bool = False
    """Whether to list a single count up to a cut-off, which may turn out too short."""
    free: np.ndarray | None = None
    """The cells to draw, given that the template's others stay. By default, all."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "layout", self.layout._replace(unit_steps=False))
        object.__setattr__(self, "template", self.template.astype(float_type()))

    def draw(self, key: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        """One data set of shape (rows, sites), and its `Status`."""
        if self.energy.space.continuous:
            (key, normal_key), (discrete, inputs) = jax.random.split(key), self._collapsed(inputs)
            codes, status = discrete.draw(key, inputs)
            assert isinstance(discrete.energy, Collapsed)
            return discrete.energy.completed(normal_key, codes.T.astype(float), inputs).T, status
        usable = self._normalisable(inputs)
        if self.free is not None:
            y, status = self._draw_by_gibbs(key, inputs, usable)
        elif (y := self.energy.draw(key, inputs, self.layout, len(self.template))) is not None:
            status = jnp.asarray(Status.OK)
        elif self._listed_states():
            y, status = self._draw_listed(key, inputs)
        elif self._listed_values():
            y, status = self._draw_one_block(key, inputs)
        else:
            y, status = self._draw_by_gibbs(key, inputs, usable)
        usable &= jnp.all(y < MAX_COUNT - _WINDOW)
        y = jnp.where(self.energy.active(self.layout), y, 0).T
        return y.astype(int), jnp.where(usable, status, Status.NO_NORMALISER)

    def _collapsed(self, inputs: Inputs) -> tuple["Simulator", Inputs]:
        """The simulator of the discrete sites alone, and its inputs."""
        energy = Collapsed(self.energy, self.layout)
        inputs, layout = energy.prepare(inputs, self.template, self.free)
        codes = self.template.copy()
        codes[:, [*self.energy.space.continuous]] = 0
        return replace(self, energy=energy, layout=layout, template=codes), inputs

    def draw_many(
        self, seed: Any, inputs: Callable[[Inputs], Inputs], varying: Inputs, count: int
    ) -> np.ndarray:
        """`count` data sets; each at the `inputs` of one entry along axis 0 of `varying`."""
        with progress("Simulating", count, "data sets") as step:
            arguments = as_key(seed), inputs, jax.device_get(varying), count, step
            y, status = replace(self, list_counts=True)._draw_in_batches(*arguments)
            if np.max(status) == Status.LIST_TOO_SHORT:
                y, status = self._draw_in_batches(*arguments)
        raise_unless_ok(status)
        return y

    def _draw_in_batches(
        self, key: jax.Array, inputs: Callable[..., Inputs], varying: Inputs, count: int, step: Step
    ) -> tuple[np.ndarray, np.ndarray]:
        """One short call for each batch, so that progress shows and Ctrl-C ends the work."""
        size = int(np.clip(2**16 // self.template.size, 1, count)) if self.sweeps else 1
        small = np.max(self.energy.space.highest or 128) < 128

        def draw_one(item: Any) -> tuple[jax.Array, jax.Array]:
            y, status = self.draw(jax.random.fold_in(key, item[0]), inputs(item[1]))
            return y.astype(jnp.int8 if small else jnp.int32) if y.dtype.kind == "i" else y, status

        def items(start: int) -> Any:
            numbers = np.minimum(np.arange(start, start + size, dtype=np.int32), count - 1)
            return numbers, {name: values[numbers] for name, values in varying.items()}

        batch = partial(jax.lax.map, draw_one, batch_size=size if size > 1 else None)
        draw, parts = compiled(batch, items(0)), []
        for start in range(0, count, size):
            step.done = start
            parts.append(jax.tree.map(np.asarray, draw(items(start))))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:count], *parts)

    def settled(self, seed: Any, inputs: Inputs) -> "Simulator":
        """A simulator for many draws at these inputs, whose length is checked only once.

        Where chains do not meet, its draws stay in the modes of the template's rows.
        """
        if self.energy.space.continuous:
            discrete, inputs = self._collapsed(inputs)
            return replace(self, sweeps=discrete.settled(seed, inputs).sweeps)
        key, rows = as_key(seed), len(self.template)
        own = jax.eval_shape(lambda: self.energy.draw(key, inputs, self.layout, rows)) is not None
        exact = own or self._listed_states() or replace(self, list_counts=True)._listed_values()
        if exact and self.free is None:
            return self
        pilot = compiled(lambda k: self._meeting_time(k, inputs, self._normalisable(inputs)), key)
        return replace(self, sweeps=min(3 * int(pilot(key)[0]) + _MIN_SWEEPS, _MOST_SETTLED_SWEEPS))

    def _log_q(self, flat: jax.Array, inputs: Inputs, row: AnyArray) -> jax.Array:
        layout = self.layout
        return self.energy.log_q(layout.observation(flat), **layout.row_inputs(inputs, row))

    def _normalisable(self, inputs: Inputs) -> jax.Array:
        finite = jnp.isfinite(self._log_q(jnp.asarray(self.template[0]), inputs, 0))
        for value in inputs.values():
            finite &= ~jnp.isnan(value).any()
        known = self.energy.normalisable(inputs)
        if known is not None:
            return finite & known
        # A chain may never find the way out that all sites take together.
        far, farther = (jnp.full(self.layout.sites, count) for count in (2.0**21, 2.0**23))
        near, beyond = self._log_q(far, inputs, 0), self._log_q(farther, inputs, 0)
        return finite & ~((beyond >= near) & (beyond > -jnp.inf))

    def _distributions(self) -> int:
        """How many different distributions the rows have."""
        own = self.layout.per_row or self.energy.space.keeps_total or self.free is not None
        return len(self.template) if own else 1

    def _listed_states(self) -> bool:
        space, sites = self.energy.space, self.layout.sites
        if space.highest is None or space.keeps_total or sites > 18:
            return False
        states = math.prod((np.broadcast_to(space.highest, sites) + 1).tolist())
        return states <= MAX_LISTED_STATES and states * self._distributions() <= _MAX_LISTED_CELLS

    def _pick(self, key: jax.Array, log_weights: jax.Array) -> jax.Array:
        """An index for each row, from weights of shape (choices, distributions)."""
        if log_weights.shape[1] == len(self.template):
            return _choose(jax.random.uniform(key, log_weights.shape[1:]), log_weights)
        chances = jax.nn.softmax(log_weights[:, 0])
        return jax.random.choice(key, len(chances), (len(self.template),), p=chances)

    def _draw_listed(self, key: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        sizes = np.broadcast_to(np.asarray(self.energy.space.highest), self.layout.sites) + 1
        states = jnp.asarray(np.indices(sizes, np.int32).reshape(len(sizes), -1).T, float)
        rows = jnp.arange(self._distributions())
        log_q = jax.lax.map(
            lambda state: jax.vmap(lambda row: self._log_q(state, inputs, row))(rows),
            states,
            batch_size=max(1, 2**13 // len(rows)),
        )
        finite = jnp.isfinite(log_q.max(0)).all()
        return states[self._pick(key, log_q)].T, jnp.where(finite, Status.OK, Status.NO_NORMALISER)

    def _listed_values(self) -> int:
        """How many values to list for data that are one block; 0 if that cannot be done."""
        space = self.energy.space
        if len(space.block_sites(self.layout.sites)) > 1:
            return 0
        if space.keeps_total:
            count = int(self.template.sum(1).max()) + 1
        else:
            count = 1 << int(4 * self.template.max() + 128).bit_length() if self.list_counts else 0
        return count if count * self._distributions() <= _MAX_LISTED_CELLS else 0

    def _draw_one_block(self, key: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        y = jnp.asarray(self.template.T)
        some = y[:, : self._distributions()]
        values = jnp.arange(self._listed_values(), dtype=y.dtype)[:, None, None]
        log_weights = self._log_weights(some, values - some[0], ALL, inputs)[:, 0]
        drawn = self._pick(key, log_weights).astype(y.dtype)
        if self.energy.space.keeps_total:
            return jnp.stack([drawn, y.sum(0) - drawn]), jnp.asarray(Status.OK)
        complete = jnp.all(log_weights[-1] < log_weights.max(0) - 25)
        return drawn[None], jnp.where(complete, Status.OK, Status.LIST_TOO_SHORT)

    def _log_weights(
        self, y: jax.Array, shift: jax.Array, blocks: AnyArray, inputs: Inputs
    ) -> jax.Array:
        return self.energy.log_weights(y, shift, blocks, inputs, self.layout)

    def _resample(
        self, key: jax.Array, noise: jax.Array, y: jax.Array, blocks: jax.Array, inputs: Inputs
    ) -> Any:
        """Draw the given blocks from their conditional, or from a random window of it."""
        space, shape = self.energy.space, (len(blocks), y.shape[1])
        paired = space.keeps_total
        width = space.width(self.template) or MAX_COUNT
        if self._flips:
            own = y[blocks]
            ratios = self._log_weights(y, 1 - 2 * own[None], blocks, inputs)[0]
            flip = noise < ratios
            return y.at[blocks].set(jnp.where(flip, 1 - own, own))
        if width <= 2 * _WINDOW and not paired:
            shifts = jnp.arange(width, dtype=y.dtype)[:, None, None] - y[blocks]
        else:
            # The window's place and stride do not depend on y, which keeps the move exact.
            size, strides = min(_WINDOW, 2 * width), math.log(max(width / _WINDOW, 1), 4)
            place, scale = jax.random.uniform(key, (2, *shape))
            stride = 2 ** (2 * jnp.ceil(jnp.maximum(2 * scale - 1, 0) * strides).astype(int))
            steps = jnp.arange(size)[:, None, None] - (place * size).astype(int)
            shifts = (stride * steps).astype(y.dtype)
        choice = _choose(noise, self._log_weights(y, shifts, blocks, inputs))
        shift = jnp.take_along_axis(shifts, choice[None], axis=0)[0]
        return space.move_rows(y, blocks, shift)

    def _sweep(self, key: jax.Array, y: jax.Array, inputs: Inputs) -> jax.Array:
        colours = jnp.asarray(self.energy.colours(self.layout))
        # All at once, because XLA does not vectorise what it fuses into an update of y.
        key, noise_key = jax.random.split(key)
        sampler = jax.random.logistic if self._flips else jax.random.uniform
        noise = sampler(noise_key, (*colours.shape, y.shape[1]))

        def update(c: Any, y: jax.Array) -> jax.Array:
            new = self._resample(jax.random.fold_in(key, c), noise[c], y, colours[c], inputs)
            return self._where_free(new, y)

        # A CPU multiplies in full precision anyway, but asked to, takes a far slower loop.
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            return jax.lax.fori_loop(0, len(colours), update, y)

    def _where_free(self, new: jax.Array, old: jax.Array) -> jax.Array:
        return new if self.free is None else jnp.where(self.free.T, new, old)

    @property
    def _flips(self) -> bool:
        return self.energy.space.width(self.template) == 2 and not self.energy.space.keeps_total

    def _opposite_starts(self, y: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        if self.energy.space.endless:
            # The starts must enclose the mass, which may lie far above the template.
            ladder = jnp.minimum((y + 5) * along_moves(2.0 ** np.arange(23)), MAX_COUNT)
            best = self._log_weights(y, ladder - y, ALL, inputs).argmax(0)
            return jnp.zeros_like(y), jnp.minimum(2 * (y + 5) * 2**best, MAX_COUNT)
        return self.energy.space.extremes(y, self.energy.capacity(y, inputs))

    def _draw_by_gibbs(self, key: jax.Array, inputs: Inputs, usable: jax.Array) -> Any:
        # On a CPU, the default generator would take most of the time.
        philox = jax.random.wrap_key_data(jax.random.bits(key, (2,), "uint32"), impl="philox4x32")
        pilot_key, key = jax.random.split(philox)
        y, status = jnp.asarray(self.template.T), jnp.asarray(Status.OK)
        sweeps: AnyArray = self.sweeps
        if sweeps is None:
            meeting, met = self._meeting_time(pilot_key, inputs, usable)
            status = jnp.where(met, Status.OK, Status.NOT_MIXED)
            sweeps = jnp.where(met, 3 * meeting + _MIN_SWEEPS, 0)
        y = jax.lax.fori_loop(
            0, sweeps, lambda i, y: self._sweep(jax.random.fold_in(key, i), y, inputs), y
        )
        return y, status

    def _meeting_time(self, key: jax.Array, inputs: Inputs, usable: jax.Array) -> Any:
        """Sweeps until pairs of chains from opposite starts have all forgotten which is which.

        That is when each pair has, at least once, been no closer to its own starts than to the
        exchanged ones.
        """
        total, sites = self.template.shape
        count = total if self._distributions() > 1 else 0
        count = max(count, min(_PILOT_ROWS, max(1, 2**16 // sites)))
        rows = np.tile(np.arange(count) % total, 2)
        inputs = self.layout.row_inputs(inputs, rows)
        pilot = self if self.free is None else replace(self, free=self.free[rows])
        given = jnp.asarray(self.template[rows].T)
        starts = self._opposite_starts(given, inputs)
        low, high = (pilot._where_free(start, given)[:, :count] for start in starts)
        active = self.energy.active(self.layout)

        def distance(a: jax.Array, b: jax.Array) -> jax.Array:
            gap = jnp.abs(a - b) if self.energy.space.ordered else a != b
            return jnp.where(active, gap, 0).sum(0)

        def step(state: Any) -> Any:
            sweep, y, met = state
            y = pilot._sweep(jax.random.fold_in(key, sweep), y, inputs)
            a, b = y[:, :count], y[:, count:]
            own = distance(a, low) + distance(b, high)
            return sweep + 1, y, met | (own >= distance(a, high) + distance(b, low))

        sweeps, _, met = jax.lax.while_loop(
            lambda state: usable & ~state[2].all() & (state[0] < MAX_PILOT_SWEEPS),
            step,
            (0, jnp.hstack([low, high]), jnp.zeros(count, bool)),
        )
        return sweeps, met.all()
