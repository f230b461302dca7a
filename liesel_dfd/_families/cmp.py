"""Conway-Maxwell-Poisson counts."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd
from jax.scipy.special import expit, gammaln, logit

from .._core.energy import ALL, Inputs, Layout
from .._core.losses import softplus
from .._core.spaces import Counts
from .._jax.arrays import AnyArray
from .base import Accepts, Family, Prior, Regression, by_site, log_factorial_ratio
from .cmp_distribution import Distribution, mean_at_rate


def tails_fall(log_rate: AnyArray, dispersion: AnyArray) -> jax.Array:
    geometric = jnp.all(dispersion >= 0) & jnp.all(log_rate < 0)
    return jnp.all(dispersion > 0) | geometric


def tightness(y: np.ndarray, design: np.ndarray) -> float:
    """A rough dispersion, at least 1, from Pearson residuals about a log-linear fit."""
    counts, found = y.reshape(len(y), -1) + 0.5, [1.0]
    x = np.column_stack([np.ones(len(y)), design - design.mean(0)])
    for column in counts.T:
        root = np.sqrt(column)
        fitted = x @ np.linalg.lstsq(x * root[:, None], root * np.log(column))[0]
        squares = np.sum(column * (np.log(column) - fitted) ** 2)
        # Constant counts have no residuals, so a pseudo-observation lies half a unit off.
        found.append((len(y) - x.shape[1]) / (squares + 0.25 / column.mean()))
    return max(found)


@dataclass(frozen=True, eq=False)
class CMP(Family):
    r"""The Conway-Maxwell-Poisson distribution, with or without extra zeros.

    .. math:: \log q(y) = y \log\lambda - \nu \log y!

    Inputs: ``dispersion`` ν, and either ``log_rate`` log λ or ``log_mean``, for which λ is
    solved. ν = 1 is the Poisson, larger ν is underdispersed, and ν = 0 with λ < 1 is geometric.
    ``zero_inflation``, which may be left out, is the probability that a count is replaced by 0;
    ``log_mean`` is then that of the counts before. Each input is one number or one for each row.
    Data with several columns are independent counts, whose inputs may be one for each column.

    Parameters
    ----------
    link
        What the covariates and offset of `response` act on: the log ``"mean"``, as in glmmTMB
        and mpcmp, or the log ``"rate"``, as in COMPoissonReg. These are different models, and no
        formula turns the slopes of one into those of the other. glmmTMB's ``sigma`` is 1 / ν.
    zero_inflated
        Whether `response` estimates ``zero_inflation``, under a uniform prior.

    Examples
    --------
    >>> float(dfd.CMP().log_q(jnp.array(3), log_rate=2.0, dispersion=0.0))
    6.0
    """

    link: Literal["mean", "rate"] = "mean"
    zero_inflated: bool = field(default=False, kw_only=True)
    kind: ClassVar[str] = "counts"
    space = Counts()

    def __post_init__(self) -> None:
        if self.link not in ("mean", "rate"):
            raise ValueError(f'`link` must be "mean" or "rate", but got {self.link!r}.')

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        rule = Accepts([(), site_shape], [(), site_shape, (1,) * len(site_shape)])
        return {
            "log_rate": rule,
            "log_mean": rule._replace(required=False, instead_of="log_rate"),
            "dispersion": rule,
            "zero_inflation": rule._replace(required=False),
        }

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        shape, uniform = y.shape[1:], (tfd.Beta, 1.0, 1.0)
        return self._rate_priors(y, np.zeros((len(y), 0))) | {
            "log_mean": Prior(shape, 10.0, start=np.log(y.mean(0) + 0.5), by_default=False),
            "zero_inflation": Prior(shape, 1.0, True, 0.2, uniform, self.zero_inflated),
        }

    def _rate_priors(self, y: np.ndarray, design: np.ndarray) -> dict[str, Prior]:
        """A log rate is about dispersion x log mean, so both priors widen for tight counts."""
        shape, tight, log_mean = y.shape[1:], tightness(y, design), np.log(y.mean(0) + 0.5)
        scale = tight * max(10.0, 4 * float(np.max(log_mean)))
        return {
            "log_rate": Prior(shape, scale, start=log_mean),
            "dispersion": Prior(shape, 5.0 * tight, True, 1.0),
            "slopes": Prior((), 2.5 * tight, by_default=False),
        }

    def regression(self, site_shape: tuple[int, ...]) -> Regression:
        if self.link == "rate":
            return Regression("log_rate", priors=self._rate_priors)
        # The data cannot show how tight counts are around effects that are not yet known.
        heavy = Prior(site_shape, 5.0, True, 1.0, (tfd.HalfCauchy, 0.0, 5.0))
        return Regression("log_mean", priors=lambda y, design: {"dispersion": heavy})

    def further_regressions(self, site_shape: tuple[int, ...]) -> list[tuple[Regression, Prior]]:
        return [
            (Regression("dispersion", inverse_link=jnp.exp), Prior(site_shape, 3.0)),
            (Regression("zero_inflation", inverse_link=expit), Prior(site_shape, 2.5, start=-1.0)),
        ]

    def arrange(self, y: np.ndarray) -> np.ndarray:
        return y[:, 0] if y.shape[1] == 1 else y

    def independent(self, inputs: Collection[str]) -> bool:
        return True

    def log_q(
        self,
        y: jax.Array,
        log_rate: AnyArray = None,
        dispersion: AnyArray = 1.0,
        **inputs: AnyArray,
    ) -> jax.Array:
        if not inputs:
            return jnp.sum(y * log_rate - dispersion * gammaln(y + 1.0))
        y, layout = jnp.asarray(y, float), Layout(jnp.shape(y), frozenset(), False)
        inputs |= {"log_rate": log_rate, "dispersion": dispersion}
        return -self.count_terms(y.reshape(-1, 1), inputs, layout).sum()

    def _distribution(self, inputs: Inputs, layout: Layout, blocks: AnyArray) -> Distribution:
        name = "log_mean" if "log_mean" in inputs else "log_rate"
        place, dispersion = (by_site(k, inputs, layout, blocks) for k in (name, "dispersion"))
        make = Distribution.with_mean if name == "log_mean" else Distribution.with_rate
        return make(place, dispersion)

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        y, dispersion = y[blocks], by_site("dispersion", inputs, layout, blocks)
        factorials = dispersion * log_factorial_ratio(y, shift, layout)
        if inputs.keys() == {"log_rate", "dispersion"}:
            return shift * by_site("log_rate", inputs, layout, blocks) - factorials
        counts = self._distribution(inputs, layout, blocks)
        ratios = jnp.where(counts.exists, shift * counts.log_rate - factorials, jnp.nan)
        if "zero_inflation" not in inputs:
            return ratios
        extra = by_site("zero_inflation", inputs, layout, blocks)
        bonus = softplus(logit(extra) - counts.log_prob(jnp.zeros_like(counts.tilt)))
        return ratios + jnp.where(y + shift == 0, bonus, 0) - jnp.where(y == 0, bonus, 0)

    def count_terms(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array:
        counts = self._distribution(inputs, layout, ALL)
        log_prob = counts.log_prob(y)
        if "zero_inflation" not in inputs:
            return -log_prob
        extra = by_site("zero_inflation", inputs, layout, ALL)
        log_prob += jnp.log1p(-extra)
        log_extra = jnp.log(jnp.maximum(extra, jnp.finfo(y.dtype).tiny))
        log_prob = jnp.where(y == 0, jnp.logaddexp(log_extra, log_prob), log_prob)
        return jnp.where(counts.exists & (extra >= 0) & (extra <= 1), -log_prob, jnp.inf)

    def count_means(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array:
        own = {name: by_site(name, inputs, layout, ALL) for name in inputs}
        if "log_mean" in own:
            mean = jnp.where(own["dispersion"] >= 0, jnp.exp(own["log_mean"]), jnp.nan)
        else:
            mean = mean_at_rate(own["log_rate"], own["dispersion"])
        return jnp.broadcast_to(mean * (1 - own.get("zero_inflation", 0.0)), y.shape)

    def check(self, y: np.ndarray, inputs: Inputs) -> None:
        extra = np.asarray(inputs.get("zero_inflation", 0))
        if np.any((extra < 0) | (extra > 1)):
            raise ValueError(
                f"`zero_inflation` is a probability, but runs from {extra.min():g} to "
                f"{extra.max():g}. Pass a log odds through jax.nn.sigmoid first."
            )

    def draw(self, key: jax.Array, inputs: Inputs, layout: Layout, rows: int) -> jax.Array:
        key, zero_key = jax.random.split(key)
        y = self._distribution(inputs, layout, ALL).draw(key, (layout.sites, rows))
        if "zero_inflation" not in inputs:
            return y
        extra = by_site("zero_inflation", inputs, layout, ALL)
        return jnp.where(jax.random.uniform(zero_key, y.shape) < extra, 0, y)

    def normalisable(self, inputs: Inputs) -> AnyArray:
        return tails_fall(inputs.get("log_rate", -1.0), inputs["dispersion"])
