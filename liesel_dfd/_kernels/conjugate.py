"""Gibbs kernels that draw from a conjugate full conditional."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd
from liesel.goose.types import ModelInterface, ModelState

from .._model.graph import distribution_at
from .conjugacy import Conjugacy, Terms, pair_of
from .gibbs import CheckedGibbsKernel, check_attachable


class ConjugateGibbsKernel(CheckedGibbsKernel):
    """Draws ``var`` from its full conditional in the model that it now belongs to."""

    def __init__(self, position_keys: Sequence[str], var: lsl.Var, identifier: str = "") -> None:
        if list(position_keys) != [var.name] or var.weak or var.model is None:
            raise ValueError(
                f"The conjugate spec of {var.name!r} cannot sample {list(position_keys)}: the spec "
                "was moved or the variable changed. Remove it and call attach_conjugate_gibbs."
            )
        super().__init__(position_keys, partial(_draw, Conjugacy(var, var.model)), identifier)


def attach_conjugate_gibbs(var: lsl.Var, *, order: int = 99) -> None:
    """
    Sample a variable x from its exact full conditional, derived from the model graph.

    ================  ===========================  =====================================
    Prior             Children                     x enters only through
    ================  ===========================  =====================================
    ``InverseGamma``  ``Normal``                   ``scale = c * sqrt(x)``
    ``Gamma``         ``Normal``                   ``scale = c / sqrt(x)``
    ``Normal``        ``Normal``                   ``loc = A @ x + b``, or any affine map
    ``Beta``          ``Bernoulli``, ``Binomial``  ``probs = x``
    ================  ===========================  =====================================

    Children may be data or parameters, and x may be an array that is broadcast or indexed on the
    way. The hyperparameters, ``c``, ``A`` and ``b`` may depend on other parameters.

    Parameters
    ----------
    var
        The variable, before or after the model is built, and before :func:`attach_nuts`.
    order
        Kernels run by ascending ``order`` within an iteration.

    Raises
    ------
    ValueError
        If the graph does not match the table. The children are checked now if the model exists,
        and in any case when the kernel is built.

    Examples
    --------
    >>> variance = lsl.Var.new_param(1.0, lsl.Dist(tfd.InverseGamma, 2.0, 1.0), name="variance")
    >>> scale = lsl.Var.new_calc(jnp.sqrt, variance, name="scale")
    >>> y = lsl.Var.new_obs(jnp.array([0.3, -1.2]), lsl.Dist(tfd.Normal, 0.0, scale), name="y")
    >>> model = lsl.Model([y])
    >>> dfd.attach_conjugate_gibbs(variance)
    >>> gs.LieselMCMC(model).get_kernel_list()
    [ConjugateGibbsKernel(['variance'], identifier='')]
    """
    check_attachable(var, order, "attach_conjugate_gibbs")
    pair = pair_of(var)
    if var.model is not None:
        Conjugacy(var, var.model)
    var.inference = gs.MCMCSpec(
        ConjugateGibbsKernel,
        {"var": var},
        # Single precision takes on the variable's dtype, whichever the model gives it.
        jitter_dist=tfd.Uniform(*np.float32(pair.jitter)),
        jitter_method="additive" if pair.parameter == "loc" else "multiplicative",
        order=order,
    )


def _draw(proof: Conjugacy, key: jax.Array, state: ModelState, model: ModelInterface) -> Terms:
    """Draw from the full conditional, given everything else in the state."""
    stored = model.extract_position(list(proof.stored), state)
    x = jnp.asarray(stored[proof.var.name])
    prior = distribution_at(proof.prior, stored)

    def terms_at(flat: jax.Array) -> Terms:
        children = [proof.child_terms(c, stored, flat.reshape(x.shape)) for c in proof.children]
        keys = ("value", "loc", "scale", "probs", "total_count")
        # A Bernoulli child has a total count of 1. Other absent terms are never used.
        columns = [[c.get(key, jnp.ones_like(c["value"])) for c in children] for key in keys]
        return {
            key: jnp.concatenate([flat[:0], *(part.ravel() for part in column)])
            for key, column in zip(keys, columns, strict=True)
        }

    if proof.separable:
        return {proof.var.name: _draw_elementwise(key, prior, terms_at, x, proof.pair.parameter)}
    return {proof.var.name: _draw_coefficients(key, prior, terms_at, x)}


def _draw_elementwise(
    prng_key: jax.Array, prior: Any, terms_at: Callable[..., Terms], x: jax.Array, parameter: str
) -> jax.Array:
    """Draw an x whose elements are conditionally independent."""
    ones = jnp.ones(x.size, x.dtype)
    terms, derivative = jax.linearize(terms_at, x.ravel() if parameter == "loc" else ones)
    slope = derivative(ones)[parameter]
    used = slope != 0

    # The element of x behind each observation, found ten bits at a time to be exact in float32.
    # Reverse mode would lose the observations whose out-of-range index the model clamps.
    owner = jnp.zeros(slope.shape, int)
    for shift in range(0, (x.size - 1).bit_length(), 10):
        digits = ((jnp.arange(x.size) >> shift) % 1024).astype(x.dtype)
        ratio = derivative(digits)[parameter] / jnp.where(used, slope, 1)
        owner += jnp.round(ratio).astype(int) << shift

    def total(values: Any) -> jax.Array:
        values = jnp.where(used, values, 0).astype(x.dtype)
        # A plain sum rounds far less than a segment sum.
        sums = values.sum() if x.size == 1 else jax.ops.segment_sum(values, owner, x.size)
        return sums.reshape(x.shape)

    if parameter == "probs":
        successes = prior.concentration1 + total(terms["value"])
        failures = prior.concentration0 + total(terms["total_count"] - terms["value"])
        limits = jnp.finfo(x.dtype)
        # A draw that rounds to 0 or 1 would leave the support.
        drawn = jax.random.beta(prng_key, successes, failures, dtype=x.dtype)
        return jnp.clip(drawn, limits.tiny, 1 - limits.epsneg)

    residual = (terms["value"] - terms["loc"]) / terms["scale"]
    if parameter == "loc":
        weight = slope / terms["scale"]
        precision = prior.scale**-2 + total(weight**2)
        score = (prior.loc - x) / prior.scale**2 + total(weight * residual)
        noise = jax.random.normal(prng_key, x.shape, x.dtype)
        return x + score / precision + noise / jnp.sqrt(precision)

    gamma = jax.random.gamma(prng_key, prior.concentration + total(0.5), dtype=x.dtype)
    if type(prior) is tfd.InverseGamma:
        return (prior.scale + total(residual**2) / 2) / gamma
    rate = jnp.exp(prior.log_rate) if prior.rate is None else prior.rate
    return gamma / (rate + total(residual**2) / 2)


def _draw_coefficients(
    prng_key: jax.Array, prior: Any, terms_at: Callable[..., Terms], x: jax.Array
) -> jax.Array:
    """Draw a normal x whose elements share observations, as in a regression."""
    terms = terms_at(x.ravel())
    design = jax.jacfwd(lambda flat: terms_at(flat)["loc"])(x.ravel())
    data_rows = jnp.column_stack([design, terms["value"] - terms["loc"]]) / terms["scale"][:, None]
    prior_scale = jnp.broadcast_to(prior.scale, x.shape).reshape(-1, 1)
    prior_rows = jnp.column_stack([jnp.eye(x.size), (prior.loc - x).ravel()]) / prior_scale
    # Least squares by QR: the normal equations would square the condition number.
    factor = jnp.linalg.qr(jnp.vstack([data_rows, prior_rows]), mode="r")[: x.size]
    noise = jax.random.normal(prng_key, (x.size,), x.dtype)
    step = jax.scipy.linalg.solve_triangular(factor[:, :-1], factor[:, -1] + noise)
    return x + step.reshape(x.shape)
