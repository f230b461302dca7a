"""`minimize`: the minimum-loss estimate."""

from dataclasses import dataclass
from typing import Any

import liesel.model as lsl
import numpy as np

from .._jax.progress import progress
from .._model.graph import distribution_at, evaluate, upstream
from .._model.nodes import LossNode, loss_nodes
from .._model.spike import is_selected
from .._model.supports import is_discrete, own_scale
from .basin import checked_minima, require_basin
from .cut import find_cut
from .density import Density
from .minima import ConvergenceError, exact_fit, moved_most, scales_of, smoothed_fit
from .surface import Surface
from .unconstrained import Unconstrained


@dataclass(frozen=True)
class Estimate:
    """The result of `minimize`."""

    position: dict[str, np.ndarray]
    """The estimate by variable name, on each variable's own scale."""
    value: float
    """What was minimised. For one loss alone, the summed loss without a temperature."""


def _is_free(var: lsl.Var) -> bool:
    return var.strong and (var.parameter or var.inference is not None)


@progress("Minimising")
def minimize(model: lsl.Model, *, prior: bool = False, check: bool = True) -> Estimate:
    """Minimise the model's losses over its parameters, within the supports of their priors.

    The model is left as it is. Without priors, the result holds the variables that the losses
    identify: for alpha = mu + sigma z, that is alpha. Several losses are weighted by their
    temperatures if all have one. Ordinary observed distributions add their log-likelihood.

    Parameters
    ----------
    model
        A model with at least one loss node.
    prior
        Include the priors, which gives the posterior mode. It needs a temperature.
    check
        Whether to raise `IllPosedError` for a DFD whose minimum is missing or unsound.

    Raises
    ------
    ConvergenceError
        If no minimum was found.

    Examples
    --------
    >>> flips = np.repeat([[0], [1]], [3, 1], axis=0)
    >>> model = lsl.Model([dfd.response(dfd.Ising(), flips, loss=dfd.DFD)])
    >>> np.exp(dfd.minimize(model).position["field"]).round(3)
    array([0.333], dtype=float32)
    """
    nodes = loss_nodes(model)
    if not nodes:
        raise ValueError("The model has no DFD, LogisticRatio or Pseudolikelihood node.")
    ordinary = [v.dist_node for v in model.observed.values() if v.dist_node not in [None, *nodes]]
    if prior or any(
        n.var is not None and _is_free(n.var) for n in upstream(filter(None, ordinary))
    ):
        return _with_densities(model, nodes, prior, check)

    for node in nodes:
        if len(node.observations.incomplete):
            raise ValueError(
                f"With cells to impute, {node.title} has no one loss to minimise. "
                "dfd.calibrate(model).estimate holds the estimate."
            )
    cut = find_cut(nodes, _is_free)
    if not cut.shapes:
        raise ValueError("No parameter feeds a loss. Make its inputs with lsl.Var.new_param.")
    surfaces, scales = [Surface(node, cut) for node in nodes], scales_of(nodes)
    start = smoothed_fit(surfaces, refine=False)
    fit = exact_fit(surfaces, scales, start)
    if check:
        require_basin(surfaces, start, fit)
    if not fit.converged:
        raise ConvergenceError(
            f"The loss has no finite minimum: it keeps falling along "
            f"{moved_most(cut, start, fit.x)}, as it does for a constant column or a pair that "
            "never occurs together. Use prior=True, or the estimate from dfd.calibrate, which is "
            "always finite."
        )
    position = {name: value.astype(cut.dtypes[name]) for name, value in cut.position(fit.x).items()}
    return Estimate(position, fit.value)


def _with_densities(model: lsl.Model, nodes: list[LossNode], prior: bool, check: bool) -> Estimate:
    for node in nodes:
        node.require_ready()
    estimates = checked_minima(nodes) if check else {}
    observed = [var.dist_node for var in model.observed.values() if var.dist_node is not None]
    informed = {node.var for node in upstream(observed)}
    variables = [
        var
        for var in model.vars.values()
        if _is_free(var) and not is_discrete(var) and (var in informed or (prior and var.has_dist))
    ]
    if prior and (selected := [var.name for var in variables if is_selected(var)]):
        raise ValueError(
            f"The spike-and-slab prior of {selected[0]!r} has a point mass, so the posterior has "
            "no mode to find. Use dfd.fit, or prior=False."
        )
    space = Unconstrained.of(variables, levels={})
    latents = [v.dist_node for v in variables if prior and v.dist_node and own_scale(v) is not None]

    def log_density(state: dict[str, Any], _: Any) -> Any:
        position = model.extract_position(list(space.shapes), state)
        total = state["_model_log_prob" if prior else "_model_log_lik"].value
        return total - sum(_jacobian_term(node, position) for node in latents)

    density = Density(model, space, log_density)
    start = density.vector(estimates)
    fit = density.mode(np.where(np.isfinite(start), start, density.vector({})), gain=1e-6)
    if not fit.converged:
        raise ConvergenceError(
            f"The optimiser found no minimum over {', '.join(space.shapes)}. A hierarchical scale "
            "often has its mode at zero; sample the posterior with dfd.attach_nuts."
        )
    position = density.position(fit.x)
    reported = {v.name: v.value_node for v in map(own_scale, variables) if v is not None}
    position |= {name: np.asarray(v) for name, v in evaluate(reported, position).items()}
    return Estimate(position, fit.value)


def _jacobian_term(prior: lsl.Dist, position: dict[str, Any]) -> Any:
    """What `Var.transform` added to a prior. A mode on the variable's own scale leaves it out."""
    distribution = distribution_at(prior, position)
    if not hasattr(distribution, "bijector") or prior.var is None:
        return 0.0
    value = position[prior.var.name]
    return distribution.bijector.inverse_log_det_jacobian(value, value.ndim).sum()
