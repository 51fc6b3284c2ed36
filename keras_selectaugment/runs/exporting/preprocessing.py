"""`DecodeConfig.pixels` in TensorFlow operations, and the graph that the converters take.

TensorFlow's decoders ignore metadata, so the headers are parsed here. A file whose pixels would
differ from Pillow's raises `InvalidArgumentError`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_selectaugment.augment.pixel_range import ValueRange
from keras_selectaugment.data import DecodeConfig
from keras_selectaugment.runs.prediction import Predictor
from keras_selectaugment.storage.export import compute_in_float32

_ORIENTATION_TAG = 0x0112
_SHORT, _LONG = 3, 4  # EXIF's types
_EXIF_PREFIX, _XMP_PREFIX = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_XMP_ORIENTATION = r'\C*?tiff:Orientation(?:="|>)([0-9])\C*'


def _require(condition: Any, description: str) -> Any:
    message = f"classify_encoded cannot decode {description}. Pass its pixels to classify_uint8."
    return tf.debugging.Assert(condition, [message])


def _slice_bytes(contents: Any, offset: Any, length: Any) -> Any:
    size = tf.strings.length(contents)
    return tf.strings.substr(contents, tf.clip_by_value(offset, 0, size), length + 0 * offset)


def _has_bytes(contents: Any, offset: Any, expected: bytes) -> Any:
    return _slice_bytes(contents, offset, len(expected)) == expected


def _read_integer(contents: Any, offset: Any, size: int, is_little_endian: Any = False) -> Any:
    """Return the unsigned integers at `offset`, a scalar or a vector. Missing bytes are 0."""
    digits = tf.io.decode_raw(_slice_bytes(contents, offset, size), tf.uint8, fixed_length=size)
    digits = tf.reshape(tf.cast(digits, "int32"), tf.concat([tf.shape(offset), [size]], 0))
    shifts = 8 * tf.where(is_little_endian, tf.range(size), tf.range(size)[::-1])
    return tf.reduce_sum(tf.bitwise.left_shift(digits, shifts), axis=-1)


def _list_blocks(contents: Any, start: Any, get_length: Callable[[Any], Any]) -> Any:
    """Return the offsets of consecutive blocks, up to the first whose length is not positive."""

    def is_unfinished(offsets: Any, length: Any) -> Any:
        return (length > 0) & (length < tf.strings.length(contents) - offsets[-1])

    def append_block(offsets: Any, length: Any) -> tuple[Any, Any]:
        return tf.concat([offsets, offsets[-1:] + length], 0), get_length(offsets[-1] + length)

    shapes = tf.TensorShape([None]), tf.TensorShape([])
    initial_state = tf.stack([start]), get_length(start)
    return tf.while_loop(is_unfinished, append_block, initial_state, shapes)[0]


def _read_orientation(exif: Any, xmp: Any) -> Any:
    """Return the orientation in the main directory of `exif`, else that in `xmp`, else 1."""
    is_little_endian = _has_bytes(exif, 0, b"II")

    def read_field(offset: Any, size: int) -> Any:
        return _read_integer(exif, offset, size, is_little_endian)

    directory = read_field(4, 4)
    entries = directory + 2 + 12 * tf.range(read_field(directory, 2))
    entries = tf.boolean_mask(entries, read_field(entries, 2) == _ORIENTATION_TAG)
    types = read_field(entries + 2, 2)
    _require(tf.reduce_all((types == _SHORT) | (types == _LONG)), "a non-integer orientation")
    values = tf.where(types == _SHORT, read_field(entries + 8, 2), read_field(entries + 8, 4))
    digit = tf.strings.regex_replace(xmp + 'tiff:Orientation="1', _XMP_ORIENTATION, r"\1")
    return tf.concat([[tf.strings.to_number(digit, tf.int32)], values], 0)[-1]


def _decode_jpeg(contents: Any) -> tuple[Any, Any]:
    def get_length(offset: Any) -> Any:
        marker = _read_integer(contents, offset, 2)
        is_padding = (marker < 0xFF01) | (marker == 0xFFFF)
        length = tf.where(marker == 0xFFDA, 0, 2 + _read_integer(contents, offset + 2, 2))
        return tf.where(is_padding, 1, length)

    offsets = _list_blocks(contents, 2, get_length)

    def join_segments(prefix: bytes) -> Any:
        is_match = _has_bytes(contents, offsets, b"\xff\xe1")
        starts = tf.boolean_mask(offsets, is_match & _has_bytes(contents, offsets + 4, prefix))
        lengths = _read_integer(contents, starts + 2, 2) - 2 - len(prefix)
        return tf.strings.reduce_join(_slice_bytes(contents, starts + 4 + len(prefix), lengths))

    pixels = tf.io.decode_jpeg(contents, 3, dct_method="INTEGER_ACCURATE")
    return pixels, _read_orientation(join_segments(_EXIF_PREFIX), join_segments(_XMP_PREFIX))


def _decode_png(contents: Any, value_range: ValueRange) -> tuple[Any, Any]:
    offsets = _list_blocks(contents, 8, lambda offset: 12 + _read_integer(contents, offset, 4))

    def join_chunks(prefix: bytes) -> Any:
        starts = tf.boolean_mask(offsets, _has_bytes(contents, offsets + 4, prefix))
        lengths = _read_integer(contents, starts, 4)
        return tf.strings.reduce_join(_slice_bytes(contents, starts + 8, lengths))

    def decode_16_bits() -> Any:
        values, (black, white) = tf.io.decode_png(contents, 4, tf.uint16), value_range
        values = tf.cast(values, "float32")
        scaled = tf.round(tf.clip_by_value((values - black) * (255 / (white - black)), 0.0, 255.0))
        # Pillow keeps the high byte of alpha, and of grey that has alpha.
        is_high_byte = (tf.range(4) == 3) | (color_type == 4)
        return tf.cast(tf.where(is_high_byte, values // 256, scaled), "uint8")

    depth, color_type = _read_integer(contents, 24, 1), _read_integer(contents, 25, 1)
    has_key = join_chunks(b"tRNS") != ""
    is_supported = ~has_key | (color_type == 3) | (depth == 8)
    _require(is_supported, "a PNG with a color key, unless it has 8 bits")
    encoded_metadata = [b"%bRaw profile type exif" % kind for kind in (b"tEXt", b"zTXt", b"iTXt")]
    encoded_metadata.append(b"iTXtXML:com.adobe.xmp\0\1")
    exif, xmp = join_chunks(b"eXIf"), join_chunks(b"iTXtXML:com.adobe.xmp\0\0")
    has_encoded_metadata = tf.strings.join(list(map(join_chunks, encoded_metadata))) != ""
    _require(~has_encoded_metadata, "a PNG with EXIF as text or with compressed XMP")
    # Below 8 bits, the alpha channel that TensorFlow adds to an opaque image is not 255.
    cases = [
        (depth == 16, decode_16_bits),
        ((depth < 8) & ~has_key, lambda: tf.io.decode_png(contents, 3)),
    ]
    pixels = tf.case(cases, lambda: tf.io.decode_png(contents, 4))
    return pixels, _read_orientation(exif, xmp)


def _decode_bmp(contents: Any) -> tuple[Any, Any]:
    header_size, depth, compression = (
        _read_integer(contents, offset, size, True) for offset, size in ((14, 4), (28, 2), (30, 4))
    )
    is_supported = (header_size >= 40) & (compression == 0) & ((depth == 8) | (depth >= 24))
    check = _require(is_supported, "a BMP unless it is uncompressed and has 8, 24 or 32 bits")
    with tf.control_dependencies([check]):  # Otherwise the decoder's own error may come first.
        values = tf.io.decode_bmp(contents)
    palette_bytes = _slice_bytes(contents, 14 + header_size, 1024)
    palette = tf.io.decode_raw(palette_bytes, tf.uint8, fixed_length=1024)
    palette = tf.reshape(palette, (256, 4))[:, 2::-1]
    # The fourth byte of a 32-bit pixel is padding, not alpha.
    indices = tf.cast(values[..., 0], "int32")
    return tf.cond(depth == 8, lambda: tf.gather(palette, indices), lambda: values[..., :3]), 1


def _decode_gif(contents: Any) -> tuple[Any, Any]:
    # The header ends at the first frame that covers the image. In it, the lowest bit of a graphic
    # control extension is the transparency flag.
    parts = tf.strings.split(contents, b",\0\0\0\0" + _slice_bytes(contents, 6, 4), maxsplit=1)
    extension = tf.strings.split(parts[0] + b"!\xf9\x04", b"!\xf9\x04", maxsplit=1)[1]
    is_opaque = _read_integer(extension, 0, 1) % 2 == 0
    _require(tf.size(parts) > 1, "a GIF without a frame of its whole size")
    has_global_palette = _read_integer(parts[-1], 0, 1) < 128
    _require(is_opaque | has_global_palette, "a transparent GIF with a local palette")
    pixels = tf.io.decode_gif(contents)[0]

    def add_alpha() -> Any:
        """TensorFlow makes transparent pixels black, so a white palette gives the alpha channel."""
        size = tf.bitwise.left_shift(6, _read_integer(contents, 10, 1) % 8)
        palette, rest = _slice_bytes(b"\xff" * 768, 0, size), _slice_bytes(contents, 13 + size, -1)
        alpha = tf.io.decode_gif(_slice_bytes(contents, 0, 13) + palette + rest)[0, ..., :1]
        return tf.concat([pixels, alpha], axis=2)

    return tf.cond(is_opaque, lambda: pixels, add_alpha), 1


def _decode_upright(contents: Any, value_range: ValueRange) -> Any:
    """Return a file as float32 RGB or RGBA in 0-255. `value_range` is that of 16-bit files."""
    decoders: dict[bytes, Callable] = {
        b"\xff\xd8": _decode_jpeg,
        b"\x89PNG": lambda contents: _decode_png(contents, value_range),
        b"BM": _decode_bmp,
        b"GIF": _decode_gif,
    }
    is_format = tf.stack([_has_bytes(contents, 0, prefix) for prefix in decoders])
    _require(tf.reduce_any(is_format), "a file that is not JPEG, PNG, BMP or GIF")
    branches = [partial(decode, contents) for decode in decoders.values()]
    image, orientation = tf.switch_case(tf.argmax(is_format, output_type=tf.int32), branches)
    image = tf.cast(tf.ensure_shape(image, (None, None, None)), "float32")

    def is_one_of(*orientations: int) -> Any:
        return tf.reduce_any(orientation == tf.constant(orientations))

    image = tf.transpose(image, tf.where(is_one_of(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
    return tf.reverse(image, tf.where([is_one_of(3, 4, 7, 8), is_one_of(2, 3, 6, 7)])[:, 0])


def _compute_resampling_matrix(source_size: Any, span: Any, length: Any, target_size: int) -> Any:
    """Return Pillow's antialiased bicubic weights as `(source_size, target_size)`.

    The central `span` source pixels map to the central `length` target pixels; the rest are black.
    A matrix product converts to ONNX and LiteRT for any input size, and resizing operations do not.
    """
    scale = span / length
    positions = tf.range(target_size, dtype="float32") - tf.floor((target_size - length) / 2) + 0.5
    centers = (tf.cast(source_size, "float32") - span) / 2 + positions * scale
    source_centers = tf.cast(tf.range(source_size), "float32")[:, None] + 0.5
    distance = tf.minimum(tf.abs(source_centers - centers) / tf.maximum(scale, 1.0), 2.0)
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    weights = tf.where(distance < 1, near, far)
    is_inside = tf.cast((positions > 0) & (positions < length), "float32")
    return is_inside * weights / tf.maximum(tf.reduce_sum(weights, axis=0), 1e-6)


def resize_images(images: Any, config: DecodeConfig) -> Any:
    """Return `(N, any height, any width, C)` pixels in 0-255 as float32 `(N, *config.shape)`."""
    source_size = tf.shape(images)[1:3]
    span, length = tf.cast(source_size, "float32"), tf.constant(config.shape[:2], "float32")
    if config.resize == "crop":
        span = length * tf.reduce_min(span / length)
    elif config.resize == "pad":
        length = tf.maximum(tf.floor(span * tf.reduce_min(length / span) + 0.5), 1.0)
    # As in Pillow: the width first, then the height, with rounding to uint8 after each.
    x = tf.transpose(tf.cast(images, "float32"), (0, 3, 1, 2))
    for axis in (1, 0):
        size, target_size = source_size[axis], config.shape[axis]
        matrix = _compute_resampling_matrix(size, span[axis], length[axis], target_size)
        lines = tf.matmul(tf.reshape(x, (-1, size)), matrix)
        lines = tf.floor(tf.clip_by_value(lines, 0.0, 255.0) + 0.5)
        line_count = source_size[0] if axis else config.shape[1]
        x = tf.transpose(tf.reshape(lines, (-1, line_count, target_size)), (0, 2, 1))
    height, width, channels = config.shape
    return tf.transpose(tf.reshape(x, (-1, channels, height, width)), (0, 2, 3, 1))


def decode_file(contents: Any, config: DecodeConfig) -> Any:
    """Return the bytes of a JPEG, PNG, BMP or GIF file as float32 pixels of `config.shape`."""
    pixels = _decode_upright(contents, config.integers or (0, 65535))
    rgb = tf.ensure_shape(pixels[..., :3], (None, None, 3))
    alpha = tf.where(tf.shape(pixels)[2] == 4, pixels[..., -1:] / 255, 1.0)

    def compute_luminance(colors: Any) -> Any:
        return tf.reduce_sum(colors * [0.299, 0.587, 0.114], axis=2, keepdims=True)

    is_visible = tf.cast(alpha > 0, "float32")
    is_light = tf.reduce_sum(is_visible * (compute_luminance(rgb) - 191)) > 0
    background = tf.where(is_light & config.light_on_black, 0.0, 255.0)
    image = alpha * rgb + (1 - alpha) * background
    image = tf.round(compute_luminance(image) if config.shape[2] == 1 else image)
    return resize_images(image[None], config)[0]


def trace_predictor(predictor: Predictor) -> Any:
    """Return a traced `tf.function` from uint8 `images` of any size to the `output_names`."""
    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            "The ONNX and LiteRT converters need the TensorFlow backend. Export with "
            "KERAS_BACKEND=tensorflow, which opens the runs of every backend."
        )

    def classify(images: Any) -> dict[str, Any]:
        outputs = predictor.network(resize_images(images, predictor.reading), training=False)
        return {name: outputs[name] for name in predictor.output_names}

    spec = tf.TensorSpec((None, None, None, predictor.reading.shape[2]), "uint8", "images")
    function = tf.function(classify, input_signature=[spec], autograph=False)
    with compute_in_float32(predictor.classifier):  # These runtimes lack half precision on a CPU.
        function.get_concrete_function()
    return function
