"""What missing cells take from the information that complete rows would have.

With s the loss's score and t the slope of log q, the imputed score has the derivative
A = H + the sum over rows of Cov(s, t), taken over each row's completions (Louis 1982). The
estimate's variance is then A⁻¹ J A⁻ᵀ.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, sparse

from .._core.loss_table import dense_table
from .._estimation.matrices import eigen, whitening
from .._estimation.surface import Surface
from .._jax.program import compiled

# The variance, beside that of complete rows, of a direction about which the data say nothing.
_UNTOLD = 1e5
_NUMBERS_AT_ONCE = 2**22
_MOST_PAIRED_SITES = 2000


def lost_curvature(
    surface: Surface, x: np.ndarray, basis: np.ndarray, by_row: np.ndarray
) -> np.ndarray:
    """A - H along the columns of `basis`, given the scores of the table's rows along them."""
    table, filled = surface.table, surface.table.completions
    assert filled is not None
    some, source = filled.open, filled.source[filled.open]
    rows = np.unique(source, return_inverse=True)[1]
    scores, share = by_row[table.position[some]], filled.share[some]
    scores -= (sparse.csr_array((share, (rows, np.arange(len(some))))) @ scores)[rows]
    # Draws vary less about their own mean than about the true one.
    count = np.bincount(rows)[rows]
    weight = (
        table.observed.mass()[source] * share * np.where(filled.drawn[some], count / (count - 1), 1)
    )
    scores *= weight[:, None]

    def products(x: jax.Array, columns: jax.Array) -> jax.Array:
        _, back = jax.vjp(lambda x: filled.log_q(table.energy, table.layout, surface.inputs(x)), x)
        return jax.lax.map(lambda column: back(column)[0], columns, batch_size=batch)

    batch = int(np.clip(_NUMBERS_AT_ONCE // (len(some) * table.layout.sites), 1, basis.shape[1]))
    with jax.enable_x64():
        return np.asarray(compiled(products, x, scores.T)(x, scores.T)) @ basis


def with_missing_cells(variance: np.ndarray, lost: np.ndarray, untold: np.ndarray) -> np.ndarray:
    """A⁻¹ J A⁻ᵀ, where H is the identity. Along the rows of `untold` the score says nothing."""
    told = linalg.null_space(untold, 1e-8) if len(untold) else np.eye(len(variance))
    root = (told @ whitening(told.T @ variance @ told)).T @ (np.eye(len(lost)) + lost)
    precisions, axes = eigen(root.T @ root)
    least = len(variance) / np.trace(variance) / _UNTOLD
    return (axes / np.maximum(precisions, least)) @ axes.T


def untold_combinations(surface: Surface, x: np.ndarray) -> np.ndarray:
    """Linear combinations of the parameters, one to a row, that only unseen cells could tell.

    They are the inputs that reach only sites which no row shows, or no row shows together. The
    data then hold next to nothing on them, and any curvature would be noise.
    """
    node, layout, nothing = surface.node, surface.table.layout, np.zeros((0, len(x)))
    seen = node.observations
    if seen.gaps is None or layout.sites > _MOST_PAIRED_SITES or len(layout.site_shape) > 1:
        return nothing
    group = seen.rows.group
    group = np.where(seen.rows.mass() > 0, 0 if group is None else group, -1)
    members = [group == code for code in np.unique(group[group >= 0])]
    shown = [np.float32(~seen.gaps[rows]) for rows in members]
    together = [cells.T @ cells > 0 for cells in shown]
    if np.all(together):
        return nothing

    def shared(x: Any) -> jax.Array:
        inputs = surface.inputs(x)
        own = [jnp.ravel(v) for k, v in inputs.items() if k not in layout.per_row]
        return jnp.concatenate([jnp.zeros(0), *(v for v in own if v.dtype.kind == "f")])

    def reach(x: jax.Array, noise: jax.Array) -> jax.Array:
        """Which sites each of the shared inputs acts on, in the rows where `noise` is not 0."""
        inputs = surface.inputs(x)
        own = {k: v for k, v in inputs.items() if k not in layout.per_row and v.dtype.kind == "f"}
        ratios, back = jax.vjp(lambda own: table.ratios(inputs | own)[0], own)

        def of_site(site: jax.Array) -> jax.Array:
            chosen = jnp.where(jnp.arange(layout.sites)[:, None] == site, noise, 0)
            slopes = back(chosen)[0]
            return jnp.concatenate([jnp.zeros(0), *(slopes[k].ravel() for k in own)]) != 0

        return jax.lax.map(of_site, jnp.arange(ratios.shape[1]))

    with jax.enable_x64():
        table = dense_table(node.energy, node.loss, layout, seen.codes, surface.table.width)
        noise, at = np.random.default_rng(0).uniform(1, 2, table.shape), surface.cut.nudged(x)
        program = compiled(reach, at, noise, quick=True)
        reached = [np.asarray(program(at, noise * rows), np.float32) for rows in members]
        slopes = np.asarray(compiled(jax.jacfwd(shared), at, quick=True)(at))
    told = np.zeros(len(slopes), bool)
    for sites, pairs in zip(reached, together, strict=True):
        apart = pairs & ~np.eye(len(pairs), dtype=bool)
        told |= np.any(sites * (apart @ sites), axis=0)
        told |= (sites.sum(0) == 1) & (np.diag(pairs) @ sites > 0)
    untold = slopes[~told & np.any(reached, axis=(0, 1))]
    # An input that shares its parameters with others that are seen is told through them.
    free = untold @ linalg.null_space(slopes[told], 1e-8) if told.any() else untold
    return untold[np.abs(free).max(1, initial=0) > 1e-6 * np.abs(untold).max(1, initial=0)]
