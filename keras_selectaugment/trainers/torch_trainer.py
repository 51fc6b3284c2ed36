"""The training step on PyTorch, which runs eagerly on one device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from keras import ops

from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import RawBatch
from keras_selectaugment.trainers.base import BaseTrainer
from keras_selectaugment.training.run_variables import Assignments
from keras_selectaugment.training.step import Step


def _read_variable(variable: keras.Variable) -> Tensor:
    return variable.value


def _map_tensors(fn: Callable[[Any], Any], batch: Any) -> RawBatch:
    return keras.tree.map_structure(
        lambda tensor: None if tensor is None else fn(tensor),
        keras.utils.unpack_x_y_sample_weight(batch),
    )


class StepContext:
    """One step's batch and variables."""

    read = staticmethod(_read_variable)
    replica = 0

    def __init__(self, model: "Trainer", data: Any) -> None:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        self.model, self.step = model, model._session.get_step(x)
        x = self.step.layout.pack_inputs(self.step.layout.get_images(x), x)
        self.data = _map_tensors(ops.convert_to_tensor, (x, y, sample_weight))
        self.classify = self.step.build_classify(model.build_inference_function(self.read))

    def run_train_step(self, data: tuple, assignments: Assignments) -> dict:
        """Make the assignments, then run Keras's own training step on `data`."""
        for variable, value in assignments:
            variable.assign(value)
        with torch.enable_grad():
            return self.model.run_keras_train_step(data)


class Trainer(BaseTrainer):
    """Keras passes it the batches of one execution, and not their iterator."""

    can_read_ahead = False

    def make_train_function(self, force: bool = False) -> None:
        if keras.distribution.distribution() is not None:
            raise ValueError(
                "SelectAugment does not support `keras.distribution` on the PyTorch backend. Train "
                "on one device, or set KERAS_BACKEND to 'jax'."
            )
        super().make_train_function(force)

    def read_variable(self, variable: keras.Variable) -> Tensor:
        return variable.value.detach()

    def copy_to_host(self, batch: Any) -> RawBatch:
        return _map_tensors(ops.convert_to_numpy, batch)

    @torch.no_grad()
    def _train(self, batches: Sequence[Any]) -> dict:
        iterator = iter(batches)
        self._session.before_step(self.build_backend(iterator))
        for batch in self._session.lookahead.restore(iterator):
            logs = self.train_step(batch)
        self._session.after_step(self.build_backend())
        return logs

    def _build_functions(self, step: Step) -> Callable:
        return step.build_classify(self.build_inference_function(_read_variable))

    def _build_score_function(self, step: Step) -> Callable:
        classify = self._get_functions(step)
        return functools.partial(_call_with_tensors, functools.partial(step.score, classify))


@torch.no_grad()
def _call_with_tensors(fn: Callable, data: RawBatch, *arrays: Any) -> Any:
    return fn(_map_tensors(ops.convert_to_tensor, data), *map(ops.convert_to_tensor, arrays))
