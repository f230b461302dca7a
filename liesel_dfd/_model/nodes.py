"""The loss nodes. Saved models name these classes and their attributes."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np

from .._core.completions import Completions
from .._core.correction import Correction
from .._core.energy import Energy, Inputs, Layout
from .._core.grouped import BY, Grouped
from .._core.log_q import energy_of
from .._core.loss_table import LossTable, build_table
from .._core.losses import Loss
from .._core.rows import Rows
from .._core.spaces import Labels, Space
from .._core.summed_loss import SummedLoss
from .._data.groups import check_groups, read_groups
from .._data.observations import (
    Missing,
    Observations,
    as_numbers,
    check_same_coding,
    checked_missing,
    labels_of,
    observe,
)
from .._data.rows import rows_by_position
from .._jax.arrays import float_type, is_traced, unwrapped
from .._jax.fingerprint import digest
from .calibrated import WatchNode, stretched_position
from .comparable import comparable_entries
from .data_node import DataNode
from .differences import Groups, differences_in, grouped_inputs, name_parts
from .graph import evaluate, is_sampled, upstream
from .liesel_internals import forget, guard_assignments, rehearse_assignments, value_as_given
from .neighbour_check import check_neighbours
from .not_calibrated import NotCalibratedError, refuse_when_used
from .predictive import Predictive
from .readiness import why_not_ready
from .row_options import pop_row_options
from .sharing import check_shared_columns


def _checked_temperature(value: Any) -> Any:
    if not is_traced(value):
        number = np.asarray(value)
        if number.shape != () or number.dtype.kind not in "iuf" or not 0 < number < np.inf:
            raise ValueError(
                f"The temperature must be one positive, finite number, but got {value!r}. Leave "
                "it out and call dfd.calibrate(model) to have it chosen."
            )
    return value


class LossNode(lsl.Dist):
    """A distribution node whose log-probability is -temperature x a summed loss.

    Parameters
    ----------
    log_q
        A family, or a JAX function ``log_q(y, **inputs)`` that gives the unnormalised
        log-probability of one observation. Axis 0 of the data runs over observations.
    space
        The values that the sites take. A family knows its own.
    temperature
        A positive number or a variable. Leave it out and call `calibrate`.
    per_row
        The inputs of a `log_q` whose first axis runs over observations. A family tells them
        from their shapes.
    missing, weights, frequencies, cluster, by
        As in `response`, with NaN for missing cells and rows matched by position. A `log_q`
        that has an argument of one of these names gets it as an input.
    **inputs
        The parameters of `log_q`: numbers, arrays or Liesel variables. With `by`, each input
        that differs between the groups needs a prior or a variable under its name and
        ``_difference``.
    """

    loss: ClassVar[Loss]
    rows: Rows | None = None
    missing: Missing = "raise"

    def __init__(
        self,
        log_q: Energy | Callable[..., jax.Array],
        *,
        space: Space | None = None,
        temperature: Any = None,
        per_row: str | Iterable[str] = (),
        _name: str = "",
        **inputs: Any,
    ) -> None:
        self.energy = energy_of(log_q, space)
        self.loss.on(self.energy.space)
        self.labels: Labels | None = None if space is None else space.labels
        self.per_row = frozenset([per_row] if isinstance(per_row, str) else per_row)
        options = pop_row_options(inputs, self.energy)
        self.missing = checked_missing(options.pop("missing", "raise"))
        by = options.pop(BY, None)
        self.rows = rows_by_position(**options)
        self.correction: Correction | None = None
        self._data: DataNode | None = None
        self._watch: WatchNode | None = None
        if not self.per_row <= set(inputs):
            raise ValueError(
                f"per_row names {sorted(self.per_row)}; the inputs are {list(inputs)}."
            )
        if by is not None:
            groups = by if isinstance(by, Groups) else Groups(read_groups(by), {})
            self.energy = Grouped(self.energy, tuple(groups.labels.cat.categories))
            inputs = grouped_inputs(inputs, groups, self.per_row)
        if isinstance(temperature, lsl.Var | lsl.Node):
            _checked_temperature(1.0 if temperature.value is None else temperature.value)
            inputs["temperature"] = temperature
        elif temperature is not None:
            inputs["temperature"] = lsl.Var.new_value(1.0 * _checked_temperature(temperature))
        super().__init__(Predictive, _name=_name)
        self.set_inputs(**{name: unwrapped(value) for name, value in inputs.items()})

    @property
    def at(self) -> lsl.Node | None:
        return super().at

    @at.setter
    def at(self, at: lsl.Node | None) -> None:
        if at is not None and at.var is not None:
            self._adopt(at.var)
        if at is None and self.at is not None and self.at.var is not None:
            guard_assignments(self.at.var, None)
            # The variable holds bare codes, so a node that takes this one's place needs these.
            self.at.var.info["site_labels"] = self.labels
        for node in filter(None, [self._data, self._watch]):
            forget(node)
        self.correction = self._watch = None
        self._data = None if at is None else DataNode(self, self.name and f"{self.name}_data")
        lsl.Dist.at.fset(self, at)  # type: ignore[attr-defined]

    def _adopt(self, var: lsl.Var) -> None:
        given = value_as_given(var)
        self.labels = self.labels or labels_of(given) or getattr(var, "info", {}).get("site_labels")
        # Inside a model, an error here would leave the old node half removed. The update raises.
        if var.model is None and given is not None and not is_traced(given):
            seen = self.observe(given)
            if self.by is not None:
                self._fit_groups_to(seen)
        if self.by is not None and var.name:
            name_parts(self.energy_inputs, "" if var.name == "y" else f"{var.name}_")
        if var.strong:
            alone = partial(self._checked_data, with_inputs=False)
            guard_assignments(var, self._checked_data, alone=alone)
        temperature = self.kwinputs["temperature"].var if "temperature" in self.kwinputs else None
        if temperature is not None and temperature.strong and not temperature.parameter:
            guard_assignments(temperature, _checked_temperature)
            if var.name and not temperature.name:
                temperature.name = f"{var.name}_temperature"

    def observe(self, data: Any) -> Observations:
        """Check data, and describe their rows as this node does."""
        seen = observe(data, self.energy, self.labels, self.rows, self.missing)
        if (groups := self.row_groups) is None or groups.shape != seen.shape[:1]:
            return seen
        return replace(
            seen,
            given_rows=replace(seen.rows, group=groups),
            grouping=digest(groups),
        )

    @property
    def family(self) -> Energy:
        """The energy of one group."""
        return self.energy.inner if isinstance(self.energy, Grouped) else self.energy

    @property
    def by(self) -> lsl.Node | None:
        """The node that holds the rows' groups, if there are any."""
        return self.kwinputs[BY] if isinstance(self.energy, Grouped) else None

    @property
    def row_groups(self) -> np.ndarray | None:
        """The code of each row's group, if there are groups."""
        return None if self.by is None else np.asarray(self.by.value)

    def _fit_groups_to(self, seen: Observations) -> None:
        """Check the groups, and give each the others' couplings where it says nothing of them."""
        energy, inputs = self.energy, self.input_values()
        assert isinstance(energy, Grouped)
        layout = self.layout(seen.shape, seen.integer, inputs)
        check_groups(seen.rows, energy.names)
        name = energy.coupling_name or ""
        if coupling := differences_in(self.energy_inputs).get(name):
            shapes = {name: coupling.informed.value.shape[1:]}
            told = comparable_entries(energy, seen, inputs, layout, shapes)[name]
            coupling.informed.value = told

    def _checked_data(self, data: Any, with_inputs: bool = True) -> Any:
        """Refuse bad data before they replace the old."""
        if is_traced(data):
            return data
        if self.at is not None and data is self.at.value:
            return data
        check_same_coding(labels_of(data), self.labels)
        seen = self.observe(data)
        if with_inputs and self.model is not None and self.model.auto_update:
            inputs = self.input_values()
            if not is_traced(inputs):
                self._check_together(seen, inputs)
        return as_numbers(data)

    @property
    def per_obs(self) -> bool:
        return False

    @per_obs.setter
    def per_obs(self, per_obs: bool) -> None:
        if per_obs:
            raise ValueError(
                f"{type(self).__name__} is a loss, not a log-likelihood, so gs.loo and other "
                "pointwise criteria would mislead. Use dfd.pointwise_loss for the loss of each "
                "row, and dfd.cross_validate to compare models."
            )

    def all_input_nodes(self) -> tuple[lsl.Node, ...]:
        return (*super().all_input_nodes(), *filter(None, [self._data, self._watch]))

    @property
    def observations(self) -> Observations:
        """The checked data."""
        if self._data is None:
            raise RuntimeError(f"{self!r} has no data. Pass it to lsl.Var.new_obs(data, node).")
        if self._data.outdated:
            self._data.update()
        return self._data.value

    @property
    def data_node(self) -> lsl.Node:
        assert self._data is not None
        return self._data

    @property
    def title(self) -> str:
        """What messages call this node."""
        return f"the {type(self).__name__} node of {self.var.name if self.var else self.name!r}"

    @property
    def energy_inputs(self) -> dict[str, lsl.Node]:
        """The input nodes of the energy, which are all but the temperature."""
        return {name: node for name, node in self.kwinputs.items() if name != "temperature"}

    def input_values(self, position: Inputs | None = None) -> dict[str, Any]:
        """The energy's inputs, at the current values or with those in `position`."""
        values = evaluate(self.energy_inputs, position or {})
        return {k: v if isinstance(v, jax.Array) else jnp.asarray(v) for k, v in values.items()}

    def layout(self, shape: tuple[int, ...], integer: bool, inputs: Inputs) -> Layout:
        """Check the inputs' shapes against data of this shape."""
        return self.energy.layout(shape, integer, inputs, self.per_row)

    def own_layout(self, inputs: Inputs | None = None) -> Layout:
        """How the node's own data meet these inputs, or else its current ones."""
        seen = self.observations
        return self.layout(
            seen.shape, seen.integer, self.input_values() if inputs is None else inputs
        )

    def total(self, seen: Observations, inputs: Inputs, corrected: bool = True) -> SummedLoss:
        """The summed loss on these data, for inputs of these shapes."""
        inputs = dict(inputs)
        shapes = tuple((name, v.shape, v.dtype) for name, v in inputs.items())
        correction = self.correction if corrected and self.calibrated_on(seen) else None
        if correction and correction.rows is None and correction.completions is None:
            correction = None

        def make() -> SummedLoss:
            layout = self.layout(seen.shape, seen.integer, inputs)
            parts = layout, seen.codes, inputs, seen.rows, correction
            return SummedLoss.of(self.energy, self.loss, *parts)

        return seen.remember((self.energy, self.loss, shapes, correction), make)

    def table(self, inputs: Inputs | None = None, filled: Completions | None = None) -> LossTable:
        """The data laid out for the loss: with these completions, or else with placeholders."""
        seen, inputs = self.observations, self.input_values() if inputs is None else inputs
        if filled is None:
            return self.total(seen, inputs, corrected=False).table
        layout = self.layout(seen.shape, seen.integer, inputs)
        return build_table(self.energy, self.loss, layout, seen.codes, inputs, seen.rows, filled)

    def _check_together(self, seen: Observations, inputs: Inputs) -> None:
        def check() -> None:
            self.layout(seen.shape, seen.integer, inputs)
            self.energy.check(seen.codes, inputs)
            check_neighbours(self.total(seen, inputs), inputs, self.labels)

        seen.remember("checked", check)
        fixed = {
            name: inputs[name]
            for name, node in self.energy_inputs.items()
            if not any(n.var and (n.var.parameter or is_sampled(n.var)) for n in upstream([node]))
        }
        self.energy.check(seen.codes, fixed)

    def calibrated_on(self, seen: Observations | None) -> bool:
        if self.correction is None or self._watch is None or seen is None:
            return False
        return seen.fingerprint == self.correction.data and self._watch.value is not None

    def require_ready(self) -> None:
        """Raise `NotCalibratedError` unless the node has a temperature that fits its data."""
        if message := why_not_ready(self):
            raise NotCalibratedError(message)

    def set_correction(self, correction: Correction, priors_of: Iterable[str] = ()) -> None:
        """A new prior on or above a variable in `priors_of` will make the correction stale."""
        assert self.model is not None
        self.correction = correction
        self._watch = self._watch or WatchNode(self, f"{self.name}_watch")
        self._watch.remember(priors_of)
        self.model.update_graph()

    def update(self) -> "LossNode":
        seen, inputs = self.observations, self.input_values()
        traced = seen is None or is_traced(inputs)
        if not traced:
            self._check_together(seen, inputs)
            check_shared_columns(self)
            for node in upstream(self.kwinputs.values()):
                if isinstance(node, lsl.Value):
                    rehearse_assignments(node)
        if message := why_not_ready(self):
            assert self.at is not None
            value = refuse_when_used(message, (inputs, self.at.value)) if traced else -np.inf
            self.state = lsl.NodeState(jnp.asarray(value, float), False)
            return self
        stretched = inputs if self.correction is None else self.loss_inputs({})
        value = self._log_prob(seen, stretched, self.temperature)
        if self.energy.space.continuous:
            # Full conditionals can exist where no joint distribution does.
            proper: Any = self.energy.normalisable(inputs)
            value = jnp.where(proper, value, -np.inf)
        self.state = lsl.NodeState(value, False)
        return self

    @property
    def temperature(self) -> Any:
        """The temperature in use: that of the calibration, or else the one given."""
        if self.correction is None:
            self.require_ready()
            return _checked_temperature(self.kwinputs["temperature"].value)
        # As a JAX array it is an argument of compiled programs, not part of their code.
        with jax.core.eval_context():
            return jax.device_put(float_type().type(self.correction.temperature))

    def loss_inputs(self, position: Inputs) -> dict[str, Any]:
        """The inputs at which the loss is evaluated, which calibration may have stretched."""
        return self.input_values(stretched_position(self.correction, self.energy_inputs, position))

    def _log_prob(self, seen: Observations | None, inputs: Inputs, temperature: Any) -> jax.Array:
        if seen is not None:
            return self.total(seen, inputs).evaluate(inputs, temperature)[0]
        assert self.at is not None
        y = self.at.value
        layout = self.layout(y.shape, not jnp.issubdtype(y.dtype, jnp.floating), inputs)
        return SummedLoss.of_traced(self.energy, self.loss, layout, y).evaluate(
            inputs, temperature
        )[0]

    def init_dist(self) -> Any:
        """An object that Liesel's `sample` and `simulate` can draw from."""
        seen, inputs = self.observations, self.input_values()
        layout = self.layout(seen.shape, seen.integer, inputs)
        return Predictive(self.energy, layout, seen.codes, inputs)


def loss_nodes(model: lsl.Model) -> list[LossNode]:
    """The loss nodes of a model, brought up to date."""
    if not isinstance(model, lsl.Model):
        raise TypeError(f"Expected a model, lsl.Model([y]), but got {model!r}.")
    model.update()
    return [node for node in model.nodes.values() if isinstance(node, LossNode)]


def loss_node_of(target: lsl.Var | lsl.Model) -> LossNode:
    """The loss node of a variable, or the only one of a model."""
    if isinstance(target, lsl.Var):
        if not isinstance(target.dist_node, LossNode) or target.model is None:
            raise ValueError(
                f"{target!r} must have a DFD, LogisticRatio or Pseudolikelihood node, and be part "
                "of a model that you keep a reference to."
            )
        target.model.update()
        return target.dist_node
    nodes = loss_nodes(target)
    if len(nodes) != 1:
        raise ValueError(
            f"The model has {len(nodes)} loss nodes. Pass the observed variable that you mean, "
            "such as model.vars['y']."
        )
    return nodes[0]
