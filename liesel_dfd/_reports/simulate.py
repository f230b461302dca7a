"""`simulate` and `impute`: draws of whole data sets, or of their blank cells."""

from typing import Any

import jax
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._core.simulator import Simulator
from .._data.answers import as_table
from .._jax.arrays import as_key
from .._jax.memory import require_memory
from .._model.graph import is_sampled, upstream
from .._model.nodes import LossNode, loss_node_of
from .draws import check_sizes, require_results, takes_fit
from .new_rows import NewRows, answers_matter, column_names, levels_of


@takes_fit
def simulate(
    target: lsl.Var | lsl.Model,
    samples: Any = None,
    *,
    seed: Any,
    draws: int = 100,
    newdata: Any = None,
    rows: int | None = None,
    sweeps: int | None = None,
) -> np.ndarray:
    """Draw data sets from the model. The loss, temperature and calibration play no part.

    Draws are exact where the states can be listed. Otherwise they come from Gibbs chains that
    run three times as long as chains from opposite starts need to meet.

    Parameters
    ----------
    target
        A variable with a loss node, or a model that has one.
    samples
        Sampling results, for the posterior predictive; evenly spaced draws are used. Or values
        by variable name, with or without leading axes. By default, draws from the priors.
    seed
        A whole number or a PRNG key.
    draws
        The number of data sets.
    newdata
        A frame of new covariates, or new values of any fixed variables by name. Under
        ``"random_intercept"`` go group labels: a new group gets a fresh effect in each data set.
        Answers, in the frame or under the observed variable's name, are read as in `predict`. They
        stay, and the blank cells are drawn given them. On `FixedTotal` they give only the totals.
        Beside covariates in a frame, the responses of a regression are not read.
    rows
        The size of each data set, where no input runs over rows. By default, that of the data,
        with each row as often as its frequency.
    sweeps
        A fixed, unchecked length for the Gibbs chains, which start at the observed rows.

    Returns
    -------
    Codes of shape ``(draws, rows, *sites)``. Continuous columns are in their own units.

    Raises
    ------
    SimulationError
        If q has no normaliser at some of the parameters, or the chains do not meet.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.CMP(), [0, 3, 1])])
    >>> poisson = {"log_rate": np.log(4.0), "dispersion": 1.0}
    >>> y = dfd.simulate(model, poisson, seed=1, draws=2, rows=5000)
    >>> y.shape, round(float(y.mean()))
    ((2, 5000), 4)
    """
    check_sizes(draws=draws, rows=rows, sweeps=sweeps)
    node = loss_node_of(target)
    new = NewRows.read(node, {} if newdata is None else newdata, answers_matter(node))
    if new.gaps is not None and not new.gaps.any() and not node.energy.space.keeps_total:
        raise ValueError(
            "`newdata` gives every answer, so there is nothing to draw. Put NaN in the cells to be "
            "drawn given the others. For whole new rows, leave out the answers and pass only "
            "covariates, or `rows`."
        )
    return _draw(new, samples, seed, draws, rows, sweeps, repeat=new.are_fitted and rows is None)


@takes_fit
def impute(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    newdata: Any = None,
    *,
    seed: Any,
    draws: int = 20,
) -> list[Any]:
    """Copies of the data whose missing cells are drawn given the rest of their row.

    Each copy uses another posterior draw, so these are proper multiple imputations: analyse each
    one, and pool by Rubin's rules. `predict` gives each missing cell's probabilities.

    Parameters
    ----------
    target, results
        As in `summary`. A model must have one loss node.
    newdata
        Rows to complete, as in `predict`. By default the fitted ones, each as often as its
        frequency.
    seed
        A whole number or a PRNG key.
    draws
        The number of copies.

    Returns
    -------
    A list of frames with the data's own columns, labels and index; for a `Lattice`, of arrays.

    Examples
    --------
    >>> frame = pd.DataFrame({"cough": ["yes", "no", None], "fever": ["yes", "no", "yes"]})
    >>> model = lsl.Model([dfd.response(dfd.Ising(), frame, missing="impute")])
    >>> together = {"field": [-20.0, -20.0], "coupling": [40.0]}
    >>> dfd.impute(model, together, seed=1)[0]["cough"].tolist()
    ['yes', 'no', 'yes']
    """
    check_sizes(draws=draws)
    require_results(results, "impute")
    node = loss_node_of(target)
    new = NewRows.fitted(node) if newdata is None else NewRows.read(node, newdata)
    if new.gaps is None or not new.gaps.any():
        raise ValueError(
            f"{'The fitted rows have' if newdata is None else '`newdata` has'} no missing answers "
            'to impute. Fit with missing="impute", or pass rows with NaN in them as `newdata`.'
        )
    y, space = _draw(new, results, seed, draws, repeat=newdata is None), node.energy.space
    if y.ndim > 3:
        return list(y)
    index = pd.RangeIndex(len(new.gaps)) if new.index is None else new.index
    index = index[node.observations.rows.repeated()] if newdata is None else index
    coding = column_names(node), levels_of(node), space.unordered_sites(new.gaps.shape[1])
    tables = (as_table(one.reshape(len(one), -1), *coding) for one in y)
    return [table.set_axis(index) for table in tables]


def _draw(
    new: NewRows,
    samples: Any,
    seed: Any,
    draws: int,
    rows: int | None = None,
    sweeps: int | None = None,
    repeat: bool = False,
) -> np.ndarray:
    """With `repeat`, the rows are the fitted ones, and are drawn as often as they were seen."""
    node, seen = new.node, new.node.observations
    prior_key, key = jax.random.split(as_key(seed))
    samples = _prior_draws(node, prior_key, draws) if samples is None else samples
    varying = new.varying(samples, draws, prior_key)
    if rows or repeat:
        _require_room(draws, rows or int(seen.rows.copies.sum()), seen.codes.shape[1])
    template, layout = new.template(varying, rows)
    source = seen.rows.repeated() if repeat else np.arange(len(template))
    _require_room(draws, len(source), layout.sites)

    def drawn(source: np.ndarray, free: np.ndarray | None) -> np.ndarray:
        def inputs(draw: Any) -> Any:
            return layout.row_inputs(new.inputs(draw), source)

        simulator = Simulator(node.energy, layout, template[source], sweeps, free=free)
        return simulator.draw_many(key, inputs, varying, draws)

    dtype = template.dtype if node.energy.space.continuous else np.int32
    if new.gaps is None or node.energy.space.keeps_total:
        y = drawn(source, None).astype(dtype, copy=False)
    else:
        y = np.tile(template[source].astype(dtype), (draws, 1, 1))
        lacking = new.gaps[source].any(1)
        gaps = new.gaps[source[lacking]]
        # Where the answers given have no say, there may be an exact way to draw whole rows.
        whole = gaps.all() or not answers_matter(node)
        values = drawn(source[lacking], None if whole else gaps)
        y[:, lacking] = np.where(gaps, values, y[:, lacking])
    return y.reshape(draws, len(source), *seen.site_shape)


def _require_room(draws: int, rows: int, sites: int) -> None:
    job = f"Simulating {draws:,} data sets of {rows:,} rows"
    require_memory(12.0 * draws * rows * sites, job, "Ask for fewer draws or rows at a time.")


def _prior_draws(node: LossNode, key: jax.Array, draws: int) -> dict[str, Any] | None:
    above = {n.var for n in upstream(node.energy_inputs.values()) if n.var}
    drawn = [var for var in above if is_sampled(var) and var.has_dist]
    if not drawn:
        return None
    assert node.model is not None
    # On a copy, because a failing draw leaves tracers in the model.
    priors = node.model.parental_submodel(*sorted(drawn, key=lambda var: var.name))
    return dict(priors.sample((draws,), key, fixed=list(priors.observed)))
