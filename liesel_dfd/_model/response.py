"""`response`: a ready observed variable for a family, with stated priors and a safe loss."""

import logging
from dataclasses import replace
from typing import Any, Literal

import liesel.model as lsl
import numpy as np

from .._core.mixed_space import Mixed
from .._core.spaces import Binary, Labels, Space
from .._data.alignment import Alignment, aligned_input
from .._data.design import used_columns
from .._data.encode import Encoded, encode_table
from .._data.groups import read_groups, ungrouped
from .._data.levels import check_scales_are_used, shown_labels
from .._data.observations import Missing, as_numbers, checked_missing, labels_of, observe
from .._data.rows import check_not_among, describe_rows, one_column, rows_with_gaps, unlabelled
from .._families.base import Family
from .._jax.progress import progress
from .default_differences import with_differences
from .differences import DIFFERENCE
from .named_losses import LogisticRatio, Pseudolikelihood
from .nodes import LossNode
from .parameters import Parameters
from .regression import Predictors

logger = logging.getLogger(__name__)

# Default priors take their scales from this many observations of a frequency table.
_ROWS_FOR_PRIORS = 10**6

type Design = tuple[Any, str | None]
"""A table of covariates, and any formula over it."""


@progress("Reading the data")
def response(
    family: Family,
    data: Any,
    *,
    covariates: Any = None,
    formula: str | None = None,
    offset: Any = None,
    random_intercept: Any = None,
    by: Any = None,
    missing: Missing = "raise",
    missing_covariates: Literal["raise", "drop"] | None = None,
    weights: Any = None,
    frequencies: Any = None,
    cluster: Any = None,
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
    `MixedMRF`                 those two; with continuous columns, see :ref:`mixed-priors`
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
    formula
        Terms over the columns of `covariates` in formulaic's notation, such as
        ``"sex * bs(age, df=4)"``. Columns that it does not name are ignored.
    offset
        One number for each row, such as a log exposure: a covariate whose slope is 1.
    random_intercept
        A group label of any type for each row. Each group adds one effect, at all sites, where
        covariates act: ``group_effects`` are N(0, ``group_sd``), which is half-normal(2.5).
    by
        A group label for each row. Each input that is estimated then has a shared part and a
        difference, such as ``coupling_difference``. Its default prior is normal with the scale
        above, or `spike_and_slab` if the shared part has that. Positive inputs differ on the log
        scale and probabilities on the logit scale, by N(0, 1.5). Slopes are shared.
    missing
        ``"impute"`` uses every cell that is seen, and is right if cells are missing at random.
        ``"drop"`` leaves out incomplete rows. By default they are refused.
    missing_covariates
        ``"drop"`` leaves out rows that lack a covariate, offset or group, as ``missing="drop"``
        does by itself. Otherwise they are refused.
    weights
        A sampling weight for each row, such as the inverse of its chance to be in the sample.
        Their scale changes nothing.
    frequencies
        How often each row was observed. It is the same as repeating the rows.
    cluster
        A label for each row. Intervals then allow for any dependence among rows that share one.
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
        `spike_and_slab`. ``coupling=None`` makes the sites of an `Ising` model independent,
        and ``field_difference=None`` gives the groups of `by` the same field.
        A `CMP` also takes ``dispersion_covariates``, on the log scale, and
        ``zero_inflation_covariates``, on the logit scale. Their parts are
        ``dispersion_intercept``, N(0, 3), ``zero_inflation_intercept``, N(0, 2.5), and the
        ``_slopes`` of each. ``dispersion_formula`` and ``zero_inflation_formula`` are over those
        tables, or else over `covariates`.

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
    if isinstance(data, Encoded) and missing == "raise" and np.isnan(data.values).any():
        missing = "impute"
    check_not_among(data, {"weights": weights, "frequencies": frequencies, "cluster": cluster})
    family, y, labels, data = _read(family, data, checked_missing(missing), frequencies is not None)
    observe(y, family, labels, missing=missing)
    designs = _designs(family, y.shape[1:], covariates, formula, inputs)
    _check_inputs(family, y.shape[1:], inputs, designs, offset, random_intercept, by)
    align = Alignment(data, len(y), y if family.kind and family.coupling_name else None)
    tables = {} if y.ndim > 2 else {f"{stem}covariates": design for stem, design in designs.items()}
    columns = {"offset": offset if y.ndim <= 2 else None, "random_intercept": random_intercept}
    columns |= {"cluster": cluster, "by": by}
    unused = _unused_rows(y, align, missing, missing_covariates, tables, columns)
    if unused.any():
        align.used, y = np.flatnonzero(~unused), y[~unused]
    if unused.any() and not family.space.continuous and np.all(y % 1 == 0):
        y = y.astype(np.int32)
    rows = describe_rows(len(y), align.own_labels, align, weights, frequencies, cluster)
    typical = replace(rows, frequencies=rows.counted).repeated(max(_ROWS_FOR_PRIORS, len(y)))
    if isinstance(mixed := family.space, Mixed) and labels and frequencies is not None:
        family = family.on(Mixed.of(mixed.kinds, labels, y[typical]))
    codes = observe(y, family, labels, rows, missing).codes
    sites = labels or Labels.numbered(codes.shape[1])
    given = {key: aligned_input(value, key, sites.names, align) for key, value in inputs.items()}
    y_codes, shown = (
        y if family.priors_see_gaps else codes.reshape(y.shape),
        shown_labels(sites, family.space),
    )
    parameters = Parameters(
        "" if name == "y" else f"{name}_", given, family.priors(y_codes[typical])
    )
    predictors = Predictors(family, y_codes, shown, align, parameters, typical)
    groups = None if by is None else read_groups(by, align)
    defaults = dict(parameters.priors)
    asked = {
        k: parameters.given.pop(k + DIFFERENCE)
        for k in family.accepts(y.shape[1:])
        if by is not None and k + DIFFERENCE in given
    }
    values = _inputs(predictors, designs, offset, random_intercept, groups is not None)
    if groups is not None:
        values |= with_differences(predictors, values, asked, defaults, groups)
    loss = loss or (LogisticRatio if family.prefers_neighbours(codes) else Pseudolikelihood)
    node = loss(family, temperature=temperature, **values)
    node.labels, node.rows, node.missing = labels, rows, missing
    node.layout(y.shape, True, node.input_values())
    return lsl.Var.new_obs(y, node, name=name)


def _designs(
    family: Family, site_shape: tuple[int, ...], covariates: Any, formula: Any, inputs: dict
) -> dict[str, Design]:
    """Each table and its formula, by the stem of their names. They are taken out of `inputs`."""
    designs = {"": (covariates, formula)}
    for regression, _ in family.further_regressions(site_shape):
        stem = f"{regression.input}_"
        table, text = (inputs.pop(stem + part, None) for part in ("covariates", "formula"))
        designs[stem] = covariates if table is None and text is not None else table, text
    for stem, (table, text) in designs.items():
        if isinstance(table, str):
            raise TypeError(
                f'`{stem}covariates` is the text {table!r}. Pass a table such as frame[["age"]]; '
                f"terms over its columns go to `{stem}formula`."
            )
        if table is None and text is not None:
            raise TypeError(f"`{stem}formula` needs a table of its columns as `covariates`.")
    return {stem: design for stem, design in designs.items() if design[0] is not None}


def _unused_rows(
    y: np.ndarray,
    align: Alignment,
    missing: Missing,
    missing_covariates: Any,
    tables: dict[str, Design],
    columns: dict[str, Any],
) -> np.ndarray:
    """The rows that are dropped for their missing values."""
    if missing_covariates not in (None, "raise", "drop"):
        raise ValueError(
            f'`missing_covariates` must be "raise" or "drop", got {missing_covariates!r}.'
        )
    unused = np.isnan(y).reshape(len(y), -1).any(1) & (missing == "drop")
    if (missing_covariates or missing) == "drop":
        for what, (table, formula) in tables.items():
            unused |= rows_with_gaps(used_columns(align(table, what), formula)[0])
        for option, column in columns.items():
            if column is not None:
                lacking = {"offset": rows_with_gaps, "by": ungrouped}.get(option, unlabelled)
                unused |= lacking(align(one_column(column, option), f"values of `{option}`"))
    if unused.all():
        raise ValueError(f"None of the {len(y)} rows is complete. Drop the emptiest columns.")
    if unused.any():
        logger.warning("Dropped %d of %d rows with missing values.", unused.sum(), len(y))
    return unused


def _inputs(
    predictors: Predictors, designs: dict[str, Design], offset: Any, effects: Any, grouped: bool
) -> dict[str, Any]:
    """The family's inputs: regressions, parameters, and what the user has fixed."""
    family, parameters, site_shape = (
        predictors.family,
        predictors.parameters,
        predictors.y.shape[1:],
    )
    accepted, named, values = family.accepts(site_shape), set(parameters.given), {}
    if "" in designs or offset is not None or effects is not None:
        regression, (table, formula) = family.regression(site_shape), designs.get("", (None, None))
        values[regression.input] = predictors.make(regression, table, offset, effects, "", formula)
    elif grouped:
        # Groups differ where covariates would act: in a log mean, say, and not in a log rate.
        regression = family.regression(site_shape)
        if accepted[regression.input].instead_of not in {"", *named}:
            named.add(regression.input)
            y = predictors.y[predictors.typical]
            parameters.priors |= (
                regression.priors(y, np.zeros((len(y), 0))) if regression.priors else {}
            )
    for regression, prior in family.further_regressions(site_shape):
        if (stem := f"{regression.input}_") in designs:
            parameters.priors[regression.input], (table, formula) = prior, designs[stem]
            values[regression.input] = predictors.make(
                regression, table, stem=stem, formula=formula
            )
    replaced = {rule.instead_of for key, rule in accepted.items() if key in {*values, *named}}
    for key, prior in parameters.priors.items():
        if key in named or (prior.by_default and key not in replaced):
            values[key] = parameters.make(key, prior)
    return {key: value for key, value in (values | parameters.given).items() if value is not None}


def _check_inputs(
    family: Family,
    site_shape: tuple[int, ...],
    inputs: dict,
    designs: dict[str, Design],
    offset: Any,
    groups: Any,
    by: Any,
) -> None:
    known = [*family.accepts(site_shape)]
    differences = [name + DIFFERENCE for name in known]
    if by is None and (
        named := [name for name in inputs if name in differences and name not in known]
    ):
        raise TypeError(f"`{named[0]}` is a difference between groups, but `by` gives none.")
    known += differences if by is not None else []
    known += ["intercept"] if "" in designs or offset is not None or groups is not None else []
    known += ["group_sd"] if groups is not None else []
    known += ["slopes"] if "" in designs else []
    for regression, _ in family.further_regressions(site_shape):
        stem = f"{regression.input}_"
        parts = ["covariates", "formula"] + ["intercept", "slopes"] * (stem in designs)
        known += [stem + part for part in parts]
    if unknown := [name for name in inputs if name not in known]:
        raise TypeError(
            f"Unknown arguments {unknown}. This {type(family).__name__} model takes the inputs "
            f"{', '.join(known)}, beside covariates, offset, loss and temperature. `edges` goes "
            "to the family, as in dfd.Ising(edges=...)."
        )
    for name, value in (inputs | {"offset": offset, "by": by}).items():
        if isinstance(value, str):
            raise TypeError(
                f"`{name}` is the text {value!r}. Pass the object itself, such as "
                'dfd.spike_and_slab for a prior or frame["sex"] for a column.'
            )


def _read(
    family: Family, data: Any, missing: Missing, tallied: bool
) -> tuple[Family, np.ndarray, Labels | None, Any]:
    """The family for these columns, the codes, their labels, and the data as they were read."""
    kind = family.kind
    if kind is None and not isinstance(data, Encoded):
        y = family.arrange(as_numbers(data))
        return family, y, labels_of(data) if y.ndim <= 2 else None, data
    encoded, declared = data, family.declared_kinds
    if not isinstance(data, Encoded):
        encoded = encode_table(data, kind, None, missing, tallied, declared)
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
        fits = kind in (None, own, "mixed") or (len(levels) == 2 and kind != "categorical")
        if not fits and (len(set(encoded.kinds)) > 1 or isinstance(encoded.space, Mixed)):
            raise ValueError(
                f"{type(family).__name__} needs {kind} columns, but {name!r} is {own}. Use "
                "dfd.MixedMRF, make it a covariate, or split it into 0/1 columns."
            )
    if kind == "ordinal" and encoded.space.labels is not None:
        check_scales_are_used(encoded.values, encoded.space.labels, family.space.highest)
    family = family.for_table(encoded.values, encoded.space, encoded.kinds)
    if kind == "mixed" and encoded is not data and len(declared or ()) < len(encoded.names):
        logger.warning("Read the columns as %r. Set other kinds with `kinds=`.", family)
    return family, family.arrange(encoded.values), encoded.space.labels, encoded
