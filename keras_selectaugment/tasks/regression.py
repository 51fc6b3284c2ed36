"""Regression of one or several numbers per image."""

import dataclasses
from typing import Any, Self

import numpy as np
from keras import ops

from keras_selectaugment.augment.base import register
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks import base
from keras_selectaugment.tasks.base import ClassScores, MixedTargets, OutputSample, SampleScores

# The score is `exp(-error / tolerance)`, averaged over these tolerances in standard deviations of
# the target. It is close to linear in `log(error)`, so doubling the error costs an accurate network
# as much as an inaccurate one.
_TOLERANCES = np.array([1, 1 / 4, 1 / 16], "float32")
_MAX_HEAD_COUNT = 4  # more outputs share their evidence; an even count keeps x and y apart
_MAX_STATISTICS_SIZE = 2**22  # the number of target values that the statistics are computed from


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(base.Task):
    """One or several numbers for each image, which do not move with it.

    The default selector uses an operation only after it has measured that the numbers survive it.
    NaN marks a missing number, which the loss must mask.
    """

    output_count: int = 1
    # Of each output's targets. They only scale the scores, so they do not cause a new trace.
    std: Any = dataclasses.field(default=1.0, compare=False)
    chance: Any = dataclasses.field(default=0.0, compare=False)  # the score of their mean

    def resolve(self, sample: OutputSample) -> Self:
        if not sample.has_equal_sizes:
            raise sample.build_shape_error(type(self).__name__, "of one size")
        task = dataclasses.replace(super().resolve(sample), output_count=sample.y[0].size)
        # The harm of mixing is not measured, and an image that is half of each has no target.
        task = dataclasses.replace(task, can_mix=False, needs_evidence=True)
        return task.compute_statistics(sample.y)

    def compute_statistics(self, y: np.ndarray) -> Self:
        y = y[: max(_MAX_STATISTICS_SIZE // y[0].size, 16)].astype("float32")
        columns = np.ma.masked_invalid(y.reshape(len(y), -1))
        std = columns.std(axis=0).filled(0)
        std = np.mean(std) if self.class_count < len(std) else std  # pooled numbers have one unit
        task = dataclasses.replace(self, std=np.where(std > 0, std, 1).astype("float32"))
        mean = np.broadcast_to(columns.mean(axis=0).filled(0), columns.shape).astype("float32")
        errors, weight = task._compute_errors(*map(ops.convert_to_tensor, (y, mean)))
        total = ops.sum(compute_error_score(errors) * weight, 0)
        chance = ops.divide_no_nan(total, ops.sum(weight, 0))
        return dataclasses.replace(task, chance=ops.convert_to_numpy(chance))

    def describe(self) -> str:
        return (
            f"regression of {self.output_count} number{'s' * (self.output_count > 1)}, which stay "
            "as they are when the image moves (coordinates move under task=ksa.tasks.Keypoints() "
            "or Boxes(format))"
        )

    @property
    def class_count(self) -> int:
        return self.output_count

    @property
    def class_heads(self) -> np.ndarray:
        return np.arange(self.class_count, dtype="int32") % _MAX_HEAD_COUNT

    def check_targets(self, y: np.ndarray) -> None:
        if not (self.has_custom_loss or np.isfinite(y).all()):
            index = np.argmin(np.isfinite(y).reshape(len(y), -1).all(axis=1))
            raise ValueError(
                f"The target of sample {index} is NaN or infinite. Keras's losses do not mask it."
            )

    def mix_targets(self, targets: MixedTargets) -> Tensor:
        return base.blend_samples(_to_columns(targets.y), targets.sources, targets.shares)

    def compute_class_scores(self, targets: MixedTargets, outputs: Tensor) -> ClassScores:
        errors, weight = self._compute_errors(self.mix_targets(targets), outputs)
        value = compute_error_score(errors)
        weight = weight * self.compute_valid_mask(targets.y, targets.sample_weight)[:, None]
        chance = ops.multiply(ops.ones_like(value), self.chance)
        return ClassScores(self.get_class_indices(targets.y), weight, value, chance, value)

    def compute_sample_scores(self, targets: MixedTargets, outputs: Tensor) -> SampleScores:
        """The loss is the squared error in standard deviations."""
        errors, _ = self._compute_errors(self.mix_targets(targets), outputs)
        value = compute_error_score(errors)
        scores = ops.square(errors), value, ops.subtract(value, self.chance)
        return SampleScores(*(ops.mean(score, axis=1) for score in scores))

    def _compute_errors(self, y: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each class's error in standard deviations, and 1.0 where it has a target."""
        y = _to_columns(y)
        errors = ops.divide(ops.abs(_to_columns(outputs) - y), self.std)
        return ops.where(ops.isfinite(y), errors, 0.0), ops.cast(ops.isfinite(y), "float32")


@dataclasses.dataclass(frozen=True)
class PooledRegression(Regression):
    """Numbers of one unit that move with the image. A sample's score is that of its mean error."""

    def resolve(self, sample: OutputSample) -> Self:
        return dataclasses.replace(super().resolve(sample), needs_evidence=False, loss_kind="batch")

    @property
    def class_count(self) -> int:
        return 1

    def mix_targets(self, targets: MixedTargets) -> Tensor:
        return targets.y

    def _compute_errors(self, y: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        total, count = (ops.sum(x, 1, keepdims=True) for x in super()._compute_errors(y, outputs))
        return ops.divide_no_nan(total, count), ops.sign(count)


def _to_columns(tensor: Tensor) -> Tensor:
    return ops.cast(ops.reshape(tensor, (-1, int(np.prod(tensor.shape[1:])))), "float32")


def compute_error_score(errors: Tensor) -> Tensor:
    """Map errors to scores from 1 down to 0. An error of 1 is typical of ignoring the image."""
    return ops.mean(ops.exp(ops.divide(-errors[..., None], _TOLERANCES)), axis=-1)


def check_positions(points: np.ndarray, image_size: tuple[int, ...], setting: str) -> None:
    """Raise a ValueError if `(..., 2)` points in pixels suggest that `setting` is wrong."""
    points, extent = points[np.isfinite(points).all(axis=-1)], np.array(image_size[::-1])
    is_inside = ((points >= 0) & (points <= extent)).all(axis=-1)
    if len(points) and (is_inside.mean() < 0.5 or points.max() < 1.5 < extent.min() / 4):
        raise ValueError(
            f"Under {setting}, the coordinates range from {points.min():g} to {points.max():g} "
            f"pixels, which does not fit images of size {image_size}. Coordinates must be pixels, "
            "or fractions of the size from 0 to 1, and `task` must say which."
        )
