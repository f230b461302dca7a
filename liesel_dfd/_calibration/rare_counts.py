"""Refuse a neighbour loss on counts whose intervals would not cover.

In a wide distribution neighbours are almost equally likely, so a count's score is tiny, except
at 0, which has no neighbour below. The score's variance then rests on zeros. If none happens to
occur, the estimate is far off and the data show no sign of it. So each column's full conditional
is refitted by likelihood in its location and spread, and a parametric bootstrap from that fit
counts how often the loss's own sandwich intervals cover.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special

from .._core.count_sums import spread_nodes
from .._core.losses import Loss
from .._core.spaces import Moves
from .._data.observations import site_name
from .._estimation.basin import IllPosedError
from .._estimation.surface import Surface
from .._jax.arrays import padded
from .._jax.program import compiled

# With this many zeros in a column, their share of the variance shows in the data.
_ENOUGH_ZEROS = 20
_MOST_ROWS, _MOST_VALUES, _REPLICATES = 512, 1024, 2000
_LEAST_COVERAGE = 0.9
_AROUND = np.array([-1.0, 0.0, 1.0])[:, None]


def require_coverage(surface: Surface, x: np.ndarray, seed: int) -> None:
    """Raise `IllPosedError` if 95% intervals around the minimum x would cover less than 90%."""
    node, table = surface.node, surface.table
    if table.loss.conditional or not node.energy.space.endless:
        return
    codes, rng = node.observations.codes.astype(float), np.random.default_rng(seed)
    mass, size = table.observed.mass(), round(table.counts.sum())
    rows = rng.permutation(len(codes))[:_MOST_ROWS]
    if table.observed.described:
        rows = rng.choice(len(codes), _MOST_ROWS, p=mass / mass.sum())
    layout = table.layout._replace(unit_steps=False)

    def log_q(counts: jax.Array, site: jax.Array) -> jax.Array:
        y, inputs = jnp.asarray(codes[rows].T), layout.row_inputs(surface.inputs(x), rows)
        shift = jnp.maximum(counts, 0).reshape(-1, 1, 1) - y[site]
        return node.energy.log_ratios(y, shift, site, inputs, layout).reshape(*counts.shape, -1)

    for site in np.flatnonzero(mass @ (codes == 0) < _ENOUGH_ZEROS).tolist():
        counts, weights = _values(codes[:, site])
        with jax.enable_x64():
            arguments = counts + _AROUND, np.array([site])
            around = np.asarray(compiled(log_q, *arguments, quick=True)(*arguments))
        share = coverage(table.loss, counts, weights, around, codes[rows, site], size, rng)
        if share < _LEAST_COVERAGE:
            raise IllPosedError(
                f"The intervals of {node.title} would cover only about {share:.0%} of the time, "
                f"not 95%. In {site_name(site, layout.site_shape, node.labels)}, its estimate "
                f"depends on counts that are too rare to show in {size:,} rows, such as the "
                "zeros of a wide distribution. Use dfd.Pseudolikelihood, which takes the same "
                "arguments."
            )


def _values(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts that span a column's distribution, and how many each stands for."""
    margin = 8 * y.std() + 10
    low, high = max(np.floor(y.min() - margin), 0), y.max() + margin
    size = min(_MOST_VALUES, 1 << int(high - low).bit_length())
    nodes, weights = spread_nodes(np.asarray(high - low), size, size // 4)
    return low + np.round(nodes), np.asarray(weights)


def coverage(
    loss: Loss,
    counts: np.ndarray,
    weights: np.ndarray,
    around: np.ndarray,
    y: np.ndarray,
    size: int,
    rng: np.random.Generator,
) -> float:
    """The lower coverage of a tilt and a power of q, in data sets of `size` rows.

    `around` is log q at counts - 1, counts and counts + 1, less that at y: (3, counts, rows).
    """
    around = np.nan_to_num(around, nan=-1e6, neginf=-1e6)
    tilts = (counts[:, None] + _AROUND[..., None] - y) / (y.std() + 0.5)
    statistics = np.stack([tilts, around], axis=-1)

    def likelihood(theta: np.ndarray) -> tuple[float, np.ndarray]:
        log_q = statistics[1] @ theta + np.log(weights)[:, None]
        means = np.tensordot(special.softmax(log_q, axis=0), statistics[1], 2)
        return special.logsumexp(log_q, axis=0).mean(), means / len(y)

    theta = optimize.minimize(likelihood, [0.0, 1.0], jac=True, method="L-BFGS-B").x
    chances = special.softmax(statistics[1] @ theta + np.log(weights)[:, None], axis=0).ravel()
    # Counts that no replicate would hold may overflow the DFD.
    kept = np.flatnonzero(chances > 1e-12)
    changes = (statistics[::2] - statistics[1]).reshape(2, -1, 2)[:, kept]
    valid = np.stack([counts[kept // len(y)] > 0, np.ones(len(kept), bool)])
    moves = Moves(None, valid, down=_AROUND[::2] < 0, up=_AROUND[::2] > 0)
    slopes, bends = _derivatives(loss, changes @ theta, moves)
    scores, chances = np.einsum("mc,mck->ck", slopes, changes), chances[kept] / chances[kept].sum()
    hessian = np.einsum("mc,mcj,mck->jk", bends * chances, changes, changes)
    errors = (scores - chances @ scores) @ np.linalg.pinv(hessian, 1e-10)

    # A data set is a sum of batches of rows, drawn from a pool so that large ones cost no more.
    batches = size if size < 512 else 128
    drawn = errors[
        rng.choice(len(kept), (2**20 * batches // size + 64, round(size / batches)), p=chances)
    ]
    pool = np.hstack([drawn.sum(1), np.square(drawn).sum(1)])
    total, squares = np.split(rng.choice(pool, (_REPLICATES, batches)).sum(1), 2, axis=1)
    return float(np.mean(total**2 <= 1.96**2 * squares, axis=0).min())


def _derivatives(loss: Loss, ratios: np.ndarray, moves: Moves) -> list[np.ndarray]:
    """The first and second derivatives of a loss in each log-ratio."""
    count = ratios.shape[1]
    ratios, valid = (padded(a.T, 2 * count + 64).T for a in (ratios, moves.valid))

    def both(ratios: jax.Array, valid: jax.Array) -> Any:
        slope = jax.grad(lambda at: loss.terms(at, moves._replace(valid=valid)).sum())
        return jax.jvp(slope, (ratios,), (jnp.ones_like(ratios),))

    with jax.enable_x64():
        return [
            np.asarray(a)[:, :count]
            for a in compiled(both, ratios, valid, quick=True)(ratios, valid)
        ]
