"""The plots."""

import io

import liesel.model as lsl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import slow_except
from matplotlib.colors import to_rgb
from matplotlib.text import Text

import liesel_dfd as dfd

# Read as a formula, the last would raise an error.
NAMES = ["_a$b_1", "<b>é</b>", "$x$", r"$\nothing{$"]
MEANS = np.array([1.0, 0, -0.5, 0, 0, 0])


@pytest.fixture(autouse=True)
def _close_figures():
    plt.close("all")
    yield
    plt.close("all")


def network(names, means):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 2, (50, len(names))), columns=names)
    draws = {
        "field": rng.normal(0, 0.1, (2, 100, len(names))),
        "coupling": rng.normal(means, 0.05, (2, 100, len(means))),
    }
    return lsl.Model([dfd.response(dfd.Ising(), frame)]), draws


@pytest.fixture(scope="module")
def small():
    return network(NAMES, MEANS)


@pytest.fixture(scope="module")
def check(small):
    statistics = {NAMES[3]: np.sum, "many": lambda y: y[:20]}
    return dfd.predictive_check(*small, seed=1, draws=40, statistics=statistics)


def texts(ax):
    ax.figure.savefig(io.BytesIO(), dpi=40)
    return [text for text in ax.findobj(Text) if text.get_visible() and text.get_text()]


@pytest.mark.parametrize("style", slow_except(["default", "dark_background"], "default"))
def test_names_are_shown_as_typed_and_stand_out(small, check, style):
    model, draws = small
    plots = [
        lambda ax: dfd.plot_network(model, draws, ax=ax),
        lambda ax: dfd.plot_couplings(model, draws, ax=ax),
        lambda ax: dfd.plot_centrality(model, draws, communities=NAMES, ax=ax),
        lambda ax: dfd.plot_intervals(model, draws, ax=ax),
        lambda ax: dfd.plot_temperatures(model, {1: draws, 2: draws}, variables="field", ax=ax),
        lambda ax: dfd.plot_check(check, "margins", ax=ax),
    ]
    with plt.style.context(style):
        for plot in plots:
            ax = plt.subplots()[1]
            assert plot(ax) is ax
            for name in NAMES:
                showing = [text for text in texts(ax) if name in text.get_text()]
                assert showing and not any(text.get_parse_math() for text in showing)
                contrast = np.subtract(to_rgb(showing[0].get_color()), ax.get_facecolor()[:3])
                assert np.abs(contrast).min() > 0.5
    assert len(plt.get_fignums()) == len(plots)


@pytest.mark.parametrize("sites", slow_except([6, 60], 6))
@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("plot", [dfd.plot_network, dfd.plot_couplings])
def test_nothing_is_cut_off(plot, sites, share):
    means = np.random.default_rng(0).choice(
        [0, 1, -1], sites * (sites - 1) // 2, p=[1 - share, share / 2, share / 2]
    )
    figure = plot(*network([f"symptom {i}" for i in range(sites)], means)).figure
    figure.draw_without_rendering()
    box = figure.get_tightbbox()
    assert (box.min >= 0).all() and (box.max <= figure.get_size_inches()).all()


def test_the_heat_map_is_symmetric_and_centred(small):
    image = dfd.plot_couplings(*small).images[0]
    matrix = image.get_array()
    np.testing.assert_allclose(matrix[np.triu_indices(4, 1)], MEANS, atol=0.02)
    assert (matrix == matrix.T).all() and image.norm(0) == 0.5


def test_intervals_say_when_entries_are_left_out(small):
    ax = dfd.plot_intervals(*small, variables="coupling", top=2)
    ends = [segment[:, 0] for segment in ax.collections[0].get_segments()]
    np.testing.assert_allclose(ends, [[0.9, 1.1], [-0.6, -0.4]], atol=0.03)
    assert "2 of 6" in ax.get_title()


def test_temperatures_are_sorted(small):
    model, draws = small
    sweep = {t: {"coupling": t * draws["coupling"]} for t in (2.0, 0.5, 1.0)}
    (line,) = dfd.plot_temperatures(model, sweep, top=1).lines
    np.testing.assert_allclose(line.get_xydata(), [[0.5, 0.5], [1, 1], [2, 2]], atol=0.02)


def test_bars_hang_from_the_root_of_the_expected_frequency(check):
    bars, table = dfd.plot_check(check, "row totals").patches, check.table.loc["row totals"]
    np.testing.assert_allclose([bar.get_height() ** 2 for bar in bars], table["observed"])
    np.testing.assert_allclose([(b.get_y() + b.get_height()) ** 2 for b in bars], table["mean"])


def test_checks_of_one_entry_and_of_many(check):
    ax = dfd.plot_check(check, NAMES[3])
    assert texts(ax) and ax.lines[0].get_xdata()[0] == check.observed[NAMES[3]].item()
    points = dfd.plot_check(check, "many").collections[1:]
    assert sum(len(some.get_offsets()) for some in points) == 80


def test_lattices():
    mask = np.eye(5, dtype=bool)
    images = np.random.default_rng(0).integers(0, 2, (2, 5, 5))
    model = lsl.Model([dfd.response(dfd.Lattice(mask=mask), images)])
    shown = dfd.plot_lattice(model, image=1).images[0].get_array()
    assert (shown.mask == mask).all() and (shown == images[1]).all()
    ones = {"field": np.full((2, 3), 40.0), "coupling": np.zeros((2, 3))}
    assert (dfd.plot_lattice(model, ones).images[0].get_array() == 1).all()
    with pytest.raises(ValueError, match="from 0 to 1"):
        dfd.plot_lattice(model, image=2)


def test_bad_arguments_leave_no_figure(small, check):
    model, draws = small
    for call, message in [
        (lambda: dfd.plot_lattice(model), "images, height, width"),
        (lambda: dfd.plot_temperatures(model, draws), "positive temperatures"),
        (lambda: dfd.plot_check(check, "totals"), "row totals"),
        (lambda: dfd.plot_check(model), "predictive_check"),
        (lambda: dfd.plot_intervals(model, draws, top=0), "positive whole"),
        (lambda: dfd.plot_network(model, draws, positions={}), "every site"),
        (lambda: dfd.plot_network(model, draws, ax=[1, 2]), "one Matplotlib axes"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not plt.get_fignums()
