"""Coverage, false findings and recall of differences between two groups.

Each group has 1,000 rows of 10 items, drawn exactly from a list of all states. The groups' fields
or thresholds always differ; their networks are equal, or differ by 1 in 3 of the 45 edges.
"""

import argparse
import itertools
import time

import liesel.model as lsl
import numpy as np
import pandas as pd

import liesel_dfd as dfd

SITES, ROWS = 10, 1000
PAIRS = np.triu_indices(SITES, 1)
GROUPS = np.repeat(["a", "b"], ROWS)
CHANGED = {3: 1.0, 20: -1.0, 41: 1.0}


class Design:
    def __init__(self, levels, differ):
        rng, self.top = np.random.default_rng(1), levels - 1
        self.family = dfd.Ising() if levels == 2 else dfd.OrdinalMRF(levels)
        self.states = np.array(list(itertools.product(range(levels), repeat=SITES)))
        shared = rng.choice([0, 0.6, -0.6], 45, p=[0.7, 0.2, 0.1]) / self.top**2
        change, own = np.zeros(45), rng.normal(0, 0.3, (2, SITES, self.top))
        change[list(CHANGED)] = differ * np.array(list(CHANGED.values()))
        couplings = shared + np.outer([-0.5, 0.5], change)
        self.chances = [self.listed(*group) for group in zip(own, couplings, strict=True)]
        name = "field" if levels == 2 else "thresholds"
        self.truth = {
            "coupling": shared,
            "coupling_difference": change,
            name: own.mean(0),
            f"{name}_difference": own[1] - own[0],
        }
        self.sparse, self.smooth = (
            lsl.Model([dfd.response(self.family, self.draw(0), by=GROUPS, **prior)])
            for prior in ({"coupling": dfd.spike_and_slab}, {})
        )

    def listed(self, thresholds, coupling):
        """The chance of each state. It shifts the thresholds to keep the items near the middle."""
        pull = sum(np.bincount(ends, coupling, SITES) for ends in PAIRS)
        thresholds -= np.outer(pull * self.top / 2, np.arange(1, self.top + 1))
        y = self.states
        log_q = np.pad(thresholds, ((0, 0), (1, 0)))[np.arange(SITES), y].sum(1)
        weights = np.exp(log_q + (y[:, PAIRS[0]] * y[:, PAIRS[1]]) @ coupling)
        return weights / weights.sum()

    def draw(self, seed):
        rng = np.random.default_rng(seed)
        return np.vstack([self.states[rng.choice(len(p), ROWS, p=p)] for p in self.chances])

    def run(self, seed, sample):
        self.sparse.vars["y"].value = self.draw(seed)
        found = dfd.calibrate(self.sparse)
        record = {
            name: abs(found.estimate[name] - true.reshape(found.estimate[name].shape)).ravel()
            < 1.96 * found.std_error[name].ravel()
            for name, true in self.truth.items()
        }
        record |= {"smooth": self.overall_under_normal_priors(found, seed)}
        if sample:
            fit = dfd.fit(self.sparse, seed=seed, ess=200, num_chains=2, show_progress=False)
            selected = dfd.differences(fit, variables="coupling").selected.to_numpy(bool)
            real = self.truth["coupling_difference"] != 0
            record |= {"false": selected[~real].sum(), "found": selected[real].sum()}
            record |= {"sparse": dfd.overall_difference(fit).bayes_factor["coupling"]}
        return record

    def overall_under_normal_priors(self, found, seed):
        """From 1,000 draws of the differences' normal approximation, times their prior."""
        own = found.table().index.str.startswith("coupling_difference")
        precision = np.linalg.inv(found.covariance[np.ix_(own, own)])
        covariance = np.linalg.inv(precision + self.top**2 * np.eye(45))
        mean = covariance @ precision @ found.estimate["coupling_difference"]
        draws = np.random.default_rng(seed).multivariate_normal(mean, covariance, (4, 250))
        table = dfd.overall_difference(self.smooth, {"coupling_difference": draws})
        return table.bayes_factor["coupling"]


def report(design, records):
    table = pd.DataFrame(records)
    covered = np.concatenate([np.mean(list(table[name]), axis=0) for name in design.truth])
    fits = table.dropna()
    row = {"sets": len(table), "coverage": covered.mean(), "worst": covered.min()}
    row |= {"of differences": np.mean(list(table.coupling_difference))}
    row |= {f"normal BF>{k}": (table.smooth > k).mean() for k in (3, 10)}
    row |= {"fits": len(fits), "false": fits.false.mean(), "recall": fits.found.mean() / 3}
    return row | {f"sparse BF>{k}": (fits["sparse"] > k).mean() for k in (3, 10)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first data set")
    parser.add_argument("--every", type=int, default=1, help="sample every so-manieth data set")
    parser.add_argument("--levels", type=int, nargs="+", default=[2, 3])
    options = parser.parse_args()
    designs = {key: Design(*key) for key in itertools.product(options.levels, (False, True))}
    records = {key: [] for key in designs}
    for number in range(options.sets):
        for (levels, differ), design in designs.items():
            own, seed = records[levels, differ], 2 * (options.first + number) + differ
            own.append(design.run(seed, number % options.every == 0))
            if len(own) % 10 == 0 or len(own) == options.sets:
                row = {k: round(float(v), 3) for k, v in report(design, own).items()}
                print(f"{levels} levels, {differ=}, {time.process_time():.0f} s:", row, flush=True)
