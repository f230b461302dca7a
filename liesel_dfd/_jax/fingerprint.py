"""What makes two traced computations the same."""

import hashlib
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from .jaxpr import walk

_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
# The derivative rules of these packages follow from their source and the function's operations.
_FIXED_SOURCES = tuple(
    f"{folder}/" for folder in ("/jax/_src", "/tensorflow_probability", Path(__file__).parents[1])
)


class Fingerprint(NamedTuple):
    operations: tuple[bytes, tuple[Any, ...]]
    """A hash, and the objects that no hash can stand for, such as callbacks. Holding on to them
    keeps their addresses from being used again."""
    rules: tuple[Any, ...]
    """The custom derivative rules. They count only if the computation is differentiated again."""


_KNOWN: weakref.WeakKeyDictionary[Any, Fingerprint] = weakref.WeakKeyDictionary()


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


def fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """Equal for two jaxprs only if they do the same to the same arguments and constants."""
    arguments = [*jaxpr.constvars, *jaxpr.invars]
    parts: list[Any] = [str(v.aval) for v in arguments]
    objects: dict[Any, int] = {}
    rules: list[Any] = []

    def number(value: Any) -> int:
        return objects.setdefault(value, len(objects))

    def describe(value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if value not in _KNOWN:
                (hashed, held), own = fingerprint(getattr(value, "jaxpr", value))
                _KNOWN[value] = Fingerprint((hashed + digest(*value.consts), held), own)
            (hashed, held), own = _KNOWN[value]
            rules.extend(own)
            return hashed, list(map(number, held))
        if isinstance(value, tuple | list):
            return [type(value).__name__, *map(describe, value)]
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            return digest(value)
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        # JAX demands that an operation's settings can be hashed and compared.
        return number((type(value), value))

    def note(eqn: Any, operands: list[Any]) -> dict[Any, Any]:
        params = [(k, describe(v)) for k, v in eqn.params.items() if k not in _RULES]
        rules.extend(_rule(v) for k, v in eqn.params.items() if k in _RULES - {"out_trees"})
        parts.append((number(eqn.primitive), params, list(map(name, operands, eqn.invars))))
        return {v: (len(parts), i) for i, v in enumerate(eqn.outvars)}

    def name(fact: Any, atom: Any) -> Any:
        return fact[atom] if isinstance(fact, dict) else fact

    fact = walk(jaxpr, {v: i for i, v in enumerate(arguments)}, note, digest, enter=False)
    parts.append([name(fact(v), v) for v in jaxpr.outvars])
    hashed = hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()
    return Fingerprint((hashed, tuple(objects)), tuple(rules))


def _rule(rule: Any) -> Any:
    """A library's rule is known by its source. Any other is a new closure, equal to no other."""
    source = rule.debug_info.func_src_info
    wraps_a_users = "custom_" in source or "solves.py" in source
    fixed = any(folder in source for folder in _FIXED_SOURCES) and not wraps_a_users
    return source if fixed else object()
