"""Where the sites of a network lie in its figures."""

import numpy as np
from scipy import optimize
from scipy.spatial.distance import pdist, squareform

# A pull between all sites that grows with distance, and so keeps loose parts in the picture.
_GRAVITY = 0.18
# The share of the picture that discs around the sites would cover, if the closest ones touched.
_PACKING = 0.32


def force_directed(weights: np.ndarray, seed: int) -> np.ndarray:
    """Points in the square from -1 to 1, close together where a symmetric matrix is large.

    They minimise the LinLog energy of Noack (2007): the sum over pairs of |weight| x distance -
    log(distance). It parts clusters that the springs of Fruchterman and Reingold run together.
    The best of several starts is then eased apart, to leave room for each site's disc.
    """
    count, sizes = len(weights), squareform(np.abs(weights), checks=False)
    pulls = count**1.5 * sizes / (2 * sizes.sum() or 1)
    # The starts go to the sites by rank, so that the order of the columns does not matter.
    rank = np.argsort(np.argsort(squareform(pulls).sum(1), kind="stable"))
    tries = int(np.clip(min(count + 5, 1200 // count), 4, 32))
    starts = np.random.default_rng(seed).normal(0, count**0.5, (tries, count, 2))[:, rank]
    points = min((_relax(start, pulls, 0.0) for start in starts), key=lambda end: end[0])[1]
    diameter = 2 * np.sqrt(2 * points.var(0).sum())
    return into_square(_upright(_relax(points, pulls, diameter * np.sqrt(_PACKING / count))[1]))


def _relax(start: np.ndarray, pulls: np.ndarray, gap: float) -> tuple[float, np.ndarray]:
    """The energy and the points at a minimum. Sites resist coming closer than `gap`."""
    gravity, stiffness = _GRAVITY / len(start), 20 * len(start) / gap**2 if gap else 0.0

    def energy(flat: np.ndarray) -> tuple[float, np.ndarray]:
        points = flat.reshape(-1, 2)
        distance = pdist(points) + 1e-9
        overlap = np.maximum(gap - distance, 0)
        springs = (gravity * distance**2 + stiffness * overlap**2) / 2
        slope = pulls - 1 / distance + gravity * distance - stiffness * overlap
        force = squareform(slope / distance)
        gradient = force.sum(1)[:, None] * points - force @ points
        return np.sum(pulls * distance - np.log(distance) + springs), gradient.ravel()

    end = optimize.minimize(
        energy, start.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": 300}
    )
    return end.fun, end.x.reshape(-1, 2)


def _upright(points: np.ndarray) -> np.ndarray:
    """Turned to be wider than high, and mirrored to have the first sites at the top left."""
    points = points - points.mean(0)
    points = points @ np.linalg.svd(points, full_matrices=False)[2].T
    return points * np.where(np.arange(len(points)) @ points * [1, -1] < 0, -1, 1)


def on_circle(order: np.ndarray) -> np.ndarray:
    """The sites in this order, clockwise from the top."""
    angles = 2 * np.pi * np.argsort(order) / len(order)
    return np.stack([np.sin(angles), np.cos(angles)], axis=1)


def into_square(points: np.ndarray) -> np.ndarray:
    """Moved and scaled to fill the square from -1 to 1 in one direction."""
    points = points - (points.min(0) + points.max(0)) / 2
    return points / (np.abs(points).max() or 1)
