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
        grouped = {
            name: variables[name]
            for name, codes in sorted(self.fixed.items())
            if name in variables
            and "effects" in variables[name].info
            and codes.max() >= len(variables[name].info["groups"])
        }
        if not (repeat or grouped):
            draws = min(draws, max(map(len, found.values()), default=1))
        found = {k: v[np.arange(draws) * len(v) // draws] for k, v in found.items()}
        for number, (name, groups) in enumerate(grouped.items()):
            known, own = (
                posterior_of(samples or {}, self.node.model),
                jax.random.fold_in(key, number),
            )
            found |= with_new_groups(groups, self.fixed[name], known, draws, own)
        return found

    @property
    def are_fitted(self) -> bool:
        """Whether nothing that runs over rows has been replaced."""
        count = len(self.node.observations.codes)
        above = upstream(self.node.energy_inputs[name] for name in _per_row(self.node))
        replaced = [node for node in above if key_of(node) in self.fixed]
        return self.y is None and not any(np.shape(n.value)[:1] == (count,) for n in replaced)

    def template(self, varying: Inputs, rows: int | None = None) -> tuple[np.ndarray, Layout]:
        """The given rows, or else as many of the fitted ones as the inputs or `rows` ask for."""
        node, seen = self.node, self.node.observations
        first = {name: jax.device_put(values[0]) for name, values in varying.items()}
        inputs = _inputs_at(node, self.fixed | first)
        y = seen.codes if self.y is None else self.y
        lengths = {name: len(inputs[name]) for name in sorted(_per_row(node))}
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


def usual_row(node: LossNode) -> np.ndarray:
    return np.quantile(node.observations.codes, 0.5, axis=0, method="lower")


def _per_row(node: LossNode) -> frozenset[str]:
    seen = node.observations
    return node.layout(seen.shape, seen.integer, node.input_values()).per_row


def _replaceable(node: LossNode) -> dict[str, lsl.Node]:
    """By name: the variables above a node, and its inputs that are plain values."""
    inputs = node.energy_inputs
    plain = {name: n for name, n in inputs.items() if n.var is None and isinstance(n, lsl.Value)}
    return plain | {key_of(n): n.var.value_node for n in upstream(inputs.values()) if n.var}


def _by_variable(
    node: LossNode, known: Mapping[str, lsl.Node], newdata: Any, answers_in_frame: bool
) -> dict[str, Any]:
    variables = {name: n.var for name, n in known.items() if n.var and n.var.observed}
    tables = {name: var.info["table"] for name, var in variables.items() if "table" in var.info}
    columns = {c for t in tables.values() if t is not None for c in as_frame(t, prefix="x")}
    names, own = column_names(node), key_of(node)
    newdata = as_pandas(newdata)
    if isinstance(newdata, pd.Series) and {*map(str, newdata.index)} & {*names, *columns} - {
        *Labels.numbered(len(names)).names
    }:
        newdata = newdata.to_frame().T.infer_objects()
    if isinstance(newdata, Mapping):
        strangers = {str(name) for name in newdata if name != own and name not in known}
        if not strangers & {*names, *columns}:
            return dict(newdata)
        one_row = not any(map(pd.api.types.is_list_like, newdata.values()))
        newdata = pd.DataFrame([newdata] if one_row else dict(newdata))
    if isinstance(newdata, Encoded) or not (variables or isinstance(newdata, pd.DataFrame)):
        return {own: newdata}
    # Beside covariates, columns that have only numbers are theirs.
    frame = as_frame(newdata, prefix="x" if tables else "")
    items = [name for name in frame if name in names or (name == own and len(names) == 1)]
    # Covariates that were fitted as an array have no names, so all other columns are theirs.
    by_position = frame.drop(columns=items).infer_objects()
    found: dict[str, Any] = {k: by_position if t is None else frame for k, t in tables.items()}
    used = {*items, *columns}
    for name, var in variables.items():
        if column := next((c for c in (name, var.info.get("column")) if c in frame), None):
            found[name] = frame[column]
            used.add(column)
    if lacking := sorted(variables.keys() - found.keys()):
        raise ValueError(
            f"`newdata` has the columns {list(frame.columns)}, but the model also needs {lacking}. "
            "Give each variable a column of its name, or pass a dict of values by variable name."
        )
    named = all(table is not None for table in tables.values())
    unknown = [name for name in frame if named and name not in used]
    absent = [name for name in names if name not in items]
    matter = answers_in_frame and len(names) > 1 and not node.energy.independent(node.energy_inputs)
    if not (found or items) or (unknown and absent and matter):
        raise ValueError(
            f"`newdata` lacks the model's columns {preview(absent)}, and has {preview(unknown)}, "
            "which the model does not know. Check the spelling. To leave a column blank, fill it "
            "with NaN, or drop the unknown ones."
        )
    if items and (answers_in_frame or not found):
        found[own] = frame[items]
    return found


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
