"""Samples on the host, and their scores under the classifier between two training steps."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_selectaugment.backend.kernels import map_tensors
from keras_selectaugment.selectors.protocol import ActionSpace, Choice
from keras_selectaugment.tasks.base import ClassScores

type Arrays = dict[str, np.ndarray]  # a selector's state, by key
type RawBatch = tuple[Any, Any, Any]  # a batch as `fit` received it: x, y and sample_weight

MAX_SCORED_BATCH_SIZE = 64  # so that a small probe is not mostly padding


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
        data = map_tensors(lambda *arrays: np.concatenate(arrays), *(part.data for part in parts))
        return cls(data, np.concatenate([part.ids for part in parts]))

    def take(self, indices: np.ndarray) -> Self:
        return type(self)(map_tensors(lambda array: array[indices], self.data), self.ids[indices])

    def __len__(self) -> int:
        return len(self.ids)


class Scorer(NamedTuple):
    """The classifier with its current weights, in inference mode."""

    actions: ActionSpace
    class_heads: np.ndarray  # `Task.class_heads`
    image_shape: tuple[int, ...]  # (H, W, C) of the images that the augmentation receives
    score_batch: Callable[[RawBatch, Choice, np.ndarray], tuple]  # `Step.score`
    find_held_out: Callable[[RawBatch], np.ndarray]  # each sample's slot, or -1 if it is trained on

    def score(
        self,
        samples: Samples,
        indices: np.ndarray,
        batch_size: int,
        operations: np.ndarray | None = None,
        generator: np.random.Generator | None = None,
    ) -> tuple[ClassScores, np.ndarray]:
        """Score the samples at `indices`, clean or each under its `Choice.operation`.

        Also return a mask of the images that changed. All batches have one size, to compile once.
        """
        size, applies = min(batch_size, MAX_SCORED_BATCH_SIZE), operations is not None
        if operations is None:
            magnitudes = np.zeros((len(indices), len(self.actions.names)), "float32")
            operations = magnitudes if self.actions.is_tuned else np.zeros(len(indices), "int32")
        results = []
        for batch in np.resize(np.arange(len(indices)), (math.ceil(len(indices) / size), size)):
            seed = generator.integers(0, 2**31, 2, "int32") if generator else np.zeros(2, "int32")
            choice = Choice(selected=np.full(size, applies), operation=operations[batch])
            results.append(self.score_batch(samples.take(indices[batch]).data, choice, seed))
        results = map_tensors(ops.convert_to_numpy, results)
        return map_tensors(lambda *parts: np.concatenate(parts)[: len(indices)], *results)
