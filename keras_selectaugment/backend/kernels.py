"""Compilation, indexing and loops that `keras.ops` lacks or runs slowly, for each backend."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from packaging.version import Version

from keras_selectaugment.backend import compilation_cache, private
from keras_selectaugment.rng import Tensor

TENSORFLOW, JAX, TORCH = (keras.backend.backend() == b for b in ("tensorflow", "jax", "torch"))
if TENSORFLOW:
    import tensorflow as tf

    compilation_cache.enable_for_tensorflow()
    # On a CPU, the XLA of earlier releases removes optimization barriers before it fuses.
    _RESPECTS_BARRIERS = Version(tf.__version__) >= Version("2.22")
elif JAX:
    import jax

    _RESPECTS_BARRIERS = Version(jax.__version__) >= Version("0.12")

# Maps over nested tensors, and leaves None as it is.
map_tensors = functools.partial(keras.tree.map_structure, none_is_leaf=False)


def is_traced(value: Any) -> bool:
    """Return whether `value` is a symbolic tensor of a function that is being traced."""
    if (tensorflow := sys.modules.get("tensorflow")) and tensorflow.is_symbolic_tensor(value):
        return True
    return JAX and isinstance(value, jax.core.Tracer)


def jit(fn: Callable[..., Any], xla: bool = True) -> Callable[..., Any]:
    """Compile `fn`, a function of nested tensors, with XLA. The result may be called in a trace.

    With `xla=False`, TensorFlow builds an uncompiled graph, which accepts dynamic shapes. JAX
    always compiles, and PyTorch always runs eagerly.
    """
    if TENSORFLOW:
        # Without the partial, TensorFlow counts the traces of separate models as retracing.
        return tf.function(functools.partial(fn), jit_compile=xla, autograph=False)
    if JAX and is_on_cpu():
        compilation_cache.enable_for_jax()
    return jax.jit(fn) if JAX else fn


def convert_control_flow(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `fn` so that its layers may use Python's `if` on tensors, as KerasCV's do."""
    return tf.function(functools.partial(fn)) if TENSORFLOW else fn


def compiles_with_xla(fn: Callable[..., Any], *tensors: Tensor) -> bool:
    """Return whether TensorFlow's XLA supports every operation of `fn(*tensors)`.

    `fn` must compute its result from its arguments: XLA evaluates a function of constants with
    TensorFlow's kernels, including those that it cannot compile.
    """
    try:
        tf.function(functools.partial(fn), jit_compile=True)(*tensors)
    except tf.errors.OpError:
        return False
    return True


def is_on_cpu() -> bool:
    """Return whether the current trace will run on a CPU, as a `tf.data` pipeline always does."""
    if TENSORFLOW:
        device_types = {device.device_type for device in tf.config.get_visible_devices()}
        return device_types <= {"CPU"} or private.is_tracing_tf_data()
    if TORCH:
        return ops.zeros(()).device.type == "cpu"
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def is_on_single_cpu() -> bool:
    """Return whether the batch is on one CPU device, where a loop over its samples is fastest.

    XLA cannot partition such a loop over the devices of a `keras.distribution`.
    """
    return is_on_cpu() and keras.distribution.distribution() is None


def take(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]` for indices known to be in range, without `ops.take`'s checks."""
    if TENSORFLOW:
        return tf.gather(table, indices)
    if TORCH:
        return ops.convert_to_tensor(table)[ops.convert_to_tensor(indices)]
    return jax.numpy.asarray(table).at[indices].get(mode="clip", wrap_negative_indices=False)


def take_per_sample(tables: Tensor, indices: Tensor) -> Tensor:
    """Return `tables[i][indices[i]]` for each sample `i`. `indices` must be in range.

    XLA partitions this gather along the batch axis. For a gather over a flattened batch axis it
    would copy the entire batch to every device.
    """
    if TORCH or is_on_single_cpu():  # nothing to partition, and one flat gather is faster
        batch_size, length, *element_shape = ops.shape(tables)
        offsets = ops.arange(batch_size, dtype="int32") * length
        offsets = ops.reshape(offsets, (-1,) + (1,) * (len(indices.shape) - 1))
        return take(ops.reshape(tables, (-1, *element_shape)), offsets + indices)
    return jax.vmap(take)(tables, indices) if JAX else tf.gather(tables, indices, batch_dims=1)


def set_sample(batch: Tensor, index: Tensor, sample: Tensor) -> Tensor:
    """Return `batch` with `sample`, a batch of one, at `index`. For the body of `for_each`."""
    if TORCH:
        batch[index] = sample[0]
        return batch
    return ops.slice_update(batch, (index, *[0] * (len(batch.shape) - 1)), sample)


def for_each(mask: Tensor, body: Callable[[Tensor, Tensor], Tensor], state: Tensor) -> Tensor:
    """Run `state = body(i, state)` for each `i` where `mask[i]` is True, in ascending order."""
    size = ops.shape(mask)[0]
    # The distance from the end is 0 for the other entries and for the padding, which ends the loop.
    distances = ops.where(mask, size - ops.arange(size, dtype="int32"), 0)
    distances, _ = ops.top_k(ops.pad(distances, [(0, 1)]), size + 1)

    def run_iteration(iteration: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        updated = body(size - take(distances, iteration), state)
        return iteration + 1, tf.ensure_shape(updated, state.shape) if TENSORFLOW else updated

    state = ops.copy(state) if TORCH else state  # `set_sample` writes in place there
    return ops.while_loop(lambda i, _: take(distances, i) > 0, run_iteration, (0, state))[1]


def prevent_fusion(*arrays: Tensor, on_any_device: bool = False) -> tuple[Tensor, ...]:
    """Return `arrays`, computed once. On a CPU, XLA would recompute them in every consumer."""
    is_needed = on_any_device or is_on_single_cpu()
    if TORCH or not is_needed or (TENSORFLOW and not private.is_inside_xla()):
        return arrays
    if _RESPECTS_BARRIERS or not is_on_single_cpu():
        return jax.lax.optimization_barrier(arrays) if JAX else private.add_xla_barrier(arrays)
    # XLA fuses nothing across a conditional, and cannot prove that this one's predicate is False.
    first_value = ops.sum(ops.reshape(arrays[0], (-1,))[:1])  # a replica's batch may be empty
    return ops.cond(
        first_value > ops.abs(first_value),
        lambda: tuple(ops.flip(x, len(x.shape) - 1) for x in arrays),
        lambda: arrays,
    )


def call_unless(condition: Tensor, callback: Callable[[], None]) -> None:
    """In a JAX trace, call `callback` on the host whenever the bool scalar `condition` is False."""
    jax.lax.cond(condition, lambda: None, lambda: jax.debug.callback(callback))


def guard(value: Tensor, is_valid: Tensor, message: str) -> Tensor:
    """Return `value`, or raise an error with `message` if the bool scalar `is_valid` is False.

    TensorFlow's XLA cannot raise errors, so there `value` becomes NaN.
    """

    def raise_error() -> None:
        raise ValueError(message)

    if TENSORFLOW and is_traced(is_valid):
        if private.is_inside_xla():
            return ops.where(is_valid, value, float("nan"))
        with tf.control_dependencies([tf.debugging.Assert(is_valid, [message])]):
            return tf.identity(value)
    if is_traced(is_valid):
        call_unless(is_valid, raise_error)
    elif not is_valid:
        raise_error()
    return value
