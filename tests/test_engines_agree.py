"""What a program can rely on from Goose's engine, it can rely on from ours."""

import logging
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd
from helpers import normal, run
from liesel.goose.kernel import (
    DefaultTransitionInfo,
    DefaultTuningInfo,
    TransitionOutcome,
    TuningOutcome,
    WarmupOutcome,
)

import liesel_dfd as dfd

KINDS, CENTRE = gs.EpochType, jnp.zeros(2)


@pytest.fixture(params=[gs.LieselMCMC, dfd.LieselMCMC], ids=["goose", "ours"])
def engine(request):
    return request.param


@jax.tree_util.register_dataclass
@dataclass
class Calls:
    started: Any
    ended: Any
    tuned: Any
    warm: Any


class Clock(gs.GibbsKernel):
    """Writes what it is told about the epoch into its variable, and counts the engine's calls."""

    needs_history: ClassVar[bool] = True
    error_book: ClassVar[dict[int, str]] = {0: "no errors", 7: "struck thirteen"}

    def __init__(self, position_keys, identifier=""):
        super().__init__(position_keys, None, identifier)

    def init_state(self, prng_key, model_state):
        return Calls(*jnp.zeros(4))

    def transition(self, prng_key, state, model_state, epoch):
        told = [epoch.time, epoch.time_in_epoch, epoch.nth_epoch, epoch.config.optional["weight"]]
        value = jnp.array([*told, state.started, state.ended, state.tuned, state.warm])
        model_state = self.model.update_state({self.position_keys[0]: value}, model_state)
        info = DefaultTransitionInfo(7 * (epoch.time == 13), 1.0, 1)
        return TransitionOutcome(info, state, model_state)

    def start_epoch(self, prng_key, state, model_state, epoch):
        return Calls(state.started + 1, state.ended, state.tuned, state.warm)

    def end_epoch(self, prng_key, state, model_state, epoch):
        return Calls(state.started, state.ended + epoch.time, state.tuned, state.warm)

    def tune(self, prng_key, state, model_state, epoch, history):
        tuned = state.tuned + history[self.position_keys[0]][:, 0].sum()
        info = DefaultTuningInfo(error_code=0, time=epoch.time)
        return TuningOutcome(info, Calls(state.started, state.ended, tuned, state.warm))

    def end_warmup(self, prng_key, state, model_state, tuning_history):
        return WarmupOutcome(0, Calls(state.started, state.ended, state.tuned, state.warm + 1))


def clocks(engine, *identifiers):
    variables = [normal(f"x{i}", 8) for i in range(len(identifiers))]
    for var, identifier in zip(variables, identifiers, strict=True):
        var.inference = gs.MCMCSpec(Clock, {"identifier": identifier})
    builder = engine(lsl.Model(variables)).get_engine_builder(seed=1, num_chains=2)
    plan = [(KINDS.SLOW_ADAPTATION, 4, 2), (KINDS.BURNIN, 4, 3), (KINDS.POSTERIOR, 6, 2)]
    builder.set_epochs(gs.EpochConfig(*epoch, {"weight": 0.25}) for epoch in plan)
    return builder


def test_kernels_are_told_the_same_and_draws_are_thinned_alike(engine, caplog):
    builder = clocks(engine, "clock")
    builder.store_kernel_states = True
    builder.set_jitter_fns({"x0": lambda key, value: value.at[0].set(-1.0)})
    sampler = builder.build()
    with caplog.at_level(logging.WARNING, "liesel"):
        sampler.sample_all_epochs()
    assert "Errors per chain for clock" in caplog.text and "1, 1 / 6 transitions" in caplog.text
    sampler.append_epoch(gs.EpochConfig(KINDS.POSTERIOR, 2, 2, {"weight": 0.5}))
    assert not sampler.is_sampling_done()
    sampler.sample_next_epoch()
    results = sampler.get_results()
    draws = np.asarray(results.get_samples()["x0"][1])
    np.testing.assert_array_equal(draws[:, 0], [-1, 2, 4, 7, 10, 12, 14, 16])
    np.testing.assert_array_equal(draws[-2], [14, 5, 3, 0.25, 3, 5 + 9, 2 + 4, 1])
    np.testing.assert_array_equal(draws[-1, :7], [16, 1, 4, 0.5, 4, 5 + 9 + 15, 2 + 4])
    np.testing.assert_array_equal(results.get_tuning_times().unwrap(), [[5], [5]])
    started = results.get_warmup_kernel_states()["clock"]["started"]
    np.testing.assert_array_equal(started[0], [1] * 4 + [2] * 4)
    assert results.get_error_log().unwrap()["clock"].transition.tolist() == [12]
    with pytest.raises(RuntimeError, match="Warmup epochs may not follow"):
        sampler.append_epoch(gs.EpochConfig(KINDS.BURNIN, 2, 1, None))
    with pytest.raises(RuntimeError, match="No epochs"):
        sampler.sample_next_epoch()


def test_identifiers_must_be_unique(engine):
    with pytest.raises(RuntimeError, match="must be unique"):
        clocks(engine, "same", "same").build()


@pytest.mark.parametrize(
    "engine", [pytest.param(gs.LieselMCMC, marks=pytest.mark.slow), dfd.LieselMCMC]
)
def test_the_states_of_nuts_can_be_read(engine):
    model = lsl.Model([normal("x", 2)])
    dfd.attach_nuts(model)
    results = run(
        model, engine, num_chains=2, adaptation=50, posterior=10, store_kernel_states=True
    )
    (state,) = results.get_warmup_kernel_states().values()
    assert {leaf.shape[:2] for leaf in jax.tree.leaves(state)} == {(2, 50)}


@pytest.mark.slow
def test_densities_with_a_bijector_can_be_traced_again():
    y = np.random.default_rng(0).lognormal(0, 2.0, (200, 2)).astype(np.float32)
    scale = lsl.Var.new_param(1.0, lsl.Dist(tfd.HalfNormal, 5.0), name="scale")
    joint = lsl.Dist(lambda s: tfd.MultivariateNormalTriL(CENTRE, s * jnp.eye(2)), scale)
    first = lsl.Var.new_obs(np.log(y[:100]), joint, name="first")
    second = lsl.Var.new_obs(y[100:], lsl.Dist(tfd.LogNormal, 0.0, scale), name="second")
    fit = dfd.fit([first, second], seed=1)
    assert dfd.summary(fit)["mean"].item() == pytest.approx(np.log(y).std(), abs=0.03)
