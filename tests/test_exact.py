"""The exact answers that other tests rest on, each against a second way to find it."""

import exact
import numpy as np
import public_data
import pytest
from cases import CASES
from scipy import special
from scipy.stats.contingency import crosstab, odds_ratio
from statsmodels.api import GLM, families


def test_two_binary_items_have_the_log_odds_ratio_and_its_error():
    y = public_data.aggression().iloc[:, :2].to_numpy()
    cells, found = crosstab(*y.T).count, exact.ising(y)
    assert found.estimate[-1] == pytest.approx(np.sum(np.log(cells) * [[1, -1], [-1, 1]]), 1e-4)
    assert found.error[-1] == pytest.approx(np.sqrt(np.sum(1 / cells)), 1e-4)


def test_two_ordinal_items_are_a_log_linear_model():
    y = public_data.neuroticism().iloc[:, :2].to_numpy() - 1
    first, second = np.indices((6, 6)).reshape(2, -1)
    design = np.column_stack([np.ones(36), *(np.eye(6)[v, 1:] for v in (first, second))])
    design = np.column_stack([design, first * second])
    table = GLM(crosstab(*y.T).count.ravel(), design, families.Poisson()).fit()
    np.testing.assert_allclose(exact.ordinal_network(y, 6), [table.params[1:], table.bse[1:]], 1e-3)


def test_the_transfer_matrix_matches_enumeration():
    case = CASES["lattice"]
    expected = special.logsumexp([case.log_q(y, -0.4, 0.7) for y in case.states()])
    assert exact.lattice_log_normaliser(case.shape, -0.4, 0.7) == pytest.approx(expected)


def test_one_table_has_its_conditional_odds_ratio():
    cases, sizes = np.array([[7, 3]]), np.array([[12, 15]])
    expected = np.log(odds_ratio(np.vstack([cases, sizes - cases])).statistic)
    assert exact.common_log_odds(cases, sizes).estimate == pytest.approx([expected], 1e-4)


def test_the_count_regression_finds_a_poisson_model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    found = exact.cmp_on_log_rate(rng.poisson(np.exp(1 + 0.3 * x)), x, largest=50)
    assert np.all(np.abs(found.estimate - [1, 0.3, 1]) < 3 * found.error)
    assert found.error.max() < 0.06
