"""The paper's figures for finished runs."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from keras_selectaugment import analysis
from keras_selectaugment.data import Data
from keras_selectaugment.model import SelectAugment
from keras_selectaugment.runs import Run
from keras_selectaugment.runs.builders import build_augmentation
from keras_selectaugment.runs.callbacks import StoredSelectionLog
from keras_selectaugment.runs.figures import load_shared_data, plot_ratios, plot_selections


def _name_runs(runs: Sequence[Run]) -> dict[str, Run]:
    named = {run.path.resolve().name: run for run in runs}
    if len(named) == len(runs):
        return named
    return {f"{count}-{run.path.resolve().name}": run for count, run in enumerate(runs, 1)}


def _plot_feature_shifts(run: Run, model: SelectAugment, data: Data) -> dict[str, Figure]:
    """Plot how far augmentation moves the features of all images, and of the selected ones."""
    log = StoredSelectionLog(run, data)
    if not log.snapshots or run.settings.selector == "none":
        return {}
    augmentation = build_augmentation(run.settings, data.shape)
    augmenter = SelectAugment(model.classifier, augmentation, "all", seed=0)
    indices = np.arange(len(log.x))
    batches = np.array_split(indices, math.ceil(len(indices) / 250))
    augmented = np.concatenate(
        [model.features(augmenter.select(log.x[batch], log.y[batch]).images) for batch in batches]
    )
    clean = model.features(log.x)
    # Each sample takes its decision from one snapshot, so the selected fraction is training's.
    is_selected = log.selected[indices % len(log.snapshots), indices]
    features = {
        "clean": clean,
        "all augmented": augmented,
        "as selected": np.where(is_selected[:, None], augmented, clean),
    }
    return {
        "distances": analysis.plot_centroid_distances(features, log.y),
        "tsne-augmented": analysis.plot_tsne(features, log.y, data.class_names),
    }


def plot_paper_figures(
    runs: Sequence[Run], source: str | None = None
) -> Iterator[tuple[str, Figure]]:
    """Yield with their names the figures that compare `runs`, then those of each run.

    `source` is the path of the data, if it has moved.
    """
    data, named_runs = load_shared_data(runs, source), _name_runs(runs)
    models = {name: run.load_model() for name, run in named_runs.items()}
    yield "ratio", plot_ratios(named_runs)
    classifiers = {name: model.classifier for name, model in models.items()}
    examples = data.test.sample(6).arrays()
    yield "grad-cam", analysis.plot_grad_cam(classifiers, *examples, data.class_names)
    in_first_classes = np.isin(data.test.labels, np.unique(data.test.labels)[:10])
    images, labels = data.test.take(in_first_classes).sample(1000).arrays()
    features = {name: model.features(images) for name, model in models.items()}
    yield "tsne", analysis.plot_tsne(features, labels, data.class_names)
    for name, run in named_runs.items():
        plots = plot_selections(run, data) | _plot_feature_shifts(run, models[name], data)
        for kind, figure in plots.items():
            yield (f"{kind}-{name}" if len(runs) > 1 else kind), figure
