"""Linear models on fixed features, and their cross-validation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import Ridge

from keras_selectaugment.data.splits import split_stratified

FOLD_COUNT = 5
FOLD_VARIANCE_FACTOR = 1 + FOLD_COUNT / (FOLD_COUNT - 1)
"""The folds' models share training samples, which correlates their errors (Nadeau and Bengio)."""
MAX_FIT_SAMPLES = 10_000


class LinearModel(NamedTuple):
    kernel: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias

    def rescale(self, scale: np.ndarray | float, offset: np.ndarray | float) -> "LinearModel":
        """Return the model whose outputs are `scale * outputs + offset`."""
        kernel, bias = self.kernel * scale, self.bias * scale + offset
        return LinearModel(kernel.astype("float32"), bias.astype("float32"))


def fit_ridge(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float
) -> LinearModel:
    """Return the weighted least-squares fit of `(N, K)` targets, such as one-hot labels.

    The features are standardized to a total variance of 1, so that one L2 `penalty` suits all.
    """
    mean, std = features.mean(axis=0), features.std(axis=0)
    # The lower bound keeps a feature that hardly varies from being amplified.
    scale = np.maximum(std, 0.1 * std.mean() + 1e-6) * len(std) ** 0.5
    ridge = Ridge(penalty, copy_X=False).fit((features - mean) / scale, targets, weights)
    kernel = np.atleast_2d(ridge.coef_).T / scale[:, None]
    return LinearModel(kernel, ridge.intercept_ - mean @ kernel)


def assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each sample's fold. A group is in one fold, and each class is spread over all."""
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    order = split_stratified(labels[first_indices], seed=0)
    order = order[np.argsort(labels[first_indices][order], kind="stable")]
    return np.argsort(order)[inverse] % FOLD_COUNT


def predict_out_of_fold(
    fit: Callable[[np.ndarray], LinearModel],
    features: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
) -> np.ndarray:
    """Return each sample's outputs under `fit(indices)`, for indices outside its fold."""
    folds, outputs = assign_folds(labels, groups), []
    for fold in np.unique(folds):
        indices = np.flatnonzero((folds != fold) | (folds.max() == 0))  # one group has no others
        indices = indices[split_stratified(labels[indices], 0)[:MAX_FIT_SAMPLES]]
        outputs.append(fit(indices)(features[folds == fold]))
    return np.concatenate(outputs)[np.argsort(np.argsort(folds, kind="stable"))]
