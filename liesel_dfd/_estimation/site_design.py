"""Curvature from one small design matrix for each site, for models linear in their parameters.

A site's term depends on the parameters through a few *predictors*: its log-ratios, and on counts
the natural parameters of its conditional. Where these are linear, the Hessian is the sum over
sites of X'WX, as in a generalised linear model, and X has a column only for the few parameters
that reach the site. Parameters that share no site are differentiated in one pass (Curtis, Powell
and Reid 1974), so no family has to state its design.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import Inputs
from .._core.loss_table import LossTable
from .._jax.jaxpr import degree
from .._jax.program import compiled, stage
from .weights import Weights, weighted_sum

# The most numbers in all the design matrices, or in all the weight matrices W.
_MOST_ENTRIES = 2**27


@dataclass(frozen=True, eq=False)
class SiteDesign:
    size: int
    moves: int
    columns: list[np.ndarray]
    """For each site, the parameters that reach it."""
    matrices: list[np.ndarray]
    """For each site, the predictors' slopes, of shape (columns, predictors, units)."""
    derivatives: Callable[[np.ndarray, Weights], tuple[np.ndarray, np.ndarray]]
    """The first two derivatives of each term in its predictors, with sites on axis 0."""

    def grams(self, bend: np.ndarray | None, gram: np.ndarray | None) -> list[np.ndarray]:
        """Each site's X'WX, for W the terms' second derivatives, plus `gram` on the log-ratios."""
        grams = []
        for site, matrix in enumerate(self.matrices):
            if bend is None:
                assert gram is not None
                matrix = matrix[:, : self.moves]
                weighted = matrix * gram[:, site]
            else:
                assert gram is None
                weighted = np.einsum("mnu,knu->kmu", bend[site], matrix)
            flat = len(matrix), matrix.shape[1] * matrix.shape[2]
            grams.append(matrix.reshape(flat) @ weighted.reshape(flat).T)
        return grams

    def assembled(self, grams: list[np.ndarray]) -> np.ndarray:
        hessian = np.zeros((self.size, self.size))
        for columns, gram in zip(self.columns, grams, strict=True):
            hessian[np.ix_(columns, columns)] += (gram + gram.T) / 2
        return hessian

    def products(self, grams: list[np.ndarray], basis: np.ndarray) -> np.ndarray:
        """The assembled matrix times `basis`."""
        basis, products = np.ascontiguousarray(basis), np.zeros(basis.shape)
        for columns, gram in zip(self.columns, grams, strict=True):
            products[columns] += gram @ basis[columns]
        return products

    def squares(self, basis: np.ndarray) -> np.ndarray:
        """The squared slopes of each log-ratio, summed over the columns of `basis`."""
        basis, by_site = np.ascontiguousarray(basis), []
        for columns, matrix in zip(self.columns, self.matrices, strict=True):
            own, matrix = basis[columns], matrix[:, : self.moves]
            by_site.append(np.einsum("kmu,kmu->mu", np.tensordot(own @ own.T, matrix, 1), matrix))
        return np.maximum(np.stack(by_site, axis=1), 0)

    def scores(self, pull: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each unit's weighted score (parameters, units), and each site's sum of their squares."""
        scores, grams = np.zeros((self.size, len(weight))), []
        for columns, matrix, slope in zip(self.columns, self.matrices, pull, strict=True):
            own = np.einsum("kmu,mu->ku", matrix, slope)
            scores[columns] += own
            grams.append((own / np.where(weight > 0, weight, 1)) @ own.T)
        return scores, grams


def site_design(
    table: LossTable, inputs: Callable[[jax.Array], Inputs], start: np.ndarray
) -> SiteDesign | None:
    """None unless the predictors are linear in x, and each site has a small share of its entries.

    Call it with float64 switched on.
    """
    moves, sites, units = table.shape
    counts = table.loss.sums_counts
    if not 2 < sites <= len(start):
        return None

    def predictors(x: jax.Array) -> tuple[Any, Any]:
        values = inputs(x)
        ratios, kinds = table.ratios(values)
        if not counts:
            return ratios, kinds
        own = table.own_inputs(values)
        natural = table.energy.natural_parameters(jnp.asarray(table.y), own, table.layout)
        return (None if natural is None else jnp.concatenate([ratios, natural])), kinds

    program = stage(predictors, start)
    shape = jax.eval_shape(program, start)[0]
    if shape is None or shape.size * len(shape) > _MOST_ENTRIES or degree(program, start) > 1:
        return None

    def both_ways(direction: jax.Array, site: jax.Array, noise: jax.Array) -> Any:
        _, forward = jax.linearize(lambda x: program(x)[0], start)
        chosen = jnp.where(jnp.arange(sites)[:, None] == site, noise, 0)
        return forward(direction), jax.linear_transpose(forward, start)(chosen)[0] != 0

    noise = jax.device_put(np.random.default_rng(0).uniform(1, 2, (len(shape), 1, units)))
    passes = compiled(both_ways, start, 0, noise)
    columns = [np.flatnonzero(passes(start, site, noise)[1]) for site in range(sites)]
    entries = sum(map(len, columns)) * len(shape) * units
    if 2 * max(map(len, columns)) > len(start) or entries > _MOST_ENTRIES:
        return None
    colours = _colours(columns, len(start))
    matrices = [np.empty((len(own), len(shape), units)) for own in columns]
    for colour in range(colours.max() + 1):
        slopes = np.asarray(passes(1.0 * (colours == colour), 0, noise)[0])
        for site, (own, matrix) in enumerate(zip(columns, matrices, strict=True)):
            matrix[colours[own] == colour] = slopes[:, site]

    def derivatives(x: jax.Array, weights: Weights) -> tuple[jax.Array, jax.Array]:
        values, kinds = program(x)

        def total(values: jax.Array) -> jax.Array:
            summed = table.energy.natural_terms(table.y, values[moves:]) if counts else None
            return weighted_sum(table.loss, weights, kinds, values[:moves], summed)[0]

        pull, along = jax.linearize(jax.grad(total), values)
        steps = np.eye(len(values))[..., None, None]
        bend = jax.lax.map(lambda step: along(jnp.broadcast_to(step, values.shape)), steps)
        return pull, bend

    programs: dict[Any, Callable] = {}

    def by_site(x: np.ndarray, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        with jax.enable_x64():
            if (key := jax.tree.structure(weights)) not in programs:
                programs[key] = compiled(derivatives, x, weights)
            pull, bend = programs[key](x, weights)
        return np.moveaxis(np.asarray(pull), 1, 0), np.moveaxis(np.asarray(bend), 2, 0)

    return SiteDesign(len(start), moves, columns, matrices, by_site)


def _colours(columns: list[np.ndarray], size: int) -> np.ndarray:
    """A colour for each parameter, so that no site has two of one colour."""
    sites_of: list[list[int]] = [[] for _ in range(size)]
    for site, own in enumerate(columns):
        for column in own:
            sites_of[column].append(site)
    taken, colours = np.zeros((len(columns), size + 1), bool), np.zeros(size, int)
    for column, sites in enumerate(sites_of):
        colours[column] = taken[sites].any(0).argmin()
        taken[sites, colours[column]] = True
    return colours
