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

from .._estimation.cut import Cut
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
    objective: "Penalised"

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
class Penalised:
    """A loss, plus a quadratic penalty about a centre and a linear term."""

    loss: Sum
    penalty: np.ndarray
    centre: np.ndarray
    tilt: np.ndarray

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = self.loss.value_and_slope(x)
        pull = self.penalty @ (x - self.centre)
        return value + (x - self.centre) @ (pull / 2 + self.tilt), slope + pull + self.tilt


class _Priors:
    """The effects' priors on the whole vector, each with a scale that multiplies its precision."""

    def __init__(self, effects: list[Effect], cut: Cut) -> None:
        places = cut.position(np.arange(len(cut.start)))
        self.effects, self.places = effects, [places[effect.name].ravel() for effect in effects]
        self.ranks = np.array([effect.rank for effect in effects])
        self.learnt = np.array([effect.learnt for effect in effects])
        self.centre = np.zeros(len(cut.start))
        for effect, own in zip(effects, self.places, strict=True):
            self.centre[own] = effect.centre

    def entries(self, names: list[str]) -> np.ndarray:
        chosen = np.zeros(len(self.centre), bool)
        for effect, own in zip(self.effects, self.places, strict=True):
            chosen[own] = effect.name in names
        return chosen

    def penalty(self, scales: np.ndarray) -> np.ndarray:
        penalty = np.zeros((len(self.centre), len(self.centre)))
        for effect, own, scale in zip(self.effects, self.places, scales, strict=True):
            penalty[np.ix_(own, own)] = scale * effect.penalty
        return penalty

    def by_effect(self, values: np.ndarray) -> np.ndarray:
        return np.array([values[own].sum() for own in self.places])

    def weak_scales(self, hessian: np.ndarray) -> np.ndarray:
        """A start at which each prior weighs a quarter as much as the data."""
        traces = np.array([np.trace(effect.penalty) for effect in self.effects])
        return np.where(self.learnt, self.by_effect(np.diag(hessian)) / traces / 4, 1.0)

    def updated(
        self, scales: np.ndarray, x: np.ndarray, near: "_Quadratic", dispersion: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scales after a few Fellner-Schall steps, and the effects' degrees of freedom."""
        for _ in range(_SCALE_STEPS):
            penalty, gap = self.penalty(scales), x - self.centre
            inverse = _inverse(near.hessian + penalty, near.free)
            gap -= inverse @ (near.slope + penalty @ gap)
            freedom = np.maximum(self.ranks - self.by_effect(np.sum(inverse * penalty, axis=1)), 0)
            # Half a degree of freedom keeps a variance from falling to zero.
            step = dispersion * freedom / (self.by_effect(gap * (penalty @ gap)) + dispersion / 2)
            scales = np.where(self.learnt, scales * np.clip(step, 0.1, 10), dispersion)
        return scales, freedom


class _Quadratic(NamedTuple):
    slope: np.ndarray
    hessian: np.ndarray
    free: np.ndarray


def penalised_fit(
    surface: Surface, effects: list[Effect], groups: list[str], start: np.ndarray | None
) -> Marginal:
    """`groups` names the effects of small groups. A loss that is not bounded needs a `start`."""
    size, box, priors = surface.size, box_of(surface.cut), _Priors(effects, surface.cut)
    small, shrunk = priors.entries(groups), priors.entries([effect.name for effect in effects])
    unshrunk = size - priors.ranks.sum()
    if start is None:
        # Half a pseudo-observation for each free parameter keeps separated data finite.
        smoothing = even_smoothing([surface])[0] * unshrunk / size
        loss = Sum([surface], [surface.own._replace(smoothing=smoothing)])
        x, gram = first_metric([surface])
        hessian = gram / 4
    else:
        loss, x, hessian = Sum([surface], [surface.own]), start, surface.hessian(start, surface.own)
    scales, dispersion, tilt = priors.weak_scales(hessian), 1.0, np.zeros(size)
    noise, signs = np.random.default_rng(0).choice([-1.0, 1.0], (2, _PAIRS, size))
    for _ in range(_ROUNDS):
        before, old, penalty = x, np.append(scales, dispersion), priors.penalty(scales)
        objective = Penalised(loss, penalty, priors.centre, tilt)
        x = descend(objective, x, box, hessian + penalty, tolerance=dispersion / 10, steps=100)
        hessian = loss.curvature(x)
        precision = (hessian + penalty) / dispersion
        draws = [np.clip(at, box.lower, box.upper) for at in _draws(x, precision, small, noise)]
        # The mean slope over the draws is that of the loss with those effects integrated out.
        slope = np.mean([loss.value_and_slope(draw)[1] for draw in draws], axis=0)
        tilt = slope - loss.value_and_slope(x)[1]
        # All groups count alike: weights that followed their residuals would bias the ratio.
        pooled = small if small.any() else shrunk / np.sqrt(np.abs(np.diag(precision)) + 1e-300)
        dispersion = _dispersion(surface, draws, signs * pooled)
        near = _Quadratic(slope, hessian, box.free(x, slope))
        scales, freedom = priors.updated(scales, x, near, dispersion)

        # Stop once nothing changes by more than a fraction of its standard error.
        moved = (x - before) @ precision @ (x - before) / (unshrunk + size / 10)
        information = np.append(freedom, surface.table.counts.sum()) / 2
        if moved < 0.1 and all(
            np.log(np.append(scales, dispersion) / old) ** 2 * information < 0.25
        ):
            break
    of_groups = penalty * np.outer(small, small)
    slope = surface.at(x, "slope", surface.own) + tilt + of_groups @ (x - priors.centre)
    return Marginal(
        x, slope, hessian, of_groups, small, draws, dispersion, penalty - of_groups, objective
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
        rows = surface.table.independent_scores(scores.by_row)
        variance += np.sum(scores.term_squares if few else rows**2)
        curvature += np.sum(scores.products * directions.T)
    return float(variance / curvature) if variance > 0 and curvature > 0 else 1.0
