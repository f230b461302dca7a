"""Checked data, as they sit in a model's state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import jax
import numpy as np
import pandas as pd

from .._core.energy import Energy, Layout
from .._core.rows import Rows
from .._core.spaces import Labels, Space
from .._jax.fingerprint import digest
from .columns import as_pandas, preview
from .rows import require_enough

type Missing = Literal["raise", "drop", "impute"]

_RECODE = "For other codings, use dfd.encode."
BOTH_CHOICES = (
    "Pass missing='impute' to use every cell that is seen, or missing='drop' to leave those "
    "rows out."
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Observations:
    """Data that passed the checks.

    As a pytree it has no leaves, so Goose does not copy it for each chain, and what is derived
    from it can be kept beside it.
    """

    fingerprint: bytes
    codes: np.ndarray = field(compare=False, repr=False)
    """Shape (rows, sites), in the smallest unsigned type, or float if a site is continuous.

    Missing cells hold a placeholder.
    """
    site_shape: tuple[int, ...]
    integer: bool
    derived: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    given_rows: Rows | None = field(default=None, compare=False, repr=False)
    gaps: np.ndarray | None = field(default=None, compare=False, repr=False)
    """Which cells are missing, if any are."""
    grouping: bytes = b""
    """The fingerprint of the rows' groups. Models of the same data may differ in it."""

    @property
    def rows(self) -> Rows:
        return self.given_rows or Rows(len(self.codes))

    @property
    def with_gaps(self) -> np.ndarray:
        """The codes, with NaN in the missing cells."""
        return self.codes if self.gaps is None else np.where(self.gaps, np.nan, self.codes)

    @property
    def incomplete(self) -> np.ndarray:
        """The numbers of the rows that have a weight and cells to be imputed."""
        lacking = False if self.gaps is None else self.gaps.any(1)
        return np.flatnonzero(lacking & (self.rows.mass() > 0))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.codes), *self.site_shape)

    def remember(self, key: Any, make: Callable[[], Any]) -> Any:
        """`make()`, computed once and outside any trace that is open."""
        key = (key, jax.config.jax_enable_x64)
        if key not in self.derived:
            with jax.core.eval_context():
                self.derived[key] = make()
        return self.derived[key]

    def __deepcopy__(self, memo: dict) -> "Observations":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"derived": {}}


def labels_of(data: Any) -> Labels | None:
    """The column names that a frame or an encoded table carries."""
    if isinstance(frame := as_pandas(data), pd.DataFrame):
        return Labels(tuple(map(str, frame.columns)))
    return getattr(getattr(data, "space", None), "labels", None)


def check_same_coding(
    new: Labels | None, known: Labels | None, ours: str = "the new data", theirs: str = "the model"
) -> None:
    """Refuse a table whose columns or codes mean something else than another's."""
    if new is None or known is None or len(new.names) != len(known.names):
        return
    for name, other in zip(new.names, known.names, strict=True):
        if name != other and name in known.names:
            raise ValueError(
                f"The columns of {ours} are {preview(new.names)}, but {theirs} has {other!r} in "
                f"the place of {name!r}. Put them in {theirs}'s order."
            )
    for name, now, then in zip(new.names, new.levels or (), known.levels or (), strict=False):
        moved = any(level in then and then.index(level) != code for code, level in enumerate(now))
        if moved and name in known.names:
            raise ValueError(
                f"Column {name!r} of {ours} is coded as {list(now)}, but in {theirs} as "
                f"{list(then)}. Pass the latter to dfd.encode as `levels`."
            )


def site_name(site: int, site_shape: tuple[int, ...], labels: Labels | None) -> str:
    if labels is not None and len(labels.names) == int(np.prod(site_shape)):
        return f"column {labels.names[site]!r}"
    if len(site_shape) <= 1:
        return f"site {site}"
    return f"site {tuple(map(int, np.unravel_index(site, site_shape)))}"


def as_numbers(data: Any) -> np.ndarray:
    """The data as a NumPy array, with nothing wrapped or rounded."""
    data = as_pandas(data)
    if isinstance(data, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(data).convert_dtypes()
        if all(pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes):
            floats = data.to_numpy(float, na_value=np.nan)
            whole = np.all(np.abs(floats) < 2**31) and np.all(floats % 1 == 0)
            return floats.astype(np.int32) if whole else floats
    values = np.asarray(data)
    if values.dtype.kind not in "biuf":
        raise ValueError(
            f"The data must be numbers, but got values of type {values.dtype}. {_RECODE}"
        )
    return np.where(data.mask, np.nan, values) if np.ma.is_masked(data) else values


def _first(cells: np.ndarray) -> tuple[int, int]:
    return divmod(int(cells.argmax()), cells.shape[1])


def checked_missing(missing: Any) -> Missing:
    if not isinstance(missing, str) or missing not in get_args(Missing.__value__):
        raise ValueError(f"missing must be 'raise', 'drop' or 'impute', got {missing!r}.")
    return missing  # type: ignore[return-value]


def _with_placeholders(flat: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Each missing cell gets one of its column's values, as a start for imputation."""
    filled, rng = np.where(gaps, 0, flat), np.random.default_rng(0)
    for site in np.flatnonzero(gaps.any(0) & ~gaps.all(0)):
        lacking = gaps[:, site]
        filled[lacking, site] = rng.choice(flat[~lacking, site], lacking.sum())
    return filled


def _rows_of(rows: Rows | None, count: int) -> Rows:
    if rows is not None and rows.count != count and rows.described:
        raise ValueError(
            f"The data have {count} rows, but `{next(iter(rows.described))}` has {rows.count}. "
            "Give one value for each row, to a new node if the data are new."
        )
    return rows if rows is not None and rows.count == count else Rows(count)


def observe(
    data: Any,
    energy: Energy,
    labels: Labels | None,
    rows: Rows | None = None,
    missing: Missing = "raise",
) -> Observations:
    """Check that the data lie in the energy's space."""
    values = as_numbers(data)
    if values.ndim == 0 or values.size == 0:
        raise ValueError(
            "The data need at least one observation along axis 0 and one site, as in shape "
            f"(rows, sites), but have shape {values.shape}."
        )
    site_shape, space = values.shape[1:], energy.space
    flat = values.reshape(len(values), -1)
    if isinstance(space.highest, tuple) and len(space.highest) != flat.shape[1]:
        raise ValueError(
            f"{space!r} describes {len(space.highest)} sites, but data of shape {values.shape} "
            f"have {flat.shape[1]}. Axis 0 must run over observations: are the data transposed?"
        )
    active = energy.active(Layout(site_shape, frozenset(), True))
    if active is not True:
        flat = np.where(active.T, flat, 0)

    def refuse(row: int, site: int | None, why: str) -> ValueError:
        if site is None:
            return ValueError(f"Row {row} of the data is outside the space: {why}.")
        place = f"row {row}, {site_name(site, site_shape, labels)}"
        return ValueError(f"The data hold {flat[row, site]} at {place}, but {why}. {_RECODE}")

    rows, gaps, shown = _rows_of(rows, len(flat)), None, flat
    if flat.dtype.kind == "f" and np.isnan(flat).any():
        gaps = np.isnan(flat)
        _check_gaps(gaps, missing, space, site_name(_first(gaps)[1], site_shape, labels))
        rows = rows.without(gaps.any(1) if missing == "drop" else gaps.all(1))
        require_enough(rows)
        flat = _with_placeholders(flat, gaps)
        # A placeholder may copy a faulty cell, which is to be named where it stands.
        shown = np.where(gaps, 0, flat)
    if flat.dtype.kind == "f":
        fractional = shown != np.round(shown)
        fractional[:, [*space.continuous]] = False
        if fractional.any():
            raise refuse(*_first(fractional), "every value must be a whole number")
    if problem := space.problem(shown):
        raise refuse(*problem)
    codes = flat.astype(float if space.continuous else np.min_scalar_type(int(flat.max())))
    marks = [part for pair in rows.described.items() for part in pair]
    fingerprint = digest(codes, *marks, *([] if gaps is None else [gaps]))
    # NaN forces floats on data that a log q may need as integers.
    integer = values.dtype.kind != "f" or gaps is not None
    return Observations(fingerprint, codes, site_shape, integer, given_rows=rows, gaps=gaps)


def _check_gaps(gaps: np.ndarray, missing: Missing, space: Space, column: str) -> None:
    found = (
        f"The data lack a value at row {_first(gaps)[0]}, {column}; {gaps.sum()} cells in "
        f"{gaps.any(axis=1).sum()} rows are missing."
    )
    if space.keeps_total:
        raise ValueError(
            f"{found} On {space!r} each row is taken given its total, which is then unknown. "
            "Leave those rows out."
        )
    if missing == "raise":
        raise ValueError(f"{found} {BOTH_CHOICES}")
