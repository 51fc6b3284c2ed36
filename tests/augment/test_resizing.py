"""The random resized crop."""

import keras
import numpy as np
import pytest
from keras import ops
from PIL import Image

from keras_selectaugment.augment import RandomResizedCrop
from keras_selectaugment.augment.functional.geometry import resize

IMAGES = np.random.default_rng(0).uniform(0, 255, (3, 30, 45, 2)).astype("float32")
to_numpy = ops.convert_to_numpy


def apply_pillow(image, size, interpolation="bilinear"):
    method = Image.Resampling[interpolation.upper()]
    planes = [
        Image.fromarray(plane).resize(size[::-1], method) for plane in image.transpose(2, 0, 1)
    ]
    return np.stack(planes, axis=-1)


@pytest.mark.core
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_resize_matches_pillow_on_the_crop(interpolation):
    boxes = np.array([[0, 0, 30, 45], [3, 20, 10, 25], [9, 40, 28, 1]])
    result = to_numpy(resize(IMAGES, np.float32(boxes), (12, 16), interpolation))
    crops = IMAGES[0], IMAGES[1, 3:10, 20:25], IMAGES[2, 9:28, 1:40][:, ::-1]
    for actual, crop in zip(result, crops, strict=True):
        np.testing.assert_allclose(actual, apply_pillow(crop, (12, 16), interpolation), atol=0.01)


@pytest.mark.core
def test_inference_and_export_resize_and_center_crop(tmp_path):
    tf = pytest.importorskip("tensorflow")
    layer = RandomResizedCrop(16, crop_pct=0.8)
    expected = np.stack([apply_pillow(image, (20, 30))[2:18, 7:23] for image in IMAGES])
    result = to_numpy(layer.at_inference(IMAGES))
    np.testing.assert_allclose(result[:, 1:-1, 1:-1], expected[:, 1:-1, 1:-1], atol=0.01)
    np.testing.assert_array_equal(layer(result, training=False), result)
    center_crop = RandomResizedCrop(24, crop_pct=0.8).at_inference(IMAGES)
    np.testing.assert_array_equal(center_crop, IMAGES[:, 3:27, 10:34])
    for shape in ((30, 45, 2), (None, None, 2)):
        inputs = keras.Input(shape)
        model = keras.Model(inputs, layer(inputs, training=False))
        assert model.output.shape == (None, 16, 16, 2)
        model.export(str(tmp_path / str(shape[0])), verbose=False)
        served = tf.saved_model.load(tmp_path / str(shape[0]))
        np.testing.assert_allclose(served.serve(IMAGES[:2]), result[:2], atol=0.01)


@pytest.mark.core
def test_dynamic_sizes_in_tf_data_equal_eager_calls():
    tf = pytest.importorskip("tensorflow")
    images = [IMAGES[0].astype("uint8"), IMAGES[1, :, :13].astype("uint8")]
    spec = tf.TensorSpec((None, None, 2), "uint8")
    stream = tf.data.Dataset.from_generator(lambda: images, output_signature=spec)
    stream, eager_layer = (
        stream.map(RandomResizedCrop((8, 12), seed=0)),
        RandomResizedCrop((8, 12), seed=0),
    )
    assert stream.element_spec.shape == (8, 12, 2)
    for result, image in zip(stream, images, strict=True):
        np.testing.assert_allclose(result, eager_layer(image), atol=0.01)


def test_extreme_aspect_ratio_falls_back_to_center_crop_and_flips_half():
    ramp = np.arange(100, dtype="float32").reshape(1, 1, 100, 1).repeat(3, 1).repeat(200, 0)
    result = to_numpy(RandomResizedCrop((3, 4), scale=(0.9, 1), flip=True)(ramp))[:, 0, :, 0]
    assert {tuple(index) for index in result} == {(48, 49, 50, 51), (51, 50, 49, 48)}
    assert 70 < (result[:, 0] == 48).sum() < 130
