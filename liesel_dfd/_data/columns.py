"""Tables as users have them, reduced to named columns and the distinct values of each."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

MAX_CELLS = 100_000_000

type Key = float | str
"""A cell without its spelling: a number, or text in lower case without surrounding spaces."""

_OPPOSITES = (
    ("no", "yes"),
    ("n", "y"),
    ("f", "t"),
    ("off", "on"),
    ("absent", "present"),
    ("negative", "positive"),
    ("low", "high"),
    ("-", "+"),
)
_LOGICAL = {"false": 0, "true": 1}
_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "missing", "?", "."}
# Beside numbers or yes/no these mark a gap; beside other words they are labels.
_MISSING_OR_LABEL = {"none", "-", "–", "—"}
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Column:
    """One column, held so that work on it grows with its distinct values and not its rows."""

    name: str
    cells: np.ndarray
    """For each row, the position of its value in `seen`, or -1 where it is missing."""
    seen: dict[Key, Any]
    """The distinct values, each with its first spelling."""
    declared: dict[Key, Any] | None = None
    """The levels that the user gave, or the categories of a pandas categorical."""
    ordered: bool = False
    """Whether the order of `declared` is the user's choice."""
    numeric: bool = True
    """Whether every value is a number."""

    def where(self, key: Key) -> str:
        """The opening of a message about the first cell that holds this value."""
        row = int((self.cells == list(self.seen).index(key)).argmax())
        return f"Column {self.name!r} holds {self.seen[key]!r} in row {row}"

    def spread(self, per_value: Any) -> np.ndarray:
        """From one entry for each value in `seen` to one for each row."""
        return np.asarray(per_value)[self.cells]


def preview(values: Iterable[Any], most: int = 6) -> str:
    """The first few values, for a message."""
    listed = list(values)
    return ", ".join(map(repr, listed[:most])) + (", ..." if len(listed) > most else "")


def opposites(keys: Iterable[Key]) -> tuple[str, str] | None:
    """The pair of words, such as no and yes, that all these values belong to."""
    present = set(keys)
    return next((pair for pair in _OPPOSITES if present <= set(pair)), None)


def as_frame(table: Any, *, prefix: str = "") -> pd.DataFrame:
    """The table with distinct text names. Columns known by number get `prefix` before it."""
    if not isinstance(table, pd.DataFrame):
        table = _to_frame(table)
    if table.size == 0:
        raise ValueError(f"The table has shape {table.shape}, but needs a row and a column.")
    if table.size > MAX_CELLS:
        raise ValueError(
            f"The table has shape {table.shape}, which is over the limit of {MAX_CELLS:,} cells. "
            "Select fewer rows or columns."
        )
    if table.columns.nlevels > 1:
        raise ValueError("The table has several header rows. Give each column one name.")
    names = [
        f"{prefix}{label}" if isinstance(label, int) else str(label).strip() for label in table
    ]
    _check_header(names, table)
    _check_header_is_not_data(table)
    return table.set_axis(names, axis=1)


def _to_frame(table: Any) -> pd.DataFrame:
    if isinstance(table, pd.Series):
        return table.to_frame()
    if isinstance(table, Mapping):
        return pd.DataFrame(dict(table))
    if isinstance(table, list | tuple):
        # pandas would pad short rows with missing cells.
        widths = [len(row) if pd.api.types.is_list_like(row) else None for row in table]
        for row, width in enumerate(widths):
            if width != widths[0]:
                raise ValueError(
                    f"Row {row} has length {width or 'none'}, but row 0 has "
                    f"{widths[0] or 'none'}. Give every row the same length."
                )
        table = np.array(table, dtype=object)
    elif isinstance(table, str | bytes | PathLike) or not hasattr(table, "__array__"):
        raise TypeError(
            f"Expected a data frame, series, array or nested list, got {type(table).__name__}. "
            "Read a file with pandas.read_csv or pandas.read_excel first."
        )
    elif not isinstance(table, pd.Categorical):
        table = np.asanyarray(table)
    if table.ndim not in (1, 2):
        raise ValueError(
            f"Expected shape (rows,) or (rows, columns), got {table.shape}. Reshape the array."
        )
    return pd.DataFrame(table)


def _check_header(names: list[str], table: pd.DataFrame) -> None:
    """Refuse the traces that pandas leaves when it reads a file with the wrong options."""
    if len(names) == 1:
        text = "".join(map(str, table.iloc[:5, 0]))
        separator = next((sign for sign in ";\t|," if sign in text + names[0]), None)
        if separator and (separator in text) + (separator in names[0]) > (separator == ","):
            raise ValueError(
                f"The table has the single column {names[0]!r}, which holds {separator!r}. "
                f"Read the file with sep={separator!r}."
            )
        if table.index.nlevels > 1 and not any(table.index.names):
            raise ValueError(
                f"The table has the single column {names[0]!r} and {table.index.nlevels} unnamed "
                "index levels. If the file starts with a title, read it with skiprows=; "
                "otherwise call reset_index(drop=True)."
            )
    known: set[str] = set()
    for position, name in enumerate(names):
        if re.fullmatch(r"(Unnamed: \d+)?", name):
            remedy = (
                "If it is a saved index, read the file with index_col=0"
                if position == 0
                else "If the file starts with a title, read it with skiprows="
            )
            raise ValueError(f"Column {name!r} has no name. {remedy}; otherwise drop or name it.")
        if name in known:
            raise ValueError(f"The column name {name!r} is a duplicate. Rename or drop one.")
        stem, _, suffix = name.rpartition(".")
        if suffix == "1" and stem.strip() in known:
            raise ValueError(
                f"Columns {stem!r} and {name!r} look like a duplicate name that pandas numbered. "
                "Rename or drop one. If the file has no header, read it with header=None."
            )
        known.add(name)


def _check_header_is_not_data(table: pd.DataFrame) -> None:
    labels = list(table.columns)
    if not all(isinstance(label, str) and re.fullmatch(r"-?\d+|yes|no", label) for label in labels):
        return
    # What to_csv writes for unnamed columns, and items that are known by number.
    if any(labels == [str(first + n) for n in range(len(labels))] for first in (0, 1)):
        return
    for label, series in table.items():
        if series.dtype.kind in "iuf" and label not in ("yes", "no"):
            numbers = series.to_numpy(float, na_value=np.nan)
            if not ((numbers - 1 <= int(label)).any() and (numbers + 1 >= int(label)).any()):
                return
        elif not (series.astype(str) == label).any():
            return
    raise ValueError(
        f"The column names {preview(labels)} look like a row of data. Read the file with "
        "header=None, or rename the columns."
    )


def _key(value: Any, name: str) -> Key:
    if isinstance(value, Real | Decimal | np.bool_):
        return float(value)
    if not isinstance(value, str):
        raise ValueError(
            f"Column {name!r} holds {value!r}, which is neither a number nor text. "
            "Convert or drop the column."
        )
    text = " ".join(value.split()).casefold()
    number = text.replace("−", "-")
    if _THOUSANDS_OR_DECIMAL.fullmatch(number):
        raise ValueError(
            f"Column {name!r} holds {value!r}, whose comma may mark decimals or thousands. "
            "Read the file with decimal=',' or thousands=','."
        )
    if _NUMBER.fullmatch(number):
        return float(number.replace(",", "."))
    return _LOGICAL.get(text, text)


def _spelling(value: Any, key: Key) -> Any:
    if isinstance(key, str):
        return str(value).strip()
    if str(value).strip().casefold() in _LOGICAL:
        return bool(key)
    return int(key) if key.is_integer() else key


def _declare(levels: Iterable[Any], name: str) -> dict[Key, Any]:
    return {(key := _key(level, name)): _spelling(level, key) for level in levels}


def read_column(name: str, series: pd.Series, levels: Any = None) -> Column:
    """Find the distinct values of a column, whatever their spelling, and its missing cells."""
    declared, ordered = None, False
    if levels is None and isinstance(series.dtype, pd.CategoricalDtype):
        if series.cat.ordered:
            levels = series.cat.categories.tolist()
        else:
            declared = _declare(series.cat.categories, name)
    if levels is not None:
        declared, ordered = _declare(levels, name), True
        if len(declared) < max(2, len(levels)) or pd.isna(list(levels)).any():
            raise ValueError(
                f"Column {name!r} needs at least two levels, none missing, that differ in more "
                f"than case or spaces; got {preview(levels)}."
            )

    try:
        cells, distinct = pd.factorize(series)
    except TypeError as error:
        raise ValueError(f"Column {name!r} must hold one number or word in a cell.") from error
    values = distinct.tolist()
    if series.dtype.kind in "iu":
        seen = dict(zip(values, values, strict=True))
        return Column(name, cells.astype(np.int32), seen, declared, ordered)

    keys = [_key(value, name) for value in values]
    words = {key for key in keys if isinstance(key, str)} - _MISSING - _MISSING_OR_LABEL
    gaps = _MISSING if words - {"no", "yes", "n", "y"} else _MISSING | _MISSING_OR_LABEL
    if declared and ordered:
        _check_levels_not_lost(name, declared, keys, cells)
        gaps = gaps - set(declared)
    elif declared:
        declared = {key: level for key, level in declared.items() if key not in gaps}
    seen = {}
    for key, value in zip(keys, values, strict=True):
        if key not in gaps and key not in seen:
            seen[key] = _spelling(value, key)
    position = {key: index for index, key in enumerate(seen)}
    # The extra last entry serves the -1 that pandas gives to missing cells.
    merged = np.array([*(position.get(key, -1) for key in keys), -1], np.int32)
    numeric = not any(isinstance(key, str) for key in seen)
    return Column(name, merged[cells], seen, declared, ordered, numeric)


def _check_levels_not_lost(
    name: str, declared: dict[Key, Any], keys: list[Key], cells: np.ndarray
) -> None:
    for key in declared.keys() & {"none", "na", "n/a", "null"}:
        if key not in keys and (cells < 0).any():
            raise ValueError(
                f"Column {name!r} has missing cells and no {declared[key]!r}, a level that pandas "
                "reads as missing. Read the file with keep_default_na=False."
            )


def check_not_mixed(column: Column, remedy: str) -> None:
    """Refuse words among numbers: they are typing errors, units or notes more often than labels."""
    words = [key for key in column.seen if isinstance(key, str)]
    if 0 < len(words) < len(column.seen):
        raise ValueError(
            f"{column.where(words[0])}, but numbers elsewhere. Correct that cell, or {remedy}."
        )
