"""Continuous sites integrated out of a pairwise energy, and drawn again given the discrete ones.

Gibbs sampling would crawl between correlated continuous sites, and would never change a label that
they tell apart clearly. Given the discrete sites they are normal, with one precision matrix for
all states, so their integral is known.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from .._jax.arrays import AnyArray
from .energy import Energy, Inputs, Layout
from .mixed_space import Mixed
from .spaces import along_moves

# The inputs that are added, each after a first axis of rows if the rows differ.
_BASE = "_base"  # (sites,): the given cells, and the others' mean if all discrete sites are 0
_ROOT = "_root"  # (continuous, continuous): R, with R'R the covariance of the free z-scores
_PULLS = "_pulls"  # (sites, levels, continuous): R times what a level adds to the slope of log q
_ADDED = frozenset({_BASE, _ROOT, _PULLS})


@dataclass(frozen=True, eq=False)
class Collapsed(Energy):
    """The marginal energy of the discrete sites. In its states, continuous sites hold 0."""

    whole: Energy
    own_layout: Layout

    @property
    def _mixed(self) -> Mixed:
        assert isinstance(self.whole.space, Mixed)
        return self.whole.space

    @property
    def space(self) -> Mixed:
        return self._mixed.discrete_part

    @property
    def _real(self) -> np.ndarray:
        return np.array(self._mixed.continuous)

    def _scales(self, like: jax.Array) -> np.ndarray:
        return np.array(self._mixed.scales, like.dtype)[self._real, None]

    def _slopes(self, y: jax.Array, inputs: Inputs) -> jax.Array:
        """Of log q in the z-scores of the continuous sites, shape (continuous, rows)."""
        shift = along_moves([1, -1]).astype(y.dtype) * self._scales(y)
        up, down = self.whole.log_ratios(y, shift, self._real, _own(inputs), self.own_layout)
        return (up - down) / 2

    def prepare(
        self, inputs: Inputs, template: np.ndarray, free: np.ndarray | None
    ) -> tuple[dict[str, Any], Layout]:
        """This energy's inputs and layout, if the `free` cells of the template are to be drawn."""
        space, real, layout = self._mixed, self._real, self.own_layout
        shared = free is None and not layout.per_row
        rows = 1 if shared else len(template)
        drawn = np.ones((rows, layout.sites), bool) if free is None else free
        start = np.where(drawn, space.centres, template[:rows]) * space.is_continuous
        y, drawn = jnp.asarray(start.T, float), drawn[:, real]

        here, along = jax.linearize(lambda y: self._slopes(y, inputs), y)
        steps = (np.eye(layout.sites)[real] * self._scales(y)).astype(y.dtype)
        bend = jax.lax.map(lambda step: along(jnp.broadcast_to(step[:, None], y.shape)), steps).T
        identity = np.eye(len(real), dtype=y.dtype)
        precision = jnp.where(drawn[:, None] & drawn[:, :, None], -bend, identity)
        root = solve_triangular(
            jnp.linalg.cholesky(precision), identity * drawn[:, None], lower=True
        )

        def pull(cell: jax.Array) -> jax.Array:
            moved = y.at[cell[0]].add(cell[1].astype(y.dtype))
            return _times(root, self._slopes(moved, inputs) - here)

        cells = np.indices((layout.sites, max(space.sizes))).reshape(2, -1).T
        pulls = jax.lax.map(pull, cells).reshape(layout.sites, -1, *here.shape)
        base = y.at[real].add(self._scales(y) * _times(root.mT, _times(root, here)))
        added = {_BASE: base.T, _ROOT: root, _PULLS: jnp.moveaxis(pulls, -1, 0)}
        if shared:
            return {**inputs, **{name: value[0] for name, value in added.items()}}, layout
        return {**inputs, **added}, layout._replace(per_row=layout.per_row | _ADDED)

    def log_q(self, y: jax.Array, *args: Any, **inputs: Any) -> jax.Array:
        pull = inputs[_PULLS][jnp.arange(y.size), y.astype(int)].sum(0)
        return self.whole.log_q(y + inputs[_BASE], **_own(inputs)) + pull @ pull / 2

    def _at_base(self, y: jax.Array, inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
        """y with the base filled in, the roots, and the standard scores of the means from there."""
        y = y + jnp.atleast_2d(inputs[_BASE]).T
        root = inputs[_ROOT].reshape(-1, *inputs[_ROOT].shape[-2:])
        return y, root, _times(root, self._slopes(y, inputs))

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        filled, _, pull = self._at_base(y, inputs)
        pulls = inputs[_PULLS].reshape(-1, *inputs[_PULLS].shape[-3:])[:, blocks]
        pulls = jnp.transpose(pulls, (2, 3, 1, 0))
        levels = along_moves(range(len(pulls))).astype(y.dtype)
        own = jnp.where((y[blocks] == levels)[:, None], pulls, 0).sum(0)
        gains = jnp.sum((pulls - own) * (pull[:, None] + (pulls - own) / 2), axis=1)
        gain = jnp.where((y[blocks] + shift)[:, None] == levels, gains, 0).sum(1)
        return self.whole.log_ratios(filled, shift, blocks, _own(inputs), self.own_layout) + gain

    def normalisable(self, inputs: Inputs) -> AnyArray:
        return jnp.isfinite(inputs[_ROOT]).all()

    def colours(self, layout: Layout) -> np.ndarray:
        # With no discrete site, a sweep leaves site 0 at its only value.
        discrete = np.flatnonzero(~self._mixed.is_continuous)
        return np.resize(discrete, (max(len(discrete), 1), 1))

    def completed(self, key: jax.Array, y: jax.Array, inputs: Inputs) -> jax.Array:
        """States y (sites, rows), with their free continuous cells drawn exactly."""
        filled, root, pull = self._at_base(y, inputs)
        scores = pull + jax.random.normal(key, pull.shape, pull.dtype)
        return filled.at[self._real].add(self._scales(y) * _times(root.mT, scores))


def _own(inputs: Inputs) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _ADDED}


def _times(matrices: jax.Array, vectors: jax.Array) -> jax.Array:
    """One matrix for each row, or one for all, times vectors that have the rows last."""
    return jnp.sum(jnp.moveaxis(matrices, 0, -1) * vectors, axis=1)
