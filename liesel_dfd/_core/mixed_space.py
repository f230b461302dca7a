"""The space of rows whose columns are of several kinds. Saved models name this class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from .._jax.arrays import AnyArray
from .spaces import Labels, Moves, Space, along_moves

# The two moves of a continuous site, in sds. Any length gives the same conditional, but short
# moves keep the pseudo-observations that estimation puts on each move from flattening it.
_STEP = 1 / 32
_NAMES_SHOWN = 6


@dataclass(frozen=True, repr=False)
class Mixed(Space):
    """Binary, ordinal, categorical and continuous sites. Continuous ones hold the user's units."""

    kinds: tuple[str, ...]
    sizes: tuple[int, ...]
    """The number of levels of each site; 1 for a continuous one, which cannot be listed."""
    centres: tuple[float, ...]
    """The mean of each continuous site, and 0 for the others."""
    scales: tuple[float, ...]
    """The sd of each continuous site, and 1 for the others."""

    @classmethod
    def of(cls, kinds: Sequence[str], labels: Labels, y: np.ndarray) -> "Mixed":
        """The space of the table y (rows, sites), which has NaN in missing cells."""
        assert labels.levels is not None
        real, y = np.array(kinds) == "continuous", np.asarray(y, float)
        centres, scales = np.zeros(len(real)), np.ones(len(real))
        centres[real], scales[real] = np.nanmean(y[:, real], 0), np.nanstd(y[:, real], 0)
        if not np.all(scales > 0):
            name = labels.names[int(np.argmin(scales > 0))]
            raise ValueError(f"Column {name!r} is constant in the rows that are kept. Drop it.")
        sizes = tuple(max(len(levels), 1) for levels in labels.levels)
        return cls(tuple(kinds), sizes, (*centres.tolist(),), (*scales.tolist(),), labels=labels)

    def __repr__(self) -> str:
        names = (self.labels or Labels.numbered(len(self.kinds))).names
        groups: dict[str, list[str]] = {}
        for name, kind, size in zip(names, self.kinds, self.sizes, strict=True):
            counted = f" with {size} levels" if kind in ("ordinal", "categorical") else ""
            groups.setdefault(kind + counted, []).append(name)
        for own in groups.values():
            if len(own) > 5 * _NAMES_SHOWN:
                own[_NAMES_SHOWN:] = [f"and {len(own) - _NAMES_SHOWN} more"]
        return f"Mixed({'; '.join(f'{k}: {", ".join(own)}' for k, own in groups.items())})"

    @property
    def highest(self) -> tuple[int, ...]:
        return tuple(size - 1 for size in self.sizes)

    @property
    def continuous(self) -> tuple[int, ...]:
        return tuple(site for site, kind in enumerate(self.kinds) if kind == "continuous")

    def unordered_sites(self, sites: int) -> np.ndarray:
        return np.array(self.kinds) == "categorical"

    @property
    def is_continuous(self) -> np.ndarray:
        return np.array(self.kinds) == "continuous"

    @property
    def discrete_part(self) -> "Mixed":
        """The same sites, with the continuous ones held at 0."""
        return replace(self, kinds=tuple(k.replace("continuous", "ordinal") for k in self.kinds))

    @property
    def steps(self) -> np.ndarray:
        return _STEP * np.array(self.scales)

    def width(self, y: np.ndarray) -> int:
        return max(*self.sizes, 3 if self.continuous else 2)

    def alternatives(self, y: AnyArray, width: int) -> Moves:
        """A normal conditional is known from two moves, up and down, which stand for all."""
        moves = super().alternatives(y, width)
        if not self.continuous:
            return moves
        signs, real = along_moves([1, -1] + [0] * (width - 3)), self.is_continuous[:, None]
        shift = jnp.where(real, (signs * self.steps[:, None]).astype(y.dtype), moves.shift)
        return Moves(shift, jnp.where(real, signs != 0, moves.valid))

    def neighbours(self, y: AnyArray) -> Moves:
        shift, valid, _, _ = self.alternatives(y, self.width(y))
        unordered = np.isin(self.kinds, ("binary", "categorical"))[:, None]
        near = valid & (unordered | (jnp.abs(shift) == 1))
        return Moves(shift, near, down=unordered | (shift < 0), up=unordered | (shift > 0))

    def problem(self, y: np.ndarray) -> tuple[int, int | None, str] | None:
        if (endless := np.isinf(y)).any():
            row, site = np.argwhere(endless)[0].tolist()
            return row, site, "every value must be finite"
        return super().problem(np.where(self.is_continuous, 0, y))
