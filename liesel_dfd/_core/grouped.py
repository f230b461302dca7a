"""An energy whose inputs differ between groups of rows. Saved models name this class."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import AnyArray
from .energy import Description, Energy, Inputs, Layout
from .spaces import Labels, Space

BY = "by"
"""The input that holds the code of each row's group."""
BY_GROUP = "_by_group"
"""After the name of an input: what each group adds to it, along a first axis."""


def aligned(by_group: AnyArray, axes: int) -> AnyArray:
    """Values along a first axis, shaped so that each broadcasts against an array of `axes`."""
    missing = max(axes + 1 - by_group.ndim, 0)
    return by_group.reshape(len(by_group), *[1] * missing, *by_group.shape[1:])


def for_each_row(by_group: AnyArray, groups: AnyArray, axes: int) -> jax.Array:
    """Each row's entry of `by_group`, to go with an input of `axes` that runs over rows."""
    # The gradient of a gather would be a slow scatter.
    members = jax.nn.one_hot(groups, len(by_group), dtype=by_group.dtype)
    return jnp.tensordot(members, aligned(by_group, axes - 1), 1)


@dataclass(frozen=True, eq=False)
class Grouped(Energy):
    """`inner`, with inputs of its own for each group. A shared part that is left out is zero."""

    inner: Energy
    names: tuple[Any, ...]
    """The label of each group."""

    @property
    def coupling_name(self) -> str | None:  # type: ignore[override]
        return self.inner.coupling_name

    @property
    def space(self) -> Space:
        return self.inner.space

    def of_group(self, inputs: Inputs, group: AnyArray) -> dict[str, AnyArray]:
        """The inputs of `inner` in one group."""
        shared, added = _parts(inputs)
        return _sum(shared, {name: jnp.asarray(value)[group] for name, value in added.items()})

    def _in_each_group[T](
        self, function: Callable[[Inputs, Layout], T], inputs: Inputs, layout: Layout
    ) -> T:
        """`function` for all rows, with each group's inputs in turn, along a first axis."""
        shared, added = _parts(inputs)
        for name in added.keys() & layout.per_row:
            value = shared[name]
            shared[name] = value + for_each_row(added.pop(name), inputs[BY], value.ndim)
        plain = without_groups(layout)
        each = jax.vmap(lambda own: function(_sum(shared, own), plain), axis_size=len(self.names))
        return each(added)

    def _in_own_group(
        self, function: Callable[[Inputs, Layout], Any], inputs: Inputs, layout: Layout
    ) -> Any:
        """`function`, whose last axis runs over rows, with the inputs of each row's group."""
        each = self._in_each_group(function, inputs, layout)
        return None if each is None else _picked(each, inputs[BY])

    def log_q(self, y: jax.Array, *args: Any, **inputs: Any) -> jax.Array:
        return self.inner.log_q(y, **self.of_group(inputs, inputs[BY]))

    def layout(
        self, shape: tuple[int, ...], integer: bool, inputs: Inputs, declared: frozenset[str]
    ) -> Layout:
        if np.shape(inputs[BY]) != shape[:1]:
            raise ValueError(
                f"`by` has one label for each row, but its shape is {np.shape(inputs[BY])} and the "
                f"data's is {shape}. To change both, set model.auto_update = False first."
            )
        own = jax.eval_shape(lambda values: self.of_group(values, 0), dict(inputs))
        layout = self.inner.layout(shape, integer, own, declared)
        shared, added = _parts(inputs)
        for name in added.keys() & layout.per_row:
            if np.ndim(added[name]) > np.ndim(shared.get(name, 0)):
                raise ValueError(
                    f"`{name}` runs over rows, so its difference must have the shape of one row's. "
                    "Name it in `per_row`, or pass a variable of that shape."
                )
        return layout._replace(per_row=layout.per_row | {BY})

    def check(self, y: np.ndarray, inputs: Inputs) -> None:
        codes = np.asarray(inputs.get(BY, 0))
        if codes.dtype.kind not in "iu" or np.any((codes < 0) | (codes >= len(self.names))):
            raise ValueError(
                f"The variable of `by` holds the codes 0 to {len(self.names) - 1} of the groups "
                f"{list(self.names)}, but got values from {codes.min()} to {codes.max()}."
            )
        shared, added = _parts(inputs)
        self.inner.check(y, shared)
        # Where the shared part is left out, it is positive, or it depends on parameters.
        known = {name: np.asarray(value) for name, value in added.items() if name in shared}
        for group in range(len(self.names) if known else 0):
            self.inner.check(y, _sum(shared, {name: v[group] for name, v in known.items()}))

    def log_ratios(
        self, y: jax.Array, shift: AnyArray, blocks: AnyArray, inputs: Inputs, layout: Layout
    ) -> jax.Array:
        return self._in_own_group(
            lambda *own: self.inner.log_ratios(y, shift, blocks, *own), inputs, layout
        )

    def count_terms(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array:
        return self._in_own_group(lambda *own: self.inner.count_terms(y, *own), inputs, layout)

    def count_means(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array:
        return self._in_own_group(lambda *own: self.inner.count_means(y, *own), inputs, layout)

    def identified(self, name: str, values: np.ndarray) -> np.ndarray:
        return self.inner.identified(name.removesuffix(BY_GROUP), values)

    def natural_parameters(self, y: jax.Array, inputs: Inputs, layout: Layout) -> jax.Array | None:
        return self._in_own_group(
            lambda *own: self.inner.natural_parameters(y, *own), inputs, layout
        )

    def draw(self, key: jax.Array, inputs: Inputs, layout: Layout, rows: int) -> jax.Array | None:
        return self._in_own_group(
            lambda own, plain: self.inner.draw(key, own, plain, rows), inputs, layout
        )

    def describe(
        self, y: np.ndarray, shift: Callable[[AnyArray], AnyArray], inputs: Inputs, layout: Layout
    ) -> Description | None:
        plain = without_groups(layout)
        own = jax.eval_shape(lambda values: self.of_group(values, 0), dict(inputs))
        if (found := self.inner.describe(y, shift, own, plain)) is None:
            return None
        # Unlike the other inputs, the groups are given by their values.
        groups = np.broadcast_to(inputs[BY].astype(found.keys.dtype), found.keys[:1].shape)

        def ratios(keys: AnyArray, inputs: Inputs) -> jax.Array:
            each = self._in_each_group(lambda own, _: found.ratios(keys[:-1], own), inputs, layout)
            return _picked(each, keys[-1])

        return Description(np.concatenate([found.keys, groups]), ratios)

    def normalisable(self, inputs: Inputs) -> AnyArray | None:
        groups = np.arange(len(self.names))
        each = jax.vmap(lambda group: self.inner.normalisable(self.of_group(inputs, group)))(groups)
        return None if each is None else each.all()

    def allows(self, y: AnyArray, shift: AnyArray, blocks: AnyArray, inputs: Inputs) -> AnyArray:
        return self.inner.allows(y, shift, blocks, self.of_group(inputs, 0))

    def capacity(self, y: jax.Array, inputs: Inputs) -> jax.Array:
        return self.inner.capacity(y, self.of_group(inputs, 0))

    def independent(self, inputs: Collection[str]) -> bool:
        return self.inner.independent({name.removesuffix(BY_GROUP) for name in inputs} - {BY})

    def input_labels(self, name: str, shape: tuple[int, ...], labels: Labels) -> list[list[str]]:
        if not name.endswith(BY_GROUP):
            return [] if name == BY else self.inner.input_labels(name, shape, labels)
        axes = self.inner.input_labels(name.removesuffix(BY_GROUP), shape[1:], labels)
        return [
            list(map(str, self.names)),
            *(axes or [list(map(str, range(n))) for n in shape[1:]]),
        ]

    def pairs(self, sites: int) -> np.ndarray:
        return self.inner.pairs(sites)

    def wraps_around(self) -> bool | None:
        return self.inner.wraps_around()

    def active(self, layout: Layout) -> AnyArray:
        return self.inner.active(layout)

    def natural_terms(self, y: AnyArray, natural: jax.Array) -> jax.Array:
        return self.inner.natural_terms(y, natural)

    def differences_log_q(self, described: bool) -> bool:
        return self.inner.differences_log_q(described)

    def colours(self, layout: Layout) -> np.ndarray:
        return self.inner.colours(layout)


def _parts(inputs: Inputs) -> tuple[dict[str, AnyArray], dict[str, AnyArray]]:
    """By the inner energy's names: what all groups share, and what each adds."""
    added = {k.removesuffix(BY_GROUP): v for k, v in inputs.items() if k.endswith(BY_GROUP)}
    return {k: v for k, v in inputs.items() if k != BY and not k.endswith(BY_GROUP)}, added


def _sum(shared: Inputs, added: Inputs) -> dict[str, AnyArray]:
    return {**shared, **{name: shared.get(name, 0) + value for name, value in added.items()}}


def without_groups(layout: Layout) -> Layout:
    return layout._replace(per_row=layout.per_row - {BY})


def _picked(each: jax.Array, groups: AnyArray) -> jax.Array:
    """From shape (groups, ..., rows), the entry of each row's own group."""
    picked = each[0]
    for group in range(1, len(each)):
        picked = jnp.where(groups == group, each[group], picked)
    return picked
