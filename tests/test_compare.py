import liesel.model as lsl
import numpy as np
import pytest
from helpers import ising_rows

import liesel_dfd as dfd


def ising(y, **options):
    return lsl.Model([dfd.response(dfd.Ising(), y, **options)])


def test_leave_one_out_has_its_closed_form():
    y = np.repeat([[1], [0]], [8, 12], axis=0)
    table = dfd.cross_validate({"coin": ising(y)}, folds=20)
    # Firth's estimate adds half a head and half a tail to the other 19 flips.
    losses = -np.log(np.where(y[:, 0], 7.5, 11.5) / 20)
    assert table.held_out_loss["coin"] == pytest.approx(losses.mean(), rel=1e-3)
    assert table.std_error["coin"] == pytest.approx(losses.std(ddof=1) / np.sqrt(20), rel=0.02)


@pytest.mark.parametrize("kind", [dfd.DFD, dfd.Pseudolikelihood])
@pytest.mark.slow
def test_the_true_structure_wins_at_any_temperature(kind):
    y = ising_rows(np.random.default_rng(0), np.full(4, -0.5), [1, 0, 0, 1, 0, -1], 1500)

    def compare(temperature):
        options = {"loss": kind, "temperature": temperature}
        return dfd.cross_validate(
            {"free": ising(y, coupling=None, **options), "net": ising(y, **options)}
        )

    table = compare(0.1)
    assert table.equals(compare(None))
    assert table.index[0] == "net" and kind.__name__ in table.columns.name
    assert table.difference["free"] > 3 * table.difference_std_error["free"]


def test_losses_on_different_scales_are_refused():
    y = np.random.default_rng(0).binomial(1, 0.5, (30, 2))
    with pytest.raises(ValueError, match="different scales"):
        dfd.cross_validate({"a": ising(y), "b": ising(y, loss=dfd.DFD)})
    with pytest.raises(ValueError, match="different data"):
        dfd.cross_validate({"a": ising(y), "b": ising(1 - y)})
