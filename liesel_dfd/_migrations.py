"""Opens files that earlier releases saved. Nothing else in the package knows of old formats.

A pickle names each class and function by its module. Python imports this package before any of
its modules, so stand-ins for the modules of format 1 are in place when a pickle asks for one.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np

from ._families.cmp import CMP
from ._kernels import selection, sparse_space
from ._kernels.attach_nuts import Block
from ._model.graph import key_of


class _CMPOnRate(CMP):
    """In format 1, covariates acted on the log rate."""

    link = "rate"

    def __new__(cls) -> Any:
        return CMP("rate") if cls is _CMPOnRate else super().__new__(cls)


# By module of format 1: the modules that hold its names today. "old=new" marks a new name.
_FORMAT_1 = {
    "_correction": {"_core.correction": "Correction Stretch"},
    "_encode": {"_data.encode": "Encoded"},
    "_families.counts": {"_migrations": "CMP=_CMPOnRate", "_families.count_mrf": "CountMRF"},
    "_families.pairwise": {
        "_families.network": "Network",
        "_families.ising": "Ising",
        "_families.ordinal": "OrdinalMRF",
        "_families.potts": "Potts",
    },
    "_hidden_nodes": {"_model.data_node": "DataNode", "_model.calibrated": "WatchNode _Unchanged"},
    "_inference": {},
    "_inference.attach": {
        "_kernels.attach_nuts": "Jitter build_kernel",
        "_migrations": "Block=_Block",
    },
    "_inference.calibrate": {"_calibration.calibrate": "Calibration"},
    "_inference.conjugate": {"_kernels.conjugate": "ConjugateGibbsKernel"},
    "_inference.flips": {"_migrations": "Lines"},
    "_inference.gibbs": {"_kernels.gibbs": "CheckedGibbsKernel"},
    "_inference.metric": {"_kernels.metric": "Metric"},
    "_inference.minimize": {"_estimation.point_estimate": "Estimate"},
    "_inference.nuts": {"_kernels.nuts": "NUTSKernel", "_migrations": "NUTSState=_NUTSState"},
    "_log_q": {"_core.log_q": "LogQ"},
    "_nodes": {
        "_model.nodes": "LossNode _checked_temperature",
        "_model.named_losses": "DFD LogisticRatio Pseudolikelihood",
    },
    "_observations": {"_data.observations": "Observations"},
    "_predictive": {"_model.predictive": "Predictive"},
    "_private": {"_model.liesel_internals": "_Guarded"},
    "_response": {"_model.regression": "_Centre _Predictor"},
    "_selection": {
        "_migrations": "Latent _effect _spike _latent_of _select SelectionKernel",
        "_model.spike": "_is_included=is_included",
        "_model.horseshoe": "_shrunk",
    },
    "_spaces": {"_core.spaces": "Binary Categorical Counts Cyclic FixedTotal Labels Ordinal"},
}


class _Block(Block):
    """Format 1 could ask NUTS for several transitions to a draw, which only thinned the chain."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {k: v for k, v in state["options"].items() if k != "transitions_per_draw"}
        vars(self).update(state, options=options)


@dataclass
class _NUTSState:
    """A recorded state of the NUTS kernel of format 1, which was a named tuple."""

    metric: Any
    averaging: Any
    draws: Any
    slopes: Any

    def __new__(cls, *fields: Any, **named: Any) -> "_NUTSState":
        state = super().__new__(cls)
        vars(state).update(zip(cls.__annotations__, fields, strict=False))
        return state


jax.tree_util.register_dataclass(_NUTSState)
# In format 1, a spike-and-slab effect is a function of a continuous latent value, which NUTS moves:
# zero while that lies within ±`_WIDTH` slab sds, and its excess otherwise.
_WIDTH = 0.5
# In float32, which JAX keeps as it is when x64 is switched on or off between two fits.
_GRID = np.linspace(-1, 1, 1025, dtype=np.float32)
_PEAKS = np.concatenate(
    [-np.geomspace(1e3, 1e-2, 100), np.geomspace(1e-2, 30, 100)], dtype=np.float32
)


def _bump(place: Any) -> Any:
    """The spike's log-density on (-1, 1), up to a factor. Kinks would slow NUTS down."""
    return (1 - place**2) ** 2


def _effect(latent: Any, scale: Any) -> Any:
    return latent - jnp.clip(latent, -_WIDTH * scale, _WIDTH * scale)


def _latent_of(effect: Any, scale: Any) -> Any:
    return effect + _WIDTH * scale * (effect > 0) - _WIDTH * scale * (effect < 0)


def _spike(rate: Any) -> jax.Array:
    """The height of the bump and the log-density at its foot, which meets the slab's."""

    def log_mass(peak: Any) -> jax.Array:
        heights = jnp.exp(peak[..., None] * _bump(_GRID))
        return jnp.log(_WIDTH * jnp.trapezoid(heights, _GRID))

    wanted = jnp.log((1 - rate) / rate * np.sqrt(2 * np.pi))
    peak = jnp.interp(wanted, log_mass(jnp.asarray(_PEAKS)), _PEAKS)
    return jnp.stack([peak, jnp.log1p(-rate) - log_mass(peak)]).astype(rate.dtype)


@dataclass(frozen=True)
class Latent:
    """The distribution of the latent values."""

    rate: Any
    spike: Any
    scale: Any
    event_shape = ()

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return jnp.shape(self.scale)

    def log_prob(self, latent: jax.Array) -> jax.Array:
        place = jnp.abs(latent) / (_WIDTH * self.scale)
        excluded = self.spike[1] + self.spike[0] * _bump(jnp.minimum(place, 1))
        included = jnp.log(self.rate / np.sqrt(2 * np.pi)) - (_WIDTH * (place - 1)) ** 2 / 2
        return jnp.where(place <= 1, excluded, included) - jnp.log(self.scale)

    def inside(self, shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
        """Latent values of excluded effects."""
        heights = jnp.exp(self.spike[0] * _bump(_GRID))
        below = jnp.cumsum(heights) - (heights + heights[0]) / 2
        place = jnp.interp(jax.random.uniform(seed, shape) * below[-1], below, _GRID)
        return place.astype(self.spike.dtype) * _WIDTH * self.scale

    def sample(self, sample_shape: Any = (), seed: Any = None) -> jax.Array:
        shape, keys = (*sample_shape, *self.batch_shape), jax.random.split(seed, 3)
        slab = self.scale * jax.random.normal(keys[0], shape, self.spike.dtype)
        included = jax.random.bernoulli(keys[1], self.rate, shape)
        return jnp.where(included, _latent_of(slab, self.scale), self.inside(shape, keys[2]))


def _select(latent: Any, scale: Any, included: Any, probe: Any) -> Any:
    return included * _effect(latent, scale) + probe


vars(_select)["parts"] = 0, 2


class _SelectedLatent(sparse_space.Selected):
    def settings(self, prior: lsl.Dist) -> tuple[str, str, bool]:
        return key_of(prior.inputs[0]), key_of(prior.inputs[2]), False

    def read(self, values: Mapping[str, Any]) -> Any:
        return _effect(values[self.name], values[self.scale])

    def trial(self, effects: Any) -> dict[str, Any]:
        probe = self.effect.value_node.kwinputs["probe"]
        return {self.name: jnp.zeros_like(effects), probe.name: effects}

    def write(self, effects: Any, values: Mapping[str, Any], key: jax.Array) -> Any:
        rate, scale = values[self.rate], values[self.scale]
        inside = Latent(rate, _spike(rate), scale).inside(self.shape, key)
        return jnp.where(effects != 0, _latent_of(effects, scale), inside)


class SelectionKernel(selection.SelectionKernel):
    def __init__(self, position_keys: Sequence[str], effect: lsl.Var, beta: Any) -> None:
        super().__init__(position_keys, [_SelectedLatent(effect.bijected_var, beta)], {})


class Lines(NamedTuple):
    """The state of that kernel."""

    shifts: Any
    curvature: Any


def _stand_in(path: str, homes: dict[str, str]) -> None:
    module = sys.modules[path] = ModuleType(path)
    module.__path__ = []
    for home, names in homes.items():
        for name in (name.split("=") for name in names.split()):
            setattr(module, name[0], getattr(import_module(f".{home}", __package__), name[-1]))


for _path, _homes in _FORMAT_1.items():
    _stand_in(f"{__package__}.{_path}", _homes)
