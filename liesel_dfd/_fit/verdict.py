"""Whether draws suffice, and if they do not, whether more of them would help."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import liesel.model as lsl
import numpy as np

from .._engine.chains import Record, errors_in
from .._model.graph import upstream
from .._model.labels import entry_labels
from .._model.supports import is_discrete
from .._reports.mixing import ess_and_rhat
from .._reports.posterior import Posterior
from .._reports.posterior_statistics import by_entry

MAX_RHAT = 1.01
FEWEST_DRAWS = 8
# An indicator with a probability below this, or as close to 1, is nearly constant.
_RARE = 0.1
# The share of transitions that may fail, and how many show that beyond doubt.
_FAILED_SHARE, _FAILED_COUNT = 0.02, 20
_DEEPEST_SHARE = 0.9
_DEPTH, _DIVERGENT = "maximum tree depth", "divergent transition"
_REMEDIES = {
    _DIVERGENT: "Write hierarchical effects as mean + sd * z, use tighter priors, or call "
    "dfd.attach_nuts(model, da_target_accept=0.99) before fitting",
    _DEPTH: "Give weakly identified parameters tighter priors, or call dfd.attach_nuts(model, "
    "max_treedepth=12) before fitting",
}


class Verdict(NamedTuple):
    """What the draws so far show."""

    ess: float
    rhat: float
    slowest: str
    """The entry that is furthest from the goal."""
    fault: str | None
    """Why more draws cannot help, and what to do."""
    notes: tuple[str, ...] = ()

    def shortfall(self, ess: float) -> float:
        """How many times as many draws the goal needs. Both 1 / ESS and R-hat - 1 fall as 1 / n."""
        return max(ess / self.ess, (self.rhat - 1) / (MAX_RHAT - 1))

    def meets(self, ess: float) -> bool:
        return bool(self.fault is None and self.ess >= ess and self.rhat <= MAX_RHAT)


def judge(
    model: lsl.Model, record: Record, kernels: Mapping[str, tuple[Any, Sequence[str]]], ess: float
) -> Verdict:
    posterior = Posterior(model, record.positions)
    reported = posterior.variables(None)
    sampled = {name: draws for name, draws in posterior.draws.items() if model.vars[name].strong}
    if fault := next(_faults(model, reported, sampled), None):
        return Verdict(np.nan, np.nan, "", fault)
    verdict = _precision(posterior, reported, ess)
    for name in sorted(sampled.keys() & reported.keys()):
        still = _still(sampled[name]).all(0)
        if still.any() and (still.all() or not _is_discrete(model.vars[name])):
            note = f"{still.sum():,} of {still.size:,} entries of {name} never moved"
            verdict = verdict._replace(notes=(*verdict.notes, note))
    for identifier, (kind, keys) in kernels.items():
        for message, failed in _failures(record.infos[identifier], kind).items():
            verdict = _with_failures(verdict, ess, message, failed, keys)
    return verdict


def _is_discrete(var: lsl.Var) -> bool:
    return "inclusion_rate" in var.info or (var.strong and is_discrete(var))


def _can_rest(var: lsl.Var) -> bool:
    """Whether a variable may rightly keep one value for long, as an excluded effect does."""
    above = {node.var for node in upstream([var.value_node]) if node.var}
    return any(
        _is_discrete(v) for v in above if v.parameter or v.inference or "inclusion_rate" in v.info
    )


def _still(draws: np.ndarray) -> np.ndarray:
    """Whether each entry kept one value, shape (chain, entries)."""
    return (draws == draws[:, :1]).all(1).reshape(len(draws), -1)


def _faults(
    model: lsl.Model, reported: Mapping[str, np.ndarray], sampled: Mapping[str, np.ndarray]
) -> Iterator[str]:
    for name, draws in reported.items():
        if not np.isfinite(draws).all():
            yield f"Some draws of {name!r} are not finite. Check its prior and its calculation"
    stills = {name: _still(draws) for name, draws in sampled.items() if draws.size}
    nothing_moves = all(still.all() for still in stills.values())
    for name, still in stills.items():
        var, first = model.vars[name], sampled[name][:, 0].reshape(still.shape)
        apart = (still.all(0) & (first != first[0]).any(0)).any()
        if any(map(_is_discrete, (var, *var.all_output_vars()))):
            # A discrete value may be certain, but then all chains agree on it.
            frozen = np.full(len(still), nothing_moves or (apart and still.all()))
        else:
            frozen = still.all(1) | apart
        if frozen.any():
            yield (
                f"{frozen.sum()} of {len(frozen)} chains are frozen: {name!r} never moved. Check "
                "its kernel and its starting value, and see model.diagnose()"
            )


def _precision(posterior: Posterior, reported: Mapping[str, np.ndarray], goal: float) -> Verdict:
    labels, names, columns = posterior.labels(), [], []
    for name, draws in reported.items():
        entries, can_rest = by_entry(draws), _can_rest(posterior.model.vars[name])
        own = entry_labels(draws.shape[2:], labels.get(name))
        own = [f"{name}[{label}]" if label else name for label in own]
        names += own
        columns.append(_mixing(entries, can_rest))
        if can_rest and not np.isin(entries, (0, 1)).all():
            names += [f"the inclusion of {entry}" for entry in own]
            columns.append(_mixing(entries != 0, can_rest))
    ess, rhat, weight = np.concatenate(columns, axis=1)
    sizes, rhats = ess / weight, 1 + (rhat - 1) * weight
    need = np.maximum(goal / sizes, (rhats - 1) / (MAX_RHAT - 1))
    excused = (weight < 1) & ((ess < goal) | (rhat > MAX_RHAT))
    notes = ("Nearly constant entries need less, and count here by their Monte Carlo error",)
    slowest = names[need.argmax()]
    return Verdict(sizes.min(), rhats.max(), slowest, None, notes if excused.any() else ())


def _mixing(draws: np.ndarray, can_rest: bool) -> np.ndarray:
    """Each entry's ESS and R-hat, and the share of the goal that holds for it.

    A nearly constant entry need only be as precise as an indicator of probability `_RARE`. Its
    Monte Carlo variance is p (1 - p) / ESS, where p is the share of its unusual draws.
    """
    columns = np.tile([[np.inf], [1.0], [1.0]], len(draws))
    moving = np.flatnonzero((draws != draws[:, :1, :1]).any((1, 2)))
    draws = draws[moving]
    ess, rhat = ess_and_rhat(draws)
    columns[:2, moving] = np.where(np.isnan(rhat), [[np.inf], [1.0]], [ess, rhat])
    if can_rest and len(moving):
        flat = draws.reshape(len(draws), -1)
        usual = np.sort(flat)[:, flat.shape[1] // 2, None]
        unusual = np.minimum((flat != usual).mean(1), _RARE)
        columns[2, moving] = unusual * (1 - unusual) / (_RARE * (1 - _RARE))
    return columns


def _failures(info: Any, kind: Any) -> dict[str, np.ndarray]:
    """Where each kind of error arose. Goose joins the messages of simultaneous ones with +."""
    found: dict[str, Any] = {}
    for messages, where in errors_in(info, kind):
        for message in messages.split(" + "):
            found[message] = found.get(message, False) | where
    return found


def _with_failures(
    verdict: Verdict, ess: float, message: str, failed: np.ndarray, keys: Sequence[str]
) -> Verdict:
    report = (
        f'The kernel of {", ".join(keys)} reported "{message}" in {failed.sum():,} of '
        f"{failed.size:,} draws"
    )
    if message == _DEPTH:
        # Short trajectories are slow but not wrong.
        grave = failed.mean() > _DEEPEST_SHARE and verdict.shortfall(ess) > 2
    else:
        # Nor is a proposal that IWLS had to make in another way.
        certain = failed.sum() >= _FAILED_COUNT or verdict.meets(ess)
        grave = certain and failed.mean() > _FAILED_SHARE and "fallback to" not in message
    if grave and verdict.fault is None:
        remedy = _REMEDIES.get(message, "Mend that kernel, or leave its variables to NUTS")
        return verdict._replace(fault=f"{report}. {remedy}")
    return verdict._replace(notes=(*verdict.notes, report))
