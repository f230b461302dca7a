"""Bayesian inference for discrete models with intractable normalising constants."""

from ._families.counts import CMP, CountMRF
from ._families.exponential import ExponentialFamily
from ._families.hypergeometric import NoncentralHypergeometric
from ._families.lattice import Lattice
from ._families.pairwise import Ising, OrdinalMRF, Potts
from ._nodes import DFD, LogisticRatio, LossNode, Pseudolikelihood
from ._refusal import NotCalibratedError
from ._simulation import SimulationError
from ._spaces import Binary, Categorical, Counts, Cyclic, FixedTotal, Ordinal
from ._encode import Encoded, encode
from ._inference.basin import IllPosedError
from ._inference.calibrate import Calibration, calibrate
from ._inference.conjugate import attach_conjugate_gibbs
from ._inference.fit import ConvergenceError
from ._inference.gibbs import attach_gibbs
from ._inference.attach import attach_nuts
from ._inference.mcmc import LieselMCMC
from ._inference.minimize import Estimate, minimize
from ._reports.pointwise import pointwise_loss
