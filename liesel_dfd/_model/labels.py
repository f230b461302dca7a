"""Names for the entries of parameters, from the columns and levels of the data."""

import itertools
from collections.abc import Iterable

import numpy as np

from .._core.grouped import BY_GROUP
from .._core.spaces import Labels
from .._data.levels import shown_labels
from .differences import Difference, differences_in
from .graph import upstream
from .nodes import LossNode


def site_labels(node: LossNode) -> Labels:
    """The names of a node's sites, or their numbers if they have none."""
    sites = node.observations.codes.shape[1]
    if node.labels is not None and len(node.labels.names) == sites:
        return shown_labels(node.labels, node.energy.space)
    return Labels.numbered(sites)


def variable_labels(nodes: Iterable[LossNode]) -> dict[str, list[list[str]]]:
    """By variable name, a label for each position along each axis.

    A variable's own ``info["labels"]`` comes first. Otherwise an input is labelled by its
    energy, and passes that on to the variables of the same shape from which it is calculated.
    """
    labels: dict[str, list[list[str]]] = {}
    for node in nodes:
        per_row = node.own_layout().per_row
        for name, source in node.energy_inputs.items():
            shape = np.shape(source.value)[name in per_row :]
            axes = node.energy.input_labels(name, shape, site_labels(node))
            for var in {above.var for above in upstream([source]) if above.var}:
                if "labels" in var.info:
                    labels[var.name] = [list(map(str, axis)) for axis in var.info["labels"]]
                elif (
                    axes
                    and np.shape(var.value) == shape
                    and (var is source.var or name not in per_row)
                ):
                    labels.setdefault(var.name, axes)
        for name, part in differences_in(node.energy_inputs).items():
            axes = group_axes(node, name, part)
            for var in {n.var for n in upstream([part.departures, part.shared]) if n.var}:
                for own in (axes, axes[1:]):
                    if own and np.shape(var.value) == tuple(map(len, own)):
                        labels.setdefault(var.name, own)
    return labels


def group_axes(node: LossNode, name: str, part: Difference) -> list[list[str]]:
    """Labels for the groups, and then for each axis of an input's difference."""
    return node.energy.input_labels(name + BY_GROUP, part.informed.value.shape, site_labels(node))


def entry_labels(shape: tuple[int, ...], axes: list[list[str]] | None) -> list[str]:
    """One label for each entry of an array, in the order of `numpy.ravel`."""
    if axes is None or tuple(map(len, axes)) != tuple(shape):
        axes = [list(map(str, range(size))) for size in shape]
    return [", ".join(entry) for entry in itertools.product(*axes)]
