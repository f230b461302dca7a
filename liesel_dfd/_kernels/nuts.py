"""NUTS as a Goose kernel. Saved results name `NUTSKernel`, `NUTSState` and `NUTSInfo`.

Goose's own kernel tunes a permuted mass matrix for a group of variables, adds 0.001 to every
variance, and compiles NUTS three times. This one compiles it once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import liesel.goose as gs
import numpy as np
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from liesel.goose.kernel import DefaultTuningInfo, TransitionOutcome, TuningOutcome
from liesel.goose.nuts import NUTSTransitionInfo

from .._jax.arrays import flatten, float_type, is_traced
from .._jax.program import Program, stage
from .._model.centring import with_total
from .metric import Metric, from_curvature, learn
from .starts import Start
from .trajectory import LONGEST_STEP, POSITION, ROWS, SLOPE, transition

# Draws that each chain keeps from an adaptation epoch.
_MEMORY = 100


@jax.tree_util.register_dataclass
@dataclass
class NUTSState:
    metric: Metric
    averaging: DualAveragingAdaptationState
    memory: Any
    """Draws of this epoch and the gradients at them, shape (draws, 2, parameters)."""
    point: Any
    """The last draw with its gradient, as `trajectory` lays it out."""
    values: Any
    """The same draw on the variables' own scale."""


@jax.tree_util.register_dataclass
@dataclass
class NUTSInfo(NUTSTransitionInfo):
    energy: Any
    """The Hamiltonian at the draw, on the unconstrained scale."""


class NUTSKernel(gs.NUTSKernel):
    """NUTS on the unconstrained version of some variables, which keep their own scale.

    `position_keys` may name further, calculated variables, which Goose then records.
    """

    needs_history: ClassVar[bool] = False

    def __init__(
        self,
        position_keys: Sequence[str],
        start: Start,
        mm_diag: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(position_keys, mm_diag=mm_diag, **options)
        self.space, self._centred, metric = start.space, start.centred, start.metric
        if self.initial_inverse_mass_matrix is not None:
            given = np.asarray(self.initial_inverse_mass_matrix, float)
            metric = from_curvature(1 / given if given.ndim == 1 else np.linalg.inv(given), mm_diag)
        self._first_metric = metric

    def init_state(self, prng_key: Any, model_state: Any) -> Any:
        size = self.space.size
        state = NUTSState(
            self._first_metric,
            _restarted(np.log(min(self.initial_step_size or 2 * size**-0.25, LONGEST_STEP))),
            np.zeros((_MEMORY, 2, size)),
            np.zeros((ROWS, size)),
            np.zeros(size),
        )
        return jax.tree.map(lambda leaf: np.asarray(leaf, float_type()), state)

    def transition(self, prng_key: Any, kernel_state: Any, model_state: Any, epoch: Any) -> Any:
        exact = {k: with_total(model_state[k], *totals) for k, totals in self._centred.items()}

        def log_density(vector: jax.Array) -> jax.Array:
            position, log_det = self.space.position(vector)
            state = self.model.update_state(position, model_state | exact)
            value = self.model.log_prob(state) + log_det
            return jnp.where(jnp.isfinite(value), value, -jnp.inf).astype(vector.dtype)

        shapes = self.space.shapes
        position = self.model.extract_position(list(shapes), model_state)
        vector = self.space.vector(position).astype(float_type())
        program = stage(log_density, vector)
        # The last gradient still holds if the density reads nothing that can change, such as
        # another kernel's variables, and nobody has moved this kernel's own.
        known: Any = np.False_
        if not is_traced(program):
            known = jnp.all(flatten(position, shapes) == kernel_state.values)
        averaging = (self.da_target_accept, self.da_t0, self.da_gamma, self.da_kappa)
        with jax.default_matmul_precision("highest"):
            kernel_state, info = _advance(
                program, vector, known, kernel_state, prng_key, epoch, self.max_treedepth, averaging
            )
        position = self.space.position(kernel_state.point[POSITION])[0]
        kernel_state = replace(kernel_state, values=flatten(position, shapes).astype(vector.dtype))
        model_state = self.model.update_state(position, model_state)
        return TransitionOutcome(info, kernel_state, model_state)

    def tune(
        self, prng_key: Any, kernel_state: Any, model_state: Any, epoch: Any, history: Any
    ) -> Any:
        """Learn the scaling from all chains. `kernel_state` is vmapped, or has a chain axis."""
        if epoch.config.type == gs.EpochType.SLOW_ADAPTATION:
            count = np.int32(min(int(epoch.config.duration), _MEMORY))
            arguments = (kernel_state.metric, kernel_state.memory, count)
            if is_traced(arguments):
                shapes = jax.tree.map(jax.typeof, kernel_state.metric)
                metric = jax.pure_callback(_pooled, shapes, *arguments, vmap_method="broadcast_all")
            else:
                metric = _pooled(*arguments)
            kernel_state = replace(kernel_state, metric=metric)
        return TuningOutcome(DefaultTuningInfo(error_code=0, time=epoch.time), kernel_state)

    def start_epoch(self, prng_key: Any, kernel_state: Any, model_state: Any, epoch: Any) -> Any:
        return kernel_state

    end_epoch = start_epoch


def _restarted(log_step: Any) -> DualAveragingAdaptationState:
    return DualAveragingAdaptationState(log_step, log_step, 1.0, 0.0, log_step)


def _pooled(metrics: Metric, memory: Any, count: Any) -> Metric:
    """One scaling for all chains. Every argument has a first axis of chains."""
    pooled = np.concatenate(np.asarray(memory, float)[:, : np.max(count)]).swapaxes(0, 1)
    learnt = learn(Metric(*(np.asarray(leaf, float)[0] for leaf in metrics)), *pooled)
    return jax.tree.map(
        lambda new, old: np.broadcast_to(new.astype(old.dtype), old.shape), learnt, metrics
    )


@partial(jax.jit, static_argnames=("max_depth", "averaging_options"))
def _advance(
    log_density: Program,
    origin: jax.Array,
    known: jax.Array,
    state: NUTSState,
    prng_key: jax.Array,
    epoch: gs.EpochState,
    max_depth: int,
    averaging_options: tuple[float, ...],
) -> tuple[NUTSState, NUTSInfo]:
    """One draw, with adaptation masked out where the epoch has none, so as to compile one path."""
    adapting, begins = gs.EpochType.is_adaptation(epoch.config.type), epoch.time_in_epoch == 0
    old, longest = state.averaging, np.log(LONGEST_STEP)
    averaging = _select(~adapting | begins, _restarted(old.log_step_size_avg), old)
    known &= ~begins
    # Philox compiles in a fraction of the time that JAX's default generator takes.
    words = jax.random.key_data(prng_key).ravel()
    key = jax.random.wrap_key_data(words[:1] ^ words[-1:], impl="philox2x32")
    start, angle = jnp.where(known, state.point, origin), jnp.exp(averaging.log_step_size)
    drawn = transition(log_density, state.metric, start, known, key, angle, max_depth)

    averaging = dual_averaging_adaptation(*averaging_options)[1](averaging, drawn.acceptance)
    averaging = averaging._replace(log_step_size=jnp.minimum(averaging.log_step_size, longest))
    slot = jax.lax.div(epoch.time_in_epoch * _MEMORY, jnp.maximum(epoch.config.duration, _MEMORY))
    kept = drawn.point[POSITION : SLOPE + 1]
    state = replace(
        state,
        averaging=_select(adapting, averaging, old),
        memory=jax.lax.dynamic_update_index_in_dim(state.memory, kept, slot, 0),
        point=drawn.point,
    )
    return state, NUTSInfo(
        error_code=drawn.divergent + 2 * (drawn.depth == max_depth),
        acceptance_prob=drawn.acceptance,
        position_moved=drawn.moved.astype(int),
        divergent=drawn.divergent,
        turning=drawn.turning,
        treedepth=drawn.depth,
        leapfrog=drawn.steps,
        energy=drawn.energy,
    )


def _select(condition: Any, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(b.dtype), if_true, if_false)
