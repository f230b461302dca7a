"""Reading the labels of `by`."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from .._core.rows import Rows
from .columns import Column, preview, read_column
from .design import as_categorical
from .rows import FEWEST_CLUSTERS, Align, group_labels
from .spelling import key_of, text_of

# Each group has its own parameters, and each row is evaluated under all of them.
MAX_GROUPS = 30


def read_groups(labels: Any, align: Align | None = None) -> pd.Series:
    """A categorical column. Its groups are sorted, unless the user's categories order them."""
    given = group_labels(labels, "by", align)
    column = _read(given)
    if (blank := column.cells < 0).any():
        raise ValueError(
            f"`by` holds {given.iloc[blank.argmax()]!r} in row {blank.argmax()}, which stands for "
            'a missing value. Rename that group, or pass missing_covariates="drop".'
        )
    if not 2 <= len(column.seen) <= MAX_GROUPS:
        many = " For many, use `random_intercept` or `cluster`; cut a measure into classes first."
        raise ValueError(
            f"`by` needs from 2 to {MAX_GROUPS} groups, but has {len(column.seen):,}: "
            f"{preview(column.seen.values(), 3)}.{many * (len(column.seen) > 1)}"
        )
    return pd.Series(as_categorical(column), name=given.name)


def _read(labels: pd.Series) -> Column:
    return read_column("by", labels.map(_plain, na_action="ignore"))


def ungrouped(labels: Any) -> np.ndarray:
    """The rows that `read_groups` would refuse for their lack of a group."""
    return _read(pd.Series(labels)).cells < 0


def _plain(label: Any) -> Any:
    """Intervals, dates and tuples are known by their text."""
    return label if isinstance(label, str | Real | np.bool_) else str(label)


def code_of(label: Any, names: tuple[Any, ...]) -> int:
    """The position of a group among the fitted ones, however its label is spelled."""
    for spell in (text_of, lambda name: key_of(name, "by")):
        if (wanted := spell(_plain(label))) in (known := list(map(spell, names))):
            return known.index(wanted)
    raise ValueError(f"There is no group {label!r}. The model has {preview(names, MAX_GROUPS)}.")


def codes_of(labels: Any, names: tuple[Any, ...]) -> np.ndarray:
    cells, distinct = pd.factorize(group_labels(labels, "by"))
    return np.array([code_of(label, names) for label in distinct.tolist()], np.int32)[cells]


def check_groups(rows: Rows, names: tuple[Any, ...]) -> None:
    """Refuse a group of which no row counts, or whose variance its clusters cannot tell."""
    for code, name in enumerate(names):
        own = (rows.group == code) & (rows.mass() > 0)
        if not own.any():
            raise ValueError(
                f"Group {name!r} of `by` has no row with a seen cell and a weight above 0. Leave "
                "its rows out."
            )
        if rows.cluster is not None and (found := len(set(rows.cluster[own]))) < FEWEST_CLUSTERS:
            raise ValueError(
                f"Group {name!r} of `by` lies in {found} of the clusters of `cluster`, so its "
                f"difference cannot be told from theirs. Each group needs {FEWEST_CLUSTERS}."
            )
