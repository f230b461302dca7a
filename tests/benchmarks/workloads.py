"""The five benchmark workloads, as a user of liesel_dfd would write them."""

import jax.numpy as jnp
import liesel.model as lsl
import numpy as np
import tensorflow_probability.substrates.jax.distributions as tfd
from jax.scipy.special import gammaln

import liesel_dfd as dfd


def parameter(name, start, prior, *arguments):
    return lsl.Var.new_param(np.float32(start), lsl.Dist(prior, *arguments), name=name)


def symmetric(upper, size):
    matrix = jnp.zeros((size, size)).at[np.triu_indices(size, 1)].set(upper)
    return matrix + matrix.T


def coins(y, family, temperature):
    mu = parameter("mu", 0, tfd.Normal, 0.0, 5.0)
    sigma = parameter("sigma", 1, tfd.HalfCauchy, 0.0, 3.0)
    z = parameter("z", np.zeros(10), tfd.Normal, 0.0, 1.0)
    alpha = lsl.Var.new_calc(lambda mu, sigma, z: mu + sigma * z, mu, sigma, z, name="alpha")
    if family:
        return y, dfd.DFD(dfd.Ising(), temperature=temperature, field=alpha)
    space = dfd.Binary()
    return y, dfd.DFD(lambda y, alpha: alpha @ y, space=space, temperature=temperature, alpha=alpha)


def sales(y, family, temperature):
    rate, dispersion = (parameter(name, 1, tfd.Chi2, 3.0) for name in ("rate", "dispersion"))
    shared = {"temperature": temperature, "dispersion": dispersion}
    if family:
        return y, dfd.DFD(dfd.CMP(), log_rate=lsl.Var.new_calc(jnp.log, rate), **shared)

    def log_q(y, rate, dispersion):
        return jnp.sum(y * jnp.log(rate) - dispersion * gammaln(y + 1))

    return y, dfd.DFD(log_q, space=dfd.Counts(), rate=rate, **shared)


def lattice(y, family, temperature):
    theta = parameter("theta", 1, tfd.Chi2, 3.0)
    if family:
        coupling = lsl.Var.new_calc(lambda theta: 2 / theta, theta)
        node = dfd.DFD(dfd.Lattice(), temperature=temperature, coupling=coupling)
        return y.reshape(-1, 10, 10), node
    path = np.eye(10, k=1) + np.eye(10, k=-1)
    adjacent = np.kron(path, np.eye(10)) + np.kron(np.eye(10), path)

    def log_q(y, theta):
        return (2 * y - 1) @ adjacent @ (2 * y - 1) / (2 * theta)

    return y, dfd.DFD(log_q, space=dfd.Binary(), temperature=temperature, theta=theta)


def network(y, family, temperature):
    sites = y.shape[1]
    field = parameter("field", np.zeros(sites), tfd.Normal, 0.0, 2.0)
    coupling = parameter("coupling", np.zeros(sites * (sites - 1) // 2), tfd.Normal, 0.0, 0.5)
    if family:
        return y, dfd.DFD(dfd.Ising(), temperature=temperature, field=field, coupling=coupling)

    def log_q(y, field, matrix):
        return field @ y + y @ matrix @ y / 2

    matrix = lsl.Var.new_calc(lambda upper: symmetric(upper, sites), coupling)
    return y, dfd.DFD(
        log_q, space=dfd.Binary(), temperature=temperature, field=field, matrix=matrix
    )


def genes(y, family, temperature):
    sites = y.shape[1]
    repulsion = parameter(
        "repulsion", np.full(sites * (sites - 1) // 2, 0.01), tfd.HalfNormal, 0.02
    )
    shared = {
        "field": parameter("field", np.zeros(sites), tfd.Normal, 0.0, 1.0),
        "dispersion": parameter("dispersion", np.full(sites, 0.7), tfd.HalfNormal, 1.0),
        "temperature": temperature,
    }
    if family:
        return y, dfd.DFD(dfd.CountMRF(), repulsion=repulsion, **shared)

    def log_q(y, field, matrix, dispersion):
        return field @ y - y @ matrix @ y / 2 - dispersion @ gammaln(y + 1)

    matrix = lsl.Var.new_calc(lambda upper: symmetric(upper, sites), repulsion)
    return y, dfd.DFD(log_q, space=dfd.Counts(), matrix=matrix, **shared)


WORKLOADS = {f.__name__: f for f in (coins, sales, lattice, network, genes)}


def build(workload, y, temperature, family=True):
    data, node = WORKLOADS[workload](y, family, temperature)
    return lsl.Model([lsl.Var.new_obs(data, node, name="y")])
