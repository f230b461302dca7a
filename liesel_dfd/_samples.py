"""Posterior draws, as the functions that read them accept them."""

from collections.abc import Mapping
from typing import Any

import liesel.goose as gs
import numpy as np

from ._graph import key_of, upstream
from ._nodes import LossNode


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
    leading = {posterior[k].shape[: posterior[k].ndim - v.ndim] for k, v in current.items()}
    lead = leading.pop()
    if leading or any(posterior[k].shape != (*lead, *v.shape) for k, v in current.items()):
        raise ValueError(
            f"The samples have shapes { ({k: posterior[k].shape for k in current}) }, but the "
            f"variables have { ({k: v.shape for k, v in current.items()}) }. Each must be its "
            "variable's shape after the same leading axes, such as (chain, draw)."
        )
    flat = {k: posterior[k].reshape(-1, *v.shape).astype(v.dtype) for k, v in current.items()}
    return flat, lead
