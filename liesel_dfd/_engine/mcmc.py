"""`LieselMCMC`: Goose's interface on top of the engine that shares data between chains."""

import logging
import pickle
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
from jax.sharding import Mesh

from .._jax.arrays import put
from .._jax.fingerprint import digest
from .._jax.memory import require_memory
from .._jax.progress import progress
from .._model.centring import centred, with_total
from .._model.graph import fixed_sources, is_sampled, key_of
from .._model.interface import Interface
from .._model.nodes import LossNode, loss_nodes
from .._model.signature import difference, signature_of
from .engine import Engine
from .files import replacing, writable
from .job import Job
from .placement import Devices, Shard, Threads, mesh_for

logger = logging.getLogger(__name__)

# Above this size, a float32 log-probability is too coarse to be summed as it is.
_LARGE_LOG_PROB = 1e5


@dataclass
class LieselMCMC(gs.LieselMCMC):
    """A drop-in `gs.LieselMCMC` that holds the data once and uses all cores or devices.

    It runs any Goose kernels. A second run on data of the same shape, or at another
    temperature, compiles nothing.

    Parameters
    ----------
    model, which
        As in `gs.LieselMCMC`.
    shard
        What to spread over several devices or hosts: ``"chains"``, or the ``"rows"`` of the
        data if they are too large for one. Under `jax.distributed`, every process runs the
        same program and gets all the results.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.CMP(), np.arange(200) % 5)])
    >>> _ = dfd.calibrate(model)
    >>> dfd.attach_nuts(model)
    >>> results = dfd.LieselMCMC(model).run_for_epochs(
    ...     seed=1, num_chains=2, adaptation=200, posterior=100
    ... )
    >>> results.get_posterior_samples()["dispersion"].shape
    (2, 100)
    """

    shard: Shard = "chains"

    @progress("Finding starting values")
    def get_engine_builder(
        self, seed: int, num_chains: int, apply_jitter: bool = True
    ) -> gs.EngineBuilder:
        if self.shard not in ("chains", "rows"):
            raise ValueError(f'`shard` must be "chains" or "rows", but got {self.shard!r}.')
        for node in loss_nodes(self.model):
            node.require_ready()
        self.validate_inference_specs()
        builder = _Builder(seed, num_chains, self.model, self.shard)
        builder.set_model(Interface(self.model))
        builder.set_initial_values(self.model.state)
        for kernel in self.get_kernel_list():
            builder.add_kernel(kernel)
        if apply_jitter:
            builder.set_jitter_fns(self.get_jitter_functions())
        return builder

    def run_for_epochs(
        self, *, save_path: str | Path | None = None, show_progress: bool = True, **options: Any
    ) -> gs.SamplingResults:
        """Sample, with the options of `gs.LieselMCMC.run_for_epochs`.

        If `save_path` holds results, they are returned in place of new ones, unless they come
        from other data, columns, priors or temperatures: that raises a `ValueError`.
        """
        if save_path is not None and Path(save_path).expanduser().exists():
            return self._saved_results(Path(save_path).expanduser())
        file = None if save_path is None else writable(save_path)
        with progress("Sampling", show=show_progress and jax.process_index() == 0):
            results = super().run_for_epochs(**options)
        if file is not None:
            with replacing(file) as stream:
                pickle.dump(results, stream)
        return results

    def _saved_results(self, file: Path) -> gs.SamplingResults:
        try:
            results = gs.SamplingResults.pkl_load(file)
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(
                f"{file} is damaged or holds no sampling results. Choose another `save_path`."
            ) from error
        signature = getattr(results, "model_signature", None)
        if signature is None:
            logger.warning(f"Returning the results in {file}, which do not record their model.")
        elif found := difference(self.model, signature, signature["tempered"]):
            raise ValueError(
                f"The results in {file} come from a model with {found}. Choose another "
                "`save_path`, or delete the file."
            )
        return results


class _Builder(gs.EngineBuilder):
    def __init__(self, seed: int, num_chains: int, model: lsl.Model, shard: Shard) -> None:
        # Goose splits the seed, which takes the default generator 0.2 s to compile.
        quick: Any = jax.random.key(seed, impl="philox4x32") if isinstance(seed, int) else seed
        super().__init__(quick, num_chains)
        self._graph, self._chains, self._shard = model, num_chains, shard

    def set_model(self, model: Any) -> None:
        self._interface = model

    def set_initial_values(self, model_state: Any, multiple_chains: bool = False) -> None:
        self._shared, self._own = model_state, {}
        if multiple_chains:
            self._shared = jax.tree.map(lambda leaf: leaf[0], model_state)
            stacked = {name: np.asarray(model_state[name].value) for name in self._value_names()}
            self._own = {k: v for k, v in stacked.items() if v.ndim and (v != v[0]).any()}

    def _value_names(self) -> list[str]:
        return [name for name, node in self._graph.nodes.items() if isinstance(node, lsl.Value)]

    @property
    def model_state(self) -> Any:
        raise AttributeError("This builder keeps no state for each chain. Use model.state.")

    def _starting_positions(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
        graph, keys = self._graph, [key for kernel in self.kernels for key in kernel.position_keys]
        if not keys:
            raise ValueError("No variable has a kernel. Call dfd.attach_nuts(model) first.")
        if repeated := {key for key in keys if keys.count(key) > 1}:
            raise RuntimeError(f"The position keys {sorted(repeated)} are claimed by two kernels.")
        moving = [key for key in keys if key not in graph.vars or graph.vars[key].strong]
        moving += [name for name, var in graph.vars.items() if is_sampled(var)]
        positions, own = {}, dict(self._own)
        for key, value in self._interface.extract_position(moving, self._shared).items():
            name = graph.vars[key].value_node.name if key in graph.vars else key
            positions[key] = own.pop(name, np.stack([np.asarray(value)] * self._chains))
        for key, jitter in (self.jitter_fns.value or {}).items():
            seeds = rng.integers(2**32, size=(self._chains, 2), dtype=np.uint32)
            values = positions[key]
            positions[key] = np.array(
                [jitter(*jax.device_put(pair)) for pair in zip(seeds, values, strict=True)],
                values.dtype,
            )
        return positions | own

    @progress("Finding starting values")
    def build(self) -> Engine:
        seed = digest(self.engine_seed)
        positions = self._starting_positions(np.random.default_rng(list(seed)))
        parts: list[Any] = [*self.kernels, *self.quantity_generators]
        for i, part in enumerate(parts):
            if not part.has_model():
                part.set_model(self._interface)
            part.identifier = part.identifier or f"kernel_{i:02d}"
        groups: dict[str, Any] = {"kernels": self.kernels, "generators": self.quantity_generators}
        for role, group in groups.items():
            names = [part.identifier for part in group]
            if len(set(names)) < len(names):
                raise RuntimeError(f"The identifier of each of the {role} must be unique: {names}.")
        recorded = [p for k in self.kernels for p in k.position_keys] + self.positions_included
        recorded = [k for k in recorded if k not in self.positions_excluded]
        self._require_room(recorded)

        mesh = mesh_for(self._shard, self._chains)
        split = mesh if self._shard == "rows" else None
        shared, rows = dict(self._shared), False
        first = {key: value[0] for key, value in positions.items()}
        for node in loss_nodes(self._graph):
            # A recorded log-probability must be the true one, without an offset.
            centre = None if {node.name, *self._graph.model_nodes} & {*recorded} else first
            rows |= self._fit_to_devices(node, shared, centre, split)
        # A loss that was reduced to its distinct terms has no rows left to split.
        mesh = mesh if rows else mesh_for("chains", self._chains)
        nodes = self._graph.nodes
        job = Job(
            self._interface,
            shared,
            self.kernels,
            self.quantity_generators,
            recorded,
            self.store_kernel_states,
            self.minimize_transition_infos,
            [name for name in self._value_names() if {name, key_of(nodes[name])}.isdisjoint(first)],
        )
        runner = Threads if mesh is None else partial(Devices, mesh=mesh, rows=rows)
        signature = signature_of(self._graph, first)
        return Engine(job, seed, positions, self.epochs, runner, signature, self.show_progress)

    def _require_room(self, recorded: list[str]) -> None:
        values = self._interface.extract_position(recorded, self._shared).values()
        draws = self._chains * sum(epoch.duration / epoch.thinning for epoch in self.epochs)
        require_memory(
            2.0 * draws * sum(np.asarray(value).nbytes for value in values),
            f"Keeping {draws:,.0f} draws of {', '.join(recorded)}",
            "Use fewer draws, thinning, or positions_excluded.",
        )

    def _fit_to_devices(
        self, node: LossNode, shared: dict[str, Any], centre: dict | None, mesh: Mesh | None
    ) -> bool:
        """Centre and split the node's loss in the state. Returns whether its rows were split."""
        state = shared[node.data_node.name]
        seen, inputs = state.value, node.input_values()
        plain = total = node.total(seen, inputs)
        size = plain.table.counts.sum() * plain.table.layout.sites * float(node.temperature)
        if centre is not None and size > _LARGE_LOG_PROB:
            total = centred(node, plain, centre)
        if mesh is not None and total.table.terms is None and total.stretch is None:
            total = total.split_over(mesh)
            per_row = [node.kwinputs[name] for name in total.table.layout.per_row]
            for source in fixed_sources(per_row, ()):
                value = shared[source.name].value
                if source.var and source.var.observed and np.shape(value)[:1] == total.weight.shape:
                    shared[source.name] = lsl.NodeState(put(value, mesh, 0), False)
        shared[node.data_node.name] = with_total(state, plain, total)
        return total.mesh is not None
