"""`random_intercept=`: its labels, its graph, and predictions for known and new groups."""

import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import liesel_dfd as dfd

FLIPS = np.array([0, 1, 1, 0, 1, 0])


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (list("bbaacc"), ["a", "b", "c"]),
        (np.array([30, 30, 4, 4, 100, 100]), ["4", "30", "100"]),
        (pd.Categorical(list("bbaacc"), list("zabc")), ["a", "b", "c"]),
        ([(1, "y")] * 2 + [(1, "x")] * 2 + [(2, "x")] * 2, ["(1, 'x')", "(1, 'y')", "(2, 'x')"]),
        (pd.DataFrame({"id": [1.5, 1.5, 1.0, 1.0, 2.0, 2.0]}), ["1.0", "1.5", "2.0"]),
        ([2, 2, 1, 1, "1", "1"], ["1", "2", "'1'"]),
    ],
)
def test_each_row_gets_the_effect_of_its_group(labels, names):
    y = dfd.response(
        dfd.Ising(), FLIPS, random_intercept=labels, offset=np.arange(6), intercept=0.0
    )
    model = lsl.Model([y])
    assert model.vars["group_effects"].info["labels"] == [names]
    model.vars["group_effects"].value = np.array([10.0, 20.0, 30.0])
    assert model.vars["field"].value.ravel().tolist() == [20, 21, 12, 13, 34, 35]


@pytest.mark.parametrize(
    ("family", "labels", "message"),
    [
        (dfd.Ising(), ["a", None, "b", "b", "a", "a"], "no label in 1 of 6 rows, first in row 1"),
        (dfd.Ising(), ["a"] * 6, "two groups or more"),
        (dfd.Ising(), ["a", "b"], "2 rows"),
        (dfd.Ising(), "subject", "one value for each row"),
        (dfd.Potts(2), list("aaabbb"), "does not suit"),
    ],
)
def test_bad_groups_are_refused(family, labels, message):
    with pytest.raises(ValueError, match=message):
        dfd.response(family, FLIPS, random_intercept=labels)


def test_known_groups_keep_their_effect_and_new_ones_share_a_fresh_one():
    model = lsl.Model([dfd.response(dfd.Ising(), FLIPS, random_intercept=[7, 7, 8, 8, 9, 9])])
    at = {"intercept": np.zeros(1), "group_effects": np.array([-1.0, 0.0, 1.0]), "group_sd": 0.8}
    newdata = {"random_intercept": np.repeat([9, 0, 1], 1000)}
    y = dfd.simulate(model, at, seed=0, draws=200, newdata=newdata)
    effects = logit(y.reshape(200, 3, 1000).mean(2))
    np.testing.assert_allclose(effects.mean(0), [1, 0, 0], atol=0.15)
    np.testing.assert_allclose(effects.std(0), [0.07, 0.8, 0.8], rtol=0.15)
    assert abs(np.corrcoef(effects.T)[1, 2]) < 0.2
