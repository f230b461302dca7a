"""Samples with gaps, clusters or unequal chances, from small networks whose states are listed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr, softmax


@dataclass
class Network:
    sites: int
    levels: int
    seed: int = 0

    @cached_property
    def truth(self):
        """The thresholds, which for two levels are fields, and the couplings."""
        rng, top = np.random.default_rng(self.seed), self.levels - 1
        matrix = np.triu(rng.normal(0.25, 0.4, (self.sites, self.sites)) / top**1.5, 1)
        steps = np.arange(1, self.levels)
        # These keep each item near the middle of its scale.
        own = -np.outer((matrix + matrix.T).sum(1), steps) * top / 2 + 0.3 * steps * (top - steps)
        return own + rng.normal(0, 0.2, own.shape), matrix[np.triu_indices(self.sites, 1)]

    @cached_property
    def states(self):
        return np.indices([self.levels] * self.sites).reshape(self.sites, -1).T

    @cached_property
    def chances(self):
        (own, coupling), (first, second) = self.truth, np.triu_indices(self.sites, 1)
        y = self.states
        alone = np.pad(own, ((0, 0), (1, 0)))[np.arange(self.sites), y].sum(1)
        return softmax(alone + (y[:, first] * y[:, second]) @ coupling)

    def rows(self, rng, count, chances=1.0):
        chances = chances * self.chances
        return self.states[rng.choice(len(chances), count, p=chances / chances.sum())]

    def clustered(self, rng, clusters, size, correlation=0.5):
        """Each row is exactly from the network, and a normal copula ties those of a cluster."""
        label = np.repeat(np.arange(clusters), size)
        shared, own = (rng.normal(size=(count, self.sites)) for count in (clusters, len(label)))
        uniform = ndtr(np.sqrt(correlation) * shared[label] + np.sqrt(1 - correlation) * own)
        joint, y = self.chances.reshape([self.levels] * self.sites), []
        for site in range(self.sites):
            given = joint.sum(tuple(range(site + 1, self.sites)))[tuple(y)].cumsum(-1)
            y.append((given / given[..., -1:] < uniform[:, site, None]).sum(1))
        return np.column_stack(y), label

    def weighted(self, rng, count):
        """A sample that favours high and agreeing answers to the first items, and its weights."""

        def chance(y):
            z = y / (self.levels - 1)
            return np.exp(0.8 * z[:, 0] * z[:, 1] + 0.6 * z[:, 2] - 0.5 * z[:, 3])

        y = self.rows(rng, count, chance(self.states))
        return y, 1 / chance(y)


def blanked(y, gaps):
    return np.where(gaps, np.nan, y)


def by_chance(shape, share, seed=0):
    return np.random.default_rng(seed).random(shape) < share


def by_answers(rng, y, share):
    """Gaps that grow with the first two answers, which are always seen.

    The same patterns go to other rows in each data set, so that compiled code is reused.
    """
    rows, sites = y.shape
    rate = np.linspace(0, 2, rows)[:, None] * share * sites / (sites - 2)
    patterns = np.pad(by_chance((rows, sites - 2), rate), ((0, 0), (2, 0)))
    score = y[:, 0] * y[:, 1] / y.max() ** 2 + y[:, 0] / y.max() + rng.normal(0, 0.5, rows)
    return patterns[score.argsort().argsort()]


def in_turn(shape):
    """A planned design: each row lacks a quarter of the items, or at least one."""
    order = np.random.default_rng(0).random(shape).argsort(1)
    return order < max(1, shape[1] // 4)
