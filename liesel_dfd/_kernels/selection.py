"""The Goose kernel of `spike_and_slab`. Saved results name it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd
from liesel.goose.kernel import DefaultTransitionInfo, TransitionOutcome

from .._estimation.cut import find_cut
from .._jax.program import inline, stage
from .._model.graph import is_sampled, key_of, upstream
from .._model.nodes import loss_nodes
from .._model.supports import own_scale
from .quadratic import approximate
from .sparse_bundles import Bundles
from .sparse_chain import advance, first_state, uniforms_needed
from .sparse_moves import beta_from
from .sparse_space import Selected, SparseSpace

MOST_PARTNERS = 1000
_BETA_TRIES = 64


class SelectionKernel(gs.GibbsKernel):
    """Samples selected effects and their inclusion rates, and moves partners along with them.

    Partners that are among the position keys have no other kernel, and are sampled here too.
    """

    error_book: ClassVar[dict[int, str]] = {0: "no errors", 1: "log-probability is not finite"}

    def __init__(
        self, position_keys: Sequence[str], selected: list[Selected], estimates: Mapping[str, Any]
    ) -> None:
        super().__init__(position_keys, None)  # type: ignore[arg-type]
        model = selected[0].effect.model
        assert model is not None
        drawn = {*position_keys} - {key for part in selected for key in (part.name, part.rate)}
        owned = [model.vars[name] for name in sorted(drawn) if model.vars[name].strong]
        space = self._space = SparseSpace(selected, owned or _partners_under_nuts(model))
        sampled = {name for name, var in model.vars.items() if is_sampled(var)}
        self._has_others = bool(sampled - {*position_keys, *(part.name for part in selected)})

        values = model.extract_position(space.keys)
        log_density = partial(space.log_density, model.update_state)
        quadratic = approximate(log_density, space.starts(values, estimates), space.slab(values))
        length = self._length = len(quadratic.centre) if owned else space.count
        curvature = np.ascontiguousarray(quadratic.curvature[:length, :length])
        self._bundles = Bundles.of(space.leader, curvature)
        self._quadratic = quadratic._replace(curvature=curvature)
        self._centre = np.pad(quadratic.centre[: space.count], (0, length - space.count))

    def init_state(self, prng_key: Any, model_state: Any) -> Any:
        slope = self._quadratic.slope[: self._length] * (not self._has_others)
        return first_state(self._centre, slope)

    def transition(self, prng_key: Any, kernel_state: Any, model_state: Any, epoch: Any) -> Any:
        space, quadratic = self._space, self._quadratic
        values = self.model.extract_position(space.keys, model_state)
        update, x = partial(self.model.update_state, model_state=model_state), space.vector(values)
        log_density = partial(inline, stage(partial(space.log_density, update), x))
        z = quadratic.to_z(x)[: self._length]

        def to_x(new: jax.Array) -> jax.Array:
            step = quadratic.partner_step(jnp.pad(new - z, (0, len(x) - len(z))))
            return jnp.concatenate([new[: space.count], x[space.count :] + step])

        drift: Any = 0.0
        if self._has_others:
            # Other kernels change the slope from draw to draw. No move here changes this point.
            slope = jax.grad(lambda z: log_density(to_x(z)))(self._centre)
            drift = jnp.nan_to_num(slope, posinf=0, neginf=0)
        needed = uniforms_needed(len(z), self._bundles)
        uniforms = _uniforms(prng_key, needed + 2 * _BETA_TRIES * len(space.selected), z.dtype)
        new, kernel_state, value, accepted = advance(
            uniforms[:needed],
            lambda z: log_density(to_x(z)),
            z,
            kernel_state,
            quadratic.curvature,
            drift,
            space.priors(values, len(z)),
            self._bundles,
            gs.EpochType.is_adaptation(epoch.config.type),
        )
        position, tries = (
            space.position(to_x(new))[0],
            uniforms[needed:].reshape(-1, 2, _BETA_TRIES),
        )
        for i, part in enumerate(space.selected):
            if part.beta is not None:
                on = position[part.name].ravel()[part.leaders] != 0
                count = jnp.sum(on, dtype=z.dtype)
                rate = beta_from(tries[i], part.beta[0] + count, part.beta[1] + len(on) - count)
                position[part.rate] = jnp.clip(rate, 1e-6, 1 - 1e-6).astype(values[part.rate].dtype)
            position[part.name] = part.write(position[part.name], values | position, prng_key)
        code, moved = ~jnp.isfinite(value), jnp.any(new != z)
        info = DefaultTransitionInfo(code.astype(int), accepted, moved.astype(int))
        return TransitionOutcome(info, kernel_state, update(position))


def _uniforms(prng_key: Any, count: int, dtype: Any) -> jax.Array:
    # One call of Philox compiles in a fraction of the time that splitting keys takes.
    key = jax.random.wrap_key_data(jax.random.key_data(prng_key)[:2], impl="philox4x32")
    edge = jnp.finfo(dtype).epsneg
    return jax.random.uniform(key, (count,), dtype, edge, 1 - edge)


def has_fixed_spread(var: lsl.Var) -> bool:
    """Whether no sampled variable enters the prior, other than through a normal prior's mean."""
    if (prior := var.dist_node) is None:
        return True
    inputs = [*prior.inputs, *prior.kwinputs.values()]
    if prior.distribution is tfd.Normal:
        inputs = [prior.kwinputs.get("scale") or prior.inputs[1]]
    return not any(node.var and is_sampled(node.var) for node in upstream(inputs))


def _partners_under_nuts(model: lsl.Model) -> list[lsl.Var]:
    """The variables of `attach_nuts` that act on the data, smallest first, while there is room.

    Those in a hierarchy are left out: a quadratic does not fit their funnel.
    """
    losses = loss_nodes(model)
    acting = {*find_cut(losses, is_sampled).shapes} if losses else set()
    for dist in (var.dist_node for var in model.observed.values()):
        if dist is not None and dist not in losses:
            acting |= {*map(key_of, upstream([*dist.inputs, *dist.kwinputs.values()]))}
    free = [
        var
        for var in model.vars.values()
        if (getattr(var.inference, "kernel_group", None) or "").startswith("_dfd_nuts")
        and (whole := own_scale(var) or var).name in acting
        and "inclusion_rate" not in whole.info
        and has_fixed_spread(var)
    ]
    free.sort(key=lambda var: (np.size(var.value), var.name))
    sizes = np.cumsum([np.size(var.value) for var in free])
    return [var for var, size in zip(free, sizes, strict=True) if size <= MOST_PARTNERS]
