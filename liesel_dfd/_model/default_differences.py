"""The differences that `response` makes under `by`, and their default priors."""

import math
from functools import partial
from typing import Any

import liesel.model as lsl
import numpy as np
import pandas as pd
import tensorflow_probability.substrates.jax.distributions as tfd

from .._core.grouped import BY
from .._data.design import check_independent
from .._families.base import Prior
from .._families.network import Network
from .differences import DIFFERENCE, Groups, Scale, for_groups
from .graph import upstream
from .regression import Predictors
from .spike import spike_and_slab

# The prior sd of a log ratio or log odds ratio between two groups: a factor of 20 is unusual.
_RATIO_SCALE = 1.5


def with_differences(
    predictors: Predictors,
    values: dict[str, Any],
    asked: dict[str, Any],
    defaults: dict[str, Prior],
    groups: pd.Series,
) -> dict[str, Any]:
    """What a node needs beside the shared `values`. `asked` holds the user's own differences."""
    family, parameters, count = predictors.family, predictors.parameters, groups.nunique()
    if absent := [key for key, prior in asked.items() if key not in values and prior is not None]:
        raise ValueError(
            f"`{absent[0]}{DIFFERENCE}` needs `{absent[0]}`, but the inputs are {[*values]}."
        )
    members = np.eye(count)[groups.cat.codes]
    names = [f"by[{name}]" for name in groups.cat.categories]
    predictors.align.check_not_circular(members[:, 1:], names[1:])
    made: dict[str, Any] = {}
    scales = {key: _scale_of(prior) for key, prior in defaults.items()}
    for key, value in values.items():
        estimated = _is_estimated(value) and key in defaults
        given = asked.get(key, ... if estimated else None)
        if given is None or (key in defaults and 0 in defaults[key].shape):
            continue
        if key in predictors.designs:
            x, columns = predictors.designs[key]
            check_independent(np.column_stack([members[:, 1:], x]), (*names[1:], *columns))
        shape = np.shape(getattr(value, "value", value))
        if isinstance(family, Network) and key == family.coupling_name and len(shape) == 2:
            made[key] = lsl.Calc(partial(family.weights, sites=shape[0]), value)
        prior = defaults.get(key, Prior(shape, 1.0))
        if estimated and math.prod(shape) < math.prod(prior.shape):
            prior = Prior(shape, np.max(prior.scale))
        if scales.get(key, "identity") != "identity":
            prior = prior._replace(scale=_RATIO_SCALE)
        if given is ... and "inclusion_rate" in getattr(value, "info", ()):
            # Under a normal difference, no edge would be absent from any group.
            given = spike_and_slab
        parameters.given[key + DIFFERENCE] = given
        made[key + DIFFERENCE] = parameters.make(key + DIFFERENCE, for_groups(prior, count))
    return made | {BY: Groups(groups, scales)}


def _is_estimated(value: Any) -> bool:
    node = value.value_node if isinstance(value, lsl.Var) else value
    return isinstance(node, lsl.Node) and any(n.var and n.var.parameter for n in upstream([node]))


def _scale_of(prior: Prior) -> Scale:
    if prior.distribution[:1] == (tfd.Beta,):
        return "logit"
    return "log" if prior.positive else "identity"
