"""A data set laid out for a loss, with repeats evaluated once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from .._jax.arrays import AnyArray, distinct, float_type, padded
from .._jax.memory import require_memory
from .._jax.program import compiled
from .completions import Completions
from .energy import ALL, Energy, Inputs, Layout
from .grouped import BY, Grouped, without_groups
from .losses import Loss
from .rows import Rows
from .spaces import Moves

# What a sum over counts weighs in memory, in moves.
_COUNT_NODES = 40


class Terms(NamedTuple):
    """The distinct terms of a loss, where an energy can tell them from the data alone."""

    keys: np.ndarray
    moves: Moves
    ratios: Callable[[AnyArray, Inputs], jax.Array]
    position: np.ndarray
    """For each distinct row and block, which term it is."""


@dataclass(frozen=True, eq=False)
class LossTable:
    """The *units* of a loss and their weights. A unit is a distinct row or a distinct term."""

    energy: Energy
    loss: Loss
    layout: Layout
    width: int
    """The most values that a block can take; only the pseudolikelihood reads it."""
    y: AnyArray
    """The distinct rows, padded, of shape (sites, rows)."""
    position: np.ndarray
    """For each observation, or each of its completions, which row it is."""
    observed: Rows
    completions: Completions | None = None
    terms: Terms | None = None
    groups: np.ndarray | None = None
    """The group of each distinct row, under `by`."""

    @property
    def rows(self) -> int:
        return self.y.shape[1]

    @cached_property
    def members(self) -> sparse.csr_array:
        """The share that each row has in each observation, shape (observations, rows)."""
        count, filled = self.observed.count, self.completions
        source, share = (filled.source, filled.share) if filled else (np.arange(count), 1.0)
        entries = np.broadcast_to(share, source.shape), (source, self.position)
        return sparse.csr_array(entries, shape=(count, self.rows))

    @cached_property
    def counts(self) -> np.ndarray:
        """How much of the data each row stands for. Plain rows count 1 each."""
        return self.observed.mass() @ self.members

    def independent_scores(self, by_row: np.ndarray) -> np.ndarray:
        """Centred scores S, with S'S = J if the observations are independent."""
        centred, squares = by_row - self.counts @ by_row / self.counts.sum(), self.observed.mass(2)
        if self.completions is None:
            squares = squares @ self.members
        else:
            centred = self.members @ centred
        centred *= np.sqrt(squares)[:, None]
        return centred

    def own_inputs(self, inputs: Inputs) -> Inputs:
        """The inputs, with those that run over observations repeated for their completions."""
        filled = self.completions
        inputs = self.layout.row_inputs(inputs, filled.source) if filled else inputs
        return inputs if self.groups is None else {**inputs, BY: self.groups}

    def in_group(self, inputs: Inputs, group: AnyArray) -> tuple["LossTable", Inputs]:
        """The table and inputs without `by`, for rows that are all in this group."""
        assert isinstance(self.energy, Grouped)
        plain = replace(self, energy=self.energy.inner, layout=without_groups(self.layout))
        return plain, self.energy.of_group(inputs, group)

    @cached_property
    def incidence(self) -> sparse.csr_array:
        """How often each unit occurs in each row, shape (rows, units)."""
        if self.terms is None:
            return sparse.eye_array(self.rows, format="csr")
        row = np.indices(self.terms.position.shape)[0].ravel()
        entries = (np.ones(row.size), (row, self.terms.position.ravel()))
        return sparse.csr_array(entries, shape=(self.rows, self.terms.keys.shape[1]))

    @cached_property
    def weight(self) -> np.ndarray:
        """How often each unit was observed."""
        return (self.counts @ self.incidence).astype(self.y.dtype)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the log-ratios: moves, blocks, units."""
        moves = len(jax.eval_shape(self._moves, self.y).shift)
        if self.terms is not None:
            return moves, 1, self.terms.keys.shape[1]
        return moves, len(self.energy.space.block_sites(self.layout.sites)), self.rows

    def _moves(self, y: AnyArray, inputs: Inputs | None = None) -> Moves:
        moves = self.loss.moves(self.energy.space, y, self.width)
        valid = moves.valid & self.energy.active(self.layout)
        if inputs is not None:
            valid = valid & self.energy.allows(y, moves.shift, ALL, inputs)
        # A log q need not be defined outside its space, so invalid moves stay where they are.
        shift = moves.shift if valid is True else jnp.where(valid, moves.shift, 0)
        return moves._replace(shift=shift, valid=valid)

    def ratios(self, inputs: Inputs) -> tuple[jax.Array, Moves]:
        """The log-ratios of all units, and the moves that they belong to."""
        inputs = self.own_inputs(inputs)
        if self.terms is not None:
            moves = self.terms.moves
            ratios = self.terms.ratios(self.terms.keys, inputs)[:, None]
        else:
            y = jnp.asarray(self.y)
            moves = self._moves(y, inputs)
            ratios = self.energy.log_ratios(y, moves.shift, ALL, inputs, self.layout)
        return jnp.where(moves.valid, ratios, 0), moves

    def count_terms(self, inputs: Inputs) -> jax.Array | None:
        """The loss of each block and unit, where it is no function of the log-ratios."""
        if not self.loss.sums_counts:
            return None
        return self.energy.count_terms(jnp.asarray(self.y), self.own_inputs(inputs), self.layout)

    def is_likelihood(self, inputs: Collection[str]) -> bool:
        """Whether each row's loss is minus its log-likelihood, with inputs of these names."""
        space = self.energy.space
        conditional = self.loss.conditional or (self.loss.bounded and self.shape[0] == 1)
        one_block = len(space.block_sites(self.layout.sites)) == 1
        return conditional and (one_block or self.energy.independent(inputs))

    def losses(self, inputs: Inputs) -> jax.Array:
        """The loss of each unit."""
        if (terms := self.count_terms(inputs)) is not None:
            return terms.sum(0)
        return self.loss.terms(*self.ratios(inputs)).sum(0)

    def by_observation(self, units: np.ndarray) -> np.ndarray:
        """Sum values along a first axis of units into one along the observations."""
        return self.members @ (self.incidence @ units)

    def by_block(self, terms: np.ndarray) -> np.ndarray:
        """Spread values of shape (blocks, units) out to (observations, blocks)."""
        return self.members @ (terms.T if self.terms is None else terms[0, self.terms.position])


def dense_table(energy: Energy, loss: Loss, layout: Layout, y: AnyArray, width: int) -> LossTable:
    """A table with one unit for each row of `y`, which may be a tracer."""
    flat = y.reshape(len(y), -1).T
    flat = (
        np.ascontiguousarray(flat, float_type())
        if isinstance(y, np.ndarray)
        else flat.astype(float)
    )
    loss = loss.on(energy.space)
    layout = layout._replace(unit_steps=loss.sums_counts or not loss.conditional)
    return LossTable(energy, loss, layout, width, flat, np.arange(len(y)), Rows(len(y)))


def build_table(
    energy: Energy,
    loss: Loss,
    layout: Layout,
    y: np.ndarray,
    inputs: Inputs,
    observed: Rows,
    completions: Completions | None,
) -> LossTable:
    """A table of checked data (rows, sites). Only the shapes and types of `inputs` are read."""
    y = completions.y if completions else y
    width = (energy.space.width(y) or 0) if loss.conditional else 0
    groups = observed.group
    if groups is not None and completions:
        groups = groups[completions.source]
    if layout.per_row - (set() if groups is None else {BY}):
        rows, position = y, np.arange(len(y))
    else:
        rows, position = distinct(y if groups is None else np.column_stack([y, groups]))
        rows = padded(rows, len(y))
        if groups is not None:
            rows, groups = rows[:, :-1], rows[:, -1].astype(np.int32)
    table = dense_table(energy, loss, layout, rows, width)
    table = replace(table, position=position, observed=observed, completions=completions)
    if groups is not None:
        table, inputs = replace(table, groups=groups), {**inputs, BY: groups}
    moves, blocks, _ = table.shape
    require_memory(
        32.0 * (_COUNT_NODES if table.loss.sums_counts else moves) * len(rows) * blocks,
        f"A loss over {len(rows):,} distinct rows with {moves * blocks:,} neighbours each",
        "Use fewer rows or sites"
        + (", or LogisticRatio, which has two neighbours a site." if moves > 2 else "."),
    )
    return table if table.loss.sums_counts else replace(table, terms=_distinct_terms(table, inputs))


def _distinct_terms(table: LossTable, inputs: Inputs) -> Terms | None:
    description = table.energy.describe(
        table.y, lambda y: table._moves(y).shift, inputs, table.layout
    )
    if description is None:
        return None
    moves, blocks, rows = table.shape

    def kinds(y: jax.Array) -> Moves:
        return table._moves(y)._replace(shift=None)

    kind = jax.device_get(compiled(kinds, table.y, quick=True)(table.y))
    valid = np.broadcast_to(kind.valid, table.shape).astype(description.keys.dtype)
    keys, position = distinct(
        np.concatenate([valid, description.keys]).T.reshape(rows * blocks, -1)
    )
    keys = np.ascontiguousarray(padded(keys, rows * blocks).T)
    kind = kind._replace(valid=keys[:moves, None] > 0)
    return Terms(keys[moves:], kind, description.ratios, position.reshape(rows, blocks))
