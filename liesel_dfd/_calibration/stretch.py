"""Turn H and J into a temperature and a stretch of the loss.

These are the magnitude and curvature adjustments of a composite likelihood (Chandler and Bate
2007; Ribatet, Cooley and Davison 2012). The loss is evaluated at centre + C (x - centre), with
temperature x C'HC = H J⁻¹ H. The priors still see x itself.
"""

from dataclasses import replace

import jax
import numpy as np
from scipy import linalg

from .._core.correction import Correction, Stretch
from .._core.loss_table import dense_table
from .._estimation.cut import Cut
from .._estimation.surface import Surface
from .._jax.arrays import distinct
from .._jax.program import compiled
from .axes import FULL_RANK, Axes
from .penalised import Marginal

# Past `FULL_RANK`, only the directions that need the most stretching keep their own factor.
_LOW_RANK = 256
# Entries of the Jacobian of the log-ratios, if they are to be stretched in place of x.
_CHEAP_JACOBIAN = 2e5
_MAX_JACOBIAN = 5e7


def stretched(
    plain: Correction, surface: Surface, x: np.ndarray, axes: Axes, fit: Marginal | None
) -> Correction:
    """Add the temperature and the stretch to a correction that has neither."""
    table, count = surface.table, len(axes.variances)
    small = np.zeros(len(x), bool) if fit is None else fit.small
    factors = 1 / np.sqrt(axes.temperature * axes.variances)
    corrected = replace(plain, temperature=axes.temperature)
    if np.allclose(factors, 1):
        return corrected
    linear = surface.design is not None or small.any()
    curved, redundant = (False, False) if linear else _curvature_of_inputs(surface, x, axes)
    entries = float(table.rows) * table.layout.sites * surface.shape[0] * count
    if redundant and table.loss.sums_counts and table.is_likelihood(surface.node.energy_inputs):
        return corrected
    if redundant and (entries > _MAX_JACOBIAN or table.loss.sums_counts):
        raise ValueError(
            f"The loss of {surface.node.title} sees only a combination of "
            f"{', '.join(surface.cut.shapes)}, and cannot be corrected without knowing it. Give "
            "that combination, such as sigma * z, its own lsl.Var.new_calc."
        )
    # A sum over counts is no function of the log-ratios.
    cheap = entries <= _CHEAP_JACOBIAN and not table.loss.sums_counts
    if redundant or (curved and count > 1 and cheap):
        return _on_ratios(corrected, surface, x, axes.dual @ (axes.centre - x), axes.basis, factors)
    top = np.argsort(-np.abs(np.log(factors)))[: count if count <= FULL_RANK else _LOW_RANK]
    left = axes.basis[np.ix_(~small, top)] * (factors[top] - 1)
    stretch = Stretch(axes.centre[~small], left, axes.dual[np.ix_(top, ~small)])
    left_alone = surface.cut.position(small)
    shapes = {k: shape for k, shape in surface.cut.shapes.items() if not left_alone[k].any()}
    return replace(corrected, stretch=stretch, shapes=shapes)


def stretched_hessian(hessian: np.ndarray, correction: Correction, cut: Cut) -> np.ndarray:
    """C'HC, the curvature that a sampler meets before the temperature. It overwrites H."""
    if correction.stretch is not None and correction.shapes is not None:
        places = cut.position(np.arange(len(hessian)))
        own = np.concatenate([places[name].ravel() for name in correction.shapes])
        left, right = correction.stretch.left, correction.stretch.right
        hessian[:, own] += (hessian[:, own] @ left) @ right
        hessian[own] += right.T @ (left.T @ hessian[own])
    return hessian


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
    filled, counts = table.completions, table.observed.mass()
    rows = filled.y if filled else node.observations.codes
    rows, position = (rows, np.arange(len(rows))) if table.layout.per_row else distinct(rows)
    counts = np.bincount(position, counts[filled.source] * filled.share if filled else counts)
    with jax.enable_x64():
        dense = dense_table(node.energy, node.loss, table.layout, rows, table.width)
        dense = replace(dense, completions=filled)

        def linearised(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            ratios, along, moves = jax.linearize(
                lambda x: dense.ratios(surface.inputs(x)), x, has_aux=True
            )
            return ratios, jax.vmap(along)(basis.T), dense.loss.score_moments(ratios, moves)[0]

        ratios, jacobian, weight = map(np.asarray, compiled(linearised, x, quick=True)(x))
    jacobian = jacobian.reshape(len(factors), -1)
    weighted = jacobian * (counts * weight).ravel()
    dual = linalg.solve(weighted @ jacobian.T, weighted, assume_a="sym")
    stretch = Stretch(ratios.ravel() + to_centre @ jacobian, jacobian.T * (factors - 1), dual)
    return replace(correction, stretch=stretch, rows=rows, counts=counts)
