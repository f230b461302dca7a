"""Small models on every space, each with a plain NumPy log q written apart from the package."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import comb, lgamma, log

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

import liesel_dfd as dfd


@dataclass
class Case:
    energy: object
    space: object
    shape: tuple
    values: list  # of each site; counts are cut off where no mass is left
    inputs: Callable  # rng -> {name: array}
    log_q: Callable  # NumPy, one observation
    total: int | None = None
    per_row: str | None = None  # an input that may be given for each row

    def states(self):
        states = np.array(list(itertools.product(*self.values)))
        if self.total is not None:
            states = states[states.sum(1) == self.total]
        return states.reshape(-1, *self.shape)

    def chances(self, inputs):
        log_q = np.array([self.log_q(y, **inputs) for y in self.states()])
        weights = np.exp(log_q - log_q.max())
        return weights / weights.sum()

    def draw(self, rng, inputs, rows):
        states = self.states()
        return states[rng.choice(len(states), rows, p=self.chances(inputs))]

    def node(self, kind, inputs, **options):
        return kind(self.energy, space=self.space, **options, **inputs)

    def losses(self):
        return [dfd.DFD, dfd.LogisticRatio, dfd.Pseudolikelihood]


def pair_sum(y, weights, term=np.multiply, pairs=None):
    pairs = pairs or list(itertools.combinations(range(len(y)), 2))
    return sum(w * term(y[g], y[h]) for w, (g, h) in zip(weights, pairs, strict=True))


def log_factorials(y):
    return np.array([lgamma(v + 1) for v in np.ravel(y)])


def grid(y, field, coupling, periodic=False, mask=None):
    height, width = y.shape
    kept = np.ones(y.shape, bool) if mask is None else ~mask
    total = 0.0
    for i, j in zip(*np.nonzero(kept), strict=True):
        total += field(i, j, y[i, j])
        for k, m in ((i + 1, j), (i, j + 1)):
            k, m = (k % height, m % width) if periodic else (k, m)
            if k < height and m < width and kept[k, m]:
                total += coupling * (y[i, j] == y[k, m])
    return total


def normal(**shapes):
    return lambda rng: {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}


def curved(xp):
    """Not an exponential family, and not symmetric in its sites."""

    def log_q(y, a, b):
        y = y.ravel()
        return xp.sum(a * y) - 0.2 * xp.sum(y**2) + b * xp.sin(y[0] * y[-1] + 1.0)

    return log_q


def plain(space, shape, values, total=None):
    inputs = normal(a=len(values), b=())
    return Case(curved(jnp), space, shape, values, inputs, curved(np), total, "a")


def quadratic(xp):
    return lambda y, a, b: a @ y + b * xp.sum(y[1:] * y[:-1]) - xp.sum((y - 1) ** 2) / 4


def polynomial(function, space, values):
    return Case(
        function(jnp), space, (3,), [values] * 3, normal(a=3, b=()), function(np), None, "a"
    )


def mixed(y, field, departures, quadratic, coupling):
    f = [np.eye(3)[y[0]] - 1 / 3, y[1:2], y[2:3], np.eye(2)[y[3]] - 1 / 2, y[4:]]
    products = [np.outer(a, b).ravel() for a, b in itertools.combinations(f, 2)]
    own = [0, 0, *departures][y[2]] + quadratic[0] * (y[4] - 1) ** 2
    return field @ np.concatenate(f) + own + coupling @ np.concatenate(products)


KINDS = "categorical", "binary", "ordinal", "categorical", "ordinal"
MIXED = dfd.encode(np.arange(4)[:, None] % [3, 2, 4, 2, 3], kind="mixed").space
MIXED = replace(MIXED, kinds=KINDS)
EDGES = [(0, 1), (3, 1), (2, 3)]
MASK = np.array([[False, False, True], [False, False, False]])
SIZES = np.array([3, 5, 4])

CASES = {
    "binary": plain(dfd.Binary(), (2, 2), [range(2)] * 4),
    "cyclic": plain(dfd.Cyclic(4), (2,), [range(4)] * 2),
    "categorical": plain(dfd.Categorical(3), (2,), [range(3)] * 2),
    "ordinal": plain(dfd.Ordinal([3, 2, 5]), (3,), [range(3), range(2), range(5)]),
    "counts": plain(dfd.Counts(), (2,), [range(16)] * 2),
    "linear": polynomial(lambda xp: lambda y, a, b: (a + b) @ y, dfd.Binary(), range(2)),
    "quadratic": polynomial(quadratic, dfd.Cyclic(4), range(4)),
    "cubic": polynomial(
        lambda xp: lambda y, a, b: a @ y + b * y[0] ** 3 / 9, dfd.Ordinal(4), range(4)
    ),
    "fixed_total": plain(dfd.FixedTotal(4), (3,), [range(5)] * 3, total=4),
    "fixed_ones": plain(dfd.FixedTotal(2, maximum=1), (4,), [range(2)] * 4, total=2),
    "ising": Case(
        dfd.Ising(),
        dfd.Binary(),
        (4,),
        [range(2)] * 4,
        normal(field=4, coupling=6),
        lambda y, field, coupling: field @ y + pair_sum(y, coupling),
        per_row="field",
    ),
    "sparse_ising": Case(
        dfd.Ising(edges=EDGES),
        dfd.Binary(),
        (4,),
        [range(2)] * 4,
        normal(field=4, coupling=3),
        lambda y, field, coupling: field @ y + pair_sum(y, coupling, pairs=EDGES),
    ),
    "ordinal_mrf": Case(
        dfd.OrdinalMRF([3, 4, 2]),
        dfd.Ordinal([3, 4, 2]),
        (3,),
        [range(3), range(4), range(2)],
        normal(thresholds=(3, 3), coupling=3),
        lambda y, thresholds, coupling: (
            sum(thresholds[g, v - 1] for g, v in enumerate(y) if v) + pair_sum(y, coupling)
        ),
        per_row="thresholds",
    ),
    "blume_capel": Case(
        dfd.OrdinalMRF([5, 4, 3], blume_capel={0: 2, 2: 0}),
        dfd.Ordinal([5, 4, 3]),
        (3,),
        [range(5), range(4), range(3)],
        normal(field=3, departures=2, quadratic=2, coupling=3),
        lambda y, field, departures, quadratic, coupling: (
            field @ y
            + quadratic @ [(y[0] - 2) ** 2, y[2] ** 2]
            + [0, 0, *departures][y[1]]
            + pair_sum(y, coupling)
        ),
        per_row="field",
    ),
    "mixed": Case(
        dfd.MixedMRF(blume_capel={4: 1}).on(MIXED),
        MIXED,
        (5,),
        [range(size) for size in MIXED.sizes],
        normal(field=8, departures=2, quadratic=1, coupling=24),
        mixed,
        per_row="field",
    ),
    "potts": Case(
        dfd.Potts(3),
        dfd.Categorical(3),
        (3,),
        [range(3)] * 3,
        normal(field=(3, 3), coupling=3),
        lambda y, field, coupling: field[range(3), y].sum() + pair_sum(y, coupling, np.equal),
        per_row="field",
    ),
    "lattice": Case(
        dfd.Lattice(),
        dfd.Binary(),
        (2, 3),
        [range(2)] * 6,
        normal(field=(), coupling=()),
        lambda y, field, coupling: grid(y, lambda i, j, v: field * v, coupling),
    ),
    "torus": Case(
        dfd.Lattice(periodic=True),
        dfd.Binary(),
        (3, 3),
        [range(2)] * 9,
        normal(field=(3, 3), coupling=()),
        lambda y, field, coupling: grid(y, lambda i, j, v: field[i, j] * v, coupling, True),
        per_row="field",
    ),
    "masked_labels": Case(
        dfd.Lattice(3, mask=MASK),
        dfd.Categorical(3),
        (2, 3),
        [range(1 if masked else 3) for masked in MASK.ravel()],
        normal(field=3, coupling=()),
        lambda y, field, coupling: grid(y, lambda i, j, v: field[v], coupling, mask=MASK),
    ),
    "cmp": Case(
        dfd.CMP(),
        dfd.Counts(),
        (),
        [range(80)],
        lambda rng: {
            "log_rate": rng.uniform(0.3, 1.2, ()),
            "dispersion": rng.uniform(0.6, 1.5, ()),
        },
        lambda y, log_rate, dispersion: y * log_rate - dispersion * lgamma(y + 1),
        per_row="log_rate",
    ),
    "count_mrf": Case(
        dfd.CountMRF(),
        dfd.Counts(),
        (2,),
        [range(25)] * 2,
        lambda rng: {
            "field": rng.uniform(0.3, 1, 2),
            "repulsion": rng.uniform(0.05, 0.3, 1),
            "dispersion": rng.uniform(0.8, 1.3, 2),
        },
        lambda y, field, repulsion, dispersion: (
            field @ y - pair_sum(y, repulsion) - dispersion @ log_factorials(y)
        ),
        per_row="field",
    ),
    "hypergeometric": Case(
        dfd.NoncentralHypergeometric(),
        dfd.FixedTotal(),
        (3,),
        [range(size + 1) for size in SIZES],
        lambda rng: {"log_odds": rng.normal(0, 0.5, 2), "sizes": SIZES},
        lambda y, log_odds, sizes: (
            sum(log(comb(m, k)) for m, k in zip(sizes, y, strict=True)) + log_odds @ y[:-1]
        ),
        total=6,
        per_row="log_odds",
    ),
    "exponential": Case(
        dfd.ExponentialFamily(
            lambda y: jnp.array([y.sum(), jnp.abs(y[0] - y[1])]), base=lambda y: -gammaln(y + 1.0)
        ),
        dfd.Ordinal(5),
        (2,),
        [range(5)] * 2,
        normal(natural=2),
        lambda y, natural: natural @ [y.sum(), abs(y[0] - y[1])] - log_factorials(y).sum(),
        per_row="natural",
    ),
}


def neighbours(case, y):
    """For each block: the predecessors, the successors and all other states, by definition."""
    space, flat = case.space, y.ravel()

    def changed(**by):
        new = flat.copy()
        for site, value in by.items():
            new[int(site[1:])] = value
        return new.reshape(y.shape)

    if isinstance(space, dfd.FixedTotal):
        for g, h in itertools.combinations(range(flat.size), 2):
            both = flat[g] + flat[h]
            splits = [v for v in case.values[g] if both - v in case.values[h] and v != flat[g]]
            states = {v: changed(**{f"s{g}": v, f"s{h}": both - v}) for v in splits}
            near = [state for v, state in states.items() if abs(v - flat[g]) == 1]
            yield near, near, list(states.values())
        return
    for g, own in enumerate(flat):
        values = range(10**3) if isinstance(space, dfd.Counts) else case.values[g]
        if isinstance(space, dfd.Categorical) or (space is MIXED and KINDS[g] != "ordinal"):
            down = up = [v for v in values if v != own]
        elif isinstance(space, dfd.Cyclic):
            down, up = [(own - 1) % space.K], [(own + 1) % space.K]
        else:
            down, up = ([v] if v in values else [] for v in (own - 1, own + 1))
        others = [v for v in case.values[g] if v != own]
        yield tuple([changed(**{f"s{g}": v}) for v in group] for group in (down, up, others))


def slow_loss(case, kind, y, inputs):
    """The loss of one observation, straight from the definitions."""
    here, total = case.log_q(y, **inputs), 0.0

    def ratio(state):
        return np.exp(case.log_q(state, **inputs) - here)

    for down, up, others in neighbours(case, np.asarray(y)):
        if kind is dfd.DFD:
            total += sum(ratio(s) ** 2 for s in down) - 2 * sum(1 / ratio(s) for s in up)
        elif kind is dfd.LogisticRatio:
            states = {state.tobytes(): state for state in down + up}
            total += sum(np.log1p(ratio(state)) for state in states.values())
        else:
            total += np.log1p(sum(map(ratio, others)))
    return total
