"""Checks on the options that the priors share."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def positive_option(value: Any, what: str, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(value, float)
    axes = zip(values.shape[::-1], shape[::-1], strict=False)
    fits = values.ndim <= len(shape) and all(size in (1, full) for size, full in axes)
    if not fits or not np.all((values > 0) & np.isfinite(values)):
        raise ValueError(
            f"`{what}` must be positive and finite, and broadcast to {shape}; got {value!r}."
        )
    return values


def shape_option(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = np.atleast_1d(shape).tolist()
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"`shape` must hold positive whole numbers, such as 153; got {shape!r}.")
    return tuple(sizes)
