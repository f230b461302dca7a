"""The map between a block of parameters and one unconstrained vector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.bijectors as tfb

from .._jax.arrays import flatten, unflatten
from .._model.supports import bijector_of
from .hierarchy import Evidence, Level


class Tuning(NamedTuple):
    """The adjustable parts of the map, by variable. They change efficiency, not the posterior."""

    hinges: dict[str, Any]
    """For a positive x = hinge * softplus(u): where the map turns from logarithmic to linear."""
    evidence: dict[str, Evidence]


@dataclass(frozen=True, eq=False)
class Unconstrained:
    """Several parameters as one vector of real numbers."""

    bijectors: dict[str, Any]
    levels: dict[str, Level]
    shapes: dict[str, tuple[int, ...]]
    """The shape of each parameter's unconstrained version."""
    dtypes: dict[str, Any]
    tuning: Tuning

    @classmethod
    def of(cls, variables: list[lsl.Var], levels: dict[str, Level]) -> "Unconstrained":
        variables = sorted(variables, key=lambda var: var.name)
        bijectors = {v.name: b for v in variables if (b := bijector_of(v)) is not None}
        shapes = {var.name: np.shape(var.value) for var in variables}
        shapes |= {k: tuple(b.inverse_event_shape(shapes[k])) for k, b in bijectors.items()}
        dtypes = {var.name: jnp.result_type(var.value) for var in variables}
        hinges = {k: np.ones(shapes[k], dtypes[k]) for k, b in bijectors.items() if _is_softplus(b)}
        evidence = {k: Evidence(*np.zeros((2, *shapes[k]), dtypes[k])) for k in levels}
        return cls(bijectors, levels, shapes, dtypes, Tuning(hinges, evidence))

    @property
    def size(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes.values())

    def vector(self, position: Mapping[str, Any]) -> jax.Array:
        hinges, evidence = self.tuning
        # Dividing also makes a new array, for which TFP has no stale result in its cache.
        free = {k: b.inverse(position[k] / hinges.get(k, 1)) for k, b in self.bijectors.items()}
        for name, level in self.levels.items():
            mean, sd = level.approximation(position, evidence[name])
            free[name] = (position[name] - mean) / sd
        return flatten({**position, **free}, self.shapes)

    def position(self, vector: jax.Array) -> tuple[dict[str, jax.Array], Any]:
        """The parameters, and the map's log-determinant up to a constant."""
        hinges, evidence = self.tuning
        position = {k: v.astype(self.dtypes[k]) for k, v in unflatten(vector, self.shapes).items()}
        log_det: Any = 0.0
        for name, bijector in self.bijectors.items():
            free = position[name]
            log_det += bijector.forward_log_det_jacobian(free, free.ndim).sum()
            position[name] = hinges.get(name, 1) * bijector.forward(free)
        for name, level in self.levels.items():
            mean, sd = level.approximation(position, evidence[name])
            log_det += jnp.log(sd).sum()
            position[name] = mean + sd * position[name]
        return position, log_det


def _is_softplus(bijector: Any) -> bool:
    plain = type(bijector) is tfb.Softplus
    return plain and bijector.low is None and bijector.hinge_softness is None
