"""Scoring labels by out-of-fold predictions of a linear classifier on fixed features."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from keras_selectaugment.analysis.linear import LinearModel, fit_ridge, predict_out_of_fold
from keras_selectaugment.analysis.scores import compute_balanced_weights
from keras_selectaugment.data import Data
from keras_selectaugment.networks import dinov2

FEATURE_RESOLUTION = 98
MIN_CLASS_SIZE = 5
"""Labels of a class with fewer groups are not scored: the other folds have too few."""
# Both were chosen on flowers, steel surfaces and traffic signs with a tenth of the labels redrawn.
L2_PENALTY = 1.0
MIN_ERROR_PROBABILITY = 1 / 3
ERROR_RATE_BOUNDS = 0.04, 0.2
"""Without the lower one, a smaller scale of the logits could explain a few wrong labels."""


class LabelScores(NamedTuple):
    """For each sample, the odds that its label is wrong, and the likeliest other class."""

    error_odds: np.ndarray
    other_classes: np.ndarray
    other_probabilities: np.ndarray

    @property
    def suspect_mask(self) -> np.ndarray:
        return self.error_odds > MIN_ERROR_PROBABILITY / (1 - MIN_ERROR_PROBABILITY)


def compute_features(data: Data) -> dict[str, np.ndarray]:
    """Return each split's DINOv2-small features."""
    advice = "To look for duplicates only, give --no-check-labels."
    if data.shape[2] not in (1, 3):
        raise ValueError(f"Checking labels needs 1 or 3 channels, not {data.shape[2]}. {advice}")
    batches = (
        split.take(slice(start, start + 32)).arrays()[0]
        for split in data.splits.values()
        for start in range(0, len(split), 32)
    )
    try:
        features = dinov2.compute_features(batches, FEATURE_RESOLUTION, dinov2.FEATURE_BLOCKS)
    except ConnectionError as error:
        raise ConnectionError(f"{dinov2.REPOSITORY} cannot be downloaded. {advice}") from error
    offsets = np.cumsum([len(split) for split in data.splits.values()])
    return dict(zip(data.splits, np.split(features, offsets[:-1]), strict=True))


def _compute_likelihoods(
    probabilities: np.ndarray, labels: np.ndarray, error_rate: float
) -> np.ndarray:
    """Return `(2, N)`: the probabilities of observing each label as a wrong and as a right one.

    A wrong label is assumed to be uniform over the other classes.
    """
    right = probabilities[np.arange(len(labels)), labels]
    wrong = (1 - right) / (probabilities.shape[1] - 1)
    return np.stack([error_rate * wrong, (1 - error_rate) * right])


def _fit_noise_model(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the likeliest factor of `logits`, and the likeliest fraction of wrong `labels`.

    In clean data that fraction is small, so the classifier's own errors are seldom suspected.
    """

    def compute_loss(parameters: np.ndarray) -> float:
        scale, error_rate = np.exp(parameters)
        likelihoods = _compute_likelihoods(softmax(scale * logits, axis=1), labels, error_rate)
        return -np.log(likelihoods.sum(axis=0)).mean()

    bounds = np.log([(0.1, 100), ERROR_RATE_BOUNDS])
    return np.exp(minimize(compute_loss, np.log([5, 0.05]), bounds=bounds).x)


def score_labels(features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> LabelScores:
    """Score each label with a calibrated classifier that was fitted without the sample's group.

    Calibration makes a classifier that is often wrong suspect fewer labels. Duplicates and other
    dependent samples have equal `groups`. A sample that cannot be scored has odds of 0.
    """
    targets = np.eye(labels.max() + 1, dtype="float32")

    def fit_model(indices: np.ndarray) -> LinearModel:
        # Without class weights a rare class would be suspected, and full ones amplify its noise.
        weights = np.sqrt(compute_balanced_weights(labels[indices]))
        return fit_ridge(features[indices], targets[labels[indices]], weights, L2_PENALTY)

    logits = predict_out_of_fold(fit_model, features, labels, groups).astype("float64")
    group_counts = np.bincount(np.unique([labels, groups], axis=1)[0].astype(int))
    is_scored = group_counts[labels] >= MIN_CLASS_SIZE
    subset = np.flatnonzero(is_scored)[:: len(labels) // 5000 + 1]
    scale, error_rate = _fit_noise_model(logits[subset], labels[subset]) if len(subset) else (0, 0)
    probabilities = softmax(scale * logits, axis=1)
    wrong, right = _compute_likelihoods(probabilities, labels, error_rate)
    probabilities[np.arange(len(labels)), labels] = 0
    odds = is_scored * wrong / np.maximum(right, 1e-300)
    return LabelScores(odds, probabilities.argmax(axis=1), probabilities.max(axis=1))
