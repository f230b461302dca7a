"""`plot_differences`."""

from collections.abc import Mapping, Sequence
from typing import Any

import liesel.model as lsl
import numpy as np
import pandas as pd

from ..._families.network import Network
from ..._model.nodes import loss_node_of
from ..differences import comparisons
from ..draws import takes_fit
from ..network import network_of
from ..summaries import group_code
from . import style
from .networks import draw_network
from .style import Axes


@takes_fit
def plot_differences(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    groups: Sequence[Any] | None = None,
    communities: Any = None,
    cutoff: float = 0.0,
    maximum: float | None = None,
    positions: Mapping[str, Any] | str | None = None,
    labels: Mapping[str, str] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw the edges that `differences` selects, in the layout of the groups' own networks.

    An edge is solid and blue if its coupling is higher in the second of two `groups`, and dashed
    and orange if it is lower. With only two groups, they need not be named. The other arguments
    are those of `plot_network`.

    Examples
    --------
    >>> frame = pd.DataFrame({"cough": [1, 0, 0, 1], "fever": [0, 1, 0, 1]})
    >>> model = lsl.Model([dfd.response(dfd.Ising(), frame, by=["m", "m", "w", "w"])])
    >>> noise = np.random.default_rng(0).normal(0, 0.2, (2, 100, 1))
    >>> ax = dfd.plot_differences(model, {"coupling": noise, "coupling_difference": 1 + noise})
    >>> ax.get_title()
    '1 of 1 edges differ: 95% interval excludes 0'
    """
    node = loss_node_of(target)
    if not isinstance(family := node.family, Network):
        raise ValueError(
            f"Differences are drawn on a network, but {node.title} has a {type(family).__name__}. "
            "Use dfd.differences or dfd.plot_intervals."
        )
    (comparison,) = comparisons(target, results, name := family.coupling_name).values()
    names = comparison.groups
    pair = names if groups is None else groups
    if not pd.api.types.is_list_like(pair) or len(pair) != 2 or pair[0] == pair[1]:
        raise ValueError(f"`groups` must name two of {list(names)}, but got {groups!r}.")
    first, second = (group_code(node, group) for group in pair)
    shared = network_of(target, results, level)
    found = pd.DataFrame(comparison.columns(first, second, level, diagnose=False))
    draws = comparison.departures[second] - comparison.departures[first]

    # One difference may serve all edges, and an edge of a `MixedMRF` may have several.
    edge = family.edge_of(len(shared.sites))
    entries = np.arange(len(edge)) % len(found)
    flags = found[["selected", "comparable"]].iloc[entries].groupby(edge).any()
    sizes = np.zeros((len(flags), *draws.shape[1:]))
    np.add.at(
        sizes, edge, np.where(shared.signed[edge, None, None], draws[entries], draws[entries] ** 2)
    )
    sizes[~shared.signed] **= 0.5

    rule = f"{style.percent(level)} interval excludes 0"
    rule = "inclusion probability ≥ 0.5" if "inclusion" in found else rule
    title = f"{flags.selected.sum():,} of {flags.comparable.sum():,} edges differ: {rule}"
    if untold := np.sum(~flags.comparable):
        title += f"\n{untold:,} more cannot be compared"
    scale = "" if comparison.part.scale == "identity" else f"{comparison.part.scale} "
    return draw_network(
        shared._replace(table=flags.set_axis(shared.table.index), draws=sizes),
        title=title,
        what=f"Difference in {scale}{name}, {names[second]} − {names[first]}",
        positions=positions,
        layout_from=shared,
        communities=communities,
        cutoff=cutoff,
        maximum=maximum,
        labels=labels,
        ax=ax,
    )
