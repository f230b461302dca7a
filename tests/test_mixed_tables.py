"""Tables that would give a mixed network a wrong column in silence."""

import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest

import liesel_dfd as dfd

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"arm": [*"abc"] * 20, "dose": RNG.uniform(3, 5, 60)})


def test_large_whole_numbers_survive_dropped_rows():
    table, age = TABLE.assign(dose=np.round(TABLE["dose"] * 1e9)), np.append(np.nan, range(59))
    y = dfd.response(dfd.MixedMRF(), table, covariates=age, missing_covariates="drop")
    np.testing.assert_allclose(y.value[:, 1], table["dose"][1:], rtol=1e-6)


@pytest.mark.parametrize("values", [[-999, *TABLE["dose"][1:]], [-1, 1, 2, 3, 4] * 12])
def test_negative_codes_for_missing_values_are_refused(values):
    with pytest.raises(ValueError, match="code for a missing value"):
        dfd.response(dfd.MixedMRF(), TABLE.assign(score=values))


def test_the_weights_are_no_item():
    with pytest.raises(ValueError, match="both `weights` and one of the responses"):
        dfd.response(dfd.MixedMRF(), TABLE, weights=TABLE["dose"])


def test_a_group_s_fields_are_centred_over_labels():
    model = lsl.Model([dfd.response(dfd.MixedMRF(), TABLE, by=np.arange(60) // 30)])
    draws = {name: RNG.normal(size=(2, 50, 4)) for name in ("field", "field_difference")}
    table = dfd.summary(model, draws, variables="field", group=0)
    assert table["mean"][:3].sum() == pytest.approx(0, abs=1e-5)


def test_frequencies_give_the_z_scores_of_repeated_rows():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.normal(size=30), "ill": rng.random(30) < 0.5})
    copies = rng.integers(0, 9, 30)
    tallied = dfd.response(dfd.MixedMRF(), table, frequencies=copies).dist_node.energy.space
    repeated = np.repeat(table["size"].to_numpy(), copies)
    assert (tallied.centres[0], tallied.scales[0]) == pytest.approx(
        (repeated.mean(), repeated.std())
    )
