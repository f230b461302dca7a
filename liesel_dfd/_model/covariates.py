"""The variable that holds a design matrix. Saved models name these classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._core.grouped import BY
from .._data.columns import as_pandas
from .._data.design import design_like
from .._data.groups import codes_of
from .._jax.arrays import float_type, is_traced
from .random_intercept import group_codes

# Beyond so many sds from zero, float32 no longer parts a covariate's slope from the intercept.
_FAR = 500


def must_centre(x: np.ndarray, names: list[str], own_intercept: bool) -> bool:
    """Whether the intercept at zero is too far from the covariates x to be sampled."""
    flat = x.reshape(-1, len(names))
    distances = np.abs(flat.mean(0)) / flat.std(0)
    far = int(distances.argmax())
    if own_intercept and distances[far] > _FAR and float_type() == np.float32:
        raise ValueError(
            f"Covariate {names[far]!r} lies {distances[far]:,.0f} standard deviations from zero, "
            f"where your intercept holds. Subtract a constant near {flat[:, far].mean():.0f} from "
            "it, or use the default intercept."
        )
    return bool(distances[far] > _FAR) and not own_intercept


def covariates_variable(x: np.ndarray, coding: dict[str, Any], name: str, in_full: bool) -> lsl.Var:
    """A variable that codes each frame assigned to it as a table was coded into `x`.

    `coding` holds that ``table``, and any ``formula``, ``repeats`` of rows or ``cells`` of a grid.
    """
    convert = _Convert(in_full)
    var = convert.var = lsl.Var.new_obs(x, name=name, convert=convert)
    var.info |= coding
    return var


def as_new_value(var: lsl.Var, value: Any) -> np.ndarray:
    """New data for a variable. A frame of covariates is coded as the model's own were."""
    if BY in var.info:
        return codes_of(value, var.info[BY])
    if "groups" in var.info:
        return group_codes(var, as_pandas(value))
    if hasattr(var, "mapping") and np.asarray(value).dtype.kind not in "iu":
        # A categorical variable of liesel_gam.
        return np.asarray(var.mapping.labels_to_codes(value))
    table, value = var.info.get("table"), as_pandas(value)
    if table is None or not isinstance(value, pd.DataFrame | pd.Series | Mapping):
        return np.asarray(value)
    coded = partial(
        design_like, table, formula=var.info.get("formula"), rows=var.info.get("repeats")
    )
    if (cells := var.info.get("cells")) is None:
        return coded(value)
    columns, kept = cell_table(value, cells)
    return on_cells(coded(columns), kept)


def cell_table(images: Any, cells: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """A table with a row for each cell of a grid, or of each observed grid; and those cells."""
    given: Any = images.values() if isinstance(images, Mapping) else [None]
    shapes = sorted({np.shape(image) for image in given}, key=len)
    if not set(shapes) <= {cells.shape, (*shapes[-1][:1], *cells.shape)}:
        raise ValueError(
            f"A lattice's covariates must be a dict of arrays of shape {cells.shape}, or with a "
            f"first axis of images, but got shapes {shapes}."
        )
    kept = np.broadcast_to(cells, shapes[-1])
    return pd.DataFrame({k: np.broadcast_to(v, kept.shape)[kept] for k, v in images.items()}), kept


def on_cells(matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
    x = np.full((*kept.shape, matrix.shape[1]), matrix.mean(0))
    x[kept] = matrix
    return x


@dataclass(eq=False)
class _Convert:
    in_full: bool
    """Whether to keep float64, without which 20240115 would become 20240116."""
    var: Any = None

    def __call__(self, value: Any) -> Any:
        if value is None or is_traced(value):
            return value
        x = np.asarray(value if self.var is None else as_new_value(self.var, value))
        if not np.isfinite(x).all():
            raise ValueError(f"Covariates must be finite, but {np.sum(~np.isfinite(x))} are not.")
        if not self.in_full:
            return jnp.asarray(x)
        # Each change of a Liesel graph assigns every value again, rounded to float32.
        held = None if self.var is None or is_traced(self.var.value) else self.var.value
        rounded = x.dtype == np.float32 and np.array_equal(x, np.asarray(held, np.float32))
        return held if rounded else x.astype(np.float64)


@dataclass(frozen=True)
class Centred:
    """Covariates less their means, subtracted before they are rounded."""

    means: np.ndarray

    def __call__(self, x: Any) -> Any:
        return jnp.asarray(x - self.means.astype(x.dtype), float_type())
