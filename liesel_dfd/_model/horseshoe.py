"""The regularised horseshoe prior."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd

from .prior_options import positive_option, shape_option


def _shrunk(z: Any, local: Any, overall: Any, slab: Any) -> Any:
    return z * local * overall / jnp.sqrt(1 + (local * overall / slab) ** 2)


vars(_shrunk)["parts"] = 0, 1  # The arguments that tables hide.


def horseshoe(
    shape: int | Sequence[int], *, name: str, scale: float = 0.1, slab: float = 2.0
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
        Of the half-Cauchy prior on the overall size of effects.
    slab
        The standard deviation of the effects that escape shrinkage.

    Examples
    --------
    >>> sorted(lsl.Model([dfd.horseshoe(3, name="beta")]).parameters)
    ['beta_global', 'beta_local', 'beta_z']
    """
    shape = shape_option(shape)
    scale, slab = (float(positive_option(v, k, ())) for k, v in (("scale", scale), ("slab", slab)))
    z = lsl.Var.new_param(np.zeros(shape), lsl.Dist(tfd.Normal, 0.0, 1.0), name=f"{name}_z")
    local = lsl.Var.new_param(
        np.ones(shape), lsl.Dist(tfd.HalfCauchy, 0.0, 1.0), name=f"{name}_local"
    )
    overall = lsl.Var.new_param(scale, lsl.Dist(tfd.HalfCauchy, 0.0, scale), name=f"{name}_global")
    return lsl.Var.new_calc(_shrunk, z, local, overall, slab, name=name)
