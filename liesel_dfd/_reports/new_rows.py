"""`newdata` as `simulate`, `predict` and `impute` read it, and the model's inputs on those rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import liesel.model as lsl
import numpy as np
import pandas as pd
from jax.experimental import checkify

from .._core.energy import Inputs, Layout
from .._core.grouped import BY
from .._core.spaces import Labels
from .._data.alignment import Alignment
from .._data.answers import SiteLevels, read_answers, site_levels
from .._data.columns import as_frame, as_pandas, preview, row_labels
from .._data.encode import Encoded
from .._data.observations import observe
from .._model.covariates import as_new_value
from .._model.graph import key_of, upstream
from .._model.nodes import LossNode
from .._model.random_intercept import with_new_groups
from .draws import flat_draws, posterior_of, typed_like


@dataclass(frozen=True, eq=False)
class NewRows:
    """What the user says about some rows: values of fixed variables, and perhaps answers."""

    node: LossNode
    fixed: dict[str, Any]
    y: np.ndarray | None = None
    """Codes (rows, sites), with a usual value in each blank cell."""
    gaps: np.ndarray | None = None
    index: pd.Index | None = None

    @classmethod
    def fitted(cls, node: LossNode) -> "NewRows":
        seen = node.observations
        gaps = np.zeros(seen.codes.shape, bool) if seen.gaps is None else seen.gaps
        return cls(node, {}, np.where(gaps, usual_row(node), seen.codes), gaps, seen.rows.labels)

    @classmethod
    def read(cls, node: LossNode, newdata: Any, answers_in_frame: bool = True) -> "NewRows":
        """From a frame with any of the model's columns, or from values by variable name."""
        known = _replaceable(node)
        given = _by_variable(node, known, newdata, answers_in_frame)
        index = next((own for own in map(row_labels, given.values()) if own is not None), None)
        y = gaps = None
        if key_of(node) in given:
            answers = given.pop(key_of(node))
            y, gaps = _answers(node, answers)
            align = Alignment(answers, len(y))
            given = {k: v if row_labels(v) is None else align(v, k) for k, v in given.items()}
            index = align.own_labels
        values = {name: _new_value(node, known, name, value) for name, value in given.items()}
        fixed = {key_of(known[name]): value for name, value in values.items()}
        return cls(node, fixed, y, gaps, index)

    @property
    def new_groups(self) -> dict[str, int]:
        """For each random intercept that has groups which were not fitted: how many."""
        assert self.node.model is not None
        infos = {k: var.info for k, var in self.node.model.vars.items() if k in self.fixed}
        sizes = {k: len(info["groups"]) for k, info in sorted(infos.items()) if "effects" in info}
        more = {name: int(self.fixed[name].max()) + 1 - size for name, size in sizes.items()}
        return {name: count for name, count in more.items() if count > 0}

    def inputs(self, draw: Inputs) -> dict[str, Any]:
        return self.node.input_values({**self.fixed, **draw})

    def varying(self, samples: Any, draws: int, key: jax.Array, repeat: bool = True) -> dict:
        """Evenly spaced draws, with a fresh effect in each for each group that is new.

        Without `repeat`, there are no more of them than differ.
        """
        assert self.node.model is not None
        variables, found = self.node.model.vars, flat_draws(self.node, samples)[0]
        if clash := sorted(self.fixed.keys() & found.keys()):
            raise ValueError(f"{clash} are both drawn and in `newdata`. Give each only once.")
        if not (repeat or self.new_groups):
            draws = min(draws, max(map(len, found.values()), default=1))
        found = {k: v[np.arange(draws) * len(v) // draws] for k, v in found.items()}
        for number, name in enumerate(self.new_groups):
            known, own = (
                posterior_of(samples or {}, self.node.model),
                jax.random.fold_in(key, number),
            )
            found |= with_new_groups(variables[name], self.fixed[name], known, draws, own)
        return found

    @property
    def are_fitted(self) -> bool:
        """Whether nothing that runs over rows has been replaced."""
        count = len(self.node.observations.codes)
        above = upstream(self.node.energy_inputs[name] for name in self.node.own_layout().per_row)
        replaced = [node for node in above if key_of(node) in self.fixed]
        return self.y is None and not any(np.shape(n.value)[:1] == (count,) for n in replaced)

    def template(self, varying: Inputs, rows: int | None = None) -> tuple[np.ndarray, Layout]:
        """The given rows, or else as many of the fitted ones as the inputs or `rows` ask for."""
        node, seen = self.node, self.node.observations
        first = {name: jax.device_put(values[0]) for name, values in varying.items()}
        inputs = _inputs_at(node, self.fixed | first)
        y = seen.codes if self.y is None else self.y
        lengths = {name: len(inputs[name]) for name in sorted(node.own_layout().per_row)}
        count = rows or next(iter(lengths.values()), len(y))
        if self.y is not None and not node.energy.space.keeps_total and count != len(y):
            source = "`rows` is" if rows else f"`{next(iter(lengths))}` is calculated for"
            raise ValueError(
                f"`newdata` has {len(y)} rows of answers, but {source} {count}. Leave out `rows`, "
                "and give new values for every variable that runs over rows, offsets too."
            )
        if node.energy.space.keeps_total and count != len(y) and np.ptp(y.sum(1)):
            raise ValueError(
                f"The {len(y)} rows have different totals, so {count} new rows need their own: "
                "give rows with those totals in `newdata`, under the observed variable's name."
            )
        layout = node.layout((count, *seen.site_shape), seen.integer, inputs)
        template = y if count == len(y) else np.resize(y, (count, y.shape[1]))
        node.energy.check(template, inputs)
        return template, layout


def column_names(node: LossNode) -> tuple[str, ...]:
    """As the data had them."""
    sites = node.observations.codes.shape[1]
    named = node.labels is not None and len(node.labels.names) == sites
    return (node.labels if named and node.labels else Labels.numbered(sites)).names


def levels_of(node: LossNode) -> SiteLevels:
    return site_levels(node.labels, node.energy.space, node.observations.codes.shape[1])


def answers_matter(node: LossNode) -> bool:
    """Whether one site says anything about another."""
    return node.observations.codes.shape[1] > 1 and not node.energy.independent(node.energy_inputs)


def usual_row(node: LossNode) -> np.ndarray:
    return np.quantile(node.observations.codes, 0.5, axis=0, method="lower")


def _replaceable(node: LossNode) -> dict[str, lsl.Node]:
    """By name: the variables above a node, and its inputs that are plain values."""
    inputs = node.energy_inputs
    plain = {name: n for name, n in inputs.items() if n.var is None and isinstance(n, lsl.Value)}
    return plain | {key_of(n): n.var.value_node for n in upstream(inputs.values()) if n.var}


def _by_variable(
    node: LossNode, known: Mapping[str, lsl.Node], newdata: Any, answers_in_frame: bool
) -> dict[str, Any]:
    """Values by variable name, from any of the forms in which users write rows."""
    variables = {name: n.var for name, n in known.items() if n.var and n.var.observed}
    own, newdata = key_of(node), as_pandas(newdata)
    columns = {*column_names(node), *_covariate_columns(variables)}
    if isinstance(newdata, pd.Series) and {*newdata.index} & columns:
        newdata = newdata.to_frame().T.infer_objects()
    if isinstance(newdata, Mapping):
        others = {str(name) for name in newdata if name != own and name not in known}
        if not others & columns or len(node.observations.site_shape) > 1:
            return dict(newdata)
        one_row = not any(map(pd.api.types.is_list_like, newdata.values()))
        newdata = pd.DataFrame([newdata] if one_row else dict(newdata))
    if isinstance(newdata, Encoded) or not (variables or isinstance(newdata, pd.DataFrame)):
        return {own: newdata}
    return _from_frame(node, variables, newdata, answers_in_frame)


def _covariate_columns(variables: Mapping[str, lsl.Var]) -> set[str]:
    tables = [var.info.get("table") for var in variables.values()]
    return {name for table in tables if table is not None for name in as_frame(table, prefix="x")}


def _from_frame(
    node: LossNode, variables: Mapping[str, lsl.Var], table: Any, with_answers: bool
) -> dict[str, Any]:
    """The frame for each variable of covariates, and its columns for the others."""
    tables = {name: var.info["table"] for name, var in variables.items() if "table" in var.info}
    # Beside covariates, columns that have only numbers are theirs.
    frame, used = as_frame(table, prefix="x" if tables else ""), _covariate_columns(variables)
    names, own = column_names(node), key_of(node)
    wanted = {*names, own} if len(names) == 1 and names[0] not in frame else {*names}
    items = [name for name in frame if name in wanted - used]
    found: dict[str, Any] = {}
    columns = {}
    for name, var in variables.items():
        spellings = name, name.removeprefix(f"{own}_"), _own_column(var, frame)
        if name not in tables and (given := [c for c in spellings if c in frame]):
            columns[name], found[name] = given[0], frame[given[0]]
    # Covariates that were fitted as an array have no names, so the other columns are theirs.
    rest = frame.drop(columns=[*items, *columns.values()]).infer_objects()
    found |= {name: rest if fitted is None else frame for name, fitted in tables.items()}
    if lacking := sorted(variables.keys() - found.keys()):
        raise ValueError(
            f"`newdata` has the columns {list(frame.columns)}, but the model also needs {lacking}. "
            "Give each variable a column of its name, or pass a dict of values by variable name."
        )
    named = all(fitted is not None for fitted in tables.values())
    unknown = [name for name in rest if named and name not in used]
    absent = [name for name in names if name not in items]
    if not (found or items) or (unknown and absent and with_answers and answers_matter(node)):
        raise ValueError(
            f"`newdata` lacks the model's columns {preview(absent)}, and has {preview(unknown)}, "
            "which the model does not know. Check the spelling. To leave a column blank, fill it "
            "with NaN, or drop the unknown ones."
        )
    return found | {own: frame[items]} if items and (with_answers or not found) else found


def _own_column(groups: lsl.Var, frame: pd.DataFrame) -> str | None:
    """The column that group labels came from. `age > 40` keeps the name, but not the meaning."""
    name, labels = groups.info.get("column"), groups.info.get(BY, groups.info.get("groups", ()))
    logical = pd.api.types.infer_dtype(list(labels)) == "boolean"
    if name not in frame or logical != (pd.api.types.infer_dtype(frame[name]) == "boolean"):
        return None
    return name


def _answers(node: LossNode, table: Any) -> tuple[np.ndarray, np.ndarray]:
    seen, energy = node.observations, node.energy
    flat = len(seen.site_shape) <= 1
    values = read_answers(table, column_names(node) if flat else None, levels_of(node))
    if values.shape == seen.site_shape and values.size > 1:
        values = values[None]
    if (
        not values.size
        or values.ndim == 0
        or values[0].size != seen.codes.shape[1]
        or (not flat and values.shape[1:] != seen.site_shape)
    ):
        raise ValueError(
            f"The new rows have shape {values.shape}, but each row of the model has shape "
            f"{seen.site_shape}. Axis 0 must run over at least one row."
        )
    values = values.reshape(len(values), -1)
    gaps = np.isnan(values) & np.ravel(energy.active(Layout(seen.site_shape, frozenset(), True)))
    if not energy.space.keeps_total:
        values = np.where(gaps, usual_row(node), values)
    return observe(values.reshape(-1, *seen.site_shape), energy, node.labels).codes, gaps


def _new_value(node: LossNode, known: Mapping[str, lsl.Node], name: str, value: Any) -> Any:
    if name not in known:
        listed = sorted(k for k in known if not k.startswith("_"))
        raise ValueError(f"`newdata` names {name!r}, but {node.title} depends on {listed}.")
    old, var = np.asarray(known[name].value), known[name].var
    new = np.asarray(value) if var is None else as_new_value(var, value)
    if new.dtype.kind not in "biuf":
        raise ValueError(
            f"`newdata[{name!r}]` must hold numbers like the model's own, but holds "
            f"{new.ravel()[:1].tolist()[0]!r}. Give groups as the codes that the model has."
        )
    if new.ndim != old.ndim or new.shape[1:] != old.shape[1:] or not np.isfinite(new).all():
        raise ValueError(
            f"`newdata[{name!r}]` must be finite, and like the old value of shape {old.shape} "
            f"but for its number of rows; got shape {new.shape}."
        )
    return typed_like(old, new)


def _inputs_at(node: LossNode, fixed: dict[str, Any]) -> dict[str, Any]:
    try:
        # JAX would give a group past the last one the last one's effect.
        checked = checkify.checkify(lambda: node.input_values(fixed), checkify.index_checks)
        outside = checked()[0].get() if fixed else None
        inputs = node.input_values(fixed)
    except IndexError as error:
        outside = f"{error}."
    except (TypeError, ValueError) as error:
        shapes = {name: value.shape for name, value in fixed.items()}
        raise ValueError(
            f"The inputs of {node.title} cannot be calculated from `newdata` of shapes {shapes}: "
            f"{error}\nGive new values for every variable that runs over rows, offsets too."
        ) from error
    if outside:
        raise ValueError(
            f"`newdata` has a group that the model has no effect for: {outside.strip()} Give only "
            "groups that were fitted."
        )
    return inputs
