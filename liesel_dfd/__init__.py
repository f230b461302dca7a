"""Bayesian inference for discrete models with intractable normalising constants."""

from . import _migrations  # noqa: F401 - lets old pickles find their classes
from ._calibration.calibrate import Calibration, calibrate
from ._core.simulator import SimulationError
from ._core.spaces import Binary, Categorical, Counts, Cyclic, FixedTotal, Ordinal
from ._data.encode import Encoded, encode
from ._engine.mcmc import LieselMCMC
from ._estimation.basin import IllPosedError
from ._estimation.minima import ConvergenceError
from ._estimation.point_estimate import Estimate, minimize
from ._families.base import Accepts, Family, Prior
from ._families.cmp import CMP
from ._families.count_mrf import CountMRF
from ._families.exponential import ExponentialFamily
from ._families.hypergeometric import NoncentralHypergeometric
from ._families.ising import Ising
from ._families.lattice import Lattice
from ._families.mixed import MixedMRF
from ._families.ordinal import OrdinalMRF
from ._families.potts import Potts
from ._fit.bytecode import load_model
from ._fit.compare import cross_validate
from ._fit.fit import fit
from ._fit.predictability import predictability
from ._fit.result import Fit, load
from ._kernels.attach_nuts import attach_nuts
from ._kernels.conjugate import attach_conjugate_gibbs
from ._kernels.gibbs import attach_gibbs
from ._model.horseshoe import horseshoe
from ._model.named_losses import DFD, LogisticRatio, Pseudolikelihood
from ._model.nodes import LossNode
from ._model.not_calibrated import NotCalibratedError
from ._model.response import response
from ._model.spike import spike_and_slab
from ._reports.centrality import centrality, compare_centrality
from ._reports.checks import PredictiveCheck, predictive_check
from ._reports.differences import differences, overall_difference
from ._reports.draws import ConvergenceWarning
from ._reports.export import to_arviz
from ._reports.network import adjacency, to_networkx
from ._reports.plots.centrality import plot_centrality
from ._reports.plots.checks import plot_check
from ._reports.plots.differences import plot_differences
from ._reports.plots.effects import plot_effect
from ._reports.plots.intervals import plot_intervals, plot_temperatures
from ._reports.plots.lattice import plot_lattice
from ._reports.plots.matrices import plot_couplings, plot_evidence
from ._reports.plots.networks import network_layout, plot_network
from ._reports.pointwise import pointwise_loss
from ._reports.predict import predict
from ._reports.simulate import impute, simulate
from ._reports.summaries import edges, summary

__all__ = [
    "CMP",
    "DFD",
    "Accepts",
    "Binary",
    "Calibration",
    "Categorical",
    "ConvergenceError",
    "ConvergenceWarning",
    "CountMRF",
    "Counts",
    "Cyclic",
    "Encoded",
    "Estimate",
    "ExponentialFamily",
    "Family",
    "Fit",
    "FixedTotal",
    "IllPosedError",
    "Ising",
    "Lattice",
    "LieselMCMC",
    "LogisticRatio",
    "LossNode",
    "MixedMRF",
    "NoncentralHypergeometric",
    "NotCalibratedError",
    "Ordinal",
    "OrdinalMRF",
    "Potts",
    "PredictiveCheck",
    "Prior",
    "Pseudolikelihood",
    "SimulationError",
    "adjacency",
    "attach_conjugate_gibbs",
    "attach_gibbs",
    "attach_nuts",
    "calibrate",
    "centrality",
    "compare_centrality",
    "cross_validate",
    "differences",
    "edges",
    "encode",
    "fit",
    "horseshoe",
    "impute",
    "load",
    "load_model",
    "minimize",
    "network_layout",
    "overall_difference",
    "plot_centrality",
    "plot_check",
    "plot_couplings",
    "plot_differences",
    "plot_effect",
    "plot_evidence",
    "plot_intervals",
    "plot_lattice",
    "plot_network",
    "plot_temperatures",
    "pointwise_loss",
    "predict",
    "predictability",
    "predictive_check",
    "response",
    "simulate",
    "spike_and_slab",
    "summary",
    "to_arviz",
    "to_networkx",
]
