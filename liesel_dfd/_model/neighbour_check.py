"""Whether an energy can be evaluated at the data and next to them."""

import numpy as np

from .._core.energy import Inputs
from .._core.loss_table import LossTable
from .._core.spaces import Labels
from .._core.summed_loss import SummedLoss
from .._data.observations import site_name
from .._jax.program import compiled

# The rounding error of a log q that leaves its log-ratios fewer than two digits.
_LARGEST_ROUNDING = 1e-2


def check_neighbours(total: SummedLoss, inputs: Inputs, labels: Labels | None) -> None:
    """Refuse a q that is zero, undefined or too inexact at an observation or next to one."""
    table, inputs = total.table, dict(inputs)
    _check_rounding(table)
    if not total.evaluate(inputs, 1.0)[1]:
        if table.loss.sums_counts:
            raise _no_sum(table, inputs, labels)
        ratios = compiled(lambda values: table.ratios(values)[0], inputs, quick=True)(inputs)
        wrong = table.by_block(~np.isfinite(ratios).all(0)) > 0
        row, block = np.argwhere(wrong)[0]
        site = table.energy.space.block_sites(table.layout.sites)[block, 0]
        raise ValueError(
            f"log q is not finite at row {row}, or at a state that differs from it in "
            f"{site_name(site, table.layout.site_shape, labels)} ({wrong.any(axis=1).sum()} rows "
            "in all). q must be positive on the whole space: choose a space without the "
            "impossible states, or under Pseudolikelihood give them a log q of -1e6. Check too "
            "that the inputs' starting values are valid and not NaN."
        )


def _no_sum(table: LossTable, inputs: Inputs, labels: Labels | None) -> ValueError:
    terms = table.by_block(np.asarray(compiled(table.count_terms, inputs, quick=True)(inputs)))
    row, site = np.argwhere(~np.isfinite(terms))[0].tolist()
    place = f"at row {row}, {site_name(site, table.layout.site_shape, labels)}"
    if np.isinf(terms[row, site]):
        return ValueError(
            f"q has no normaliser {place}, or is zero there: it must fall as the count grows. "
            "Start the parameters where it does, for example at a positive dispersion."
        )
    return ValueError(
        f"The sum of q over all counts cannot be taken exactly {place}: log q is not a number, "
        "has too long a tail, or has spikes or narrow peaks spread over a wide range. Start the "
        "parameters nearer to the data, give the counts an upper end with space=dfd.Ordinal(K), "
        "or use dfd.LogisticRatio."
    )


def _check_rounding(table: LossTable) -> None:
    inexact = table.energy.space.endless and table.energy.differences_log_q(table.terms is not None)
    if inexact and (largest := table.y.max()) > 1:
        size = largest * np.log(largest)
        if size * np.finfo(table.y.dtype).eps > _LARGEST_ROUNDING:
            raise ValueError(
                f"The data hold counts up to {largest:,.0f}. There a log q is near {size:.1g}, and "
                "differences between neighbours are lost in float32. Use dfd.CMP(), or switch on "
                "jax_enable_x64 and build the model with to_float32=False."
            )
