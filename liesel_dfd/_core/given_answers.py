"""Each site's distribution given the cells of its row that are seen, at each posterior draw.

With c the row's blank cells, p(site | the other cells seen) is the average of the site's full
conditional over c, with weights q(row) / p(the site's own cell | the rest). So one set of
completions serves all sites. Where they are too many to list, one sample serves all draws too, by
reweighting. Its error then moves all draws alike, and does not widen the intervals.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import AnyArray, float_type
from .._jax.program import compiled
from .completions import Completions, possible_completions
from .conditionals import Conditionals
from .energy import Inputs
from .simulator import Simulator, Status, raise_unless_ok
from .spaces import Ordinal, Space

# Completions are drawn at this many of the posterior draws, and with up to so many sets of cells.
_ANCHORS, _VARIANTS = 16, 32
_FEWEST_DRAWN, _MOST_DRAWN, _MOST_LISTED = 2**9, 2**12, 2**15
# One drawn completion is worth the cost of this many listed ones: of levels, and of counts.
_RATHER_LIST, _RATHER_LIST_COUNTS = 2, 8
# A list of counts is too short if its ends have more than this weight.
_NEGLIGIBLE_END = 1e-5
# The numbers calculated at each draw that all rows with many blanks share, by default.
_SHARED_WORK = 2**21
# For one block of rows: the numbers calculated at each draw, and those kept of all draws.
_BLOCK_WORK, _BLOCK_RESULTS = 2**19, 2**25
_NORMALISER_TOLERANCE, _NORMALISER_STEPS = 1e-3, 500


class Block(NamedTuple):
    """The predictions for some rows."""

    rows: np.ndarray
    values: np.ndarray
    """Shape (rows, sites, levels or 1, draws)."""
    error: np.ndarray
    """The Monte Carlo standard error of one draw, shape (rows, sites, levels or 1)."""


class _Filled(NamedTuple):
    rows: np.ndarray
    y: np.ndarray
    """Shape (sites, completions, rows)."""
    log_density: np.ndarray
    """Of the distribution that each completion came from; infinite for padding."""
    at_end: np.ndarray
    """Whether a blank count is the last of its list."""


@dataclass(frozen=True, eq=False)
class GivenAnswers:
    """Rows with blank cells, and the inputs of their energy at each draw."""

    conditionals: Conditionals
    y: np.ndarray
    """Shape (rows, sites). Blank cells hold any value of the space."""
    gaps: np.ndarray
    """The cells to sum over. Where totals are fixed, that is all cells."""
    inputs: Callable[[Inputs], Inputs]
    """From one entry along axis 0 of `varying`."""
    varying: Inputs
    draws: int
    tops: np.ndarray | None = None
    """On counts, how far to list each site. Rows whose mass lies further out are drawn."""

    def blocks(
        self, key: jax.Array, rows: np.ndarray, completions: int | None = None
    ) -> Iterator[Block]:
        """The rows, in any order. `completions` is the most to list or draw for one."""
        counts = self._counts()[rows]
        most_listed, most_drawn = (completions, completions) if completions else self._most(counts)
        # Rows of about the same number of completions share a compiled program.
        kinds = np.where(counts <= most_listed, np.ceil(np.log2(counts) / 3), np.inf)
        left = np.isin(np.arange(len(self.y)), rows)
        for kind in np.unique(kinds[np.isfinite(kinds)]):
            own = kinds == kind
            for block in self._blocks_of(rows[own], int(counts[own].max())):
                left[block.rows] = False
                yield block
        if left.any():
            yield from self._blocks_of(np.flatnonzero(left), most_drawn, key)

    def _most(self, counts: np.ndarray) -> tuple[int, int]:
        """The default numbers to list and to draw."""
        levelled = self.conditionals.energy.space.highest is not None
        ratio = _RATHER_LIST if levelled else _RATHER_LIST_COUNTS
        many = max(int(np.count_nonzero(counts > ratio * _FEWEST_DRAWN)), 1)
        share = _SHARED_WORK // (many * self.conditionals.size * ratio)
        share = max(share, _FEWEST_DRAWN)
        return min(ratio * share, _MOST_LISTED), min(share, _MOST_DRAWN)

    @property
    def _listed_space(self) -> Space:
        space = self.conditionals.energy.space
        return space if self.tops is None else Ordinal((self.tops + 1).tolist())

    def _counts(self) -> np.ndarray:
        if not self._listed_space.keeps_total:
            return possible_completions(self._listed_space, self.gaps)
        with np.errstate(over="ignore"):
            return np.prod(self._capacity[:, :-1] + 1.0, axis=1)

    @cached_property
    def _capacity(self) -> np.ndarray:
        inputs = self.inputs({name: values[0] for name, values in self.varying.items()})
        room = self.conditionals.energy.capacity(jnp.asarray(self.y.T, float), inputs)
        return np.minimum(np.asarray(room, int).T, self.y.sum(1, keepdims=True))

    def _blocks_of(self, rows: np.ndarray, width: int, key: Any = None) -> Iterator[Block]:
        """With `width` completions for each row: drawn with the key, or else listed."""
        conditionals, draws = self.conditionals, self._numbered()
        kept = len(conditionals.sites) * max(conditionals.levels, 1) * self.draws
        most = max(1, min(_BLOCK_WORK // (width * conditionals.size), _BLOCK_RESULTS // kept))
        # Blocks of one round size share their compiled code, with other calls too.
        size = math.ceil(len(rows) / math.ceil(len(rows) / most))
        size += -size % 2 ** max(size.bit_length() - 4, 0)
        average = errors = None
        for start in range(0, len(rows), size):
            own = rows[start : start + size]
            if key is None:
                filled = self._listed(np.resize(own, size), width)
            else:
                filled = self._drawn(jax.random.fold_in(key, start), np.resize(own, size), width)
                errors = errors or compiled(self._errors, self._anchors(), filled)
            average = average or compiled(self._averages, draws, filled)
            values, at_end = (np.asarray(part)[: len(own)] for part in average(draws, filled))
            usable = np.isfinite(values.sum((0, 1, 2)))
            raise_unless_ok(np.where(usable, Status.OK, Status.NO_NORMALISER))
            error = errors(self._anchors(), filled) if errors else np.zeros(values.shape[:-1])
            block, whole = (
                Block(own, values, np.asarray(error)[: len(own)]),
                at_end < _NEGLIGIBLE_END,
            )
            if whole.any():
                yield block if whole.all() else Block(*(part[whole] for part in block))

    def _numbered(self, numbers: np.ndarray | None = None) -> tuple[np.ndarray, Inputs]:
        """Draws to map over. Their numbers give the length where nothing varies."""
        if numbers is None:
            return np.arange(self.draws), self.varying
        return numbers, {name: values[numbers] for name, values in self.varying.items()}

    def _anchors(self) -> tuple[np.ndarray, Inputs]:
        return self._numbered(np.arange(_ANCHORS) * self.draws // _ANCHORS)

    def _listed(self, rows: np.ndarray, width: int) -> _Filled:
        space, given = self._listed_space, self.y[rows]
        if space.keeps_total:
            room = self._capacity[rows]
            bases = room[:, :-1] + 1
            number = np.arange(width)[:, None, None]
            first = number // (bases.cumprod(1) // bases) % bases
            last = given.sum(1) - first.sum(2)
            real = (number[..., 0] < bases.prod(1)) & (last >= 0) & (last <= room[:, -1])
            y = np.where(real[..., None], np.dstack([first, last]), given)
        else:
            listed = Completions.planned(space, given, self.gaps[rows], width)
            count, number = np.bincount(listed.source), np.arange(width)[:, None]
            y, real = listed.y[count.cumsum() - count + number % count], number < count
        at_end = self.tops is not None and ((y == self.tops) & self.gaps[rows]).any(2)
        return _filled(rows, y, np.where(real, 0, np.inf), at_end)

    def _drawn(self, key: jax.Array, rows: np.ndarray, width: int) -> _Filled:
        """A sample that covers every draw and every site, as a mixture.

        Its parts are drawn at several anchors. In most, one cell that is seen is drawn too and
        then put back, which keeps the weights for that site from having heavy tails.
        """
        energy, layout = self.conditionals.energy, self.conditionals.layout
        sites, each = self.conditionals.sites, math.ceil(width / _ANCHORS)
        # For each row: the places in `sites` of the cells that are seen, after -1 for none.
        turns = [np.append(-1, np.flatnonzero(~gaps[sites])) for gaps in self.gaps[rows]]
        freed = np.array([np.resize(np.resize(turn, _VARIANTS), each) for turn in turns]).T
        source = np.tile(rows, each)
        gaps = self.gaps[source]
        free = gaps | (np.arange(layout.sites) == np.append(sites, -1)[freed.reshape(-1, 1)])
        simulator = Simulator(
            energy, layout, self.y[source], free=None if energy.space.keeps_total else free
        )
        anchors = self._anchors()
        y = simulator.draw_many(
            key, lambda one: layout.row_inputs(self.inputs(one), source), anchors[1], _ANCHORS
        )
        y = np.where(gaps, y, self.y[source]).reshape(_ANCHORS * each, len(rows), -1)
        filled = _filled(rows, y, np.zeros(y.shape[:2]))

        def log_parts(anchors: tuple, filled: _Filled, freed: jax.Array) -> jax.Array:
            def at(anchor: tuple) -> jax.Array:
                _, log_q, own = self._evaluate(anchor[1], filled)
                own = jnp.concatenate([own, jnp.zeros_like(own[:1])])
                return log_q - jnp.take_along_axis(own, freed[:, None], 0)

            return jax.lax.map(at, anchors)

        arguments = anchors, filled, freed[:_VARIANTS]
        logs = np.asarray(compiled(log_parts, *arguments)(*arguments))
        logs = logs.reshape(-1, *y.shape[:2])
        sizes = np.tile(np.bincount(np.arange(each) % _VARIANTS), _ANCHORS)
        density = [_log_mixture(logs[..., row], sizes) for row in range(len(rows))]
        return filled._replace(log_density=np.stack(density, 1).astype(float_type()))

    def _evaluate(self, draw: Inputs, filled: _Filled) -> tuple[jax.Array, ...]:
        """The conditionals, log q and the cells' log-probabilities, over (completions, rows)."""
        energy, layout = self.conditionals.energy, self.conditionals.layout
        shape, y = filled.y.shape[1:], jnp.reshape(filled.y, (layout.sites, -1))
        inputs = layout.row_inputs(self.inputs(draw), jnp.tile(filled.rows, shape[0]))

        def log_q(flat: jax.Array, row: AnyArray) -> jax.Array:
            return energy.log_q(layout.observation(flat), **layout.row_inputs(inputs, row))

        values, own = self.conditionals(y, inputs)
        logs = jax.vmap(log_q, (1, 0))(y, jnp.arange(y.shape[1])) if shape[0] > 1 else y[0] * 0
        return tuple(part.reshape(*part.shape[:-1], *shape) for part in (values, logs, own))

    def _weighted(self, draw: Inputs, filled: _Filled) -> tuple[jax.Array, jax.Array]:
        values, log_q, own = self._evaluate(draw, filled)
        if len(log_q) == 1:
            return values, jnp.ones_like(own)
        seen = ~jnp.asarray(self.gaps[:, self.conditionals.sites].T)[:, None, filled.rows]
        logs = log_q - filled.log_density - jnp.where(seen, own, 0)
        weights = jax.nn.softmax(jnp.where(log_q > -jnp.inf, logs, -jnp.inf), axis=1)
        return jnp.where(weights > 0, values, 0), weights

    def _averages(self, draws: tuple, filled: _Filled) -> tuple[jax.Array, jax.Array]:
        """The predictions; and each row's most weight at the ends of lists, at a typical draw."""

        def at(draw: tuple) -> tuple[jax.Array, Any]:
            values, weights = self._weighted(draw[1], filled)
            ends = jnp.sum(weights * filled.at_end, 1).max(0) if self.tops is not None else None
            return jnp.sum(weights * values, 2), ends

        values, ends = jax.lax.map(at, draws)
        return values.T, jnp.zeros(len(filled.rows)) if ends is None else ends.mean(0)

    def _errors(self, draws: tuple, filled: _Filled) -> jax.Array:
        def variance(draw: tuple) -> jax.Array:
            values, weights = self._weighted(draw[1], filled)
            centred = values - jnp.sum(weights * values, 2, keepdims=True)
            return jnp.sum((weights * centred) ** 2, 2)

        return jnp.sqrt(jax.lax.map(variance, draws).mean(0)).T


def _filled(
    rows: np.ndarray, y: np.ndarray, log_density: np.ndarray, at_end: Any = False
) -> _Filled:
    """From y of shape (completions, rows, sites)."""
    y = np.ascontiguousarray(np.moveaxis(y, 2, 0), float_type())
    return _Filled(
        rows.astype(np.int32),
        y,
        log_density.astype(float_type()),
        np.broadcast_to(at_end, log_density.shape),
    )


def _log_mixture(logs: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The log density of a pooled sample, from its parts' unnormalised ones (parts, sample).

    The parts' normalisers are estimated from the sample, as by Vardi (1985).
    """
    logs = logs - logs.mean(1, float, keepdims=True)
    largest = logs.max(0)
    densities, normalisers = np.exp(logs - largest), np.ones(len(logs))
    for _ in range(_NORMALISER_STEPS):
        mixture = (sizes / normalisers) @ densities
        old, normalisers = normalisers, densities @ (1 / mixture)
        if np.ptp(np.log(normalisers / old)) < _NORMALISER_TOLERANCE:
            break
    return largest + np.log(mixture)
