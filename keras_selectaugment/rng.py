"""Counter-based random numbers.

A seed is an int32 tensor of shape `(2,)`. The backends' own generators give different numbers
with and without XLA, and from one backend to another. These functions give the same numbers
everywhere, and the only random state of a training run is its seed and its step count.
"""

import contextlib
import contextvars
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops

type Tensor = Any

# While a function is traced for padded batches: the int32 number of samples before the padding.
padded_sample_count: contextvars.ContextVar[Tensor] = contextvars.ContextVar("count", default=None)


def get_sample_count(batch: Tensor) -> Tensor:
    """Return the number of samples in `batch`, without the padding of `jit_padded`."""
    count = padded_sample_count.get()
    return ops.shape(batch)[0] if count is None else count


def hash_int32(x: Tensor) -> Tensor:
    """Hash int32 to int32 bijectively, with the constants of MurmurHash3's finalizer."""
    for shift, factor in ((16, -2048144789), (13, -1028477387), (16, 1)):
        x = (x ^ (ops.right_shift(x, shift) & ((1 << (32 - shift)) - 1))) * factor
    return x


def to_uniform(bits: Tensor) -> Tensor:
    """Map int32 hashes to float32 values in the open interval (0, 1)."""
    return (ops.cast(bits & (2**23 - 1), "float32") + 0.5) / 2**23


def fold(seed: Tensor, index: Tensor) -> Tensor:
    """Derive an independent seed for an int32 `index`: a scalar, or a column for several seeds."""
    seed = ops.convert_to_tensor(seed)
    return hash_int32(
        seed + hash_int32(ops.flip(seed, 0) ^ index) + ops.arange(1, 3, dtype="int32")
    )


def uniform(seed: Tensor, shape: Sequence[Tensor]) -> Tensor:
    """Sample float32 values uniformly from the open interval (0, 1), identically on every backend.

    Args:
        seed: An int32 tensor of shape `(2,)`, such as the one that `Augmentation.transform` gets.
        shape: The shape of the result. Its entries may be int32 scalar tensors.
    """
    counter = ops.arange(math.prod(shape), dtype="int32")
    bits = hash_int32(hash_int32(counter + seed[0]) ^ seed[1])
    return ops.reshape(to_uniform(bits), tuple(shape))


def sample_uniform_pair(seed: Tensor, batch: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Sample two independent `(B, width)` tensors, one row for each sample of `batch`."""
    shape = ops.shape(batch)[0], width
    # The second one continues the counter where the rows of the first one's samples end.
    offset = ops.multiply(np.array([width, 0], "int32"), get_sample_count(batch))
    return uniform(seed, shape), uniform(ops.add(seed, ops.cast(offset, "int32")), shape)


def to_index(uniforms: Tensor, count: Tensor) -> Tensor:
    """Map uniform samples to int32 indices from 0 to `count - 1`."""
    return ops.cast(uniforms * ops.cast(count, "float32"), "int32")


def to_partner_indices(uniforms: Tensor) -> Tensor:
    """Map uniform samples `(B, n)` to indices of other samples of the batch, if `B > 1`."""
    sample_count = get_sample_count(uniforms)
    next_indices = ops.arange(1, ops.shape(uniforms)[0] + 1, dtype="int32")[:, None]
    return (next_indices + to_index(uniforms, sample_count - 1)) % sample_count


def sample_categorical(seed: Tensor, weights: Tensor, sample_count: Tensor) -> Tensor:
    """Sample `sample_count` int32 indices with probabilities proportional to `weights`."""
    edges = ops.cumsum(weights)
    positions = uniform(seed, (sample_count, 1)) * edges[-1]
    return ops.sum(ops.cast(positions >= edges[:-1], "int32"), axis=1)


@contextlib.contextmanager
def seed_python_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of Python and NumPy, and restore their states afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
