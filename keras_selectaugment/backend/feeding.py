"""Streams for Keras's `fit`, each in the form that its backend reads fastest."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from keras_selectaugment.backend.kernels import TENSORFLOW


def needs_static_batch_size() -> bool:
    """Return whether the program runs on a TPU through TensorFlow, which pads dynamic batches."""
    if not TENSORFLOW:
        return False
    import tensorflow as tf

    return bool(tf.config.list_logical_devices("TPU"))


def build_batch_stream(arrays: tuple, get_indices: Callable, steps: int, batch_size: Any) -> Any:
    """Return a stream of the batches of `arrays` at `get_indices(step)`, read as an epoch starts.

    `batch_size` is None unless every batch has that size.
    """
    if not TENSORFLOW:
        return _ArrayDataset(arrays, get_indices, steps)
    import tensorflow as tf

    def list_epoch_indices() -> tuple[np.ndarray, np.ndarray]:
        batches = [get_indices(step) for step in range(steps)]
        offsets = np.cumsum([0, *map(len, batches)], dtype="int64")
        return np.concatenate(batches, dtype="int64"), offsets

    def repeat_epoch_indices(_: Any) -> Any:
        indices, offsets = tf.numpy_function(list_epoch_indices, [], [tf.int64, tf.int64])
        return tf.data.Dataset.from_tensors((tf.reshape(indices, [-1]), offsets)).repeat()

    def gather_batch(step: Any, epoch_indices: tuple, tensors: tuple) -> tuple:
        indices, offsets = epoch_indices
        indices = tf.ensure_shape(indices[offsets[step] : offsets[step + 1]], [batch_size])
        return tf.nest.map_structure(lambda tensor: tf.gather(tensor, indices), tensors)

    tensors = keras.tree.lists_to_tuples(keras.tree.map_structure(_downcast_array, arrays))
    with tf.device("CPU"):  # otherwise TensorFlow copies the whole data set to the GPU
        source = tf.data.Dataset.from_tensors(tensors).repeat()
    epoch_indices = tf.data.Dataset.range(1).flat_map(repeat_epoch_indices)
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False  # they copy the arrays
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    dataset = tf.data.Dataset.zip((tf.data.Dataset.range(steps), epoch_indices, source))
    dataset = dataset.map(gather_batch).apply(tf.data.experimental.assert_cardinality(steps))
    return dataset.with_options(options).prefetch(tf.data.AUTOTUNE)


def _downcast_array(array: Any) -> Any:
    """Keras does the same, so that its copy of the data is no larger than necessary."""
    is_wide = isinstance(array, np.ndarray) and array.dtype in (np.float64, object)
    return array.astype(keras.config.floatx()) if is_wide else array


class _ArrayDataset(keras.utils.PyDataset):
    def __init__(self, arrays: tuple, get_indices: Callable, steps: int) -> None:
        super().__init__()
        self.arrays, self.get_indices, self.steps = arrays, get_indices, steps

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, index: int) -> tuple:
        indices = self.get_indices(index)
        return keras.tree.map_structure(lambda array: array[indices], self.arrays)


def peek_batches(stream: Any, count: int) -> tuple[list, Any]:
    """Return the first `count` batches of `stream`, and a stream that still begins with them."""
    if isinstance(stream, keras.utils.PyDataset):
        count = count if stream.num_batches is None else min(count, stream.num_batches)
        return [stream[index] for index in range(count)], stream
    # A `DataLoader` shuffles with PyTorch's generator, and must keep the order that it would have.
    torch = sys.modules.get("torch")
    with torch.random.fork_rng(devices=[]) if torch else contextlib.nullcontext():
        remaining = iter(stream)
        first = list(itertools.islice(remaining, count))
    restored = (batch for batch in itertools.chain(first, remaining))
    if isinstance(stream, Iterator):
        return first, restored
    if not hasattr(stream, "as_numpy_iterator") or keras.distribution.distribution():
        return first, stream
    import tensorflow as tf

    if stream.cardinality() != tf.data.UNKNOWN_CARDINALITY:
        return first, stream
    # It may wrap a single-use generator, so its first pass continues from this iterator.
    passes = itertools.chain([restored], itertools.repeat(stream))
    return first, tf.data.Dataset.from_generator(
        lambda: next(passes), output_signature=stream.element_spec
    )
