"""A model's log-density as an objective for the optimiser, in the model's own precision."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import liesel.model as lsl
import numpy as np

from .._jax.arrays import float_type
from .._jax.program import Program, compiled, stage
from .._jax.progress import counted
from .._model.interface import Interface
from .._model.nodes import loss_nodes
from .matrices import rough_diagonal
from .quasi_newton import Box, Minimum, minimise
from .surface import LITTLE_WORK, MAX_HESSIAN_SIZE, MAX_HESSIAN_WORK
from .unconstrained import Unconstrained

_MANY_PARAMETERS = 1000


def numbers_read(model: lsl.Model) -> float:
    """A rough count of the numbers that one evaluation of the model goes through."""
    count = sum(np.size(v.value) for v in model.vars.values() if v.has_dist and not v.observed)
    losses = loss_nodes(model)
    for node in losses:
        count += math.prod(node.total(node.observations, node.input_values()).table.shape)
    observed = [v for v in model.observed.values() if v.has_dist and v.dist_node not in losses]
    return float(count + sum(np.size(var.value) for var in observed))


@jax.jit
def _with_slope(program: Program, vector: jax.Array) -> Any:
    return jax.value_and_grad(program, has_aux=True)(vector)


class Density:
    """Minus a log-density over one unconstrained vector. It compiles a single gradient.

    The curvature comes from differences of gradients about one standard deviation apart. That
    needs no second program, and averages over kinks and over quickly changing curvature.
    """

    def __init__(
        self,
        model: lsl.Model,
        space: Unconstrained,
        log_density: Callable[[dict[str, Any], Any], jax.Array],
        state: dict[str, Any] | None = None,
    ) -> None:
        """`log_density` takes a model state and the log-determinant of the constraining map."""
        self.size, self._work = space.size, numbers_read(model) * space.size
        self._dtype = np.result_type(*space.dtypes.values(), float_type())
        self._steps = np.full(self.size, 0.03)

        interface, base = Interface(model), model.state if state is None else state

        def negative(vector: jax.Array, space: Unconstrained) -> tuple[jax.Array, Any]:
            position, log_det = space.position(vector)
            return -log_density(interface.update_state(position, base), log_det), position

        def everything(vector: jax.Array, position: Mapping[str, Any], tuning: Any) -> Any:
            tuned = replace(space, tuning=tuning)
            parts = {name: level.parts(position) for name, level in space.levels.items()}
            slope = _with_slope(stage(lambda vector: negative(vector, tuned), vector), vector)
            return slope, tuned.vector(position), parts

        self.space = space
        self._current = {name: model.vars[name].value for name in space.shapes}
        example = (np.zeros(self.size, self._dtype), self._current, space.tuning)
        self._program = compiled(everything, *example, quick=self._work < LITTLE_WORK)

    def _read(self, position: Mapping[str, Any]) -> Any:
        values = {k: np.asarray(position.get(k, v), v.dtype) for k, v in self._current.items()}
        return self._program(np.zeros(self.size, self._dtype), values, self.space.tuning)

    def vector(self, position: Mapping[str, Any]) -> np.ndarray:
        """The vector of the model's values, with those in `position` put in."""
        return np.asarray(self._read(position)[1], float)

    def level_parts(self, position: Mapping[str, Any]) -> dict[str, Any]:
        """`Level.parts` of each hierarchical level."""
        return self._read(position)[2]

    def _at(self, x: np.ndarray) -> Any:
        with np.errstate(over="ignore"):
            return self._program(x.astype(self._dtype), self._current, self.space.tuning)[0]

    def position(self, x: np.ndarray) -> dict[str, np.ndarray]:
        return jax.device_get(self._at(x)[0][1])

    def value_and_slope(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        (value, _), slope = self._at(x)
        return float(value), np.asarray(slope, float)

    def _difference(self, x: np.ndarray, step: np.ndarray) -> np.ndarray:
        (ahead, up), (behind, down) = self.value_and_slope(x + step), self.value_and_slope(x - step)
        return (up - down) / 2 if np.isfinite(ahead + behind) else np.full(self.size, np.nan)

    def _products(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return np.nan_to_num([self._difference(x, 1e-3 * row) / 1e-3 for row in directions])

    def curvature(self, x: np.ndarray, final: bool = False) -> np.ndarray:
        """The Hessian; or a guess at its diagonal, for a search among many parameters."""
        most = MAX_HESSIAN_SIZE if final else _MANY_PARAMETERS
        if self._work > MAX_HESSIAN_WORK or self.size > most:
            return rough_diagonal(partial(self._products, x), self.size) + 1e-6
        matrix = np.zeros((self.size, self.size))
        for j in counted(range(self.size), "Curvature", "columns"):
            matrix[j] = self._column(x, j)
        return (matrix + matrix.T) / 2

    def _column(self, x: np.ndarray, j: int) -> np.ndarray:
        """A column of the Hessian, with a step that is adjusted until it suits the parameter."""
        smallest = 64 * np.finfo(self._dtype).eps * abs(x[j])
        for _ in range(8):
            step = max(self._steps[j], smallest)
            column = self._difference(x, step * np.eye(1, self.size, j)[0]) / step
            if not np.isfinite(column).all():
                self._steps[j] = step / 100
                continue
            fitting = 0.5 / np.sqrt(abs(column[j])) if column[j] else np.inf
            self._steps[j] = np.clip(fitting, step / 100, min(100 * step, 0.5))
            if 0.2 < max(self._steps[j], smallest) / step < 20:
                break
        return np.nan_to_num(column, posinf=0, neginf=0)

    def floor(self, start: np.ndarray) -> float:
        """A value so far below the one at `start` that only a runaway gets there."""
        return -100 * (1e4 + abs(self.value_and_slope(start)[0]))

    def mode(self, start: np.ndarray, gain: float) -> Minimum:
        """Descend until a Newton step would gain less than `gain`, or than rounding allows."""
        size = 1 + abs(self.value_and_slope(start)[0])
        precision = max(gain / size, np.finfo(self._dtype).eps * 10) / 100
        everywhere = Box(np.full(self.size, -np.inf), np.full(self.size, np.inf))
        return minimise(
            self, start, everywhere, precision=precision, floor=self.floor(start), rounds=4
        )
