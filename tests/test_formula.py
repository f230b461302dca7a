"""`formula`: its terms and labels, and new rows under the fitted design."""

import pickle

import cloudpickle
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
from scipy import interpolate

import liesel_dfd as dfd
from liesel_dfd._data.design import design_like, design_matrix

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RNG.uniform(20, 70, 60),
        "arm": RNG.choice(["a", " b", "T.c"], 60),
        "dose": RNG.integers(1, 4, 60),
        "scale": RNG.uniform(1, 2, 60),
        "body mass": RNG.normal(size=60),
        "smokes": RNG.choice(["yes", "No"], 60),
        "Unnamed: 6": np.nan,
    }
)
COUNTS = RNG.poisson(3, 60)
AGE, B, C = TABLE.age, TABLE.arm == " b", TABLE.arm == "T.c"


@pytest.mark.parametrize(
    ("formula", "columns"),
    [
        (
            "age * arm",
            {
                "age": AGE,
                "arm[b]": B,
                "arm[T.c]": C,
                "age:arm[b]": AGE * B,
                "age:arm[T.c]": AGE * C,
            },
        ),
        (
            "~ age:arm",
            {"age:arm[a]": AGE * ~(B | C), "age:arm[b]": AGE * B, "age:arm[T.c]": AGE * C},
        ),
        ("C(dose)", {"C(dose)[2]": TABLE.dose == 2, "C(dose)[3]": TABLE.dose == 3}),
        (
            "log(scale) + smokes",
            {"log(scale)": np.log(TABLE.scale), "smokes": TABLE.smokes == "yes"},
        ),
        (
            "center(`body mass`)",
            {"center(`body mass`)": TABLE["body mass"] - TABLE["body mass"].mean()},
        ),
    ],
)
def test_terms_and_their_labels(formula, columns):
    matrix, names = design_matrix(TABLE, formula)
    assert names == tuple(columns)
    np.testing.assert_allclose(matrix, pd.DataFrame(columns).astype(float))


def test_a_spline_keeps_its_knots_for_new_rows():
    knots = np.r_[[AGE.min()] * 4, AGE.median(), [AGE.max()] * 4]
    expected = interpolate.BSpline.design_matrix([30, 31], knots, 3).toarray()[:, 1:]
    np.testing.assert_allclose(design_like(TABLE, {"age": [30, 31]}, "bs(age, df=4)"), expected)


@pytest.mark.parametrize("formula", ["cr(age, df=4) * arm", "poly(age, 2) + C(dose)", "scale(age)"])
def test_a_saved_model_codes_one_row_as_it_coded_all(formula):
    y = dfd.response(dfd.CMP(), COUNTS, covariates=TABLE, formula=formula)
    x = pickle.loads(cloudpickle.dumps(y.dist_node.kwinputs["log_mean"].var))
    (covariates,) = (var for var in x.all_input_vars() if var.name == "covariates")
    whole = np.array(covariates.value)
    covariates.value = TABLE.iloc[[7], ::-1]
    np.testing.assert_allclose(covariates.value, whole[[7]], rtol=1e-6)


@pytest.mark.slow
def test_frequencies_set_knots_as_repeated_rows_do():
    times, options = RNG.integers(1, 4, 60), {"formula": "bs(age, df=5) + scale(dose)"}
    rows = np.repeat(np.arange(60), times)
    short = dfd.response(dfd.CMP(), COUNTS, covariates=TABLE, frequencies=times, **options)
    long = dfd.response(dfd.CMP(), COUNTS[rows], covariates=TABLE.iloc[rows], **options)
    short, long = (lsl.Model([y]).vars["covariates"] for y in (short, long))
    np.testing.assert_allclose(short.value[rows], long.value, atol=1e-6)


@pytest.mark.slow
def test_only_the_columns_in_use_cost_rows():
    table = TABLE.assign(dose=TABLE.dose.mask(TABLE.index < 5))
    options = {"covariates": table, "formula": "age", "missing": "drop"}
    assert len(dfd.response(dfd.CMP(), COUNTS, **options).value) == 60
    model = lsl.Model([dfd.response(dfd.CMP(), COUNTS, dispersion_formula="dose", **options)])
    assert len(model.vars["y"].value) == 55
    assert model.vars["dispersion_slopes"].info["labels"] == [["dose"]]


def test_a_lattice_takes_a_formula_over_its_images():
    north, east = np.indices((5, 6))
    image, images = RNG.integers(0, 2, (5, 6)), {"north": north, "east": east}
    y = dfd.response(dfd.Lattice(), image, covariates=images, formula="center(north):east")
    model = lsl.Model([y])
    model.vars["covariates"].value = {"north": north + 1, "east": east}
    np.testing.assert_allclose(model.vars["covariates"].value[..., 0], (north - 1) * east)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ age", "without a response"),
        ("age + (1 | arm)", "random_intercept"),
        ("0 + arm", "removes the intercept"),
        ("1", "uses no covariate"),
        ("age +", "cannot be read"),
        ("bs(height)", "names 'height', but the covariates are 'age'"),
        ("spline(age)", "'spline' is not defined"),
        ("log(`body mass`)", "not a finite number in"),
        ("age + I(2 * age)", "collinear"),
        ("I(age > 99)", "constant"),
        ("C(dose, levels=[1, 2])", "no slope for the levels"),
    ],
)
def test_refusals(formula, message):
    with pytest.raises(ValueError, match=message):
        dfd.response(dfd.CMP(), COUNTS, covariates=TABLE, formula=formula)


@pytest.mark.parametrize(
    ("formula", "new", "message"),
    [
        ("C(dose)", {"dose": [7]}, r"no slope for the levels \{7.0\}"),
        ("bs(age, df=4)", {"age": [99]}, "extrapolation"),
        ("I(age - age.mean())", {"age": [30]}, "depends on the other rows"),
        ("log(age)", {"age": [30, -1]}, "first in row 1"),
        ("age * arm", {"age": [30]}, r"lack the columns \['arm'\]"),
    ],
)
def test_new_rows_that_the_design_does_not_reach(formula, new, message):
    with pytest.raises(ValueError, match=message):
        design_like(TABLE, new, formula)


def test_terms_that_would_silently_mean_something_else_are_refused():
    table = {"x": np.arange(9.0), "smokes": ["yes", "no", "no"] * 3, "arm": [*"aaabbbccc"]}
    for formula in ("I((smokes == 'yes') | (x > 4))", "I(arm.isin(['a', 'B']))"):
        with pytest.raises(ValueError, match="no column there has that label"):
            design_matrix(table, formula)
    with pytest.raises(ValueError, match=r"Use I\(x\*\*2\)"):
        design_matrix(table, "x + x**2")
    matrix, _ = design_matrix(table, "I((arm == 'b') * x**2) + (x + smokes)**2")
    assert matrix[:, 0].tolist() == [0, 0, 0, 9, 16, 25, 0, 0, 0]
