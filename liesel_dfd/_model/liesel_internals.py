"""Every use of Liesel's private parts. `tests/test_private.py` holds them to the pinned release."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import liesel.model as lsl

from .._jax.arrays import is_traced, unwrapped


def value_as_given(var: lsl.Var) -> Any:
    """What the user passed to a variable that is being constructed; otherwise its value.

    Liesel converts the value before it attaches the distribution. By then 2**32 + 5 has become
    5 and a frame has lost its column names, and only the constructor's argument still knows.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is lsl.Var.__init__.__code__ and frame.f_locals["self"] is var:
            given = frame.f_locals["value"]
            converted_by_user = var._convert is not lsl.Var.convert_value
            return var.value if converted_by_user or var.weak else given
        frame = frame.f_back
    return var.value


@dataclass
class _Guarded:
    guard: Callable[[Any], Any]
    convert: Callable[[Any], Any]

    def __call__(self, value: Any) -> Any:
        if self.convert is lsl.Var.convert_value:
            return self.convert(self.guard(value))
        return self.guard(self.convert(value))


def guard_assignments(
    var: lsl.Var, guard: Callable[[Any], Any] | None, *, alone: Callable[[Any], Any] | None = None
) -> None:
    """Pass each new value of a strong variable through `guard` first. None removes the guard.

    `alone` takes its place where Liesel converts `newdata`, whose other entries are not yet set.
    """
    convert = var._convert.convert if isinstance(var._convert, _Guarded) else var._convert
    var.value_node._convert = _Guarded(guard, convert) if guard else convert
    var._convert = _Guarded(alone, convert) if alone else var.value_node._convert


@dataclass(eq=False)
class _Rehearsed:
    node: lsl.Value
    convert: Callable[[Any], Any]

    def __call__(self, value: Any) -> Any:
        value, model = self.convert(unwrapped(value)), self.node.model
        if model is None or not model.auto_update or is_traced(value):
            return value
        if any(node.outdated for node in model.nodes.values()):
            return value
        before = {node: (node._value, node._outdated) for node in model.nodes.values()}
        try:
            self.node._value = value
            for output in self.node.outputs:
                output.flag_outdated()
            model.update()
        finally:
            for node, state in before.items():
                node._value, node._outdated = state
        return value


def rehearse_assignments(node: lsl.Value) -> None:
    """Try each new value on the model first. Liesel keeps a value on which its update fails."""
    if not isinstance(node._convert, _Rehearsed):
        node._convert = _Rehearsed(node, node._convert)


def forget(node: lsl.Node) -> None:
    """Take a node that nothing uses any more out of its model."""
    if node.model is not None:
        del node.model._nodes[node.name]
