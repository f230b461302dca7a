"""Priors that select couplings or coefficients. Saved models and results name these classes.

A spike-and-slab effect is exactly zero or normal. It is written as a function of one continuous
latent value: zero while that lies within ±`width`, and its excess otherwise. The latent density
puts the excluded mass inside that interval and has no jump at its ends. So NUTS moves all effects
at once, whichever are included, and a kernel beside it makes the switches that NUTS finds hard.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd
from jax.flatten_util import ravel_pytree

from .._jax.program import inline, stage
from .._model.graph import key_of
from .._model.prior_options import positive_option, shape_option
from .._model.supports import bijector_of
from .attach_nuts import build_kernel
from .flips import Lines, LogDensity, flip, lines_at

# Half the spike's interval, as a share of the slab's sd. It changes mixing, not the posterior.
_WIDTH = 0.5
# The fewest and most flips tried for each draw.
_TRIES = 4, 100
_MOST_PARTNERS = 1000
# In float32, which JAX keeps as it is when x64 is switched on or off between two fits.
_GRID = np.linspace(-1, 1, 1025, dtype=np.float32)
_PEAKS = np.concatenate(
    [-np.geomspace(1e3, 1e-2, 100), np.geomspace(1e-2, 30, 100)], dtype=np.float32
)


def _bump(place: Any) -> Any:
    """The spike's log-density on (-1, 1), up to a factor. Kinks would slow NUTS down."""
    return (1 - place**2) ** 2


def _effect(latent: Any, scale: Any) -> Any:
    return latent - jnp.clip(latent, -_WIDTH * scale, _WIDTH * scale)


def _latent_of(effect: Any, scale: Any) -> Any:
    return effect + _WIDTH * scale * (effect > 0) - _WIDTH * scale * (effect < 0)


def _is_included(effect: Any) -> Any:
    return (effect != 0).astype(jnp.int8)


def _spike(rate: Any) -> jax.Array:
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
        outside = slab + jnp.sign(slab) * _WIDTH * self.scale
        included = jax.random.bernoulli(keys[1], self.rate, shape)
        return jnp.where(included, outside, self.inside(shape, keys[2]))


@jax.jit
def _log_prob(latent: jax.Array, rate: Any, spike: Any, scale: Any) -> jax.Array:
    place = jnp.abs(latent) / (_WIDTH * scale)
    excluded = spike[1] + spike[0] * _bump(jnp.minimum(place, 1))
    included = jnp.log(rate / np.sqrt(2 * np.pi)) - (_WIDTH * (place - 1)) ** 2 / 2
    return jnp.where(place <= 1, excluded, included) - jnp.log(scale)


class SelectionKernel(gs.GibbsKernel):
    """Flips effects in and out, then draws the rate and the excluded effects' latent values."""

    def __init__(self, position_keys: Sequence[str], effect: lsl.Var, beta: Any) -> None:
        super().__init__(position_keys, self._draw)
        latent, probe = effect.bijected_var, effect.value_node.kwinputs["probe"]
        assert latent.dist_node is not None and effect.model is not None
        rate, _, scale = map(key_of, latent.dist_node.inputs)
        self._names, self._probe, self._beta = [latent.name, rate, scale], probe.name, beta
        self._partners = _partners(effect.model)
        self._count = np.size(latent.value)

    def init_state(self, prng_key: Any, model_state: Any) -> Lines:
        x = self._density(model_state)[1]
        shape = self._count, len(x) - self._count
        return Lines(jnp.zeros(shape, x.dtype), jnp.zeros(self._count, x.dtype))

    def _density(self, model_state: Any) -> tuple[LogDensity, jax.Array, Callable]:
        """The model as a function of effects and partners, their vector, and its unpacking."""
        latent, _, scale = self.model.extract_position(self._names, model_state).values()
        partners = self.model.extract_position(self._partners, model_state)
        x, unpack = ravel_pytree((_effect(latent, scale), partners))

        def log_density(x: jax.Array) -> Any:
            effects, partners = unpack(x)
            position = {self._names[0]: jnp.zeros_like(latent), self._probe: effects, **partners}
            return self.model.log_prob(self.model.update_state(position, model_state))

        return log_density, x, unpack

    def transition(self, prng_key: Any, kernel_state: Any, model_state: Any, epoch: Any) -> Any:
        latent, rate, scale = self.model.extract_position(self._names, model_state).values()
        (log_density, x, unpack), keys = self._density(model_state), jax.random.split(prng_key)
        scales = jnp.broadcast_to(scale, latent.shape).ravel()
        tries = int(np.clip(self._count // 3, *_TRIES))
        with jax.default_matmul_precision("highest"):
            log_density = partial(inline, stage(log_density, x))
            lines = jax.lax.cond(
                epoch.time_in_epoch == 0,
                lambda: lines_at(log_density, x, self._count),
                lambda: kernel_state,
            )
            effects, partners = unpack(flip(keys[0], log_density, x, lines, rate, scales, tries))
        position = {self._names[0]: _latent_of(effects, scale), **partners}
        model_state = self.model.update_state(position, model_state)
        return super().transition(keys[1], lines, model_state, epoch)

    def _draw(self, prng_key: jax.Array, model_state: Any) -> Any:
        latent, rate, scale = self.model.extract_position(self._names, model_state).values()
        included, keys, drawn = _effect(latent, scale) != 0, jax.random.split(prng_key), {}
        if self._beta is not None:
            count, (a, b) = included.sum(), self._beta
            new = jax.random.beta(keys[0], a + count, b + included.size - count, dtype=rate.dtype)
            rate = drawn[self._names[1]] = jnp.clip(new, 1e-6, 1 - 1e-6)
        inside = Latent(rate, _spike(rate), scale).inside(latent.shape, keys[1])
        return {**drawn, self._names[0]: jnp.where(included, latent, inside)}


def _partners(model: lsl.Model) -> list[str]:
    """The unconstrained variables of `attach_nuts`, smallest first, as far as there is room."""
    free = [
        var
        for var in model.vars.values()
        if getattr(var.inference, "kernel", None) is build_kernel
        and getattr(var.dist_node, "distribution", None) is not Latent
        and bijector_of(var) is None
    ]
    free.sort(key=lambda var: (np.size(var.value), var.name))
    sizes = np.cumsum([np.size(var.value) for var in free])
    return [var.name for var, size in zip(free, sizes, strict=True) if size <= _MOST_PARTNERS]


def spike_and_slab(
    shape: int | Sequence[int], *, name: str, scale: Any = 1.0, rate: Any = None
) -> lsl.Var:
    """Effects that are each exactly zero, or else normal.

    The variable comes with its Gibbs kernel; `attach_nuts` does the rest. The results hold the
    effects under `name`, their indicators under ``f"{name}_included"``, and a random inclusion
    rate under ``f"{name}_rate"``. `summary` and `edges` report inclusion probabilities.

    Parameters
    ----------
    shape, name
        Of the variable. `response` fills them in: ``coupling=dfd.spike_and_slab``, or
        ``functools.partial(dfd.spike_and_slab, scale=0.5)``.
    scale
        The slab's standard deviation. Inclusion Bayes factors fall as it grows, so set it to
        the size that real effects have.
    rate
        The prior probability of each effect. By default it is 0.1, or 10 / effects if that is
        less, which keeps false discoveries few however many effects there are. A pair (a, b)
        gives the rate a Beta(a, b) prior, so that it is learnt.

    Examples
    --------
    >>> coupling = dfd.spike_and_slab(1000, name="coupling", rate=0.2)
    >>> draws = lsl.Model([coupling]).sample((), jax.random.key(1))["coupling_latent"]
    >>> round(float(np.mean(coupling.predict({"coupling_latent": draws}) != 0)), 1)
    0.2
    """
    shape = shape_option(shape)
    sd = positive_option(scale, "scale", shape)
    rate = min(0.1, 10 / np.prod(shape)) if rate is None else rate
    beta = tuple(positive_option(rate, "rate", (2,)).tolist()) if np.shape(rate) == (2,) else None
    if beta is None and not (np.shape(rate) == () and 0 < rate < 1):
        raise ValueError(f"`rate` must lie between 0 and 1, or be a pair (a, b); got {rate!r}.")
    mean = float(rate if beta is None else beta[0] / sum(beta))
    if beta is None:
        rate_var = lsl.Var.new_value(mean, name=f"{name}_rate")
    else:
        rate_var = lsl.Var.new_param(mean, lsl.Dist(tfd.Beta, *beta), name=f"{name}_rate")
    scale_var = lsl.Var.new_value(sd, name=f"{name}_scale")
    prior = lsl.Dist(Latent, rate_var, lsl.Calc(_spike, rate_var), scale_var)
    latent = lsl.Var.new_param(np.zeros(shape), prior, name=f"{name}_latent")
    included = lsl.Var.new_calc(
        _is_included, lsl.Calc(_effect, latent, scale_var), name=f"{name}_included"
    )
    probe = lsl.Value(jnp.zeros_like(latent.value), _name=f"{name}_probe")
    effect = lsl.Var.new_calc(_select, latent, scale_var, included, probe=probe, name=name)
    effect.bijected_var = latent
    effect.info |= {"inclusion_rate": mean, "latent_of": partial(_latent_of, scale=sd)}
    spec = gs.MCMCSpec(
        SelectionKernel, {"effect": effect, "beta": beta}, f"_dfd_selection:{name}", order=100
    )
    included.inference = spec
    if beta is not None:
        rate_var.inference = spec
    return effect


def _select(latent: Any, scale: Any, included: Any, probe: Any) -> Any:
    """The effect. Taking the indicators as an input is what puts them into the model.

    `probe` is zero, except where the kernel asks for the model's slope in an excluded effect.
    """
    return included * _effect(latent, scale) + probe
