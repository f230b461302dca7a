"""A DFD without a sound minimum is refused, and one with it is not."""

import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pandas as pd
import public_data
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import (
    cmp_regression,
    coin_flips,
    coin_model,
    ising_rows,
    model_of,
    normal,
    run,
    shared,
)
from workloads import build

import liesel_dfd as dfd

CALLS = [dfd.minimize, dfd.calibrate, dfd.attach_nuts]


def constant_column():
    frame = pd.DataFrame(coin_flips(), columns=list("abcdefghij"))
    return frame.assign(d=0)


def dfd_model(family, data, **options):
    return lsl.Model([dfd.response(family, data, loss=dfd.DFD, temperature=0.1, **options)])


@pytest.mark.parametrize("call", CALLS)
def test_constant_column_is_refused_by_name_and_changes_nothing(call):
    model = coin_model(constant_column(), temperature=0.1)
    before = set(model.nodes), model.log_prob
    with pytest.raises(dfd.IllPosedError, match=r"column 'd'\..*alpha\[d\].*Pseudolikelihood"):
        call(model)
    assert (set(model.nodes), model.log_prob) == before
    assert all(var.inference is None for var in model.vars.values())


def shallow_items():
    """Six items whose DFD has a minimum, but no sound one."""
    return public_data.aggression().iloc[:, :18:3]


@pytest.mark.parametrize(
    ("load", "fault"),
    [
        (public_data.aggression, "no minimum"),
        (shallow_items, "few extreme terms"),
        (public_data.genres, "no minimum"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (lambda: shared("adhd.csv").iloc[:, 1:], "no minimum"),
                (lambda: shared("adhd.csv").iloc[:, 1:7], "few extreme terms"),
                (lambda: shared("leukaemia.csv").iloc[:, 2:], "no minimum"),
            ]
        ),
    ],
)
@pytest.mark.slow
def test_real_networks_are_refused(load, fault):
    model = dfd_model(dfd.Ising(), load())
    for call in CALLS:
        with pytest.raises(dfd.IllPosedError, match=f"{fault}.*Responsible: column"):
            call(model)


@pytest.mark.slow
def test_takeover_bids_are_refused():
    model = cmp_regression(*public_data.takeover_bids(), loss=dfd.DFD, temperature=0.1)
    for call in CALLS:
        with pytest.raises(dfd.IllPosedError, match=r"Responsible: row \d+.*Pseudolikelihood"):
            call(model)


def test_an_expert_can_switch_the_check_off():
    model = dfd_model(dfd.Ising(), shallow_items())
    assert np.abs(dfd.minimize(model, check=False).position["coupling"]).max() > 4
    dfd.attach_nuts(model, check=False)
    assert isinstance(model.vars["coupling"].inference, gs.MCMCSpec)


def test_new_data_are_checked_when_the_engine_is_built():
    model = coin_model(temperature=0.1)
    dfd.attach_nuts(model)
    model.vars["y"].value = constant_column().to_numpy()
    with pytest.raises(dfd.IllPosedError):
        run(model)


def test_another_node_can_supply_what_one_lacks():
    alpha = normal("alpha", 10)
    halves = [
        lsl.Var.new_obs(y, dfd.DFD(dfd.Ising(), temperature=0.1, field=alpha), name=name)
        for name, y in {"first": constant_column().to_numpy(), "second": coin_flips(1)}.items()
    ]
    model = lsl.Model(halves)
    dfd.attach_nuts(model)
    pooled = np.concatenate([half.value for half in halves]).mean(0)
    estimate = dfd.minimize(model).position["alpha"]
    np.testing.assert_allclose(estimate, np.log(pooled / (1 - pooled)), atol=1e-4)


@pytest.mark.slow
def test_a_node_that_weighs_next_to_nothing_supplies_nothing():
    field, coupling = normal("field", 6), normal("coupling", 15)
    items = shallow_items().to_numpy()
    noise = np.random.default_rng(0).integers(0, 2, (2000, 6))
    nodes = [dfd.DFD(dfd.Ising(), temperature=0.1, field=field, coupling=coupling) for _ in "ab"]
    model = lsl.Model(list(map(lsl.Var.new_obs, (items, noise), nodes, "ab")))
    assert accepted(model)
    model.vars["b_temperature"].value = 1e-6
    field.inference = coupling.inference = None
    assert not accepted(model)


def test_a_wider_support_is_checked_afresh():
    alpha = lsl.Var.new_param(np.zeros(10), lsl.Dist(tfd.Uniform, -3.0, 3.0), name="alpha")
    model = model_of(constant_column(), dfd.DFD(dfd.Ising(), temperature=0.1, field=alpha))
    assert accepted(model)
    alpha.inference, alpha.dist_node = None, lsl.Dist(tfd.Normal, 0.0, 2.5)
    assert not accepted(model)


def test_a_single_event_has_a_basin():
    y = np.eye(20, 1, dtype=int)
    assert dfd.minimize(dfd_model(dfd.Ising(), y)).position["field"] == pytest.approx(
        -np.log(19), 1e-4
    )


def accepted(model):
    try:
        dfd.attach_nuts(model)
    except dfd.IllPosedError:
        return False
    return True


@pytest.mark.parametrize("sets", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_fresh_coins_are_rarely_refused(sets):
    refused = sum(not accepted(build("coins", coin_flips(seed), 0.1)) for seed in range(sets))
    print("refused", refused, "of", sets)
    assert refused <= 0.02 * sets


@pytest.mark.parametrize("temperature", [0.01, 0.1, 0.5, 1.0, 2.0])
def test_the_ten_coins_pass(temperature):
    assert accepted(coin_model(temperature=temperature))


@pytest.mark.slow
def test_a_balanced_network_and_real_counts_pass():
    rng = np.random.default_rng(0)
    assert accepted(
        build("network", ising_rows(rng, np.zeros(30), rng.normal(0, 0.1, 435), 2000), 0.05)
    )
    assert accepted(build("genes", public_data.goals().to_numpy(), 1.0))


@pytest.mark.slow
def test_real_gene_counts_pass():
    assert accepted(build("genes", shared("brca_10.csv").to_numpy(), 1.0))


@pytest.mark.parametrize("kernel", [gs.NUTSKernel, gs.HMCKernel, gs.RWKernel])
@pytest.mark.slow
def test_a_runaway_under_a_stock_kernel_shows_in_the_error_summary(kernel):
    alpha = normal("alpha", 10)
    alpha.inference = gs.MCMCSpec(kernel)
    model = model_of(constant_column(), dfd.DFD(dfd.Ising(), temperature=0.1, field=alpha))
    results = run(model)
    assert results.get_posterior_samples()["alpha"][..., 3].min() < -5
    errors = gs.Summary(results, which=["mean"]).error_df().reset_index()
    print(kernel.__name__, errors.groupby("phase")["count"].sum().to_dict())
    assert errors["count"].sum() > 10
