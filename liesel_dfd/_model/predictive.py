"""The distribution object through which Liesel draws from a loss node."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .._core.energy import Energy, Inputs, Layout
from .._core.simulator import Simulator, raise_unless_ok
from .._jax.arrays import as_key, is_traced


def _checked(y: np.ndarray, status: np.ndarray) -> np.ndarray:
    raise_unless_ok(status)
    return y


@dataclass(frozen=True, eq=False)
class Predictive:
    """The normalised model at given inputs. A whole data set is one batch."""

    energy: Energy
    layout: Layout
    template: np.ndarray
    inputs: Inputs

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return (len(self.template),)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.layout.site_shape

    def sample(self, sample_shape: Any = (), seed: Any = None) -> jax.Array:
        shape = (*np.ravel(sample_shape).astype(int).tolist(), *self.batch_shape, *self.event_shape)
        count = math.prod(shape) // self.template.size
        simulator = Simulator(self.energy, self.layout, self.template)
        if not is_traced((seed, self.inputs)):
            draws = simulator.draw_many(seed, lambda _: self.inputs, {}, count)
            return jax.numpy.asarray(
                draws.reshape(shape), float if draws.dtype.kind == "f" else int
            )
        keys = jax.random.split(as_key(seed), count)
        y, status = jax.lax.map(lambda key: simulator.draw(key, self.inputs), keys)
        # Only a callback can raise from inside Liesel's compiled loop.
        y = jax.pure_callback(_checked, jax.typeof(y), y, status, vmap_method="broadcast_all")
        return y.reshape(shape)
