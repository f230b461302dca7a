"""A Goose engine whose chains carry only what is sampled, and share everything else."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import liesel.goose as gs
import numpy as np
from liesel.goose.epoch import EpochManager
from liesel.goose.kernel import DefaultTuningInfo

from .._jax.program import compiled
from .._jax.progress import Step, progress
from .._kernels.nuts import NUTSKernel
from .chains import Chains, Epoch, Record, errors_in, joined
from .job import Job, later
from .placement import CHUNK

logger = logging.getLogger(__name__)

# All chains come level about this often. An interrupt loses the draws since then.
_SECONDS_PER_ROUND = 3.0
_STREAMS = ("init_state", "start_epoch", "transition", "end_epoch", "tune", "end_warmup")


def _strong(tree: Any) -> Any:
    """NumPy leaves in the types that JAX would give them."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, jax.typeof(leaf).dtype), tree)


class Engine(gs.Engine):
    """Runs any Goose kernels, and returns ordinary `gs.SamplingResults`."""

    def __init__(
        self,
        job: Job,
        seed: bytes,
        positions: dict[str, np.ndarray],
        epochs: Sequence[gs.EpochConfig],
        runner: Callable[..., Any],
        signature: dict[str, Any],
        show_progress: bool,
    ) -> None:
        self.job, self.signature = job, signature
        self._make_runner, self._runner, self._round = runner, None, CHUNK
        self._show_progress = show_progress and jax.process_index() == 0
        self.chains = Chains(seed, positions, [], tuple(map(Epoch, epochs)))
        states = [self._initial_state(i, kernel) for i, kernel in enumerate(job.kernels)]
        self.chains = self.chains._replace(kernel_states=states)

    @property
    def current_epoch(self) -> gs.EpochState:
        raise RuntimeError("No active epoch")

    @property
    def kernel_classes(self) -> dict[str, tuple[type, Sequence[str]]]:
        return {k.identifier: (type(k), tuple(k.position_keys)) for k in self.job.kernels}

    def append_epoch(self, epoch: gs.EpochConfig) -> None:
        EpochManager([*(known.config for known in self.chains.epochs), epoch])
        self.chains = self.chains._replace(epochs=(*self.chains.epochs, Epoch(epoch)))

    def is_sampling_done(self) -> bool:
        return self.chains.epochs[-1].ended

    def sample_all_epochs(self) -> None:
        self._sample_and_report(len(self.chains.epochs))

    def sample_next_epoch(self) -> None:
        if self.is_sampling_done():
            raise RuntimeError("No epochs in manager")
        self._sample_and_report(self.chains.current + 1)

    def get_results(self) -> gs.SamplingResults:
        results = self.chains.results(self.kernel_classes)
        vars(results)["model_signature"] = self.signature
        return results

    def advance(
        self, end: int | None = None, after_round: Callable[[], None] = lambda: None
    ) -> None:
        """Run the epochs before number `end`. `after_round` is called whenever `chains` moves."""
        epochs = self.chains.epochs[:end]
        total = sum(epoch.config.duration for epoch in epochs[1:]) * self.chains.number
        with progress("Sampling", total, "draws", self._show_progress) as step:
            step.resume(sum(epoch.done for epoch in epochs[1:]) * self.chains.number)
            for number in range(self.chains.current, len(epochs)):
                before = sum(epoch.config.duration for epoch in epochs[:number])
                state = epochs[number].config.to_state(number, before)
                if number:
                    self._run_epoch(state, step, after_round)
                else:
                    self._record_start(state)

    def _sample_and_report(self, end: int) -> None:
        first = self.chains.current
        self.advance(end)
        for epoch in self.chains.epochs[first:end]:
            # Errors are a normal part of adaptation, which tries steps that are too long.
            if epoch.config.type >= gs.EpochType.BURNIN:
                self._log_errors(joined([part.infos for part in epoch.parts]))

    def _log_errors(self, infos: dict[str, Any]) -> None:
        for kernel in self.job.kernels:
            who = f"{kernel.identifier} ({', '.join(kernel.position_keys)})"
            for message, where in errors_in(infos[kernel.identifier], kernel):
                counts = f"{', '.join(map(str, where.sum(1)))} / {where.shape[1]} transitions"
                logger.warning(f"Errors per chain for {who}: {counts}: {message}")

    def _run_epoch(self, epoch: gs.EpochState, step: Step, after_round: Callable[[], None]) -> None:
        job, config, number = self.job, epoch.config, epoch.nth_epoch
        keys = self._keys("transition", 0, config.duration, len(job.kernels) + len(job.generators))
        while (done := self.chains.epochs[number].done) < config.duration:
            chains = self.chains
            state = (chains.positions, chains.kernel_states if done else self._started(epoch))

            def at(time: int, done: int = done) -> gs.EpochState:
                return _strong(later(epoch, done + time))

            if self._runner is None:
                with progress("Compiling"):
                    self._runner = self._make_runner(job.chunk, state, keys, at)
            began, some = time.perf_counter(), keys[:, done : done + self._round]
            (positions, states), record = self._runner.epoch(state, some, at, step.advance)
            # Hosts must make the same calls, so theirs cannot depend on a clock.
            if jax.process_count() == 1:
                rate = some.shape[1] / (time.perf_counter() - began)
                self._round = max(1, int(rate * _SECONDS_PER_ROUND))
            parts = (*chains.epochs[number].parts, Record(*record).thinned(done, config.thinning))
            chains = chains._replace(positions=positions, kernel_states=states)
            self.chains = chains.with_current(parts=parts, done=done + some.shape[1])
            after_round()
        ended = later(epoch, config.duration)
        chains = self.chains._replace(
            kernel_states=self._hook("end_epoch", ended, self.chains.kernel_states)
        )
        if gs.EpochType.is_adaptation(config.type):
            chains = self._tuned(chains, ended)
        self.chains = chains.with_current(ended=True)

    def _keys(self, use: str, kernel: int, *shape: int) -> np.ndarray:
        """Raw PRNG keys. Making them here spares XLA the compilation of key splitting."""
        chains = self.chains
        rng = np.random.default_rng([*chains.seed, chains.current, _STREAMS.index(use), kernel])
        return rng.integers(2**32, size=(chains.number, *shape, 2), dtype=np.uint32)

    def _for_each_chain(self, function: Callable, keys: np.ndarray, *per_chain: Any) -> Any:
        """`function(key, model_state, ...)`, for the rare calls between epochs."""

        def call(key: jax.Array, position: Any, *rest: Any) -> Any:
            return function(key, self.job.model_state(position), *rest)

        arguments = (keys, self.chains.positions, *per_chain)
        return _strong(compiled(jax.vmap(call), *arguments, quick=True)(*arguments))

    def _stacked(self, tree: Any) -> Any:
        count = self.chains.number
        return jax.tree.map(lambda a: np.broadcast_to(a, (count, *a.shape)), _strong(tree))

    def _initial_state(self, i: int, kernel: Any) -> Any:
        if _needs_no_model(kernel, "init_state"):
            return self._stacked(kernel.init_state(None, None))
        return self._for_each_chain(kernel.init_state, self._keys("init_state", i))

    def _hook(self, name: str, epoch: gs.EpochState, states: list[Any]) -> list[Any]:
        states = list(states)
        for i, kernel in enumerate(self.job.kernels):
            if not _needs_no_model(kernel, name):
                hook = getattr(kernel, name)
                states[i] = self._for_each_chain(
                    lambda key, model, own, hook=hook: hook(key, own, model, epoch),
                    self._keys(name, i),
                    states[i],
                )
        return states

    def _tuned(self, chains: Chains, epoch: gs.EpochState) -> Chains:
        states, infos = list(chains.kernel_states), {}
        for i, kernel in enumerate(self.job.kernels):
            if _needs_no_model(kernel, "tune"):
                state = kernel.tune(None, states[i], None, epoch, None).kernel_state
                info = self._stacked(DefaultTuningInfo(error_code=0, time=epoch.time))
            else:
                parts = chains.epochs[epoch.nth_epoch].parts
                outcome = self._for_each_chain(
                    lambda key, model, own, past, k=kernel: k.tune(key, own, model, epoch, past),
                    self._keys("tune", i),
                    states[i],
                    joined(parts).positions if kernel.needs_history else None,
                )
                state, info = outcome.kernel_state, outcome.info
            states[i], infos[kernel.identifier] = state, info
        infos = jax.tree.map(lambda leaf: leaf[:, None], infos)
        return chains._replace(kernel_states=states, tuning=(*chains.tuning, infos))

    def _started(self, epoch: gs.EpochState) -> list[Any]:
        """The kernels' states for the first draw of an epoch."""
        chains, states = self.chains, list(self.chains.kernel_states)
        ends_warmup = epoch.config.type == gs.EpochType.POSTERIOR and not chains.draws
        for i, kernel in enumerate(self.job.kernels):
            if ends_warmup and not _needs_no_model(kernel, "end_warmup"):
                outcome = self._for_each_chain(
                    lambda key, model, own, past, k=kernel: k.end_warmup(key, own, model, past),
                    self._keys("end_warmup", i),
                    states[i],
                    joined(chains.tuning)[kernel.identifier] if chains.tuning else None,
                )
                states[i] = outcome.kernel_state
                if np.any(outcome.error_code):
                    logger.warning(
                        f"Warmup error code for {kernel.identifier}: {outcome.error_code}"
                    )
        return self._hook("start_epoch", epoch, states)

    def _record_start(self, epoch: gs.EpochState) -> None:
        job, chains = self.job, self.chains
        if set(job.recorded) <= set(chains.positions) and not job.generators:
            first, quantities = {key: chains.positions[key] for key in job.recorded}, {}
        else:
            first, quantities = self._for_each_chain(
                lambda keys, model: (
                    job.interface.extract_position(job.recorded, model),
                    job.quantities(keys, model, later(epoch, 1)),
                ),
                self._keys("transition", 0, len(job.kernels) + len(job.generators)),
            )
        states = chains.kernel_states if job.store_kernel_states else None
        record = jax.tree.map(lambda leaf: leaf[:, None], Record(first, None, states, quantities))
        self.chains = chains.with_current(parts=(record,), done=1, ended=True)


def _needs_no_model(kernel: Any, hook: str) -> bool:
    """Whether a hook is known to do nothing with the model, so that nothing need be compiled."""
    return getattr(type(kernel), hook) in (getattr(NUTSKernel, hook), getattr(gs.GibbsKernel, hook))
