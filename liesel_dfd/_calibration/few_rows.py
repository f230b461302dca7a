"""Models with latent classes, or with so few rows for each effect that residuals tell nothing."""

import numpy as np

from .._estimation.cut import Cut
from .._model.graph import is_sampled, upstream
from .._model.nodes import LossNode
from .._model.supports import is_discrete

_FEW_ROWS = 10
# A network's rows hold several terms each, so its full conditionals make do with fewer.
_FEWEST_IN_NETWORKS = 4


def needs_no_correction(node: LossNode, cut: Cut, rows_for_each: dict[str, float]) -> bool:
    """Whether the model is of that kind. Only a likelihood can be; other losses are refused."""
    table = node.table()
    name, rows = min(rows_for_each.items(), key=lambda item: item[1], default=("", _FEW_ROWS))
    if table.is_likelihood(node.energy_inputs):
        if exact := bool(cut.held) or rows < _FEW_ROWS:
            _require_plain_rows(node, repr(name) if rows < _FEW_ROWS else "its latent classes")
        return exact
    conditional = table.loss.conditional or (table.loss.bounded and table.shape[0] == 1)
    fewest = _FEWEST_IN_NETWORKS if conditional else _FEW_ROWS
    if not cut.held and rows >= fewest:
        return False

    above = {n.var for n in upstream(node.energy_inputs.values()) if n.var and is_sampled(n.var)}
    classes = sorted(var.name for var in above if is_discrete(var))
    if table.layout.sites == 1 or node.energy.independent(node.energy_inputs):
        remedy = "Use dfd.Pseudolikelihood, which here is the likelihood itself."
    elif classes:
        remedy = (
            "For indicators, give their product with the effects its own lsl.Var.new_calc, or use "
            "dfd.spike_and_slab. For latent classes, write the mixture in a log_q."
        )
    else:
        remedy = (
            "Leave the effects out, and allow for the groups in the intervals with `cluster=` in "
            "dfd.response."
        )
    if classes:
        raise ValueError(
            f"The discrete parameters {classes} change what {node.title} says about the others. "
            f"It is no likelihood, so no one correction holds for all their values. {remedy}"
        )
    count = table.observed.counted.sum()
    raise ValueError(
        f"Each entry of {name!r} has about {rows:.2g} of the {count:,} rows, but "
        f"{node.title} needs {fewest} or more: with fewer, the effects' variance and the other "
        f"parameters would come out biased. {remedy}"
    )


def _require_plain_rows(node: LossNode, effects: str) -> None:
    seen = node.observations
    weights = np.unique(seen.rows.each[seen.rows.mass() > 0])
    asked = {
        "`cluster=`": seen.rows.cluster is not None,
        "`weights=`": len(weights) > 1,
        "missing='impute'": len(seen.incomplete) > 0,
    }
    if option := next((option for option, used in asked.items() if used), None):
        raise ValueError(
            f"{option} corrects a posterior through its residuals, but in {node.title} each entry "
            f"of {effects} has too few rows to leave any. Leave out either the effects or "
            f"{option}. `cluster=` alone allows for any dependence within groups."
        )
