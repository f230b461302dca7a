"""From a table of covariates to a design matrix."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from .columns import MAX_CELLS, Column, as_frame, check_not_mixed, preview, read_column
from .spelling import opposites

# What may remain of a centred column of length 1, once the earlier ones are projected out,
# for it to count as their combination.
_COLLINEAR = 1e-9
_EPSILON = np.finfo(np.float64).eps
# What remains of 12%, $12, 12 kg, 12:30 or 2024-01-15 when each number is replaced by a 0.
_QUANTITY = re.compile(
    r"([^\w\s]+|(usd|eur|gbp|chf|[a-z]{1,2}\$)) ?0\D*|0 ?(?!th$)[^\d+]+|0( 0)+|0:0.*|0[-/]0[-/]0.*"
)


def design_matrix(covariates: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    """The float64 design matrix, without an intercept, and the names of its columns.

    Numbers stay as they are. Booleans and yes/no become 0/1. Other text and pandas categoricals
    get a 0/1 column for each level but the baseline: the first category that occurs, or else
    the first word in the alphabet. Columns that are missing, infinite, constant, numbers with
    units, or collinear given an intercept, are refused by name.

    Parameters
    ----------
    covariates
        A data frame, series, array or mapping from names to columns.

    Examples
    --------
    >>> matrix, names = design_matrix({"age": [30, 41, 52, 47], "arm": ["b", "a", "b ", "a"]})
    >>> names
    ('age', 'arm[b]')
    >>> matrix[:, 1].tolist()
    [1.0, 0.0, 1.0, 0.0]
    """
    table = as_frame(covariates, prefix="x")
    terms = [term for name, series in table.items() for term in _terms(name, series)]
    names = tuple(name for name, _ in terms)
    for index, name in enumerate(names):
        if name in names[:index]:
            raise ValueError(f"The covariate name {name!r} is a duplicate. Rename one column.")
    matrix = np.stack([values for _, values in terms], axis=1, dtype=np.float64)
    _check_independent(matrix, names)
    return matrix, names


def _terms(name: str, series: pd.Series) -> list[tuple[str, np.ndarray]]:
    if series.dtype.kind in "biuf":
        numbers = series.to_numpy(np.float64, na_value=np.nan)
        _check_rows(name, np.isnan(numbers), "missing")
    else:
        column = read_column(name, series)
        _check_rows(name, column.cells < 0, "missing")
        if column.declared is None:
            check_not_mixed(column, "convert the column with astype('category')")
            _check_no_units(column)
        pair = opposites(column.seen)
        if pair in (("no", "yes"), ("n", "y")):
            numbers = column.spread([float(key == pair[1]) for key in column.seen])
        elif column.numeric and column.declared is None:
            numbers = column.spread(list(column.seen))
        elif len(column.seen) == 1:
            raise _constant(name, *column.seen.values())
        else:
            return _contrasts(column)
    _check_rows(name, np.isinf(numbers), "infinite")
    # A few units in the last place are rounding, not variation.
    if np.ptp(numbers) <= 4 * _EPSILON * np.abs(numbers).max():
        raise _constant(name, series.iloc[:1].tolist()[0])
    return [(name, numbers)]


def design_like(known: Any, covariates: Any) -> np.ndarray:
    """The design matrix of new covariates, with the columns and levels of the `known` ones."""
    old, new = as_frame(known, prefix="x"), as_frame(covariates, prefix="x")
    if new.shape[1] == old.shape[1] == 1 and new.columns[0] == "x0":
        new.columns = old.columns
    if lacking := [name for name in old if name not in new]:
        raise ValueError(f"The new covariates lack the columns {lacking}; got {list(new.columns)}.")
    terms = []
    for name, series in old.items():
        _check_rows(name, new[name].isna().to_numpy(), "missing")
        both = pd.concat([series, new[name]], ignore_index=True)
        if series.dtype.kind not in "biuf":
            if isinstance(series.dtype, pd.CategoricalDtype):
                levels = dict.fromkeys([*series.cat.categories, *new[name]])
                both = both.astype(pd.CategoricalDtype(list(levels)))
            column = read_column(name, both)
            unseen = column.cells[len(old) :] > column.cells[: len(old)].max()
            if unseen.any() and (column.declared or not column.numeric):
                raise ValueError(
                    f"Covariate {name!r} holds {new[name].tolist()[unseen.argmax()]!r} in new row "
                    f"{unseen.argmax()}, a level that the model has not seen and has no slope "
                    f"for. It knows {preview(series.drop_duplicates().tolist())}."
                )
        terms += [values[len(old) :] for _, values in _terms(name, both)]
    return np.stack(terms, axis=1, dtype=np.float64)


def _check_no_units(column: Column) -> None:
    """Refuse quantities as text, which would pass for labels. Two give the same model anyway."""
    forms = {key: re.sub(r"\d[\d.,]*", "0", str(key).lstrip("+−-")) for key in column.seen}
    form, count = Counter(forms.values()).most_common(1)[0]
    if count > max(2, len(forms) / 2) and _QUANTITY.fullmatch(form):
        first = next(key for key in forms if forms[key] == form)
        raise ValueError(
            f"{column.where(first)}, which is a date or a number with a unit. Convert the column "
            "to plain numbers or, to give each value its own effect, with astype('category')."
        )


def _contrasts(column: Column) -> list[tuple[str, np.ndarray]]:
    rows, size = len(column.cells), len(column.seen)
    if (size == rows and rows > 2) or size * rows > MAX_CELLS:
        raise ValueError(
            f"Covariate {column.name!r} has {size} different labels in {rows} rows: "
            f"{preview(column.seen.values(), 3)}. Drop it if it is an id, or convert it to numbers."
        )
    position = {key: index for index, key in enumerate(column.seen)}
    order = [key for key in column.declared or sorted(column.seen) if key in position]
    return [
        (f"{column.name}[{column.seen[key]}]", column.cells == position[key]) for key in order[1:]
    ]


def _check_rows(name: str, wrong: np.ndarray, what: str) -> None:
    if wrong.any():
        raise ValueError(
            f"Covariate {name!r} is {what} in {wrong.sum()} of {len(wrong)} rows, first in row "
            f"{wrong.argmax()}. Correct those cells, or drop their rows here and in the responses."
        )


def _constant(name: str, value: Any) -> ValueError:
    return ValueError(
        f"Covariate {name!r} is constant at {value!r}, so its effect cannot be told from the "
        "intercept. Drop it."
    )


def _check_independent(matrix: np.ndarray, names: tuple[str, ...]) -> None:
    rows, size = matrix.shape
    if size >= rows:
        raise ValueError(
            f"The covariates make {size} columns, but {rows} rows identify at most {rows - 1} "
            f"beside an intercept. Drop some of {preview(names)}."
        )
    scaled = matrix / np.abs(matrix).max(axis=0)
    scaled -= scaled.mean(axis=0)
    lengths = np.linalg.norm(scaled, axis=0)
    # Centring magnifies the rounding of a column that lies far from 0.
    rounding = 10 * _EPSILON * np.sqrt(rows) / lengths
    triangle = np.linalg.qr(scaled / lengths, mode="r")
    for index in range(1, size):
        remainder = abs(triangle[index, index])
        if remainder > max(_COLLINEAR, rounding[: index + 1].max()):
            continue
        weights = np.abs(np.linalg.solve(triangle[:index, :index], triangle[:index, index]))
        others = [names[other] for other in np.flatnonzero(weights > 1e-6 * weights.max())]
        raise ValueError(
            f"Covariate {names[index]!r} is collinear with {preview(others)}, given an "
            "intercept, so their effects cannot be told apart. Drop one of them."
        )
