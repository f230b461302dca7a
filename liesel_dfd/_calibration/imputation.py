"""Fractional imputation (Kim 2011): completions of the rows, weighted by the model that they fit.

The estimate is the root of the score's expectation given the cells that are seen. That is unbiased
if cells are missing at random. It is found by an EM algorithm, which reweights the completions, and
draws new ones only while the estimate is far from where the old were drawn.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from .._core.completions import Completions
from .._core.energy import Inputs
from .._estimation.matrices import whitening
from .._estimation.minima import ConvergenceError, box_of, even_smoothing, smoothed_fit
from .._estimation.quasi_newton import descend
from .._estimation.surface import Sum, Surface
from .._jax.program import compiled
from .._jax.progress import counted
from .._model.nodes import LossNode
from .effects import Effect
from .free_fit import free_fit
from .lost_information import untold_combinations
from .penalised import Penalised, penalised_fit

# Completions are drawn until a row has 50 times the share that its emptiest column lacks, as in
# the usual rule for multiple imputation. Their Monte Carlo error is part of J.
_FEWEST_DRAWS, _MOST_DRAWS, _DRAWS_PER_SHARE = 3, 10, 50
# Small tables get more, up to so many cells in all.
_CHEAP_CELLS, _CHEAP_DRAWS = 25_000, 64
_MOST_DRAWS_OF_COPIES = 4096
_SWEEPS, _ROUNDS, _STEPS = 20, 8, 60
# In standard errors: the move that calls for new draws, and what EM may have left to go.
_FAR, _NEAR = 1.5, 0.03


def placeholders(node: LossNode, draws: int | None = None) -> Completions | None:
    """Completions with all their weight on the data's placeholders; None if nothing is missing.

    They have the shape of the final ones, so all rounds share their compiled programs.
    """
    seen = node.observations
    if seen.gaps is None or not len(seen.incomplete):
        return None
    gaps = seen.gaps & (seen.rows.mass() > 0)[:, None]
    count = _draws(gaps, seen.rows.copies) if draws is None else draws
    filled = Completions.planned(node.energy.space, seen.codes, gaps, count)
    same = (filled.y == seen.codes[filled.source]).all(1)
    return replace(filled, share=filled.shares(np.where(same[filled.open], 0, -np.inf)))


def on_completions(
    surface: Surface, effects: list[Effect], groups: list[str], check: bool, seed: int
) -> tuple[Surface, np.ndarray]:
    """The surface with its missing cells imputed, and the combinations that nothing tells."""
    size, bounded = surface.size, surface.node.loss.bounded
    x = None if bounded else free_fit(surface, False, check)[1]
    pull = Penalised(Sum([], []), np.zeros((size, size)), np.zeros(size), np.zeros(size))
    if effects:
        marginal = penalised_fit(surface, effects, groups, x)
        x, hessian, pull = marginal.x, marginal.hessian, marginal.objective
    elif x is None:
        x, hessian = smoothed_fit([surface], refine=False)
    else:
        hessian = surface.hessian(x, surface.own)
    untold = untold_combinations(surface, x)
    if len(untold):
        # They stay at their starting values, where EM would let them drift.
        stiff = (
            100 * untold.T @ np.linalg.pinv(untold @ np.linalg.pinv(hessian) @ untold.T) @ untold
        )
        tilt = pull.tilt + stiff @ (pull.centre - surface.cut.start)
        pull = replace(pull, penalty=pull.penalty + stiff, tilt=tilt)
    return _iterated(surface, x, hessian, pull, seed), untold


def _iterated(
    surface: Surface, x: np.ndarray, hessian: np.ndarray, pull: Penalised, seed: int
) -> Surface:
    """The surface on completions, from its minimum x on placeholders. `pull` holds any penalty."""
    node, cut = surface.node, surface.cut
    filled, metric = surface.table.completions, hessian + pull.penalty
    assert filled is not None
    errors = np.linalg.norm(whitening(metric), axis=1) + np.finfo(float).tiny
    for number in counted(range(_ROUNDS), "Imputing", "rounds"):
        key = jax.random.fold_in(jax.random.key(seed), number)
        position = {k: v.astype(cut.dtypes[k]) for k, v in cut.position(x).items()}
        filled = redrawn(filled, node, node.input_values({**cut.held, **position}), key)
        start, surface = x, Surface(node, cut, filled)
        x, surface = _expect_and_minimise(surface, x, metric, pull, errors)
        if not filled.drawn.any() or np.max(np.abs(x - start) / errors) < _FAR:
            break
    return surface


def redrawn(filled: Completions, node: LossNode, inputs: Inputs, key: jax.Array) -> Completions:
    """The completions, with those that are not listed drawn again at these inputs."""
    if not filled.drawn.any():
        return filled
    seen, inputs = node.observations, dict(inputs)
    layout, gaps = node.own_layout(inputs), seen.gaps
    assert gaps is not None

    def draw(key: jax.Array, inputs: Inputs) -> jax.Array:
        return filled.draw(key, node.energy, layout, gaps, inputs, _SWEEPS)[0]

    return filled.with_drawn(compiled(draw, key, inputs)(key, inputs))


def _draws(gaps: np.ndarray, copies: np.ndarray) -> np.ndarray:
    share = np.max(copies @ gaps) / copies.sum()
    needed = np.clip(np.ceil(_DRAWS_PER_SHARE * share), _FEWEST_DRAWS, _MOST_DRAWS)
    cheap = min(_CHEAP_CELLS // (copies @ gaps.any(1) * gaps.shape[1]), _CHEAP_DRAWS)
    draws = np.minimum(max(needed, cheap) * np.maximum(copies, 1), _MOST_DRAWS_OF_COPIES)
    # The copies of a row share its draws, so J holds their error only if they are many more.
    return np.maximum(draws, _FEWEST_DRAWS * copies)


def _expect_and_minimise(
    surface: Surface, x: np.ndarray, metric: np.ndarray, pull: Penalised, errors: np.ndarray
) -> tuple[np.ndarray, Surface]:
    """EM on fixed completions. Those that were drawn, at x, get importance weights."""
    table, filled, box = surface.table, surface.table.completions, box_of(surface.cut)
    assert filled is not None
    log_q = _log_q(surface, x)
    proposal = np.where(filled.drawn[filled.open], log_q(x), 0)
    surface = surface.with_shares(filled.shares(log_q(x) - proposal))
    # Half a pseudo-observation for each parameter keeps separated data finite.
    smoothing = even_smoothing([surface])[0] if table.loss.bounded else None
    last = np.inf
    for _ in range(_STEPS):
        objective = replace(pull, loss=Sum([surface], [surface.own._replace(smoothing=smoothing)]))
        floor = -100 * (abs(objective(x)[0]) + surface.weight.sum() * surface.shape[1])
        before, x = x, descend(objective, x, box, metric, tolerance=0.01, floor=floor, steps=30)
        if not objective(x)[0] > floor:
            raise ConvergenceError(
                f"The loss of {surface.node.title} has no minimum once its missing cells are "
                "filled in. Use dfd.Pseudolikelihood."
            )
        surface = surface.with_shares(filled.shares(log_q(x) - proposal))
        move = np.max(np.abs(x - before) / errors)
        # EM's steps shrink by a constant factor, which tells how far it has yet to go.
        if move < _NEAR * max(1 - move / last, 0.05):
            break
        last = move
    return x, surface


def _log_q(surface: Surface, x: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    table, filled = surface.table, surface.table.completions
    assert filled is not None
    with jax.enable_x64():
        program = compiled(lambda x: filled.log_q(table.energy, table.layout, surface.inputs(x)), x)

    def at(x: np.ndarray) -> np.ndarray:
        with jax.enable_x64():
            return np.asarray(program(x))

    return at
