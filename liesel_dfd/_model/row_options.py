"""Telling a node's options for its rows from inputs of the same names."""

import inspect
from typing import Any

import liesel.model as lsl

from .._core.energy import Energy
from .._core.grouped import BY

_OPTIONS = "missing", "weights", "frequencies", "cluster", BY


def pop_row_options(inputs: dict[str, Any], energy: Energy) -> dict[str, Any]:
    """Take them out of `inputs`. What the log q names, or may take as a variable, stays."""
    arguments = inspect.signature(getattr(energy, "function", energy.log_q)).parameters
    any_name = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    return {
        name: inputs.pop(name)
        for name in _OPTIONS
        if name in inputs
        and name not in arguments
        and not (any_name and isinstance(inputs[name], lsl.Var | lsl.Node))
    }
