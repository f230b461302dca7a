"""Edge recovery by the median-probability graph, beside node-wise lasso with EBIC.

    python tests/benchmarks/selection_study.py [--sets 20]

Ising data with 20 sites and 1,000 rows, in which 10% of the couplings are ±1, or none is.
"""

import argparse
import sys
import time
from pathlib import Path

import liesel.model as lsl
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import liesel_dfd as dfd

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import fit, ising_rows

SITES, ROWS = 20, 1000
UPPER = np.triu_indices(SITES, 1)


def draw(rng, edges):
    coupling, matrix = np.zeros(len(UPPER[0])), np.zeros((SITES, SITES))
    coupling[rng.choice(len(coupling), edges, replace=False)] = rng.choice([-1, 1], edges)
    matrix[UPPER] = coupling
    return ising_rows(rng, -(matrix + matrix.T).sum(0) / 2, coupling, ROWS, 100), coupling != 0


def spike_and_slab(y):
    model = lsl.Model([dfd.response(dfd.Ising(), y, coupling=dfd.spike_and_slab)])
    dfd.calibrate(model)
    draws = fit(model, num_chains=2, adaptation=300, posterior=200)
    return draws["coupling_included"].mean((0, 1)) > 0.5


def lasso(y, gamma=0.25):
    """An edge needs both its nodes' regressions to keep it."""
    kept = np.zeros((SITES, SITES), bool)
    for g in range(SITES):
        x, best = np.delete(y, g, axis=1), np.inf
        for penalty in np.geomspace(200, 1, 25):
            regression = LogisticRegression(l1_ratio=1, alpha=penalty, solver="newton-cd").fit(
                x, y[:, g]
            )
            chosen = regression.coef_[0] != 0
            deviance = -2 * regression.predict_log_proba(x)[np.arange(ROWS), y[:, g]].sum()
            ebic = deviance + chosen.sum() * (np.log(ROWS) + 2 * gamma * np.log(SITES - 1))
            if ebic < best:
                best, kept[g] = ebic, np.insert(chosen, g, False)
    return (kept & kept.T)[UPPER]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=20)
    rows = []
    for seed in range(parser.parse_args().sets):
        for edges in (19, 0):
            y, truth = draw(np.random.default_rng([seed, edges]), edges)
            for method in (spike_and_slab, lasso):
                began, found = time.perf_counter(), method(y)
                counts = {"true": np.sum(found & truth), "false": np.sum(found & ~truth)}
                rows.append({"edges": edges, "method": method.__name__, **counts})
                print(seed, *rows[-1].values(), f"{time.perf_counter() - began:.0f} s", flush=True)
    table = pd.DataFrame(rows).groupby(["edges", "method"]).mean().reset_index()
    print(table.eval("recall = true / edges").eval("false_share = false / (true + false)").round(3))
