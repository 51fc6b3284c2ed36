"""The paper's figures, for any model. Each `plot_` function returns a Matplotlib figure."""

from keras_selectaugment.analysis.plots import (
    centroid_distances,
    grad_cam,
    plot_centroid_distances,
    plot_grad_cam,
    plot_preview,
    plot_ratio,
    plot_selection_rates,
    plot_tsne,
    selection_rates,
)
from keras_selectaugment.analysis.selection_log import SelectionLog

__all__ = [
    "SelectionLog",
    "centroid_distances",
    "grad_cam",
    "plot_centroid_distances",
    "plot_grad_cam",
    "plot_preview",
    "plot_ratio",
    "plot_selection_rates",
    "plot_tsne",
    "selection_rates",
]
