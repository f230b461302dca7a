"""Saves analyses with the first release, and what it reads from them, for `test_stored.py`.

Run as `python save_analyses.py quick|slow FOLDER`, with that release on the path. The functions
that models hold use no global names, because dill looks those up in the program that loads them.
"""

import pickle
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import dill
import jax
import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import pandas as pd
import tensorflow_probability.substrates.jax.distributions as tfd

import liesel_dfd as dfd

ROWS, SITES = 120, ["cough", "fever", "rash"]

rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame(
    {
        "dose": rng.normal(0.5, 0.7, ROWS),
        # The baseline is not the first in the alphabet.
        "arm": pd.Categorical(rng.choice(["placebo", "drug"], ROWS), ["placebo", "drug"]),
    }
)
DOSE, EXPOSURE = PEOPLE["dose"].to_numpy(), rng.uniform(-0.5, 0.5, ROWS)
# A shared tendency links the first two sites, and is a reason for calibration to stretch.
_chance = 1 / (1 + np.exp(-rng.normal(size=(ROWS, 1)) * [2, 2, 0] - 0.5 * DOSE[:, None]))
FLIPS, RATINGS = rng.binomial(1, _chance), rng.binomial([3, 3, 2], _chance)
SYMPTOMS = pd.DataFrame(np.where(FLIPS, "yes", "no"), columns=SITES)
ITEMS = pd.DataFrame(RATINGS + 1, columns=SITES)
COLOURS = pd.DataFrame(np.array(["red", "green", "blue"])[RATINGS % 3], columns=SITES)
# Overdispersed, so that slopes on the log rate are far from those on the log mean.
VISITS = rng.negative_binomial(4, 4 / (4 + np.exp(0.8 + 0.6 * DOSE + EXPOSURE)))
COUNTS = rng.poisson(3 * _chance)
SHARES = rng.multinomial(4, [0.5, 0.3, 0.2], ROWS)
IMAGES, SOIL = rng.integers(0, 6, (2, 5, 6)), rng.normal(size=(5, 6))


def normal(name, shape=()):
    return lsl.Var.new_param(np.zeros(shape), lsl.Dist(tfd.Normal, 0.0, 2.0), name=name)


def response(family, data, **options):
    """A model, and the data that its user would assign to it again."""
    return lsl.Model([dfd.response(family, data, **options)]), data


def calibrated(analysis, stretch, **options):
    model = analysis[0]
    calibration = dfd.calibrate(model, **options)
    correction = model.vars["y"].dist_node.correction
    found = "ratios" if correction.rows is not None else correction.shapes and "variables"
    assert found == stretch, f"The case no longer tests a stretch on {stretch}."
    return (*analysis, calibration)


def curved(loss, space, data, per_row=False):
    """A plain log_q that is not linear in its parameters, so that its log-ratios are stretched."""

    def log_q(y, level, decay, shift=0.0):
        return (level + shift) * y[0] - 2.0**decay * ((y - 1.0) ** 2).sum() / 8

    inputs = {"level": normal("level"), "decay": normal("decay")}
    if per_row:
        inputs |= {"shift": lsl.Var.new_obs(EXPOSURE, name="shift"), "per_row": "shift"}
    model = lsl.Model([lsl.Var.new_obs(data, loss(log_q, space=space, **inputs), name="y")])
    return calibrated((model, data), "ratios")


def network():
    data = dfd.encode(SYMPTOMS)
    prior = partial(dfd.spike_and_slab, scale=1.5, rate=(2, 3))
    model, _, calibration = calibrated(
        response(dfd.Ising(), data, covariates=PEOPLE, coupling=prior), "variables"
    )
    dfd.attach_nuts(model)
    return model, data, calibration


def count_regression():
    analysis = response(dfd.CMP(), VISITS, covariates=PEOPLE, offset=EXPOSURE)
    analysis = calibrated(analysis, "variables")
    dfd.attach_nuts(analysis[0], da_target_accept=0.9)
    return analysis


def hierarchy():
    """All three kinds of kernel, on coins whose fields share a mean and a variance."""
    mean = normal("mean")
    variance = lsl.Var.new_param(1.0, lsl.Dist(tfd.InverseGamma, 6.0, 5.0), name="variance")
    scale = lsl.Var.new_calc(jnp.sqrt, variance, name="scale")
    field = lsl.Var.new_param(np.zeros(3), lsl.Dist(tfd.Normal, mean, scale), name="field")
    model, data = response(dfd.Ising(), FLIPS, field=field, coupling=None, temperature=0.2)
    standard_normal = jax.random.normal

    def draw_mean(key, state, model):
        field, variance = model.extract_position(["field", "variance"], state).values()
        precision = 1 / 4 + 3 / variance
        return {"mean": field.sum() / variance / precision + standard_normal(key) / precision**0.5}

    dfd.attach_gibbs(mean, draw_mean)
    dfd.attach_conjugate_gibbs(variance)
    dfd.attach_nuts(model)
    return model, data


def own_family():
    """The family of the architecture page, saved with the helpers that it imports."""
    page = (Path(dfd.__file__).parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)\ndef loss_with", page, re.DOTALL)[1]
    # In place of the package, which dill would save whole unless it lay in site-packages.
    namespace = {"__name__": "__main__", "dfd": SimpleNamespace(Ordinal=dfd.Ordinal), "jnp": jnp}
    exec(code, namespace)
    family = namespace["DispersedBinomial"](3)
    return response(family, RATINGS, covariates=PEOPLE, temperature=0.8)


def exponential_family():
    family = dfd.ExponentialFamily(
        lambda y: y[:2] == y[1:], base=lambda y: -0.1 * y[0], names=["first pair", "second pair"]
    )
    options = {"space": dfd.Cyclic(4), "loss": dfd.DFD, "temperature": 0.1}
    return response(family, RATINGS, covariates=PEOPLE, **options)


def plain_log_q():
    """With a temperature that is a variable."""
    temperature = lsl.Var.new_value(0.3, name="temperature")
    node = dfd.LogisticRatio(
        lambda y, weights: weights @ y**2 / 4,
        space=dfd.FixedTotal(4, maximum=(4, 4, 4)),
        weights=normal("weights", 3),
        temperature=temperature,
    )
    return lsl.Model([lsl.Var.new_obs(SHARES, node, name="y")]), SHARES


def with_nuts(analysis):
    dfd.attach_nuts(analysis[0])
    return analysis


tempered = partial(response, temperature=0.7)
regression = partial(tempered, covariates=PEOPLE, offset=EXPOSURE)

QUICK = {
    "network": network,
    "count_regression": count_regression,
    "hierarchy": hierarchy,
    "own_family": own_family,
    "exponential_family": exponential_family,
    "plain_log_q": plain_log_q,
    "ordinal": lambda: regression(
        dfd.OrdinalMRF((4, 4, 3)),
        dfd.encode(ITEMS),
        coupling=partial(dfd.spike_and_slab, scale=0.4, rate=0.3),
        slopes=dfd.horseshoe,
    ),
    "potts": lambda: tempered(
        dfd.Potts(3, edges=[(2, 0), (0, 1)]),
        dfd.encode(COLOURS, kind="categorical"),
        covariates=PEOPLE,
        coupling=dfd.horseshoe,
        loss=dfd.LogisticRatio,
    ),
    "count_network": lambda: regression(dfd.CountMRF(), COUNTS, loss=dfd.DFD),
    "lattice": lambda: tempered(
        dfd.Lattice(mask=SOIL > 1), IMAGES % 2, covariates={"soil": SOIL}, offset=SOIL**2
    ),
    "hypergeometric": lambda: regression(
        dfd.NoncentralHypergeometric(), SHARES, sizes=np.array([6, 5, 4])
    ),
    "scalar": lambda: calibrated(
        response(dfd.Ising(), FLIPS, coupling=None, loss=dfd.DFD),
        None,
        method="scalar",
        resamples=8,
    ),
    "ratios_counts": lambda: curved(dfd.LogisticRatio, dfd.Counts(), COUNTS, per_row=True),
    "ratios_ordinal": lambda: with_nuts(curved(dfd.Pseudolikelihood, dfd.Ordinal(4), RATINGS)),
}
SLOW = {
    "ratios_cyclic": lambda: curved(dfd.DFD, dfd.Cyclic(4), RATINGS),
    "ratios_categorical": lambda: curved(dfd.LogisticRatio, dfd.Categorical(4), RATINGS),
    "ratios_fixed_total": lambda: curved(dfd.Pseudolikelihood, dfd.FixedTotal(), SHARES),
    "periodic_lattice": lambda: calibrated(
        response(dfd.Lattice(3, periodic=True), IMAGES % 3), "variables"
    ),
    "count_columns": lambda: tempered(dfd.CMP(), COUNTS),
}
SAMPLED = ["network", "count_regression", "hierarchy", "ratios_ordinal"]


def sample(model, seed, **options):
    options = {"num_chains": 4, "adaptation": 400, "posterior": 1000} | options
    return dfd.LieselMCMC(model).run_for_epochs(seed=seed, show_progress=False, **options)


def scattered(model):
    """Values of the parameters in the shape of draws. Those that start at zero are unbounded."""
    rng, draws = np.random.default_rng(1), {}
    for name, var in sorted(model.parameters.items()):
        value = np.asarray(var.value)
        noise = rng.uniform(-1, 1, (2, 10, *value.shape))
        draws[name] = np.where(value == 0, noise, value * (1 + noise / 3)).astype(value.dtype)
    return draws


def log_probs(model, draws):
    """The log-prior and the loss's part, at three of the draws."""
    rows = []
    for i in range(3):
        for name, values in draws.items():
            model.vars[name].value = values[0, i]
        rows.append([model.log_prior, model.log_lik, model.log_prob])
    return np.array(rows)


def tables(model, results):
    found = {"summary": dfd.summary(model, results)}
    networks = dfd.Ising, dfd.OrdinalMRF, dfd.Potts, dfd.CountMRF
    coupled = {"coupling", "repulsion"} & set(model.vars)
    if coupled and isinstance(model.vars["y"].dist_node.energy, networks):
        found["edges"] = dfd.edges(model, results)
    return found


def write(path, item):
    path.write_bytes(pickle.dumps(item))


def save_models(cases, folder):
    for name, build in cases.items():
        model, data, *calibration = build()
        lsl.save_model(model, str(folder / f"{name}.model"))
        write(folder / f"{name}.data", data)
        draws = scattered(model)
        expected = {"draws": draws, "tables": tables(model, draws)}
        expected["log_probs"] = log_probs(model, draws)
        assert np.isfinite(expected["log_probs"]).all()
        for found in calibration:
            write(folder / f"{name}.calibration", found)
            expected["calibration"] = found.table(), found.temperatures, found.covariance
        write(folder / f"{name}.expected", expected)


def save_results(folder):
    """A short run with its kernels' states, the model as the run left it, and other objects."""
    prior = partial(dfd.spike_and_slab, rate=0.4)
    model, encoded = tempered(dfd.Ising(), dfd.encode(SYMPTOMS), coupling=prior)
    dfd.attach_nuts(model)
    results = sample(model, 1, num_chains=2, adaptation=40, posterior=40, store_kernel_states=True)
    results.pkl_save(folder / "run.results")
    lsl.save_model(model, str(folder / "run.model"))
    estimate, check = dfd.minimize(model), dfd.predictive_check(model, results, seed=1, draws=20)
    write(folder / "run.objects", (encoded, estimate, check))
    expected = {
        "draws": jax.device_get(results.get_posterior_samples()),
        "kernel_states": jax.device_get(jax.tree.leaves(kernel_states(results))),
        "tables": tables(model, results),
        "estimate": (estimate.position, estimate.value),
        "check": (check.verdicts, check.table, check.replicated, check.passed),
    }
    write(folder / "run.expected", expected)

    y = model.vars["y"]
    y.dist_node = None
    lsl.save_model(model, str(folder / "without_loss.model"))


def kernel_states(results):
    return results.kernel_states.unwrap().combine_all().unwrap()


def save_posteriors(folder):
    for name in SAMPLED:
        model = QUICK[name]()[0]
        results = sample(model, 1)
        lsl.save_model(model, str(folder / f"{name}_sampled.model"))
        results.pkl_save(folder / f"{name}_sampled.results")
        write(folder / f"{name}_sampled.expected", tables(model, results))


def names_in(folder):
    """The module and name of each class and function of ours that the saved files refer to."""
    names = set()

    class Recorder(dill.Unpickler):
        def find_class(self, module, name):
            if module.startswith("liesel_dfd"):
                names.add((module, name))
            return super().find_class(module, name)

    for path in folder.iterdir():
        with path.open("rb") as file:
            Recorder(file).load()
    return sorted(names)


if __name__ == "__main__":
    stage, folder = sys.argv[1], Path(sys.argv[2])
    assert Path(dfd.__file__).parents[1] == Path.cwd(), "This is not the first release."
    if stage == "quick":
        save_models(QUICK, folder)
        save_results(folder)
    else:
        save_models(SLOW, folder)
        save_posteriors(folder)
    write(folder / "names", names_in(folder))
