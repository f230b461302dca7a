"""A normal effect for each group of rows. Saved models name `_by_row`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd
import tensorflow_probability.substrates.jax.distributions as tfd

from .._data.rows import group_labels
from .._families.base import Prior
from .graph import distribution_at, upstream
from .parameters import Parameters

_SD_PRIOR = Prior((), 2.5, positive=True, start=0.5)


def _by_row(effects: Any, groups: Any, offset: Any = 0.0) -> Any:
    return jnp.take(effects, groups) + offset


def random_intercept(
    labels: Any, offset: lsl.Var | None, align: Callable[[Any, str], Any], parameters: Parameters
) -> lsl.Var:
    """The effect of each row's group, plus the offset."""
    column = pd.Categorical(group_labels(labels, "random_intercept", align))
    column = column.remove_unused_categories()
    levels, prefix = column.categories, parameters.prefix
    if len(levels) < 2:
        raise ValueError(
            f"`random_intercept` needs two groups or more, but all rows have {levels[0]!r}."
        )
    names = list(map(str, levels))
    sd = parameters.make("group_sd", _SD_PRIOR)
    if not isinstance(sd, lsl.Var) and not (np.shape(sd) == () and sd is not None and sd > 0):
        raise ValueError(
            f"`group_sd` must be a positive number, a prior or a variable; got {sd!r}."
        )
    prior = lsl.Dist(tfd.Normal, loc=np.zeros(len(levels)), scale=sd)
    effects = lsl.Var.new_param(np.zeros(len(levels)), prior, name=f"{prefix}group_effects")
    effects.info["labels"] = [names if len(set(names)) == len(names) else list(map(repr, levels))]
    groups = lsl.Var.new_obs(column.codes.astype(np.int32), name=f"{prefix}random_intercept")
    groups.info |= {"groups": levels, "effects": effects, "column": getattr(labels, "name", None)}
    parts = [effects, groups] if offset is None else [effects, groups, offset]
    return lsl.Var.new_calc(_by_row, *parts, name=f"{prefix}row_effects")


def group_codes(groups: lsl.Var, labels: Any) -> np.ndarray:
    """The codes of new labels. Groups that the model has not seen are numbered on from its own."""
    known, column = groups.info["groups"], group_labels(labels, "random_intercept")
    place = {label: code for code, label in enumerate(known)}
    return np.array([place.setdefault(label, len(place)) for label in column], np.int32)


def with_new_groups(
    groups: lsl.Var, codes: np.ndarray, samples: Mapping[str, Any], count: int, key: jax.Array
) -> dict[str, np.ndarray]:
    """`count` evenly spaced draws of the effects, each with fresh ones for the unseen groups."""
    effects = groups.info["effects"]
    prior, draws = effects.dist_node, {}
    assert prior is not None
    for var in filter(None, [effects, *(node.var for node in upstream([prior.kwinputs["scale"]]))]):
        if var.name in samples:
            flat = np.reshape(samples[var.name], (-1, *np.shape(var.value)))
            draws[var.name] = flat[np.arange(count) * len(flat) // count]
    sd = jax.vmap(lambda one: distribution_at(prior, one).scale, axis_size=count)(draws)
    size = len(groups.info["groups"])
    fresh = sd[:, None] * jax.random.normal(key, (count, max(codes.max() + 1 - size, 0)))
    known = np.broadcast_to(draws.get(effects.name, effects.value), (count, size))
    return {effects.name: np.hstack([known, fresh])}
