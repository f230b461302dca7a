"""Losses: from log-ratios between neighbours to one number for each block and row.

Everywhere, `ratios` is log q(neighbour) - log q(y), of shape (moves, blocks, rows), and is
zero for moves that are not valid. A loss is summed, never averaged, and smaller is better.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import AnyArray
from .mixed_space import Mixed
from .spaces import Moves, Space


def _squared_parts(ratios: jax.Array, down: AnyArray, up: AnyArray) -> tuple[jax.Array, jax.Array]:
    ratio = jnp.exp(ratios)
    return jnp.where(down, ratio * ratio, 0), jnp.where(up, 2 / ratio, 0)


@jax.custom_jvp
def _fisher_term(ratios: jax.Array, down: AnyArray, up: AnyArray) -> jax.Array:
    penalty, reward = _squared_parts(ratios, down, up)
    return penalty - reward


@_fisher_term.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    # Value and slope share one exponential.
    penalty, reward = _squared_parts(*primals)
    return penalty - reward, (2 * penalty + reward) * tangents[0]


def _softplus_and_slope(ratios: jax.Array) -> tuple[jax.Array, jax.Array]:
    positive = ratios > 0
    small = jnp.exp(jnp.where(positive, -ratios, ratios))
    value = jnp.where(positive, ratios, 0) + jnp.log1p(small)
    return value, jnp.where(positive, 1, small) / (1 + small)


@jax.custom_jvp
def softplus(ratios: jax.Array) -> jax.Array:
    """log(1 + exp(ratios)), with one exponential for value and slope together."""
    return _softplus_and_slope(ratios)[0]


@softplus.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    value, slope = _softplus_and_slope(*primals)
    return value, slope * tangents[0]


@dataclass(frozen=True)
class Loss:
    """A rule that scores an observation by the log-ratios to its neighbours."""

    bounded: ClassVar[bool] = True
    """Whether the loss is bounded below, so that a proper prior gives a proper posterior."""
    conditional: ClassVar[bool] = False
    """Whether it looks at every value of a block, and not only at the next ones."""
    sums_counts: ClassVar[bool] = False
    """Whether its terms are the energy's `count_terms`, and no function of its log-ratios."""

    def on(self, space: Space) -> "Loss":
        if space.continuous:
            raise ValueError(
                "A continuous column has no neighbouring values, which dfd.DFD and "
                "dfd.LogisticRatio compare. Use dfd.Pseudolikelihood."
            )
        return self

    def moves(self, space: Space, y: AnyArray, width: int) -> Moves:
        return space.alternatives(y, width) if self.conditional else space.neighbours(y)

    def terms(self, ratios: jax.Array, moves: Moves) -> jax.Array:
        """The loss of each block and row."""
        raise NotImplementedError

    def score_moments(self, ratios: jax.Array, moves: Moves) -> tuple[jax.Array, jax.Array]:
        """Rough second and fourth moments of the loss's slope in each log-ratio."""
        raise NotImplementedError


@dataclass(frozen=True)
class FisherLoss(Loss):
    """r² - 2s: the discrete Fisher divergence, up to a constant."""

    bounded: ClassVar[bool] = False

    def terms(self, ratios: jax.Array, moves: Moves) -> jax.Array:
        return _fisher_term(ratios, moves.valid & moves.down, moves.valid & moves.up).sum(0)

    def score_moments(self, ratios: jax.Array, moves: Moves) -> tuple[jax.Array, jax.Array]:
        penalty, reward = _squared_parts(ratios, moves.valid & moves.down, moves.valid & moves.up)
        slope = 2 * penalty + reward
        return slope**2, slope**4


@dataclass(frozen=True)
class LogisticLoss(Loss):
    """log(1 + r) + log(1 + 1/s)."""

    def terms(self, ratios: jax.Array, moves: Moves) -> jax.Array:
        return jnp.where(moves.valid, softplus(ratios), 0).sum(0)

    def score_moments(self, ratios: jax.Array, moves: Moves) -> tuple[jax.Array, jax.Array]:
        return _bernoulli_moments(jnp.where(moves.valid, jax.nn.sigmoid(ratios), 0))


@dataclass(frozen=True)
class ConditionalLoss(Loss):
    """Minus the log of each block's full conditional."""

    conditional: ClassVar[bool] = True

    def on(self, space: Space) -> Loss:
        if isinstance(space, Mixed) and space.continuous:
            return MixedConditionalLoss(space)
        return CountConditionalLoss() if space.endless else self

    def terms(self, ratios: jax.Array, moves: Moves) -> jax.Array:
        if len(ratios) == 1:
            return LogisticLoss().terms(ratios, moves)
        # Invalid moves hold 0, which is also the observed value's own log-ratio.
        largest = jax.lax.stop_gradient(jnp.maximum(ratios.max(0), 0))
        others = jnp.where(moves.valid, jnp.exp(ratios - largest), 0).sum(0)
        return largest + jnp.log(jnp.exp(-largest) + others)

    def score_moments(self, ratios: jax.Array, moves: Moves) -> tuple[jax.Array, jax.Array]:
        chance = jnp.exp(ratios - self.terms(ratios, moves))
        return _bernoulli_moments(jnp.where(moves.valid, chance, 0))


@dataclass(frozen=True)
class MixedConditionalLoss(ConditionalLoss):
    """The same with continuous sites, whose log q is a parabola through their first two moves."""

    space: Mixed

    def _parabolas(self, ratios: jax.Array) -> tuple[np.ndarray, jax.Array, jax.Array]:
        """The continuous sites, and their slopes and precisions with a move as the unit."""
        sites = np.array(self.space.continuous)
        up, down = ratios[:2, sites]
        return sites, (up - down) / 2, -(up + down)

    def terms(self, ratios: jax.Array, moves: Moves) -> jax.Array:
        sites, slope, precision = self._parabolas(ratios)
        constant = np.log(np.sqrt(2 * np.pi) * self.space.steps[sites, None]).astype(ratios.dtype)
        normal = (slope**2 / precision - jnp.log(precision)) / 2 + constant
        return super().terms(ratios, moves).at[sites].set(normal)

    def score_moments(self, ratios: jax.Array, moves: Moves) -> tuple[jax.Array, jax.Array]:
        sites, _, precision = self._parabolas(ratios)
        second, fourth = ConditionalLoss().score_moments(ratios, moves)
        # The two moves share the moments of a normal residual.
        return second.at[:2, sites].set(0.5 / precision), fourth.at[:2, sites].set(
            1.5 / precision**2
        )


@dataclass(frozen=True)
class CountConditionalLoss(Loss):
    """The same on counts, which cannot be listed. The neighbours serve only as a rough guide."""

    conditional: ClassVar[bool] = True
    sums_counts: ClassVar[bool] = True

    def moves(self, space: Space, y: AnyArray, width: int) -> Moves:
        return space.neighbours(y)

    def score_moments(self, ratios: jax.Array, moves: Moves) -> tuple[jax.Array, jax.Array]:
        return LogisticLoss().score_moments(ratios, moves)


def _bernoulli_moments(chance: jax.Array) -> tuple[jax.Array, jax.Array]:
    variance = chance * (1 - chance)
    return variance, variance * (1 - 3 * variance)
