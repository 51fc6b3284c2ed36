"""A run as a TensorFlow SavedModel."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_selectaugment.runs.exporting.preprocessing import decode_file, resize_images
from keras_selectaugment.runs.prediction import Predictor


def write_artifact(predictor: Predictor, path: Path, quantize: bool) -> None:
    """Write a SavedModel whose `serve` is the classifier's, with the `classify` signatures."""
    config, class_names = predictor.reading, predictor.class_names

    def classify(images: Any) -> dict[str, Any]:
        if images.dtype == tf.string:
            pixel_spec = tf.TensorSpec(config.shape, "float32")
            decode = partial(decode_file, config=config)
            pixels = tf.map_fn(decode, images, fn_output_signature=pixel_spec)
        else:
            pixels = resize_images(images, config)
        outputs = module.network(pixels)
        result = {name: outputs[name] for name in predictor.output_names}
        if (probabilities := result.get("probabilities")) is not None:
            result["class_name"] = tf.gather(class_names, tf.argmax(probabilities, axis=1))
            result["probability"] = tf.reduce_max(probabilities, axis=1)
        return result | {"class_names": tf.broadcast_to(class_names, tf.shape(outputs["outputs"]))}

    shape = (None, None, None, config.shape[2])
    specs = {
        "classify": tf.TensorSpec(shape, "float32", "images"),
        "classify_uint8": tf.TensorSpec(shape, "uint8", "images"),
    }
    if config.shape[2] in (1, 3):
        specs["classify_encoded"] = tf.TensorSpec((None,), "string", "images")
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        predictor.model.write_export(predictor.network, directory, "tf_saved_model", verbose=False)
        module = tf.saved_model.load(directory)
        module.network = module.serve
        spec = tf.TensorSpec((None, *config.shape), "float32", "images")
        module.serve = tf.function(
            lambda images: module.network(images)["outputs"], [spec], autograph=False
        )
        module.classify = tf.function(classify, autograph=False)
        signatures = dict.fromkeys(("serve", "serving_default"), module.serve)
        signatures |= {name: module.classify.get_concrete_function(s) for name, s in specs.items()}
        # The gradients of a JAX export do not survive loading, and serving needs none.
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, path, signatures, options)


def load_artifact(path: Path, output_name: str) -> Callable[[np.ndarray], np.ndarray]:
    module = tf.saved_model.load(path)
    return lambda images: module.classify(tf.constant(images))[output_name].numpy()
