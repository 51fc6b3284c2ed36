"""Grad-CAM (Selvaraju et al. 2017): the image regions that support a class."""

import itertools
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.backend.gradients import compute_gradient
from keras_selectaugment.backend.hooks import forward_hook, record_calls
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.data.arrays import to_channels_last, to_single_labels
from keras_selectaugment.rng import Tensor


def _is_feature_map(output: Any) -> bool:
    return len(getattr(output, "shape", ())) == 4


def grad_cam(
    classifier: keras.Model, images: np.ndarray, labels: np.ndarray, layer: str | None = None
) -> np.ndarray:
    """Compute Grad-CAM heatmaps `(N, H, W)`, from 0 to 1, for the label of each image.

    Args:
        classifier: A Functional, Sequential or subclassed model. It may contain nested models.
        images: A batch of the classifier's inputs.
        labels: Class indices of shape `(N,)`, or one-hot vectors.
        layer: The name of the layer whose output is explained. Defaults to the last layer whose
            output is a feature map of more than one pixel.
    """
    inputs = ops.convert_to_tensor(np.asarray(images, "float32"))
    leaf_layers = [leaf for leaf in flatten_layers(classifier) if len(flatten_layers(leaf)) == 1]
    with record_calls(*leaf_layers) as calls:
        classifier(inputs, training=False)
    candidates = [call for call in calls if _is_feature_map(call.outputs)]
    if layer:
        candidates = [call for call in candidates if call.layer.name == layer]
    else:
        candidates = [c for c in candidates if to_channels_last(c.outputs[:1])[..., 0].size > 1]
    if not candidates:
        qualifier = f" named {layer!r}" if layer else ""
        raise ValueError(
            f"Grad-CAM requires a 4-D feature map, but no layer{qualifier} of `classifier` "
            "outputs one."
        )
    target_layer, _, feature_maps = candidates[-1]
    target_call_index = sum(call.layer is target_layer for call in candidates) - 1
    labels = to_single_labels(labels)

    def compute_class_score(replacement: Tensor) -> Tensor:
        call_indices = itertools.count()  # A shared layer is called several times.

        def replace_output(_: Any, output: Tensor) -> Tensor:
            is_target = _is_feature_map(output) and next(call_indices) == target_call_index
            return replacement if is_target else output

        with forward_hook(target_layer, replace_output):
            outputs = ops.cast(classifier(inputs, training=False), "float32")
        if outputs.shape[-1] == 1:  # With a single output, the score of class 0 is its negation.
            return ops.sum(outputs[:, 0] * (2.0 * labels - 1).astype("float32"))
        return ops.sum(outputs * ops.one_hot(labels, outputs.shape[-1]))

    gradients = compute_gradient(compute_class_score, feature_maps)
    gradients = to_channels_last(ops.cast(gradients, "float32"))
    activations = to_channels_last(ops.cast(feature_maps, "float32"))
    channel_weights = gradients.mean(axis=(1, 2), keepdims=True)
    heatmaps = np.maximum((channel_weights * activations).sum(axis=-1, keepdims=True), 0)
    image_size = to_channels_last(inputs[:1]).shape[1:3]
    heatmaps = ops.image.resize(heatmaps, image_size, data_format="channels_last")
    heatmaps = ops.convert_to_numpy(heatmaps)[..., 0]
    maxima = heatmaps.max(axis=(1, 2), keepdims=True)
    return heatmaps / np.where(maxima > 0, maxima, 1)
