"""The interface through which the training step and the selectors read targets and outputs."""

import abc
import dataclasses
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.base import Augmented
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.losses import LossKind


class MixedTargets(NamedTuple):
    """The targets of a batch in which sample `i` is `shares[i, j]` of sample `sources[i, j]`."""

    y: Any  # in the structure and encoding that `fit` received
    sources: Tensor  # int32 (batch, k)
    shares: Tensor  # float32 (batch, k)
    # Under a distribution strategy: the number of samples that are not borrowed from another
    # replica, and the weight of this replica's loss.
    local_sample_count: Tensor = None
    replica_weight: Tensor = None


class ClassScores(NamedTuple):
    """How well each sample was predicted, for each of its classes. The default selector's input.

    Every field has shape `(batch, n)`, where `n` is 1 if a sample has exactly one class.
    """

    classes: Tensor  # int32, from 0 to `Task.class_count - 1` where `weight` is positive
    weight: Tensor  # 0.0 for padding, an ignored sample or a class that the sample lacks
    value: Tensor  # from 0 to 1, where 1 is a perfect prediction
    chance: Tensor  # the `value` of a prediction that ignores the image
    is_correct: Tensor = None  # from 0 to 1: `value` for the thresholded prediction


class SampleScores(NamedTuple):
    """The input of the paper's selector. Every field has shape `(batch,)`."""

    loss: Tensor  # cross-entropy, without smoothing, sample weights or regularization
    probability: Tensor  # of the label
    margin: Tensor  # of that probability over the highest probability of another class


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """One kind of target. Subclasses are frozen dataclasses, as a task is part of a cache key."""

    _: dataclasses.KW_ONLY
    loss_kind: LossKind = "per_sample"
    can_mix: bool = True  # whether the default selector may mix samples
    # Whether an operation may change the target unnoticed, and so must first be shown to be safe.
    needs_evidence: bool = False

    @property
    @abc.abstractmethod
    def class_count(self) -> int:
        """The number of distinct values in `ClassScores.classes`."""

    @property
    def class_heads(self) -> np.ndarray:
        """For each class index, the index of the network output that it belongs to."""
        return np.zeros(self.class_count, "int32")

    @abc.abstractmethod
    def check_targets(self, y: Any) -> None:
        """Raise `ValueError` if a value in the NumPy targets `y` is invalid."""

    @abc.abstractmethod
    def get_class_indices(self, y: Any) -> Tensor:
        """Return int32 `(batch, n)`: each sample's classes, padded with one that it has."""

    @abc.abstractmethod
    def compute_class_scores(
        self, targets: MixedTargets, outputs: Any, sample_weight: Any = None
    ) -> ClassScores:
        """Score `outputs` by the classes of each sample's unmixed target."""

    @abc.abstractmethod
    def compute_sample_scores(self, targets: MixedTargets, outputs: Any) -> SampleScores:
        """Score `outputs` with one value for each sample."""

    @abc.abstractmethod
    def mix_targets(self, targets: MixedTargets) -> Any:
        """Return the weighted mean of each sample's targets, as float32."""

    def compute_valid_mask(self, y: Any, sample_weight: Any) -> Tensor:
        """Return float32 `(batch,)`: 0.0 for a sample that the loss ignores, otherwise 1.0."""
        if sample_weight is None:
            return ops.ones(ops.shape(y)[:1], "float32")
        weights = ops.cast(sample_weight, "float32")
        weights = ops.reshape(weights, (ops.shape(weights)[0], -1))
        return ops.cast(ops.max(weights, axis=1) > 0, "float32")

    def blend_targets(self, targets: MixedTargets) -> Any:
        """Return mixed targets in the encoding of `targets.y`, for a loss that cannot be split."""
        return blend_samples(targets.y, targets.sources, targets.shares)

    def get_masks(self, y: Any, sample_weight: Any) -> Tensor:
        """Return the `(batch, H, W, K)` values that must move with the pixels, or None."""
        return None

    def build_sample_weight(self, sample_weight: Any, augmented: Augmented) -> Any:
        """Return the weights of `augmented`, which was made from a batch with `sample_weight`."""
        return sample_weight

    def build_targets(self, y: Any, augmented: Augmented) -> MixedTargets:
        """Return the targets of `augmented`, which was made from a batch with targets `y`."""
        return MixedTargets(y, augmented.sources, augmented.shares)


def gather_samples(structure: Any, indices: Tensor) -> Any:
    """Return the samples at `indices` of every tensor in `structure`. None stays None."""
    return keras.tree.map_structure(
        lambda tensor: None if tensor is None else ops.take(tensor, indices, axis=0), structure
    )


def blend_samples(tensor: Tensor, sources: Tensor, shares: Tensor) -> Tensor:
    """Return `sum_j shares[:, j] * tensor[sources[:, j]]`, as float32."""
    tensor = ops.cast(tensor, "float32")
    shape = (-1,) + (1,) * (len(tensor.shape) - 1)
    return sum(
        ops.reshape(shares[:, source], shape) * gather_samples(tensor, sources[:, source])
        for source in range(sources.shape[1])
    )


def build_metric_inputs(targets: MixedTargets, outputs: Any, sample_weight: Any) -> tuple:
    """Return `(y, y_pred, sample_weight)` for metrics. A mixed sample has its largest source's."""
    y = targets.y
    if targets.sources.shape[1] > 1:
        largest = ops.argmax(targets.shares, axis=1)[:, None]
        source = ops.take_along_axis(targets.sources, largest, axis=1)[:, 0]
        y, sample_weight = gather_samples((y, sample_weight), source)
    if targets.local_sample_count is None:
        return y, outputs, sample_weight
    return keras.tree.map_structure(
        lambda tensor: None if tensor is None else tensor[: targets.local_sample_count],
        (y, outputs, sample_weight),
    )
