"""Refuse a DFD that has no minimum, or only one that a few terms hold up."""

from collections.abc import Sequence
from functools import partial

import networkx as nx
import numpy as np
from scipy import linalg

from .._data.observations import site_name
from .._jax.fingerprint import digest
from .._model.graph import fixed_sources, is_sampled, key_of
from .._model.nodes import LossNode
from .cut import Cut, find_cut
from .known_curvature import keep_curvature
from .matrices import positive_root, whitening
from .minima import Smoothed, exact_fit, leading, moved_most, scales_of, smoothed_fit
from .quasi_newton import Minimum
from .surface import Surface
from .weights import Weights

# A minimum is refused if it is this many standard errors from the convex loss's estimate,
_TOO_FAR = 4.0
# and one term carries this share of the score's variance in some direction. Distance alone
# would refuse any large data set that the model does not fit exactly.
_TOO_HEAVY = 0.25


class IllPosedError(ValueError):
    """The DFD has no minimum on these data, or only one that rests on a few extreme terms."""


def require_basin(surfaces: Sequence[Surface], start: Smoothed, fit: Minimum) -> None:
    """Raise `IllPosedError` unless `fit` is a sound minimum of the unbounded losses."""
    unbounded = [s for s in surfaces if not s.table.loss.bounded]
    if not unbounded:
        return
    if not fit.converged:
        rewards = [-s.at(fit.x, "terms", Weights(own=s.weight)) for s in unbounded]
        worst = int(np.argmax([np.nan_to_num(reward, nan=np.inf).max() for reward in rewards]))
        fault = "has no minimum on these data: it falls without end, and chains would run away"
        raise _refusal(unbounded[worst], fault, rewards[worst], start, fit)
    if start.curvature.ndim == 1:
        return
    inverse_root = linalg.solve_triangular(positive_root(start.curvature), np.eye(len(fit.x)))
    distance = np.max(np.abs(fit.x - start.x) / np.linalg.norm(inverse_root, axis=1))
    if distance < _TOO_FAR:
        return
    for surface in unbounded:
        squares = surface.at(fit.x, "second_moment")
        basis = whitening(surface.hessian(fit.x, Weights(gram=surface.per_move(squares))))
        share = (squares * surface.squares(fit.x, basis)).max(0)
        if share.max() > _TOO_HEAVY:
            fault = (
                "has only a minimum that rests on a few extreme terms: it lies "
                f"{distance:.0f} standard errors from the logistic estimate, and one term makes "
                f"up {min(share.max(), 1):.0%} of the evidence in some direction"
            )
            raise _refusal(surface, fault, share**2, start, fit)


def _refusal(
    surface: Surface, fault: str, blame: np.ndarray, start: Smoothed, fit: Minimum
) -> IllPosedError:
    node, table = surface.node, surface.table
    by_row = np.nan_to_num(table.by_block(blame), nan=np.finfo(float).max)
    sites = node.energy.space.block_sites(table.layout.sites)[:, 0]
    if len(sites) > 1:
        names = [site_name(site, table.layout.site_shape, node.labels) for site in sites]
        where = leading(names, by_row.max(0))
    else:
        where = leading([f"row {row}" for row in range(len(by_row))], by_row[:, 0])
    return IllPosedError(
        f"The DFD of {key_of(node)!r} {fault}. Responsible: {where}. Parameters: "
        f"{moved_most(surface.cut, start, fit.x)}. Use dfd.Pseudolikelihood in place of dfd.DFD; "
        "it takes the same arguments and always has a posterior."
    )


def sharing_parameters(nodes: Sequence[LossNode]) -> list[list[LossNode]]:
    """Groups of nodes whose losses depend on the same variables."""
    if len(nodes) < 2:
        return [list(nodes)] if nodes else []
    graph = nx.Graph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from((n, name) for n in nodes for name in find_cut([n], is_sampled).shapes)
    return [[n for n in nodes if n in group] for group in nx.connected_components(graph)]


def checked_minima(nodes: Sequence[LossNode]) -> dict[str, np.ndarray]:
    """Check the DFD nodes that calibration has not, once for given data, inputs and bounds."""
    minima: dict[str, np.ndarray] = {}
    waiting = [node for node in nodes if not node.loss.bounded and node.correction is None]
    for group in sharing_parameters(waiting):
        cut = find_cut(group, is_sampled)
        if cut.shapes:
            inputs = [node for loss in group for node in loss.energy_inputs.values()]
            values = [node.value for node in fixed_sources(inputs, cut.shapes)]
            fixed = digest(*values, cut.lower, cut.upper, scales_of(group))
            key = ("basin", *cut.shapes, fixed, *(node.observations for node in group[1:]))
            minima |= group[0].observations.remember(key, partial(_check_group, group, cut))
    return minima


def _check_group(group: list[LossNode], cut: Cut) -> dict[str, np.ndarray]:
    surfaces = [Surface(node, cut) for node in group]
    start = smoothed_fit(surfaces, refine=False)
    fit = exact_fit(surfaces, scales_of(group), start)
    require_basin(surfaces, start, fit)
    if len(group) == 1 and fit.curvature.ndim == 2:
        keep_curvature(group[0], cut.shapes, fit.curvature)
    return cut.position(fit.x)
