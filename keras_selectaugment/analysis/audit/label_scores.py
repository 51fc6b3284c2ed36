"""Scoring labels by out-of-fold predictions of a linear classifier on fixed features."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from keras_selectaugment.analysis.linear import fit_linear_classifier
from keras_selectaugment.analysis.scores import compute_balanced_weights
from keras_selectaugment.data import Data
from keras_selectaugment.data.splits import split_stratified
from keras_selectaugment.networks import dinov2

FEATURE_RESOLUTION = 98
FOLD_COUNT = 5
MAX_FIT_SAMPLES = 20_000
MIN_CLASS_SIZE = 5
"""Labels of a class with fewer groups are not scored: the other folds have too few."""
PRIOR_ERROR_RATE = 0.1
# Both were chosen on flowers, steel surfaces and traffic signs with a tenth of the labels redrawn.
L2_PENALTY = 100.0
MIN_ERROR_PROBABILITY = 1 / 3
_CHUNK_SIZE = 512


class LabelScores(NamedTuple):
    """For each sample, the odds that its label is wrong, and the likeliest other class."""

    error_odds: np.ndarray
    other_classes: np.ndarray
    other_probabilities: np.ndarray

    @property
    def suspect_mask(self) -> np.ndarray:
        return self.error_odds > MIN_ERROR_PROBABILITY / (1 - MIN_ERROR_PROBABILITY)


def compute_features(data: Data, weights: str | None = None) -> dict[str, np.ndarray]:
    """Return each split's DINOv2-small features. `weights` is a file, by default downloaded."""
    advice = "To look for duplicates only, give --no-check-labels."
    if data.shape[2] not in (1, 3):
        raise ValueError(f"Checking labels needs 1 or 3 channels, not {data.shape[2]}. {advice}")
    batches = (
        split.take(slice(start, start + 32)).arrays()[0]
        for split in data.splits.values()
        for start in range(0, len(split), 32)
    )
    try:
        features = dinov2.compute_features(batches, FEATURE_RESOLUTION, weights)
    except ConnectionError as error:
        raise ConnectionError(f"{dinov2.REPOSITORY} cannot be downloaded. {advice}") from error
    offsets = np.cumsum([len(split) for split in data.splits.values()])
    return dict(zip(data.splits, np.split(features, offsets[:-1]), strict=True))


def assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each sample's fold. A group is in one fold, and each class is spread over all."""
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    order = split_stratified(labels[first_indices], seed=0)
    order = order[np.argsort(labels[first_indices][order], kind="stable")]
    return np.argsort(order)[inverse] % FOLD_COUNT


def _fit_folds(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield for each fold the indices that can be scored, and the other folds' kernel and bias."""
    class_count, folds = labels.max() + 1, assign_folds(labels, groups)
    group_counts = np.bincount(np.unique([labels, groups], axis=1)[0].astype(int))
    is_scored = group_counts[labels] >= MIN_CLASS_SIZE
    for fold in range(FOLD_COUNT):
        fit_indices = np.flatnonzero(folds != fold)
        fit_indices = fit_indices[split_stratified(labels[fit_indices], fold)[:MAX_FIT_SAMPLES]]
        counts = np.bincount(labels[fit_indices], minlength=class_count)
        indices = np.flatnonzero((folds == fold) & is_scored & (counts[labels] > 0))
        if np.count_nonzero(counts) > 1 and len(indices):
            # Without class weights, every sample of a rare class would be suspected.
            weights = compute_balanced_weights(labels[fit_indices])
            kernel, bias = fit_linear_classifier(
                features[fit_indices], labels[fit_indices], class_count, L2_PENALTY, weights
            )
            yield indices, kernel, bias


def _compute_likelihoods(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return `(2, N)`: the probabilities of observing each label as a wrong and as a right one.

    A wrong label is assumed to be uniform over the other classes.
    """
    right = probabilities[np.arange(len(labels)), labels]
    wrong = (1 - right) / (probabilities.shape[1] - 1)
    return np.stack([PRIOR_ERROR_RATE * wrong, (1 - PRIOR_ERROR_RATE) * right])


def _fit_logit_scale(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor of `logits` that maximizes the likelihood of the noisy `labels`."""

    def compute_loss(scale: float) -> float:
        likelihoods = _compute_likelihoods(softmax(scale * logits, axis=1), labels)
        return -np.log(likelihoods.sum(axis=0)).mean()

    return minimize_scalar(compute_loss, bounds=(0, 10), options={"xatol": 0.01}).x


def score_labels(features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> LabelScores:
    """Score each label with a calibrated classifier that was fitted without the sample's group.

    Calibration makes a classifier that is often wrong suspect fewer labels. Duplicates and other
    dependent samples have equal `groups`. A sample that cannot be scored has odds of 0.
    """
    scores = LabelScores(np.zeros(len(labels)), labels.copy(), np.zeros(len(labels)))
    if not (folds := list(_fit_folds(features, labels, groups))):
        return scores
    subsets = [(i[:: len(i) // _CHUNK_SIZE + 1], kernel, bias) for i, kernel, bias in folds]
    scale = _fit_logit_scale(
        np.concatenate([features[indices] @ kernel + bias for indices, kernel, bias in subsets]),
        np.concatenate([labels[indices] for indices, _, _ in subsets]),
    )
    for fold_indices, kernel, bias in folds:
        for indices in np.array_split(fold_indices, len(fold_indices) // _CHUNK_SIZE + 1):
            probabilities = softmax(scale * (features[indices] @ kernel + bias), axis=1)
            wrong, right = _compute_likelihoods(probabilities, labels[indices])
            scores.error_odds[indices] = wrong / np.maximum(right, 1e-300)
            probabilities[np.arange(len(indices)), labels[indices]] = 0
            scores.other_classes[indices] = probabilities.argmax(axis=1)
            scores.other_probabilities[indices] = probabilities.max(axis=1)
    return scores
