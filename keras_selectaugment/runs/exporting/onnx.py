"""A run as an ONNX file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tf2onnx
from tf2onnx.handler import tf_op

from keras_selectaugment.runs.exporting.preprocessing import trace_predictor
from keras_selectaugment.runs.prediction import Predictor

MIN_QUANTIZED_SIZE = 1024


@tf_op("Erfc")
class _ErfcConverter:
    """TensorFlow's exact GELU uses `erfc(x)`, which ONNX lacks. It equals `1 - erf(x)`."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **kwargs: Any) -> None:
        one = graph.make_const(f"{node.name}/one", np.array(1, "float32"))
        erf = graph.make_node("Erf", list(node.input))
        node.type = "Sub"
        graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _quantize_weights(graph: onnx.GraphProto) -> None:
    """Store each large kernel as int8, with a scale for each output channel.

    ONNX Runtime's own quantizer also rounds the activations, whose outliers DINOv2 depends on.
    """
    kernel_names = {n.input[1] for n in graph.node if n.op_type in ("Conv", "Gemm", "MatMul")}
    for initializer in list(graph.initializer):
        name, kernel = initializer.name, onnx.numpy_helper.to_array(initializer)
        if name not in kernel_names or kernel.size < MIN_QUANTIZED_SIZE:
            continue
        axis = 0 if kernel.ndim == 4 else kernel.ndim - 1
        other_axes = tuple(index for index in range(kernel.ndim) if index != axis)
        scale = np.maximum(np.abs(kernel).max(other_axes, keepdims=True) / 127, np.float32(1e-12))
        quantized = np.rint(kernel / scale).astype("int8")
        parts = {f"{name}/int8": quantized, f"{name}/scale": scale.ravel()}
        graph.initializer.remove(initializer)
        graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in parts.items())
        graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", [*parts], [name], axis=axis))


def write_artifact(predictor: Predictor, path: Path, quantize: bool) -> None:
    """Write the model, with the class names as JSON in its metadata `class_names`."""
    function = trace_predictor(predictor).get_concrete_function()
    # `convert.from_function` would turn the constants of a `Normalization` layer into inputs.
    tensors = dict(zip(sorted(predictor.output_names), function.outputs, strict=True))
    names = {tensors[name].name: name for name in predictor.output_names}
    inputs, outputs = [function.inputs[0].name], list(names)
    proto, _ = tf2onnx.convert.from_graph_def(
        tf2onnx.tf_loader.from_function(function, inputs, outputs),
        input_names=inputs,
        output_names=outputs,
        tensors_to_rename={inputs[0]: "images", **names},
        opset=17,
    )
    if quantize:
        _quantize_weights(proto.graph)
    onnx.helper.set_model_props(proto, {"class_names": json.dumps(predictor.class_names)})
    onnx.save(proto, path)


def load_artifact(path: Path, output_name: str) -> Callable[[np.ndarray], np.ndarray]:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: session.run([output_name], {"images": images})[0]
