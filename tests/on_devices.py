"""Fit models with chains, then rows, spread over all devices. `test_engine.py` runs this."""

import json
import sys
from functools import partial
from unittest.mock import patch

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
    from liesel_dfd._core import summed_loss

    rng = np.random.default_rng(0)
    # A prime number of rows does not divide among the devices.
    y, x = ising_rows(rng, np.zeros(4), rng.normal(0, 0.5, 6), 503), rng.normal(size=503)
    model = lsl.Model([dfd.response(dfd.Ising(), y, covariates=x)])
    # Without covariates, each device also takes its rows in batches, if there are enough.
    wide = ising_rows(rng, np.zeros(10), rng.normal(0, 0.3, 45), 1009)
    batched = lsl.Model([dfd.response(dfd.Ising(), wide, temperature=0.5)])
    dfd.calibrate(model)

    def report(model, shard):
        dfd.attach_nuts(model)
        results = run(model, partial(dfd.LieselMCMC, shard=shard), adaptation=200, posterior=1000)
        draws = np.asarray(results.get_posterior_samples()["coupling"])
        return {
            "first": np.asarray(results.get_samples()["coupling"])[:, :3].tolist(),
            "mean": draws.mean((0, 1)).tolist(),
            "sd": draws.std((0, 1)).tolist(),
        }

    shards = ("chains", "rows")[: jax.device_count()]
    reports = {"covariates": [report(model, shard) for shard in shards]}
    with (
        patch.multiple(summed_loss, _BATCH_RATIOS=500, _BATCH_ROWS=10),
        patch.object(summed_loss, "sum_in_batches", wraps=summed_loss.sum_in_batches) as batches,
    ):
        reports["batches"] = [report(batched, shards[-1])]
    # On one device the model has kept its program from before, which takes all rows at once.
    assert batches.called == (jax.device_count() > 1)
    print(json.dumps(reports))
