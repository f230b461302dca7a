"""Curvature from the sites' design matrices, against automatic differentiation."""

import liesel.model as lsl
import numpy as np
import pytest
from calls import plain_model
from helpers import model_of, normal, slow_except

import liesel_dfd as dfd
from liesel_dfd._estimation import quasi_newton, surface
from liesel_dfd._estimation.cut import sampled_cut
from liesel_dfd._estimation.weights import Weights

RNG = np.random.default_rng(0)
BINARY, LEVELS, COUNTS = (
    RNG.integers(0, 2, (90, 6)),
    RNG.integers(0, 3, (90, 6)),
    RNG.poisson(2, (90, 6)),
)
MODELS = {
    "ising": lambda: dfd.response(dfd.Ising(), BINARY),
    "dfd": lambda: dfd.response(dfd.Ising(), BINARY, loss=dfd.DFD),
    "covariates": lambda: dfd.response(dfd.Ising(), BINARY, covariates=COUNTS[:, :2]),
    "ordinal": lambda: dfd.response(dfd.OrdinalMRF([3] * 5 + [2]), LEVELS % ([3] * 5 + [2])),
    "potts": lambda: dfd.response(dfd.Potts(3), LEVELS),
    "counts": lambda: dfd.response(dfd.CountMRF(), COUNTS),
    "plain": lambda: plain_model(BINARY).copy_vars()["y"],
    "neighbours": lambda: dfd.response(dfd.CountMRF(), COUNTS, loss=dfd.LogisticRatio),
}


def surface_of(model, monkeypatch, work):
    monkeypatch.setattr(surface, "DESIGN_WORK", work)
    node = model.vars["y"].dist_node
    return surface.Surface(node, sampled_cut(node))


@pytest.mark.parametrize("name", slow_except(list(MODELS), "ordinal"))
def test_the_design_gives_what_differentiation_gives(name, monkeypatch):
    model, rng = lsl.Model([MODELS[name]()]), np.random.default_rng(1)
    fast, general = (surface_of(model, monkeypatch, work) for work in (0, np.inf))
    assert fast.design is not None and general.design is None
    x = fast.cut.start + rng.uniform(0, 0.1, fast.size)
    basis, by_move = rng.normal(size=(fast.size, 3)), rng.random(fast.shape)

    def readings(s):
        smoothed = Weights(convex=s.weight, smoothing=by_move)
        hessians = [s.hessian(x, weights) for weights in (s.own, smoothed, Weights(gram=by_move))]
        return *hessians, s.products(x, s.own, basis), s.squares(x, basis), *s.scores(x, basis)

    for found, expected in zip(readings(fast), readings(general), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("name", slow_except(["ising", "potts", "counts"], "ising"))
def test_both_ways_calibrate_alike(name, monkeypatch):
    model, tables = lsl.Model([MODELS[name]()]), []
    for work, bounds in [(0, 0), (np.inf, np.inf)]:
        monkeypatch.setattr(surface, "DESIGN_WORK", work)
        monkeypatch.setattr(quasi_newton, "_MANY_BOUNDS", bounds)
        tables.append(dfd.calibrate(model).table())
    errors = tables[1]["std_error"]
    np.testing.assert_allclose(tables[0]["std_error"], errors, rtol=0.01)
    np.testing.assert_allclose((tables[0] - tables[1])["estimate"] / errors, 0, atol=0.01)


def test_a_model_that_is_not_linear_has_no_design(monkeypatch):
    coupling = lsl.Var.new_calc(lambda root: root**2, normal("root", 15), name="coupling")
    node = dfd.Pseudolikelihood(dfd.Ising(), field=normal("field", 6), coupling=coupling)
    assert surface_of(model_of(BINARY, node), monkeypatch, 0).design is None
