"""Targets that only the loss can interpret, such as text under CTC or a smaller heat map."""

import dataclasses
from typing import Any, Self

from keras import ops

from keras_selectaugment.augment.adapters.introspection import call_or_error
from keras_selectaugment.augment.tuned.sampling import CONTINUOUS_OPERATIONS
from keras_selectaugment.backend import private
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import ClassScores, MixedTargets, OutputSample, UnmixableTask
from keras_selectaugment.tasks.regression import compute_error_score


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unknown(UnmixableTask):
    """A sample's error is its loss, relative to the loss of outputs for other samples' targets."""

    loss: Any = None

    def resolve(self, sample: OutputSample) -> Self:
        y = ops.convert_to_tensor(sample.y[: sample.outputs.shape[0]])
        result = call_or_error(private.build_compiled_loss(sample.loss), y, sample.outputs)
        if sample.loss is not None and isinstance(result, Exception):
            raise ValueError(
                "The loss fails on the targets and the network's outputs. Masks must have the "
                f"images' size {sample.image_size}. Received: {sample.describe_shapes()}"
            ) from result
        task = dataclasses.replace(super().resolve(sample), loss=sample.loss, needs_evidence=True)
        if not sample.has_image_size:
            return task
        unsafe = CONTINUOUS_OPERATIONS
        return dataclasses.replace(task, has_pixel_targets=True, unsafe_operations=unsafe)

    def describe(self) -> str:
        if self.has_pixel_targets:
            return (
                "unknown values for each pixel, so only flips and shifts are safe (if they are "
                "classes, pass task=ksa.tasks.Segmentation())"
            )
        return (
            "targets of an unknown kind, which do not move with the image (coordinates do under "
            "task=ksa.tasks.Keypoints() or Boxes(format))"
        )

    def compute_class_scores(self, targets: MixedTargets, outputs: Tensor) -> ClassScores:
        losses = self._compute_losses(targets.y, outputs)
        mismatched = self._compute_losses(ops.roll(targets.y, 1, axis=0), outputs)
        scale = ops.mean(mismatched)
        errors = (ops.divide_no_nan(ops.relu(x), ops.relu(scale)) for x in (losses, mismatched))
        value, chance = map(compute_error_score, errors)
        # The ratio of two losses has no meaning if one is negative, as a log-likelihood may be.
        weight = ops.cast((ops.min(losses) >= 0) & (scale > 0), "float32")
        return self.build_scores(targets, weight, value, ops.mean(chance))

    def _compute_losses(self, y: Tensor, outputs: Tensor) -> Tensor:
        """Evaluate the loss on two copies of each sample, so that a `squeeze` keeps that axis."""
        if self.loss is None:  # the network computes its own
            return ops.zeros(ops.shape(y)[:1], "float32")
        loss = private.build_compiled_loss(self.loss)
        pairs = [ops.stack([tensor, tensor], axis=1) for tensor in (y, outputs)]
        return ops.map(lambda pair: ops.cast(ops.mean(loss(*pair)), "float32"), pairs)
