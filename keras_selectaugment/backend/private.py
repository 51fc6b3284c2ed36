"""Every private name of Keras or TensorFlow that the package uses.

A release of either may move one. `tests/backend/test_private.py` then says which. Private modules
are imported where they are used, so that such a release cannot break the package's import.
"""

import inspect
import itertools
import pkgutil
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import keras
from packaging.version import Version

from keras_selectaugment.backend.hooks import override_attribute
from keras_selectaugment.rng import Tensor

SUPPORTED_KERAS = "keras>=3.13.2,<3.17"
# On JAX, newer Keras stacks the batches of one execution; older Keras passes them one by one.
STACKS_BATCHES = Version(keras.__version__).release >= (3, 16)


def import_private_name(name: str) -> Any:
    """Return the object that `name` denotes, as "module:attribute"."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"Keras {keras.__version__} has no `{name}`, which keras-selectaugment needs. "
            f'Install a supported version: pip install "{SUPPORTED_KERAS}"'
        ) from error


_function_ids = itertools.count(2**48)  # beyond any that TensorFlow assigns


class KeepsStepLogs(keras.Model):
    """Keras ends an epoch on the metrics' results only if the step logs no other key."""

    extra_log_names: Collection[str] = ()  # the keys that do not count for that rule

    def _get_metrics_result_or_logs(self, logs: Any) -> dict:
        extra = {key: logs[key] for key in self.extra_log_names if key in logs}
        other = {key: value for key, value in logs.items() if key not in extra}
        return super()._get_metrics_result_or_logs(other) | extra


def flatten_layers(*roots: keras.Layer, types: Any = object) -> list[Any]:
    """Return each of `roots` and every layer inside it, at any depth, that has one of `types`."""
    return [layer for root in roots for layer in root._flatten_layers() if isinstance(layer, types)]


def compute_compiled_loss(
    model: keras.Model, y: Tensor, outputs: Tensor, weights: Tensor
) -> Tensor:
    """Return the loss that was given to `compile`, without regularisation."""
    return model._compile_loss(y, outputs, weights)


def call_compute_loss(model: keras.Model, *arguments: Any, training: bool) -> Tensor:
    """Call `model.compute_loss`, with `training` only if an override of it takes that."""
    return model._compute_loss(*arguments, training=training)


def build_compiled_loss(loss: Any) -> keras.losses.Loss:
    """Return `loss` with the weighting and reduction that `compile` would add."""
    return import_private_name("keras.src.trainers.compile_utils:CompileLoss")(loss)


def compute_regularization_loss(model: keras.Model) -> Tensor:
    """Return the sum of the model's own losses, scaled for its replicas."""
    return sum(map(model._aggregate_additional_loss, model.losses))


def get_compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Return what `compile` was given."""
    return model._compile_config.config


def get_compile_record(model: keras.Model) -> object:
    """Return an object that each `compile` replaces, or None if `model` is not compiled."""
    return getattr(model, "_compile_config", None)


def copy_training_argument(source: keras.Model, target: keras.Model) -> bool:
    """Return whether Keras's steps pass `training` to `source`, and set `target` alike."""
    target._call_has_training_arg = source._call_has_training_arg
    return source._call_has_training_arg


def share_compiled_objects(source: keras.Model, target: keras.Model) -> None:
    """Make the compiled `target` use the loss and metric objects of the compiled `source`."""
    for name in ("_compile_loss", "_compile_metrics", "_loss_tracker"):
        vars(target)[name] = getattr(source, name)


def redirect_store(store: Any, map_path: Callable[[str], str | None]) -> None:
    """Make one open weights file store the rest of its objects at `map_path(path)`.

    `store` is the argument of `save_own_variables` or `load_own_variables`, which is the object
    through which Keras accesses the whole file. An object whose path maps to None is not written.
    """

    def redirect_method(method: Callable) -> Callable:
        def call_with_mapped_path(path: str, **kwargs: Any) -> Any:
            mapped_path = map_path(path)
            return {} if mapped_path is None else method(mapped_path, **kwargs)

        return call_with_mapped_path

    for name in ("make", "get", "has_path"):
        if hasattr(store, name):  # Keras 3.13 has no `has_path`
            setattr(store, name, redirect_method(getattr(store, name)))


def get_cached_logits(outputs: Tensor) -> Tensor:
    """Return what a last softmax or sigmoid was given, which Keras's losses prefer, or None."""
    return getattr(outputs, "_keras_logits", None)


def attach_logits(outputs: Tensor, logits: Tensor) -> Tensor:
    """Return `outputs` with `logits` attached, where `get_cached_logits` reads them."""
    if logits is not None:
        outputs.__dict__["_keras_logits"] = logits
    return outputs


def override_global_seed_generator(generator: keras.random.SeedGenerator) -> AbstractContextManager:
    """Within this context, a function of `keras.random` that is given no seed uses `generator`."""
    module: Any = inspect.getmodule(keras.random.SeedGenerator)  # This follows a moved module.
    import_private_name(f"{module.__name__}:global_seed_generator")  # raises if it is missing
    return override_attribute(module, "global_seed_generator", lambda: generator)


def disable_input_conversion(layer: keras.Layer) -> None:
    """Stop Keras from converting and casting a layer's inputs, as its own image layers do."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def get_entry_layer(layer: keras.Layer) -> keras.Layer:
    """Return the layer or model whose call has led to the present call of `layer`."""
    return layer._get_call_context().entry_layer


def is_inside_xla() -> bool:
    """Return whether TensorFlow is tracing a function for XLA."""
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def add_xla_barrier(arrays: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Return `arrays` behind an optimization barrier, in a function that XLA compiles."""
    from tensorflow.compiler.tf2xla.python import xla

    return tuple(xla.optimization_barrier(*arrays))


def parse_tensorflow_xla_flags() -> None:
    """Make TensorFlow read `TF_XLA_FLAGS` now if it has not yet, without initializing a device."""
    from tensorflow.python.client import pywrap_tf_session

    pywrap_tf_session.TF_GetXlaConstantFoldingDisabled()


def trace_with_stable_names(function: Any, *specs: Any) -> Any:
    """Trace a `tf.function` with the same names in every run, for the compilation cache's key.

    TensorFlow numbers functions from a counter that every tensor advances, in any thread.
    """
    from tensorflow.python.framework import ops

    with override_attribute(ops, "uid", _function_ids.__next__):
        return function.get_concrete_function(*specs)


def is_tracing_tf_data() -> bool:
    """Return whether TensorFlow is tracing a function of a `tf.data` pipeline."""
    import tensorflow as tf

    graph = tf.compat.v1.get_default_graph()
    while graph is not None and not getattr(graph, "name", "").startswith("Dataset_"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None


def disable_tfds_cloud_storage(tfds: Any) -> None:
    """Stop tensorflow-datasets from requesting metadata from Google Cloud Storage, which blocks."""
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
