"""Where chains start, and in which scaling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import liesel.model as lsl
import numpy as np

from .constraints import Unconstrained
from .density import Density

_SPARE_STARTS = 12
# An unconverged search that went further than this has slid down a funnel or run away.
_TRUSTED_DISTANCE = 8.0


@dataclass(frozen=True, eq=False)
class Start:
    curvature: np.ndarray
    """Of the log-density in unconstrained coordinates: a matrix, or a diagonal."""
    points: dict[str, np.ndarray]
    """By variable: its value at the mode, then at points around the mode, along axis 0."""

    def __deepcopy__(self, memo: dict) -> "Start":
        return self


def find_start(model: lsl.Model, space: Unconstrained, estimate: Mapping[str, Any]) -> Start:
    """Search for the posterior mode, from the losses' own estimates where they have some."""
    density = Density(model, space, lambda state, log_det: state["_model_log_prob"].value + log_det)
    given, estimated = density.vector({}), density.vector(estimate)
    candidates = [
        np.where(np.isfinite(estimated), estimated, np.nan_to_num(given, posinf=0, neginf=0))
    ]
    candidates += [given, np.where(np.isfinite(given), given, 0)]
    first = next((x for x in candidates if _is_finite(density, x)), None)
    if first is None:
        raise ValueError(
            f"The model's log-probability or its gradient is not finite at the starting values of "
            f"{', '.join(space.shapes)}, so no chain could move. See model.diagnose(), and start "
            "each parameter inside the support of its prior."
        )
    fit = density.mode(first, gain=0.05)
    trusted = fit.converged or np.abs(fit.x - first).max() < _TRUSTED_DISTANCE
    if (
        trusted
        and _is_finite(density, fit.x)
        and fit.value > -100 * (1e4 + abs(density.value_and_slope(first)[0]))
    ):
        x, curvature = fit.x, fit.curvature
    else:
        x, curvature = first, density.curvature(first)

    diagonal = np.abs(curvature if curvature.ndim == 1 else np.diag(curvature))
    reach, rng = np.minimum(2 / np.sqrt(diagonal + 1e-30), 1.0), np.random.default_rng(0)
    points = [x]
    while len(points) <= _SPARE_STARTS:
        point = x + reach * rng.uniform(-1, 1, len(x))
        if _is_finite(density, point):
            points.append(point)
        else:
            reach /= 2
    positions = [density.position(point) for point in points]
    return Start(curvature, {k: np.stack([p[k] for p in positions]) for k in space.shapes})


def _is_finite(density: Density, x: np.ndarray) -> bool:
    value, slope = density.value_and_slope(x)
    return bool(np.isfinite(value) and np.isfinite(slope).all())
