"""`predictive_check`: does the fitted model reproduce the data?"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import jax
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._jax.arrays import as_key
from .._model.labels import site_labels
from .._model.nodes import loss_node_of
from .check_rows import by_weight, completed_codes, design_factors
from .check_statistics import Statistic, kept_sites, own_statistic, standard_statistics
from .draws import doubt_about, takes_fit
from .posterior import Posterior, tails
from .simulate import simulate

# Values closer than this, relative to their size, differ by rounding alone.
_TIE = 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck:
    """The result of `predictive_check`. Print it for the verdicts, or pass it to `plot_check`.

    Attributes
    ----------
    verdicts
        For each statistic: its number of ``entries``, the ``worst`` of them, a ``p_value`` that
        allows for all entries of all statistics, and whether it ``passed``.
    table
        For each entry: the ``observed`` value; the replicates' ``mean`` and interval (``lower``,
        ``upper``); and ``tail_probability``, the share of replicates above the observed value,
        with ties counted as half. These do not allow for the number of entries.
    observed
        By statistic, arrays of shape (entries,).
    replicated
        By statistic, arrays of shape (draws, entries).
    histograms
        The names of the statistics that are frequencies.
    level
        The probability of the intervals. A statistic fails at a p-value of ``1 - level``.
    doubt
        The verdict of a `Fit` that has not converged.
    """

    verdicts: pd.DataFrame
    table: pd.DataFrame
    observed: dict[str, np.ndarray]
    replicated: dict[str, np.ndarray]
    histograms: tuple[str, ...]
    level: float
    doubt: str = ""

    @property
    def passed(self) -> bool:
        """Whether no statistic shows misfit."""
        return bool(self.verdicts["passed"].all())

    def _headline(self) -> str:
        failed = self.verdicts.index[~self.verdicts["passed"]]
        outcome = "no misfit found" if self.passed else f"misfit in {', '.join(failed)}"
        draws = len(next(iter(self.replicated.values())))
        return f"Posterior predictive check, {draws} replicates: {outcome}"

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self.verdicts.round(3).to_string()}"

    def _repr_html_(self) -> str:
        # The classes keep notebooks from reading dollar signs in names as formulas.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self._headline())}</p>'
            f"{self.verdicts.round(3).to_html()}</div>"
        )


@takes_fit
def predictive_check(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    seed: Any,
    statistics: Mapping[str, Callable[[np.ndarray], Any]] | None = None,
    draws: int = 200,
    level: float = 0.95,
) -> PredictiveCheck:
    """Compare statistics of the data with those of data sets drawn from the fitted model.

    The statistics that suit the data are used:

    =============== ===========================================================================
    ``margins``     each site's mean, or its share of each level
    ``association`` each pair's correlation, or Cramér's V for labels with no order; on a
                    lattice, the share of nearby cells that agree
    ``row totals``  the histogram of the rows' sums, unless the columns are of mixed kinds
    ``quantiles``   of each continuous column, from 2% to 98%
    ``counts``      the histogram of counts, with each site's ``spread`` (sd) and ``zeros``
    =============== ===========================================================================

    A pass is weak evidence where the model has a parameter for each entry, as `Ising` has for
    margins and association. Row totals, and statistics of your own, then say more.

    Missing cells are left out of the replicates too, and a statistic fails only if it also fails
    on the completed data. Rows are repeated in proportion to their frequencies and weights. With
    clusters, the p-values allow for each statistic's design effect.

    Parameters
    ----------
    target, results
        As in `summary`. A model must have one loss node.
    seed
        A whole number or a PRNG key.
    statistics
        Further functions, by name. Each takes codes in the shape of the data, with 0 in masked
        cells and NaN in missing ones, and returns a number, an array, or labelled numbers as a
        dict or series.
    draws
        The number of replicated data sets.
    level
        The probability of the intervals. A true model fails the whole check with a probability
        of about ``1 - level`` or less.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.CMP(), [0] * 50 + [6] * 50)])
    >>> poisson = {"log_rate": np.full((1, 1), np.log(3)), "dispersion": np.ones((1, 1))}
    >>> check = dfd.predictive_check(model, poisson, seed=1, statistics={"largest": np.max})
    >>> check.verdicts.loc[["margins", "zeros"], "passed"].tolist()
    [True, False]
    """
    ends = tails(level)
    statistics = {} if statistics is None else statistics
    if not isinstance(statistics, Mapping) or not all(map(callable, statistics.values())):
        raise TypeError(
            f"`statistics` must hold functions by name, such as {{'largest': np.max}}; got "
            f"{statistics!r}."
        )
    fewest = int(np.ceil(1 / (1 - level) - _TIE)) - 1
    if not isinstance(draws, int | np.integer) or draws < fewest:
        raise ValueError(
            f"`draws` must be a whole number of at least {fewest}, or no statistic could fail at "
            f"level {level}; got {draws!r}."
        )
    node, posterior = loss_node_of(target), Posterior(target, results)
    posterior.require(node.energy_inputs.values(), "A predictive check")
    seen, rng = (
        node.observations,
        np.random.default_rng([*jax.random.key_data(as_key(seed)).tolist(), 1]),
    )
    chosen = by_weight(seen.rows)
    source = seen.rows.repeated()[chosen]
    everything = np.ones((len(source), seen.codes.shape[1]), bool)
    shown = everything if seen.gaps is None else ~seen.gaps[source]

    def own(y: np.ndarray, shown: np.ndarray) -> dict[str, Statistic]:
        y = y if shown.all() else np.where(shown, y, np.nan)
        y, labels = y.reshape(len(y), -1, *seen.site_shape), site_labels(node)
        return {str(k): own_statistic(k, function, y, labels) for k, function in statistics.items()}

    def measure(y: np.ndarray, shown: np.ndarray = everything) -> dict[str, Statistic]:
        return standard_statistics(node, y, shown) | own(y, shown)

    data = seen.codes[source].astype(float if seen.codes.dtype.kind == "f" else np.int32)
    # So that a faulty function fails before the long part.
    own(data[None], shown)
    y = simulate(target, posterior.draws, seed=seed, draws=draws).reshape(draws, -1, data.shape[1])
    y = np.concatenate([data[None], y[:, chosen]]) * kept_sites(node).ravel()
    found, factors = measure(y, shown), {}
    if (filled := completed_codes(node, rng)) is not None:
        y[0] = filled[source]
    if seen.rows.cluster is not None:
        factors = design_factors(measure, y[0], seen.rows.cluster[source], rng)
    verdicts = _verdicts(found, factors, level)
    if filled is not None:
        # Where gaps depend on the answers, the seen cells differ from replicates of a true model.
        again = _verdicts(measure(y), factors, level).reindex(verdicts.index)
        verdicts["p_value"] = np.fmax(verdicts["p_value"], again["p_value"])
        verdicts["passed"] |= again["passed"].eq(True)
    tables = {name: _entries(statistic, ends) for name, statistic in found.items()}
    return PredictiveCheck(
        verdicts,
        pd.concat(tables, names=["statistic", "label"]),
        {name: statistic.values[0] for name, statistic in found.items()},
        {name: statistic.values[1:] for name, statistic in found.items()},
        tuple(name for name, statistic in found.items() if statistic.histogram),
        level,
        doubt_about(results),
    )


def _entries(statistic: Statistic, ends: list[float]) -> pd.DataFrame:
    observed, replicated = statistic.values[0], statistic.values[1:]
    lower, upper = np.quantile(replicated, ends, axis=0)
    tied = np.isclose(replicated, observed, rtol=_TIE, atol=0)
    columns = {"observed": observed, "mean": replicated.mean(0), "lower": lower, "upper": upper}
    above = np.where(tied, 0.5, replicated > observed).mean(0)
    return pd.DataFrame(columns | {"tail_probability": above}, statistic.labels)


def _standardised(values: np.ndarray, step: float = 0.0) -> np.ndarray:
    """z-scores along the first axis; 0 where all values are the same."""
    scale = np.hypot(values.std(0), step)
    varies = np.ptp(values, axis=0) > _TIE * np.abs(values).max(0)
    return np.where(varies, values - values.mean(0), 0) / np.where(varies, scale, 1)


def _verdicts(found: dict[str, Statistic], factors: dict[str, float], level: float) -> pd.DataFrame:
    """A Monte Carlo test on the largest discrepancy, as in Westfall and Young's max-T method.

    Every data set, observed or not, is scored in the same way. So the rank of the observed one
    is a p-value whatever the number of entries, their dependence and their ties.
    """
    scores, worst = {}, []
    for name, statistic in found.items():
        values = statistic.values.copy()
        if name in factors:
            # Replicates have independent rows, so they vary less than clustered data do.
            values[0] += (values[1:].mean(0) - values[0]) * (1 - 1 / factors[name])
        # Without the step, one row in a nearly empty bin would outweigh any real misfit.
        size = np.abs(_standardised(values, statistic.step))
        # The largest finds one bad entry, and the root mean square many slightly bad ones.
        discrepancies = np.stack([size.max(1), np.sqrt((size**2).mean(1))], axis=1)
        scores[name] = _standardised(discrepancies).max(1)
        worst.append(statistic.labels[size[0].argmax()])
    largest = np.max(list(scores.values()), axis=0)
    p = np.array([np.mean(largest >= score[0] - _TIE) for score in scores.values()])
    entries = [len(statistic.labels) for statistic in found.values()]
    columns = {"entries": entries, "worst": worst, "p_value": p, "passed": p > 1 - level + _TIE}
    return pd.DataFrame(columns, pd.Index(list(found), name="statistic"))
