"""The linear head: a pretrained network's new last layer, fitted on its unchanged features.

With few images it is about as good as fine-tuning, and otherwise it is where fine-tuning starts
(Kumar et al. 2022).
"""

import math

import keras
import numpy as np
from keras import ops

from keras_selectaugment.analysis import linear
from keras_selectaugment.analysis.linear import MAX_FIT_SAMPLES, LinearModel, fit_ridge
from keras_selectaugment.analysis.scores import BaseScores
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.data import Data, Split
from keras_selectaugment.data.splits import split_stratified
from keras_selectaugment.model import SelectAugment
from keras_selectaugment.runs import inference
from keras_selectaugment.runs.directory.run import Outcome, Run
from keras_selectaugment.runs.tasks import RunTask

L2_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
MAX_CROSS_VALIDATED_COUNT = 3000
"""With more images, the test split gives a narrow interval, and costs the head little."""


def load_features(
    run: Run, split: Split, classifier: keras.Model | None = None
) -> np.ndarray | None:
    """Return the run's cached features of `split`. `classifier` computes those that are missing."""
    cache = run.read_arrays("features")
    digests, features = cache.get("digests", split.digests[:0]), cache.get("features")
    if (is_new := ~np.isin(split.digests, digests)).any():
        if classifier is None:
            return None
        network = inference.build_network(classifier)
        (new,) = inference.predict_split(network, split.take(is_new), "features")
        digests = np.concatenate([digests, split.digests[is_new]])
        features = new if features is None else np.concatenate([features, new])
        run.write_arrays("features", digests=digests, features=features)
    assert features is not None
    order = np.argsort(digests)
    return features[order[np.searchsorted(digests, split.digests, sorter=order)]]


def fit_head(features: np.ndarray, samples: Split, task: RunTask) -> LinearModel:
    """Return a ridge regression whose penalty and calibration are chosen by cross-validation."""
    subset = split_stratified(samples.labels, 0)[: max(MAX_FIT_SAMPLES, 2 * len(task.names))]
    features, samples = features[subset], samples.take(subset)
    targets, weights = task.encode_targets(samples), task.compute_weights(samples)
    scale, _ = task.compute_target_transform(samples)

    def evaluate_penalty(penalty: float) -> tuple[float, float, np.ndarray]:
        def fit_fold(indices: np.ndarray) -> LinearModel:
            return fit_ridge(features[indices], targets[indices], weights[indices], penalty)

        outputs = linear.predict_out_of_fold(fit_fold, features, samples.labels, samples.groups)
        return weights @ np.square((outputs - targets) / scale).sum(axis=1), penalty, outputs

    _, penalty, outputs = min(map(evaluate_penalty, L2_PENALTIES))
    return fit_ridge(features, targets, weights, penalty).rescale(*task.calibrate(outputs, samples))


def cross_validate_head(features: np.ndarray, samples: Split, task: RunTask) -> BaseScores:
    """Score each sample by a head whose fit, penalty and calibration did not see its group."""

    def fit_fold(indices: np.ndarray) -> LinearModel:
        return fit_head(features[indices], samples.take(indices), task)

    outputs = linear.predict_out_of_fold(fit_fold, features, samples.labels, samples.groups)
    return task.score(outputs, samples)


def build_head_outcome(
    model: SelectAugment, run: Run, data: Data, task: RunTask, may_use_test: bool
) -> tuple[Outcome, np.ndarray]:
    """Give `model` the head of every image that it may train on. Also return all features."""
    samples = data.join_splits()
    features = load_features(run, samples, model.classifier)
    assert features is not None
    is_cross_validated = may_use_test and len(samples) <= MAX_CROSS_VALIDATED_COUNT
    count = len(samples) - (0 if is_cross_validated else len(data.test))
    trained = samples.take(slice(count))
    head = fit_head(features[:count], trained, task)
    inference.find_last_layer(model.classifier).layer.set_weights(head)
    order = split_stratified(trained.labels, 0)[:MAX_FIT_SAMPLES]
    references, unknown_mask = inference.build_references((features[order], trained.groups[order]))
    if is_cross_validated:
        scores = cross_validate_head(features, samples, task)
        unknown_mask = unknown_mask[np.argsort(order)]
    else:
        scores = task.score(head(features[count:]), data.test)
        unknown_mask = ops.convert_to_numpy(references.flag_unknown(features[count:]))
    record = {"kept": "probe", "model_epochs": 0, "is_cross_validated": is_cross_validated}
    return Outcome(model, trained, references, scores, unknown_mask, record), features


def initialize_last_layer(
    classifier: keras.Model, head: LinearModel, data: Data, task: RunTask
) -> None:
    """Start fine-tuning from `head`, which was fitted on the training split alone."""
    source, layers = inference.find_last_layer(classifier), flatten_layers(classifier)
    if any(isinstance(each, keras.layers.BatchNormalization) and each.trainable for each in layers):
        # Training normalizes with batch statistics, and so computes other features.
        samples, features = data.train.sample(MAX_FIT_SAMPLES), []
        batch_count = math.ceil(len(samples) / task.settings.batch_size)
        for indices in np.array_split(np.arange(len(samples)), batch_count):
            images = samples.take(indices).arrays()[0].astype("float32")
            _, batch = source.extract_features(lambda x: classifier(x, training=True), images)
            features.append(ops.convert_to_numpy(batch))
        head = fit_head(np.vstack(features), samples, task)
    source.layer.set_weights(head)
