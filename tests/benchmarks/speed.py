"""Seconds to the same precision as NumPyro and glmmTMB, each fit in a fresh process.

    python tests/benchmarks/speed.py [WORKLOAD ...] [--rscript PATH] [--seeds ...] [--search]

The clock runs from data in memory, through compilation, to draws whose smallest effective sample
size (ESS) of any mean or variance is 1,500. Our side is `dfd.fit` on its defaults, extended until
it gets there. NumPyro runs at the settings in `SETTINGS`, or the best that `--search` finds, and
again with another length if its first was far off. It may stop a fifth short, which favours it.

The count regressions compare `dfd.fit` at an ESS of 400 with glmmTMB's point estimate. The run
fails if two sides disagree. `large_network` is for GPUs.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import count_regressions
import numpy as np
import pandas as pd

TARGET_ESS, WORST_RHAT, SEARCH_SEED = 1500, 1.02, 0
TEMPERATURES = {"coins": 0.1, "sales": 1.64, "lattice": 0.015, "genes": 1.0, "network": 0.05}
TABLES = {"sales": "sales.csv", "genes": "brca_10.csv"}
SHARED = Path(__file__).parents[3] / "shared" / "data"
RIVALS = {"tuned": {"by_hand": True}, "generic": {"by_hand": False}}
OURS = ["family", "plain", "goose"]
# Whether NumPyro's mass matrix is dense, its warm-up and its draws. `choices` has its chain method.
SETTINGS = {
    "coins": (False, 300, 2500),
    "sales": (True, 300, 1000),
    "lattice": (False, 300, 1000),
    "genes": (False, 300, 1100),
    "network": (False, 300, 1200),
    "large_network": (False, 300, 1200),
}
# glmmTMB is stopped after this many times our own seconds.
PATIENCE = 11


def choices(workload, side):
    """The values that each of NumPyro's settings may take. The fastest chains come first."""
    chains = ["parallel", "vectorized", "sequential"]
    if workload == "large_network":
        chains = ["vectorized", "sequential"]
    elif workload == "network" or (workload, side) == ("genes", "generic"):
        chains = ["sequential", "vectorized"]  # parallel ones take 20 GB or more
    return {"chains": chains, "dense": [False, True], "warmup": [150, 300, 500]}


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
    if workload in count_regressions.TABLES:
        return count_regressions.fit_ours(workload, seed)

    import jax
    import liesel.goose as gs
    import rival
    from workloads import build

    import liesel_dfd as dfd

    y, name = data(workload, seed), workload.removeprefix("large_")
    jax.devices()
    began = time.perf_counter()
    if side in RIVALS:
        found = rival.fit(name, y, TEMPERATURES[name], seed=seed, **RIVALS[side], **settings)
        return {"seconds": time.perf_counter() - began, **measured(found), "settings": settings}

    model = build(name, y, TEMPERATURES[name], family=side != "plain")
    if side == "goose":
        dfd.attach_nuts(model)
        builder = gs.LieselMCMC(model).get_engine_builder(seed, 4)
        builder.show_progress = False
        builder.add_adaptation(200)
        builder.add_posterior(500)
        engine = builder.build()
        engine.sample_all_epochs()
    else:
        fit = dfd.fit(model, seed=seed, ess=TARGET_ESS, show_progress=False)
    seconds = 0.0
    while True:
        results = engine.get_results() if side == "goose" else fit.results
        found = jax.device_get(results.get_posterior_samples())
        seconds += time.perf_counter() - began
        figures, draws = measured(found), len(next(iter(found.values()))[0])
        if figures["ess"] >= TARGET_ESS:
            return {"seconds": seconds, **figures, "settings": {"draws": draws}}
        more = 100 * math.ceil(draws * (TARGET_ESS / figures["ess"] - 1) / 100)
        began = time.perf_counter()
        if side == "goose":
            engine.append_epoch(gs.EpochConfig(gs.EpochType.POSTERIOR, more, 1, None))
            engine.sample_all_epochs()
        else:
            fit.extend(more, show_progress=False)


def measured(draws):
    """The same figures for either side, off the clock."""
    from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

    if "z" in draws:
        draws["alpha"] = draws["mu"][..., None] + draws["sigma"][..., None] * draws["z"]
    flat = np.concatenate([v.reshape(*v.shape[:2], -1) for _, v in sorted(draws.items())], 2)
    moments = np.concatenate([flat, (flat - flat.mean((0, 1))) ** 2], 2, dtype=float)
    return {
        "ess": float(effective_sample_size(moments).min()),
        "rhat": float(split_gelman_rubin(flat).max()),
        "mean": flat.mean((0, 1)).tolist(),
        "sd": flat.std((0, 1)).tolist(),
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
    """NumPyro's fastest fit that is precise enough, found by changing its length; or None."""
    precise, tried, draws = [], set(), settings["draws"]
    while draws not in tried and len(tried) < 5:
        tried.add(draws)
        fit = in_fresh_process(workload, side, seed, settings | {"draws": draws})
        if fit["ess"] >= 0.8 * TARGET_ESS and fit["rhat"] <= WORST_RHAT:
            precise.append(fit)
            if fit["ess"] < 1.25 * TARGET_ESS:
                break
        elif precise or fit["seconds"] > to_beat or not fit["ess"] > 0:
            break
        draws = 25 * math.ceil(draws * min(TARGET_ESS / fit["ess"], 10) / 25)
    return min(precise, key=lambda fit: fit["seconds"], default=None)


def search(workload, side, settings):
    """Changes one setting at a time, and keeps each change that saves time."""
    best = to_precision(workload, side, SEARCH_SEED, settings)
    seconds, settings = (best["seconds"], best["settings"]) if best else (math.inf, settings)
    for name, values in choices(workload, side).items():
        for value in [value for value in values if value != settings[name]]:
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
    rows, first = [], {}
    for side in sides:
        settings = dict(zip(("dense", "warmup", "draws"), SETTINGS[workload], strict=True))
        settings["chains"] = choices(workload, side)["chains"][0]
        if searching and side in RIVALS:
            settings = search(workload, side, settings)
        for seed in seeds:
            if side in OURS:
                fit = in_fresh_process(workload, side, seed, {})
            else:
                fit = to_precision(workload, side, seed, settings)
            if fit is None:
                sys.exit(f"{side} did not reach an ESS of {TARGET_ESS} on {workload}, seed {seed}.")
            check_agreement(fit, first.setdefault(seed, fit))
            rows.append({"workload": workload, "side": side, **fit})
    return summarised(rows)


def compare_with_glmmtmb(workload, seeds, rscript):
    rows = []
    for seed in seeds:
        ours = in_fresh_process(workload, "family", seed, {})
        limit = PATIENCE * ours["seconds"]
        theirs = count_regressions.fit_glmmtmb(workload, seed, rscript, os.cpu_count(), limit)
        if "mean" in theirs and theirs["seconds"] < 30:
            alone = count_regressions.fit_glmmtmb(workload, seed, rscript, 1, theirs["seconds"])
            theirs = alone if alone["seconds"] < theirs["seconds"] else theirs
        shift = np.abs(np.subtract(ours["mean"], theirs.get("mean", ours["mean"])) / ours["sd"])
        if not shift.max() < 0.5:
            sys.exit(f"The slopes of {workload} differ from glmmTMB's by {shift.max():.2f} sd.")
        for side, fit in {"glmmTMB": theirs, "family": ours}.items():
            rows.append({"workload": workload, "side": side, **fit})
    return summarised(rows)


def summarised(rows):
    """A row for each side. `ratio` is the first side's median time over its own."""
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
    parser.add_argument("workloads", nargs="*", choices=[*SETTINGS, *count_regressions.TABLES])
    parser.add_argument("--sides", nargs="+", choices=[*RIVALS, *OURS], default=["tuned", "family"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[42])
    parser.add_argument("--search", action="store_true", help="search for NumPyro's best settings")
    parser.add_argument("--rscript", default=shutil.which("Rscript"), help="of an R with glmmTMB")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1]))
    if args.one:
        print(json.dumps(one_fit(*args.one)))
        sys.exit()
    tables = []
    for workload in args.workloads or [*TEMPERATURES, *count_regressions.TABLES]:
        if workload in TABLES and not (path := SHARED / TABLES[workload]).exists():
            print(f"Skipping `{workload}`: it needs {path}, which is not part of the repository.")
        elif workload not in count_regressions.TABLES:
            tables.append(compare(workload, args.sides, args.seeds, args.search))
        elif args.rscript:
            tables.append(compare_with_glmmtmb(workload, args.seeds, args.rscript))
        else:
            print(f"Skipping `{workload}`: it needs R with glmmTMB. See --rscript.")
    if not tables:
        sys.exit("Nothing was timed.")
    print(pd.concat(tables).round(3).to_string())
