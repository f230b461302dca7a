"""What all families share: their inputs' shapes, priors and regression, and a few array helpers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from .._core.energy import Energy, Inputs, Layout, Shapes
from .._core.spaces import Space
from .._jax.arrays import AnyArray, float_type


class Accepts(NamedTuple):
    """The shapes that one input of a `Family` may have."""

    shared: Sequence[tuple[int, ...]]
    """Shapes of one value for all rows. `response` uses the first."""
    each_row: Sequence[tuple[int, ...]] = ()
    """Shapes after a first axis that runs over rows. Covariates need the first shared one."""
    required: bool = True
    instead_of: str = ""
    """An input that this one may replace."""


class Prior(NamedTuple):
    """The default prior of one input of a `Family`: normal, or half-normal if it is positive."""

    shape: tuple[int, ...]
    scale: Any
    positive: bool = False
    start: Any = 0.0
    distribution: tuple[Any, ...] = ()
    """Another distribution's class, followed by its arguments."""
    by_default: bool = True
    """Whether the input is estimated even if the user does not name it."""
    blocks: np.ndarray | None = None
    """Numbers that broadcast to the shape. Entries with the same one are selected together."""


class Regression(NamedTuple):
    """How covariates and an offset reach a family."""

    input: str
    levels: int = 0
    """The length of the input's last axis, if its entry k gets k + 1 times each effect."""
    cells: np.ndarray | None = None
    """Where covariates belong to sites and not to rows: which sites are in the model."""
    no_offset: str = ""
    """Why an offset would mislead, if it would."""
    inverse_link: Callable[[jax.Array], jax.Array] | None = None
    priors: Callable[[np.ndarray, np.ndarray], dict[str, Prior]] | None = None
    """From the codes and the design, to defaults that differ in a regression. A scale under
    "slopes" is for one sd of a covariate."""
    no_groups: str = ""
    """Why one effect for each group of rows would mislead, if it would."""


@dataclass(frozen=True, eq=False)
class Family(Energy):
    """The base of all families. Subclass it to use a model of your own with `response`.

    It needs `space`, `accepts` and ``log_q(y, **inputs)``, which is of one observation.
    """

    kind: ClassVar[Any] = None
    """The `kind` as which `encode` reads a table, or None if the data are codes already."""

    priors_see_gaps: ClassVar[bool] = False
    """Whether `priors` gets NaN in missing cells, and not a placeholder."""

    @property
    def declared_kinds(self) -> Mapping[Any, str] | None:
        """The columns that are not of the family's `kind`, by name."""
        return None

    def for_table(self, y: np.ndarray, space: Space, kinds: Sequence[str]) -> "Family":
        """The family for an encoded table, if it depends on the columns' names or kinds."""
        return self

    def accepts(self, site_shape: tuple[int, ...]) -> dict[str, Accepts]:
        """The inputs and their shapes, for observations of this shape."""
        raise NotImplementedError

    def priors(self, y: np.ndarray) -> dict[str, Prior]:
        """The inputs that `response` estimates from these codes. By default all are N(0, 5)."""
        accepted = self.accepts(y.shape[1:]).items()
        return {name: Prior(tuple(rule.shared[0]), 5.0) for name, rule in accepted if rule.required}

    def regression(self, site_shape: tuple[int, ...]) -> Regression:
        """By default, covariates act on the first input."""
        return Regression(next(iter(self.accepts(site_shape))))

    def further_regressions(self, site_shape: tuple[int, ...]) -> list[tuple[Regression, Prior]]:
        """Other inputs that can have covariates, each with the prior of its intercept."""
        return []

    def arrange(self, y: np.ndarray) -> np.ndarray:
        """The codes of a user's table, with a first axis of observations."""
        return y

    def prefers_neighbours(self, y: np.ndarray) -> bool:
        """Whether `response` should prefer a neighbour loss on these codes (rows, sites)."""
        if self.space.endless:
            # Past this, float32 loses the differences of log q that a sum over counts needs.
            return y.max() > 9000 and self.differences_log_q(False) and float_type() == np.float32
        width, blocks = self.space.width(y) or 0, len(self.space.block_sites(y.shape[1]))
        return self.kind is None and width > 100 and width * blocks * len(y) > 2e5

    def per_row(self, shape: tuple[int, ...], inputs: Shapes) -> set[str]:
        family, accepted = type(self).__name__, self.accepts(shape[1:])
        required = {name for name, rule in accepted.items() if rule.required}
        replaced = {accepted[name].instead_of for name in inputs if name in accepted}
        if not required - replaced <= set(inputs) <= set(accepted) - replaced:
            notes = {
                k: f" (in place of {r.instead_of})" if r.instead_of else " (optional)"
                for k, r in accepted.items()
            }
            listed = [name if name in required else name + notes[name] for name in accepted]
            raise TypeError(f"{family} takes the inputs {', '.join(listed)}; got {list(inputs)}.")
        names = set()
        for name, given in inputs.items():
            rule = accepted[name]
            by_row = [(shape[0], *rest) for rest in rule.each_row]
            if given in rule.shared and given in by_row and shape[0] > 1:
                raise ValueError(
                    f"{family}: `{name}` of shape {given} could run over the rows or the sites of "
                    f"data of shape {shape}. Broadcast it to {shape} yourself."
                )
            if given in by_row and given not in rule.shared:
                names.add(name)
            elif given not in rule.shared:
                allowed = " or ".join(map(str, dict.fromkeys([*rule.shared, *by_row])))
                raise ValueError(
                    f"{family}: for data of shape {shape}, `{name}` must have shape {allowed}, but "
                    f"has shape {given}. Axis 0 of the data runs over observations: are they "
                    "transposed?"
                )
        return names

    def vector_size(self, site_shape: tuple[int, ...]) -> int:
        """The number of sites, for a family whose observations are vectors."""
        if len(site_shape) != 1:
            raise ValueError(
                f"{type(self).__name__} needs data of shape (rows, sites), but each observation "
                f"has shape {site_shape}. Give one observation as data of shape (1, sites)."
            )
        return site_shape[0]


def by_site(
    name: str, inputs: Inputs, layout: Layout, blocks: AnyArray, trailing: int = 0
) -> jax.Array:
    """An input at the given sites, shaped to broadcast against (*trailing axes, blocks, rows)."""
    value = jnp.asarray(inputs[name])
    rows = len(value) if name in layout.per_row else 1
    value = value.reshape(rows, -1, *value.shape[value.ndim - trailing :]).T
    return value if value.shape[-2] == 1 else value[..., blocks, :]


def stack_groups(colour: np.ndarray) -> np.ndarray:
    """The sites of each colour as one row. Short rows repeat their sites."""
    groups = [np.flatnonzero(colour == c) for c in np.unique(colour)]
    return np.stack([np.resize(group, max(map(len, groups))) for group in groups])


def level_change(table: jax.Array, y: jax.Array, shift: AnyArray) -> jax.Array:
    """table[y + shift] - table[y], without a gather, whose gradient is slow."""
    levels = jnp.arange(len(table), dtype=y.dtype)[:, None, None]
    entered = jnp.where((y + shift)[:, None] == levels, table, 0).sum(1)
    return entered - jnp.where(y == levels, table, 0).sum(0)


def log_factorial_ratio(y: jax.Array, shift: AnyArray, layout: Layout) -> jax.Array:
    """log (y + shift)! - log y!, accurate even where both terms are in the millions."""
    if layout.unit_steps:
        return shift * jnp.log(jnp.maximum(jnp.maximum(y, y + shift), 1))
    start, end = y + 1, y + shift + 1

    def stirling_rest(x: jax.Array) -> jax.Array:
        return 1 / (12 * x) - 1 / (360 * x**3) + 1 / (1260 * x**5)

    series = (start - 0.5) * jnp.log1p(shift / start) + shift * (jnp.log(end) - 1)
    series += stirling_rest(end) - stirling_rest(start)
    return jnp.where(jnp.minimum(start, end) < 32, gammaln(end) - gammaln(start), series)


NO_OFFSET_ON_LABELS = (
    "An offset would add the same to the field of every label, which changes nothing. Pass a "
    "calculated `field` instead."
)
