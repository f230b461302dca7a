"""Networks of counts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import ALL, Inputs, Layout
from .._core.spaces import Counts
from .._jax.arrays import AnyArray
from .base import Accepts, Prior, Regression, by_site, log_factorial_ratio
from .cmp import CMP, tails_fall, tightness
from .cmp_distribution import Distribution, mean_at_rate
from .network import Network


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
    kind: ClassVar[str] = "counts"
    space = Counts()

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        sites = self.vector_size(site_shape)
        return {
            "field": Accepts([(sites,), ()], [(sites,), (1,)]),
            "repulsion": self.accepts_coupling(sites),
            "dispersion": Accepts([(sites,), ()], required=False),
        }

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        return self._priors(y, np.zeros((len(y), 0)))

    def _priors(self, y: np.ndarray, design: np.ndarray) -> dict[str, Prior]:
        """As for a CMP's log rate, the priors widen for tight counts and for large ones."""
        tight, log_mean = tightness(y, design), np.log(y.mean(0) + 0.5)
        repulsion = self.coupling_prior(y, 0.1 * tight / max(float(y.mean()), 1.0))
        start = repulsion.scale / tight / y.shape[1]
        return {
            "field": Prior(y.shape[1:], 2.5 * tight * max(1.0, log_mean.max()), start=log_mean),
            "repulsion": repulsion._replace(positive=True, start=start),
            "dispersion": Prior(y.shape[1:], 2.0 * tight, True, 1.0),
            "slopes": Prior((), 2.5 * tight, by_default=False),
        }

    def regression(self, site_shape: tuple[int, ...]) -> Regression:
        why = (
            "CountMRF takes no offset: its field is not a log mean, so a log exposure added to it "
            "would not scale the counts in proportion. Give the log exposure as a covariate, "
            "whose slopes are then estimated, or model independent counts with dfd.CMP()."
        )
        return Regression("field", no_offset=why, priors=self._priors)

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

    def _conditionals(self, y: jax.Array, inputs: Inputs, layout: Layout) -> tuple[Any, Any]:
        dispersion = by_site("dispersion", {"dispersion": 1.0, **inputs}, layout, ALL)
        log_rate = by_site("field", inputs, layout, ALL) - self.pull(y, inputs["repulsion"], ALL)
        return log_rate, dispersion

    def count_terms(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array:
        return -Distribution.with_rate(*self._conditionals(y, inputs, layout)).log_prob(y)

    def count_means(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array:
        return mean_at_rate(*self._conditionals(y, inputs, layout))

    def natural_parameters(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array:
        return jnp.stack(jnp.broadcast_arrays(*self._conditionals(y, inputs, layout)))

    def natural_terms(self, y: AnyArray, natural: jax.Array) -> jax.Array:
        return -Distribution.with_rate(*natural).log_prob(y)

    def normalisable(self, inputs: Inputs) -> AnyArray:
        repulsion = jnp.asarray(inputs["repulsion"])
        repels = jnp.all((jnp.triu(repulsion, 1) if repulsion.ndim == 2 else repulsion) >= 0)
        return repels & tails_fall(inputs["field"], inputs.get("dispersion", 1.0))
