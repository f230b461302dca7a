"""`fit`: calibrate, attach kernels, and sample until the draws suffice."""

import copy
import os
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import jax
import liesel.goose as gs
import liesel.model as lsl

from .._calibration.calibrate import calibrate_nodes, calibration_of
from .._engine.files import writable
from .._engine.placement import Shard
from .._jax.progress import progress
from .._kernels.attach_nuts import Block, attach_nuts
from .._model.graph import upstream
from .._model.nodes import LossNode, loss_nodes
from .._model.not_calibrated import NotCalibratedError
from .._model.signature import difference, lasting_name
from . import storage
from .result import MAX_DRAWS, Fit, check_options
from .run import SHORT_ADAPTATION, Run


def fit(
    target: lsl.Model | lsl.Var | Iterable[lsl.Var],
    *,
    seed: int,
    ess: float = 400,
    num_chains: int = 4,
    max_draws: int = MAX_DRAWS,
    adaptation: int | None = None,
    save_path: str | os.PathLike[str] | None = None,
    shard: Shard = "chains",
    show_progress: bool = True,
) -> Fit:
    """Sample the posterior of any Liesel model until the draws suffice.

    On a copy of the model, it runs `calibrate` on each loss that has no temperature,
    `attach_nuts` on the parameters that have no kernel, and then `LieselMCMC`, until every
    quantity of `summary` has an R-hat of at most 1.01 and the effective sample size asked for.
    It stops early, with a `ConvergenceWarning`, if more draws cannot help. Ctrl-C stops it too,
    and it then returns the draws so far.

    Parameters
    ----------
    target
        A model, or its observed variables.
    seed
        A whole number. The same seed gives the same fit.
    ess
        The least bulk effective sample size. A nearly constant indicator need only be as precise
        as one with a probability of 0.1.
    num_chains
        At least 2.
    max_draws
        The most posterior draws in each chain.
    adaptation
        The length of the warm-up. By default it is 150; if that proves unsound, the run starts
        again with 500, and with smaller steps for the NUTS kernel that `fit` attached.
    save_path
        A file for checkpoints and the finished fit. If it exists, the run resumes from it, with
        this call's `ess` and `max_draws`. The file of another model, kernel or seed is refused.
    shard
        As in `LieselMCMC`.
    show_progress
        Whether to show progress after two seconds.

    Examples
    --------
    >>> flips = np.repeat([[0], [1]], [600, 200], axis=0)
    >>> fit = dfd.fit(dfd.response(dfd.Ising(), flips), seed=1)
    >>> fit.converged, dfd.summary(fit)["mean"].round(1).item()
    (True, -1.1)
    """
    if seed is None or ess is None:
        raise ValueError(f"`seed` and `ess` must be numbers, but got {seed!r} and {ess!r}.")
    check_options(ess, seed=seed, num_chains=num_chains, max_draws=max_draws, adaptation=adaptation)
    file = None if save_path is None else writable(save_path)
    with progress("Fitting", show=show_progress and jax.process_index() == 0):
        model = own_model(target)
        if file is not None and file.exists() and file.stat().st_size:
            run = _resumed(file, model, seed, num_chains, adaptation)
            assert run.chains is not None
            if ess != run.ess or run.chains.planned > max_draws:
                run.chains = run.chains.cut_short()
            run.ess, run.shard = ess, shard
        else:
            run = new_run(model, int(seed), num_chains, shard, adaptation, ess)
        run.file = file
        return Fit(run)._complete(lambda: run.until_enough(max_draws), "reached its limit")


def new_run(
    model: lsl.Model,
    seed: int,
    num_chains: int,
    shard: Shard,
    adaptation: int | None,
    ess: float,
    share: float = 1.0,
) -> Run:
    """Calibrate what has no temperature, and attach NUTS to what has no kernel, in place."""
    nodes = loss_nodes(model)
    if lacking := [node for node in nodes if not _is_ready(node)]:
        calibrate_nodes(lacking, seed=seed, share=share)
    calibration = calibration_of(lacking or nodes)
    own = {name for name, var in model.vars.items() if var.inference is not None}
    attach_nuts(model)
    attached = [k for k, var in model.vars.items() if var.inference and k not in own]
    options = seed, num_chains, shard, adaptation, ess, jax.config.jax_enable_x64
    return Run(model, calibration, *options, attached)


def own_model(target: Any) -> lsl.Model:
    """A model that nothing else refers to."""
    if isinstance(target, lsl.Model):
        return _copied(target, target.nodes.values())
    variables = list(target) if isinstance(target, list | tuple | set) else [target]
    if not variables or not all(isinstance(var, lsl.Var) for var in variables):
        raise TypeError(
            "Expected a model or its observed variables, such as dfd.response(family, data), but "
            f"got {type(target).__name__}."
        )
    models = {var.model for var in variables}
    if len(models) > 1:
        raise ValueError(f"{variables} belong to different models. Put them all in one.")
    if (model := models.pop()) is not None:
        return own_model(model)
    nodes = upstream(node for var in variables for node in var.nodes)
    return lsl.Model(_copied(variables, nodes), to_float32=not jax.config.jax_enable_x64)


def _copied[T](graph: T, nodes: Iterable[lsl.Node]) -> T:
    """A deep copy that shares the nodes' JAX arrays, which cannot change."""
    values = jax.tree.leaves([node.state for node in nodes])
    return copy.deepcopy(graph, {id(v): v for v in values if isinstance(v, jax.Array)})


def _is_ready(node: LossNode) -> bool:
    try:
        node.require_ready()
    except NotCalibratedError:
        return False
    return True


def _resumed(
    file: Path, model: lsl.Model, seed: int, num_chains: int, adaptation: int | None
) -> Run:
    run, nodes = Run.restored(storage.read(file)), loss_nodes(model)
    ready = [lasting_name(node) for node in nodes if _is_ready(node)]
    found = difference(model, run.signature, ready)
    by_default = run.calibration is not None and run.calibration.method == "sandwich"
    names = run.calibration.temperatures if run.calibration and by_default else {}
    calibrated = [lasting_name(run.model.vars[name].value_node) for name in names]
    if found is None and any(lasting_name(node) not in (*ready, *calibrated) for node in nodes):
        found = "another temperature or calibration"
    if found is None and (run.seed, run.num_chains) != (seed, num_chains):
        found = f"seed={run.seed} and num_chains={run.num_chains}"
    if found is None and _kernels(model) not in (
        _kernels(run.model),
        _kernels(run.model, run.attached),
    ):
        found = "other kernels or options for them"
    if found is None and adaptation not in (None, run.adaptation or SHORT_ADAPTATION):
        found = f"adaptation={run.adaptation or SHORT_ADAPTATION}"
    if found:
        raise ValueError(
            f"{file} holds a fit with {found}. Choose another `save_path`, delete the file, or "
            "open it with dfd.load."
        )
    return run


def _kernels(model: lsl.Model, without: Collection[str] = ()) -> list[str]:
    """Each variable's kernel, in words that are the same when the model is built again."""
    return sorted(
        repr((lasting_name(var.value_node), _described(var.inference)))
        for name, var in model.vars.items()
        if var.inference is not None and name not in without
    )


def _described(value: Any) -> Any:
    match value:
        case gs.MCMCSpec():
            return _described([value.kernel, value.kernel_kwargs, value.order])
        case Block():
            return _described(value.options)
        case partial():
            return _described([value.func, value.args, value.keywords])
        case FunctionType():
            return _described(value.__code__)
        case CodeType():
            return value.co_code, value.co_names, _described(value.co_consts)
        case dict():
            return _described(sorted(value.items()))
        case list() | tuple():
            return list(map(_described, value))
        case int() | float() | str() | type():
            return value
    return type(value).__name__
