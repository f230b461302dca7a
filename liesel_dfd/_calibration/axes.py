"""The directions in which a loss needs a correction, and how much it needs in each.

Two kinds of entry are set apart, so that the rest is corrected given them or over them:

- An entry at its bound is stretched only by itself, and the others get the sandwich of the fit
  with that entry held. The free minimum may lie far outside the bounds, where a sandwich would
  describe another estimator.
- The effects of small groups get a temperature alone, since a few rows cannot tell a variance.
  The others get the sandwich of the loss with those effects integrated out.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from .._estimation.matrices import eigen, whitening
from .._estimation.minima import box_of
from .._estimation.surface import Surface
from .._estimation.weights import Weights
from .clusters import design_effects, with_clusters
from .lost_information import lost_curvature, with_missing_cells
from .penalised import Marginal
from .sandwich import sandwich, shrunk_variances

FULL_RANK = 1500
"""With more parameters, a full stretch would cost far more than the loss."""
# The standard errors within which a posterior reaches a bound.
_NEAR = 4.0
_LEAST_VARIANCE = 0.8


class Axes(NamedTuple):
    """Directions in which H is the identity and J is diagonal."""

    basis: np.ndarray
    variances: np.ndarray
    dual: np.ndarray
    """The coordinates of a displacement: dual @ basis is the identity."""
    centre: np.ndarray
    """The point that a stretch leaves where it is."""
    temperature: float


def axes_of(
    surface: Surface,
    x: np.ndarray,
    best: np.ndarray,
    fit: Marginal | None,
    untold: np.ndarray,
    seed: int,
) -> Axes:
    """H and J are taken at x. `best` is the minimum within the bounds, or stands in for it."""
    slope = surface.at(best, "slope", surface.own) if fit is None else fit.slope
    grouped = fit if fit is not None and fit.small.any() else None
    others = np.ones(len(x), bool) if grouped is None else ~grouped.small
    pressed = ~box_of(surface.cut).free(best, slope)
    walled = _near_a_wall(surface, best)
    apart = (pressed | walled)[others]
    apart &= not apart.all()
    directions = grouped.profile if grouped else np.eye(len(x)) if apart.any() else None
    span = None if directions is None else directions[:, ~apart]

    def bent(basis: np.ndarray) -> np.ndarray:
        products = surface.products(x, surface.own, basis)
        return products + grouped.penalty @ basis if grouped else products

    draws = grouped.draws if grouped else [x]
    basis, curvature, variance, dispersion = sandwich(surface, x, span, draws, seed)
    if grouped:
        # The groups' effects vary over repeated data too, as their prior says.
        prior = basis.T @ grouped.penalty @ basis
        curvature = prior + (np.eye(len(prior)) if curvature is None else curvature)
        variance += grouped.dispersion * prior
    if curvature is not None:
        white = whitening(curvature)
        basis, variance = basis @ white, white.T @ variance @ white
    variance = _for_the_rows(surface, x, basis, variance, grouped, untold)
    variances, rotation = eigen(variance)
    basis, variances = basis @ rotation, np.maximum(variances, 1e-7 * variances.max())
    del variance, rotation
    if surface.design or span is not None:
        dual = bent(basis).T
    else:
        # Whatever the loss does not see must have no coordinates, and a Gram matrix of the
        # log-ratios is blind to exactly that.
        gram = Weights(gram=surface.per_move(surface.at(x, "second_moment")))
        dual = surface.products(x, gram, basis).T
    dual = dual if surface.design else linalg.solve(dual @ basis, dual, assume_a="sym")
    # Where there is no minimum, one Newton step shows where the data point.
    centre = best - basis @ (basis.T @ slope)

    if apart.any():
        assert directions is not None
        entries, own = np.flatnonzero(others)[apart], directions[:, apart]
        own -= basis @ (dual @ own)
        lengths = np.sqrt(np.maximum(np.abs(np.einsum("ij,ij->j", own, bent(own))), 1e-300))
        own /= lengths
        more = _variances_alone(surface, x, own, _geometric_mean(variances))
        coordinates = np.zeros((len(entries), len(x)))
        coordinates[np.arange(len(entries)), entries] = lengths
        basis, dual = np.hstack([basis, own]), np.vstack([dual, coordinates])
        variances = np.append(variances, more)

    temperature = (
        1 / grouped.dispersion if grouped else _temperature(surface, variances, dispersion)
    )
    if surface.table.is_likelihood(surface.node.energy_inputs):
        # A wrong model may widen a likelihood's intervals. Much narrower ones would be noise.
        variances = np.maximum(variances, _LEAST_VARIANCE)
        # Tempering would let chains run into the wall, which a stretch keeps as far as it was.
        temperature = 1.0 if walled.any() and not grouped else min(temperature, 1.0)
    if apart.any():
        # A stretch about a point inside the bounds must not carry the entry across them.
        inside = len(variances) - len(entries) + np.flatnonzero(~pressed[entries])
        variances[inside] = np.maximum(variances[inside], 1 / temperature)
    return Axes(basis, variances, dual, centre, float(temperature))


def _for_the_rows(
    surface: Surface,
    x: np.ndarray,
    basis: np.ndarray,
    variance: np.ndarray,
    grouped: Marginal | None,
    untold: np.ndarray,
) -> np.ndarray:
    """Allow for clusters and missing cells, along a basis in which the curvature is 1."""
    table = surface.table
    if table.observed.cluster is None and table.completions is None:
        return variance
    scores = surface.scores(x, basis)
    if table.observed.cluster is not None:
        # At their best fit, the effects within a cluster add nothing to its score.
        held = scores if grouped is None else surface.scores(x, basis * ~grouped.small[:, None])
        axes = scores.products + (0 if grouped is None else grouped.penalty @ basis)
        small = np.zeros(len(x), bool) if grouped is None else grouped.small
        variance = with_clusters(surface, x, basis, held.by_row, axes, variance, small)
    if table.completions is not None:
        lost = lost_curvature(surface, x, basis, scores.by_row)
        variance = with_missing_cells(variance, lost, untold @ basis)
    return variance


def _variances_alone(surface: Surface, x: np.ndarray, own: np.ndarray, usual: float) -> np.ndarray:
    """The variance along each direction of curvature 1, if it were the only one."""
    table, by_row = surface.table, surface.scores(x, own).by_row
    variances = shrunk_variances(table.independent_scores(by_row), usual)
    if table.observed.cluster is not None:
        variances *= design_effects(table, by_row)
    if table.completions is not None:
        variances /= np.clip(1 + np.diag(lost_curvature(surface, x, own, by_row)), 0.01, 1) ** 2
    return variances


def _geometric_mean(values: np.ndarray) -> float:
    return float(np.exp(np.mean(np.log(values))))


def _temperature(surface: Surface, variances: np.ndarray, dispersion: float) -> float:
    magnitude = 1 / _geometric_mean(variances)
    if len(variances) > FULL_RANK:
        return magnitude
    # A bounded loss is tempered as far as it can be, which keeps its shape where data are few.
    # The DFD is stretched in place of that, which keeps chains deep inside its basin.
    if not surface.table.loss.bounded:
        return max(magnitude, 1.0)
    return magnitude if len(variances) == 1 else 1 / dispersion


def _near_a_wall(surface: Surface, x: np.ndarray) -> np.ndarray:
    """Which entries are near a bound past which the loss is not finite, as a dispersion's is."""
    cut, near = surface.cut, np.zeros(len(x), bool)
    bound = np.where(x - cut.lower < cut.upper - x, cut.lower, cut.upper)
    beyond = np.where(bound == cut.lower, bound - 1e-6, bound + 1e-6)
    for places in cut.position(np.arange(len(x))).values():
        moved = places[np.isfinite(bound[places])]
        outside = x.copy()
        outside[moved] = beyond[moved]
        near[moved] = moved.size and not np.isfinite(surface.at(outside, "value", surface.own))
    if near.any():
        errors = np.linalg.norm(whitening(surface.hessian(x, surface.own)), axis=1)
        near &= np.abs(x - bound) < _NEAR * errors
    return near
