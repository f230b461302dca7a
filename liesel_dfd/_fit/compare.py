"""`cross_validate`: compare models by their loss on held-out rows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._calibration.imputation import placeholders, redrawn
from .._core.loss_table import LossTable
from .._core.rows import Rows
from .._jax.program import compiled
from .._model.nodes import LossNode, loss_node_of
from .fit import own_model
from .folds import held_out
from .result import Fit

_COMPLETIONS = 20


def cross_validate(
    models: Mapping[str, lsl.Model | lsl.Var | Fit], *, folds: int = 10, seed: int = 0
) -> pd.DataFrame:
    """Compare models of the same data by K-fold cross-validated loss. Lower is better.

    Each model is calibrated and sampled on the other folds, with its priors and kernels, as `fit`
    would; a temperature that you gave is kept. Under `Pseudolikelihood`, each held-out full
    conditional is averaged over the posterior. Other losses are taken at the posterior mean of
    the log-ratios. A model without any prior is scored at its loss's minimum. The figures cannot
    be set beside another kind of loss.

    Folds keep clusters whole, and means and standard errors allow for weights and clusters. With
    missing cells, each seen cell is scored given the other seen cells of its row.

    Parameters
    ----------
    models
        By name: observed variables, models with one loss node, or their fits.
    folds
        The number of folds, at most the number of rows or clusters.
    seed
        For the split, which all models share, and for sampling.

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
    >>> list(dfd.cross_validate(models, folds=2).index)
    ['network', 'independent']
    """
    if not isinstance(models, Mapping) or not models:
        raise TypeError(f"Expected models by name, such as {{'full': model}}, but got {models!r}.")
    # Nodes refer to their models only weakly, so those made here are kept.
    targets = {name: in_a_model(target) for name, target in models.items()}
    nodes = {name: loss_node_of(target) for name, target in targets.items()}
    (first_name, first), *_ = nodes.items()
    for name, node in nodes.items():
        if node.observations.fingerprint != first.observations.fingerprint:
            raise ValueError(
                f"{name!r} and {first_name!r} have different data, row orders, weights or clusters."
            )
        if (type(node), node.energy.space) != (type(first), first.energy.space):
            raise ValueError(
                f"{name!r} has {type(node).__name__} on {node.energy.space!r}, but {first_name!r} "
                f"has {type(first).__name__} on {first.energy.space!r}. Such losses are on "
                "different scales: use one loss and one space for all."
            )
    seen = first.observations
    if len(seen.incomplete) and not first.loss.conditional:
        raise ValueError(
            f"With missing cells, held-out rows are scored by each seen cell's probability, which "
            f"{type(first).__name__} does not give. Use dfd.Pseudolikelihood."
        )
    found = {name: _held_out_losses(name, node, folds, seed) for name, node in nodes.items()}
    losses = pd.DataFrame({name: loss for name, (loss, _) in found.items()})
    rows = found[first_name][1]
    means = rows.mass() @ losses.to_numpy() / rows.mass().sum()
    excess = losses.sub(losses.iloc[:, means.argmin()], axis=0)
    columns = {
        "held_out_loss": means,
        "std_error": standard_errors(losses.to_numpy(), rows),
        "difference": means - means.min(),
        "difference_std_error": standard_errors(excess.to_numpy(), rows),
    }
    table = pd.DataFrame(columns, losses.columns)
    title = f"{folds}-fold {type(first).__name__} loss per row"
    return table.sort_values("held_out_loss").rename_axis(columns=title)


def in_a_model(target: lsl.Model | lsl.Var | Fit) -> lsl.Model | lsl.Var:
    if isinstance(target, Fit):
        return target.model
    return own_model(target) if isinstance(target, lsl.Var) and target.model is None else target


def standard_errors(values: np.ndarray, rows: Rows) -> np.ndarray:
    """Of the weighted mean of each column."""
    mass = rows.mass()
    residuals = values - mass @ values / mass.sum()
    if rows.cluster is None:
        units, squares = rows.counted.sum(), rows.mass(2) @ residuals**2
    else:
        sums = pd.DataFrame(mass[:, None] * residuals).groupby(rows.cluster).sum().to_numpy()
        units, squares = len(sums), np.sum(sums**2, axis=0)
    return np.sqrt(squares * units / (units - 1)) / mass.sum()


def _held_out_losses(name: str, node: LossNode, folds: int, seed: int) -> tuple[np.ndarray, Rows]:
    """The loss of each held-out row, once for each fold that holds it; and those rows."""
    seen, parts = node.observations, []
    for copies, draws in held_out(name, node, folds, seed):
        held = np.flatnonzero(copies * seen.rows.each)
        if len(seen.incomplete):
            losses = _loss_of_seen_cells(node, draws, seed)
        else:
            losses = node.table().by_observation(_terms(node.table(), node, draws).sum(0))
        parts.append((losses[held], held, copies[held]))
    losses, held, copies = map(np.concatenate, zip(*parts, strict=True))
    return losses, replace(seen.rows.take(held), frequencies=copies)


def _loss_of_seen_cells(node: LossNode, draws: Mapping[str, np.ndarray], seed: int) -> np.ndarray:
    """Minus the log of each seen cell's probability given its row's other seen cells, summed.

    That probability is the harmonic mean of its full conditional over the row's completions.
    """
    seen, inputs = node.observations, node.input_values({k: v.mean(0) for k, v in draws.items()})
    filled = placeholders(node, _COMPLETIONS)
    assert seen.gaps is not None and filled is not None
    filled = redrawn(filled, node, inputs, jax.random.key(seed))
    log_q = compiled(partial(filled.log_q, node.energy, node.table().layout), inputs)(inputs)
    log_weights = np.where(filled.drawn[filled.open], 0, np.asarray(log_q, float))
    filled = replace(filled, share=filled.shares(log_weights))
    table = node.table(filled=filled)
    terms = np.minimum(_terms(table, node, draws), np.log(np.finfo(float).max) - 1)
    return np.log(table.by_block(np.exp(terms))).sum(1, where=~seen.gaps)


def _terms(table: LossTable, node: LossNode, draws: Mapping[str, np.ndarray]) -> np.ndarray:
    """The loss of each block and unit, averaged over the draws as suits its kind."""
    count = len(next(iter(draws.values())))

    def log_chances(position: Any) -> jax.Array:
        inputs = node.input_values(position)
        terms = table.count_terms(inputs)
        return -(table.loss.terms(*table.ratios(inputs)) if terms is None else terms)

    def terms(draws: Any) -> jax.Array:
        first, rest = (jax.tree.map(lambda v, at=at: v[at], draws) for at in (0, slice(1, None)))

        def fold(add: Any, part: Any) -> jax.Array:
            return jax.lax.scan(lambda s, one: (add(s, part(one)), None), part(first), rest)[0]

        if table.loss.conditional:
            return np.log(count) - fold(jnp.logaddexp, log_chances)
        ratios = fold(jnp.add, lambda position: table.ratios(node.input_values(position))[0])
        return table.loss.terms(ratios / count, table.ratios(node.input_values(first))[1])

    return np.asarray(compiled(terms, dict(draws))(dict(draws)), float)
