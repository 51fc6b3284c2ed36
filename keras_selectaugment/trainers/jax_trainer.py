"""The training step on JAX, where variables are passed as arguments."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils

from keras_selectaugment.backend.kernels import is_traced
from keras_selectaugment.backend.private import STACKS_BATCHES
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import RawBatch
from keras_selectaugment.trainers.base import BaseTrainer
from keras_selectaugment.training.arguments import has_custom_step
from keras_selectaugment.training.backend import Backend
from keras_selectaugment.training.run_variables import Assignments
from keras_selectaugment.training.step import Step

_PLATFORMS = "cpu", "cuda", "rocm", "tpu"


def _place_like(value: Tensor, array: jax.Array) -> jax.Array:
    """An array that is committed to its devices in another way would compile the step again."""
    if is_traced(array):
        return value
    return jax.device_put(value.astype(array.dtype), array.sharding if array.committed else None)


def _get_variable_groups(model: keras.Model) -> tuple[list, list, list]:
    return model.trainable_variables, model.non_trainable_variables, model.metrics_variables


def _map_state(model: keras.Model, state: tuple) -> dict[int, Tensor]:
    """Return the values in a training or test `state` by the id of their variable."""
    trainable, non_trainable, *_, metrics = state  # a test step has no optimizer
    keys = map(id, itertools.chain(*_get_variable_groups(model)))
    return dict(zip(keys, [*trainable, *non_trainable, *metrics], strict=True))


def _build_state(model: keras.Model, values: dict[int, Tensor], state: tuple) -> tuple:
    """Return the state of `model` with these `values`, and the optimizer's part of `state`."""
    *weights, metrics = ([values[id(v)] for v in group] for group in _get_variable_groups(model))
    return *weights, *state[2:-1], metrics


class _Backend(Backend):
    def compile_score(self, step: Step) -> Callable:
        values = [list(map(self.read, group)) for group in _get_variable_groups(self.model)[:2]]
        return functools.partial(self.model._get_functions(step)[1], values)

    def copy_to_host(self, batch: Any) -> RawBatch:
        def copy(array: Any) -> np.ndarray:
            is_local = getattr(array, "is_fully_addressable", True)
            return np.asarray(array if is_local else multihost_utils.process_allgather(array, True))

        return keras.utils.unpack_x_y_sample_weight(jax.tree.map(copy, batch))

    def get_local_batch(self, batch: Any) -> Any:
        if STACKS_BATCHES and self.model.steps_per_execution > 1:
            batch = batch[0] if isinstance(batch, list) else jax.tree.map(lambda t: t[0], batch)
        return jax.tree.map(
            lambda t: t if getattr(t, "is_fully_addressable", True) else t.addressable_data(0),
            batch,
        )


class _StateBackend(_Backend):
    """During an epoch the variables hold no value: `fit` passes a `state` from step to step."""

    def __init__(self, model: "Trainer", state: tuple, *stream: Any) -> None:
        super().__init__(model, *stream)
        self.state = state

    @functools.cached_property
    def _values(self) -> dict[int, Tensor]:
        return _map_state(self.model, self.state)

    def read(self, variable: keras.Variable) -> Tensor:
        return self._values[id(variable)]

    def assign(self, assignments: Assignments) -> None:
        for variable, value in assignments:
            self._values[id(variable)] = _place_like(value, self.read(variable))
        self.state = _build_state(self.model, self._values, self.state)

    def peek_execution(self) -> list[RawBatch]:
        if not STACKS_BATCHES or (count := self.model.steps_per_execution) == 1:
            return super().peek_execution()
        if isinstance(item := next(self.peek_items()), list):  # the last, with fewer batches
            return list(map(self.copy_to_host, item))
        stacked = self.copy_to_host(item)
        return [jax.tree.map(operator.itemgetter(index), stacked) for index in range(count)]

    def peek_local(self) -> Iterator[tuple]:
        """The inspection also calls the model, whose variables `fit` has purged."""
        for variable in itertools.chain(*_get_variable_groups(self.model)):
            variable.assign(self.read(variable))
        for variable, value in zip(self.model.optimizer.variables, self.state[2], strict=True):
            variable.assign(value)
        return super().peek_local()


class StepContext(_StateBackend):
    """One step's batch and variables. The selector sees the global batch, so as one replica."""

    replica = 0

    def __init__(self, model: "Trainer", state: tuple, data: Any) -> None:
        super().__init__(model, state)
        self.data = keras.utils.unpack_x_y_sample_weight(data)
        self.step = model._session.get_step(self.data[0])
        self.classify = self.step.build_classify(model.build_inference_function(self.read))

    def run_train_step(self, data: tuple) -> tuple[dict, tuple]:
        model = self.model
        if not has_custom_step(model.classifier):
            return keras.Model.train_step(model, self.state, data)
        logs, state = model.run_classifier_step(model.classifier.train_step, self.state, data)
        return {**logs, **model.epoch_logs.compute_means(self.read)}, state


class Trainer(BaseTrainer):
    """Passes the training state to the session before it reaches the function that Keras builds."""

    backend_type = _Backend

    def make_train_function(self, force: bool = False) -> None:
        super().make_train_function(force)
        if not self._session.needs_inspection():
            self._get_functions(self._session.step)  # now, as Keras reads the variables' shardings

    def test_step(self, state: tuple, data: Any) -> tuple[dict, tuple]:  # type: ignore[override]
        if has_custom_step(self.classifier):
            return self.run_classifier_step(self.classifier.test_step, state, data)
        return keras.Model.test_step(self, state, data)

    def run_classifier_step(self, step: Callable, state: tuple, data: Any) -> tuple[dict, tuple]:
        """Run the classifier's own `step` on its part of `state`, and merge the result back."""
        values = _map_state(self, state)
        logs, updated = step(_build_state(self.classifier, values, state), self.unwrap_data(data))
        return logs, _build_state(self, values | _map_state(self.classifier, updated), updated)

    def write_export(self, served: keras.Model, path: str, format: str, **options: Any) -> None:
        if format == "tf_saved_model":  # by default it would serve only on this kind of device
            all_platforms = {"native_serialization_platforms": _PLATFORMS}
            options["jax2tf_kwargs"] = all_platforms | (options.get("jax2tf_kwargs") or {})
        served.export(path, format, **options)

    def _build_functions(self, step: Step) -> tuple[Callable, Callable]:
        """Return Keras's train function, and `step.score` as a function of the variables too."""

        def score(values: list[list], *arguments: Any) -> Any:
            forward = functools.partial(self.stateless_call, *values, training=False)
            return step.score(step.build_classify(lambda x: forward(x)[0]), *arguments)

        is_compiled = self.jit_compile and not self.run_eagerly
        return self._build_keras_function(), jax.jit(score) if is_compiled else score

    def _train(self, state: tuple, iterator: Iterator) -> tuple[dict, tuple]:
        session = self._session
        backend = _StateBackend(self, state, iterator, session.lookahead)
        session.before_step(backend)
        train, _ = self._get_functions(session.step)
        logs, state = train(backend.state, backend.restore_stream())
        session.after_step(_StateBackend(self, state))
        return logs, state
