"""`to_arviz`."""

import arviz as az
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import normal, run

import liesel_dfd as dfd

NAMES = ["a$b_1", "<b>x</b>", "Müdigkeit / é"]
FRAME = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (40, 3)), columns=NAMES)


@pytest.fixture(scope="module")
def fitted():
    y = dfd.response(dfd.Ising(), FRAME, coupling=dfd.spike_and_slab, temperature=1.0)
    model = lsl.Model([y])
    # With an option, NUTS runs beside the selection kernel.
    dfd.attach_nuts(model, da_target_accept=0.8)
    results = run(model, num_chains=2, adaptation=150, posterior=100, posterior_thinning=2)
    return model, results, dfd.to_arviz(model, results, draws=10)


def test_groups_and_coordinates(fitted):
    _, results, tree = fitted
    groups = {"posterior", "observed_data", "posterior_predictive", "sample_stats"}
    assert set(tree.children) == groups
    assert set(tree["posterior"].data_vars) == {"coupling", "coupling_rate", "field"}
    coupling = tree["posterior"]["coupling"].sel(edge="a$b_1-Müdigkeit / é")
    np.testing.assert_array_equal(coupling, results.get_posterior_samples()["coupling"][..., 1])
    np.testing.assert_array_equal(tree["observed_data"]["y"].sel(site=NAMES[1]), FRAME[NAMES[1]])
    assert "field[<b>x</b>]" in az.summary(tree, var_names="field").index
    assert "<b>x</b>" not in tree._repr_html_()


def test_sampler_statistics_line_up_with_thinned_draws(fitted):
    _, results, tree = fitted
    infos = results.get_posterior_transition_infos().values()
    nuts = next(info for info in infos if hasattr(info, "divergent"))
    stats = tree["sample_stats"]
    assert stats["diverging"].shape == tree["posterior"]["field"].shape[:2] == (2, 50)
    assert stats["diverging"].dtype == bool
    np.testing.assert_array_equal(stats["acceptance_rate"], nuts.acceptance_prob[:, 1::2])
    np.testing.assert_array_equal(stats["n_steps"], nuts.leapfrog[:, 1::2])


def test_round_trip_through_netcdf(fitted, tmp_path):
    tree = fitted[2]
    tree.to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as loaded:
        xr.testing.assert_identical(loaded.load(), tree)


def test_the_summary_of_sampled_indicators(fitted):
    model, results, _ = fitted
    included = np.mean(results.get_posterior_samples()["coupling_included"], axis=(0, 1))
    np.testing.assert_allclose(dfd.edges(model, results)["inclusion"], included, rtol=1e-6)


@pytest.mark.parametrize(("draws", "each"), [(20, 7), (1000, 30)])
def test_predictive_draws_come_from_the_draws_that_they_name(draws, each):
    model = lsl.Model([dfd.response(dfd.Ising(), FRAME, coupling=None)])
    field = np.random.default_rng(0).choice([-40.0, 40.0], (3, 30, 3))
    tree = dfd.to_arviz(model, {"field": field}, draws=draws)
    y = tree["posterior_predictive"]["y"]
    assert y.shape == (3, each, 40, 3)
    assert (y == (tree["posterior"]["field"].sel(draw=y["draw"]) > 0)).all()


def test_two_responses_a_mask_and_a_name_clash(tmp_path):
    mask = np.eye(4, dtype=bool)
    image = dfd.response(dfd.Lattice(mask=mask), np.ones((4, 4)), name="image", coupling=0.0)
    items = dfd.response(dfd.Ising(), FRAME, field=normal("y_site", 3), coupling=None)
    draws = {"image_field": np.zeros((2, 5)), "y_site": np.zeros((2, 5, 3))}
    model = lsl.Model([image, items])
    tree = dfd.to_arviz(model, draws)
    for group in ("observed_data", "posterior_predictive"):
        assert (np.isnan(tree[group]["image"].values) == mask).all()
        assert tree[group]["y"].shape[-2:] == (40, 3)
    assert tree["posterior"]["y_site"].shape == (2, 5, 3)
    tree.to_netcdf(tmp_path / "fit.nc")
    # Only the items' loss is a likelihood, which the model as a whole therefore lacks.
    alone = dfd.to_arviz(items, draws, draws=0)
    assert set(alone.children) == {"posterior", "observed_data", "log_likelihood"}
    assert "log_likelihood" not in tree
    with pytest.raises(ValueError, match="0 for none"):
        dfd.to_arviz(model, draws, draws=-1)


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
def test_arviz_finds_all_that_its_checks_read_under_any_name(tmp_path):
    model = lsl.Model([normal("mg/l", 2), normal("mg_l")])
    dfd.attach_nuts(model, max_treedepth=1)
    tree = dfd.to_arviz(model, run(model, num_chains=2, adaptation=50, posterior=100))
    assert set(tree["posterior"].data_vars) == {"mg∕l", "mg_l"}
    assert tree["sample_stats"]["reached_max_treedepth"].all()
    assert (az.bfmi(tree)["energy"] > 0).all()
    assert az.diagnose(tree, return_diagnostics=True)[1]["treedepth"]["n_max"] == 200
    tree.to_netcdf(tmp_path / "fit.nc")
