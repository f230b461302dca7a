"""`plot_lattice`."""

from typing import Any

import jax
import liesel.model as lsl
import numpy as np

from ..._jax.arrays import as_key
from ..._model.nodes import loss_node_of
from ..check_statistics import kept_sites
from ..draws import takes_fit
from ..posterior import Posterior
from ..simulate import simulate
from . import style
from .style import GREY, Axes

_MOST_KEYS = 12


@takes_fit
def plot_lattice(
    target: lsl.Var | lsl.Model,
    results: Any = None,
    *,
    image: int = 0,
    seed: Any = 0,
    ax: Axes | None = None,
) -> Axes:
    """An observed image, or with `results`, one drawn from the fitted model.

    Labels differ in lightness as well as hue, and masked cells are hatched.

    Parameters
    ----------
    target
        A variable with data of shape (images, height, width), or a model that has one.
    results
        As in `summary`.
    image
        Which of the images.
    seed
        Picks the posterior draw and the image drawn from it.
    ax
        By default, those of a new figure.

    Examples
    --------
    >>> model = lsl.Model([dfd.response(dfd.Lattice(), np.eye(4))])
    >>> dfd.plot_lattice(model).get_title()
    'Observed'
    """
    from matplotlib import colormaps
    from matplotlib.patches import Patch, Rectangle
    from matplotlib.ticker import MaxNLocator

    node = loss_node_of(target)
    seen, kept = node.observations, kept_sites(node)
    if len(seen.shape) != 3:
        raise ValueError(
            f"A lattice has data of shape (images, height, width), but {node.title} has "
            f"{seen.shape}. For a network, use dfd.plot_network."
        )
    if not isinstance(image, int | np.integer) or not 0 <= image < seen.shape[0]:
        raise ValueError(f"`image` must be from 0 to {seen.shape[0] - 1}, but got {image!r}.")
    y = seen.codes.reshape(seen.shape)
    if results is not None:
        posterior = Posterior(target, results)
        posterior.require(node.energy_inputs.values(), "A predictive image")
        pick, key = jax.random.split(as_key(seed))
        at = tuple(np.asarray(jax.random.randint(pick, (2,), 0, np.array(posterior.leading))))
        y = simulate(target, {k: v[at] for k, v in posterior.draws.items()}, seed=key, draws=1)[0]
    highest = node.energy.space.highest
    labels = int(max(y.max(), 1) if highest is None else np.max(highest)) + 1
    ax, colours = style.axes(ax, 5.5, 4.5), colormaps["viridis"].resampled(labels)
    cells = np.ma.masked_array(y[image], ~kept)
    shown = ax.imshow(cells, cmap=colours, vmin=-0.5, vmax=labels - 0.5, interpolation="nearest")
    keys = {}
    if labels <= _MOST_KEYS:
        keys = {str(k): Patch(facecolor=colours(k), edgecolor=GREY) for k in range(labels)}
    else:
        ax.figure.colorbar(shown, ax=ax, location="bottom", shrink=0.7)
    if not kept.all():
        hatched: dict[str, Any] = {"hatch": "////", "fill": False, "edgecolor": GREY}
        ax.add_patch(Rectangle((0, 0), 1, 1, transform=ax.transAxes, zorder=-1, **hatched))
        keys["masked"] = Patch(**hatched)
    if keys:
        style.legend(ax, list(keys.values()), list(keys))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    ax.grid(False)
    ax.set_title("Observed" if results is None else "Posterior predictive draw")
    return ax
