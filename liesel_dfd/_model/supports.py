"""What a parameter's prior says about the values that it can take."""

from typing import Any

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.bijectors as tfb

from .._jax.arrays import is_traced
from .._jax.jaxpr import dependence
from .graph import distribution_at, is_sampled, upstream


def _default_bijector(distribution: Any) -> Any:
    """The bijector onto the support; None for a discrete distribution."""
    try:
        bijector = distribution.experimental_default_event_space_bijector()
    except (AttributeError, NotImplementedError):
        return tfb.Identity()
    if isinstance(bijector, tfb.Sigmoid) and bijector.low is not None:
        return _between(bijector.low, bijector.high) or bijector
    return bijector


def _between(low: Any, high: Any) -> Any:
    """A bijector onto a range with an infinite end, where TFP's own gives NaN; else None."""
    open_below, open_above = (not is_traced(end) and np.isinf(end).all() for end in (low, high))
    if open_below and open_above:
        return tfb.Identity()
    if open_below:
        return tfb.Chain([tfb.Shift(high), tfb.Scale(-np.ones((), high.dtype)), tfb.Softplus()])
    return tfb.Softplus(low=low) if open_above else None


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
