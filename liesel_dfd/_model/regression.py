"""An input that is calculated from covariates and an offset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._data.design import design_matrix
from .._families.base import NO_OFFSET_ON_LABELS, Prior, Regression
from .parameters import Parameters
from .random_intercept import group_codes, random_intercept

# The prior sd of the change in the linear predictor over one sd of a covariate.
_SLOPE_SCALE = 2.5


def _linear(x: Any, slopes: Any, levels: int) -> Any:
    """x @ slopes for slopes of any shape, times each level's number if there are levels."""
    if slopes.ndim == 1:
        return (x * slopes).sum(-1)
    return _by_level(jnp.tensordot(x, slopes, 1), levels)


def _by_level(effect: Any, levels: int) -> Any:
    return effect[..., None] * np.arange(1, levels + 1, dtype=effect.dtype) if levels else effect


@dataclass(frozen=True)
class _Predictor:
    """intercept + covariates @ slopes + offset. Saved models name this class."""

    levels: int
    own_axes: int

    def __call__(
        self, intercept: Any, x: Any = None, slopes: Any = None, offset: Any = None
    ) -> Any:
        value = intercept if x is None else intercept + _linear(x, slopes, self.levels)
        if offset is None:
            return value
        axes = (1,) * (self.own_axes - bool(self.levels))
        return value + _by_level(offset.reshape(offset.shape + axes), self.levels)


@dataclass(frozen=True)
class _Centre:
    """The intercept at which the predictor is zero at the covariates' means."""

    means: np.ndarray
    levels: int

    def __call__(self, slopes: Any) -> Any:
        return -_linear(self.means.astype(slopes.dtype), slopes, self.levels)


def predictor(
    regression: Regression,
    prior: Prior,
    axes: list[list[str]],
    covariates: Any,
    offset: Any,
    groups: Any,
    align: Callable[[Any, str], Any],
    parameters: Parameters,
) -> lsl.Var:
    """intercept + covariates @ slopes + offset. `prior` and `axes` are those of the input."""
    prefix, levels, by_site = parameters.prefix, regression.levels, regression.cells is not None
    parts: dict[str, Any] = {}
    centre: Any = 0.0
    if covariates is not None:
        table = None if by_site else align(covariates, "covariates")
        x, names = _images(covariates, regression.cells) if by_site else design_matrix(table)
        flat, own = x.reshape(-1, len(names)), prior.shape[:-1] if levels else prior.shape
        scale = (_SLOPE_SCALE / flat.std(0)).reshape(-1, *[1] * len(own))
        # Along an axis of length 1, Liesel would draw one value from the prior for all.
        scale = np.broadcast_to(scale, (len(names), *own))
        labels = [list(names), *axes[: len(own)]]
        parts["x"] = lsl.Var.new_obs(x, name=f"{prefix}covariates")
        parts["x"].info["table"] = (
            table.copy() if isinstance(table, pd.DataFrame | pd.Series) else None
        )
        parts["slopes"] = parameters.make("slopes", Prior(scale.shape, scale), labels=labels)
        centre = lsl.Calc(_Centre(flat.mean(0), levels), parts["slopes"])
    if offset is not None:
        if regression.no_offset:
            raise ValueError(regression.no_offset)
        values = np.asarray(offset if by_site else align(offset, "offsets"), float)
        if not np.isfinite(values).all() or not (by_site or values.ndim == 1):
            raise ValueError(
                f"`offset` must hold one finite number for each row, but has shape "
                f"{values.shape} and {np.sum(~np.isfinite(values))} values that are not finite."
            )
        parts["offset"] = lsl.Var.new_obs(values, name=f"{prefix}offset")
    if groups is not None:
        if by_site or regression.no_offset == NO_OFFSET_ON_LABELS:
            raise ValueError(
                f"One effect for each group of rows does not suit this `{regression.input}`. "
                f"Leave out `random_intercept`, and pass a calculated `{regression.input}`."
            )
        parts["offset"] = random_intercept(groups, parts.get("offset"), align, parameters)
    intercept = parameters.make("intercept", prior, centre, axes)
    function = _Predictor(levels, len(prior.shape))
    return lsl.Var.new_calc(function, intercept, **parts, name=prefix + regression.input)


def _images(covariates: Any, cells: Any) -> tuple[np.ndarray, tuple[str, ...]]:
    """A design with a row for each cell of a grid, or of each observed grid."""
    images: Any = covariates.values() if isinstance(covariates, Mapping) else [None]
    shapes = sorted({np.shape(image) for image in images}, key=len)
    if not set(shapes) <= {cells.shape, (*shapes[-1][:1], *cells.shape)}:
        raise ValueError(
            f"A lattice's covariates must be a dict of arrays of shape {cells.shape}, or with a "
            f"first axis of images, but got shapes {shapes}."
        )
    kept = np.broadcast_to(cells, shapes[-1])
    columns = {k: np.broadcast_to(image, kept.shape)[kept] for k, image in covariates.items()}
    matrix, names = design_matrix(columns)
    x = np.full((*kept.shape, len(names)), matrix.mean(0))
    x[kept] = matrix
    return x, names


def as_new_value(var: lsl.Var, value: Any) -> np.ndarray:
    """New data for a variable. A frame of covariates is coded as the model's own were."""
    if "groups" in var.info:
        return group_codes(var, value)
    if hasattr(var, "mapping") and np.asarray(value).dtype.kind not in "iu":
        # A categorical variable of liesel_gam.
        return np.asarray(var.mapping.labels_to_codes(value))
    table = var.info.get("table")
    if table is None or not isinstance(value, pd.DataFrame | pd.Series | Mapping):
        return np.asarray(value)
    old, new = pd.DataFrame(table), pd.DataFrame(value)
    if missing := [column for column in old.columns if column not in new.columns]:
        raise ValueError(f"The new covariates lack the columns {missing}; got {list(new.columns)}.")
    both = pd.concat([old, new[old.columns]], ignore_index=True)
    categories = {k: dtype for k, dtype in old.dtypes.items() if dtype == "category"}
    x, names = design_matrix(both.astype(categories))
    if names != design_matrix(old)[1]:
        raise ValueError(
            f"The new covariates have levels that the model has not seen: they code to {names}, "
            f"but the model has {design_matrix(old)[1]}."
        )
    return x[len(old) :]
