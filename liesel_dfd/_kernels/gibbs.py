"""Gibbs kernels made from a user's transition function."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
from liesel.goose.kernel import DefaultTransitionInfo, TransitionOutcome
from liesel.goose.types import ModelState, Position

type Draw = Callable[..., Mapping[str, Any]]

# Goose keeps group names and variable names in one namespace.
_GROUP_PREFIX = "_dfd_gibbs:"
_NOT_FINITE, _NOT_WHOLE, _IMPOSSIBLE = 1, 2, 3


class CheckedGibbsKernel(gs.GibbsKernel):
    """A Gibbs kernel that reports an unusable draw and keeps the previous value instead."""

    error_book: ClassVar[dict[int, str]] = {
        0: "no errors",
        _NOT_FINITE: "draw is NaN or infinite; previous value kept",
        _NOT_WHOLE: "draw does not fit the integer or boolean variable; previous value kept",
        _IMPOSSIBLE: "log-probability is not finite at the draw; previous value kept",
    }

    def __init__(self, position_keys: Sequence[str], draw: Draw, identifier: str = "") -> None:
        self._draw = _with_model_argument(draw)
        super().__init__(position_keys, self._checked_draw, identifier)

    def _checked_draw(self, prng_key: jax.Array, model_state: ModelState) -> Position:
        drawn = self._draw(prng_key, model_state, self.model)
        return _check_names_and_shapes(drawn, self.position(model_state))

    def transition(
        self, prng_key: jax.Array, kernel_state: Any, model_state: ModelState, epoch: Any
    ) -> TransitionOutcome:
        """Draw new values for all of the kernel's variables, and take all or none of them."""
        old = self.position(model_state)
        drawn = self._checked_draw(prng_key, model_state)
        new = {name: drawn[name].astype(jnp.result_type(old[name])) for name in old}
        new_state = self.model.update_state(Position(new), model_state)

        finite = whole = jnp.array(True)
        for name, value in new.items():
            finite &= jnp.all(jnp.isfinite(drawn[name]) & jnp.isfinite(value))
            if not jnp.issubdtype(value.dtype, jnp.inexact):
                whole &= jnp.all(value == drawn[name])
        # A chain that starts at an impossible point must be free to move.
        was_possible = jnp.isfinite(self.model.log_prob(model_state))
        impossible = was_possible & ~jnp.isfinite(self.model.log_prob(new_state))
        code = jnp.select([~finite, ~whole, impossible], [_NOT_FINITE, _NOT_WHOLE, _IMPOSSIBLE])
        moved = code == 0

        def choose(after: Any, before: Any) -> Any:
            # Nodes that the draw does not reach, the data above all, need no copy.
            return before if after is before else jnp.where(moved, after, before)

        info = DefaultTransitionInfo(code, moved.astype(float), moved.astype(int))
        return TransitionOutcome(info, kernel_state, jax.tree.map(choose, new_state, model_state))


def attach_gibbs(var: lsl.Var | Iterable[lsl.Var], draw: Draw, *, order: int = 99) -> None:
    """
    Sample one variable, or several as a block, with your own Gibbs transition.

    Sets ``inference`` on each variable, before or after the model is built. Call it before
    :func:`attach_nuts`, which takes every parameter that has no spec yet.

    Parameters
    ----------
    var
        A named variable, or several that ``draw`` updates together.
    draw
        ``draw(prng_key, model_state)`` returns ``{name: value}`` for exactly these variables,
        drawn from their full conditional. If it has a third required parameter, that receives
        the model interface, with ``extract_position``, ``update_state`` and ``log_prob``.
        It must be traceable by JAX.
    order
        Kernels run by ascending ``order`` within an iteration.

    Notes
    -----
    Draws are cast to the variable's dtype. A draw that is not finite, is fractional for an
    integer variable, or makes the log-probability non-finite appears in Goose's error summary,
    and the chain keeps its previous value.

    Starting values are not jittered, since only ``draw`` knows which values are valid; Goose
    logs a note on that. The chains part at their first draw.

    Examples
    --------
    >>> p = lsl.Var.new_param(0.5, lsl.Dist(tfd.Beta, 1.0, 1.0), name="p")
    >>> y = lsl.Var.new_obs(jnp.array([1, 0, 1]), lsl.Dist(tfd.Bernoulli, probs=p), name="y")
    >>> def draw_p(prng_key, model_state, model):
    ...     y = model.extract_position(["y"], model_state)["y"]
    ...     return {"p": jax.random.beta(prng_key, 1 + y.sum(), 1 + (1 - y).sum())}
    >>> dfd.attach_gibbs(p, draw_p)
    >>> model = lsl.Model([y])
    >>> gs.LieselMCMC(model).get_kernel_list()
    [CheckedGibbsKernel(['p'], identifier='')]
    """
    block: list[Any] = (
        list(var) if isinstance(var, Iterable) and not isinstance(var, str) else [var]
    )
    if not block:
        raise ValueError("attach_gibbs needs at least one variable, but got none.")
    for member in block:
        check_attachable(member, order, "attach_gibbs")
    names = [member.name for member in block]
    if not all(names) or len(set(names)) < len(names):
        raise ValueError(
            f"draw returns values by name, so each variable needs a name of its own; got {names}."
        )
    if len({member.model for member in block} - {None}) > 1:
        raise ValueError(f"{names} belong to different models. Take them all from one model.")
    _with_model_argument(draw)

    # Goose requires the members of a group to share the very same dictionary.
    kernel_kwargs = {"draw": draw}
    group = _GROUP_PREFIX + ",".join(names) if len(names) > 1 else None
    for member in block:
        member.inference = gs.MCMCSpec(CheckedGibbsKernel, kernel_kwargs, group, order=order)


def check_attachable(var: object, order: object, caller: str) -> None:
    """Raise unless ``var`` can take a Gibbs spec with this ``order``."""
    if not isinstance(var, lsl.Var):
        raise TypeError(f"{caller} needs an lsl.Var, such as model.vars[name], but got {var!r}.")
    if not isinstance(order, int):
        raise TypeError(f"order must be an integer, but got {order!r}.")
    if var.observed:
        raise ValueError(
            f"{var.name!r} is observed, so it is not sampled. Pass a parameter to {caller}."
        )
    if var.has_bijected_var or var.auto_transform:
        raise ValueError(
            f"{var.name!r} is transformed, but Gibbs draws are on the original scale. Call "
            f"{caller} before attach_nuts, and give the variable no bijector or auto_transform."
        )
    if var.weak:
        raise ValueError(
            f"{var.name!r} is weak: it is calculated from other variables and cannot be set. "
            f"Pass the parameter that it is calculated from to {caller}."
        )
    if var.inference is not None:
        raise ValueError(
            f"{var.name!r} already has the inference spec {var.inference!r}. Call {caller} "
            "before attach_nuts, or set the variable's inference to None first."
        )


def _with_model_argument(draw: Draw) -> Draw:
    """Give either form of ``draw`` the signature ``(prng_key, model_state, model)``."""
    expected = "draw must take (prng_key, model_state) or (prng_key, model_state, model)"
    if not callable(draw):
        raise TypeError(f"{expected}, but {draw!r} is not a function.")
    signature = inspect.signature(draw)
    with suppress(TypeError):
        signature.bind("prng_key", "model_state")
        return lambda prng_key, model_state, model: draw(prng_key, model_state)
    with suppress(TypeError):
        signature.bind("prng_key", "model_state", "model")
        return draw
    raise TypeError(f"{expected}, but it takes {signature}.")


def _check_names_and_shapes(drawn: object, current: Mapping[str, Any]) -> Position:
    """Return the draw as arrays, if it matches the current position."""
    names = list(current)
    if not isinstance(drawn, Mapping):
        raise TypeError(
            f"draw must return a dictionary with the keys {names}, "
            f"but returned a {type(drawn).__name__}."
        )
    if set(drawn) != set(names):
        raise ValueError(
            f"draw must return exactly the keys {names}, but returned {list(drawn)}. "
            "To update several variables together, pass them all to attach_gibbs."
        )
    arrays = {}
    for name in names:
        try:
            arrays[name] = jnp.asarray(drawn[name])
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"draw must return an array for {name!r}, but returned {drawn[name]!r}."
            ) from error
        if arrays[name].shape != jnp.shape(current[name]):
            raise ValueError(
                f"draw returned shape {arrays[name].shape} for {name!r}, which has shape "
                f"{jnp.shape(current[name])}. Draw one value for each of its elements."
            )
    return Position(arrays)
