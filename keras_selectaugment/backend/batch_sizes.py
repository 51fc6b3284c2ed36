"""Compiled functions that serve several batch sizes, such as that of a short last batch.

XLA compiles a program for each input shape, which takes seconds for an augmentation. This matters
on TensorFlow on a CPU, where the stages of a step are compiled separately. Wherever the whole step
is one program, these functions are equivalent to `kernels.jit`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_selectaugment import rng
from keras_selectaugment.backend import private
from keras_selectaugment.backend.kernels import TENSORFLOW, is_on_cpu, jit, map_tensors
from keras_selectaugment.rng import Tensor

if TENSORFLOW:
    import tensorflow as tf

_MAX_STATIC_PADDING = 8  # a static batch size this many times smaller gets its own program


def _compiles_separately() -> bool:
    return TENSORFLOW and is_on_cpu() and not private.is_inside_xla()


def jit_static(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `fn` for static shapes, and run it as an uncompiled graph for dynamic ones.

    Keras declares the batch size dynamic once it has seen a second one. This suits a function of
    small tensors that must not be padded, because it ranks or averages the samples.
    """
    compiled, uncompiled = jit(fn), jit(fn, xla=False)

    def call(*arguments: Any) -> Any:
        shapes = (getattr(x, "shape", ()) for x in keras.tree.flatten(arguments))
        is_dynamic = _compiles_separately() and any(None in tuple(shape) for shape in shapes)
        return (uncompiled if is_dynamic else compiled)(*arguments)

    return call


def _reserve_capacity(capacities: set[int], count: int) -> np.int32:
    """Return the least capacity for `count` samples. A new one at least doubles the largest."""
    known = tuple(capacities)  # replicas call this concurrently
    grown = max(int(count), 2 * max(known, default=0))
    capacities.add(capacity := min((size for size in known if size >= count), default=grown))
    return np.int32(capacity)


def _compile_in_background(function: Any, batch_size: int) -> None:
    """Call a concrete function on zeros, so that XLA compiles it while Python traces the network.

    The step's own call finds the program, or waits for it. An error is raised again there.
    """

    def build_zeros(spec: Any) -> Tensor:
        return tf.zeros([batch_size if size is None else size for size in spec.shape], spec.dtype)

    def call_ignoring_errors() -> None:
        with contextlib.suppress(tf.errors.OpError), tf.device("CPU:0"):
            call(*arguments)

    with tf.init_scope():
        arguments = map_tensors(build_zeros, function.structured_input_signature[0])
        call = jit(function, xla=False).get_concrete_function(*arguments)  # type: ignore[attr-defined]
    threading.Thread(target=call_ignoring_errors).start()


def jit_padded(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `fn(images, seed, *per_sample)` once, and pad smaller batches with zeros for it.

    The results of `fn` must not depend on the padding: wherever one sample's result depends on the
    batch size, `fn` must use `rng.get_sample_count`.
    """
    compiled, capacities = jit(fn), set[int]()

    @jit
    def call_with_count(count: Tensor, seed: Tensor, images: Tensor, *per_sample: Any) -> Any:
        token = rng.padded_sample_count.set(count)
        try:
            return fn(images, seed, *per_sample)
        finally:
            rng.padded_sample_count.reset(token)

    def call_padded(images: Tensor, seed: Tensor, *per_sample: Any) -> Any:
        batch = map_tensors(tf.convert_to_tensor, (images, *per_sample))
        # One trace, with a dynamic batch size, serves every capacity.
        specs = map_tensors(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), batch)
        scalar, pair = tf.TensorSpec((), "int32"), tf.TensorSpec((2,), "int32")
        function = private.trace_with_stable_names(call_with_count, scalar, pair, *specs)
        count, size = tf.shape(images)[0], images.shape[0]
        if size is None:
            reserve = functools.partial(_reserve_capacity, capacities)
            capacity = tf.ensure_shape(tf.numpy_function(reserve, [count], tf.int32), ())
        elif usable := [c for c in capacities if size <= c <= _MAX_STATIC_PADDING * size]:
            capacity = min(usable)
        else:
            capacities.add(capacity := size)
            _compile_in_background(function, capacity)

        def pad(x: Tensor) -> Tensor:
            return tf.pad(x, [(0, capacity - count)] + [(0, 0)] * (x.shape.rank - 1))

        def remove_padding(x: Tensor, traced: Tensor) -> Tensor:
            has_batch_axis = traced.shape[:1].as_list() == [None]
            return tf.ensure_shape(x[:count], (size, *x.shape[1:])) if has_batch_axis else x

        result = function(count, seed, *map_tensors(pad, batch))
        return map_tensors(remove_padding, result, function.structured_outputs)

    # TensorFlow would compile an eager call again. Inside a graph it shares `fit`'s program.
    call_padded_in_graph = jit(call_padded, xla=False)

    def call(*arguments: Any) -> Any:
        if rng.padded_sample_count.get() is not None:  # inside another padded function
            return fn(*arguments)
        if not _compiles_separately():
            return compiled(*arguments)
        return (call_padded if tf.inside_function() else call_padded_in_graph)(*arguments)

    return call
