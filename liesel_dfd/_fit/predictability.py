"""`predictability`: how well each item is predicted by the rest of its row, on held-out rows."""

import logging
from dataclasses import replace
from typing import Any

import liesel.model as lsl
import numpy as np
import pandas as pd

from .._core.grouped import BY, Grouped
from .._core.rows import Rows
from .._data.alignment import Alignment
from .._data.rows import describe_rows
from .._model.graph import evaluate, key_of
from .._model.nodes import LossNode, loss_node_of
from .._reports.draws import require_results, takes_fit
from .._reports.new_rows import NewRows
from .._reports.predictor import Predictor
from .compare import in_a_model, standard_errors
from .folds import held_out

logger = logging.getLogger(__name__)

# Averaging so many draws adds 2% to the error that comes from estimating the parameters.
_DRAWS = 50
_COLUMNS = ("r_squared", "rmse", "normalised_accuracy", "accuracy", "baseline_accuracy")


@takes_fit
def predictability(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    newdata: Any = None,
    *,
    folds: int = 5,
    seed: int = 0,
    weights: Any = None,
    frequencies: Any = None,
    cluster: Any = None,
) -> pd.DataFrame:
    """How well each item is predicted by its row's other answers and covariates, in held-out rows.

    Each answer is compared with the posterior mean of what `predict` gives for it. Blank cells are
    summed out, and not scored. `plot_network` draws the result as rings.

    Parameters
    ----------
    target, results
        As in `summary`. Without `newdata`, the results are not needed.
    newdata
        Rows that were not fitted, as in `predict`. Without them, the model is fitted again on all
        folds but one, as in `cross_validate`, with its own weights, frequencies and clusters.
    folds
        The number of folds.
    seed
        For the split and for sampling.
    weights, frequencies, cluster
        Of the rows of `newdata`, as in `response`.

    Returns
    -------
    A row for each site, or with ``by`` for each group and site. Its ``predictability`` is the
    ``measure`` named beside it: ``r_squared`` for ratings, counts and continuous items, and
    ``normalised_accuracy`` for binary and unordered ones. Both are 1 for perfect prediction, 0 for
    a constant one, and can be negative. The ``std_error`` is that from the choice of held-out rows.
    ``accuracy`` is the share of answers at their most probable level, ``baseline_accuracy`` the
    share of the commonest answer, and ``rmse`` the root mean squared error of the mean.

    Examples
    --------
    >>> twins = np.repeat([[0, 0], [1, 1], [0, 1], [1, 0]], [45, 45, 5, 5], axis=0)
    >>> model = lsl.Model([dfd.response(dfd.Ising(), twins[::2])])
    >>> values = {"field": [-2.0, -2.0], "coupling": [4.0]}
    >>> dfd.predictability(model, values, twins)["predictability"].round(2).tolist()
    [0.8, 0.8]
    """
    # Nodes refer to their models only weakly, so one that is made here is kept.
    target = in_a_model(target)
    node, described = loss_node_of(target), (weights, frequencies, cluster)
    if newdata is not None:
        require_results(results, "predictability with `newdata`")
        new = _new_rows(node, newdata)
        align = Alignment(pd.DataFrame(index=new.index), len(new.index))
        rows, held = (
            describe_rows(len(new.index), None, align, *described),
            np.arange(len(new.index)),
        )
        predictor = _predictor(node, results, new, seed)
        return _table(predictor, _best_guesses(predictor, held), held, rows)
    if any(option is not None for option in described):
        raise ValueError(
            "`weights`, `frequencies` and `cluster` describe the rows of `newdata`. Without it, "
            "those that the model was given are used."
        )
    own, parts = node.observations.rows, []
    for copies, draws in held_out(key_of(node), node, folds, seed):
        if len(held := np.flatnonzero(copies * own.each)):
            predictor = _predictor(node, draws, NewRows.fitted(node), seed)
            parts.append((_best_guesses(predictor, held), held, copies[held]))
    guesses, held, copies = map(np.concatenate, zip(*parts, strict=True))
    return _table(predictor, guesses, held, replace(own.take(held), frequencies=copies))


def _new_rows(node: LossNode, newdata: Any) -> Any:
    new, fitted = NewRows.read(node, newdata), NewRows.fitted(node)
    if new.gaps is None or new.gaps.all():
        raise ValueError("`newdata` holds no answers to compare the predictions with.")
    if np.array_equal(new.y, fitted.y):  # type: ignore[arg-type]
        logger.warning(
            "`newdata` holds the fitted rows, which overstates predictability. Leave it out to "
            "cross-validate."
        )
    return new


def _predictor(node: LossNode, samples: Any, new: NewRows, seed: int) -> Predictor:
    return Predictor(node, samples, new, draws=_DRAWS, seed=seed)


def _best_guesses(predictor: Predictor, rows: np.ndarray) -> np.ndarray:
    """The mean and the most probable code of each cell, shape (rows, 2, sites); NaN for none."""
    found = predictor.summarised(lambda values, _: {"mean": values.mean(-1, float)}, rows)["mean"]
    if predictor.of_mean:
        return np.stack([found, np.full_like(found, np.nan)], 1)
    entries, scores = predictor.entries, predictor.scores()
    chances = np.zeros((len(rows), *scores.shape))
    chances[:, entries["code"], entries["place"]] = found
    means = np.where(predictor.real, chances[:, 0], np.sum(chances * scores, 1))
    return np.stack([means, np.where(predictor.real, np.nan, chances.argmax(1))], 1)


def _table(predictor: Predictor, guesses: np.ndarray, held: np.ndarray, rows: Rows) -> pd.DataFrame:
    sites = predictor.sites
    codes = np.where(predictor.gaps, np.nan, predictor.y)[np.ix_(held, sites)]
    values = codes if predictor.of_mean else predictor.scored(codes)
    binary = (predictor.sizes() == 2) & ~predictor.real & (not predictor.of_mean)
    unordered = predictor.unordered()

    def measures(own: np.ndarray) -> pd.DataFrame:
        parts, some = (guesses[own], codes[own], values[own]), rows.take(own)
        return pd.DataFrame(
            [
                _measures(parts[0][..., g], parts[1][:, g], parts[2][:, g], some, two or free, free)
                for g, (two, free) in enumerate(zip(binary, unordered, strict=True))
            ],
            pd.Index(predictor.names(shown=True)[sites], name="site"),
        )

    node = predictor.node
    if not isinstance(node.energy, Grouped):
        return measures(np.arange(len(held)))
    group = np.asarray(evaluate({BY: node.energy_inputs[BY]}, predictor.new.fixed)[BY])[held]
    tables = {node.energy.names[k]: measures(np.flatnonzero(group == k)) for k in np.unique(group)}
    return pd.concat(tables, names=["group"])


def _measures(
    guesses: np.ndarray,
    codes: np.ndarray,
    values: np.ndarray,
    rows: Rows,
    by_level: bool,
    unordered: bool,
) -> dict[str, Any]:
    """Of one site. Each is one minus the ratio of the model's error to a constant guess's."""
    measure = "normalised_accuracy" if by_level else "r_squared"
    found: dict[str, Any] = {"predictability": np.nan, "std_error": np.nan, "measure": measure}
    found |= dict.fromkeys(_COLUMNS, np.nan)
    weighed = rows.copies * (1.0 if rows.weights is None else rows.weights) > 0
    seen = np.flatnonzero(~np.isnan(codes) & weighed)
    found["answers"] = int(rows.copies[seen].sum())
    if not len(seen):
        return found
    rows, (means, modes), codes, values = (
        rows.take(seen),
        guesses[seen].T,
        codes[seen],
        values[seen],
    )
    share, errors = rows.mass() / rows.mass().sum(), {}
    if not unordered:
        errors["r_squared"] = (
            (values - means) ** 2,
            (values - share @ values) ** 2 * (np.ptp(values) > 0),
        )
        found["rmse"] = np.sqrt(share @ errors["r_squared"][0])
    if not np.isnan(modes).any():
        commonest = np.bincount(codes.astype(int), share).argmax()
        errors["normalised_accuracy"] = codes != modes, codes != commonest
        found["accuracy"], found["baseline_accuracy"] = (
            share @ (codes == g) for g in (modes, commonest)
        )
    for name, (own, plain) in errors.items():
        if (baseline := share @ plain) > 0:
            ratio = share @ own / baseline
            found[name] = 1 - ratio
            if name == measure:
                influence = (own - ratio * plain) / baseline
                found["predictability"] = 1 - ratio
                with np.errstate(divide="ignore", invalid="ignore"):
                    found["std_error"] = standard_errors(influence[:, None], rows)[0]
    return found
