"""Without a `value_range`, the standard pixel scales are recognized from the data."""

import re

import keras
import numpy as np
import pytest
import toy
from keras.applications.imagenet_utils import preprocess_input

from keras_selectaugment.augment.pixel_scales import recognize_scale

X, Y = toy.generate_data(16)
X = X.astype("float32")
SCALES = {
    "0 to 255": lambda x: x,
    "0 to 1": lambda x: x / 255,
    "-0.5 to 0.5": lambda x: x / 255 - 0.5,
    '"tf"': lambda x: preprocess_input(x.copy(), mode="tf"),
    '"torch"': lambda x: preprocess_input(x.copy(), mode="torch"),
    '"caffe"': lambda x: preprocess_input(x.copy(), mode="caffe"),
    "RGB minus": lambda x: preprocess_input(x.copy(), mode="caffe")[..., ::-1],
}
IMAGES = {
    "full range": X,
    "low contrast": np.round(X * 0.4 + 40),
    "resized": np.clip(X * 1.1 - 12.3, 0, 255),
}


@pytest.mark.parametrize("images", IMAGES)
@pytest.mark.parametrize("name", SCALES)
def test_standard_scale_is_recognized_with_its_channel_order(name, images):
    scale = recognize_scale(SCALES[name](IMAGES[images]).reshape(-1, 3))
    assert name in scale.description
    black_and_white = np.broadcast_to(np.float32([0, 255])[:, None, None, None], (2, 1, 1, 3))
    expected = SCALES[name](black_and_white).reshape(2, 3)
    np.testing.assert_allclose(
        expected, np.reshape(scale.value_range, (2, -1)) + 0 * expected, 1e-5
    )


def test_recognized_scale_is_announced_augmented_alike_and_saved(capsys, tmp_path):
    model, x = toy.build_wrapper(augmentation="cutout"), SCALES['"torch"'](X)
    expected = SCALES['"torch"'](toy.build_wrapper(augmentation="cutout").select(X, Y).images)
    model.fit(x, Y, verbose=2)
    assert capsys.readouterr().out.count('mode "torch"') == 1
    model.selection.set_progress(step=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_config()["value_range"] == model.get_config()["value_range"]
    np.testing.assert_allclose(loaded.select(x, Y).images, expected, atol=1e-4)


@pytest.mark.parametrize("x", [(X - X.mean()) / X.std(), X * 16], ids=["standardized", "12 bits"])
def test_unknown_scale_raises_an_error_with_an_argument_that_works(x):
    with pytest.raises(ValueError, match="no standard scale") as error:
        toy.fit_model(toy.build_wrapper(augmentation="cutout"), x, Y)
    low, high = map(float, re.search(r"pass value_range=\((.*), (.*)\)", str(error.value)).groups())
    images = toy.build_wrapper(augmentation="cutout", value_range=(low, high)).select(x, Y).images
    np.testing.assert_allclose(images[images != x], low + (high - low) * 128 / 255, atol=1e-3)
