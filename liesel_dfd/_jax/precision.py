"""Measuring the rounding error of a function, and taking it out."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from .program import Program, stage


def rounding_error(function: Callable[[np.ndarray], float], x: np.ndarray) -> float:
    """The sd of the noise in a smooth function near x.

    Over steps this small, fourth differences hold nothing else (Moré and Wild 2011).
    """
    step = 1e-5 * (1 + np.abs(x)) * np.random.default_rng(0).uniform(0.5, 1, len(x))
    values = np.array([function((x + k * step).astype(x.dtype)) for k in range(12)], float)
    with np.errstate(invalid="ignore"):
        noise = np.sqrt(np.mean(np.diff(values, 4) ** 2) / 70)
    # A float32 result that is too coarse to change at all shows no noise.
    return float(np.maximum(noise, np.spacing(np.float32(abs(values[0]))) / 4))


def widened(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(float) if a.dtype.kind == "f" else a, tree)


def in_float64(wide: Callable[[Any], Any], narrow: Callable[[Any], Any], inputs: Any) -> jax.Array:
    """One number and its slope in a dictionary of inputs, worked out by `wide` in float64.

    Both come back as float32, inside a float32 program. Higher derivatives are `narrow`'s.
    """
    fixed = {name: value for name, value in inputs.items() if value.dtype.kind != "f"}
    moving = {name: value for name, value in inputs.items() if name not in fixed}

    def with_slope(function: Callable[[Any], Any], moving: Any, fixed: Any) -> Any:
        both = jax.value_and_grad(lambda moving: function(moving | fixed))(widened(moving))
        return jax.tree.map(lambda array: array.astype(np.float32), both)

    with jax.enable_x64():
        exact = stage(partial(with_slope, wide), moving, fixed)
    types = tuple(constant.dtype for constant in exact.constants)
    programs = jax.tree.map(_narrow, exact), stage(partial(with_slope, narrow), moving, fixed)
    return _value_and_slope(types, programs, moving, fixed)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value_and_slope(types: tuple, programs: tuple[Program, Program], *inputs: Any) -> Any:
    @jax.jit
    def inside(exact: Program, inputs: Any) -> Any:
        constants = [c.astype(dtype) for c, dtype in zip(exact.constants, types, strict=True)]
        return replace(exact, constants=constants)(*inputs)

    # JAX would narrow every type if it vectorised the inside, or saw a wide argument.
    @sequential_vmap
    def sealed(exact: Program, inputs: Any) -> Any:
        with jax.enable_x64():
            return inside(exact, inputs)

    return sealed(programs[0], inputs)


@_value_and_slope.defjvp
def _(types: tuple, primals: tuple, tangents: tuple) -> Any:
    programs, moving, fixed = primals
    value, slope = _value_and_slope(types, *primals)
    change = sum(jnp.sum(slope[name] * tangents[1][name]) for name in moving)
    bend = jax.jvp(lambda moving: programs[1](moving, fixed)[1], (moving,), (tangents[1],))[1]
    return (value, slope), (change, bend)


def _narrow(constant: Any) -> jax.Array:
    dtype = jax.dtypes.canonicalize_dtype(constant.dtype)
    return jnp.asarray(constant if constant.dtype == dtype else np.array(constant, dtype))
