"""`spike_and_slab`, and the kernel that it comes with."""

from collections.abc import Callable, Sequence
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
from .._model.spike import Latent, effect_of, is_included, latent_of, select, spike_of
from .._model.supports import bijector_of
from .attach_nuts import build_kernel
from .flips import Lines, LogDensity, flip, lines_at

# The fewest and most flips tried for each draw.
_TRIES = 4, 100
_MOST_PARTNERS = 1000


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
        x, count = self._density(model_state)[1], self._count
        return Lines(jnp.zeros((count, len(x) - count), x.dtype), jnp.zeros(count, x.dtype))

    def _density(self, model_state: Any) -> tuple[LogDensity, jax.Array, Callable]:
        """The model as a function of effects and partners, their vector, and its unpacking."""
        latent, _, scale = self.model.extract_position(self._names, model_state).values()
        partners = self.model.extract_position(self._partners, model_state)
        x, unpack = ravel_pytree((effect_of(latent, scale), partners))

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
        position = {self._names[0]: latent_of(effects, scale), **partners}
        model_state = self.model.update_state(position, model_state)
        return super().transition(keys[1], lines, model_state, epoch)

    def _draw(self, prng_key: jax.Array, model_state: Any) -> Any:
        latent, rate, scale = self.model.extract_position(self._names, model_state).values()
        included, keys, drawn = effect_of(latent, scale) != 0, jax.random.split(prng_key), {}
        if self._beta is not None:
            count, (a, b) = included.sum(), self._beta
            new = jax.random.beta(keys[0], a + count, b + included.size - count, dtype=rate.dtype)
            rate = drawn[self._names[1]] = jnp.clip(new, 1e-6, 1 - 1e-6)
        inside = Latent(rate, spike_of(rate), scale).inside(latent.shape, keys[1])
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
    rate_var = lsl.Var.new_value(mean, name=f"{name}_rate")
    if beta is not None:
        rate_var = lsl.Var.new_param(mean, lsl.Dist(tfd.Beta, *beta), name=f"{name}_rate")
    scale_var = lsl.Var.new_value(sd, name=f"{name}_scale")
    prior = lsl.Dist(Latent, rate_var, lsl.Calc(spike_of, rate_var), scale_var)
    latent = lsl.Var.new_param(np.zeros(shape), prior, name=f"{name}_latent")
    included = lsl.Var.new_calc(
        is_included, lsl.Calc(effect_of, latent, scale_var), name=f"{name}_included"
    )
    probe = lsl.Value(jnp.zeros_like(latent.value), _name=f"{name}_probe")
    effect = lsl.Var.new_calc(select, latent, scale_var, included, probe=probe, name=name)
    effect.bijected_var = latent
    effect.info |= {"inclusion_rate": mean, "latent_of": partial(latent_of, scale=sd)}
    options, group = {"effect": effect, "beta": beta}, f"_dfd_selection:{name}"
    spec = included.inference = gs.MCMCSpec(SelectionKernel, options, group, order=100)
    if beta is not None:
        rate_var.inference = spec
    return effect
