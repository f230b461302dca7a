"""Which entries of an input the data of each group can tell.

A group that never shows a level puts that item's thresholds at infinity, so their difference from
another group's would be the prior's doing. If an item never varies in a group, or two are never
seen together, the group says nothing of their couplings either.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import Inputs, Layout, Shapes
from .._core.grouped import BY, Grouped
from .._core.mixed_space import Mixed
from .._data.observations import Observations
from .._jax.program import compiled

# Counts and measures are probed at this many values.
_PROBES = 3


def comparable_entries(
    energy: Grouped, seen: Observations, inputs: Inputs, layout: Layout, shapes: Shapes
) -> dict[str, np.ndarray]:
    """For each input and the shape of its difference, booleans of shape (groups, *that shape)."""
    count, space = len(energy.names), energy.space
    found = {name: np.ones((count, *shape), bool) for name, shape in shapes.items()}
    if space.keeps_total or len(seen.site_shape) > 1:
        # Such sites have no parameters of their own.
        return found
    highest = np.broadcast_to(space.highest or 0, layout.sites)
    levels, apart = _shown(seen, np.asarray(inputs[BY]), count)
    constant = levels < 2
    lacking = (highest > 0) & (levels < _shown(seen, np.zeros(len(seen.codes)), 1)[0])
    if not (constant.any() or lacking.any() or apart.any()):
        return found
    for name, reach in _reach(energy, inputs, layout, shapes, highest).items():
        alone, paired = reach & (reach.sum(0) == 1), reach & (reach.sum(0) == 2)
        # A curve through the levels, unlike a threshold for each, does without one of them.
        free = alone.sum(1) >= highest
        untold = ((constant | (lacking & free)) @ alone) | (constant @ paired)
        first, second = paired.argmax(0), len(paired) - 1 - paired[::-1].argmax(0)
        untold |= paired.any(0) & apart[:, first, second]
        found[name] = ~untold.reshape(found[name].shape)
    return found


def _shown(seen: Observations, groups: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """By group: how many values each site shows, and which pairs are never seen at once."""
    known = np.ones(seen.codes.shape, bool) if seen.gaps is None else ~seen.gaps
    levels, apart = [], []
    for group in range(count):
        own = (groups == group) & (seen.rows.mass() > 0)
        y, cells = seen.codes[own], known[own]
        levels.append(
            [len(np.unique(column[kept])) for column, kept in zip(y.T, cells.T, strict=True)]
        )
        cells = cells[: 1 if seen.gaps is None else None].astype(np.float32)
        apart.append(cells.T @ cells == 0)
    return np.array(levels), np.array(apart)


def _reach(
    energy: Grouped, inputs: Inputs, layout: Layout, shapes: Shapes, highest: np.ndarray
) -> Mapping[str, np.ndarray]:
    """Whether each entry's term of log q involves each site, shape (sites, entries)."""
    own = energy.of_group(layout.row_inputs(inputs, 0), 0)
    zeros = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    space = energy.space
    centres, scales = (space.centres, space.scales) if isinstance(space, Mixed) else (0.0, 1.0)
    origin = jnp.zeros(layout.sites) + np.asarray(centres)

    @jax.grad
    def slopes(added: Inputs, y: jax.Array) -> jax.Array:
        values = own | {name: own[name] + part for name, part in added.items()}
        return energy.inner.log_q(layout.observation(y), **values)

    def changed(y: jax.Array) -> Inputs:
        without = jax.lax.map(
            lambda at: slopes(zeros, y.at[at].set(origin[at])), jnp.arange(len(y))
        )
        return jax.tree.map(lambda a, b: ~jnp.isclose(a, b), without, slopes(zeros, y))

    values = np.arange(1, max(highest.max(), _PROBES) + 1, dtype=np.float32)[:, None]
    states = np.unique(np.where(highest > 0, np.minimum(values, highest), values), axis=0)
    states = (centres + states * scales).astype(np.float32)
    program = compiled(changed, states[0], quick=True)
    parts = [jax.device_get(program(state)) for state in states]
    return {k: np.any([part[k] for part in parts], 0).reshape(layout.sites, -1) for k in shapes}
