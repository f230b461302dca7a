"""The scaling in which NUTS runs: it starts from the curvature and learns from draws.

The estimator is that of nutpie: the matrix that makes draws and gradients look alike, which is
exact for a normal posterior. BlackJAX has it too, but users would notice: it takes 2 s to compile,
as long as a whole small fit, and as it forgets the curvature, warm-up on 465 parameters took 1.8
times the gradients. This one shrinks towards the scaling so far, and runs in NumPy.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from .._estimation.matrices import eigen, equilibrate
from .._jax.arrays import AnyArray, times

# With more parameters than this, only `_LOW_RANK` directions get a scale of their own.
_FULL_RANK = 1000
_LOW_RANK = 200
# What the scaling so far is worth, in draws, at the least.
_PRIOR_DRAWS = 5
_SPOILT = 1.02


class Metric(NamedTuple):
    """The covariance S (I + axes diag(lengths² - 1) axes') S, with S = diag(scale)."""

    scale: AnyArray
    axes: AnyArray
    """Orthonormal columns."""
    lengths: AnyArray

    def _along_axes(self, vector: AnyArray) -> AnyArray:
        # On a CPU, XLA runs this form six times as fast as vector @ axes.
        return (vector[:, None] * self.axes).sum(0)

    def stretch(self, z: AnyArray) -> AnyArray:
        """A square root of the covariance, times z."""
        if len(self.lengths) == len(z):
            return self.scale * times(self.axes, self.lengths * z)
        return self.scale * (z + times(self.axes, (self.lengths - 1) * self._along_axes(z)))

    def pull_back(self, slope: AnyArray) -> AnyArray:
        """The transpose of `stretch`, which gives a gradient with respect to z."""
        slope = self.scale * slope
        if len(self.lengths) == len(slope):
            return self.lengths * self._along_axes(slope)
        return slope + times(self.axes, (self.lengths - 1) * self._along_axes(slope))


def _most_uneven(scale: np.ndarray, axes: np.ndarray, lengths: np.ndarray, rank: int) -> Metric:
    kept = np.argsort(-np.abs(np.log(lengths)))[:rank]
    return Metric(scale, axes[:, kept], lengths[kept])


def from_curvature(curvature: np.ndarray, diagonal: bool = False) -> Metric:
    """The scaling of a normal distribution with this precision matrix or diagonal."""
    size = len(curvature)
    rank = 0 if diagonal else size if size <= _FULL_RANK else _LOW_RANK
    if curvature.ndim == 1 or diagonal:
        root = np.sqrt(curvature) if curvature.ndim == 1 else equilibrate(curvature)[0]
        return Metric(1 / root, np.eye(size, rank), np.ones(rank))
    root, unit = equilibrate(curvature)
    values, axes = eigen(unit)
    values = np.where(np.abs(values) > 1e-7, np.abs(values), 1)
    middle = 1.0 if len(root) <= _FULL_RANK else np.median(values)
    return _most_uneven(1 / root / np.sqrt(middle), axes, np.sqrt(middle / values), rank)


def _whitened(metric: Metric, draws: np.ndarray, slopes: np.ndarray) -> list[np.ndarray]:
    """Their summed squares are least for the best scaling."""
    z, g = draws / metric.scale, slopes * metric.scale
    z += (z @ metric.axes * (1 / metric.lengths - 1)) @ metric.axes.T
    g += (g @ metric.axes * (metric.lengths - 1)) @ metric.axes.T
    return [z, g]


def learn(metric: Metric, draws: np.ndarray, slopes: np.ndarray) -> Metric:
    """A better scaling, from draws and the log-density's gradients at them."""
    size, rank = metric.axes.shape
    draws, slopes = draws - draws.mean(0), slopes - slopes.mean(0)
    if not (np.isfinite(slopes).all() and draws.any(0).all()):
        return metric

    # First each parameter's own scale, against what the scaling so far expects.
    loadings = metric.axes**2
    spread = np.sum((draws / metric.scale) ** 2, 0) / (1 + loadings @ (metric.lengths**2 - 1))
    steepness = np.sum((slopes * metric.scale) ** 2, 0) / (1 + loadings @ (metric.lengths**-2 - 1))
    ratio = (spread + _PRIOR_DRAWS) / (steepness + _PRIOR_DRAWS)
    rescaled = metric._replace(scale=metric.scale * ratio**0.25)
    if rank == 0:
        return rescaled
    # Where parameters nearly cancel, the noise in their own scales would spoil a good scaling.
    before, after = (np.sum(np.square(_whitened(m, draws, slopes))) for m in (metric, rescaled))
    metric = rescaled if after < _SPOILT * before else metric

    # Then the rest, within the directions that the draws and the old axes span.
    z, g = _whitened(metric, draws, slopes)
    span = metric.axes
    if rank < size:
        span = linalg.qr(np.hstack([span, z.T, g.T]), mode="economic")[0]
    z, g, old = z @ span, g @ span, metric.axes.T @ span
    prior = max(_PRIOR_DRAWS, size) * np.eye(span.shape[1])
    # The geometric mean of the draws' covariance and the inverse of the gradients'.
    values, vectors = linalg.eigh(z.T @ z + prior, g.T @ g + prior, type=2)
    update = (vectors * np.sqrt(values)) @ vectors.T
    so_far = np.eye(span.shape[1]) + (old.T * (metric.lengths - 1)) @ old
    variances, rotation = linalg.eigh(so_far @ update @ so_far, driver="evd")
    lengths = np.sqrt(np.maximum(variances, 1e-12))
    return _most_uneven(metric.scale, span @ rotation, lengths, rank)
