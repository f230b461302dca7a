"""Opens files that earlier releases saved. Nothing else in the package knows of old formats.

A pickle names each class and function by its module. Python imports this package before any of
its modules, so stand-ins for the modules of format 1 are in place when a pickle asks for one.
"""

import sys
from types import ModuleType
from typing import Any

from ._calibration.calibrate import Calibration
from ._core import correction, log_q, spaces
from ._data.encode import Encoded
from ._data.observations import Observations
from ._estimation.point_estimate import Estimate
from ._families import cmp, count_mrf, ising, network, ordinal, potts
from ._kernels import attach_nuts, conjugate, flips, gibbs, metric, nuts, selection
from ._model import hidden_nodes, horseshoe, liesel_internals, nodes, predictive, response, spike


def _same(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_FORMAT_1: dict[str, dict[str, Any]] = {
    "_correction": _same(correction, "Correction Stretch"),
    "_encode": {"Encoded": Encoded},
    "_families.counts": {"CMP": cmp.CMP, "CountMRF": count_mrf.CountMRF},
    "_families.pairwise": {
        "Network": network.Network,
        "Ising": ising.Ising,
        "OrdinalMRF": ordinal.OrdinalMRF,
        "Potts": potts.Potts,
    },
    "_hidden_nodes": _same(hidden_nodes, "DataNode WatchNode _Unchanged"),
    "_inference": {},
    "_inference.attach": _same(attach_nuts, "Block Jitter build_kernel"),
    "_inference.calibrate": {"Calibration": Calibration},
    "_inference.conjugate": _same(conjugate, "ConjugateGibbsKernel"),
    "_inference.flips": _same(flips, "Lines"),
    "_inference.gibbs": _same(gibbs, "CheckedGibbsKernel"),
    "_inference.metric": _same(metric, "Metric"),
    "_inference.minimize": {"Estimate": Estimate},
    "_inference.nuts": _same(nuts, "NUTSKernel NUTSState"),
    "_log_q": _same(log_q, "LogQ"),
    "_nodes": _same(nodes, "LossNode DFD LogisticRatio Pseudolikelihood _checked_temperature"),
    "_observations": {"Observations": Observations},
    "_predictive": _same(predictive, "Predictive"),
    "_private": _same(liesel_internals, "_Guarded"),
    "_response": _same(response, "_Centre _Predictor"),
    "_selection": {
        **{f"_{name}": getattr(spike, name) for name in ("is_included", "latent_of", "select")},
        **{"_effect": spike.effect_of, "_spike": spike.spike_of, "_shrunk": horseshoe._shrunk},
        **{"Latent": spike.Latent, "SelectionKernel": selection.SelectionKernel},
    },
    "_spaces": _same(spaces, "Binary Categorical Counts Cyclic FixedTotal Labels Ordinal"),
}

for _path, _contents in _FORMAT_1.items():
    _module = sys.modules[f"{__package__}.{_path}"] = ModuleType(f"{__package__}.{_path}")
    vars(_module).update(_contents, __path__=[])
