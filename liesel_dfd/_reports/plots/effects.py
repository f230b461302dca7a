"""`plot_effect`."""

import itertools
import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import liesel.model as lsl
import numpy as np
import pandas as pd

from ..._model.labels import site_labels
from ..._model.nodes import LossNode, loss_node_of
from ..covariate_grid import CovariateGrid, is_quantity, values_of
from ..draws import posterior_of, takes_fit
from ..posterior import tails
from ..predictor import Predictor
from . import style
from .style import AS_TYPED, Axes

# Points along a curve. Each point of a network's curve is a sum over all answers.
_POINTS, _NETWORK_POINTS = 60, 9
_DRAWS, _NETWORK_DRAWS = 1000, 200
_MOST_CURVES = 7
_DASHES = ("-", "--", "-.", ":")


@takes_fit
def plot_effect(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    covariate: str | None = None,
    at: Mapping[str, Any] | None = None,
    sites: str | Iterable[str] | None = None,
    group: Any = None,
    level: float = 0.95,
    completions: int = 4096,
    seed: Any = 0,
    ax: Axes | None = None,
) -> Axes:
    """The mean against one covariate, with its posterior interval, as `predict` gives it.

    Other covariates and an offset stay at their median or their commonest label, and a random
    intercept at zero; the title lists them. In a network no answer is held fixed, so a curve is
    the covariate's whole effect on an item. An unordered item has a curve for each level.

    Parameters
    ----------
    target, results, level, completions, seed
        As in `predict`. More completions give smoother curves for a large network.
    covariate
        The name of a column of the covariates, unless there is only one.
    at
        Values for covariates. A list gives a curve for each value, as in ``{"sex": ["f", "m"]}``,
        which shows an interaction. For `covariate` itself, a list sets the points.
    sites
        The items to show. By default, up to seven curves: those that change most, against their
        uncertainty.
    group
        With `by`, the group to show. By default each has a curve.
    ax
        By default, those of a new figure.

    Examples
    --------
    >>> y = dfd.response(dfd.CMP(), [0, 3, 1, 2], covariates={"dose": [0, 1, 2, 3]})
    >>> draws = {"intercept": 0.0, "slopes": np.log([2.0]), "dispersion": 1.0}
    >>> dfd.plot_effect(lsl.Model([y]), draws).lines[0].get_ydata().round(2).tolist()
    [1.0, 2.0, 4.0, 8.0]
    """
    node, ends = loss_node_of(target), tails(level)
    grid = CovariateGrid(node)
    others = [name for name in grid.columns if name not in (grid.by, "offset")]
    if covariate is None and len(others) != 1:
        raise ValueError(
            f"Name one `covariate` of {others}."
            if others
            else f"{node.title} has no covariates to plot."
        )
    covariate = others[0] if covariate is None else str(covariate)
    column = grid.column(covariate, "covariate")
    alone = node.observations.codes.shape[1] == 1 or node.energy.independent(node.energy_inputs)
    values = _values(node, grid, covariate, at, group, _POINTS if alone else _NETWORK_POINTS)
    x = values[covariate]
    assert node.model is not None
    draws = grid.without_random_effects(posterior_of(results, node.model))
    sizes: Any = {"draws": _DRAWS if alone else _NETWORK_DRAWS, "completions": completions}
    predictor = partial(Predictor, node, draws, grid.newdata(values), seed=seed, **sizes)
    names, means, what = _means(node, predictor, sites)
    # Axes: entry, setting of the other covariates, point, draw.
    means = means.reshape(-1, len(x), *means.shape[1:]).transpose(2, 0, 1, 3)
    settings = _settings({name: own for name, own in values.items() if name != covariate})
    shown = np.arange(len(names)) if sites is not None else _clearest(means)
    ax = style.axes(ax, 6.5, 4.2)
    handles = _draw_curves(ax, x, column, means[shown], ends)
    ax.set_xlabel(covariate, **AS_TYPED)
    of = f" of {names[shown[0]]}" if len(shown) == 1 and node.labels else ""
    ax.set_ylabel(f"{what}{of}, with {style.percent(level)} interval", **AS_TYPED)
    if len(handles) > 1:
        parts = itertools.product([names[k] for k in shown] if len(shown) > 1 else [""], settings)
        style.legend(ax, handles, [style.shortened(", ".join(filter(None, p)), 40) for p in parts])
    held = [f"{k} = {_text(v[0])}" for k, v in values.items() if len(v) == 1 and k != covariate]
    if any("effects" in var.info for var in grid.variables):
        held.append("random intercept = 0")
    # With no-break spaces, so that a name stays on the line of its value.
    listed = ", ".join(text.replace(" ", "\N{NO-BREAK SPACE}") for text in held)
    lines = textwrap.wrap(f"At {listed}", 70, max_lines=4) if held else []
    if len(shown) < len(names):
        lines.insert(0, f"The {len(shown)} of {len(names)} that change most clearly")
    ax.set_title("\n".join(lines), fontsize="small", **AS_TYPED)
    return ax


def _draw_curves(
    ax: Axes, x: list[Any], column: pd.Series, means: np.ndarray, ends: list[float]
) -> list[Any]:
    """Bands over a rug of the data, or for labels, points with intervals."""
    handles, count = [], len(means) * means.shape[1]
    smooth = is_quantity(column) and len(x) > 1
    for number, (entry, setting) in enumerate(np.ndindex(means.shape[:2])):
        hue, form = (number, number) if 1 in means.shape[:2] else (entry, setting)
        colour, own = style.SERIES[hue % len(style.SERIES)], means[entry, setting]
        lower, upper = np.quantile(own, ends, axis=1)
        if smooth:
            handles += ax.plot(x, own.mean(1), color=colour, linestyle=_DASHES[form % len(_DASHES)])
            ax.fill_between(x, lower, upper, color=colour, alpha=0.2, linewidth=0)
        else:
            place = np.arange(len(x)) + 0.6 * (number - (count - 1) / 2) / count
            marker = style.MARKERS[form % len(style.MARKERS)]
            handles += ax.plot(place, own.mean(1), color=colour, marker=marker, linestyle="")
            ax.vlines(place, lower, upper, color=colour, linewidth=2)
    if smooth:
        seen = np.unique(np.quantile(column, np.linspace(0, 1, 500), method="nearest"))
        seen = seen[(min(x) <= seen) & (seen <= max(x))]
        ax.set_ylim(*(ax.get_ylim() - np.ptp(ax.get_ylim()) * np.array([0.02, 0])))
        rug: Any = {"transform": ax.get_xaxis_transform(), "linewidth": 0.6, "alpha": 0.5}
        ax.vlines(seen, 0, 0.02, color=style.ink(ax), **rug)
    else:
        texts = [style.shortened(_text(value), 24) for value in x]
        turned: Any = {"rotation": 40, "ha": "right"} if len(x) * max(map(len, texts)) > 55 else {}
        ax.set_xticks(range(len(x)), texts, **turned, **AS_TYPED)
        ax.set_xlim(-0.5, len(x) - 0.5)
    return handles


def _values(
    node: LossNode, grid: CovariateGrid, covariate: str, at: Any, group: Any, points: int
) -> dict[str, list[Any]]:
    """The values that each column takes, with `covariate` last."""
    if not isinstance(at, Mapping | None):
        raise TypeError(f"`at` must be a dict such as {{'age': 40}}, but got {at!r}.")
    if group is not None and grid.by is None:
        raise ValueError(f"`group` needs a model with `by`, which {node.title} does not have.")
    values = {name: [grid.typical(name)] for name in grid.columns if name != covariate}
    for name in filter(None, (grid.by, covariate)):
        values.pop(name, None)
        values[name] = values_of(grid.columns[name], points)
    for name, given in {**(at or {}), **({} if group is None else {grid.by: group})}.items():
        grid.column(name, "at")
        values[str(name)] = list(given) if np.ndim(given) else [given]
        if not values[str(name)]:
            raise ValueError(f"`at` has no value for {name!r}. Give one, or a list of them.")
    if is_quantity(grid.columns[covariate]):
        values[covariate].sort()
    return values


def _settings(values: Mapping[str, list[Any]]) -> list[str]:
    """A label for each combination of the values that vary."""
    varying = [[f"{k} = {_text(one)}" for one in own] for k, own in values.items() if len(own) > 1]
    return [", ".join(parts) for parts in itertools.product(*varying)]


def _text(value: Any) -> str:
    rounded = isinstance(value, float | np.floating) and abs(float(value)) < 1e4
    return f"{value:.4g}" if rounded else str(value)


def _means(
    node: LossNode, predictor: Callable[..., Predictor], sites: Any
) -> tuple[list[str], np.ndarray, str]:
    """The names of what has a curve; its draws, (rows, entries, draws); and what those are."""
    every = np.array(site_labels(node).names, object)
    unordered = node.energy.space.unordered_sites(len(every))
    if not unordered.any():
        one = predictor("mean", sites)
        return list(one.entries["site"]), one.draws(), "Mean"
    levels = predictor("distribution", sites)
    chosen, names, parts = levels.sites, [], []
    if len(some := every[chosen[~levels.unordered()]]):
        parts.append(predictor("mean", some).draws())
        names += list(some)
    if len(labelled := every[chosen[levels.unordered()]]):
        levels = predictor("distribution", labelled)
        parts.append(levels.draws())
        names += [
            f"{site} = {label}" for site, label in levels.entries[["site", "level"]].to_numpy()
        ]
    what = "Probability" if not len(some) else "Mean or probability" if len(labelled) else "Mean"
    return names, np.concatenate(parts, axis=1), what


def _clearest(means: np.ndarray) -> np.ndarray:
    """The entries whose curves span most posterior sds, in their own order."""
    spans = np.ptp(means.mean(3), axis=2) / (means.std(3).mean(2) + 1e-12)
    most = max(1, _MOST_CURVES // means.shape[1])
    return np.sort(np.argsort(-spans.max(1), kind="stable")[:most])
