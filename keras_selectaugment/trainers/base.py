"""What the backends' trainers share."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_selectaugment.backend.private import KeepsStepLogs
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import MixedTargets
from keras_selectaugment.tasks.losses import blend_batch
from keras_selectaugment.training.arguments import has_custom_step
from keras_selectaugment.training.backend import Backend
from keras_selectaugment.training.fit.session import FitSession
from keras_selectaugment.training.preprocessing import Preprocessing
from keras_selectaugment.training.run_variables import Read


class BaseTrainer(KeepsStepLogs):
    """A model that lets its `FitSession` run before each execution of the training step."""

    _session: FitSession
    _preprocessing: Preprocessing
    train_function: Callable | None
    backend_type: type[Backend]
    can_read_ahead = True  # whether `_train` receives the iterator of a stream

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            self._get_functions = functools.cache(self._build_functions)
            self.train_function = self._train

    def unwrap_data(self, data: Any) -> Any:
        """Return a training or test batch as the classifier's own step takes it."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if isinstance(y, MixedTargets):
            y, sample_weight = blend_batch(self._session.step.task, y, sample_weight)
        return keras.utils.pack_x_y_sample_weight(self._preprocessing(x), y, sample_weight)

    def run_keras_train_step(self, data: tuple) -> dict:
        """Run Keras's step, or the classifier's own, on a backend with stateful variables."""
        if not has_custom_step(self.classifier):
            return keras.Model.train_step(self, data)
        logs = self.classifier.train_step(self.unwrap_data(data))
        return {**logs, **self.epoch_logs.compute_means()}

    def test_step(self, data: Any) -> dict:
        if has_custom_step(self.classifier):
            return self.classifier.test_step(self.unwrap_data(data))
        return super().test_step(data)

    def write_export(self, served: keras.Model, path: str, format: str, **options: Any) -> None:
        served.export(path, format, **options)

    def build_backend(self) -> Backend:
        return self.backend_type(self)

    def open_variable_scope(self) -> Any:
        return contextlib.nullcontext()

    def build_inference_function(self, read: Read) -> Callable[[Tensor], Tensor]:
        """Return the model in inference mode, as a function that changes no variable."""

        def forward(x: Tensor) -> Tensor:
            groups = self.trainable_variables, self.non_trainable_variables
            values = ([read(variable) for variable in group] for group in groups)
            return self.stateless_call(*values, x, training=False)[0]

        return forward

    def _build_keras_function(self) -> Callable:
        """Return a new train function of Keras's, with `train_step` inside it."""
        outer = self.train_function
        # A new object, so that JAX does not reuse an earlier trace.
        self.__dict__["train_step"] = functools.partial(self.train_step)
        try:
            super().make_train_function(force=True)
            return self.train_function  # type: ignore[return-value]
        finally:
            del self.__dict__["train_step"]
            self.train_function = outer
