"""Each use of Liesel's private parts, against the pinned release."""

import liesel
import liesel.model as lsl
import numpy as np
import pytest
import tensorflow_probability.substrates.jax.distributions as tfd

from liesel_dfd._model import liesel_internals


def test_liesel_is_the_release_that_these_tests_describe():
    assert liesel.__version__ == "0.5.4"


class Witness(lsl.Dist):
    """Notes what its variable was given, at the moment when it is attached."""

    @lsl.Dist.at.setter
    def at(self, at):
        self.given = liesel_internals.value_as_given(at.var)
        lsl.Dist.at.fset(self, at)


def test_the_value_is_seen_before_liesel_wraps_it():
    node = Witness(tfd.Normal, 0.0, 1.0)
    var = lsl.Var.new_obs(np.array([2**32 + 5]), node)
    assert node.given == [2**32 + 5]
    assert var.value == liesel_internals.value_as_given(var) == 5


def test_a_users_conversion_and_a_calculation_come_first():
    converted, calculated = Witness(tfd.Normal, 0.0, 1.0), Witness(tfd.Normal, 0.0, 1.0)
    lsl.Var.new_obs(np.array([-3]), converted, convert=np.abs)
    lsl.Var(lsl.Calc(lambda x: x + 1, 1), calculated)
    assert (converted.given, calculated.given) == ([3], 2)


def refuse_large(value):
    if np.max(value) > 10:
        raise ValueError("too large")
    return value


def test_a_guard_sees_every_way_of_assigning_and_can_be_removed():
    var = lsl.Var.new_value(1, name="x")
    model = lsl.Model([var])
    for _ in range(2):
        liesel_internals.guard_assignments(var, refuse_large)
    for assign in (
        lambda value: setattr(var, "value", value),
        lambda value: model.update_state({"x": value}),
        lambda value: model.convert_position({"x": value}),
    ):
        with pytest.raises(ValueError, match="too large"):
            assign(np.array(2**32 + 5))
    assert var.value == 1
    liesel_internals.guard_assignments(var, None)
    var.value = 11
    assert var.value == 11


def test_a_guard_follows_a_users_conversion():
    var = lsl.Var.new_value(1, convert=lambda value: np.minimum(value, 10))
    liesel_internals.guard_assignments(var, refuse_large)
    var.value = 99
    assert var.value == 10


def test_a_forgotten_node_leaves_its_model():
    spare = lsl.Value(1.0, _name="spare")
    model = lsl.Model([lsl.Var.new_value(1.0, name="x"), spare])
    assert "spare" in model.nodes
    liesel_internals.forget(spare)
    assert "spare" not in model.update_graph().nodes


def test_newdata_can_have_a_guard_of_their_own():
    var = lsl.Var.new_value(1, name="x")
    model = lsl.Model([var])
    liesel_internals.guard_assignments(var, refuse_large, alone=np.abs)
    assert model.convert_position({"x": -11}) == {"x": 11}
    with pytest.raises(ValueError, match="too large"):
        var.value = 11


def test_a_rehearsal_leaves_the_model_as_it_was_if_the_update_fails():
    var = lsl.Var.new_value(1, name="x")
    model = lsl.Model([lsl.Var.new_calc(refuse_large, var, name="checked")])
    liesel_internals.rehearse_assignments(var.value_node)
    with pytest.raises(RuntimeError):
        var.value = 11
    assert (var.value, any(node.outdated for node in model.nodes.values())) == (1, False)
    var.value = 2
    assert model.vars["checked"].value == 2
