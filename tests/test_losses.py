"""Every loss on every space and family, against a slow implementation and by enumeration."""

import jax
import liesel.model as lsl
import numpy as np
import pytest
from cases import CASES, slow_loss
from helpers import slow_except

import liesel_dfd as dfd


def pairs(is_fast):
    """Every case under every loss. The fast suite has those where is_fast(name, loss) holds."""
    return [
        pytest.param(
            case,
            kind,
            id=f"{name}-{kind.__name__}",
            marks=() if is_fast(name, kind) else pytest.mark.slow,
        )
        for name, case in CASES.items()
        for kind in case.losses()
    ]


def in_turn(name, kind):
    """One loss for each case, taken in turn."""
    losses = CASES[name].losses()
    return kind is losses[list(CASES).index(name) % len(losses)]


def model_of(case, kind, y, inputs, **options):
    variables = {
        name: value if name == "sizes" else lsl.Var.new_param(np.float32(value), name=name)
        for name, value in inputs.items()
    }
    return lsl.Model([lsl.Var.new_obs(y, case.node(kind, variables, **options), name="y")])


def value_and_gradient(model):
    position = {name: var.value for name, var in model.parameters.items()}
    function = jax.value_and_grad(lambda at: model.update_state(at)["_model_log_prob"].value)
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(position)


@pytest.mark.parametrize(("case", "kind"), pairs(in_turn))
def test_value_and_gradient_match_the_definition(case, kind):
    rng = np.random.default_rng(1)
    inputs = case.inputs(rng)
    y = case.draw(rng, inputs, 12)
    model = model_of(case, kind, y, inputs, temperature=0.3)

    def expected(values):
        return -0.3 * sum(slow_loss(case, kind, row, values) for row in y)

    for _ in range(2):
        value, gradient = value_and_gradient(model) if _ else (model.log_prob, {})
        assert value == pytest.approx(expected(inputs), rel=2e-4, abs=2e-4)
        for name, slope in gradient.items():
            step = 1e-5 * rng.normal(size=np.shape(slope))
            ahead, behind = (expected(inputs | {name: inputs[name] + s}) for s in (step, -step))
            assert np.sum(slope * step) == pytest.approx((ahead - behind) / 2, rel=2e-3, abs=1e-8)
        inputs = case.inputs(rng)
        for name, var in model.parameters.items():
            var.value = np.float32(inputs[name])


@pytest.mark.parametrize(
    "name", slow_except([k for k, case in CASES.items() if case.per_row], "binary", "ising", "cmp")
)
def test_inputs_for_each_row(name):
    case, rng = CASES[name], np.random.default_rng(2)
    shared = case.inputs(rng)
    rows = [shared | {case.per_row: case.inputs(rng)[case.per_row]} for _ in range(7)]
    y = np.concatenate([case.draw(rng, inputs, 1) for inputs in rows])
    y[1] = y[0]  # equal rows with different inputs must not be merged
    stacked = shared | {case.per_row: np.stack([inputs[case.per_row] for inputs in rows])}
    kind = case.losses()[-1]
    model = model_of(case, kind, y, stacked, temperature=1.0, per_row=[case.per_row])
    expected = [slow_loss(case, kind, row, inputs) for row, inputs in zip(y, rows, strict=True)]
    assert model.log_prob == pytest.approx(-sum(expected), rel=2e-4)
    np.testing.assert_allclose(dfd.pointwise_loss(model.vars["y"]), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("case", "kind"), pairs(lambda name, _: name in ("ising", "cmp")))
def test_population_loss_is_smallest_at_the_truth(case, kind):
    rng = np.random.default_rng(3)
    truth, states = case.inputs(rng), case.states()
    chances = case.chances(truth)
    # Far tails of counts have no mass, and overflow.
    states, chances = states[chances > 1e-14], chances[chances > 1e-14]
    model = model_of(case, kind, states, truth, temperature=1.0)
    steps = np.array([0, -0.03, 0.03, -0.3, 0.3] * 4)
    tried = {
        name: np.array(
            [truth[name] + size * rng.normal(size=np.shape(truth[name])) for size in steps]
        )
        for name in model.parameters
    }
    losses = np.asarray(dfd.pointwise_loss(model.vars["y"], tried), float) @ chances
    assert np.all(losses[steps != 0] > losses[0])


@pytest.mark.parametrize("name", [k for k, case in CASES.items() if hasattr(case.energy, "log_q")])
def test_families_state_their_own_log_q(name):
    case, rng = CASES[name], np.random.default_rng(4)
    inputs = case.inputs(rng)
    y = case.draw(rng, inputs, 20)
    values = jax.jit(jax.vmap(lambda row: case.energy.log_q(row, **inputs)))(y)
    np.testing.assert_allclose(values, [case.log_q(row, **inputs) for row in y], atol=1e-4)
