"""The metrics of a regression and of a multi-label classifier."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_selectaugment.analysis.scores import BaseScores, TextTable, format_fraction

_RESAMPLE_COUNT = 1000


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

    def _bootstrap_ratio(self, groups: np.ndarray, *terms: np.ndarray) -> np.ndarray:
        """Return the 95% interval of the ratio of the sums of two terms, by resampling `groups`."""
        inverse, generator = np.unique(groups, return_inverse=True)[1], np.random.default_rng(0)
        sums = np.array([np.bincount(inverse, term) for term in terms])
        resampled = np.array(
            [sums @ generator.exponential(size=sums.shape[1]) for _ in range(_RESAMPLE_COUNT)]
        )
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

    def describe(self, groups: np.ndarray, samples: str) -> str:
        errors = np.abs(self.predicted - self.targets).mean(axis=1)
        low, high = self._bootstrap_ratio(groups, errors, np.ones(len(errors)))
        baseline = np.abs(self.targets - np.median(self.targets, axis=0)).mean()
        return (
            f"{errors.mean():.4g} (95% interval {low:.3g} to {high:.3g}) on {samples}. "
            f"R² {self.metrics['r2']:.3f}. Always predicting the median gives {baseline:.4g}."
        )

    def tabulate(self, names: Sequence[str], max_count: int | None = None) -> dict[str, TextTable]:
        columns = map(RegressionScores, self.targets.T[..., None], self.predicted.T[..., None])
        rows = [
            [n, *map("{:.4g}".format, c.metrics.values())]
            for n, c in zip(names, columns, strict=True)
        ]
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
        return {
            "f1": float(1 - self.errors.mean()),
            "exact_match": float(np.mean(self.errors == 0)),
        }

    def describe(self, groups: np.ndarray, samples: str) -> str:
        terms = 2 * self.predicted * self.targets, self.predicted + self.targets
        low, high = self._bootstrap_ratio(groups, *(term.sum(axis=1) for term in terms))
        f1, exact_match = self.metrics.values()
        return (
            f"{f1:.2%} (95% interval {low:.1%} to {high:.1%}) on {samples}. "
            f"Every label is right for {exact_match:.1%} of them."
        )

    def tabulate(self, names: Sequence[str], max_count: int | None = None) -> dict[str, TextTable]:
        counts = np.sum([self.targets * self.predicted, self.predicted, self.targets], axis=1)
        rows = [
            [
                name,
                f"{labelled:,.0f}",
                format_fraction(correct, predicted),
                format_fraction(correct, labelled),
            ]
            for name, (correct, predicted, labelled) in zip(names, counts.T, strict=True)
        ]
        return {"Each label": [["Label", "Images", "Precision", "Recall"], *rows[:max_count]]}
