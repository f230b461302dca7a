"""Spaces: which states exist, and which of them are neighbours.

A state changes one *block* at a time. A block is a site, or a pair of sites on `FixedTotal`.
In JAX code, data have shape (sites, rows) and moves (moves, blocks, rows): with the long axis
last, XLA's loops run two to three times as fast. NumPy checks take (rows, sites).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import AnyArray

# Above this, float32 no longer tells a count from its neighbour.
MAX_COUNT = 2**24 - 2


class Moves(NamedTuple):
    """Changes to one block each. The fields broadcast to (moves, blocks, rows)."""

    shift: AnyArray
    """What the move adds to the site; for a pair, what passes from the second to the first."""
    valid: AnyArray
    """Whether the move stays in the space."""
    down: AnyArray = True
    """Whether the move leads to a predecessor y⁻, and so has the DFD's term r²."""
    up: AnyArray = True
    """Whether the move leads to a successor y⁺, and so has the DFD's term -2s."""


def along_moves(values: Sequence[int] | np.ndarray) -> np.ndarray:
    """One value for each move, shaped to broadcast against (moves, blocks, rows)."""
    return np.asarray(values)[:, None, None]


_STEPS = along_moves([-1, 1])


def _whole_number(value: object, what: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{what} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def _one_or_per_site(value: Any, what: str, least: int) -> int | tuple[int, ...]:
    entries = tuple(_whole_number(entry, what, least) for entry in np.ravel(value).tolist())
    return entries if np.ndim(value) else entries[0]


@dataclass(frozen=True)
class Labels:
    """What the user calls the sites, and each site's values."""

    names: tuple[str, ...]
    levels: tuple[tuple[Any, ...], ...] | None = None

    @classmethod
    def numbered(cls, sites: int) -> "Labels":
        return cls(tuple(map(str, range(sites))))


@dataclass(frozen=True)
class Space:
    """The states that one observation can take."""

    labels: Labels | None = field(default=None, compare=False, repr=False, kw_only=True)
    ordered: ClassVar[bool] = True
    keeps_total: ClassVar[bool] = False
    """Whether every move leaves the sum of a row as it is."""
    endless: ClassVar[bool] = False
    """Whether a block has infinitely many values."""

    @property
    def highest(self) -> int | tuple[int, ...] | None:
        """The largest value of all sites or of each, or None where there is none."""
        raise NotImplementedError

    @property
    def continuous(self) -> tuple[int, ...]:
        """The sites that hold real numbers, and are normal given the others."""
        return ()

    def unordered_sites(self, sites: int) -> np.ndarray:
        """Which sites hold labels without an order. Two values count as ordered."""
        return np.full(sites, not self.ordered and self.highest != 1)

    def neighbours(self, y: AnyArray) -> Moves:
        """The moves to the states next to each row."""
        shift = _STEPS.astype(y.dtype)
        return Moves(shift, self.allows(y, shift), down=_STEPS < 0, up=_STEPS > 0)

    def alternatives(self, y: AnyArray, width: int) -> Moves:
        """The moves to every other value of each block, which has at most `width` values."""
        size = self._ceiling(y) + 1
        ahead = along_moves(range(1, width)).astype(y.dtype)
        return Moves(jnp.where(y + ahead < size, ahead, ahead - size), ahead < size)

    def width(self, y: np.ndarray) -> int | None:
        """The most values that one block can take, or None if there is no end to them."""
        return None if self.highest is None else int(np.max(self.highest)) + 1

    def allows(self, y: AnyArray, shift: AnyArray, blocks: AnyArray = slice(None)) -> AnyArray:
        """Whether shifting the given blocks of each row stays in the space."""
        moved = y[blocks] + shift
        return (moved >= 0) & (moved <= self._ceiling(y)[blocks])

    def block_sites(self, sites: int) -> np.ndarray:
        """The sites of each block, of shape (blocks, sites in a block)."""
        return np.arange(sites)[:, None]

    def move(self, row: jax.Array, block: AnyArray, shift: AnyArray) -> jax.Array:
        """One flat row, after one move."""
        return row + jnp.where(jnp.arange(row.size) == block, shift, 0)

    def move_rows(self, y: jax.Array, blocks: jax.Array, shift: jax.Array) -> jax.Array:
        """All rows, after a move of shape (blocks, rows) in blocks that share no site."""
        return y.at[blocks].set(y[blocks] + shift)

    def extremes(self, y: jax.Array, capacity: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each row, two states that moves can reach and that lie far apart."""
        return jnp.zeros_like(y), capacity

    def problem(self, y: np.ndarray) -> tuple[int, int | None, str] | None:
        """The first row and site of these whole numbers that is outside the space, and why."""
        ceiling = np.broadcast_to(MAX_COUNT if self.highest is None else self.highest, y.shape[1:])
        outside = (y < 0) | (y > ceiling)
        if not outside.any():
            return None
        row, site = np.unravel_index(outside.argmax(), y.shape)
        return int(row), int(site), f"{self!r} takes whole numbers from 0 to {ceiling[site]} there"

    def _ceiling(self, y: AnyArray) -> jax.Array:
        highest = MAX_COUNT + 1 if self.highest is None else self.highest
        return jnp.broadcast_to(np.asarray(highest, y.dtype), len(y))[:, None]


@dataclass(frozen=True)
class Cyclic(Space):
    """Values 0 to K-1 on a circle: the successor of K-1 is 0.

    Examples
    --------
    >>> dfd.Cyclic(12).highest
    11
    """

    K: int
    ordered: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "K", _whole_number(self.K, "The number of values K", 2))

    @property
    def highest(self) -> int:
        return self.K - 1

    def neighbours(self, y: AnyArray) -> Moves:
        if self.K == 2:
            return self.alternatives(y, 2)
        shift = jnp.stack([jnp.where(y > 0, -1, self.K - 1), jnp.where(y < self.K - 1, 1, -y)])
        return Moves(shift.astype(y.dtype), True, down=_STEPS < 0, up=_STEPS > 0)

    def alternatives(self, y: AnyArray, width: int) -> Moves:
        if self.K == 2:
            return Moves(1 - 2 * y[None], True)
        return super().alternatives(y, width)._replace(valid=True)


@dataclass(frozen=True)
class Binary(Cyclic):
    """Values 0 and 1. It is `Cyclic(2)`: both moves flip the bit."""

    K: int = field(default=2, init=False, repr=False)


@dataclass(frozen=True)
class Categorical(Cyclic):
    """Labels 0 to K-1 with no order: every other label is a neighbour.

    The DFD on this space is the sum of the cyclic ones over all K-1 step lengths, so
    renaming the labels does not change it.
    """

    def neighbours(self, y: AnyArray) -> Moves:
        return self.alternatives(y, self.K)


@dataclass(frozen=True)
class Ordinal(Space):
    """Ordered values 0 to K-1 that do not wrap. `K` is one number, or one for each site.

    Examples
    --------
    >>> dfd.Ordinal([4, 5, 5]).highest
    (3, 4, 4)
    """

    K: int | Sequence[int]

    def __post_init__(self) -> None:
        object.__setattr__(self, "K", _one_or_per_site(self.K, "The number of levels K", 2))

    @property
    def highest(self) -> int | tuple[int, ...]:
        return self.K - 1 if isinstance(self.K, int) else tuple(k - 1 for k in self.K)


@dataclass(frozen=True)
class Counts(Space):
    """Values 0, 1, 2, ... without an upper end."""

    endless: ClassVar[bool] = True

    @property
    def highest(self) -> None:
        return None


@dataclass(frozen=True)
class FixedTotal(Space):
    """Counts whose sum over the sites is fixed. A move takes one unit to another site.

    Every such move counts as both a predecessor and a successor, so the order of the sites
    does not matter. The pseudolikelihood conditions on the sum of each pair of sites.

    Parameters
    ----------
    total
        The sum of every row. By default each row keeps its own.
    maximum
        The most that a site can hold: one number, or one for each site. With 1, rows are
        binary with a fixed number of ones.
    """

    total: int | None = None
    maximum: int | Sequence[int] | None = None
    keeps_total: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.total is not None:
            object.__setattr__(self, "total", _whole_number(self.total, "The total", 1))
        if self.maximum is not None:
            object.__setattr__(self, "maximum", _one_or_per_site(self.maximum, "The maximum", 1))

    @property
    def highest(self) -> int | tuple[int, ...] | None:
        return tuple(self.maximum) if isinstance(self.maximum, Sequence) else self.maximum

    def neighbours(self, y: AnyArray) -> Moves:
        return super().neighbours(y)._replace(down=True, up=True)

    def alternatives(self, y: AnyArray, width: int) -> Moves:
        first = y[self.block_sites(len(y))[:, 0]]
        ahead = jnp.arange(1, width, dtype=y.dtype)[:, None, None]
        shift = jnp.where(first + ahead < width, ahead, ahead - width)
        return Moves(shift, self.allows(y, shift))

    def width(self, y: np.ndarray) -> int:
        fullest_pair = int(np.sort(y, axis=1)[:, -2:].sum(axis=1).max())
        return max(2, min(fullest_pair + 1, super().width(y) or fullest_pair + 1))

    def allows(self, y: AnyArray, shift: AnyArray, blocks: AnyArray = slice(None)) -> AnyArray:
        first, second = jnp.asarray(self.block_sites(len(y)))[blocks].T
        return super().allows(y, shift, first) & super().allows(y, -shift, second)

    def block_sites(self, sites: int) -> np.ndarray:
        return np.stack(np.triu_indices(sites, 1), axis=1)

    def move(self, row: jax.Array, block: AnyArray, shift: AnyArray) -> jax.Array:
        first, second = jnp.asarray(self.block_sites(row.size))[block]
        return super().move(super().move(row, first, shift), second, -shift)

    def move_rows(self, y: jax.Array, blocks: jax.Array, shift: jax.Array) -> jax.Array:
        return jax.vmap(self.move, (1, None, 0), 1)(y, blocks[0], shift[0])

    def extremes(self, y: jax.Array, capacity: jax.Array) -> tuple[jax.Array, jax.Array]:
        def fill(room: jax.Array) -> jax.Array:
            return jnp.clip(y.sum(0) - (room.cumsum(0) - room), 0, room)

        return fill(capacity), fill(capacity[::-1])[::-1]

    def problem(self, y: np.ndarray) -> tuple[int, int | None, str] | None:
        if y.shape[1] < 2:
            return 0, None, f"{self!r} needs at least two sites"
        totals = y.sum(axis=1)
        if self.total is not None and (totals != self.total).any():
            row = int((totals != self.total).argmax())
            return row, None, f"its sum is {totals[row]:g}, but {self!r} fixes it at {self.total}"
        return super().problem(y)
