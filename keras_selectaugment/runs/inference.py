"""A network's outputs and features for images, and whether an image is unlike the training ones."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_selectaugment.analysis.scores import BaseScores
from keras_selectaugment.data import Split
from keras_selectaugment.rng import Tensor
from keras_selectaugment.runs.tasks import RunTask
from keras_selectaugment.training.features import FeatureSource, find_feature_source

MAX_BATCH_PIXELS = 2**19
MAX_BATCH_SIZE = 64
MAX_REFERENCE_COUNT = 1024
UNKNOWN_FRACTION = 0.02
"""The fraction of the training images that would be flagged, had they not been references."""


class References(NamedTuple):
    """An image is unknown if its cosine similarity to each of `features` is below `threshold`."""

    features: np.ndarray  # of training images, each of length 1
    threshold: float

    def flag_unknown(self, features: Tensor) -> Tensor:
        similarities = ops.matmul(_normalize(features), self.features.T)
        return ops.max(similarities, axis=1) < float(self.threshold)


def _normalize(features: Tensor) -> Tensor:
    features = ops.convert_to_tensor(features)
    return features * ops.rsqrt(ops.sum(ops.square(features), axis=1, keepdims=True) + 1e-12)


def build_references(*parts: tuple[np.ndarray, np.ndarray]) -> tuple[References, np.ndarray]:
    """Return the first part as references, and each of its samples' flag without its group.

    A part is features and their groups, in random order. The threshold accepts nearly all of each.
    """
    features, groups = (array[:MAX_REFERENCE_COUNT] for array in parts[0])
    features = ops.convert_to_numpy(_normalize(features))
    similarities = []
    for queries, query_groups in parts:
        products = ops.convert_to_numpy(_normalize(queries)) @ features.T
        similarities.append(products.max(1, where=query_groups[:, None] != groups, initial=-1))
    quantiles = [np.quantile(s, UNKNOWN_FRACTION, method="lower") for s in similarities if len(s)]
    threshold = float(min(quantiles)) - 1e-4  # the margin is for rounding
    return References(features, threshold), similarities[0] < threshold


def find_last_layer(classifier: keras.Model) -> FeatureSource:
    images = np.zeros((1, *classifier.input_shape[1:]), "float32")
    return find_feature_source(classifier, images, None)


class _Call(keras.layers.Layer):
    def __init__(self, function: Callable, classifier: keras.Model) -> None:
        super().__init__(dtype="float32")
        self.function, self.classifier = function, classifier

    def call(self, pixels: Tensor) -> dict[str, Tensor]:
        return self.function(pixels)


def build_network(
    classifier: keras.Model, task: RunTask | None = None, references: References | None = None
) -> keras.Model:
    """Return a model from pixels to "outputs" and "features", the inputs of the last layer.

    `task` adds its activated outputs under its `output_name`, and `references` adds "unknown".
    """
    source, forward = find_last_layer(classifier), functools.partial(classifier, training=False)

    def compute_outputs(pixels: Tensor) -> dict[str, Tensor]:
        outputs, features = source.extract_features(forward, pixels)
        result = {"outputs": outputs, "features": features}
        if task:
            result[task.output_name] = task.activation(ops.cast(outputs, "float32"))
        return result | {"unknown": references.flag_unknown(features)} if references else result

    pixels = keras.Input(classifier.input_shape[1:], name="images")
    return keras.Model(pixels, _Call(compute_outputs, classifier)(pixels))


def predict_batches(network: keras.Model, images: Iterable[np.ndarray]) -> Iterator[dict[str, Any]]:
    pixel_count = np.prod(network.input_shape[1:3])
    batch_size = int(np.clip(MAX_BATCH_PIXELS // pixel_count, 1, MAX_BATCH_SIZE))
    for batch in itertools.batched(images, batch_size):
        yield network.predict_on_batch(np.array(batch, "float32"))


def predict_split(network: keras.Model, split: Split, *keys: str) -> list[np.ndarray]:
    """Return the outputs `keys` of `network` for all of `split`, which must not be empty."""
    batches = ([batch[key] for key in keys] for batch in predict_batches(network, split.images()))
    return list(map(np.concatenate, zip(*batches, strict=True)))


def score_split(
    network: keras.Model, task: RunTask, split: Split, references: References | None = None
) -> tuple[BaseScores, np.ndarray | None]:
    """Return the scores, and which samples are unknown. One batch of outputs is in memory."""
    parts, flags, start = [], [], 0
    for batch in predict_batches(network, split.images()):
        samples = split.take(slice(start, start := start + len(batch["outputs"])))
        parts.append(task.score(batch["outputs"], samples))
        if references:
            flags.append(references.flag_unknown(batch["features"]))
    unknown_mask = np.concatenate(list(map(ops.convert_to_numpy, flags))) if flags else None
    return task.scores_type.concatenate(parts), unknown_mask
