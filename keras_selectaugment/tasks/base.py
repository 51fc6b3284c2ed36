"""The interface through which the training step and the selectors read targets and outputs."""

import abc
import dataclasses
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from keras import ops

from keras_selectaugment.augment.base import Augmented, labels_kept
from keras_selectaugment.backend.kernels import map_tensors
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.movers import Mover

# What a loss returns: one value per sample, their mean, their sum, or another batch statistic.
type LossKind = Literal["per_sample", "mean", "sum", "batch"]


class MixedTargets(NamedTuple):
    """The targets of a batch in which sample `i` is `shares[i, j]` of sample `sources[i, j]`."""

    y: Any  # in the structure and encoding that `fit` received
    sources: Tensor  # int32 (batch, k)
    shares: Tensor  # float32 (batch, k)
    # Under a distribution strategy: the number of samples that are not borrowed from another
    # replica, and the weight of this replica's loss.
    local_sample_count: Tensor = None
    replica_weight: Tensor = None
    sample_weight: Any = None  # moved with the images, and not mixed
    clean_outputs: Any = None  # of the unaugmented batch, in a probe of a task that needs them


class OutputSample(NamedTuple):
    """What `fit` shows of one output of the network."""

    loss: Any  # this output's entry of what was passed to `compile`
    y: np.ndarray  # for any number of samples
    outputs: Tensor  # for the first few of them
    image_size: tuple[int, ...]  # the height and the width

    @property
    def loss_name(self) -> str:
        loss = getattr(self.loss, "func", self.loss)
        name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        return name.lower()

    @property
    def has_builtin_loss(self) -> bool:
        """Whether the loss is one of Keras's, which all return one value per sample."""
        fn = getattr(self.loss, "fn", None) or getattr(self.loss, "func", self.loss)
        return fn is None or isinstance(fn, str) or fn.__module__.startswith("keras.")

    @property
    def output_shape(self) -> tuple[int, ...]:
        return tuple(self.outputs.shape[1:])

    @property
    def has_equal_sizes(self) -> bool:
        return self.y[0].size == np.prod(self.output_shape)

    @property
    def has_image_size(self) -> bool:
        """Whether the targets and the outputs have a value for each pixel, with channels last."""
        return self.y.shape[1:3] == self.output_shape[:2] == self.image_size and self.y.ndim <= 4

    def count_columns(self, class_axis: int) -> list[int]:
        """Return the size of `class_axis` in the outputs and the targets, or 1 if they lack it."""
        shapes = tuple(self.outputs.shape), self.y.shape
        return [int(shape[class_axis]) if len(shape) > class_axis else 1 for shape in shapes]

    def describe_shapes(self) -> str:
        return f"a target of shape {self.y.shape[1:]} and an output of shape {self.output_shape}"

    def build_shape_error(self, task_name: str, expected: str) -> ValueError:
        return ValueError(
            f"{task_name} needs targets and outputs {expected}. Received: "
            f"{self.describe_shapes()} for each image of size {self.image_size}."
        )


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
    """One kind of target. Subclasses are frozen dataclasses, as a task is part of a cache key.

    A user sets the positional fields, and `resolve` sets the keyword-only ones from the data.
    """

    _: dataclasses.KW_ONLY
    loss_kind: LossKind = "per_sample"
    can_mix: bool = True  # whether the default selector may mix samples
    # Whether an operation may change the target unnoticed, and so must first be shown to be safe.
    needs_evidence: bool = False
    unsafe_operations: tuple[str, ...] = ()  # those of `Tuned` that are known to change it
    has_pixel_targets: bool = False  # whether the target has a value for each pixel
    has_custom_loss: bool = False  # which may mask targets that Keras's losses do not accept
    needs_clean_outputs: bool = False  # see `MixedTargets`

    def resolve(self, sample: OutputSample) -> Self:
        """Return the task for this output, or raise `ValueError` if it does not fit."""
        return dataclasses.replace(self, has_custom_loss=not sample.has_builtin_loss)

    @abc.abstractmethod
    def describe(self) -> str:
        """Return a noun phrase for an inferred task, with the `task` that would allow more."""

    def get_config(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if not f.kw_only}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    @property
    def class_count(self) -> int:
        """The number of distinct values in `ClassScores.classes`."""
        return 1

    @property
    def class_heads(self) -> np.ndarray:
        """For each class index, the index of the network output that it belongs to."""
        return np.zeros(self.class_count, "int32")

    def check_targets(self, y: Any) -> None:  # noqa: B027 (by default, any value is valid)
        """Raise `ValueError` if a value in the NumPy targets `y` is invalid."""

    def get_class_indices(self, y: Any) -> Tensor:
        """Return int32 `(batch, n)`: each sample's classes, padded with one that it has."""
        classes = ops.arange(self.class_count, dtype="int32")
        return ops.broadcast_to(classes, (ops.shape(y)[0], self.class_count))

    @abc.abstractmethod
    def compute_class_scores(self, targets: MixedTargets, outputs: Any) -> ClassScores:
        """Score `outputs` by the classes of each sample's unmixed target."""

    @abc.abstractmethod
    def compute_sample_scores(self, targets: MixedTargets, outputs: Any) -> SampleScores:
        """Score `outputs` with one value for each sample."""

    def mix_targets(self, targets: MixedTargets) -> Any:
        """Return the weighted mean of each sample's targets, if the task has one, as float32."""
        return targets.y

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

    def move_targets(self, y: Any, sample_weight: Any, mover: Mover) -> tuple[Any, Any]:
        """Return `y` and `sample_weight` after `mover` has moved what has a position."""
        if not self.has_pixel_targets:
            return y, sample_weight
        y, shape = mover.move_pixels(y), getattr(sample_weight, "shape", ())
        if len(shape) >= 3 and tuple(shape[1:3]) != (1, 1):
            sample_weight = ops.broadcast_to(sample_weight, (*ops.shape(y)[:3], *shape[3:]))
            sample_weight = mover.move_pixels(sample_weight)
        return y, sample_weight

    def build_targets(self, y: Any, augmented: Augmented) -> MixedTargets:
        """Return the targets of `augmented`, whose unmixed, moved targets are `y`."""
        if self.has_pixel_targets:  # CutMix has pasted them, so each has one source
            augmented = labels_kept(augmented.images)
        return MixedTargets(y, augmented.sources, augmented.shares)


@dataclasses.dataclass(frozen=True)
class UnmixableTask(Task):
    """Targets that have no weighted mean, and one score for each sample."""

    def resolve(self, sample: OutputSample) -> Self:
        return dataclasses.replace(super().resolve(sample), loss_kind="batch", can_mix=False)

    def build_scores(self, targets: MixedTargets, *fields: Tensor) -> ClassScores:
        """Return the scores with this `weight`, `value` and `chance`, each `(batch,)` or scalar."""
        valid_mask = self.compute_valid_mask(targets.y, targets.sample_weight)
        weight, value, chance = (ops.add(0 * valid_mask, field)[:, None] for field in fields)
        classes = self.get_class_indices(targets.y)
        return ClassScores(classes, weight * valid_mask[:, None], value, chance, value)

    def compute_sample_scores(self, targets: MixedTargets, outputs: Tensor) -> SampleScores:
        scores = self.compute_class_scores(targets, outputs)
        value = ops.where(scores.weight > 0, scores.value, scores.chance)[:, 0]
        return SampleScores(-ops.log(ops.maximum(value, 1e-7)), value, value - scores.chance[:, 0])

    def mix_targets(self, targets: MixedTargets) -> Tensor:
        if targets.sources.shape[1] > 1:
            raise ValueError(
                f"Samples cannot be mixed: the task is {self.describe()}. Use an `augmentation` "
                "that does not mix, such as 'auto'."
            )
        return targets.y

    blend_targets = mix_targets


def gather_samples(structure: Any, indices: Tensor) -> Any:
    return map_tensors(lambda tensor: ops.take(tensor, indices, axis=0), structure)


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
    if (count := targets.local_sample_count) is None:
        return y, outputs, sample_weight
    return map_tensors(lambda tensor: tensor[:count], (y, outputs, sample_weight))
