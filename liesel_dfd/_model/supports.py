"""What a parameter's prior says about the values that it can take."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.bijectors as tfb
import tensorflow_probability.substrates.jax.distributions as tfd

from .._jax.arrays import is_traced
from .._jax.jaxpr import dependence
from .graph import distribution_at, evaluate, is_sampled, upstream

# Far enough out that every bijector has reached the end of its range.
_FAR = 1e30


class Range(tfb.AutoCompositeTensorBijector):
    """Onto (low, high), where any entry of either may be infinite. Saved models name it."""

    def __init__(self, low: Any, high: Any) -> None:
        parameters = {"low": low, "high": high}
        super().__init__(forward_min_event_ndims=0, parameters=parameters, name="range")
        self.low, self.high = low, high

    @classmethod
    def _parameter_properties(cls, dtype: Any) -> dict[str, Any]:
        return tfb.Sigmoid.parameter_properties(dtype)

    def _cases(self) -> tuple[list[Any], Any, Any]:
        """Where both ends, the lower or the upper are finite; and finite stand-ins for all."""
        below, above = jnp.isfinite(self.low), jnp.isfinite(self.high)
        low, high = jnp.where(below, self.low, 0), jnp.where(above, self.high, 0)
        return [below & above, below, above], low, high

    def _forward(self, u: Any) -> Any:
        cases, low, high = self._cases()
        inside = low + (high - low) * jax.nn.sigmoid(u)
        return jnp.select(cases, [inside, low + jax.nn.softplus(u), high - jax.nn.softplus(-u)], u)

    def _inverse(self, x: Any) -> Any:
        cases, low, high = self._cases()
        up, down = jnp.where(cases[1], x - low, 1), jnp.where(cases[2], high - x, 1)
        right, left = (gap + jnp.log(-jnp.expm1(-gap)) for gap in (up, down))
        return jnp.select(cases, [jnp.log(up / down), right, -left], x)

    def _forward_log_det_jacobian(self, u: Any) -> Any:
        cases, low, high = self._cases()
        right, left = jax.nn.log_sigmoid(u), jax.nn.log_sigmoid(-u)
        width = jnp.log(jnp.where(cases[0], high - low, 1))
        return jnp.select(cases, [width + right + left, right, left], 0)


def _default_bijector(distribution: Any) -> Any:
    """The bijector onto the support; None for a discrete distribution.

    TFP has none for a mixture, and gives NaN where a bound is infinite.
    """
    if isinstance(distribution, tfd.Inflated):
        return None
    if isinstance(distribution, tfd.Mixture | tfd.MixtureSameFamily):
        return _onto_components(distribution)
    if type(distribution) is tfd.TransformedDistribution:
        inner = _default_bijector(distribution.distribution)
        return None if inner is None else distribution.bijector(inner)
    if isinstance(distribution, tfd.Sample | tfd.Independent | tfd.BatchBroadcast):
        base = distribution.distribution
        inner = _default_bijector(base)
        if inner is None or not len(inner.experimental_batch_shape()):
            return inner
        if isinstance(inner, Range):
            # The axes that `Sample` adds lie between those of the batch and the event.
            first = len(base.batch_shape)
            added = (
                np.size(distribution.sample_shape) if isinstance(distribution, tfd.Sample) else 0
            )
            axes = tuple(range(first, first + added))
            return Range(*(jnp.expand_dims(end, axes) for end in _ends(inner, base)))
    try:
        bijector = distribution.experimental_default_event_space_bijector()
    except (AttributeError, NotImplementedError):
        return tfb.Identity()
    if isinstance(bijector, tfb.Sigmoid) and bijector.low is not None:
        ends = bijector.low, bijector.high
        return Range(*ends) if is_traced(ends) or any(np.isinf(e).any() for e in ends) else bijector
    return bijector


def _onto_components(mixture: Any) -> Any:
    """The bijector onto the range that the components cover together."""
    alike = isinstance(mixture, tfd.MixtureSameFamily)
    parts = [mixture.components_distribution] if alike else mixture.components
    bijectors = list(map(_default_bijector, parts))
    atoms = any(isinstance(part, tfd.Deterministic | tfd.VectorDeterministic) for part in parts)
    if atoms or any(bijector is None for bijector in bijectors):
        return None
    if all(b == bijectors[0] and not len(b.experimental_batch_shape()) for b in bijectors):
        return bijectors[0]
    ends = jnp.stack(list(map(_ends, bijectors, parts)), 1)
    axes = (0, len(parts[0].batch_shape)) if alike else 0
    return Range(ends[0].min(axes), ends[1].max(axes))


def _ends(bijector: Any, distribution: Any) -> jax.Array:
    """The lowest and the highest value of each entry, along a first axis."""
    far = jnp.full([*distribution.batch_shape, *distribution.event_shape], _FAR, distribution.dtype)
    ends = jnp.sort(jnp.stack([bijector.forward(-far), bijector.forward(far)]), axis=0)
    return jnp.where(jnp.abs(ends) < _FAR / 2, ends, jnp.where(ends < 0, -np.inf, np.inf))


def _end(which: int, family: Any, *args: Any, **kwargs: Any) -> jax.Array:
    distribution = family(*args, **kwargs)
    return _ends(_default_bijector(distribution), distribution)[which]


def transformed(var: lsl.Var) -> lsl.Var:
    """`var.transform()`, also for the supports onto which TFP has no bijector."""
    prior = var.dist_node
    assert prior is not None
    if not isinstance(bijector_of(var), Range):
        return var.transform()
    ends = (partial(_end, which, prior.distribution) for which in (0, 1))
    named: dict[str, Any] = dict(prior.kwinputs)
    return var.transform(Range, *(lsl.Calc(end, *prior.inputs, **named) for end in ends))


def is_discrete(var: lsl.Var) -> bool:
    if var.dist_node is not None and _default_bijector(var.dist_node.init_dist()) is None:
        return True
    return not jnp.issubdtype(jnp.result_type(var.value), jnp.floating)


def own_scale(var: lsl.Var) -> lsl.Var | None:
    """The variable of which this one is the unconstrained version, if any."""
    outputs = var.all_output_vars() if var.model else ()
    return next((v for v in outputs if v.has_bijected_var and v.bijected_var is var), None)


def bijector_of(var: lsl.Var) -> Any:
    """The bijector from real numbers onto the support of the prior; None if none is needed."""
    if var.dist_node is None or own_scale(var) is not None:
        return None
    bijector = _default_bijector(var.dist_node.init_dist())
    return None if isinstance(bijector, tfb.Identity) else bijector


def is_box(var: lsl.Var) -> bool:
    """Whether the support is a range for each entry, unlike a simplex."""
    bijector, shape = bijector_of(var), np.shape(var.value)
    return bijector is None or tuple(bijector.inverse_event_shape(shape)) == shape


def require_float_start(var: lsl.Var) -> None:
    """Refuse a whole number under a continuous prior, which would pass for a discrete value."""
    dtype, prior = jnp.result_type(var.value), var.dist_node
    whole = not jnp.issubdtype(dtype, jnp.floating)
    if whole and prior is not None and _default_bijector(prior.init_dist()) is not None:
        raise ValueError(
            f"{var.name!r} has a continuous prior but a starting value of type {dtype}. Start it "
            "at a float, such as 2.0."
        )


def has_moving_support(var: lsl.Var) -> bool:
    """Whether the support depends on a sampled variable, as in Uniform(0, theta)."""
    dist, bijector = var.dist_node, bijector_of(var)
    if dist is None or bijector is None:
        return False
    above = [node.var for node in upstream([*dist.inputs, *dist.kwinputs.values()]) if node.var]
    parents = {v.name: v.value for v in above if is_sampled(v)}
    if not parents:
        return False

    def image(parents: dict[str, Any]) -> jax.Array:
        latent = jnp.zeros(bijector.inverse_event_shape(np.shape(var.value)), var.value.dtype)
        return _default_bijector(distribution_at(dist, parents)).forward(latent)

    jaxpr = jax.make_jaxpr(image)(parents).jaxpr
    return any(map(dependence(jaxpr, jaxpr.invars), jaxpr.outvars))


def range_of(var: lsl.Var | None, value: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest values of a parameter, where its support is a box."""
    shape = np.shape(value)
    far = [np.full(shape, end, value.dtype) for end in (-_FAR, _FAR)]
    if var is not None and "range" in var.info:
        ends = [np.full(shape, end) for end in var.info["range"]]
    elif var is not None and _range_moves(var):
        ends = far
    elif var is not None and var.weak:
        own, latent = {var.name: var.value_node}, var.bijected_var.name
        ends = [evaluate(own, {latent: end})[var.name] for end in far]
    elif var is not None and (bijector := bijector_of(var)) is not None:
        if not is_box(var):
            raise ValueError(
                f"The support of {var.name!r} is not a range for each entry. Call "
                f"model.vars[{var.name!r}].transform() first."
            )
        ends = [bijector.forward(end) for end in far]
    else:
        ends = far
    low, high = np.sort(np.asarray(ends, float), axis=0)
    return np.where(np.abs(low) < 1e20, low, -np.inf), np.where(np.abs(high) < 1e20, high, np.inf)


def _range_moves(var: lsl.Var) -> bool:
    """Whether another sampled variable sets the ends, so that today's are no bound."""
    if var.strong:
        return has_moving_support(var)
    parents = {node.var for node in upstream([var.value_node]) if node.var} - {var.bijected_var}
    moved = {p.name: p.value * 1.25 + 0.25 for p in parents if is_sampled(p)}
    return bool(moved) and not np.allclose(evaluate({"": var.value_node}, moved)[""], var.value)
