"""New rows in which some covariates vary, and the others stay at typical values."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import liesel.model as lsl
import numpy as np
import pandas as pd

from .._data.columns import as_frame, preview
from .._model.graph import upstream
from .._model.nodes import LossNode


class CovariateGrid:
    """The fitted covariates of a node, with any offset and `by`, as columns by name."""

    def __init__(self, node: LossNode) -> None:
        above = {n.var for n in upstream(node.energy_inputs.values()) if n.var and n.var.observed}
        rows = node.observations.rows
        self.weights = rows.copies * (1.0 if rows.weights is None else rows.weights)
        self.variables = sorted(above, key=lambda var: var.name)
        self.tables = {var.name: _table_of(var, rows.count) for var in self.variables}
        self.columns: dict[str, pd.Series] = {
            name: column
            for var in self.variables
            if "effects" not in var.info
            for name, column in self.tables[var.name].items()
        }
        # The name of the column of `by`, if there is one.
        self.by = next((next(iter(self.tables[v.name])) for v in above if "by" in v.info), None)

    def column(self, name: Any, option: str) -> pd.Series:
        if str(name) not in self.columns:
            known = preview(self.columns, 12) if self.columns else "none"
            raise ValueError(f"`{option}` names {name!r}, but the model's covariates are {known}.")
        return self.columns[str(name)]

    def typical(self, name: str) -> Any:
        """The median of numbers, which is a value that occurs, and the commonest of labels."""
        column = self.columns[name]
        if is_quantity(column):
            how: Any = {"weights": self.weights, "method": "inverted_cdf"}
            return np.quantile(column.to_numpy(), 0.5, **how).item()
        return pd.Series(self.weights).groupby(column.to_numpy(), sort=False).sum().idxmax()

    def newdata(self, values: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        """By variable, a row for each combination of the values. The last column runs fastest."""
        frame = pd.DataFrame(itertools.product(*values.values()), columns=list(values))
        made: dict[str, Any] = {}
        for var in self.variables:
            names = list(self.tables[var.name])
            if "effects" in var.info:
                made[var.name] = var.info["groups"][:1].repeat(len(frame))
            elif var.info.get("table") is not None:
                made[var.name] = frame[names]
            else:
                made[var.name] = frame[names if np.ndim(var.value) == 2 else names[0]].to_numpy()
        return made

    def without_random_effects(self, draws: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The draws, for a group whose random intercept is zero."""
        effects = {var.info["effects"].name for var in self.variables if "effects" in var.info}
        return {name: 0 * value if name in effects else value for name, value in draws.items()}


def is_quantity(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf" and column.nunique() > 2


def values_of(column: pd.Series, most: int) -> list[Any]:
    """Each value in order; or of many numbers, `most` at even steps over their range."""
    if is_quantity(column) and column.nunique() > most:
        return np.linspace(column.min(), column.max(), most).tolist()
    return pd.Categorical(column).remove_unused_categories().categories.tolist()


def _table_of(var: lsl.Var, rows: int) -> pd.DataFrame:
    value, name = np.asarray(var.value), str(var.info.get("column") or var.name)
    if value.shape[:1] != (rows,) or value.ndim > 2:
        raise ValueError(
            f"Effects are plotted for covariates with one value for each of the {rows} rows, but "
            f"{var.name!r} has shape {value.shape}. Use dfd.predict with values of your own."
        )
    if var.info.get("table") is not None:
        return as_frame(var.info["table"], prefix="x")
    if "by" in var.info:
        return pd.DataFrame({name: pd.Categorical.from_codes(value, var.info["by"])})
    if hasattr(var, "mapping"):
        # A categorical variable of liesel_gam.
        return pd.DataFrame({name: var.mapping.codes_to_labels(value)})
    if value.ndim == 1:
        return pd.DataFrame({name: value})
    return as_frame(value, prefix="x" if "table" in var.info else name)
