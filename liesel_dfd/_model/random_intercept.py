"""A normal effect for each group of rows. Saved models name `_by_row`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd
import tensorflow_probability.substrates.jax.distributions as tfd

from .._data.spelling import text_of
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
    column = _column(labels)
    column = pd.Categorical(_complete(pd.Series(align(column, "group labels"))))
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
    groups.info |= {"groups": levels, "effects": effects}
    parts = [effects, groups] if offset is None else [effects, groups, offset]
    return lsl.Var.new_calc(_by_row, *parts, name=f"{prefix}row_effects")


def _column(labels: Any) -> Any:
    """One label for each row. Only a pandas object keeps row labels of its own."""
    if isinstance(labels, pd.DataFrame) and labels.shape[1] == 1:
        return labels.iloc[:, 0]
    if isinstance(labels, list | tuple | range):
        # NumPy would turn a mix of numbers and words into words, and tuples into a matrix.
        return np.fromiter(labels, object, len(labels))
    if isinstance(labels, Mapping) or np.ndim(labels) != 1:
        raise ValueError(
            "`random_intercept` must hold one group label for each row, such as frame['subject'], "
            f"but got a {type(labels).__name__} of shape {np.shape(labels)}."
        )
    return labels if isinstance(labels, pd.Series | pd.Categorical) else np.asarray(labels)


def _complete(column: pd.Series) -> pd.Series:
    if (missing := column.isna().to_numpy()).any():
        raise ValueError(
            f"`random_intercept` has no label in {missing.sum()} of {len(column)} rows, first in "
            f"row {missing.argmax()}. Give them a group, or drop them here and in the data."
        )
    spellings = {label: text_of(label) for label in column.unique() if isinstance(label, str)}
    if any(label != text for label, text in spellings.items()):
        return column.astype(object).map(lambda label: spellings.get(label, label))
    return column


def group_codes(groups: lsl.Var, labels: Any) -> np.ndarray:
    """The codes of new labels. Groups that the model has not seen are numbered on from its own."""
    known, column = groups.info["groups"], _complete(pd.Series(_column(labels)))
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
