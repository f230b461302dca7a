"""Where chains run: on the cores of one CPU, or across devices and hosts."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from .._jax.arrays import put
from .._jax.interrupts import with_this_config
from .._jax.program import run, stage

type Shard = Literal["chains", "rows"]
type Chunk = Callable[[Any, Any, Any, Any], tuple[Any, Any]]
"""(state, keys, epoch, count) -> (state, records) for one chain, with `len(keys)` records."""

AXIS = "devices"
CHUNK = 64
# Calls are kept about this short, so that the progress bar moves and Ctrl-C works.
_SECONDS_PER_CALL = 0.3


def mesh_for(shard: Shard, chains: int) -> Mesh | None:
    """The devices to use, or None for threads on a single CPU."""
    devices = jax.devices()
    if len(devices) == 1 and devices[0].platform == "cpu":
        return None
    if shard == "chains":
        if jax.process_count() > 1 and chains % len(devices):
            raise ValueError(
                f"Across hosts, num_chains must be a multiple of the {len(devices)} devices, but "
                f'is {chains}. Change it, or use shard="rows".'
            )
        devices = devices[: math.gcd(chains, len(devices))]
    return Mesh(np.array(devices), (AXIS,))


def _in_chunks(
    call: Callable, state: Any, keys: np.ndarray, epoch: Any, done: Callable[[int], bool], size: int
) -> tuple[Any, Any]:
    """Run the draws of `keys`, which lie along its third axis from the end."""
    axis, records, position = keys.ndim - 3, [], 0
    while position < keys.shape[axis]:
        count, began = min(size, keys.shape[axis] - position), time.perf_counter()
        chunk = keys.take(np.arange(position, position + CHUNK), axis, mode="clip")
        state, record = call(state, chunk, epoch(position), np.int32(count))
        kept = (slice(None),) * axis + (slice(count),)
        records.append(jax.tree.map(lambda leaf, kept=kept: np.asarray(leaf)[kept], record))
        position += count
        if done(count):
            break
        if jax.process_count() == 1:
            fitting = int(count * _SECONDS_PER_CALL / (time.perf_counter() - began))
            size = max(1, min(fitting, 8 * size, CHUNK))
    return state, jax.tree.map(lambda *parts: np.concatenate(parts, axis), *records)


class Threads:
    """Each chain runs by itself, so none waits for another's long trajectory."""

    def __init__(self, chunk: Chunk, state: Any, keys: np.ndarray, epoch: Any) -> None:
        first = jax.tree.map(lambda leaf: leaf[0], state)
        example = (first, keys[0, :1].repeat(CHUNK, 0), epoch(0), np.int32(0))
        self._program = jax.device_put(stage(chunk, *example))
        # Compile before the threads start, or each would.
        run(self._program, *jax.device_put(example))

    def epoch(self, state: Any, keys: np.ndarray, epoch: Any, progress: Callable) -> Any:
        stopped = Event()

        def done(count: int) -> bool:
            progress(count)
            return stopped.is_set()

        def one_chain(i: int) -> Any:
            own = jax.tree.map(lambda leaf: leaf[i], state)
            return _in_chunks(lambda *a: run(self._program, *a), own, keys[i], epoch, done, 1)

        pool = ThreadPoolExecutor(os.process_cpu_count())
        try:
            chains = list(pool.map(with_this_config(one_chain), range(len(keys))))
        finally:
            stopped.set()
            pool.shutdown(wait=False, cancel_futures=True)
        return jax.tree.map(lambda *leaves: np.stack(leaves), *chains)


class Devices:
    """Chains are vectorised, and either they or the rows of the data are split over a mesh."""

    def __init__(
        self, chunk: Chunk, state: Any, keys: np.ndarray, epoch: Any, mesh: Mesh, rows: bool
    ) -> None:
        self._mesh, self._chain_axis = mesh, None if rows else 0
        together = jax.vmap(chunk, (0, 0, None, None))
        if not rows:
            specs = (PartitionSpec(AXIS), PartitionSpec(AXIS), PartitionSpec(), PartitionSpec())
            together = jax.shard_map(
                together, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False
            )
        program = stage(together, state, keys[:, :1].repeat(CHUNK, 1), epoch(0), np.int32(0))
        # Rows of data arrive already split. Every device gets the whole of any other constant.
        self._program = jax.tree.map(
            lambda c: put(c, mesh) if getattr(c, "is_fully_replicated", True) else c, program
        )

    def epoch(self, state: Any, keys: np.ndarray, epoch: Any, progress: Callable) -> Any:
        def call(state: Any, chunk: np.ndarray, *shared: Any) -> Any:
            chunk, shared = put(chunk, self._mesh, self._chain_axis), put(shared, self._mesh)
            state, records = run(self._program, state, chunk, *shared)
            return state, _gather(records)

        def done(count: int) -> bool:
            progress(count * len(keys))
            return False

        # Hosts must make the same calls, so their length cannot depend on a clock.
        size = CHUNK if jax.process_count() > 1 else 1
        state = put(state, self._mesh, self._chain_axis)
        state, records = _in_chunks(call, state, keys, epoch, done, size)
        return _gather(state), records


def _gather(tree: Any) -> Any:
    if jax.process_count() > 1:
        return multihost_utils.process_allgather(tree, tiled=True)
    return jax.device_get(tree)
