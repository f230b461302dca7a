"""The node that holds the data of a loss. Saved models name this class."""

from typing import Any

import liesel.model as lsl

from .._jax.arrays import is_traced


class DataNode(lsl.Node):
    """Holds the checked `Observations` of a loss node, or None while its data are traced."""

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__(_name=name)
        self.owner = owner

    def all_input_nodes(self) -> tuple[lsl.Node, ...]:
        # Going through `at` itself would make a cycle in Liesel's simulation graph.
        at = self.owner.at
        if at is None:
            return ()
        return at if at.var is None else at.var.value_node, *filter(None, [self.owner.by])

    def update(self) -> "DataNode":
        values = [node.value for node in self.all_input_nodes()]
        seen = None if is_traced(values) else self.owner.observe(values[0])
        # Equal data keep their tables.
        self.state = lsl.NodeState(self.value if seen == self.value else seen, False)
        return self
