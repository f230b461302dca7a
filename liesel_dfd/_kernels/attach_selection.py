"""Which variables the selection kernel takes from `attach_nuts`. Saved models name its factory."""

import uuid
from collections.abc import Sequence
from typing import Any

import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd

from .._estimation.cut import find_cut
from .._model.graph import is_sampled, key_of
from .._model.nodes import loss_nodes
from .._model.spike import is_selected
from .selection import MOST_PARTNERS, SelectionKernel, has_fixed_spread
from .sparse_space import Selected


def attach_selection(block: Any, model: lsl.Model | None, order: int) -> list[lsl.Var]:
    """Give the selected variables of an `attach_nuts` block their kernel, and return the rest.

    If all the rest are plain inputs of a loss and NUTS was given no options, the kernel takes them
    too. That spares the compilation of NUTS, and its gradients.
    """
    for var in filter(is_selected, model.vars.values() if model else ()):
        if getattr(var.inference, "kernel", None) in (gs.NUTSKernel, gs.HMCKernel, gs.RWKernel):
            raise ValueError(
                f"The kernel of {var.name!r} never proposes an exact zero, so it would select "
                "every effect. Set its `.inference = None`, and leave it to dfd.attach_nuts."
            )
    latents = list(filter(is_selected, block.variables))
    if not latents:
        return block.variables
    rates = [rate for rate in map(_beta_rate, latents) if rate and rate.inference is None]
    rest = [var for var in block.variables if var not in [*latents, *rates]]
    if model is not None and not block.options and (losses := loss_nodes(model)):
        cut = find_cut(losses, is_sampled).shapes
        few = sum(np.size(var.value) for var in rest) <= MOST_PARTNERS
        # A normal conditional keeps its precision far from the bound at zero.
        inside = {
            n.kwinputs["precision"].var
            for n in losses
            if "precision" in n.kwinputs and n.energy.space.continuous
        }
        plain = (_is_plain(var) or (var in inside and has_fixed_spread(var)) for var in rest)
        rest = [] if few and all(plain) and all(var.name in cut for var in rest) else rest
    own = [var for var in dict.fromkeys([*block.variables, *rates]) if var not in rest]
    arguments = {"block": type(block)(own, block.check, {})}
    group = f"_dfd_selection:{uuid.uuid4().hex}"
    for var in own:
        var.inference = gs.MCMCSpec(build_selection, arguments, group, order=order + 1)
    return rest


def build_selection(position_keys: Sequence[str], block: Any) -> SelectionKernel:
    """The kernel factory. It runs when Goose builds an engine, so it sees the latest data."""
    model = next(var.model for var in block.variables if var.model is not None)
    block.variables = [model.vars[name] for name in sorted(position_keys)]
    selected, reported = [], []
    for latent in filter(is_selected, block.variables):
        rate, beta = _beta_rate(latent), None
        if rate is not None and rate.dist_node is not None and rate.name in position_keys:
            prior = rate.dist_node.init_dist()
            beta = prior.concentration1, prior.concentration0
        selected.append(part := Selected(latent, beta))
        reported += [part.effect.name, key_of(part.effect.value_node.inputs[1])]
    return SelectionKernel([*position_keys, *reported], selected, block.estimates(model))


def _is_plain(var: lsl.Var) -> bool:
    """Whether the prior is normal with a fixed scale, so that there is no bound and no funnel."""
    return getattr(var.dist_node, "distribution", None) is tfd.Normal and has_fixed_spread(var)


def _beta_rate(latent: lsl.Var) -> lsl.Var | None:
    """The inclusion rate, if it has a fixed beta prior and serves these effects alone."""
    assert latent.dist_node is not None
    rate = latent.dist_node.inputs[0].var
    if rate is None or (prior := rate.dist_node) is None or prior.distribution is not tfd.Beta:
        return None
    alone = rate.model is None or len(rate.all_output_vars()) == 1
    return rate if alone and has_fixed_spread(rate) else None
