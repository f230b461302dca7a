"""The transitions of one chain, as a function that can be compiled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import liesel.goose as gs

from .._jax.program import stage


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
            self.quantities(keys, model_state, later(epoch, 1)),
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
            state, record = draw(carry[0], keys[i], later(epoch, i))
            put = jax.lax.dynamic_update_index_in_dim
            return state, jax.tree.map(lambda all_, one: put(all_, one, i, 0), carry[1], record)

        return jax.lax.fori_loop(0 * count, count, step, (state, records))


def later(epoch: gs.EpochState, by: Any) -> gs.EpochState:
    return replace(epoch, time=epoch.time + by, time_in_epoch=epoch.time_in_epoch + by)
