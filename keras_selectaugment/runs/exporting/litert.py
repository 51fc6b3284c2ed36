"""A run as a LiteRT (TensorFlow Lite) file."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated
from ai_edge_litert.interpreter import Interpreter

from keras_selectaugment.runs.exporting.preprocessing import trace_predictor
from keras_selectaugment.runs.prediction import Predictor


def write_artifact(predictor: Predictor, path: Path, quantize: bool) -> None:
    """Write the model, with `class_names.json` appended as a zip archive, as LiteRT's tools do."""
    module = tf.Module()
    module.classify = trace_predictor(predictor)
    module.weights = [variable.value for variable in predictor.classifier.variables]
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [module.classify.get_concrete_function()], module
    )
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantize else []
    contents = bytearray(converter.convert())
    # The converter gives every variable axis a default size of 1. Their signature stays variable.
    graph = schema_py_generated.Model.GetRootAs(contents).Subgraphs(0)
    graph.Tensors(graph.Inputs(0)).ShapeAsNumpy()[1:] = predictor.reading.shape
    path.write_bytes(contents)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("class_names.json", json.dumps(predictor.class_names))


def load_artifact(path: Path, output_name: str) -> Callable[[np.ndarray], np.ndarray]:
    run_signature = Interpreter(str(path)).get_signature_runner()
    return lambda images: run_signature(images=images)[output_name]
