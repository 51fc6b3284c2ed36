"""Users' functions and third-party layers in a `Pool`."""

import keras
import numpy as np
import pytest
from augment.helpers import SEED, build_noise, build_pool, run_pool, to_numpy
from keras import layers, ops
from scipy import ndimage

from keras_selectaugment.augment.adapters.function import Function, get_custom_objects
from keras_selectaugment.augment.targets import Targets
from keras_selectaugment.backend import kernels

IMAGES = build_noise(6, 12, 12, 3)
GENERATOR = np.random.default_rng(0)


def flip_with_own_generator(x):
    return np.flipud(x) if GENERATOR.random() < 0.5 else x


def flip_with_global_generator(x):
    return x[::-1] if np.random.random() < 0.5 else x


def convert_three_axes(x):
    height, width, _ = x.shape
    return (255 - x).reshape(height, width, -1)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(np.flipud, marks=pytest.mark.core),
        np.rot90,
        lambda x: ndimage.rotate(x, 30, reshape=False, order=1),
        lambda x: ndimage.gaussian_filter(x, 1),
        lambda x: np.roll(x, 2, axis=0),
        convert_three_axes,
    ],
)
def test_single_image_function_is_applied_to_each_image(function):
    result = run_pool(build_pool(function, IMAGES), IMAGES)
    np.testing.assert_array_equal(result.images, [function(image) for image in IMAGES])


@pytest.mark.parametrize("function", [flip_with_own_generator, flip_with_global_generator])
def test_random_single_image_function_keeps_each_image_at_its_index(function):
    images = build_noise(30, 12, 12, 3)
    result = run_pool(build_pool(function, images), images).images
    is_flipped, is_unchanged = ((result == x).all((1, 2, 3)) for x in (images[:, ::-1], images))
    assert (is_flipped | is_unchanged).all() and is_flipped.any() and is_unchanged.any()


@pytest.mark.parametrize(
    "function", [lambda x: x[:, ::-1], lambda x: x - x.mean() + 128, lambda image: 255 - image]
)
def test_batch_function_receives_the_batch(function):
    result = run_pool(build_pool(function, IMAGES), IMAGES)
    np.testing.assert_allclose(result.images, function(IMAGES), atol=1e-3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images: (images + images[::-1]) / 2, "between the samples"),
        (lambda images: images[1:], "changes their number"),
        (lambda image: image[:, ::-1], "parameter 'image' suggests one image"),
        (np.fliplr, "suggests one image"),
    ],
)
def test_ambiguous_or_label_changing_function_raises_value_error(function, message):
    with pytest.raises(ValueError, match=message):
        build_pool(function, IMAGES)


def test_function_that_creates_nan_is_named_before_training():
    def add_noise_and_gamma(images):
        return 255 * ((images + np.random.normal(0, 10, images.shape)) / 255) ** 0.8

    with pytest.raises(ValueError, match="'add_noise_and_gamma' returned NaN"):
        build_pool(add_noise_and_gamma, IMAGES)


@pytest.mark.core
def test_function_that_creates_nan_only_for_some_batches_is_named_in_the_step():
    def divide_by_maximum(images):
        return 255 * images / ops.max(images, axis=(1, 2, 3), keepdims=True)

    pool = build_pool(divide_by_maximum, IMAGES)
    step = kernels.jit(
        lambda x: pool.apply(x, SEED, ops.ones(6, "bool"), 0, Targets()).images, xla=False
    )
    assert np.isfinite(to_numpy(step(IMAGES))).all()
    with pytest.raises(Exception, match=r"divide_by_maximum.* returned NaN"):
        assert np.isfinite(to_numpy(step(0 * IMAGES))).all()
        pool.adapters[0].raise_recorded_error()


@pytest.mark.tensorflow
def test_supports_xla_excludes_random_sizes_and_unsupported_resizing():
    import tensorflow as tf

    def crop_and_resize(images):
        side = tf.random.uniform((), 4, 12, tf.int32)
        return tf.image.resize(images[:, :side, :side], (12, 12))

    def supports_xla(augmentation):
        return build_pool(augmentation, IMAGES).adapters[0].supports_xla()

    assert supports_xla(layers.RandomFlip()) and supports_xla(layers.Resizing(6, 6))
    assert not supports_xla(crop_and_resize)
    for kwargs in ({"interpolation": "bicubic"}, {"antialias": True}):
        assert not supports_xla(layers.Resizing(6, 6, **kwargs))


def test_custom_objects_restore_a_lambda():
    layer = Function(lambda x: 255 - x)
    with keras.saving.custom_object_scope(get_custom_objects([layer])):
        assert Function.from_config(layer.get_config()).function is layer.function
