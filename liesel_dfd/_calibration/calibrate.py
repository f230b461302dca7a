"""`calibrate`: give each loss the spread that its estimator really has."""

import logging
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import liesel.model as lsl
import numpy as np
import pandas as pd
from scipy import stats

from .._core.correction import Correction
from .._estimation.cut import Cut, sampled_cut
from .._estimation.known_curvature import keep_curvature
from .._estimation.matrices import whitening
from .._estimation.surface import MAX_HESSIAN_SIZE, MAX_HESSIAN_WORK, Sum, Surface
from .._jax.arrays import unflatten
from .._jax.memory import require_memory
from .._jax.progress import progress
from .._model.graph import evaluate
from .._model.nodes import LossNode, loss_nodes
from .axes import axes_of
from .bootstrap import bootstrap_temperature
from .effects import effects_of, rows_for_each, without_scales
from .few_rows import needs_no_correction
from .free_fit import free_fit
from .imputation import on_completions, placeholders
from .penalised import penalised_fit
from .rare_counts import require_coverage
from .stretch import stretched, stretched_hessian

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """What `calibrate` found. It is a normal approximation to the posterior without priors.

    Entries are those of the variables that identify the losses: ``alpha`` rather than ``mu``,
    ``sigma`` and ``z``. An entry that the data cannot tell has an infinite standard error.
    Random effects and smooths are shrunk as in a mixed model. A likelihood that needs no
    correction is not fitted, and has no entries.
    """

    method: str
    estimate: dict[str, np.ndarray]
    """By variable name."""
    std_error: dict[str, np.ndarray]
    """By variable name."""
    covariance: np.ndarray
    """Of all entries, in the order of `table`."""
    temperatures: dict[str, float]
    """By observed variable. Under the default method, a stretch goes with each."""
    _names: list[str] = field(default_factory=list)

    @property
    def temperature(self) -> float:
        """The temperature that ``method="scalar"`` chose for the model's only loss."""
        if self.method != "scalar" or len(self.temperatures) > 1:
            raise AttributeError(
                'There is a single temperature only for one node and method="scalar". '
                "See `.temperatures`."
            )
        return next(iter(self.temperatures.values()))

    def table(self, *, level: float = 0.95) -> pd.DataFrame:
        """Estimates, standard errors and normal intervals, one row for each entry."""
        estimate, error = (
            np.concatenate([[], *map(np.ravel, values.values())])
            for values in (self.estimate, self.std_error)
        )
        lower, upper = (estimate + z * error for z in stats.norm.interval(level))
        columns = {"estimate": estimate, "std_error": error, "lower": lower, "upper": upper}
        return pd.DataFrame(columns, index=self._names)

    def __repr__(self) -> str:
        if not self.estimate:
            return (
                "Calibration: the loss is the likelihood, and the posterior is that of exact Bayes."
            )
        heading = f"Calibration ({self.method}), with 95% normal intervals"
        if self.method == "scalar":
            listed = ", ".join(f"{value:.4g} for {k}" for k, value in self.temperatures.items())
            heading += f"\nTemperature: {listed}"
        if any(np.isinf(error).any() for error in self.std_error.values()):
            heading += "\nAn infinite error marks an entry that the data tell only in combination."
        return f"{heading}\n{self.table().to_string(max_rows=60, float_format='{:.4g}'.format)}"


# Kept beside the model and not in it, since the covariance would swell every saved one.
_FOUND: WeakKeyDictionary[Correction, Calibration] = WeakKeyDictionary()


def calibration_of(nodes: list[LossNode]) -> Calibration | None:
    """What `calibrate` returned in this process, if one call gave the nodes their corrections."""
    found = {_FOUND.get(node.correction) for node in nodes if node.correction is not None}
    return found.pop() if len(found) == 1 else None


class _NodeResult(NamedTuple):
    correction: Correction
    cut: Cut
    estimate: np.ndarray
    precision: np.ndarray
    priors_of: tuple[str, ...] = ()
    """The variables whose priors it rests on."""


def calibrate(
    model: lsl.Model,
    method: Literal["sandwich", "scalar"] = "sandwich",
    *,
    seed: int = 0,
    resamples: int = 100,
    check: bool = True,
) -> Calibration:
    """Set every loss in the model, in place, so that 95% intervals cover 95%.

    Call it after building the model and before `attach_nuts`, and again after any change of
    data, covariates, fixed inputs or a hierarchical prior. It takes the place of a temperature
    that a node has.

    Parameters
    ----------
    model
        A model with at least one loss node.
    method
        ``"sandwich"`` corrects the spread in every direction. ``"scalar"`` is the bootstrap
        rule of Matsubara et al. (2024), which chooses one temperature for each node.
    seed
        For the bootstrap, and for simulation where there are few rows.
    resamples
        The number of bootstrap resamples.
    check
        Whether to raise `IllPosedError` for a DFD whose minimum is missing or unsound.

    Examples
    --------
    >>> flips = np.repeat([[0], [1]], [600, 200], axis=0)
    >>> model = lsl.Model([dfd.response(dfd.Ising(), flips)])
    >>> dfd.calibrate(model).table().round(2)
              estimate  std_error  lower  upper
    field[0]      -1.1       0.08  -1.26  -0.94
    """
    if method not in ("sandwich", "scalar"):
        raise ValueError(f'`method` must be "sandwich" or "scalar", but got {method!r}.')
    if resamples < 2:
        raise ValueError(f"`resamples` must be at least 2, but got {resamples}.")
    nodes = loss_nodes(model)
    if not nodes:
        raise ValueError("The model has no DFD, LogisticRatio or Pseudolikelihood node.")
    return calibrate_nodes(nodes, method, seed, resamples, check)


@progress("Calibrating")
def calibrate_nodes(
    nodes: list[LossNode],
    method: str = "sandwich",
    seed: int = 0,
    resamples: int = 100,
    check: bool = True,
    share: float = 1.0,
) -> Calibration:
    """`calibrate`, for some of a model's losses. A fold holds only a `share` of the rows."""
    results = [_calibrate_node(node, method, seed, resamples, check, share) for node in nodes]
    summary = _summarise(method, nodes, results)
    for node, result in zip(nodes, results, strict=True):
        if "temperature" in node.kwinputs:
            logger.warning(f"Calibration takes the place of the temperature on {node.title}.")
        node.set_correction(result.correction, result.priors_of)
        _FOUND[result.correction] = summary
    return summary


def _calibrate_node(
    node: LossNode, method: str, seed: int, resamples: int, check: bool, share: float
) -> _NodeResult:
    cut = sampled_cut(node)
    groups = rows_for_each(node, cut) if method == "sandwich" else {}
    # A fold is treated like the whole data, although its groups are a little smaller.
    if needs_no_correction(node, cut, {k: round(rows / share, 6) for k, rows in groups.items()}):
        plain = replace(_plain_correction(node, cut, cut.start), estimate={})
        return _NodeResult(plain, replace(cut, shapes={}), np.zeros(0), np.zeros((0, 0)))
    cut = without_scales(node, cut, list(groups)) if groups else cut
    surface = _affordable_surface(node, cut)
    effects = effects_of(node, cut, list(groups)) if method == "sandwich" else []

    untold = np.zeros((0, surface.size))
    if len(node.observations.incomplete):
        if method == "scalar":
            raise ValueError(
                f"One temperature cannot allow for the missing cells of {node.title}, which take "
                "more from some parameters than from others. Use the default method."
            )
        surface, untold = on_completions(surface, effects, list(groups), check, seed)
    if effects:
        start = None if node.loss.bounded else free_fit(surface, False, check)[1]
        marginal = penalised_fit(surface, effects, list(groups), start)
        x = best = marginal.x
    else:
        marginal, (x, best, fit) = None, free_fit(surface, method == "scalar", check)
    if check:
        require_coverage(surface, best, seed)
    plain = replace(_plain_correction(node, cut, best), completions=surface.table.completions)
    if method == "scalar":
        assert fit is not None
        temperature = bootstrap_temperature(surface, fit, resamples, seed)
        correction = replace(plain, temperature=temperature)
        keep_curvature(node, cut.shapes, fit.curvature)
        return _NodeResult(correction, cut, best, temperature * fit.curvature, tuple(plain.probe))

    axes = axes_of(surface, x, best, marginal, untold, seed)
    root = axes.dual / np.sqrt(axes.variances)[:, None]
    precision = root.T @ root + (0.0 if marginal is None else marginal.precision_of_effects)
    correction = stretched(plain, surface, x, axes, marginal)
    if surface.design or marginal:
        hessian = marginal.hessian if marginal else surface.hessian(x, surface.own)
        keep_curvature(node, cut.shapes, stretched_hessian(hessian, correction, cut))
    else:
        keep_curvature(node, cut.shapes, precision / correction.temperature)
    return _NodeResult(correction, cut, best, precision, (*groups, *(e.name for e in effects)))


def _affordable_surface(node: LossNode, cut: Cut) -> Surface:
    size, rows = len(cut.start), len(node.observations.codes)
    job = f"Calibrating {size:,} parameters on {rows:,} rows"
    remedy = "Use fewer sites or a sparse graph, or give the node a temperature."
    require_memory(8.0 * size * 12 * size, job, remedy)
    surface = Surface(node, cut, placeholders(node))
    require_memory(8.0 * size * (12 * size + 3 * surface.table.rows), job, remedy)
    if not Sum([surface], []).affordable:
        raise ValueError(
            f"{job} would take hours. The limits are {MAX_HESSIAN_SIZE:,} parameters, and "
            f"{MAX_HESSIAN_WORK:.0e} for parameters x neighbours, here {surface.work:.1e}. {remedy}"
        )
    return surface


def _plain_correction(node: LossNode, cut: Cut, x: np.ndarray) -> Correction:
    # Away from zero, so that a change in any covariate shows in the inputs.
    nudged = cut.position(cut.nudged(x))
    probe = {name: value.astype(cut.dtypes[name]) for name, value in nudged.items()}
    probe |= {name: np.asarray(value) for name, value in cut.held.items()}
    inputs = {k: np.asarray(v) for k, v in evaluate(node.kwinputs, probe).items()}
    return Correction(1.0, node.observations.fingerprint, cut.position(x), probe, inputs)


def _summarise(method: str, nodes: list[LossNode], results: list[_NodeResult]) -> Calibration:
    """Multiply the nodes' normal approximations."""
    shapes = {name: shape for result in results for name, shape in result.cut.shapes.items()}
    size = sum(int(np.prod(shape)) for shape in shapes.values())
    places, names = unflatten(np.arange(size), shapes), np.empty(size, object)
    estimate, precision, pull = np.zeros(size), np.zeros((size, size)), np.zeros(size)
    for result in results:
        own = np.concatenate([[], *(places[k].ravel() for k in result.cut.shapes)]).astype(int)
        precision[np.ix_(own, own)] += result.precision
        pull[own] += result.precision @ result.estimate
        names[own], estimate[own] = result.cut.names(), result.estimate
    errors = whitening(precision) if size else precision
    covariance = errors @ errors.T
    if len(results) > 1:
        estimate += covariance @ (pull - precision @ estimate)
    told = np.einsum("ij,ij->i", covariance, precision) > 1 - 1e-3
    return Calibration(
        method,
        unflatten(estimate, shapes),
        unflatten(np.where(told, np.sqrt(np.diag(covariance)), np.inf), shapes),
        covariance,
        {
            node.var.name if node.var else node.name: result.correction.temperature
            for node, result in zip(nodes, results, strict=True)
        },
        list(names),
    )
