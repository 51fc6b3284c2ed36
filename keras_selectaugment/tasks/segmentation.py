"""Semantic segmentation: a label for each pixel."""

import dataclasses
from typing import Self

import numpy as np
from keras import ops

from keras_selectaugment.augment.base import register
from keras_selectaugment.augment.validation import build_argument_error
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import ClassScores, MixedTargets, OutputSample, SampleScores
from keras_selectaugment.tasks.classification import MIN_LOG_PROBABILITY, LabelTask, infer_encoding


@register
@dataclasses.dataclass(frozen=True)
class Segmentation(LabelTask):
    """Outputs of shape `(B, H, W, classes)`, and masks of the images' size that move with them.

    Args:
        ignore_class: The label of the pixels that the loss masks. Defaults to that of the loss.
    """

    ignore_class: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.ignore_class, int | np.integer | None):
            raise build_argument_error("ignore_class", "an integer or None", self.ignore_class)

    def resolve(self, sample: OutputSample) -> Self:
        if not sample.has_image_size:
            raise sample.build_shape_error("Segmentation", "of the images' size, channels last")
        fields = infer_encoding(sample, class_axis=3)
        if self.ignore_class is not None:
            fields["ignore_class"] = int(self.ignore_class)
        task = super().resolve(sample)
        if task.has_custom_loss:  # its samples are never weighted by a mixing share
            fields["loss_kind"] = "batch"
        return dataclasses.replace(task, **fields, can_mix=False, has_pixel_targets=True)

    def describe(self) -> str:
        text = f"segmentation into {self.class_count} classes"
        if self.needs_evidence:
            text += " with soft masks (pass task=ksa.tasks.Segmentation() or DenseRegression())"
        return text

    def get_class_indices(self, y: Tensor) -> Tensor:
        areas = ops.sum(self._encode_masks(y), axis=(1, 2))
        largest = ops.cast(ops.argmax(areas, axis=1), "int32")[:, None]
        return ops.where(areas > 0, ops.arange(self.class_count, dtype="int32"), largest)

    def compute_class_scores(self, targets: MixedTargets, outputs: Tensor) -> ClassScores:
        """The value is the soft Dice coefficient of each class in the image, however small.

        Predicting a class's area fraction at every pixel scores that fraction, the chance level.
        """
        labels, probabilities = self._encode_masks(targets.y), self._compute_probabilities(outputs)
        pixel_mask = self._compute_pixel_mask(targets.y, labels, targets.sample_weight)
        labels = labels * pixel_mask
        areas = ops.sum(labels, axis=(1, 2))

        def compute_dice(prediction: Tensor) -> Tensor:
            overlap = ops.sum(labels * prediction, axis=(1, 2))
            return ops.divide_no_nan(2 * overlap, areas + ops.sum(prediction * pixel_mask, (1, 2)))

        threshold = 0.5 if self.is_independent else ops.max(probabilities, axis=-1, keepdims=True)
        return ClassScores(
            classes=ops.zeros_like(areas, "int32") + ops.arange(self.class_count, dtype="int32"),
            weight=ops.cast(areas > 0, "float32"),
            value=compute_dice(probabilities),
            chance=ops.divide_no_nan(areas, ops.sum(pixel_mask, axis=(1, 2))),
            is_correct=compute_dice(ops.cast(probabilities >= threshold, "float32")),
        )

    def compute_sample_scores(self, targets: MixedTargets, outputs: Tensor) -> SampleScores:
        """Each score is the mean over the labeled pixels."""
        labels, probabilities = self._encode_masks(targets.y), self._compute_probabilities(outputs)
        pixel_mask = self._compute_pixel_mask(targets.y, labels, None)
        if self.is_independent:
            correct = 1 - ops.abs(labels - probabilities)
            margin = 2 * correct - 1
        else:
            correct = ops.sum(labels * probabilities, axis=-1, keepdims=True)
            margin = correct - ops.max((1 - labels) * probabilities, axis=-1, keepdims=True)
        loss = -ops.maximum(ops.log(correct), MIN_LOG_PROBABILITY)
        coverage = ops.mean(pixel_mask, axis=(1, 2, 3))
        means = (ops.mean(score * pixel_mask, axis=(1, 2, 3)) for score in (loss, correct, margin))
        return SampleScores(*(ops.divide_no_nan(mean, coverage) for mean in means))

    def _encode_masks(self, y: Tensor) -> Tensor:
        """Return float32 `(batch, H, W, class_count)`. An ignored pixel is all zeros."""
        masks = _to_channels(y)
        if self.is_sparse:
            labels = ops.cast(masks == ops.arange(self.class_count, dtype="float32"), "float32")
        else:
            labels = self._add_background(masks)
        return labels if self.ignore_class is None else ops.where(self._is_labeled(y), labels, 0.0)

    def _is_labeled(self, y: Tensor) -> Tensor:
        """Return bool `(batch, H, W, 1)`: False for a pixel of `ignore_class`."""
        return ops.any(_to_channels(y) != self.ignore_class, axis=-1, keepdims=True)

    def _compute_probabilities(self, outputs: Tensor) -> Tensor:
        probabilities = ops.exp(self.compute_log_probabilities(_to_channels(outputs)))
        return self._add_background(probabilities[..., 0]) if self.is_independent else probabilities

    def _add_background(self, channels: Tensor) -> Tensor:
        """A single channel describes two classes: background, and foreground."""
        return ops.concatenate([1 - channels, channels], -1) if self.output_count == 1 else channels

    def _compute_pixel_mask(self, y: Tensor, labels: Tensor, sample_weight: Tensor) -> Tensor:
        """Return `(batch, H, W, 1 or classes)`: 1.0 where the loss reads, otherwise 0.0."""
        label_sums = ops.sum(labels, axis=-1, keepdims=True)
        is_valid = label_sums >= 0 if self.is_independent else label_sums > 0
        if self.ignore_class is not None:
            is_valid = is_valid & self._is_labeled(y)
        if sample_weight is not None:
            is_per_pixel = len(sample_weight.shape) >= 3
            weights = sample_weight if is_per_pixel else ops.reshape(sample_weight, (-1, 1, 1))
            is_valid = is_valid & (_to_channels(weights) > 0)
        return ops.cast(is_valid, "float32")


def _to_channels(tensor: Tensor) -> Tensor:
    tensor = ops.cast(tensor, "float32")
    return tensor if len(tensor.shape) == 4 else tensor[..., None]
