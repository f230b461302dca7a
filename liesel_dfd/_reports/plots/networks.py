"""`plot_network` and `plot_couplings`."""

from collections.abc import Mapping
from typing import Any

import liesel.model as lsl
import numpy as np

from ..draws import takes_fit
from ..summaries import Graph, graph_of
from . import style
from .style import AS_TYPED, BLUE, GREY, ORANGE, Axes

# Up to this many sites, horizontal names around a circle do not run into each other.
_FEW_SITES = 12


def _rule(graph: Graph, level: float) -> str:
    if "inclusion" in graph.table:
        return "inclusion probability ≥ 0.5"
    return f"{style.percent(level)} interval excludes 0"


@takes_fit
def plot_network(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    level: float = 0.95,
    positions: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the edges that `edges` selects: solid if positive, dashed if negative.

    A line's width follows the size of the posterior mean. Sites without an edge are hollow.

    Parameters
    ----------
    target, results, level
        As in `edges`.
    positions
        A point (x, y) for each site's name, such as a NetworkX layout. By default the sites lie
        on a circle, clockwise from the top, so that figures of the same data can be compared.
    ax
        By default, those of a new figure.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), np.eye(3))])
    >>> draws = {"coupling": np.random.default_rng(0).normal([0, 2, -1], 0.2, (2, 100, 3))}
    >>> dfd.plot_network(model, draws).get_title()
    '2 of 3 edges: 95% interval excludes 0'
    """
    from matplotlib.collections import LineCollection
    from matplotlib.lines import Line2D

    graph = graph_of(target, results, level, diagnose=False)
    count, chosen = len(graph.sites), graph.table["selected"].to_numpy()
    angles = np.pi / 2 - 2 * np.pi * np.arange(count) / count
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    points = circle if positions is None else _points(positions, graph.sites)
    side = float(np.clip(3.5 + count / 12, 5, 14))
    ax = style.axes(ax, side + 0.5, side + 0.5)
    mean, pairs = graph.table["mean"].to_numpy()[chosen], graph.pairs[chosen]
    largest = np.abs(mean).max(initial=0) or 1.0
    thickest = float(np.clip(30 / np.sqrt(len(mean) + 1), 1.5, 4.5))

    def stroke(value: float) -> dict[str, Any]:
        return {
            "linewidth": thickest * (0.15 + 0.85 * abs(value) / largest),
            "color": BLUE if value > 0 else ORANGE,
            "linestyle": "solid" if value > 0 else (0, (3, 1.5)),
        }

    radial = positions is None and count > _FEW_SITES
    curves = _curves(points[pairs], bent=radial)
    for sign in (mean > 0, mean < 0):
        if sign.any():
            widths = [stroke(value)["linewidth"] for value in mean[sign]]
            look: dict[str, Any] = stroke(mean[sign][0]) | {"linewidth": widths}
            ax.add_collection(LineCollection(list(curves[sign]), alpha=0.9, **look))
    room = style.size_in_points(ax).min()
    size = style.font_size(ax, 2 * room / count)
    joined = np.isin(np.arange(count), pairs)
    fill = [style.ink(ax) if is_joined else ax.get_facecolor() for is_joined in joined]
    x, y = points.T
    ax.scatter(x, y, s=0.7 * size**2, facecolors=fill, edgecolors=style.ink(ax), zorder=3)
    outwards = circle if positions is None else np.tile([0.0, 1.0], (count, 1))
    for name, point, direction in zip(graph.sites, points, outwards, strict=True):
        _name_site(ax, name, point, direction, size, radial)
    # Leave room for the names inside the axes. A letter is about 0.6 of the font's size wide.
    longest = 0.6 * size * max(map(len, graph.sites)) + size
    wide = 1 / max(0.4, 1 - 2 * longest / room)
    high = wide if radial else 1 / max(0.4, 1 - 6 * size / room)
    ax.set(xlim=(-wide, wide), ylim=(-high, high), aspect="equal")
    ax.set_axis_off()
    ax.set_title(f"{len(mean):,} of {len(chosen):,} edges: {_rule(graph, level)}")
    samples = [v for v in largest * np.array([1, 1 / 3, -1 / 3, -1]) if (v * mean > 0).any()]
    if samples:
        handles = [Line2D([], [], **stroke(value)) for value in samples]
        style.legend(
            ax,
            handles,
            [f"{value:+.2g}".replace("-", "−") for value in samples],
            title=f"Posterior mean {graph.input_name}",
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            ncols=len(samples),
            handlelength=3.5,
            columnspacing=1,
        )
    return ax


def _points(positions: Mapping[str, Any], sites: tuple[str, ...]) -> np.ndarray:
    """The given positions, scaled into the square from -1 to 1."""
    by_name = {str(name): point for name, point in dict(positions).items()}
    # The site TP53[WT] is also known by its column's name.
    sites = tuple(name if name in by_name else name.rsplit("[", 1)[0] for name in sites)
    if bad := [name for name in sites if np.shape(by_name.get(name, ())) != (2,)]:
        raise ValueError(f"`positions` needs a point (x, y) for every site, but lacks {bad[:8]}.")
    points = np.array([by_name[name] for name in sites], float)
    if not np.isfinite(points).all():
        raise ValueError("`positions` must be finite, but some are NaN or infinite.")
    points -= (points.min(0) + points.max(0)) / 2
    return points / (np.abs(points).max() or 1)


def _curves(ends: np.ndarray, bent: bool) -> np.ndarray:
    """Lines between the ends. Bending them inwards shows those between neighbours on a circle."""
    first, second = ends[:, None, 0], ends[:, None, 1]
    middle, along = (first + second) / 2, np.linspace(0, 1, 24)[:, None]
    if bent:
        middle = (
            middle * np.clip(0.85 - 0.4 * np.linalg.norm(first - second, axis=2), 0, 1)[:, None]
        )
    return (1 - along) ** 2 * first + 2 * along * (1 - along) * middle + along**2 * second


def _name_site(
    ax: Axes, name: str, point: np.ndarray, direction: np.ndarray, size: float, radial: bool
) -> None:
    x, y = np.round(direction, 6)
    place: dict[str, Any] = {
        "ha": "left" if x > 0 else "right" if x < 0 else "center",
        "va": "center" if x else "bottom" if y > 0 else "top",
    }
    if radial:
        turn = np.degrees(np.arctan2(y, x)) + (180 if x < 0 else 0)
        place = {"ha": "right" if x < 0 else "left", "va": "center", "rotation": turn}
    ax.annotate(
        name,
        tuple(point),
        tuple(0.8 * size * direction),
        textcoords="offset points",
        rotation_mode="anchor",
        fontsize=size,
        color=style.ink(ax),
        **place,
        **AS_TYPED,
    )


@takes_fit
def plot_couplings(
    target: lsl.Var | lsl.Model, results: Any = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """A heat map of the couplings' posterior means, with the sign of each selected edge.

    Pairs that have no coupling are grey. The arguments are those of `plot_network`.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), np.eye(3))])
    >>> ax = dfd.plot_couplings(model, {"coupling": np.full((2, 100, 3), 0.5)})
    >>> ax.images[0].get_array()[0].tolist()
    [None, 0.5, 0.5]
    """
    from matplotlib.colors import LinearSegmentedColormap

    graph = graph_of(target, results, level, diagnose=False)
    count, mean = len(graph.sites), graph.table["mean"].to_numpy()
    matrix = np.full((count, count), np.nan)
    matrix[tuple(graph.pairs.T)] = matrix[tuple(graph.pairs.T[::-1])] = mean
    side = float(np.clip(3.5 + count / 10, 4.5, 16))
    ax = style.axes(ax, side + 1, side)
    # Zero takes the colour of the background, so that absent edges recede in any style.
    colours = LinearSegmentedColormap.from_list(
        "couplings", [ORANGE, ax.get_facecolor(), BLUE], 255
    )
    largest = np.abs(mean).max() or 1.0
    image = ax.imshow(
        matrix,
        cmap=colours.with_extremes(bad=(GREY, 0.35)),
        vmin=-largest,
        vmax=largest,
        interpolation="nearest",
    )
    cell = style.size_in_points(ax).min() / count
    for marker, sign in (("+", mean > 0), ("_", mean < 0)):
        pairs = graph.pairs[sign & graph.table["selected"].to_numpy()]
        x, y = np.concatenate([pairs, pairs[:, ::-1]]).T
        length = min(0.6 * cell, 10)
        ax.scatter(x, y, s=length**2, marker=marker, color=style.ink(ax), linewidths=length / 6)
    size = style.font_size(ax, cell)
    ax.set_xticks(range(count), graph.sites, rotation=90, fontsize=size, **AS_TYPED)
    ax.set_yticks(range(count), graph.sites, fontsize=size, **AS_TYPED)
    ax.grid(False)
    ax.set_title(f"+ and −: {_rule(graph, level)}")
    ax.figure.colorbar(image, ax=ax, shrink=0.7, label=f"Posterior mean {graph.input_name}")
    return ax
