"""J, the variance of a loss's score: from the rows where they suffice, else by simulation.

The sum of the rows' squared scores is robust to a wrong model, but too small and too noisy in
any direction that few rows inform: a rare event, a small group, or all of them when parameters
outnumber rows. There it is blended into a multiple of what the terms would give if they were
independent, by a weight that grows with the leverage of the terms in that direction.
"""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from .._core.loss_table import dense_table
from .._core.simulator import SimulationError, Simulator
from .._estimation.matrices import whitening
from .._estimation.surface import Surface, Weights
from .._jax.program import compiled

# The blend's target counts as this many informative rows.
_TARGET_ROWS = 8.0
# With fewer rows than this, or a mean leverage above the next, J comes from simulation.
_FEW_ROWS = 30
_SATURATED = 0.5


class Sandwich(NamedTuple):
    """H and J, in the coordinates z of x = basis @ z, which leave out flat directions."""

    basis: np.ndarray
    curvature: np.ndarray
    variance: np.ndarray
    typical: float
    """The multiple of the identity that J is blended into."""


def sandwich(surface: Surface, x: np.ndarray, seed: int) -> Sandwich:
    second, own = surface.at(x, "second_moment"), Weights(own=surface.weight)
    basis = whitening(surface.hessian(x, Weights(gram=surface.per_move(second))))
    if surface.table.loss.conditional and len(second) > 1:
        basis = basis @ whitening(surface.hessian(x, own, basis))
    leverage = surface.per_move(surface.at(x, "fourth_moment")) * surface.squares(x, basis)
    leverage, axes = linalg.eigh(surface.hessian(x, Weights(gram=leverage), basis), driver="evd")
    basis, leverage = basis @ axes, np.maximum(leverage, 0)

    curvature, scores, term_variance = _scores(surface, x, basis)
    rows, kept = int(surface.table.counts.sum()), 1 - np.minimum(leverage, _SATURATED)
    simulate = rows < _FEW_ROWS or leverage.mean() > _SATURATED
    if rows > 1 and _is_conditional(surface):
        # A conditional's terms have J = H, so how much smaller they are tells the overfit.
        kept = np.full_like(
            kept, min(1.0, np.average(term_variance, weights=_trust(leverage, rows)))
        )
        simulate = rows < _FEW_ROWS and (leverage.mean() <= _SATURATED or len(kept) < rows)
    elif rows >= _FEW_ROWS and surface.table.layout.sites == 1 and 2 * len(kept) >= rows:
        raise ValueError(
            f"There are {len(kept)} free effects for the {rows} observations of "
            f"{surface.node.title}. With two observations or fewer for each, a neighbour loss is "
            "too unlike a likelihood to be calibrated, and a variance of the effects would come "
            "out wrong. Drop the effect for each row (a CMP dispersion models overdispersion), or "
            "use Pseudolikelihood or an exact likelihood."
        )
    if simulate:
        with contextlib.suppress(*([SimulationError] if rows >= 2 * len(kept) + 2 else [])):
            scores = _simulated_scores(surface, x, seed) @ basis
            rows, kept, leverage = len(scores), np.ones_like(kept), np.zeros_like(kept)
            scores = (scores - scores.mean(0)) / np.sqrt(rows - 1)

    variance = scores.T @ scores / np.sqrt(np.outer(kept, kept))
    trust = _trust(leverage, rows)
    # One imagined direction with J = H keeps the ratio sound if every score is zero.
    doubt = float(leverage.min() > _SATURATED) * trust.mean()
    typical = (trust @ np.diag(variance) + doubt) / (trust.sum() + doubt)
    # A direction that rests on a row or two shows its fit, not its variance. Even a stretch of
    # 2% there would bias the variance of many such effects.
    trust = trust * np.clip(2 - 2 * leverage / _SATURATED, 0, 1)
    variance *= np.sqrt(np.outer(trust, trust))
    variance[np.diag_indices_from(variance)] += (1 - trust) * typical
    return Sandwich(basis, curvature, variance, float(typical))


def _trust(leverage: np.ndarray, rows: int) -> np.ndarray:
    """The weight of the observed scores in each direction."""
    return 1 / (1 + _TARGET_ROWS * leverage + len(leverage) / rows)


def _is_conditional(surface: Surface) -> bool:
    loss = surface.table.loss
    return loss.conditional or (loss.bounded and surface.shape[0] == 1)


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
