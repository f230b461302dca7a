"""`plot_network` and `network_layout`."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import liesel.model as lsl
import numpy as np
import pandas as pd

from ..._data.columns import preview
from ..draws import takes_fit
from ..network import as_matrix, network_of, selected_weights
from ..sites import by_site, communities_of
from ..summaries import Graph
from . import drawing, layout, style
from .drawing import Key, Lines, Sites
from .style import BLUE, GREY, ORANGE, Axes

DASHED, DOTTED = (4.0, 1.6), (1.2, 1.4)


def selection_rule(graph: Graph, level: float) -> str:
    if "bayes_factor" in graph.table:
        return "inclusion probability ≥ 0.5"
    if "inclusion" in graph.table:
        return "included in this group"
    return f"{style.percent(level)} interval excludes 0"


@takes_fit
def network_layout(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    group: Any = None,
    level: float = 0.95,
    seed: int = 0,
) -> dict[str, tuple[float, float]]:
    """The points at which `plot_network` puts the sites, to pass as `positions` to other plots.

    Selected edges pull by the size of their weight, whatever its sign, and all sites repel each
    other. The same network gives the same layout; another `seed` may give another one.
    The other arguments are those of `edges`.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), pd.DataFrame(np.eye(3), columns=[*"abc"]))])
    >>> draws = {"coupling": np.random.default_rng(0).normal([0, 2, -1], 0.2, (2, 100, 3))}
    >>> list(dfd.network_layout(model, draws))
    ['a', 'b', 'c']
    """
    graph = network_of(target, results, level, group)
    points = _default_points(graph, seed).tolist()
    return {site: (x, y) for site, (x, y) in zip(graph.sites, points, strict=True)}


def _default_points(graph: Graph, seed: int = 0) -> np.ndarray:
    return layout.force_directed(as_matrix(graph, selected_weights(graph)), seed)


@takes_fit
def plot_network(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    communities: Any = None,
    rings: Any = None,
    cutoff: float = 0.0,
    maximum: float | None = None,
    positions: Mapping[str, Any] | str | None = None,
    labels: Mapping[str, str] | None = None,
    legend: bool = True,
    group: Any = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw the edges that `edges` selects, wider and darker the larger their weight.

    Positive edges are solid and blue, negative ones dashed and orange, and those without a sign
    dotted and grey. Names go in the discs if they fit, or else beside them. If there is no room
    for that either, the sites are numbered and listed below.

    Parameters
    ----------
    target, results, group, level
        As in `edges`.
    communities
        Sets of sites to colour, as in `centrality`. They do not move the sites.
    rings
        The table from `predictability`, or a share from 0 to 1 by site. It fills a ring around
        each site, clockwise from the top. Negative values leave it empty.
    cutoff
        Edges with a smaller absolute weight are left out. The sites stay where they are.
    maximum
        The weight of the widest line; by default the largest. Give plots that are to be compared
        the same one.
    positions
        A point (x, y) for each site's name, or ``"circle"``. By default, those of
        `network_layout`, which are the same for each `group`.
    labels
        Texts to show in place of the sites' names.
    legend
        Whether to explain the colours, rings and lines.
    ax
        By default, those of a new figure.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), np.eye(3))])
    >>> draws = {"coupling": np.random.default_rng(0).normal([0, 2, -1], 0.2, (2, 100, 3))}
    >>> dfd.plot_network(model, draws).get_title()
    '2 of 3 edges: 95% interval excludes 0'
    """
    graph = network_of(target, results, level, group)
    if isinstance(rings, pd.DataFrame):
        rings = _predictability_in(rings, group)
    count = f"{graph.table['selected'].sum():,} of {len(graph.table):,} edges"
    return draw_network(
        graph,
        title=f"{style.group_prefix(group)}{count}: {selection_rule(graph, level)}",
        what=f"Posterior mean {graph.input_name}",
        positions=positions,
        layout_from=graph if group is None else network_of(target, results, level),
        communities=communities,
        cutoff=cutoff,
        maximum=maximum,
        rings=rings,
        labels=labels,
        legend=legend,
        ax=ax,
    )


def draw_network(
    graph: Graph,
    *,
    title: str,
    what: str,
    positions: Any = None,
    layout_from: Graph | None = None,
    communities: Any = None,
    cutoff: float = 0.0,
    maximum: float | None = None,
    rings: Any = None,
    labels: Any = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The selected edges by the means of their draws. `what` says in the legend what those are."""
    if not isinstance(cutoff, Real) or not 0 <= cutoff < np.inf:
        raise ValueError(f"`cutoff` must be a number of at least 0, but got {cutoff!r}.")
    if maximum is not None and not (isinstance(maximum, Real) and 0 < maximum < np.inf):
        raise ValueError(f"`maximum` must be a positive number, but got {maximum!r}.")
    sites = sites_of(layout_from or graph, positions, communities, labels, rings)
    weights, chosen = selected_weights(graph), graph.table["selected"].to_numpy(bool)
    shown = chosen & (np.abs(weights) >= cutoff)
    largest = maximum or np.abs(weights).max() or 1.0
    widest = float(np.clip(36 / np.sqrt(len(graph.sites)), 3, 7))

    def lines(pairs: np.ndarray, sizes: np.ndarray, colour: str, dashes: Any) -> Lines:
        share = sizes / largest
        widths = 0.3 + widest * np.minimum(share, 1.5)
        return Lines(pairs, widths, np.minimum(0.2 + (share / 0.45) ** 2, 1), colour, dashes)

    drawn, key = [], Key([], [], what)
    for kind, text, *look in [
        (graph.signed & (weights > 0), "+{}", BLUE, ()),
        (graph.signed & (weights < 0), "−{}", ORANGE, DASHED),
        (~graph.signed, "{}, no sign", GREY, DOTTED),
    ]:
        if len(some := np.flatnonzero(kind & shown)):
            some = some[np.argsort(np.abs(weights[some]))]
            drawn.append(lines(graph.pairs[some], np.abs(weights[some]), *look))
            top = maximum or abs(weights[some[-1]])
            sizes = np.array([float(f"{top:.2g}"), float(f"{top / 4:.1g}")][: len(some)])
            key.handles.extend(lines(graph.pairs, sizes, *look).samples())
            key.labels.extend(text.format(f"{size:g}") for size in sizes)
    if hidden := np.sum(chosen & ~shown):
        title += f"\n{hidden:,} of them, weaker than {cutoff:g}, not shown"
    return drawing.draw(sites, drawn, key, title, legend, ax)


def sites_of(
    graph: Graph, positions: Any, communities: Any, labels: Any, rings: Any = None
) -> Sites:
    """The options of `plot_network` that concern the sites, checked."""
    sets, names = communities_of(communities, graph.sites), list(graph.sites)
    if labels is not None:
        given = by_site(labels, names, "labels")
        names = [old if pd.isna(new) else str(new) for old, new in zip(names, given, strict=True)]
    shares = () if rings is None else _shares(rings, graph.sites)
    if positions is None:
        points = _default_points(graph)
    elif isinstance(positions, str):
        if positions != "circle":
            raise ValueError(f"`positions` must be points by site or 'circle'; got {positions!r}.")
        points = layout.on_circle(sets.order())
    else:
        points = _given_points(positions, graph.sites)
    return Sites(points, names, sets, *shares)


def _given_points(positions: Any, sites: tuple[str, ...]) -> np.ndarray:
    given = by_site(positions, sites, "positions")
    if bad := [site for site, point in zip(sites, given, strict=True) if np.shape(point) != (2,)]:
        raise ValueError(f"`positions` needs a point (x, y) for every site, but lacks {bad[:8]}.")
    points = np.array(given, float)
    if not np.isfinite(points).all():
        raise ValueError("`positions` must be finite, but some are NaN or infinite.")
    return layout.into_square(points)


def _predictability_in(table: pd.DataFrame, group: Any) -> pd.Series:
    if "predictability" not in table:
        raise ValueError(
            "`rings` must be the table from dfd.predictability, or one column of shares, but got "
            f"a table of {preview(table.columns)}."
        )
    column = table["predictability"].rename("Predictability")
    if column.index.nlevels == 1:
        return column
    groups = {str(name): name for name in column.index.unique(0)}
    if group is None or str(group) not in groups:
        raise ValueError(f"`rings` has values for each group. Choose a `group` of {list(groups)}.")
    return column.loc[groups[str(group)]]


def _shares(rings: Any, sites: tuple[str, ...]) -> tuple[np.ndarray, str]:
    """How full each ring is, and what the legend calls that."""
    given = pd.Series(by_site(rings, sites, "rings"), list(sites), object)
    shares = pd.to_numeric(given, errors="coerce").astype(float)
    if len(bad := given[given.notna() & ~(shares <= 1)]):
        raise ValueError(
            f"`rings` must hold shares of at most 1, but has {bad.iloc[0]!r} for {bad.index[0]!r}."
        )
    return shares.clip(0).to_numpy(), str(getattr(rings, "name", None) or "Predictability")
