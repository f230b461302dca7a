"""Compiled code is shared between programs that are the same, and only between those."""

import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import coin_flips, compilations, forget_programs, model_of, normal

import liesel_dfd as dfd
from liesel_dfd._jax import program
from liesel_dfd._jax.program import compiled, inline, stage

X = np.float32(2.0)


def by_jvp(factor):
    identity = jax.custom_jvp(lambda x: x * 1.0)
    identity.defjvp(lambda x, t: (identity(*x), factor * t[0]))
    return identity


def by_jvps(factor):
    identity = jax.custom_jvp(jnp.positive)
    identity.defjvps(lambda t, *_: factor * t)
    return identity


def by_vjp(factor):
    identity = jax.custom_vjp(lambda x: x * 1.0)
    identity.defvjp(lambda x: (x, None), lambda _, t: (factor * t,))
    return identity


def by_gradient(factor):
    return jax.custom_gradient(lambda x: (x * 1.0, lambda t: factor * t))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
@pytest.mark.parametrize("rule", [by_jvp, by_jvps, by_vjp, by_gradient])
def test_functions_that_differ_only_in_their_derivative_rule(rule, wrap):
    for factor in (3.0, 5.0):
        staged = stage(wrap(rule(factor)), X)
        assert compiled(jax.grad(partial(inline, staged)), X)(X) == factor
        assert jax.jit(lambda f: jax.grad(f)(X))(staged) == factor


def test_calibration_follows_a_corrected_rule():
    y, errors = coin_flips()[:, :1], []
    for identity in (by_jvp(3.0), by_jvp(1.0)):
        node = dfd.Pseudolikelihood(
            lambda y, a, f=identity: jnp.sum(f(a) * y), space=dfd.Binary(), a=normal("a", 1)
        )
        errors.append(dfd.calibrate(model_of(y, node)).std_error["a"][0])
    assert errors[1] == pytest.approx(1 / np.sqrt(len(y) * y.var()), rel=0.05)
    assert errors[0] == pytest.approx(errors[1] / 3, rel=0.05)


class Lookup:
    """Its repr says nothing of its table, and a new one may get the address of the last."""

    def __init__(self, table):
        self.table = table

    def __call__(self, x):
        return middle(self.table, x)

    def __repr__(self):
        return "Lookup"


def middle(table, x):
    return np.float32(table[len(table) // 2] + x)


@pytest.mark.parametrize(
    "make", [partial(partial, middle), Lookup, lambda t: lambda x: t[2500] + x]
)
def test_callbacks_that_differ_only_inside_a_large_array(make):
    for value in range(4):
        table = np.zeros(5000, np.float32)
        table[2500] = value
        assert compiled(partial(jax.pure_callback, make(table), X), X)(X) == value + X


def test_new_arrays_share_code_also_under_a_rule_or_a_callback_of_ones_own():
    forget_programs()
    callback = Lookup(np.ones(3))

    def slope(data):
        def total(x):
            return jnp.sum(by_jvp(3.0)(x) * data)

        def both(x):
            return jax.grad(partial(inline, stage(total, X)))(x) + jax.pure_callback(callback, X, x)

        return compiled(both, X)(X)

    assert slope(np.ones(4, np.float32)) == 15
    with compilations() as seen:
        assert slope(np.full(4, 2, np.float32)) == 27
    assert not seen


def test_code_that_has_long_been_unused_is_freed():
    callback = Lookup(np.ones(3))
    compiled(partial(jax.pure_callback, callback, X), X)(X)
    alive = weakref.ref(callback)
    del callback
    gc.collect()
    assert alive()
    for size in range(program._KEPT):
        program._compiled_once(stage(jnp.sum, np.zeros(size)).code, True)
    gc.collect()
    assert not alive()


def test_the_caches_of_single_operations_are_emptied_now_and_then(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    monkeypatch.setattr(program, "_CLEAR_AFTER", 3)
    forget_programs()
    for size in (1, 2, 2, 2, 3, 4):
        program._compiled_once(stage(jnp.sum, np.zeros(size)).code, True)
    assert len(cleared) == 1
