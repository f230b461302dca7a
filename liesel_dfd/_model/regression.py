"""An input that is calculated from covariates and an offset."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._core.spaces import Labels
from .._data.alignment import Alignment
from .._data.design import design_matrix, used_columns
from .._families.base import NO_OFFSET_ON_LABELS, Family, Prior, Regression
from .covariates import Centred, cell_table, covariates_variable, must_centre, on_cells
from .parameters import Parameters
from .random_intercept import random_intercept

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
        self, intercept: Any, x: Any = None, slopes: Any = None, offset: Any = None, **shown: Any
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

    def __call__(self, slopes: Any, at_means: Any = 0.0) -> Any:
        return at_means - _linear(self.means.astype(slopes.dtype), slopes, self.levels)


@dataclass
class Predictors:
    """Makes the inputs that are intercept + covariates @ slopes + offset."""

    family: Family
    y: np.ndarray
    labels: Labels
    align: Alignment
    parameters: Parameters
    typical: np.ndarray
    """Each row's number as often as it was seen, for the scales of default priors."""
    designs: dict[str, tuple[np.ndarray, list[str]]] = field(default_factory=dict)
    """By input, the covariates of its rows and their names."""

    def make(
        self,
        regression: Regression,
        covariates: Any,
        offset: Any = None,
        groups: Any = None,
        stem: str = "",
        formula: str | None = None,
    ) -> lsl.Var:
        """`stem` goes before the names of the parts."""
        parameters, key, levels = self.parameters, regression.input, regression.levels
        if key in parameters.given:
            raise ValueError(
                f"With covariates, an offset or groups, `{key}` is calculated. Replace its parts "
                f"through `{stem}intercept=` and `{stem}slopes=`."
            )
        prefix = parameters.prefix + stem
        parts: dict[str, Any] = {}
        known: list[np.ndarray] = [np.zeros((len(self.y), 0))]
        if covariates is not None:
            x, names, coding = self._design(
                covariates, formula, regression.cells, f"{stem}covariates"
            )
            if regression.cells is None:
                self.designs[key] = x, names
            far = must_centre(x, names, own_intercept=f"{stem}intercept" in parameters.given)
            parts["x"] = covariates_variable(x, coding, f"{prefix}covariates", far)
            known.append(x)
        if offset is not None:
            known.append(self._offset(offset, regression))
            parts["offset"] = lsl.Var.new_obs(known[-1], name=f"{prefix}offset")
        if regression.priors is not None:
            parameters.priors |= regression.priors(
                self.y[self.typical], np.column_stack(known)[self.typical]
            )
        prior = parameters.priors.pop(key)
        centre: Any = 0.0
        per_sd = parameters.priors.pop("slopes", Prior((), _SLOPE_SCALE)).scale
        axes = self.family.input_labels(key, prior.shape, self.labels)
        if covariates is not None:
            seen = x[self.typical] if regression.cells is None else x
            flat, own = seen.reshape(-1, len(names)), prior.shape[:-1] if levels else prior.shape
            # A level may occur only in rows of frequency 0.
            sd = np.where(np.ptp(flat, axis=0) > 0, flat.std(0), x.reshape(-1, len(names)).std(0))
            scale = per_sd / sd.reshape(-1, *[1] * len(own))
            # Along an axis of length 1, Liesel would draw one value from the prior for all.
            scale = np.broadcast_to(scale, (len(names), *own))
            labels = [names, *axes[: len(own)]]
            slopes = parameters.make(f"{stem}slopes", Prior(scale.shape, scale), labels=labels)
            parts["slopes"], centre = slopes, lsl.Calc(_Centre(flat.mean(0), levels), slopes)
        if offset is not None and not levels:
            prior = prior._replace(start=prior.start - known[-1].mean())
        if groups is not None:
            if regression.no_groups:
                raise ValueError(regression.no_groups)
            if regression.cells is not None or regression.no_offset == NO_OFFSET_ON_LABELS:
                raise ValueError(
                    f"One effect for each group of rows does not suit this `{key}`. Leave out "
                    f"`random_intercept`, and pass a calculated `{key}`."
                )
            parts["offset"] = random_intercept(groups, parts.get("offset"), self.align, parameters)
        if covariates is not None and far:
            intercept = parameters.make(f"{stem}intercept_at_means", prior, 0.0, axes)
            parts["x"] = lsl.Calc(Centred(flat.mean(0)), parts["x"])
            # An input that the predictor ignores, so that it is part of the model and its tables.
            at_zero = lsl.Var.new_calc(
                centre.function, slopes, intercept, name=f"{prefix}intercept"
            )
            at_zero.info.update(intercept.info, set_through=intercept)
            parts["shown"] = at_zero
        else:
            intercept = parameters.make(f"{stem}intercept", prior, centre, axes)
        function, name = _Predictor(levels, len(prior.shape)), parameters.prefix + key
        if regression.inverse_link is None:
            return lsl.Var.new_calc(function, intercept, **parts, name=name)
        linear = lsl.Calc(function, intercept, **parts)
        return lsl.Var.new_calc(regression.inverse_link, linear, name=name)

    def _design(
        self, covariates: Any, formula: str | None, cells: Any, what: str
    ) -> tuple[np.ndarray, list[str], dict[str, Any]]:
        """The design, the names of its columns, and what it takes to code new rows alike."""
        coding: dict[str, Any] = {"formula": formula}
        if cells is not None:
            table, kept = cell_table(covariates, cells)
            x, names = design_matrix(table, formula)
            return on_cells(x, kept), list(names), coding | {"table": table, "cells": cells}
        table = self.align(covariates, what)
        if formula is not None and not np.array_equal(self.typical, np.arange(len(self.y))):
            coding["repeats"] = self.typical
        x, names = design_matrix(table, formula, coding.get("repeats"))
        self.align.check_not_circular(x, names)
        labelled = formula is not None or isinstance(table, pd.DataFrame | pd.Series)
        coding["table"] = used_columns(table, formula)[0].copy() if labelled else None
        return x, list(names), coding

    def _offset(self, offset: Any, regression: Regression) -> np.ndarray:
        if regression.no_offset:
            raise ValueError(regression.no_offset)
        by_site = regression.cells is not None
        values = np.asarray(offset if by_site else self.align(offset, "offsets"), float)
        if not np.isfinite(values).all() or not (by_site or values.ndim == 1):
            raise ValueError(
                f"`offset` must hold one finite number for each row, but has shape "
                f"{values.shape} and {np.sum(~np.isfinite(values))} values that are not finite."
            )
        self.align.check_not_circular(values[:, None], ["offset"])
        return values
