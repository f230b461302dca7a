"""From a table of covariates to a design matrix: its columns are read here, and then checked."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from .columns import MAX_CELLS, Column, as_frame, as_pandas, check_not_mixed, preview, read_column
from .formula import Terms
from .spelling import opposites

# What may remain of a centred column of length 1, once the earlier ones are projected out,
# for it to count as their combination.
_COLLINEAR = 1e-9
_EPSILON = np.finfo(np.float64).eps
# What remains of 12%, $12, 12 kg, 12:30 or 2024-01-15 when each number is replaced by a 0.
_QUANTITY = re.compile(
    r"([^\w\s]+|(usd|eur|gbp|chf|[a-z]{1,2}\$)) ?0\D*|0 ?(?!th$)[^\d+]+|0( 0)+|0:0.*|0[-/]0[-/]0.*"
)


def design_matrix(
    covariates: Any, formula: str | None = None, rows: Any = None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The float64 design matrix, without an intercept, and the names of its columns.

    Numbers stay as they are. Booleans and yes/no become 0/1. Other text and pandas categoricals
    get a 0/1 column for each level but the baseline: the first category that occurs, or else
    the first word in the alphabet. Columns that are missing, infinite, constant, numbers with
    units, or collinear given an intercept, are refused by name.

    Parameters
    ----------
    covariates
        A data frame, series, array or mapping from names to columns.
    formula
        The terms, in formulaic's notation. By default each column is one.
    rows
        The numbers of the rows that set knots and centring, with repeats. By default, all.

    Examples
    --------
    >>> table = {"age": [30, 41, 52, 47, 33], "arm": ["b", "a", "b ", "a", "a"]}
    >>> matrix, names = design_matrix(table, "age * arm")
    >>> names
    ('age', 'arm[b]', 'age:arm[b]')
    >>> matrix[:, 2].tolist()
    [30.0, 0.0, 52.0, 0.0, 0.0]
    """
    table, terms = used_columns(covariates, formula)
    matrix, names = terms.fit(_read(table), rows)
    for index, (name, values) in enumerate(zip(names, matrix.T, strict=True)):
        if name in names[:index]:
            raise ValueError(f"The covariate name {name!r} is a duplicate. Rename one column.")
        _check_rows(name, ~np.isfinite(values), "not a finite number")
        _check_varies(name, values, values[0].item())
    check_independent(matrix, names)
    return matrix, names


def used_columns(covariates: Any, formula: str | None) -> tuple[pd.DataFrame, Terms]:
    """The columns that the formula reads, and its terms. Nothing looks at the other columns."""
    table = as_frame(covariates, prefix="x") if formula is None else _named(covariates)
    terms = Terms(formula, list(table.columns))
    return as_frame(table.loc[:, table.columns.isin(terms.columns)]), terms


def _named(covariates: Any) -> pd.DataFrame:
    table = as_pandas(covariates)
    if not isinstance(table, pd.DataFrame) or table.columns.nlevels > 1:
        return as_frame(table, prefix="x")
    return table.rename(columns=lambda k: f"x{k}" if isinstance(k, int) else str(k).strip())


def _read(table: pd.DataFrame) -> pd.DataFrame:
    """Each column as floats, or as a categorical whose first level is the baseline."""
    return pd.DataFrame({name: _read_covariate(name, series) for name, series in table.items()})


def _read_covariate(name: str, series: pd.Series) -> np.ndarray | pd.Categorical:
    if series.dtype.kind in "biuf":
        numbers = series.to_numpy(np.float64, na_value=np.nan)
        _check_rows(name, np.isnan(numbers), "missing")
    else:
        column = read_column(name, series)
        _check_rows(name, column.cells < 0, "missing")
        if column.declared is None:
            check_not_mixed(column, "convert the column with astype('category')")
            check_no_units(column)
        pair = opposites(column.seen)
        if pair in (("no", "yes"), ("n", "y")):
            numbers = column.spread([float(key == pair[1]) for key in column.seen])
        elif column.numeric and column.declared is None:
            numbers = column.spread(list(column.seen)).astype(np.float64)
        elif len(column.seen) == 1:
            raise _constant(name, *column.seen.values())
        else:
            return _labels(column)
    _check_rows(name, np.isinf(numbers), "infinite")
    _check_varies(name, numbers, series.iloc[:1].tolist()[0])
    return numbers


def design_like(
    known: Any, covariates: Any, formula: str | None = None, rows: Any = None
) -> np.ndarray:
    """The design matrix of new covariates, with the levels, knots and centring of `known` ones."""
    (old, terms), new = used_columns(known, formula), _named(covariates)
    if new.shape[1] == old.shape[1] == 1 and new.columns[0] == "x0":
        new.columns = old.columns
    if lacking := [name for name in old if name not in new]:
        raise ValueError(f"The new covariates lack the columns {lacking}; got {list(new.columns)}.")
    new = as_frame(new.loc[:, new.columns.isin(old.columns)])
    both = _read(pd.DataFrame({name: _joined(name, old[name], new[name]) for name in old}))
    fitted, names = terms.fit(both[: len(old)], rows)
    matrix = terms.apply(both)
    for name, before, values in zip(names, fitted.T, matrix.T, strict=True):
        _check_rows(name, ~np.isfinite(values[len(old) :]), "not a finite number")
        if not np.allclose(values[: len(old)], before, 0, 1e-9 * np.ptp(before)):
            raise ValueError(
                f"The term {name!r} depends on the other rows, so it would mean something else "
                "for new ones. Fit it with center() or scale(), or with fixed numbers."
            )
    return matrix[len(old) :]


def _joined(name: str, old: pd.Series, new: pd.Series) -> pd.Series:
    """One column of both, so that a label is read alike however each spells it."""
    _check_rows(name, new.isna().to_numpy(), "missing")
    both = pd.concat([old, new], ignore_index=True)
    if old.dtype.kind in "biuf":
        return both
    if isinstance(old.dtype, pd.CategoricalDtype):
        both = both.astype(pd.CategoricalDtype(list(dict.fromkeys([*old.cat.categories, *new]))))
    column = read_column(name, both)
    unseen = column.cells[len(old) :] > column.cells[: len(old)].max()
    if unseen.any() and (column.declared or not column.numeric):
        raise ValueError(
            f"Covariate {name!r} holds {new.tolist()[unseen.argmax()]!r} in new row "
            f"{unseen.argmax()}, a level that the model has not seen and has no slope "
            f"for. It knows {preview(old.drop_duplicates().tolist())}."
        )
    return both


def check_no_units(column: Column) -> None:
    """Refuse quantities as text, which would pass for labels. Two give the same model anyway."""
    forms = {key: re.sub(r"\d[\d.,]*", "0", str(key).lstrip("+−-")) for key in column.seen}
    form, count = Counter(forms.values()).most_common(1)[0]
    if count > max(2, len(forms) / 2) and _QUANTITY.fullmatch(form):
        first = next(key for key in forms if forms[key] == form)
        raise ValueError(
            f"{column.where(first)}, which is a date or a number with a unit. Convert the column "
            "to plain numbers or, to give each value its own effect, with astype('category')."
        )


def _labels(column: Column) -> pd.Categorical:
    rows, size = len(column.cells), len(column.seen)
    if (size == rows and rows > 2) or size * rows > MAX_CELLS:
        raise ValueError(
            f"Covariate {column.name!r} has {size} different labels in {rows} rows: "
            f"{preview(column.seen.values(), 3)}. Drop it if it is an id, or convert it to numbers."
        )
    return as_categorical(column)


def as_categorical(column: Column) -> pd.Categorical:
    """With the levels that occur: in their declared order, or else sorted."""
    keys = column.declared or sorted(column.seen, key=lambda key: (isinstance(key, str), key))
    place = {key: index for index, key in enumerate(key for key in keys if key in column.seen)}
    levels = pd.Index([column.seen[key] for key in place], dtype=object)
    return pd.Categorical.from_codes(column.spread([place[key] for key in column.seen]), levels)


def _check_varies(name: str, numbers: np.ndarray, first: Any) -> None:
    # A few units in the last place are rounding, not variation.
    if np.ptp(numbers) <= 4 * _EPSILON * np.abs(numbers).max():
        raise _constant(name, first)


def _check_rows(name: str, wrong: np.ndarray, what: str) -> None:
    if wrong.any():
        raise ValueError(
            f"Covariate {name!r} is {what} in {wrong.sum()} of {len(wrong)} rows, first in row "
            f"{wrong.argmax()}. Correct those cells, or drop their rows. dfd.response drops those "
            'with a missing one under missing_covariates="drop".'
        )


def _constant(name: str, value: Any) -> ValueError:
    return ValueError(
        f"Covariate {name!r} is constant at {value!r}, so its effect cannot be told from the "
        "intercept. Drop it."
    )


def check_independent(matrix: np.ndarray, names: tuple[str, ...]) -> None:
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
