"""`centrality` and `compare_centrality`: sums over a site's edges, at each posterior draw."""

from typing import Any

import liesel.model as lsl
import numpy as np
import pandas as pd
from scipy import sparse, special

from .draws import takes_fit
from .network import mean_weights, network_of, selected_weights
from .posterior import tails
from .posterior_statistics import Columns, convergence, location
from .sites import Communities, communities_of
from .summaries import Graph

MEASURES = ("strength", "expected_influence", "bridge_strength", "bridge_expected_influence")


def measure_draws(graph: Graph, measure: str, communities: Communities) -> np.ndarray:
    """Shape (sites, chain, draw), with NaN for the sites at which the measure has no meaning."""
    if measure not in MEASURES:
        raise ValueError(f"`measure` must be one of {list(MEASURES)}, but got {measure!r}.")
    count, draws = len(graph.sites), graph.draws
    counted, defined = np.ones(len(draws), bool), np.ones(count, bool)
    if measure.endswith("strength"):
        draws = np.abs(draws)
    else:
        counted &= graph.signed
        ends = [np.isin(range(count), graph.pairs[some]) for some in (graph.signed, ~graph.signed)]
        defined &= ends[0] | ~ends[1]
    if measure.startswith("bridge"):
        if len(communities.names) < 2:
            raise ValueError(
                f"{measure} needs two `communities` or more, such as {{'mood': ['sad', 'tired'], "
                f"'worry': ['tense']}}, but got {len(communities.names)}."
            )
        first, second = communities.codes[graph.pairs.T]
        counted &= (first != second) & (first >= 0) & (second >= 0)
        defined &= communities.codes >= 0
    cells = (graph.pairs.ravel(), np.arange(len(draws)).repeat(2))
    incidence = sparse.csr_array((counted.repeat(2) * 1.0, cells), (count, len(draws)))
    sums = (incidence @ draws.reshape(len(draws), -1)).reshape(count, *draws.shape[1:])
    return np.where(defined[:, None, None], sums, np.nan)


def measure_columns(graph: Graph, measure: str, communities: Communities, level: float) -> Columns:
    """The posterior of a measure at each site, and its value in the network that is drawn."""
    draws = measure_draws(graph, measure, communities)
    columns = location(draws, level) | convergence(draws)
    if measure.endswith("strength") and "bayes_factor" not in graph.table:
        # Where no draw of an edge is zero, each absent edge adds the size of its noise, and the
        # central interval lies above the truth. So the lower limit counts only the edges that
        # exclude zero by Bonferroni's rule over those of a site.
        z = -special.ndtri(tails(level)[0] / np.bincount(graph.pairs.ravel()).max())
        clear = np.abs(mean_weights(graph)) > z * graph.draws.std((1, 2))
        sure = graph._replace(draws=graph.draws * clear[:, None, None])
        least = measure_draws(sure, measure, communities)
        columns["lower"] = location(least, level)["lower"]
    drawn = graph._replace(draws=selected_weights(graph)[:, None, None])
    return columns | {"selected_edges": measure_draws(drawn, measure, communities).ravel()}


@takes_fit
def centrality(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    communities: Any = None,
    group: Any = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """The posterior of each site's strength and expected influence.

    Strength sums the absolute weights of a site's edges, and expected influence sums them with
    their signs. The bridge versions sum only the edges to other communities. All are calculated
    at each draw, from every edge, selected or not.

    Strength is best estimated under `spike_and_slab`. Under other priors each absent edge adds the
    size of its noise, so the ``mean`` runs high, and ``lower`` counts only edges clear of zero.

    An edge of an unordered column has no sign. It adds to strength but not to expected influence,
    which is NaN for that column itself.

    Parameters
    ----------
    target, results, group, level
        As in `edges`.
    communities
        Sets of sites: ``{"mood": ["sad", "tired"], ...}``, a dict or series from site to label, a
        label for each column in order, or a list of sets. A site that is in none has no bridges.

    Returns
    -------
    Rows by ``measure`` and ``site``, with the columns ``mean``, ``sd``, ``lower``, ``upper``,
    ``ess`` and ``rhat``; and ``selected_edges``, the measure in the network that `plot_network`
    draws. The measures are ``strength`` and ``expected_influence``, and with communities
    ``bridge_strength`` and ``bridge_expected_influence``.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), pd.DataFrame(np.eye(3), columns=[*"abc"]))])
    >>> draws = {"coupling": np.random.default_rng(0).normal([1, 2, -1], 0.1, (2, 100, 3))}
    >>> dfd.centrality(model, draws).loc["strength", "mean"].round(1).to_dict()
    {'a': 3.0, 'b': 2.0, 'c': 3.0}
    """
    graph = network_of(target, results, level, group)
    sets = communities_of(communities, graph.sites)
    tables = {
        measure: pd.DataFrame(measure_columns(graph, measure, sets, level), list(graph.sites))
        for measure in MEASURES[: 2 if communities is None else 4]
    }
    return pd.concat(tables, names=["measure", "site"])


@takes_fit
def compare_centrality(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    measure: str = "strength",
    communities: Any = None,
    group: Any = None,
) -> pd.DataFrame:
    """The posterior probability that the site of each row is more central than that of each column.

    `measure` names one of those in `centrality`, whose other arguments these are. Sites tie in
    draws where, say, neither has an edge, so two opposite entries can sum to less than 1.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), pd.DataFrame(np.eye(3), columns=[*"abc"]))])
    >>> draws = {"coupling": np.random.default_rng(0).normal([1, 2, -1], 0.1, (2, 100, 3))}
    >>> float(dfd.compare_centrality(model, draws).loc["a", "b"])
    1.0
    """
    graph = network_of(target, results, 0.95, group)
    draws = measure_draws(graph, measure, communities_of(communities, graph.sites))
    shares = np.array([(own > draws).mean((1, 2)) for own in draws])
    undefined = np.isnan(draws[:, 0, 0])
    shares[undefined] = shares[:, undefined] = np.nan
    return pd.DataFrame(shares, list(graph.sites), list(graph.sites))
