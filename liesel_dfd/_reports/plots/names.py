"""Names for the discs of a network, placed so that none covers another. Lengths are in points."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

_SMALLEST_FONT = 6.0
_LETTERS_IN_A_LINE = 16
# Names shrink to cover no more than this share of the picture.
_COVER = 0.12
# Gaps between a disc and its name, in lines of text. A name past the first gets a leader line.
_GAPS = np.array([0.15, 1.0, 2.0, 3.2])
_ANGLES = 2 * np.pi * np.arange(24) / 24
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_ATTEMPTS = 6


class Names(NamedTuple):
    """Texts of one font size, with their centres, and lines from discs to the far ones."""

    texts: Sequence[str]
    size: float
    centres: np.ndarray
    beside: bool = False
    leaders: Sequence[np.ndarray] = ()


def extents(texts: Sequence[str]) -> np.ndarray:
    """The width and height of each text at a font size of 1."""
    font = FontProperties(size=100)

    def width(line: str) -> float:
        return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] / 100

    lines = [text.split("\n") for text in texts]
    return np.array([(max(map(width, some)), 1.2 * len(some)) for some in lines])


def size_inside(texts: Sequence[str], radius: float) -> float:
    """The largest font size at which each text fits in a disc."""
    return float(1.75 * radius / np.hypot(*(extents(texts) - [0, 0.5]).T).max())


def fit_inside(texts: Sequence[str], radius: float, size: float) -> bool:
    return size_inside(texts, radius) >= min(size, _SMALLEST_FONT)


def wrapped(texts: Sequence[str]) -> list[str]:
    return [
        textwrap.fill(text, _LETTERS_IN_A_LINE, break_long_words=False)
        if len(text) > _LETTERS_IN_A_LINE + 4
        else text
        for text in texts
    ]


def beside(
    texts: Sequence[str],
    points: np.ndarray,
    radius: float,
    frame: np.ndarray,
    ink: np.ndarray,
    size: float,
) -> Names | None:
    """Names next to the discs, in the largest legible size at which all find room, if any.

    `frame` holds the lower left and upper right corners of the picture. `ink` has rows (x, y,
    amount) along the edges, which names cover as little as they can.
    """
    unit = extents(texts)
    size = min(
        size,
        max(_SMALLEST_FONT, np.sqrt(_COVER * np.ptp(frame, axis=0).prod() / unit.prod(1).sum())),
    )
    for trial in np.linspace(size, min(size, _SMALLEST_FONT), 5):
        halves = (1.05 * unit + [0.5, 0.4]) * trial / 2
        if placed := _place(halves, points, radius, frame, ink, trial):
            return Names(texts, float(trial), placed[0], True, placed[1])
    return None


def _place(
    halves: np.ndarray,
    points: np.ndarray,
    radius: float,
    frame: np.ndarray,
    ink: np.ndarray,
    size: float,
) -> tuple[np.ndarray, list[np.ndarray]] | None:
    """Give each box in turn its cheapest free place. One that finds none goes first next time."""
    directions = np.tile(_DIRECTIONS, (len(_GAPS), 1))
    gaps = _GAPS.repeat(len(_DIRECTIONS))
    tips = points[:, None] + (radius + size * gaps)[:, None] * directions
    places = tips + halves[:, None] * np.clip(3 * directions, -1, 1)
    rims = points[:, None] + radius * directions
    leaders = np.linspace(rims, tips, 6, axis=2)
    far, costs = gaps > _GAPS[0], np.empty(places.shape[:2])
    # No part of a name or its leader lies further than this from its site, along each axis.
    reach = radius + size * _GAPS[-1] + 2 * halves
    for site, (place, half) in enumerate(zip(places, halves, strict=True)):
        close = _within(points, points[site], reach[site] + radius + 2 * size)
        others = points[close & (np.arange(len(points)) != site)]
        clearance = _outside(others, place[:, None], half).min(1, initial=np.inf) - radius
        crossing = (_outside(others, leaders[site, :, :, None], 0) < radius).any((1, 2))
        inside = ((place - half >= frame[0]) & (place + half <= frame[1])).all(1)
        near = ink[_within(ink, points[site], reach[site])]
        covered = _within(near, place[:, None], half) @ near[:, 2]
        # A name that is about as close to another disc could be taken for its name.
        unclear = np.clip(1 - clearance / (1.5 * size), 0, 1)
        cost = gaps + 2 * unclear + covered / size**2 + 0.1 * np.abs(directions.prod(1))
        free = np.where(far, ~crossing & (clearance > 0.15 * size), clearance > 0.7 * size)
        costs[site] = np.where(inside & free, cost, np.inf)
        if np.isinf(costs[site]).all():
            return None
    order = list(np.argsort(np.isfinite(costs).sum(1), kind="stable"))
    for _ in range(_ATTEMPTS):
        left, choice, stuck = costs.copy(), np.zeros(len(points), int), []
        for site in order:
            best = choice[site] = left[site].argmin()
            if np.isinf(left[site, best]):
                stuck.append(site)
                continue
            centre, half = places[site, best], halves[site]
            rivals = np.flatnonzero(_within(points, points[site], reach + reach[site]))
            boxes = places[rivals], halves[rivals, None]
            taken = _within(centre, boxes[0], half + boxes[1])
            taken |= far & _within(leaders[rivals], centre, half).any(2)
            if far[best]:
                taken |= _within(leaders[site, best, :, None, None], *boxes).any(0)
            left[rivals] = np.where(taken, np.inf, left[rivals])
        if not stuck:
            lines = [leaders[site, best, [0, -1]] for site, best in enumerate(choice) if far[best]]
            return places[np.arange(len(points)), choice], lines
        order = list(dict.fromkeys([*stuck, *order]))
    return None


def _within(points: np.ndarray, centres: np.ndarray, halves: np.ndarray) -> np.ndarray:
    """Whether points lie in boxes."""
    x, y = (np.abs(points[..., axis] - centres[..., axis]) <= halves[..., axis] for axis in (0, 1))
    return x & y


def _outside(points: np.ndarray, centres: np.ndarray, halves: np.ndarray | float) -> np.ndarray:
    """The distances of points from boxes."""
    beyond = np.maximum(np.abs(points - centres) - halves, 0)
    return np.hypot(beyond[..., 0], beyond[..., 1])
