"""One draw of the selection kernel, and what it learns during warm-up. Saved results name these."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import AnyArray
from .sparse_bundles import Bundles
from .sparse_moves import LogDensity, Priors, Surrogate, gibbs_blocks, glide, spreads

# A draw updates each coordinate at least this often, which makes it worth storing.
_SWEEPS = 4
# An update costs far less than the model, so a well accepted block may hold many sweeps.
_MOST_SWEEPS, _MOST_UPDATES = 16, 8000
_MOST_BLOCKS, _MOST_STEPS = 48, 32
_BLOCK_ACCEPTANCE, _GLIDE_ACCEPTANCE = 0.55, 0.75
# Warm-up starts with this many draws from the approximation itself.
_OPENING_DRAWS = 5


class SelectionState(NamedTuple):
    """Running means over warm-up, and the sizes of the two moves."""

    time: AnyArray
    centre: AnyArray
    slope: AnyArray
    factor_parts: AnyArray
    """The two sums in the regression of the real gradient on the approximation's."""
    log_size: AnyArray
    log_step: AnyArray


def _updates(length: int) -> int:
    """The most that one draw makes."""
    return max(min(_MOST_SWEEPS * length, _MOST_UPDATES), length)


def uniforms_needed(length: int, bundles: Bundles | None) -> int:
    # A run may start and end in the middle of a sweep.
    sweeps = 0 if bundles is None else _updates(length) // length + 2
    return 4 * _updates(length) + length + 3 + sweeps * length


def first_state(centre: np.ndarray, slope: np.ndarray) -> SelectionState:
    length = len(centre)
    state = 0, centre, slope, np.full(2, length), np.log(length), -np.log(length) / 4
    return SelectionState(*(np.asarray(part, centre.dtype) for part in state))


def advance(
    uniforms: jax.Array,
    log_density: LogDensity,
    z: jax.Array,
    state: SelectionState,
    curvature: AnyArray,
    drift: AnyArray,
    priors: Priors,
    bundles: Bundles | None,
    adapting: AnyArray,
) -> tuple[jax.Array, SelectionState, jax.Array, jax.Array]:
    """The next z and state, the log-density on the way, and the share of blocks accepted.

    `drift` is what other variables now add to the slope. It must not depend on z.
    """
    length, updates = len(z), _updates(len(z))
    ends = np.cumsum([4 * updates, length + 1, 2])
    for_blocks, for_glide, (lot, jitter), for_bundles = jnp.split(uniforms, ends)
    # It follows a change in the curvature, as when a variance leaves its starting value.
    factor = jnp.clip(state.factor_parts[0] / state.factor_parts[1], 1e-8, 1e8)
    surrogate = Surrogate(state.centre, state.slope + drift, curvature, factor)
    spread, opening = spreads(surrogate, priors), adapting & (state.time < _OPENING_DRAWS)

    size = jnp.where(opening, updates // 2, jnp.round(jnp.exp(state.log_size))).astype(jnp.int32)
    blocks = jnp.clip(min(_SWEEPS * length, updates) // size, 2, _MOST_BLOCKS)
    # Independent proposals would never leave a start that lies far out in their tails.
    start = jnp.where(adapting & (state.time == 0), state.centre * (priors.precision == 0), z)
    joint = bundles.updates(curvature, factor, priors.precision, for_bundles) if bundles else None
    runs = for_blocks.reshape(4, -1), blocks, size, opening
    (moved, value, slopes), accepted = gibbs_blocks(
        log_density, start, surrogate, priors, *runs, joint
    )
    z = jnp.where(jnp.isfinite(value), moved, z)

    # The worse the approximation, the more blocks there are, and the more the glide is needed.
    # With few coordinates, one heavy tail would not show in the acceptance.
    gliding, step = lot < blocks / 32 + 10 / length, jnp.exp(state.log_step)
    steps = jnp.minimum(jnp.ceil((0.5 + jitter) * 1.3 / step), _MOST_STEPS).astype(jnp.int32)
    evaluations = jnp.where(gliding, steps + 1, adapting)
    end, slope, glided = glide(log_density, z, priors, for_glide, step * spread, evaluations)

    gain = 2 / (state.time - _OPENING_DRAWS + 10)
    away, change = z - state.centre, slope - surrogate.slope
    expected = spread * (surrogate.slope - slopes) / factor
    parts = jnp.stack([-jnp.sum(spread * change * expected), jnp.sum(expected**2)])
    learnt = SelectionState(
        state.time,
        state.centre + gain * away,
        state.slope + gain * change,
        state.factor_parts + gain * (jnp.abs(parts) - state.factor_parts),
        jnp.clip(
            state.log_size + gain**0.5 * (accepted - _BLOCK_ACCEPTANCE), 0, np.log(updates // 2)
        ),
        jnp.minimum(state.log_step + gliding * 2 * gain**0.5 * (glided - _GLIDE_ACCEPTANCE), 0.5),
    )
    learning = adapting & ~opening & jnp.isfinite(value + parts.sum())

    def choose(new: Any, old: Any) -> jax.Array:
        return jnp.where(learning, new, old).astype(z.dtype)

    state = jax.tree.map(choose, learnt, state)._replace(time=state.time + adapting)
    return end, state, value, accepted
