"""Seconds to the same precision as hand-written NumPyro, each fit in a fresh process.

    python tests/benchmarks/speed.py [WORKLOAD ...] [--sides ...] [--seeds ...] [--no-search]

The clock runs from data in memory, through compilation, to draws whose smallest effective sample
size (ESS) of any mean or variance is at least 1,500. Each side first searches for its fastest
settings on a seed of its own, and is then timed on the other seeds at the run length that it needs.
The run fails if the posteriors disagree. `large_network` is for GPUs.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

TARGET_ESS, WORST_RHAT, SEARCH_SEED = 1500, 1.02, 0
TEMPERATURES = {"coins": 0.1, "sales": 1.64, "lattice": 0.015, "genes": 1.0, "network": 0.05}
TABLES = {"sales": "sales.csv", "genes": "brca_10.csv"}
SHARED = Path(__file__).parents[3] / "shared" / "data"
RIVALS = {"tuned": {"by_hand": True}, "generic": {"by_hand": False}}
OURS = {"family": {}, "plain": {"family": False}, "goose": {"goose": True}}
WARMUPS = [300, 150, 500]


def choices(workload, side):
    """The values that each setting may take. The search starts from the first ones."""
    if side in OURS:
        return {"warmup": WARMUPS}
    chains = ["parallel", "vectorized", "sequential"]
    if workload == "large_network":
        chains = ["vectorized", "sequential"]
    elif workload == "network" or (workload, side) == ("genes", "generic"):
        chains = ["sequential", "vectorized"]  # parallel ones take 20 GB or more
    return {"chains": chains, "dense": [False, True], "warmup": WARMUPS}


def data(workload, seed):
    from helpers import coin_flips, ising_rows
    from rival import symmetric

    rng = np.random.default_rng(seed)
    if workload == "coins":
        return coin_flips(seed)
    if workload in TABLES:
        table = pd.read_csv(SHARED / TABLES[workload]).to_numpy()
        return np.repeat(*table.T)[:, None] if workload == "sales" else table
    if workload == "lattice":
        cells = np.indices((10, 10)).reshape(2, -1)
        adjacent = np.abs(cells[:, None] - cells[..., None]).sum(0) == 1
        sites, rows, coupling = 100, 1000, 0.8 * adjacent[np.triu_indices(100, 1)]
    else:
        sites, rows = (30, 2000) if workload == "network" else (60, 50_000)
        chances = [1 - 3 / sites, 1.5 / sites, 1.5 / sites]
        coupling = rng.choice([0, -0.3, 0.3], math.comb(sites, 2), p=chances)
    balanced = -np.sum(np.asarray(symmetric(coupling, sites)), 0) / 2
    return ising_rows(rng, balanced, coupling, rows)


def one_fit(workload, side, seed, settings):
    """Runs in a process of its own. The imports are done before the clock starts."""
    import jax
    import liesel.goose as gs
    import rival
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
    from workloads import build

    import liesel_dfd as dfd

    y, name = data(workload, seed), workload.removeprefix("large_")

    def fit_ours(warmup, draws, transitions_per_draw, family=True, goose=False):
        model = build(name, y, TEMPERATURES[name], family)
        options = {"transitions_per_draw": transitions_per_draw} if transitions_per_draw else {}
        dfd.attach_nuts(model, **options)
        engine = gs.LieselMCMC if goose else dfd.LieselMCMC
        results = engine(model).run_for_epochs(
            seed=seed,
            num_chains=4,
            adaptation=warmup,
            posterior=draws,
            show_progress=False,
            positions_included=["alpha"] if name == "coins" else [],
        )
        return jax.device_get(results.get_posterior_samples())

    jax.devices()
    began = time.perf_counter()
    if side in OURS:
        found = fit_ours(**OURS[side], **settings)
    else:
        found = rival.fit(name, y, TEMPERATURES[name], seed=seed, **RIVALS[side], **settings)
    seconds = time.perf_counter() - began

    flat = np.concatenate([found[k].reshape(4, settings["draws"], -1) for k in sorted(found)], 2)
    moments = np.concatenate([flat, (flat - flat.mean((0, 1))) ** 2], 2, dtype=float)
    return {
        "seconds": seconds,
        "ess": float(effective_sample_size(moments).min()),
        "rhat": float(split_gelman_rubin(flat).max()),
        "mean": flat.mean((0, 1)).tolist(),
        "sd": flat.std((0, 1)).tolist(),
        "settings": settings,
    }


def in_fresh_process(workload, side, seed, settings):
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    if settings.get("chains") == "parallel":
        environment["JAX_NUM_CPU_DEVICES"] = "4"
    job = json.dumps([workload, side, seed, settings])
    command = [sys.executable, __file__, "--one", job]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{job} ended with status {run.returncode}.\n{run.stderr}")
    fit = json.loads(run.stdout.splitlines()[-1])
    print(job, *(f"{key}={fit[key]:.3f}" for key in ("seconds", "ess", "rhat")), flush=True)
    return fit


def to_precision(workload, side, seed, settings, to_beat=math.inf):
    """The fastest fit that is precise enough, found by changing its length; or None."""
    precise, tried, draws = [], set(), settings["draws"]
    while draws not in tried and len(tried) < 5:
        tried.add(draws)
        fit = in_fresh_process(workload, side, seed, settings | {"draws": draws})
        if fit["ess"] >= TARGET_ESS and fit["rhat"] <= WORST_RHAT:
            precise.append(fit)
            if fit["ess"] < 1.25 * TARGET_ESS:
                break
        elif precise or fit["seconds"] > to_beat or not fit["ess"] > 0:
            break
        draws = 25 * math.ceil(draws * min(1.1 * TARGET_ESS / fit["ess"], 10) / 25)
    return min(precise, key=lambda fit: fit["seconds"], default=None)


def search(workload, side, settings):
    """Changes one setting at a time, and keeps each change that saves time."""
    best = to_precision(workload, side, SEARCH_SEED, settings)
    seconds, settings = (best["seconds"], best["settings"]) if best else (math.inf, settings)
    for name, (_, *others) in choices(workload, side).items():
        for value in others:
            fit = to_precision(workload, side, SEARCH_SEED, settings | {name: value}, seconds)
            if fit and fit["seconds"] < seconds:
                seconds, settings = fit["seconds"], fit["settings"]
    return settings


def check_agreement(fit, other):
    """Means and sds must agree within five Monte Carlo standard errors."""
    error = np.sqrt(1 / fit["ess"] + 1 / other["ess"])
    shift = np.abs(np.subtract(fit["mean"], other["mean"]) / other["sd"]).max()
    spread = np.abs(np.log(np.divide(fit["sd"], other["sd"]))).max()
    if not (shift <= 5 * error and spread <= 5 * error / np.sqrt(2)):
        sys.exit(f"The posteriors differ: means by {shift:.2f} sd, sds by {spread:.0%}.")


def compare(workload, sides, seeds, searching):
    """A row for each side. `ratio` is the first side's median time over its own."""
    rows, first = [], {}
    for side in sides:
        settings = {name: values[0] for name, values in choices(workload, side).items()}
        settings["draws"] = 500 if side in OURS else 1500
        if searching:
            settings = search(workload, side, settings)
        for seed in seeds:
            fit = to_precision(workload, side, seed, settings)
            if fit is None:
                sys.exit(f"{side} did not reach an ESS of {TARGET_ESS} on {workload}, seed {seed}.")
            check_agreement(fit, first.setdefault(seed, fit))
            settings = fit["settings"]
            rows.append({"workload": workload, "side": side, **fit})
    table = (
        pd.DataFrame(rows)
        .groupby(["workload", "side"], sort=False)
        .agg({"seconds": "median", "ess": "min", "rhat": "max", "settings": "last"})
    )
    return table.assign(ratio=table.seconds.iloc[0] / table.seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", choices=[*TEMPERATURES, "large_network"])
    parser.add_argument("--sides", nargs="+", choices=RIVALS | OURS, default=["tuned", "family"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 43, 44])
    parser.add_argument("--no-search", action="store_true", help="choose only the run length")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        sys.path.insert(0, str(Path(__file__).parents[1]))
        print(json.dumps(one_fit(*args.one)))
        sys.exit()
    tables = []
    for workload in args.workloads or TEMPERATURES:
        if workload in TABLES and not (path := SHARED / TABLES[workload]).exists():
            print(f"Skipping `{workload}`: it needs {path}, which is not part of the repository.")
        else:
            tables.append(compare(workload, args.sides, args.seeds, not args.no_search))
    if not tables:
        sys.exit("Nothing was timed.")
    print(pd.concat(tables).round(3).to_string())
