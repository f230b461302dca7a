"""`response`: a ready observed variable for a family, with stated priors and a safe loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd
import tensorflow_probability.substrates.jax.distributions as tfd

from .._core.spaces import Categorical, Counts, Labels, Space
from .._data.design import design_matrix
from .._data.encode import Encoded, encode
from .._data.observations import as_numbers, labels_of, observe
from .._families.base import Family
from .._families.cmp import CMP
from .._families.count_mrf import CountMRF
from .._families.exponential import ExponentialFamily
from .._families.hypergeometric import NoncentralHypergeometric
from .._families.ising import Ising
from .._families.lattice import Lattice
from .._families.ordinal import OrdinalMRF
from .._families.potts import Potts
from .nodes import LogisticRatio, LossNode, Pseudolikelihood

# The prior sd of the change in the linear predictor over one sd of a covariate.
_SLOPE_SCALE = 2.5
# Full conditionals with more values than this in all are too slow for a default.
_MANY_ALTERNATIVES = 2e5
_KINDS: dict[type, Any] = {
    Ising: "binary",
    OrdinalMRF: "ordinal",
    Potts: "categorical",
    CMP: "counts",
    CountMRF: "counts",
}


class _Default(NamedTuple):
    shape: tuple[int, ...]
    scale: Any
    positive: bool = False
    start: float = 0.0


def _defaults(family: Family, y: np.ndarray) -> dict[str, _Default]:
    """The default of each input. Covariates enter the first."""
    accepted = family.accepts(y.shape[1:])
    shape = {name: tuple(rule.shared[0]) for name, rule in accepted.items()}
    match family:
        case Ising():
            scales: dict[str, Any] = {"field": 5.0, "coupling": 1.0}
        case OrdinalMRF():
            levels = np.arange(1, shape["thresholds"][1] + 1, dtype=np.float32)
            scales = {"thresholds": 5 * levels, "coupling": 1 / len(levels)}
        case Potts() | Lattice():
            scales = {"field": 2.5, "coupling": 1.0}
        case NoncentralHypergeometric():
            shape["log_odds"] = () if y.shape[1] == 2 else shape["log_odds"]
            scales = {"log_odds": 2.5}
        case CMP():
            return {
                "log_rate": _Default(y.shape[1:], 10.0, start=np.log(y.mean() + 0.5)),
                "dispersion": _Default(y.shape[1:], 5.0, True, 1.0),
            }
        case CountMRF():
            scale = 0.1 / max(float(y.mean()), 1.0)
            return {
                "field": _Default(shape["field"], 2.5),
                "repulsion": _Default(shape["repulsion"], scale, True, scale / y.shape[1]),
                "dispersion": _Default(shape["dispersion"], 2.0, True, 1.0),
            }
        case _:
            scales = {name: 5.0 for name, rule in accepted.items() if rule.required}
    return {name: _Default(shape[name], scale) for name, scale in scales.items()}


def response(
    family: Family,
    data: Any,
    *,
    covariates: Any = None,
    offset: Any = None,
    name: str = "y",
    loss: type[LossNode] | None = None,
    temperature: Any = None,
    space: Space | None = None,
    **inputs: Any,
) -> lsl.Var:
    """An observed variable with a loss node and a parameter for each input of the family.

    Pass it to `lsl.Model`, and edit the graph like any other. The parameters have the inputs'
    names, after ``f"{name}_"`` unless `name` is "y". Their priors are, by standard deviation:

    ========================== =================================================================
    `Ising`                    field N(0, 5), coupling N(0, 1)
    `OrdinalMRF`               threshold of level k N(0, 5 k), coupling N(0, 1 / (K - 1))
    `Potts`, `Lattice`         field N(0, 2.5), coupling N(0, 1)
    `CMP`                      log_rate N(0, 10), dispersion half-normal(5)
    `CountMRF`                 field N(0, 2.5), dispersion half-normal(2), repulsion
                               half-normal(0.1 / max(1, mean count))
    `NoncentralHypergeometric` log_odds N(0, 2.5)
    `ExponentialFamily`        natural N(0, 5)
    ========================== =================================================================

    Parameters
    ----------
    family
        Such as ``dfd.Ising()``.
    data
        A table, which goes through `encode`, or its result. `Lattice` takes one image or a
        stack of them; `NoncentralHypergeometric` and `ExponentialFamily` take plain numbers.
    covariates
        A table with a row for each observation; for `Lattice`, a dict of images. They make the
        first input above ``intercept + covariates @ slopes``, on the covariates' own scale. The
        input's prior then holds at the covariates' means, and a slope is N(0, 2.5 / sd of its
        covariate). In `OrdinalMRF`, the threshold of level k gets k times the slope.
    offset
        One number for each row, such as a log exposure: a covariate whose slope is 1.
    loss
        The node class. By default `Pseudolikelihood`, or `LogisticRatio` for counts and for
        tables with very large margins.
    temperature
        As on the node. By default there is none, so call `calibrate`.
    space
        For an `ExponentialFamily`.
    **inputs
        Replacements for any input, ``intercept`` or ``slopes``: a fixed value, a variable, an
        `lsl.Dist` as its prior, or a function of shape and name such as `spike_and_slab`.
        ``coupling=None`` makes the sites of an `Ising` model independent.

    Examples
    --------
    >>> frame = pd.DataFrame({"cough": ["yes", "no", "no"], "fever": ["no", "yes", "no"]})
    >>> y = dfd.response(dfd.Ising(), frame, coupling=lsl.Dist(tfd.Laplace, 0.0, 0.5))
    >>> sorted(lsl.Model([y]).parameters)
    ['coupling', 'field']
    """
    if not isinstance(family, Family):
        raise TypeError(f"Expected a family such as dfd.Ising(), with parentheses; got {family!r}.")
    if loss is not None and not (isinstance(loss, type) and issubclass(loss, LossNode)):
        raise TypeError(
            f"`loss` must be dfd.DFD, dfd.LogisticRatio or dfd.Pseudolikelihood, but got {loss!r}."
        )
    family = family if space is None else family.on(space)
    y, labels = _read(family, data)
    codes = observe(y, family, labels).codes
    defaults = _defaults(family, codes.reshape(y.shape))
    make = _Maker("" if name == "y" else f"{name}_", dict(inputs))
    first = next(iter(defaults))
    _check_inputs(family, y.shape[1:], inputs, covariates, offset)
    values: dict[str, Any] = {}
    if covariates is not None or offset is not None:
        if first in inputs:
            raise ValueError(
                f"With covariates or an offset, `{first}` is calculated. Replace its parts through "
                "`intercept=` and `slopes=`."
            )
        align = partial(_aligned, data=data, count=len(y))
        names = labels or Labels(tuple(map(str, range(codes.shape[1]))))
        axes = family.input_labels(first, defaults[first].shape, names)
        regression = _Regression(family, y.shape, defaults.pop(first), axes, make)
        values[first] = regression.build(first, covariates, offset, align)
    values |= {key: make(key, default) for key, default in defaults.items()}
    values = {key: value for key, value in (values | make.given).items() if value is not None}
    node = (loss or _safe_loss(family, codes))(family, temperature=temperature, **values)
    node.labels = labels
    node.layout(y.shape, True, node.input_values())
    return lsl.Var.new_obs(y, node, name=name)


def _check_inputs(
    family: Family, site_shape: tuple[int, ...], inputs: dict, covariates: Any, offset: Any
) -> None:
    known = [*family.accepts(site_shape)]
    known += ["intercept"] if covariates is not None or offset is not None else []
    known += ["slopes"] if covariates is not None else []
    if unknown := [name for name in inputs if name not in known]:
        raise TypeError(
            f"Unknown arguments {unknown}. This {type(family).__name__} model takes the inputs "
            f"{', '.join(known)}, beside covariates, offset, loss and temperature. `edges` goes "
            "to the family, as in dfd.Ising(edges=...)."
        )
    for name, value in (inputs | {"covariates": covariates, "offset": offset}).items():
        if isinstance(value, str):
            raise TypeError(
                f"`{name}` is the text {value!r}. Pass the object itself, such as "
                'dfd.spike_and_slab for a prior or frame[["age"]] for covariates.'
            )


def _read(family: Family, data: Any) -> tuple[np.ndarray, Labels | None]:
    """The codes and their labels."""
    kind = next((kind for cls, kind in _KINDS.items() if isinstance(family, cls)), None)
    if kind is None and not isinstance(data, Encoded):
        y = as_numbers(data)
        if isinstance(family, Lattice):
            return (y[None] if y.ndim == 2 else y), None
        return y, labels_of(data)
    encoded = data if isinstance(data, Encoded) else encode(data, kind=kind)
    if kind == "counts" and any(tuple(v) != tuple(range(len(v))) for v in encoded.levels or ()):
        raise ValueError(
            f"{type(family).__name__} needs counts, but the table was recoded to {encoded.space!r}."
            ' Use dfd.encode(frame, kind="counts").'
        )
    if kind == "ordinal" and isinstance(encoded.space, Categorical):
        raise ValueError(
            f"{type(family).__name__} needs ordered levels, but the table was coded as "
            f'{encoded.space!r}. Give the order: dfd.encode(frame, kind="ordinal", levels=[...]).'
        )
    single = isinstance(family, CMP) and encoded.values.shape[1] == 1
    return (encoded.values[:, 0] if single else encoded.values), encoded.space.labels


def _safe_loss(family: Family, codes: np.ndarray) -> type[LossNode]:
    if isinstance(family.space, Counts):
        return LogisticRatio
    if not isinstance(family, NoncentralHypergeometric | ExponentialFamily):
        return Pseudolikelihood
    width, blocks = family.space.width(codes) or 0, len(family.space.block_sites(codes.shape[1]))
    slow = width > 100 and width * blocks * len(codes) > _MANY_ALTERNATIVES
    return LogisticRatio if slow else Pseudolikelihood


def _aligned(table: Any, what: str, data: Any, count: int) -> Any:
    """The rows of covariates or offsets that belong to the observations."""
    table = pd.DataFrame(table) if isinstance(table, Mapping) else table
    frames = all(isinstance(t, pd.DataFrame | pd.Series) for t in (table, data))
    if frames and not table.index.equals(data.index) and set(table.index) == set(data.index):
        raise ValueError(
            f"The {what} and the data have the same row labels in different orders. Sort them "
            "alike, for example with .loc[data.index]."
        )
    if isinstance(data, Encoded) and len(table) == count + data.dropped:
        return table.iloc[data.rows] if hasattr(table, "iloc") else np.asarray(table)[data.rows]
    if len(table) != count:
        raise ValueError(
            f"The {what} have {len(table)} rows, but the data have {count}. Give one for each."
        )
    return table


@dataclass
class _Maker:
    """Makes parameters, and uses up the user's replacements as it goes."""

    prefix: str
    given: dict[str, Any]

    def __call__(self, key: str, default: _Default, centre: Any = 0.0) -> Any:
        name = self.prefix + key
        scale = np.asarray(default.scale, float)
        given = self.given.pop(key, ...)
        if 0 in default.shape:
            # A single site has no couplings.
            return 0.0
        if given is ...:
            arguments = (scale,) if default.positive else (centre, scale)
            given = lsl.Dist(tfd.HalfNormal if default.positive else tfd.Normal, *arguments)
        if isinstance(given, lsl.Dist):
            return lsl.Var.new_param(np.full(default.shape, default.start), given, name=name)
        return given(default.shape, name=name) if callable(given) else given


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


@dataclass
class _Regression:
    family: Family
    data_shape: tuple[int, ...]
    default: _Default
    axes: list[list[str]]
    make: _Maker

    def build(self, key: str, covariates: Any, offset: Any, align: Callable) -> lsl.Var:
        prefix, shape = self.make.prefix, self.default.shape
        levels = shape[-1] if isinstance(self.family, OrdinalMRF) else 0
        parts: dict[str, Any] = {}
        centre: Any = 0.0
        if covariates is not None:
            x, names, table = self._design(covariates, align)
            flat = x.reshape(-1, len(names))
            own = shape[:-1] if levels else shape
            scale = (_SLOPE_SCALE / flat.std(0)).reshape(-1, *[1] * len(own))
            # Along an axis of length 1, Liesel would draw one value from the prior for all.
            scale = np.broadcast_to(scale, (len(names), *own))
            slopes = self.make("slopes", _Default(scale.shape, scale))
            _label(slopes, [list(names), *self.axes[: len(own)]])
            parts = {"x": lsl.Var.new_obs(x, name=f"{prefix}covariates"), "slopes": slopes}
            parts["x"].info["table"] = table
            centre = lsl.Calc(_Centre(flat.mean(0), levels), slopes)
        if offset is not None:
            if isinstance(self.family.space, Categorical):
                raise ValueError(
                    "An offset would add the same to the field of every label, which changes "
                    "nothing. Pass a calculated `field` instead."
                )
            lattice = isinstance(self.family, Lattice)
            values = np.asarray(offset if lattice else align(offset, "offsets"), float)
            if not np.isfinite(values).all() or not (lattice or values.ndim == 1):
                raise ValueError(
                    f"`offset` must hold one finite number for each row, but has shape "
                    f"{values.shape} and {np.sum(~np.isfinite(values))} values that are not finite."
                )
            parts["offset"] = lsl.Var.new_obs(values, name=f"{prefix}offset")
        intercept = self.make("intercept", self.default, centre)
        _label(intercept, self.axes)
        predictor = _Predictor(levels, len(shape))
        return lsl.Var.new_calc(predictor, intercept, **parts, name=prefix + key)

    def _design(self, covariates: Any, align: Callable) -> tuple[np.ndarray, tuple[str, ...], Any]:
        if not isinstance(self.family, Lattice):
            table = align(covariates, "covariates")
            return (*design_matrix(table), table.copy() if hasattr(table, "iloc") else None)
        images: Any = covariates.values() if isinstance(covariates, Mapping) else [None]
        shapes = {np.shape(image) for image in images}
        if not shapes <= {self.data_shape, self.data_shape[1:]}:
            raise ValueError(
                "A lattice's covariates must be a dict of arrays of shape "
                f"{self.data_shape[1:]} or {self.data_shape}, but got shapes {sorted(shapes)}."
            )
        shape = max(shapes, key=len)
        kept = np.broadcast_to(True if self.family.mask is None else ~self.family.mask, shape)
        columns = {k: np.broadcast_to(image, shape)[kept] for k, image in covariates.items()}
        matrix, names = design_matrix(columns)
        x = np.full((*shape, len(names)), matrix.mean(0))
        x[kept] = matrix
        return x, names, None


def _label(var: Any, axes: list[list[str]]) -> None:
    if isinstance(var, lsl.Var) and tuple(map(len, axes)) == np.shape(var.value):
        var.info["labels"] = axes


def as_new_value(var: lsl.Var, value: Any) -> np.ndarray:
    """New data for a variable. A frame of covariates is coded as the model's own were."""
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
