"""The loss of each observation."""

from collections.abc import Mapping
from typing import Any

import jax
import liesel.model as lsl
import numpy as np

from .._jax.program import compiled
from .._model.nodes import loss_node_of
from .draws import flat_draws, takes_fit


@takes_fit
def pointwise_loss(
    target: lsl.Var | lsl.Model, samples: Mapping[str, Any] | Any = None
) -> np.ndarray:
    """The loss of each row, without temperature or calibration. It is no log-likelihood.

    Parameters
    ----------
    target
        A variable with a loss node, or a model that has one.
    samples
        Sampling results, or values by variable name with any leading axes. By default, the
        model's current values.

    Returns
    -------
    Shape ``(*leading axes, rows)``. It is not weighted, and is NaN for an incomplete row.

    Examples
    --------
    >>> y = dfd.response(dfd.Ising(), [[0, 1], [1, 1]], loss=dfd.DFD)
    >>> dfd.pointwise_loss(lsl.Model([y]), {"field": np.zeros(2)})
    array([-2., -2.], dtype=float32)
    """
    node = loss_node_of(target)
    draws, leading = flat_draws(node, samples)
    table = node.table()

    def losses(draws: dict[str, jax.Array]) -> jax.Array:
        if not draws:
            return table.losses(node.input_values())[None]
        return jax.lax.map(lambda position: table.losses(node.input_values(position)), draws)

    units = np.asarray(compiled(losses, draws)(draws))
    by_row = table.by_observation(units.T).T.astype(units.dtype)
    if (gaps := node.observations.gaps) is not None:
        by_row[:, gaps.any(1)] = np.nan
    return by_row.reshape(*leading, -1)
