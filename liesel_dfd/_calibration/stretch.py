"""Turn H and J into a temperature and a stretch of the loss.

These are the magnitude and curvature adjustments of a composite likelihood (Chandler and Bate
2007; Ribatet, Cooley and Davison 2012). The loss is evaluated at centre + C (x - centre), with
temperature x C'HC = H J⁻¹ H. The priors still see x itself.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from scipy import linalg

from .._core.correction import Correction, Stretch
from .._core.loss_table import dense_table
from .._estimation.matrices import whitening
from .._estimation.surface import Surface, Weights
from .._jax.arrays import distinct
from .._jax.program import compiled
from .sandwich import Sandwich

# With more parameters, a full C would cost far more than the loss. Only the directions that
# need the most stretching keep their own factor.
_FULL_RANK = 1500
_LOW_RANK = 256
# Entries of the Jacobian of the log-ratios, if they are to be stretched in place of x.
_CHEAP_JACOBIAN = 2e5
_MAX_JACOBIAN = 5e7


class Axes(NamedTuple):
    """Directions in which H is the identity and J is diagonal."""

    basis: np.ndarray
    variances: np.ndarray
    dual: np.ndarray
    """The coordinates of a displacement: dual @ basis is the identity."""


def axes_of(surface: Surface, x: np.ndarray, parts: Sandwich) -> Axes:
    white = whitening(parts.curvature)
    variances, rotation = linalg.eigh(white.T @ parts.variance @ white, driver="evd")
    basis = parts.basis @ (white @ rotation)
    # Whatever the loss does not see must have no coordinates, so the dual comes from a Gram
    # matrix of the log-ratios, which is blind to exactly that.
    gram = Weights(gram=surface.per_move(surface.at(x, "second_moment")))
    seen = surface.products(x, gram, basis.T)
    return Axes(basis, variances, linalg.solve(seen @ basis, seen, assume_a="sym"))


def stretched(
    plain: Correction,
    surface: Surface,
    x: np.ndarray,
    centre: np.ndarray,
    axes: Axes,
    dispersion: float,
) -> Correction:
    """Add the temperature and the stretch to a correction that has neither."""
    count, bounded = len(axes.variances), surface.table.loss.bounded
    magnitude = 1 / np.exp(np.mean(np.log(axes.variances)))
    # A bounded loss is tempered as far as it can be, which keeps its shape where data are few.
    # The DFD is stretched in place of that, which keeps chains deep inside its basin.
    temperature = magnitude if count == 1 or count > _FULL_RANK else 1 / dispersion
    temperature = temperature if bounded or count > _FULL_RANK else max(magnitude, 1.0)
    factors = 1 / np.sqrt(temperature * axes.variances)
    corrected = replace(plain, temperature=float(temperature))
    if count == 1 and np.isclose(factors[0], 1):
        return corrected
    rank = count if count <= _FULL_RANK else _LOW_RANK
    top = np.argsort(-np.abs(np.log(factors)))[:rank]
    curved, redundant = _curvature_of_inputs(surface, x, axes)
    entries = float(surface.table.rows) * surface.table.layout.sites * surface.shape[0] * count
    if surface.table.loss.sums_counts:
        # Its terms are no function of the log-ratios, and a redundant x cannot be stretched.
        curved, redundant, factors = False, False, np.ones_like(factors) if redundant else factors
    if redundant or (curved and count > 1 and entries <= _CHEAP_JACOBIAN):
        if entries > _MAX_JACOBIAN:
            raise ValueError(
                f"The loss of {surface.node.title} sees only a combination of "
                f"{', '.join(surface.cut.shapes)}, and the model is too large to correct without "
                "knowing it. Give that combination, such as sigma * z, its own lsl.Var.new_calc."
            )
        return _on_ratios(corrected, surface, x, axes.dual @ (centre - x), axes.basis, factors)
    stretch = Stretch(centre, axes.basis[:, top] * (factors[top] - 1), axes.dual[top])
    return replace(corrected, stretch=stretch, shapes=surface.cut.shapes)


def _curvature_of_inputs(surface: Surface, x: np.ndarray, axes: Axes) -> tuple[bool, bool]:
    """Whether the log-ratios are not linear in x, and whether x has flat directions that turn."""
    rng = np.random.default_rng(0)
    errors = axes.basis * np.sqrt(axes.variances)
    step = errors @ rng.normal(size=errors.shape[1]) / np.sqrt(errors.shape[1])
    flat = rng.normal(size=len(x))
    flat -= axes.basis @ (axes.dual @ flat)

    def slopes(at: np.ndarray, direction: np.ndarray) -> np.ndarray:
        return np.sqrt(surface.squares(at, direction[:, None]))

    here, there = slopes(x, step), slopes(x + 0.1 * step, step)
    curved = not np.abs(here - there).max() <= 1e-6 * here.max()
    if not curved or errors.shape[1] == len(x):
        return curved, False
    return True, bool(slopes(x + 0.1 * step, flat).max() > 1e3 * slopes(x, flat).max() + 1e-9)


def _on_ratios(
    correction: Correction,
    surface: Surface,
    x: np.ndarray,
    to_centre: np.ndarray,
    basis: np.ndarray,
    factors: np.ndarray,
) -> Correction:
    """The same stretch on the log-ratios, where it is exact however x reaches them."""
    node, table = surface.node, surface.table
    rows = node.observations.codes
    rows, position = (rows, np.arange(len(rows))) if table.layout.per_row else distinct(rows)
    counts = np.bincount(position)
    with jax.enable_x64():
        dense = dense_table(node.energy, node.loss, table.layout, rows, table.width)

        def linearised(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            ratios, along, moves = jax.linearize(
                lambda x: dense.ratios(surface.inputs(x)), x, has_aux=True
            )
            return ratios, jax.vmap(along)(basis.T), node.loss.score_moments(ratios, moves)[0]

        ratios, jacobian, weight = map(np.asarray, compiled(linearised, x, quick=True)(x))
    jacobian = jacobian.reshape(len(factors), -1)
    weighted = jacobian * (counts * weight).ravel()
    dual = linalg.solve(weighted @ jacobian.T, weighted, assume_a="sym")
    stretch = Stretch(ratios.ravel() + to_centre @ jacobian, jacobian.T * (factors - 1), dual)
    return replace(correction, stretch=stretch, rows=rows, counts=counts)
