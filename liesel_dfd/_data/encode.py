"""From a table of responses to the codes and the space that the models take."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pandas as pd

from .._core.mixed_space import Mixed
from .._core.spaces import Binary, Categorical, Counts, Labels, Ordinal, Space
from .._jax.progress import progress
from .columns import Column, as_frame, preview, read_column, row_labels
from .levels import Kind, Levels, check_counts, find_levels, infer_kind
from .mixed_kinds import kind_by_type, own_levels
from .observations import BOTH_CHOICES, Missing, checked_missing

logger = logging.getLogger(__name__)

_ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?id|index|row|subject|participant|respondent|patient|sample)|.*[a-z]I[Dd]"
)
# In fewer rows, real responses form a rising sequence or a sum by chance.
_ROWS_FOR_A_PATTERN = 10
_CODINGS_SHOWN = 12


@dataclass(frozen=True, eq=False, repr=False)
class Encoded:
    """A table as codes. It converts to an array, so `lsl.Var.new_obs` takes it as it is.

    Attributes
    ----------
    values
        The codes, of shape (rows, columns): int32, or floats if cells are missing (NaN) or
        a column is continuous.
    space
        The space of one row, labelled with the names and levels.
    names
        The column names.
    levels
        For each column, its values in code order. None for counts, which are their own codes.
    rows
        The positions of the kept rows in the input: use `covariates.iloc[encoded.rows]`.
    dropped
        How many rows were left out.
    index
        The row labels of the input, if it had any. `response` matches other tables to them.
    kinds
        The kind of each column.

    Examples
    --------
    >>> encoded = dfd.encode([[1, 3], [2, 1], [4, 2]])
    >>> encoded.levels
    ((1, 2, 3, 4), (1, 2, 3))
    >>> lsl.Var.new_obs(encoded, name="y").value.shape
    (3, 2)
    """

    values: np.ndarray
    space: Space
    names: tuple[str, ...]
    levels: tuple[tuple[Any, ...], ...] | None
    rows: np.ndarray
    dropped: int
    index: pd.Index | None = None
    kinds: tuple[Kind, ...] = ()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __repr__(self) -> str:
        groups: dict[str, list[str]] = {}
        for index, name in enumerate(self.names):
            coding = "counts, unchanged"
            if self.levels is not None:
                steps = [f"{level!r} -> {code}" for code, level in enumerate(self.levels[index])]
                coding = ", ".join(steps if len(steps) < 9 else [*steps[:3], "...", steps[-1]])
            if isinstance(self.space, Mixed):
                coding = f"{self.kinds[index]}, {coding or 'unchanged'}"
            groups.setdefault(coding, []).append(name)
        lines = [f"  {preview(names)}: {coding}" for coding, names in groups.items()]
        if len(lines) > _CODINGS_SHOWN:
            lines[_CODINGS_SHOWN:] = ["  ... (see .levels)"]
        rows, columns = self.values.shape
        return "\n".join([f"Encoded: {rows} x {columns}, {type(self.space).__name__}", *lines])


@progress("Reading the data")
def encode(
    frame: Any,
    *,
    kind: Kind | Mapping[Any, Kind] | None = None,
    levels: Sequence[Any] | Mapping[Any, Sequence[Any]] | None = None,
    missing: Missing = "raise",
) -> Encoded:
    """Turn a table of responses into codes from 0, and find their space.

    Surrounding spaces, the case of ordinary words, and numbers stored as text make no
    difference. Where a table has two readings with different codes, an error says which option
    settles it. Messages count rows from 0, as `iloc` does.

    Parameters
    ----------
    frame
        A data frame, series, array or nested list with one row for each observation, of at most
        100 million cells. A series or vector is one column.
    kind
        "binary", "ordinal", "categorical" or "counts". By default, columns of two values are
        binary; several columns from 0 or 1 up to at most 7 are ordinal; and numbers beyond 10,
        or one column from 0, are counts. Pass "counts" for several columns of small counts.
        A mapping from column names gives those columns their own kinds and levels. "mixed", for
        `MixedMRF`, reads each column by its own type, which may also be "continuous".
    levels
        The values in code order: one sequence for all columns, or a mapping from some or all
        column names to sequences. By default a scale runs from the table's common start to each
        column's highest value, and keeps the levels between that nobody chose.
    missing
        "raise" refuses missing cells. "drop" leaves out their rows and logs how many. "impute"
        keeps them as NaN, for a model to fill in.

    Examples
    --------
    >>> table = pd.DataFrame({"cough": ["yes", " No", "YES"], "fever": [1, 2, 2]})
    >>> encoded = dfd.encode(table)
    >>> encoded
    Encoded: 3 x 2, Binary
      'cough': 'No' -> 0, 'yes' -> 1
      'fever': 1 -> 0, 2 -> 1
    >>> encoded.values.tolist()
    [[1, 0], [0, 1], [1, 1]]
    """
    return encode_table(frame, kind, levels, missing, tallied=False)


def encode_table(
    frame: Any, kind: Any, levels: Any, missing: Missing, tallied: bool, declared: Any = None
) -> Encoded:
    """`encode`, but for the columns whose kinds are `declared` by name.

    The rows of a `tallied` table have frequencies, so each may well be unique.
    """
    checked_missing(missing)
    if kind == "counts" and levels is not None:
        raise ValueError("Counts have no levels. Leave out levels=, or pass kind='ordinal'.")

    table = as_frame(frame)
    names = tuple(table.columns)
    given, own = _levels_by_name(levels, names), _kinds_by_name(kind, names)
    own |= _kinds_by_name(declared, names)
    columns = [read_column(name, series, given.get(name)) for name, series in table.items()]
    _check_all_data(columns, own, tallied)
    rows = np.arange(len(table)) if missing == "impute" else _complete_rows(columns, missing)

    # Dropped rows still count as evidence of the coding.
    mixed = bool({"mixed", "continuous"} & {*own.values()}) or kind == "mixed"
    together = not isinstance(kind, Mapping)
    kinds, found = _code_apart(columns, own) if mixed else _code(columns, own, together)
    codes = [_codes(column, found.get(column.name) or None) for column in columns]
    spelled = tuple(tuple(found[name].values()) for name in names) if found else None

    values = np.empty((len(rows), len(columns)), float if "continuous" in kinds else np.int32)
    for index, column in enumerate(columns):
        values[:, index] = column.spread(np.array(codes[index], values.dtype))[rows]
    if (gaps := np.column_stack([column.cells[rows] < 0 for column in columns])).any():
        values = np.where(gaps, np.nan, values)
    if len(rows) < len(table):
        logger.warning(
            "Dropped %d of %d rows with missing cells.", len(table) - len(rows), len(table)
        )
    labels, dropped = Labels(names, spelled), len(table) - len(rows)
    space = Mixed.of(kinds, labels, values) if mixed else _space(kinds, labels)
    return Encoded(values, space, names, spelled, rows, dropped, row_labels(frame), kinds)


def _kinds_by_name(kind: Any, names: tuple[str, ...]) -> dict[str, Kind]:
    if kind is None:
        return {}
    known = get_args(Kind.__value__)
    by_name = kind if isinstance(kind, Mapping) else dict.fromkeys(names, kind)
    for label, value in by_name.items():
        if value not in known:
            raise ValueError(f"kind must be None or one of {preview(known)}, got {value!r}.")
        if str(label).strip() not in names:
            raise ValueError(f"kind names {label!r}, but the columns are {preview(names)}.")
    return {str(label).strip(): value for label, value in by_name.items()}


def _code_apart(
    columns: list[Column], own: dict[str, Kind]
) -> tuple[tuple[Kind, ...], dict[str, Levels]]:
    """The kind and the levels of each column, found without a look at the others."""
    kinds = tuple(
        kind_by_type(column) if own.get(column.name, "mixed") == "mixed" else own[column.name]
        for column in columns
    )
    return kinds, {c.name: own_levels(c, kind) for c, kind in zip(columns, kinds, strict=True)}


def _code(
    columns: list[Column], own: dict[str, Kind], together: bool
) -> tuple[tuple[Kind, ...], dict[str, Levels]]:
    """The kind of each column, and the levels of those that are not counts."""
    rest = [column for column in columns if column.name not in own]
    by_name = own | (dict.fromkeys([c.name for c in rest], infer_kind(rest)) if rest else {})
    kinds: Any = tuple(by_name[column.name] for column in columns)
    if set(kinds) == {"counts"}:
        for column in columns:
            check_counts(column)
        return kinds, {}
    if "counts" in kinds:
        other = next(name for name in by_name if by_name[name] != "counts")
        raise ValueError(
            f"Column {columns[kinds.index('counts')].name!r} holds counts and {other!r} is "
            f"{by_name[other]}, but no space holds both. Make {other!r} a covariate, or give "
            "small counts the kind 'ordinal', which ends at the largest one seen."
        )
    groups = [rest, *([column] for column in columns if column.name in own)]
    if together or set(kinds) == {"categorical"}:
        groups = [columns]
    return kinds, {
        column.name: levels
        for group in filter(None, groups)
        for column, levels in zip(group, find_levels(group, by_name[group[0].name]), strict=True)
    }


def _levels_by_name(levels: Any, names: tuple[str, ...]) -> dict[str, list[Any]]:
    if levels is None:
        return {}
    by_name = levels if isinstance(levels, Mapping) else dict.fromkeys(names, levels)
    given = {}
    for label, values in by_name.items():
        name = str(label).strip()
        if by_name is levels and name not in names:
            raise ValueError(f"levels names {label!r}, but the columns are {preview(names)}.")
        if not pd.api.types.is_list_like(values, allow_sets=False):
            raise TypeError(f"levels must list the values in order, got {values!r}.")
        given[name] = np.asarray(values).tolist() if hasattr(values, "dtype") else list(values)
    return given


def _check_all_data(columns: list[Column], own: dict[str, Kind], tallied: bool) -> None:
    """Refuse columns and rows that are not responses."""
    _check_no_header_row(columns)
    for column in columns:
        if not column.seen:
            raise ValueError(
                f"Column {column.name!r} is empty: all {len(column.cells)} cells are missing. Drop "
                "it or, if the file's lines end in a separator, read it with index_col=False."
            )
        if column.ordered or (tallied and not _ID_NAME.fullmatch(column.name)):
            continue
        measured = own.get(column.name) == "continuous"
        if not measured and _is_id(column, sorted_is_id=not own and len(columns) > 1):
            raise ValueError(
                f"Column {column.name!r} looks like an id, not a response: it holds "
                f"{preview(column.seen.values(), 3)}. Drop it, or make it the index with "
                f"set_index({column.name!r}). For a frequency table, give dfd.response "
                "`frequencies=`."
            )
    if len(columns[0].cells) >= _ROWS_FOR_A_PATTERN and _ends_in_totals(columns):
        raise ValueError(
            f"The last row, row {len(columns[0].cells) - 1}, holds the total of each column. "
            "Leave it out with iloc[:-1]."
        )


def _check_no_header_row(columns: list[Column]) -> None:
    """Refuse a header among the rows, which joining files leaves: it would pass for labels."""
    is_name = np.ones(len(columns[0].cells), bool)
    for column in columns:
        name = column.name.casefold()
        if name not in column.seen or column.ordered or len(columns) == 1:
            return
        is_name &= column.cells == list(column.seen).index(name)
    # Single letters are labels as often as names.
    if is_name.any() and any(len(column.name) > 1 for column in columns):
        raise ValueError(f"Row {is_name.argmax()} repeats the column names. Drop it.")


def _is_id(column: Column, *, sorted_is_id: bool) -> bool:
    distinct = len(column.seen)
    filled = int(np.count_nonzero(column.cells >= 0))
    if _ID_NAME.fullmatch(column.name) and distinct > 2:
        # Rating items are also called "patient" or "subject", but their values repeat.
        return distinct == filled or column.name.casefold().endswith("id")
    if distinct < max(filled, _ROWS_FOR_A_PATTERN):
        return False
    if not column.numeric:
        return True
    steps = np.diff(np.fromiter(column.seen, float))
    return bool((steps > 0).all() if sorted_is_id else (steps == 1).all())


def _ends_in_totals(columns: list[Column]) -> bool:
    stands_out = False
    for column in columns:
        if not column.numeric or column.cells[-1] < 0:
            return False
        numbers = np.where(column.cells < 0, 0, column.spread(np.fromiter(column.seen, float)))
        if not np.isfinite(numbers).all() or numbers[-1] != numbers[:-1].sum():
            return False
        stands_out |= bool(numbers[-1] > numbers[:-1].max(initial=2))
    return stands_out


def _complete_rows(columns: list[Column], missing: str) -> np.ndarray:
    incomplete = np.zeros(len(columns[0].cells), bool)
    counts = {}
    for column in columns:
        gaps = column.cells < 0
        if gaps.any():
            counts[column.name] = int(gaps.sum())
            incomplete |= gaps
    if counts and (missing == "raise" or incomplete.all()):
        worst = sorted(counts, key=counts.__getitem__, reverse=True)
        by_column = ", ".join(f"{counts[name]} in {name!r}" for name in worst[:6])
        remedy = (
            "No row is complete: pass missing='impute', or drop the emptiest columns."
            if incomplete.all()
            else BOTH_CHOICES
        )
        raise ValueError(
            f"Cells are missing in {incomplete.sum()} of {len(incomplete)} rows, first in row "
            f"{incomplete.argmax()} ({sum(counts.values())} in all: {by_column}"
            f"{', ...' if len(worst) > 6 else ''}). {remedy}"
        )
    return np.flatnonzero(~incomplete)


def _codes(column: Column, levels: Levels | None) -> list[Any]:
    if levels is None:
        return list(column.seen)
    code = {key: index for index, key in enumerate(levels)}
    for key in column.seen:
        if key not in code:
            raise ValueError(
                f"{column.where(key)}, which is not among its levels {preview(levels.values())}. "
                "Add it to levels=, or replace it with NaN if it stands for a missing value."
            )
    return [code[key] for key in column.seen]


def _space(kinds: tuple[Kind, ...], labels: Labels) -> Space:
    if labels.levels is None:
        return Counts(labels=labels)
    sizes = [len(levels) for levels in labels.levels]
    if set(kinds) == {"binary"}:
        return Binary(labels=labels)
    if set(kinds) == {"categorical"}:
        return Categorical(sizes[0], labels=labels)
    return Ordinal(sizes, labels=labels)
