"""The figure of `model.report().plot()`."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

_COLUMNS = 3  # at which the longest title fits
_MASK_OPACITY = 0.45
_COORDINATE_COLOR = "lime"


def _format_label(text: str) -> str:
    return textwrap.shorten(text, 48, placeholder="…").replace("$", r"\$")


def _color_masks(masks: np.ndarray) -> np.ndarray:
    """Return translucent RGBA with a color for each class. Class 0 is transparent."""
    classes = masks[..., 0].round().astype(int) if masks.shape[-1] == 1 else masks.argmax(axis=-1)
    colors = colormaps["tab20"]((2 * classes + classes // 10) % 20)
    colors[..., 3] = _MASK_OPACITY * (classes != 0)
    return colors


def _draw_coordinates(axes: Axes, keypoints: np.ndarray, boxes: np.ndarray) -> None:
    axes.autoscale(False)
    x, y = keypoints.T
    axes.scatter(x, y, s=9, color=_COORDINATE_COLOR, edgecolors="black", linewidths=0.4)
    for left, top, right, bottom in boxes[np.isfinite(boxes).all(axis=1)]:
        size = right - left, bottom - top
        axes.add_patch(Rectangle((left, top), *size, fill=False, color=_COORDINATE_COLOR))


def plot_report(
    names: Sequence[str], history: np.ndarray, epoch_count: int, strips: Mapping[str, tuple]
) -> Figure:
    """Plot one strip of example images per operation, and below them the `history`."""
    count = len(names)
    rows = math.ceil(len(strips) / _COLUMNS)
    heights = 1.25 * rows, 1.6 + 0.17 * count
    figure = Figure(figsize=(11, sum(heights)), dpi=110, layout="constrained")
    above, below = np.ravel(np.array(figure.subfigures(2, height_ratios=heights)))
    for index, (name, (strip, masks, keypoints, boxes)) in enumerate(strips.items(), 1):
        axes = above.add_subplot(rows, _COLUMNS, index, xticks=[], yticks=[])
        pixels = strip[..., :3] if strip.shape[-1] >= 3 else strip[..., 0]
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
        if masks is not None:
            axes.imshow(_color_masks(masks), interpolation="nearest")
        if keypoints is not None:
            _draw_coordinates(axes, keypoints - 0.5, boxes - 0.5)  # it centers pixels on integers
        axes.set_title(_format_label(name), fontsize=9)

    epochs, overfitting, *settings = history.T
    rates = np.split(np.array(settings), 2)[1]
    curve, grid = below.subplots(2, sharex=True, height_ratios=(1, 0.17 * count + 0.2))
    curve.set(ylabel="overfitting", ylim=(0, 1))
    if len(epochs):
        edges = [*epochs, epoch_count]
        curve.stairs(overfitting, edges, baseline=None)
        colors = PowerNorm(0.5, 0, 100)
        mesh = grid.pcolormesh(edges, np.arange(count + 1), 100 * rates, norm=colors, cmap="Blues")
        below.colorbar(mesh, ax=grid, label="% of the images")
    grid.set_yticks(np.arange(count) + 0.5, map(_format_label, names), fontsize=8)
    grid.set(xlabel="epoch", ylim=(count, 0))
    return figure
