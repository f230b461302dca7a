"""Minimisation within bounds: SciPy's L-BFGS-B, preconditioned by the curvature."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy import linalg, optimize

from .matrices import is_positive, positive_root

# L-BFGS-B can only rescale bounded entries, so with this many it needs thousands of steps.
_MANY_BOUNDS = 200
_NEWTON_STEPS, _RESOLVES = 40, 6


class Objective(Protocol):
    def value_and_slope(self, x: np.ndarray) -> tuple[float, np.ndarray]: ...

    def curvature(self, x: np.ndarray) -> np.ndarray:
        """The Hessian, or a guess at its diagonal where the whole would cost too much."""


class Minimum(NamedTuple):
    x: np.ndarray
    value: float
    slope: np.ndarray
    curvature: np.ndarray
    converged: bool


@dataclass(frozen=True, eq=False)
class Box:
    lower: np.ndarray
    upper: np.ndarray

    @property
    def bounded(self) -> np.ndarray:
        return np.isfinite(self.lower) | np.isfinite(self.upper)

    def free(self, x: np.ndarray, slope: np.ndarray) -> np.ndarray:
        """Which entries are not pressed against a bound."""
        return ~(((x <= self.lower) & (slope > 0)) | ((x >= self.upper) & (slope < 0)))


def _coordinates(metric: np.ndarray, bounded: np.ndarray) -> tuple[Callable, Callable, np.ndarray]:
    """Maps for steps and slopes that whiten the metric but only rescale the bounded entries."""
    if metric.ndim == 1:
        scale = 1 / np.sqrt(metric)
        return (lambda z: scale * z), (lambda slope: scale * slope), scale
    order, loose = np.argsort(bounded, kind="stable"), np.count_nonzero(~bounded)
    root = positive_root(metric[np.ix_(order, order)])
    head, link = np.asfortranarray(root[:loose, :loose]), root[:loose, loose:].copy()
    inner = 1 / np.linalg.norm(root[loose:, loose:], axis=0)
    back = np.argsort(order)

    def solve(vectors: np.ndarray, trans: str) -> np.ndarray:
        return linalg.solve_triangular(head, vectors.T, trans=trans, check_finite=False).T

    def step(z: np.ndarray) -> np.ndarray:
        lead, tail = np.split(z[..., order], [loose], axis=-1)
        lead = solve(lead - (inner * tail) @ link.T, "N")
        return np.concatenate([lead, inner * tail], axis=-1)[..., back]

    def pull_back(slope: np.ndarray) -> np.ndarray:
        lead, tail = np.split(slope[..., order], [loose], axis=-1)
        lead = solve(lead, "T")
        return np.concatenate([lead, inner * (tail - lead @ link)], axis=-1)[..., back]

    return step, pull_back, np.concatenate([np.ones(loose), inner])[back]


def descend(
    value_and_slope: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    box: Box,
    metric: np.ndarray,
    *,
    tolerance: float,
    floor: float = -np.inf,
    steps: int = 500,
) -> np.ndarray:
    """One run of L-BFGS-B. It stops early once the value is below `floor`.

    `start` may have a first axis of separate problems, whose values are added up.
    """
    step, pull_back, scale = _coordinates(metric, box.bounded)
    first = value_and_slope(start)[0]
    low, high = (box.lower - start) / scale, (box.upper - start) / scale

    def point(z: np.ndarray) -> np.ndarray:
        z = z.reshape(start.shape)
        return np.where(z <= low, box.lower, np.where(z >= high, box.upper, start + step(z)))

    def whitened(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = value_and_slope(point(z))
        ceiling = 10 * (1 + abs(first))
        if not (np.isfinite(value) and value - first < ceiling and np.isfinite(slope).all()):
            # A finite wall makes the line search step back, where infinity would end it.
            return ceiling, np.zeros_like(z)
        return value - first, pull_back(slope).ravel()

    def stop_at_floor(intermediate_result: optimize.OptimizeResult) -> None:
        if intermediate_result.fun + first < floor:
            raise StopIteration

    result = optimize.minimize(
        whitened,
        np.zeros(start.size),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(low.ravel(), high.ravel()),
        callback=stop_at_floor,
        options={"maxiter": steps, "ftol": 0, "gtol": np.sqrt(tolerance / start.size) / 10},
    )
    return point(result.x)


def _projected_newton(
    objective: Objective, x: np.ndarray, box: Box, tolerance: float
) -> np.ndarray:
    """Newton steps on the entries that no bound holds (Bertsekas 1982), while they gain enough."""
    value, slope = objective.value_and_slope(x)
    for _ in range(_NEWTON_STEPS):
        hessian, free, step = objective.curvature(x), box.free(x, slope), np.zeros(len(x))
        for _ in range(_RESOLVES):
            # Entries that the step would carry outside stop at their bound, and the rest adjust.
            step[free] = 0
            root = positive_root(hessian[np.ix_(free, free)])
            step[free] = -linalg.cho_solve((root, False), (slope + hessian @ step)[free])
            clipped = np.clip(step, box.lower - x, box.upper - x)
            outside, step = clipped != step, clipped
            free &= ~outside
            if not outside.any():
                break
        for share in 0.5 ** np.arange(20):
            new = np.clip(x + share * step, box.lower, box.upper)
            new_value, new_slope = objective.value_and_slope(new)
            if new_value < value:
                break
        else:
            return x
        x, gain, value, slope = new, value - new_value, new_value, new_slope
        if gain < tolerance:
            break
    return x


def minimise(
    objective: Objective,
    start: np.ndarray,
    box: Box,
    *,
    metric: np.ndarray | None = None,
    precision: float = 1e-12,
    floor: float = -np.inf,
    rounds: int = 6,
) -> Minimum:
    """Descend until a Newton step would gain less than `precision` x the size of the value."""
    x = np.clip(start, box.lower, box.upper)
    metric = objective.curvature(x) if metric is None else metric
    value = objective.value_and_slope(x)[0]
    if metric.ndim == 2 and box.bounded.sum() > _MANY_BOUNDS and floor == -np.inf:
        x = _projected_newton(objective, x, box, precision * (1 + abs(value)))
        value = objective.value_and_slope(x)[0]
    steps = 3000 if box.bounded.any() else 500
    for _ in range(rounds):
        before, tolerance = value, precision * (1 + abs(value))
        if value > floor:
            x = descend(
                objective.value_and_slope,
                x,
                box,
                metric,
                tolerance=tolerance,
                floor=floor,
                steps=steps,
            )
        value, slope = objective.value_and_slope(x)
        if not value > floor:
            return Minimum(x, value, slope, metric, False)
        metric = objective.curvature(x)
        free = box.free(x, slope)
        if metric.ndim == 1:
            gain, convex = np.sum(slope[free] ** 2 / metric[free]), True
        else:
            block = metric[np.ix_(free, free)]
            whitened = linalg.solve_triangular(positive_root(block), slope[free], trans="T")
            gain, convex = whitened @ whitened, is_positive(block, 100 * np.sqrt(precision))
        if convex and gain < 100 * precision * (1 + abs(value)):
            return Minimum(x, value, slope, metric, True)
        if not value < before:
            break
    return Minimum(x, value, slope, metric, False)
