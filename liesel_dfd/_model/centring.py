"""Keeps the changes in a large loss accurate in float32, which is all that MCMC reads of it.

Each unit's loss at a centre is taken off before the sum. If the sum is still rough, because
heavy weights or cancellation magnify the rounding of single terms, it is worked out in
float64. The result goes into a sampler's state only, so `model.log_prob` keeps its meaning.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from .._core.summed_loss import SummedLoss
from .._jax.arrays import float_type, unflatten
from .._jax.precision import rounding_error, widened
from .._jax.program import compiled
from .nodes import LossNode

# Noise of this sd in a log-density lowers an acceptance rate by about 4%.
TOLERABLE_NOISE = 0.07


def centred(node: LossNode, total: SummedLoss, centre: Mapping[str, Any]) -> SummedLoss:
    """The node's summed loss less a constant, and smooth near the position `centre`."""
    shapes = {name: value.shape for name, value in centre.items() if value.dtype.kind == "f"}
    x = np.concatenate([np.zeros(0), *(centre[k].ravel() for k in shapes)], dtype=float_type())

    def unit_losses(x: jax.Array) -> Any:
        inputs = node.loss_inputs({**centre, **unflatten(x, shapes)})
        return total.unit_losses(inputs)[0], inputs

    at = compiled(unit_losses, x)
    losses, inputs = jax.device_get(at(x))
    total = replace(total, offset=_finite(losses))
    weight = float(node.temperature) * np.asarray(total.weight, float)
    noise = rounding_error(lambda x: weight @ (np.asarray(at(x)[0]) - total.offset), x)
    if noise < TOLERABLE_NOISE or x.dtype == np.float64:
        return total
    with jax.enable_x64():
        inputs = widened(inputs)
        wide = node.total(node.observations, inputs)
        losses = compiled(wide.unit_losses, inputs)(inputs)[0]
    return replace(total, wide=replace(wide, offset=_finite(losses)))


def _finite(losses: Any) -> np.ndarray:
    return np.nan_to_num(np.asarray(losses), posinf=0, neginf=0)


def with_total(state: Any, plain: SummedLoss, total: SummedLoss) -> Any:
    """The state of a data node, with `total` in place of `plain` if it holds that."""
    derived = {key: total if item is plain else item for key, item in state.value.derived.items()}
    return state._replace(value=replace(state.value, derived=derived))
