import io
import logging

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd
import public_data
import pytest
from helpers import shared

from liesel_dfd._core.spaces import Binary, Categorical, Counts, Labels, Ordinal
from liesel_dfd._data.design import design_matrix
from liesel_dfd._data.encode import encode

BITS = np.array([[0, 1], [1, 1], [1, 0], [0, 0]])
RATINGS = np.array([[0, 1], [1, 3], [2, 0], [3, 2], [4, 1]])


def csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


@pytest.mark.parametrize("dtype", [None, object, "category"])
@pytest.mark.parametrize(
    "pair",
    [(0, 1), (0.0, 1.0), (False, True), (-1, 1), (1, 2), ("no", "yes"), ("low", "high")],
    ids=str,
)
def test_spellings_of_binary_data_give_the_same_codes(pair, dtype):
    encoded = encode(pd.DataFrame(np.array(pair)[BITS], columns=["a", "b"], dtype=dtype))
    assert encoded.values.tolist() == BITS.tolist()
    assert encoded.values.dtype == np.int32
    assert encoded.space == Binary()
    assert encoded.space.labels == Labels(("a", "b"), (pair, pair))
    assert repr(encoded).endswith("-> 1")


def test_each_column_has_its_own_spelling():
    table = pd.DataFrame(
        {
            "words": ["NO", " Yes", "yes\xa0"],
            "nullable": pd.array([0, 1, 1], "Int64"),
            "flag": pd.array([False, True, True], "boolean"),
            "logical": ["FALSE", "true", True],
            "text": ["0", " 1", "1.0"],
            "comma": ["1,0", "2,0", "2,00"],
            "spin": ["−1", "+1", 1],
            "category": pd.Categorical(["no", "yes", "yes"], ["yes", "no"]),
        }
    )
    before = table.copy()
    encoded = encode(table)
    assert encoded.values.tolist() == [[0] * 8, [1] * 8, [1] * 8]
    assert "'words': 'NO' -> 0, 'Yes' -> 1" in repr(encoded)
    pd.testing.assert_frame_equal(table, before)


@pytest.mark.parametrize(
    ("constant", "beside", "code"),
    [
        (0, [0, 1], 0),
        (1, [0, 1], 1),
        (1, [1, 2], 0),
        (2, [1, 2], 1),
        (1, [-1, 1], 1),
        (1, [1, 1], 1),
        (True, [1, 2], 1),
        ("no", [0, 1], 0),
        ("yes", ["no", "no"], 1),
        ("male", ["male", "female"], 1),
    ],
)
def test_constant_column_follows_its_neighbours(constant, beside, code):
    encoded = encode(pd.DataFrame({"constant": constant, "other": beside}))
    assert encoded.space == Binary()
    assert encoded.values[:, 0].tolist() == [code, code]


@pytest.mark.parametrize("start", [0, 1])
def test_four_levels_beside_five(start):
    encoded = encode(RATINGS + start)
    assert encoded.values.tolist() == RATINGS.tolist()
    assert encoded.space == Ordinal([5, 4])
    assert encoded.levels[1] == tuple(range(start, start + 4))


@pytest.mark.parametrize("seed", range(30))
def test_random_scales_decode_to_the_input(seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, rng.integers(3, 8, 4), (12, 4))
    codes[0, 0], codes[1, 0] = 0, 6
    for start in (0, 1):
        encoded = encode(codes + start)
        np.testing.assert_array_equal(encoded.values, codes)
        for column, levels in enumerate(encoded.levels):
            decoded = np.array(levels)[encoded.values[:, column]]
            np.testing.assert_array_equal(decoded, codes[:, column] + start)


def test_levels_that_nobody_chose_keep_their_place():
    table = pd.DataFrame({"gap": [1, 2, 4, 5], "high": [2, 3, 3, 4], "flag": [0, 1, 1, 0]})
    encoded = encode(table)
    assert encoded.values.T.tolist() == [[0, 1, 3, 4], [1, 2, 2, 3], [0, 1, 1, 0]]
    assert encoded.space == Ordinal([5, 4, 2])
    assert encode(table, levels={"high": range(1, 6)}).space == Ordinal([5, 5, 2])
    assert encode(table["high"], levels=np.arange(1, 6)).values.tolist() == [[1], [2], [2], [3]]


def test_words_take_a_declared_order():
    order = ["None", "mild", "mid", "severe"]
    words = ["severe", "None", "mild"]
    for encoded in (
        encode([" Severe", "none", "MILD"], levels=order),
        encode(pd.Series(pd.Categorical(words, order, ordered=True))),
    ):
        assert encoded.values.tolist() == [[3], [0], [1]]
        assert encoded.space == Ordinal([4])
        assert encoded.levels == (tuple(order),)


def test_categorical_columns_share_their_labels():
    table = pd.DataFrame({"a": ["T", "G", "T"], "b": ["a", "C", "G"]})
    for encoded in (encode(table, kind="categorical"), encode(table.astype("category"))):
        assert encoded.values.tolist() == [[3, 0], [2, 1], [3, 2]]
        assert encoded.space == Categorical(4)
        assert encoded.levels == (("a", "C", "G", "T"),) * 2


@pytest.mark.parametrize(
    "counts",
    [
        np.array([0, 255, 3], np.uint8),
        np.array([127, 1], np.int8),
        np.array([[500_000, 499_999], [499_000, 501_000]], np.float32),
        jnp.array([0, 3, 1]),
        [12],
    ],
)
def test_counts_are_unchanged(counts):
    encoded = encode(counts)
    assert (encoded.space, encoded.levels) == (Counts(), None)
    np.testing.assert_array_equal(encoded.values, np.reshape(counts, (len(counts), -1)))


def test_kind_settles_small_numbers():
    assert encode([1, 3, 5], kind="counts").values.tolist() == [[1], [3], [5]]
    assert encode([1, 3, 5], kind="ordinal").values.tolist() == [[0], [2], [4]]
    assert encode([-2, 0, 2], kind="ordinal").values.tolist() == [[0], [2], [4]]
    assert encode([0, 255], kind="binary").values.tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("load", "space", "start"),
    [
        (lambda: public_data.takeover_bids()[0].to_frame(), Counts(), 0),
        (lambda: public_data.articles().to_frame(), Counts(), 0),
        (public_data.neuroticism, Ordinal([6] * 5), 1),
        (public_data.aggression, Binary(), 0),
        (public_data.genres, Binary(), 0),
    ],
)
def test_real_tables(load, space, start):
    assert_recognised(load(), space, start)


@pytest.mark.parametrize(
    ("name", "columns", "space", "start"),
    [
        ("brca_10.csv", slice(None), Counts(), 0),
        ("brca_100.csv", slice(None), Counts(), 0),
        ("takeoverbids.csv", [5], Counts(), 0),
        ("freight.csv", [0], Counts(), 0),
        ("attendance.csv", [3], Counts(), 0),
        ("boredom.csv", slice(1, None), Ordinal([7] * 8), 1),
        ("adhd.csv", slice(1, None), Binary(), 0),
        ("leukaemia.csv", slice(2, None), Binary(), 0),
    ],
)
@pytest.mark.slow
def test_further_real_tables(name, columns, space, start):
    assert_recognised(shared(name).iloc[:, columns], space, start)


def assert_recognised(table, space, start):
    encoded = encode(table)
    assert encoded.space == space
    np.testing.assert_array_equal(encoded.values, table.to_numpy() - start)


@pytest.mark.parametrize("gap", [np.nan, None, pd.NA, "", " ", "NA", "n/a", "None", "?", "-"])
def test_missing_cells_are_refused_or_dropped_aloud(gap, caplog):
    table = [[0, 1, gap], [0, 0, 0], [1, gap, 0], [gap] * 3, [1, 1, 1]]
    with pytest.raises(ValueError, match=r"3 of 5 rows, first in row 0 \(5 in all.*'drop'"):
        encode(table)
    with caplog.at_level(logging.WARNING):
        encoded = encode(table, missing="drop")
    assert encoded.values.tolist() == [[0, 0, 0], [1, 1, 1]]
    assert encoded.rows.tolist() == [1, 4]
    assert "Dropped 3 of 5 rows" in caplog.text


def test_dropped_rows_do_not_move_the_scale():
    assert encode([[1, None], [2, 3], [5, 2]], missing="drop").values.tolist() == [[1, 2], [4, 1]]


@pytest.mark.parametrize("shape", [(1, 5), (5, 1), (14, 30)])
def test_shapes(shape):
    bits = np.random.default_rng(0).integers(0, 2, shape)
    np.testing.assert_array_equal(encode(bits).values, bits)


def test_names_are_kept_as_typed():
    names = ("a$b_1", "<b>x</b>", "fièvre", "Q1.1", "valid")
    assert encode(pd.DataFrame(np.eye(5), columns=names)).names == names


def test_liesel_takes_the_result():
    np.testing.assert_array_equal(lsl.Var.new_obs(encode(BITS + 1), name="y").value, BITS)


def test_spreadsheet():
    file = io.BytesIO()
    pd.DataFrame({"a": [1, "2", None, 3], "b": [True, False, None, True]}).to_excel(
        file, index=False
    )
    encoded = encode(pd.read_excel(file), missing="drop")
    assert encoded.values.tolist() == [[0, 1], [1, 0], [2, 1]]


MANY_BITS = np.tile(BITS, (3, 1))
REFUSED = [
    ({"x": ["low", "high", "mid"]}, {}, "'x'.*order.*levels="),
    ({"x": ["low", "high", "mid"]}, {"kind": "ordinal"}, "'x'.*order.*levels="),
    ({"x": ["low", "mid"], "y": ["mid", "high"]}, {}, "order"),
    ({"x": ["yes", "maybe"]}, {}, "order"),
    ({"x": [1, 3, 5]}, {}, "both a rating scale and counts"),
    ({"x": [2, 5], "y": [3, 4]}, {"kind": "ordinal"}, "start of the scale"),
    ({"x": [0, 4], "y": [1, 5]}, {}, "start apart"),
    ({"x": [1, 1], "y": [0, 1], "z": [1, 2]}, {}, "'x' holds only 1"),
    ({"x": [1, 5], "age": [34, 51]}, {}, "'age' holds 51 in row 1"),
    ({"x": [1, 5, 99], "y": [1, 2, 3]}, {}, "'x' holds 99 in row 2.*missing"),
    ({"x": [1, 5, 9], "y": [9, 2, 3]}, {"kind": "ordinal"}, "'x' holds 9 in row 2.*missing"),
    ({"x": [1, 5, 9], "y": [9, 8, 3]}, {}, "Pass kind="),
    ({"x": [0, 14, 999]}, {}, "999 in row 2.*missing"),
    ({"x": [1, 5, -9], "y": [1, 2, 3]}, {}, "'x' holds -9 in row 2"),
    ({"x": [1, 5, -9]}, {"kind": "ordinal"}, "'x' holds -9 in row 2"),
    ({"x": [0, 9], "y": [0, 1]}, {"kind": "binary"}, "'x' holds 0, 9"),
    ({"x": [0, 1, 2, 1, 0]}, {"kind": "binary"}, "'x' holds 2 in row 2"),
    ({"x": [1, 6]}, {"levels": range(1, 6)}, "'x' holds 6 in row 1.*not among"),
    ({"x": ["1", "about 2", "3"]}, {}, "'about 2' in row 1"),
    ({"x": ["1,200", "15"]}, {}, "thousands"),
    ({"x": pd.to_datetime(["2020-01-01"])}, {}, "'x'.*neither a number nor text"),
    ({"x": [[1], [2]]}, {}, "'x' must hold one"),
    ({"id": [7, 3, 5], "x": [0, 1, 0]}, {}, "'id' looks like an id"),
    ({"nr": range(1, 13), "x": MANY_BITS[:, 0]}, {"kind": "counts"}, "'nr' looks like an id"),
    ({"who": list("abcdefghijkl")}, {"kind": "categorical"}, "'who' looks like an id"),
    (np.vstack([MANY_BITS, MANY_BITS.sum(axis=0)]), {}, "row 12.*total"),
    (csv(",a\n0,1\n1,0"), {}, "'Unnamed: 0'.*index_col=0"),
    (csv("a,a\n0,1\n1,0"), {}, "'a.1'.*duplicate"),
    (pd.DataFrame(BITS, columns=["a", "a "]), {}, "'a' is a duplicate"),
    (csv("a;b\n0;1\n1;0"), {}, "sep=';'"),
    (csv("Survey,,\na,b,c\n0,1,0"), {}, "skiprows"),
    (csv("Survey\na,b,c\n0,1,0"), {}, "skiprows"),
    (csv("s1,s2\nA,C\ns1,s2\nG,T"), {"kind": "categorical"}, "Row 1 repeats the column names"),
    (csv("3,1\n2,5\n4,1"), {}, "header=None"),
    (csv("a,b\n0,1,\n1,0,"), {"missing": "drop"}, "'b' is empty.*index_col=False"),
    (csv("a\nNone\nmild"), {"levels": ["None", "mild"], "missing": "drop"}, "keep_default_na"),
    ([[0, None], [None, 1]], {"missing": "drop"}, "No row is complete"),
    ([[0, 1], [1]], {"missing": "drop"}, "Row 1 has length 1"),
    (np.zeros((0, 3)), {}, r"\(0, 3\)"),
    (np.zeros((2, 3, 4)), {}, r"\(rows, columns\), got \(2, 3, 4\)"),
    (BITS, {"kind": "count"}, "kind must be"),
    (BITS, {"missing": "keep"}, "missing must be"),
    (BITS, {"levels": {"z": [0, 1]}}, "levels names 'z'"),
    (BITS, {"levels": ["yes", "Yes"]}, "two levels"),
    (BITS, {"levels": [0, 1], "kind": "counts"}, "no levels"),
]


@pytest.mark.parametrize(("table", "options", "message"), REFUSED)
def test_refusals(table, options, message):
    with pytest.raises(ValueError, match=message):
        encode(table, **options)


@pytest.mark.parametrize("kind", [None, "counts"])
@pytest.mark.parametrize("value", [-1, 2.5, np.inf, 2**32 + 5, 2**70])
def test_what_is_not_a_count_is_refused(value, kind):
    with pytest.raises(ValueError, match=r"'n' holds .* in row 2"):
        encode(pd.Series([0, 12, value], name="n"), kind=kind)


def test_wrong_types():
    with pytest.raises(TypeError, match="read_csv"):
        encode("table.csv")
    with pytest.raises(TypeError, match="in order"):
        encode(BITS, levels={0, 1})


def test_size_limit(monkeypatch):
    monkeypatch.setattr("liesel_dfd._data.columns.MAX_CELLS", 7)
    with pytest.raises(ValueError, match=r"\(4, 2\).*limit of 7 cells"):
        encode(BITS)


def test_design_matrix_codes_each_type():
    table = pd.DataFrame(
        {
            "dose": ["1,5", "2", "0.5", "4", "3", "7", "1"],
            "smoker": ["Yes", "no", " NO", "yes", "no", "no", "no"],
            "flag": [True, True, False, False, False, True, False],
            "prog": ["Vocational", "General", "academic", "general ", *["Academic"] * 3],
            "site": pd.Categorical(list("zazazza"), ["unused", "z", "a"]),
        }
    )
    matrix, names = design_matrix(table)
    assert names == ("dose", "smoker", "flag", "prog[General]", "prog[Vocational]", "site[a]")
    assert matrix.dtype == np.float64
    assert matrix.T.tolist() == [
        [1.5, 2, 0.5, 4, 3, 7, 1],
        [1, 0, 0, 1, 0, 0, 0],
        [1, 1, 0, 0, 0, 1, 0],
        [0, 1, 0, 1, 0, 0, 0],
        [1, 0, 0, 0, 0, 0, 0],
        [0, 1, 0, 1, 0, 0, 1],
    ]


def test_design_matrix_takes_arrays_series_and_mappings():
    assert design_matrix(RATINGS)[1] == ("x0", "x1")
    assert design_matrix(pd.Series([1, 2, 4], name="age"))[1] == ("age",)
    assert design_matrix({"age": jnp.array([1.0, 2.5])})[0].tolist() == [[1.0], [2.5]]


@pytest.mark.parametrize("seed", range(20))
def test_collinearity_does_not_depend_on_scale(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal([1e6, 0, 1], size=(40, 3)) * 10.0 ** rng.integers(-9, 9, 3)
    np.testing.assert_array_equal(design_matrix(x)[0], x)
    combination = x[:, 0] / x[:, 0].std() - 2 * x[:, 2] / x[:, 2].std() + 5
    with pytest.raises(ValueError, match="'x3' is collinear with 'x0', 'x2', given"):
        design_matrix(np.column_stack([x, combination]))


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        ({"x": [1, np.nan, 2]}, "'x' is missing in 1 of 3 rows, first in row 1"),
        ({"x": ["a", "b", " "]}, "'x' is missing"),
        ({"x": [1, np.inf, 2]}, "'x' is infinite"),
        ({"x": [0.3, 0.1 + 0.2, 0.3]}, "'x' is constant"),
        ({"x": ["arm", "Arm", "arm"]}, "'x' is constant"),
        ({"x": ["1", "2 kg", "3", "1"]}, "'2 kg' in row 1"),
        ({"x": ["a", "b", "c"]}, "'x' has 3 different labels"),
        ({"x": list("abab"), "y": [1, 0, 1, 0]}, r"'y' is collinear with 'x\[b\]'"),
        ({"x": [1, 2], "y": [4, 3]}, "2 columns, but 2 rows"),
    ],
)
def test_design_matrix_refusals(covariates, message):
    with pytest.raises(ValueError, match=message):
        design_matrix(covariates)
