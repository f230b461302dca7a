"""Centrality, and the network as a matrix and as a graph."""

import liesel.model as lsl
import networkx as nx
import numpy as np
import pandas as pd
import pytest

import liesel_dfd as dfd

FRAME = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (30, 4)), columns=[*"abcd"])
# Four draws of the edges ab, ac, ad, bc, bd, cd.
EDGES = np.array(
    [
        [1.0, -2, 0, 0.5, 0, 3],
        [2.0, -1, 0, -0.5, 0, 1],
        [1.0, -1, 0, 0, 0, 1],
        [4.0, -2, 1, 0, 0, 1],
    ]
)
DRAWS = {"coupling": EDGES.reshape(2, 2, 6)}
HALVES = {"left": ["a", "b"], "right": ["c", "d"]}
BY_HAND = {
    "strength": [[3, 3, 2, 7], [1.5, 2.5, 1, 4], [5.5, 2.5, 2, 3], [3, 1, 1, 2]],
    "expected_influence": [[-1, 1, 0, 3], [1.5, 1.5, 1, 4], [1.5, -0.5, 0, -1], [3, 1, 1, 2]],
    "bridge_strength": [[2, 1, 1, 3], [0.5, 0.5, 0, 0], [2.5, 1.5, 1, 2], [0, 0, 0, 1]],
    "bridge_expected_influence": [
        [-2, -1, -1, -1],
        [0.5, -0.5, 0, 0],
        [-1.5, -1.5, -1, -2],
        [0, 0, 0, 1],
    ],
}


@pytest.fixture(scope="module")
def model():
    return lsl.Model([dfd.response(dfd.Ising(), FRAME, coupling=dfd.spike_and_slab)])


def test_each_measure_is_summed_at_each_draw(model):
    table = dfd.centrality(model, DRAWS, communities=HALVES, level=0.5)
    assert list(table.index) == [(measure, site) for measure in BY_HAND for site in "abcd"]
    sums = np.concatenate(list(BY_HAND.values()))
    np.testing.assert_allclose(table["mean"], sums.mean(1))
    np.testing.assert_allclose(table["sd"], sums.std(1, ddof=1))
    np.testing.assert_allclose(table[["lower", "upper"]].T, np.quantile(sums, [0.25, 0.75], 1))
    assert list(dfd.centrality(model, DRAWS).index.unique("measure")) == list(BY_HAND)[:2]


def test_without_selection_the_noise_of_absent_edges_does_not_lift_the_interval_of_strength():
    model = lsl.Model([dfd.response(dfd.Ising(), FRAME)])
    noise = np.random.default_rng(0).normal([1, 0, 0, 0, 0, 0], 0.1, (2, 2000, 6))
    table = dfd.centrality(model, {"coupling": noise}).loc["strength"]
    np.testing.assert_allclose(table["lower"], [0.804, 0.804, 0, 0], atol=0.015)
    np.testing.assert_allclose(table["selected_edges"], [1, 1, 0, 0], atol=0.01)
    # The mean of a half-normal is 0.8 sds.
    np.testing.assert_allclose(table["mean"], [1.16, 1.16, 0.24, 0.24], atol=0.01)


def test_sites_are_compared_within_draws_and_a_tie_counts_for_neither(model):
    exceeds = dfd.compare_centrality(model, DRAWS)
    assert exceeds.loc["a"].tolist() == [0, 1, 0.5, 0.75]
    assert exceeds.loc["c"].tolist() == [0.25, 0.5, 0, 1]
    bridges = dfd.compare_centrality(model, DRAWS, measure="bridge_strength", communities=HALVES)
    assert (bridges.loc["b", "d"], bridges.loc["d", "b"]) == (0.5, 0.25)


@pytest.mark.parametrize(
    "communities",
    [
        [*"xxyy"],
        np.array([2, 2, 1, 1]),
        pd.Categorical([*"xxyy"]),
        [{"c", "d"}, {"a", "b"}],
        {"d": 0, "a": 1, "c": 0, "b": 1, "spare": 2},
        pd.Series([*"yxyx"], [*"dacb"]),
        {"right": FRAME.columns[2:], "left": ("b", "a")},
    ],
)
def test_communities_come_in_any_usual_form(model, communities):
    table = dfd.centrality(model, DRAWS, communities=communities)
    np.testing.assert_allclose(table.loc["bridge_strength", "mean"], [1.75, 0.25, 1.75, 0.25])


@pytest.mark.parametrize("sets", [{"x": ["a", "b"], "y": "c"}, ["x", "x", "y", None]])
def test_a_site_in_no_community_has_no_bridges(model, sets):
    table = dfd.centrality(model, DRAWS, communities=sets)
    np.testing.assert_allclose(table.loc["bridge_strength", "mean"], [1.5, 0.25, 1.75, np.nan])
    exceeds = dfd.compare_centrality(model, DRAWS, measure="bridge_strength", communities=sets)
    assert exceeds["d"].isna().all() and exceeds.loc["d"].isna().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"communities": {"x": ["a", "B"], "y": ["c", "d"]}}, "names 'B'.*leaves out 'b'"),
        ({"communities": {"x": ["a", "b"], "y": ["b", "c", "d"]}}, "twice"),
        ({"communities": [1, 1, 2]}, "3 labels.*4 sites"),
        ({"communities": "abcd"}, "must be a dict"),
        ({"communities": [1, 1, 1, 1], "measure": "bridge_strength"}, "two `communities`"),
        ({"measure": "bridge_strength"}, "two `communities`"),
        ({"measure": "betweenness"}, "expected_influence"),
    ],
)
def test_bad_options_are_refused(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dfd.compare_centrality(model, DRAWS, **options)


def test_the_matrix_and_the_graph_hold_the_selected_edges(model):
    draws = {"coupling": (EDGES + [0, 0, 0, 1, 0, 0] * (EDGES != 0)).reshape(2, 2, 6)}
    matrix = dfd.adjacency(model, draws)
    expected = [[0, 2, -1.5, 0], [2, 0, 0.5, 0], [-1.5, 0.5, 0, 1.5], [0, 0, 1.5, 0]]
    pd.testing.assert_frame_equal(matrix, pd.DataFrame(expected, [*"abcd"], [*"abcd"]))
    graph = dfd.to_networkx(model, draws)
    pd.testing.assert_frame_equal(nx.to_pandas_adjacency(graph), matrix)
    assert graph.edges["c", "a"]["size"] == 1.5 and graph.edges["b", "c"]["inclusion"] == 0.5
    assert nx.shortest_path(graph, "b", "c", "distance") == ["b", "a", "c"]
    assert "signed" in "".join(nx.generate_graphml(graph))
    inclusion = dfd.adjacency(model, draws, value="inclusion")
    np.testing.assert_array_equal(inclusion["a"], [np.nan, 1, 1, 0.25])
    assert (dfd.adjacency(model, draws, value="selected") == (matrix != 0)).all(axis=None)
    assert list(dfd.to_networkx(model, {"coupling": np.zeros((2, 2, 6))})) == [*"abcd"]
    with pytest.raises(ValueError, match="bayes_factor"):
        dfd.adjacency(model, draws, value="site_1")


def test_a_repulsion_on_a_given_graph_is_a_negative_influence():
    model = lsl.Model([dfd.response(dfd.CountMRF(edges=[(2, 0), (1, 2)]), FRAME)])
    draws = {"repulsion": np.full((2, 4, 2), [0.25, 0.5])}
    means = dfd.centrality(model, draws)["mean"]
    assert means["expected_influence"].tolist() == [-0.25, -0.5, -0.75, 0]
    assert dfd.adjacency(model, draws)["c"].tolist() == [-0.25, -0.5, 0, 0]
