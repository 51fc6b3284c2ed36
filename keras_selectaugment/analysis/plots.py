"""The figures and their statistics. The keys of a mapping argument name the compared items.

Args:
    labels: Class indices of shape `(N,)`, or one-hot vectors.
    selected: A boolean mask of shape `(N,)`, or for rates also `(snapshot_count, N)`, such as
        `SelectionLog.selected`.
    features: Arrays of shape `(N, feature_count)` for the same samples, from `model.features`.
    class_names: The name of each class index. By default, the indices are shown.
    value_range: The minimum and maximum pixel value.
"""

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from sklearn.manifold import TSNE

from keras_selectaugment.backend.gradients import compute_gradient
from keras_selectaugment.backend.hooks import forward_hook, record_calls
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.data.arrays import to_channels_last, to_single_labels
from keras_selectaugment.rng import Tensor

HIGHLIGHT_COLOR = "tab:orange"


def _is_feature_map(output: Any) -> bool:
    return len(getattr(output, "shape", ())) == 4


def grad_cam(
    classifier: keras.Model, images: np.ndarray, labels: np.ndarray, layer: str | None = None
) -> np.ndarray:
    """Compute each label's Grad-CAM heatmap `(N, H, W)`, from 0 to 1 (Selvaraju et al. 2017).

    Args:
        classifier: A Functional, Sequential or subclassed model. It may contain nested models.
        images: A batch of the classifier's inputs.
        labels: Class indices of shape `(N,)`, or one-hot vectors.
        layer: The name of the layer whose output is explained. Defaults to the last layer whose
            output is a feature map of more than one pixel.
    """
    inputs = ops.convert_to_tensor(np.asarray(images, "float32"))
    leaf_layers = [leaf for leaf in flatten_layers(classifier) if len(flatten_layers(leaf)) == 1]
    with record_calls(*leaf_layers) as calls:
        classifier(inputs, training=False)
    candidates = [call for call in calls if _is_feature_map(call.outputs)]
    if layer:
        candidates = [call for call in candidates if call.layer.name == layer]
    else:
        candidates = [c for c in candidates if to_channels_last(c.outputs[:1])[..., 0].size > 1]
    if not candidates:
        qualifier = f" named {layer!r}" if layer else ""
        raise ValueError(
            f"Grad-CAM requires a 4-D feature map, but no layer{qualifier} of `classifier` "
            "outputs one."
        )
    target_layer, _, feature_maps = candidates[-1]
    target_call_index = sum(call.layer is target_layer for call in candidates) - 1
    labels = to_single_labels(labels)

    def compute_class_score(replacement: Tensor) -> Tensor:
        call_indices = itertools.count()  # A shared layer is called several times.

        def replace_output(_: Any, output: Tensor) -> Tensor:
            is_target = _is_feature_map(output) and next(call_indices) == target_call_index
            return replacement if is_target else output

        with forward_hook(target_layer, replace_output):
            outputs = ops.cast(classifier(inputs, training=False), "float32")
        if outputs.shape[-1] == 1:  # With a single output, the score of class 0 is its negation.
            return ops.sum(outputs[:, 0] * (2.0 * labels - 1).astype("float32"))
        return ops.sum(outputs * ops.one_hot(labels, outputs.shape[-1]))

    gradients = compute_gradient(compute_class_score, feature_maps)
    gradients = to_channels_last(ops.cast(gradients, "float32"))
    activations = to_channels_last(ops.cast(feature_maps, "float32"))
    channel_weights = gradients.mean(axis=(1, 2), keepdims=True)
    heatmaps = np.maximum((channel_weights * activations).sum(axis=-1, keepdims=True), 0)
    image_size = to_channels_last(inputs[:1]).shape[1:3]
    heatmaps = ops.image.resize(heatmaps, image_size, data_format="channels_last")
    heatmaps = ops.convert_to_numpy(heatmaps)[..., 0]
    maxima = heatmaps.max(axis=(1, 2), keepdims=True)
    return heatmaps / np.where(maxima > 0, maxima, 1)


def format_label(text: str, width: int = 40) -> str:
    """Wrap `text` to two lines of `width` characters, and escape Matplotlib's mathtext."""
    return textwrap.fill(str(text), width, max_lines=2, placeholder="…").replace("$", r"\$")


def _format_class_name(label: int, class_names: Sequence[str] | None, width: int = 40) -> str:
    return format_label(str(label) if class_names is None else class_names[label], width)


def _create_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def _add_legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    # Matplotlib omits a label that starts with an underscore, so each gets a leading space.
    figure.legend(handles, [f" {name}" for name in names], loc="outside right upper", frameon=False)


def _set_percent_yaxis(axes: Axes) -> None:
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_image(axes: Axes, image: np.ndarray, value_range: tuple[float, float]) -> None:
    low, high = value_range
    pixels = np.clip((np.asarray(image, "float32") - low) / (high - low), 0, 1)
    (pixels,) = to_channels_last(pixels[None])
    pixels = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., 0]
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[])


def plot_preview(
    before: np.ndarray,
    after: np.ndarray,
    selected: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str] | None = None,
    value_range: tuple[float, float] = (0, 255),
) -> Figure:
    """Plot a batch `before` and `after` augmentation. The `selected` images have a frame.

    `model.select(before, labels)` returns `after` as its `images`, and `selected`.
    """
    column_count = min(4, len(before))
    row_count = math.ceil(len(before) / column_count)
    figure = _create_figure(max(2.6 * column_count, 7), 1.4 * row_count + 0.5)
    widths = ([1, 1, 0.2] * column_count)[:-1]  # An empty column separates the pairs.
    cells = figure.add_gridspec(row_count, len(widths), width_ratios=widths)
    for index, label in enumerate(to_single_labels(labels)):
        row, column = divmod(index, column_count)
        left, right = (figure.add_subplot(cells[row, 3 * column + offset]) for offset in (0, 1))
        _draw_image(left, before[index], value_range)
        _draw_image(right, after[index], value_range)
        left.set_title(_format_class_name(label, class_names, 16), fontsize=9)
        if selected[index]:
            right.set_title("selected", fontsize=9, color=HIGHLIGHT_COLOR, fontweight="bold")
            for spine in right.spines.values():
                spine.set(color=HIGHLIGHT_COLOR, linewidth=4)
    figure.suptitle("Each image and the classifier's input. Framed: selected for augmentation.")
    return figure


def plot_ratio(histories: Mapping[str, Mapping[str, Sequence[float]]]) -> Figure:
    """Plot the fraction augmented in each run's `history.history` (Figure 5 of the paper)."""
    figure = _create_figure(8, 4)
    axes = figure.subplots()
    ratios = [history["augment_ratio"] for history in histories.values()]
    lines = [axes.plot(np.arange(len(ratio)) + 1, ratio, ".-", ms=3)[0] for ratio in ratios]
    axes.set(xlabel="Epoch", ylabel="Images augmented")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _set_percent_yaxis(axes)
    _add_legend(figure, lines, [format_label(name) for name in histories])
    return figure


def plot_curves(history: Sequence[Mapping[str, float]]) -> Figure:
    """Plot the loss, the accuracy and the fraction augmented, from the logs of each epoch."""
    figure = _create_figure(9, 3.2)
    titles = {"loss": "Loss", "accuracy": "Accuracy", "augment_ratio": "Images augmented"}
    if history and "accuracy" not in history[0]:  # a regression
        del titles["accuracy"]
    for axes, (metric, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
        for key, label in ((metric, "training, as augmented"), (f"val_{metric}", "validation")):
            points = [(epoch, logs[key]) for epoch, logs in enumerate(history, 1) if key in logs]
            if points:
                axes.plot(*zip(*points, strict=True), ".-", ms=3, label=label)
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if metric != "loss":
            _set_percent_yaxis(axes)
    handles, names = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=2, frameon=False)
    return figure


def plot_confusion(counts: np.ndarray) -> Figure:
    """Plot the confusion matrix `counts[label, prediction]`, with each row normalized."""
    figure = _create_figure(8, 7)
    axes = figure.subplots()
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, format=PercentFormatter(1))
    axes.set(xlabel="Predicted class (in the order of the table above)", ylabel="Label")
    return figure


def plot_selection_rates(
    labels: np.ndarray, selected: np.ndarray, class_names: Sequence[str] | None = None
) -> Figure:
    """Plot the selection rate of each class: of more than 40, the 20 highest and the 20 lowest."""
    rates = sorted(selection_rates(labels, selected).items(), key=lambda item: item[1])
    plotted_rates = rates if len(rates) <= 40 else rates[:20] + rates[-20:]
    figure = _create_figure(7, 1.3 + 0.28 * len(plotted_rates))
    axes = figure.subplots()
    positions = range(len(plotted_rates))
    axes.barh(positions, [rate for _, rate in plotted_rates])
    names = [_format_class_name(label, class_names) for label, _ in plotted_rates]
    axes.set_yticks(positions, names)
    mean_line = axes.axvline(float(np.mean(selected)), color="black", linestyle=":")
    axes.set(xlabel="Images selected for augmentation, in the steps sampled", xlim=(0, None))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    if len(plotted_rates) < len(rates):
        axes.set_title(f"The 20 most and 20 least selected of {len(rates)} classes")
    _add_legend(figure, [mean_line], ["all classes"])
    return figure


def plot_grad_cam(
    classifiers: Mapping[str, keras.Model],
    images: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str] | None = None,
    value_range: tuple[float, float] = (0, 255),
    layer: str | None = None,
) -> Figure:
    """Plot each image next to each classifier's Grad-CAM heatmap (Figure 4 of the paper).

    `classifiers` maps a column title to a model. `images` and `layer` are as for `grad_cam`.
    """
    column_count = len(classifiers) + 1
    figure = _create_figure(1.6 * column_count + 0.4, 1.6 * len(images) + 0.4)
    grid = figure.subplots(len(images), column_count, squeeze=False)
    for row, image, label in zip(grid, images, to_single_labels(labels), strict=True):
        row[0].set_ylabel(_format_class_name(label, class_names, 18), fontsize=9)
        for axes in row:
            _draw_image(axes, image, value_range)
    for column, (name, classifier) in zip(grid.T[1:], classifiers.items(), strict=True):
        column[0].set_title(format_label(name, 20), fontsize=9)
        for axes, heatmap in zip(column, grad_cam(classifier, images, labels, layer), strict=True):
            axes.imshow(heatmap, cmap="jet", alpha=0.45, vmin=0, vmax=1)
    return figure


def plot_tsne(
    features: Mapping[str, np.ndarray], labels: np.ndarray, class_names: Sequence[str] | None = None
) -> Figure:
    """Plot a t-SNE embedding of each set of features (Figures 7 and 8 of the paper).

    As in the paper, only ten classes are plotted: those with the lowest indices.
    """
    labels = to_single_labels(labels)
    classes = np.unique(labels)[:10]
    sample_mask = np.isin(labels, classes)
    figure = _create_figure(4 * len(features) + 1.6, 4.2)
    (row,) = figure.subplots(1, len(features), squeeze=False)
    for axes, (name, values) in zip(row, features.items(), strict=True):
        values = np.asarray(values)[sample_mask]
        points = np.zeros((len(values), 2))
        if np.ptp(values, axis=0).any():  # t-SNE is undefined if all samples are identical.
            perplexity = min(30, (len(values) - 1) / 3)
            points = TSNE(perplexity=perplexity, random_state=0).fit_transform(values)
        handles = [axes.scatter(*points[labels[sample_mask] == label].T, s=9) for label in classes]
        axes.set(title=format_label(name), xticks=[], yticks=[])
    _add_legend(figure, handles, [_format_class_name(label, class_names, 20) for label in classes])
    return figure


def plot_centroid_distances(features: Mapping[str, np.ndarray], labels: np.ndarray) -> Figure:
    """Plot histograms of the distance to the class centroid (Figure 2 of the paper).

    The first of `features`, without augmentation, defines the centroids. Another may be
    `model.features(model.select(x, y).images)`.
    """
    clean = next(iter(features.values()))
    distances = [centroid_distances(values, labels, clean) for values in features.values()]
    bins = np.histogram_bin_edges(np.concatenate(distances), 30)
    figure = _create_figure(8, 4)
    axes = figure.subplots()
    clean_counts, *other_counts = (np.histogram(values, bins)[0] for values in distances)
    handles = [axes.stairs(clean_counts, bins, fill=True, alpha=0.35)]
    handles += [axes.stairs(counts, bins, linewidth=1.5) for counts in other_counts]
    axes.set(xlabel="Distance to the centroid of the class's clean images", ylabel="Images")
    names = [
        f"{format_label(name)} (mean {values.mean():.3g})"
        for name, values in zip(features, distances, strict=True)
    ]
    _add_legend(figure, handles, names)
    return figure


def selection_rates(labels: np.ndarray, selected: np.ndarray) -> dict[int, float]:
    """Return for each class index the fraction of its samples that were selected."""
    labels, sample_rates = to_single_labels(labels), np.atleast_2d(selected).mean(axis=0)
    return {int(label): float(sample_rates[labels == label].mean()) for label in np.unique(labels)}


def centroid_distances(
    features: np.ndarray, labels: np.ndarray, clean: np.ndarray | None = None
) -> np.ndarray:
    """Compute the Euclidean distance from each sample's features to the centroid of its class.

    The centroids are those of `clean`, the features without augmentation, or else of `features`.
    """
    clean = features if clean is None else clean
    classes, class_indices = np.unique(to_single_labels(labels), return_inverse=True)
    centroids = np.stack([clean[class_indices == i].mean(axis=0) for i in range(len(classes))])
    return np.linalg.norm(features - centroids[class_indices], axis=1)
