"""A run as a TensorFlow SavedModel."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_selectaugment.data import DecodeConfig
from keras_selectaugment.runs.exporting.preprocessing import decode_file, resize_images


def write_artifact(
    model: keras.Model, config: DecodeConfig, class_names: list[str], path: Path, quantize: bool
) -> None:
    """Write the library's SavedModel, with the `classify` signatures added."""

    def classify(images: Any) -> dict[str, Any]:
        if images.dtype == tf.string:
            pixel_spec = tf.TensorSpec(config.shape, "float32")
            pixels = tf.map_fn(
                lambda contents: decode_file(contents, config),
                images,
                fn_output_signature=pixel_spec,
            )
        else:
            pixels = resize_images(images, config)
        probabilities = tf.nn.softmax(tf.cast(module.serve(pixels), "float32"))
        return {
            "class_name": tf.gather(class_names, tf.argmax(probabilities, axis=1)),
            "probability": tf.reduce_max(probabilities, axis=1),
            "class_names": tf.broadcast_to(class_names, tf.shape(probabilities)),
            "probabilities": probabilities,
        }

    shape = (None, None, None, config.shape[2])
    specs = {
        "classify": tf.TensorSpec(shape, "float32", "images"),
        "classify_uint8": tf.TensorSpec(shape, "uint8", "images"),
    }
    if config.shape[2] in (1, 3):
        specs["classify_encoded"] = tf.TensorSpec((None,), "string", "images")
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        model.export(directory, verbose=False)
        module = tf.saved_model.load(directory)
        module.classify = tf.function(classify, autograph=False)
        signatures = dict.fromkeys(("serve", "serving_default"), module.serve)
        signatures |= {name: module.classify.get_concrete_function(s) for name, s in specs.items()}
        # The gradients of a JAX export do not survive loading, and serving needs none.
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, path, signatures, options)


def load_artifact(path: Path) -> Callable[[np.ndarray], np.ndarray]:
    module = tf.saved_model.load(path)
    return lambda images: module.classify(tf.constant(images))["probabilities"].numpy()
