"""Tables as users have them, reduced to named columns and the distinct values of each."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from .spelling import Key, gaps_among, is_one_word, key_of, spelling_of, text_of, variants

logger = logging.getLogger(__name__)

MAX_CELLS = 100_000_000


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


def as_pandas(table: Any) -> Any:
    """A frame or series of polars, pyarrow or the like as one of pandas; all else as it is."""
    if isinstance(table, pd.DataFrame | pd.Series):
        return table
    found = nw.from_native(table, pass_through=True, eager_only=True, allow_series=True)
    if isinstance(found, nw.DataFrame):
        return pd.concat([as_pandas(column) for column in found.iter_columns()], axis=1)
    if not isinstance(found, nw.Series):
        return table
    values: Any = found.to_numpy() if found.dtype.is_numeric() else found.to_list()
    if isinstance(found.dtype, nw.Enum):
        values = pd.Categorical(values, found.dtype.categories, ordered=True)
    series = pd.Series(values, name=found.name or None)
    return series.astype("category") if found.dtype == nw.Categorical else series


def row_labels(table: Any) -> pd.Index | None:
    """The index of a pandas table, or of a mapping that holds series."""
    if not isinstance(table, Mapping):
        return table.index if isinstance(table, pd.DataFrame | pd.Series) else None
    labelled = any(isinstance(column, pd.Series) for column in table.values())
    return pd.DataFrame(dict(table)).index if labelled else None


def as_frame(table: Any, *, prefix: str = "") -> pd.DataFrame:
    """The table with distinct text names. Columns known by number get `prefix` before it."""
    table = as_pandas(table)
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


def read_column(name: str, series: pd.Series, levels: Any = None) -> Column:
    """Find the distinct values of a column, whatever their spelling, and its missing cells."""
    ordered = levels is not None
    if not ordered and isinstance(series.dtype, pd.CategoricalDtype):
        levels, ordered = series.cat.categories.tolist(), bool(series.cat.ordered)
    # Whoever lists both Rr and rr as levels means them as they are written.
    groups = variants(levels or (), name)
    verbatim = bool(groups) if ordered else not all(map(is_one_word, groups))

    def key(value: Any) -> Key:
        return text_of(value) if verbatim else key_of(value, name)

    declared = None if levels is None else {key(v): spelling_of(v, key(v)) for v in levels}
    if ordered and (len(declared or ()) < max(2, len(levels)) or pd.isna(list(levels)).any()):
        raise ValueError(
            f"Column {name!r} needs at least two levels, all different and none missing; got "
            f"{preview(levels)}."
        )
    try:
        cells, distinct = pd.factorize(series)
    except TypeError as error:
        raise ValueError(f"Column {name!r} must hold one number or word in a cell.") from error
    values = distinct.tolist()
    if series.dtype.kind in "iu" and not verbatim:
        seen = dict(zip(values, values, strict=True))
        return Column(name, cells.astype(np.int32), seen, declared, ordered)

    keys = list(map(key, values))
    gaps: set[Key] = set()
    if any(isinstance(value, str) for value in values + (levels or [])):
        texts = gaps_among(values + (levels or []))
        gaps = {key(value) for value in values + (levels or []) if text_of(value) in texts}
        if not verbatim:
            check_variants(f"Column {name!r}", variants(values, name), tell=not ordered)
    if declared and ordered:
        _check_levels_not_lost(name, declared, keys, cells)
        gaps -= set(declared)
    elif declared:
        declared = {known: level for known, level in declared.items() if known not in gaps}
    seen = {}
    for found, value in zip(keys, values, strict=True):
        if found not in gaps and found not in seen:
            seen[found] = spelling_of(value, found)
    position = {found: index for index, found in enumerate(seen)}
    # The extra last entry serves the -1 that pandas gives to missing cells.
    merged = np.array([*(position.get(found, -1) for found in keys), -1], np.int32)
    numeric = not any(isinstance(found, str) for found in seen)
    return Column(name, merged[cells], seen, declared, ordered, numeric)


def check_variants(where: str, groups: list[list[str]], tell: bool = True) -> None:
    """Refuse spellings that may be different labels, and tell of those that are read as one."""
    for texts in groups:
        if not is_one_word(texts):
            raise ValueError(
                f"{where} holds {preview(texts)}, which may be one value or several. If they "
                "differ, list them in levels=, or in a pandas categorical; if not, spell them "
                "alike, as with .str.upper() or pandas.to_numeric."
            )
    if groups and tell:
        logger.warning("%s holds %s, which are read as one label.", where, preview(groups[0]))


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
