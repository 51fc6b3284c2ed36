"""One compiled program serves every batch size, and the padding changes no result."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_selectaugment import augment
from keras_selectaugment.augment.adapters.chains import PixelSpec, build_member_chains
from keras_selectaugment.augment.adapters.pool import Pool
from keras_selectaugment.augment.base import labels_kept
from keras_selectaugment.augment.targets import Targets
from keras_selectaugment.backend import batch_sizes, kernels

pytestmark = [
    pytest.mark.tensorflow,
    pytest.mark.skipif(not kernels.is_on_cpu(), reason="only a CPU pads"),
]
SEED = np.array([3, 4], "int32")


def build_pool(*layers):
    return Pool(build_member_chains(layers, PixelSpec((0.0, 255.0), (6, 6, 3), False)))


def build_dynamic_function(fn, *rank_per_argument):
    import tensorflow as tf

    signature = [tf.TensorSpec([None] * rank) for rank in rank_per_argument]
    return tf.function(fn, input_signature=signature)


def report_compiled_size(images, seed):
    return ops.full(ops.shape(images), ops.shape(images)[0], "int32")


def test_smaller_batches_use_the_program_of_the_first_one():
    padded = batch_sizes.jit_padded(report_compiled_size)
    dynamic = build_dynamic_function(lambda x: padded(x, SEED), 1)
    assert padded(np.zeros(32, "float32"), SEED).numpy().tolist() == [32] * 32
    assert padded(np.zeros(8, "float32"), SEED).numpy().tolist() == [32] * 8
    for count in (1, 31, 32):
        assert dynamic(np.zeros(count, "float32")).numpy().tolist() == [32] * count
    assert padded(np.zeros(2, "float32"), SEED).numpy().tolist() == [2] * 2


def test_growing_batch_size_doubles_the_capacity():
    padded = batch_sizes.jit_padded(report_compiled_size)
    dynamic = build_dynamic_function(lambda x: padded(x, SEED), 1)
    assert {int(dynamic(np.zeros(count, "float32"))[0]) for count in range(5, 21)} == {5, 10, 20}


def test_dynamic_shapes_are_not_compiled():
    def report_xla(x):
        return ops.convert_to_tensor(batch_sizes.private.is_inside_xla())

    function, x = batch_sizes.jit_static(report_xla), np.zeros(3, "float32")
    assert function(x)
    assert not build_dynamic_function(function, 1)(x)


def test_padding_changes_no_sample_and_is_no_mixing_partner():
    settings = {name: {"strength": 1, "rate": 0.5} for name in ("rotate", "contrast")}
    pairing = augment.AutoAugment([[("sample_pairing", 1.0, 9), ("invert", 0.5, 0)]])
    choice = augment.RandomChoice([augment.MixUp(), augment.RandomErasing(1.0), pairing])
    pool = build_pool(choice, augment.Tuned(settings=settings))
    unpadded = kernels.jit(pool._apply)
    images = np.random.default_rng(0).integers(1, 256, (24, 6, 6, 3)).astype("float32")

    def apply(function, count, seed):
        operation = np.int32(np.arange(count) % 3 == 0)
        return function(images[:count], seed, np.ones(count, bool), operation, Targets())[:3]

    apply(pool.apply, 24, SEED)
    for seed in (SEED, SEED + 1):
        actual, expected = apply(pool.apply, 11, seed), apply(unpadded, 11, seed)
        keras.tree.map_structure(np.testing.assert_array_equal, actual, expected)
        assert np.any(actual[2][:, 1] > 0) and np.max(actual[1]) < 11


def test_subclass_receives_no_padding():
    class Reverse(augment.Augmentation):
        def transform(self, images, seed, selected, value_range):
            return labels_kept(ops.flip(images, 0))

    pool = build_pool(augment.RandomChoice([Reverse()]))
    images = np.random.default_rng(0).integers(0, 256, (4, 6, 6, 3)).astype("float32")
    for count in (4, 3):
        result = pool.apply(
            images[:count], SEED, np.ones(count, bool), np.zeros(count, "int32"), Targets()
        )
        np.testing.assert_array_equal(result.images, images[:count][::-1])
