"""A quadratic approximation of a model around its sparse posterior, for the selection kernel.

The model's vector x holds the effects and then their partners, such as intercepts. The kernel works
in coordinates z that hold the effects and then the partners' standard scores given the effects.
Changing an effect in z moves the partners to where that effect wants them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from .._jax.arrays import AnyArray, times
from .._jax.memory import require_memory
from .._jax.program import compiled
from .._jax.progress import progress

_COLUMNS_AT_A_TIME = 32
_MOST_HESSIANS = 5
# The Hessian is taken again if it changes by more than this share on the way to the mode.
_TOLERANCE = 0.05


class Slab(NamedTuple):
    """The prior of each effect."""

    rate: AnyArray
    scale: AnyArray
    positive: np.ndarray
    leader: np.ndarray
    """The first of the effects that are selected with it."""


class Quadratic(NamedTuple):
    """The log-density without the effects' prior, to second order."""

    centre: AnyArray
    """In x."""
    slope: AnyArray
    """At the centre, in z."""
    curvature: AnyArray
    """In z, where it does not link effects with partners."""
    shifts: AnyArray
    """How far the partners move for each unit of an effect, shape (partners, effects)."""
    root: AnyArray
    """How far they move for each unit of their scores."""
    inverse_root: AnyArray

    @property
    def effects(self) -> int:
        return self.shifts.shape[1]

    def to_z(self, x: AnyArray) -> AnyArray:
        away = x - self.centre
        left = away[self.effects :] - times(self.shifts, away[: self.effects])
        return jnp.concatenate([x[: self.effects], times(self.inverse_root, left)])

    def partner_step(self, step: AnyArray) -> AnyArray:
        """What a step in z adds to the partners."""
        return times(self.shifts, step[: self.effects]) + times(self.root, step[self.effects :])

    def pull_back(self, slope: AnyArray) -> AnyArray:
        """The two parts of a gradient in z, from one in x."""
        own, partners = slope[: self.effects], slope[self.effects :]
        return own + times(self.shifts.T, partners), times(self.root.T, partners)


class _Derivatives:
    """Minus a log-density, with its gradient and Hessian, from one compiled program."""

    def __init__(self, log_density: Callable, x: np.ndarray) -> None:
        def derive(x: jax.Array, directions: jax.Array, count: jax.Array) -> Any:
            negative = jax.value_and_grad(lambda x: -log_density(x))
            (value, slope), along = jax.linearize(negative, x)

            def product(i: jax.Array, rows: jax.Array) -> jax.Array:
                return rows.at[i].set(along(directions[i])[1])

            return value, slope, jax.lax.fori_loop(0, count, product, jnp.zeros_like(directions))

        self._none = np.zeros((_COLUMNS_AT_A_TIME, len(x)), x.dtype)
        self._program = compiled(derive, x, self._none, np.int32(0))

    def value_and_slope(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope, _ = self._program(x.astype(self._none.dtype), self._none, np.int32(0))
        return float(value), np.array(slope, float)

    def products(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        count, padded = len(directions), self._none.copy()
        padded[:count] = directions
        rows = self._program(x.astype(padded.dtype), padded, np.int32(count))[2]
        return np.nan_to_num(np.asarray(rows)[:count], posinf=0, neginf=0)

    def hessian(self, x: np.ndarray) -> np.ndarray:
        size, matrix = len(x), np.empty((len(x), len(x)), self._none.dtype)
        with progress("Finding the curvature", size, "parameters") as step:
            for first in range(0, size, _COLUMNS_AT_A_TIME):
                count = min(_COLUMNS_AT_A_TIME, size - first)
                matrix[first : first + count] = self.products(x, np.eye(count, size, first))
                step.advance(count)
        return matrix


def approximate(log_density: Callable, starts: list[np.ndarray], slab: Slab) -> Quadratic:
    """The approximation at a mode of the sparse posterior, found from the best of the starts."""
    size = len(starts[0])
    job = f"Selecting among {len(slab.scale):,} effects"
    require_memory(5.0 * size * starts[0].nbytes, job, "Use fewer sites, or a sparse graph.")
    derivatives, rng = _Derivatives(log_density, starts[0]), np.random.default_rng(0)
    values = [value + 0 * slope.sum() for value, slope in map(derivatives.value_and_slope, starts)]
    if not np.isfinite(values).any():
        raise ValueError(
            "The model's log-probability or its gradient is not finite at the starting values, so "
            "no chain could move. See model.diagnose(), and start each parameter inside the "
            "support of its prior."
        )
    x = starts[int(np.nanargmin(values))].astype(float)
    for _ in range(_MOST_HESSIANS):
        quadratic = _in_z(x, derivatives.hessian(x), len(slab.scale))
        spread = _spread(quadratic, slab)
        x = _sparse_mode(derivatives, quadratic, slab, spread)
        step = spread * rng.choice([-1.0, 1.0], size)
        change = derivatives.products(x, _step_in_x(quadratic, step)[None])[0]
        error = np.concatenate(quadratic.pull_back(change)) - times(quadratic.curvature, step)
        if np.sqrt(np.mean((spread * error) ** 2)) < _TOLERANCE:
            break
    slope = -np.concatenate(quadratic.pull_back(derivatives.value_and_slope(x)[1]))
    parts = quadratic._replace(centre=x, slope=slope)
    return Quadratic(*(np.asarray(part, starts[0].dtype) for part in parts))


def _in_z(x: np.ndarray, hessian: np.ndarray, count: int) -> Quadratic:
    """Overwrites the Hessian with that in z: the Schur complement, and an identity matrix."""
    own, linking = hessian[count:, count:].astype(float), hessian[count:, :count].astype(float)
    size = np.sqrt(np.where(np.diag(own) == 0, 1, np.abs(np.diag(own))))
    values, axes = np.linalg.eigh(own / size / size[:, None])
    lengths = np.maximum(np.abs(values), 10 * np.finfo(hessian.dtype).eps) ** -0.5
    # With the symmetric root, each score is mostly about one partner.
    root = (axes * lengths) @ axes.T / size[:, None]
    linking = root.T @ linking
    hessian[:count, :count] -= linking.T.astype(hessian.dtype) @ linking.astype(hessian.dtype)
    hessian[count:], hessian[:, count:] = np.eye(len(own), len(x), count), 0
    np.fill_diagonal(hessian[count:, count:], 1)
    curvature = (hessian + hessian.T) / 2
    np.fill_diagonal(curvature, np.abs(np.diag(curvature)))
    return Quadratic(x, 0 * x, curvature, -root @ linking, root, (axes / lengths) @ axes.T * size)


def _spread(quadratic: Quadratic, slab: Slab) -> np.ndarray:
    """The sd of each coordinate of z given the others, if it is included."""
    prior = np.pad(slab.scale**-2.0, (0, len(quadratic.root)))
    return (np.diag(quadratic.curvature) + prior) ** -0.5


def _step_in_x(quadratic: Quadratic, step: np.ndarray) -> np.ndarray:
    return np.concatenate([step[: quadratic.effects], quadratic.partner_step(step)])


def _sparse_mode(
    derivatives: _Derivatives, quadratic: Quadratic, slab: Slab, spread: np.ndarray
) -> np.ndarray:
    """The mode under a spike that is half a standard error wide (Ročková and George 2014)."""
    count = quadratic.effects
    widths = np.stack([spread[:count] / 2, slab.scale])
    leads, rates = slab.leader == np.arange(count), np.stack([1 - slab.rate, slab.rate])
    heights = leads * np.log(rates) - np.log(widths)

    def objective(scores: np.ndarray) -> tuple[float, np.ndarray]:
        x = quadratic.centre + _step_in_x(quadratic, spread * scores)
        value, slope = derivatives.value_and_slope(x)
        if not np.isfinite(value + slope.sum()):
            # Unlike infinity, a finite value lets the line search step back.
            return first + abs(first) + 1e3, np.zeros_like(x)
        own = heights - (x[:count] / widths) ** 2 / 2
        parts = np.stack([np.bincount(slab.leader, part)[slab.leader] for part in own])
        slope[:count] += x[:count] * np.sum(special.softmax(parts, 0) / widths**2, 0)
        value -= np.logaddexp(*parts)[leads].sum()
        return value, spread * np.concatenate(quadratic.pull_back(slope))

    first, lowest = 0.0, np.full(len(spread), -np.inf)
    first = objective(np.zeros(len(spread)))[0]
    lowest[:count] = np.where(slab.positive, -(quadratic.centre / spread)[:count], -np.inf)
    options = {"jac": True, "bounds": optimize.Bounds(lowest), "method": "L-BFGS-B"}
    limits = {"gtol": 0.1, "ftol": 0, "maxfun": 200}
    fit = optimize.minimize(objective, np.zeros(len(spread)), options=limits, **options)
    x = quadratic.centre + _step_in_x(quadratic, spread * fit.x)
    x[:count] = np.where(slab.positive, np.abs(x[:count]), x[:count])
    return x
