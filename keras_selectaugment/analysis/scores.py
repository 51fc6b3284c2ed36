"""A classifier's metrics on labelled samples, their uncertainty, and temperature scaling."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import optimize, special, stats

MAX_TEMPERATURE = 20.0


@dataclass(frozen=True, eq=False)
class Scores:
    """Each field has one value for each sample, so the size does not depend on the class count."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray  # The probability of the predicted class.
    loss: np.ndarray
    in_top_5: np.ndarray

    @classmethod
    def from_logits(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        log_p = special.log_softmax(np.asarray(logits, "float64"), axis=1)
        loss = -log_p[np.arange(len(labels)), labels]
        in_top_5 = (log_p > -loss[:, None]).sum(axis=1) < 5
        return cls(labels, log_p.argmax(axis=1), np.exp(log_p.max(axis=1)), loss, in_top_5)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    @property
    def is_correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def accuracy(self) -> float:
        return float(self.is_correct.mean())

    @property
    def balanced_accuracy(self) -> float:
        """The mean recall of the classes that occur."""
        return float(np.average(self.is_correct, weights=compute_balanced_weights(self.labels)))

    def get_ranking_key(self, balanced: bool) -> tuple[float, float]:
        """Return a key that is greater for a higher accuracy or, in a tie, a lower loss."""
        accuracy = self.balanced_accuracy if balanced else self.accuracy
        return round(accuracy, 9), -float(self.loss.mean())

    def compute_interval(self, groups: np.ndarray, balanced: bool) -> tuple[float, float]:
        """Return the 95% interval of the accuracy or the balanced accuracy.

        Samples with the same value in `groups` count as one observation. The interval is Wilson's,
        at Kish's effective sample size for the groups' total weights.
        """
        weights = compute_balanced_weights(self.labels) if balanced else np.ones(len(groups))
        group_weights = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
        effective_size = group_weights.sum() ** 2 / np.square(group_weights).sum()
        return compute_wilson_interval(np.average(self.is_correct, weights=weights), effective_size)

    @property
    def classes(self) -> np.ndarray:
        """The class indices that occur as a label or as a prediction."""
        return np.union1d(self.labels, self.predicted)

    def count_by_class(self, class_indices: np.ndarray) -> np.ndarray:
        """Return how often each of `classes` occurs in `class_indices`."""
        classes = self.classes
        return np.bincount(np.searchsorted(classes, class_indices), minlength=len(classes))

    def compute_confusion_matrix(self) -> np.ndarray:
        """Return dense counts, indexed by the label's and the prediction's index in `classes`."""
        levels = self.classes, self.classes
        return stats.contingency.crosstab(self.labels, self.predicted, levels=levels).count

    def get_confused_pairs(self, count: int) -> list[tuple[tuple[int, int], int]]:
        """Return the `count` most frequent wrong (label, prediction) pairs, with their counts."""
        is_wrong = ~self.is_correct
        pairs = zip(self.labels[is_wrong], self.predicted[is_wrong], strict=True)
        return Counter(pairs).most_common(count)

    def get_misclassified_indices(self, count: int) -> np.ndarray:
        """Return the indices of at most `count` wrong samples, the most confident first."""
        indices = np.flatnonzero(~self.is_correct)
        return indices[np.lexsort((-self.loss[indices], -self.confidence[indices]))][:count]


def compute_balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Return sample weights with a mean of 1 and the same sum for every class."""
    _, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return len(labels) / (len(counts) * counts[inverse])


def compute_wilson_interval(accuracy: float, sample_count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval. `sample_count` need not be an integer."""
    term = stats.norm.ppf(0.975) ** 2 / sample_count
    center = (accuracy + term / 2) / (1 + term)
    radius = np.sqrt(term * accuracy * (1 - accuracy) + term**2 / 4) / (1 + term)
    return float(max(center - radius, 0)), float(min(center + radius, 1))


def compute_mcnemar_p_value(first: np.ndarray, second: np.ndarray) -> tuple[int, int, float]:
    """Return the counts of samples correct only in `first`, only in `second`, and the p-value."""
    gained, lost = int((first & ~second).sum()), int((second & ~first).sum())
    return gained, lost, stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1.0


def fit_temperature(
    logits: np.ndarray, labels: np.ndarray, sample_weight: np.ndarray | None = None
) -> float:
    """Return the divisor of `logits` that minimizes the cross-entropy (Guo et al. 2017).

    As in Platt scaling, a label's target is `(n + 1) / (n + 2)` for `n` samples. Otherwise a small
    set without a misclassification would drive every probability to 0 or 1.
    """
    logits = np.asarray(logits, "float64")
    label_logits = logits[np.arange(len(labels)), labels]
    rival_logits = np.where(np.arange(logits.shape[1]) == labels[:, None], -np.inf, logits).max(1)
    target_logits = label_logits + (rival_logits - label_logits) / (len(labels) + 2)

    def compute_loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        losses = special.logsumexp(scale * logits, axis=1) - scale * target_logits
        return np.average(losses, weights=sample_weight)

    bound = np.log(MAX_TEMPERATURE)
    return float(np.exp(optimize.minimize_scalar(compute_loss, bounds=(-bound, bound)).x))
