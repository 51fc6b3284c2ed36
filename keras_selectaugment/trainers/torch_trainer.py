"""The training step on PyTorch, which runs eagerly on one device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from keras import ops

from keras_selectaugment.backend.kernels import map_tensors
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import RawBatch
from keras_selectaugment.trainers.base import BaseTrainer
from keras_selectaugment.training.backend import Backend
from keras_selectaugment.training.step import Step


class _Backend(Backend):
    def read(self, variable: keras.Variable) -> Tensor:
        return variable.value.detach()

    def compile_score(self, step: Step) -> Callable:
        score = functools.partial(step.score, self.model._get_functions(step))
        return torch.no_grad()(lambda *args: score(*map_tensors(ops.convert_to_tensor, args)))

    def copy_to_host(self, batch: Any) -> RawBatch:
        return map_tensors(ops.convert_to_numpy, keras.utils.unpack_x_y_sample_weight(batch))


class StepContext(_Backend):
    replica = 0

    def __init__(self, model: "Trainer", data: Any) -> None:
        super().__init__(model)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        self.step = model._session.get_step(x)
        data = self.step.layout.select_inputs(x), y, sample_weight
        self.data = map_tensors(ops.convert_to_tensor, data)
        self.classify = model._build_functions(self.step)

    @torch.enable_grad()
    def run_train_step(self, data: tuple) -> dict:
        return self.model.run_keras_train_step(data)


class Trainer(BaseTrainer):
    """Keras passes it the batches of one execution, and not their iterator."""

    backend_type = _Backend
    can_read_ahead = False

    def make_train_function(self, force: bool = False) -> None:
        if keras.distribution.distribution() is not None:
            raise ValueError(
                "SelectAugment does not support `keras.distribution` on the PyTorch backend. Train "
                "on one device, or set KERAS_BACKEND to 'jax'."
            )
        super().make_train_function(force)

    @torch.no_grad()
    def _train(self, batches: Sequence[Any]) -> dict:
        backend = _Backend(self, batches, self._session.lookahead)
        self._session.before_step(backend)
        for batch in backend.restore_stream():
            logs = self.train_step(batch)
        self._session.after_step(backend)
        return logs

    def _build_functions(self, step: Step) -> Callable:
        return step.build_classify(self.build_inference_function(_Backend(self).read))
