"""Semantic segmentation: a label for each pixel."""

import dataclasses

import numpy as np
from keras import ops

from keras_selectaugment.augment.base import Augmented, labels_kept
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import ClassScores, MixedTargets, SampleScores, Task
from keras_selectaugment.tasks.classification import (
    MIN_LOG_PROBABILITY,
    check_labels,
    compute_log_probabilities,
)


@dataclasses.dataclass(frozen=True)
class Segmentation(Task):
    """A network output of shape `(batch, H, W, output_count)`, and masks of the same size."""

    output_count: int
    is_sparse: bool  # the masks hold class indices, not one channel per output
    is_independent: bool  # each output is the probability of its own binary mask
    from_logits: bool
    ignore_class: int | None = None

    @property
    def class_count(self) -> int:
        return max(self.output_count, 2)

    def check_targets(self, y: np.ndarray) -> None:
        check_labels(y, self.output_count if self.is_sparse else None, self.ignore_class)

    def get_masks(self, y: Tensor, sample_weight: Tensor) -> Tensor:
        """Per-pixel weights are the last channel."""
        layers = [y, sample_weight] if _is_per_pixel(sample_weight) else [y]
        return ops.concatenate([_to_channels(layer) for layer in layers], axis=-1)

    def build_targets(self, y: Tensor, augmented: Augmented) -> MixedTargets:
        """The moved masks are the targets. CutMix has pasted them, so each has one source."""
        masks = augmented.masks[..., : y.shape[3]] if len(y.shape) == 4 else augmented.masks[..., 0]
        identity = labels_kept(augmented.images)
        return MixedTargets(ops.cast(masks, y.dtype), identity.sources, identity.shares)

    def build_sample_weight(self, sample_weight: Tensor, augmented: Augmented) -> Tensor:
        if not _is_per_pixel(sample_weight):
            return sample_weight
        return (
            augmented.masks[..., -1:] if len(sample_weight.shape) == 4 else augmented.masks[..., -1]
        )

    def mix_targets(self, targets: MixedTargets) -> Tensor:
        return targets.y

    def get_class_indices(self, y: Tensor) -> Tensor:
        areas = ops.sum(self._encode_masks(y), axis=(1, 2))
        largest = ops.cast(ops.argmax(areas, axis=1), "int32")[:, None]
        return ops.where(areas > 0, ops.arange(self.class_count, dtype="int32"), largest)

    def compute_class_scores(
        self, targets: MixedTargets, outputs: Tensor, sample_weight: Tensor = None
    ) -> ClassScores:
        """The value is the soft Dice coefficient of each class in the image, however small.

        Predicting a class's area fraction at every pixel scores that fraction, the chance level.
        """
        labels, probabilities = self._encode_masks(targets.y), self._compute_probabilities(outputs)
        pixel_mask = self._compute_pixel_mask(labels, sample_weight)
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
        pixel_mask = self._compute_pixel_mask(labels, None)
        if self.is_independent:
            correct = 1 - ops.abs(labels - probabilities)
            margin = 2 * correct - 1
        else:
            correct = ops.sum(labels * probabilities, axis=-1, keepdims=True)
            margin = correct - ops.max((1 - labels) * probabilities, axis=-1, keepdims=True)
        loss = -ops.maximum(ops.log(correct), MIN_LOG_PROBABILITY)
        coverage = ops.mean(pixel_mask, axis=(1, 2, 3))
        return SampleScores(
            *(
                ops.divide_no_nan(ops.mean(score * pixel_mask, axis=(1, 2, 3)), coverage)
                for score in (loss, correct, margin)
            )
        )

    def _encode_masks(self, y: Tensor) -> Tensor:
        """Return float32 `(batch, H, W, class_count)`. An ignored pixel is all zeros."""
        masks = _to_channels(y)
        if not self.is_sparse:
            return self._add_background(masks)
        is_class = masks == ops.arange(self.class_count, dtype="float32")
        if self.ignore_class is not None:
            is_class = is_class & (masks != self.ignore_class)
        return ops.cast(is_class, "float32")

    def _compute_probabilities(self, outputs: Tensor) -> Tensor:
        log_probabilities = compute_log_probabilities(
            _to_channels(outputs), self.is_independent, self.from_logits
        )
        probabilities = ops.exp(log_probabilities)
        return self._add_background(probabilities[..., 0]) if self.is_independent else probabilities

    def _add_background(self, channels: Tensor) -> Tensor:
        """A single channel describes two classes: background, and foreground."""
        return ops.concatenate([1 - channels, channels], -1) if self.output_count == 1 else channels

    def _compute_pixel_mask(self, labels: Tensor, sample_weight: Tensor) -> Tensor:
        """Return `(batch, H, W, 1)`: 1.0 for a pixel that the loss reads, otherwise 0.0."""
        label_sums = ops.sum(labels, axis=-1, keepdims=True)
        is_valid = label_sums >= 0 if self.is_independent else label_sums > 0
        if _is_per_pixel(sample_weight):
            is_valid = is_valid & (_to_channels(sample_weight) > 0)
        elif sample_weight is not None:
            is_valid = is_valid & (ops.reshape(sample_weight, (-1, 1, 1, 1)) > 0)
        return ops.cast(is_valid, "float32")


def _is_per_pixel(sample_weight: Tensor) -> bool:
    return sample_weight is not None and len(sample_weight.shape) >= 3


def _to_channels(tensor: Tensor) -> Tensor:
    tensor = ops.cast(tensor, "float32")
    return tensor if len(tensor.shape) == 4 else tensor[..., None]
