"""`cross_validate`: compare models by their loss on held-out rows."""

import warnings
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._calibration.calibrate import calibrate_nodes
from .._core.loss_table import LossTable
from .._jax.program import compiled
from .._jax.progress import progress
from .._model.graph import evaluate, is_sampled, key_of, upstream
from .._model.nodes import LossNode, loss_node_of
from .._reports.draws import ConvergenceWarning
from .fit import new_run, own_model
from .result import Fit
from .run import UNSOUND_RHAT

# Monte Carlo error then adds about 1% to the cost that a parameter has in held-out loss.
_CHAINS, _DRAWS = 2, 100


def cross_validate(
    models: Mapping[str, lsl.Model | lsl.Var | Fit], *, folds: int = 10, seed: int = 0
) -> pd.DataFrame:
    """Compare models of the same data by K-fold cross-validated loss. Lower is better.

    Each model is calibrated and sampled on the other folds, with its priors and kernels, as `fit`
    would; a temperature that you gave is kept. Under `Pseudolikelihood`, each held-out full
    conditional is averaged over the posterior. Other losses are taken at the posterior mean of
    the log-ratios. A model without any prior is scored at its loss's minimum. The figures cannot
    be set beside another kind of loss.

    Parameters
    ----------
    models
        By name: observed variables, models with one loss node, or their fits.
    folds
        The number of folds, at most the number of rows.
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
    targets = {name: _in_a_model(target) for name, target in models.items()}
    nodes = {name: loss_node_of(target) for name, target in targets.items()}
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
    losses = pd.DataFrame({name: _held_out(name, node, fold, seed) for name, node in nodes.items()})
    excess = losses.sub(losses[losses.mean().idxmin()], axis=0)
    table = pd.DataFrame(
        {
            "held_out_loss": losses.mean(),
            "std_error": losses.sem(),
            "difference": excess.mean(),
            "difference_std_error": excess.sem(),
        }
    )
    title = f"{folds}-fold {type(first).__name__} loss per row"
    return table.sort_values("held_out_loss").rename_axis(columns=title)


def _in_a_model(target: lsl.Model | lsl.Var | Fit) -> lsl.Model | lsl.Var:
    if isinstance(target, Fit):
        return target.model
    return own_model(target) if isinstance(target, lsl.Var) and target.model is None else target


def _held_out(name: str, node: LossNode, fold: np.ndarray, seed: int) -> np.ndarray:
    """The loss of each row, under the posterior of the folds that it is not in."""
    table = node.table()
    training, losses, doubts = _Training(node), np.zeros(len(fold)), []
    with progress(f"Cross-validating {name!r}", fold.max() + 1, "folds") as step:
        # Folds of one size, and so of one compiled program, follow each other.
        for step.done in range(fold.max() + 1):
            held = fold == step.done
            training.keep(np.flatnonzero(~held))
            draws, doubt = training.draws(seed + step.done)
            losses[held] = _predictive_loss(table, training.inputs, draws)[held]
            doubts += [doubt] if doubt else []
    if doubts:
        message = f"The loss of {name!r} is in doubt: {len(doubts)} folds did not converge."
        warnings.warn(f"{message} {doubts[0]}.", ConvergenceWarning, stacklevel=3)
    return losses


def _take(values: Any, rows: Any) -> Any:
    return jnp.asarray(values)[rows]


class _Training:
    """A copy of a model whose loss sees only some rows. All else in its graph stays whole."""

    def __init__(self, node: LossNode) -> None:
        model = self.model = own_model(node.model)
        own = self.node = cast(LossNode, model.nodes[node.name])
        if own.var is None or own.var.weak:
            raise ValueError(f"The data of {node.title} are calculated, so they cannot be split.")
        seen, self.y, self.inputs = node.observations, own.var.value, own.energy_inputs
        self.rows = lsl.Value(np.arange(len(self.y)), _name=f"{node.name}_training_rows")
        per_row = node.layout(seen.shape, seen.integer, node.input_values()).per_row
        taken = {k: lsl.Calc(_take, self.inputs[k], self.rows) for k in sorted(per_row)}
        # A calibration has taken the place of any temperature, and each fold gets its own.
        own.set_inputs(**{**(self.inputs if own.correction else own.kwinputs), **taken})

    def keep(self, rows: np.ndarray) -> None:
        self.model.auto_update = False
        self.rows.value, self.model.vars[key_of(self.node)].value = rows, self.y[rows]
        self.model.update().auto_update = True

    def draws(self, seed: int) -> tuple[dict[str, np.ndarray], str]:
        """Posterior draws along one axis; and what is wrong with them, if anything."""
        above = {node.var for node in upstream(self.inputs.values()) if node.var}
        if not any(map(is_sampled, above)):
            estimate = calibrate_nodes([self.node], seed=seed).estimate
            return {name: value[None] for name, value in estimate.items()}, ""
        share = len(self.rows.value) / len(self.y)
        run = new_run(own_model(self.model), seed, _CHAINS, "chains", None, _DRAWS, share)
        run.until_enough(_DRAWS)
        verdict = run.verdict()
        assert run.chains is not None and verdict is not None
        positions = run.chains.posterior().positions
        draws = {k: v.reshape(-1, *v.shape[2:]) for k, v in positions.items()}
        apart = f"R-hat is {verdict.rhat:.2f}" if verdict.rhat > UNSOUND_RHAT else ""
        return draws, verdict.fault or apart


def _predictive_loss(
    table: LossTable, inputs: Mapping[str, lsl.Node], draws: Mapping[str, np.ndarray]
) -> np.ndarray:
    count = len(next(iter(draws.values())))

    def values(position: Any) -> dict[str, jax.Array]:
        return {name: jnp.asarray(value) for name, value in evaluate(inputs, position).items()}

    def log_chances(position: Any) -> jax.Array:
        terms = table.count_terms(values(position))
        return -(table.loss.terms(*table.ratios(values(position))) if terms is None else terms)

    def losses(draws: Any) -> jax.Array:
        first, rest = (jax.tree.map(lambda v, at=at: v[at], draws) for at in (0, slice(1, None)))

        def fold(add: Any, part: Any) -> jax.Array:
            return jax.lax.scan(lambda s, one: (add(s, part(one)), None), part(first), rest)[0]

        if table.loss.conditional:
            return (np.log(count) - fold(jnp.logaddexp, log_chances)).sum(0)
        ratios = fold(jnp.add, lambda position: table.ratios(values(position))[0])
        return table.loss.terms(ratios / count, table.ratios(values(first))[1]).sum(0)

    return table.by_observation(np.asarray(compiled(losses, dict(draws))(dict(draws)), float))
