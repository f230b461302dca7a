"""How a calibration acts on a graph, and notices changes to it. Saved models name these classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import liesel.model as lsl
import numpy as np

from .._core.correction import Correction
from .._core.energy import Inputs
from .._jax.arrays import flatten, is_traced, unflatten
from .graph import evaluate, fixed_sources, key_of, upstream


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Unchanged:
    """In the state of a `WatchNode`, in place of None."""


class WatchNode(lsl.Node):
    """Tells whether covariates and other fixed inputs are still those of the calibration."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(_name=name)
        self.owner = owner

    def all_input_nodes(self) -> tuple[lsl.Node, ...]:
        return tuple(fixed_sources(self.owner.kwinputs.values(), self.owner.correction.probe))

    def update(self) -> "WatchNode":
        self.state = lsl.NodeState(_Unchanged() if self._unchanged() else None, False)
        return self

    def _unchanged(self) -> bool:
        correction = self.owner.correction
        if is_traced([node.value for node in self.all_input_nodes()]):
            return False
        with jax.core.eval_context():
            now = evaluate(self.owner.kwinputs, correction.probe, recompute=True)
        return now.keys() == correction.probed_inputs.keys() and all(
            np.shape(now[name]) == then.shape
            and np.allclose(now[name], then, rtol=1e-5, atol=1e-6, equal_nan=True)
            for name, then in correction.probed_inputs.items()
        )


def stretched_position(
    correction: Correction | None, inputs: Mapping[str, lsl.Node], position: Inputs
) -> Inputs:
    """The position at which a loss with these input nodes is evaluated."""
    if correction is None or correction.shapes is None or correction.stretch is None:
        return position
    shapes = correction.shapes
    above = {key_of(node): node for node in upstream(inputs.values(), shapes)}
    values = evaluate({name: above[name] for name in shapes}, position)
    moved = unflatten(correction.stretch(flatten(values, shapes)), shapes)
    return {**position, **{k: v.astype(values[k].dtype) for k, v in moved.items()}}
