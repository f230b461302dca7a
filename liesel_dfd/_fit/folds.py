"""Posteriors of a model on the other folds, for whatever is measured on held-out rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np

from .._calibration.calibrate import calibrate_nodes
from .._core.rows import Rows
from .._data.rows import FEWEST_CLUSTERS
from .._jax.progress import progress
from .._model.graph import is_sampled, key_of, upstream
from .._model.nodes import LossNode
from .._reports.draws import warn_of
from .fit import new_run, own_model
from .run import UNSOUND_RHAT

# Monte Carlo error then adds about 1% to the cost that a parameter has in held-out loss.
_CHAINS, _DRAWS = 2, 100
# Past this many observations, folds of a frequency table are of equal size only on average.
_MOST_DEALT = 10**6


def held_out(
    name: str, node: LossNode, folds: int, seed: int
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """For each fold: how many copies of each row it holds, and draws given all the others."""
    held, doubts = _split(node.observations.rows, folds, seed), []
    training = _Training(node)
    with progress(f"Cross-validating {name!r}", folds, "folds") as step:
        for step.done, copies in enumerate(held):
            training.leave_out(copies)
            draws, doubt = training.draws(seed + step.done)
            doubts += [doubt] if doubt else []
            yield copies, draws
    if doubts:
        message = f"The figures of {name!r} are in doubt: {len(doubts)} folds did not converge."
        warn_of(f"{message} {doubts[0]}.")


def _split(rows: Rows, folds: int, seed: int) -> Iterator[np.ndarray]:
    """Clusters stay whole. The copies of a row without one are dealt out one by one."""
    rng, total = np.random.default_rng(seed), int(rows.copies.sum())
    cluster = None if rows.cluster is None else np.unique(rows.cluster, return_inverse=True)[1]
    units, kind = (total, "rows") if cluster is None else (cluster.max() + 1, "clusters")
    if not isinstance(folds, int) or not 2 <= folds <= units:
        raise ValueError(f"`folds` must be from 2 to the number of {kind}, {units}; got {folds!r}.")
    if cluster is not None:
        if (left := units + units // -folds) < FEWEST_CLUSTERS:
            raise ValueError(
                f"With {folds} folds, only {left} of the {units} clusters would be fitted at a "
                f"time, but {FEWEST_CLUSTERS} are needed. Use more folds, or more clusters."
            )
        fold = (rng.permutation(units) % folds)[cluster]
        return (rows.copies * (fold == k) for k in range(folds))
    if total > max(rows.count, _MOST_DEALT):
        return iter(rng.multinomial(rows.copies, np.full(folds, 1 / folds)).T)
    fold, repeated = rng.permutation(total) % folds, rows.repeated()
    return (np.bincount(repeated[fold == k], minlength=rows.count) for k in range(folds))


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
        self.whole, self.share = seen.rows, 1.0
        self.rows = lsl.Value(np.arange(len(self.y)), _name=f"{node.name}_training_rows")
        per_row = node.own_layout().per_row
        taken = {k: lsl.Calc(_take, self.inputs[k], self.rows) for k in sorted(per_row)}
        # A calibration has taken the place of any temperature, and each fold gets its own.
        own.set_inputs(**{**(self.inputs if own.correction else own.kwinputs), **taken})

    def leave_out(self, copies: np.ndarray) -> None:
        whole, left = self.whole, self.whole.copies - copies
        rows, self.share = np.flatnonzero(left), left.sum() / whole.copies.sum()
        if whole.frequencies is not None:
            # Rows that have no copy left stay, so that all folds share one compiled program.
            whole, rows = replace(whole, frequencies=left), np.arange(whole.count)
        self.node.rows = whole.take(rows)
        self.model.auto_update = False
        self.rows.value, self.model.vars[key_of(self.node)].value = rows, self.y[rows]
        self.model.update().auto_update = True

    def draws(self, seed: int) -> tuple[dict[str, np.ndarray], str]:
        """Posterior draws along one axis; and what is wrong with them, if anything."""
        above = {node.var for node in upstream(self.inputs.values()) if node.var}
        if not any(map(is_sampled, above)):
            estimate = calibrate_nodes([self.node], seed=seed).estimate
            return {name: value[None] for name, value in estimate.items()}, ""
        run = new_run(own_model(self.model), seed, _CHAINS, "chains", None, _DRAWS, self.share)
        run.until_enough(_DRAWS)
        verdict = run.verdict()
        assert run.chains is not None and verdict is not None
        positions = run.chains.posterior().positions
        draws = {k: v.reshape(-1, *v.shape[2:]) for k, v in positions.items()}
        apart = f"R-hat is {verdict.rhat:.2f}" if verdict.rhat > UNSOUND_RHAT else ""
        return draws, verdict.fault or apart
