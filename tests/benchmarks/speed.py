"""Effective draws per second beside hand-written NumPyro, each fit in a fresh process.

    python tests/benchmarks/speed.py [WORKLOAD ...] [--sides ...] [--seeds ...]

The clock runs from data in memory to draws, compilation included. A run fails if its posterior
disagrees with the rival's. The rival is `../shared/bench/baseline.py`, at the settings in RIVAL;
`--search` times all its settings instead. `large_network` is for GPUs.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[3] / "shared" / "bench"))

# The best (chains, dense) for each workload. Parallel chains take 20 GB on `network`.
RIVAL = {
    "coins": ("parallel", False),
    "sales": ("parallel", True),
    "lattice": ("parallel", False),
    "genes": ("parallel", False),
    "network": ("sequential", False),
    "large_network": ("vectorized", False),
}
OURS = {
    "family": {},
    "plain": {"family": False},
    "goose": {"goose": True},
    "single": {"transitions_per_draw": 1},
}
RIVAL_OF = {"family": "tuned", "goose": "tuned", "single": "tuned", "plain": "generic"}


def fit_rival(work, style, seed, chains, dense):
    import baseline
    import jax
    import numpyro

    model = baseline.model_for(work, style)
    kernel = numpyro.infer.NUTS(model, init_strategy=baseline.PRIOR_MEDIAN, dense_mass=dense)
    mcmc = numpyro.infer.MCMC(
        kernel,
        num_warmup=500,
        num_samples=500,
        num_chains=4,
        progress_bar=False,
        chain_method=chains,
    )
    began = time.perf_counter()
    mcmc.run(jax.random.key(seed))
    return jax.device_get(mcmc.get_samples(group_by_chain=True)), time.perf_counter() - began


def fit_ours(workload, work, seed, family=True, goose=False, **options):
    import jax
    import liesel.goose as gs
    from workloads import build

    import liesel_dfd as dfd

    began = time.perf_counter()
    model = build(workload, work.y, work.temperature, family)
    dfd.attach_nuts(model, **options)
    results = (
        (gs if goose else dfd)
        .LieselMCMC(model)
        .run_for_epochs(
            seed=seed,
            num_chains=4,
            adaptation=500,
            posterior=500,
            show_progress=False,
            positions_included=["alpha"] if workload == "coins" else [],
        )
    )
    return jax.device_get(results.get_posterior_samples()), time.perf_counter() - began


def one_fit(workload, side, seed, chains, dense):
    import baseline
    import numpyro

    if (workload, side) == ("genes", "generic"):
        chains = "sequential"  # in parallel it runs out of memory
    if side not in OURS and chains == "parallel":
        numpyro.set_host_device_count(4)
    rng = np.random.default_rng(seed)
    if workload == "large_network":
        workload, work = "network", baseline.network(rng, sites=60, rows=50_000)
    else:
        work = baseline.WORKLOADS[workload](rng)
    if side in OURS:
        draws, seconds = fit_ours(workload, work, seed, **OURS[side])
    else:
        draws, seconds = fit_rival(work, side, seed, chains, dense)
    flat = np.concatenate([draws[k].reshape(4, 500, -1) for k in sorted(draws)], axis=2)
    return {
        "seconds": seconds,
        "ess": baseline.worst_ess(flat),
        "rhat": float(baseline.split_gelman_rubin(flat).max()),
        "mean": flat.mean((0, 1)).tolist(),
        "sd": flat.std((0, 1)).tolist(),
    }


def in_fresh_process(*arguments):
    command = [sys.executable, __file__, "--one", json.dumps(arguments)]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        sys.exit(f"{arguments} ended with status {run.returncode}.\n{run.stderr}")
    fit = json.loads(run.stdout.splitlines()[-1])
    print(*arguments, *(f"{k}={fit[k]:.3f}" for k in ("seconds", "ess", "rhat")), flush=True)
    return fit


def check_agreement(fit, rival):
    """Means and sds must agree within five Monte Carlo standard errors."""
    error = np.sqrt(1 / fit["ess"] + 1 / rival["ess"])
    shift = np.abs(np.subtract(fit["mean"], rival["mean"]) / rival["sd"]).max()
    spread = np.abs(np.log(np.divide(fit["sd"], rival["sd"]))).max()
    if max(shift, spread) > 5 * error:
        sys.exit(f"The posteriors differ: means by {shift:.2f} sd, sds by {spread:.0%}.")


def compare(workloads, sides, seeds):
    rows = []
    for workload, seed in itertools.product(workloads, seeds):
        fits = {side: in_fresh_process(workload, side, seed, *RIVAL[workload]) for side in sides}
        for side, fit in fits.items():
            if rival := fits.get(RIVAL_OF.get(side)) or (side in OURS and fits.get("tuned")):
                check_agreement(fit, rival)
            rows.append({"workload": workload, "side": side, **fit})
    table = pd.DataFrame(rows).eval("per_second = ess / seconds").groupby(["workload", "side"])
    medians = table[["seconds", "ess", "per_second"]].median().assign(rhat=table.rhat.max())
    speeds = medians.per_second
    medians["ratio"] = [
        v / speeds.get((w, RIVAL_OF.get(s)), np.nan) for (w, s), v in speeds.items()
    ]
    print(medians.round(3).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(RIVAL)[:5])
    parser.add_argument("--sides", nargs="+", default=["tuned", "generic", *OURS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 43, 44])
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(one_fit(*args.one)))
    elif args.search:
        methods = ("parallel", "vectorized", "sequential")
        for name, *rest in itertools.product(args.workloads, args.seeds, methods, (False, True)):
            in_fresh_process(name, "tuned", *rest)
    else:
        compare(args.workloads, args.sides, args.seeds)
