"""Rows with missing cells, each replaced by several complete ones (Kim 2011).

Where a row has few possible completions, all are listed. Otherwise some are drawn from the model
given the cells that are seen, so that their number never grows with the row's gaps.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import AnyArray
from .._jax.memory import require_memory
from .energy import Energy, Inputs, Layout
from .simulator import Simulator
from .spaces import Space

# Listed completions have no Monte Carlo error, so this many times as many are worth their cost.
_RATHER_LIST = 1.5


def _sizes(space: Space, gaps: np.ndarray) -> np.ndarray:
    highest = np.asarray(np.inf if space.highest is None else space.highest, float)
    real = np.isin(range(gaps.shape[1]), space.continuous)
    return np.where(gaps, np.where(real, np.inf, highest) + 1, 1)


def possible_completions(space: Space, gaps: np.ndarray) -> np.ndarray:
    """In how many ways each row can be completed, which may be infinitely many."""
    with np.errstate(over="ignore"):
        return _sizes(space, gaps).prod(1)


@dataclass(frozen=True, eq=False)
class Completions:
    """Complete rows, in the order of the observations. Saved models name this class."""

    y: np.ndarray
    """Shape (completions, sites). A complete row is its own only completion."""
    source: np.ndarray
    """The observation that each one completes."""
    share: np.ndarray
    """Those of one observation add up to 1."""
    drawn: np.ndarray
    """Whether each was drawn, and not listed."""

    @classmethod
    def planned(cls, space: Space, y: np.ndarray, gaps: np.ndarray, draws: Any) -> "Completions":
        """With equal shares. Those to be drawn, `draws` to a row, start as copies of the row."""
        sizes, states = _sizes(space, gaps), possible_completions(space, gaps)
        listed = states <= _RATHER_LIST * np.asarray(draws)
        count = np.where(listed, states, draws).astype(int)
        job = f"Filling the missing cells in {count.sum():,} ways"
        require_memory(48.0 * count.sum() * y.shape[1], job, "Use a sample of the rows.")
        source = np.repeat(np.arange(len(y)), count)
        number = np.arange(len(source)) - np.repeat(count.cumsum() - count, count)
        filled = y.astype(np.promote_types(y.dtype, np.int32) if y.dtype.kind != "f" else y.dtype)
        filled, some = filled[source], np.flatnonzero((listed & gaps.any(1))[source])
        # The digits of a completion's number, with each missing cell's size as its base.
        bases = sizes[source[some]].astype(int)
        digits = number[some, None] // (bases.cumprod(1) // bases) % bases
        filled[some] = np.where(bases > 1, digits, filled[some])
        return cls(filled, source, 1 / count[source], ~listed[source])

    @cached_property
    def open(self) -> np.ndarray:
        """The numbers of the completions that are not the only one of their row."""
        return np.flatnonzero(np.bincount(self.source)[self.source] > 1)

    def draw(
        self,
        key: jax.Array,
        energy: Energy,
        layout: Layout,
        gaps: np.ndarray,
        inputs: Inputs,
        sweeps: int | None,
    ) -> tuple[jax.Array, jax.Array]:
        """New values for ``y[drawn]``, by Gibbs sampling from the old; and the `Status`."""
        source = self.source[self.drawn]
        simulator = Simulator(energy, layout, self.y[self.drawn], sweeps, free=gaps[source])
        return simulator.draw(key, layout.row_inputs(inputs, source))

    def with_drawn(self, y: AnyArray) -> "Completions":
        filled = self.y.copy()
        filled[self.drawn] = y
        return replace(self, y=filled)

    def log_q(self, energy: Energy, layout: Layout, inputs: Inputs) -> jax.Array:
        """Of the completions that are `open`."""

        def one(flat: jax.Array, row: jax.Array) -> jax.Array:
            return energy.log_q(layout.observation(flat), **layout.row_inputs(inputs, row))

        return jax.vmap(one)(jnp.asarray(self.y[self.open], float), self.source[self.open])

    def shares(self, log_weights: np.ndarray) -> np.ndarray:
        """The shares of all completions, from unnormalised log-weights of the `open` ones."""
        logs = np.zeros(len(self.source))
        logs[self.open] = np.nan_to_num(log_weights, nan=-1e300, neginf=-1e300)
        firsts = np.flatnonzero(np.diff(self.source, prepend=-1))
        weights = np.exp(logs - np.maximum.reduceat(logs, firsts)[self.source])
        return weights / np.add.reduceat(weights, firsts)[self.source]
