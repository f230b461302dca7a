"""Networks of labels that have no order."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import Inputs, Layout
from .._core.spaces import Categorical, Labels, Space
from .._jax.arrays import AnyArray
from .base import NO_OFFSET_ON_LABELS, Accepts, Prior, Regression, by_site, level_change
from .network import Network, level_labels


@dataclass(frozen=True, eq=False)
class Potts(Network):
    r"""A network of labels 0 to K-1 that have no order.

    .. math:: \log q(y) = \sum_g h_{g, y_g} + \sum_{g<h} J_{gh} [y_g = y_h]

    Inputs: ``field`` h, of shape (sites, K), (K,) or (rows, sites, K); ``coupling`` J as in
    `Ising`. No label is a reference, so renaming the labels only permutes the field. The data
    tell differences within a row of h: subtract a column to get log odds against that label.
    With K = 2, J is twice the coupling of spins ±1.

    Parameters
    ----------
    K
        The number of labels.
    edges
        As in `Ising`.
    """

    K: int

    kind: ClassVar[str] = "categorical"

    @property
    def space(self) -> Space:
        return Categorical(self.K)

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        shape = (self.vector_size(site_shape), self.K)
        return {
            "field": Accepts([shape, shape[1:]], [shape]),
            "coupling": self.accepts_coupling(shape[0]),
        }

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        return {"field": Prior((y.shape[1], self.K), 2.5), "coupling": self.coupling_prior(y, 1.0)}

    def regression(self, site_shape: tuple[int, ...]) -> Regression:
        return Regression("field", no_offset=NO_OFFSET_ON_LABELS)

    def log_q(self, y: jax.Array, field: AnyArray, coupling: AnyArray) -> jax.Array:
        own = jnp.sum(field * jax.nn.one_hot(y.astype(int), self.K))
        return own + self.pair_sum(y, coupling, jnp.equal)

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        holds = (y == jnp.arange(self.K, dtype=y.dtype)[:, None, None]).astype(y.dtype)
        pull = self.pull(holds, inputs["coupling"], blocks)
        field = by_site("field", inputs, layout, blocks, trailing=1)
        return level_change(field + pull, y[blocks], shift)

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        if name == "field" and len(shape) <= 2:
            return [list(labels.names), level_labels(labels, self.K, first=0)][-len(shape) :]
        return super().input_labels(name, shape, labels)
