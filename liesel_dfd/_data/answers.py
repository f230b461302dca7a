"""Between the labels that a model's data had and its codes, for rows that it has not seen."""

from typing import Any

import numpy as np
import pandas as pd

from .._core.spaces import Labels, Space
from .columns import as_frame, as_pandas, preview
from .encode import Encoded
from .observations import as_numbers
from .spelling import gaps_among, key_of, text_of

type SiteLevels = list[tuple[Any, ...] | None]
"""For each site, the label of each code; None where the values are their own codes."""


def site_levels(labels: Labels | None, space: Space, sites: int) -> SiteLevels:
    """A family may have levels above those of the data. A scale of numbers then runs on."""
    if labels is None or labels.levels is None or len(labels.names) != sites:
        return [None] * sites
    sizes = np.broadcast_to(-1 if space.highest is None else space.highest, sites) + 1

    def extended(levels: tuple[Any, ...], size: int) -> tuple[Any, ...]:
        more = range(len(levels), size)
        if are_numbers(levels) and np.all(np.diff(np.array(levels, float)) == 1):
            return (*levels[:size], *(levels[0] + code for code in more))
        return (*levels[:size], *(f"level {code}" for code in more))

    pairs = zip(labels.levels, sizes, strict=True)
    return [extended(levels, size) if size and levels else None for levels, size in pairs]


def are_numbers(levels: tuple[Any, ...]) -> bool:
    return not any(isinstance(level, str) for level in levels)


def read_answers(table: Any, names: tuple[str, ...] | None, levels: SiteLevels) -> np.ndarray:
    """Codes with NaN in blank cells. A frame's columns go by name, and absent ones are blank."""
    table = as_pandas(table)
    if isinstance(table, Encoded):
        table, spelled = pd.DataFrame(table.values, columns=table.names), table.levels or ()
        for name, own in zip(table, spelled, strict=False):
            table[name] = table[name].map(dict(enumerate(own))) if own else table[name]
    named = isinstance(table, pd.DataFrame | dict) and names is not None
    if not named and not any(levels):
        numbers = np.asarray(table)
        return as_numbers(table) if numbers.dtype != object else numbers.astype(float)
    frame = as_frame(table)
    if named and names is not None and len(names) > 1 and not _by_position(frame, names):
        if unknown := [name for name in frame if name not in names]:
            raise ValueError(
                f"The new rows have the columns {preview(unknown)}, but the model's are "
                f"{preview(names)}."
            )
        frame = frame.reindex(columns=names)
    elif frame.shape[1] != len(levels):
        raise ValueError(
            f"The new rows have shape {frame.shape}, but the model has {len(levels)} columns. Give "
            "one row as [[...]], or a frame with the data's column names."
        )
    columns = zip(frame.items(), names or frame.columns, levels, strict=True)
    return np.column_stack([_codes(name, column, own) for (_, column), name, own in columns])


def _by_position(frame: pd.DataFrame, names: tuple[str, ...]) -> bool:
    """Whether either side knows its columns only by their numbers."""
    numbers = Labels.numbered(len(names)).names
    return frame.shape[1] == len(names) and {*frame} != {*names} and numbers in (names, (*frame,))


def _codes(name: str, column: pd.Series, levels: tuple[Any, ...] | None) -> np.ndarray:
    if levels is None and column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    cells, distinct = pd.factorize(column)
    values, known = distinct.tolist(), levels or ()
    gaps, keys = gaps_among([*values, *known]), [key_of(level, name) for level in known]
    texts = [text_of(level) for level in known]

    def code(number: int, value: Any) -> float:
        if text_of(value) in texts:
            return texts.index(text_of(value))
        if keys.count(key := key_of(value, name)) == 1:
            return keys.index(key)
        if text_of(value) in gaps:
            return np.nan
        if levels is None and not isinstance(key, str):
            return key
        raise ValueError(
            f"Column {name!r} holds {value!r} in new row {int((cells == number).argmax())}, but "
            f"the model knows {f'the levels {preview(known, 12)}' if known else 'only numbers'} "
            "there. Write answers as the fitted data had them, and NaN for a blank."
        )

    # The last entry serves the -1 that pandas gives to missing cells.
    return np.array([*map(code, range(len(values)), values), np.nan], float)[cells]


def as_table(
    codes: np.ndarray, names: tuple[str, ...], levels: SiteLevels, unordered: np.ndarray
) -> pd.DataFrame:
    """Codes (rows, sites) as their labels. Words and unordered labels become categoricals."""

    def column(codes: np.ndarray, levels: tuple[Any, ...] | None, unordered: bool) -> Any:
        if levels is None:
            return codes
        if are_numbers(levels) and not (unordered and len(levels) > 2):
            return np.array(levels)[codes.astype(int)]
        return pd.Categorical.from_codes(codes.astype(int), pd.Index(levels), not unordered)

    return pd.DataFrame(dict(zip(names, map(column, codes.T, levels, unordered), strict=True)))
