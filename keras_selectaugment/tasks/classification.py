"""Single-label, binary and multi-label classification."""

import dataclasses
import warnings
from typing import Any, Self

import numpy as np
from keras import ops

from keras_selectaugment.augment import inputs
from keras_selectaugment.augment.base import register
from keras_selectaugment.backend import private
from keras_selectaugment.backend.kernels import TENSORFLOW
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks import base, losses
from keras_selectaugment.tasks.base import ClassScores, MixedTargets, OutputSample, SampleScores

# Keras clips probabilities at 1e-7. The same bound on logits makes the two encodings agree.
MIN_LOG_PROBABILITY = -16.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelTask(base.Task):
    """Class labels, for each image or for each pixel."""

    output_count: int = 1
    is_sparse: bool = False  # the labels are class indices, not one column per output
    is_independent: bool = False  # binary or multi-label: each output is a two-class problem
    from_logits: bool = False  # declared by the loss; if False, it is inferred from the outputs
    ignore_class: int | None = None  # a label that is valid although it is out of range

    @property
    def class_count(self) -> int:
        return max(self.output_count, 2)

    def check_targets(self, y: np.ndarray) -> None:
        if self.has_custom_loss:
            return
        if self.is_sparse:
            count = self.output_count
            is_invalid = (y % 1 != 0) | (y < 0) | (y >= count)
            expected = f"integers from 0 to {count - 1}, for {count} outputs"
        else:
            is_invalid, expected = ~((y >= 0) & (y <= 1 + 1e-3)), "values from 0 to 1"
        invalid = y[is_invalid]
        if (invalid := invalid[invalid != self.ignore_class]).size:
            raise ValueError(f"The label {invalid[0]:g} is out of range. Expected {expected}.")

    def compute_log_probabilities(self, outputs: Tensor) -> Tensor:
        """Return the log-probabilities that Keras's cross-entropy trains on, along the last axis.

        If `is_independent` is True, each output gets a new last axis: present, and absent.
        """
        logits = probabilities = outputs = ops.cast(outputs, "float32")
        if self.is_independent:
            logits = ops.stack([outputs, ops.zeros_like(outputs)], axis=-1)
            probabilities = ops.stack([outputs, 1 - outputs], axis=-1)
            if self.from_logits:
                return ops.log_softmax(logits)
        log_probabilities = ops.log(ops.maximum(probabilities, 1e-30))
        is_bounded = (ops.min(probabilities) >= 0) & (ops.max(probabilities) <= 1.001)
        if not (self.is_independent or self.from_logits):
            # A sigmoid head: TensorFlow's loss reads its input, and JAX's normalizes its output.
            log_absent = ops.log(ops.maximum(1 - outputs, 1e-7)) if TENSORFLOW else 0.0
            logits = ops.where(is_bounded, log_probabilities - log_absent, logits)
        is_normalized = ops.max(ops.abs(ops.sum(probabilities, axis=-1) - 1)) < 0.02
        return ops.where(is_bounded & is_normalized, log_probabilities, ops.log_softmax(logits))


@register
@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(LabelTask):
    """Outputs of shape `(B, classes)`, with class indices, one-hot, binary or multi-hot labels."""

    def resolve(self, sample: OutputSample) -> Self:
        if sample.y.ndim > 2 or len(sample.output_shape) > 1:
            raise sample.build_shape_error("Classification", "of shape (batch, classes)")
        return dataclasses.replace(super().resolve(sample), **infer_encoding(sample, class_axis=1))

    def describe(self) -> str:
        text = f"{'multi-label ' * self.is_multi_label}classification of {self.class_count} classes"
        if self.needs_evidence:
            text += (
                ", or a flattened map, which does not move with the image (for classes pass "
                "task=ksa.tasks.Classification(); a map moves if it has the images' shape)"
            )
        return text

    @property
    def is_multi_label(self) -> bool:
        return self.is_independent and self.output_count > 1

    def encode_labels(self, y: Tensor) -> Tensor:
        """Return float32 `(batch, output_count)`. An ignored class gives all zeros."""
        if self.is_sparse:
            classes = ops.cast(ops.reshape(y, (-1, 1)), "int32")
            return ops.cast(classes == ops.arange(self.output_count, dtype="int32"), "float32")
        return ops.cast(ops.reshape(y, (-1, self.output_count)), "float32")

    def get_class_indices(self, y: Tensor) -> Tensor:
        if self.is_multi_label:
            return inputs.get_all_class_indices(self.encode_labels(y))
        column_count = 1 if self.is_sparse else self.output_count
        return inputs.get_class_indices(ops.reshape(y, (-1, column_count)))[:, None]

    def compute_valid_mask(self, y: Tensor, sample_weight: Tensor) -> Tensor:
        classes = self.get_class_indices(y)[:, 0]
        is_valid = ops.logical_and(classes >= 0, classes < self.class_count)
        return ops.cast(is_valid, "float32") * super().compute_valid_mask(y, sample_weight)

    def mix_targets(self, targets: MixedTargets) -> Tensor:
        return base.blend_samples(self.encode_labels(targets.y), targets.sources, targets.shares)

    def compute_class_scores(self, targets: MixedTargets, outputs: Tensor) -> ClassScores:
        """The value is the probability of the label.

        In multi-label data it is averaged with the mean probability that the absent labels are
        absent, so that the chance level is 0.5 however rare the label is. A sample without
        labels is a negative example of every class, and divides its weight among them.
        """
        labels, log_probabilities = self._split_problems(targets, outputs)
        top_class = ops.argmax(log_probabilities, axis=-1)
        value = self._compute_agreement(labels, ops.exp(log_probabilities))
        is_correct = self._compute_agreement(labels, ops.one_hot(top_class, labels.shape[-1]))
        classes = self.get_class_indices(targets.y)
        weight = self.compute_valid_mask(targets.y, targets.sample_weight)[:, None]
        if self.is_multi_label:
            is_present = inputs.get_class_presence(self.encode_labels(targets.y))
            has_label = ops.any(is_present, axis=1, keepdims=True)
            presence = ops.where(has_label, ops.cast(is_present, "float32"), 1 / self.output_count)
            weight = weight * presence
            classes = ops.where(has_label, classes, ops.arange(self.output_count, dtype="int32"))
        chance = ops.ones_like(value) * (0.5 if self.is_independent else 1 / self.output_count)
        if self.needs_evidence:  # a map's labels are far from uniform, which is not skill
            chance = self._compute_agreement(labels, ops.roll(ops.exp(log_probabilities), 1, 0))
        return ClassScores(classes, weight, value, chance, is_correct)

    def _compute_agreement(self, labels: Tensor, prediction: Tensor) -> Tensor:
        agreement = labels * ops.cast(prediction, "float32")
        value = ops.sum(agreement, axis=2)
        if not self.is_multi_label:
            return value
        absent_count = ops.sum(labels[..., 1], axis=1, keepdims=True)
        specificity = ops.divide_no_nan(ops.sum(agreement[..., 1], 1, keepdims=True), absent_count)
        return ops.where(absent_count > 0, (value + specificity) / 2, value)

    def compute_sample_scores(self, targets: MixedTargets, outputs: Tensor) -> SampleScores:
        labels, log_probabilities = self._split_problems(targets, outputs)
        probabilities = ops.exp(log_probabilities)
        loss = -ops.sum(labels * ops.maximum(log_probabilities, MIN_LOG_PROBABILITY), axis=-1)
        probability = ops.sum(labels * probabilities, axis=-1)
        is_label = labels >= ops.max(labels, axis=-1, keepdims=True)
        margin = probability - ops.max(ops.where(is_label, 0.0, probabilities), axis=-1)
        return SampleScores(*(ops.mean(value, axis=1) for value in (loss, probability, margin)))

    def blend_targets(self, targets: MixedTargets) -> Tensor:
        if self.is_sparse:
            raise ValueError(
                "Class indices cannot be mixed for a loss that is not the mean or the sum over the "
                "samples, or for a classifier with its own `train_step` or `compute_loss`. Return "
                "one value per sample, pass one-hot labels, or use an `augmentation` that does "
                "not mix, such as 'auto'."
            )
        return super().blend_targets(targets)

    def _split_problems(self, targets: MixedTargets, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixed labels and the log-probabilities, as `(batch, problems, classes)`."""
        labels, outputs = self.mix_targets(targets), ops.reshape(outputs, (-1, self.output_count))
        log_probabilities = self.compute_log_probabilities(outputs)
        if self.is_independent:
            return ops.stack([labels, 1 - labels], axis=-1), log_probabilities
        return labels[:, None], log_probabilities[:, None]


def infer_encoding(sample: OutputSample, class_axis: int) -> dict[str, Any]:
    """Return the fields of a `LabelTask`."""
    (loss, y, outputs, _), name = sample, sample.loss_name
    output_count, column_count = sample.count_columns(class_axis)
    is_sparse = column_count == 1 and output_count > 1
    if column_count != output_count and not is_sparse:
        raise ValueError(
            f"The labels have {column_count} columns and the classifier has {output_count} "
            "outputs. Pass class indices or one column per output."
        )
    is_categorical = "categorical" in name and sample.has_builtin_loss
    if is_categorical and output_count > 1 and is_sparse != ("sparse" in name):
        encoding, prefix = ("class indices", "sparse_") if is_sparse else ("one-hot", "")
        raise ValueError(
            f"The labels are {encoding}, which the loss does not accept. Use "
            f"{prefix}categorical_crossentropy."
        )
    from_logits = bool(losses.get_loss_setting(loss, "from_logits", False))
    if "crossentropy" in name and not from_logits and ops.convert_to_numpy(outputs).min() < 0:
        warnings.warn(
            "The classifier returns logits, and the loss expects probabilities. Compile with a "
            "loss object that has `from_logits=True`.",
            stacklevel=5,
        )
    is_multi_hot = not is_sparse and "categorical" not in name and y.sum(axis=-1).max() > 1.5
    is_signed = "hinge" in name and not is_sparse  # hinge losses take -1 for 0
    return {
        "output_count": output_count,
        "is_sparse": is_sparse,
        "is_independent": output_count == 1 or "binary" in name or bool(is_multi_hot),
        # Whatever the loss declares, on TensorFlow it reads the input of a last softmax or sigmoid.
        "from_logits": from_logits and private.get_cached_logits(outputs) is None,
        "ignore_class": -1 if is_signed else losses.get_loss_setting(loss, "ignore_class"),
    }
