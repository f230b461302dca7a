"""Edge recovery under the default inclusion prior, beside the true rate and node-wise lasso.

    python tests/benchmarks/selection_study.py [--sets 10] [--cases "no edges" ...] [--lasso]

The data are drawn from the Ising models in `CASES`.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import liesel.model as lsl
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import liesel_dfd as dfd

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import fit, ising_rows


class Case(NamedTuple):
    sites: int
    rows: int
    edges: int
    coupling: float
    rare: bool = False
    """Whether about 3% of cells are 1 and couplings are positive, and not half with either sign."""


CASES = {
    "no edges": Case(20, 1000, 0, 0),
    "10% of edges": Case(20, 1000, 19, 1),
    "50% of edges": Case(20, 1000, 95, 1),
    "10% of edges, weak": Case(25, 1000, 30, 0.5),
    "50% of edges, weak": Case(25, 1000, 150, 0.5),
    "50% of edges, weak, few rows": Case(20, 300, 95, 0.5),
    "3% events": Case(12, 1000, 6, 2, rare=True),
    "3% events, many rows": Case(12, 3000, 6, 1.5, rare=True),
}


def draw(case, seed):
    rng = np.random.default_rng([case.sites, case.rows, case.edges, seed])
    upper, matrix = np.triu_indices(case.sites, 1), np.zeros((case.sites, case.sites))
    coupling, signs = np.zeros(len(upper[0])), rng.choice([1] if case.rare else [-1, 1], case.edges)
    coupling[rng.choice(len(coupling), case.edges, replace=False)] = case.coupling * signs
    matrix[upper] = coupling
    field = np.full(case.sites, -3.6) if case.rare else -(matrix + matrix.T).sum(0) / 2
    return ising_rows(rng, field, coupling, case.rows, 100), coupling != 0


def spike_and_slab(y, rate=None):
    prior = partial(dfd.spike_and_slab, rate=rate)
    model = lsl.Model([dfd.response(dfd.Ising(), y, coupling=prior)])
    dfd.calibrate(model)
    draws = fit(model, num_chains=2, adaptation=100, posterior=300)
    return draws["coupling_included"].mean((0, 1)) >= 0.5


def lasso(y, gamma=0.25):
    """An edge needs both its nodes' regressions to keep it."""
    rows, sites = y.shape
    kept = np.zeros((sites, sites), bool)
    for g in range(sites):
        x, best = np.delete(y, g, axis=1), np.inf
        for penalty in np.geomspace(200, 1, 25):
            regression = LogisticRegression(l1_ratio=1, alpha=penalty, solver="newton-cd").fit(
                x, y[:, g]
            )
            chosen = regression.coef_[0] != 0
            deviance = -2 * regression.predict_log_proba(x)[np.arange(rows), y[:, g]].sum()
            ebic = deviance + chosen.sum() * (np.log(rows) + 2 * gamma * np.log(sites - 1))
            if ebic < best:
                best, kept[g] = ebic, np.insert(chosen, g, False)
    return (kept & kept.T)[np.triu_indices(sites, 1)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=10)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--lasso", action="store_true")
    options, counts = parser.parse_args(), []
    for name in options.cases:
        for seed in range(options.sets):
            y, truth = draw(CASES[name], seed)
            methods = {"default": spike_and_slab} | ({"lasso": lasso} if options.lasso else {})
            if truth.any() and not CASES[name].rare:
                methods["true rate"] = partial(spike_and_slab, rate=truth.mean())
            for method, select in methods.items():
                found = select(y)
                counts.append((name, method, truth.sum(), sum(found & truth), sum(found & ~truth)))
                print(seed, *counts[-1], flush=True)
    table = pd.DataFrame(counts, columns=["case", "method", "edges", "true", "false"])
    table = table.groupby(["case", "method"], sort=False).mean()
    table = table.eval("recall = true / edges").eval("false_share = false / (true + false)")
    print(table.round(3).to_string())
