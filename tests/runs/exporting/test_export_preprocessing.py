import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from keras_selectaugment.data import DecodeConfig
from keras_selectaugment.runs.exporting.preprocessing import decode_file, resize_images

pytestmark = pytest.mark.tensorflow
SIDES = st.integers(1, 90)


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, "uint8")


def assert_decoded_as_in_predict(path, config, tolerance=1):
    actual = decode_file(path.read_bytes(), config).numpy()
    np.testing.assert_allclose(actual, config.pixels(path), atol=tolerance)


@pytest.mark.parametrize("resize", ["crop", "pad", "squash"])
@given(SIDES, SIDES)
def test_resizing_equals_that_of_training(resize, height, width):
    # Pillow resizes a tall image vertically first, which matters only where pixels saturate.
    images, config = (
        64 + make_noise(2, height, width, 3) // 2,
        DecodeConfig((12, 17, 3), resize=resize),
    )
    expected = [config.pixels(image) for image in images]
    np.testing.assert_allclose(resize_images(images, config), expected, atol=2)


def test_large_jpeg_gives_the_pixels_of_predict(tmp_path):
    image = Image.fromarray(make_noise(150, 200, 3)).resize((2000, 1500), Image.Resampling.NEAREST)
    image.save(path := tmp_path / "large.jpg")
    assert_decoded_as_in_predict(path, DecodeConfig((64, 64, 3), resize="squash"))


@pytest.mark.parametrize("endian", "<>")
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, endian, tmp_path):
    exif = Image.Exif()
    exif.endian, exif[0x0112] = endian, orientation
    Image.fromarray(make_noise(16, 24, 3)).save(path := tmp_path / "photo.jpg", exif=exif)
    assert_decoded_as_in_predict(path, DecodeConfig((10, 10, 3), resize="pad"), tolerance=2)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("kind", ["L", "LA", "P", "RGB", "RGBA", "light", "12-bit"])
def test_png_modes_give_the_pixels_of_predict(kind, channels, tmp_path):
    if kind == "12-bit":
        image = Image.fromarray(make_noise(9, 14).astype("uint16") * 16)
    elif kind == "light":
        image = Image.fromarray(make_noise(9, 14, 4) | np.uint8([240, 240, 240, 0]))
    else:
        image = Image.fromarray(make_noise(9, 14, 3 if kind == "P" else 4)).convert(kind)
    image.save(path := tmp_path / "image.png")
    config = DecodeConfig((8, 8, channels), integers=(0, 4095), resize="squash")
    assert_decoded_as_in_predict(path, config, tolerance=2)
