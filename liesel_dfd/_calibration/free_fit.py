"""The minimum of a loss without priors, at which it is calibrated."""

import numpy as np

from .._estimation.basin import require_basin
from .._estimation.minima import ConvergenceError, exact_fit, moved_most, smoothed_fit
from .._estimation.quasi_newton import Minimum
from .._estimation.surface import Surface
from .axes import FULL_RANK


def free_fit(
    surface: Surface, scalar: bool, check: bool
) -> tuple[np.ndarray, np.ndarray, Minimum | None]:
    """Where to take H and J; the minimum without priors, or its stand-in; and how it was found."""
    node, cut = surface.node, surface.cut
    start = smoothed_fit([surface], refine=node.loss.bounded)
    needed = scalar or not node.loss.bounded
    fit = exact_fit([surface], [1.0], start) if needed or surface.size <= FULL_RANK else None
    if check and fit is not None:
        require_basin([surface], start, fit)
    if fit is not None and not fit.converged and needed:
        raise ConvergenceError(
            f"The loss of {node.title} has no minimum to calibrate at: it keeps falling along "
            f"{moved_most(cut, start, fit.x)}. Use a bounded loss with the default method."
        )
    best = fit.x if fit is not None and fit.converged else start.x
    return start.x if node.loss.bounded else best, best, fit
