"""`response`: a ready observed variable for a family, with stated priors and a safe loss."""

from typing import Any

import liesel.model as lsl
import numpy as np

from .._core.spaces import Binary, Labels, Space
from .._data.alignment import Alignment, aligned_input
from .._data.encode import Encoded, encode
from .._data.levels import check_scales_are_used, shown_labels
from .._data.observations import as_numbers, labels_of, observe
from .._families.base import Family
from .._jax.progress import progress
from .named_losses import LogisticRatio, Pseudolikelihood
from .nodes import LossNode
from .parameters import Parameters
from .regression import Predictors


@progress("Reading the data")
def response(
    family: Family,
    data: Any,
    *,
    covariates: Any = None,
    offset: Any = None,
    random_intercept: Any = None,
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
    `CMP`, on the log mean     intercept N(0, 10), dispersion half-Cauchy(5)
    `CMP`, otherwise           log_rate N(0, t max(10, 4 m)), dispersion half-normal(5 t)
    `CountMRF`                 field N(0, 2.5 t max(1, m)), dispersion half-normal(2 t), repulsion
                               half-normal(0.1 t / max(1, mean count))
    `NoncentralHypergeometric` log_odds N(0, 2.5)
    `ExponentialFamily`        natural N(0, 5)
    ========================== =================================================================

    Here m is the largest log mean count, and t a rough estimate of the dispersion if that is above
    1. A log rate is about their product, so t widens the priors of its slopes too.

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
        covariate). In `OrdinalMRF`, the threshold of level k gets k times the slope. In `CMP`
        they act on the log mean, unless its `link` says otherwise.
    offset
        One number for each row, such as a log exposure: a covariate whose slope is 1.
    random_intercept
        A group label of any type for each row. Each group adds one effect, at all sites, where
        covariates act: ``group_effects`` are N(0, ``group_sd``), which is half-normal(2.5).
    loss
        The node class. By default `Pseudolikelihood`, or `LogisticRatio` for tables with very
        large margins.
    temperature
        As on the node. By default there is none: `fit` or `calibrate` chooses it.
    space
        For an `ExponentialFamily`.
    **inputs
        Replacements for any input, ``intercept``, ``slopes`` or ``group_sd``: a fixed value, a
        variable, an `lsl.Dist` as its prior, or a function of shape and name such as
        `spike_and_slab`. ``coupling=None`` makes the sites of an `Ising` model independent.
        A `CMP` also takes ``dispersion_covariates``, on the log scale, and
        ``zero_inflation_covariates``, on the logit scale. Their parts are
        ``dispersion_intercept``, N(0, 3), ``zero_inflation_intercept``, N(0, 2.5), and the
        ``_slopes`` of each.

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
    _check_inputs(family, y.shape[1:], inputs, covariates, offset, random_intercept)
    align = Alignment(data, len(y), codes if family.kind and family.coupling_name else None)
    sites = labels or Labels.numbered(codes.shape[1])
    given = {
        key: value if key.endswith("covariates") else aligned_input(value, key, sites.names, align)
        for key, value in inputs.items()
    }
    y_codes, shown = codes.reshape(y.shape), shown_labels(sites, family.space)
    parameters = Parameters("" if name == "y" else f"{name}_", given, family.priors(y_codes))
    predictors = Predictors(family, y_codes, shown, align, parameters)
    values: dict[str, Any] = {}
    if any(part is not None for part in (covariates, offset, random_intercept)):
        regression = family.regression(y.shape[1:])
        values[regression.input] = predictors.make(regression, covariates, offset, random_intercept)
    for regression, prior in family.further_regressions(y.shape[1:]):
        key = regression.input
        if (own := parameters.given.pop(f"{key}_covariates", None)) is not None:
            parameters.priors[key] = prior
            values[key] = predictors.make(regression, own, stem=f"{key}_")
    accepted, named = family.accepts(y.shape[1:]), {*values, *inputs}
    replaced = {rule.instead_of for key, rule in accepted.items() if key in named}
    for key, prior in parameters.priors.items():
        if key in inputs or (prior.by_default and key not in replaced):
            values[key] = parameters.make(key, prior)
    values = {key: value for key, value in (values | parameters.given).items() if value is not None}
    loss = loss or (LogisticRatio if family.prefers_neighbours(codes) else Pseudolikelihood)
    node = loss(family, temperature=temperature, **values)
    node.labels = labels
    node.layout(y.shape, True, node.input_values())
    return lsl.Var.new_obs(y, node, name=name)


def _check_inputs(
    family: Family,
    site_shape: tuple[int, ...],
    inputs: dict,
    covariates: Any,
    offset: Any,
    groups: Any,
) -> None:
    known = [*family.accepts(site_shape)]
    known += ["intercept"] if any(part is not None for part in (covariates, offset, groups)) else []
    known += ["group_sd"] if groups is not None else []
    known += ["slopes"] if covariates is not None else []
    for regression, _ in family.further_regressions(site_shape):
        given = inputs.get(f"{regression.input}_covariates") is not None
        parts = ["covariates", "intercept", "slopes"] if given else ["covariates"]
        known += [f"{regression.input}_{part}" for part in parts]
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
    kind = family.kind
    if kind is None and not isinstance(data, Encoded):
        y = family.arrange(as_numbers(data))
        return y, labels_of(data) if y.ndim <= 2 else None
    encoded = data if isinstance(data, Encoded) else encode(data, kind=kind)
    if kind == "counts" and any(tuple(v) != tuple(range(len(v))) for v in encoded.levels or ()):
        raise ValueError(
            f"{type(family).__name__} needs counts, but the table was recoded to {encoded.space!r}."
            ' Use dfd.encode(frame, kind="counts").'
        )
    if kind == "ordinal" and not encoded.space.ordered and encoded.space != Binary():
        raise ValueError(
            f"{type(family).__name__} needs ordered levels, but the table was coded as "
            f'{encoded.space!r}. Give the order: dfd.encode(frame, kind="ordinal", levels=[...]).'
        )
    for name, own, levels in zip(encoded.names, encoded.kinds, encoded.levels or (), strict=False):
        fits = own == kind or (len(levels) == 2 and kind != "categorical")
        if kind and not fits and len(set(encoded.kinds)) > 1:
            raise ValueError(
                f"{type(family).__name__} needs {kind} columns, but {name!r} is {own}. Make it a "
                "covariate, or split it into 0/1 columns."
            )
    if kind == "ordinal" and encoded.space.labels is not None:
        check_scales_are_used(encoded.values, encoded.space.labels, family.space.highest)
    return family.arrange(encoded.values), encoded.space.labels
