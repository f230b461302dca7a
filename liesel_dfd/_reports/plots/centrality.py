"""`plot_centrality`."""

from typing import Any

import liesel.model as lsl
import numpy as np

from ..centrality import measure_columns
from ..draws import takes_fit
from ..network import network_of
from ..sites import communities_of
from . import style
from .style import BLUE, GREY, Axes


@takes_fit
def plot_centrality(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    measure: str = "strength",
    communities: Any = None,
    sort: bool = True,
    group: Any = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The posterior mean and interval of one measure of `centrality`, for each site that has it.

    Parameters
    ----------
    target, results, communities, group, level
        As in `centrality`. Communities also colour the sites.
    measure
        ``"strength"``, ``"expected_influence"``, or one of them after ``"bridge_"``.
    sort
        Whether the most central site comes first. Otherwise sites keep their order, community by
        community, so that panels line up.
    ax
        By default, those of a new figure.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), pd.DataFrame(np.eye(3), columns=[*"abc"]))])
    >>> draws = {"coupling": np.random.default_rng(0).normal([1, 3, -2], 0.1, (2, 100, 3))}
    >>> [label.get_text() for label in dfd.plot_centrality(model, draws).get_yticklabels()]
    ['c', 'a', 'b']
    """
    graph = network_of(target, results, level, group)
    sets = communities_of(communities, graph.sites)
    table = measure_columns(graph, measure, sets, level)
    order = np.argsort(-table["mean"], kind="stable") if sort else sets.order()
    order = order[~np.isnan(table["mean"][order])]
    if not len(order):
        raise ValueError(f"No site has a {measure}, since no edge has a sign. Plot the strength.")
    names = [style.shortened(graph.sites[site], 40) for site in order]
    width = 4.5 + 0.07 * max(map(len, names)) + 1.2 * bool(sets.names)
    ax = style.axes(ax, width, max(2.2, 0.9 + (0.18 if len(order) < 50 else 0.11) * len(order)))
    ax.axvline(0, color=GREY, linewidth=0.8)
    colours: Any = style.community_colours(sets) if sets.names else [BLUE]
    handles = []
    for code in [*range(len(sets.names)), -1]:
        rows = np.flatnonzero(sets.codes[order] == code)
        mean, lower, upper = (table[column][order[rows]] for column in ("mean", "lower", "upper"))
        marker = style.MARKERS[max(code, 0) % len(style.MARKERS)]
        ax.hlines(rows, lower, upper, color=colours[code], linewidth=2)
        look: Any = {"marker": marker, "markersize": 5, "mec": style.ink(ax), "mew": 0.5}
        handles += ax.plot(mean, rows, linestyle="", color=colours[code], **look)
    style.label_rows(ax, names)
    ax.grid(axis="y", color=GREY, alpha=0.2, linewidth=0.5)
    ax.set_axisbelow(True)
    ax.set_xlabel(f"Posterior mean and {style.percent(level)} interval")
    title = style.group_prefix(group) + measure.replace("_", " ").capitalize()
    style.title(ax, title)
    if sets.names:
        style.legend(ax, handles[:-1], sets.names)
    return ax
