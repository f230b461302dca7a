"""The map between a block of parameters and one unconstrained vector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.bijectors as tfb
from jax.extend.core import Literal

from .._correction import flatten, unflatten
from .._graph import distribution_at, is_sampled, upstream


def _default_bijector(distribution: Any) -> Any:
    """The bijector onto the support; None for a discrete distribution."""
    try:
        return distribution.experimental_default_event_space_bijector()
    except (AttributeError, NotImplementedError):
        return tfb.Identity()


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
    reached = set(jaxpr.invars)
    for eqn in jaxpr.eqns:
        if any(v in reached for v in eqn.invars if not isinstance(v, Literal)):
            reached.update(eqn.outvars)
    return any(v in reached for v in jaxpr.outvars if not isinstance(v, Literal))


@dataclass(frozen=True, eq=False)
class Unconstrained:
    """Several parameters as one vector of real numbers."""

    bijectors: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    """The shape of each parameter's unconstrained version."""
    dtypes: dict[str, Any]

    @classmethod
    def of(cls, variables: list[lsl.Var]) -> "Unconstrained":
        variables = sorted(variables, key=lambda var: var.name)
        bijectors = {v.name: b for v in variables if (b := bijector_of(v)) is not None}
        shapes = {var.name: np.shape(var.value) for var in variables}
        shapes |= {k: tuple(b.inverse_event_shape(shapes[k])) for k, b in bijectors.items()}
        return cls(bijectors, shapes, {var.name: jnp.result_type(var.value) for var in variables})

    @property
    def size(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes.values())

    def vector(self, position: Mapping[str, Any]) -> jax.Array:
        # Adding 0 makes a new array. TFP would otherwise answer from its cache of old results.
        free = {name: b.inverse(position[name] + 0) for name, b in self.bijectors.items()}
        return flatten({**position, **free}, self.shapes)

    def position(self, vector: jax.Array) -> tuple[dict[str, jax.Array], Any]:
        """The parameters, and the log-determinant of the Jacobian of the map to them."""
        position = {k: v.astype(self.dtypes[k]) for k, v in unflatten(vector, self.shapes).items()}
        log_det = 0.0
        for name, bijector in self.bijectors.items():
            free = position[name]
            log_det += bijector.forward_log_det_jacobian(free, free.ndim).sum()
            position[name] = bijector.forward(free)
        return position, log_det
