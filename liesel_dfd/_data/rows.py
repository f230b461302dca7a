"""Reading what users say of their rows: weights, frequencies, and labels of clusters or groups."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._core.rows import Rows
from .columns import as_pandas, preview, read_column
from .spelling import text_of

type Align = Callable[[Any, str], Any]

FEWEST_CLUSTERS = 5
# Sums of frequencies stay exact in float64, and far above any census.
_MOST_OBSERVATIONS = 1e12


def describe_rows(
    count: int, labels: Any, align: Align, weights: Any, frequencies: Any, cluster: Any
) -> Rows:
    """Check the options, each of which may be None, and put them in the order of the data."""
    if weights is not None:
        weights = _amounts(weights, "weights", align)
    if frequencies is not None:
        frequencies = _amounts(frequencies, "frequencies", align)
        if (fractional := frequencies % 1 != 0).any():
            raise ValueError(
                f"`frequencies` must be whole numbers, but row {fractional.argmax()} has "
                f"{frequencies[fractional][0]:g}. Pass sampling weights as `weights=`."
            )
        if frequencies.sum() > _MOST_OBSERVATIONS:
            raise ValueError(
                f"The `frequencies` add up to {frequencies.sum():.3g}, over the limit of "
                f"{_MOST_OBSERVATIONS:.0e}. Pass sampling weights as `weights=`."
            )
        frequencies = frequencies.astype(np.int64)
    if cluster is not None:
        cluster = _cluster_codes(group_labels(cluster, "cluster", align))
    rows = Rows(count, weights, frequencies, cluster, labels)
    require_enough(rows)
    return rows


def _cluster_codes(labels: pd.Series) -> np.ndarray:
    """7 and "7", or "Oak" and "OAK", are one cluster: joining two is safe, splitting one is not."""
    cells, distinct = pd.factorize(labels)
    texts = [text_of(label).casefold().removesuffix(".0") for label in distinct]
    return pd.factorize(np.array(texts, object))[0][cells]


def rows_by_position(
    weights: Any = None, frequencies: Any = None, cluster: Any = None
) -> Rows | None:
    """The same for a node, which gets its data later."""
    given = {"weights": weights, "frequencies": frequencies, "cluster": cluster}
    sizes = {k: len(one_column(values, k)) for k, values in given.items() if values is not None}
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"Each option needs one value for each row, but their lengths are {sizes}."
        )
    count = max(sizes.values(), default=None)
    return None if count is None else describe_rows(count, None, lambda v, _: v, **given)


def check_not_among(data: Any, options: Mapping[str, Any]) -> None:
    """Refuse a table that still holds the column of an option, which would pass for an item."""
    if not isinstance(data, pd.DataFrame) or data.shape[1] < 2:
        return
    for option, column in options.items():
        if isinstance(column, pd.Series) and column.equals(data.get(column.name)):
            raise ValueError(
                f"Column {column.name!r} is both `{option}` and one of the responses. Leave it out "
                f"of the data with drop(columns={column.name!r})."
            )


def require_enough(rows: Rows) -> None:
    """Refuse rows of which none counts, or that lie in too few clusters."""
    used = rows.counted > 0
    if not used.any():
        raise ValueError("No row is left that has both a seen cell and a weight above 0.")
    if rows.cluster is not None and (found := len(np.unique(rows.cluster[used]))) < FEWEST_CLUSTERS:
        raise ValueError(
            f"`cluster` has {found} different labels, but at least {FEWEST_CLUSTERS} clusters are "
            "needed to tell how much they vary. Give so few groups as `covariates=` or `by=`."
        )


def _amounts(values: Any, option: str, align: Align) -> np.ndarray:
    column = pd.Series(align(one_column(values, option), f"`{option}`"))
    numbers = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(float, na_value=np.nan)
    if (wrong := ~(np.isfinite(numbers) & (numbers >= 0))).any():
        raise ValueError(
            f"`{option}` must be finite numbers that are not negative, but {wrong.sum()} of "
            f"{len(wrong)} are not, first in row {wrong.argmax()}: "
            f"{preview(column[wrong].tolist(), 3)}. Correct them, or drop those rows."
        )
    return numbers


def one_column(values: Any, option: str) -> Any:
    """One value for each row. Only a pandas object keeps row labels of its own."""
    values = as_pandas(values)
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        return values.iloc[:, 0]
    if isinstance(values, list | tuple | range):
        # NumPy would turn a mix of numbers and words into words, and tuples into a matrix.
        return np.fromiter(values, object, len(values))
    if isinstance(values, Mapping) or np.ndim(values) != 1:
        raise ValueError(
            f"`{option}` must hold one value for each row, such as a column of the frame, but got "
            f"a {type(values).__name__} of shape {np.shape(values)}."
        )
    return values if isinstance(values, pd.Series | pd.Categorical) else np.asarray(values)


def unlabelled(labels: Any) -> np.ndarray:
    """Which rows have no label. Any text but a blank is one, as "NA" is Namibia's."""
    column = pd.Series(labels)
    blank = [label for label in column.unique() if isinstance(label, str) and not label.strip()]
    return (column.isna() | column.isin(blank)).to_numpy()


def group_labels(labels: Any, option: str, align: Align | None = None) -> pd.Series:
    """A label of any type for each row, without surrounding spaces."""
    column = one_column(labels, option)
    column = pd.Series(column if align is None else align(column, f"labels of `{option}`"))
    spellings = {label: text_of(label) for label in column.unique() if isinstance(label, str)}
    if (missing := unlabelled(column)).any():
        raise ValueError(
            f"`{option}` has no label in {missing.sum()} of {len(column)} rows, first in row "
            f"{missing.argmax()}. Give them one, or leave those rows out with "
            'missing_covariates="drop".'
        )
    if any(label != text for label, text in spellings.items()):
        return column.astype(object).map(lambda label: spellings.get(label, label))
    return column


def rows_with_gaps(table: Any) -> np.ndarray:
    """Which rows of a table or a column have a missing cell, however it is written."""
    frame = pd.DataFrame(table)
    lacking = frame.isna().to_numpy().any(1)
    for name, series in frame.select_dtypes(exclude=["number", "bool"]).items():
        lacking |= read_column(str(name), series).cells < 0
    return lacking
