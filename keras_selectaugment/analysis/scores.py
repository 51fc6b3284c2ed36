"""Each task's metrics on labelled samples, their uncertainty, and temperature scaling."""

import abc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import optimize, special, stats

MAX_TEMPERATURE = 200.0

type TextTable = list[list[str]]  # a header row, followed by the other rows

_COVERAGES = (1.0, 0.9, 0.75, 0.5)

_RESAMPLE_COUNT = 1000


def _format_recall_row(name: str, correct: float, predicted: float, labelled: float) -> list[str]:
    fractions = (f"{correct / total:.1%}" if total else "-" for total in (predicted, labelled))
    return [name, f"{labelled:,.0f}", *fractions]


class BaseScores(abc.ABC):
    """A model's results on samples. A subclass is a dataclass of arrays with one row for each."""

    metric_name: str  # of the first of `metrics`
    metric_format = ".2%"

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    @property
    @abc.abstractmethod
    def errors(self) -> np.ndarray:
        """Each sample's error. Their mean is 0 for a perfect model, and near 1 for a guess."""

    @property
    @abc.abstractmethod
    def metrics(self) -> dict[str, float]: ...

    @abc.abstractmethod
    def describe(self, groups: np.ndarray, samples: str, variance_factor: float = 1) -> str:
        """Return the first metric with its 95% interval, the phrase `samples`, and the others.

        `variance_factor` multiplies the variance that independent `groups` would give.
        """

    @abc.abstractmethod
    def describe_sample(self, index: int, names: Sequence[str]) -> tuple[str, str]:
        """Return the label and the prediction."""

    @abc.abstractmethod
    def tabulate(self, names: Sequence[str], max_count: int | None = None) -> dict[str, TextTable]:
        """Return tables by title, each of at most `max_count` of the `names`."""

    def get_ranking_key(self, balanced: bool) -> tuple[float, ...]:
        """Return a key that is greater for a better model."""
        return (-float(self.errors.mean()),)

    def get_worst_indices(self, count: int) -> np.ndarray:
        errors = self.errors
        return np.argsort(-errors, kind="stable")[: min(count, np.count_nonzero(errors))]


@dataclass(frozen=True, eq=False)
class Scores(BaseScores):
    """A classifier's. The size does not depend on the class count."""

    metric_name = "accuracy"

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

    @property
    def errors(self) -> np.ndarray:
        return 1.0 - self.is_correct

    @property
    def metrics(self) -> dict[str, float]:
        top_5 = {"top_5_accuracy": float(self.in_top_5.mean())} if self.labels.max() >= 100 else {}
        return {"accuracy": self.accuracy, "balanced_accuracy": self.balanced_accuracy} | top_5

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

    def compute_interval(
        self, groups: np.ndarray, balanced: bool, variance_factor: float = 1
    ) -> tuple[float, float]:
        """Return the 95% interval of the accuracy or the balanced accuracy.

        Samples with the same value in `groups` count as one observation. The interval is Wilson's,
        at Kish's effective sample size for the groups' total weights.
        """
        weights = compute_balanced_weights(self.labels) if balanced else np.ones(len(groups))
        group_weights = np.bincount(np.unique(groups, return_inverse=True)[1], weights)
        effective_size = group_weights.sum() ** 2 / np.square(group_weights).sum() / variance_factor
        return compute_wilson_interval(np.average(self.is_correct, weights=weights), effective_size)

    @property
    def classes(self) -> np.ndarray:
        """The class indices that occur as a label or as a prediction."""
        return np.union1d(self.labels, self.predicted)

    def compute_confusion_matrix(self) -> np.ndarray:
        """Return dense counts, indexed by the label's and the prediction's index in `classes`."""
        levels = self.classes, self.classes
        return stats.contingency.crosstab(self.labels, self.predicted, levels=levels).count

    def describe(self, groups: np.ndarray, samples: str, variance_factor: float = 1) -> str:
        def format_metric(value: float, balanced: bool) -> str:
            low, high = self.compute_interval(groups, balanced, variance_factor)
            return f"{value:.2%} (95% interval {low:.1%} to {high:.1%})"

        sizes = np.unique(self.labels, return_counts=True)[1]
        top_5 = self.metrics.get("top_5_accuracy")
        return (
            f"{format_metric(self.accuracy, False)} on {samples}. "
            f"Balanced accuracy {format_metric(self.balanced_accuracy, True)}. "
            f"Always predicting the most frequent class scores {sizes.max() / sizes.sum():.1%}, "
            f"or {1 / len(sizes):.1%} balanced."
        ) + (f" Top-5 accuracy {top_5:.2%}." if top_5 else "")

    def describe_sample(self, index: int, names: Sequence[str]) -> tuple[str, str]:
        prediction = f"{names[self.predicted[index]]} ({self.confidence[index]:.0%})"
        return names[self.labels[index]], prediction

    def tabulate(self, names: Sequence[str], max_count: int | None = None) -> dict[str, TextTable]:
        columns = self.labels[self.is_correct], self.predicted, self.labels
        counts = np.array([np.bincount(column, minlength=len(names)) for column in columns])
        indices, title = self.classes, "Each class"
        if max_count and len(indices) > max_count:
            correct, _, labelled = counts
            recall = np.where(labelled, correct / np.maximum(labelled, 1), np.inf)
            indices = np.argsort(recall, kind="stable")[:max_count]
            title = f"The {max_count} classes of lowest recall"
        rows = [_format_recall_row(names[i], *counts[:, i]) for i in indices]
        tables = {title: [["Class", "Images", "Precision", "Recall"], *rows]}
        is_wrong = ~self.is_correct
        pairs = Counter(zip(self.labels[is_wrong], self.predicted[is_wrong], strict=True))
        if len(self.classes) > 10 and pairs:
            rows = [[names[a], names[b], str(count)] for (a, b), count in pairs.most_common(10)]
            tables["Most often confused"] = [["Label", "Predicted", "Images"], *rows]
        return tables | {"Accuracy against coverage": self._tabulate_coverage()}

    def _tabulate_coverage(self) -> TextTable:
        """Return the accuracy if only the most confident predictions are used."""
        table = [["Probability of at least", "Images covered", "Their accuracy"]]
        quantiles = np.quantile(self.confidence, 1 - np.array(_COVERAGES))
        for threshold in np.unique(np.floor(100 * quantiles)):
            mask = 100 * self.confidence >= threshold
            accuracy = self.is_correct[mask].mean()
            table.append([f"{threshold:.0f}%", f"{mask.mean():.1%}", f"{accuracy:.1%}"])
        return table

    def get_worst_indices(self, count: int) -> np.ndarray:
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


def compute_sign_test(first: np.ndarray, second: np.ndarray) -> tuple[int, int, float]:
    """Return how often the error in `first` is lower, how often higher, and the p-value.

    For errors of 0 and 1, this is McNemar's exact test.
    """
    gained, lost = int((first < second).sum()), int((first > second).sum())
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


def format_row(row: np.ndarray, names: Sequence[str]) -> str:
    """Return the tags of a row of 0 and 1, or else its numbers."""
    if np.isin(row, (0, 1)).all() and len(row) > 1:
        return "; ".join(name for name, value in zip(names, row, strict=True) if value) or "none"
    return "; ".join(f"{value:.4g}" for value in row)


@dataclass(frozen=True, eq=False)
class TargetScores(BaseScores):
    targets: np.ndarray  # (samples, names)
    predicted: np.ndarray  # the same: numbers, or 1 for each predicted tag

    def describe_sample(self, index: int, names: Sequence[str]) -> tuple[str, str]:
        return format_row(self.targets[index], names), format_row(self.predicted[index], names)

    def _bootstrap_ratio(
        self, groups: np.ndarray, variance_factor: float, *terms: np.ndarray
    ) -> np.ndarray:
        """Return the 95% interval of the ratio of the sums of two terms, by resampling `groups`."""
        inverse, generator = np.unique(groups, return_inverse=True)[1], np.random.default_rng(0)
        sums = np.array([np.bincount(inverse, term) for term in terms])
        weights = (
            generator.gamma(1 / variance_factor, size=sums.shape[1]) for _ in range(_RESAMPLE_COUNT)
        )
        resampled = np.array([sums @ each for each in weights])
        return np.quantile(resampled[:, 0] / np.maximum(resampled[:, 1], 1e-30), (0.025, 0.975))


class RegressionScores(TargetScores):
    metric_name, metric_format = "mean absolute error", ".4g"

    @property
    def errors(self) -> np.ndarray:
        """Squared errors in units of each target's variance, so that their mean is `1 - R²`."""
        variance = np.maximum(self.targets.var(axis=0), 1e-30)
        return (np.square(self.predicted - self.targets, dtype="float64") / variance).mean(axis=1)

    @property
    def metrics(self) -> dict[str, float]:
        mean_error = np.abs(self.predicted - self.targets).mean()
        return {"mean_absolute_error": float(mean_error), "r2": float(1 - self.errors.mean())}

    def describe(self, groups: np.ndarray, samples: str, variance_factor: float = 1) -> str:
        errors = np.abs(self.predicted - self.targets).mean(axis=1)
        low, high = self._bootstrap_ratio(groups, variance_factor, errors, np.ones(len(errors)))
        baseline = np.abs(self.targets - np.median(self.targets, axis=0)).mean()
        return (
            f"{errors.mean():.4g} (95% interval {low:.3g} to {high:.3g}) on {samples}. "
            f"R² {self.metrics['r2']:.3f}. Always predicting the median gives {baseline:.4g}."
        )

    def tabulate(self, names: Sequence[str], max_count: int | None = None) -> dict[str, TextTable]:
        columns = map(RegressionScores, self.targets.T[..., None], self.predicted.T[..., None])
        cells = (map("{:.4g}".format, column.metrics.values()) for column in columns)
        rows = [[name, *row] for name, row in zip(names, cells, strict=True)]
        return {"Each target": [["Target", "Mean absolute error", "R²"], *rows[:max_count]]}


class TagScores(TargetScores):
    metric_name = "F1"

    @property
    def errors(self) -> np.ndarray:
        """Each sample's wrong and missed tags, scaled so that their mean is `1 - F1`."""
        wrong_count = (self.predicted != self.targets).sum(axis=1)
        return wrong_count / max((self.predicted + self.targets).sum(axis=1).mean(), 1e-30)

    @property
    def metrics(self) -> dict[str, float]:
        errors = self.errors
        return {"f1": float(1 - errors.mean()), "exact_match": float(np.mean(errors == 0))}

    def describe(self, groups: np.ndarray, samples: str, variance_factor: float = 1) -> str:
        terms = 2 * self.predicted * self.targets, self.predicted + self.targets
        low, high = self._bootstrap_ratio(
            groups, variance_factor, *(term.sum(axis=1) for term in terms)
        )
        f1, exact_match = self.metrics.values()
        return (
            f"{f1:.2%} (95% interval {low:.1%} to {high:.1%}) on {samples}. "
            f"Every label is right for {exact_match:.1%} of them."
        )

    def tabulate(self, names: Sequence[str], max_count: int | None = None) -> dict[str, TextTable]:
        counts = np.sum([self.targets * self.predicted, self.predicted, self.targets], axis=1)
        rows = [_format_recall_row(name, *row) for name, row in zip(names, counts.T, strict=True)]
        return {"Each label": [["Label", "Images", "Precision", "Recall"], *rows[:max_count]]}
