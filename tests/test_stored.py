"""What the first release saved opens today, whole and with the same meaning.

That release runs `save_analyses.py`, which also records what it reads from each file. The files
stay in pytest's cache until the script or an installed package changes.
"""

import fcntl
import hashlib
import io
import os
import pickle
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import first_release
import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pandas as pd
import pytest
import save_analyses as saved
from numpy.testing import assert_allclose, assert_equal

import liesel_dfd as dfd

# Those whose objects the files hold.
PACKAGES = ["blackjax", "dill", "jax", "liesel", "numpy", "pandas", "tfp-nightly"]
CASES = [*saved.QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in saved.SLOW)]


def save(stage, folder, python=sys.executable):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with TemporaryDirectory() as temporary:
        source = first_release.unpack(Path(temporary).resolve())
        options = {"PYTHONPATH": str(source), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        command = [python, saved.__file__, stage, folder]
        subprocess.run(command, cwd=source, env=os.environ | options, check=True)


def folder_of(stage, config):
    inputs = Path(saved.__file__).read_bytes(), sys.version, [*map(version, PACKAGES)]
    cache = config.cache.mkdir("stored")
    folder = cache / f"{stage}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    with (cache / f"{stage}.lock").open("w") as lock:
        # Parallel workers wait for the first. The names are the last file that it writes.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "names").exists():
            save(stage, folder)
    return folder


@pytest.fixture(scope="module")
def quick(pytestconfig):
    return folder_of("quick", pytestconfig)


@pytest.fixture(scope="module")
def slow(pytestconfig):
    return folder_of("slow", pytestconfig)


@pytest.fixture
def stem(name, request):
    return request.getfixturevalue("quick" if name in saved.QUICK else "slow") / name


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """The project's environment under the other minor version of Python that it supports."""
    other, uv = "3.13" if sys.version_info >= (3, 14) else "3.14", os.environ.get("UV")
    folder = tmp_path_factory.mktemp("python")
    options = os.environ | {"PYENV_VERSION": other, "UV_PROJECT_ENVIRONMENT": str(folder)}
    if not uv or subprocess.run([uv, "python", "find", other], env=options).returncode:
        pytest.skip(f"Needs Python {other}, and ./run")
    command = [uv, "sync", "--no-dev", "--python", other]
    subprocess.run(command, cwd=first_release.ROOT, env=options, check=True)
    return folder / "bin" / "python"


def model_at(stem):
    return lsl.load_model(f"{stem}.model")


def read(stem, kind):
    return pickle.loads(stem.with_suffix(f".{kind}").read_bytes())


def assert_same_log_probs(model, expected):
    assert_allclose(saved.log_probs(model, expected["draws"]), expected["log_probs"], rtol=2e-5)


def assert_holds(table, old):
    """Today's table may have further rows and columns."""
    now = table.loc[old.index, old.columns]
    pd.testing.assert_frame_equal(now, old, check_dtype=False, rtol=1e-4, atol=1e-6)


def assert_same_tables(model, results, expected):
    for function, old in expected.items():
        assert_holds(getattr(dfd, function)(model, results), old)


def test_every_name_in_the_files_resolves(quick):
    names = pickle.loads((quick / "names").read_bytes())
    assert ("liesel_dfd._nodes", "DFD") in names
    missing = []
    for module, name in names:
        try:
            pickle.loads(pickle.PROTO + b"\x04" + f"c{module}\n{name}\n.".encode())
        except (ImportError, AttributeError):
            missing.append(f"{module}:{name}")
    assert not missing


@pytest.mark.parametrize("name", CASES)
def test_log_probabilities_are_the_same_with_the_same_data_and_after_saving_again(stem):
    model, expected = model_at(stem), read(stem, "expected")
    assert_same_log_probs(model, expected)

    for name, var in model.observed.items():
        var.value = read(stem, "data") if name == "y" else np.array(var.value)
    assert_same_log_probs(model, expected)

    file = io.BytesIO()
    lsl.save_model(model, file)
    assert_same_log_probs(lsl.load_model(io.BytesIO(file.getvalue())), expected)


@pytest.mark.parametrize("name", CASES)
def test_tables_are_the_same(stem):
    expected = read(stem, "expected")
    assert_same_tables(model_at(stem), expected["draws"], expected["tables"])


def test_the_parts_of_selection_priors_stay_out_of_the_summary(quick):
    model, expected = model_at(quick / "ordinal"), read(quick / "ordinal", "expected")
    parts = {name for name in model.vars if name.startswith(("coupling_", "slopes_"))}
    hidden = parts - set(expected["tables"]["summary"].index.unique("variable"))
    assert {"coupling_latent", "slopes_local"} <= hidden
    assert hidden.isdisjoint(dfd.summary(model, expected["draws"]).index.unique("variable"))


@pytest.mark.parametrize("changed", ["y", "covariates", "offset"])
def test_other_data_make_a_calibration_stale_until_its_own_return(quick, changed):
    stem = quick / "count_regression"
    model = model_at(stem)
    own = np.array(model.vars[changed].value)
    model.vars[changed].value = own + 1
    with pytest.raises(dfd.NotCalibratedError, match="stale"):
        saved.sample(model, 1)
    model.vars[changed].value = own
    assert_same_log_probs(model, read(stem, "expected"))


def test_bad_assignments_are_still_refused(quick):
    model = model_at(quick / "ordinal")
    with pytest.raises(ValueError, match="order"):
        model.vars["y"].value = dfd.encode(saved.ITEMS[["fever", "cough", "rash"]])
    with pytest.raises(ValueError, match="temperature"):
        model.vars["y_temperature"].value = -1.0
    assert_same_log_probs(model, read(quick / "ordinal", "expected"))


def test_a_variable_without_a_loss_keeps_its_column_names(quick):
    model = model_at(quick / "without_loss")
    field = saved.normal("new_field", 3)
    model.vars["y"].dist_node = dfd.Pseudolikelihood(dfd.Ising(), field=field, temperature=1.0)
    table = dfd.summary(model, {"new_field": np.zeros((1, 1, 3))}, variables="new_field")
    assert list(table.loc["new_field"].index) == saved.SITES


def test_new_covariates_are_coded_as_the_old_and_act_on_the_log_rate(quick):
    people = pd.DataFrame({"arm": ["drug", "drug", "placebo"], "dose": [0.0, 1.0, -1.0]})
    newdata = {"covariates": people, "offset": np.array([0.0, 0.3, 0.1])}
    values = {"intercept": 1.0, "slopes": np.array([0.5, 0.8]), "dispersion": 2.0}
    model = model_at(quick / "count_regression")
    y = dfd.simulate(model, values, seed=1, draws=4000, newdata=newdata)

    log_rate, counts = np.array([[1.8], [2.6], [0.6]]), np.arange(30)
    weights = np.exp(counts * log_rate - 2 * np.cumsum(np.log(np.maximum(counts, 1))))
    assert_allclose(y.mean(0), weights @ counts / weights.sum(1), atol=0.09)


def test_results_keep_their_draws_kernel_states_and_tables(quick):
    results = gs.SamplingResults.pkl_load(quick / "run.results")
    expected = read(quick / "run", "expected")
    assert_equal(jax.device_get(results.get_posterior_samples()), expected["draws"])
    states = jax.device_get(jax.tree.leaves(saved.kernel_states(results)))
    for old in expected["kernel_states"]:
        assert any(np.array_equal(old, leaf, equal_nan=True) for leaf in states)
    assert_same_tables(model_at(quick / "run"), results, expected["tables"])
    assert "field" in gs.Summary(results, selected=["field"]).to_dataframe().index


@pytest.mark.parametrize("name", ["network", "count_regression", "scalar"])
def test_calibrations_open(stem):
    calibration = read(stem, "calibration")
    table, temperatures, covariance = read(stem, "expected")["calibration"]
    assert isinstance(calibration, dfd.Calibration)
    assert_holds(calibration.table(), table)
    assert_equal((calibration.temperatures, calibration.covariance), (temperatures, covariance))
    assert table.index[0] in repr(calibration)


def test_encoded_tables_estimates_and_checks_open(quick):
    encoded, estimate, check = read(quick / "run", "objects")
    expected = read(quick / "run", "expected")

    assert isinstance(encoded, dfd.Encoded) and "'no' -> 0, 'yes' -> 1" in repr(encoded)
    assert_equal(np.asarray(encoded), saved.FLIPS)
    assert (encoded.space, list(encoded.names)) == (dfd.Binary(), saved.SITES)
    assert_equal(dfd.response(dfd.Ising(), encoded, covariates=saved.PEOPLE).value, saved.FLIPS)

    assert isinstance(estimate, dfd.Estimate) and "coupling" in repr(estimate)
    assert_equal((estimate.position, estimate.value), expected["estimate"])

    verdicts, table, replicated, passed = expected["check"]
    assert isinstance(check, dfd.PredictiveCheck) and "row totals" in repr(check)
    assert_holds(check.verdicts, verdicts)
    assert_holds(check.table, table)
    assert_equal((check.replicated, check.passed), (replicated, passed))


@pytest.mark.slow
@pytest.mark.parametrize(
    "load",
    [
        "import liesel.model as lsl; lsl.load_model('network.model').update()",
        "import liesel.goose as gs; gs.SamplingResults.pkl_load('run.results')",
    ],
    ids=["model", "results"],
)
def test_files_open_in_a_program_that_has_not_imported_the_package(quick, load):
    subprocess.run([sys.executable, "-c", load], cwd=quick, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", saved.SAMPLED)
def test_saved_kernels_sample_the_same_posterior(slow, name):
    stem = slow / f"{name}_sampled"
    model, expected = model_at(stem), read(stem, "expected")
    assert_same_tables(model, gs.SamplingResults.pkl_load(f"{stem}.results"), expected)

    old = expected["summary"]
    new = dfd.summary(model, saved.sample(model, 2)).loc[old.index]
    assert min(old["ess"].min(), new["ess"].min()) > 400
    error = np.sqrt(old["sd"] ** 2 / old["ess"] + new["sd"] ** 2 / new["ess"])
    assert ((new["mean"] - old["mean"]).abs() < 4.5 * error).all()
    assert_allclose(new["sd"], old["sd"], rtol=0.15)
    if "inclusion" in old:
        error = np.hypot(old["inclusion_mcse"], new["inclusion_mcse"])["coupling"]
        assert ((new["inclusion"] - old["inclusion"])["coupling"].abs() < 4.5 * error).all()


def test_load_model_opens_a_script_s_functions_under_the_same_python(quick):
    stem = quick / "plain_log_q"
    assert_same_log_probs(dfd.load_model(f"{stem}.model"), read(stem, "expected"))


FITS = """
import numpy as np, liesel_dfd as dfd
y = np.random.default_rng(0).binomial(1, [0.2, 0.5, 0.6], (200, 3))
fit = dfd.fit(dfd.response(dfd.Ising(), y), seed=1, save_path="family")
dfd.summary(fit).to_pickle("summary")
own = dfd.ExponentialFamily(lambda y: y)
dfd.fit(dfd.response(own, y, space=dfd.Binary()), seed=1, save_path="own")
"""


@pytest.mark.slow
def test_files_from_another_python_open_unless_they_hold_a_script_s_functions(
    other_python, tmp_path
):
    folder = tmp_path / "first"
    save("quick", folder, other_python)
    own = {"hierarchy", "own_family", "exponential_family", "plain_log_q"}
    own |= {"ratios_counts", "ratios_ordinal"}
    for name in saved.QUICK.keys() - own:
        model, expected = dfd.load_model(folder / f"{name}.model"), read(folder / name, "expected")
        assert_same_log_probs(model, expected)
        assert_same_tables(model, expected["draws"], expected["tables"])
    for name in own:
        with pytest.raises(ValueError, match=r"Open it under Python 3\.1[34]"):
            dfd.load_model(folder / f"{name}.model")
    results = gs.SamplingResults.pkl_load(folder / "run.results")
    tables = read(folder / "run", "expected")["tables"]
    assert_same_tables(dfd.load_model(folder / "run.model"), results, tables)

    subprocess.run([other_python, "-c", FITS], cwd=tmp_path, check=True)
    fit = dfd.load(tmp_path / "family")
    pd.testing.assert_frame_equal(dfd.summary(fit), pd.read_pickle(tmp_path / "summary"))
    assert fit.extend(200).converged
    with pytest.raises(ValueError, match="function <lambda>"):
        dfd.load(tmp_path / "own")
