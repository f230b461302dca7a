"""
Gibbs kernels whose full conditional is read off the model graph.

Conjugacy is proved from the operations between a variable x and its children, never from values,
so it holds wherever the other parameters move. Coefficients come from the state at each draw.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import networkx as nx
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd
from jax.extend.core import Literal
from liesel.goose.types import ModelInterface, ModelState
from liesel.model.nodes import ArgGroup

from .gibbs import CheckedGibbsKernel, check_attachable


class ConjugateGibbsKernel(CheckedGibbsKernel):
    """Draws ``var`` from its full conditional in the model that it now belongs to."""

    def __init__(self, position_keys: Sequence[str], var: lsl.Var, identifier: str = "") -> None:
        if list(position_keys) != [var.name] or var.weak or var.model is None:
            raise ValueError(
                f"The conjugate spec of {var.name!r} cannot sample {list(position_keys)}: the spec "
                "was moved or the variable changed. Remove it and call attach_conjugate_gibbs."
            )
        super().__init__(position_keys, _FullConditional(var, var.model).draw, identifier)


def attach_conjugate_gibbs(var: lsl.Var, *, order: int = 99) -> None:
    """
    Sample a variable x from its exact full conditional, derived from the model graph.

    ================  ===========================  =====================================
    Prior             Children                     x enters only through
    ================  ===========================  =====================================
    ``InverseGamma``  ``Normal``                   ``scale = c * sqrt(x)``
    ``Gamma``         ``Normal``                   ``scale = c / sqrt(x)``
    ``Normal``        ``Normal``                   ``loc = A @ x + b``, or any affine map
    ``Beta``          ``Bernoulli``, ``Binomial``  ``probs = x``
    ================  ===========================  =====================================

    Children may be data or parameters, and x may be an array that is broadcast or indexed on the
    way. The hyperparameters, ``c``, ``A`` and ``b`` may depend on other parameters.

    Parameters
    ----------
    var
        The variable, before or after the model is built, and before :func:`attach_nuts`.
    order
        Kernels run by ascending ``order`` within an iteration.

    Raises
    ------
    ValueError
        If the graph does not match the table. The children are checked now if the model exists,
        and in any case when the kernel is built.

    Examples
    --------
    >>> variance = lsl.Var.new_param(1.0, lsl.Dist(tfd.InverseGamma, 2.0, 1.0), name="variance")
    >>> scale = lsl.Var.new_calc(jnp.sqrt, variance, name="scale")
    >>> y = lsl.Var.new_obs(jnp.array([0.3, -1.2]), lsl.Dist(tfd.Normal, 0.0, scale), name="y")
    >>> model = lsl.Model([y])
    >>> dfd.attach_conjugate_gibbs(variance)
    >>> gs.LieselMCMC(model).get_kernel_list()
    [ConjugateGibbsKernel(['variance'], identifier='')]
    """
    check_attachable(var, order, "attach_conjugate_gibbs")
    pair = _pair_of(var)
    if var.model is not None:
        _FullConditional(var, var.model)
    var.inference = gs.MCMCSpec(
        ConjugateGibbsKernel,
        {"var": var},
        # Single precision takes on the variable's dtype, whichever the model gives it.
        jitter_dist=tfd.Uniform(*np.float32(pair.jitter)),
        jitter_method="additive" if pair.parameter == "loc" else "multiplicative",
        order=order,
    )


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
type _Terms = dict[str, jax.Array]

_X = _Form(copy=True, power=1.0, affine=True, separable=True)
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "abs": 1.0}
# Operations that only move elements, with the operands that hold elements rather than indices.
_MOVES = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev"), slice(1)),
    **dict.fromkeys(("copy", "slice", "dynamic_slice", "gather", "tile", "split"), slice(1)),
    **dict.fromkeys(("concatenate", "stack", "unstack", "pad"), slice(None)),
    "select_n": slice(1, None),
    "scatter": slice(0, None, 2),
}


def _facts(jaxpr: Any, inputs: Sequence[_Fact], scalar: bool) -> list[_Fact]:
    """Follow facts through a closed jaxpr. ``scalar`` says that x has one element."""
    known: dict[Any, _Fact] = dict(zip(jaxpr.jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Fact:
        return _constant(atom.val) if isinstance(atom, Literal) else known.get(atom)

    for equation in jaxpr.eqns:
        operands = [read(atom) for atom in equation.invars]
        if equation.primitive.name == "jit":
            results = _facts(equation.params["jaxpr"], operands, scalar)
        else:
            fact = _fact(equation.primitive.name, equation.params, operands, scalar)
            results = [fact] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.jaxpr.outvars]


def _constant(value: Any) -> float | None:
    is_number = np.ndim(value) == 0 and jnp.issubdtype(jnp.result_type(value), jnp.number)
    return float(value) if is_number else None


def _fact(name: str, params: Mapping[str, Any], operands: list[_Fact], scalar: bool) -> _Fact:
    """The fact about the result of one operation. One that is not listed proves nothing."""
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


def _pair_of(var: lsl.Var) -> _Pair:
    if var.dist_node is None:
        raise _refusal(var, "it has no prior")
    if not jnp.issubdtype(jnp.result_type(var.value), jnp.floating):
        raise _refusal(var, f"its dtype is {jnp.result_type(var.value)}; start it at a float")
    return _PAIRS[_distribution_type(var, var.dist_node, list(_PAIRS), "its prior")]


class _FullConditional:
    """The full conditional of one variable. Construction raises unless it is conjugate."""

    def __init__(self, var: lsl.Var, model: lsl.Model) -> None:
        self._pair = _pair_of(var)
        self._name, self._x_node = var.name, var.value_node.name
        # Steps hold functions and names, so that later edits to the graph leave a kernel as built.
        self._steps: dict[str, tuple[Callable[..., Any], list[str], dict[str, str]]] = {}
        self._stored: dict[str, lsl.Node] = {self._x_node: var.value_node}

        reached = nx.descendants(model.node_graph, var.value_node)
        terms = [node for node in model.nodes["_model_log_prob"].inputs if node in reached]
        if var.dist_node is None or var.dist_node not in terms:
            raise _refusal(var, "the model has a custom log-probability")
        children: list[Any] = [node for node in terms if node is not var.dist_node]
        for child in children:
            _distribution_type(var, child, self._pair.children, f"its child {_label(child)}")
        for node in (var.dist_node, *children):
            for parent in node.all_input_nodes():
                self._record(parent, var, reached)
            self._add_step(node, node.distribution)
        self._prior = var.dist_node.name
        self._children = {child.name: child.at.name for child in children}

        batch_shape = tuple(var.dist_node.init_dist().batch_shape)
        if np.broadcast_shapes(batch_shape, jnp.shape(var.value)) != jnp.shape(var.value):
            raise _refusal(var, f"its prior has shape {batch_shape}, which is larger than its own")
        forms = [self._prove(var, child) for child in children]
        self._separable = all(form.separable for form in forms if isinstance(form, _Form))

    def _add_step(self, node: lsl.Node, function: Callable[..., Any]) -> None:
        keywords = {keyword: parent.name for keyword, parent in node.kwinputs.items()}
        self._steps[node.name] = function, [parent.name for parent in node.inputs], keywords

    def _record(self, node: Any, var: lsl.Var, reached: set[lsl.Node]) -> None:
        """Note whether a node is read from the state, or else how it is calculated."""
        if node.name in self._steps or node.name in self._stored:
            return
        if node not in reached and not isinstance(node, lsl.TransientNode):
            self._stored[node.name] = node
            return
        if type(node) is lsl.InputGroup:
            self._add_step(node, lambda *args, **kwargs: ArgGroup(list(args), kwargs))
        elif type(node) in (lsl.Calc, lsl.TransientCalc) or isinstance(node, lsl.TransientIdentity):
            self._add_step(node, node.function)
        else:
            raise _refusal(var, f"{_label(node)} is a {type(node).__name__}, not a plain lsl.Calc")
        for parent in node.all_input_nodes():
            self._record(parent, var, reached)

    def _evaluate(self, name: str, values: dict[str, Any]) -> Any:
        if name not in values:
            function, inputs, keywords = self._steps[name]
            values[name] = function(
                *(self._evaluate(parent, values) for parent in inputs),
                **{key: self._evaluate(parent, values) for key, parent in keywords.items()},
            )
        return values[name]

    def _child_terms(self, name: str, stored: Mapping[str, Any], x: jax.Array) -> _Terms:
        """A child's value and parameters at x, in their common shape."""
        values = {**stored, self._x_node: x}
        child = self._evaluate(name, values)
        terms = {"value": self._evaluate(self._children[name], values)}
        for key in ("loc", "scale", "probs", "logits", "total_count"):
            if child.parameters.get(key) is not None:
                terms[key] = child.parameters[key]
        arrays = jnp.broadcast_arrays(*(jnp.asarray(term, x.dtype) for term in terms.values()))
        return dict(zip(terms, arrays, strict=True))

    def _prove(self, var: lsl.Var, child: lsl.Dist) -> _Fact:
        """Return the form in which x enters the child, or raise if that is not conjugate."""
        stored = {name: node.value for name, node in self._stored.items()}
        jaxpr, terms = jax.make_jaxpr(self._child_terms, static_argnums=0, return_shape=True)(
            child.name, stored, var.value
        )
        inputs: list[_Fact] = []
        for name, node in sorted(self._stored.items()):
            # A bare number, such as the exponent in Calc(jnp.power, x, 0.5), is no variable.
            bare = isinstance(node, lsl.Value) and node.var is None
            inputs += [_constant(leaf) if bare else None for leaf in jax.tree.leaves(stored[name])]
        results = _facts(jaxpr, [*inputs, _X], scalar=jnp.size(var.value) == 1)
        facts = dict(zip(sorted(terms), results, strict=True))

        pair = self._pair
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

    def draw(self, prng_key: jax.Array, model_state: ModelState, model: ModelInterface) -> _Terms:
        """Draw from the full conditional, given everything else in the state."""
        stored = model.extract_position(list(self._stored), model_state)
        x = jnp.asarray(stored[self._x_node])
        prior = self._evaluate(self._prior, dict(stored))

        def terms_at(flat: jax.Array) -> _Terms:
            children = [self._child_terms(n, stored, flat.reshape(x.shape)) for n in self._children]
            keys = ("value", "loc", "scale", "probs", "total_count")
            # A Bernoulli child has a total count of 1. Other absent terms are never used.
            columns = [[c.get(key, jnp.ones_like(c["value"])) for c in children] for key in keys]
            return {
                key: jnp.concatenate([flat[:0], *(part.ravel() for part in column)])
                for key, column in zip(keys, columns, strict=True)
            }

        if self._separable:
            drawn = _draw_elementwise(prng_key, prior, terms_at, x, self._pair.parameter)
        else:
            drawn = _draw_coefficients(prng_key, prior, terms_at, x)
        return {self._name: drawn}


def _draw_elementwise(
    prng_key: jax.Array, prior: Any, terms_at: Callable[..., _Terms], x: jax.Array, parameter: str
) -> jax.Array:
    """Draw an x whose elements are conditionally independent."""
    ones = jnp.ones(x.size, x.dtype)
    terms, derivative = jax.linearize(terms_at, x.ravel() if parameter == "loc" else ones)
    slope = derivative(ones)[parameter]
    used = slope != 0

    # The element of x behind each observation, found ten bits at a time to be exact in float32.
    # Reverse mode would lose the observations whose out-of-range index the model clamps.
    owner = jnp.zeros(slope.shape, int)
    for shift in range(0, (x.size - 1).bit_length(), 10):
        digits = ((jnp.arange(x.size) >> shift) % 1024).astype(x.dtype)
        ratio = derivative(digits)[parameter] / jnp.where(used, slope, 1)
        owner += jnp.round(ratio).astype(int) << shift

    def total(values: Any) -> jax.Array:
        values = jnp.where(used, values, 0).astype(x.dtype)
        # A plain sum rounds far less than a segment sum.
        sums = values.sum() if x.size == 1 else jax.ops.segment_sum(values, owner, x.size)
        return sums.reshape(x.shape)

    if parameter == "probs":
        successes = prior.concentration1 + total(terms["value"])
        failures = prior.concentration0 + total(terms["total_count"] - terms["value"])
        limits = jnp.finfo(x.dtype)
        # A draw that rounds to 0 or 1 would leave the support.
        drawn = jax.random.beta(prng_key, successes, failures, dtype=x.dtype)
        return jnp.clip(drawn, limits.tiny, 1 - limits.epsneg)

    residual = (terms["value"] - terms["loc"]) / terms["scale"]
    if parameter == "loc":
        weight = slope / terms["scale"]
        precision = prior.scale**-2 + total(weight**2)
        score = (prior.loc - x) / prior.scale**2 + total(weight * residual)
        noise = jax.random.normal(prng_key, x.shape, x.dtype)
        return x + score / precision + noise / jnp.sqrt(precision)

    gamma = jax.random.gamma(prng_key, prior.concentration + total(0.5), dtype=x.dtype)
    if type(prior) is tfd.InverseGamma:
        return (prior.scale + total(residual**2) / 2) / gamma
    rate = jnp.exp(prior.log_rate) if prior.rate is None else prior.rate
    return gamma / (rate + total(residual**2) / 2)


def _draw_coefficients(
    prng_key: jax.Array, prior: Any, terms_at: Callable[..., _Terms], x: jax.Array
) -> jax.Array:
    """Draw a normal x whose elements share observations, as in a regression."""
    terms = terms_at(x.ravel())
    design = jax.jacfwd(lambda flat: terms_at(flat)["loc"])(x.ravel())
    data_rows = jnp.column_stack([design, terms["value"] - terms["loc"]]) / terms["scale"][:, None]
    prior_scale = jnp.broadcast_to(prior.scale, x.shape).reshape(-1, 1)
    prior_rows = jnp.column_stack([jnp.eye(x.size), (prior.loc - x).ravel()]) / prior_scale
    # Least squares by QR: the normal equations would square the condition number.
    factor = jnp.linalg.qr(jnp.vstack([data_rows, prior_rows]), mode="r")[: x.size]
    noise = jax.random.normal(prng_key, (x.size,), x.dtype)
    step = jax.scipy.linalg.solve_triangular(factor[:, :-1], factor[:, -1] + noise)
    return x + step.reshape(x.shape)
