"""CPU seconds of each public call in one analysis, compilation included.

    python tests/benchmarks/calls.py [--forms family plain] [--rows 1000 10000] [--sites 20]

The model is an Ising network under the pseudolikelihood, written as a family or as a plain `log_q`.
Each column is a fresh process, in which the calls run from top to bottom. `cross_validate`,
which is ten more fits, runs on small tables only.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import liesel.model as lsl
import matplotlib
import numpy as np
import pandas as pd
from workloads import symmetric

import liesel_dfd as dfd

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import ising_rows, model_of, normal


def plain_model(bits):
    sites = bits.shape[1]
    coupling = normal("coupling", sites * (sites - 1) // 2, 1.0)
    node = dfd.Pseudolikelihood(
        lambda y, field, matrix: field @ y + y @ matrix @ y / 2,
        space=dfd.Binary(),
        field=normal("field", sites, 5.0),
        matrix=lsl.Var.new_calc(lambda upper: symmetric(upper, sites), coupling),
    )
    return model_of(bits, node)


def analysis(form, rows, sites):
    seconds, rng = {}, np.random.default_rng(0)

    def timed(function, *arguments, name=None, **options):
        began = time.process_time()
        result = function(*arguments, **options)
        seconds[name or function.__name__] = time.process_time() - began
        return result

    coupling = rng.normal(0, sites**-0.5, sites * (sites - 1) // 2)
    bits = ising_rows(rng, np.full(sites, -0.5), coupling, rows)
    if form == "family":
        encoded = timed(dfd.encode, pd.DataFrame(np.where(bits, "yes", "no")))
        model = timed(lambda: lsl.Model([dfd.response(dfd.Ising(), encoded)]), name="the model")
    else:
        model = timed(plain_model, bits, name="the model")
    timed(dfd.minimize, model)
    timed(dfd.calibrate, model)
    fit = timed(dfd.fit, model, seed=1, show_progress=False)
    for report in (dfd.summary, dfd.pointwise_loss, dfd.to_arviz, dfd.plot_intervals):
        timed(report, fit)
    timed(dfd.simulate, fit, seed=1)
    timed(dfd.plot_check, timed(dfd.predictive_check, fit, seed=1))
    if form == "family":
        for report in (dfd.edges, dfd.plot_network, dfd.plot_couplings):
            timed(report, fit)
    with TemporaryDirectory() as folder:
        timed(fit.save, Path(folder, "fit"))
        timed(dfd.load, Path(folder, "fit"))
    if rows <= 2000:
        timed(dfd.cross_validate, {"network": model})
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    forms = ["family", "plain"]
    parser.add_argument("--forms", nargs="+", choices=forms, default=forms)
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--sites", type=int, default=20)
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    options, columns = parser.parse_args(), {}
    if options.one:
        matplotlib.use("Agg")
        print(json.dumps(analysis(*options.one)))
        return
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    for job in itertools.product(options.forms, options.rows):
        command = [sys.executable, __file__, "--one", json.dumps([*job, options.sites])]
        columns[job] = json.loads(subprocess.check_output(command, env=environment))
    print(pd.DataFrame(columns).round(2).to_string(na_rep=""))


if __name__ == "__main__":
    main()
