"""`simulate`: prior and posterior predictive draws."""

from collections.abc import Mapping
from typing import Any

import jax
import liesel.model as lsl
import numpy as np
from jax.experimental import checkify

from .._core.simulator import Simulator
from .._data.columns import as_frame
from .._data.observations import check_same_coding, labels_of, observe
from .._jax.arrays import as_key
from .._jax.memory import require_memory
from .._model.covariates import as_new_value
from .._model.graph import is_sampled, key_of, upstream
from .._model.nodes import LossNode, loss_node_of
from .._model.random_intercept import with_new_groups
from .draws import flat_draws, posterior_of, takes_fit, typed_like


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
        On `FixedTotal`, new rows under the observed variable's name give new totals.
    rows
        The size of each data set, where no input runs over rows. By default, that of the data.
    sweeps
        A fixed, unchecked length for the Gibbs chains, which start at the observed rows.

    Returns
    -------
    Codes of shape ``(draws, rows, *sites)``.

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
    for option, value in {"draws": draws, "rows": rows, "sweeps": sweeps}.items():
        if value is not None and not (isinstance(value, int | np.integer) and value > 0):
            raise ValueError(f"`{option}` must be a positive whole number, but got {value!r}.")
    node = loss_node_of(target)
    prior_key, key = jax.random.split(as_key(seed))
    fixed, template = _new_data(node, {} if newdata is None else newdata)
    samples = _prior_draws(node, prior_key, draws) if samples is None else samples
    varying = flat_draws(node, samples)[0]
    if clash := sorted(fixed.keys() & varying.keys()):
        raise ValueError(f"{clash} are both drawn and in `newdata`. Give each only once.")
    varying = {k: v[np.arange(draws) * len(v) // draws] for k, v in varying.items()}
    assert node.model is not None
    for number, name in enumerate(sorted(fixed)):
        if "groups" in (groups := node.model.vars[name]).info:
            fresh_key = jax.random.fold_in(prior_key, number)
            known = posterior_of(samples or {}, node.model)
            varying |= with_new_groups(groups, fixed[name], known, draws, fresh_key)

    first = {name: jax.device_put(values[0]) for name, values in varying.items()}
    seen, inputs = node.observations, _inputs_at(node, fixed | first)
    per_row = node.layout(seen.shape, seen.integer, node.input_values()).per_row
    count = rows or next((len(inputs[name]) for name in sorted(per_row)), len(template))
    totals = template.sum(1)
    if node.energy.space.keeps_total and count != len(template) and np.ptp(totals):
        raise ValueError(
            f"The {len(template)} rows have different totals, so {count} new rows need their own: "
            "give rows with those totals in `newdata`, under the observed variable's name."
        )
    require_memory(
        12.0 * draws * count * template.shape[1],
        f"Simulating {draws:,} data sets of {count:,} rows",
        "Ask for fewer draws at a time.",
    )
    template = np.resize(template, (count, template.shape[1]))
    layout = node.layout((count, *seen.site_shape), seen.integer, inputs)
    node.energy.check(template, inputs)
    simulator = Simulator(node.energy, layout, template, sweeps)
    y = simulator.draw_many(key, lambda one: node.input_values({**fixed, **one}), varying, draws)
    return y.astype(np.int32, copy=False).reshape(draws, count, *seen.site_shape)


def _new_data(node: LossNode, newdata: Any) -> tuple[dict[str, Any], np.ndarray]:
    known = {key_of(n): n.var for n in upstream(node.energy_inputs.values()) if n.var}
    fixed, template = {}, node.observations.codes
    if not isinstance(newdata, Mapping):
        newdata = _from_frame(known, newdata)
    for name, value in newdata.items():
        if name == key_of(node):
            check_same_coding(labels_of(value), node.labels)
            template = observe(value, node.energy, node.labels).codes
            continue
        if name not in known:
            listed = sorted(k for k in known if not k.startswith("_"))
            raise ValueError(f"`newdata` names {name!r}, but {node.title} depends on {listed}.")
        old, new = np.asarray(known[name].value), as_new_value(known[name], value)
        if new.dtype.kind not in "biuf":
            raise ValueError(
                f"`newdata[{name!r}]` must hold numbers like the model's own, but holds "
                f"{new.ravel()[:1].tolist()[0]!r}. Give groups as the codes that the model has."
            )
        if new.ndim != old.ndim or new.shape[1:] != old.shape[1:] or not np.isfinite(new).all():
            raise ValueError(
                f"`newdata[{name!r}]` must be finite, and like the old value of shape {old.shape} "
                f"but for its number of rows; got shape {new.shape}."
            )
        fixed[name] = typed_like(old, new)
    return fixed, template


def _from_frame(known: Mapping[str, lsl.Var], table: Any) -> dict[str, Any]:
    """The frame for each variable of covariates, and its columns for those that they name."""
    frame = as_frame(table, prefix="x")
    found = {name: frame for name, var in known.items() if "table" in var.info}
    found |= {name: frame[name] for name in frame if name in known and known[name].observed}
    lacking = sorted(name for name, var in known.items() if var.observed and name not in found)
    if lacking or not found:
        raise ValueError(
            f"`newdata` has the columns {list(frame.columns)}, but the model "
            f"{f'also needs {lacking}' if lacking else 'has no covariates'}. Give each variable a "
            "column of its name, or pass a dict of values by variable name."
        )
    return found


def _inputs_at(node: LossNode, fixed: dict[str, Any]) -> dict[str, Any]:
    try:
        # JAX would give a group past the last one the last one's effect.
        checked = checkify.checkify(lambda: node.input_values(fixed), checkify.index_checks)
        outside = checked()[0].get() if fixed else None
        inputs = node.input_values(fixed)
    except IndexError as error:
        outside = f"{error}."
    except (TypeError, ValueError) as error:
        shapes = {name: value.shape for name, value in fixed.items()}
        raise ValueError(
            f"The inputs of {node.title} cannot be calculated from `newdata` of shapes {shapes}: "
            f"{error}\nGive new values for every variable that runs over rows, offsets too."
        ) from error
    if outside:
        raise ValueError(
            f"`newdata` has a group that the model has no effect for: {outside.strip()} Give only "
            "groups that were fitted."
        )
    return inputs


def _prior_draws(node: LossNode, key: jax.Array, draws: int) -> dict[str, Any] | None:
    above = {n.var for n in upstream(node.energy_inputs.values()) if n.var}
    drawn = [var for var in above if is_sampled(var) and var.has_dist]
    if not drawn:
        return None
    assert node.model is not None
    # On a copy, because a failing draw leaves tracers in the model.
    priors = node.model.parental_submodel(*sorted(drawn, key=lambda var: var.name))
    return dict(priors.sample((draws,), key, fixed=list(priors.observed)))
