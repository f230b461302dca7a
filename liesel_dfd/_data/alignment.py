"""Matching the rows and columns of other tables to those of the data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .circular import check_not_circular
from .columns import as_pandas, preview, row_labels
from .encode import Encoded


class Alignment:
    """Called with a table that has a row for each observation, it gives the rows in their order.

    Covariates, offsets, groups and whatever else runs over rows all go through one of these.
    Arrays and lists have no labels, and are taken by position.
    """

    def __init__(self, data: Any, count: int, responses: np.ndarray | None = None) -> None:
        encoded = isinstance(data, Encoded)
        self.kept = data.rows if encoded else np.arange(count)
        self.total = count + (data.dropped if encoded else 0)
        self.labels = data.index if encoded else row_labels(data)
        self.source = "data"
        self.responses = responses
        self.used: np.ndarray | None = None
        """The positions, among the kept rows, of those that stay in the model."""

    @property
    def own_labels(self) -> pd.Index:
        """The labels of the rows that stay, or else their positions in the user's table."""
        whole = self.labels is None or len(self.labels) == self.total
        labels = pd.RangeIndex(self.total) if self.labels is None else self.labels
        labels = labels[self.kept] if whole and len(self.kept) < self.total else labels
        return labels if self.used is None else labels[self.used]

    def check_not_circular(self, x: np.ndarray, names: Sequence[str]) -> None:
        """Refuse aligned columns that were calculated from the responses, if those are known."""
        if self.responses is not None:
            y = self.responses if self.used is None else self.responses[self.used]
            if (complete := ~np.isnan(y).any(1)).any():
                check_not_circular(x[complete], names, y[complete])

    def __call__(self, table: Any, what: str) -> Any:
        table = self._matched(table, what)
        return table if self.used is None else _take(table, self.used)

    def _matched(self, table: Any, what: str) -> Any:
        own, table = row_labels(table), as_pandas(table)
        table = pd.DataFrame(table) if isinstance(table, Mapping) else table
        if not hasattr(table, "__len__") or getattr(table, "ndim", 1) == 0:
            raise ValueError(f"The {what} must have one entry for each row, but got {table!r}.")
        if own is not None and self.labels is None and len(own) in (self.total, len(self.kept)):
            # Data without labels cannot vouch for an order, but the other tables must agree.
            self.labels, self.source = own, what
        elif own is not None and self.labels is not None and not own.equals(self.labels):
            wanted = self.labels[self.kept] if len(self.labels) == self.total else self.labels
            if own.equals(wanted) or _are_keys(own, wanted):
                return table if own.equals(wanted) else table.iloc[own.get_indexer(wanted)]
            if len(own) == self.total and len(wanted) < len(own) and own[self.kept].equals(wanted):
                return table.iloc[self.kept]
            raise self._mismatch(own, wanted, what)
        if len(table) == len(self.kept):
            return table
        if len(table) != self.total:
            raise ValueError(
                f"The {what} have {len(table)} rows, but the data have {len(self.kept)}. Give one "
                "for each."
            )
        return _take(table, self.kept)

    def _mismatch(self, own: pd.Index, wanted: pd.Index, what: str) -> ValueError:
        lacking = wanted[~wanted.isin(own)] if own.nlevels == wanted.nlevels else wanted
        if len(lacking):
            problem = f"lack {len(lacking)} row labels of the {self.source}: {preview(lacking, 3)}"
            remedy = "Drop incomplete rows from one frame that holds both"
        else:
            order = "have the same row labels in different orders"
            counts = f"have {len(own)} and {len(wanted)} rows"
            problem = f"and the {self.source} {order if len(own) == len(wanted) else counts}"
            remedy = "To match them by label, select with .loc[data.index]"
        return ValueError(
            f"The {what} {problem}. {remedy}. If the rows do correspond by position, give both "
            "the same index with set_axis."
        )


def _take(table: Any, rows: np.ndarray) -> Any:
    """As an array, a categorical would lose the order of its levels."""
    labelled = isinstance(table, pd.DataFrame | pd.Series | pd.Categorical)
    return table.take(rows) if labelled else np.asarray(table)[rows]


def _are_keys(own: pd.Index, wanted: pd.Index) -> bool:
    """Whether `wanted` can be looked up. A plain 0, 1, 2, ... may have been numbered afresh."""
    if any(labels.equals(pd.RangeIndex(len(labels))) for labels in (own, wanted)):
        return False
    return own.is_unique and own.nlevels == wanted.nlevels and bool(wanted.isin(own).all())


def aligned_input(value: Any, what: str, names: Sequence[str], align: Alignment) -> Any:
    """A fixed input that is a table, with its labelled axes in the data's order."""
    table = as_pandas(value)
    if (
        isinstance(table, np.ndarray)
        and table.ndim == 2
        and len(table) == align.total != len(names)
    ):
        return align(table, f"`{what}`")
    if not isinstance(table, pd.DataFrame | pd.Series):
        return value
    by_site = [sorted(map(str, axis)) == sorted(names) for axis in table.axes]
    for axis in np.flatnonzero(by_site).tolist():
        table = table.take(table.axes[axis].map(str).get_indexer(names), axis=axis)
    if not by_site[0] and len(table) >= len(align.kept) != len(names):
        table = align(table, f"`{what}`")
    return table.to_numpy()
