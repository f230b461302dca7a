"""A mixed network whose normaliser is known, written apart from the package.

It is the conditional Gaussian model in the data's own units: the discrete states are listed, and
the continuous columns are integrated out. An unordered column has its first label as a reference.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import optimize


@dataclass
class ConditionalGaussian:
    sizes: dict  # the number of levels of each discrete column
    unordered: tuple
    continuous: tuple

    def __post_init__(self):
        self.columns = [*self.sizes, *self.continuous]
        self.states = np.array(list(itertools.product(*map(range, self.sizes.values()))))
        self.features = [
            (name, level)
            for name in self.columns
            for level in (range(1, self.sizes[name]) if name in self.unordered else [None])
        ]
        both = itertools.combinations(range(len(self.features)), 2)
        self.pairs = [(a, b) for a, b in both if self.features[a][0] != self.features[b][0]]
        self.levels = [(g, k) for g, size in enumerate(self.sizes.values()) for k in range(1, size)]
        self.size = len(self.pairs) + len(self.levels) + 2 * len(self.continuous)

    def _scores(self, y):
        own = [(y[:, self.columns.index(name)], level) for name, level in self.features]
        return np.stack([x if level is None else x == level for x, level in own], 1).astype(float)

    def statistics(self, y):
        """The parameters are couplings, thresholds, linear terms and precisions, in this order."""
        f, x = self._scores(y), y[:, len(self.sizes) :]
        products = [f[:, a] * f[:, b] for a, b in self.pairs]
        return np.column_stack([*products, *(y[:, g] == k for g, k in self.levels), x, -(x**2) / 2])

    def _parts(self, theta):
        """For each state its log weight and the continuous columns' mean; and their covariance."""
        count = len(self.continuous)
        at_zero = np.pad(self.states, ((0, 0), (0, count)))
        coupling = jnp.zeros((len(self.features),) * 2)
        coupling = coupling.at[*np.transpose(self.pairs)].set(theta[: len(self.pairs)])
        coupling += coupling.T
        precision = jnp.diag(theta[-count:]) - coupling[-count:, -count:]
        pull = theta[-2 * count : -count] + self._scores(at_zero) @ coupling[:, -count:]
        covariance = jnp.linalg.inv(precision)
        means = pull @ covariance
        log_det = jnp.log(jnp.diag(jnp.linalg.cholesky(precision))).sum()
        weights = self.statistics(at_zero) @ theta + jnp.sum(pull * means, 1) / 2 - log_det
        return weights, means, covariance

    def draw(self, rng, theta, rows):
        with jax.enable_x64():
            weights, means, covariance = map(np.asarray, self._parts(jnp.asarray(theta)))
        chances = np.exp(weights - weights.max())
        state = rng.choice(len(chances), rows, p=chances / chances.sum())
        noise = rng.multivariate_normal(0 * means[0], covariance, rows)
        return np.hstack([self.states[state], means[state] + noise])

    def frame(self, y):
        frame = pd.DataFrame(y, columns=self.columns)
        for name, size in self.sizes.items():
            ordered = name not in self.unordered
            frame[name] = pd.Categorical(frame[name].astype(int), range(size), ordered)
        return frame

    @cached_property
    def _derivatives(self):
        def loss(theta, seen):
            return jax.nn.logsumexp(self._parts(theta)[0]) - seen @ theta

        return [jax.jit(function) for function in (loss, jax.grad(loss), jax.hessian(loss))]

    def maximum_likelihood(self, y):
        """The estimate and its covariance."""
        count, seen = len(self.continuous), self.statistics(y).mean(0)
        start, x = np.zeros(self.size), y[:, -count:]
        start[-2 * count :] = np.append(x.mean(0), np.ones(count)) / np.tile(x.var(0), 2)
        value, slope, bend = (partial(function, seen=seen) for function in self._derivatives)
        with jax.enable_x64():
            theta = start
            for _ in range(100):
                step = np.linalg.solve(bend(theta), slope(theta))
                if step @ slope(theta) < 1e-12:
                    return theta, np.linalg.inv(bend(theta)) / len(y)
                while not value(theta - step) < value(theta):
                    step /= 2
                theta = theta - step
        raise optimize.NoConvergence

    def couplings(self, entries, y):
        """The matrix that takes the package's couplings, with these labels, to this model's."""
        scales = dict(zip(self.columns, y.std(0), strict=True))

        def parts(name, level):
            if name in self.continuous:
                return {f"z({name})": 1 / scales[name]}
            return {name: 1} if level is None else {f"{name}[{level}]": 1, f"{name}[0]": -1}

        matrix = np.zeros((len(self.pairs), len(entries)))
        for row, ends in zip(matrix, self.pairs, strict=True):
            first, second = (parts(*self.features[end]) for end in ends)
            for a, b in itertools.product(first, second):
                row[list(entries).index(f"{a}-{b}")] = first[a] * second[b]
        return matrix


CLINIC = ConditionalGaussian({"smoker": 2, "pain": 4, "site": 3}, ("site",), ("age", "weight"))
CLINIC_TRUTH = np.array(
    [
        *(0.4, 0.6, -0.5, 0.04, 0.0),  # smoker with pain, two labels of site, age and weight
        *(0.0, 0.0, 0.025, -0.015),  # pain
        *(0.05, 0.0, -0.03, 0.04),  # each label of site with age and weight
        0.003,
        *(-2.8, -0.1, -0.5, -1.2, -2.8, -1.3),
        *(0.2, 0.35, 0.01, 0.0065),
    ]
)
