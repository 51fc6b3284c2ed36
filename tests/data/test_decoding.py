import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from keras_selectaugment.augment.pixel_scales import compute_extent, infer_value_range
from keras_selectaugment.data import decoding, load_data
from keras_selectaugment.data.decoding import DecodeConfig, UnreadableImageError, rescale_to_uint8

GREY = np.random.default_rng(0).integers(0, 256, (20, 12, 12), "uint8")
GREY[::2] //= 3  # A scale for each image would brighten these.


def save_and_decode(path, content, shape=(12, 12, 3), **options):
    content.save(path, **options)
    return DecodeConfig(shape).pixels(path)


def save_and_load(root, save, suffix):
    for index, x in enumerate(GREY):
        (root / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        save(x, root / "ab"[index % 2] / f"{index}.{suffix}")
    return load_data(root)


def write_16_bit_png(x, path):
    """Pillow writes no 16-bit colour."""

    def build_chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in x)
    header = struct.pack(">IIBBBBB", *x.shape[1::-1], 16, 2, 0, 0, 0)
    chunks = (
        build_chunk(b"IHDR", header)
        + build_chunk(b"IDAT", zlib.compress(rows))
        + build_chunk(b"IEND", b"")
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def write_16_bit_tiff(x, path, compression):
    body = x.astype("<u2").tobytes()
    body = zlib.compress(body) if compression == 8 else body
    tags = {256: 12, 257: 12, 258: 16, 259: compression, 262: 2, 273: 8, 277: 3, 279: len(body)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory)


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.JPG", Image.new("L", (300, 500), 90), (90, 90, 90)),
        ("print.jpeg", Image.new("CMYK", (50, 20), (255, 0, 55, 0)), (0, 255, 200)),
        ("clear.png", Image.new("RGBA", (40, 40), (0, 0, 0, 0)), (255, 255, 255)),
        ("veil.png", Image.new("LA", (40, 40), (0, 128)), (127, 127, 127)),
        ("x-ray.png", Image.fromarray(np.full((9, 9), 257 * 90, "uint16")), (90, 90, 90)),
        ("depth.tiff", Image.new("F", (9, 9), 0.2), (51, 51, 51)),
        ("palette.gif", Image.new("RGB", (9, 30), (255, 0, 0)), (255, 0, 0)),
        ("fax.bmp", Image.new("1", (9, 9), 1), (255, 255, 255)),
        ("web.webp", Image.new("RGB", (33, 9), (10, 120, 200)), (10, 120, 200)),
    ],
)
def test_each_kind_of_image_keeps_its_colour(name, image, colour, tmp_path):
    pixels = save_and_decode(tmp_path / name, image)
    np.testing.assert_allclose(pixels, np.broadcast_to(colour, (12, 12, 3)), atol=3)


@pytest.mark.parametrize(
    ("suffix", "dtype", "minimum", "maximum"),
    [
        *(("png", "uint16", 0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        *(
            ("tif", "uint16", 0, 1023),
            ("tif", "uint16", 29000, 31000),
            ("tif", "int32", -1000, 3000),
        ),
        *(("tif", "float32", 0, maximum) for maximum in (1, 1.0000001, 255, 0.01, 40)),
        *(("colour", "uint16", 0, 4095), ("raw", "uint16", 0, 1023), ("zip", "uint16", 0, 4095)),
    ],
)
def test_high_depth_files_equal_their_8_bit_equivalents(suffix, dtype, minimum, maximum, tmp_path):
    def save(x, path):
        x = minimum + x / 255 * (maximum - minimum)
        x = (x if dtype == "float32" else np.rint(x)).astype(dtype)
        if suffix == "colour":
            return write_16_bit_png(np.dstack([x] * 3), path)
        if suffix in ("raw", "zip"):
            return write_16_bit_tiff(np.dstack([x] * 3), path, 8 if suffix == "zip" else 1)
        Image.fromarray(x).save(path)

    reference = save_and_load(tmp_path / "8", lambda x, path: Image.fromarray(x).save(path), "png")
    deep = save_and_load(tmp_path / "deep", save, "png" if suffix in ("png", "colour") else "tif")
    assert deep.fingerprint == reference.fingerprint
    assert (deep.decode_config.integers or deep.decode_config.floats) == pytest.approx(
        (minimum, maximum)
    )


@given(st.floats(-1e4, 1e4), st.floats(1e-3, 1e5))
def test_any_scale_of_floats_is_used_and_keeps_its_order(minimum, span):
    x = minimum + np.linspace(0, span, 400)
    result = rescale_to_uint8(x, infer_value_range([compute_extent(x)], is_float=True)).astype(int)
    assert np.ptp(result) >= 12 and (np.diff(result) >= 0).all()
    assert np.ptp(result) >= 63 or span < 1


def test_an_outlier_does_not_change_the_value_range():
    x = np.random.default_rng(0).integers(0, 4096, (64, 64))
    x[0, 0] = 65535
    assert infer_value_range([compute_extent(x)], is_float=False) == (0, 4095)


def test_a_file_on_another_scale_than_the_runs_raises(tmp_path):
    for value_range, top in (((0, 1023), 65535), (None, 4095)):
        Image.fromarray(GREY[1].astype("uint16") * (top // 255)).save(tmp_path / "odd.png")
        with pytest.raises(UnreadableImageError, match=r"odd\.png.*another scale"):
            DecodeConfig((12, 12, 3), value_range).pixels(tmp_path / "odd.png")


@pytest.mark.parametrize("ink", [0, 128, 230, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_on_transparency_stays_visible(ink, mode, tmp_path):
    drawn = np.eye(12, dtype=bool)
    image = Image.fromarray(np.dstack([np.full((12, 12, 3), ink), 255 * drawn]).astype("uint8"))
    pixels = save_and_decode(tmp_path / "a.png", image.convert(mode))[..., 0].astype(int)
    assert (pixels[drawn] == ink).all()
    assert (np.abs(pixels[~drawn] - ink) > 100).all()


def test_light_on_black_false_composites_on_white(tmp_path):
    value, alpha = np.mgrid[:256, :256].astype("uint8")
    image = Image.fromarray(np.dstack([value] * 3 + [alpha]))
    image.save(tmp_path / "a.png")
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    actual = DecodeConfig((256, 256, 3), light_on_black=False).pixels(tmp_path / "a.png")
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_every_orientation_is_applied(suffix, tmp_path):
    for orientation in range(10):
        exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
        exif[274] = orientation
        pixels = save_and_decode(path, Image.fromarray(GREY[1]), (12, 12, 1), exif=exif)
        np.testing.assert_array_equal(pixels[..., 0], ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_oversized_or_corrupt_metadata_changes_no_pixel(tmp_path):
    image, text = Image.fromarray(GREY[1]), PngImagePlugin.PngInfo()
    text.add_text("workflow", "x" * 3_000_000, zip=True)
    for options in ({"icc_profile": bytes(2_000_000)}, {"pnginfo": text}, {"exif": b"Exif\0\0no"}):
        np.testing.assert_array_equal(
            save_and_decode(tmp_path / "a.png", image, **options)[..., 0], GREY[1]
        )
    # Orientation 6, and an XResolution that is text where a fraction belongs.
    tags = struct.pack("<IH" + "HHI4s" * 2 + "I", 8, 2, 274, 3, 1, b"\6", 282, 2, 3, b"72", 0)
    turned = save_and_decode(tmp_path / "a.jpg", image, exif=b"Exif\0\0II*\0" + tags)
    np.testing.assert_array_equal(turned, np.rot90(save_and_decode(tmp_path / "b.jpg", image), -1))


def test_200_megapixels_are_read_and_more_than_the_limit_refused(tmp_path, monkeypatch):
    assert (save_and_decode(tmp_path / "phone.jpg", Image.new("L", (16320, 12240), 90)) == 90).all()
    monkeypatch.setattr(decoding, "MAX_PIXELS", 10**8)
    with pytest.raises(UnreadableImageError, match=r"phone\.jpg: it has more than"):
        DecodeConfig((12, 12, 3)).pixels(tmp_path / "phone.jpg")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_pngs_take_about_one_image_a_worker(tmp_path):
    Image.new("RGB", (8000, 6000), "red").save(tmp_path / "big.png", compress_level=1)
    script = f"""
import pathlib, re
from keras_selectaugment.data import decoding
def read_megabytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
decoding.WORKER_COUNT, before = 2, read_megabytes("VmRSS")
files = [pathlib.Path({str(tmp_path / "big.png")!r})] * 8
assert all(x[0, 0, 0] == 255 for x in decoding.map_in_threads(
    decoding.DecodeConfig((64, 64, 3)).pixels, files))
print(read_megabytes("VmHWM") - before)
"""
    grown = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert float(grown) < 2 * 1.3 * 192


@pytest.mark.parametrize(
    ("resize", "expected_columns"),
    [("crop", [90, 90, 90]), ("squash", [250, 90, 30]), ("pad", [250, 90, 30])],
)
def test_resize_mode_determines_the_visible_part(resize, expected_columns, tmp_path):
    pixels = np.tile(np.repeat(np.uint8([250, 90, 30]), [40, 80, 40]), (40, 1))
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    config = DecodeConfig((16, 16, 1), resize=resize)
    result = config.pixels(tmp_path / "wide.png")
    assert result[8, [0, 8, 15], 0].tolist() == expected_columns
    assert result[:, 8, 0].tolist() == (
        [0] * 6 + [90] * 4 + [0] * 6 if resize == "pad" else [90] * 16
    )
    np.testing.assert_array_equal(config.pixels(pixels[..., None]), result)


def test_large_jpeg_equals_its_fully_decoded_array_unless_jpeg_draft(tmp_path):
    Image.fromarray(GREY[1]).resize((301, 203), Image.Resampling.NEAREST).save(tmp_path / "a.jpg")
    expected = DecodeConfig((12, 12, 1)).pixels(
        np.asarray(Image.open(tmp_path / "a.jpg"))[..., None]
    )
    for jpeg_draft in (False, True):
        actual = DecodeConfig((12, 12, 1), jpeg_draft=jpeg_draft).pixels(tmp_path / "a.jpg")
        assert np.array_equal(actual, expected) != jpeg_draft


def test_heic_is_decoded_and_its_orientation_applied_once(tmp_path):
    exif, pixels = Image.Exif(), np.tile(np.repeat(np.uint8([220, 30]), 32), (32, 1))
    exif[274] = 6
    image = Image.fromarray(pixels).convert("RGB")
    actual = save_and_decode(
        tmp_path / "IMG_1.HEIC", image, (64, 32, 1), exif=exif.tobytes(), quality=95
    )
    np.testing.assert_allclose(actual[..., 0], np.rot90(pixels, -1), atol=8)
    assert decoding.read_image_size(tmp_path / "IMG_1.HEIC") == (64, 32)


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
def test_image_size_includes_the_orientation(suffix, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", (30, 10)).save(tmp_path / f"a.{suffix}", exif=exif)
    assert decoding.read_image_size(tmp_path / f"a.{suffix}") == (30, 10)


def test_16_bit_tiff_in_which_zero_is_white_is_inverted(tmp_path):
    Image.fromarray(GREY[1].astype("uint16") * 257).save(path := tmp_path / "a.tif")
    entry = struct.pack("<HHI", 262, 3, 1)
    path.write_bytes(path.read_bytes().replace(entry + b"\1", entry + b"\0"))
    for invert, expected in ((True, 255 - GREY[1]), (False, GREY[1])):
        config = DecodeConfig((12, 12, 1), invert_white_is_zero=invert)
        np.testing.assert_array_equal(config.pixels(path)[..., 0], expected)


def test_pillow_limits_are_unchanged_outside_decoding(tmp_path):
    save_and_load(tmp_path, lambda x, path: Image.fromarray(x).save(path), "png")
    assert Image.MAX_IMAGE_PIXELS < decoding.MAX_PIXELS
    assert PngImagePlugin.MAX_TEXT_CHUNK < decoding.MAX_METADATA_BYTES
