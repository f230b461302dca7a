"""`plot_couplings` and `plot_evidence`: a cell for each pair of sites."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import liesel.model as lsl
import numpy as np
from matplotlib.colors import LinearSegmentedColormap, to_rgb
from matplotlib.lines import Line2D

from ..draws import takes_fit
from ..network import as_matrix, mean_weights, network_of
from ..sites import Communities, communities_of
from ..summaries import Graph, graph_of
from . import drawing, style
from .drawing import Key, Lines
from .networks import DASHED, DOTTED, selection_rule, sites_of
from .style import AS_TYPED, BLUE, GREY, ORANGE, Axes

# The relative width, colour and dashes of each verdict.
_LINES = {
    "present": (1, BLUE, ()),
    "undecided": (0.6, "#d9a400", DASHED),
    "absent": (0.6, GREY, DOTTED),
}


def _matrix_axes(graph: Graph, ax: Axes | None, beside: float) -> Axes:
    """`beside` is the room for a key, in inches."""
    side = float(np.clip(3.3 + len(graph.sites) / 10, 4, 16))
    side += min(0.06 * max(map(len, graph.sites)), 2)
    return style.axes(ax, side + beside, side)


def _name_cells(ax: Axes, graph: Graph, sets: Communities) -> float:
    """Name rows and columns, community by community, and return a cell's size in points."""
    count, order = len(graph.sites), sets.order()
    names = [style.shortened(graph.sites[site], 40) for site in order]
    cell = style.size_in_points(ax).min() / count
    size = style.font_size(ax, 0.9 * cell)
    ax.set_xticks(range(count), names, rotation=90, fontsize=size, **AS_TYPED)
    ax.set_yticks(range(count), names, fontsize=size, **AS_TYPED)
    ax.tick_params(length=0)
    ax.grid(False)
    for border in np.flatnonzero(np.diff(sets.codes[order])) + 0.5:
        for line in (ax.axhline, ax.axvline):
            line(border, color=style.ink(ax), linewidth=0.7)
    return cell


def _mark(ax: Axes, where: np.ndarray, marker: str, cell: float, colour: Any) -> None:
    length = min(0.5 * cell, 10)
    y, x = np.nonzero(where)
    ax.scatter(x, y, s=length**2, marker=marker, color=colour, linewidths=length / 6)


@takes_fit
def plot_couplings(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    communities: Any = None,
    group: Any = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """A heat map of the couplings' posterior means, with the sign of each selected edge.

    A selected edge without a sign has a dot, and pairs that have no coupling are grey. The
    arguments are those of `plot_network`; `communities` sort the sites into blocks.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), np.eye(3))])
    >>> ax = dfd.plot_couplings(model, {"coupling": np.full((2, 100, 3), 0.5)})
    >>> ax.images[0].get_array()[0].tolist()
    [None, 0.5, 0.5]
    """
    graph = graph_of(target, results, level, diagnose=False, group=group)
    sets, mean = communities_of(communities, graph.sites), mean_weights(graph)
    order = np.ix_(sets.order(), sets.order())
    ax = _matrix_axes(graph, ax, beside=1)
    # Zero takes the colour of the background, so that absent edges recede in any style.
    colours = LinearSegmentedColormap.from_list(
        "couplings", [ORANGE, ax.get_facecolor(), BLUE], 255
    )
    largest = np.abs(mean).max() or 1.0
    image = ax.imshow(
        as_matrix(graph, mean, np.nan)[order],
        cmap=colours.with_extremes(bad=(GREY, 0.35)),
        vmin=-largest,
        vmax=largest,
        interpolation="nearest",
    )
    cell, selected = _name_cells(ax, graph, sets), graph.table["selected"].to_numpy(bool)
    signs = {"+": graph.signed & (mean > 0), "_": graph.signed & (mean < 0), ".": ~graph.signed}
    for marker, kind in signs.items():
        _mark(ax, as_matrix(graph, kind & selected)[order], marker, cell, style.ink(ax))
    marks = "+ and −" if graph.signed.all() else "+, − and • (no sign)"
    title = f"{style.group_prefix(group)}{marks}: {selection_rule(graph, level)}"
    style.title(ax, title)
    ax.figure.colorbar(image, ax=ax, shrink=0.7, label=f"Posterior mean {graph.input_name}")
    return ax


@takes_fit
def plot_evidence(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    threshold: float = 10.0,
    network: str | Sequence[str] | None = None,
    communities: Any = None,
    positions: Any = None,
    group: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Which edges are present, which absent and which undecided, by their inclusion Bayes factors.

    The couplings need a `spike_and_slab` prior.

    Parameters
    ----------
    target, results, communities, group, ax
        As in `plot_network`.
    threshold
        An edge is present from this Bayes factor up, and absent from its inverse down.
    network
        By default the plot is a matrix, with a cell for each pair. Name one or more of
        ``"present"``, ``"undecided"`` and ``"absent"`` to draw those edges as a network.
    positions
        For a network, as in `plot_network`, whose default layout it shares.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), np.eye(3), coupling=dfd.spike_and_slab)])
    >>> draws = {"coupling": 1.0 * (np.random.default_rng(0).random((2, 100, 3)) < [0, 0.4, 1])}
    >>> [text.get_text() for text in dfd.plot_evidence(model, draws).get_legend().get_texts()]
    ['1 present', '1 undecided', '1 absent']
    """
    if not isinstance(threshold, Real) or not 1 < threshold < np.inf:
        raise ValueError(f"`threshold` must be a Bayes factor above 1, but got {threshold!r}.")
    shown = [network] if isinstance(network, str) else network
    if shown is not None and not (isinstance(shown, Sequence) and shown and {*shown} <= {*_LINES}):
        raise ValueError(f"`network` must name some of {list(_LINES)}, but got {network!r}.")
    if shown is None and positions is not None:
        raise ValueError("A matrix has no `positions`. Pass network='present' with them, say.")
    graph = network_of(target, results, 0.95, group)
    if "bayes_factor" not in graph.table and group is not None:
        raise ValueError(
            "A group's own edges have no Bayes factors: each is a shared effect plus a difference. "
            "Leave out `group` for the evidence on shared edges, and see dfd.differences."
        )
    if "bayes_factor" not in graph.table:
        raise ValueError(
            "These edges have no inclusion Bayes factors, without which absence cannot be told "
            "from doubt. Fit the network with coupling=dfd.spike_and_slab."
        )
    factor = graph.table["bayes_factor"].to_numpy()
    present, absent = factor >= threshold, factor <= 1 / threshold
    verdicts = {"present": present, "undecided": ~present & ~absent, "absent": absent}
    labels = [f"{some.sum():,} {name}" for name, some in verdicts.items()]
    title = f"Inclusion Bayes factors: present from {threshold:g}, absent up to 1/{threshold:g}"
    title = style.group_prefix(group) + title
    if shown is None:
        return _evidence_matrix(graph, list(verdicts.values()), labels, title, communities, ax)
    shared = graph if group is None else network_of(target, results, 0.95)
    sites = sites_of(shared, positions, communities, None)
    width, drawn, key = float(np.clip(6 / np.sqrt(len(graph.sites)), 0.7, 2)), [], Key([], [])
    for (name, some), label in zip(verdicts.items(), labels, strict=True):
        share, colour, dashes = _LINES[name]
        one = Lines(graph.pairs[some], np.array([share * width]), np.ones(1), colour, dashes)
        if name in shown:
            drawn.insert(
                0,
                one._replace(
                    widths=one.widths.repeat(some.sum()), alphas=one.alphas.repeat(some.sum())
                ),
            )
            key.handles.extend(one.samples())
            key.labels.append(label)
    return drawing.draw(sites, drawn, key, title, True, ax)


def _evidence_matrix(
    graph: Graph,
    verdicts: list[np.ndarray],
    labels: list[str],
    title: str,
    communities: Any,
    ax: Axes | None,
) -> Axes:
    """The three colours differ in lightness too, so that they print in grey."""
    sets = communities_of(communities, graph.sites)
    ax = _matrix_axes(graph, ax, beside=1.2)
    colours = [to_rgb(BLUE), style.tint(ax, "#e6b400", 0.42), style.tint(ax, GREY, 0.12)]
    palette = np.array([*colours, style.tint(ax, GREY, 0.6)])
    cells = as_matrix(graph, np.argmax(verdicts, axis=0), -1)[np.ix_(sets.order(), sets.order())]
    ax.imshow(palette[cells], interpolation="nearest")
    borders = np.arange(len(cells) - 1) + 0.5
    for grid in (ax.hlines, ax.vlines):
        grid(borders, -0.5, len(cells) - 0.5, [ax.get_facecolor()], linewidth=0.6, zorder=1)
    _name_cells(ax, graph, sets)
    square: dict[str, Any] = {"linestyle": "", "marker": "s", "markersize": 10, "mew": 0.5}
    if np.sum(cells < 0) > len(cells):
        labels = [*labels, "not in the model"]
    handles = [Line2D([], [], mfc=one, mec=GREY, **square) for one in palette[: len(labels)]]
    style.legend(ax, handles, labels)
    style.title(ax, title)
    return ax
