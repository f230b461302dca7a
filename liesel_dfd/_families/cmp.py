"""Conway-Maxwell-Poisson counts."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from .._core.energy import Inputs, Layout
from .._core.spaces import Counts
from .._jax.arrays import AnyArray
from .base import Accepts, Family, Prior, by_site, log_factorial_ratio


def tails_fall(log_rate: AnyArray, dispersion: AnyArray) -> jax.Array:
    geometric = jnp.all(dispersion >= 0) & jnp.all(log_rate < 0)
    return jnp.all(dispersion > 0) | geometric


@dataclass(frozen=True, eq=False)
class CMP(Family):
    r"""The Conway-Maxwell-Poisson distribution.

    .. math:: \log q(y) = y \log\lambda - \nu \log y!

    Inputs: ``log_rate`` log λ and ``dispersion`` ν, each one number or one for each row. Data
    with several columns are independent counts, whose inputs may also be one for each column.
    ν = 1 is the Poisson, larger ν is underdispersed, and ν = 0 with λ < 1 is geometric.

    This is the scale of COMPoissonReg. λ is not the mean, which is about
    λ^(1/ν) - (ν - 1)/(2ν) unless it is small. So a slope on the log mean, as glmmTMB and mpcmp
    report it, is about the slope on ``log_rate`` divided by ν.

    Examples
    --------
    >>> float(dfd.CMP().log_q(jnp.array(3), log_rate=2.0, dispersion=0.0))
    6.0
    """

    kind: ClassVar[str] = "counts"
    space = Counts()

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        rule = Accepts([(), site_shape], [(), site_shape, (1,) * len(site_shape)])
        return {"log_rate": rule, "dispersion": rule}

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        return {
            "log_rate": Prior(y.shape[1:], 10.0, start=np.log(y.mean() + 0.5)),
            "dispersion": Prior(y.shape[1:], 5.0, True, 1.0),
        }

    def arrange(self, y: np.ndarray) -> np.ndarray:
        return y[:, 0] if y.shape[1] == 1 else y

    def log_q(self, y: jax.Array, log_rate: AnyArray, dispersion: AnyArray) -> jax.Array:
        return jnp.sum(y * log_rate - dispersion * gammaln(y + 1.0))

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        factorials = log_factorial_ratio(y[blocks], shift, layout)
        dispersion = by_site("dispersion", inputs, layout, blocks)
        return shift * by_site("log_rate", inputs, layout, blocks) - dispersion * factorials

    def normalisable(self, inputs: Inputs) -> AnyArray:
        return tails_fall(inputs["log_rate"], inputs["dispersion"])
