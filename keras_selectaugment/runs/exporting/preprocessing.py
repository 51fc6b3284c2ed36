"""`DecodeConfig.pixels` in TensorFlow operations, and the graph that the converters take."""

from typing import Any

import keras
import tensorflow as tf

from keras_selectaugment.data import DecodeConfig
from keras_selectaugment.runs.exporting.image_files import decode_upright
from keras_selectaugment.runs.prediction import Predictor
from keras_selectaugment.storage.export import compute_in_float32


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
        target_size = config.shape[axis]
        matrix = _compute_resampling_matrix(
            source_size[axis], span[axis], length[axis], target_size
        )
        lines = tf.matmul(tf.reshape(x, (-1, source_size[axis])), matrix)
        lines = tf.floor(tf.clip_by_value(lines, 0.0, 255.0) + 0.5)
        line_count = source_size[0] if axis else config.shape[1]
        x = tf.transpose(tf.reshape(lines, (-1, line_count, target_size)), (0, 2, 1))
    height, width, channels = config.shape
    return tf.transpose(tf.reshape(x, (-1, channels, height, width)), (0, 2, 3, 1))


def decode_file(contents: Any, config: DecodeConfig) -> Any:
    """Return the bytes of a JPEG, PNG, BMP or GIF file as float32 pixels of `config.shape`."""
    pixels = decode_upright(contents, config.integers or (0, 65535))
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
