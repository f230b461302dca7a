"""The scalar temperature of Matsubara et al. (2024), by bootstrap."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .._core.loss_table import LossTable
from .._estimation.matrices import whitening
from .._estimation.minima import ConvergenceError, box_of
from .._estimation.quasi_newton import Minimum, descend
from .._estimation.surface import Surface
from .._estimation.weights import Weights
from .._jax.program import compiled
from .._model.graph import upstream

# Log-ratios evaluated at once, over all resamples in a batch.
_RATIOS_AT_ONCE = 2**21


def bootstrap_temperature(surface: Surface, fit: Minimum, resamples: int, seed: int) -> float:
    """sum(∇L · ∇log prior + tr ∇²L) / sum |∇L|², at the minimisers of bootstrap resamples."""
    estimates = _refit(surface, fit, resamples, seed)
    own = Weights(own=surface.weight)
    slopes = np.array([surface.at(x, "slope", own) for x in estimates])
    traces = sum(np.trace(surface.hessian(x, own)) for x in estimates)
    temperature = (np.sum(slopes * _prior_slopes(surface, estimates)) + traces) / np.sum(slopes**2)
    if not 0 < temperature < np.inf:
        raise ConvergenceError(
            f"The bootstrap rule gives the temperature {temperature:g} for {surface.node.title}: "
            "the prior outweighs the data, or the resamples do not differ. Use the default method."
        )
    return float(temperature)


def _refit(surface: Surface, fit: Minimum, resamples: int, seed: int) -> np.ndarray:
    table, box = surface.table, box_of(surface.cut)
    rows = round(table.counts.sum())
    if rows < 2:
        raise ValueError(
            f"The bootstrap needs several rows, but {surface.node.title} has one. Use the default "
            "method, which simulates from the fit."
        )
    rng = np.random.default_rng(seed)
    batch = int(np.clip(_RATIOS_AT_ONCE // np.prod(surface.shape), 1, resamples))

    def loss(x: jax.Array, weight: jax.Array) -> jax.Array:
        return jnp.sum(weight * table.losses(surface.inputs(x)))

    start = np.tile(fit.x, (batch, 1))
    with jax.enable_x64():
        example = np.zeros((batch, len(surface.weight)))
        program = compiled(
            jax.vmap(jax.value_and_grad(loss)), start, example, quick=surface.work < 1e4
        )

    def added_up(weights: np.ndarray, x: np.ndarray) -> tuple[float, np.ndarray]:
        with jax.enable_x64():
            values, slopes = map(np.asarray, program(x, weights))
        return values.sum(), slopes

    basis, size = whitening(fit.curvature), 1 + abs(fit.value)
    estimates = []
    for _ in range(0, resamples, batch):
        counts = _resampled_counts(table, rng, batch)
        refits, floor = partial(added_up, counts @ table.incidence), -100 * batch * size
        x = descend(refits, start, box, fit.curvature, tolerance=1e-12 * size, floor=floor)
        slopes = refits(x)[1]
        gains = np.sum((np.where(box.free(x, slopes), slopes, 0) @ basis) ** 2, axis=1)
        # A refit on its way to infinity has a small slope too, but is far from the estimate.
        distances = np.einsum("bi,ij,bj->b", x - fit.x, fit.curvature, x - fit.x)
        ended = (gains < 1e-8 * size) & (distances < 20 * np.median(distances) + 1e3 * len(fit.x))
        if not ended.all():
            raise ConvergenceError(
                f"The loss of {surface.node.title} has no minimum on some bootstrap resamples, "
                "so the scalar rule does not apply. Use the default method."
            )
        estimates.append(x)
    return np.concatenate(estimates)[:resamples]


def _resampled_counts(table: LossTable, rng: np.random.Generator, batch: int) -> np.ndarray:
    """How much each row of the table weighs in each resample, of observations or of clusters."""
    rows = table.observed
    if rows.cluster is not None:
        clusters = rows.cluster.max() + 1
        drawn = rng.multinomial(clusters, np.full(clusters, 1 / clusters), batch)
        return (drawn[:, rows.cluster] * rows.mass()) @ table.members
    copies = table.counts if rows.weights is None else rows.counted
    drawn = rng.multinomial(round(copies.sum()), copies / copies.sum(), batch).astype(float)
    return drawn if rows.weights is None else (drawn * rows.each) @ table.members


def _prior_slopes(surface: Surface, estimates: np.ndarray) -> np.ndarray:
    """The slope of the log prior. A calculated variable has none, and counts as flat."""
    cut, priors = surface.cut, {}
    for node in upstream(surface.node.energy_inputs.values(), cut.shapes):
        var = node.var
        if var is not None and var.name in cut.shapes:
            if var.dist_node is not None:
                priors[var.name] = var.dist_node.init_dist()
            elif var.has_bijected_var and var.bijected_var.dist_node is not None:
                latent = var.bijected_var.dist_node.init_dist()
                priors |= {var.name: latent.distribution} if hasattr(latent, "distribution") else {}

    def log_prior(x: jax.Array) -> jax.Array:
        position = cut.position(x)
        parts = (d.log_prob(position[k].astype(cut.dtypes[k])).sum() for k, d in priors.items())
        return sum(parts, jnp.zeros(()))

    slopes = compiled(jax.vmap(jax.grad(log_prior)), estimates, quick=True)(estimates)
    return np.nan_to_num(np.asarray(slopes), posinf=0, neginf=0)
