"""A node's loss as a function of one flat vector, in float64, with its derivatives."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.loss_table import LossTable
from .._core.losses import LogisticLoss, Loss, softplus
from .._core.spaces import Moves
from .._jax.arrays import AnyArray
from .._jax.program import Program, compiled, stage
from .._jax.progress import counted
from .._model.nodes import LossNode
from .cut import Cut
from .matrices import rough_diagonal

# Parameters x log-ratios beyond which a Hessian takes many minutes.
MAX_HESSIAN_WORK = 2e10
MAX_HESSIAN_SIZE = 10_000
# Work below which compiling well costs more than it saves.
LITTLE_WORK = 2e5
# From this many log-ratios on, computing only what is asked for is worth more compilations.
_MANY_RATIOS = 2**19


class Weights(NamedTuple):
    """What to add up. Each is a number, an array over units or over log-ratios, or left out."""

    own: Any = None
    """On each unit's loss."""
    convex: Any = None
    """On each unit's convex loss: the logistic one for a DFD, otherwise its own."""
    smoothing: Any = None
    """On a pseudo-observation at each end of each move."""
    gram: Any = None
    """On the squared change in each log-ratio. It has curvature, but no value or slope."""


_NOTHING = Weights()


class _Readings(NamedTuple):
    """The surface at one position, and its derivatives along some directions."""

    value: AnyArray
    slope: AnyArray
    valid: AnyArray
    terms: AnyArray
    """The weighted loss, by block and unit."""
    second_moment: AnyArray
    """Of the loss's slope in each log-ratio, like the next two."""
    fourth_moment: AnyArray
    convex_moment: AnyArray
    curvature: AnyArray
    """The Hessian times each direction, shape (directions, parameters)."""
    scores: AnyArray
    """The slope of each unit's weighted loss, shape (directions, units)."""
    term_squares: AnyArray
    """For each direction, the squared slopes of the observed terms, summed."""
    squares: AnyArray
    """The squared slopes of each log-ratio, summed over the directions."""


@partial(jax.jit, static_argnums=0)
def _readings(
    own: Loss, log_ratios: Program, x: jax.Array, weights: Weights, directions: Any, count: Any
) -> _Readings:
    """The surface at x, and along the first `count` directions."""
    convex = own if own.bounded else LogisticLoss()

    def at_ratios(parts: Any, moves: Moves) -> tuple[jax.Array, Any]:
        ratios, summed = parts
        terms, smoothing = jnp.zeros(ratios.shape[1:]), jnp.zeros(())
        if weights.convex is not None:
            terms += weights.convex * (convex.terms(ratios, moves) if summed is None else summed)
        if weights.own is not None:
            # A loss that has no weight must not overflow into the sum.
            weighed = ratios if own.bounded else jnp.where(weights.own != 0, ratios, 0)
            terms += weights.own * (own.terms(weighed, moves) if summed is None else summed)
        if weights.smoothing is not None:
            smoothing = jnp.sum(weights.smoothing * (2 * softplus(ratios) - ratios))
        return terms.sum() + smoothing, terms

    def slope(x: jax.Array) -> Any:
        (ratios, summed), back, moves = jax.vjp(log_ratios, x, has_aux=True)
        (value, terms), (pull, on_sum) = jax.value_and_grad(at_ratios, has_aux=True)(
            (ratios, summed), moves
        )
        if weights.gram is not None:
            pull += weights.gram * (ratios - jax.lax.stop_gradient(ratios))
        return (back((pull, on_sum))[0], terms, ratios), (value, moves)

    (gradient, terms, ratios), along, (value, moves) = jax.linearize(slope, x, has_aux=True)
    seen = 1 if weights.own is None else jnp.maximum(weights.own, 1)

    def one_direction(i: jax.Array, so_far: Any) -> Any:
        curvature, scores, change = along(directions[i])
        rows = curvature, scores.sum(0), jnp.sum(scores**2 / seen)
        stacked = (whole.at[i].set(row) for whole, row in zip(so_far, rows, strict=False))
        return *stacked, so_far[-1] + change**2

    shapes = directions.shape, (len(directions), ratios.shape[2]), len(directions), ratios.shape
    return _Readings(
        value,
        gradient,
        jnp.broadcast_to(moves.valid, ratios.shape),
        terms,
        *own.score_moments(ratios, moves),
        convex.score_moments(ratios, moves)[0],
        *jax.lax.fori_loop(0, count, one_direction, tuple(map(jnp.zeros, shapes))),
    )


class Surface:
    """The value, the slope and Hessian products of any `Weights`.

    For a small table, one compiled program gives them all.
    """

    def __init__(self, node: LossNode, cut: Cut) -> None:
        self.node, self.cut, self.size = node, cut, len(cut.start)
        with jax.enable_x64():
            inputs = jax.eval_shape(lambda x: self.inputs(x), cut.start)
            self.table: LossTable = node.total(node.observations, inputs, corrected=False).table
            self.shape = self.table.shape
            log_ratios = stage(self._parts, cut.start)
            self._log_ratios = jax.device_put(log_ratios)
        self.weight = self.table.weight
        self.work = float(np.prod(self.shape)) * self.size
        self._block = int(np.clip(2**21 // max(self.shape[2], self.size), 1, min(64, self.size)))
        self._large = np.prod(self.shape) >= _MANY_RATIOS
        self._programs: dict[Any, Callable[..., Any]] = {}

    def _parts(self, x: jax.Array) -> tuple[Any, Moves]:
        """The log-ratios, and any terms that are no function of them; and the moves."""
        inputs = self.inputs(x)
        ratios, moves = self.table.ratios(inputs)
        return (ratios, self.table.count_terms(inputs)), moves

    def reweighted(self, weight: np.ndarray) -> "Surface":
        """The same surface, with its units observed this often."""
        other = copy.copy(self)
        other.weight = weight.astype(float)
        return other

    def inputs(self, x: AnyArray) -> dict[str, jax.Array]:
        """The energy's inputs at a flat position."""
        inputs = self.node.input_values({**self.cut.held, **self.cut.position(x)})
        return {k: v.astype(float) if v.dtype.kind == "f" else v for k, v in inputs.items()}

    def prepare(self, weights: Weights) -> Weights:
        """Weights on the device, ready for many calls."""
        shapes = [self.shape[2:]] * 2 + [self.shape] * 2
        if not self._large:
            weights = Weights(*(0.0 if weight is None else weight for weight in weights))
        pairs = zip(shapes, weights, strict=True)
        full = Weights(*(None if w is None else np.full(shape, w, float) for shape, w in pairs))
        with jax.enable_x64():
            return jax.device_put(full)

    def _read(
        self, names: tuple[str, ...], x: np.ndarray, prepared: Weights, directions: Any = ()
    ) -> list[np.ndarray]:
        """The named fields of `_Readings`."""
        block = np.zeros((self._block, self.size))
        block[: len(directions)] = np.reshape(directions, (-1, self.size))
        arguments = x, prepared, block, len(directions)
        apart = self._large or ("value" in names and self.work >= 100 * LITTLE_WORK)
        computed = names if apart else _Readings._fields

        def select(*arguments: Any) -> dict[str, jax.Array]:
            readings = _readings(self.table.loss, self._log_ratios, *arguments)
            return {name: getattr(readings, name) for name in computed}

        key = computed, jax.tree.structure(prepared)
        with jax.enable_x64():
            if key not in self._programs:
                self._programs[key] = compiled(select, *arguments, quick=self.work < LITTLE_WORK)
            readings = self._programs[key](*arguments)
        return [np.asarray(readings[name]) for name in names]

    def at(self, x: np.ndarray, name: str, weights: Weights = _NOTHING) -> np.ndarray:
        """One field of `_Readings` that needs no directions."""
        return self._read((name,), x, self.prepare(weights))[0]

    def value_and_slope(self, x: np.ndarray, prepared: Weights) -> tuple[float, np.ndarray]:
        value, slope = self._read(("value", "slope"), x, prepared)
        return float(value), slope

    def sweeps(
        self, x: np.ndarray, weights: Weights, directions: np.ndarray, *names: str
    ) -> Iterator[list[np.ndarray]]:
        """Fields of `_Readings` along the rows of `directions`, a block at a time."""
        weights = self.prepare(weights)
        starts = range(0, len(directions), self._block)
        for start in counted(starts, "Curvature", "blocks"):
            block = directions[start : start + self._block]
            readings = zip(names, self._read(names, x, weights, block), strict=True)
            yield [part if name == "squares" else part[: len(block)] for name, part in readings]

    def products(self, x: np.ndarray, weights: Weights, directions: np.ndarray) -> np.ndarray:
        """The Hessian times each row of `directions`."""
        return np.concatenate(
            [part for (part,) in self.sweeps(x, weights, directions, "curvature")]
        )

    def hessian(
        self, x: np.ndarray, weights: Weights, basis: np.ndarray | None = None
    ) -> np.ndarray:
        """The Hessian, or its restriction to the columns of `basis`."""
        matrix = self.products(x, weights, np.eye(self.size) if basis is None else basis.T)
        matrix = matrix if basis is None else matrix @ basis
        return (matrix + matrix.T) / 2

    def squares(self, x: np.ndarray, basis: np.ndarray, most: int = 256) -> np.ndarray:
        """The squared slopes of each log-ratio, summed over the columns of `basis`.

        Past `most` columns the sum is estimated from that many random mixtures of them.
        """
        if basis.shape[1] > most:
            signs = np.random.default_rng(0).choice([-1, 1], (basis.shape[1], most))
            basis = basis @ signs / np.sqrt(most)
        parts = self.sweeps(x, _NOTHING, basis.T, "squares")
        return sum((part for (part,) in parts), np.zeros(self.shape))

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

        def products(directions: np.ndarray) -> np.ndarray:
            return np.sum([s.products(x, w, directions) for s, w in parts], axis=0)

        return rough_diagonal(products, len(x)) + 1e-12
