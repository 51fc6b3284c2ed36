"""The harm of the random layers inside a user's network, and whether one destroys labels.

A network that trains under a flip of two mirrored classes learns to ignore the flip, so the flip
does it no harm. Only a classifier that has not trained under the layer can show what is lost.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment import Augmentation
from keras_selectaugment.augment.base import labels_kept
from keras_selectaugment.backend.hooks import forward_hook
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.selectors.adaptive.estimates import estimate_harm
from keras_selectaugment.selectors.adaptive.report import NetworkLayer, summarize_estimate
from keras_selectaugment.selectors.monitoring import Samples
from keras_selectaugment.tasks import Classification
from keras_selectaugment.tasks.base import ClassScores
from keras_selectaugment.training.step import Step

SAMPLE_COUNT = 256
_BATCH_SIZE = 32
_THUMBNAIL_SIZE = 16, 16
_MIN_SWAPPED_FRACTION = 0.2  # of two classes' images; a random flip swaps half of them
_MAX_PAIR_ACCURACY = 0.75  # of the network, which is at most 0.5 on two inseparable classes


def find_random_layers(network: keras.Layer) -> list[keras.Layer]:
    """Return the outermost augmentation layers of Keras or of this package in `network`."""
    names = [n for n in dir(keras.layers) if n.startswith(("Rand", "AugMix", "Solarization"))]
    types = Augmentation, *(getattr(keras.layers, name) for name in names)
    layers = flatten_layers(network, types=types)
    inner_ids = {id(inner) for layer in layers for inner in flatten_layers(layer)[1:]}
    return [layer for layer in layers if id(layer) not in inner_ids]


def _score_samples(
    model: keras.Model, step: Step, samples: Samples, layer: keras.Layer, is_active: bool
) -> tuple[ClassScores, np.ndarray]:
    """Return the scores at inference, with or without `layer`, and thumbnails of its outputs."""
    copy = type(layer).from_config(layer.get_config() | {"seed": 0})  # its seeds are not the run's
    forward, thumbnails, scores = model.build_inference_function(ops.convert_to_tensor), [], []

    def replace_outputs(inputs: Any, outputs: Any) -> Any:
        outputs = copy(inputs, training=True) if is_active else outputs
        resized = ops.image.resize(ops.cast(outputs, "float32"), _THUMBNAIL_SIZE, antialias=True)
        thumbnails.append(ops.convert_to_numpy(resized).reshape(len(resized), -1))
        return outputs

    for indices in itertools.batched(range(len(samples)), _BATCH_SIZE):
        x, y, _ = samples.take(np.array(indices)).data
        x, y = keras.tree.map_structure(ops.convert_to_tensor, (x, y))
        with forward_hook(layer, replace_outputs):
            outputs = forward(step.layout.select_inputs(x))
        targets = step.task.build_targets(y, labels_kept(step.get_images(x)))
        batch_scores = step.task.compute_class_scores(targets, outputs)
        scores.append(list(map(ops.convert_to_numpy, batch_scores)))
    pixels = np.array([*itertools.chain(*thumbnails)])  # empty if the layer is never called
    return ClassScores(*map(np.concatenate, zip(*scores, strict=True))), pixels


def find_swapped_classes(
    labels: np.ndarray, is_correct: np.ndarray, clean: np.ndarray, changed: np.ndarray
) -> tuple[int, int] | None:
    """Return two classes that the network confuses, and that `changed` turns into each other.

    An image's class is taken to be that of the nearest other `clean` thumbnail.
    """

    def predict_labels(queries: np.ndarray) -> np.ndarray:
        distances = np.square(clean).sum(axis=1) - 2 * queries @ clean.T
        np.fill_diagonal(distances, np.inf)
        return labels[distances.argmin(axis=1)]

    before, after = (np.sort([labels, predict_labels(each)], axis=0).T for each in (clean, changed))
    pairs, counts = np.unique(after[after[:, 0] != after[:, 1]], axis=0, return_counts=True)
    for pair, count in sorted(zip(pairs, counts, strict=True), key=lambda item: -item[1]):
        is_member, clean_count = np.isin(labels, pair), (before == pair).all(axis=1).sum()
        margin = max(3 * np.sqrt(count + clean_count), _MIN_SWAPPED_FRACTION * is_member.sum())
        if count - clean_count > margin and is_correct[is_member].mean() < _MAX_PAIR_ACCURACY:
            return tuple(pair.tolist())
    return None


def measure_layers(
    model: keras.Model, step: Step, samples: Samples, get_class_name: Callable[[int], str]
) -> Iterator[NetworkLayer]:
    """Yield what each random layer of the classifier does to `samples`."""
    for layer in find_random_layers(model.classifier):
        clean, clean_pixels = _score_samples(model, step, samples, layer, is_active=False)
        changed, pixels = _score_samples(model, step, samples, layer, is_active=True)
        drop = np.sum(clean.weight * (clean.value - changed.value), axis=1)
        exposure = np.sum(clean.weight * (clean.value - clean.chance), axis=1)
        pair = None
        is_single_label = isinstance(step.task, Classification) and not step.task.is_multi_label
        if is_single_label and len(pixels) == len(samples):  # a shared layer has more outputs
            pair = find_swapped_classes(clean.classes[:, 0], clean.is_correct, clean_pixels, pixels)
        harm = summarize_estimate(*estimate_harm(drop, exposure, np.ones(len(samples))))
        yield NetworkLayer(layer.name, *harm, tuple(map(get_class_name, pair or ())))
