"""Proves from the operations between a variable x and its children that its prior is conjugate.

Values play no part in the proof, so it holds wherever the other parameters move.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import liesel.model as lsl
import networkx as nx
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd

from .._jax.jaxpr import walk
from .._model.graph import distribution_at, evaluate, key_of


@dataclass(frozen=True)
class _Form:
    """What is proved about an array that depends on x. The default proves nothing."""

    copy: bool = False  # each element is an element of x
    power: float | None = None  # each element is c * x[j] ** power, for positive x
    affine: bool = False
    separable: bool = False  # each element depends on one element of x at most
    partial: bool = False  # some elements may be free of x, and are exempt from the above


# An array that is free of x is None, or its value if that is a constant of the program.
type _Fact = _Form | float | None
type Terms = dict[str, jax.Array]

_X = _Form(copy=True, power=1.0, affine=True, separable=True)
_PLAIN = (lsl.Calc, lsl.TransientCalc, lsl.InputGroup)
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "abs": 1.0}
# Operations that only move elements, with the operands that hold elements rather than indices.
_MOVES = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev"), slice(1)),
    **dict.fromkeys(("copy", "slice", "dynamic_slice", "gather", "tile", "split"), slice(1)),
    **dict.fromkeys(("concatenate", "stack", "unstack", "pad"), slice(None)),
    "select_n": slice(1, None),
    "scatter": slice(0, None, 2),
}


def _constant(value: Any) -> float | None:
    is_number = np.ndim(value) == 0 and jnp.issubdtype(jnp.result_type(value), jnp.number)
    return float(value) if is_number else None


def _fact(scalar: bool, equation: Any, operands: list[_Fact]) -> _Fact:
    """What an operation's result is, if x is `scalar` or not. An unlisted one proves nothing."""
    name, params = equation.primitive.name, equation.params
    if name == "convert_element_type" and params["new_dtype"] in (np.float32, np.float64):
        return operands[0]
    forms = [operand for operand in operands if isinstance(operand, _Form)]
    if not forms:
        return operands[0] if name == "broadcast_in_dim" else None
    first, single = forms[0], len(forms) == 1
    shared = _Form(
        copy=all(form.copy for form in forms),
        power=first.power if all(form.power == first.power for form in forms) else None,
        affine=all(form.affine for form in forms),
        separable=all(form.separable for form in forms),
        partial=any(form.partial for form in forms),
    )
    # Powers of x combine only if they are known to be powers of the same element.
    combine = scalar and not single and not shared.partial

    if name in _MOVES:
        moved = operands[_MOVES[name]]
        if sum(isinstance(operand, _Form) for operand in moved) == len(forms):
            return replace(shared, partial=shared.partial or len(moved) > len(forms))
    elif name in ("add", "sub"):
        separable = scalar or (single and first.separable)
        power = shared.power if combine else None
        return _Form(power=power, affine=shared.affine, separable=separable)
    elif single and (name in ("neg", "mul") or (name == "div" and operands[0] is first)):
        return replace(first, copy=False)
    elif name in ("reduce_sum", "cumsum") or (name == "dot_general" and single):
        return _Form(affine=first.affine, separable=scalar)
    elif first.power is not None and single:
        exponent = params["y"] if name == "integer_pow" else _POWERS.get(name)
        if name in ("div", "pow"):
            exponent = -1.0 if name == "div" else operands[1]
        if isinstance(exponent, int | float):
            return _Form(power=first.power * exponent, separable=True, partial=first.partial)
    elif name in ("mul", "div") and combine:
        left, right = (form.power for form in forms)
        if left is not None and right is not None:
            return _Form(power=left + right if name == "mul" else left - right, separable=True)
    return _Form()


@dataclass(frozen=True)
class _Pair:
    """A conjugate prior's children, and how x must enter their ``parameter``."""

    children: tuple[type, ...]
    parameter: str
    formula: str
    accepts: Callable[[_Form], bool]
    jitter: tuple[float, float]  # an offset for a mean; else a factor that keeps x in its support


_PAIRS = {
    tfd.InverseGamma: _Pair(
        (tfd.Normal,), "scale", "a multiple of sqrt({})", lambda f: f.power == 0.5, (0.5, 2.0)
    ),
    tfd.Gamma: _Pair(
        (tfd.Normal,), "scale", "a multiple of 1 / sqrt({})", lambda f: f.power == -0.5, (0.5, 2.0)
    ),
    tfd.Normal: _Pair((tfd.Normal,), "loc", "affine in {}", lambda f: f.affine, (-0.5, 0.5)),
    tfd.Beta: _Pair(
        (tfd.Bernoulli, tfd.Binomial), "probs", "{} itself", lambda f: f.copy, (0.5, 1.0)
    ),
}


def _refusal(var: lsl.Var, reason: str) -> ValueError:
    return ValueError(
        f"Cannot derive a conjugate full conditional for {var.name!r}: {reason}. "
        "Sample it with attach_nuts, or with your own transition through attach_gibbs."
    )


def _label(node: lsl.Node) -> str:
    return repr(node.var.name if node.var else node.name)


def _distribution_type(var: lsl.Var, node: Any, allowed: Sequence[type], role: str) -> type:
    # Exact types only: a subclass of the node or of the distribution may change the density.
    kind = type(node.init_dist()) if type(node) is lsl.Dist else type(node)
    if kind not in allowed:
        names = " or ".join(f"tfd.{option.__name__}" for option in allowed)
        raise _refusal(var, f"{role} is a {kind.__name__}, not {names} in a plain lsl.Dist")
    return kind


def pair_of(var: lsl.Var) -> _Pair:
    if var.dist_node is None:
        raise _refusal(var, "it has no prior")
    if not jnp.issubdtype(jnp.result_type(var.value), jnp.floating):
        raise _refusal(var, f"its dtype is {jnp.result_type(var.value)}; start it at a float")
    return _PAIRS[_distribution_type(var, var.dist_node, list(_PAIRS), "its prior")]


def _stored_inputs(var: lsl.Var, terms: list[Any], reached: set[Any]) -> dict[str, lsl.Node]:
    """The nodes to read from the state. Those between them and the terms must be calculations."""
    stored, nodes = {}, [parent for term in terms for parent in term.all_input_nodes()]
    for node in nodes:
        if node not in reached and not isinstance(node, lsl.TransientNode | lsl.Dist):
            stored[key_of(node)] = node
        elif type(node) in _PLAIN or isinstance(node, lsl.TransientIdentity):
            nodes += [parent for parent in node.all_input_nodes() if parent not in nodes]
        else:
            raise _refusal(var, f"{_label(node)} is a {type(node).__name__}, not a plain lsl.Calc")
    return stored


class Conjugacy:
    """The prior and children of one variable. Construction raises unless they are conjugate."""

    def __init__(self, var: lsl.Var, model: lsl.Model) -> None:
        self.var, self.pair = var, pair_of(var)
        reached = nx.descendants(model.node_graph, var.value_node)
        terms = [node for node in model.nodes["_model_log_prob"].inputs if node in reached]
        if var.dist_node is None or var.dist_node not in terms:
            raise _refusal(var, "the model has a custom log-probability")
        self.prior = var.dist_node
        self.children: list[Any] = [node for node in terms if node is not self.prior]
        for child in self.children:
            _distribution_type(var, child, self.pair.children, f"its child {_label(child)}")
        self.stored = _stored_inputs(var, terms, reached)

        batch_shape = tuple(var.dist_node.init_dist().batch_shape)
        if np.broadcast_shapes(batch_shape, jnp.shape(var.value)) != jnp.shape(var.value):
            raise _refusal(var, f"its prior has shape {batch_shape}, which is larger than its own")
        forms = [self._prove(child) for child in self.children]
        self.separable = all(form.separable for form in forms if isinstance(form, _Form))

    def child_terms(self, node: Any, stored: Mapping[str, Any], x: jax.Array) -> Terms:
        """A child's value and parameters at x, in their common shape."""
        position = {**stored, self.var.name: x}
        child, terms = distribution_at(node, position), evaluate({"value": node.at}, position)
        for key in ("loc", "scale", "probs", "logits", "total_count"):
            if child.parameters.get(key) is not None:
                terms[key] = child.parameters[key]
        arrays = jnp.broadcast_arrays(*(jnp.asarray(term, x.dtype) for term in terms.values()))
        return dict(zip(terms, arrays, strict=True))

    def _prove(self, child: lsl.Dist) -> _Fact:
        """Return the form in which x enters the child, or raise if that is not conjugate."""
        var, pair = self.var, self.pair
        stored = {name: node.value for name, node in self.stored.items()}
        trace = jax.make_jaxpr(partial(self.child_terms, child), return_shape=True)
        closed, terms = trace(stored, var.value)
        inputs: list[_Fact] = []
        for name, node in sorted(self.stored.items()):
            # A bare number, such as the exponent in Calc(jnp.power, x, 0.5), is no variable.
            bare = isinstance(node, lsl.Value) and node.var is None
            inputs += [_constant(leaf) if bare else None for leaf in jax.tree.leaves(stored[name])]
        given = dict(zip(closed.jaxpr.invars, [*inputs, _X], strict=True))
        fact_of = walk(closed.jaxpr, given, partial(_fact, jnp.size(var.value) == 1), _constant)
        facts = dict(zip(sorted(terms), map(fact_of, closed.jaxpr.outvars), strict=True))

        rule = f"its {pair.parameter} must be {pair.formula.format(var.name)}"
        for key, fact in facts.items():
            if isinstance(fact, _Form) and key != pair.parameter:
                raise _refusal(var, f"it enters the {key} of {_label(child)}; only {rule}")
        fact = facts.get(pair.parameter)
        if pair.parameter not in facts or (isinstance(fact, _Form) and not pair.accepts(fact)):
            raise _refusal(
                var,
                f"its child {_label(child)} does not qualify; {rule}, by plain arithmetic and "
                "indexing, whatever the values of the other variables",
            )
        return fact
