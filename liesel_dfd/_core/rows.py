"""What each row of a data set stands for. Saved models name this class and its fields."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._jax.memory import require_memory

# Whatever repeats rows holds several arrays of that length.
_BYTES_PER_COPY = 64.0


@dataclass(frozen=True, eq=False)
class Rows:
    """One entry for each row. Without any, rows are independent and each is seen once."""

    count: int
    weights: np.ndarray | None = None
    """Sampling weights, on any scale. A row of weight 0 says nothing."""
    frequencies: np.ndarray | None = None
    """How many observations the row stands for."""
    cluster: np.ndarray | None = None
    """Codes from 0. Only rows of different clusters are independent."""
    labels: Any = None
    """The index of the user's table."""
    group: np.ndarray | None = None
    """The codes of `by`, as its variable now holds them."""

    def __deepcopy__(self, memo: dict) -> "Rows":
        return self

    @property
    def described(self) -> dict[str, np.ndarray]:
        """What sets these rows apart from plain ones, by the name of its option."""
        parts = {name: getattr(self, name) for name in ("weights", "frequencies", "cluster")}
        return {name: values for name, values in parts.items() if values is not None}

    @property
    def copies(self) -> np.ndarray:
        return np.ones(self.count, int) if self.frequencies is None else self.frequencies

    @property
    def counted(self) -> np.ndarray:
        """The copies of the rows that have a weight."""
        return self.copies if self.weights is None else self.copies * (self.weights > 0)

    @cached_property
    def each(self) -> np.ndarray:
        """The weight of one copy, scaled so that all add up to Kish's effective sample size."""
        if self.weights is None:
            return np.ones(self.count)
        weights = self.weights / self.weights.max()
        return weights * (self.copies @ weights) / (self.copies @ weights**2)

    def mass(self, power: int = 1) -> np.ndarray:
        """The sum over each row's copies of this power of their weight."""
        return self.copies * self.each**power

    def repeated(self, most: float = np.inf) -> np.ndarray:
        """Each row's number as often as it was seen; in proportion, where that exceeds `most`."""
        total = self.copies.sum()
        share, job = min(1, most / total), f"Repeating the rows to all {total:,} observations"
        require_memory(_BYTES_PER_COPY * share * total, job, "Use a table of a sample of them.")
        return np.repeat(np.arange(self.count), np.ceil(share * self.copies).astype(int))

    def take(self, rows: np.ndarray) -> "Rows":
        parts = {name: values[rows] for name, values in self.described.items()}
        labels = None if self.labels is None else self.labels[rows]
        parts |= {} if self.group is None else {"group": self.group[rows]}
        return replace(self, count=len(rows), labels=labels, **parts)  # type: ignore[arg-type]

    def without(self, unused: np.ndarray) -> "Rows":
        """The same rows, with no weight on those where `unused` is True."""
        weights = 1.0 if self.weights is None else self.weights
        return replace(self, weights=np.where(unused, 0.0, weights)) if unused.any() else self
