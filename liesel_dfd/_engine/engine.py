"""A Goose engine whose chains carry only what is sampled, and share everything else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import liesel.goose as gs
import numpy as np
from liesel.goose.chain import EpochChainManager, ListChain
from liesel.goose.epoch import EpochManager
from liesel.goose.kernel import DefaultTuningInfo
from liesel.option import Option
from tqdm import tqdm

from .._jax.program import compiled, stage
from .._kernels.nuts import NUTSKernel


@dataclass(frozen=True, eq=False)
class Job:
    """What one chain does for each draw."""

    interface: Any
    shared: dict[str, Any]
    """A whole model state, of which each chain replaces the values that it moves."""
    kernels: Sequence[Any]
    generators: Sequence[Any]
    recorded: Sequence[str]
    store_kernel_states: bool
    minimize_infos: bool
    fixed: Sequence[str]
    """The plain values that no chain carries."""

    def model_state(self, position: dict[str, Any]) -> Any:
        return self.interface.update_state(position, self.shared)

    def quantities(self, keys: Any, model_state: Any, epoch: Any) -> dict[str, Any]:
        own = keys[len(self.kernels) :]
        pairs = zip(self.generators, own, strict=True)
        return {g.identifier: g.generate(key, model_state, epoch) for g, key in pairs}

    def draw(self, state: Any, keys: jax.Array, epoch: Any) -> tuple[Any, Any]:
        position, kernel_states = state
        # XLA drops whatever part of this no kernel reads.
        model_state, infos, new_states = self.model_state(position), {}, []
        for i, kernel in enumerate(self.kernels):
            outcome = kernel.transition(keys[i], kernel_states[i], model_state, epoch)
            self._require_unchanged(kernel, model_state, outcome.model_state)
            model_state = outcome.model_state
            info = outcome.info
            infos[kernel.identifier] = info.minimize() if self.minimize_infos else info
            new_states.append(outcome.kernel_state)
        new = (self.interface.extract_position(list(position), model_state), new_states)
        record = (
            self.interface.extract_position(self.recorded, model_state),
            infos,
            new_states if self.store_kernel_states else None,
            self.quantities(keys, model_state, _later(epoch, 1)),
        )
        return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype), new, state), record

    def _require_unchanged(self, kernel: Any, before: Any, after: Any) -> None:
        # Goose's other kernels write their own keys only, but pass all values through a branch.
        if isinstance(kernel, gs.GibbsKernel):
            written = [name for name in self.fixed if after[name].value is not before[name].value]
            if written:
                raise ValueError(
                    f"{kernel!r} writes {written}, which would be lost after each draw. Add them "
                    "to the kernel's position keys."
                )

    def chunk(self, state: Any, keys: jax.Array, epoch: Any, count: jax.Array) -> tuple[Any, Any]:
        """`count` draws. As that is a run-time value, epochs of any length share one program."""
        draw = stage(self.draw, state, keys[0], epoch)
        _, shapes = draw.code.structure.unflatten([v.aval for v in draw.code.jaxpr.outvars])
        records = jax.tree.map(lambda s: jnp.zeros((len(keys), *s.shape), s.dtype), shapes)

        def step(i: jax.Array, carry: Any) -> Any:
            state, record = draw(carry[0], keys[i], _later(epoch, i))
            put = jax.lax.dynamic_update_index_in_dim
            return state, jax.tree.map(lambda all_, one: put(all_, one, i, 0), carry[1], record)

        return jax.lax.fori_loop(0 * count, count, step, (state, records))


def _later(epoch: gs.EpochState, by: Any) -> gs.EpochState:
    return replace(epoch, time=epoch.time + by, time_in_epoch=epoch.time_in_epoch + by)


def _strong(tree: Any) -> Any:
    """NumPy leaves in the types that JAX would give them."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, jax.typeof(leaf).dtype), tree)


class Engine(gs.Engine):
    """Runs any Goose kernels, and returns ordinary `gs.SamplingResults`."""

    def __init__(
        self,
        job: Job,
        positions: dict[str, np.ndarray],
        epochs: Sequence[gs.EpochConfig],
        rng: np.random.Generator,
        runner: Callable[..., Any],
        show_progress: bool,
    ) -> None:
        self._job, self._positions, self._rng = job, positions, rng
        self._make_runner, self._runner = runner, None
        self._chains = len(next(iter(positions.values())))
        self._epochs, self._show_progress = EpochManager(epochs), show_progress
        self._planned = sum(config.duration for config in epochs[1:])
        self._bar: Any = None
        self._warm = False
        self._records: list[Any] = [EpochChainManager(thin) for thin in (True, False, False, True)]
        self._tuning: ListChain = ListChain()
        self._states = [self._initial_state(kernel) for kernel in job.kernels]

    @property
    def current_epoch(self) -> gs.EpochState:
        raise RuntimeError("No active epoch")

    def append_epoch(self, epoch: gs.EpochConfig) -> None:
        self._epochs.append(epoch)
        self._planned += epoch.duration

    def is_sampling_done(self) -> bool:
        return not self._epochs.has_more()

    def sample_all_epochs(self) -> None:
        hidden = not self._show_progress or jax.process_index() > 0
        total = self._planned * self._chains
        with tqdm(desc="Sampling", total=total, disable=hidden, delay=2, unit="draw") as self._bar:
            while not self.is_sampling_done():
                self.sample_next_epoch()
        self._bar = None

    def sample_next_epoch(self) -> None:
        epoch = self._epochs.next()
        for chain in self._records:
            chain.advance_epoch(epoch.config)
        if epoch.config.type == gs.EpochType.INITIAL_VALUES:
            self._record_start(epoch)
            return
        if epoch.config.type == gs.EpochType.POSTERIOR and not self._warm:
            self._end_warmup()
        self._hook("start_epoch", epoch)
        self._sample(epoch)
        ended = _later(epoch, epoch.config.duration)
        self._hook("end_epoch", ended)
        if gs.EpochType.is_adaptation(epoch.config.type):
            self._tune(ended)

    def get_results(self) -> gs.SamplingResults:
        job, (positions, infos, states, quantities) = self._job, self._records
        owners = {key: k.identifier for k in job.kernels for key in k.position_keys}
        return gs.SamplingResults(
            positions=positions,
            transition_infos=infos,
            generated_quantities=Option(quantities if job.generators else None),
            tuning_infos=Option(self._tuning),
            kernel_states=Option(states if job.store_kernel_states else None),
            full_model_states=Option(None),
            kernel_classes=Option({k.identifier: type(k) for k in job.kernels}),
            kernels_by_pos_key=Option(owners),
        )

    def _keys(self, *shape: int) -> np.ndarray:
        """Raw PRNG keys. Making them here spares XLA the compilation of key splitting."""
        return self._rng.integers(2**32, size=(self._chains, *shape, 2), dtype=np.uint32)

    def _for_each_chain(self, function: Callable, *per_chain: Any) -> Any:
        """`function(key, model_state, ...)`, for the rare calls between epochs."""

        def call(key: jax.Array, position: Any, *rest: Any) -> Any:
            return function(key, self._job.model_state(position), *rest)

        arguments = (self._keys(), self._positions, *per_chain)
        return _strong(compiled(jax.vmap(call), *arguments, quick=True)(*arguments))

    def _stacked(self, tree: Any) -> Any:
        return jax.tree.map(lambda a: np.broadcast_to(a, (self._chains, *a.shape)), _strong(tree))

    def _initial_state(self, kernel: Any) -> Any:
        if _needs_no_model(kernel, "init_state"):
            return self._stacked(kernel.init_state(None, None))
        return self._for_each_chain(kernel.init_state)

    def _hook(self, name: str, epoch: gs.EpochState) -> None:
        for i, kernel in enumerate(self._job.kernels):
            if not _needs_no_model(kernel, name):
                hook = getattr(kernel, name)
                self._states[i] = self._for_each_chain(
                    lambda key, model, own, hook=hook: hook(key, own, model, epoch), self._states[i]
                )

    def _tune(self, epoch: gs.EpochState) -> None:
        infos = {}
        for i, kernel in enumerate(self._job.kernels):
            if _needs_no_model(kernel, "tune"):
                state = kernel.tune(None, self._states[i], None, epoch, None).kernel_state
                info = self._stacked(DefaultTuningInfo(error_code=0, time=epoch.time))
            else:
                history = self._records[0].get_current_chain().get().value
                outcome = self._for_each_chain(
                    lambda key, model, own, past, k=kernel: k.tune(key, own, model, epoch, past),
                    self._states[i],
                    history if kernel.needs_history else None,
                )
                state, info = outcome.kernel_state, outcome.info
            self._states[i], infos[kernel.identifier] = state, info
        self._tuning.append(jax.tree.map(lambda leaf: leaf[:, None], infos))

    def _end_warmup(self) -> None:
        self._warm = True
        for i, kernel in enumerate(self._job.kernels):
            if not _needs_no_model(kernel, "end_warmup"):
                history = self._tuning.get().value
                self._states[i] = self._for_each_chain(
                    lambda key, model, own, past, k=kernel: k.end_warmup(key, own, model, past),
                    self._states[i],
                    history and history[kernel.identifier],
                ).kernel_state

    def _record_start(self, epoch: gs.EpochState) -> None:
        job = self._job
        if set(job.recorded) <= set(self._positions) and not job.generators:
            first, quantities = {key: self._positions[key] for key in job.recorded}, {}
        else:
            first, quantities = self._for_each_chain(
                lambda _, model, keys: (
                    job.interface.extract_position(job.recorded, model),
                    job.quantities(keys, model, epoch),
                ),
                self._keys(len(job.kernels) + len(job.generators)),
            )
        states = self._states if job.store_kernel_states else None
        self._append(jax.tree.map(lambda leaf: leaf[:, None], (first, None, states, quantities)))

    def _append(self, records: Any) -> None:
        for chain, record in zip(self._records, records, strict=True):
            if record:
                chain.append(record)

    def _sample(self, epoch: gs.EpochState) -> None:
        job, state = self._job, (self._positions, self._states)
        keys = self._keys(epoch.config.duration, len(job.kernels) + len(job.generators))

        def at(time: int) -> gs.EpochState:
            return jax.tree.map(np.int32, _later(epoch, time))

        if self._runner is None:
            self._runner = self._make_runner(job.chunk, state, keys, at)
        progress = (lambda count: None) if self._bar is None else self._bar.update
        (self._positions, self._states), records = self._runner.epoch(state, keys, at, progress)
        self._append(records)


def _needs_no_model(kernel: Any, hook: str) -> bool:
    """Whether a hook is known to do nothing with the model, so that nothing need be compiled."""
    return getattr(type(kernel), hook) in (getattr(NUTSKernel, hook), getattr(gs.GibbsKernel, hook))
