"""Posterior draws, as the functions that read them accept them."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from pathlib import Path
from typing import Any

import liesel.goose as gs
import liesel.model as lsl
import numpy as np

from .._jax.progress import progress
from .._model.graph import key_of, upstream
from .._model.nodes import LossNode
from .._model.signature import difference


class ConvergenceWarning(UserWarning):
    """The draws of a `Fit` do not suffice, so what is made from them may be wrong."""


class Analysis(ABC):
    """What reports need of a `Fit`."""

    @property
    @abstractmethod
    def model(self) -> lsl.Model: ...

    @property
    @abstractmethod
    def results(self) -> gs.SamplingResults: ...

    @abstractmethod
    def _precision(self) -> AbstractContextManager[Any]:
        """Sets JAX to the precision in which the model was built."""


def doubt_about(results: Any) -> str:
    """The verdict of the `Fit` that results come from, if it has not converged."""
    return getattr(results, "not_converged", "")


def warn_of(doubt: str) -> None:
    if doubt:
        package = str(Path(__file__).parents[1] / "_")
        warnings.warn(doubt, ConvergenceWarning, skip_file_prefixes=(package,))


def takes_fit[Report](function: Callable[..., Report]) -> Callable[..., Report]:
    """Let a function of a model and its results take a `Fit` for both, or for the results."""

    @wraps(function)
    def report(target: Any, *args: Any, **options: Any) -> Report:
        fit = next((given for given in (target, *args) if isinstance(given, Analysis)), None)
        with progress("Reading the draws"), nullcontext() if fit is None else fit._precision():
            if isinstance(target, Analysis):
                # A few functions take new rows by position too.
                spare = function.__code__.co_argcount - 2
                drawn = any(isinstance(given, Analysis | gs.SamplingResults) for given in args)
                if drawn or len(args) > spare or {"results", "samples"} & options.keys():
                    raise TypeError(
                        f"A Fit has its own results, so {function.__name__} takes only named "
                        "options with it. For other draws, pass fit.model."
                    )
                target, args = target.model, (target.results, *args)
            elif fit is not None:
                if isinstance(target, lsl.Var) and target.model is None:
                    target = fit.model.vars.get(target.name, target)
                args = (fit.results, *args[1:])
            return function(target, *args, **options)

    return report


def posterior_of(samples: Any, model: lsl.Model) -> dict[str, np.ndarray]:
    """Arrays by variable name, from the model's own sampling results or from any mapping."""
    if isinstance(samples, Analysis):
        samples = samples.results
    if isinstance(samples, gs.SamplingResults):
        signature = getattr(samples, "model_signature", None)
        if found := signature and difference(model, signature):
            raise ValueError(
                f"The results come from a model with {found}. Pass the model that was sampled. To "
                "use the draws with this one on purpose, pass results.get_posterior_samples()."
            )
        warn_of(doubt_about(samples))
        samples = samples.get_posterior_samples()
    if not isinstance(samples, Mapping):
        raise TypeError(
            "Expected a Fit, or a model with the results of LieselMCMC or a dict of draws by "
            f"variable name, but got {type(samples).__name__}."
        )
    return {name: np.asarray(value) for name, value in samples.items()}


def flat_draws(node: LossNode, samples: Any) -> tuple[dict[str, np.ndarray], tuple[int, ...]]:
    """The draws that a node's inputs depend on, along one first axis; and their leading shape."""
    if samples is None:
        return {}, ()
    assert node.model is not None
    posterior = posterior_of(samples, node.model)
    above = upstream(node.energy_inputs.values(), posterior)
    current = {key_of(n): np.asarray(n.value) for n in above if key_of(n) in posterior}
    if not current:
        raise ValueError(
            f"None of the samples {sorted(posterior)} feeds {node.title}. Are they from this model?"
        )
    for var in (n.var for n in above if n.var and n.var.name in posterior):
        if (source := var.info.get("set_through")) and source.name not in posterior:
            raise ValueError(
                f"This model calculates {var.name!r} from {source.name!r}, because a covariate "
                f"lies far from zero. Give {source.name!r} in its place."
            )
    unknown = sorted(posterior.keys() - node.model.vars.keys() - node.model.nodes.keys())
    absent = {key_of(n) for n in above if n.var and n.var.strong and n.var.parameter} - {*current}
    if unknown and absent:
        raise ValueError(
            f"The samples name {unknown}, which the model does not have, and lack its "
            f"parameters {sorted(absent)}. Check the spelling."
        )
    leading = {posterior[k].shape[: posterior[k].ndim - v.ndim] for k, v in current.items()}
    lead = leading.pop()
    if leading or any(posterior[k].shape != (*lead, *v.shape) for k, v in current.items()):
        raise ValueError(
            f"The samples have shapes { ({k: posterior[k].shape for k in current}) }, but the "
            f"variables have { ({k: v.shape for k, v in current.items()}) }. Each must be its "
            "variable's shape after the same leading axes, such as (chain, draw)."
        )
    if lead and (
        lacking := [k for k in sorted(absent) if node.model.vars[k].inference is not None]
    ):
        raise ValueError(
            f"The samples hold {sorted(posterior)} but no draws of {lacking}, which {node.title} "
            "needs too. Keep them when sampling, or add them to the dict."
        )
    return {k: typed_like(v, posterior[k].reshape(-1, *v.shape)) for k, v in current.items()}, lead


def typed_like(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """New values in the type of the old, unless that would round them to whole numbers."""
    return new.astype(old.dtype) if old.dtype.kind == "f" or np.all(new % 1 == 0) else new


def require_results(results: Any, function: str) -> None:
    if results is None:
        raise TypeError(f"{function} needs a Fit, or a model and its results; got only a model.")


def check_sizes(**options: Any) -> None:
    for option, value in options.items():
        if value is not None and not (isinstance(value, int | np.integer) and value > 0):
            raise ValueError(f"`{option}` must be a positive whole number, but got {value!r}.")
