"""Networks over columns of several kinds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .._core.energy import Inputs, Layout
from .._core.mixed_space import Mixed
from .._core.spaces import Labels, Space
from .._jax.arrays import AnyArray, float_type
from .base import Accepts, Prior, Regression, by_site, level_change
from .features import Features
from .level_terms import LevelTerms, baselines_of
from .mixed_priors import check_continuous, mixed_priors
from .network import Network

_NO_OFFSET = (
    "Columns of different kinds have no common scale on which one offset or one effect for each "
    "group could act. Give an offset as a covariate, and groups as `cluster=`."
)


@dataclass(frozen=True, eq=False, repr=False)
class MixedMRF(Network):
    r"""A network of binary, ordinal, unordered and continuous columns (Lee and Hastie 2015).

    .. math:: \log q(y) = \sum_g h_g \cdot f_g + \sum_{g<h} f_g^\top J_{gh} f_h
        + \sum_{g \text{ ordinal}} d_{g, y_g} - \sum_{g \text{ continuous}} \omega_g f_g^2 / 2

    Here f is the code of a binary or ordinal column and the z-score of a continuous one, which is
    normal given the rest. For an unordered column it is a vector: the indicator of each label,
    less one over their number.

    Inputs, all vectors in the order of `summary`: ``field`` h, which may have a first axis of
    rows; ``coupling`` J; ``precision`` ω; and the ``departures`` d of each ordinal level from
    the third on. A Blume-Capel item has ``quadratic`` :math:`\times (y_g - b_g)^2` for its d.
    The inputs have no units. `edges` gives the couplings in those of the data.

    Parameters
    ----------
    kinds
        "binary", "ordinal", "categorical" or "continuous", by column name. Other columns get
        their kind from their type, as under ``encode(frame, kind="mixed")``.
    blume_capel
        As in `OrdinalMRF`.
    edges
        As in `Ising`.

    Examples
    --------
    >>> frame = pd.DataFrame({"arm": list("abcabc"), "dose": [0.1, 0.5, 0.2, 0.9, 0.4, 0.3]})
    >>> dfd.response(dfd.MixedMRF(), frame).dist_node.energy
    MixedMRF(categorical with 3 levels: arm; continuous: dose)
    """

    kinds: Mapping[Any, str] | None = None
    blume_capel: Any = field(default=None, kw_only=True)
    _space: Mixed | None = field(default=None, kw_only=True)

    kind: ClassVar[str] = "mixed"
    priors_see_gaps: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.kinds, Mapping | None):
            raise TypeError(
                "`kinds` must be a dict by column name, such as {'age': 'continuous'}; got "
                f"{self.kinds!r}."
            )

    def __repr__(self) -> str:
        if self._space is None:
            return f"MixedMRF({self.kinds or ''})"
        return repr(self._space).replace("Mixed", "MixedMRF", 1)

    @property
    def space(self) -> Mixed:
        if self._space is None:
            raise TypeError(
                "MixedMRF takes its columns from a table. Use dfd.response, or give the node "
                "space=dfd.encode(frame, kind='mixed').space."
            )
        return self._space

    def on(self, space: Space) -> "MixedMRF":
        if not isinstance(space, Mixed):
            raise ValueError(
                f"MixedMRF needs the space of dfd.encode(frame, kind='mixed'), but got {space!r}."
            )
        return replace(self, _space=space)

    @property
    def declared_kinds(self) -> Mapping[Any, str] | None:
        return self.kinds

    def for_table(self, y: np.ndarray, space: Space, kinds: Sequence[str]) -> "MixedMRF":
        labels = space.labels
        if labels is None or labels.levels is None:
            raise ValueError("MixedMRF takes no counts. Use dfd.encode(frame, kind='mixed').")
        found = dict(zip(labels.names, kinds, strict=True))
        for name, kind in (self.kinds or {}).items():
            if found.get(str(name).strip()) != kind:
                raise ValueError(
                    f"`kinds` says that {name!r} is {kind}, but the table was encoded as {found}. "
                    "Give the kinds once, to dfd.encode or to MixedMRF."
                )
        family = self.on(space if isinstance(space, Mixed) else Mixed.of(kinds, labels, y))
        check_continuous(family.features, y, wide=float_type() == np.float64)
        return family

    @cached_property
    def features(self) -> Features:
        return Features(self.space, self.pairs(len(self.space.kinds)))

    @cached_property
    def _terms(self) -> LevelTerms:
        sizes = np.where(self.features.unordered, 0, self.space.sizes).tolist()
        return LevelTerms(sizes, baselines_of(self.blume_capel, sizes, self.space.labels))

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        self.vector_size(site_shape)
        shape, real = self.features.site.shape, len(self.space.continuous)
        return {
            "field": Accepts([shape], [shape]),
            **self._terms.accepts(),
            "coupling": Accepts([self.features.edge.shape, ()], required=False),
            **({"precision": Accepts([(real,), ()])} if real else {}),
        }

    def layout(
        self, shape: tuple[int, ...], integer: bool, inputs: Inputs, declared: frozenset[str]
    ) -> Layout:
        return super().layout(shape, False, inputs, declared)

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        return mixed_priors(self.features, self._terms, y, None)

    def regression(self, site_shape: tuple[int, ...]) -> Regression:
        priors = partial(mixed_priors, self.features, self._terms)
        return Regression("field", no_offset=_NO_OFFSET, priors=priors, no_groups=_NO_OFFSET)

    def independent(self, inputs: Any) -> bool:
        return "coupling" not in inputs

    def _precisions(self, inputs: Inputs) -> jax.Array:
        """For each site, with 0 for the discrete ones."""
        real = self.space.is_continuous
        own = jnp.broadcast_to(inputs.get("precision", 0.0), real.sum())
        return jnp.append(0.0, own)[real * real.cumsum()]

    def log_q(self, y: jax.Array, *args: Any, **inputs: Any) -> jax.Array:
        features, y = self.features, jnp.asarray(y, float)
        f, matrix = features.of(y[:, None])[:, 0], features.matrix(inputs.get("coupling", 0.0))
        squares = self._precisions(inputs) @ f[features.first] ** 2
        return f @ (inputs["field"] + matrix @ f / 2) + self._terms.at(y, inputs) - squares / 2

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        features, space = self.features, self.space
        f, matrix = features.of(y), features.matrix(inputs.get("coupling", 0.0))

        def pull(wanted: AnyArray) -> jax.Array:
            flat = wanted.ravel()
            total = by_site("field", inputs, layout, flat) + matrix[flat] @ f
            return total.reshape(*wanted.shape, -1)

        def of_blocks(values: np.ndarray) -> Any:
            return (values if isinstance(blocks, slice) else jnp.asarray(values))[blocks]

        first, own = of_blocks(features.first), y[blocks]
        shift = jnp.broadcast_to(shift, (len(shift), *own.shape))
        step = shift * of_blocks((~features.unordered / space.scales).astype(y.dtype))[:, None]
        slope = pull(first)
        if space.continuous:
            precision = self._precisions(inputs)[blocks, None]
            slope = slope - precision * f[first] - precision * step / 2
        ratios = step * slope
        if self._terms.accepts():
            ratios += level_change(self._terms.table(inputs)[:, blocks], own, shift)
        if not features.unordered.any():
            return ratios
        # Blocks that are only known when the program runs may all be unordered.
        unordered = of_blocks(features.unordered)
        some = np.flatnonzero(unordered) if isinstance(blocks, slice) else slice(None)
        labels = jnp.minimum(first[some] + np.arange(features.counts.max())[:, None], len(f) - 1)
        change = level_change(pull(labels), own[some], shift[:, some])
        return ratios.at[:, some].add(change * unordered[some, None])

    def normalisable(self, inputs: Inputs) -> AnyArray:
        """Whether the precision matrix of the continuous columns is positive definite."""
        if not self.space.continuous:
            return True
        real = np.array(self.space.continuous)
        own = self.features.first[real]
        coupling = self.features.matrix(inputs.get("coupling", 0.0))[np.ix_(own, own)]
        matrix = jax.lax.stop_gradient(jnp.diag(self._precisions(inputs)[real]) - coupling)
        return jnp.all(jnp.diag(jnp.linalg.cholesky(matrix)) > 0)

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        features = self.features
        names = features.names(labels)
        if len(shape) != 1:
            return []
        if name == "coupling":
            return [[f"{names[a]}-{names[b]}" for a, b in features.ends.T]]
        if name == "precision":
            return [[names[features.first[site]] for site in self.space.continuous]]
        return [names if name == "field" else self._terms.labels(name, labels)]

    def identified(self, name: str, values: np.ndarray) -> np.ndarray:
        features = self.features
        if name not in ("field", "coupling") or not features.unordered.any():
            return values
        if name == "field":
            return (values @ features.centring).astype(values.dtype)
        return self._transformed(values, features.centring)

    def _transformed(self, coupling: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Each block J as A J B', for A and B its sites' blocks of a block diagonal matrix."""
        features, (a, b) = self.features, self.features.ends
        result = coupling * (np.diag(matrix)[a] * np.diag(matrix)[b]).astype(coupling.dtype)
        for edge in np.flatnonzero(~self.signed(len(features.counts))):
            own = np.flatnonzero(features.edge == edge)
            both = matrix[np.ix_(a[own], a[own])] * matrix[np.ix_(b[own], b[own])]
            result[..., own] = coupling[..., own] @ both.T
        return result

    def _by_edge(self, coupling: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """The transformed couplings, with its norm in place of each block."""
        edge = self.features.edge
        values = self._transformed(coupling.astype(float), matrix)
        firsts = np.flatnonzero(np.diff(edge, prepend=-1))
        norms = np.sqrt(np.add.reduceat(values**2, firsts, axis=-1))
        return np.where(self.signed(len(self.space.kinds)), values[..., firsts], norms)

    def signed(self, sites: int) -> np.ndarray:
        return ~self.features.unordered[self.features.pairs].any(1)

    def edge_of(self, sites: int) -> np.ndarray:
        return self.features.edge

    def edge_values(self, coupling: np.ndarray, sites: int) -> np.ndarray:
        features = self.features
        # For labels, the root mean square of the differences between two of them.
        unit = np.where(features.unordered, np.sqrt(2 / np.maximum(features.counts - 1, 1)), 1)
        unit = (unit / self.space.scales)[features.site]
        return self._by_edge(coupling, features.centring * unit)

    def edge_weights(self, coupling: np.ndarray, precision: Any, y: np.ndarray) -> np.ndarray:
        """Each coupling times the two columns' sds given the rest: a partial correlation.

        A discrete column's sd comes from the data y, which have NaN in missing cells.
        """
        features, real = self.features, self.space.is_continuous
        values, vectors = np.linalg.eigh(features.residual_covariance(y))
        root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T @ features.centring
        own = features.first[real]
        root[own, own] = 1
        spreads = np.ones((*coupling.shape[:-1], len(real)))
        spreads[..., real] = np.reshape(precision, (*np.shape(precision)[:2], -1)) ** -0.5
        return self._by_edge(coupling, root) * spreads[..., features.pairs].prod(-1)
