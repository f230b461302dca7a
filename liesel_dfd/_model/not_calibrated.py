"""A value that raises an error only in a compiled program that really uses it.

An uncalibrated node has no log-probability. Liesel still updates it while it draws from the
prior or predicts, and then discards the result; only samplers and optimisers keep it.
"""

from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class NotCalibratedError(ValueError):
    """A loss has no temperature, or one that was calibrated on other data."""


def _raise(*_: Any, message: str) -> NoReturn:
    raise NotCalibratedError(message)


_refusal = Primitive("liesel_dfd_not_calibrated")
_refusal.def_impl(_raise)
_refusal.def_abstract_eval(
    lambda *_, message: jax.core.ShapedArray((), jax.numpy.result_type(float))
)
mlir.register_lowering(_refusal, _raise)
ad.primitive_jvps[_refusal] = _raise
batching.fancy_primitive_batchers[_refusal] = lambda _, values, __, message: (
    _refusal.bind(*values, message=message),
    None,
)


def refuse_when_used(message: str, operands: Any) -> jax.Array:
    """A scalar that depends on `operands` and raises `NotCalibratedError` if it is needed."""
    return _refusal.bind(*jax.tree.leaves(operands), message=message)
