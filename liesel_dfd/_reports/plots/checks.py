"""`plot_check`."""

from typing import Any

import numpy as np
import pandas as pd

from ..checks import PredictiveCheck
from ..draws import warn_of
from . import style
from .style import AS_TYPED, BLUE, GREY, ORANGE, Axes

_MOST_ROWS = 60


def plot_check(
    check: PredictiveCheck, statistic: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """One statistic of a predictive check: the data against the replicates.

    Histograms are drawn as hanging rootograms: observed bars hang from the expected curve, and
    end near zero where the model fits. Other statistics show each entry's predictive interval,
    or for more than 60 entries, observed against expected values.

    Parameters
    ----------
    check
        The result of `predictive_check`.
    statistic
        Its name. By default, the one with the smallest p-value.
    ax
        By default, those of a new figure.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.CMP(), [0] * 50 + [6] * 50)])
    >>> poisson = {"log_rate": np.full((1, 1), np.log(3)), "dispersion": np.ones((1, 1))}
    >>> dfd.plot_check(dfd.predictive_check(model, poisson, seed=1), "counts").get_title()
    'counts: misfit (p = 0.005)'
    """
    if not isinstance(check, PredictiveCheck):
        raise TypeError(
            f"Expected the result of dfd.predictive_check, but got {type(check).__name__}."
        )
    warn_of(check.doubt)
    name = str(check.verdicts["p_value"].idxmin()) if statistic is None else statistic
    if name not in check.observed:
        raise ValueError(f"The check has the statistics {list(check.observed)}, but got {name!r}.")
    table, interval = check.table.loc[name], f"{style.percent(check.level)} predictive interval"
    by_row = name not in check.histograms and 1 < len(table) <= _MOST_ROWS
    ax = style.axes(ax, 8, max(2.5, 1 + 0.18 * len(table)) if by_row else 4.5)
    if name in check.histograms:
        parts = _rootogram(ax, table, interval)
        ax.set_xlabel(name.capitalize())
    elif len(table) == 1:
        parts = _distribution(ax, check.replicated[name][:, 0], check.observed[name][0])
        ax.set_xlabel(name, **AS_TYPED)
    elif by_row:
        parts = _rows(ax, table, interval)
        ax.set_xlabel(name, **AS_TYPED)
    else:
        parts = _scatter(ax, table, interval)
    style.legend(ax, list(parts.values()), list(parts))
    passed, p_value = check.verdicts.loc[name, ["passed", "p_value"]]
    outcome = "no misfit found" if passed else "misfit"
    ax.set_title(f"{name}: {outcome} (p = {p_value:.2g})", **AS_TYPED)
    return ax


def _rootogram(ax: Axes, table: pd.DataFrame, interval: str) -> dict:
    root, x = np.sqrt(table[["observed", "mean", "lower", "upper"]]), np.arange(len(table))
    top, ax.use_sticky_edges = root["mean"], False
    bars = ax.bar(x, root["observed"], bottom=top - root["observed"], color=BLUE, alpha=0.7)
    ends = ax.vlines(x, top - root["upper"], top - root["lower"], color=style.ink(ax), linewidth=1)
    (curve,) = ax.plot(x, top, color=ORANGE, marker="o", markersize=4)
    ax.axhline(0, color=GREY, linewidth=0.8)
    fitting = max(2, int(style.size_in_points(ax)[0] / (11 * max(map(len, table.index)) + 8)))
    every = -(-len(x) // fitting)
    ax.set_xticks(x[::every], list(table.index[::every]))
    ax.set_ylabel("Square root of frequency")
    return {"Expected": curve, "Observed": bars, f"{interval}\nof the bar's lower end": ends}


def _distribution(ax: Axes, replicated: np.ndarray, observed: float) -> dict:
    values, counts = np.unique(replicated, return_counts=True)
    if len(values) <= 25:
        gap = np.diff(values).min() if len(values) > 1 else 0.1 * abs(values[0] - observed) or 1
        bars: Any = ax.bar(values, counts, 0.8 * gap, color=BLUE, edgecolor=BLUE)
    else:
        bars = ax.hist(replicated, 20, color=BLUE)[2]
    line = ax.axvline(observed, color=style.ink(ax), linewidth=2)
    ax.set_xmargin(2 if np.all(values == observed) else 0.05)
    ax.set_ylabel("Replicates")
    return {"Replicated": bars, "Observed": line}


def _observed(ax: Axes, table: pd.DataFrame, x: Any, y: Any, size: float) -> dict:
    """Points for the observed values, with crosses for those outside their intervals."""
    inside = table["observed"].between(table["lower"], table["upper"]).to_numpy()
    x, y, parts = np.asarray(x), np.asarray(y), {}
    for name, which, marker, colour in (
        ("Observed, inside", inside, "o", style.ink(ax)),
        ("Observed, outside", ~inside, "X", ORANGE),
    ):
        if which.any():
            area = size * (2 if marker == "X" else 1)
            parts[name] = ax.scatter(
                x[which], y[which], s=area, marker=marker, color=colour, linewidths=0, zorder=3
            )
    return parts


def _rows(ax: Axes, table: pd.DataFrame, interval: str) -> dict:
    rows = np.arange(len(table))
    lines = ax.hlines(rows, table["lower"], table["upper"], color=BLUE, alpha=0.75, linewidth=5)
    style.label_rows(ax, list(table.index))
    ax.grid(axis="y", color=GREY, alpha=0.2, linewidth=0.5)
    ax.set_axisbelow(True)
    return {interval: lines, **_observed(ax, table, table["observed"], rows, 24)}


def _scatter(ax: Axes, table: pd.DataFrame, interval: str) -> dict:
    x = table["mean"]
    lines = ax.vlines(x, table["lower"], table["upper"], color=BLUE, alpha=0.35, linewidth=1)
    ax.axline((x.mean(), x.mean()), slope=1, color=GREY, linewidth=0.8)
    ax.set(xlabel="Mean of the replicates", ylabel="Observed")
    size = float(np.clip(400 / np.sqrt(len(table)), 3, 16))
    return {interval: lines, **_observed(ax, table, x, table["observed"], size)}
