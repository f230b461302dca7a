"""The energy of a user's own `log_q`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from .._jax.arrays import AnyArray, distinct, float_type, padded
from .._jax.jaxpr import degree, dependence
from .._jax.program import compiled, stage
from .energy import ALL, MAX_PRECOMPUTED, Description, Energy, Inputs, Layout, Shapes, at_neighbours
from .spaces import Space

# The expansion of a quadratic log q forms a Hessian of sites x sites.
_MOST_EXPANDED_SITES = 2000


@dataclass(frozen=True, eq=False)
class LogQ(Energy):
    """A plain function `log_q(y, **inputs)` of one observation."""

    function: Callable[..., jax.Array]
    on_space: Space

    @property
    def space(self) -> Space:
        return self.on_space

    def log_q(self, y: jax.Array, *args: Any, **inputs: Any) -> jax.Array:
        try:
            value = jnp.asarray(self.function(y, **inputs))
        except (TypeError, ValueError) as error:
            shapes = {name: jnp.shape(value) for name, value in inputs.items()}
            raise ValueError(
                f"log_q failed on one observation of shape {y.shape} with inputs of shapes "
                f"{shapes}: {error}\nAxis 0 of the data must run over observations (are they "
                "transposed?), and `per_row` must name each input that has one entry per row."
            ) from error
        if value.size != 1:
            raise ValueError(
                f"log_q must return one number, shape (), for an observation of shape {y.shape}, "
                f"but returned shape {value.shape}. Sum over the sites, and name in `per_row` "
                "each input that has one entry per row."
            )
        return value.reshape(()).astype(jnp.result_type(value, float))

    def per_row(self, shape: tuple[int, ...], inputs: Shapes) -> set[str]:
        try:
            inspect.signature(self.function).bind(None, **inputs)
        except TypeError as error:
            raise TypeError(
                f"log_q cannot be called as log_q(y, {', '.join(f'{k}=...' for k in inputs)}): "
                f"{error}. Give the node one keyword input for each argument after the first."
            ) from None
        return set()

    def differences_log_q(self, described: bool) -> bool:
        return True

    def _on_floats(self, layout: Layout) -> Callable[[jax.Array, Inputs], jax.Array]:
        return lambda flat, inputs: self.log_q(flat.reshape(layout.site_shape), **inputs)

    def _has_exact_expansion(self, inputs: Inputs, layout: Layout) -> bool:
        """Whether log q is linear in y, or quadratic with one Hessian for all rows."""
        if self.space.keeps_total or layout.sites > _MOST_EXPANDED_SITES:
            return False
        one_row = {
            name: jax.ShapeDtypeStruct(
                np.shape(value)[name in layout.per_row :], jnp.result_type(value)
            )
            for name, value in inputs.items()
        }
        try:
            found = degree(self._on_floats(layout), np.zeros(layout.sites, float_type()), one_row)
        except (TypeError, ValueError, IndexError):
            # It needs integers, as in table[y]. Any other fault shows when it is evaluated.
            return False
        return found <= (1 if layout.per_row else 2)

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        if not self._has_exact_expansion(inputs, layout):
            return super().log_ratios(y, shift, blocks, inputs, layout)
        # One gradient for each row stands in for a log q at each of its neighbours.
        slope = jax.grad(self._on_floats(layout))
        axes = {name: 0 if name in layout.per_row else None for name in inputs}
        slopes = partial(jax.vmap(slope, (1, axes), 1), y, dict(inputs))
        if layout.per_row:
            return shift * slopes()[blocks]
        at_zero, along = jax.linearize(lambda y: slope(y, inputs), jnp.zeros(len(y), y.dtype))
        units = jax.nn.one_hot(jnp.arange(len(y))[blocks], len(y), dtype=y.dtype)
        bends = jax.vmap(along)(units)
        # A Gibbs step needs only its own sites' rows of the Hessian, and no whole gradient.
        pull = slopes()[blocks] if isinstance(blocks, slice) else at_zero[blocks, None] + bends @ y
        return shift * (pull + shift * (bends * units).sum(1, keepdims=True) / 2)

    def describe(
        self, y: np.ndarray, shift: Callable[[AnyArray], AnyArray], inputs: Inputs, layout: Layout
    ) -> Description | None:
        if layout.per_row:
            return None
        summarise, finish = _split(
            lambda flat, values: self.log_q(layout.observation(flat), **values), y[:, 0], inputs
        )
        rows = y.shape[1]
        size = jax.eval_shape(summarise, y[:, 0]).size
        if size >= layout.sites and self._has_exact_expansion(inputs, layout):
            return None
        moves, blocks = len(jax.eval_shape(shift, y)), len(self.space.block_sites(layout.sites))
        if not 0 < size * rows * (moves * blocks + 1) <= MAX_PRECOMPUTED // 4:
            return None

        def summaries(y: jax.Array) -> tuple[jax.Array, jax.Array]:
            return at_neighbours(lambda flat, _: summarise(flat), self.space, y, shift(y), ALL)

        here, there = map(np.asarray, compiled(summaries, y)(y))
        states, position = distinct(np.concatenate([here, there.reshape(-1, size)]))
        states = np.ascontiguousarray(padded(states, len(position)).T)
        own = np.broadcast_to(position[:rows], (1, blocks, rows))
        keys = np.concatenate([own, position[rows:].reshape(moves, blocks, rows)])

        def ratios(keys: AnyArray, inputs: Inputs) -> jax.Array:
            values = jax.vmap(lambda summary: finish(summary, inputs), 1)(states)[keys]
            return values[1:] - values[0]

        return Description(keys.astype(np.int32), ratios)


def _split(
    function: Callable[[jax.Array, Inputs], jax.Array], y: np.ndarray, inputs: Inputs
) -> tuple[Callable[[jax.Array], jax.Array], Callable[[jax.Array, Inputs], jax.Array]]:
    """Factor `function(y, inputs)` as `finish(summarise(y), inputs)`.

    `summarise` does every operation that needs no input, such as a quadratic form or a
    log-factorial of y, and returns the values that the rest uses as one flat vector.
    """
    program = stage(function, y, dict(inputs))
    jaxpr, count = program.code.jaxpr, len(program.constants)
    constants, (observation, *arguments) = jaxpr.invars[:count], jaxpr.invars[count:]
    of_data, of_inputs = dependence(jaxpr, [observation]), dependence(jaxpr, arguments)
    early = [eqn for eqn in jaxpr.eqns if not any(map(of_inputs, eqn.invars))]
    late = [
        e for e in jaxpr.eqns if any(map(of_inputs, e.invars)) or not any(map(of_data, e.invars))
    ]
    needed = [v for eqn in late for v in eqn.invars] + list(jaxpr.outvars)
    handed: list[Any] = list(dict.fromkeys(v for v in needed if of_data(v) and not of_inputs(v)))

    def evaluate(eqns: list, given: list, values: list, wanted: Any) -> list[jax.Array]:
        names = jaxpr.debug_info.with_unknown_names()
        part = Jaxpr(constants, given, wanted, eqns, jaxpr.effects, names)
        return jax.core.eval_jaxpr(part, program.constants, *values)

    def summarise(y: jax.Array) -> jax.Array:
        parts = evaluate(early, [observation], [y], handed)
        return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(p).astype(float_type()) for p in parts)])

    def finish(summary: jax.Array, inputs: Inputs) -> jax.Array:
        parts = jnp.split(summary, np.cumsum([v.aval.size for v in handed])[:-1])
        parts = [
            p.reshape(v.aval.shape).astype(v.aval.dtype) for v, p in zip(handed, parts, strict=True)
        ]
        values = [*parts, *jax.tree.leaves(dict(inputs))]
        return evaluate(late, [*handed, *arguments], values, jaxpr.outvars)[0]

    return summarise, finish


def energy_of(log_q: Any, space: Space | None) -> Energy:
    if space is not None and not isinstance(space, Space):
        raise TypeError(f"`space` must be a space such as dfd.Binary(), but got {space!r}.")
    if isinstance(log_q, Energy):
        return log_q if space is None else log_q.on(space)
    if isinstance(log_q, type) or not callable(log_q):
        raise TypeError(
            "The first argument must be a function log_q(y, ...) or a family such as "
            f"dfd.Ising(), with its parentheses, but got {log_q!r}."
        )
    if space is None:
        raise TypeError("A log_q needs a space, such as space=dfd.Binary() or space=dfd.Counts().")
    return LogQ(log_q, space)
