"""A node's loss as a function of one flat vector, in float64, with its derivatives."""

import copy
import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from .._losses import LogisticLoss, Loss, softplus
from .._nodes import LossNode
from .._program import Program, compiled, stage
from .._spaces import AnyArray, Moves
from .._table import Table
from .cut import Cut

# Parameters x log-ratios beyond which a Hessian takes many minutes.
MAX_HESSIAN_WORK = 2e10
MAX_HESSIAN_SIZE = 10_000
_LITTLE_WORK = 2e5


class Weights(NamedTuple):
    """What to add up. Each is a number, or an array over units or over log-ratios."""

    own: Any = 0.0
    """On each unit's loss."""
    convex: Any = 0.0
    """On each unit's convex loss: the logistic one for a DFD, otherwise its own."""
    smoothing: Any = 0.0
    """On a pseudo-observation at each end of each move."""
    gram: Any = 0.0
    """On the squared change in each log-ratio. It has curvature, but no value or slope."""


class Point(NamedTuple):
    """The surface at one position."""

    value: float
    slope: AnyArray
    ratios: AnyArray
    valid: AnyArray
    terms: AnyArray
    """The weighted loss, by block and unit."""
    own_moments: tuple[AnyArray, AnyArray]
    convex_moments: tuple[AnyArray, AnyArray]


class Sweep(NamedTuple):
    """Derivatives along some directions."""

    curvature: AnyArray
    """The Hessian times each direction, shape (directions, parameters)."""
    scores: AnyArray
    """The slope of each unit's weighted loss, shape (directions, units)."""
    squares: AnyArray
    """The squared slopes of each log-ratio, summed over the directions."""
    term_squares: AnyArray
    """For each direction, the squared slopes of the observed terms, summed."""


@partial(jax.jit, static_argnums=0)
def _derivatives(
    own: Loss, log_ratios: Program, x: jax.Array, weights: Weights, directions: Any, count: Any
) -> tuple[Point, Sweep]:
    """The surface at x, and along the first `count` directions."""
    convex = own if own.bounded else LogisticLoss()

    def at_ratios(ratios: jax.Array, moves: Moves) -> tuple[jax.Array, Any]:
        terms = convex.terms(ratios, moves)
        weighted = weights.convex * terms
        if not own.bounded:
            # A loss that has no weight must not overflow into the sum.
            terms = own.terms(jnp.where(weights.own != 0, ratios, 0), moves)
        weighted += weights.own * terms
        value = weighted.sum() + jnp.sum(weights.smoothing * (2 * softplus(ratios) - ratios))
        return value, weighted

    def slope(x: jax.Array) -> Any:
        ratios, back, moves = jax.vjp(log_ratios, x, has_aux=True)
        (value, terms), pull = jax.value_and_grad(at_ratios, has_aux=True)(ratios, moves)
        pull += weights.gram * (ratios - jax.lax.stop_gradient(ratios))
        return (back(pull)[0], terms, ratios), (value, moves)

    (gradient, terms, ratios), along, (value, moves) = jax.linearize(slope, x, has_aux=True)

    def one_direction(i: jax.Array, sweep: Sweep) -> Sweep:
        curvature, scores, change = along(directions[i])
        return Sweep(
            sweep.curvature.at[i].set(curvature),
            sweep.scores.at[i].set(scores.sum(0)),
            sweep.squares + change**2,
            sweep.term_squares.at[i].set(jnp.sum(scores**2 / jnp.maximum(weights.own, 1))),
        )

    scores = jnp.zeros((len(directions), ratios.shape[2]))
    empty = Sweep(jnp.zeros_like(directions), scores, 0 * ratios, jnp.zeros(len(directions)))
    valid = jnp.broadcast_to(moves.valid, ratios.shape)
    moments = own.score_moments(ratios, moves), convex.score_moments(ratios, moves)
    point = Point(value, gradient, ratios, valid, terms, *moments)
    return point, jax.lax.fori_loop(0, count, one_direction, empty)


class Surface:
    """One compiled program gives the value, the slope and Hessian products of any `Weights`."""

    def __init__(self, node: LossNode, cut: Cut) -> None:
        self.node, self.cut, self.size = node, cut, len(cut.start)
        try:
            self._trace()
        except TypeError:
            # A NumPy index keeps the type of an earlier float32 trace while JAX caches that trace.
            jax.clear_caches()
            gc.collect()
            self._trace()
        self.weight = self.table.weight
        self.work = float(np.prod(self.shape)) * self.size
        self._block = int(np.clip(2**21 // max(self.shape[2], self.size), 1, min(64, self.size)))

    def _trace(self) -> None:
        node, start = self.node, self.cut.start
        with jax.enable_x64():
            inputs = jax.eval_shape(lambda x: self.inputs(x), start)
            self.table: Table = node.total(node.observations, inputs, corrected=False).table
            self.shape = self.table.shape
            self._log_ratios = stage(lambda x: self.table.ratios(self.inputs(x)), start)

    def reweighted(self, weight: np.ndarray) -> "Surface":
        """The same surface, with its units observed this often."""
        other = copy.copy(self)
        other.weight = weight.astype(float)
        return other

    def inputs(self, x: jax.Array) -> dict[str, jax.Array]:
        """The energy's inputs at a flat position."""
        inputs = self.node.input_values({**self.cut.held, **self.cut.position(x)})
        return {k: v.astype(float) if v.dtype.kind == "f" else v for k, v in inputs.items()}

    def _full(self, weights: Weights) -> Weights:
        shapes = [self.shape[2:]] * 2 + [self.shape] * 2
        return Weights(*(np.full(s, w, float) for s, w in zip(shapes, weights, strict=True)))

    def _derivatives(self, *arguments: Any) -> tuple[Point, Sweep]:
        return _derivatives(self.table.loss, self._log_ratios, *arguments)

    @cached_property
    def _program(self) -> Any:
        example = (self.cut.start, self._full(Weights()), np.zeros((self._block, self.size)), 0)
        return compiled(self._derivatives, *example, quick=self.work < _LITTLE_WORK)

    @cached_property
    def _slope_program(self) -> Any:
        """For large tables, where it pays to compile the value and slope apart."""
        if self.work < 100 * _LITTLE_WORK:
            return lambda x, weights: self._call(x, weights, np.zeros((0, self.size)))[0][:2]
        directions = np.zeros((1, self.size))

        def value_and_slope(x: jax.Array, weights: Weights) -> Any:
            return self._derivatives(x, weights, jnp.asarray(directions), 0)[0][:2]

        return compiled(value_and_slope, self.cut.start, self._full(Weights()))

    def prepare(self, weights: Weights) -> Weights:
        """Weights on the device, ready for many calls."""
        with jax.enable_x64():
            return jax.device_put(self._full(weights))

    def _call(self, x: np.ndarray, weights: Weights, directions: np.ndarray) -> tuple[Point, Sweep]:
        block = np.zeros((self._block, self.size))
        block[: len(directions)] = directions
        with jax.enable_x64():
            return self._program(x, weights, block, len(directions))

    def at(self, x: np.ndarray, weights: Weights) -> Point:
        point = self._call(x, self.prepare(weights), np.zeros((0, self.size)))[0]
        return jax.tree.map(np.asarray, point)

    def value_and_slope(self, x: np.ndarray, prepared: Weights) -> tuple[float, np.ndarray]:
        with jax.enable_x64():
            value, slope = self._slope_program(x, prepared)
        return float(value), np.asarray(slope)

    def sweeps(self, x: np.ndarray, weights: Weights, directions: np.ndarray) -> Iterator[Sweep]:
        """Derivatives along the rows of `directions`, a block at a time."""
        weights = self.prepare(weights)
        starts = range(0, len(directions), self._block)
        for start in tqdm(starts, "Curvature", delay=3, leave=False):
            block = directions[start : start + self._block]
            curvature, scores, squares, terms = map(np.asarray, self._call(x, weights, block)[1])
            yield Sweep(curvature[: len(block)], scores[: len(block)], squares, terms[: len(block)])

    def hessian(
        self, x: np.ndarray, weights: Weights, basis: np.ndarray | None = None
    ) -> np.ndarray:
        """The Hessian, or its restriction to the columns of `basis`."""
        directions = np.eye(self.size) if basis is None else basis.T
        matrix = np.concatenate([s.curvature for s in self.sweeps(x, weights, directions)])
        matrix = matrix if basis is None else matrix @ basis
        return (matrix + matrix.T) / 2

    def squares(self, x: np.ndarray, basis: np.ndarray, most: int = 256) -> np.ndarray:
        """The squared slopes of each log-ratio, summed over the columns of `basis`.

        Past `most` columns the sum is estimated from that many random mixtures of them.
        """
        if basis.shape[1] > most:
            signs = np.random.default_rng(0).choice([-1, 1], (basis.shape[1], most))
            basis = basis @ signs / np.sqrt(most)
        return sum((s.squares for s in self.sweeps(x, Weights(), basis.T)), np.zeros(self.shape))

    def per_move(self, values: Any) -> np.ndarray:
        """Values for one observation of each log-ratio, times how often it was observed."""
        return self.weight * values


@dataclass(frozen=True, eq=False)
class Sum:
    """Weighted surfaces on one cut, as an objective for the optimiser."""

    surfaces: Sequence[Surface]
    weights: Sequence[Weights]

    @property
    def affordable(self) -> bool:
        """Whether a whole Hessian is within reach."""
        return (
            sum(s.work for s in self.surfaces) <= MAX_HESSIAN_WORK
            and self.surfaces[0].size <= MAX_HESSIAN_SIZE
        )

    @cached_property
    def _prepared(self) -> list[tuple[Surface, Weights]]:
        return [(s, s.prepare(w)) for s, w in zip(self.surfaces, self.weights, strict=True)]

    def value_and_slope(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        values, slopes = zip(*(s.value_and_slope(x, w) for s, w in self._prepared), strict=True)
        return sum(values), np.sum(slopes, axis=0)

    def curvature(self, x: np.ndarray) -> np.ndarray:
        parts = list(zip(self.surfaces, self.weights, strict=True))
        if self.affordable:
            return np.sum([s.hessian(x, w) for s, w in parts], axis=0)
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (8, len(x)))
        products = sum(np.vstack([p.curvature for p in s.sweeps(x, w, signs)]) for s, w in parts)
        return np.sqrt(np.mean(np.square(products), axis=0)) + 1e-12
