"""What the plots share: axes, colours that follow the style, and labels shown as typed."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb, to_rgb
from matplotlib.legend import Legend

from ..sites import Communities

# Okabe and Ito's hues, which colour-blind readers tell apart, at a lightness that shows on
# both white and black.
BLUE, ORANGE, GREY = "#2b8cce", "#e06c10", "#8c8c8c"
SERIES = (BLUE, ORANGE, "#009e73", "#cc79a7", "#b8a000", "#56b4e9", GREY)
_COMMUNITIES = ["#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#6a5acd"]
_COMMUNITIES += ["#e6d520", "#d5401e", "#8fc93a", "#8c564b", "#00c5c5"]
MARKERS = "osD^vPX<>*"
# Keeps dollar signs and underscores in users' names from being read as formulas.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    """The given axes, or those of a new figure of this size in inches."""
    if ax is None:
        return plt.subplots(figsize=(width, height), layout="compressed")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"`ax` must be one Matplotlib axes, but got {type(ax).__name__}.")
    return ax


def ink(ax: Axes) -> Any:
    """The colour of text in the style of these axes."""
    return ax.xaxis.label.get_color()


def tint(ax: Axes, colour: Any, share: float) -> np.ndarray:
    """An opaque mix of a colour with the background."""
    return share * np.array(to_rgb(colour)) + (1 - share) * np.array(to_rgb(ax.get_facecolor()))


def community_colours(communities: Communities) -> np.ndarray:
    """A colour for each community, and last one for the sites that are in none."""
    count = len(communities.names)
    colours: list[Any] = _COMMUNITIES[:count]
    if count > len(colours):
        colours = [hsv_to_rgb((k / count, 0.8, 0.95 - 0.3 * (k % 2))) for k in range(count)]
    return np.array([*map(to_rgb, colours), to_rgb("#c4c4c4")])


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
    as_typed(ax, ax.legend(handles, labels, frameon=False, fontsize="small", **options))


def as_typed(ax: Axes, legend: Legend) -> Legend:
    for text in [*legend.get_texts(), legend.get_title()]:
        text.set(color=ink(ax), **AS_TYPED)
    return legend


def title(ax: Axes, text: str) -> None:
    """On more lines where the axes are narrow. A letter is about half the font's size wide."""
    letters = max(24, int(size_in_points(ax)[0] / (0.5 * float(ax.xaxis.label.get_fontsize()))))
    lines = [line.replace(": ", ":\n", len(line) > letters) for line in text.split("\n")]
    ax.set_title("\n".join(lines), fontsize="medium", **AS_TYPED)


def percent(level: float) -> str:
    return f"{100 * level:g}%"


def group_prefix(group: Any) -> str:
    """What goes before the title of one group's figure."""
    return "" if group is None else f"{group}\n"


def shortened(text: str, letters: int) -> str:
    """Cut in the middle, since the items of a questionnaire often begin alike."""
    half = letters // 2
    return text if len(text) <= letters else f"{text[:half]}…{text[1 - half :]}"
