"""`adjacency` and `to_networkx`: a fitted network in the forms that other software reads."""

from typing import Any

import liesel.model as lsl
import networkx as nx
import numpy as np
import pandas as pd

from .draws import takes_fit
from .summaries import Graph, graph_of


def network_of(
    target: lsl.Var | lsl.Model,
    results: Any,
    level: float,
    group: Any = None,
    diagnose: bool = False,
) -> Graph:
    """The graph, with weights that are positive where two sites go together."""
    graph = graph_of(target, results, level, diagnose, group=group)
    if graph.input_name == "repulsion":
        return graph._replace(draws=-graph.draws, input_name="association (−repulsion)")
    return graph


def mean_weights(graph: Graph) -> np.ndarray:
    return graph.draws.mean((1, 2), float)


def selected_weights(graph: Graph) -> np.ndarray:
    """The posterior means of the selected edges, and zero for the others."""
    return np.where(graph.table["selected"], mean_weights(graph), 0.0)


def as_matrix(graph: Graph, values: np.ndarray, elsewhere: Any = 0) -> np.ndarray:
    """A value for each edge, as a symmetric matrix over the sites."""
    matrix = np.full((len(graph.sites),) * 2, elsewhere, values.dtype)
    first, second = graph.pairs.T
    matrix[first, second] = matrix[second, first] = values
    return matrix


@takes_fit
def adjacency(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    value: str = "weight",
    group: Any = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """The network as a symmetric matrix, with the sites' names on both axes.

    Parameters
    ----------
    target, results, group, level
        As in `edges`.
    value
        ``"weight"`` is what `plot_network` draws: the posterior mean of each selected edge, and 0
        elsewhere. Or a column of `edges`, such as ``"mean"`` or ``"inclusion"``, with NaN (for
        flags, False) on the diagonal and for pairs that have no coupling.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), pd.DataFrame(np.eye(3), columns=[*"abc"]))])
    >>> draws = {"coupling": np.random.default_rng(0).normal([0, 2, -1], 0.1, (2, 100, 3))}
    >>> dfd.adjacency(model, draws).round(1)
         a    b    c
    a  0.0  0.0  2.0
    b  0.0  0.0 -1.0
    c  2.0 -1.0  0.0
    """
    graph = network_of(target, results, level, group, diagnose=value in ("ess", "rhat"))
    columns = ["weight", *graph.table.select_dtypes(["number", bool]).columns]
    if value not in columns:
        raise ValueError(f"`value` must be one of {columns}, but got {value!r}.")
    if value == "weight":
        matrix = as_matrix(graph, selected_weights(graph))
    else:
        values = graph.table[value].to_numpy()
        matrix = as_matrix(graph, values, False if values.dtype == bool else np.nan)
    return pd.DataFrame(matrix, list(graph.sites), list(graph.sites))


@takes_fit
def to_networkx(
    target: lsl.Var | lsl.Model, results: Any = None, *, group: Any = None, level: float = 0.95
) -> nx.Graph:
    """The selected edges as a NetworkX graph, which has every site as a node.

    The arguments are those of `edges`.

    Returns
    -------
    A graph whose edges carry the columns of `edges`, the ``weight`` of `adjacency`, and whether
    it is ``signed``. Most of NetworkX's algorithms need positive numbers, so there are also its
    ``size``, or absolute value, and the ``distance`` 1 / size.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), pd.DataFrame(np.eye(3), columns=[*"abc"]))])
    >>> draws = {"coupling": np.random.default_rng(0).normal([0, 2, -1], 0.1, (2, 100, 3))}
    >>> list(dfd.to_networkx(model, draws).edges)
    [('a', 'c'), ('b', 'c')]
    """
    graph = network_of(target, results, level, group, diagnose=True)
    table = graph.table.assign(weight=mean_weights(graph), signed=graph.signed).query("selected")
    table = table.assign(size=table["weight"].abs(), distance=1 / table["weight"].abs())
    network = nx.empty_graph(graph.sites)
    network.add_edges_from(
        (row.pop("site_1"), row.pop("site_2"), row) for row in table.to_dict("records")
    )
    return network
