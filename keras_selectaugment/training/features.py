"""The deep features of a classifier, whether it is Functional, nested or subclassed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_selectaugment.backend.hooks import record_calls
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.rng import Tensor


def get_weighted_layers(classifier: keras.Layer, x: Any) -> list[keras.Layer]:
    """Return the innermost layers that hold weights, in the order in which they are called."""
    innermost = [
        layer
        for layer in flatten_layers(classifier)
        if layer.weights and not any(inner.weights for inner in flatten_layers(layer)[1:])
    ]
    with record_calls(*innermost) as calls:
        classifier(x, training=False)
    return [call.layer for call in calls]


class FeatureSource(NamedTuple):
    """The output of `layer` if `is_output` is True, otherwise its input."""

    layer: keras.Layer
    is_output: bool
    channels_first: bool

    def extract_features(self, forward: Callable[[Any], Any], x: Any) -> tuple[Any, Tensor]:
        """Return `forward(x)`, and the features averaged to float32 `(batch, channels)`."""
        with record_calls(self.layer) as calls:
            outputs = forward(x)
        tensors = calls[-1].outputs if self.is_output else calls[-1].inputs
        features = ops.cast(keras.tree.flatten(tensors)[0], "float32")
        rank = len(features.shape)
        axes = range(2, rank) if self.channels_first and rank == 4 else range(1, rank - 1)
        return outputs, ops.mean(features, axis=tuple(axes)) if rank > 2 else features


def find_feature_source(classifier: keras.Model, x: Any, name: str | None) -> FeatureSource:
    """Return the output of the layer called `name`, or the input of the last one with weights."""
    layers = flatten_layers(classifier)
    channels_first = any(getattr(layer, "data_format", "") == "channels_first" for layer in layers)
    if name is None:
        return FeatureSource(get_weighted_layers(classifier, x)[-1], False, channels_first)
    by_name = {layer.name: layer for layer in layers}
    if name not in by_name:
        raise ValueError(f"feature_layer={name!r} is not one of: {', '.join(sorted(by_name))}.")
    return FeatureSource(by_name[name], True, channels_first)
