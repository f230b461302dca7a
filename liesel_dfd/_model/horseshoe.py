"""The regularised horseshoe prior."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd

from .._families.base import Prior
from .prior_options import positive_option, shape_option


def _shrunk(z: Any, local: Any, overall: Any, slab: Any, unit: Any = 1.0) -> Any:
    sd = local * overall * unit
    return z * sd / jnp.sqrt(1 + (sd / slab) ** 2)


vars(_shrunk)["parts"] = 0, 1  # The arguments that tables hide.


def horseshoe(
    shape: int | Sequence[int], *, name: str, scale: float | None = None, slab: float | None = None
) -> lsl.Var:
    """Effects under the regularised horseshoe of Piironen and Vehtari (2017).

    It is the continuous alternative to `spike_and_slab`: small effects shrink to nearly zero,
    and there are no inclusion probabilities. `attach_nuts` samples all its parts, and
    `summary` and `edges` calculate the effects from them.

    Parameters
    ----------
    shape, name
        Of the variable. `response` fills them in: ``coupling=dfd.horseshoe``.
    scale
        Of the half-Cauchy prior on the overall size of effects. By default 0.1 units. In
        `response` a unit is the standard deviation of the default prior that the horseshoe
        replaces, and elsewhere 1.
    slab
        The standard deviation of the effects that escape shrinkage. By default 2 units.

    Examples
    --------
    >>> sorted(lsl.Model([dfd.horseshoe(3, name="beta")]).parameters)
    ['beta_global', 'beta_local', 'beta_z']
    """
    shape = shape_option(shape)
    width = float(positive_option(0.1 if scale is None else scale, "scale", ()))
    widest = float(positive_option(2.0 if slab is None else slab, "slab", ()))
    z = lsl.Var.new_param(np.zeros(shape), lsl.Dist(tfd.Normal, 0.0, 1.0), name=f"{name}_z")
    local = lsl.Var.new_param(
        np.ones(shape), lsl.Dist(tfd.HalfCauchy, 0.0, 1.0), name=f"{name}_local"
    )
    overall = lsl.Var.new_param(width, lsl.Dist(tfd.HalfCauchy, 0.0, width), name=f"{name}_global")
    cap, unit = lsl.Value(widest, _name=f"{name}_slab"), lsl.Value(1.0, _name=f"{name}_unit")
    effect = lsl.Var.new_calc(_shrunk, z, local, overall, cap, unit, name=name)
    scaled = [node for node, given in ((cap, slab), (unit, scale)) if given is None]
    effect.info["follow"] = partial(_follow, scaled, z)
    return effect


def _follow(scaled: list[lsl.Value], z: lsl.Var, default: Prior) -> None:
    for node in scaled:
        node.value = node.value * np.asarray(default.scale, float)
    if default.positive:
        z.dist_node, z.value = lsl.Dist(tfd.HalfNormal, 1.0), z.value + 0.1
