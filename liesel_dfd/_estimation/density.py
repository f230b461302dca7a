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
from .known_curvature import known_curvature, with_curvature
from .matrices import rough_diagonal
from .quasi_newton import Box, Minimum, minimise
from .surface import LITTLE_WORK, MAX_HESSIAN_SIZE, MAX_HESSIAN_WORK
from .unconstrained import Unconstrained

_MANY_PARAMETERS = 1000
# Up to this many parameters, measuring the whole curvature takes no time to speak of.
_FEW_PARAMETERS = 100
# The relative error up to which a known curvature serves. Adaptation mends the rest.
_MISFIT = 0.3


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
    needs no second program, and averages over kinks and over quickly changing curvature. Only
    the columns that an earlier step has not found are measured.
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

        many = _FEW_PARAMETERS < self.size <= MAX_HESSIAN_SIZE
        same = all(np.shape(model.vars[k].value) == shape for k, shape in space.shapes.items())
        self._known = with_curvature(model, space.shapes) if many and same else []

        def negative(vector: jax.Array, space: Unconstrained, omit: Any) -> tuple[jax.Array, Any]:
            position, log_det = space.position(vector)
            state = interface.update_state(position, base)
            known = sum(state[node.name].value for node in self._known)
            return omit * known - log_density(state, log_det), position

        def everything(
            vector: jax.Array, position: Mapping[str, Any], tuning: Any, omit: Any
        ) -> Any:
            tuned = replace(space, tuning=tuning)
            parts = {name: level.parts(position) for name, level in space.levels.items()}
            slope = _with_slope(stage(lambda vector: negative(vector, tuned, omit), vector), vector)
            return slope, tuned.vector(position), parts

        self.space = space
        self._current = {name: model.vars[name].value for name in space.shapes}
        example = (np.zeros(self.size, self._dtype), self._current, space.tuning, np.False_)
        self._program = compiled(everything, *example, quick=self._work < LITTLE_WORK)

    def _read(self, position: Mapping[str, Any]) -> Any:
        values = {k: np.asarray(position.get(k, v), v.dtype) for k, v in self._current.items()}
        return self._program(np.zeros(self.size, self._dtype), values, self.space.tuning, np.False_)

    def vector(self, position: Mapping[str, Any]) -> np.ndarray:
        """The vector of the model's values, with those in `position` put in."""
        return np.asarray(self._read(position)[1], float)

    def level_parts(self, position: Mapping[str, Any]) -> dict[str, Any]:
        """`Level.parts` of each hierarchical level."""
        return self._read(position)[2]

    def _at(self, x: np.ndarray, omit: bool = False) -> Any:
        """With `omit`, the losses whose curvature is known are left out."""
        with np.errstate(over="ignore"):
            x = x.astype(self._dtype)
        return self._program(x, self._current, self.space.tuning, np.bool_(omit))[0]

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
        matrix, missing = self._assembled(x)
        most = MAX_HESSIAN_SIZE if final else _MANY_PARAMETERS
        if self._work * len(missing) / self.size > MAX_HESSIAN_WORK or len(missing) > most:
            return rough_diagonal(partial(self._products, x), self.size) + 1e-6
        columns = np.zeros((len(missing), self.size))
        for i in counted(range(len(missing)), "Curvature", "columns"):
            columns[i] = self._column(x, missing[i])
        if matrix is None:
            return (columns + columns.T) / 2
        columns[:, missing] = (columns[:, missing] + columns[:, missing].T) / 2
        matrix[missing], matrix[:, missing] = columns, columns.T
        return matrix

    def _assembled(self, x: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """The Hessian from what is known of the losses, and the columns that it lacks.

        Where the map and the priors act entry by entry, the chain rule needs only their first
        two derivatives, and one step in all entries at once gives those.
        """
        everything = np.arange(self.size)
        if not self._known:
            return None, everything
        matrix = known_curvature(self._known, self.space.shapes)
        known = np.diag(matrix) > 0
        signs = known * np.random.default_rng(0).choice([-1, 1], (3, self.size))

        def read(step: np.ndarray) -> np.ndarray:
            (_, position), slope = jax.device_get(self._at(x + step, omit=True))
            values = np.concatenate([position[name].ravel() for name in self.space.shapes])
            return np.array([values, slope], float)

        with np.errstate(all="ignore"):
            here, step = read(0 * x), np.clip(np.diag(matrix) ** -0.5, 1e-3 * np.abs(x), 0.1)
            ahead, behind = read(signs[0] * step), read(-signs[0] * step)
            rate, own = (ahead - behind) / (2 * signs[0] * step)
            again = (read(signs[1] * step) - read(-signs[1] * step))[1] / (2 * signs[1] * step)
            bend = (ahead - 2 * here + behind)[0] / step**2
            pull = (self.value_and_slope(x)[1] - here[1]) / rate
            diagonal = rate**2 * np.diag(matrix) + own + pull * bend
            known &= np.isfinite(diagonal) & (np.abs(own - again) < 0.01 * np.abs(diagonal))
            matrix *= np.where(known, rate, 0)
            matrix *= np.where(known, rate, 0)[:, None]
            np.fill_diagonal(matrix, np.where(known, diagonal, 0))
            spread = np.where(known, np.abs(diagonal) ** -0.5, 0)
        step = signs[2] * np.minimum(spread, 1) / np.sqrt(self.size)
        found, expected = spread * self._difference(x, step), spread * (matrix @ step)
        if not np.linalg.norm(found - expected) < _MISFIT * np.linalg.norm(expected):
            return None, everything
        return matrix, everything[~known]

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
