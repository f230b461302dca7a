"""Compile a computation once, however often it is rebuilt around new arrays.

`jax.jit` knows a function by its identity and bakes the arrays it closes over into the
executable. A `Program` is known by its operations, and carries those arrays as arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from .arrays import is_traced
from .fingerprint import Fingerprint, fingerprint
from .interrupts import interruptibly

# The programs that stay compiled. One analysis needs about ten.
_KEPT = 48
# After so many new programs, JAX's caches of single operations have grown by up to a gigabyte.
_CLEAR_AFTER = 256


@dataclass(frozen=True)
class _Code:
    fingerprint: Fingerprint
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
    code = _Code(fingerprint(closed.jaxpr), jax.tree.structure(shapes), bare)
    # JAX remembers the type it gave a NumPy array for as long as its own view of it lives, even
    # once x64 is switched. Copies let go of those views.
    return Program(code, [np.array(c) if isinstance(c, np.ndarray) else c for c in closed.consts])


def inline(program: Program, *args: Any) -> Any:
    """Call a program inside another trace, reusing what JAX has derived from it before."""
    return _traced_once(program.code)(program.constants, *args)


@lru_cache(_KEPT)
def _traced_once(code: _Code) -> Callable[..., Any]:
    # JAX keeps what it makes of a function for as long as the function lives.
    def inline(constants: list[Any], *args: Any) -> Any:
        return Program(code, constants)(*args)

    return jax.jit(inline)


@lru_cache(_KEPT)
def _compiled_once(code: _Code, quick: bool) -> Callable[..., Any]:
    if _compiled_once.cache_info().misses % _CLEAR_AFTER == 0:
        jax.clear_caches()
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        # YNNPACK speeds up XLA's sums, but slows down small matrix products.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
        options["xla_cpu_prefer_vector_width"] = 512
        options["xla_backend_optimization_level"] = 0 if quick else 1
    return jax.jit(lambda constants, *a: Program(code, constants)(*a), compiler_options=options)


def run(program: Program, *args: Any, quick: bool = False) -> Any:
    """Compile and call a program. `quick` trades run time for compilation time."""
    if is_traced((program, args)):
        return inline(program, *args)
    # Nothing differentiates an outermost call, so programs with other rules can share its code.
    code = replace(program.code, fingerprint=program.code.fingerprint._replace(rules=()))
    # Compiler options are for outermost calls only, and an outer trace may be open.
    with jax.core.eval_context():
        call, has_run = partial(_compiled_once(code, quick), program.constants, *args), code.has_run
        result = call() if quick in has_run else interruptibly(call)
        has_run.add(quick)
        # Unlike a conversion to NumPy, this wait can be interrupted.
        return jax.block_until_ready(result)


def compiled(function: Callable[..., Any], *args: Any, quick: bool = False) -> Callable[..., Any]:
    """`function` as a compiled callable whose constants stay on the device between calls."""
    program = jax.device_put(stage(function, *args))
    return lambda *values: run(program, *values, quick=quick)
