"""BlackJAX's NUTS as a Goose kernel. Saved results name `NUTSKernel` and `NUTSState`.

Goose's own kernel tunes a permuted mass matrix for a group of variables, adds 0.001 to every
variance, and compiles NUTS three times. This one compiles it once.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import liesel.goose as gs
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from liesel.goose.kernel import DefaultTuningInfo, TransitionOutcome, TuningOutcome
from liesel.goose.nuts import NUTSTransitionInfo

from .._estimation.unconstrained import Unconstrained
from .._jax.arrays import float_type, is_traced
from .._jax.program import Program, stage
from .metric import Metric, from_curvature, learn

# Draws that each chain keeps from an adaptation epoch.
_MEMORY = 100


class NUTSState(NamedTuple):
    metric: Metric
    averaging: DualAveragingAdaptationState
    draws: Any
    slopes: Any


class NUTSKernel(gs.NUTSKernel):
    """NUTS on the unconstrained version of some variables, which keep their own scale.

    `position_keys` may name further, calculated variables, which Goose then records.
    """

    needs_history: ClassVar[bool] = False

    def __init__(
        self,
        position_keys: Sequence[str],
        space: Unconstrained,
        metric: Metric,
        transitions_per_draw: int,
        mm_diag: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(position_keys, mm_diag=mm_diag, **options)
        self.space, self.transitions_per_draw = space, transitions_per_draw
        if self.initial_inverse_mass_matrix is not None:
            given = np.asarray(self.initial_inverse_mass_matrix, float)
            metric = from_curvature(1 / given if given.ndim == 1 else np.linalg.inv(given), mm_diag)
        self._first_metric = metric

    def init_state(self, prng_key: Any, model_state: Any) -> Any:
        averaging = _restarted(np.log(self.initial_step_size or self.space.size**-0.25))
        state = NUTSState(self._first_metric, averaging, *np.zeros((2, _MEMORY, self.space.size)))
        return jax.tree.map(lambda leaf: np.asarray(leaf, float_type()), state)

    def transition(self, prng_key: Any, kernel_state: Any, model_state: Any, epoch: Any) -> Any:
        def log_density(vector: jax.Array) -> jax.Array:
            position, log_det = self.space.position(vector)
            value = self.model.log_prob(self.model.update_state(position, model_state)) + log_det
            return jnp.where(jnp.isfinite(value), value, -jnp.inf).astype(vector.dtype)

        position = self.model.extract_position(list(self.space.shapes), model_state)
        vector = self.space.vector(position).astype(float_type())
        averaging = (self.da_target_accept, self.da_t0, self.da_gamma, self.da_kappa)
        with jax.default_matmul_precision("highest"):
            vector, kernel_state, info = _advance(
                stage(log_density, vector),
                vector,
                kernel_state,
                prng_key,
                epoch,
                np.full(1, self.transitions_per_draw, np.int32),
                (self.max_treedepth, *averaging),
            )
        model_state = self.model.update_state(self.space.position(vector)[0], model_state)
        return TransitionOutcome(info, kernel_state, model_state)

    def tune(
        self, prng_key: Any, kernel_state: Any, model_state: Any, epoch: Any, history: Any
    ) -> Any:
        """Learn the scaling from all chains. `kernel_state` is vmapped, or has a chain axis."""
        if epoch.config.type == gs.EpochType.SLOW_ADAPTATION:
            count = np.int32(min(int(epoch.config.duration), _MEMORY))
            arguments = (kernel_state.metric, kernel_state.draws, kernel_state.slopes, count)
            if is_traced(arguments):
                shapes = jax.tree.map(jax.typeof, kernel_state.metric)
                metric = jax.pure_callback(_pooled, shapes, *arguments, vmap_method="broadcast_all")
            else:
                metric = _pooled(*arguments)
            kernel_state = kernel_state._replace(metric=metric)
        return TuningOutcome(DefaultTuningInfo(error_code=0, time=epoch.time), kernel_state)

    def start_epoch(self, prng_key: Any, kernel_state: Any, model_state: Any, epoch: Any) -> Any:
        return kernel_state

    end_epoch = start_epoch


def _restarted(log_step: Any) -> DualAveragingAdaptationState:
    return DualAveragingAdaptationState(log_step, log_step, 1.0, 0.0, log_step)


def _pooled(metrics: Metric, draws: Any, slopes: Any, count: Any) -> Metric:
    """One scaling for all chains. Every argument has a first axis of chains."""
    kept = int(np.max(count))
    pooled = (np.concatenate(np.asarray(a, float)[:, :kept]) for a in (draws, slopes))
    learnt = learn(Metric(*(np.asarray(leaf, float)[0] for leaf in metrics)), *pooled)
    return jax.tree.map(
        lambda new, old: np.broadcast_to(new.astype(old.dtype), old.shape), learnt, metrics
    )


@partial(jax.jit, static_argnames="settings")
def _advance(
    log_density: Program,
    origin: jax.Array,
    state: NUTSState,
    prng_key: jax.Array,
    epoch: gs.EpochState,
    transitions: jax.Array,
    settings: tuple[Any, ...],
) -> tuple[jax.Array, NUTSState, NUTSTransitionInfo]:
    """One draw, with adaptation masked out where the epoch has none, so as to compile one path."""
    adapting = gs.EpochType.is_adaptation(epoch.config.type)
    metric, old, (max_treedepth, *averaging_options) = state.metric, state.averaging, settings
    fresh = ~adapting | (epoch.time_in_epoch == 0)
    averaging = _select(fresh, _restarted(old.log_step_size_avg), old)
    step_size = jnp.exp(averaging.log_step_size)

    @jax.jit
    def whitened(z: jax.Array) -> jax.Array:
        return log_density(origin + metric.stretch(z))

    # Philox compiles in a fraction of the time that JAX's default generator takes.
    words = jax.random.key_data(prng_key).ravel()
    kernel = blackjax.nuts.build_kernel()

    def transition(i: jax.Array, carry: Any) -> Any:
        chain, (accepted, divergent, _, depth, steps) = carry
        key = jax.random.key((words[0] ^ words[-1]) + i.astype(words.dtype), impl="philox2x32")
        chain, info = kernel(key, chain, whitened, step_size, unit, max_treedepth)
        return chain, (
            accepted + info.acceptance_rate,
            divergent | info.is_divergent,
            info.is_turning,
            jnp.maximum(depth, info.num_trajectory_expansions),
            steps + info.num_integration_steps,
        )

    unit, count = jnp.ones_like(origin), jnp.where(adapting, 1, transitions[0])
    start = blackjax.nuts.init(jnp.zeros_like(origin), whitened)
    nothing = (jnp.zeros((), origin.dtype), False, False, 0, 0)
    chain, totals = jax.lax.fori_loop(0, count, transition, (start, nothing))
    accepted, divergent, turning, depth, steps = totals
    accepted, vector = accepted / count, origin + metric.stretch(chain.position)

    update = dual_averaging_adaptation(*averaging_options)[1]
    slot = jax.lax.div(epoch.time_in_epoch * _MEMORY, jnp.maximum(epoch.config.duration, _MEMORY))
    averaging = _select(adapting, update(averaging, jnp.nan_to_num(accepted)), old)
    slope = metric.inverse().stretch(chain.logdensity_grad)
    put = partial(jax.lax.dynamic_update_index_in_dim, index=slot, axis=0)
    state = NUTSState(metric, averaging, put(state.draws, vector), put(state.slopes, slope))
    code = divergent + 2 * (depth == max_treedepth)
    moved = jnp.any(chain.position != 0).astype(int)
    info = NUTSTransitionInfo(code, accepted, moved, divergent, turning, depth, steps)
    return vector, state, info


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(b.dtype), if_true, if_false)
