"""Read off a model's graph which variables are effects of groups of rows, or are smoothed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
from scipy import linalg

from .._core.grouped import BY, BY_GROUP
from .._estimation.cut import Cut
from .._estimation.matrices import is_positive, whitening
from .._jax.arrays import flatten, unflatten
from .._jax.program import compiled
from .._model.graph import distribution_at, evaluate, is_sampled, key_of, upstream
from .._model.nodes import LossNode
from .._model.supports import is_discrete

# Groups are small if they have fewer rows than this, or fewer rows than there are groups.
_SMALL_GROUP = 30
_PROBES = 15


class Effect(NamedTuple):
    """A variable of the cut whose prior is normal, or is taken to be so."""

    name: str
    centre: np.ndarray
    penalty: np.ndarray
    """The prior's precision, which is zero along whatever the prior leaves free."""
    rank: int
    learnt: bool
    """Whether its scale is a parameter, so that only its shape is known."""


def rows_for_each(node: LossNode, cut: Cut) -> dict[str, float]:
    """For the variables that divide the rows into small groups, the rows that an entry reaches."""
    table = node.table()
    rows, places = int(table.observed.counted.sum()), cut.position(np.arange(len(cut.start)))
    sizes = {k: v.size for k, v in places.items() if v.size * max(v.size, _SMALL_GROUP) > rows}
    for name in node.energy_inputs.keys() - table.layout.per_row:
        # A coupling of rare events reaches few rows, but they are no group.
        # Nor are those of `by`.
        if name == node.energy.coupling_name or name.endswith(BY_GROUP):
            fixed = {key_of(above) for above in upstream([node.energy_inputs[name]])}
            sizes = {k: size for k, size in sizes.items() if k not in fixed}
    if not table.layout.per_row - {BY} or max(sizes.values(), default=0) < 2:
        return {}
    x, changed, found = cut.nudged(cut.start), _rows_changed(node, cut), {}
    for name, size in sizes.items():
        chosen = np.random.default_rng(0).permutation(places[name].ravel())[:_PROBES]
        reached = [changed(x, entry) for entry in chosen]
        # Unused levels reach no row, and a covariate reaches them all.
        reached = [count for count in reached if 0 < count <= rows / 2]
        if size > 1 and 4 * len(reached) > len(chosen):
            # Most groups may be small where most rows lie in large ones.
            typical = max(float(np.median(reached)), rows / size)
            if typical < max(size, _SMALL_GROUP) and 4 * size * np.mean(reached) > rows:
                found[name] = typical
    return found


def _rows_changed(node: LossNode, cut: Cut) -> Callable[[np.ndarray, Any], int]:
    """A count of the rows whose log-ratios change when some entries of a position do."""
    table = node.table()

    def ratios(x: jax.Array) -> jax.Array:
        return table.ratios(node.input_values({**cut.held, **cut.position(x)}))[0]

    program = compiled(ratios, cut.start, quick=True)

    def count(x: np.ndarray, entries: Any) -> int:
        moved = x.copy()
        moved[entries] = cut.nudged(cut.start, 0.3)[entries]
        change = np.nan_to_num(np.abs(np.asarray(program(moved)) - np.asarray(program(x))))
        by_row = table.by_observation(change.max((0, 1)))
        return int(table.observed.counted @ (by_row > 1e-3 * by_row.max()))

    return count


def without_scales(node: LossNode, cut: Cut, groups: list[str]) -> Cut:
    """Hold each variable that only scales the groups' effects, as sigma does in sigma * z."""
    changed, places = _rows_changed(node, cut), cut.position(np.arange(len(cut.start)))
    x = cut.nudged(cut.start)
    for name in groups:
        x[places[name]] = 0
    idle = [k for k in cut.shapes if k not in groups and not changed(x, places[k].ravel())]
    moving = np.concatenate([places[k].ravel() for k in cut.shapes if k not in idle])
    return replace(
        cut,
        shapes={k: shape for k, shape in cut.shapes.items() if k not in idle},
        held=cut.held | {k: x[places[k]].astype(cut.dtypes[k]) for k in idle},
        **{field: getattr(cut, field)[moving] for field in ("start", "lower", "upper")},
    )


def effects_of(node: LossNode, cut: Cut, groups: list[str]) -> list[Effect]:
    """The groups' effects, and all others under a hierarchical or smoothing prior.

    Priors that shrink each entry by itself, such as the horseshoe, are left to the sampler.
    """
    layout = node.own_layout()
    if not layout.per_row - {BY} and len(layout.site_shape) < 2:
        # All rows inform every entry, as they do for coins or couplings.
        return []
    above = {key_of(n): n for n in upstream(node.energy_inputs.values(), cut.shapes)}
    effects = []
    for name, shape in cut.shapes.items():
        size = int(np.prod(shape))
        effect = _normal_prior(above[name], name in groups) if size > 2 else None
        if effect is not None and name in groups and cut.held:
            effect = effect._replace(learnt=True)
        if effect is None and name in groups and _depends_on_others(above[name]):
            effect = Effect(name, np.zeros(size), np.eye(size) - 1 / size, size - 1, True)
        effects += [effect] if effect else []
    return effects


def _sampled_above(nodes: list[lsl.Node]) -> set[lsl.Var]:
    return {node.var for node in upstream(nodes) if node.var and is_sampled(node.var)}


def _prior_inputs(var: lsl.Var) -> list[lsl.Node]:
    return [*var.dist_node.inputs, *var.dist_node.kwinputs.values()] if var.dist_node else []


def _depends_on_others(node: lsl.Node) -> bool:
    sources = _sampled_above([node])
    return len(sources) > 1 or any(_sampled_above(_prior_inputs(var)) for var in sources)


def _normal_prior(node: lsl.Node, grouped: bool) -> Effect | None:
    """The prior of a node that is a normal variable, or is linear in one given a few others."""
    size, sources = np.size(node.value), _sampled_above([node])
    source = max(sources, key=lambda var: (np.size(var.value), var.name))
    prior = source.dist_node
    parents = (sources | _sampled_above(_prior_inputs(source))) - {source}
    if prior is None or np.size(source.value) != size or any(map(is_discrete, {source, *parents})):
        return None
    smoothing = len(prior.init_dist().event_shape) > 0
    if sum(np.size(var.value) for var in parents) >= size or not (parents or smoothing or grouped):
        return None
    variables = [source, *sorted(parents, key=lambda var: var.name)]
    shapes = {var.name: np.shape(var.value) for var in variables}

    def score_and_effect(point: jax.Array) -> jax.Array:
        position = unflatten(point, shapes)
        distribution = distribution_at(prior, position)
        score = jax.grad(lambda value: distribution.log_prob(value).sum())(position[source.name])
        return jnp.stack([score.ravel(), evaluate({"": node}, position)[""].ravel()])

    point = np.array(flatten({var.name: var.value for var in variables}, shapes))
    point[size:] += 0.1 * (point[size:] == 0)
    program = compiled(
        lambda point: (score_and_effect(point), jax.jacfwd(score_and_effect)(point)),
        point,
        quick=True,
    )

    def at(value: np.ndarray, others: np.ndarray) -> list[np.ndarray]:
        found = program(np.concatenate([value, others]).astype(point.dtype))
        score, effect, bend, slope = (part for pair in found for part in np.asarray(pair, float))
        # A singular precision has rounding errors in place of its zeros.
        return [score, effect, bend * (np.abs(bend) > 1e-7 * np.abs(bend[:, :size]).max()), slope]

    value, others = point[:size], point[size:]
    score, _, bend, slope = at(value, others)
    if not is_positive(-bend[:, :size], 1e-4) or not bend[:, :size].any():
        return None
    root = whitening(-bend[:, :size], 1e-6)
    mode = value + root @ (root.T @ score)
    _, _, far_bend, far_slope = at(value + 0.5, others)
    if not (
        _same(bend[:, :size], far_bend[:, :size]) and _same(slope[:, :size], far_slope[:, :size])
    ):
        return None

    def precision(bend: np.ndarray, slope: np.ndarray) -> np.ndarray:
        return _transformed(-bend[:, :size], slope[:, :size])

    _, centre, bend, slope = at(mode, others)
    penalty = precision(bend, slope)
    learnt = not _same(penalty, precision(*at(mode, 0.9 * others)[2:]))
    exchangeable = _same(penalty, penalty[0, 0] * np.eye(size))
    if not (learnt or smoothing or (grouped and exchangeable)):
        return None
    # The prior leaves free whatever its mean can follow, such as an intercept.
    means = slope[:, size:] + slope[:, :size] @ (root @ (root.T @ bend[:, size:]))
    means = means[:, np.abs(means).max(0, initial=0) > 1e-4]
    tied = penalty @ means @ whitening(means.T @ penalty @ means, 1e-6) if means.size else means
    rank = root.shape[1] - tied.shape[1]
    return Effect(key_of(node), centre, penalty - tied @ tied.T, rank, learnt)


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.allclose(first, second, rtol=1e-3, atol=1e-6 * np.abs(first).max()))


def _transformed(precision: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """The precision of slope @ z, from that of z."""
    if np.count_nonzero(slope) == np.count_nonzero(scale := np.diag(slope)) == len(slope):
        return precision / scale / scale[:, None]
    inverse = linalg.pinv(slope)
    return inverse.T @ precision @ inverse
