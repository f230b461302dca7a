"""Runs chains until their draws suffice, and can be stopped, saved and continued at any point."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np

from .._calibration.calibrate import Calibration
from .._engine.chains import Chains, Epoch, Record
from .._engine.engine import Engine
from .._engine.mcmc import LieselMCMC
from .._engine.placement import Shard
from .._jax.memory import memory_limit
from .._jax.progress import progress
from . import storage
from .verdict import FEWEST_DRAWS, Verdict, judge

logger = logging.getLogger(__name__)

# A short adaptation is tried first. If that proves unsound, a long one with smaller steps follows.
SHORT_ADAPTATION, LONG_ADAPTATION = 150, 500
_CAREFUL_ACCEPTANCE = 0.95
UNSOUND_RHAT = 1.2
_FIRST_DRAWS = 100
# The next epoch aims past the predicted need, but never grows a run by more than this factor.
_MARGIN, _LEAST_GROWTH, _MOST_GROWTH = 1.1, 1.15, 4.0
_SECONDS_PER_CHECKPOINT = 5.0


@dataclass(eq=False)
class Run:
    """Saved fits hold the fields that are arguments, by name."""

    model: lsl.Model
    calibration: Calibration | None
    seed: int
    num_chains: int
    shard: Shard
    adaptation: int | None
    """None while a longer one may still be tried."""
    ess: float
    x64: bool
    attached: list[str]
    """The variables whose kernels `fit` chose, and so may retune."""
    careful: bool = False
    chains: Chains | None = None
    kernels: dict[str, tuple[type, Sequence[str]]] = field(default_factory=dict)
    signature: dict[str, Any] = field(default_factory=dict)
    file: Path | None = field(default=None, init=False)
    """Where checkpoints go."""
    _engine: Engine | None = field(default=None, init=False)
    _judged: tuple[Any, Any] = field(default=(None, None), init=False)
    _next_checkpoint: float = field(default=0.0, init=False)

    @property
    def draws(self) -> int:
        return 0 if self.chains is None else self.chains.draws

    def verdict(self) -> Verdict | None:
        """None while there are too few draws to tell."""
        if self.chains is None or self.draws < FEWEST_DRAWS:
            return None
        if self._judged[0] != (self.draws, self.ess):
            with jax.enable_x64(self.x64):
                verdict = judge(self.model, self.chains.posterior(), self.kernels, self.ess)
            self._judged = (self.draws, self.ess), verdict
        return self._judged[1]

    def until_enough(self, limit: int) -> None:
        """Sample until the goal is met, more draws cannot help, or each chain has `limit`."""
        while True:
            if self.chains is None or not self.chains.epochs[-1].ended:
                self.add(0)
            with progress("Checking convergence"):
                verdict = self.verdict()
            if verdict is None:
                wanted = max(_FIRST_DRAWS, math.ceil(self.ess / self.num_chains))
                wanted = min(wanted, 2 * _FIRST_DRAWS)
            elif self.adaptation is None and self._is_unsound(verdict):
                self._start_again()
                continue
            elif verdict.fault or verdict.meets(self.ess):
                break
            else:
                growth = np.clip(_MARGIN * verdict.shortfall(self.ess), _LEAST_GROWTH, _MOST_GROWTH)
                wanted = math.ceil(growth * self.draws)
            if (more := min(wanted, limit, self.room()) - self.draws) <= 0:
                break
            self.add(more)
        self.settle()

    def _is_unsound(self, verdict: Verdict) -> bool:
        is_early = self.draws <= 2 * _FIRST_DRAWS
        return bool(verdict.fault or (is_early and verdict.rhat > UNSOUND_RHAT))

    def room(self) -> int:
        """How many draws of each chain fit in memory, with the copies that tables make."""
        assert self.chains is not None
        first = self.chains.epochs[0].parts[0].positions
        return int(memory_limit() / (4 * sum(value.nbytes for value in first.values())))

    def add(self, draws: int) -> None:
        """Finish the epochs that are planned, and then make this many draws in each chain."""
        engine = self._engine = self._engine or self._build()
        assert self.chains is not None
        engine.chains = self.chains
        if draws:
            engine.append_epoch(gs.EpochConfig(gs.EpochType.POSTERIOR, draws, 1, None))

        def after_round() -> None:
            self.chains = engine.chains
            if time.monotonic() >= self._next_checkpoint:
                self.checkpoint()

        engine.advance(after_round=after_round)
        self.chains = engine.chains

    def _build(self) -> Engine:
        mcmc = LieselMCMC(self.model, shard=self.shard)
        builder = mcmc.get_engine_builder(self.seed, self.num_chains, self.chains is None)
        builder.add_adaptation(self.adaptation or SHORT_ADAPTATION)
        for kernel in builder.kernels if self.careful else ():
            if isinstance(kernel, gs.NUTSKernel) and kernel.position_keys[0] in self.attached:
                kernel.da_target_accept = _CAREFUL_ACCEPTANCE
        engine = builder.build()
        assert isinstance(engine, Engine)
        if self.chains is None:
            self.kernels, self.signature = engine.kernel_classes, engine.signature
            self.chains = engine.chains
        else:
            self.chains = _for_kernels_of(engine, self.chains)
        return engine

    def settle(self) -> None:
        """Keep these chains, whatever later draws show."""
        self.adaptation = self.adaptation or SHORT_ADAPTATION

    def _start_again(self) -> None:
        self.chains, self._engine, self._judged = None, None, (None, None)
        self.adaptation, self.careful = LONG_ADAPTATION, True

    def checkpoint(self) -> None:
        if self.file is None or jax.process_index() > 0:
            return
        began = time.monotonic()
        try:
            storage.write(self.file, self.content())
        except OSError as error:
            if not self.draws:
                raise
            # A full disk must not cost the draws that are in memory.
            logger.warning(f"Could not write {self.file}: {error}. Use .save with another path.")
        ended = time.monotonic()
        self._next_checkpoint = ended + max(_SECONDS_PER_CHECKPOINT, 10 * (ended - began))

    def content(self) -> dict[str, Any]:
        """The arguments of `restored`, in built-in containers that later releases can read."""
        content = {f.name: getattr(self, f.name) for f in fields(self) if f.init}
        assert self.chains is not None
        epochs = [
            (e.config, list(map(tuple, e.parts)), e.done, e.ended) for e in self.chains.epochs
        ]
        states = [jax.tree.leaves(state) for state in self.chains.kernel_states]
        return content | {
            "chains": self.chains._asdict() | {"epochs": epochs, "kernel_states": states}
        }

    @classmethod
    def restored(cls, content: dict[str, Any]) -> "Run":
        chains = content["chains"]
        epochs = tuple(
            Epoch(config, tuple(Record(*part) for part in parts), done, ended)
            for config, parts, done, ended in chains["epochs"]
        )
        content["chains"] = Chains(**chains)._replace(epochs=epochs)
        return cls(**content)


def _for_kernels_of(engine: Engine, chains: Chains) -> Chains:
    """Saved chains, with their kernel states in the containers that the engine's kernels use."""
    fresh, structure = jax.tree.flatten(engine.chains.kernel_states)
    saved = jax.tree.leaves(chains.kernel_states)
    if list(map(np.shape, saved)) != list(map(np.shape, fresh)):
        raise ValueError(
            "The kernels are no longer those that made these draws, so the chains cannot be "
            "continued. Call dfd.fit(fit.model) for new ones."
        )
    return chains._replace(kernel_states=jax.tree.unflatten(structure, saved))
