import functools
import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from keras_selectaugment.data import DecodeConfig
from keras_selectaugment.runs.exporting.preprocessing import decode_file, resize_images

pytestmark = pytest.mark.tensorflow
SIDES = st.integers(1, 90)


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, "uint8")


@functools.cache
def trace_decoder(config):
    """Return the decoder as a graph, which is how a SavedModel runs it."""
    spec = tf.TensorSpec((), "string")
    return tf.function(lambda contents: decode_file(contents, config), [spec], autograph=False)


def assert_decoded_as_in_predict(path, config, tolerance=1):
    actual = trace_decoder(config)(path.read_bytes()).numpy()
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


def build_exif(entry_type=3, in_thumbnail=False, value=6):
    """Return big-endian EXIF data with an orientation."""
    orientation = struct.pack(">HHHI", 1, 274, entry_type, 1)
    orientation += struct.pack(
        ">HHI" if entry_type == 3 else ">II", value, *[0] * (1 + (entry_type == 3))
    )
    main = struct.pack(">HHHIHHI", 1, 296, 3, 1, 2, 0, 26) if in_thumbnail else b""
    return b"Exif\0\0MM\0*\0\0\0\x08" + main + orientation


def build_png_text(key, text, **options):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(key, text, **options)
    return {"pnginfo": info}


PIXELS = (1 + make_noise(4, 6, 3) // 2).repeat(8, 0).repeat(8, 1)
PIXELS[:, :16] = 0
PHOTO, CONFIG = Image.fromarray(PIXELS), DecodeConfig((10, 10, 3), resize="pad")
XMP = '<x:xmpmeta>é<rdf:Description tiff:Orientation="8"/></x:xmpmeta>'
DECODED_FILES = {
    "palette.bmp": (PHOTO.quantize(20), {}),
    "grey.bmp": (PHOTO.convert("L"), {}),
    "24_bits.bmp": (PHOTO.resize((45, 31)), {}),
    "opaque.gif": (PHOTO, {}),
    "transparent.gif": (PHOTO, {"transparency": 0, "comment": b"a" * 600}),
    "light.gif": (Image.fromarray(PIXELS | 200).quantize(9), {"transparency": 3}),
    "animated.gif": (PHOTO, {"save_all": True, "append_images": [PHOTO.rotate(9)], "loop": 0}),
    "color_key.png": (PHOTO, {"transparency": (0, 0, 0)}),
    "grey_key.png": (PHOTO.convert("L"), {"transparency": 0}),
    "palette_alpha.png": (PHOTO.quantize(9), {"transparency": bytes(range(0, 225, 25))}),
    "1_bit.png": (PHOTO.convert("1"), {}),
    "4_bits.png": (PHOTO.quantize(9), {}),
    "exif.png": (PHOTO, {"exif": build_exif()}),
    "xmp.png": (PHOTO, build_png_text("XML:com.adobe.xmp", XMP)),
    "orientation_bytes_in_text.png": (PHOTO, build_png_text("note", build_exif().decode())),
    "thumbnail.jpg": (PHOTO, {"exif": build_exif(in_thumbnail=True)}),
    "long.jpg": (PHOTO, {"exif": build_exif(entry_type=4)}),
    "xmp.jpg": (PHOTO, {"xmp": XMP.encode()}),
    "exif_and_xmp.jpg": (PHOTO, {"exif": build_exif(value=1), "xmp": XMP.encode()}),
    "corrupt_exif.jpg": (PHOTO, {"exif": b"Exif\0\0MM\0*\xff\xff\xff\xf0"}),
    "cmyk.jpg": (PHOTO.convert("CMYK"), {}),
}
REFUSED_FILES = {
    "local_palette.gif": (PHOTO.quantize(9), {"transparency": 0, "include_color_table": True}),
    "1_bit.bmp": (PHOTO.convert("1"), {}),
    "1_bit_key.png": (PHOTO.convert("1"), {"transparency": 0}),
    "compressed_xmp.png": (PHOTO, build_png_text("XML:com.adobe.xmp", XMP, zip=True)),
    "text_orientation.jpg": (PHOTO, {"exif": build_exif(entry_type=2)}),
    "photo.webp": (PHOTO, {"exif": build_exif()}),
}


@pytest.mark.parametrize("name", DECODED_FILES)
def test_palettes_transparency_and_metadata_give_the_pixels_of_predict(name, tmp_path):
    image, options = DECODED_FILES[name]
    image.save(tmp_path / name, **options)
    assert_decoded_as_in_predict(tmp_path / name, CONFIG, tolerance=2)


@pytest.mark.parametrize("name", REFUSED_FILES)
def test_file_that_would_give_other_pixels_raises(name, tmp_path):
    image, options = REFUSED_FILES[name]
    image.save(tmp_path / name, **options)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Pass its pixels to classify_uint8"):
        trace_decoder(CONFIG)((tmp_path / name).read_bytes())


def test_fourth_byte_of_a_bmp_pixel_is_not_alpha(tmp_path):
    header = struct.pack("<2sIIIIiiHH24x", b"BM", 54 + 504, 0, 54, 40, 14, 9, 1, 32)
    (path := tmp_path / "32_bits.bmp").write_bytes(header + make_noise(9, 14, 4).tobytes())
    assert_decoded_as_in_predict(path, CONFIG, tolerance=2)
