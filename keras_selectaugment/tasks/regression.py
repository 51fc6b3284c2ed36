"""Regression of one or several numbers per image."""

import dataclasses

import numpy as np
from keras import ops

from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import (
    ClassScores,
    MixedTargets,
    SampleScores,
    Task,
    blend_samples,
)

# The score is `exp(-error / tolerance)`, averaged over these tolerances in standard deviations of
# the target. It is close to linear in `log(error)`, so doubling the error costs an accurate network
# as much as an inaccurate one.
_TOLERANCES = np.array([1, 1 / 4, 1 / 16], "float32")
_MAX_HEAD_COUNT = 4  # more outputs share their evidence; an even count keeps x and y apart


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """A network output of shape `(batch, output_count)`. Each output counts as a head."""

    output_count: int
    # Of each output's targets. They only scale the scores, so they do not cause a new trace.
    mean: np.ndarray = dataclasses.field(compare=False)
    std: np.ndarray = dataclasses.field(compare=False)
    chance: np.ndarray = dataclasses.field(compare=False)  # the mean score of predicting `mean`

    @classmethod
    def from_targets(cls, y: np.ndarray) -> "Regression":
        """Return the task with the statistics of the finite targets `y`."""
        y = y.reshape(len(y), -1).astype("float32")
        mean, std = y.mean(axis=0), y.std(axis=0)
        std = np.where(std > 0, std, 1)
        chance = ops.convert_to_numpy(_compute_score(np.abs(y - mean) / std)).mean(axis=0)
        # The harm of mixing is not measured, and an image that is half of each has no target.
        return cls(y.shape[1], mean, std, chance, can_mix=False, needs_evidence=True)

    @property
    def class_count(self) -> int:
        return self.output_count

    @property
    def class_heads(self) -> np.ndarray:
        return np.arange(self.output_count, dtype="int32") % _MAX_HEAD_COUNT

    def check_targets(self, y: np.ndarray) -> None:
        if not np.isfinite(y).all():
            index = np.argmin(np.isfinite(y).reshape(len(y), -1).all(axis=1))
            raise ValueError(f"The target of sample {index} is NaN or infinite.")

    def get_class_indices(self, y: Tensor) -> Tensor:
        return ops.add(
            ops.zeros_like(self._to_columns(y), "int32"),
            np.arange(self.output_count, dtype="int32"),
        )

    def mix_targets(self, targets: MixedTargets) -> Tensor:
        return blend_samples(self._to_columns(targets.y), targets.sources, targets.shares)

    def compute_class_scores(
        self, targets: MixedTargets, outputs: Tensor, sample_weight: Tensor = None
    ) -> ClassScores:
        value = _compute_score(self._compute_errors(targets, outputs))
        ones = ops.ones_like(value)
        weight = ones * self.compute_valid_mask(targets.y, sample_weight)[:, None]
        return ClassScores(
            self.get_class_indices(targets.y), weight, value, ops.multiply(ones, self.chance), value
        )

    def compute_sample_scores(self, targets: MixedTargets, outputs: Tensor) -> SampleScores:
        """The loss is the squared error in standard deviations."""
        errors = self._compute_errors(targets, outputs)
        value = _compute_score(errors)
        scores = ops.square(errors), value, ops.subtract(value, self.chance)
        return SampleScores(*(ops.mean(score, axis=1) for score in scores))

    def _to_columns(self, tensor: Tensor) -> Tensor:
        return ops.cast(ops.reshape(tensor, (-1, self.output_count)), "float32")

    def _compute_errors(self, targets: MixedTargets, outputs: Tensor) -> Tensor:
        return ops.divide(ops.abs(self._to_columns(outputs) - self.mix_targets(targets)), self.std)


def _compute_score(errors: Tensor) -> Tensor:
    return ops.mean(ops.exp(ops.divide(-errors[..., None], _TOLERANCES)), axis=-1)
