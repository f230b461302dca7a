"""What the plots share: axes, colours that follow the style, and labels shown as typed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

# Okabe and Ito's hues, which colour-blind readers tell apart, at a lightness that shows on
# both white and black.
BLUE, ORANGE, GREY = "#2b8cce", "#e06c10", "#8c8c8c"
SERIES = (BLUE, ORANGE, "#009e73", "#cc79a7", "#b8a000", "#56b4e9", GREY)
MARKERS = "osD^vPX<>*"
# Keeps dollar signs and underscores in users' names from being read as formulas.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    """The given axes, or those of a new figure of this size in inches."""
    import matplotlib.axes
    import matplotlib.pyplot as plt

    if ax is None:
        return plt.subplots(figsize=(width, height), layout="compressed")[1]
    if not isinstance(ax, matplotlib.axes.Axes):
        raise TypeError(f"`ax` must be one Matplotlib axes, but got {type(ax).__name__}.")
    return ax


def ink(ax: Axes) -> Any:
    """The colour of text in the style of these axes."""
    return ax.xaxis.label.get_color()


def size_in_points(ax: Axes) -> np.ndarray:
    return np.asarray(ax.bbox.size) * 72 / ax.figure.dpi


def font_size(ax: Axes, room: float) -> float:
    """The style's size, or less if lines of text are only `room` points apart."""
    return float(np.clip(0.85 * room, 3, float(ax.xaxis.label.get_fontsize())))


def label_rows(ax: Axes, labels: Sequence[str]) -> None:
    """Name the positions 0, 1, ... from the top down."""
    size = font_size(ax, size_in_points(ax)[1] / len(labels))
    ax.set_yticks(range(len(labels)), labels, fontsize=size, **AS_TYPED)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def legend(ax: Axes, handles: Sequence[Any], labels: Sequence[str], **options: Any) -> None:
    """A legend that by default lies beside the axes, where it hides nothing."""
    options = options or {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
    made = ax.legend(handles, labels, frameon=False, fontsize="small", **options)
    for text in [*made.get_texts(), made.get_title()]:
        text.set(color=ink(ax), **AS_TYPED)


def percent(level: float) -> str:
    return f"{100 * level:g}%"
