"""The `Scorer` through which a monitor evaluates the classifier between training steps."""

import math

import keras
import numpy as np
from keras import ops

from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import MAX_SCORED_BATCH_SIZE, RawBatch, Samples
from keras_selectaugment.selectors.protocol import Choice, State
from keras_selectaugment.tasks.base import ClassScores
from keras_selectaugment.training.fit.backend import Backend
from keras_selectaugment.training.step import Step
from keras_selectaugment.training.step_cache import StepCache


class StepScorer:
    """Validation images may have another size than training images, and so another step."""

    def __init__(self, step: Step, cache: StepCache, state: State, backend: Backend) -> None:
        self.step, self.cache, self.state, self.backend = step, cache, state, backend
        self.actions, self.class_heads = step.actions, step.task.class_heads
        self.image_shape = step.chains.members[0].output_spec.shape

    def score(
        self,
        samples: Samples,
        indices: np.ndarray,
        batch_size: int,
        operations: np.ndarray | None = None,
        generator: np.random.Generator | None = None,
    ) -> tuple[ClassScores, np.ndarray]:
        """Score in batches of one size, so that one compiled function serves every call."""
        size, applies = min(batch_size, MAX_SCORED_BATCH_SIZE), operations is not None
        if operations is None:
            shape = (len(indices), len(self.actions.names))
            operations = (
                np.zeros(shape, "f4") if self.actions.is_tuned else np.zeros(shape[0], "i4")
            )
        results = []
        for batch in np.resize(np.arange(len(indices)), (math.ceil(len(indices) / size), size)):
            step, data = self._prepare(samples.take(indices[batch]).data)
            seed = generator.integers(0, 2**31, 2, "int32") if generator else np.zeros(2, "int32")
            score = self.backend.compile_score(step)
            choice = Choice(selected=np.full(size, applies), operation=operations[batch])
            results.append(score(data, choice, seed))

        def concatenate(*parts: Tensor) -> np.ndarray:
            return np.concatenate(list(map(ops.convert_to_numpy, parts)))[: len(indices)]

        return keras.tree.map_structure(concatenate, *results)

    def find_held_out(self, data: RawBatch) -> np.ndarray:
        step, data = self._prepare(data)
        return ops.convert_to_numpy(step.find_held_out(self.state, data)[0])

    def _prepare(self, data: RawBatch) -> tuple[Step, RawBatch]:
        x, layout = data[0], self.step.layout
        images = layout.get_images(x)
        step = self.cache.get_resized_step(self.step, images.shape[1:])
        return step, (layout.pack_inputs(images, x), *data[1:])
