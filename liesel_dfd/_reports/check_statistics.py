"""The statistics of a predictive check, chosen to suit the space and the shape of the data.

Each is worked out for a stack of data sets, of shape (sets, rows, sites), and treats all sets
alike. That includes the choice of bins, so the observed set has no special place.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._core.energy import Layout
from .._core.mixed_space import Mixed
from .._core.spaces import Labels, Space
from .._model.labels import entry_labels, site_labels
from .._model.nodes import LossNode

_MOST_BINS = 40
_MOST_LEVELS = 20
_QUANTILES = 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98
# Past this many sites, pairs are taken within runs of columns, to keep their number the same.
_ALL_PAIRS_SITES = 300
_GRID_STEPS = {
    "horizontal": (0, 1),
    "vertical": (1, 0),
    "diagonal": (1, 1),
    "antidiagonal": (1, -1),
    "horizontal, 2 apart": (0, 2),
    "vertical, 2 apart": (2, 0),
}


class Statistic(NamedTuple):
    values: np.ndarray
    """Shape (sets, entries)."""
    labels: list[str]
    step: float = 0.0
    """A change too small to mean anything, such as that of one row."""
    histogram: bool = False


def kept_sites(node: LossNode) -> np.ndarray:
    """Which sites are not masked, in the shape of one observation."""
    shape = node.observations.site_shape
    active = np.ravel(node.energy.active(Layout(shape, frozenset(), True)))
    return np.broadcast_to(active, int(np.prod(shape))).reshape(shape)


def standard_statistics(node: LossNode, y: np.ndarray, shown: np.ndarray) -> dict[str, Statistic]:
    """They read only the cells that are `shown`, of shape (rows, sites)."""
    space, labels, kept = node.energy.space, site_labels(node), kept_sites(node)
    _, rows, sites = y.shape
    if isinstance(space, Mixed):
        return _of_mixed_columns(y, shown, labels, space)
    width = None if space.highest is None else int(np.max(space.highest)) + 1
    fixed_total, binary = space.keeps_total, width == 2
    unordered = not space.ordered and not binary
    by_level = unordered or (width is not None and width <= _MOST_LEVELS)
    periodic = node.energy.wraps_around()
    grid = kept.ndim == 2 and (periodic is not None or rows < 3 or sites > _ALL_PAIRS_SITES)
    found: dict[str, Statistic] = {}
    # On a grid, all cells are pooled into one column.
    columns = y[..., kept.ravel()].reshape(len(y), -1, 1) if grid else y
    cells = shown[:, kept.ravel()].reshape(-1, 1) if grid else shown
    names = Labels(("all cells",)) if grid else labels
    step, counts = 1 / columns.shape[1], np.maximum(cells.sum(0), 1)

    def means(values: np.ndarray) -> np.ndarray:
        return (values if cells.all() else values * cells).sum(-2) / counts

    if by_level and not binary:
        found["margins"] = _level_shares(columns, cells, names, space.highest)
    else:
        found["margins"] = Statistic(means(columns), list(names.names), step)
    if not by_level and columns.shape[1] > 1:
        spread = np.sqrt([means((one - means(one)) ** 2) for one in columns])
        found["spread"] = Statistic(spread, list(names.names), step)
        found["zeros"] = Statistic(means(columns == 0), list(names.names), step)
    if grid:
        images, kept = y.reshape(len(y), rows, *kept.shape), kept & shown.reshape(-1, *kept.shape)
        found["association"] = _agreement(images, kept, bool(periodic))
    elif sites > 1 and rows > 2:
        found["association"] = _association(y, shown, labels, space)
    if sites > 1 and not (grid or unordered or fixed_total):
        found["row totals"] = _histogram(y.sum(2, where=shown))
    if not by_level:
        found["counts"] = _histogram(columns[:, cells])
    return {name: statistic for name, statistic in found.items() if statistic.labels}


def _of_mixed_columns(
    y: np.ndarray, shown: np.ndarray, labels: Labels, space: Mixed
) -> dict[str, Statistic]:
    found = {}
    if not space.is_continuous.all():
        found["margins"] = _level_shares(y, shown, labels, space.highest)
    if real := [site for site in space.continuous if shown[:, site].any()]:
        values = [np.quantile(y[:, shown[:, site], site], _QUANTILES, axis=1) for site in real]
        names = [f"{labels.names[site]}, {q:.0%}" for site in real for q in _QUANTILES]
        found["quantiles"] = Statistic(np.concatenate(values).T, names)
    if y.shape[2] > 1 and y.shape[1] > 2:
        found["association"] = _association(y, shown, labels, space)
    return found


def _level_shares(y: np.ndarray, shown: np.ndarray, labels: Labels, highest: Any) -> Statistic:
    shares, names = [], []
    for site, top in enumerate(np.broadcast_to(highest, y.shape[2])):
        if not top:
            continue
        levels = labels.levels[site] if labels.levels else ()
        sets = y[:, shown[:, site], site].astype(int, copy=False)
        shares.append([np.bincount(one, minlength=top + 1) / max(len(one), 1) for one in sets])
        spelled = [levels[k] if k < len(levels) else f"level {k}" for k in range(top + 1)]
        names += [f"{labels.names[site]}, {level}" for level in spelled]
    return Statistic(np.concatenate(shares, axis=1), names, 1 / y.shape[1])


def _correlations(y: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """Pearson's, over the rows that show both columns, with 0 for a constant one."""
    if shown.all():
        centred = y - y.mean(0)
        products = centred.T @ centred
        squares = np.diag(products)[:, None]
    else:
        seen, values = shown.astype(float), (y - y[0]) * shown.astype(float)
        count, sums = np.maximum(seen.T @ seen, 1), values.T @ seen
        products = values.T @ values - sums * sums.T / count
        squares = np.maximum((values**2).T @ seen - sums**2 / count, 0)
    lengths = np.sqrt(squares * squares.T)
    return products / np.where(lengths > 0, lengths, np.inf)


def _associations(y: np.ndarray, shown: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Correlations; Cramér's V or the correlation ratio where a column has unordered `labels`."""
    if not labels.any():
        return _correlations(y, shown)
    counts = np.maximum(labels, 1)
    site, firsts = np.repeat(np.arange(len(counts)), counts), counts.cumsum() - counts
    unordered, shown = labels[site] > 0, shown[:, site]
    columns = np.where(unordered, y[:, site] == np.arange(len(site)) - firsts[site], y[:, site])
    r = _correlations(columns, shown)
    shares = unordered * np.sum(columns, 0, where=shown) / np.maximum(shown.sum(0), 1)
    squares = r**2 * np.outer(1 - shares, 1 - shares)
    squares = np.add.reduceat(np.add.reduceat(squares, firsts, 0), firsts, 1)
    free = np.maximum(np.bincount(site, shares > 0) - 1, 1)
    sizes = np.sqrt(squares / np.minimum.outer(free, free))
    return np.where(np.add.outer(labels, labels) > 0, sizes, r[np.ix_(firsts, firsts)])


def _association(y: np.ndarray, shown: np.ndarray, labels: Labels, space: Space) -> Statistic:
    unordered = space.unordered_sites(y.shape[2]) * (np.asarray(space.highest or 0) + 1)
    sites, values, names = y.shape[2], [], []
    run = max(2, _ALL_PAIRS_SITES**2 // sites)
    for start in range(0, sites, run):
        some = labels.names[start : start + run]
        upper = np.triu_indices(len(some), 1)
        part = slice(start, start + run)
        own = shown[:, part], unordered[part]
        values.append([_associations(one, *own)[upper] for one in y[..., part]])
        names += [f"{first}-{second}" for first, second in itertools.combinations(some, 2)]
    return Statistic(np.concatenate(values, axis=1), names, 1 / y.shape[1])


def _agreement(images: np.ndarray, kept: np.ndarray, periodic: bool) -> Statistic:
    """The share of pairs of cells that hold the same value, by their offset."""
    shares, (row, column) = {}, np.indices(kept.shape[1:])
    for name, (down, across) in _GRID_STEPS.items():
        both = kept & np.roll(kept, (down, across), (1, 2))
        if not periodic:
            both &= (row >= down) & (column >= across) & (column - across < kept.shape[2])
        if both.any():
            equal = (one == np.roll(one, (down, across), (1, 2)) for one in images)
            shares[name] = [one[both].mean() for one in equal]
    return Statistic(np.array(list(shares.values())).T, list(shares), 1 / images[0].size)


def _histogram(values: np.ndarray) -> Statistic:
    """Frequencies in bins of equal width, but for the two at the ends, which take the tails."""
    low, high = np.quantile(values, [0.002, 0.998], method="nearest").tolist()
    # Reach towards a set that lies apart from the rest, but not so far that the bins get coarse.
    each = np.quantile(values, [0.02, 0.98], axis=1, method="nearest")
    reach = high - low + 5
    low = int(np.clip(each.min(), low - reach, low))
    high = int(np.clip(each.max(), high, high + reach))
    width = (high - low) // _MOST_BINS + 1
    starts = range(low, high + 1, width)
    labels = [str(k) if width == 1 else f"{k}–{k + width - 1}" for k in starts]
    if values.min() < low:
        labels[0] = f"≤{low + width - 1}"
    if values.max() >= starts[-1] + width:
        labels[-1] = f"≥{starts[-1]}" if len(starts) > 1 else "all"
    bins = (np.clip((one - low) // width, 0, len(starts) - 1) for one in values)
    counts = [np.bincount(one, minlength=len(starts)) for one in bins]
    return Statistic(np.array(counts, float), labels, 1.0, histogram=True)


def own_statistic(name: str, function: Callable, y: np.ndarray, labels: Labels) -> Statistic:
    """A user's function, applied to each data set in the shape of the data."""
    given = [function(one.copy()) for one in y]
    given = [pd.Series(value) if isinstance(value, Mapping) else value for value in given]
    values, first = [np.asarray(value, float) for value in given], given[0]
    keys = {tuple(value.index) for value in given if isinstance(value, pd.Series)}
    shapes = {value.shape for value in values}
    if len(shapes) > 1 or len(keys) > 1 or not values[0].size:
        raise ValueError(
            f"The statistic {name!r} must give the same entries for every data set, but their "
            f"labels or shapes ({sorted(shapes)[:4]}) differ or are empty. Fix its bins beforehand."
        )
    flat = np.reshape(values, (len(y), -1))
    if bad := int(np.sum(~np.isfinite(flat).all(1))):
        raise ValueError(
            f"The statistic {name!r} is not finite for {bad} of {len(y)} data sets. Give it a "
            "value for such cases as a constant column, for example with np.nan_to_num."
        )
    if isinstance(first, pd.Series):
        return Statistic(flat, list(map(str, first.index)))
    return Statistic(flat, entry_labels(values[0].shape, [list(labels.names)] * values[0].ndim))
