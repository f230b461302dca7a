"""Prove from its operations that a function is a polynomial of low degree in one argument."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Literal

_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "copy", "copy_p"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "pad"),
    *("slice", "split", "concatenate", "stack"),
}


def degree(function: Callable[..., Any], x: Any, *others: Any) -> float:
    """An upper bound on the degree in `x`, whatever the others are; infinite if none is known."""
    jaxpr = jax.make_jaxpr(function)(x, *others).jaxpr
    return max(_degrees(jaxpr, [1.0] + [0.0] * (len(jaxpr.invars) - 1)))


def _degrees(jaxpr: Any, given: list[float]) -> list[float]:
    known = dict(zip(jaxpr.invars, given, strict=True))

    def read(atoms: Any) -> list[float]:
        return [0.0 if isinstance(atom, Literal) else known.get(atom, 0.0) for atom in atoms]

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "jit":
            found = _degrees(eqn.params["jaxpr"].jaxpr, read(eqn.invars))
        else:
            found = [_of_operation(eqn, read(eqn.invars))] * len(eqn.outvars)
        known.update(zip(eqn.outvars, found, strict=True))
    return read(jaxpr.outvars)


def _of_operation(eqn: Any, degrees: list[float]) -> float:
    if not any(degrees):
        return 0.0
    match eqn.primitive.name:
        case name if name in _LINEAR:
            return max(degrees)
        case "mul" | "dot_general":
            return sum(degrees)
        case "square":
            return 2 * degrees[0]
        case "integer_pow" if eqn.params["y"] > 0:
            return eqn.params["y"] * degrees[0]
        case "div" | "gather" | "dynamic_slice" if not any(degrees[1:]):
            return degrees[0]
        case "select_n" if not degrees[0]:
            return max(degrees)
        case "convert_element_type" if eqn.params["new_dtype"].kind == "f":
            return degrees[0]
    return math.inf
