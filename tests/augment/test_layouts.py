"""The order of axes."""

import keras
import numpy as np
import pytest
from augment.helpers import build_noise, to_numpy

from keras_selectaugment.augment import (
    CutMix,
    FlipCrop,
    TrivialAugment,
)
from keras_selectaugment.augment.layouts import infer_axes


@pytest.mark.parametrize("layer_class", [FlipCrop, CutMix])
def test_all_layouts_give_same_images(layer_class):
    images = build_noise(5, 18, 20, 1)
    batch, single = (
        to_numpy(layer_class(seed=0)(images)),
        to_numpy(layer_class(seed=0)(images[:1]))[0],
    )
    last, first = (
        lambda x, f=f: layer_class(seed=0, data_format=f)(x)
        for f in ("channels_last", "channels_first")
    )
    np.testing.assert_array_equal(last(images[..., 0]), batch[..., 0])
    np.testing.assert_array_equal(last(images[0]), single)
    np.testing.assert_array_equal(last(images[0, ..., 0]), single[..., 0])
    np.testing.assert_array_equal(first(images.transpose(0, 3, 1, 2)), batch.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(first(images[0].transpose(2, 0, 1)), single.transpose(2, 0, 1))


def test_data_format_defaults_to_keras_setting():
    images = build_noise(16, 8, 12, 3)
    expected = to_numpy(TrivialAugment(seed=0)(images))
    keras.config.set_image_data_format("channels_first")
    result = to_numpy(TrivialAugment(seed=0)(images.transpose(0, 3, 1, 2)))
    np.testing.assert_array_equal(result.transpose(0, 2, 3, 1), expected)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((32, 32, 3), "HWC"),
        ((64, 64, 13), "HWC"),
        ((None, None, 3), "HWC"),
        ((32, 28, 28), "BHW"),
        ((32, 8, 8), "BHW"),
        ((None, 4, 4), "BHW"),
    ],
)
def test_rank_3_is_image_or_grayscale_batch(shape, axes):
    assert infer_axes(shape, "channels_last") == axes


@pytest.mark.parametrize("shape", [(8,), (2, 2, 8, 8, 3), (2, 8, 8, None)])
def test_unsupported_shapes_raise_value_error(shape):
    with pytest.raises(ValueError, match="shape="):
        infer_axes(shape, "channels_last")
