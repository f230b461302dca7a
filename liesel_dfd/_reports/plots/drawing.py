"""Discs, lines, names and legends: the picture of a network, whatever its lines stand for."""

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Wedge
from scipy.spatial import KDTree

from ..sites import Communities
from . import names, style
from .style import AS_TYPED, GREY, Axes

# A ring takes this share of a site's radius.
_RING = 0.24
_BENDS = (0.0, 0.08, -0.08, 0.16, -0.16, 0.24, -0.24)
_LONGEST_NAME = 80


class Sites(NamedTuple):
    """Points in the square from -1 to 1, and what is shown at them."""

    points: np.ndarray
    names: Sequence[str]
    communities: Communities
    rings: np.ndarray | None = None
    ring_title: str = ""


class Lines(NamedTuple):
    """Edges of one colour, with the lengths of their dashes and gaps, if any, in points."""

    pairs: np.ndarray
    widths: np.ndarray
    alphas: np.ndarray
    colour: Any
    dashes: tuple[float, ...] = ()

    def patterns(self) -> list[Any]:
        # Matplotlib multiplies dashes by the width, which would leave a short, wide line just one.
        return [
            (0, tuple(np.divide(self.dashes, max(width, 1) ** 0.75))) if self.dashes else "solid"
            for width in self.widths
        ]

    def samples(self) -> list[Line2D]:
        return [
            Line2D([], [], lw=width, alpha=alpha, c=self.colour, ls=pattern, solid_capstyle="butt")
            for width, alpha, pattern in zip(self.widths, self.alphas, self.patterns(), strict=True)
        ]


class Key(NamedTuple):
    """One legend."""

    handles: list[Any]
    labels: list[str]
    title: str = ""


def draw(
    sites: Sites, lines: Sequence[Lines], key: Key, title: str, legend: bool, ax: Axes | None
) -> Axes:
    """Legends go within the axes, so that panels do not run into each other."""
    own, count = ax is None, len(sites.points)
    side = 72 * float(np.clip(2.2 + 0.85 * np.sqrt(count), 4.6, 16))
    ax = style.axes(ax, side / 72, side / 72)
    ax.set_axis_off()
    style.title(ax, title)
    figure: Any = ax.get_figure(root=True)
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    width, height = style.size_in_points(ax)
    # In steps, so that figures and panels of about one size draw a weight equally wide.
    thinner = 1.0 if own else round(np.sqrt(min(width, side) / side) * 5) / 5
    lines = [some._replace(widths=thinner * some.widths) for some in lines]
    for handle in key.handles:
        handle.set_linewidth(thinner * handle.get_linewidth())
    texts = [style.shortened(text, _LONGEST_NAME) for text in sites.names]
    keys = [some for some in (_key_to_sites(ax, sites), key) if legend and some.handles]
    font = 0.9 * float(ax.xaxis.label.get_fontsize())
    for numbered in (False, True):
        if numbered:
            keys.append(_list_of(texts))
            texts = [str(number + 1) for number in range(count)]
        legends = [_legend(ax, some, width) for some in keys]
        below = sum(_height(ax, one) for one in legends)
        room = np.array([width, height if own else max(height - below, 0.6 * height)])
        if picture := _arrange(sites, lines, texts, room, font, must_fit=numbered):
            break
    assert picture is not None
    unit, top, bottom, floor = picture.unit, room[1] / 2, -room[1] / 2, room[1] / 2 - height
    if own:
        top, bottom, floor = picture.top, picture.bottom, picture.bottom - below
        figure.set_figheight(figure.get_figheight() + (top - floor - height) / 72)
    ax.set(xlim=np.array([-0.5, 0.5]) * width / unit, ylim=(floor / unit, top / unit))
    ax.set_aspect("equal", anchor="N")
    for one in legends:
        one.set_bbox_to_anchor((0, bottom / unit), ax.transData)
        bottom -= _height(ax, one)
    # The axes hold on to their latest legend alone.
    for one in legends[:-1]:
        ax.add_artist(one).set_clip_on(False)
    for some, curves in zip(lines, picture.curves, strict=True):
        if len(curves):
            look: Any = {"colors": some.colour, "linestyles": some.patterns(), "alpha": some.alphas}
            made = LineCollection(list(curves / unit), linewidths=some.widths, zorder=2, **look)
            ax.add_collection(made, autolim=False)
    _draw_discs(ax, sites, picture.radius / unit)
    _draw_names(ax, picture.names, unit)
    return ax


class _Picture(NamedTuple):
    """In points from the middle of the network. `unit` points make one unit of the axes."""

    unit: float
    radius: float
    curves: list[np.ndarray]
    names: names.Names
    bottom: float
    top: float


def _arrange(
    sites: Sites,
    lines: Sequence[Lines],
    texts: Sequence[str],
    room: np.ndarray,
    font: float,
    must_fit: bool,
) -> _Picture | None:
    """With the names in the discs if they fit, else beside them; None if there is no room."""
    span = np.maximum(np.ptp(sites.points, axis=0), 1e-9)
    # Not the least distance, so that two sites at one given point do not shrink all discs.
    nearest = np.quantile(KDTree(sites.points).query(sites.points, [2])[0], 0.1)
    core = 1 if sites.rings is None else 1 - _RING

    def scaled(margin: Any, share: float, most: float) -> tuple[float, float]:
        """The unit and the radius, for discs that take a share of the way to the next."""
        unit = float(np.min((room - 2 * margin) / (span + 2 * share * min(nearest, 0.4))))
        return unit, float(np.clip(share * nearest * unit, 2, most * font / core))

    unit, radius = scaled(2, 0.31 / core**0.7, 1.7)
    inside = must_fit or names.fit_inside(texts, core * radius, font)
    if not inside:
        texts = names.wrapped(texts)
        margin = np.minimum(names.extents(texts).max(0) * font * [0.6, 1] + 2, 0.14 * room)
        unit, radius = scaled(margin, 0.2 / core**1.5, 0.9)
    points = unit * sites.points
    curves = [_curves(points, some.pairs, radius, some.widths) for some in lines]
    if inside:
        size = min(names.size_inside(texts, core * radius), 1.1 * font)
        placed: names.Names | None = names.Names(texts, size, points)
    else:
        ink = np.concatenate([np.zeros((0, 3)), *map(_ink, lines, curves)])
        placed = names.beside(texts, points, radius, np.array([-room, room]) / 2, ink, font)
    if placed is None:
        return None
    half = names.extents(texts)[:, 1] * placed.size / 2
    heights = [points[:, 1] + sign * radius for sign in (-1, 1)]
    heights += [placed.centres[:, 1] + sign * half for sign in (-1, 1)]
    every = np.concatenate([*heights, *(some[..., 1].ravel() for some in curves)])
    return _Picture(
        unit, radius, curves, placed, every.min() - 0.7 * font, every.max() + 0.5 * font
    )


def _curves(points: np.ndarray, pairs: np.ndarray, radius: float, widths: np.ndarray) -> np.ndarray:
    """Straight lines, but bent where they would seem to end at a third site."""
    first, second = points[pairs[:, 0], None], points[pairs[:, 1], None]
    along, across = np.linspace(0, 1, 33)[:, None], (second - first)[..., ::-1] * [-1, 1]
    bulges = np.multiply.outer(_BENDS, 2 * along * (1 - along) * across)
    curves = first + along * (second - first) + bulges
    distance, site = KDTree(points).query(curves)
    third = (site != pairs[:, :1]) & (site != pairs[:, 1:])
    depth = third * np.clip(1.15 - (distance - widths[:, None] / 2) / radius, 0, None)
    beyond = (np.abs(curves) > np.abs(points).max(0) + radius).any((2, 3))
    cost = np.where(beyond, np.inf, depth.max(2) + 2 * np.abs(_BENDS)[:, None])
    return curves[cost.argmin(0), np.arange(len(pairs))]


def _ink(lines: Lines, curves: np.ndarray) -> np.ndarray:
    """Points along the lines, each with the area that it darkens."""
    step = np.linalg.norm(curves[:, -1] - curves[:, 0], axis=1) / curves.shape[1]
    amount = (step * lines.widths * lines.alphas).repeat(curves.shape[1])
    return np.column_stack([curves.reshape(-1, 2), amount])


def _draw_discs(ax: Axes, sites: Sites, radius: float) -> None:
    colours = style.community_colours(sites.communities)[sites.communities.codes]
    core = radius if sites.rings is None else (1 - _RING) * radius
    patches: list[Any] = []
    for number, (point, colour) in enumerate(zip(sites.points, colours, strict=True)):
        if sites.rings is not None and not np.isnan(share := sites.rings[number]):
            patches.append(Circle(point, radius, fc=style.tint(ax, GREY, 0.35), lw=0))
            patches.append(Wedge(point, radius, 90 - 360 * share, 90, fc=_ring_colour(ax), lw=0))
        rim = 0.7 * colour if sites.rings is None else ax.get_facecolor()
        patches.append(Circle(point, core, fc=_fill(colour), ec=rim, lw=0.9))
    discs = PatchCollection(patches, match_original=True, zorder=3, clip_on=False)
    discs.set_in_layout(False)
    ax.add_collection(discs, autolim=False)


def _fill(colour: Any) -> Any:
    """Pale in any style, to set off a name in black."""
    return 0.5 + 0.5 * colour


def _ring_colour(ax: Axes) -> Any:
    return style.tint(ax, style.ink(ax), 0.75)


def _draw_names(ax: Axes, placed: names.Names, unit: float) -> None:
    if placed.leaders:
        leaders = [line / unit for line in placed.leaders]
        made = LineCollection(leaders, colors=style.ink(ax), linewidths=0.5, zorder=4)
        ax.add_collection(made, autolim=False)
    look: dict[str, Any] = {"ha": "center", "va": "center_baseline", "color": "black"}
    if placed.beside:
        look |= {
            "va": "center",
            "color": style.ink(ax),
            "bbox": {
                "fc": ax.get_facecolor(),
                "alpha": 0.75,
                "lw": 0,
                "boxstyle": "round,pad=0.08",
            },
        }
    texts = [
        ax.text(x, y, text, size=placed.size, zorder=5, in_layout=False, **look, **AS_TYPED)
        for text, (x, y) in zip(placed.texts, placed.centres / unit, strict=True)
    ]
    ax.add_artist(_Rescaler(texts, placed.size / unit))


class _Rescaler(Artist):
    """Keeps names in proportion to the discs, and so apart, when the axes change size."""

    zorder = -np.inf

    def __init__(self, texts: Sequence[Any], size: float) -> None:
        super().__init__()
        self.texts, self.size, self.scale = texts, size, texts[0].get_fontsize()
        self.set_in_layout(False)

    def draw(self, renderer: Any) -> None:
        ax: Any = self.axes
        unit = abs(np.diff(ax.transData.transform([(0, 0), (1, 0)])[:, 0])[0])
        scale = self.size * unit * 72 / ax.figure.dpi
        # By a factor, so that a size which the user has set stays.
        for text in self.texts:
            text.set_fontsize(text.get_fontsize() * scale / self.scale)
        self.scale = scale


def _key_to_sites(ax: Axes, sites: Sites) -> Key:
    colours, labels = style.community_colours(sites.communities), [*sites.communities.names]
    disc: dict[str, Any] = {"linestyle": "", "marker": "o", "markersize": 9}
    handles = [Line2D([], [], mfc=_fill(one), mec=0.7 * one, **disc) for one in colours[:-1]]
    if sites.rings is not None:
        handles.append(Line2D([], [], mfc="none", mec=_ring_colour(ax), mew=2, **disc))
        labels.append(sites.ring_title)
    return Key(handles, [textwrap.fill(label, 40) for label in labels])


def _list_of(texts: Sequence[str]) -> Key:
    entries = [f"{number}  {text}" for number, text in enumerate(texts, 1)]
    return Key([Line2D([], [], visible=False)] * len(texts), entries)


def _legend(ax: Axes, key: Key, width: float) -> Legend:
    """In as few rows as fit the width."""
    shown = key.handles[0].get_visible()
    handle = 0.0 if not shown else 1.0 if key.handles[0].get_marker() == "o" else 2.6
    size = float(ax.xaxis.label.get_fontsize()) * (0.85 if shown else 0.7)
    entries = (names.extents(key.labels)[:, 0] * 1.04 + handle + 1.5) * size

    def needs(columns: int) -> float:
        return sum(column.max() for column in np.array_split(entries, columns))

    most = max([1, *(n for n in range(1, len(entries) + 1) if needs(n) <= width)])
    columns = int(np.ceil(len(entries) / np.ceil(len(entries) / most)))
    legend = ax.legend(
        key.handles,
        key.labels,
        title=key.title,
        loc="upper center",
        ncols=columns,
        frameon=False,
        fontsize=size,
        title_fontsize=size,
        handlelength=handle,
        handletextpad=0.5,
        columnspacing=1.0,
        labelspacing=0.5 if shown else 0.25,
        borderaxespad=0,
    )
    return style.as_typed(ax, legend)


def _height(ax: Axes, legend: Legend) -> float:
    return legend.get_window_extent().height * 72 / ax.figure.dpi
