"""What ties draws to the model that they came from.

A signature holds plain values only, so saved results keep their meaning. It ignores kernels and
the names of unnamed nodes, so it also fits the same model when that is built again.
"""

from collections.abc import Callable, Iterable, Mapping
from hashlib import blake2b
from typing import Any

import jax
import liesel.model as lsl
import numpy as np

from .graph import fixed_sources, key_of
from .nodes import LossNode, loss_nodes


def signature_of(model: lsl.Model, position: Mapping[str, Any]) -> dict[str, Any]:
    """The model's data, labels and constants, and each of its log-densities at one position."""
    losses = loss_nodes(model)
    settable = {key_of(n): n for n in model.nodes.values() if isinstance(n, lsl.Value)}
    moving = {
        key: np.asarray(value, jax.typeof(settable[key].value).dtype)
        for key, value in position.items()
        if key in settable
    }
    state = model.update_state(moving)
    wholes = [name for name, var in model.vars.items() if var.has_bijected_var]
    dists = [node for node in model.nodes.values() if isinstance(node, lsl.Dist)]
    plain = [node for node in dists if node not in losses]
    inputs = [parent for node in plain for parent in node.all_input_nodes()]
    inputs += [parent for node in losses for parent in node.energy_inputs.values()]
    fixed = fixed_sources(inputs, moving)
    data = [node for node in fixed if node.var and node.var.observed]
    labels = [var.info["labels"] for var in model.vars.values() if "labels" in var.info]
    labels += [[n.labels.names, *(n.labels.levels or ())] for n in losses if n.labels]
    return {
        "position": jax.device_get(moving | dict(model.extract_position(wholes, state))),
        "columns": {str([list(map(str, axis)) for axis in axes]) for axes in labels},
        "data": _hashes(n.value for n in data) | _hashes(map(_data_of, losses)),
        "constants": _hashes(node.value for node in fixed if node not in data),
        "densities": _by_name(plain, lambda node: state[node.name].value),
        "losses": _by_name(losses, lambda node: _plain_loss(node, moving)),
        "tempered": _by_name(losses, lambda node: state[node.name].value),
    }


def _data_of(node: LossNode) -> list[Any]:
    seen = node.observations
    return [seen.codes, seen.gaps, *seen.rows.described.values()]


def lasting_name(node: lsl.Node) -> str:
    """Liesel gives an unnamed variable a random name, which starts with an underscore."""
    return "(unnamed)" if key_of(node).startswith("_") else key_of(node)


def _by_name(nodes: Iterable[Any], value_of: Callable[[Any], Any]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for node in nodes:
        name = lasting_name(node)
        totals[name] = totals.get(name, 0.0) + float(
            np.sum(np.asarray(value_of(node)), dtype=float)
        )
    return totals


def _hashes(values: Iterable[Any]) -> set[bytes]:
    arrays = [leaf for leaf in jax.tree.leaves(list(values)) if hasattr(leaf, "dtype")]
    return {
        blake2b(np.ascontiguousarray(array, np.float32).data, digest_size=16).digest()
        for array in arrays
        if jax.dtypes.issubdtype(array.dtype, np.number) or array.dtype == bool
    }


def _plain_loss(node: LossNode, position: Mapping[str, Any]) -> float:
    inputs = node.input_values(position)
    return float(node.total(node.observations, inputs, corrected=False).evaluate(inputs, 1.0)[0])


def difference(
    model: lsl.Model, then: Mapping[str, Any], tempered: Iterable[str] = ()
) -> str | None:
    """How the model differs from a signature, if it does. Only `tempered` losses' scales count."""
    shapes = {k: np.shape(v.value) for k, v in model.vars.items() if k in then["position"]}
    if any(np.shape(then["position"][name]) != shape for name, shape in shapes.items()):
        return "parameters of other shapes"
    now = signature_of(model, then["position"])
    for part, words in {"columns": "other columns or levels", "data": "other data"}.items():
        if now[part] != then[part]:
            return words

    def changed(part: str, names: Iterable[str]) -> str:
        pairs = {k: (now[part].get(k, np.inf), then[part].get(k, np.inf)) for k in sorted(names)}
        same = {k for k, pair in pairs.items() if np.isclose(*pair, 1e-4, 1e-4, equal_nan=True)}
        return ", ".join(repr(name) for name in pairs if name not in same)

    # A variable that was transformed since has its prior under another name.
    if names := changed("densities", now["densities"].keys() & then["densities"].keys()):
        return f"another prior or distribution of {names}"
    if now["constants"] != then["constants"] or len(now["densities"]) != len(then["densities"]):
        return "other priors or constants"
    if names := changed("losses", now["losses"].keys() | then["losses"].keys()):
        return f"another family, loss or predictor of {names}"
    if names := changed("tempered", tempered):
        return f"another temperature or calibration of {names}"
    return None
