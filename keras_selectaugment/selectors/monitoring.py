"""The interface of a selector that measures the classifier between training steps.

A `Monitor` runs in Python, on NumPy arrays. It changes the selector's state, and the compiled step
only reads it, so the step has no conditional and does not wait for the host.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import keras
import numpy as np

from keras_selectaugment.selectors.progress import TrainingProgress
from keras_selectaugment.tasks.base import ClassScores

type Arrays = dict[str, np.ndarray]  # a selector's state, by key
type RawBatch = tuple[Any, Any, Any]  # a batch as `fit` received it: x, y and sample_weight

MAX_SCORED_BATCH_SIZE = 64  # so that a small probe is not mostly padding


class ActionSpace(NamedTuple):
    """The operations that a selector chooses from."""

    names: tuple[str, ...]  # of the members of the pool, or of the operations of a `Tuned` layer
    is_tuned: bool = False  # a sample gets a magnitude for each operation, not one member
    never: frozenset[str] = frozenset()  # operations that must not be applied
    always: frozenset[str] = frozenset()  # operations that the user declared safe
    needs_evidence: bool = False  # an operation of `Tuned` may change the targets unnoticed


@dataclasses.dataclass(frozen=True)
class Samples:
    """Samples on the host. Every array in `data` has one entry for each of `ids`."""

    data: RawBatch
    ids: np.ndarray  # a sample keeps its id for the whole `fit`

    @classmethod
    def from_data(cls, data: RawBatch) -> Self:
        return cls(data, np.arange(len(keras.tree.flatten(data)[0])))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the `parts` whose arrays have the shapes of the first's."""
        shapes = [[np.shape(array)[1:] for array in keras.tree.flatten(p.data)] for p in parts]
        parts = [part for part, shape in zip(parts, shapes, strict=True) if shape == shapes[0]]
        data = keras.tree.map_structure(
            lambda *arrays: None if arrays[0] is None else np.concatenate(arrays),
            *(part.data for part in parts),
        )
        return cls(data, np.concatenate([part.ids for part in parts]))

    def take(self, indices: np.ndarray) -> Self:
        data = keras.tree.map_structure(lambda a: None if a is None else a[indices], self.data)
        return type(self)(data, self.ids[indices])

    def __len__(self) -> int:
        return len(self.ids)


class FitPlan(NamedTuple):
    """What is known of a `fit` before it starts."""

    validation: Samples | None  # a subset of the validation data
    may_stop_early: bool
    trainable_fraction: float  # of the classifier's parameters


class Scorer(Protocol):
    """The classifier with its current weights, in inference mode."""

    actions: ActionSpace
    class_heads: np.ndarray  # `Task.class_heads`
    image_shape: tuple[int, ...]  # (H, W, C) of the images that the augmentation receives

    def score(
        self,
        samples: Samples,
        indices: np.ndarray,
        batch_size: int,
        operations: np.ndarray | None = None,
        generator: np.random.Generator | None = None,
    ) -> tuple[ClassScores, np.ndarray]:
        """Score the samples at `indices`, clean or each under its `Choice.operation`.

        Also return a mask of the images that changed.
        """

    def find_held_out(self, data: RawBatch) -> np.ndarray:
        """Return the ids of `Selector.find_held_out` for a training batch."""


class Monitor(abc.ABC):
    """Exists for one `fit`. A method that takes the selector's state returns the new state."""

    @abc.abstractmethod
    def describe_plan(self) -> str:
        """Return a sentence for the user, at the start of `fit`."""

    @abc.abstractmethod
    def describe_outcome(self, values: Arrays) -> str | None:
        """Return a sentence for the user at the end of `fit`, if the plan did not hold."""

    @abc.abstractmethod
    def begin_epoch(self, values: Arrays, progress: TrainingProgress) -> Arrays:
        """`progress` holds Python integers."""

    @abc.abstractmethod
    def needs_batch(self, epoch_step: int) -> bool:
        """Return whether to call `observe` before this step. It must not wait for the device."""

    @abc.abstractmethod
    def may_score(self, epoch_step: int) -> bool:
        """Return whether `observe` may run the classifier before this step."""

    @abc.abstractmethod
    def observe(
        self, values: Arrays, epoch_step: int, step_count: int, batch: Samples, scorer: Scorer
    ) -> Arrays:
        """Run before the `step_count` steps that will train on `batch`."""

    @abc.abstractmethod
    def get_epoch_amount(self) -> float:
        """Return the largest sum over operations of strength times rate in this epoch."""

    @abc.abstractmethod
    def end_epoch(self, values: Arrays) -> Arrays:
        """Run before the user's callbacks, which may save the model."""
