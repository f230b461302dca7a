"""The figures of a network: its layout, lines, names and rings, the evidence, and centrality."""

import io
import itertools
import pickle
from functools import partial

import liesel.model as lsl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import slow_except
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.legend import Legend
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import pdist

import liesel_dfd as dfd

CORNERS = {"a": (0, 0), "b": (2, 0), "c": (2, 2), "d": (0, 2)}


@pytest.fixture(autouse=True)
def _close_figures():
    plt.close("all")
    yield
    plt.close("all")


def network(names, means, inclusion=1.0, **options):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (30, len(names))), columns=names)
    on = np.arange(200).reshape(2, 100, 1) < 200 * np.asarray(inclusion)
    return lsl.Model([dfd.response(dfd.Ising(), frame, **options)]), {"coupling": on * means}


def clustered(names, clusters):
    """Strong edges of either sign within clusters, and nearly as many weak ones between them."""
    rng, cluster = np.random.default_rng(1), np.arange(len(names)) % clusters
    within = pdist(cluster[:, None]) == 0
    present = rng.random(len(within)) < np.where(within, 0.8, 0.6 / clusters)
    sizes = np.where(within, 1, 0.3) * rng.uniform(0.5, 1.5, len(within))
    return *network(names, present * sizes * rng.choice([-1, 1], len(within))), cluster


@pytest.fixture(scope="module")
def square():
    return network([*"abcd"], np.array([1.0, 0, -0.5, 0.1, 0, 0]))


def lines_of(ax):
    return [some for some in ax.collections if isinstance(some, LineCollection)]


def ends_of(lines):
    return np.array([segment[[0, -1]] for segment in lines.get_segments()])


def legend_of(ax):
    return [text.get_text() for legend in ax.findobj(Legend) for text in legend.get_texts()]


def test_the_layout_shows_clusters_that_it_was_not_told_of():
    model, draws, cluster = clustered([f"x{i}" for i in range(20)], 4)
    for seed in range(3):
        points = np.array(list(dfd.network_layout(model, draws, seed=seed).values()))
        found = fcluster(linkage(points, "ward"), 4, "maxclust")
        assert len(set(zip(found, cluster, strict=True))) == 4
        assert pdist(points).min() > 0.15


def test_the_layout_repeats_and_is_shared(square):
    positions = dfd.network_layout(*square)
    assert dfd.network_layout(square[0], {"coupling": -8 * square[1]["coupling"]}) == positions
    for options in ({}, {"cutoff": 0.7, "communities": [1, 2, 1, 2]}, {"positions": positions}):
        ax = dfd.plot_network(*square, **options)
        np.testing.assert_allclose([t.get_position() for t in ax.texts], [*positions.values()])


def test_lines_show_sign_by_dashes_and_size_by_width_and_shade(square):
    positive, negative = lines_of(dfd.plot_network(*square, positions=CORNERS))
    np.testing.assert_allclose(ends_of(positive), [[[1, -1], [1, 1]], [[-1, -1], [1, -1]]])
    np.testing.assert_allclose(ends_of(negative), [[[-1, -1], [-1, 1]]])
    assert positive.get_linestyle()[0][1] is None and negative.get_linestyle()[0][1] is not None
    (weak, strong), (middle,) = positive.get_linewidth(), negative.get_linewidth()
    assert (strong - middle) / (middle - weak) == pytest.approx(0.5 / 0.4)
    assert positive.get_colors()[0, 3] < 0.3 and positive.get_colors()[1, 3] == 1


def test_a_cutoff_is_declared_and_a_maximum_fixes_the_scale(square):
    ax = dfd.plot_network(*square, cutoff=0.2)
    assert sum(len(some.get_segments()) for some in lines_of(ax)) == 2
    assert "1 of them, weaker than 0.2, not shown" in ax.get_title()
    halved = dfd.plot_network(square[0], {"coupling": square[1]["coupling"] / 2}, maximum=1)
    assert lines_of(halved)[0].get_linewidth()[1] == lines_of(ax)[1].get_linewidth()[0]


def test_a_line_bends_round_a_site_in_its_way(square):
    row = {"a": (0, 0), "c": (1, 0), "b": (2, 0), "d": (1, 1)}
    ax = dfd.plot_network(*square, positions=row)
    disc = ax.findobj(PatchCollection)[0].get_paths()[2]
    assert not disc.contains_points(lines_of(ax)[0].get_segments()[1]).any()


def test_communities_colour_the_discs_and_rings_fill_clockwise(square):
    ax = dfd.plot_network(*square, communities={"$x": ["a", "c"], "_y$": ["b"]})
    a, b, c, d = map(tuple, ax.findobj(PatchCollection)[0].get_facecolor())
    assert a == c and len({a, b, d}) == 3 and legend_of(ax)[:2] == ["$x", "_y$"]
    table = pd.DataFrame({"predictability": [0.25, -0.1, np.nan, 0.75]}, [*"abcd"])
    ax = dfd.plot_network(*square, positions=CORNERS, rings=table)
    paths = ax.findobj(PatchCollection)[0].get_paths()
    quadrants = 0.01 * np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
    for wedge, centre, filled in [(1, (-1, -1), 1), (4, (1, -1), 0), (8, (-1, 1), 3)]:
        assert (paths[wedge].contains_points(centre + quadrants) == (np.arange(4) < filled)).all()
    assert "Predictability" in legend_of(ax)


NAMES = {"short": "x{}", "long": "low $ mood {}", "sentences": "I often feel that {} is too much"}


CROWDS = [(6, "sentences"), (25, "long"), (25, "sentences"), (60, "short"), (100, "long")]


@pytest.mark.parametrize("crowd", slow_except(CROWDS, CROWDS[1]), ids=str)
def test_names_do_not_collide_even_after_resizing(crowd):
    sites, kind = crowd
    names = [NAMES[kind].format(i) for i in range(sites)]
    model, draws, cluster = clustered(names, int(sites**0.5))
    for given in (None, plt.subplots(figsize=(4, 4))[1]):
        ax = dfd.plot_network(model, draws, communities=cluster, ax=given)
        shown = " ".join([text.get_text() for text in ax.texts] + legend_of(ax))
        assert all(name in shown.replace("\n", " ") for name in names)
        for factor in (1, 0.7):
            ax.figure.set_size_inches(factor * ax.figure.get_size_inches())
            ax.figure.set_dpi(300)
            ax.figure.draw_without_rendering()
            boxes = [text.get_window_extent() for text in ax.texts]
            assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_a_figure_can_be_pickled_and_saved_as_vectors(square):
    ax = dfd.plot_network(*square, labels={"a": "<b>$a$</b>"}, positions="circle")
    text = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        pickle.loads(pickle.dumps(ax.figure)).savefig(text, format="svg")
    assert "&lt;b&gt;$a$&lt;/b&gt;" in text.getvalue()


def test_evidence_goes_by_bayes_factors_and_not_by_probabilities():
    prior = partial(dfd.spike_and_slab, rate=0.2)
    # At prior odds of 1 / 4, the factors are 12, 4, 0.21, 0.08, and two capped ones.
    fit = network([*"abcd"], np.ones(6), [0.75, 0.5, 0.05, 0.02, 0, 1], coupling=prior)
    ax = dfd.plot_evidence(*fit)
    assert legend_of(ax) == ["2 present", "2 undecided", "2 absent"]
    colours = np.array([handle.get_markerfacecolor() for handle in ax.get_legend().legend_handles])
    cells = ax.images[0].get_array()[np.triu_indices(4, 1)]
    np.testing.assert_allclose(cells, colours[[0, 1, 1, 2, 2, 0]])
    assert legend_of(dfd.plot_evidence(*fit, threshold=3)) == [
        "3 present",
        "0 undecided",
        "3 absent",
    ]
    (absent,) = lines_of(dfd.plot_evidence(*fit, network="absent", positions=CORNERS))
    np.testing.assert_allclose(ends_of(absent), [[[1, -1], [1, 1]], [[1, -1], [-1, 1]]])


def test_the_centrality_plot_shows_the_table():
    fit = network([*"abcd"], np.array([1.0, 0, -2, 0.5, 0, 4]), [1, 1, 0.6, 0.3, 1, 0.9])
    ax = dfd.plot_centrality(*fit, measure="expected_influence")
    table = dfd.centrality(*fit).loc["expected_influence"].sort_values("mean", ascending=False)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(table.index)
    np.testing.assert_allclose(ax.lines[-1].get_xdata(), table["mean"])
    np.testing.assert_allclose(ends_of(ax.collections[0])[..., 0], table[["lower", "upper"]])


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        (dfd.plot_network, {"cutoff": -1}, "at least 0"),
        (dfd.plot_network, {"maximum": 0}, "positive"),
        (dfd.plot_network, {"positions": "spring"}, "circle"),
        (dfd.plot_network, {"positions": CORNERS | {"a": (0, np.nan)}}, "finite"),
        (dfd.plot_network, {"rings": {"a": 35}}, "at most 1"),
        (dfd.plot_network, {"rings": pd.DataFrame({"R2": [1]})}, "dfd.predictability"),
        (dfd.plot_network, {"labels": {"A": "anger"}}, "does not have"),
        (dfd.plot_evidence, {}, "spike_and_slab"),
        (dfd.plot_evidence, {"threshold": 0.1}, "above 1"),
        (dfd.plot_evidence, {"network": True}, "undecided"),
        (dfd.plot_evidence, {"positions": CORNERS}, "network="),
        (dfd.plot_centrality, {"measure": "bridge_strength"}, "communities"),
    ],
)
def test_bad_options_leave_no_figure(square, plot, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plot(*square, **options)
    assert not plt.get_fignums()
