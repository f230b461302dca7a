"""Reading a Liesel graph as a pure function, without changing it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import liesel.model as lsl
from liesel.model.nodes import ArgGroup

from .._jax.arrays import with_new_views


def key_of(node: lsl.Node) -> str:
    """The name under which a node's value appears in a position."""
    return node.name if node.var is None else node.var.name


def upstream(nodes: Iterable[lsl.Node], stop: Collection[str] = ()) -> list[lsl.Node]:
    """The nodes and all that they are calculated from, not looking past the keys in `stop`."""
    found: dict[lsl.Node, None] = {}
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found[node] = None
            if key_of(node) not in stop:
                waiting.extend(node.all_input_nodes())
    return list(found)


def fixed_sources(nodes: Iterable[lsl.Node], moving: Collection[str]) -> list[lsl.Node]:
    """The plain values from which the nodes are calculated, other than through `moving`."""
    above = upstream(nodes, moving)
    return [node for node in above if isinstance(node, lsl.Value) and key_of(node) not in moving]


def evaluate(
    nodes: Mapping[str, lsl.Node], position: Mapping[str, Any], recompute: bool = False
) -> dict[str, Any]:
    """The values of `nodes` if the variables in `position`, weak ones too, had those values.

    With `recompute`, no cached calculation is trusted, as in the middle of a model's update.
    """
    values: dict[lsl.Node, Any] = {}

    def changes(node: lsl.Node) -> bool:
        return any(key_of(n) in position for n in upstream([node], position))

    def value_of(node: lsl.Node) -> Any:
        if key_of(node) in position:
            return position[key_of(node)]
        if isinstance(node, lsl.Value) or not (recompute or changes(node)):
            return node.value
        if node not in values:
            args = [value_of(n) for n in node.inputs]
            kwargs = {name: value_of(n) for name, n in node.kwinputs.items()}
            if isinstance(node, lsl.Calc):
                values[node] = with_new_views(node.function)(*args, **kwargs)
            elif isinstance(node, lsl.InputGroup):
                values[node] = ArgGroup(args, kwargs)
            else:
                raise TypeError(
                    f"{node!r} lies between the parameters and a loss, where only calculations "
                    "are supported. Write it as lsl.Var.new_calc(function, inputs)."
                )
        return values[node]

    return {name: value_of(node) for name, node in nodes.items()}


def distribution_at(dist: lsl.Dist, position: Mapping[str, Any], recompute: bool = False) -> Any:
    """The distribution object of a node if the variables in `position` had those values."""
    args = evaluate({str(i): node for i, node in enumerate(dist.inputs)}, position, recompute)
    return dist.distribution(*args.values(), **evaluate(dist.kwinputs, position, recompute))


def is_sampled(var: lsl.Var) -> bool:
    """Whether MCMC will move this variable: it has a kernel, or is a parameter with a prior."""
    return var.strong and (var.inference is not None or (var.parameter and var.has_dist))
