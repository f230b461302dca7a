"""Reading a traced function's operations, to prove things about it whatever its arguments."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
from jax.extend.core import Literal

_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "copy", "copy_p"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "pad"),
    *("slice", "split", "concatenate", "stack"),
}


def walk(
    jaxpr: Any,
    given: Mapping[Any, Any],
    rule: Callable[[Any, list[Any]], Any],
    literal: Callable[[Any], Any] = lambda value: None,
    enter: bool = True,
) -> Callable[[Any], Any]:
    """Carry facts through a jaxpr, and return a function from each variable to its fact.

    `rule(equation, operands' facts)` is the fact about the equation's results. A variable that
    is not `given` has None. With `enter`, a jitted call is walked in place of its `rule`.
    """
    known = dict(given)

    def fact(atom: Any) -> Any:
        return literal(atom.val) if isinstance(atom, Literal) else known.get(atom)

    for eqn in jaxpr.eqns:
        operands = list(map(fact, eqn.invars))
        if enter and eqn.primitive.name == "jit":
            inner = eqn.params["jaxpr"].jaxpr
            inside = walk(inner, dict(zip(inner.invars, operands, strict=True)), rule, literal)
            known.update(zip(eqn.outvars, map(inside, inner.outvars), strict=True))
        else:
            known.update(dict.fromkeys(eqn.outvars, rule(eqn, operands)))
    return fact


def dependence(jaxpr: Any, roots: Collection[Any]) -> Callable[[Any], Any]:
    """A test of whether a variable is calculated from any of the `roots`."""
    return walk(jaxpr, dict.fromkeys(roots, True), lambda _, operands: any(operands), enter=False)


def degree(function: Callable[..., Any], x: Any, *others: Any) -> float:
    """An upper bound on the degree in `x`, whatever the others are; infinite if none is known."""
    jaxpr = jax.make_jaxpr(function)(x, *others).jaxpr
    degree_of = walk(jaxpr, {jaxpr.invars[0]: 1.0}, _degree_after)
    return max(degree_of(result) or 0.0 for result in jaxpr.outvars)


def _degree_after(eqn: Any, operands: list[float | None]) -> float:
    degrees = [found or 0.0 for found in operands]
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
        case "scatter-add" if not degrees[1]:
            return max(degrees)
        case "scatter" | "scatter-add" if not degrees[1]:
            return max(degrees)
        case "select_n" if not degrees[0]:
            return max(degrees)
        case "convert_element_type" if eqn.params["new_dtype"].kind == "f":
            return degrees[0]
    return math.inf
