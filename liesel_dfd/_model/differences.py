"""How `by` enters a graph: shared inputs and their differences. Saved models name these."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._core.grouped import BY, BY_GROUP, aligned, for_each_row
from .._families.base import Prior
from .graph import upstream
from .parameters import Parameters
from .supports import range_of

type Scale = Literal["identity", "log", "logit"]

DIFFERENCE = "_difference"
_RANGES: dict[Scale, tuple[float, float]] = {"log": (0.0, np.inf), "logit": (0.0, 1.0)}


@dataclass(frozen=True)
class Departures:
    """From a difference to how far each group lies from the mean of the groups.

    Two groups have one difference, the second less the first. More have one entry each, so that
    a prior treats them alike. A group that says nothing of an entry is put at the others' mean.
    """

    input: str
    scale: Scale
    paired: bool

    def __call__(self, difference: Any, informed: Any) -> Any:
        each = jnp.stack([-difference / 2, difference / 2]) if self.paired else difference
        mean = jnp.where(informed, each, 0).sum(0) / jnp.maximum(informed.sum(0), 1)
        return jnp.where(informed, each - mean, 0)


@dataclass(frozen=True)
class _Moved:
    """A positive input or a probability in each group, or in each row's."""

    scale: Scale

    def __call__(self, shared: Any, departures: Any, groups: Any = None) -> Any:
        axes = jnp.ndim(shared)
        own = (
            aligned(departures, axes) if groups is None else for_each_row(departures, groups, axes)
        )
        moved = shared * jnp.exp(own)
        return moved if self.scale == "log" else moved / (1 - shared + moved)


class Groups(NamedTuple):
    """A `by` that has been read."""

    labels: pd.Series
    scales: dict[str, Scale]
    """The scales of differences, where a family knows them."""


class Difference(NamedTuple):
    """The nodes through which one input differs between groups."""

    shared: lsl.Node
    effect: lsl.Node
    """What has the prior."""
    departures: lsl.Node
    informed: Any
    scale: Scale


def differences_in(inputs: dict[str, lsl.Node]) -> dict[str, Difference]:
    """By input name, read off the graph above a node's inputs."""
    above, found = [n for n in upstream(inputs.values()) if isinstance(n, lsl.Calc)], {}
    moved = {_source(n.inputs[1]): n.inputs[0] for n in above if isinstance(n.function, _Moved)}
    for node in above:
        if isinstance(rule := node.function, Departures):
            shared = moved[node] if node in moved else inputs[rule.input]
            effect, informed = node.inputs
            found[rule.input] = Difference(shared, effect, node, informed, rule.scale)
    return dict(sorted(found.items()))


def shared_inputs(inputs: dict[str, lsl.Node]) -> dict[str, lsl.Node]:
    """A node's inputs, with what the groups share under the name of each that differs."""
    return inputs | {name: part.shared for name, part in differences_in(inputs).items()}


def _source(node: lsl.Node) -> lsl.Node:
    return node if node.var is None else node.var.value_node


def grouped_inputs(
    inputs: dict[str, Any], given: Groups, per_row: Collection[str]
) -> dict[str, Any]:
    """The inputs of a `Grouped` energy, from those of a user, some of which are differences."""
    groups, scales = given
    names = tuple(groups.cat.categories)
    keys = [key for key in inputs if inputs.get(key + DIFFERENCE) is not None]
    if not keys:
        raise ValueError(
            f"With `by`, some input must differ between the groups. Give one of {list(inputs)} a "
            f"prior or a variable under its name and {DIFFERENCE!r}."
        )
    by = lsl.Var.new_obs(groups.cat.codes.to_numpy(np.int32))
    by.info |= {BY: names, "column": groups.name}
    made = {k: v for k, v in inputs.items() if not _is_difference(k, inputs)} | {BY: by}
    for key in keys:
        shared, scale = inputs[key], scales.get(key) or _scale_of(inputs[key])
        shape = np.shape(getattr(shared, "value", shared))
        own = shape[key in per_row :]
        effect = _effect(key, shared, inputs[key + DIFFERENCE], own, len(names))
        entry = _entry_shape(key, np.shape(getattr(effect, "value", effect)), shape, len(names))
        informed = lsl.Value(np.ones((len(names), *entry), bool))
        rule = Departures(key, scale, len(names) == 2)
        departures: Any = lsl.Calc(rule, effect, informed)
        departures = departures if rule.paired else lsl.Var(departures)
        if scale == "identity":
            made[key + BY_GROUP] = departures
        elif key in per_row or (len(shape) > len(entry) and shape[0] == len(groups)):
            made[key] = lsl.Calc(_Moved(scale), shared, departures, by)
        else:
            each = made[key + BY_GROUP] = lsl.Var(
                lsl.Calc(_Moved(scale), made.pop(key), departures)
            )
            # Calibration works on these: a ratio means nothing where the shared part is zero.
            each.info["range"] = _RANGES[scale]
    return made


def _is_difference(name: str, inputs: Collection[str]) -> bool:
    return name.endswith(DIFFERENCE) and name.removesuffix(DIFFERENCE) in inputs


def _scale_of(shared: Any) -> Scale:
    """The scale on which a difference cannot carry a variable out of its prior's support."""
    if not isinstance(shared, lsl.Var) or not (shared.strong or shared.has_bijected_var):
        return "identity"
    low, high = range_of(shared, shared.value)
    fitting = (
        k for k, ends in _RANGES.items() if np.allclose(low, ends[0]) and np.allclose(high, ends[1])
    )
    return next(fitting, "identity")


def _effect(key: str, shared: Any, given: Any, shape: tuple[int, ...], count: int) -> Any:
    """The variable of a difference that was given as a prior."""
    if not (isinstance(given, lsl.Var | lsl.Node) or callable(given)):
        return np.asarray(given, float)
    name = (getattr(shared, "name", "") or key) + DIFFERENCE
    return Parameters("", {name: given}, {}).make(name, for_groups(Prior(shape, 1.0), count))


def for_groups(prior: Prior, count: int) -> Prior:
    """The default prior of a difference: any two groups differ by the scale of `prior`."""
    if count == 2:
        return Prior(prior.shape, prior.scale, blocks=prior.blocks)
    # Selected one by one, the groups' entries could trade places, and chains would not mix.
    together = np.arange(np.prod(prior.shape, dtype=int)).reshape(prior.shape)
    blocks = together if prior.blocks is None else prior.blocks
    return Prior((count, *prior.shape), np.asarray(prior.scale) / np.sqrt(2), blocks=blocks)


def _entry_shape(
    key: str, given: tuple[int, ...], shared: tuple[int, ...], count: int
) -> tuple[int, ...]:
    entry = given[count > 2 :]
    fits = all(
        1 in sizes or len(set(sizes)) == 1 for sizes in zip(entry[::-1], shared[::-1], strict=False)
    )
    if not fits or (count > 2 and given[:1] != (count,)):
        wanted = "that shape" if count == 2 else f"a first axis of {count} groups before that shape"
        raise ValueError(
            f"`{key}{DIFFERENCE}` has shape {given}, but `{key}` has {shared}. Give it {wanted}, "
            "without any axis of rows."
        )
    return entry


def name_parts(inputs: dict[str, lsl.Node], prefix: str) -> None:
    """Name the variables that `grouped_inputs` made, once their observed variable is known."""
    parts = {f"{key}_departure": part.departures for key, part in differences_in(inputs).items()}
    parts |= {key: node for key, node in inputs.items() if key == BY or key.endswith(BY_GROUP)}
    for name, node in parts.items():
        if node.var is not None and not node.var.name:
            node.var.name = prefix + name
