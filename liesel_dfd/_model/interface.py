"""Goose's view of a model, for programs whose data are constants and not arguments."""

from typing import Any

import jax
import liesel.goose as gs
import liesel.model as lsl

from .._jax.arrays import is_traced
from .nodes import LossNode


class Interface(gs.LieselInterface):
    """Gives each update its own view of the values at which densities are evaluated.

    TFP's bijectors remember their results by the identity of the argument. Given the same data
    twice, a log-normal or multivariate normal density would reuse a tracer of a finished trace.
    """

    def __init__(self, model: lsl.Model) -> None:
        super().__init__(model)
        variables = [v for v in model.vars.values() if v.has_dist]
        self._arguments = [
            v.value_node.name for v in variables if not isinstance(v.dist_node, LossNode)
        ]

    def update_state(self, position: Any, model_state: Any) -> Any:
        if not is_traced(position):
            return super().update_state(position, model_state)
        views = {
            name: old._replace(value=jax.numpy.copy(old.value))
            for name in self._arguments
            if isinstance((old := model_state[name]).value, jax.Array)
        }
        new = super().update_state(position, model_state | views)
        return new | {k: model_state[k] for k, view in views.items() if new[k].value is view.value}
