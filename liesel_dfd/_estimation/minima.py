"""Minimum-loss estimates, found from a start that always exists."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg

from .._model.nodes import LossNode
from .cut import Cut
from .matrices import is_positive, positive_root
from .quasi_newton import Box, Minimum, minimise
from .surface import Sum, Surface
from .weights import Weights

# A direction whose curvature has fallen by this factor is on its way to infinity.
_COLLAPSE = 1e-4


class ConvergenceError(RuntimeError):
    """An optimiser found no minimum."""


class Smoothed(NamedTuple):
    """The minimum of the convex loss with half a pseudo-observation for each parameter."""

    x: np.ndarray
    curvature: np.ndarray


def box_of(cut: Cut) -> Box:
    return Box(cut.lower, cut.upper)


def smoothed_fit(surfaces: Sequence[Surface], refine: bool = True) -> Smoothed:
    """Firth's penalised estimate, which is finite even where the data are separated.

    The pseudo-observations are first spread evenly. `refine` then moves them to the log-ratios
    with the most leverage, where they distort rare events far less.
    """
    box = box_of(surfaces[0].cut)
    x, metric = first_metric(surfaces)
    smoothing = even_smoothing(surfaces)
    # Without a Hessian each digit costs many steps, and a mere start needs few digits.
    precision = 1e-9 if refine or metric.ndim == 2 else 1e-5
    for last in (False, True) if refine and metric.ndim == 2 else (True,):
        objective = Sum(
            surfaces,
            [
                Weights(convex=s.weight, smoothing=e)
                for s, e in zip(surfaces, smoothing, strict=True)
            ],
        )
        fit = minimise(objective, x, box, metric=metric, precision=precision)
        x, metric = fit.x, fit.curvature
        if not last:
            basis = linalg.solve_triangular(positive_root(metric, 1e-9), np.eye(len(x)))
            smoothing = [
                s.per_move(s.at(x, "convex_moment")) * s.squares(x, basis, 64) / 2 for s in surfaces
            ]
    if not np.isfinite(fit.value):
        raise ConvergenceError(
            f"The loss of {surfaces[0].node.title} is not finite at the parameters' current "
            "values. Give them starting values at which log q is finite."
        )
    return Smoothed(x, metric)


def first_metric(surfaces: Sequence[Surface]) -> tuple[np.ndarray, np.ndarray]:
    """A start, and the Gram matrix of the log-ratios' slopes there."""
    cut = surfaces[0].cut
    x = cut.start
    # A continuous site's moves are so short that only the loss's own curvature shows their weight.
    weights = [
        Weights(own=4 * s.weight)
        if s.node.energy.space.continuous
        else Weights(gram=s.per_move(s.at(x, "valid")))
        for s in surfaces
    ]
    gram = Sum(surfaces, weights)
    metric = gram.curvature(x)
    if metric.ndim == 2 and not np.all(np.diag(metric) > 0):
        # Products of parameters have no slope where both start at zero.
        nudge = 1e-3 * np.random.default_rng(0).uniform(-1, 1, len(x))
        x = np.clip(x + nudge * (np.diag(metric) <= 0), cut.lower, cut.upper)
        metric = gram.curvature(x)
    return x, metric


def even_smoothing(surfaces: Sequence[Surface]) -> list[np.ndarray]:
    """Half a pseudo-observation for each parameter, spread over the log-ratios."""
    x, shares = surfaces[0].cut.start, []
    for s in surfaces:
        # Far moves of a wide conditional say nothing, and would drag the estimate to themselves.
        near = s.table.layout.unit_steps or s.shape[0] == 1
        shares.append(s.per_move(s.at(x, "valid" if near else "convex_moment")))
    scale = len(x) / 2 / max(sum(share.sum() for share in shares), 1.0)
    return [scale * share for share in shares]


def scales_of(nodes: Sequence[LossNode]) -> list[float]:
    """What each loss weighs in a joint minimum: its temperature, if several all have one."""
    given = [node.kwinputs["temperature"].value for node in nodes if "temperature" in node.kwinputs]
    return [float(value) for value in given] if 1 < len(given) == len(nodes) else [1.0] * len(nodes)


def exact_fit(surfaces: Sequence[Surface], scales: Sequence[float], start: Smoothed) -> Minimum:
    """The minimum of the nodes' own losses, each times its scale, nearest to the start."""
    objective = Sum(
        surfaces, [Weights(own=a * s.weight) for s, a in zip(surfaces, scales, strict=True)]
    )
    box, metric = box_of(surfaces[0].cut), max(scales) * start.curvature
    if all(s.table.loss.bounded for s in surfaces):
        fit = minimise(objective, start.x, box, metric=metric, rounds=3)
        if not fit.converged or fit.curvature.ndim == 1:
            return fit
        free = np.ix_(*[box.free(fit.x, fit.slope)] * 2)
        kept = fit.curvature[free] - _COLLAPSE * min(scales) * start.curvature[free]
        return fit._replace(converged=is_positive(kept))
    # A DFD that is a hundred times below its value at a sound estimate has run away.
    terms = sum(a * s.weight.sum() * s.shape[1] for s, a in zip(surfaces, scales, strict=True))
    floor = -100 * (abs(objective.value_and_slope(start.x)[0]) + terms)
    # At even odds the DFD curves 24 times as much as the logistic loss.
    return minimise(objective, start.x, box, metric=24 * metric, floor=floor)


def moved_most(cut: Cut, start: Smoothed, x: np.ndarray) -> str:
    """The parameters that lie furthest from the smoothed estimate, by name."""
    curvature = start.curvature if start.curvature.ndim == 1 else np.diag(start.curvature)
    return leading(cut.names(), np.abs(x - start.x) * np.sqrt(np.abs(curvature)))


def leading(names: Sequence[str], sizes: np.ndarray, most: int = 6) -> str:
    """The names whose size is at least a third of the largest."""
    sizes = np.nan_to_num(sizes, nan=np.finfo(float).max)
    chosen = [names[i] for i in np.argsort(-sizes) if sizes[i] >= sizes.max() / 3]
    return ", ".join(chosen[:most]) + (f" and {len(chosen) - most} more" if chosen[most:] else "")
