"""Opens files that earlier releases saved. Nothing else in the package knows of old formats.

A pickle names each class and function by its module. Python imports this package before any of
its modules, so stand-ins for the modules of format 1 are in place when a pickle asks for one.
"""

import sys
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import jax

from ._families.cmp import CMP
from ._kernels.attach_nuts import Block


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
    "_inference.flips": {"_kernels.flips": "Lines"},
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
        "_model.spike": "Latent _effect=effect_of _spike=spike_of _is_included=is_included "
        "_latent_of=latent_of _select=select",
        "_model.horseshoe": "_shrunk",
        "_kernels.selection": "SelectionKernel",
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


def _stand_in(path: str, homes: dict[str, str]) -> None:
    module = sys.modules[path] = ModuleType(path)
    module.__path__ = []
    for home, names in homes.items():
        for name in (name.split("=") for name in names.split()):
            setattr(module, name[0], getattr(import_module(f".{home}", __package__), name[-1]))


for _path, _homes in _FORMAT_1.items():
    _stand_in(f"{__package__}.{_path}", _homes)
