"""Weighted sums of a table's losses, and of the terms that estimation adds to them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._core.losses import LogisticLoss, Loss, softplus
from .._core.spaces import Moves


class Weights(NamedTuple):
    """What to add up. Each is a number, an array over units or over log-ratios, or left out."""

    own: Any = None
    """On each unit's loss."""
    convex: Any = None
    """On each unit's convex loss: the logistic one for a DFD, otherwise its own."""
    smoothing: Any = None
    """On a pseudo-observation at each end of each move."""
    gram: Any = None
    """On the squared change in each log-ratio. It has curvature, but no value or slope."""


def weighted_sum(
    loss: Loss, weights: Weights, moves: Moves, ratios: jax.Array, count_terms: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """The sum, and the weighted losses by block and unit. A bounded loss has no `convex` weight."""
    terms, smoothing = jnp.zeros(ratios.shape[1:]), jnp.zeros(())
    if weights.convex is not None:
        terms += weights.convex * LogisticLoss().terms(ratios, moves)
    if weights.own is not None:
        # A loss that has no weight must not overflow into the sum.
        weighed = ratios if loss.bounded else jnp.where(weights.own != 0, ratios, 0)
        terms += weights.own * (loss.terms(weighed, moves) if count_terms is None else count_terms)
    if weights.smoothing is not None:
        smoothing = jnp.sum(weights.smoothing * (2 * softplus(ratios) - ratios))
    return terms.sum() + smoothing, terms
