"""`spike_and_slab`: effects that are exactly zero, or else normal. Saved models name these."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd

from .._families.base import Prior
from .prior_options import positive_option, shape_option


@dataclass(frozen=True)
class SpikeAndSlab:
    """A point mass at zero, mixed with a normal or half-normal distribution."""

    rate: Any
    scale: Any
    positive: Any
    blocks: Any = None
    """For each effect, the flat position of the first of those that are selected with it."""
    event_shape = ()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return jnp.shape(self.scale)

    def log_prob(self, value: jax.Array) -> jax.Array:
        return _log_prob(value, self.rate, self.scale, self.positive, self.blocks)

    def sample(self, sample_shape: Any = (), seed: Any = None) -> jax.Array:
        shape, keys = (*sample_shape, *self.batch_shape), jax.random.split(seed)
        slab = self.scale * jax.random.normal(keys[0], shape, jnp.result_type(self.scale))
        included = jax.random.bernoulli(keys[1], self.rate, shape)
        if self.blocks is not None:
            included = included.reshape(*sample_shape, -1)[..., self.blocks]
        return included * jnp.where(self.positive, jnp.abs(slab), slab)


@jax.jit
def _log_prob(value: jax.Array, rate: Any, scale: Any, positive: Any, blocks: Any) -> jax.Array:
    # The first effect of a block carries the chance of its indicator.
    own = 1 if blocks is None else blocks == np.arange(blocks.size).reshape(blocks.shape)
    slab = own * jnp.log(rate * (1 + positive)) + jax.scipy.stats.norm.logpdf(value, 0, scale)
    slab = jnp.where(positive & (value < 0), -jnp.inf, slab)
    return jnp.where(value == 0, own * jnp.log1p(-rate), slab)


def is_included(effect: Any) -> Any:
    return (effect != 0).astype(jnp.int8)


def _effect(latent: Any, included: Any, positive: Any) -> Any:
    """Taking the indicators puts them into the model, and calibration reads the bound here."""
    return jnp.where(positive & (latent < 0), 0, latent)


vars(_effect)["parts"] = 0, 1  # The arguments that tables hide.


def is_selected(var: lsl.Var) -> bool:
    """Whether this is the variable that holds the prior of a `spike_and_slab`."""
    return getattr(var.dist_node, "distribution", None) is SpikeAndSlab


def spike_and_slab(
    shape: int | Sequence[int],
    *,
    name: str,
    scale: Any = None,
    rate: Any = None,
    positive: bool = False,
) -> lsl.Var:
    """Effects that are each exactly zero, or else normal.

    `fit` and `attach_nuts` give them a kernel of their own. The results hold the effects under
    `name`, their indicators under ``f"{name}_included"``, and a learnt inclusion rate under
    ``f"{name}_rate"``. `summary` and `edges` report inclusion probabilities. In
    `response`, the couplings of one pair of columns of a `MixedMRF` share one indicator.

    Parameters
    ----------
    shape, name
        Of the variable. `response` fills them in: ``coupling=dfd.spike_and_slab``, or
        ``functools.partial(dfd.spike_and_slab, scale=0.5)``.
    scale
        The slab's standard deviation. In `response` it is that of the default prior which the
        slab replaces, and elsewhere 1. Inclusion Bayes factors fall as it grows.
    rate
        The prior probability of each effect, or a pair (a, b) to learn it under a Beta(a, b)
        prior. For m effects the default is (1, b), where b is the lesser of 1 + m / 3 and 3 √m.
    positive
        Whether the slab is half-normal. `response` sets it for inputs that must be positive.

    Examples
    --------
    >>> coupling = dfd.spike_and_slab(1000, name="coupling", rate=0.2)
    >>> draws = lsl.Model([coupling]).sample((), jax.random.key(1))["coupling_latent"]
    >>> round(float(np.mean(draws != 0)), 1)
    0.2
    """
    shape = shape_option(shape)
    sd = positive_option(1.0 if scale is None else scale, "scale", shape)
    by_default, rate = rate is None, _rate_prior(int(np.prod(shape))) if rate is None else rate
    if np.shape(rate) == (2,):
        a, b = positive_option(rate, "rate", (2,)).tolist()
        rate_var = lsl.Var.new_param(a / (a + b), lsl.Dist(tfd.Beta, a, b), name=f"{name}_rate")
        notes = {"inclusion_rate": a / (a + b), "rate_prior": (a, b)}
    elif np.shape(rate) == () and 0 < rate < 1:
        rate_var = lsl.Var.new_value(float(rate), name=f"{name}_rate")
        notes = {"inclusion_rate": float(rate)}
    else:
        raise ValueError(f"`rate` must lie between 0 and 1, or be a pair (a, b); got {rate!r}.")
    # Along an axis of length 1, Liesel would draw one value from the prior for all.
    scale_var = lsl.Var.new_value(np.broadcast_to(sd, shape).copy(), name=f"{name}_scale")
    sign = lsl.Value(np.bool_(positive), _name=f"{name}_positive")
    prior = lsl.Dist(SpikeAndSlab, rate_var, scale_var, sign)
    latent = lsl.Var.new_param(np.zeros(shape), prior, name=f"{name}_latent")
    included = lsl.Var.new_calc(is_included, latent, name=f"{name}_included")
    effect = lsl.Var.new_calc(_effect, latent, included, sign, name=name)
    effect.bijected_var = latent
    own = scale_var if scale is None else None, sign
    effect.info |= notes | {"follow": partial(_follow, *own, effect=effect, own_rate=by_default)}
    return effect


def _rate_prior(count: int) -> tuple[float, float]:
    # Data cannot rule out small effects, so a learnt rate runs high where they say little. The
    # prior holds it down, by as much as dense networks can bear.
    return 1.0, min(1 + count / 3, 3 * count**0.5)


def _follow(
    scale: lsl.Var | None, sign: lsl.Value, default: Prior, *, effect: lsl.Var, own_rate: bool
) -> None:
    if scale is not None:
        scale.value = default.scale * np.ones(np.shape(scale.value))
    sign.value = np.bool_(sign.value or default.positive)
    if default.blocks is None:
        return
    if sign.value:
        raise ValueError(
            f"Effects of {effect.name!r} are selected in blocks, which have no sign. Leave out "
            "`positive`."
        )
    given = np.broadcast_to(default.blocks, default.shape)
    _, firsts, number = np.unique(given, return_index=True, return_inverse=True)
    blocks, prior = firsts[number].astype(np.int32), effect.bijected_var.dist_node
    assert prior is not None
    prior.set_inputs(*prior.inputs, lsl.Value(blocks, _name=f"{effect.name}_blocks"))
    effect.info["blocks"] = blocks
    if own_rate:
        (a, b), rate = _rate_prior(len(firsts)), prior.inputs[0].var
        assert rate is not None
        rate.dist_node, rate.value = lsl.Dist(tfd.Beta, a, b), a / (a + b)
        effect.info |= {"inclusion_rate": a / (a + b), "rate_prior": (a, b)}
