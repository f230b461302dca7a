"""Take the funnel out of a hierarchical prior.

A centred prior samples badly when data are weak, and a non-centred one when they are strong.
Given its parents, a normal variable z has a nearly normal posterior, so NUTS moves z's standard
score under that approximation, which suits both. Any approximation leaves the posterior exact.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd

from .._model.graph import distribution_at, evaluate, is_sampled, key_of, upstream
from .._model.nodes import loss_nodes
from .cut import find_cut


class Evidence(NamedTuple):
    """A normal stand-in for what the data say about each entry of the effect."""

    precision: Any
    pull: Any
    """The precision times the data's estimate."""


@dataclass(frozen=True, eq=False)
class Level:
    """A variable with a normal prior, and the effect offset + slope * z that the data see."""

    var: lsl.Var
    effect: lsl.Var

    def parts(self, position: Mapping[str, Any]) -> tuple[Any, Any, Any, Any]:
        """The prior's mean and sd, and the effect at that mean and its change over one sd."""
        assert self.var.dist_node is not None
        prior = distribution_at(self.var.dist_node, position)
        zeros = jnp.zeros(self.var.value.shape, self.var.value.dtype)
        mean, sd = zeros + prior.loc, zeros + prior.scale

        def effect(z: Any) -> Any:
            return evaluate({"": self.effect.value_node}, {**position, self.var.name: z})[""]

        return mean, sd, effect(mean), effect(mean + sd) - effect(mean)

    def approximation(self, position: Mapping[str, Any], evidence: Evidence) -> tuple[Any, Any]:
        """The mean and sd of z given its parents and the evidence."""
        mean, sd, offset, slope = self.parts(position)
        precision = 1 + slope**2 * evidence.precision
        score = slope * (evidence.pull - evidence.precision * offset) / precision
        return mean + sd * score, sd / jnp.sqrt(precision)


def evidence_from(
    parts: Any, score: np.ndarray, slope: np.ndarray, curvature: np.ndarray
) -> Evidence:
    """Read the evidence off the derivatives of minus the log-density in z's prior score."""
    _, _, offset, change = (np.asarray(part, float) for part in parts)
    with np.errstate(all="ignore"):
        precision = np.maximum(curvature - 1, 0) / change**2
        pull = precision * (offset + change * score) - (slope - score) / change
    usable = np.isfinite(pull) & (precision > 0)
    return Evidence(*(np.where(usable, a, 0).astype(parts[0].dtype) for a in (precision, pull)))


def levels_of(model: lsl.Model, variables: list[lsl.Var]) -> dict[str, Level]:
    """The lowest hierarchical levels among the variables of one kernel."""
    names, nodes = {var.name for var in variables}, loss_nodes(model)
    cut = find_cut(nodes, is_sampled).shapes if nodes else {}
    effects = [model.vars[name] for name in cut if name in model.vars and name not in names]
    levels: dict[str, Level] = {}
    parents: set[str] = set()
    for var in sorted(variables, key=lambda var: -np.size(var.value)):
        prior = var.dist_node
        if prior is None or prior.distribution is not tfd.Normal or var.name in parents:
            continue
        fitting = [e for e in effects if not e.has_bijected_var and cut[e.name] == var.value.shape]
        effect = next((e for e in fitting if var.name in _above([e.value_node])), var)
        others = _above([effect.value_node, *prior.inputs, *prior.kwinputs.values()]) - {var.name}
        shaped = np.broadcast_shapes(prior.init_dist().batch_shape, var.value.shape)
        if others & names and not others & set(levels) and shaped == var.value.shape:
            levels[var.name] = Level(var, effect)
            parents |= others
    return levels


def _above(nodes: list[lsl.Node]) -> set[str]:
    return {key_of(node) for node in upstream(nodes)}
