"""The reasons for which a loss cannot be sampled yet."""

from typing import Any


def why_not_ready(node: Any) -> str | None:
    """Why a loss node has no log-probability, if it has none."""
    if node.observations is None and node.correction is not None:
        return (
            f"The calibration of {node.title} holds for its own data, not for data that "
            "change inside a compiled program, as in gs.optim_flat. Use dfd.minimize, or a "
            "node with a temperature."
        )
    if node.observations is None and node.rows is not None and node.rows.described:
        return (
            f"The `{next(iter(node.rows.described))}` of {node.title} belong to its own rows, "
            "not to data that change inside a compiled program. Use dfd.minimize or dfd.fit."
        )
    open_ended = node.energy.space.keeps_total and not node.energy.space.highest
    if node.observations is None and node.loss.conditional and open_ended:
        return (
            f"The data of {node.title} change inside a compiled program, as in gs.optim_flat, "
            "so its full conditionals have no known length. Use dfd.LogisticRatio."
        )
    if node.correction is not None and not node.calibrated_on(node.observations):
        return (
            f"The calibration of {node.title} is stale: its data, covariates or fixed inputs "
            "have changed, or a prior that it rests on. Call dfd.calibrate(model) again."
        )
    if node.correction is None and "temperature" not in node.kwinputs:
        return (
            f"There is no temperature on {node.title}, so it cannot be sampled. Call "
            "dfd.calibrate(model) first, or give the node a temperature."
        )
    seen = node.observations
    if node.correction is None and seen is not None:
        reason = "missing cells" if len(seen.incomplete) else "clusters"
        if len(seen.incomplete) or seen.rows.cluster is not None:
            return (
                f"A temperature cannot allow for the {reason} of {node.title}. Leave it out, "
                "and call dfd.calibrate(model) or dfd.fit."
            )
    return None
