"""Fit one model with chains, then rows, spread over all devices. `test_engine.py` runs this."""

import json
import sys
from functools import partial

import jax

if __name__ == "__main__":
    if len(sys.argv) > 1:
        port, rank = sys.argv[1:]
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

    import liesel.model as lsl
    import numpy as np
    from helpers import ising_rows, run

    import liesel_dfd as dfd

    rng = np.random.default_rng(0)
    # A prime number of rows does not divide among the devices.
    y, x = ising_rows(rng, np.zeros(4), rng.normal(0, 0.5, 6), 503), rng.normal(size=503)
    model = lsl.Model([dfd.response(dfd.Ising(), y, covariates=x)])
    dfd.calibrate(model)
    dfd.attach_nuts(model)
    reports = {}
    for shard in ("chains", "rows")[: jax.device_count()]:
        results = run(model, partial(dfd.LieselMCMC, shard=shard), adaptation=200, posterior=400)
        draws = np.asarray(results.get_posterior_samples()["coupling"])
        reports[shard] = {
            "first": np.asarray(results.get_samples()["coupling"])[:, :3].tolist(),
            "mean": draws.mean((0, 1)).tolist(),
            "sd": draws.std((0, 1)).tolist(),
        }
    print(json.dumps(reports))
