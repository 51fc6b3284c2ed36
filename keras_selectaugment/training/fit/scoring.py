"""The `Scorer` through which a monitor evaluates the classifier between training steps."""

import numpy as np
from keras import ops

from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import Data
from keras_selectaugment.selectors.protocol import State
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
        self, data: Data, operation: np.ndarray, apply_mask: np.ndarray, seed: np.ndarray
    ) -> tuple[ClassScores, Tensor]:
        step, data = self._prepare(data)
        return self.backend.compile_score(step)(data, operation, apply_mask, seed)

    def find_held_out(self, data: Data) -> np.ndarray:
        step, data = self._prepare(data)
        return ops.convert_to_numpy(step.find_held_out(self.state, data)[0])

    def _prepare(self, data: Data) -> tuple[Step, Data]:
        x, layout = data[0], self.step.layout
        images = layout.get_images(x)
        step = self.cache.get_resized_step(self.step, images.shape[1:])
        return step, (layout.pack_inputs(images, x), *data[1:])
