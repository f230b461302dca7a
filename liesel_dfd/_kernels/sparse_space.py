"""The variables of the selection kernel as one vector: the effects, and then their partners."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np

from .._jax.arrays import flatten, float_type, unflatten
from .._model.graph import key_of
from .._model.supports import bijector_of, own_scale
from .quadratic import Slab
from .sparse_moves import Priors


class Selected:
    """How the kernel reads and writes one variable under `spike_and_slab`."""

    def __init__(self, latent: lsl.Var, beta: Any) -> None:
        """`beta` holds the two parameters of the inclusion rate's prior, if the kernel draws it."""
        prior, effect = latent.dist_node, own_scale(latent)
        assert prior is not None and effect is not None
        self.name, self.effect, self.prior_name = latent.name, effect, prior.name
        self.shape, self.size = np.shape(latent.value), np.size(latent.value)
        self.rate, self.scale, self.positive = self.settings(prior)
        self.blocks = np.ravel(effect.info.get("blocks", np.arange(self.size)))
        """For each effect, the first of those that are selected with it."""
        self.leaders = np.unique(self.blocks)
        # As an array it is an argument of compiled programs, not part of their code.
        self.beta = None if beta is None else jax.device_put(np.asarray(beta, float_type()))

    def settings(self, prior: lsl.Dist) -> tuple[str, str, bool]:
        """The keys of the rate and the scale, and whether effects are positive."""
        rate, scale, positive = prior.inputs[:3]
        return key_of(rate), key_of(scale), bool(positive.value)

    def read(self, values: Mapping[str, Any]) -> Any:
        return values[self.name]

    def trial(self, effects: Any) -> dict[str, Any]:
        """A position at which the model has these effects."""
        return {self.name: effects}

    def write(self, effects: Any, values: Mapping[str, Any], key: jax.Array) -> Any:
        return effects


class SparseSpace:
    """Partners are on an unconstrained scale."""

    def __init__(self, selected: list[Selected], partners: list[lsl.Var]) -> None:
        self.selected, self.count = selected, sum(part.size for part in selected)
        variables = [part.effect.bijected_var for part in selected] + partners
        self.shapes = {var.name: np.shape(var.value) for var in variables}
        starts = np.cumsum([0] + [part.size for part in selected])
        self.leader = np.concatenate(
            [at + p.blocks for at, p in zip(starts, selected, strict=False)]
        )
        self.keys = [*self.shapes, *(key for part in selected for key in (part.rate, part.scale))]
        self._dtypes = {var.name: jnp.result_type(var.value) for var in variables}
        self._bijectors = {v.name: b for v in partners if (b := bijector_of(v)) is not None}

    def vector(self, values: Mapping[str, Any]) -> jax.Array:
        """`values` has an entry for each of `keys`."""
        free = {part.name: part.read(values) for part in self.selected}
        # Multiplying makes a new array, for which TFP has no stale result in its cache.
        free |= {name: to.inverse(1 * values[name]) for name, to in self._bijectors.items()}
        return flatten({**values, **free}, self.shapes).astype(float_type())

    def starts(self, values: Mapping[str, Any], estimates: Mapping[str, Any]) -> list[np.ndarray]:
        """The vectors of the losses' own estimates, as far as there are any, and of `values`."""
        known = {
            k: np.asarray(v, self._dtypes[k]) for k, v in estimates.items() if k in self.shapes
        }
        for part in self.selected:
            if (estimate := estimates.get(part.effect.name)) is not None:
                known[part.name] = np.maximum(estimate, 0 if part.positive else -np.inf)
        given, estimated = (np.asarray(self.vector({**values, **more})) for more in ({}, known))
        return [np.where(np.isfinite(estimated), estimated, given), given]

    def position(self, x: jax.Array) -> tuple[dict[str, Any], Any]:
        """The effects and partners, and the map's log-determinant."""
        position = {k: v.astype(self._dtypes[k]) for k, v in unflatten(x, self.shapes).items()}
        log_det = 0.0
        for name, bijector in self._bijectors.items():
            log_det += bijector.forward_log_det_jacobian(position[name], position[name].ndim).sum()
            position[name] = bijector.forward(position[name])
        return position, log_det

    def log_density(self, update_state: Callable, x: jax.Array) -> jax.Array:
        """The model's log-density without the effects' prior."""
        position, total = self.position(x)
        for part in self.selected:
            position |= part.trial(position[part.name])
        state = update_state(position)
        total -= sum(state[part.prior_name].value.sum() for part in self.selected)
        return (state["_model_log_prob"].value + total).astype(x.dtype)

    def _by_effect(self, entries: Any, xp: Any = np, padding: int = 0, pad: int = 0) -> Any:
        """One value for each effect, from an entry for each variable."""
        shaped = map(xp.broadcast_to, entries, (part.shape for part in self.selected))
        flat = xp.concatenate([entry.ravel() for entry in shaped])
        return xp.pad(flat, (0, padding), constant_values=pad)

    def slab(self, values: Mapping[str, Any]) -> Slab:
        each = [(values[part.rate], values[part.scale], part.positive) for part in self.selected]
        rate, scale, positive = map(self._by_effect, zip(*each, strict=True))
        return Slab(rate, scale, positive, self.leader)

    def priors(self, values: Mapping[str, Any], length: int) -> Priors:
        """For the effects, and for as many partners as make up `length`."""
        parts, padding = self.selected, length - self.count

        def odds(part: Selected) -> tuple[Any, Any]:
            if part.beta is None:
                return values[part.rate], 1 - values[part.rate]
            return part.beta[0], part.beta[1] + len(part.leaders) - 1

        precision = self._by_effect([values[part.scale] ** -2.0 for part in parts], jnp, padding)
        return Priors(
            precision.astype(float_type()),
            self._by_effect([part.positive for part in parts], np, padding),
            self._by_effect(range(len(parts)), np, padding, -1),
            self._by_effect([odds(part)[0] for part in parts], jnp, padding, 1),
            self._by_effect([odds(part)[1] for part in parts], jnp, padding, 1),
            self._by_effect([part.beta is not None for part in parts], np, padding),
        )
