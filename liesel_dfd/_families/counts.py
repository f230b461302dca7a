"""Conway-Maxwell-Poisson counts, alone and in networks."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from .._energy import Inputs, Layout
from .._spaces import AnyArray, Counts, Space
from .base import Accepts, Family, by_site, log_factorial_ratio
from .pairwise import Network


def _tails_fall(log_rate: AnyArray, dispersion: AnyArray) -> jax.Array:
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

    @property
    def space(self) -> Space:
        return Counts()

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        rule = Accepts([(), site_shape], [(), site_shape, (1,) * len(site_shape)])
        return {"log_rate": rule, "dispersion": rule}

    def log_q(self, y: jax.Array, log_rate: AnyArray, dispersion: AnyArray) -> jax.Array:
        return jnp.sum(y * log_rate - dispersion * gammaln(y + 1.0))

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        factorials = log_factorial_ratio(y[blocks], shift, layout)
        dispersion = by_site("dispersion", inputs, layout, blocks)
        return shift * by_site("log_rate", inputs, layout, blocks) - dispersion * factorials

    def normalisable(self, inputs: Inputs) -> AnyArray:
        return _tails_fall(inputs["log_rate"], inputs["dispersion"])


@dataclass(frozen=True, eq=False)
class CountMRF(Network):
    r"""The Poisson and CMP graphical models of Matsubara et al. (2024).

    .. math:: \log q(y) = \sum_g (h_g y_g - \nu_g \log y_g!) - \sum_{g<h} R_{gh} y_g y_h

    Inputs: ``field`` h, of shape (sites,) or (rows, sites); ``repulsion`` R, in the forms that
    `Ising` takes for a coupling; ``dispersion`` ν, one number or one for each site. Without
    ``dispersion`` ν is 1: the Poisson graphical model.

    q has a normaliser only if no repulsion is negative, so the model cannot express positive
    dependence. Texts that add the pair term report -R.

    Parameters
    ----------
    edges
        As in `Ising`.
    """

    coupling_name: ClassVar[str] = "repulsion"

    @property
    def space(self) -> Space:
        return Counts()

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        sites = self.vector_size(site_shape)
        return {
            "field": Accepts([(sites,), ()], [(sites,), (1,)]),
            "repulsion": self.accepts_coupling(sites),
            "dispersion": Accepts([(sites,), ()], required=False),
        }

    def log_q(
        self, y: jax.Array, field: AnyArray, repulsion: AnyArray, dispersion: AnyArray = 1.0
    ) -> jax.Array:
        return CMP().log_q(y, field, dispersion) - self.pair_sum(y, repulsion)

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        inputs = {"dispersion": 1.0, **inputs}
        field = by_site("field", inputs, layout, blocks)
        log_rate = field - self.pull(y, inputs["repulsion"], blocks)
        factorials = log_factorial_ratio(y[blocks], shift, layout)
        return shift * log_rate - by_site("dispersion", inputs, layout, blocks) * factorials

    def normalisable(self, inputs: Inputs) -> AnyArray:
        repulsion = jnp.asarray(inputs["repulsion"])
        repels = jnp.all((jnp.triu(repulsion, 1) if repulsion.ndim == 2 else repulsion) >= 0)
        return repels & _tails_fall(inputs["field"], inputs.get("dispersion", 1.0))
