"""Bundles: effects that share one indicator, such as the couplings of an unordered column.

On the quadratic approximation, a bundle's indicator and all its values have a joint Gibbs update in
closed form, as a single effect has. It is made when a run reaches the bundle's first effect.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg, special

from .._jax.arrays import AnyArray


@dataclass(frozen=True, eq=False)
class Bundles:
    places: np.ndarray
    """The coordinates of each bundle, filled up with one that does not exist."""
    number: np.ndarray
    """The bundle of each coordinate, or -1."""
    leads: np.ndarray
    """Whether a coordinate stands alone or comes first in its bundle."""

    @classmethod
    def of(cls, leader: np.ndarray, curvature: np.ndarray) -> "Bundles | None":
        """None if all effects stand alone. It makes each bundle's curvature positive, in place."""
        length, sizes = len(curvature), np.bincount(leader)
        if sizes.max() == 1:
            return None
        firsts = np.flatnonzero(sizes > 1)
        places, number = np.full((len(firsts), sizes.max()), length), np.full(length, -1)
        for bundle, first in enumerate(firsts):
            own = np.flatnonzero(leader == first)
            places[bundle, : len(own)], number[own] = own, bundle
            values, axes = np.linalg.eigh(curvature[np.ix_(own, own)].astype(float))
            # A flat direction has a rounding error for its curvature, which may be negative.
            values = np.maximum(values, 8 * np.finfo(curvature.dtype).eps * np.abs(values).max())
            curvature[np.ix_(own, own)] = (axes * values) @ axes.T
        leads = np.append(leader == np.arange(len(leader)), np.ones(length - len(leader), bool))
        return cls(places.astype(np.int32), number.astype(np.int32), leads)

    def updates(
        self, curvature: AnyArray, factor: AnyArray, precision: AnyArray, uniforms: jax.Array
    ) -> "JointUpdates":
        """For one draw. There is a uniform for each coordinate and each sweep that it may reach."""
        real = self.places < len(self.number)
        safe, identity = self.places * real, np.eye(real.shape[1], dtype=uniforms.dtype)
        curvature = jnp.asarray(curvature)
        own = factor * curvature[safe[:, :, None], safe[:, None]] * real[:, :, None] * real[:, None]
        prior = jnp.where(real, jnp.asarray(precision)[safe], 1)
        lower = jnp.linalg.cholesky(own + prior[:, None] * identity)
        root = linalg.solve_triangular(lower, jnp.broadcast_to(identity, lower.shape), lower=True)
        occam = jnp.log(jnp.diagonal(root, 0, 1, 2) ** 2 * prior).sum(1) / 2
        noise = special.ndtri(uniforms).reshape(-1, len(self.number))
        return JointUpdates(self, curvature, factor, own, root, occam, noise)


class JointUpdates(NamedTuple):
    bundles: Bundles
    curvature: jax.Array
    factor: AnyArray
    own: jax.Array
    """The approximation's curvature within each bundle."""
    root: jax.Array
    """R, with R'R the covariance of an included bundle given the other coordinates."""
    occam: jax.Array
    noise: jax.Array

    def apply(
        self, bundle: jax.Array, sweep: jax.Array, bar: jax.Array, z: jax.Array, slopes: jax.Array
    ) -> tuple[Any, ...]:
        """The new z and slopes, the quadratic's gain, and whether the bundle is included.

        It is if its log Bayes factor is above `bar`.
        """
        places = jnp.asarray(self.bundles.places)[bundle]
        old, slope, normal = (
            values.at[places].get(mode="fill", fill_value=0)
            for values in (z, slopes, self.noise[sweep])
        )
        own, root = self.own[bundle], self.root[bundle]
        score = (root * (slope + (own * old).sum(1))).sum(1)
        included = bar < self.occam[bundle] + (score**2).sum() / 2
        new = jnp.where(included, (root.T * (score + normal)).sum(1), 0)
        change = new - old
        gain = (change * (slope - (own * change).sum(1) / 2)).sum()
        rows = self.curvature.at[places * jnp.any(change != 0)].get(mode="clip")
        slopes -= self.factor * (change[:, None] * rows).sum(0)
        return z.at[places].set(new, mode="drop"), slopes, gain, included
