"""`summary` and `edges`: labelled tables of the posterior."""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._core.grouped import BY_GROUP, Grouped
from .._data.groups import code_of
from .._families.mixed import MixedMRF
from .._families.network import Network
from .._model.differences import differences_in, shared_inputs
from .._model.graph import evaluate, upstream
from .._model.labels import entry_labels, site_labels
from .._model.nodes import LossNode, loss_node_of
from .blocks import selected_edges
from .draws import takes_fit
from .posterior import Posterior
from .posterior_statistics import (
    Columns,
    by_entry,
    clear_if_included,
    clear_of_zero,
    convergence,
    inclusion,
    location,
    odds_given_the_rest,
)

logger = logging.getLogger(__name__)

_UNSETTLED = 1.05


def posterior_columns(
    entries: np.ndarray, level: float, diagnose: bool, posterior: Posterior, switch: lsl.Var | None
) -> Columns:
    """`switch` is the spike-and-slab variable that makes the entries zero or not, if one does."""
    columns = location(entries, level) | (convergence(entries) if diagnose else {})
    if switch is None:
        return columns
    odds = switch.info["inclusion_rate"] / (1 - switch.info["inclusion_rate"])
    if "rate_prior" in switch.info:
        effects = by_entry(posterior.values(switch.value_node, switch.name))
        effects = effects[np.unique(switch.info.get("blocks", np.arange(len(effects))))]
        odds = odds_given_the_rest(entries != 0, effects, *switch.info["rate_prior"])
    return columns | inclusion(entries, odds)


def warn_if_unsettled(table: pd.DataFrame) -> pd.DataFrame:
    rhat = table["rhat"][table["rhat"] > _UNSETTLED]
    if len(rhat):
        worst = ", ".join(" ".join(np.atleast_1d(key)).strip() for key in rhat.nlargest(3).index)
        logger.warning(
            f"R-hat is above {_UNSETTLED} for {len(rhat)} entries, most of all for {worst}. Run "
            "longer chains."
        )
    return table


@takes_fit
def summary(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    variables: str | Iterable[str] | None = None,
    level: float = 0.95,
    group: Any = None,
) -> pd.DataFrame:
    """The posterior of each entry of each variable, under the names of the data's columns.

    Parameters
    ----------
    target
        A model, or one of its variables with a loss node.
    results
        Sampling results, or arrays of shape (chain, draw, ...) by variable name.
    variables
        Names of drawn or calculated variables. By default: the parameters and the effects that
        they make, without values that run over rows, unconstrained versions, and the parts of
        `spike_and_slab` and `horseshoe`.
    level
        The probability of the central interval.
    group
        A label of `by`. The table then holds that group's own inputs, other than those that
        covariates make.

    Returns
    -------
    Rows by variable and label, with ``mean``, ``sd``, ``lower``, ``upper``, the bulk ``ess`` and
    ``rhat``. Effects from `spike_and_slab` also have the probability of ``inclusion`` and its
    ``bayes_factor``, each with a Monte Carlo standard error (``_mcse``), and are ``selected``
    from a probability of one half. If all draws agree, ``bayes_factor_capped`` is True: the
    factor then counts half a draw on the other side, and the real one may be far more extreme.

    Examples
    --------
    >>> frame = pd.DataFrame({"cough": [1, 0, 0], "fever": [0, 1, 0]})
    >>> model = lsl.Model([dfd.response(dfd.Ising(), frame)])
    >>> draws = {"coupling": np.linspace(0, 1, 200).reshape(2, 100, 1)}
    >>> table = dfd.summary(model, draws, level=0.9)
    >>> table.loc["coupling"][["mean", "lower", "upper"]].round(2).to_dict("index")
    {'cough-fever': {'mean': 0.5, 'lower': 0.05, 'upper': 0.95}}
    """
    posterior = Posterior(target, results)
    if group is not None:
        return warn_if_unsettled(
            _group_table(posterior, loss_node_of(target), group, variables, level)
        )
    return warn_if_unsettled(entry_table(posterior, variables, level, diagnose=True))


def _group_table(
    posterior: Posterior, node: LossNode, group: Any, variables: Any, level: float
) -> pd.DataFrame:
    code, tables = group_code(node, group), {}
    per_row = node.own_layout().per_row
    moving = (k for k, source in node.energy_inputs.items() if posterior.sources(source))
    known = sorted({name.removesuffix(BY_GROUP) for name in moving} - per_row)
    for name in chosen_inputs(variables, known):
        draws = node.family.identified(name, posterior.input_draws(node, name, code))
        axes = node.family.input_labels(name, draws.shape[2:], site_labels(node))
        columns = posterior_columns(by_entry(draws), level, True, posterior, None)
        tables[name] = pd.DataFrame(columns, entry_labels(draws.shape[2:], axes))
    return pd.concat(tables, names=["variable", "label"])


def group_code(node: LossNode, group: Any) -> int:
    if not isinstance(node.energy, Grouped):
        raise ValueError(
            f"`group` is {group!r}, but {node.title} has no groups. Fit it with `by=`."
        )
    return code_of(group, node.energy.names)


def chosen_inputs(variables: str | Iterable[str] | None, known: list[str]) -> list[str]:
    names = (
        known if variables is None else [variables] if isinstance(variables, str) else [*variables]
    )
    if not names or not all(name in known for name in names):
        raise ValueError(f"`variables` must hold names of the inputs {known}, but got {names!r}.")
    return names


def entry_table(
    posterior: Posterior, variables: str | Iterable[str] | None, level: float, diagnose: bool
) -> pd.DataFrame:
    labels, tables = posterior.labels(), {}
    for name, draws in posterior.variables(variables).items():
        var = posterior.model.vars[name]
        switch = var if "inclusion_rate" in var.info else None
        columns = posterior_columns(by_entry(draws), level, diagnose, posterior, switch)
        table = pd.DataFrame(columns, entry_labels(draws.shape[2:], labels.get(name)))
        # Nullable, so that the flags stay usable as masks beside variables that have none.
        tables[name] = table.astype(dict.fromkeys(table.select_dtypes(bool), "boolean"))
    return pd.concat(tables, names=["variable", "label"])


class Graph(NamedTuple):
    """A network's sites, the two sites of each coupling, and the couplings' table.

    `draws`, of shape (edges, chain, draw), are the weights that figures draw and centralities sum.
    Those that are not `signed` are sizes.
    """

    sites: tuple[str, ...]
    pairs: np.ndarray
    table: pd.DataFrame
    input_name: str
    draws: np.ndarray
    signed: np.ndarray


@takes_fit
def edges(
    target: lsl.Var | lsl.Model, results: Any = None, *, level: float = 0.95, group: Any = None
) -> pd.DataFrame:
    """The posterior of each coupling of a network.

    The arguments are those of `summary`. A model must have one loss node. With `by`, the edges
    are those of the `group`, or else the mean of the groups'.

    Returns
    -------
    A row for each pair of sites, or each of the family's `edges`, with their names in ``site_1``
    and ``site_2`` and the columns of `summary`. Under `spike_and_slab`, ``selected`` marks the
    median-probability graph. Otherwise it marks intervals that exclude zero, and for couplings
    that can only be positive, those whose normal interval excludes it too. If an edge differs
    between groups, a group has it only if the interval of its nonzero draws excludes zero.

    The couplings of a `MixedMRF` are in the units of the data. An unordered column's are a block,
    which is not ``signed``: the row gives its size. ``weight`` puts all edges on the scale of a
    partial correlation.

    Examples
    --------
    >>> frame = pd.DataFrame({"a": [1, 0, 0], "b": [0, 1, 0], "c": [0, 1, 1]})
    >>> model = lsl.Model([dfd.response(dfd.Ising(), frame)])
    >>> draws = {"coupling": np.random.default_rng(0).normal([0, 2, 0], 0.2, (2, 100, 3))}
    >>> list(dfd.edges(model, draws).query("selected").index)
    ['a-c']
    """
    return warn_if_unsettled(graph_of(target, results, level, diagnose=True, group=group).table)


def graph_of(
    target: lsl.Var | lsl.Model, results: Any, level: float, diagnose: bool, group: Any = None
) -> Graph:
    node = loss_node_of(target)
    family, inputs = node.family, shared_inputs(node.energy_inputs)
    if not isinstance(family, Network) or family.coupling_name not in inputs:
        raise ValueError(
            "Edges need an Ising, OrdinalMRF, MixedMRF, Potts or CountMRF family with couplings, "
            "but "
            f"{node.title} has the inputs {list(node.energy_inputs)} of a {type(family).__name__}. "
            "Use dfd.summary or dfd.plot_intervals."
        )
    posterior, labels, name = Posterior(target, results), site_labels(node), family.coupling_name
    source, pairs = inputs[name], family.pairs(len(labels.names))
    if not len(pairs):
        raise ValueError(f"Edges need two sites, but {node.title} has one. Use dfd.summary.")
    code = None if group is None else group_code(node, group)
    own = code is not None and name + BY_GROUP in inputs
    sites = len(labels.names)
    ends = pairs[family.edge_of(sites)]
    coupling = family.identified(name, _by_pair(posterior.input_draws(node, name, code), ends, 2))
    draws = by_entry(family.edge_values(coupling, sites))
    switch = None if own else _switch_of(posterior, source, ends)
    columns = posterior_columns(draws, level, diagnose, posterior, switch)
    if own and (draws == 0).any():
        # An edge that one group alone has is switched on in all, and is near zero in the others.
        columns["inclusion"] = (draws != 0).mean((1, 2))
        varying = differences_in(node.energy_inputs)[name].departures
        departures = posterior.values_or_fixed(varying, name)
        differs = (departures != 0).any(2).mean((0, 1)) >= 0.5
        differs = np.bincount(family.edge_of(sites), _by_pair(np.asarray(differs), ends, 0)) > 0
        clear = selected_edges(family, sites, coupling, clear_if_included(draws, level), level)
        columns["selected"] = np.where(differs, clear, columns["inclusion"] >= 0.5)
    elif switch is None:
        clear = clear_of_zero(draws, columns, level)
        columns["selected"] = selected_edges(family, sites, coupling, clear, level)
    signed = family.signed(sites)
    if isinstance(family, MixedMRF):
        seen, precision = node.observations, np.ones((1, 1))
        if family.space.continuous:
            precision = posterior.input_draws(node, "precision", code, or_fixed=True)
        y = seen.with_gaps
        draws = by_entry(family.edge_weights(coupling, precision, y[seen.rows.repeated(10**5)]))
        columns, name = columns | {"weight": draws.mean((1, 2)), "signed": signed}, "weight"
    first, second = np.array(labels.names, object)[pairs.T]
    index = pd.Index(family.edge_labels(labels), name="edge")
    # pandas prints only the outer columns of a wide table, so the estimates come first.
    estimates = {key: columns[key] for key in ("mean", "sd", "lower", "upper")}
    table = pd.DataFrame({**estimates, "site_1": first, "site_2": second, **columns}, index)
    return Graph(labels.names, pairs, table, name, draws, signed)


def _by_pair(values: np.ndarray, pairs: np.ndarray, leading: int) -> np.ndarray:
    """Couplings in any of their forms, as a last axis that runs over the pairs."""
    if values.ndim == leading + 2:
        return values[..., pairs[:, 0], pairs[:, 1]]
    return values if values.ndim > leading else np.repeat(values[..., None], len(pairs), -1)


def _switch_of(posterior: Posterior, source: lsl.Node, pairs: np.ndarray) -> lsl.Var | None:
    """The spike-and-slab variable of which one effect switches each edge, if there is one."""
    found = {n.var for n in upstream([source]) if n.var and "inclusion_rate" in n.var.info}
    if len(found) != 1:
        return None
    if (effect := found.pop()) is not source.var:
        # Each effect alone, and then none: just one of these may switch an edge on.
        count, shape = effect.value.size, effect.value.shape
        alone = np.eye(count + 1, count, dtype=effect.value.dtype).reshape(-1, *shape)
        strong = {k: v[0, 0] for k, v in posterior.draws.items() if posterior.model.vars[k].strong}
        made = jax.vmap(lambda on: evaluate({"edges": source}, strong | {effect.name: on}))(alone)
        if np.any(np.count_nonzero(_by_pair(np.asarray(made["edges"]), pairs, 1), axis=0) != 1):
            return None
    return effect
