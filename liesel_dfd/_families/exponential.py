"""Any model that is linear in its natural parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import ALL, MAX_PRECOMPUTED, Description, Inputs, Layout, at_neighbours
from .._core.spaces import Labels, Space
from .._jax.arrays import AnyArray
from .._jax.program import compiled
from .base import Accepts, Family, Prior


@dataclass(frozen=True, eq=False)
class ExponentialFamily(Family):
    r"""A model given by its sufficient statistics.

    .. math:: \log q(y) = \theta \cdot T(y) + b(y)

    The input ``natural`` is θ, of shape (k,) or (rows, k): the canonical scale. Name the
    space on the node. The changes in T between neighbours are computed once, in float64, and
    equal changes are evaluated once.

    Parameters
    ----------
    statistics
        T: a JAX function from one observation to a vector of k numbers.
    base
        b: a JAX function from one observation to a number, such as -log y!.
    names
        What to call the k statistics in summaries.

    Examples
    --------
    >>> ones_and_runs = lambda y: jnp.array([y.sum(), (y[1:] == y[:-1]).sum()])
    >>> family = dfd.ExponentialFamily(ones_and_runs, names=["ones", "repeats"])
    >>> node = dfd.Pseudolikelihood(family, space=dfd.Binary(), natural=jnp.zeros(2))
    """

    statistics: Callable[[jax.Array], jax.Array]
    base: Callable[[jax.Array], jax.Array] | None = field(default=None, kw_only=True)
    names: Sequence[str] | None = field(default=None, kw_only=True)
    _space: Space | None = field(default=None, kw_only=True, repr=False)

    @property
    def space(self) -> Space:
        if self._space is None:
            raise TypeError("ExponentialFamily needs a space, such as space=dfd.Binary().")
        return self._space

    def on(self, space: Space) -> "ExponentialFamily":
        return replace(self, _space=space)

    def _with_base(self, y: jax.Array) -> jax.Array:
        base = 0.0 if self.base is None else jnp.sum(self.base(y))
        return jnp.append(jnp.ravel(self.statistics(y)).astype(float), base)

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        count = jax.eval_shape(self._with_base, jax.ShapeDtypeStruct(site_shape, np.int32)).size - 1
        if self.names is not None and len(self.names) != count:
            raise ValueError(f"There are {count} statistics, but {len(self.names)} `names`.")
        return {"natural": Accepts([(count,), ()] if count == 1 else [(count,)], [(count,)])}

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        prior = super().priors(y)["natural"]
        return {
            "natural": prior._replace(start=self._like_poisson(y)) if self.space.endless else prior
        }

    def _like_poisson(self, y: np.ndarray) -> np.ndarray:
        """A start that has a normaliser, which θ = 0 may not have: log q rises like a Poisson's."""
        sites, mean = y[0].size, y.mean(0).ravel()
        counts = np.round(np.geomspace(1, 20 * (int(y.max()) + 1), 32)) - 1
        own = np.eye(sites)[:, None]
        states = (np.round(mean) * (1 - own) + own * counts[:, None]) + np.stack([0 * own, own])
        states = states.reshape(-1, *y.shape[1:]).astype(int)
        with jax.enable_x64():
            values = np.asarray(compiled(jax.vmap(self._with_base), states, quick=True)(states))
        steps = np.diff(values.reshape(2, sites * len(counts), -1), axis=0)[0]
        wanted = np.log((mean[:, None] + 0.5) / (counts + 1)).ravel()
        return np.linalg.lstsq(steps[:, :-1], wanted - steps[:, -1])[0]

    def log_q(self, y: jax.Array, natural: AnyArray) -> jax.Array:
        return self._with_base(y) @ jnp.append(natural, 1.0)

    def describe(
        self, y: np.ndarray, shift: Callable[[AnyArray], AnyArray], inputs: Inputs, layout: Layout
    ) -> Description | None:
        moves, blocks = len(jax.eval_shape(shift, y)), len(self.space.block_sites(layout.sites))
        count = (inputs["natural"].shape or (1,))[-1] + 1
        rows = y.shape[1]
        if rows * blocks * moves * count > MAX_PRECOMPUTED:
            return None

        def changes(y: jax.Array) -> jax.Array:
            def statistics(flat: jax.Array, _: Any) -> jax.Array:
                return self._with_base(layout.observation(flat))

            here, there = at_neighbours(statistics, self.space, y, shift(y), ALL)
            return jnp.moveaxis(there - here, -1, 1).reshape(-1, blocks, rows)

        with jax.enable_x64():
            wide = y.astype(np.float64)
            keys = np.asarray(compiled(changes, wide)(wide), y.dtype)
        if layout.per_row:
            keys = np.concatenate(
                [keys, np.broadcast_to(np.arange(rows, dtype=y.dtype), keys[:1].shape)]
            )

        def ratios(keys: AnyArray, inputs: Inputs) -> jax.Array:
            natural = layout.row_inputs(inputs, keys[-1].astype(np.int32))["natural"]
            change = keys[: moves * count].reshape(moves, count, -1)
            return (change[:, :-1] * jnp.reshape(natural, (-1, count - 1)).T).sum(1) + change[:, -1]

        return Description(keys, ratios)

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        return [list(self.names)] if self.names is not None and len(shape) == 1 else []
