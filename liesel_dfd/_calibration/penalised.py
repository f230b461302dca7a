"""Fit a loss whose effects are shrunk by their priors, and integrate out those of small groups.

Effects that are fitted as if free bias all other estimates unless each has many rows (Neyman and
Scott 1948). Here they are penalised as in a mixed model, with variances from the Fellner-Schall
update (Wood and Fasiolo 2017). This only chooses where H and J are taken: the posterior has the
model's own priors. Penalties are in units of the loss, so they include its dispersion.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg

from .._estimation.matrices import positive_root
from .._estimation.minima import box_of, even_smoothing, first_metric
from .._estimation.quasi_newton import descend
from .._estimation.surface import Sum, Surface
from .effects import Effect

_ROUNDS = 12
_SCALE_STEPS = 4
# Pairs of opposite draws that stand in for the integral over the effects of small groups.
_PAIRS = 2
_FEW_ROWS = 30


class Marginal(NamedTuple):
    """A loss with the effects of small groups integrated out, near its penalised minimum."""

    x: np.ndarray
    slope: np.ndarray
    """Of that loss, without the other effects' priors."""
    hessian: np.ndarray
    """Of the loss alone."""
    penalty: np.ndarray
    """The precision of the small groups' prior, and zero for all other entries."""
    small: np.ndarray
    """Which entries are effects of small groups."""
    draws: list[np.ndarray]
    """Positions whose small groups' effects are drawn from their approximate posterior."""
    dispersion: float
    """J / H for those effects, pooled over them."""
    smoothing: np.ndarray
    """The precision of the other effects' priors."""

    @property
    def precision_of_effects(self) -> np.ndarray:
        """What the effects add to the precision that the sandwich gives the other entries."""
        if not self.small.any():
            return self.smoothing / self.dispersion
        joint = (self.hessian + self.penalty)[self.small]
        given = linalg.solve_triangular(positive_root(joint[:, self.small]), joint, trans="T")
        return (given.T @ given + self.smoothing) / self.dispersion

    @property
    def profile(self) -> np.ndarray:
        """For each other entry, the direction in which the small groups' best fit follows it."""
        small, joint = self.small, self.hessian + self.penalty
        directions = np.eye(len(small))[:, ~small]
        root = positive_root(joint[np.ix_(small, small)])
        directions[small] = -linalg.cho_solve((root, False), joint[np.ix_(small, ~small)])
        return directions


@dataclass(frozen=True, eq=False)
class _Penalised:
    loss: Sum
    penalty: np.ndarray
    centre: np.ndarray
    tilt: np.ndarray

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = self.loss.value_and_slope(x)
        pull = self.penalty @ (x - self.centre)
        return value + (x - self.centre) @ (pull / 2 + self.tilt), slope + pull + self.tilt


def penalised_fit(
    surface: Surface, effects: list[Effect], groups: list[str], start: np.ndarray | None
) -> Marginal:
    """`groups` names the effects of small groups. A loss that is not bounded needs a `start`."""
    size, box = surface.size, box_of(surface.cut)
    places = {k: v.ravel() for k, v in surface.cut.position(np.arange(size)).items()}
    blocks = [np.ix_(places[e.name], places[e.name]) for e in effects]
    ranks = np.array([effect.rank for effect in effects])
    centre, small, shrunk = np.zeros(size), np.zeros(size, bool), np.zeros(size, bool)
    for effect in effects:
        where = places[effect.name]
        centre[where], small[where], shrunk[where] = effect.centre, effect.name in groups, True

    def penalty_at(scales: np.ndarray) -> np.ndarray:
        penalty = np.zeros((size, size))
        for effect, block, scale in zip(effects, blocks, scales, strict=True):
            penalty[block] = scale * effect.penalty
        return penalty

    own = surface.own
    if start is None:
        # Half a pseudo-observation for each free parameter keeps separated data finite.
        smoothing = even_smoothing([surface])[0] * (1 - ranks.sum() / size)
        loss = Sum([surface], [own._replace(smoothing=smoothing)])
        x, hessian = first_metric([surface])
        hessian = hessian / 4
    else:
        loss, x, hessian = Sum([surface], [own]), start, surface.hessian(start, own)
    learnt = np.array([effect.learnt for effect in effects])
    weak = [
        np.trace(hessian[b]) / np.trace(e.penalty) / 4 for e, b in zip(effects, blocks, strict=True)
    ]
    scales, dispersion, tilt = np.where(learnt, weak, 1.0), 1.0, np.zeros(size)
    noise, signs = np.random.default_rng(0).choice([-1.0, 1.0], (2, _PAIRS, size))
    for _ in range(_ROUNDS):
        before, penalty = x, penalty_at(scales)
        objective = _Penalised(loss, penalty, centre, tilt)
        x = descend(objective, x, box, hessian + penalty, tolerance=dispersion / 10, steps=100)
        hessian, slope = loss.curvature(x), loss.value_and_slope(x)[1]
        joint = hessian + penalty
        draws = _draws(x, joint / dispersion, small, noise)
        draws = [np.clip(draw, box.lower, box.upper) for draw in draws]
        # The mean slope over the draws is that of the loss with those effects integrated out.
        mean_slope = np.mean([loss.value_and_slope(draw)[1] for draw in draws], axis=0)
        tilt = mean_slope - slope
        # All groups count alike: weights that followed their residuals would bias the ratio.
        pooled = small if small.any() else shrunk / np.sqrt(np.abs(np.diag(joint)) + 1e-300)
        dispersion, previous = _dispersion(surface, draws, signs * pooled), dispersion
        old = scales
        for _ in range(_SCALE_STEPS):
            # These steps take the loss as quadratic, and so need no evaluation of it.
            penalty = penalty_at(scales)
            inverse = _inverse(hessian + penalty, box.free(x, mean_slope))
            gap = x - centre - inverse @ (mean_slope + penalty @ (x - centre))
            spent = np.array([np.sum(inverse[b] * penalty[b]) for b in blocks])
            squares = np.array(
                [np.sum(np.outer(gap[b[1]], gap[b[1]]) * penalty[b]) for b in blocks]
            )
            # Half a degree of freedom keeps a variance from falling to zero.
            step = dispersion * (ranks - spent) / (squares + dispersion / 2)
            scales = np.where(learnt, scales * np.clip(step, 0.1, 10), dispersion)
        moved = (x - before) @ joint @ (x - before) / dispersion / (size - ranks.sum() + 0.1 * size)
        changes = np.abs(np.log([*(scales / old), dispersion / previous])) * [
            *np.sqrt(np.maximum(ranks - spent, 0) / 2),
            np.sqrt(surface.table.counts.sum() / 2),
        ]
        # Each is a change in standard errors.
        if moved < 0.1 and changes.max() < 0.5:
            break
    penalty = objective.penalty * np.outer(small, small)
    own_slope = surface.at(x, "slope", own)
    slope = own_slope + tilt + penalty @ (x - centre)
    return Marginal(
        x, slope, hessian, penalty, small, draws, dispersion, objective.penalty - penalty
    )


def _inverse(matrix: np.ndarray, free: np.ndarray) -> np.ndarray:
    inverse, block = np.zeros_like(matrix), np.ix_(free, free)
    inverse[block] = linalg.cho_solve((positive_root(matrix[block]), False), np.eye(free.sum()))
    return inverse


def _draws(
    x: np.ndarray, precision: np.ndarray, drawn: np.ndarray, noise: np.ndarray
) -> list[np.ndarray]:
    if not drawn.any():
        return [x]
    steps = np.zeros_like(noise)
    root = positive_root(precision[np.ix_(drawn, drawn)])
    steps[:, drawn] = linalg.solve_triangular(root, noise[:, drawn].T).T
    return [x + sign * step for step in steps for sign in (1, -1)]


def _dispersion(surface: Surface, draws: list[np.ndarray], directions: np.ndarray) -> float:
    """The variance of the score over the curvature, both summed over directions and draws."""
    variance = curvature = 0.0
    for x in draws:
        scores, few = surface.scores(x, directions.T), surface.table.counts.sum() < _FEW_ROWS
        variance += np.sum(scores.term_squares if few else scores.rows**2)
        curvature += np.sum(scores.products * directions.T)
    return float(variance / curvature) if variance > 0 and curvature > 0 else 1.0
