"""Gradients pass through the layers, although a CPU runs them in a loop."""

import keras
import numpy as np
import pytest
from augment.helpers import SEED, to_numpy
from keras import layers, ops

from keras_selectaugment import augment
from keras_selectaugment.backend import kernels
from keras_selectaugment.backend.gradients import compute_gradient

POLICY = [[("rotate", 1, 5), ("contrast", 1, 4)], [("sharpness", 1, 3), ("cutout", 1, 9)]]
LAYER_FACTORIES = {
    "policy": lambda: augment.AutoAugment(POLICY),
    # The two operations are step functions, whose finite differences are no gradient.
    "tuned": lambda: augment.Tuned(never=["equalize", "posterize"]),
    "resized_crop": lambda: augment.RandomResizedCrop(6),
}


@pytest.mark.parametrize("name", LAYER_FACTORIES)
def test_gradient_equals_the_finite_difference(name):
    layer, generator = LAYER_FACTORIES[name](), np.random.default_rng(0)
    # Pixels that are no integers are not rounded, and these are too gray to be clipped.
    images = generator.uniform(100, 150, (8, 8, 8, 3)).astype("float32")
    direction = generator.uniform(0, 1, images.shape).astype("float32")

    @kernels.jit
    def compute_energy(images):
        selected = ops.ones((len(direction),), "bool")
        result = layer.transform(images, ops.convert_to_tensor(SEED), selected, (0, 255))
        return ops.mean(ops.square(result.images - 100))

    gradient = to_numpy(compute_gradient(compute_energy, ops.convert_to_tensor(images)))
    high, low = (
        float(compute_energy(ops.convert_to_tensor(images + step * direction)))
        for step in (0.1, -0.1)
    )
    assert high - low > 1
    np.testing.assert_allclose((gradient * direction).sum(), (high - low) / 0.2, rtol=0.02)


@pytest.mark.core
def test_trainable_layer_before_a_policy_is_trained():
    keras.utils.set_random_seed(0)
    convolution = layers.Conv2D(3, 1, activation="sigmoid")
    front = [keras.Input((8, 8, 3)), convolution, layers.Rescaling(255.0)]
    model = keras.Sequential([*front, LAYER_FACTORIES["policy"](), layers.GlobalAvgPool2D()])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    images = np.random.default_rng(0).normal(size=(4, 8, 8, 3))
    model.fit(images, np.full((4, 3), 255.0), verbose=0)
    np.testing.assert_allclose(convolution.get_weights()[1], 0.1, rtol=0.01)
