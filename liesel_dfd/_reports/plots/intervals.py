"""`plot_intervals` and `plot_temperatures`."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import liesel.model as lsl
import numpy as np
import pandas as pd

from ..draws import takes_fit
from ..posterior import Posterior
from ..posterior_statistics import excludes_zero
from ..summaries import entry_table
from . import style
from .style import BLUE, GREY, Axes


def _clearest(table: pd.DataFrame, top: int) -> np.ndarray:
    """The positions of the `top` rows whose means lie most sds from zero, in their own order."""
    if not isinstance(top, int | np.integer) or top < 1:
        raise ValueError(f"`top` must be a positive whole number, but got {top!r}.")
    distance = (table["mean"].abs() / table["sd"]).fillna(0).to_numpy()
    return np.sort(np.argsort(-distance, kind="stable")[:top])


def _names(table: pd.DataFrame) -> list[str]:
    several = table.index.get_level_values("variable").nunique() > 1
    return [f"{k}: {label}" if several and label else label or k for k, label in table.index]


def _note_omitted(ax: Axes, shown: int, total: int) -> None:
    if shown < total:
        ax.set_title(f"The {shown} of {total:,} furthest from 0, in sds")


@takes_fit
def plot_intervals(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    variables: str | Iterable[str] | None = None,
    level: float = 0.95,
    top: int = 60,
    ax: Axes | None = None,
) -> Axes:
    """Posterior means and intervals. A mean is filled in if its interval excludes zero.

    Parameters
    ----------
    target, results, variables, level
        As in `summary`.
    top
        The most entries to show. Those furthest from zero, in posterior sds, are kept.
    ax
        By default, those of a new figure.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Ising(), pd.DataFrame({"a": [1, 0], "b": [0, 1]}))])
    >>> ax = dfd.plot_intervals(model, {"field": np.random.default_rng(0).normal(size=(2, 99, 2))})
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['a', 'b']
    """
    whole = entry_table(Posterior(target, results), variables, level, diagnose=False)
    table = whole.iloc[_clearest(whole, top)]
    ax, rows = style.axes(ax, 6.5, max(2.2, 1 + 0.18 * len(table))), np.arange(len(table))
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.hlines(rows, table["lower"], table["upper"], color=BLUE, linewidth=2)
    fill = [BLUE if clear else ax.get_facecolor() for clear in excludes_zero(table)]
    ax.scatter(table["mean"], rows, s=28, facecolors=fill, edgecolors=BLUE, zorder=3)
    style.label_rows(ax, _names(table))
    ax.grid(axis="y", color=GREY, alpha=0.2, linewidth=0.5)
    ax.set_axisbelow(True)
    names = table.index.unique("variable")
    what = f"{names[0]}: posterior" if len(names) == 1 else "Posterior"
    key = "" if all(excludes_zero(table)) else " (hollow if it holds 0)"
    ax.set_xlabel(f"{what} mean and {style.percent(level)} interval{key}", **style.AS_TYPED)
    _note_omitted(ax, len(table), len(whole))
    return ax


def plot_temperatures(
    target: lsl.Var | lsl.Model,
    results: Mapping[float, Any],
    *,
    variables: str | Iterable[str] | None = None,
    level: float = 0.95,
    top: int = 7,
    ax: Axes | None = None,
) -> Axes:
    """Posterior means and intervals against the temperature.

    Parameters
    ----------
    target, variables, level, ax
        As in `plot_intervals`.
    results
        The results of one run for each temperature.
    top
        The most entries to show: those furthest from zero at the highest temperature.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.CMP(), [0, 3, 1])])
    >>> noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> sweep = {t: {"log_rate": 1 + noise / np.sqrt(t)} for t in (0.1, 1, 10)}
    >>> dfd.plot_temperatures(model, sweep).get_xscale()
    'log'
    """
    keys: list[Any] = list(results) if isinstance(results, Mapping) else []
    if not keys or not all(isinstance(key, Real) and 0 < float(key) < np.inf for key in keys):
        raise ValueError(
            "`results` must map positive temperatures to results, such as {0.1: cold, 1.0: warm}; "
            f"got {keys or type(results).__name__}."
        )
    temperatures = sorted(keys)
    if variables is not None and not isinstance(variables, str):
        variables = list(variables)
    posteriors = [Posterior(target, results[t]) for t in temperatures]
    tables = [entry_table(one, variables, level, diagnose=False) for one in posteriors]
    if not all(table.index.equals(tables[0].index) for table in tables):
        raise ValueError("The runs hold different variables. Name shared ones in `variables`.")
    rows = _clearest(tables[-1], top)
    ax, handles = style.axes(ax, 7.5, 4.5), []
    # Entries are set slightly apart, so that their intervals do not cover each other.
    gap = np.diff(np.log(temperatures)).min(initial=1.0)
    for i, row in enumerate(rows):
        x = np.multiply(temperatures, np.exp(0.3 * gap * (i - (len(rows) - 1) / 2) / len(rows)))
        mean, lower, upper = np.transpose([t[["mean", "lower", "upper"]].iloc[row] for t in tables])
        colour, marker = style.SERIES[i % len(style.SERIES)], style.MARKERS[i % len(style.MARKERS)]
        ax.vlines(x, lower, upper, color=colour, linewidth=1.5)
        handles += ax.plot(x, mean, color=colour, marker=marker, markersize=5, linewidth=0.8)
    ax.set(xscale="log", xlabel="Temperature")
    ax.set_ylabel(f"Posterior mean and {style.percent(level)} interval")
    ax.set_xticks(temperatures, [f"{t:.3g}" for t in temperatures])
    ax.set_xticks([], minor=True)
    style.legend(ax, handles, [_names(tables[0])[row] for row in rows])
    _note_omitted(ax, len(rows), len(tables[0]))
    return ax
