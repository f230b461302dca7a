"""A node's loss as a function of one flat vector, in float64, with its derivatives."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import is_not
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.completions import Completions
from .._core.loss_table import LossTable
from .._core.losses import LogisticLoss, Loss
from .._core.spaces import Moves
from .._jax.arrays import AnyArray
from .._jax.program import Program, compiled, stage
from .._jax.progress import counted
from .._model.nodes import LossNode
from .cut import Cut
from .matrices import rough_diagonal
from .site_design import site_design
from .weights import Weights, weighted_sum

# Parameters x log-ratios beyond which a Hessian takes many minutes.
MAX_HESSIAN_WORK = 2e10
MAX_HESSIAN_SIZE = 10_000
# Work below which compiling well costs more than it saves.
LITTLE_WORK = 2e5
# Work from which a design for each site is sought.
DESIGN_WORK = 3e6
# From this many log-ratios on, computing only what is asked for is worth more compilations.
_MANY_RATIOS = 2**19

_NOTHING = Weights()
# Fields of `_Readings` that are compiled together where not all are.
_DESCENT = ("value", "slope")
_POINTWISE = ("valid", "terms", "second_moment", "fourth_moment", "convex_moment")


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


class Scores(NamedTuple):
    """What the sandwich needs of the loss along the columns of a basis."""

    products: np.ndarray
    """The Hessian times the basis."""
    by_row: np.ndarray
    """The score of one observation at each row of the table."""
    term_squares: np.ndarray
    """The diagonal of J, without the products of different terms."""


@partial(jax.jit, static_argnums=0)
def _readings(
    own: Loss, parts: Program, x: jax.Array, weights: Weights, directions: Any, count: Any
) -> _Readings:
    """The surface at x, and along the first `count` directions."""

    def slope(x: jax.Array) -> Any:
        (ratios, summed), back, moves = jax.vjp(parts, x, has_aux=True)
        total = jax.value_and_grad(partial(weighted_sum, own, weights, moves), (0, 1), has_aux=True)
        (value, terms), (pull, on_sum) = total(ratios, summed)
        if weights.gram is not None:
            pull += weights.gram * (ratios - jax.lax.stop_gradient(ratios))
        return (back((pull, on_sum))[0], terms, ratios), (value, moves)

    (gradient, terms, ratios), along, (value, moves) = jax.linearize(slope, x, has_aux=True)
    seen = 1 if weights.own is None else jnp.where(weights.own > 0, weights.own, 1)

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
        (own if own.bounded else LogisticLoss()).score_moments(ratios, moves)[0],
        *jax.lax.fori_loop(0, count, one_direction, tuple(map(jnp.zeros, shapes))),
    )


class Surface:
    """The value, the slope and Hessian products of any `Weights`.

    Curvature comes from a `SiteDesign` where there is one, and otherwise from automatic
    differentiation along one direction at a time. For a small table, one program gives it all.
    """

    def __init__(self, node: LossNode, cut: Cut, filled: Completions | None = None) -> None:
        self.node, self.cut, self.size = node, cut, len(cut.start)
        with jax.enable_x64():
            inputs = jax.eval_shape(lambda x: self.inputs(x), cut.start)
            self.table: LossTable = node.table(inputs, filled)
            self.shape = self.table.shape
            self.work = float(np.prod(self.shape)) * self.size
            self._program = jax.device_put(stage(self._parts, cut.start))
            worthwhile = self.work >= DESIGN_WORK and self.size <= MAX_HESSIAN_SIZE
            self.design = site_design(self.table, self.inputs, cut.start) if worthwhile else None
        self.weight = self.table.weight
        self._block = int(np.clip(2**21 // max(self.shape[2], self.size), 1, min(64, self.size)))
        self._large = np.prod(self.shape) >= _MANY_RATIOS or self.design is not None
        self._programs: dict[Any, Callable[..., Any]] = {}
        self._last: tuple[np.ndarray, Weights, Any] | None = None

    def _parts(self, x: jax.Array) -> tuple[Any, Moves]:
        """The log-ratios, and any terms that are no function of them; and the moves."""
        inputs = self.inputs(x)
        ratios, moves = self.table.ratios(inputs)
        return (ratios, self.table.count_terms(inputs)), moves

    @property
    def own(self) -> Weights:
        """The weights of the loss itself."""
        return Weights(own=self.weight)

    def with_shares(self, share: np.ndarray) -> "Surface":
        """The same surface, with other weights on the completions of its rows."""
        other, filled = copy.copy(self), self.table.completions
        assert filled is not None
        other.table = replace(self.table, completions=replace(filled, share=share))
        other.weight = other.table.weight
        return other

    def inputs(self, x: AnyArray) -> dict[str, jax.Array]:
        """The energy's inputs at a flat position."""
        inputs = self.node.input_values({**self.cut.held, **self.cut.position(x)})
        return {k: v.astype(float) if v.dtype.kind == "f" else v for k, v in inputs.items()}

    def prepare(self, weights: Weights) -> Weights:
        """Weights on the device, ready for many calls. Zeros stand in where they save a program."""
        bounded = self.table.loss.bounded
        if not self._large:
            weights = Weights(*(0.0 if weight is None else weight for weight in weights))
        if bounded and weights.convex is not None:
            own = weights.convex + (0.0 if weights.own is None else weights.own)
            weights = weights._replace(own=own, convex=None)
        if bounded and self.design and weights.own is not None and weights.smoothing is None:
            weights = weights._replace(smoothing=0.0)
        pairs = zip([self.shape[2:]] * 2 + [self.shape] * 2, weights, strict=True)
        full = Weights(*(None if w is None else np.full(shape, w, float) for shape, w in pairs))
        with jax.enable_x64():
            return jax.device_put(full)

    def _read(
        self, names: tuple[str, ...], x: np.ndarray, prepared: Weights, directions: Any = ()
    ) -> list[np.ndarray]:
        """The named fields of `_Readings`."""
        computed = next((group for group in (_DESCENT, _POINTWISE) if names[0] in group), names)
        apart = self._large or (computed is _DESCENT and self.work >= 100 * LITTLE_WORK)
        block = np.zeros((self._block if len(directions) or not apart else 1, self.size))
        block[: len(directions)] = np.reshape(directions, (-1, self.size))
        arguments = x, prepared, block, len(directions)
        computed = computed if apart else _Readings._fields

        def select(*arguments: Any) -> dict[str, jax.Array]:
            readings = _readings(self.table.loss, self._program, *arguments)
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
        value, slope = self._read(_DESCENT, x, prepared)
        return float(value), slope

    def _sweeps(
        self, x: np.ndarray, weights: Weights, basis: np.ndarray, *names: str
    ) -> Iterator[list[np.ndarray]]:
        """Fields of `_Readings` along the columns of `basis`, a block at a time."""
        weights, starts = self.prepare(weights), range(0, basis.shape[1], self._block)
        for start in counted(starts, "Curvature", "blocks"):
            block = basis.T[start : start + self._block]
            readings = zip(names, self._read(names, x, weights, block), strict=True)
            yield [part if name == "squares" else part[: len(block)] for name, part in readings]

    def _by_site(self, x: np.ndarray, weights: Weights) -> tuple[Any, list[np.ndarray]]:
        """The terms' slopes and the sites' Gram matrices. Those of the loss are kept for reuse."""
        assert self.design is not None
        if weights.gram is not None:
            return None, self.design.grams(None, np.broadcast_to(weights.gram, self.shape))
        last = self._last
        if last is None or not np.array_equal(last[0], x) or any(map(is_not, last[1], weights)):
            pull, bend = self.design.derivatives(x, self.prepare(weights))
            last = self._last = x.copy(), weights, (pull, self.design.grams(bend, None))
        return last[2]

    def products(self, x: np.ndarray, weights: Weights, basis: np.ndarray) -> np.ndarray:
        """The Hessian times `basis`."""
        if self.design:
            return self.design.products(self._by_site(x, weights)[1], basis)
        return np.concatenate([part for (part,) in self._sweeps(x, weights, basis, "curvature")]).T

    def hessian(
        self, x: np.ndarray, weights: Weights, basis: np.ndarray | None = None
    ) -> np.ndarray:
        """The Hessian, or its restriction to the columns of `basis`."""
        if self.design and basis is None:
            return self.design.assembled(self._by_site(x, weights)[1])
        matrix = self.products(x, weights, np.eye(self.size) if basis is None else basis)
        matrix = matrix if basis is None else basis.T @ matrix
        return (matrix + matrix.T) / 2

    def squares(self, x: np.ndarray, basis: np.ndarray, most: int = 256) -> np.ndarray:
        """The squared slopes of each log-ratio, summed over the columns of `basis`.

        Without a design, past `most` columns it is estimated from that many mixtures of them.
        """
        if self.design:
            return self.design.squares(basis)
        if basis.shape[1] > most:
            signs = np.random.default_rng(0).choice([-1, 1], (basis.shape[1], most))
            basis = basis @ signs / np.sqrt(most)
        parts = self._sweeps(x, _NOTHING, basis, "squares")
        return sum((part for (part,) in parts), np.zeros(self.shape))

    def scores(self, x: np.ndarray, basis: np.ndarray) -> Scores:
        table, per_unit = self.table, 1 / np.where(self.weight > 0, self.weight, 1)
        if self.design:
            by_unit, grams = self.design.scores(self._by_site(x, self.own)[0], self.weight)
            squares = np.einsum("ij,ij->j", self.design.products(grams, basis), basis)
            products, by_row = self.products(x, self.own, basis), (by_unit * per_unit).T @ basis
        else:
            sweeps = self._sweeps(x, self.own, basis, "curvature", "scores", "term_squares")
            parts = [(a, (table.incidence @ (b * per_unit).T).T, c) for a, b, c in sweeps]
            products, by_row, squares = (
                np.concatenate(part).T for part in zip(*parts, strict=True)
            )
        return Scores(products, by_row, squares)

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
        work = sum(s.work for s in self.surfaces if s.design is None)
        return work <= MAX_HESSIAN_WORK and self.surfaces[0].size <= MAX_HESSIAN_SIZE

    @cached_property
    def _prepared(self) -> list[tuple[Surface, Weights]]:
        return [(s, s.prepare(w)) for s, w in zip(self.surfaces, self.weights, strict=True)]

    def value_and_slope(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        values, slopes = zip(*(s.value_and_slope(x, w) for s, w in self._prepared), strict=True)
        return sum(values), np.sum(slopes, axis=0)

    def curvature(self, x: np.ndarray) -> np.ndarray:
        parts = list(zip(self.surfaces, self.weights, strict=True))
        if self.affordable:
            return reduce(np.add, (s.hessian(x, w) for s, w in parts))

        def products(directions: np.ndarray) -> np.ndarray:
            return reduce(np.add, (s.products(x, w, directions.T).T for s, w in parts))

        return rough_diagonal(products, len(x)) + 1e-12
