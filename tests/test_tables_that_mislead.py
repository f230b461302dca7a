"""Tables that a careless reading turns into a confident wrong answer."""

import io
import logging
import unicodedata

import liesel.model as lsl
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import normal, run

import liesel_dfd as dfd
from liesel_dfd._data.alignment import Alignment
from liesel_dfd._data.design import design_matrix

RNG = np.random.default_rng(0)
X = pd.DataFrame({"day": RNG.integers(0, 28, 300), "arm": RNG.choice(["a", "b"], 300)})
DESIGN = np.stack([X["day"], X["arm"] == "b"], 1)
Y = pd.DataFrame(RNG.logistic(size=(300, 3)) < (DESIGN @ [0.06, -1])[:, None], columns=[*"uvw"])
Y = Y.astype(int)
SAMPLES = pd.Index([f"s{i}" for i in range(300)])
GENES = pd.DataFrame(RNG.random((300, 20)) < 0.2).add_prefix("g").astype(int)


def model_for(data, family=None, **options):
    return lsl.Model([dfd.response(family or dfd.Ising(), data, **options)])


@pytest.mark.parametrize("prepare", [lambda y: y, dfd.encode, dict], ids=["frame", "coded", "dict"])
@pytest.mark.parametrize("what", ["covariates", "offset"])
@pytest.mark.parametrize(
    ("data", "table", "message"),
    [
        (Y.drop(3), X.drop(250), "lack 1 row labels of the data: 250"),
        (Y, X.sample(frac=1, random_state=0), "different orders"),
        (Y.sample(frac=1, random_state=0), X, "different orders"),
        (Y.drop(3).reset_index(drop=True), X, "300 and 299 rows"),
        (Y.set_axis(SAMPLES), X, "lack 300"),
    ],
)
def test_rows_that_do_not_line_up_are_refused(prepare, what, data, table, message):
    with pytest.raises(ValueError, match=message):
        dfd.response(dfd.Ising(), prepare(data), **{what: table["day"]})


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_matched_by_label_or_refused_whatever_is_dropped_and_shuffled(seed):
    rng = np.random.default_rng(seed)
    frame = Y.assign(row=range(300)).set_axis(SAMPLES if seed % 2 else Y.index).astype(float)
    frame.iloc[rng.integers(0, 300, 5), 0] = np.nan
    data = frame.sample(rng.choice([200, 300]), random_state=seed)
    table = frame["row"].sample(frac=1, random_state=seed + 1)
    encoded = dfd.encode(data[[*"uvw"]], missing="drop")
    align = Alignment(encoded, len(encoded.values))
    for given in (table, data["row"], data["row"].to_numpy(), data.dropna()["row"]):
        np.testing.assert_array_equal(align(given, "groups"), data.dropna()["row"])


def test_tables_beside_unlabelled_data_must_agree_with_each_other():
    with pytest.raises(ValueError, match=r"offsets and the covariates .* different orders"):
        dfd.response(dfd.Ising(), Y.to_numpy(), covariates=X, offset=X["day"][::-1])
    shuffled = Y.sample(frac=1, random_state=0)
    dfd.response(dfd.Ising(), shuffled, covariates={"day": X["day"][shuffled.index].to_numpy()})


def test_fixed_inputs_are_matched_by_row_and_column():
    cases = pd.DataFrame({"men": [3, 1, 4], "women": [2, 6, 5]}, index=[*"ABC"])
    sizes = 2 * cases + 1
    y = dfd.response(dfd.NoncentralHypergeometric(), cases, sizes=sizes.iloc[::-1, ::-1])
    np.testing.assert_array_equal(y.dist_node.input_values()["sizes"], sizes)


def test_covariates_assigned_later_are_matched_by_name():
    model = model_for(Y, covariates=X, temperature=1.0)
    model.vars["covariates"].value = X[["arm", "day"]].assign(day=X["day"] + 1)
    np.testing.assert_array_equal(model.vars["covariates"].value, DESIGN + np.array([1, 0]))
    with pytest.raises(ValueError, match=r"lack the columns \['arm'\]"):
        model.vars["covariates"].value = X[["day"]]


def test_responses_that_share_parameters_must_share_their_order():
    def groups(columns):
        shared = {"coupling": normal("shared", 3), "temperature": 1.0}
        tables = {"first": Y[:150], "second": Y[150:][columns]}
        return lsl.Model(
            [dfd.response(dfd.Ising(), y, name=k, **shared) for k, y in tables.items()]
        )

    assert np.isfinite(groups([*"uvw"]).log_prob)
    with pytest.raises(ValueError, match="shares parameters with"):
        groups([*"vwu"])
    slopes = normal("slopes", (2, 3))
    dfd.response(dfd.Ising(), Y, covariates=X, slopes=slopes)
    with pytest.raises(ValueError, match="'day' in the place of 'arm"):
        dfd.response(dfd.Ising(), Y, covariates=X[["arm", "day"]], slopes=slopes, name="z")


def test_polars_frames_keep_their_names_and_types():
    y, x = (pl.DataFrame(frame.to_dict("list")) for frame in (Y, X))
    model = model_for(y, covariates=x, offset=x["day"] / 100, temperature=1.0)
    assert model.vars["slopes"].info["labels"] == [["day", "arm[b]"], [*"uvw"]]
    model.vars["covariates"].value = x.select("arm", "day")
    np.testing.assert_array_equal(model.vars["covariates"].value, DESIGN)
    with pytest.raises(ValueError, match="order"):
        model.vars["y"].value = y.select(*"wvu")
    pain = pl.Series("pain", ["some", None, "none"], pl.Enum(["none", "little", "some"]))
    assert dfd.encode(pain, missing="drop").values.tolist() == [[2], [0]]


def test_labels_show_the_level_coded_one_unless_it_is_evident():
    frame = pd.DataFrame({"TP53": Y["u"].map({1: "Mut", 0: "WT"}), "ill": Y["v"] == 1})
    model = model_for(frame.assign(old=Y["w"].map({1: "yes", 0: "no"})), covariates=X["day"])
    draws = {k: RNG.normal(size=(2, 8, *var.value.shape)) for k, var in model.parameters.items()}
    assert list(dfd.edges(model, draws).index) == ["TP53[WT]-ill", "TP53[WT]-old", "ill-old"]
    table = dfd.summary(model, draws)
    assert {("intercept", "TP53[WT]"), ("slopes", "day, TP53[WT]")} <= set(table.index)
    ax = dfd.plot_network(model, draws, positions={"TP53": (0, 0), "ill": (1, 0), "old": (0, 1)})
    assert "TP53[WT]" in [text.get_text() for text in ax.texts]
    ax.figure.clear()


@pytest.mark.parametrize(
    "labels", [["RR", "Rr", "rr"], ["AABB", "aabb"], ["1.1", "1.10", "1.2"], ["01", "1", "2"]]
)
def test_labels_that_only_look_alike_are_refused_until_they_are_declared(labels):
    column = pd.Series(labels * 3, name="x")
    for read in (design_matrix, lambda table: dfd.encode(table, kind="categorical")):
        with pytest.raises(ValueError, match="may be one value or several"):
            read(column)
    expected = list(range(len(labels))) * 3
    assert dfd.encode(column, levels=labels).values.ravel().tolist() == expected
    assert dfd.encode(column.astype("category")).values.ravel().tolist() == expected
    assert design_matrix(column.astype("category"))[1] == tuple(f"x[{k}]" for k in labels[1:])


def test_look_alikes_are_not_merged_across_columns_or_into_a_declared_level():
    with pytest.raises(ValueError, match="'Rr', 'rr'"):
        dfd.encode({"a": ["Rr", "x"], "b": ["rr", "x"]}, kind="categorical")
    with pytest.raises(ValueError, match="'Rr', 'rr'"):
        dfd.encode(["Rr", "rr", "x"], levels=["rr", "x"])


def test_one_word_in_two_cases_is_merged_aloud_and_accents_are_one_letter(caplog):
    with caplog.at_level(logging.WARNING):
        assert design_matrix({"sex": ["male", "Male", "female"]})[1] == ("sex[male]",)
    assert "'male', 'Male', which are read as one" in caplog.text
    words = ["fièvre", unicodedata.normalize("NFD", "fièvre"), "toux"]
    assert dfd.encode(words).values.ravel().tolist() == [0, 0, 1]


def test_the_word_none_is_a_label():
    assert design_matrix({"x": ["none", "yes", "no", "none"]})[1] == ("x[none]", "x[yes]")
    assert dfd.encode({"a": ["none", "none"], "b": ["none", "some"]}).values.sum() == 1
    with pytest.raises(ValueError, match="'none' in row 0, but numbers elsewhere"):
        dfd.encode(["none", "1", "2"], missing="drop")


@pytest.mark.parametrize(
    "form", ["{}%", "${}", "-${}.50", "{} kg", "{}mg", "{} €", "USD {}", "1 {}0", "2024-01-{}"]
)
def test_numbers_with_units_are_refused_by_name(form):
    column = pd.Series([form.format(number) for number in RNG.integers(10, 29, 100)], name="x")
    with pytest.raises(ValueError, match=r"'x' holds .* number with a unit"):
        design_matrix(column)
    assert len(design_matrix(column.astype("category"))[1]) == column.nunique() - 1


@pytest.mark.parametrize(
    "labels", [["T1", "T2", "T3"], ["18-24", "25-34", "35-44"], ["4th", "5th", "6th"]]
)
def test_labels_with_digits_stay_labels(labels):
    assert len(design_matrix({"x": labels * 3})[1]) == 2


FAR = {"date": 20240101, "julian": 2460311.5, "unix": 1704067200}


@pytest.mark.parametrize("origin", FAR.values(), ids=FAR)
def test_covariates_far_from_zero_give_the_slope_of_near_ones(origin):
    far = X.assign(day=X["day"] + origin)
    near, model = (model_for(Y, covariates=x) for x in (X, far))
    expected, found = dfd.calibrate(near), dfd.calibrate(model)
    for part in ("estimate", "std_error"):
        np.testing.assert_allclose(*(getattr(c, part)["slopes"] for c in (found, expected)), 1e-3)

    values = found.estimate
    for name, value in values.items():
        model.vars[name].value = np.float32(value)
    at_zero = expected.estimate["intercept"] - origin * expected.estimate["slopes"][0]
    np.testing.assert_allclose(model.vars["intercept"].value, at_zero, rtol=1e-3)

    file = io.BytesIO()
    lsl.save_model(model, file)
    loaded = lsl.load_model(io.BytesIO(file.getvalue())).update_graph()
    loaded.vars["covariates"].value = far[["arm", "day"]]
    assert loaded.log_prob == pytest.approx(model.log_prob)
    assert np.isfinite(model.log_prob)


def test_far_covariates_in_new_data_and_beside_an_intercept_of_ones_own():
    far = X.assign(day=X["day"] + FAR["date"])
    model = model_for(Y, covariates=far, coupling=None)
    steep = {"intercept_at_means": np.zeros(3), "slopes": np.array([[100.0] * 3, [0] * 3])}
    days = pd.DataFrame({"day": int(far["day"].mean()) + np.array([0, 1]), "arm": "a"})
    assert dfd.simulate(model, steep, seed=1, draws=1, newdata=days)[0, :, 0].tolist() == [0, 1]
    with pytest.raises(ValueError, match="Give 'intercept_at_means'"):
        dfd.simulate(model, {"intercept": np.zeros(3), "slopes": steep["slopes"]}, seed=1)
    with pytest.raises(ValueError, match=r"'day' lies .* Subtract a constant near 202401"):
        model_for(Y, covariates=far, intercept=normal("mine", 3))


@pytest.mark.slow
def test_the_posterior_of_a_slope_on_dates():
    model = model_for(Y["u"], covariates=X.assign(day=X["day"] + FAR["date"]))
    dfd.calibrate(model)
    dfd.attach_nuts(model)
    table = dfd.summary(model, run(model))
    reference = sm.Logit(Y["u"], sm.add_constant(DESIGN)).fit(disp=False, cov_type="HC0")
    slope, error = reference.params.iloc[1], reference.bse.iloc[1]
    assert table.loc["slopes", "mean"].iloc[0] == pytest.approx(slope, abs=0.25 * error)
    assert table.loc["slopes", "sd"].iloc[0] == pytest.approx(error, rel=0.12)
    at_zero = table.loc["intercept", "mean"].iloc[0]
    assert at_zero == pytest.approx(-FAR["date"] * table.loc["slopes", "mean"].iloc[0], rel=1e-3)
    assert table["rhat"].max() < 1.02


TOTAL = GENES.sum(axis=1)


@pytest.mark.parametrize(
    "burden",
    [TOTAL, np.log1p(TOTAL).round(2), np.sqrt(TOTAL), TOTAL > 4, GENES.iloc[:, :8].sum(axis=1)],
    ids=["total", "log", "root", "split", "part"],
)
@pytest.mark.parametrize("what", ["covariates", "offset"])
def test_a_covariate_made_from_the_response_is_refused(burden, what):
    with pytest.raises(ValueError, match=r"calculated from the responses.*other items"):
        dfd.response(dfd.Ising(), GENES, **{what: burden.rename("burden")})


def test_a_covariate_that_only_predicts_the_total_is_kept():
    rng = np.random.default_rng(1)
    others = {"burden": TOTAL + rng.poisson(1, 300), "rare": TOTAL.max() == TOTAL}
    assert "slopes" in model_for(GENES, covariates=others).parameters


RATINGS = pd.DataFrame(RNG.integers(0, 6, (300, 2)), columns=["calm", "tired"])
CODES = RATINGS.assign(race=RNG.integers(1, 4, 300), gender=RNG.integers(1, 3, 300))


def test_codes_get_no_levels_from_the_columns_beside_them():
    with pytest.raises(ValueError, match=r"'race' runs from 1 to 3.*kind=\{'race'"):
        dfd.encode(CODES)
    with pytest.raises(ValueError, match=r"'gender' has the 2 levels.*\[6, 6, 2\]"):
        dfd.response(dfd.OrdinalMRF(6), (RATINGS + 1).assign(gender=CODES["gender"]))


def test_each_column_can_have_its_own_kind():
    encoded = dfd.encode(CODES, kind={"race": "categorical", "gender": "binary"})
    assert encoded.kinds == ("ordinal", "ordinal", "categorical", "binary")
    assert encoded.levels[2:] == ((1, 2, 3), (1, 2))
    np.testing.assert_array_equal(encoded.values, CODES - [0, 0, 1, 1])
    with pytest.raises(ValueError, match="needs ordinal columns, but 'race' is categorical"):
        dfd.response(dfd.OrdinalMRF([6, 6, 3, 2]), encoded)
    with pytest.raises(ValueError, match="no space holds both"):
        dfd.encode(CODES, kind={"calm": "counts", "race": "categorical", "gender": "binary"})


@pytest.mark.parametrize(("size", "shown"), [(3 * 10**9, r"3e\+09"), (2**32 + 9, r"4.29\d*e\+09")])
def test_a_huge_margin_is_reported_as_it_is(size, shown):
    with pytest.raises(ValueError, match=f"given as {shown}"):
        model_for([[3, 4]], dfd.NoncentralHypergeometric(), sizes=np.array([size, 10]))


@pytest.mark.parametrize("dtype", [object, "category"])
def test_newdata_as_a_frame_and_with_a_new_level(dtype):
    model = model_for(Y, covariates=X.astype({"arm": dtype}), coupling=None)
    values = {"intercept": np.full(3, -50.0), "slopes": np.array([[0.0] * 3, [100] * 3])}
    new = pd.DataFrame({"arm": ["b", "a"], "day": [1, 2]})
    assert dfd.simulate(model, values, seed=1, draws=1, newdata=new)[0, :, 0].tolist() == [1, 0]
    with pytest.raises(ValueError, match="'arm' holds 'c' in new row 1, a level that the model"):
        dfd.simulate(model, values, seed=1, newdata=new.assign(arm=["a", "c"]))


@pytest.mark.parametrize(("groups", "message"), [([0, 2], "no effect for"), (["a"], "codes")])
def test_newdata_with_a_new_group(groups, message):
    group = lsl.Var.new_obs(np.arange(300) % 2, name="group")
    field = lsl.Var.new_calc(lambda effect, group: effect[group], normal("effect", (2, 3)), group)
    model = model_for(Y, field=field)
    with pytest.raises(ValueError, match=message):
        dfd.simulate(model, {"effect": np.zeros((2, 3))}, seed=1, newdata={"group": groups})


def test_group_labels_are_aligned_spelled_alike_and_survive_new_names():
    towns = ["Zürich", unicodedata.normalize("NFD", "Zürich "), "1.1", "1.10"]
    groups = pd.Series(towns * 75, SAMPLES)
    model = model_for(Y.set_axis(SAMPLES), random_intercept=groups[::-1], coupling=None)
    assert model.vars["random_intercept"].value[:4].tolist() == [2, 2, 0, 1]
    model.prefix_names("a_")
    values = {"a_group_effects": np.array([-50.0, 0, 50])}
    new = {"a_random_intercept": ["Zürich", "1.1"]}
    assert dfd.simulate(model, values, seed=1, draws=1, newdata=new)[0, :, 0].tolist() == [1, 0]
