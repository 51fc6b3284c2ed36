"""The linear head: a pretrained network's new last layer, fitted first (Kumar et al. 2022).

A small data set gives too few steps, at a learning rate that preserves the backbone, to train that
layer from random weights.
"""

from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from keras_selectaugment.analysis.linear import fit_linear_classifier
from keras_selectaugment.analysis.scores import Scores, compute_balanced_weights
from keras_selectaugment.backend.hooks import record_calls
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.data import Data, Split
from keras_selectaugment.data.batches import Batches
from keras_selectaugment.runs.settings import Settings
from keras_selectaugment.training.features import get_weighted_layers

MAX_SAMPLE_COUNT = 4096
L2_PENALTIES = (100.0, 10.0, 1.0)
"""Fine-tuning starts from the first: a last layer that is already confident of every training
sample gives the backbone almost no gradient."""


def get_last_layer(classifier: keras.Model) -> keras.Layer:
    images = np.zeros((1, *classifier.input_shape[1:]), "float32")
    return get_weighted_layers(classifier, images)[-1]


def _iterate_features(
    classifier: keras.Model, split: Split, batch_size: int, training: bool = False
) -> Iterator[np.ndarray]:
    """Yield the inputs of the last layer, in batches."""
    batches, last_layer = Batches(split, batch_size), get_last_layer(classifier)
    for index in range(len(batches)):
        with record_calls(last_layer) as calls:
            classifier(batches[index][0].astype("float32"), training=training)
        yield ops.convert_to_numpy(ops.cast(calls[-1].inputs, "float32"))


def fit_linear_head(
    classifier: keras.Model, data: Data, validation: Split, settings: Settings
) -> tuple[list[np.ndarray], np.ndarray]:
    """Initialize the last layer for fine-tuning, and return the best head on `validation`.

    The result is the weights of the whole classifier, and their logits on `validation`.
    """
    train = data.train.sample(max(MAX_SAMPLE_COUNT, 2 * data.num_classes))
    sample_weight = compute_balanced_weights(train.labels) if settings.balance_classes else None

    def fit_heads(
        penalties: tuple[float, ...], training: bool
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        features = np.vstack([*_iterate_features(classifier, train, settings.batch_size, training)])
        return [
            fit_linear_classifier(features, train.labels, data.num_classes, penalty, sample_weight)
            for penalty in penalties
        ]

    heads = fit_heads(L2_PENALTIES, training=False)
    best_index, logits = 1, np.empty((len(heads), 0, data.num_classes))
    if validation:
        batches = _iterate_features(classifier, validation, settings.batch_size)
        logits = np.hstack([[x @ kernel + bias for kernel, bias in heads] for x in batches])
        labels = validation.labels[:MAX_SAMPLE_COUNT]
        scores = (Scores.from_logits(each[:MAX_SAMPLE_COUNT], labels) for each in logits)
        keys = [each.get_ranking_key(settings.balance_classes) for each in scores]
        best_index = keys.index(max(keys))
    last_layer = get_last_layer(classifier)
    last_layer.set_weights(heads[best_index])
    best_weights = classifier.get_weights()

    if any(
        isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        for layer in flatten_layers(classifier)
    ):  # Training normalizes with batch statistics, and so computes other features.
        heads = fit_heads(L2_PENALTIES[:1], training=True)
    last_layer.set_weights(heads[0])
    return best_weights, logits[best_index]
