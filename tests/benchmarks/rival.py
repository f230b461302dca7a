"""The benchmark workloads as an expert would write them in NumPyro, without liesel_dfd.

Each workload states its priors and returns the summed DFD. With `by_hand` its log-ratios are
derived on paper; without, log q is evaluated at every neighbour of every row.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro import sample
from numpyro.infer import MCMC, NUTS, init_to_median


def symmetric(upper, size):
    matrix = jnp.zeros((size, size)).at[np.triu_indices(size, 1)].set(upper)
    return matrix + matrix.T


def binary_loss(flip):
    """The DFD, from log q(y with one site flipped) - log q(y)."""
    return jnp.sum(jnp.exp(2 * flip) - 2 * jnp.exp(-flip))


def count_loss(y, down, up):
    """The DFD, from log q(y - 1) - log q(y) and log q(y) - log q(y + 1) at each site."""
    return jnp.sum(jnp.where(y > 0, jnp.exp(2 * down), 0) - 2 * jnp.exp(up))


def cmp_loss(y, log_rate, dispersion):
    down, up = (dispersion * jnp.log(k) - log_rate for k in (jnp.maximum(y, 1), y + 1))
    return count_loss(y, down, up)


def changes(log_q, y, moved):
    """The change in each row's log q when one site at a time takes its value from `moved`."""

    def of_row(row, new):
        return jax.vmap(log_q)(jnp.where(np.eye(len(row), dtype=bool), new, row)) - log_q(row)

    return jax.vmap(of_row)(y, moved)


def generic_binary_loss(log_q, y):
    return binary_loss(changes(log_q, y, 1 - y))


def generic_count_loss(log_q, y):
    return count_loss(y, changes(log_q, y, jnp.maximum(y - 1, 0)), -changes(log_q, y, y + 1))


def coins(y, by_hand):
    mu, sigma = sample("mu", dist.Normal(0, 5)), sample("sigma", dist.HalfCauchy(3))
    z = sample("z", dist.Normal(jnp.zeros(y.shape[1]), 1))
    alpha = numpyro.deterministic("alpha", mu + sigma * z)
    if by_hand:
        return binary_loss((1 - 2 * y) * alpha)
    return generic_binary_loss(lambda row: alpha @ row, y)


def sales(y, by_hand):
    log_rate, dispersion = jnp.log(sample("rate", dist.Chi2(3))), sample("dispersion", dist.Chi2(3))
    if by_hand:
        return cmp_loss(y, log_rate, dispersion)
    return generic_count_loss(lambda row: row[0] * log_rate - dispersion * gammaln(row[0] + 1), y)


def lattice(y, by_hand):
    theta = sample("theta", dist.Chi2(3))
    path = np.eye(10, k=1) + np.eye(10, k=-1)
    adjacent = np.kron(path, np.eye(10)) + np.kron(np.eye(10), path)
    if by_hand:
        spins = 2 * np.asarray(y) - 1
        return binary_loss(jnp.asarray(-2 * spins * (spins @ adjacent)) / theta)
    return generic_binary_loss(lambda row: (2 * row - 1) @ adjacent @ (row - 0.5) / theta, y)


def network(y, by_hand):
    sites = y.shape[1]
    field = sample("field", dist.Normal(jnp.zeros(sites), 2))
    upper = sample("coupling", dist.Normal(jnp.zeros(sites * (sites - 1) // 2), 0.5))
    matrix = symmetric(upper, sites)
    if by_hand:
        return binary_loss((1 - 2 * y) * (field + y @ matrix))
    return generic_binary_loss(lambda row: (field + row @ matrix / 2) @ row, y)


def genes(y, by_hand):
    sites = y.shape[1]
    field = sample("field", dist.Normal(jnp.zeros(sites), 1))
    dispersion = sample("dispersion", dist.HalfNormal(jnp.ones(sites)))
    upper = sample("repulsion", dist.HalfNormal(jnp.full(sites * (sites - 1) // 2, 0.02)))
    matrix = symmetric(upper, sites)
    if by_hand:
        return cmp_loss(y, field - y @ matrix, dispersion)
    return generic_count_loss(
        lambda row: (field - row @ matrix / 2) @ row - dispersion @ gammaln(row + 1), y
    )


LOSSES = {f.__name__: f for f in (coins, sales, lattice, network, genes)}


def model(workload, y, temperature, by_hand=True):
    y = jnp.asarray(y, float)
    return lambda: numpyro.factor("dfd", -temperature * LOSSES[workload](y, by_hand))


def fit(workload, y, temperature, *, seed, warmup, draws, by_hand, chains, dense):
    """Draws of four chains by name. Parallel chains need four JAX devices."""
    # From NumPyro's default random start the loss of `genes` overflows.
    start = init_to_median(num_samples=1000)
    kernel = NUTS(model(workload, y, temperature, by_hand), init_strategy=start, dense_mass=dense)
    mcmc = MCMC(
        kernel,
        num_warmup=warmup,
        num_samples=draws,
        num_chains=4,
        chain_method=chains,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(seed))
    return jax.device_get(mcmc.get_samples(group_by_chain=True))
