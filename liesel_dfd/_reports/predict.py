"""`predict`: each item's distribution or mean, given its row's covariates and other answers."""

import logging
from collections.abc import Iterable
from typing import Any

import liesel.model as lsl
import numpy as np
import pandas as pd

from .._jax.memory import require_memory
from .._model.nodes import loss_node_of
from .draws import require_results, takes_fit
from .posterior import tails
from .posterior_statistics import location
from .predictor import FEWER, Predictor, Quantity

logger = logging.getLogger(__name__)

# A Monte Carlo error of this many posterior sds takes 3 points off an interval's coverage of 95%.
_ROUGH = 0.5


@takes_fit
def predict(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    newdata: Any = None,
    *,
    quantity: Quantity | None = None,
    sites: str | Iterable[str] | None = None,
    level: float = 0.95,
    draws: int = 400,
    completions: int | None = None,
    seed: Any = 0,
) -> pd.DataFrame:
    """Each item's distribution or mean, given its row's covariates and other answers.

    An item's own answer is never used for it. Other cells that are blank are summed out, so a row
    with only covariates gives the regression's mean. On `FixedTotal`, only the row's total is used.

    Parameters
    ----------
    target, results
        As in `summary`. A model must have one loss node.
    newdata
        A frame with the items, in the labels of the fitted data, and the covariates. Items may be
        NaN or left out. An ``offset``, ``random_intercept`` or ``by`` is a column of that name; a
        new group of a random intercept gets a fresh effect in each draw. Or a dict of values by
        variable name, as in `simulate`. By default, the fitted rows.
    quantity
        ``"distribution"``, the probability of each level, or ``"mean"``. The default is the mean
        for counts, and the distribution otherwise.
    sites
        The items to predict, by name. By default, all.
    level
        The probability of the central interval.
    draws
        The most posterior draws to use.
    completions
        A row's blanks are summed out exactly if they can be filled in at most this many ways.
        Otherwise so many are drawn. By default from 512 to 4,096 are drawn, more for fewer such
        rows, and at least twice as many are summed exactly.
    seed
        For those draws, and for the effects of new groups.

    Returns
    -------
    Rows by ``row`` and ``site``, and for a distribution by ``level``. The posterior of the
    probability or mean is in ``mean``, ``sd``, ``lower`` and ``upper``, and ``mcse`` is the Monte
    Carlo error from drawn completions. ``observed`` is the row's own answer, NaN if it is blank; in
    a distribution it is 1 at the answer's level, and 0 at the others.

    Examples
    --------
    >>> frame = pd.DataFrame({"cough": ["yes", "no", "no"], "fever": ["no", "yes", "no"]})
    >>> model = lsl.Model([dfd.response(dfd.Ising(), frame)])
    >>> values = {"field": [0.0, 0.0], "coupling": [np.log(3)]}
    >>> table = dfd.predict(model, values, newdata=pd.DataFrame({"fever": ["yes"]}))
    >>> table.loc[(0, "cough"), "mean"].round(2).to_dict()
    {'no': 0.25, 'yes': 0.75}
    """
    tails(level)
    require_results(results, "predict")
    node = loss_node_of(target)
    predictor = Predictor(node, results, newdata, quantity, sites, draws, seed, completions)
    for name, number in predictor.new.new_groups.items():
        logger.warning(f"{number} groups of {name!r} were not fitted, and get fresh effects.")
    count = len(predictor.y) * len(predictor.entries)
    require_memory(150.0 * count, f"A table of {count:,} predictions", FEWER)

    def columns(values: np.ndarray, error: np.ndarray) -> dict[str, np.ndarray]:
        found = location(values.reshape(-1, values.shape[-1]), level)
        return {name: column.reshape(error.shape) for name, column in found.items()} | {
            "mcse": error.astype(float)
        }

    table = predictor.summarised(columns) | {"observed": predictor.observed()}
    _warn_if_rough(table["mcse"], table["sd"])
    return pd.DataFrame({name: column.ravel() for name, column in table.items()}, predictor.index())


def _warn_if_rough(error: np.ndarray, sd: np.ndarray) -> None:
    if (drawn := (error > 0) & (sd > 0)).any() and (
        ratio := np.median(error[drawn] / sd[drawn])
    ) > _ROUGH:
        logger.warning(
            f"In {drawn.any(1).sum():,} rows with many blanks, the Monte Carlo error is typically "
            f"{ratio:.1f} posterior sds, by which their intervals may be shifted. See the column "
            "`mcse`: four times the `completions` halves it."
        )
