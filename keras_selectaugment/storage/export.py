"""The classifier as it is served."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_selectaugment.backend.hooks import override_attribute
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.rng import Tensor
from keras_selectaugment.training.layout import Layout, infer_layout_from_shapes
from keras_selectaugment.training.preprocessing import Preprocessing


class _Preprocess(keras.layers.Layer):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__(dtype="float32")
        self.function = function

    def call(self, pixels: Tensor) -> Any:
        return self.function(pixels)


def infer_served_layout(model: keras.Model) -> Layout:
    """Return the layout of the images that `model` was given or, failing that, is built for."""
    shape = (model.get_build_config() or {}).get("input_shape")
    if not model.classifier.built or (shape is None and not hasattr(model, "input_shape")):
        raise ValueError("The classifier has no weights yet. Fit the model first.")
    return infer_layout_from_shapes(model.classifier, shape or model.input_shape)


def build_serving_model(
    classifier: keras.Model, preprocessing: Preprocessing, layout: Layout
) -> keras.Model:
    """Return the classifier with its preprocessing, for any batch size and held to inference.

    Left to their default, Keras's random layers inside it would augment in the export.
    """
    declared = _get_declared_inputs(classifier, layout)

    def build_input(path: tuple, shape: tuple | None = None, dtype: Any = None) -> Any:
        key = path[-1] if path and isinstance(path[-1], str) else None
        if (tensor := declared.get(path)) is None:
            return keras.Input(layout.shape if shape is None else shape, dtype=dtype, name=key)
        shape = tensor.shape[1:] if shape is None else shape
        return keras.Input(shape, dtype=dtype or tensor.dtype, name=tensor.name)

    if preprocessing.modifies_images(layout):
        pixels = build_input(layout.path, preprocessing.get_input_shape(layout), "float32")
        images = _Preprocess(lambda pixels: preprocessing.preprocess_images(pixels, layout))(pixels)
    else:
        images = pixels = build_input(layout.path)
    x = layout.build_inputs(pixels, lambda spec: build_input(spec.path, spec.shape))
    outputs = classifier(layout.pack_inputs(images, x), training=False)
    served = keras.Model(x if layout.other_inputs else pixels, outputs)
    served(served.input)  # Keras exports to ONNX only what has been called
    return served


def _get_declared_inputs(classifier: keras.Model, layout: Layout) -> dict[tuple, Any]:
    """Return the input tensors of a Functional or Sequential `classifier`, by path in the data."""
    tensors = getattr(classifier, "inputs", None) or []
    if len(tensors) <= 1:
        return {layout.path: tensors[0]} if tensors else {}
    by_path = dict(keras.tree.flatten_with_path(classifier.input))
    return {(tensor.name,): tensor for tensor in tensors} | by_path


@contextlib.contextmanager
def compute_in_float32(*roots: keras.Layer) -> Iterator[None]:
    """Within this context, layers of mixed precision compute in float32, as their weights are."""
    with contextlib.ExitStack() as stack:
        for layer in flatten_layers(*roots):
            if layer.dtype_policy.name in ("mixed_float16", "mixed_bfloat16"):
                stack.enter_context(override_attribute(layer, "dtype_policy", "float32"))
        yield
