"""H and J of the sandwich H⁻¹ J H⁻¹: a loss's curvature, and the variance of its score.

The sum of the rows' squared scores estimates J even under a wrong model. Along a direction that
few rows inform (a rare event, a small group) it is too small and too noisy, so there it is
divided by 1 - leverage, as in the HC2 estimator (MacKinnon and White 1985), and shrunk towards
a quasi-likelihood's J: one dispersion times the terms' model-based variance.
With few rows in all, J comes from a parametric bootstrap instead.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from .._core.loss_table import dense_table
from .._core.simulator import Simulator
from .._estimation.matrices import whitening
from .._estimation.surface import Surface, Weights
from .._jax.program import compiled

# The shrinkage target counts as this many informative rows.
_TARGET_ROWS = 8.0
# With fewer rows than this, or a mean leverage above the next, J comes from simulation.
_FEW_ROWS = 30
_SATURATED = 0.5


class Sandwich(NamedTuple):
    """H and J, in the coordinates z of x = basis @ z, which leave out flat directions."""

    basis: np.ndarray
    curvature: np.ndarray
    variance: np.ndarray
    dispersion: float
    """The multiple of the identity that J is shrunk towards."""


def sandwich(surface: Surface, x: np.ndarray, seed: int) -> Sandwich:
    second, own = surface.at(x, "second_moment"), Weights(own=surface.weight)
    basis = whitening(surface.hessian(x, Weights(gram=surface.per_move(second))))
    if surface.table.loss.conditional and len(second) > 1:
        basis = basis @ whitening(surface.hessian(x, own, basis))
    leverage = surface.per_move(surface.at(x, "fourth_moment")) * surface.squares(x, basis)
    leverage, axes = linalg.eigh(surface.hessian(x, Weights(gram=leverage), basis), driver="evd")
    basis, leverage = basis @ axes, np.maximum(leverage, 0)

    curvature, scores, term_variance = _scores(surface, x, basis)
    loss, rows, size = surface.table.loss, int(surface.table.counts.sum()), len(leverage)
    residual_share = 1 - np.minimum(leverage, _SATURATED)
    simulate = rows < _FEW_ROWS or leverage.mean() > _SATURATED
    if rows > 1 and (loss.conditional or (loss.bounded and len(second) == 1)):
        # A conditional's terms have J = H, so how much smaller they are tells the overfit.
        residual_share[:] = min(1.0, np.average(term_variance, weights=_weight(leverage, rows)))
        simulate = rows < _FEW_ROWS and (leverage.mean() <= _SATURATED or size < rows)
    elif rows >= _FEW_ROWS and surface.table.layout.sites == 1 and 2 * size >= rows:
        raise ValueError(
            f"There are {size} free effects for the {rows} observations of "
            f"{surface.node.title}. With two observations or fewer for each, a neighbour loss is "
            "too unlike a likelihood to be calibrated, and a variance of the effects would come "
            "out wrong. Drop the effect for each row (a CMP dispersion models overdispersion), or "
            "use Pseudolikelihood or an exact likelihood."
        )
    known = surface.node.energy.normalisable(surface.inputs(x)) if simulate else None
    if simulate and (known is None or known or rows < 2 * size + 2):
        scores = _simulated_scores(surface, x, seed) @ basis
        rows, residual_share, leverage = len(scores), np.ones(size), np.zeros(size)
        scores = (scores - scores.mean(0)) / np.sqrt(rows - 1)

    variance = scores.T @ scores / np.sqrt(np.outer(residual_share, residual_share))
    weight = _weight(leverage, rows)
    # A saturated fit has no residuals, so its dispersion gets a pseudo-observation of 1.
    pseudo = float(leverage.min() > _SATURATED) * weight.mean()
    dispersion = (weight @ np.diag(variance) + pseudo) / (weight.sum() + pseudo)
    # A direction that rests on a row or two shows its fit, not its variance.
    weight *= np.clip(2 - 2 * leverage / _SATURATED, 0, 1)
    variance *= np.sqrt(np.outer(weight, weight))
    variance[np.diag_indices_from(variance)] += (1 - weight) * dispersion
    return Sandwich(basis, curvature, variance, float(dispersion))


def _weight(leverage: np.ndarray, rows: int) -> np.ndarray:
    """The weight of the observed scores in each direction, which 1 / leverage rows inform."""
    return 1 / (1 + _TARGET_ROWS * leverage + len(leverage) / rows)


def _scores(
    surface: Surface, x: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """H; centred scores S with S'S = J; and J's diagonal without products of different terms."""
    table, curvature, scores, squares = surface.table, [], [], []
    per_unit = 1 / np.maximum(surface.weight, 1)
    own, names = Weights(own=surface.weight), ("curvature", "scores", "term_squares")
    for products, by_unit, term_squares in surface.sweeps(x, own, basis.T, *names):
        curvature.append(products)
        scores.append(table.incidence @ (by_unit * per_unit).T)
        squares.append(term_squares)
    hessian, by_row = np.concatenate(curvature) @ basis, np.hstack(scores)
    by_row -= table.counts @ by_row / table.counts.sum()
    return (
        (hessian + hessian.T) / 2,
        by_row * np.sqrt(table.counts)[:, None],
        np.concatenate(squares),
    )


def _simulated_scores(surface: Surface, x: np.ndarray, seed: int) -> np.ndarray:
    """The score of the whole loss on data sets drawn from the fit, shape (sets, parameters)."""
    node, table, cut = surface.node, surface.table, surface.cut
    codes = node.observations.codes
    position = {k: v.astype(cut.dtypes[k]) for k, v in cut.position(x).items()}
    inputs = node.input_values({**cut.held, **position})
    count = int(np.clip(1e8 / codes.size, 100, np.clip(4 * len(x), 500, 2000)))
    simulator = Simulator(node.energy, table.layout, codes).settled(seed, inputs)
    draws = simulator.draw_many(seed, lambda _: inputs, {}, count)

    def score(x: jax.Array, y: jax.Array) -> jax.Array:
        simulated = dense_table(node.energy, node.loss, table.layout, y, table.width)
        return jax.grad(lambda x: jnp.sum(simulated.losses(surface.inputs(x))))(x)

    with jax.enable_x64():
        program = compiled(score, x, draws[0])
        return np.array([program(x, y) for y in draws])
