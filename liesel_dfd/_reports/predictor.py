"""The posterior draws of predictions for some rows, and their labels."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Literal

import jax
import numpy as np
import pandas as pd

from .._core.conditionals import Conditionals
from .._core.given_answers import GivenAnswers
from .._data.answers import are_numbers
from .._data.columns import preview
from .._jax.arrays import as_key, distinct
from .._jax.memory import require_memory
from .._jax.precision import widened
from .._jax.progress import progress
from .._model.labels import entry_labels, site_labels
from .._model.nodes import LossNode
from .draws import check_sizes
from .new_rows import NewRows, answers_matter, column_names, levels_of, usual_row

type Quantity = Literal["distribution", "mean"]

FEWER = 'Pass fewer rows or `sites`, or ask for quantity="mean".'

# What stands in the place of levels for a continuous site.
_NORMAL = ("mean", "sd")


class Predictor:
    """The draws of what `predict` summarises. Each row has the same `entries`."""

    def __init__(
        self,
        node: LossNode,
        samples: Any,
        newdata: Any = None,
        quantity: Quantity | None = None,
        sites: str | Iterable[str] | None = None,
        draws: int = 400,
        seed: Any = 0,
        completions: int | None = None,
    ) -> None:
        check_sizes(draws=draws, completions=completions)
        if quantity not in (None, "distribution", "mean"):
            raise ValueError(f'`quantity` must be "distribution" or "mean", but got {quantity!r}.')
        new = NewRows.fitted(node) if newdata is None else newdata
        self.new = new = new if isinstance(new, NewRows) else NewRows.read(node, new)
        self.node, self.completions, space = node, completions, node.energy.space
        group_key, self.key = jax.random.split(as_key(seed))
        self.varying = new.varying(samples, draws, group_key, repeat=False)
        self.y, layout = new.template(self.varying)
        self.layout = layout._replace(unit_steps=False)
        active = np.broadcast_to(np.ravel(node.energy.active(self.layout)), self.layout.sites)
        self.gaps = np.broadcast_to(active, self.y.shape) if new.gaps is None else new.gaps
        if new.y is None and not space.keeps_total:
            self.y = np.broadcast_to(usual_row(node), self.y.shape)
        self.sites = np.flatnonzero(active) if sites is None else self._named(sites, active)
        self.real = np.isin(self.sites, space.continuous)
        counted = space.endless or space.keeps_total
        self.of_mean = quantity == "mean" or (quantity is None and counted)
        self.conditionals, self.entries = self._means() if self.of_mean else self._distributions()

    def names(self, shown: bool) -> np.ndarray:
        """A `shown` name says which of two levels is counted, where that is not evident."""
        if len(self.layout.site_shape) > 1:
            return np.array(entry_labels(self.layout.site_shape, None), object)
        return np.array(site_labels(self.node).names if shown else column_names(self.node), object)

    def _named(self, sites: Any, active: np.ndarray) -> np.ndarray:
        names = [sites] if isinstance(sites, str | int) else list(sites)
        place = {self.names(shown)[g]: g for shown in (True, False) for g in np.flatnonzero(active)}
        if not names or not all(str(name) in place for name in names):
            raise ValueError(f"`sites` must name some of {preview(place)}, but got {names!r}.")
        return np.array(list(dict.fromkeys(place[str(name)] for name in names)))

    def sizes(self) -> np.ndarray:
        """How many values each site is shown with."""
        space = self.node.energy.space
        if space.keeps_total:
            most = np.minimum(self.y.sum(1).max(), space.highest or np.inf)
        elif space.endless:
            # One more, which stands for all larger counts.
            most = max(int(self.y.max()), int(self.node.observations.codes.max())) + 1
        else:
            most = np.asarray(space.highest)
        sizes = np.broadcast_to(most, self.layout.sites).astype(int)[self.sites] + 1
        return np.where(self.real, len(_NORMAL), sizes)

    def _distributions(self) -> tuple[Conditionals, pd.DataFrame]:
        sizes, every = self.sizes(), levels_of(self.node)
        require_memory(150.0 * len(self.y) * sizes.sum(), "A table of distributions", FEWER)
        every = [_NORMAL if g in self.sites[self.real] else own for g, own in enumerate(every)]
        labels = [list(every[g] or range(size)) for g, size in zip(self.sites, sizes, strict=True)]
        if self.node.energy.space.endless:
            labels = [[*range(sizes[0] - 1), f"{sizes[0] - 1}+"]] * len(labels)
        place, code = np.nonzero(np.arange(sizes.max()) < sizes[:, None])
        level = pd.Series([label for own in labels for label in own], dtype=object)
        if {bool, int} <= set(map(type, level)):
            # An index cannot tell True from 1.
            level = level.map(lambda label: int(label) if isinstance(label, bool) else label)
        entries = {"site": self.names(False)[self.sites][place], "level": level}
        conditionals = Conditionals(self.node.energy, self.layout, self.sites, int(sizes.max()))
        return conditionals, pd.DataFrame(entries | {"place": place, "code": code})

    def _means(self) -> tuple[Conditionals, pd.DataFrame]:
        energy, names, scores = self.node.energy, self.names(True)[self.sites], None
        if not (energy.space.endless or energy.space.keeps_total):
            if self.unordered().any():
                raise ValueError(
                    f"The levels of {preview(names[self.unordered()])} have no order, and so no "
                    'mean. Ask for quantity="distribution", or name other `sites`.'
                )
            scores = self.scores()
        entries = pd.DataFrame({"site": names, "place": range(len(names)), "code": 0})
        return Conditionals(energy, self.layout, self.sites, 0, scores), entries

    def scores(self) -> np.ndarray:
        """The number that each code stands for, (codes, sites). Words count from 0."""
        every, size = levels_of(self.node), self.sizes().max()
        # A pair in falling order is shown by the name of its second level, as words are.
        own = [v if (v := every[g]) and are_numbers(v) and v[0] < v[1] else () for g in self.sites]
        return np.stack([np.resize(v, size) if v else range(size) for v in own], 1)

    def scored(self, codes: np.ndarray) -> np.ndarray:
        """Codes (rows, sites) on the scale of their means. NaN stays."""
        stays = np.isnan(codes) | self.real
        found = self.scores()[np.where(stays, 0, codes).astype(int), np.arange(len(self.sites))]
        return np.where(stays, codes, found)

    def unordered(self) -> np.ndarray:
        """Which sites have no mean."""
        unordered = self.node.energy.space.unordered_sites(self.layout.sites)
        return unordered[self.sites] & (self.sizes() > 2)

    def summarised(
        self, summarise: Callable[..., dict[str, np.ndarray]], rows: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Arrays that run over rows, from a function of a few rows' draws and Monte Carlo errors.

        Those have the shapes (rows, entries, draws) and (rows, entries).
        """
        energy, y, gaps = self.node.energy, self.y, self.gaps
        rows = np.arange(len(y)) if rows is None else rows
        # Rows that are alike are calculated once.
        kinds = rows if self.layout.per_row else distinct(np.hstack([y, gaps])[rows])[1]
        _, first, position = np.unique(kinds, return_index=True, return_inverse=True)
        if energy.space.keeps_total:
            gaps = np.ones_like(gaps)
        elif not answers_matter(self.node):
            gaps = np.zeros_like(gaps)
        # Sums over counts compare values of log q, which may be too large for single precision.
        wide = gaps.any() and (energy.space.endless or energy.space.keeps_total)
        count = max(map(len, self.varying.values()), default=1)

        def inputs(draw: Any) -> Any:
            return widened(self.new.inputs(draw))

        tops = (
            2 * self.node.observations.codes.max(0).astype(int) + 20
            if energy.space.endless
            else None
        )
        given = GivenAnswers(
            self.conditionals, y.astype(float), gaps, inputs, self.varying, count, tops
        )
        kept = self.entries["place"] * max(self.conditionals.levels, 1) + self.entries["code"]
        done, parts = [], []
        with (
            progress("Predicting", len(first), "rows") as step,
            jax.enable_x64() if wide else nullcontext(),
        ):
            for own, values, error in given.blocks(self.key, rows[first], self.completions):
                done.append(own)
                values = values.reshape(len(own), -1, count).take(kept, 1)
                error = error.reshape(len(own), -1).take(kept, 1)
                parts.append(summarise(*self._in_units(values, error)))
                step.advance(len(own))
        order = pd.Index(np.concatenate(done)).get_indexer(rows[first])[position]
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    def _in_units(self, values: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the moments of continuous sites' z-scores to their own means and sds."""
        if not self.real.any():
            return values, error
        space: Any = self.node.energy.space
        values, error = values.astype(float), error.copy()
        for place in np.flatnonzero(self.real):
            centre, scale = space.centres[self.sites[place]], space.scales[self.sites[place]]
            first, *seconds = np.flatnonzero(self.entries["place"] == place)
            for second in seconds:
                sd = np.sqrt(np.maximum(values[:, second] - values[:, first] ** 2, 1e-12))
                values[:, second] = scale * sd
                error[:, second] *= scale / (2 * sd.mean(-1))
            values[:, first] = centre + scale * values[:, first]
            error[:, first] *= scale
        return values, error

    def draws(self) -> np.ndarray:
        """Shape (rows, entries, draws)."""
        return self.summarised(lambda values, _: {"draws": values})["draws"]

    def observed(self) -> np.ndarray:
        """Each row's own value of each entry, shape (rows, entries)."""
        codes, place = np.where(self.gaps, np.nan, self.y)[:, self.sites], self.entries["place"]
        if self.of_mean:
            return codes if self.conditionals.scores is None else self.scored(codes)
        codes, real, code = codes[:, place], self.real[place], self.entries["code"].to_numpy()
        own = np.where(real, np.where(code == 0, codes, np.nan), codes == code)
        return np.where(np.isnan(codes), np.nan, own)

    def index(self) -> pd.MultiIndex:
        labels = pd.RangeIndex(len(self.y)) if self.new.index is None else self.new.index
        parts = {"row": labels.to_flat_index()} | dict(self.entries.iloc[:, :-2].items())
        codes, levels = zip(*map(pd.factorize, parts.values()), strict=True)
        rest = [np.tile(own, len(labels)) for own in codes[1:]]
        return pd.MultiIndex(
            levels, [np.repeat(codes[0], len(self.entries)), *rest], names=[*parts]
        )
