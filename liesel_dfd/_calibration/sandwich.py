"""H and J of the sandwich H⁻¹ J H⁻¹: a loss's curvature, and the variance of its score.

The sum of the rows' squared scores estimates J even under a wrong model. Along a direction that
few rows inform (a rare event, a small group) it is too small and too noisy, so there it is
divided by 1 - leverage, as in the HC2 estimator (MacKinnon and White 1985), and shrunk towards
a quasi-likelihood's J: one dispersion times the terms' model-based variance.
With few rows in all, J comes from a parametric bootstrap instead.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from .._core.loss_table import dense_table
from .._core.simulator import Simulator
from .._estimation.matrices import eigen, whitening
from .._estimation.surface import Surface
from .._estimation.weights import Weights
from .._jax.program import compiled

# The shrinkage target counts as this many informative rows.
_TARGET_ROWS = 8.0
# With fewer rows than this, or a mean leverage above the next, J comes from simulation.
_FEW_ROWS = 30
_SATURATED = 0.5
# With more parameters, the simulated data sets are too few to tell the shape of J.
_MOST_SIMULATED = 500


class Sandwich(NamedTuple):
    """H and J, in the coordinates z of x = basis @ z, which leave out flat directions."""

    basis: np.ndarray
    curvature: np.ndarray | None
    """None for the identity."""
    variance: np.ndarray
    dispersion: float
    """The multiple of the identity that J is shrunk towards."""


def sandwich(
    surface: Surface, x: np.ndarray, span: np.ndarray | None, draws: list[np.ndarray], seed: int
) -> Sandwich:
    """H at x and J averaged over `draws`, along the columns of `span` or else in all directions."""
    table = surface.table
    loss, rows = table.loss, round(table.counts.sum())
    conditional = loss.conditional or (loss.bounded and surface.shape[0] == 1)
    basis, leverage = _leverage_axes(surface, x, span, conditional)
    size, found = len(leverage), [surface.scores(draw, basis) for draw in draws]
    scores = np.vstack([table.independent_scores(part.by_row) for part in found])
    scores /= np.sqrt(len(draws))
    curvature = None if conditional else surface.hessian(x, surface.own, basis)

    residual_share = 1 - np.minimum(leverage, _SATURATED)
    simulate = rows < _FEW_ROWS or leverage.mean() > _SATURATED
    if rows > 1 and conditional:
        # A conditional's terms have J = H, so how much smaller they are tells the overfit.
        term_variance = np.mean([part.term_squares for part in found], axis=0)
        residual_share[:] = min(1.0, np.average(term_variance, weights=_weight(leverage, rows)))
        simulate = rows < _FEW_ROWS and (leverage.mean() <= _SATURATED or size < rows)
    elif rows >= _FEW_ROWS and table.layout.sites == 1 and 2 * size >= rows:
        raise ValueError(
            f"There are {size} free effects for the {rows} observations of {surface.node.title}, "
            "too many for a neighbour loss to be calibrated. Use dfd.Pseudolikelihood."
        )
    del found
    known = surface.node.energy.normalisable(surface.inputs(x)) if simulate else None
    if simulate and (known is None or known or rows < 2 * size + 2):
        scores = _simulated_scores(surface, x, seed) @ basis
        rows, residual_share, leverage = len(scores), np.ones(size), np.zeros(size)
        scores = (scores - scores.mean(0)) / np.sqrt(rows - 1)

    scores /= np.sqrt(residual_share)
    variance, weight = scores.T @ scores, _weight(leverage, rows)
    # A saturated fit has no residuals, so its dispersion gets a pseudo-observation of 1.
    pseudo = float(leverage.min() > _SATURATED) * weight.mean()
    dispersion = (weight @ np.diag(variance) + pseudo) / (weight.sum() + pseudo)
    # A direction that rests on a row or two shows its fit, not its variance.
    weight *= np.clip(2 - 2 * leverage / _SATURATED, 0, 1)
    variance *= np.sqrt(weight)
    variance *= np.sqrt(weight)[:, None]
    if not simulate and _is_far_from_round(surface, x, 1 - weight.mean()):
        shape = _simulated_scores(surface, x, seed) @ basis
        shape = (shape - shape.mean(0)) * np.sqrt((1 - weight) / shape.var(0).mean() / len(shape))
        variance += dispersion * shape.T @ shape
    else:
        variance[np.diag_indices_from(variance)] += (1 - weight) * dispersion
    return Sandwich(basis, curvature, variance, float(dispersion))


def _is_far_from_round(surface: Surface, x: np.ndarray, shrinkage: float) -> bool:
    """Whether J must be shrunk towards its shape under the model, and not towards H.

    If continuous columns are nearly collinear, J / H is about twice the smallest eigenvalue of
    their correlations in some directions. Shrinking towards H would multiply those variances.
    """
    node = surface.node
    real, seen = [*node.energy.space.continuous], node.observations
    if len(real) < 2 or surface.size > _MOST_SIMULATED:
        return False
    y = (surface.table.completions.y if surface.table.completions else seen.codes)[:, real]
    smallest = np.linalg.eigvalsh(np.nan_to_num(np.corrcoef(y.T)))[0]
    return bool(shrinkage > 2 * smallest and node.energy.normalisable(surface.inputs(x)))


def _leverage_axes(
    surface: Surface, x: np.ndarray, span: np.ndarray | None, conditional: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Directions along which the terms' model-based variance is 1, and the leverage in each."""
    gram = Weights(gram=surface.per_move(surface.at(x, "second_moment")))
    # A conditional's variance is its Hessian. Unless the model is linear, only the Gram matrix
    # is sure to be flat wherever the loss is.
    for weights in [gram] * (not (conditional and surface.design)) + [surface.own] * conditional:
        white = whitening(surface.hessian(x, weights, span))
        span = white if span is None else span @ white
    assert span is not None
    # A row's pull on the fit grows with its weight, and its share of J with the square of that.
    weight = surface.table.observed.mass(3) @ surface.table.members @ surface.table.incidence
    leverage = weight * surface.at(x, "fourth_moment") * surface.squares(x, span)
    leverage, axes = eigen(surface.hessian(x, Weights(gram=leverage), span))
    return span @ axes, np.maximum(leverage, 0)


def shrunk_variances(scores: np.ndarray, target: float) -> np.ndarray:
    """The diagonal of J from the rows' scores, shrunk by the number of rows that inform each."""
    squares = np.sum(scores**2, axis=0)
    informative = squares**2 / np.maximum(np.sum(scores**4, axis=0), np.finfo(float).tiny)
    return (informative * squares + _TARGET_ROWS * target) / (informative + _TARGET_ROWS)


def _weight(leverage: np.ndarray, rows: int) -> np.ndarray:
    """The weight of the observed scores in each direction, which 1 / leverage rows inform."""
    return 1 / (1 + _TARGET_ROWS * leverage + len(leverage) / rows)


def _simulated_scores(surface: Surface, x: np.ndarray, seed: int) -> np.ndarray:
    """The score of the whole loss on data sets drawn from the fit, shape (sets, parameters)."""
    node, table, cut = surface.node, surface.table, surface.cut
    observed = table.observed.repeated()
    codes, weight = node.observations.codes[observed], table.observed.each[observed]
    position = {k: v.astype(cut.dtypes[k]) for k, v in cut.position(x).items()}
    inputs = table.layout.row_inputs(node.input_values({**cut.held, **position}), observed)
    count = int(np.clip(1e8 / codes.size, 100, np.clip(4 * len(x), 500, 2000)))
    simulator = Simulator(node.energy, table.layout, codes).settled(seed, inputs)
    draws = simulator.draw_many(seed, lambda _: inputs, {}, count)

    def score(x: jax.Array, y: jax.Array) -> jax.Array:
        simulated = dense_table(node.energy, node.loss, table.layout, y, table.width)
        inputs = partial(table.layout.row_inputs, row=observed)
        return jax.grad(lambda x: weight @ simulated.losses(inputs(surface.inputs(x))))(x)

    with jax.enable_x64():
        program = compiled(score, x, draws[0])
        return np.array([program(x, y) for y in draws])
