"""The kind and the levels of a column that shares no scale with the others."""

import re

import numpy as np

from .columns import Column, check_not_mixed, preview
from .design import check_no_units
from .levels import MAX_LEVELS, Kind, Levels, check_no_answer_codes, check_whole, find_levels

# As on a scale from 0 to 10.
_LONGEST_SCALE = 11


def kind_by_type(column: Column) -> Kind:
    """Two values are binary; words have no order; numbers are a short scale or a measurement."""
    if column.ordered:
        return "binary" if len(column.declared or ()) == 2 else "ordinal"
    if column.declared is None:
        check_not_mixed(column, f"declare {column.name!r} as 'categorical'")
    if len(column.seen) <= 2:
        return "binary"
    if column.declared is not None:
        return "categorical"
    if not column.numeric:
        check_no_units(column)
        return "categorical"
    numbers = _finite_numbers(column)
    check_no_answer_codes([column], f"declare the kind of {column.name!r}")
    _check_no_negative_code(column, numbers)
    if np.any(numbers % 1):
        return "continuous"
    if len(_evenly_spaced(numbers)) <= _LONGEST_SCALE:
        return "ordinal"
    if len(numbers) < min(_LONGEST_SCALE, np.sum(column.cells >= 0) / 2):
        raise ValueError(
            f"Column {column.name!r} holds only {preview(sorted(column.seen.values()), 10)}, which "
            "may be labels or measurements. Declare its kind as 'categorical' or 'continuous', or "
            "make it an ordered pandas categorical."
        )
    return "continuous"


def _check_no_negative_code(column: Column, numbers: np.ndarray) -> None:
    lowest, rest = np.sort(numbers)[:2]
    if (lowest == -1 and rest > 0) or (re.fullmatch(r"-9+", f"{lowest:.15g}") and rest >= 0):
        raise ValueError(
            f"{column.where(lowest)}, which looks like a code for a missing value: other values "
            f"start at {rest:g}. Replace it with NaN or, if it is real, declare the kind of "
            f"{column.name!r}."
        )


def own_levels(column: Column, kind: Kind) -> Levels:
    """None for a continuous column. A scale runs from the column's lowest value to its highest."""
    if kind == "counts":
        raise ValueError(
            f"Column {column.name!r} is declared as counts, which no mixed network holds. Make it "
            "'ordinal', or 'continuous', perhaps after a square root."
        )
    if len(column.seen) < 2 and not (column.ordered or kind == "binary"):
        raise ValueError(
            f"Column {column.name!r} holds only {preview(column.seen.values())}. Drop it."
        )
    if kind == "continuous":
        _finite_numbers(column)
        return {}
    if kind == "categorical" and not column.ordered:
        # A category that never occurs is left over from a larger table more often than not.
        order = column.declared or sorted(column.seen, key=lambda k: (isinstance(k, str), k))
        return _few(column, {key: column.seen[key] for key in order if key in column.seen})
    if column.numeric and not column.ordered and len(column.seen) == 2:
        return dict(sorted(column.seen.items()))
    if column.ordered or not column.numeric or kind == "binary":
        return find_levels([column], kind)[0]
    check_whole(column)
    levels = _evenly_spaced(_finite_numbers(column))[: MAX_LEVELS + 1]
    return _few(column, {level: level for level in levels})


def _evenly_spaced(numbers: np.ndarray) -> range:
    """The shortest evenly spaced scale through whole numbers, such as 4, 6, 8."""
    low, high = int(numbers.min()), int(numbers.max())
    step = int(np.gcd.reduce((numbers - low).astype(np.int64))) if high - low < 2**53 else 1
    return range(low, min(high, low + 2**53) + 1, step)


def _few(column: Column, levels: Levels) -> Levels:
    if len(levels) > MAX_LEVELS:
        raise ValueError(
            f"Column {column.name!r} has more than {MAX_LEVELS} levels: "
            f"{preview(levels.values(), 3)}. Drop it, merge levels, or make it 'continuous'."
        )
    return levels


def _finite_numbers(column: Column) -> np.ndarray:
    for key in column.seen:
        if isinstance(key, str) or not abs(key) < np.inf:
            raise ValueError(f"{column.where(key)}, but needs a finite number. Correct that cell.")
    return np.fromiter(column.seen, float, len(column.seen))
