"""`cross_validate`: compare models by their loss on held-out rows."""

from collections.abc import Mapping

import liesel.model as lsl
import numpy as np
import pandas as pd

from .._estimation.basin import require_basin
from .._estimation.cut import sampled_cut
from .._estimation.minima import exact_fit, smoothed_fit
from .._estimation.surface import Surface
from .._estimation.weights import Weights
from .._jax.progress import counted, progress
from .._model.nodes import LossNode, loss_node_of


@progress("Cross-validating")
def cross_validate(
    models: Mapping[str, lsl.Model | lsl.Var], *, folds: int = 10, seed: int = 0
) -> pd.DataFrame:
    """Compare models of the same data by K-fold cross-validated loss. Lower is better.

    Each model is fitted to the other folds by minimising its loss, with Firth's smoothing if
    the loss is bounded. Neither temperature nor priors enter, so this compares structures,
    such as independence against a network; a network under a selection prior is scored as if
    all its edges were free. The figures are losses, not log predictive
    densities: they cannot be set beside an elpd, or beside another kind of loss.

    Parameters
    ----------
    models
        By name: models with one loss node, or such models' observed variables.
    folds
        The number of folds, at most the number of rows.
    seed
        For the split, which all models share.

    Returns
    -------
    The best model first: its mean held-out loss per row, its difference from the best, and a
    standard error for each. That of the difference pairs the rows.

    Examples
    --------
    >>> twins = np.repeat([[0, 0], [1, 1], [0, 1], [1, 0]], [45, 45, 5, 5], axis=0)
    >>> models = {
    ...     "independent": lsl.Model([dfd.response(dfd.Ising(), twins, coupling=None)]),
    ...     "network": lsl.Model([dfd.response(dfd.Ising(), twins)]),
    ... }
    >>> list(dfd.cross_validate(models).index)
    ['network', 'independent']
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError(f"Expected models by name, such as {{'full': model}}, but got {models!r}.")
    nodes = {name: loss_node_of(model) for name, model in models.items()}
    (first_name, first), *_ = nodes.items()
    for name, node in nodes.items():
        if node.observations.fingerprint != first.observations.fingerprint:
            raise ValueError(f"{name!r} and {first_name!r} have different data or row orders.")
        if (type(node), node.energy.space) != (type(first), first.energy.space):
            raise ValueError(
                f"{name!r} has {type(node).__name__} on {node.energy.space!r}, but {first_name!r} "
                f"has {type(first).__name__} on {first.energy.space!r}. Such losses are on "
                "different scales: use one loss and one space for all."
            )
    rows = len(first.observations.codes)
    if not isinstance(folds, int) or not 2 <= folds <= rows:
        raise ValueError(f"`folds` must be from 2 to the number of rows, {rows}; got {folds!r}.")
    fold = np.random.default_rng(seed).permutation(rows) % folds
    losses = pd.DataFrame({name: _held_out(node, fold) for name, node in nodes.items()})
    excess = losses.sub(losses[losses.mean().idxmin()], axis=0)
    table = pd.DataFrame(
        {
            "held_out_loss": losses.mean(),
            "std_error": losses.sem(),
            "difference": excess.mean(),
            "difference_std_error": excess.sem(),
        }
    )
    title = f"{folds}-fold {type(first).__name__} loss per row, fitted without priors"
    return table.sort_values("held_out_loss").rename_axis(columns=title)


def _held_out(node: LossNode, fold: np.ndarray) -> np.ndarray:
    whole = Surface(node, sampled_cut(node))
    table, losses = whole.table, np.zeros(len(fold))
    for k in counted(range(fold.max() + 1), "Cross-validating", "folds"):
        counts = np.bincount(table.position[fold != k], minlength=table.rows)
        training = [whole.reweighted(counts @ table.incidence)]
        start = smoothed_fit(training, refine=node.loss.bounded)
        x = start.x
        if not node.loss.bounded:
            fit = exact_fit(training, [1.0], start)
            require_basin(training, start, fit)
            x = fit.x
        units = whole.at(x, "terms", Weights(own=1.0)).sum(0)
        losses[fold == k] = table.by_observation(units)[fold == k]
    return losses
