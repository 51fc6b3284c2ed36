"""Metric learning: vectors that are close for equal labels."""

import dataclasses
from typing import Self

import numpy as np
from keras import ops

from keras_selectaugment.augment.base import register
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import ClassScores, MixedTargets, OutputSample, UnmixableTask

_NEGATIVE_COUNT = 4  # a neighbor is compared with this many, or the score would saturate early


@register
@dataclasses.dataclass(frozen=True)
class Embedding(UnmixableTask):
    """Outputs of shape `(B, D)` under a metric-learning loss, with an identity for each sample.

    A sample's score is the probability that another sample of its identity is nearer than four
    random samples of other identities. One whose identity is alone in its batch has no score.
    """

    def resolve(self, sample: OutputSample) -> Self:
        if sample.y[0].size != 1 or len(sample.output_shape) != 1:
            raise sample.build_shape_error("Embedding", "of shapes (batch,) and (batch, size)")
        return dataclasses.replace(super().resolve(sample), needs_clean_outputs=True)

    def describe(self) -> str:
        return "an embedding (under task=ksa.tasks.Embedding(), augmentation starts at once)"

    def compute_class_scores(self, targets: MixedTargets, outputs: Tensor) -> ClassScores:
        clean = outputs if targets.clean_outputs is None else targets.clean_outputs
        outputs, clean = ops.cast(outputs, "float32"), ops.cast(clean, "float32")
        distances = ops.sum(ops.square(outputs[:, None] - clean), axis=-1)
        clean_distances = ops.sum(ops.square(clean[:, None] - clean), axis=-1)
        labels = ops.reshape(targets.y, (-1, 1))
        is_negative = ops.cast(ops.not_equal(labels, ops.transpose(labels)), "float32")
        # A batch may repeat a sample, which is not its own neighbor.
        is_distinct = clean_distances > 1e-6 * ops.mean(clean_distances)
        is_positive = (1 - is_negative) * ops.cast(is_distinct, "float32")
        is_farther = ops.cast(distances[:, None] > distances[:, :, None], "float32")
        negative_count, positive_count = ops.sum(is_negative, 1), ops.sum(is_positive, 1)
        ranks = ops.sum(is_farther * is_negative[:, None], axis=2)
        ranks = ops.divide_no_nan(ranks, negative_count[:, None])
        value = ops.divide_no_nan(ops.sum(is_positive * ranks**_NEGATIVE_COUNT, 1), positive_count)
        weight = ops.sign(positive_count * negative_count)
        chance = np.float32(1 / (_NEGATIVE_COUNT + 1))
        return self.build_scores(targets, weight, value, chance)
