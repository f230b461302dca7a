"""Where chains stand and what they have recorded: all that is needed to continue them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import liesel.goose as gs
import numpy as np
from liesel.goose.chain import EpochChainManager, ListChain
from liesel.option import Option


class Record(NamedTuple):
    """Consecutive draws. Each array has the axes (chain, draw, ...)."""

    positions: Any
    infos: Any
    kernel_states: Any
    quantities: Any

    def thinned(self, before: int, thinning: int) -> "Record":
        """Thin as Goose does, after `before` draws of the epoch. Transitions are all kept."""
        if thinning == 1:
            return self
        kept = np.s_[:, (-before - 1) % thinning :: thinning]
        positions, quantities = jax.tree.map(lambda a: a[kept].copy(), (self[0], self[3]))
        return self._replace(positions=positions, quantities=quantities)


def joined(parts: Sequence[Any]) -> Any:
    """Concatenate in NumPy, because JAX would compile anew for each length."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *parts)


class Epoch(NamedTuple):
    config: gs.EpochConfig
    parts: tuple[Record, ...] = ()
    done: int = 0
    ended: bool = False


class Chains(NamedTuple):
    """It is replaced as a whole and never changed, so an interrupt cannot leave it half updated."""

    seed: bytes
    positions: dict[str, np.ndarray]
    kernel_states: list[Any]
    epochs: tuple[Epoch, ...]
    """Those that have ended, the one under way, and those to come."""
    tuning: tuple[Any, ...] = ()

    @property
    def number(self) -> int:
        return len(next(iter(self.positions.values())))

    @property
    def current(self) -> int:
        """The number of epochs that have ended."""
        return sum(epoch.ended for epoch in self.epochs)

    @property
    def draws(self) -> int:
        """Posterior transitions so far, in each chain."""
        return sum(epoch.done for epoch in self._posterior())

    @property
    def planned(self) -> int:
        """The same, once the epochs to come have ended."""
        return sum(epoch.config.duration for epoch in self._posterior())

    def _posterior(self) -> list[Epoch]:
        return [epoch for epoch in self.epochs if epoch.config.type == gs.EpochType.POSTERIOR]

    def posterior(self) -> Record:
        return joined([part for epoch in self._posterior() for part in epoch.parts])

    def with_current(self, **changes: Any) -> "Chains":
        epochs = list(self.epochs)
        epochs[self.current] = epochs[self.current]._replace(**changes)
        return self._replace(epochs=tuple(epochs))

    def cut_short(self) -> "Chains":
        """Without the posterior draws that are planned and not yet made."""
        epochs = [
            epoch._replace(config=replace(epoch.config, duration=epoch.done))
            if epoch.config.type == gs.EpochType.POSTERIOR
            else epoch
            for epoch in self.epochs
        ]
        return self._replace(epochs=tuple(epoch for epoch in epochs if epoch.config.duration))

    def merged(self) -> "Chains":
        """With one posterior epoch, whose draws Goose can return without joining them."""
        if not self.draws:
            return self
        posterior = self._posterior()
        parts = tuple(part for epoch in posterior for part in epoch.parts)
        whole = Epoch(replace(posterior[0].config, duration=self.draws), parts, self.draws, True)
        return self._replace(epochs=(*self.epochs[: -len(posterior)], whole))

    def results(self, kernels: dict[str, tuple[type, Sequence[str]]]) -> gs.SamplingResults:
        """`kernels` holds the class and position keys of each, by its identifier."""
        columns: list[Any] = [EpochChainManager() for _ in Record._fields]
        for epoch in self.epochs:
            if epoch.done:
                for column, values in zip(columns, joined(epoch.parts), strict=True):
                    column.advance_epoch(replace(epoch.config, duration=epoch.done))
                    if values:
                        column.append(jax.device_put(values))
        tuning: ListChain = ListChain()
        if self.tuning:
            tuning.append(joined(self.tuning))
        first = next((part for epoch in self.epochs for part in epoch.parts), None)
        return gs.SamplingResults(
            positions=columns[0],
            transition_infos=columns[1],
            kernel_states=Option(columns[2] if first and first.kernel_states else None),
            generated_quantities=Option(columns[3] if first and first.quantities else None),
            tuning_infos=Option(tuning),
            full_model_states=Option(None),
            kernel_classes=Option({name: kind for name, (kind, _) in kernels.items()}),
            kernels_by_pos_key=Option(
                {key: name for name, (_, keys) in kernels.items() for key in keys}
            ),
        )


def errors_in(info: Any, kernel: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Each error message of a kernel, and at which (chain, draw) it arose."""
    codes = np.asarray(info.error_code)
    for code in np.unique(codes[codes != 0]).tolist():
        yield kernel.error_book.get(code, f"error code {code}"), codes == code
