"""The spike-and-slab distribution.

A spike-and-slab effect is exactly zero or normal. It is written as a function of one continuous
latent value: zero while that lies within ±`width`, and its excess otherwise. The latent density
puts the excluded mass inside that interval and has no jump at its ends. So NUTS moves all effects
at once, whichever are included, and a kernel beside it makes the switches that NUTS finds hard.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Half the spike's interval, as a share of the slab's sd. It changes mixing, not the posterior.
_WIDTH = 0.5
# In float32, which JAX keeps as it is when x64 is switched on or off between two fits.
_GRID = np.linspace(-1, 1, 1025, dtype=np.float32)
_PEAKS = np.concatenate(
    [-np.geomspace(1e3, 1e-2, 100), np.geomspace(1e-2, 30, 100)], dtype=np.float32
)


def _bump(place: Any) -> Any:
    """The spike's log-density on (-1, 1), up to a factor. Kinks would slow NUTS down."""
    return (1 - place**2) ** 2


def effect_of(latent: Any, scale: Any) -> Any:
    return latent - jnp.clip(latent, -_WIDTH * scale, _WIDTH * scale)


def latent_of(effect: Any, scale: Any) -> Any:
    return effect + _WIDTH * scale * (effect > 0) - _WIDTH * scale * (effect < 0)


def is_included(effect: Any) -> Any:
    return (effect != 0).astype(jnp.int8)


def spike_of(rate: Any) -> jax.Array:
    """The height of the bump and the log-density at its foot, which meets the slab's."""
    # A saved model names this function. It would hold a jitted one's bytecode.
    return _solve_spike(rate)


@jax.jit
def _solve_spike(rate: Any) -> jax.Array:
    def log_mass(peak: Any) -> jax.Array:
        heights = jnp.exp(peak[..., None] * _bump(_GRID))
        return jnp.log(_WIDTH * jnp.trapezoid(heights, _GRID))

    wanted = jnp.log((1 - rate) / rate * np.sqrt(2 * np.pi))
    peak = jnp.interp(wanted, log_mass(jnp.asarray(_PEAKS)), _PEAKS)
    return jnp.stack([peak, jnp.log1p(-rate) - log_mass(peak)]).astype(rate.dtype)


@dataclass(frozen=True)
class Latent:
    """The distribution of the latent values."""

    rate: Any
    spike: Any
    scale: Any
    event_shape = ()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return jnp.shape(self.scale)

    def log_prob(self, latent: jax.Array) -> jax.Array:
        return _log_prob(latent, self.rate, self.spike, self.scale)

    def inside(self, shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
        """Latent values of excluded effects."""
        heights = jnp.exp(self.spike[0] * _bump(_GRID))
        below = jnp.cumsum(heights) - (heights + heights[0]) / 2
        place = jnp.interp(jax.random.uniform(seed, shape) * below[-1], below, _GRID)
        return place.astype(self.spike.dtype) * _WIDTH * self.scale

    def sample(self, sample_shape: Any = (), seed: Any = None) -> jax.Array:
        shape, keys = (*sample_shape, *self.batch_shape), jax.random.split(seed, 3)
        slab = self.scale * jax.random.normal(keys[0], shape, self.spike.dtype)
        included = jax.random.bernoulli(keys[1], self.rate, shape)
        return jnp.where(included, latent_of(slab, self.scale), self.inside(shape, keys[2]))


@jax.jit
def _log_prob(latent: jax.Array, rate: Any, spike: Any, scale: Any) -> jax.Array:
    place = jnp.abs(latent) / (_WIDTH * scale)
    excluded = spike[1] + spike[0] * _bump(jnp.minimum(place, 1))
    included = jnp.log(rate / np.sqrt(2 * np.pi)) - (_WIDTH * (place - 1)) ** 2 / 2
    return jnp.where(place <= 1, excluded, included) - jnp.log(scale)


def select(latent: Any, scale: Any, included: Any, probe: Any) -> Any:
    """The effect. Taking the indicators as an input is what puts them into the model.

    `probe` is zero, except where the kernel asks for the model's slope in an excluded effect.
    """
    return included * effect_of(latent, scale) + probe


vars(select)["parts"] = 0, 2  # The arguments that tables hide.
