"""The training step on TensorFlow: replicas, and layers that XLA cannot compile."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_selectaugment.backend.hooks import override_attribute
from keras_selectaugment.backend.kernels import jit, map_tensors
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import RawBatch
from keras_selectaugment.trainers.base import BaseTrainer
from keras_selectaugment.training.backend import Backend
from keras_selectaugment.training.layout import infer_layout_from_shapes
from keras_selectaugment.training.step import Step

_TPU = tf.distribute.TPUStrategy


def _fill_empty_replicas(data: tuple) -> tuple[tuple, Tensor, Tensor]:
    """Copy samples to a replica that has none, whose batch statistics would be NaN.

    Returns the batch, its sample count before borrowing, and this replica's loss weight.
    """
    context = tf.distribute.get_replica_context()
    sample_count = tf.shape(keras.tree.flatten(data)[0])[0]
    replica, replicas = context.replica_id_in_sync_group, context.num_replicas_in_sync
    # Sums only: TensorFlow's all_gather crashes on a tensor with no samples.
    local_counts = tf.one_hot(replica, replicas) * tf.cast(sample_count, "float32")
    counts = context.all_reduce("sum", local_counts)
    is_source_replica = tf.cast(tf.argmax(counts) == tf.cast(replica, "int64"), "float32")
    max_count = tf.cast(tf.reduce_max(counts), "int32")
    borrowed_count = tf.where(tf.reduce_min(counts) == 0, max_count, 1)
    appended_count = tf.where(sample_count == 0, borrowed_count, 0)

    def fill_tensor(tensor: Tensor) -> Tensor:
        contribution = tf.cast(tensor[:borrowed_count], "float32") * is_source_replica
        missing_count = borrowed_count - tf.shape(contribution)[0]
        padding = [(0, missing_count)] + [(0, 0)] * (tensor.shape.rank - 1)
        borrowed = tf.cast(context.all_reduce("sum", tf.pad(contribution, padding)), tensor.dtype)
        return tf.concat([tensor, borrowed[:appended_count]], axis=0)

    weight = tf.cast(sample_count, "float32") * replicas / tf.reduce_sum(counts)
    return map_tensors(fill_tensor, data), sample_count, weight


def _replay_batches(batches: list, iterator: Any) -> Any:
    """Return an iterator over `batches` that Keras traces as it does `iterator`."""
    if len(batches) == 1 or not isinstance(iterator, tf.data.Iterator):
        return batches
    experimental = tf.data.experimental
    variants = (experimental.to_variant(tf.data.Dataset.from_tensors(batch)) for batch in batches)
    parts = [experimental.from_variant(variant, iterator.element_spec) for variant in variants]
    return iter(functools.reduce(tf.data.Dataset.concatenate, parts))


class _Functions(NamedTuple):
    """What is traced for one step, and so for one size of image."""

    classify: Callable
    run_train_step: Callable
    train: Callable
    score: Callable


class _Backend(Backend):
    def read(self, variable: keras.Variable) -> Tensor:
        return tf.convert_to_tensor(variable.value)

    def compile_score(self, step: Step) -> Callable:
        return self.model._get_functions(step).score

    def copy_to_host(self, batch: Any) -> RawBatch:
        shards = self.model.distribute_strategy.experimental_local_results(batch)
        joined = map_tensors(lambda *parts: np.concatenate(list(map(np.asarray, parts))), *shards)
        return keras.utils.unpack_x_y_sample_weight(joined)

    def get_local_batch(self, item: Any) -> Any:
        return self.model.distribute_strategy.experimental_local_results(item)[0]


class StepContext(_Backend):
    """One step's batch and variables, on one replica."""

    def __init__(self, model: "Trainer", data: Any) -> None:
        super().__init__(model)
        self.step, self.functions = model._step, model._get_functions(model._step)
        self.classify = self.functions.classify
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        images = self.step.layout.get_images(x)
        if tf.inside_function():  # Keras relaxes the shape on retracing
            images = tf.ensure_shape(images, (None, *self.step.layout.shape))
        self.data = self.step.layout.pack_inputs(images, x), y, sample_weight
        context = tf.distribute.get_replica_context()
        self.replica, self.replica_fields = tf.cast(context.replica_id_in_sync_group, "int32"), {}
        # A TPU's replicas get batches of one static shape.
        if context.num_replicas_in_sync > 1 and not isinstance(context.strategy, _TPU):
            self.data, sample_count, weight = _fill_empty_replicas(self.data)
            self.replica_fields = {"local_sample_count": sample_count, "replica_weight": weight}

    def run_train_step(self, data: tuple) -> dict:
        x, targets, weights = data
        return self.functions.run_train_step((x, targets._replace(**self.replica_fields), weights))


class Trainer(BaseTrainer):
    """Has Keras build the functions for each size of image, once the first batch is known."""

    jit_compile: bool
    backend_type = _Backend

    def write_export(self, served: keras.Model, path: str, format: str, **options: Any) -> None:
        if format != "tf_saved_model":
            return served.export(path, format, **options)
        # Keras 3.13's own `export` writes every weight twice.
        verbose = options.pop("verbose", None)
        default = map_tensors(lambda t: tf.TensorSpec(t.shape, t.dtype, t.name), served.input)
        signature = options.pop("input_signature", None) or [default]
        archive = keras.export.ExportArchive()
        archive.add_endpoint("serve", served.__call__, signature, **options)
        for name in ("variables", "trainable_variables", "non_trainable_variables"):
            archive.add_variable_collection(name, [v.value for v in getattr(served, name)])
        archive.write_out(path, verbose=verbose is not False)

    def open_variable_scope(self) -> Any:
        return self.distribute_strategy.scope()

    def make_test_function(self, force: bool = False) -> None:
        if self.test_function is None or force:
            with override_attribute(self, "jit_compile", self._can_infer_with_xla()):
                super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> None:
        if self.predict_function is None or force:
            with override_attribute(self, "jit_compile", self._can_infer_with_xla()):
                super().make_predict_function(force)

    def _can_infer_with_xla(self) -> bool:
        shape = (self.get_build_config() or {}).get("input_shape")
        shape = shape or getattr(self, "input_shape", None)
        if not (self.jit_compile and self._preprocessing.may_modify_images and shape):
            return self.jit_compile
        return self._preprocessing.supports_xla(infer_layout_from_shapes(self.classifier, shape))

    def _build_functions(self, step: Step) -> _Functions:
        """Return Keras's functions, outside XLA if a layer of the step must be."""
        uses_xla = self.jit_compile
        if uses_xla and self._preprocessing.converter is not None:  # it runs with the classifier
            uses_xla = self._preprocessing.supports_xla(step.layout)
        is_split = uses_xla and not all(adapter.supports_xla() for adapter in step.adapters)
        classify = step.build_classify(self.build_inference_function(_Backend(self).read))
        if not self.run_eagerly:  # a separate function, so that all passes share one trace
            trace = tf.function(jit_compile=is_split or None, autograph=False)
            classify = trace(functools.partial(classify))
        score: Callable = functools.partial(step.score, classify)
        with override_attribute(self, "jit_compile", uses_xla and not is_split):
            train = self._build_keras_function()
            score = score if self.run_eagerly else jit(score, self.jit_compile)
        run_train_step = jit(self.run_keras_train_step) if is_split else self.run_keras_train_step
        return _Functions(classify, run_train_step, train, score)

    def _train(self, iterator: Any) -> dict:
        backend = _Backend(self, iterator, self._session.lookahead)
        self._session.before_step(backend)
        if backend.lookahead:
            items = itertools.islice(backend.restore_stream(), self.steps_per_execution)
            iterator = _replay_batches(list(items), iterator)
        logs = self._run(iterator)
        self._session.after_step(backend)
        return logs

    def _run(self, iterator: Any) -> dict:
        """Run one execution. If the size of the images is not declared, each batch tells it."""
        # Left to fetch a single batch itself, Keras 3.13 runs part of a step past a stream's end.
        if self.steps_per_execution > 1 and (shape := self._get_declared_shape(iterator)):
            step = self._session.cache.get_resized_step(self._session.step, shape)
            return self._run_step(step, iterator)
        logs = None
        for batch in itertools.islice(iterator, self.steps_per_execution):
            x = keras.utils.unpack_x_y_sample_weight(_Backend(self).get_local_batch(batch))[0]
            logs = self._run_step(self._session.get_step(x), [batch])
        if logs is None:
            raise StopIteration
        return logs

    def _run_step(self, step: Step, iterator: Any) -> dict:
        self._step = step  # for the `StepContext`, if this is traced
        return self._get_functions(step).train(iterator)

    def _get_declared_shape(self, iterator: Any) -> tuple | None:
        if not hasattr(iterator, "element_spec"):
            return None
        x = keras.utils.unpack_x_y_sample_weight(iterator.element_spec)[0]
        x = self._session.step.layout.get_images(x)
        shape = (x if hasattr(x, "shape") else tf.nest.flatten(x, expand_composites=True)[0]).shape
        return None if shape.rank is None or None in (sizes := tuple(shape)[1:]) else sizes
