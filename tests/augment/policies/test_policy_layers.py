"""The sampling of `AutoAugment`, `RandAugment` and `TrivialAugment`."""

import numpy as np
import pytest
from augment.helpers import HAS_XLA, SEED, build_noise, to_numpy
from keras import ops

from keras_selectaugment.augment import (
    AutoAugment,
    RandAugment,
    TrivialAugment,
)
from keras_selectaugment.augment.policies import layers
from keras_selectaugment.augment.policies.tables import build_policy_table
from keras_selectaugment.backend import kernels


def test_apply_policy_follows_probabilities_without_retracing():
    traces = []

    def run(table):
        traces.append(1)
        images = ops.full((4000, 1, 1, 1), 100.0)
        return layers.apply_policy(images, table, SEED, ops.ones((4000,), "bool"))

    run = kernels.jit(run)
    for p in (0.2, 1.0):
        policy = [[("invert", p, 0), ("posterize", 0.5, 9)], [("invert", 0, 0), ("invert", 0, 0)]]
        result = to_numpy(run(build_policy_table(policy)))
        for value, fraction in {155: p / 4, 144: p / 4, 96: (1 - p) / 4, 100: (3 - p) / 4}.items():
            assert (result == value).mean() == pytest.approx(fraction, abs=0.025)
    assert len(traces) == (1 if HAS_XLA else 2)


def sample_operations(layer, size=1):
    """Return `(B, length, 2)`: the operations that `layer` samples, and their levels."""
    operations, levels, kwargs = layer.sample_operations(ops.zeros((2800, size, size, 1)), SEED)
    level_table = np.float32(np.multiply(kwargs.get("magnitudes", np.arange(10) / 9), 9))
    return np.stack([to_numpy(operations), level_table[to_numpy(levels).astype(int)]], axis=-1)


@pytest.mark.parametrize(
    ("build_layer", "length", "levels"),
    [(lambda: RandAugment(3, 2.5), 3, {2.5}), (TrivialAugment, 1, set(range(10)))],
)
def test_operations_are_sampled_uniformly_per_image(build_layer, length, levels):
    samples = sample_operations(build_layer())
    assert samples.shape == (2800, length, 2) and set(samples[..., 1].ravel()) == levels
    counts = np.bincount(samples[:, -1, 0].astype(int) + 1)
    assert len(counts) == 14 and np.abs(counts - 200).max() < 50


@pytest.mark.parametrize(("size", "name"), [(64, "cifar10"), (65, "imagenet")])
def test_auto_selects_policy_by_image_size(size, name):
    np.testing.assert_array_equal(
        sample_operations(AutoAugment("auto"), size), sample_operations(AutoAugment(name))
    )
    assert (
        sample_operations(AutoAugment("auto"), size) != sample_operations(AutoAugment("svhn"))
    ).any()


@pytest.mark.tensorflow
def test_all_operations_accept_unknown_batch_and_image_sizes():
    import tensorflow as tf

    images = build_noise(40, 12, 10, 3).astype("uint8")
    spec = tf.TensorSpec((None, None, None, 3), "uint8")
    dataset = tf.data.Dataset.from_generator(lambda: [images], output_signature=spec)
    (result,) = dataset.map(RandAugment(seed=0))
    np.testing.assert_array_equal(result, RandAugment(seed=0)(images))
