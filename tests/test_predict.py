"""`predict`, `impute` and `simulate` given answers, against enumeration and closed forms."""

import jax
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
from cases import CASES
from helpers import model_of, slow_except
from scipy import special, stats

import liesel_dfd as dfd

WORDS = ["never", "sometimes", "often"]


def enumerated(case, inputs, row, site):
    """The probability of each value of one site, given the other cells that are not NaN."""
    states, chances = case.states().reshape(-1, row.size), case.chances(inputs)
    given = ~np.isnan(row) & (np.arange(row.size) != site) & (case.total is None)
    weights = chances * (states[:, given] == row[given]).all(1)
    return np.bincount(states[:, site], weights) / weights.sum()


def case_model(case, rng, count, spread=0.15):
    """A model with a variable for each input, some rows, and draws of the inputs."""
    centre = case.inputs(rng)
    y = case.draw(rng, centre, 6)
    moving = {k: v for k, v in centre.items() if k != "sizes"}
    variables = {k: lsl.Var.new_param(np.float32(v), name=k) for k, v in moving.items()}
    model = model_of(y, case.node(dfd.Pseudolikelihood, centre | variables))
    draws = {k: v * rng.normal(1, spread, (count, *np.shape(v))) for k, v in moving.items()}
    return model, y, draws, [centre | {k: v[i] for k, v in draws.items()} for i in range(count)]


def blanked(case, y, rng):
    """The first row stays whole, and the last loses all."""
    share = np.linspace(0, 1, len(y)).reshape(-1, *[1] * (y.ndim - 1))
    return np.where((rng.random(y.shape) < share) & (case.total is None), np.nan, y)


@pytest.mark.parametrize("name", slow_except(CASES, "ordinal_mrf"))
def test_every_family_against_enumeration(name):
    case, rng = CASES[name], np.random.default_rng(1)
    model, y, draws, inputs = case_model(case, rng, 3)
    rows = blanked(case, y, rng)
    table = dfd.predict(model, draws, rows, quantity="distribution", level=0.5)
    sites = [g for g, values in enumerate(case.values) if len(values) > 1]
    assert table.index.levshape[:2] == (len(y), len(sites))
    for (row, site), part in table.groupby(["row", "site"], sort=False):
        site = sites[table.index.levels[1].get_loc(site)]
        exact = np.array([enumerated(case, one, rows[row].ravel(), site) for one in inputs])
        exact = np.pad(exact, ((0, 0), (0, len(part))))
        exact = np.column_stack([exact[:, : len(part) - 1], exact[:, len(part) - 1 :].sum(1)])
        expected = np.column_stack([exact.mean(0), *np.quantile(exact, [0.25, 0.75], axis=0)])
        allowed = 1e-4 + 5 * part[["mcse"]].to_numpy()
        assert (np.abs(part[["mean", "lower", "upper"]] - expected) < allowed).all(axis=None)
        assert part["mcse"].max() < (0.005 if isinstance(case.space, dfd.Counts) else 1e-9)


def test_drawn_completions_leave_the_intervals_as_wide_as_they_are(caplog):
    sites, rng = 12, np.random.default_rng(2)
    states = np.indices([2] * sites).reshape(sites, -1).T
    first, second = np.triu_indices(sites, 1)
    centre = {"field": np.full(sites, -2.0), "coupling": rng.exponential(0.35, len(first))}
    draws = {k: v + rng.normal(0, 0.01, (60, len(v))) for k, v in centre.items()}
    log_q = draws["field"] @ states.T + draws["coupling"] @ (states[:, first] * states[:, second]).T
    rows = np.full((3, sites), np.nan)
    rows[0, :3], rows[1, 5] = [1, 0, 1], 0
    model = lsl.Model([dfd.response(dfd.Ising(), states[::7])])
    table = dfd.predict(model, draws, rows, quantity="mean", completions=500)

    exact = []
    for row, site in np.ndindex(rows.shape):
        given = ~np.isnan(rows[row]) & (np.arange(sites) != site)
        fits = (states[:, given] == rows[row, given]).all(1)
        exact.append(special.softmax(log_q[:, fits], 1) @ states[fits, site])
    errors = (table["mean"] - np.mean(exact, 1)) / table["mcse"]
    assert errors.abs().max() < 5 and table["mcse"].between(1e-3, 0.03).all()
    np.testing.assert_allclose(table["sd"], np.std(exact, 1, ddof=1), rtol=0.3)
    assert "Monte Carlo error is typically" in caplog.text


@pytest.fixture(scope="module")
def survey():
    """Ratings in words and numbers, with a covariate; and parameters for them."""
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(
        {
            "worry": pd.Categorical(rng.choice(WORDS, 40), WORDS, ordered=True),
            "sleep": rng.integers(1, 5, 40),
            "smokes": rng.choice(["no", "yes"], 40),
        },
        index=[f"p{n}" for n in range(40)],
    )
    frame.iloc[:2, 0], frame.iloc[1, 2] = None, None
    people = pd.DataFrame({"arm": rng.choice(["drug", "placebo"], 40)}, frame.index)
    y = dfd.response(dfd.OrdinalMRF([3, 4, 2]), frame, covariates=people, missing="impute")
    values = {"intercept": rng.normal(0, 0.5, (3, 3)), "slopes": [[0.5, -0.3, 1.0]]}
    return lsl.Model([y]), frame.join(people), values | {"coupling": np.array([0.5, -1.0, 0.3])}


def survey_inputs(values, placebo):
    shift = placebo * np.outer(values["slopes"], [1, 2, 3])
    return {"thresholds": values["intercept"] + shift, "coupling": values["coupling"]}


def test_new_rows_are_read_in_the_labels_of_the_data(survey):
    model, _, values = survey
    new = pd.DataFrame(
        {"arm": ["placebo", "drug"], "smokes": [" Yes", "n/a"], "worry": ["often", "never"]},
        index=["ann", "bo"],
    )
    table = dfd.predict(model, values, new)
    means = dfd.predict(model, values, new, quantity="mean", sites="sleep")
    for name, row, placebo in [("ann", [2, np.nan, 1], 1), ("bo", [0, np.nan, np.nan], 0)]:
        inputs, row = survey_inputs(values, placebo), np.array(row)
        exact = [enumerated(CASES["ordinal_mrf"], inputs, row, site) for site in range(3)]
        np.testing.assert_allclose(table.loc[name, "mean"], np.concatenate(exact), atol=1e-5)
        assert means.loc[(name, "sleep"), "mean"] == pytest.approx(exact[1] @ [1, 2, 3, 4], 1e-5)
    assert table.loc["ann"].index.get_level_values("level").tolist() == [
        *WORDS, 1, 2, 3, 4, "no", "yes"
    ]  # fmt: skip
    np.testing.assert_equal(table.loc["ann", "observed"].to_numpy(), [0, 0, 1, *[np.nan] * 4, 0, 1])
    one = dfd.predict(model, values, {"worry": "often", "arm": "placebo", "smokes": "yes"})
    np.testing.assert_allclose(one["mean"], table.loc["ann", "mean"], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"newdata": {"arm": ["drug"], "sleep": [0]}}, "'sleep' holds 0 in new row 0, .* 1, 2, 3"),
        ({"newdata": {"arm": ["drug"], "wory": ["often"]}}, "has 'wory', which the model does not"),
        ({"newdata": {"sleep": [1]}}, r"lack the columns \['arm'\]"),
        ({"newdata": {"y": [["often", 1, "no"]]}}, "1 rows of answers, but `thresholds` is"),
        ({"sites": "age"}, "`sites` must name some of 'worry'"),
        ({"quantity": "median"}, "`quantity` must be"),
        ({"draws": 0}, "`draws` must be a positive"),
    ],
)
def test_bad_rows_and_options(survey, options, message):
    with pytest.raises(ValueError, match=message):
        dfd.predict(survey[0], survey[2], **options)


def test_what_has_no_meaning_is_refused():
    model = lsl.Model([dfd.response(dfd.Potts(3), [[0, 1], [2, 0]])])
    with pytest.raises(ValueError, match="no order, and so no mean"):
        dfd.predict(model, {"coupling": [1.0]}, quantity="mean")
    with pytest.raises(TypeError, match="needs a Fit"):
        dfd.predict(model)
    with pytest.raises(ValueError, match="nothing to draw"):
        dfd.simulate(model, {"coupling": [1.0]}, seed=1, newdata={"y": [[0, 1]]})
    with pytest.raises(ValueError, match="no missing answers"):
        dfd.impute(model, {"coupling": [1.0]}, seed=1)


@pytest.mark.slow
def test_imputations_follow_the_cells_probabilities(survey):
    model, frame, values = survey
    tables = dfd.impute(model, values, seed=1, draws=500)
    items = frame.drop(columns="arm")
    pd.testing.assert_frame_equal(
        tables[0].mask(items.isna()), items, check_dtype=False, check_categorical=False
    )
    assert tables[0]["worry"].dtype == items["worry"].dtype
    inputs = survey_inputs(values, frame["arm"].iloc[1] == "placebo")
    exact = enumerated(
        CASES["ordinal_mrf"], inputs, np.array([np.nan, items.iloc[1, 1] - 1, np.nan]), 0
    )
    shares = pd.Series([table.iloc[1, 0] for table in tables]).value_counts(normalize=True)
    np.testing.assert_allclose(shares[WORDS], exact, atol=0.1)


@pytest.mark.parametrize("name", slow_except(["ising", "count_mrf", "lattice", "cubic"], "ising"))
def test_simulate_keeps_the_answers_and_draws_the_rest(name):
    case, rng = CASES[name], np.random.default_rng(4)
    model, y, draws, inputs = case_model(case, rng, 1)
    row = np.where(np.arange(y[0].size) % 2, np.nan, y.max(0).ravel())
    rows = np.tile(row, (4000, 1)).reshape(-1, *case.shape)
    drawn = dfd.simulate(model, draws, seed=1, draws=1, newdata={"y": rows}).reshape(4000, -1)
    assert (drawn[:, ::2] == row[::2]).all()
    exact = enumerated(case, inputs[0], row, 1)
    np.testing.assert_allclose(
        np.bincount(drawn[:, 1], minlength=len(exact)) / 4000, exact, atol=0.04
    )


def test_simulate_repeats_rows_by_their_frequencies():
    y = dfd.response(dfd.Ising(), [0, 1, 1], covariates=[-1.0, 1.0, -2.0], frequencies=[2, 3, 0])
    model, steep = lsl.Model([y]), {"intercept": [0.0], "slopes": [[50.0]]}
    assert dfd.simulate(model, steep, seed=1, draws=1).ravel().tolist() == [0, 0, 1, 1, 1]
    assert dfd.simulate(model, steep, seed=1, draws=1, newdata=[1.0, 2, 3]).shape == (1, 3, 1)


def cmp_chances(log_rate, dispersion, top=3000):
    counts = np.arange(top)
    return special.softmax(counts * log_rate - dispersion * special.gammaln(counts + 1))


@pytest.mark.parametrize("link", slow_except(["mean", "rate"], "mean"))
def test_the_mean_of_a_count_regression(link):
    rng = np.random.default_rng(5)
    dose, offset = pd.DataFrame({"dose": np.linspace(-8, 6, 300)}), rng.normal(0, 0.2, 300)
    family = dfd.CMP(link, zero_inflated=True)
    model = lsl.Model([dfd.response(family, rng.poisson(2, 300), covariates=dose, offset=offset)])
    draws = {"intercept": [0.3, 0.5], "slopes": [[0.6], [0.7]], "dispersion": [0.7, 1.4]}
    draws["zero_inflation"] = [0.1, 0.3]
    eta = np.c_[draws["intercept"]] + np.outer(draws["slopes"], dose) + offset
    exact = np.exp(eta)
    if link == "rate":
        rates = zip(eta, draws["dispersion"], strict=True)
        exact = [[cmp_chances(e, nu) @ np.arange(3000) for e in row] for row, nu in rates]
    exact = exact * (1 - np.c_[draws["zero_inflation"]])
    table = dfd.predict(model, draws)
    np.testing.assert_allclose(table["mean"], exact.mean(0), rtol=1e-3)
    np.testing.assert_allclose(table["upper"], np.quantile(exact, 0.975, axis=0), rtol=1e-3)
    new = dfd.predict(model, draws, dose.assign(offset=offset, note="x")[-2:])
    pd.testing.assert_frame_equal(new.iloc[:, :4], table.iloc[-2:, :4], rtol=1e-3)


@pytest.mark.slow
def test_the_distribution_of_a_count_with_extra_zeros():
    model = lsl.Model([dfd.response(dfd.CMP(zero_inflated=True), [0, 3, 1])])
    values = {"log_rate": np.log(2.0), "dispersion": 1.0, "zero_inflation": 0.25}
    found = dfd.predict(model, values, quantity="distribution").loc[(1, "0")]
    exact = 0.75 * np.append(stats.poisson.pmf(range(4), 2), stats.poisson.sf(3, 2))
    np.testing.assert_allclose(found["mean"], exact + 0.25 * np.eye(5)[0], atol=1e-5)
    assert found["observed"].to_dict() == {0: 0, 1: 0, 2: 0, 3: 1, "4+": 0}


@pytest.mark.slow
def test_blank_counts_far_beyond_the_data_are_drawn():
    model = lsl.Model([dfd.response(dfd.CountMRF(), [[0, 1], [2, 0], [1, 1]])])
    values = {"field": np.log([30.0, 5.0]), "repulsion": [0.02], "dispersion": np.ones(2)}
    table = dfd.predict(model, values, [[np.nan, 3]], completions=512)
    rate = 30 * np.exp(-0.02 * np.arange(60))
    exact = special.softmax(stats.poisson.logpmf(range(60), 5) + rate) @ np.arange(60)
    assert table["mean"].iloc[0] == pytest.approx(rate[3], rel=1e-4)
    assert 0 < table["mcse"].iloc[1] < 0.05
    assert table["mean"].iloc[1] == pytest.approx(exact, abs=5 * table["mcse"].iloc[1])


@pytest.mark.slow
def test_the_mean_of_a_plain_log_q_on_counts():
    case, rng = CASES["counts"], np.random.default_rng(6)
    model, y, draws, inputs = case_model(case, rng, 1)
    rows = blanked(case, y, rng)
    exact = [enumerated(case, inputs[0], row, g) @ np.arange(16) for row in rows for g in range(2)]
    np.testing.assert_allclose(dfd.predict(model, draws, rows)["mean"], exact, rtol=1e-3)


@pytest.mark.slow
def test_tables_are_predicted_given_their_totals():
    family, sizes = dfd.NoncentralHypergeometric(), np.array([[20, 30], [40_000, 90_000]])
    model = lsl.Model([dfd.response(family, [[3, 4], [5, 6]], sizes=np.full((2, 2), 10))])
    new = {"y": [[10, 5], [5000, 10_000]], "sizes": sizes}
    table = dfd.predict(model, {"log_odds": 0.5}, new).xs("0", level="site")
    for (_, found), (a, b), total in zip(table.iterrows(), sizes, [15, 15_000], strict=True):
        cases = np.arange(total + 1)
        exact = special.softmax(stats.hypergeom.logpmf(cases, a + b, a, total) + cases / 2) @ cases
        assert found["mean"] == pytest.approx(exact, abs=1e-4 + 5 * found["mcse"])


@pytest.mark.slow
def test_a_new_group_gets_the_spread_of_the_groups():
    ward = pd.Series(["a", "b", "a"], name="ward")
    model = lsl.Model([dfd.response(dfd.CMP(), [0, 3, 1], random_intercept=ward)])
    values = {"intercept": 1.0, "group_effects": [0.5, -0.5], "group_sd": 0.4, "dispersion": 1.0}
    table = dfd.predict(model, values, pd.DataFrame({"ward": ["b", "new"]}), draws=4000)
    exact = [[np.exp(0.5)] * 3, np.exp(1 + np.array([0.08, -1.96 * 0.4, 1.96 * 0.4]))]
    np.testing.assert_allclose(table[["mean", "lower", "upper"]], exact, rtol=0.08)


def test_predictability_by_its_definitions(survey):
    model, frame, values = survey
    new, weights = frame[::-1], np.linspace(1, 3, 40)
    table = dfd.predictability(model, values, new, weights=weights)
    codes = np.c_[
        new.worry.cat.codes.replace(-1, np.nan), new.sleep - 1, new.smokes.map({"no": 0, "yes": 1})
    ]
    for site, name in [(1, "sleep"), (2, "smokes")]:
        seen = np.flatnonzero(~np.isnan(codes[:, site]))
        inputs = [survey_inputs(values, arm == "placebo") for arm in new.arm]
        chances = np.array(
            [enumerated(CASES["ordinal_mrf"], inputs[r], codes[r], site) for r in seen]
        )
        y, share = codes[seen, site], weights[seen] / weights[seen].sum()
        squares = share @ (y - chances @ range(chances.shape[1])) ** 2
        right, plain = share @ (chances.argmax(1) == y), np.bincount(y.astype(int), share).max()
        expected = {
            "r_squared": 1 - squares / (share @ (y - share @ y) ** 2),
            "rmse": squares**0.5,
            "accuracy": right,
            "normalised_accuracy": (right - plain) / (1 - plain),
            "answers": len(seen),
        }
        expected["predictability"] = expected["r_squared" if site == 1 else "normalised_accuracy"]
        assert table.loc[name, list(expected)].to_dict() == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_cross_validation_gives_no_credit_for_noise():
    """With 10 items and 60 rows, the fitted rows would give each item an R² of about 0.15."""
    y = np.random.default_rng(7).integers(0, 2, (60, 10))
    y[:, 1] = y[:, 0] ^ (np.arange(60) < 3)
    table = dfd.predictability(dfd.response(dfd.Ising(), y), folds=3)
    assert (table["predictability"][:2] > 0.6).all() and table["r_squared"][2:].mean() < 0
    assert (table["answers"] == 60).all()


@pytest.mark.slow
def test_each_group_is_predicted_by_its_own_network():
    rng = np.random.default_rng(8)
    frame = pd.DataFrame(rng.integers(0, 2, (60, 2)), columns=["a", "b"])
    sex = pd.Series(["f", "m"] * 30, name="sex")
    fit = dfd.fit(
        dfd.response(
            dfd.Ising(), frame.assign(b=frame.a ^ (sex == "m") ^ (frame.index < 6)), by=sex
        ),
        seed=1,
    )
    new = pd.DataFrame({"sex": ["m", "f", "f"], "a": [1, 1, 0]})
    found = dfd.predict(fit, new, quantity="mean", sites="b")["mean"].to_numpy()
    assert (np.abs(found - [0.1, 0.9, 0.1]) < 0.3).all()
    scores = dfd.predictability(fit, frame.assign(b=frame.a, sex=sex))["accuracy"]
    assert scores.round(9).to_dict() == {("f", "a"): 1, ("f", "b"): 1, ("m", "a"): 0, ("m", "b"): 0}
    with pytest.raises(ValueError, match="no group 'x'"):
        dfd.predict(fit, new.assign(sex="x"))


def test_a_column_does_not_pass_for_the_groups_that_were_cut_from_it():
    frame = pd.DataFrame({"visits": [0, 3, 1, 2], "district": [1, 2, 1, 3]})
    model = lsl.Model([dfd.response(dfd.CMP(), frame.visits, by=frame.district > 1)])
    with pytest.raises(ValueError, match=r"also needs \['by'\]"):
        dfd.predict(model, {"dispersion": 1.0}, frame[:1])


@pytest.mark.slow
def test_a_mixed_network_against_quadrature():
    rng, labels = np.random.default_rng(9), ["north", "south", "west"]
    frame = pd.DataFrame({"site": rng.choice(labels, 50), "age": rng.normal(50, 10, 50)})
    frame["grams"] = rng.normal(3000, 400, 50)
    model = lsl.Model([dfd.response(dfd.MixedMRF(), frame)])
    values = {"coupling": rng.normal(0, 0.4, 7), "field": rng.normal(0, 0.3, 5)}
    node, z = model.vars["y"].dist_node, np.linspace(-8, 8, 161)
    axes = [np.arange(3), 50 + 10 * z, 3000 + 400 * z]
    states = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    inputs = node.input_values(values)
    log_q = jax.vmap(lambda y: node.energy.log_q(y, **inputs))(states.reshape(-1, 3))
    joint = special.softmax(np.float64(log_q)).reshape(states.shape[:-1])

    places = [(1, 90, 75), (None, 90, 75), (2, None, 70), (None, None, 85)]
    shown = [labels, *axes[1:]]
    new = [[None if at is None else shown[g][at] for g, at in enumerate(row)] for row in places]
    new = pd.DataFrame(new, columns=frame.columns)
    table = dfd.predict(model, values, new)
    for (row, name), part in table.groupby(["row", "site"]):
        site = frame.columns.get_loc(name)
        given = [
            slice(None) if at is None or g == site else [at] for g, at in enumerate(places[row])
        ]
        weights = np.moveaxis(joint[given[0]][:, given[1]][..., given[2]], site, 0).sum((1, 2))
        exact = weights = weights / weights.sum()
        if site:
            mean = weights @ axes[site]
            exact = [mean, np.sqrt(weights @ (axes[site] - mean) ** 2)]
        assert (np.abs(part["mean"] - exact) < 1e-3 * np.abs(exact) + 5 * part["mcse"]).all()
        assert (part["mcse"] < 0.05 * np.abs(exact)).all()
    ages = dfd.impute(model, values, pd.concat([new[2:3]] * 4000), seed=1, draws=1)[0]["age"]
    np.testing.assert_allclose([ages.mean(), ages.std()], table.loc[(2, "age"), "mean"], rtol=0.06)
