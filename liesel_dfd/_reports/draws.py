"""Posterior draws, as the functions that read them accept them."""

from collections.abc import Mapping
from typing import Any

import liesel.goose as gs
import numpy as np

from .._model.graph import key_of, upstream
from .._model.nodes import LossNode


def posterior_of(samples: Any) -> dict[str, np.ndarray]:
    """Arrays by variable name, from sampling results or a mapping."""
    if isinstance(samples, gs.SamplingResults):
        samples = samples.get_posterior_samples()
    if not isinstance(samples, Mapping):
        raise TypeError(
            "Expected the results of LieselMCMC, or a dict of draws by variable name, but got "
            f"{type(samples).__name__}."
        )
    return {name: np.asarray(value) for name, value in samples.items()}


def flat_draws(node: LossNode, samples: Any) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """The draws that a node's inputs depend on, along one first axis; and their leading shape."""
    if samples is None:
        return {}, ()
    posterior = posterior_of(samples)
    above = upstream(node.energy_inputs.values(), posterior)
    current = {key_of(n): np.asarray(n.value) for n in above if key_of(n) in posterior}
    if not current:
        raise ValueError(
            f"None of the samples {sorted(posterior)} feeds {node.title}. Are they from this model?"
        )
    assert node.model is not None
    unknown = sorted(posterior.keys() - node.model.vars.keys() - node.model.nodes.keys())
    absent = {key_of(n) for n in above if n.var and n.var.strong and n.var.parameter} - {*current}
    if unknown and absent:
        raise ValueError(
            f"The samples name {unknown}, which the model does not have, and lack its "
            f"parameters {sorted(absent)}. Check the spelling."
        )
    leading = {posterior[k].shape[: posterior[k].ndim - v.ndim] for k, v in current.items()}
    lead = leading.pop()
    if leading or any(posterior[k].shape != (*lead, *v.shape) for k, v in current.items()):
        raise ValueError(
            f"The samples have shapes { ({k: posterior[k].shape for k in current}) }, but the "
            f"variables have { ({k: v.shape for k, v in current.items()}) }. Each must be its "
            "variable's shape after the same leading axes, such as (chain, draw)."
        )
    if lead and (
        lacking := [k for k in sorted(absent) if node.model.vars[k].inference is not None]
    ):
        raise ValueError(
            f"The samples hold {sorted(posterior)} but no draws of {lacking}, which {node.title} "
            "needs too. Keep them when sampling, or add them to the dict."
        )
    return {k: typed_like(v, posterior[k].reshape(-1, *v.shape)) for k, v in current.items()}, lead


def typed_like(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """New values in the type of the old, unless that would round them to whole numbers."""
    return new.astype(old.dtype) if old.dtype.kind == "f" or np.all(new % 1 == 0) else new
