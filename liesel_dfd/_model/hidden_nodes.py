"""The nodes that a loss node adds to a model. Saved models name these classes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import liesel.model as lsl
import numpy as np

from .._data.observations import observe
from .._jax.arrays import is_traced
from .graph import evaluate, fixed_sources

if TYPE_CHECKING:
    from .nodes import LossNode


class DataNode(lsl.Node):
    """Holds the checked `Observations` of a loss node, or None while its data are traced."""

    def __init__(self, owner: "LossNode", name: str) -> None:
        super().__init__(_name=name)
        self.owner = owner

    def all_input_nodes(self) -> tuple[lsl.Node, ...]:
        # Going through `at` itself would make a cycle in Liesel's simulation graph.
        at = self.owner.at
        return () if at is None else (at if at.var is None else at.var.value_node,)

    def update(self) -> "DataNode":
        data = self.all_input_nodes()[0].value
        seen = None if is_traced(data) else observe(data, self.owner.energy, self.owner.labels)
        # Equal data keep their tables.
        self.state = lsl.NodeState(self.value if seen == self.value else seen, False)
        return self


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Unchanged:
    """In the state of a `WatchNode`, in place of None."""


class WatchNode(lsl.Node):
    """Tells whether covariates and other fixed inputs are still those of the calibration."""

    def __init__(self, owner: "LossNode", name: str) -> None:
        super().__init__(_name=name)
        self.owner = owner

    def all_input_nodes(self) -> tuple[lsl.Node, ...]:
        assert self.owner.correction is not None
        return tuple(fixed_sources(self.owner.kwinputs.values(), self.owner.correction.probe))

    def update(self) -> "WatchNode":
        self.state = lsl.NodeState(_Unchanged() if self._unchanged() else None, False)
        return self

    def _unchanged(self) -> bool:
        correction = self.owner.correction
        assert correction is not None
        if is_traced([node.value for node in self.all_input_nodes()]):
            return False
        with jax.core.eval_context():
            now = evaluate(self.owner.kwinputs, correction.probe, recompute=True)
        return now.keys() == correction.probed_inputs.keys() and all(
            np.shape(now[name]) == then.shape
            and np.allclose(now[name], then, rtol=1e-5, atol=1e-6, equal_nan=True)
            for name, then in correction.probed_inputs.items()
        )
