"""`attach_nuts`. Saved models name `Block`, `Jitter` and `build_kernel`."""

import inspect
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
from tensorflow_probability.substrates.jax import tf2jax

from .._estimation.basin import checked_minima
from .._estimation.hierarchy import levels_of
from .._estimation.unconstrained import Unconstrained
from .._jax.arrays import is_traced
from .._jax.progress import progress
from .._model.graph import upstream
from .._model.nodes import LossNode, loss_nodes
from .._model.supports import has_moving_support, is_box, is_discrete, own_scale, transformed
from .attach_selection import attach_selection
from .nuts import NUTSKernel
from .starts import Start, find_start


@dataclass(eq=False)
class Block:
    """The variables of one NUTS kernel, through which it finds their model when it is built."""

    variables: list[lsl.Var]
    check: bool
    options: dict[str, Any]
    starts: dict[str, np.ndarray] | None = None

    def estimates(self, model: lsl.Model) -> dict[str, np.ndarray]:
        """Refuse losses that cannot be sampled, and return what is known of their minima."""
        for node in loss_nodes(model):
            node.require_ready()
        nodes = list(filter(self._feeds, loss_nodes(model)))
        estimates = checked_minima(nodes) if self.check else {}
        for node in nodes:
            estimates |= node.correction.estimate if node.correction else {}
        return estimates

    def _feeds(self, node: LossNode) -> bool:
        return any(above.var in self.variables for above in upstream(node.kwinputs.values()))

    def prepare(self, model: lsl.Model) -> Start:
        space = Unconstrained.of(self.variables, levels_of(model, self.variables))
        start = find_start(model, space, self.estimates(model), self.options.get("mm_diag", False))
        self.starts = start.points
        return start


def build_kernel(position_keys: Sequence[str], block: Block) -> NUTSKernel:
    """The kernel factory. It runs when Goose builds an engine, so it sees the latest data."""
    model = next(var.model for var in block.variables if var.model is not None)
    variables = block.variables = [model.vars[name] for name in position_keys]
    start = block.prepare(model)
    reported = [var.name for var in map(own_scale, variables) if var is not None]
    return NUTSKernel([*start.space.shapes, *reported], start, **block.options)


def _between(points: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """For each seed, a point on the way from the mode to one of the points around it."""
    seeds, points = np.asarray(seeds), np.asarray(points)
    if seeds.ndim > 1:
        return np.stack([_between(points[0], seed) for seed in seeds])
    rng = np.random.default_rng(seeds)
    share = rng.uniform(0.5, 1)
    chosen = points[rng.integers(1, len(points))]
    return np.asarray(points[0] + share * (chosen - points[0]), points.dtype)


@dataclass(eq=False)
class Jitter:
    """A distribution of starting values, as `gs.MCMCSpec` takes one."""

    block: Block
    var: lsl.Var
    batch_shape = event_shape = tf2jax.TensorShape([])

    def sample(self, sample_shape: tuple[int, ...], seed: Any) -> Any:
        if self.block.starts is None:
            assert self.var.model is not None
            self.block.starts = self.block.prepare(self.var.model).points
        points = self.block.starts[self.var.name]
        seed = seed if isinstance(seed, np.ndarray) else jax.random.key_data(seed)
        if not is_traced(seed):
            return _between(points, seed)
        shape = jax.ShapeDtypeStruct(sample_shape, points.dtype)
        return jax.pure_callback(_between, shape, points, seed, vmap_method="expand_dims")


@progress("Checking the loss")
def attach_nuts(
    target: lsl.Model | lsl.Var | Iterable[lsl.Var],
    *,
    check: bool = True,
    order: int = 99,
    **kernel_kwargs: Any,
) -> None:
    """Give parameters one joint NUTS kernel, as an ordinary `gs.MCMCSpec`.

    Constrained parameters are sampled on an unconstrained scale, and reported under their own
    names on their own scale. Chains start apart, around the posterior mode.

    Parameters
    ----------
    target
        A model: all its parameters that have a prior and no spec yet. Or a variable, or
        several, to make a block of their own.
    check
        Whether to raise `IllPosedError` for a DFD whose minimum is missing or unsound.
    order
        Goose runs kernels by ascending order.
    **kernel_kwargs
        The options of `gs.NUTSKernel`, such as ``da_target_accept`` and ``max_treedepth``;
        ``mm_diag`` is False by default.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.CMP(), np.arange(20) % 5, temperature=1.0)])
    >>> dfd.attach_nuts(model, da_target_accept=0.9)
    >>> isinstance(model.vars["dispersion"].inference, gs.MCMCSpec)
    True
    """
    _check_options(kernel_kwargs)
    if isinstance(target, lsl.Model):
        model: lsl.Model | None = target
        free = (var for var in target.parameters.values() if var.inference is None)
        variables = [var for var in free if var.strong and var.has_dist]
        if not any(var.inference is not None for var in target.vars.values()) and not variables:
            raise ValueError(
                "No parameter of the model has a prior, so all would stay fixed. Make them with "
                "lsl.Var.new_param(value, lsl.Dist(...), name=...)."
            )
    else:
        named = [target] if isinstance(target, lsl.Var) else list(target)
        variables = list(dict.fromkeys(map(_to_sample, named)))
        model = next((var.model for var in variables if var.model is not None), None)
    for var in variables:
        if is_discrete(var):
            raise ValueError(
                f"NUTS cannot sample {var.name!r}, whose values ({var.value.dtype}) or prior are "
                "discrete. Start a continuous parameter at a float, such as 0.0; give a discrete "
                "one a kernel first, with dfd.attach_gibbs."
            )
    # The basin check needs such a variable's unconstrained version in the graph.
    variables = [var if is_box(var) else var.transform() for var in variables]
    block = Block(variables, check, kernel_kwargs)
    if model is not None:
        block.estimates(model)
    block.variables = [transformed(var) if has_moving_support(var) else var for var in variables]
    block.variables = attach_selection(block, model, order)
    arguments, group = {"block": block}, f"_dfd_nuts:{uuid.uuid4().hex}"
    for var in block.variables:
        jitter: Any = Jitter(block, var)
        var.inference = gs.MCMCSpec(build_kernel, arguments, group, jitter, "replacement", order)


def _to_sample(var: Any) -> lsl.Var:
    if not isinstance(var, lsl.Var):
        raise TypeError(f"Expected a model or variables, such as model.vars[name]; got {var!r}.")
    var = var.bijected_var if var.has_bijected_var else var
    if var.weak or var.observed:
        kind = "calculated" if var.weak else "observed"
        raise ValueError(f"{var.name!r} is {kind}. Attach NUTS to the parameters that it needs.")
    if var.inference is not None:
        raise ValueError(f"{var.name!r} has a kernel already. Set its `.inference = None` first.")
    return var


def _check_options(options: dict[str, Any]) -> None:
    known = set(inspect.signature(gs.NUTSKernel).parameters) - {"position_keys"}
    if unknown := set(options) - known:
        raise TypeError(f"Unknown kernel options {sorted(unknown)}. They are {sorted(known)}.")
    if not isinstance(depth := options.get("max_treedepth", 10), int) or not 1 <= depth <= 20:
        raise ValueError(f"`max_treedepth` must be a positive whole number up to 20: {depth!r}.")
    if not 0 < options.get("da_target_accept", 0.8) < 1:
        raise ValueError(f"`da_target_accept` must be in (0, 1): {options['da_target_accept']}.")
