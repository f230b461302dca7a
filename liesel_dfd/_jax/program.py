"""Compile a computation once, however often it is rebuilt around new arrays.

`jax.jit` knows a function by its identity and bakes the arrays it closes over into the
executable. A `Program` is known by its operations, and carries those arrays as arguments.
"""

import hashlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from .arrays import is_traced
from .interrupts import interruptibly
from .jaxpr import walk

_FINGERPRINTS: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
# Derivative rules are fresh closures on every trace. The function they belong to is hashed.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


def digest(*arrays: Any) -> bytes:
    """A hash of the arrays' types, shapes and contents."""
    hasher = hashlib.blake2b(digest_size=16)
    for array in arrays:
        is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(
            array.dtype, jax.dtypes.prng_key
        )
        values = np.asarray(jax.random.key_data(array) if is_key else array)
        hasher.update(f"{values.dtype}{values.shape}".encode() + values.tobytes())
    return hasher.digest()


def _describe(value: Any) -> Any:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if value not in _FINGERPRINTS:
            jaxpr = getattr(value, "jaxpr", value)
            _FINGERPRINTS[value] = _fingerprint(jaxpr) + digest(*getattr(value, "consts", ()))
        return _FINGERPRINTS[value]
    if isinstance(value, tuple | list):
        return [_describe(entry) for entry in value]
    return digest(value) if isinstance(value, np.ndarray | jax.Array) else repr(value)


def _fingerprint(jaxpr: Jaxpr) -> bytes:
    arguments = [*jaxpr.constvars, *jaxpr.invars]
    parts: list[Any] = [str(v.aval) for v in arguments]

    def note(eqn: Any, operands: list[Any]) -> dict[Any, Any]:
        params = [(k, _describe(v)) for k, v in eqn.params.items() if k not in _RULES]
        parts.append((eqn.primitive.name, params, list(map(name, operands, eqn.invars))))
        return {v: (len(parts), i) for i, v in enumerate(eqn.outvars)}

    def name(fact: Any, atom: Any) -> Any:
        return fact[atom] if isinstance(fact, dict) else fact

    fact = walk(jaxpr, {v: i for i, v in enumerate(arguments)}, note, digest, enter=False)
    parts.append([name(fact(v), v) for v in jaxpr.outvars])
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


@dataclass(frozen=True)
class _Code:
    fingerprint: bytes
    structure: Any
    jaxpr: Jaxpr = field(compare=False)
    has_run: set[bool] = field(default_factory=set, compare=False)
    """The values of `quick` for which no call will compile."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A traced function. As a pytree its leaves are the arrays that it closed over."""

    code: _Code = field(metadata={"static": True})
    constants: list[Any]

    def __call__(self, *args: Any) -> Any:
        flat = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.code.structure, flat)


def stage(function: Callable[..., Any], *args: Any) -> Program:
    """Trace `function` for arguments shaped like `args`."""
    # GPUs would otherwise round the factors of a float32 product to 10 bits.
    with jax.default_matmul_precision("highest"):
        closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    # Replacing the constants' variables drops their values, which JAX's cache would keep alive.
    bare = closed.jaxpr.replace(constvars=closed.jaxpr.constvars)
    code = _Code(_fingerprint(closed.jaxpr), jax.tree.structure(shapes), bare)
    # JAX remembers the type it gave a NumPy array for as long as its own view of it lives, even
    # once x64 is switched. Copies let go of those views.
    return Program(code, [np.array(c) if isinstance(c, np.ndarray) else c for c in closed.consts])


@jax.jit
def inline(program: Program, *args: Any) -> Any:
    """Call a program inside another trace, reusing what JAX has derived from it before."""
    return program(*args)


@cache
def _runner(quick: bool) -> Callable[..., Any]:
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        # YNNPACK speeds up XLA's sums, but slows down small matrix products.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
        options["xla_cpu_prefer_vector_width"] = 512
        options["xla_backend_optimization_level"] = 0 if quick else 1
    return jax.jit(lambda program, *args: program(*args), compiler_options=options)


def run(program: Program, *args: Any, quick: bool = False) -> Any:
    """Compile and call a program. `quick` trades run time for compilation time."""
    if is_traced((program, args)):
        return inline(program, *args)
    # Compiler options are for outermost calls only, and an outer trace may be open.
    with jax.core.eval_context():
        call, has_run = partial(_runner(quick), program, *args), program.code.has_run
        result = call() if quick in has_run else interruptibly(call)
        has_run.add(quick)
        # Unlike a conversion to NumPy, this wait can be interrupted.
        return jax.block_until_ready(result)


def compiled(function: Callable[..., Any], *args: Any, quick: bool = False) -> Callable[..., Any]:
    """`function` as a compiled callable whose constants stay on the device between calls."""
    program = jax.device_put(stage(function, *args))
    return lambda *values: run(program, *values, quick=quick)
