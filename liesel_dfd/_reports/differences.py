"""`differences` and `overall_difference`: how the groups of `by` differ."""

import itertools
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jax
import liesel.model as lsl
import numpy as np
import pandas as pd

from .._core.grouped import Grouped
from .._families.mixed import MixedMRF
from .._model.comparable import comparable_entries
from .._model.differences import differences_in
from .._model.graph import is_sampled, upstream
from .._model.labels import entry_labels, group_axes, site_labels
from .._model.nodes import LossNode, loss_node_of
from .._model.supports import bijector_of
from .blocks import block_factors, selected_edges
from .draws import takes_fit
from .evidence import any_included, chi_square, from_chi_square, savage_dickey
from .posterior import Posterior
from .posterior_statistics import Columns, by_entry, clear_if_included, excludes_zero
from .summaries import chosen_inputs, posterior_columns, warn_if_unsettled

STRONG_EVIDENCE = 10.0
_PRIOR_DRAWS = 1000
_FEWEST_DRAWS = 40


class Comparison:
    """The draws of one input's difference, with its entries along one axis."""

    def __init__(self, posterior: Posterior, node: LossNode, name: str) -> None:
        assert isinstance(node.energy, Grouped)
        self.posterior, self.groups = posterior, node.energy.names
        self.part = part = differences_in(node.energy_inputs)[name]
        count, *shape = part.informed.value.shape
        self.labels = entry_labels(tuple(shape), group_axes(node, name, part)[1:])
        draws = posterior.values(part.departures, f"the difference of {name}")
        draws = by_entry(node.family.identified(name, draws))
        self.sites = site_labels(node)
        mixed = isinstance(node.family, MixedMRF) and name == "coupling" and len(shape) == 1
        self.network: Any = node.family if mixed else None
        """The family, if its edges are other than its couplings."""
        self.departures = draws.reshape(count, -1, *posterior.leading)
        seen, inputs = node.observations, node.input_values()
        layout = node.own_layout(inputs)
        told = comparable_entries(node.energy, seen, inputs, layout, {name: tuple(shape)})[name]
        self.comparable = (told & np.asarray(part.informed.value)).reshape(count, -1)
        effect = part.effect.var
        self.switch = effect if effect and "inclusion_rate" in effect.info else None

    @cached_property
    def prior_sd(self) -> np.ndarray:
        """That of a normal difference with the prior's density at zero; NaN if that is unknown."""
        var, size = self.part.effect.var, len(self.labels)
        if var is None or var.dist_node is None or self.switch or bijector_of(var) is not None:
            return np.full(size, np.nan)
        parents = upstream([*var.dist_node.inputs, *var.dist_node.kwinputs.values()])
        prior, shape = var.dist_node.init_dist(), np.shape(var.value)
        if len(prior.event_shape) or any(n.var and is_sampled(n.var) for n in parents):
            return np.full(size, np.nan)
        # Two entries under one prior are equal with a density that is the mean of the prior's own.
        at = np.zeros((1, *shape), var.value.dtype)
        if len(self.groups) > 2:
            at = prior.sample(_PRIOR_DRAWS, seed=jax.random.key(0))
        density = np.broadcast_to(np.exp(prior.log_prob(at)).mean(0), shape).reshape(-1, size)
        return 1 / (np.sqrt(2 * np.pi) * density.mean(0))

    def columns(self, first: int, second: int, level: float, diagnose: bool) -> Columns:
        """Of the second group less the first."""
        draws = self.departures[second] - self.departures[first]
        told = self.comparable[first] & self.comparable[second]
        if self.network is None:
            found = self._of_entries(draws, self.prior_sd, level, diagnose)
        else:
            found, told = self._of_edges(np.moveaxis(draws, 0, -1), told, level, diagnose)
        for name in found.keys() - {"mean", "sd", "lower", "upper", "ess", "rhat"}:
            found[name] = np.where(
                told, found[name], False if found[name].dtype == bool else np.nan
            )
        return found | {"comparable": told}

    def _of_edges(
        self, coupling: np.ndarray, told: np.ndarray, level: float, diagnose: bool
    ) -> tuple[Columns, np.ndarray]:
        """In the data's units, and with each block as one edge."""
        family, sites = self.network, len(self.sites.names)
        draws = by_entry(family.edge_values(coupling, sites))
        found = self._of_entries(draws, family.edge_values(self.prior_sd, sites), level, diagnose)
        own = family, sites, coupling
        if self.switch is None:
            found["bayes_factor"] = block_factors(*own, found["bayes_factor"], self.prior_sd)
        if self.switch is None or len(self.groups) > 2:
            found["selected"] = selected_edges(*own, found["selected"], level)
        return found, np.bincount(family.edge_of(sites), told) > 0

    def _of_entries(
        self, draws: np.ndarray, prior_sd: np.ndarray, level: float, diagnose: bool
    ) -> Columns:
        found = posterior_columns(draws, level, diagnose, self.posterior, self.switch)
        if self.switch is None:
            found["bayes_factor"] = savage_dickey(found["mean"], found["sd"], prior_sd)
            found["selected"] = excludes_zero(found)
        elif len(self.groups) > 2:
            found["selected"] = clear_if_included(draws, level)
        return found

    def table(self, level: float, diagnose: bool) -> pd.DataFrame:
        tables = [
            pd.DataFrame(
                {"contrast": f"{self.groups[second]} - {self.groups[first]}"}
                | self.columns(first, second, level, diagnose),
                self.labels if self.network is None else self.network.edge_labels(self.sites),
            )
            for first, second in itertools.combinations(range(len(self.groups)), 2)
        ]
        table = pd.concat(tables).assign(scale=self.part.scale)
        return table.astype(dict.fromkeys(table.select_dtypes(bool), "boolean"))

    def overall(self) -> dict[str, Any]:
        told = self.comparable & (self.comparable.sum(0) > 1)
        entries, flat = told.any(0), self.departures.reshape(*told.shape, -1).astype(float)
        factor, capped = np.nan, False
        if entries.any() and self.switch is not None:
            blocks = self.switch.info.get("blocks", np.arange(len(entries))).ravel()
            own = np.unique(blocks[: len(entries)][entries], return_index=True)[1]
            factor, capped = any_included((flat != 0).any(0)[entries][own], self.switch.info)
        elif entries.any() and flat.shape[-1] >= _FEWEST_DRAWS:
            mean = np.sum(flat, 0, where=told[..., None]) / np.maximum(told.sum(0), 1)[:, None]
            moving = told & (np.ptp(flat - mean, axis=-1) > 0)
            # With two groups, the second's departures mirror the first's.
            moving[1:] &= len(self.groups) > 2
            draws, count = (flat - mean)[moving], told.sum(0)
            prior = np.broadcast_to(
                self.prior_sd**2 * (count - 1) / (2 * np.maximum(count, 1)), told.shape
            )
            # An entry that is left to its prior adds nothing to the statistic.
            informed = np.clip(1 - np.nan_to_num(draws.var(1) / prior[moving]), 0, 1).mean()
            statistic, freedom = chi_square(draws)
            factor = from_chi_square(statistic, max(informed * freedom, 1))
        return {
            "entries": int(entries.sum()),
            "bayes_factor": factor,
            "bayes_factor_capped": capped,
            "differ": bool(factor > STRONG_EVIDENCE),
        }


def comparisons(
    target: lsl.Var | lsl.Model, results: Any, variables: str | Iterable[str] | None
) -> dict[str, Comparison]:
    node = loss_node_of(target)
    if not (parts := differences_in(node.energy_inputs)):
        raise ValueError(f"There are no groups to compare in {node.title}. Fit it with `by=`.")
    posterior = Posterior(target, results)
    known = [name for name, part in parts.items() if posterior.sources(part.departures)]
    return {name: Comparison(posterior, node, name) for name in chosen_inputs(variables, known)}


@takes_fit
def differences(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    variables: str | Iterable[str] | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """The difference between each two groups of `by`, in each entry of each input.

    Parameters
    ----------
    target, results, level
        As in `summary`. A model must have one loss node.
    variables
        Inputs such as ``"coupling"``. By default, all that differ.

    Returns
    -------
    Rows by input and label, with the ``contrast``, its ``scale`` (identity, log or logit) and the
    columns of `summary`. The ``bayes_factor`` is for a difference against none. Under a smooth
    prior it is the Savage-Dickey ratio, and ``selected`` marks intervals that exclude zero. Where
    a group's data cannot tell an entry, as when it never shows a symptom, ``comparable`` is False:
    the entry has no Bayes factor and is never selected.

    Examples
    --------
    >>> frame = pd.DataFrame({"cough": [1, 0, 0, 1], "fever": [0, 1, 0, 1]})
    >>> model = lsl.Model([dfd.response(dfd.Ising(), frame, by=["m", "m", "w", "w"])])
    >>> draws = {"coupling_difference": np.random.default_rng(0).normal(1, 0.2, (2, 100, 1))}
    >>> dfd.differences(model, draws).loc["coupling"][["contrast", "selected"]].to_dict("index")
    {'cough-fever': {'contrast': 'w - m', 'selected': True}}
    """
    found = comparisons(target, results, variables)
    tables = {name: comparison.table(level, diagnose=True) for name, comparison in found.items()}
    return warn_if_unsettled(pd.concat(tables, names=["variable", "label"]))


@takes_fit
def overall_difference(target: lsl.Var | lsl.Model, results: Any = None) -> pd.DataFrame:
    """The evidence that the groups of `by` differ at all, in each input.

    Under `spike_and_slab`, it is the Bayes factor for at least one difference against none. Under
    a smooth prior it is the Bayes factor of their joint chi-square statistic, which averages over
    all sizes that the differences might have. The arguments are those of `summary`.

    Returns
    -------
    For each input: its number of comparable ``entries``, the ``bayes_factor``, whether the number
    of draws has ``capped`` that, and whether the groups ``differ`` by a factor above 10.

    Examples
    --------
    >>> frame = pd.DataFrame({"cough": [1, 0, 0, 1], "fever": [0, 1, 0, 1]})
    >>> model = lsl.Model([dfd.response(dfd.Ising(), frame, by=["m", "m", "w", "w"])])
    >>> draws = {"coupling_difference": np.random.default_rng(0).normal(1, 0.2, (2, 100, 1))}
    >>> dfd.overall_difference(model, draws)["differ"].to_dict()
    {'coupling': True}
    """
    found = {name: one.overall() for name, one in comparisons(target, results, None).items()}
    return pd.DataFrame.from_dict(found, orient="index").rename_axis("variable")
