"""`to_arviz`: the posterior, the data, predictive draws and sampler statistics as a DataTree."""

import logging
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import jax
import liesel.goose as gs
import liesel.model as lsl
import numpy as np

from .._jax.arrays import as_key
from .._model.graph import key_of
from .._model.labels import site_labels
from .._model.nodes import LossNode, loss_node_of
from .check_statistics import kept_sites
from .draws import takes_fit
from .pointwise import pointwise_loss
from .posterior import Posterior
from .simulate import simulate

if TYPE_CHECKING:
    import xarray as xr

logger = logging.getLogger(__name__)

_MOST_LOG_LIKELIHOODS = 250_000_000
# Goose's names for what a kernel reports, and ArviZ's.
_SAMPLE_STATS = {
    "divergent": "diverging",
    "acceptance_prob": "acceptance_rate",
    "treedepth": "tree_depth",
    "leapfrog": "n_steps",
    "energy": "energy",
    "error_code": "error_code",
}


@takes_fit
def to_arviz(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    variables: str | Iterable[str] | None = None,
    draws: int = 200,
    seed: Any = 0,
) -> "xr.DataTree":
    """The results in ArviZ's format, with the data's names as coordinates.

    The groups are ``posterior``, ``observed_data``, ``posterior_predictive`` and, for sampling
    results, ``sample_stats``. Where the loss is the whole likelihood, as `Pseudolikelihood` is with
    one site or independent sites, ``log_likelihood`` has an entry for each row, so that `az.loo`
    and `az.compare` work. Elsewhere they would mislead, and it is left out: use `cross_validate`.

    Parameters
    ----------
    target, results, variables
        As in `summary`. For a model, the data of all its loss nodes are included.
    draws
        The number of predictive data sets, rounded up to a multiple of the chains, with at most
        one for each posterior draw. Their ``chain`` and ``draw`` coordinates name the draws that
        they come from. With 0, the group is left out.
    seed
        For the predictive draws: a whole number or a PRNG key.

    Examples
    --------
    >>> frame = pd.DataFrame({"cough": [1, 0, 0], "fever": [0, 1, 0]})
    >>> model = lsl.Model([dfd.response(dfd.Ising(), frame)])
    >>> tree = dfd.to_arviz(model, {"coupling": np.ones((2, 50, 1))}, draws=0)
    >>> tree["posterior"]["coupling"].coords["edge"].values.tolist()
    ['cough-fever']
    """
    import xarray as xr

    if isinstance(draws, bool) or not isinstance(draws, int | np.integer) or draws < 0:
        raise ValueError(f"`draws` must be a whole number, or 0 for none; got {draws!r}.")
    posterior = Posterior(target, results)
    nodes = [loss_node_of(target)] if isinstance(target, lsl.Var) else posterior.nodes
    chains, length = posterior.leading
    dimensions, labels = _Dimensions(nodes, posterior.model.vars), posterior.labels()
    coords = {"chain": np.arange(chains), "draw": np.arange(length)}
    groups = {
        "posterior": {
            name: dimensions.array(name, value, labels.get(name), coords)
            for name, value in posterior.variables(variables).items()
        },
        "observed_data": {
            key_of(node): dimensions.data(node, _with_gaps(node), {}) for node in nodes
        },
    }
    # Of a model with other data too, a part of the likelihood would pass for the whole.
    others = [
        v for v in posterior.model.observed.values() if v.has_dist and v.dist_node not in nodes
    ]
    if all(map(_is_likelihood, nodes)) and not (others and isinstance(target, lsl.Model)):
        groups["log_likelihood"] = {
            key_of(node): dimensions.array(key_of(node), losses, None, coords)
            for node in nodes
            if (losses := _log_likelihood(node, posterior)) is not None
        }
    if draws:
        count = min(-(-draws // chains), length)
        kept = np.arange(count) * length // count
        some = {name: value[:, kept] for name, value in posterior.draws.items()}
        groups["posterior_predictive"] = {}
        for node, key in zip(nodes, jax.random.split(as_key(seed), len(nodes)), strict=True):
            posterior.require(node.energy_inputs.values(), "Prediction, unless draws=0,")
            moves = any(map(posterior.sources, node.energy_inputs.values()))
            assert node.var is not None
            y = simulate(node.var, some if moves else None, seed=key, draws=chains * count)
            array = dimensions.data(node, y, coords | {"draw": kept})
            groups["posterior_predictive"][key_of(node)] = array
    if isinstance(results, gs.SamplingResults):
        groups["sample_stats"] = {
            name: dimensions.array(name, value, None, coords)
            for name, value in _sample_stats(results).items()
        }
    attrs = {"inference_library": "liesel", "creation_library": "liesel_dfd"}
    datasets = {name: xr.Dataset(group, attrs=attrs) for name, group in groups.items() if group}
    return xr.DataTree.from_dict({name: _without_slashes(data) for name, data in datasets.items()})


def _without_slashes(data: "xr.Dataset") -> "xr.Dataset":
    """A tree reads a slash in a name as a path, so the look-alike division slash replaces it."""
    return data.rename({k: str(k).replace("/", "∕") for k in data.variables if "/" in str(k)})


def _with_gaps(node: LossNode) -> np.ndarray:
    """The data, with rows repeated by their frequencies, as those of `simulate` are."""
    seen = node.observations
    codes = seen.with_gaps
    return codes[seen.rows.repeated()]


def _is_likelihood(node: LossNode) -> bool:
    """Whether there is a log-likelihood for each row, and rows can be left out one at a time."""
    seen = node.observations
    plain = seen.gaps is None and not seen.rows.described
    return plain and node.table().is_likelihood(node.energy_inputs)


def _log_likelihood(node: LossNode, posterior: Posterior) -> np.ndarray | None:
    """Each row's at each draw; None if the draws do not give it, or it is too large to hold."""
    inputs, size = (
        node.energy_inputs.values(),
        np.prod(posterior.leading) * len(node.observations.codes),
    )
    if posterior.missing(inputs) or not any(map(posterior.sources, inputs)):
        return None
    if size > _MOST_LOG_LIKELIHOODS:
        logger.warning(
            f"The log_likelihood of {node.title} is left out: it has {size:,} entries. "
            "Pass fewer draws."
        )
        return None
    return -pointwise_loss(node.var, posterior.draws)


class _Dimensions:
    """Names the axes of arrays, so that those over the same sites or edges line up."""

    def __init__(self, nodes: list[LossNode], taken: Collection[str]) -> None:
        self._shared: dict[str, list[str]] = {}
        for node in nodes:
            prefix, labels = f"{key_of(node)}_" if len(nodes) > 1 else "", site_labels(node)
            shared = {"site": list(labels.names), "other_site": list(labels.names)}
            if (family := node.energy).coupling_name:
                shape = (len(family.pairs(len(labels.names))),)
                shared["edge"] = family.input_labels(family.coupling_name, shape, labels)[0]
            self._shared |= {prefix + k: v for k, v in shared.items() if prefix + k not in taken}

    def array(
        self, name: str, value: np.ndarray, axes: list[Any] | None, leading: dict[str, np.ndarray]
    ) -> "xr.DataArray":
        import xarray as xr

        coords: dict[str, Any] = dict(leading)
        for i, size in enumerate(value.shape[len(leading) :]):
            labels = axes[i] if axes else None
            free = (k for k, known in self._shared.items() if known == labels and k not in coords)
            coords[next(free, f"{name}_dim_{i}")] = np.arange(size) if labels is None else labels
        # A copy, so that editing the tree leaves the results as they are.
        return xr.DataArray(np.array(value), coords, list(coords))

    def data(self, node: LossNode, y: np.ndarray, leading: dict[str, np.ndarray]) -> "xr.DataArray":
        """Data sets of a node, with NaN in masked cells."""
        shape, kept = (-1, *node.observations.site_shape), kept_sites(node)
        y = y.reshape(*map(len, leading.values()), *shape)
        y = y if y.dtype.kind == "f" else y.astype(np.int32, copy=False)
        y = y if kept.all() else np.where(kept, y, np.nan).astype(np.float32)
        axes = [None, list(site_labels(node).names)] if len(shape) == 2 else None
        return self.array(key_of(node), y, axes, leading)


def _sample_stats(results: gs.SamplingResults) -> dict[str, np.ndarray]:
    """The only NUTS or HMC kernel's statistics under ArviZ's names; the others' after theirs."""
    infos = results.get_posterior_transition_infos()
    hamiltonian = [kernel for kernel, info in infos.items() if hasattr(info, "divergent")]
    epochs = [e for e in results.positions.get_epochs() if e.type == gs.EpochType.POSTERIOR]
    # Goose thins the draws and not the transitions, so each draw stands for a run of them.
    runs, begin = [], 0
    for epoch in epochs:
        firsts = begin + epoch.thinning * np.arange(epoch.duration // epoch.thinning)
        runs.append([firsts, firsts + epoch.thinning - 1])
        begin += epoch.duration
    (first, last), stats = np.concatenate(runs, axis=1), {}
    for kernel, info in infos.items():
        prefix = "" if hamiltonian == [kernel] else f"{kernel}_"
        for field, name in _SAMPLE_STATS.items():
            if hasattr(info, field):
                value = np.asarray(getattr(info, field))
                is_problem = field in ("divergent", "error_code")
                stats[prefix + name] = (
                    np.maximum.reduceat(value, first, axis=1) if is_problem else value[:, last]
                )
        if hasattr(info, "treedepth"):
            # Goose's NUTS adds 2 to its error code at the maximum depth.
            deepest = np.asarray(info.error_code) & 2 > 0
            stats[f"{prefix}reached_max_treedepth"] = np.maximum.reduceat(deepest, first, axis=1)
    for flag in ("diverging", "reached_max_treedepth"):
        if flags := [value for name, value in stats.items() if name.endswith(flag)]:
            stats[flag] = np.any(flags, axis=0)
    return stats
