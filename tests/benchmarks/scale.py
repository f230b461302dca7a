"""Time and peak memory of large fits, each in a fresh process.

python tests/benchmarks/scale.py [CASE ...]
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def timed(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    return result, round(time.perf_counter() - began, 3)


def random_bits(rows, sites):
    return np.random.default_rng(0).integers(0, 2, (rows, sites), dtype=np.int8)


@case
def five_temperatures():
    seconds = [
        timed(lambda t=t: fit(build("coins", coin_flips(), t)))[1]
        for t in (0.01, 0.1, 0.5, 1.0, 2.0)
    ]
    return {"seconds": seconds, "five_over_one": sum(seconds) / seconds[0]}


def gradient_microseconds(function, start, repeats=2000):
    def loop(x):
        def step(_, carry):
            value, slope = jax.value_and_grad(function)(carry[0])
            return jax.tree.map(lambda a, b: a - 1e-12 * b, carry[0], slope), carry[1] + value

        return jax.lax.fori_loop(0, repeats, step, (x, 0.0))

    program = compiled(loop, start)
    return (
        min(timed(lambda: jax.block_until_ready(program(start)))[1] for _ in range(4))
        / repeats
        * 1e6
    )


@case
def ising_gradient():
    """The floor is the gradient of sum(exp(J y)): two products and one exponential."""
    figures = {}
    for rows, sites, repeats in ((2000, 30, 2000), (20000, 100, 50)):
        y, matrix = random_bits(rows, sites), np.zeros((sites, sites), np.float32)
        model, floats = build("network", y, 0.05), y.astype(np.float32)
        columns = floats.T.copy()
        position = {name: var.value for name, var in model.parameters.items()}
        ours = gradient_microseconds(
            lambda x, m=model: m.update_state(x)["_model_log_lik"].value, position, repeats
        )
        floor = min(
            gradient_microseconds(lambda j, y=floats: jax.numpy.exp(y @ j).sum(), matrix, repeats),
            gradient_microseconds(lambda j, y=columns: jax.numpy.exp(j @ y).sum(), matrix, repeats),
        )
        figures[f"{rows}x{sites}"] = {"us": ours, "floor_us": floor, "ratio": ours / floor}
    return figures


def sampling_seconds(workload, rows):
    rng = np.random.default_rng(0)
    biases = np.linspace(0.2, 0.7, 10)
    y = rng.binomial(1, biases, (rows, 10)) if workload == "coins" else rng.poisson(4, rows)
    model, building = timed(build, workload, y, 0.1 if workload == "coins" else 1.0)
    dfd.attach_nuts(model)
    results, sampling = timed(run, model)
    steps = results.get_posterior_transition_infos()["kernel_00"].leapfrog.mean()
    return {"building": building, "sampling": sampling, "leapfrog_steps": float(steps)}


for _name in ("coins", "sales"):
    for _rows in (10**3, 10**6):
        CASES[f"{_name}_{_rows}"] = lambda name=_name, rows=_rows: sampling_seconds(name, rows)


@case
def ising_100_by_100000():
    """A short run, for its memory."""
    model = build("network", random_bits(100_000, 100), 0.05)
    attaching = timed(dfd.attach_nuts, model, max_treedepth=4)[1]
    return {"attach_nuts": attaching, "60_draws": timed(run, model, adaptation=40, posterior=20)[1]}


@case
def plain_gradient_500_by_5000():
    def log_q(y, field, coupling):
        return jax.numpy.tanh(field @ y) + coupling * (y[1:] @ y[:-1])

    inputs = {"field": normal("field", 500), "coupling": normal("coupling")}
    node = dfd.DFD(log_q, space=dfd.Binary(), temperature=1.0, **inputs)
    model = model_of(random_bits(5000, 500), node)
    slope = jax.jit(jax.grad(lambda x: model.update_state(x)["_model_log_prob"].value))
    position = {name: var.value for name, var in inputs.items()}
    return {"gradient": timed(lambda: jax.block_until_ready(slope(position)))[1]}


def calibrated_fit(y):
    model = lsl.Model([y])
    calibrating = timed(dfd.calibrate, model)[1]
    draws, sampling = timed(fit, model)
    return {"calibrate": calibrating, "sample": sampling, "rhat": worst_rhat(draws)}


@case
def brca_100():
    return calibrated_fit(dfd.response(dfd.CountMRF(), shared("brca_100.csv")))


@case
def lattice_1000():
    image, _ = one_lattice(side=1000).draw(np.random.default_rng(0))
    return calibrated_fit(dfd.response(dfd.Lattice(), image))


def calibration_seconds(workload, method):
    rng = np.random.default_rng(0)
    y = (
        rng.poisson(4, 2000)
        if workload == "sales"
        else ising_rows(rng, np.zeros(30), rng.normal(0, 0.1, 435), 2000)
    )
    return {"calibrate": timed(dfd.calibrate, build(workload, y, None), method)[1]}


CASES["calibrate_cmp"] = lambda: calibration_seconds("sales", "sandwich")
CASES["calibrate_cmp_scalar"] = lambda: calibration_seconds("sales", "scalar")
CASES["calibrate_465"] = lambda: calibration_seconds("network", "sandwich")


CASES["import"] = lambda: {
    "liesel": round(_LIESEL - _BEGAN, 2),
    "liesel_dfd": round(_OURS - _LIESEL, 2),
}

if __name__ == "__main__" and sys.argv[1:2] != ["--one"]:
    for name in sys.argv[1:] or CASES:
        subprocess.run([sys.executable, __file__, "--one", name], check=True)
elif __name__ == "__main__":
    _BEGAN = time.perf_counter()
    import liesel.model as lsl

    _LIESEL = time.perf_counter()
    import liesel_dfd as dfd

    _OURS = time.perf_counter()
    import jax
    import numpy as np
    from coverage_study import one_lattice
    from helpers import coin_flips, fit, ising_rows, model_of, normal, run, shared, worst_rhat
    from workloads import build

    from liesel_dfd._jax.program import compiled

    figures = CASES[sys.argv[2]]()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(sys.argv[2], json.dumps(figures | {"peak_gb": round(peak, 2)}), flush=True)
