"""Which kind of data a table holds, and the levels of each column in code order."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .._core.spaces import MAX_COUNT, Binary, Labels, Space
from .columns import Column, check_not_mixed, check_variants, preview
from .spelling import Key, in_evident_order, opposites, variants

type Kind = Literal["binary", "ordinal", "categorical", "counts", "continuous", "mixed"]
type Levels = dict[Key, Any]
"""A column's values in code order, each with its spelling."""

# More levels than this have to be declared; found in the data, they point to an id or a measure.
MAX_LEVELS = 101
_USUAL_SCALE_TOP = 7
_LONGEST_SCALE_TOP = 10
_NUMBER_PAIRS = ((0, 1), (1, 2), (-1, 1))
# A scale that nobody uses in full tails off. A column with this many rows at its end stops there.
_CROWD, _CROWD_SHARE = 10, 0.15
_NO_ANSWER_CODE = re.compile(r"9|77+|88+|9+[789]")


def infer_kind(columns: Sequence[Column]) -> Kind:
    """The one kind that fits the table; an error that asks for `kind` if it is in doubt."""
    free = [column for column in columns if not column.ordered]
    if all(column.declared for column in columns) and len(free) == len(columns):
        return "binary" if _all_two_valued(columns) else "categorical"
    for column in free:
        check_not_mixed(column, "list the column's values in levels=")
    if _all_two_valued(columns):
        return "binary"
    if len(free) < len(columns):
        return "ordinal"
    words = [column for column in columns if not column.numeric]
    for column in words:
        if not opposites(column.seen):
            raise _no_order(max(words, key=lambda other: len(other.seen)))
    return "ordinal" if words else _scale_or_counts(columns)


def find_levels(columns: Sequence[Column], kind: Kind) -> list[Levels]:
    """The levels of each column, for a kind other than counts."""
    if kind == "categorical":
        return [_shared_labels(columns)] * len(columns)
    free = [column for column in columns if not column.ordered]
    for column in free:
        check_not_mixed(column, "list the column's values in levels=")
    if kind == "binary":
        for column in columns:
            _check_two_valued(column)
        pairs = {frozenset(_known(column)): column for column in free if len(_known(column)) == 2}
        found = {column.name: _pair(column, pairs) for column in free}
    else:
        found = _scales(free)
    return [_known(column) if column.ordered else found[column.name] for column in columns]


def check_counts(column: Column) -> None:
    """Refuse a column with anything but counts."""
    check_whole(column)
    for key in _range(column):
        if not 0 <= key <= MAX_COUNT:
            raise ValueError(
                f"{column.where(key)}, but counts run from 0 to {MAX_COUNT:,}. If it stands for "
                "a missing value, replace it with NaN; for a scale, pass levels=."
            )


def shown_labels(labels: Labels, space: Space) -> Labels:
    """The labels with the level coded 1 after each name that needs it, as in TP53[WT]."""
    if labels.levels is None or not (space.ordered or space == Binary()):
        return labels
    unordered = space.unordered_sites(len(labels.names))
    names = tuple(
        name if alike or len(levels) != 2 or in_evident_order(levels) else f"{name}[{levels[1]}]"
        for name, levels, alike in zip(labels.names, labels.levels, unordered, strict=True)
    )
    return Labels(names, labels.levels)


def check_scales_are_used(y: np.ndarray, labels: Labels, highest: Any) -> None:
    """Refuse a column of few codes to which a family would give the levels of longer scales."""
    if labels.levels is None or not isinstance(highest, int):
        return
    for name, levels, codes in zip(labels.names, labels.levels, y.T, strict=False):
        if 2 * len(levels) <= highest + 1 and _is_crowd(codes == len(levels) - 1):
            raise ValueError(
                f"Column {name!r} has the {len(levels)} levels {preview(levels)}, but the family "
                f"gives each column {highest + 1}. Give it one number for each column, here "
                f"{list(map(len, labels.levels))}; or, if the other levels exist, declare them "
                "with dfd.encode(frame, levels=...)."
            )


def _is_crowd(rows: np.ndarray, share: float = _CROWD_SHARE) -> bool:
    return bool(rows.sum() >= max(_CROWD, share * len(rows)))


def _known(column: Column) -> Levels:
    return column.declared or column.seen


def _numbers(column: Column) -> np.ndarray:
    return np.fromiter(column.seen, float, len(column.seen))


def _range(column: Column) -> tuple[Any, Any]:
    return min(column.seen), max(column.seen)


def _spell(keys: Sequence[Key], *sources: Levels) -> Levels:
    return {key: next((known[key] for known in sources if key in known), key) for key in keys}


def _sorted(keys: Any) -> list[Key]:
    return sorted(keys, key=lambda key: (isinstance(key, str), key))


def _is_logical(column: Column) -> bool:
    return all(isinstance(value, bool) for value in column.seen.values())


def _no_order(column: Column) -> ValueError:
    return ValueError(
        f"Column {column.name!r} holds the words {preview(column.seen.values())}, whose order is "
        "unknown. Give the order with levels=[...], pass kind='categorical' if there is none, "
        "or drop the column."
    )


def _all_two_valued(columns: Sequence[Column]) -> bool:
    if any(len(_known(column)) > 2 for column in columns):
        return False
    word_pairs = set()
    for column in columns:
        keys = frozenset(_known(column))
        if column.ordered:
            continue
        if column.numeric and not any(keys <= set(pair) for pair in _NUMBER_PAIRS):
            return False
        if not column.numeric and len(keys) == 2:
            word_pairs.add(keys)
    # Pairs that overlap, like low/mid and mid/high, are parts of one longer list.
    return len(frozenset().union(*word_pairs)) == 2 * len(word_pairs)


def _check_two_valued(column: Column) -> None:
    known = _known(column)
    if len(known) <= 2:
        return
    found = f"Column {column.name!r} has {len(known)} levels"
    if len(column.seen) > 2:
        rarest = np.bincount(column.cells[column.cells >= 0]).argmin()
        found = column.where(list(column.seen)[rarest])
    raise ValueError(
        f"{found}, but binary data take two values, not {preview(known.values())}. "
        "Correct or drop the column, or choose another kind."
    )


def _pair(column: Column, pairs: dict[frozenset[Key], Column]) -> Levels:
    """The two levels of a column. A constant one follows the `pairs` that other columns show."""
    known = _known(column)
    if _is_logical(column):
        return {0: False, 1: True}
    if column.numeric:
        check_whole(column)
    words = opposites(known)
    if len(known) == 2:
        if not words and known.keys() & {"yes", "no"}:
            raise _no_order(column)
        if column.numeric and len(pairs) > 1 and tuple(_sorted(known)) not in _NUMBER_PAIRS:
            raise ValueError(
                f"Column {column.name!r} holds {preview(known.values())}, unlike the other "
                "columns. Replace a code for missing values with NaN, or pass levels=."
            )
        return _spell(words or _sorted(known), known)
    (key,) = known
    beside = [other for pair, other in pairs.items() if key in pair and not _is_logical(other)]
    if len(beside) == 1:
        return _pair(beside[0], pairs)
    usual = words or next((pair for pair in _NUMBER_PAIRS if key in pair), None)
    if beside or not usual:
        raise _unknown_constant(column)
    return _spell(usual, known)


def _unknown_constant(column: Column) -> ValueError:
    return ValueError(
        f"Column {column.name!r} holds only {preview(column.seen.values())}, which may be its "
        f"lower or its higher level. Pass levels={{{column.name!r}: [lower, higher]}}."
    )


def check_whole(column: Column) -> None:
    if column.numeric:
        numbers = _numbers(column)
        wrong = ~np.isfinite(numbers) | (numbers != np.round(numbers))
    else:
        wrong = np.array([isinstance(key, str) for key in column.seen])
    if wrong.any():
        raise ValueError(
            f"{column.where(list(column.seen)[wrong.argmax()])}, which is not a whole number. "
            "Correct or drop the column, or list its values in levels=."
        )


def check_no_answer_codes(
    columns: Sequence[Column], remedy: str = "pass levels= or kind='counts'"
) -> None:
    """Refuse a 9, 99 or the like that stands far above all other values of the table."""
    distinct = np.unique(np.concatenate([_numbers(column) for column in columns]))
    suspect = None
    for value in distinct[::-1]:
        if value % 1 == 0 and _NO_ANSWER_CODE.fullmatch(f"{value:.0f}"):
            suspect = value
        elif suspect is not None and suspect > (value + 1 if suspect == 9 else 3 * value):
            column = next(column for column in columns if suspect in column.seen)
            raise ValueError(
                f"{column.where(suspect)}, which looks like a code for a missing value: other "
                f"values end at {value:.0f}. Replace it with NaN or, if it is real, {remedy}."
            )
        else:
            return


def _scale_or_counts(columns: Sequence[Column]) -> Kind:
    for column in columns:
        check_counts(column)
    check_no_answer_codes(columns)
    narrowest = min(columns, key=lambda column: _range(column)[1])
    widest = max(columns, key=lambda column: _range(column)[1])
    low = min(_range(column)[0] for column in columns)
    least_top, top = _range(narrowest)[1], _range(widest)[1]
    if top > _LONGEST_SCALE_TOP:
        if least_top > _USUAL_SCALE_TOP:
            return "counts"
        raise ValueError(
            f"{widest.where(top)}, but column {narrowest.name!r} ends at {least_top:g}. "
            "Drop the columns that are not responses, or pass kind='counts' if all are counts."
        )
    if len(columns) == 1 and low == 0:
        return "counts"
    distinct = set().union(*(column.seen for column in columns))
    used_in_full = least_top == top and len(distinct) == top - low + 1
    if len(columns) > 1 and low <= 1 and (top <= _USUAL_SCALE_TOP or used_in_full):
        return "ordinal"
    raise ValueError(
        f"Column {widest.name!r} ends at {top:g} and the table starts at {low:g}, which fits both "
        "a rating scale and counts. Pass kind='ordinal' or kind='counts'."
    )


def _scales(columns: Sequence[Column]) -> dict[str, Levels]:
    """Ordered levels: from the table's common start to each column's own highest value."""
    found: dict[str, Levels] = {}
    rated = []
    for column in columns:
        if not column.numeric and not opposites(_known(column)):
            raise _no_order(column)
        if not column.numeric or _is_logical(column):
            found[column.name] = _pair(column, {})
        elif column.seen.keys() <= {0, 1} and 0 in column.seen:
            # Kept apart, so that a 0/1 item does not move the start of the 1-to-5 items beside it.
            found[column.name] = {0: 0, 1: 1}
        else:
            check_whole(column)
            rated.append(column)
    if not rated:
        return found
    check_no_answer_codes(rated)
    start = _common_start(rated)
    for column in rated:
        top = _range(column)[1]
        if top - start >= MAX_LEVELS:
            raise ValueError(
                f"{column.where(top)}, which makes more than {MAX_LEVELS} levels. Drop the "
                "column, pass kind='counts', or list the levels in levels=."
            )
        if top == start == 1 and any(0 in levels for levels in found.values()):
            raise _unknown_constant(column)
        _check_shares_the_start(column, start, max(_range(other)[1] for other in rated))
        found[column.name] = {level: level for level in range(start, max(int(top), start + 1) + 1)}
    return found


def _check_shares_the_start(column: Column, start: int, table_top: float) -> None:
    low, top = _range(column)
    at_low = column.cells == list(column.seen).index(low)
    if low > start and _is_crowd(at_low, _CROWD_SHARE if top == table_top else 0):
        raise ValueError(
            f"Column {column.name!r} runs from {low:g} to {top:g}, with {at_low.sum()} rows at "
            f"{low:g}, but other columns start at {start}. If it is on their scale, pass levels=; "
            f"if not, give it its own kind, as in kind={{{column.name!r}: 'categorical'}}."
        )


def _common_start(columns: Sequence[Column]) -> int:
    lowest = min(columns, key=lambda column: _range(column)[0])
    highest = max(columns, key=lambda column: _range(column)[1])
    start, top = _range(lowest)[0], _range(highest)[1]
    if start not in (0, 1, -top):
        raise ValueError(
            f"{lowest.where(start)}, the lowest value of the table, so the start of the scale is "
            "unknown. Pass levels=, or replace the value with NaN if it stands for a missing one."
        )
    if start == 0 and all(top not in column.seen for column in columns if 0 in column.seen):
        raise ValueError(
            f"Column {lowest.name!r} starts at 0, but {highest.name!r} has no 0 and reaches "
            f"{top:g}, so their scales may start apart. Pass levels=, or kind='counts'."
        )
    return int(start)


def _shared_labels(columns: Sequence[Column]) -> Levels:
    """One list of labels for all columns, so that equal codes mean equal labels."""
    first = next((column for column in columns if column.ordered), None)
    if first is not None:
        for column in columns:
            if column.ordered and _known(column).keys() != _known(first).keys():
                raise ValueError(
                    f"Columns {first.name!r} and {column.name!r} have different levels, but "
                    "categorical columns share their labels. Pass one list as levels=."
                )
        return _known(first)
    labels: Levels = {}
    for column in columns:
        if column.numeric:
            check_whole(column)
        labels = _known(column) | labels
        if len(labels) > MAX_LEVELS:
            raise ValueError(
                f"Column {column.name!r} takes the table to {len(labels)} labels, more than "
                f"{MAX_LEVELS}. Drop the column, or list the labels in levels=."
            )
    if any(_known(column) != _known(columns[0]) for column in columns):
        spellings = [level for column in columns for level in _known(column).values()]
        check_variants("The table", variants(spellings, columns[0].name))
    if len(labels) < 2:
        raise ValueError(
            f"The table holds only {preview(labels.values())}. List all labels in levels=."
        )
    return _spell(_sorted(labels), labels)
