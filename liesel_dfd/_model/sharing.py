"""Responses that share a parameter by site must mean the same sites by it."""

from typing import Any

import liesel.model as lsl
import numpy as np

from .._data.observations import check_same_coding
from .graph import key_of, upstream


def check_shared_columns(node: Any) -> None:
    """Refuse a loss node that shares parameters with one whose columns are in another order."""
    others = node.model.nodes.values() if node.model is not None and node.labels else ()
    for other in others:
        labelled = other is not node and getattr(other, "labels", None) is not None
        if labelled and hasattr(other, "energy_inputs") and _vectors(node) & _vectors(other):
            ours = f"{key_of(node)!r}, which shares parameters with {key_of(other)!r},"
            check_same_coding(node.labels, other.labels, ours, repr(key_of(other)))


def _vectors(node: Any) -> set[lsl.Var]:
    above = upstream(node.energy_inputs.values())
    return {n.var for n in above if n.var and n.var.parameter and np.size(n.var.value) > 1}
