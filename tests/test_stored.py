"""Saved models and results name our classes and their attributes, which must therefore stay.

`stored_names.json` lists them. An entry may change only with a migration, such as a
`__setstate__`, that opens the old form. New entries are simply added.
"""

import io
import json
from pathlib import Path

import dill
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd
from cases import CASES
from helpers import model_of, normal, run

import liesel_dfd as dfd

LISTED = Path(__file__).with_name("stored_names.json")


def stored_names(objects):
    """The classes and functions of ours that a pickle names, with the attributes it holds."""
    names = {}

    class Recorder(dill.Pickler):
        def persistent_id(self, item):
            named = item if hasattr(item, "__qualname__") else type(item)
            if str(getattr(named, "__module__", "")).startswith("liesel_dfd"):
                fields = names.setdefault(f"{named.__module__}:{named.__qualname__}", set())
                if named is not item:
                    fields.update(getattr(item, "_fields", None) or vars(item))

    Recorder(io.BytesIO()).dump(objects)
    return {name: sorted(fields) for name, fields in sorted(names.items())}


def everything():
    rng = np.random.default_rng(0)
    priors = {"coupling": dfd.spike_and_slab, "slopes": dfd.horseshoe}
    y = dfd.response(
        dfd.Ising(), rng.integers(0, 2, (60, 3)), covariates=rng.normal(size=60), **priors
    )
    variance = lsl.Var.new_param(1.0, lsl.Dist(tfd.InverseGamma, 2.0, 2.0), name="variance")
    other = normal("other")
    model = lsl.Model([y, variance, other])
    dfd.attach_conjugate_gibbs(variance)
    dfd.attach_gibbs(other, lambda key, state: {"other": 0.0})
    calibration = dfd.calibrate(model)
    dfd.attach_nuts(model)
    results = run(model, num_chains=1, adaptation=40, posterior=2, store_kernel_states=True)
    nodes = [case.node(kind, {}) for case in CASES.values() for kind in case.losses()]
    plain = model_of(np.ones((2, 1)), dfd.DFD(lambda y: y.sum(), space=dfd.Counts()))
    return model, calibration, results, nodes, plain


def test_what_saved_files_name_has_not_moved():
    assert stored_names(everything()) == json.loads(LISTED.read_text())
