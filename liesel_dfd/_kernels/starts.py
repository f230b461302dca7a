"""Where chains start, and in which scaling."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import liesel.model as lsl
import numpy as np
from scipy.special import expit

from .._core.summed_loss import SummedLoss
from .._estimation.density import Density
from .._estimation.hierarchy import evidence_from
from .._estimation.unconstrained import Tuning, Unconstrained
from .._jax.arrays import unflatten
from .._jax.precision import rounding_error
from .._model.centring import TOLERABLE_NOISE, centred, with_total
from .._model.nodes import loss_nodes
from .metric import Metric, from_curvature

_SPARE_STARTS = 12
# An unconverged search that went further than this has slid down a funnel or run away.
_TRUSTED_DISTANCE = 8.0


class Start(NamedTuple):
    space: Unconstrained
    metric: Metric
    points: dict[str, np.ndarray]
    """By variable: its value at the mode, then at points around the mode, along axis 0."""
    centred: dict[str, tuple[SummedLoss, SummedLoss]]
    """By data node: its summed loss and a centred version, if the density is rough without."""


def find_start(
    model: lsl.Model, space: Unconstrained, estimate: Mapping[str, Any], diagonal: bool
) -> Start:
    """Search for the posterior mode, from the losses' own estimates where they have some."""
    density = Density(model, space, _log_posterior)
    given, estimated = density.vector({}), density.vector(estimate)
    repaired = np.where(np.isfinite(given), given, 0)
    candidates = np.where(np.isfinite(estimated), estimated, repaired), repaired
    first = next((x for x in candidates if _is_finite(density, x)), None)
    if first is None:
        raise ValueError(
            f"The model's log-probability or its gradient is not finite at the starting values of "
            f"{', '.join(space.shapes)}, so no chain could move. See model.diagnose(), and start "
            "each parameter inside the support of its prior."
        )
    x, curvature = _climb(density, first)
    totals, state = {}, model.state
    if not rounding_error(lambda x: density.value_and_slope(x)[0], x) < TOLERABLE_NOISE:
        for node in loss_nodes(model):
            plain, name = node.total(node.observations, node.input_values()), node.data_node.name
            totals[name] = plain, centred(node, plain, density.position(x))
            state[name] = with_total(state[name], *totals[name])
        density = Density(model, space, _log_posterior, state)
        x, curvature = _climb(density, x)
    if space.tuning.hinges or space.levels:
        position = density.position(x)
        density.space = replace(space, tuning=_tuned(density, x, curvature))
        x, curvature = _climb(density, density.vector(position))
    metric = _shortened(density, x, from_curvature(curvature, diagonal))
    steepness = np.abs(curvature if curvature.ndim == 1 else np.diag(curvature))
    reach, rng = np.minimum(2 / np.sqrt(steepness + 1e-30), 1.0), np.random.default_rng(0)
    points = [x]
    while len(points) <= _SPARE_STARTS:
        point = x + reach * rng.uniform(-1, 1, len(x))
        if _is_finite(density, point):
            points.append(point)
        else:
            reach /= 2
    positions = [density.position(point) for point in points]
    stacked = {name: np.stack([p[name] for p in positions]) for name in space.shapes}
    return Start(density.space, metric, stacked, totals)


def _log_posterior(state: dict[str, Any], log_det: Any) -> Any:
    return state["_model_log_prob"].value + log_det


def _climb(density: Density, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mode and its curvature; or the first point, if the search ends somewhere unsound."""
    fit = density.mode(first, gain=0.05)
    trusted = fit.converged or np.abs(fit.x - first).max() < _TRUSTED_DISTANCE
    if not (trusted and _is_finite(density, fit.x) and fit.value > density.floor(first)):
        return first, density.curvature(first, final=True)
    return fit.x, fit.curvature if fit.curvature.ndim == 2 else density.curvature(fit.x, final=True)


def _tuned(density: Density, x: np.ndarray, curvature: np.ndarray) -> Tuning:
    """Fit the map to the posterior at x.

    A positive parameter becomes linear from a standard deviation above zero. On a log scale,
    its linear dependence on the others would be a curved ridge.
    """
    space, metric = density.space, from_curvature(curvature)
    spread = metric.scale * np.sqrt(1 + metric.axes**2 @ (metric.lengths**2 - 1))
    spreads = unflatten(np.clip(spread * expit(x), 1e-20, 1), space.shapes)
    hinges = {name: spreads[name].astype(space.dtypes[name]) for name in space.tuning.hinges}
    diagonal = curvature if curvature.ndim == 1 else np.diag(curvature)
    derivatives = unflatten(np.stack([x, density.value_and_slope(x)[1], diagonal]), space.shapes)
    parts = density.level_parts(density.position(x))
    tuning = Tuning(
        hinges, {name: evidence_from(parts[name], *derivatives[name]) for name in parts}
    )
    # As JAX arrays, scalars too are arguments of compiled programs, and no part of their code.
    return jax.device_put(tuning)


def _shortened(density: Density, x: np.ndarray, metric: Metric) -> Metric:
    """Shorten the axes along which the density falls off sooner than its curvature says.

    At the mode of a funnel, the long axes are tangents to a ridge that bends away from them.
    """
    centre, lengths = density.value_and_slope(x)[0], metric.lengths.copy()
    allowed = 1.5 + 4 * np.finfo(np.float32).eps * abs(centre)
    # Axes are tried in groups, and a group is split only if it fails.
    groups = [np.flatnonzero(lengths > 1)]
    while groups:
        group = groups.pop()
        step = metric.scale * (metric.axes[:, group] @ lengths[group])
        ends = [density.value_and_slope(x + sign * step)[0] for sign in (-1, 1)]
        if np.mean(ends) - centre < allowed + len(group) / 2:
            continue
        if len(group) > 1:
            groups += [group[::2], group[1::2]]
        elif np.any(lengths[group] > 1):
            lengths[group] /= 2
            groups.append(group)
    return metric._replace(lengths=lengths)


def _is_finite(density: Density, x: np.ndarray) -> bool:
    value, slope = density.value_and_slope(x)
    return bool(np.isfinite(value) and np.isfinite(slope).all())
