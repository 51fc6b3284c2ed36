"""Python code that runs outside a trace: once while tracing, or on the host in every step."""

import contextlib
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.backend.kernels import JAX, TENSORFLOW, TORCH
from keras_selectaugment.rng import Tensor

if TENSORFLOW:
    import tensorflow as tf
elif JAX:
    import jax


def run_outside_trace[T](job: Callable[..., T], *args: Any) -> T:
    """Return `job(*args)`, run eagerly in a new thread. Traces and Keras scopes are per thread."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(job, *args).result()


def broadcast_from_first_process[T](values: T) -> T:
    """Return the nested NumPy `values` of the first process of a JAX cluster, in all of them."""
    if not JAX or jax.process_count() == 1:
        return values
    from jax.experimental import multihost_utils

    return multihost_utils.broadcast_one_to_all(jax.tree.map(np.float32, values))


def call_in_python(fn: Callable[..., np.ndarray], shape: tuple, *tensors: Tensor) -> Tensor:
    """Call `fn` with `tensors` as NumPy arrays in every step. It returns float32 of `shape`."""
    if TENSORFLOW:
        return tf.ensure_shape(tf.numpy_function(fn, tensors, tf.float32), shape)
    if TORCH:
        return ops.convert_to_tensor(fn(*map(ops.convert_to_numpy, tensors)))
    return jax.pure_callback(fn, jax.ShapeDtypeStruct(shape, "float32"), *tensors)


def call_with_tf_data_support(
    fn: Callable[[Any], Any], inputs: Any, compute_output_spec: Callable[[Any], Any]
) -> Any:
    """Return `fn(inputs)`, also if `tf.data` is tracing and the backend is not TensorFlow."""
    tensorflow, flat_inputs = sys.modules.get("tensorflow"), keras.tree.flatten(inputs)
    if TENSORFLOW or not tensorflow or not any(map(tensorflow.is_symbolic_tensor, flat_inputs)):
        return fn(inputs)

    def call_on_host(*arrays: Any) -> list[Any]:
        with jax.default_device(jax.devices("cpu")[0]) if JAX else contextlib.nullcontext():
            outputs = fn(keras.tree.pack_sequence_as(inputs, arrays))
        return [ops.convert_to_numpy(x) for x in keras.tree.flatten(outputs)]

    output_spec = compute_output_spec(inputs)
    specs = keras.tree.flatten(output_spec)
    outputs = tensorflow.numpy_function(call_on_host, flat_inputs, [spec.dtype for spec in specs])
    outputs = [tensorflow.ensure_shape(x, s.shape) for x, s in zip(outputs, specs, strict=True)]
    return keras.tree.pack_sequence_as(output_spec, outputs)
