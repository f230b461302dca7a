"""`attach_nuts` where the normal approximation is poor, beside quadrature and plain NUTS."""

import blackjax
import jax
import jax.numpy as jnp
import liesel.goose as gs
import liesel.model as lsl
import numpy as np
import pytest
from helpers import coin_flips, coin_model, fit, ising_rows, model_of, normal, shared
from jax.flatten_util import ravel_pytree
from numpyro.diagnostics import effective_sample_size
from scipy import stats
from workloads import build

import liesel_dfd as dfd
from liesel_dfd._model.supports import bijector_of

pytestmark = pytest.mark.slow


def moments(draws):
    """The mean of each entry, and its Monte Carlo variance."""
    return draws.mean((0, 1)), draws.var((0, 1)) / effective_sample_size(draws)


def plain_nuts(model, start, draws):
    """BlackJAX's own sampler and adaptation, on the model as it is written."""
    interface, state = gs.LieselInterface(model), model.state
    maps = {name: b for name in start if (b := bijector_of(model.vars[name])) is not None}
    first, unravel = ravel_pytree(start | {k: b.inverse(start[k]) for k, b in maps.items()})

    def constrained(x):
        free = unravel(x)
        slopes = (b.forward_log_det_jacobian(free[k], free[k].ndim) for k, b in maps.items())
        return free | {k: b.forward(free[k]) for k, b in maps.items()}, sum(slopes)

    def log_density(x):
        position, log_det = constrained(x)
        return interface.log_prob(interface.update_state(position, state)) + log_det

    @jax.jit
    def chain(key):
        adaptation = blackjax.window_adaptation(
            blackjax.nuts, log_density, initial_step_size=0.01, target_acceptance_rate=0.9
        )
        (point, settings), _ = adaptation.run(key, first, 600)
        step = blackjax.nuts(log_density, **settings).step

        def draw(point, key):
            point = step(key, point)[0]
            return point, constrained(point.position)[0]

        return jax.lax.scan(draw, point, jax.random.split(key, draws))[1]

    return jax.tree.map(lambda a: np.asarray(a)[None], chain(jax.random.key(0, impl="philox4x32")))


def funnel():
    return coin_model(temperature=0.01)


def bounds():
    return build("genes", shared("brca_10.csv").to_numpy(), 1.0)


def leukaemia():
    model = lsl.Model([dfd.response(dfd.Ising(), shared("leukaemia.csv").iloc[:, 2:14])])
    dfd.calibrate(model)
    return model


def horseshoe():
    coupling = np.where(np.arange(15) < 3, 1.5, 0)
    y = ising_rows(np.random.default_rng(0), np.full(6, -1.0), coupling, 300)
    return lsl.Model([dfd.response(dfd.Ising(), y, coupling=dfd.horseshoe, temperature=0.5)])


def more_parameters_than_rows():
    y = np.random.default_rng(0).binomial(1, 0.3, (20, 15))
    model = lsl.Model([dfd.response(dfd.Ising(), y)])
    dfd.calibrate(model)
    return model


@pytest.mark.parametrize("make", [funnel, bounds, leukaemia, horseshoe, more_parameters_than_rows])
def test_quantiles_agree_with_plain_nuts(make):
    model = make()
    ours = fit(model, adaptation=300, posterior=2000)
    ours = {k: v for k, v in ours.items() if model.vars[k].strong}
    start = {k: jnp.asarray(v[0, 0]) for k, v in ours.items()}
    plain = plain_nuts(model, start, 16_000 if make is funnel else 4000)
    ours, plain = (
        np.concatenate([side[k].reshape(*side[k].shape[:2], -1) for k in sorted(ours)], 2)
        for side in (ours, plain)
    )
    cuts = np.quantile(np.concatenate([*ours, *plain]), [0.05, 0.5, 0.95], axis=0)
    (a, noise), (b, more) = (moments(1.0 * (side[:, :, None] < cuts)) for side in (ours, plain))
    scores = (a - b) / np.sqrt(noise + more)
    # A parameter's three quantiles err together, so they count as one degree of freedom.
    size = cuts.shape[1]
    assert np.abs(scores).max() < stats.norm.isf(1e-4 / scores.size)
    assert np.mean(scores**2) < stats.chi2(size).isf(1e-4) / size
    assert np.abs(a - b).max() < 0.06


def test_the_neck_of_the_coins_funnel_matches_quadrature():
    y, temperature = coin_flips(), 0.01
    sigma = fit(coin_model(y, temperature=temperature), posterior=5000)["sigma"]
    sds, means = np.linspace(0, 4, 401)[1:] - 0.005, np.linspace(-3, 3, 61)
    z = np.linspace(-6, 6, 121)
    odds = np.exp(np.clip(means[:, None] + sds[:, None, None] * z, -30, 30))
    log_density = -np.log1p((sds[:, None] / 3) ** 2) - means**2 / 50
    for ones in y.sum(0):
        loss = (len(y) - ones) * (odds**2 - 2 / odds) + ones * (odds**-2 - 2 * odds)
        log_density += np.logaddexp.reduce(-temperature * loss - z**2 / 2, axis=-1)
    below = np.exp(log_density - log_density.max()).sum(1).cumsum()
    for i in (1, 9, 39, 99):
        share, variance = moments(1.0 * (sigma < sds[i] + 0.005))
        assert share == pytest.approx(below[i] / below[-1], abs=4 * np.sqrt(variance))


def test_a_separated_pair_matches_quadrature():
    """Two items that never occur together leave the coupling to its prior on one side."""
    counts = np.array([60, 25, 15])
    y = np.repeat([[0, 0], [1, 0], [0, 1]], counts, axis=0)
    inputs = {"field": normal("field"), "coupling": normal("coupling", scale=10.0)}
    node = dfd.Pseudolikelihood(dfd.Ising(), temperature=1.0, **inputs)
    draws = fit(model_of(y, node), posterior=5000)["coupling"]
    grid = np.linspace(-50, 10, 3001)[1:] - 0.01
    h, single = np.linspace(-3, 1, 201)[:, None], counts[1:].sum()
    loss = (2 * counts[0] + single) * np.logaddexp(0, h) + single * (np.logaddexp(0, h + grid) - h)
    below = np.exp(loss.min() - loss - h**2 / 12.5 - grid**2 / 200).sum(0).cumsum()
    for i in np.searchsorted(below / below[-1], [0.01, 0.5, 0.99]):
        share, variance = moments(1.0 * (draws < grid[i] + 0.01))
        assert share == pytest.approx(below[i] / below[-1], abs=4 * np.sqrt(variance))
