"""Bayesian inference for discrete models with intractable normalising constants."""

from ._encode import Encoded, encode
from ._families.counts import CMP, CountMRF
from ._families.exponential import ExponentialFamily
from ._families.hypergeometric import NoncentralHypergeometric
from ._families.lattice import Lattice
from ._families.pairwise import Ising, OrdinalMRF, Potts
from ._inference.attach import attach_nuts
from ._inference.basin import IllPosedError
from ._inference.calibrate import Calibration, calibrate
from ._inference.conjugate import attach_conjugate_gibbs
from ._inference.fit import ConvergenceError
from ._inference.gibbs import attach_gibbs
from ._inference.mcmc import LieselMCMC
from ._inference.minimize import Estimate, minimize
from ._nodes import DFD, LogisticRatio, LossNode, Pseudolikelihood
from ._refusal import NotCalibratedError
from ._reports.checks import PredictiveCheck, predictive_check
from ._reports.compare import cross_validate
from ._reports.export import to_arviz
from ._reports.plots.checks import plot_check
from ._reports.plots.intervals import plot_intervals, plot_temperatures
from ._reports.plots.lattice import plot_lattice
from ._reports.plots.networks import plot_couplings, plot_network
from ._reports.pointwise import pointwise_loss
from ._reports.simulate import simulate
from ._reports.tables import edges, summary
from ._response import response
from ._selection import horseshoe, spike_and_slab
from ._simulation import SimulationError
from ._spaces import Binary, Categorical, Counts, Cyclic, FixedTotal, Ordinal

__all__ = [
    "CMP",
    "DFD",
    "Binary",
    "Calibration",
    "Categorical",
    "ConvergenceError",
    "CountMRF",
    "Counts",
    "Cyclic",
    "Encoded",
    "Estimate",
    "ExponentialFamily",
    "FixedTotal",
    "IllPosedError",
    "Ising",
    "Lattice",
    "LieselMCMC",
    "LogisticRatio",
    "LossNode",
    "NoncentralHypergeometric",
    "NotCalibratedError",
    "Ordinal",
    "OrdinalMRF",
    "Potts",
    "PredictiveCheck",
    "Pseudolikelihood",
    "SimulationError",
    "attach_conjugate_gibbs",
    "attach_gibbs",
    "attach_nuts",
    "calibrate",
    "cross_validate",
    "edges",
    "encode",
    "horseshoe",
    "minimize",
    "plot_check",
    "plot_couplings",
    "plot_intervals",
    "plot_lattice",
    "plot_network",
    "plot_temperatures",
    "pointwise_loss",
    "predictive_check",
    "response",
    "simulate",
    "spike_and_slab",
    "summary",
    "to_arviz",
]
