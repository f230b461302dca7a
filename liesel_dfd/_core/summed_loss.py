"""The summed loss of one node, as a program that is traced once."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from .._jax.arrays import AnyArray, float_type, put
from .._jax.batches import batches_of_one_kind, sum_in_batches
from .._jax.precision import in_float64
from .._jax.program import Program, run, stage
from .correction import Correction, Stretch
from .energy import Energy, Inputs, Layout
from .grouped import BY
from .loss_table import LossTable, build_table, dense_table
from .losses import Loss
from .rows import Rows
from .spaces import MAX_COUNT

# Below this many log-ratios, compiling well costs more than it saves on a single evaluation.
_FEW_RATIOS = 10**5
# A CPU takes rows in batches of about this many log-ratios, if that leaves enough rows to a batch
# that the work on the inputs, which each batch repeats, hardly counts.
_BATCH_RATIOS = 2**19
_BATCH_ROWS = 1000


@dataclass(frozen=True, eq=False)
class SummedLoss:
    """-temperature x the sum of a table's losses."""

    table: LossTable
    weight: AnyArray
    input_shapes: Any
    stretch: Stretch | None = None
    """A calibration that acts on the log-ratios."""
    offset: AnyArray = None
    """Subtracted from each unit's loss, to keep a large sum accurate in float32."""
    wide: "SummedLoss | None" = None
    """The same sum in float64, where float32 would make it rough."""
    mesh: Mesh | None = None
    """Devices that each hold a share of the rows."""

    @classmethod
    def of(
        cls,
        energy: Energy,
        loss: Loss,
        layout: Layout,
        y: np.ndarray,
        inputs: Inputs,
        observed: Rows,
        correction: Correction | None,
    ) -> "SummedLoss":
        shapes = {k: jax.ShapeDtypeStruct(v.shape, v.dtype) for k, v in inputs.items()}
        filled = correction.completions if correction else None
        if correction is None or correction.rows is None:
            table = build_table(energy, loss, layout, y, shapes, observed, filled)
            return cls(table, table.weight, shapes)
        assert correction.counts is not None
        table = dense_table(energy, loss, layout, correction.rows, energy.space.width(y) or 0)
        table = replace(table, completions=filled)
        return cls(table, correction.counts.astype(float_type()), shapes, correction.stretch)

    @classmethod
    def of_traced(cls, energy: Energy, loss: Loss, layout: Layout, y: jax.Array) -> "SummedLoss":
        """For data that are only known when the program runs, as in a minibatch."""
        highest = energy.space.highest
        width = (
            0
            if highest is None
            else max(int(np.max(highest)) + 1, 3 * bool(energy.space.continuous))
        )
        flat = jnp.where(np.ravel(energy.active(layout)), y.reshape(len(y), -1), 0)
        table = dense_table(energy, loss, layout, flat, width)
        inside = (table.y >= 0) & (table.y <= np.reshape(highest or MAX_COUNT, (-1, 1)))
        real = np.isin(range(layout.sites), energy.space.continuous)[:, None]
        usable = jnp.all(real | (inside & (table.y % 1 == 0))) & bool(
            width or not loss.conditional or energy.space.endless
        )
        return cls(table, jnp.where(usable, jnp.ones(len(y)), jnp.nan), None)

    def unit_losses(self, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        """The loss of each unit, and whether all its log-ratios are finite."""
        if (terms := self.table.count_terms(inputs)) is not None:
            return terms.sum(0), jnp.isfinite(terms).all(0)
        ratios, moves = self.table.ratios(inputs)
        finite = jnp.isfinite(ratios).all((0, 1))
        if self.stretch is not None:
            ratios = self.stretch(ratios.ravel()).reshape(ratios.shape)
        return self.table.loss.terms(ratios, moves).sum(0), finite

    def _on_rows(self, weight: jax.Array, y: jax.Array, offset: AnyArray) -> "SummedLoss":
        table = replace(self.table, y=y, completions=None, groups=None)
        return replace(self, table=table, weight=weight, offset=offset)

    def _sum(self, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        table = self.table
        moves, blocks, units = table.shape
        size = _BATCH_RATIOS // (moves * blocks)
        per_row = table.layout.per_row - (set() if table.groups is None else {BY})
        if table.terms is not None or self.stretch or per_row or jax.default_backend() != "cpu":
            return self._sum_at_once(inputs)
        weight, by_row = self.weight, (table.y, self.offset, table.groups)
        if table.groups is not None and moves * blocks * units >= _FEW_RATIOS:
            # At once, every row would be evaluated with the inputs of every group.
            rows, real = batches_of_one_kind(table.groups, max(size, _BATCH_ROWS))
            size, rows = rows.shape[1], rows.ravel()
            weight, by_row = jax.tree.map(lambda array: array[..., rows], (weight, by_row))
            weight = weight * real.ravel()
        elif _BATCH_ROWS <= size <= units / 2:
            size = math.ceil(units / math.ceil(units / size))
        else:
            return self._sum_at_once(inputs)

        def batch(inputs: Inputs, weight: jax.Array, by_row: Any) -> tuple[jax.Array, jax.Array]:
            y, offset, groups = by_row
            part = self._on_rows(weight, y, offset)
            if groups is not None:
                one, inputs = part.table.in_group(inputs, groups[0])
                part = replace(part, table=one)
            total, finite = part._sum_at_once(inputs)
            return total, jnp.where(finite, 0.0, 1.0)

        shared = {k: inputs[k] for k in inputs if k not in table.layout.per_row}
        total, faults = sum_in_batches(batch, shared, weight, by_row, size)
        return total, faults == 0

    def _sum_at_once(self, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        losses, finite = self.unit_losses(inputs)
        if self.offset is not None:
            losses = losses - self.offset
        return jnp.sum(self.weight * losses), finite.all()

    def split_over(self, mesh: Mesh) -> "SummedLoss":
        """The same sum, with its rows padded and shared out among the devices."""
        extra = -len(self.weight) % mesh.size
        rows = np.pad(np.arange(len(self.weight)), (0, extra))
        y, offset = jax.tree.map(
            lambda array: put(array[..., rows], mesh, array.ndim - 1), (self.table.y, self.offset)
        )
        weight = put(np.pad(self.weight, (0, extra)), mesh, 0)
        return replace(
            self, table=replace(self.table, y=y), weight=weight, offset=offset, mesh=mesh
        )

    def _sum_over_devices(self, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        assert self.mesh is not None
        (axis,), layout = self.mesh.axis_names, self.table.layout
        per_row = self.table.own_inputs({name: inputs[name] for name in layout.per_row})
        if per_row and (rows := min(map(len, per_row.values()))) < len(self.weight):
            lengthened = np.pad(np.arange(rows), (0, len(self.weight) - rows))
            per_row = layout.row_inputs(per_row, lengthened)

        def local(y: jax.Array, by_row: Any, shared: Inputs) -> jax.Array:
            weight, offset, per_row = by_row
            return jax.lax.psum(
                self._on_rows(weight, y, offset)._sum({**shared, **per_row})[0], axis
            )

        specs = PartitionSpec(None, axis), PartitionSpec(axis), PartitionSpec()
        summed = jax.shard_map(
            local, mesh=self.mesh, in_specs=specs, out_specs=specs[2], check_vma=False
        )
        shared = {name: value for name, value in inputs.items() if name not in per_row}
        return summed(self.table.y, (self.weight, self.offset, per_row), shared), jnp.asarray(True)

    def _evaluate(self, inputs: Inputs, temperature: jax.Array) -> tuple[jax.Array, jax.Array]:
        total, finite = (self._sum if self.mesh is None else self._sum_over_devices)(inputs)
        if (wide := self.wide) is not None:
            total = in_float64(lambda x: wide._sum(x)[0], lambda x: self._sum(x)[0], inputs)
        log_prob = -temperature * total
        # NUTS would move to +inf and stay there.
        log_prob = jnp.where(jnp.isfinite(log_prob) & (temperature > 0), log_prob, -jnp.inf)
        # A Metropolis kernel rejects -inf silently but reports NaN. Just short of overflow, where
        # only a runaway chain gets, NaN puts the runaway into Goose's error summary.
        reported = log_prob > float(jnp.finfo(total.dtype).max) ** 0.8
        # So it does for a sum over counts that would be inexact.
        reported |= jnp.isnan(total) & self.table.loss.sums_counts
        return jnp.where(reported, jnp.nan, log_prob), finite

    @cached_property
    def _program(self) -> Program:
        with jax.core.eval_context():
            scalar = jax.ShapeDtypeStruct((), float_type())
            program = stage(self._evaluate, self.input_shapes, scalar)
            return program if self.mesh is not None else jax.device_put(program)

    def evaluate(self, inputs: Inputs, temperature: Any) -> tuple[jax.Array, jax.Array]:
        """The log-probability, and whether every log-ratio is finite."""
        if not isinstance(temperature, jax.Array):
            temperature = np.asarray(temperature)
        temperature = temperature.astype(float_type())
        if self.input_shapes is None:
            return self._evaluate(inputs, temperature)
        quick = np.prod(self.table.shape) < _FEW_RATIOS
        return run(self._program, dict(inputs), temperature, quick=bool(quick))
