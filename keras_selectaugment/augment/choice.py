"""`RandomChoice`: one of several augmentations for each image."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.base import Augmentation, Augmented, register
from keras_selectaugment.augment.pixel_range import ValueRange
from keras_selectaugment.augment.targets import NO_TARGETS, Geometry, Targets, merge_batches
from keras_selectaugment.augment.validation import build_argument_error
from keras_selectaugment.rng import Tensor, fold, sample_categorical


def _get_common_value(layers: Sequence[Augmentation], name: str, default: Any = None) -> Any:
    """Return the only value other than `default` that `layers` have for the attribute `name`."""
    values = {getattr(layer, name) for layer in layers} - {default}
    if len(values) > 1:
        raise ValueError(f"The layers of a RandomChoice must have one `{name}`. Received: {values}")
    return next(iter(values), default)


@register
class RandomChoice(Augmentation):
    """Apply one of several layers to each image.

    Args:
        layers: A list of layers of this package, or of other subclasses of `Augmentation`.
        p: The relative frequency of each layer. Defaults to equal frequencies.
        **kwargs: See `Augmentation`. `seed` and `data_format` apply to all the layers.
    """

    def __init__(
        self, layers: Sequence[Augmentation], p: Sequence[float] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(layers, list | tuple) or not layers:
            raise build_argument_error("layers", "a list of one or more layers", layers)
        if others := [layer for layer in layers if not isinstance(layer, Augmentation)]:
            raise ValueError(
                "`layers` must be from keras_selectaugment.augment. To choose among other "
                f"layers, pass SelectAugment a list of them. Received: {others[0]!r}"
            )
        weights = np.ones(len(layers)) if p is None else np.asarray(p, float)
        if weights.shape != (len(layers),) or weights.min() < 0 or not 0 < weights.sum() < np.inf:
            raise build_argument_error("p", "a non-negative number for each layer", p)
        # Not tracked by Keras: only this layer's seed and value-range check are used.
        self.members = SimpleNamespace(layers=tuple(layers))
        self.p = None if p is None else tuple(weights.tolist())
        self._probabilities = (weights / weights.sum()).astype("float32")
        self.value_range = _get_common_value([self, *layers], "value_range")
        self.num_classes = _get_common_value(layers, "num_classes")
        self.flip_pairs = _get_common_value([self, *layers], "flip_pairs", ())
        self.bounding_box_format = _get_common_value([self, *layers], "bounding_box_format", "xyxy")
        self.output_size = _get_common_value(layers, "output_size", ())  # None is also a value
        self.needs_value_range = any(layer.needs_value_range for layer in layers)
        self.mixes_labels = any(layer.mixes_labels for layer in layers)

    def at_inference(self, images: Tensor) -> Tensor:
        return self.members.layers[0].at_inference(images)

    def masks_at_inference(self, masks: Tensor) -> Tensor:
        return self.members.layers[0].masks_at_inference(masks)

    def geometry_at_inference(self, images: Tensor) -> Geometry | None:
        return self.members.layers[0].geometry_at_inference(images)

    def transform(
        self,
        images: Tensor,
        seed: Tensor,
        selected: Tensor,
        value_range: ValueRange,
        *,
        targets: Targets = NO_TARGETS,
    ) -> Augmented:
        choices = sample_categorical(seed, self._probabilities, ops.shape(images)[0])
        merged = None
        for index, layer in enumerate(self.members.layers):
            is_chosen = ops.equal(choices, index)
            member_mask = ops.logical_and(selected, is_chosen)
            member_seed = fold(seed, 1 + index)
            result = layer.augment_batch(images, member_seed, member_mask, value_range, *targets)
            merged = result if merged is None else merge_batches(is_chosen, result, merged)
        assert merged is not None
        return merged

    def get_config(self) -> dict[str, Any]:
        layers = [keras.saving.serialize_keras_object(layer) for layer in self.members.layers]
        return super().get_config() | {"layers": layers, "p": self.p}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RandomChoice":
        layers = [keras.saving.deserialize_keras_object(layer) for layer in config["layers"]]
        return cls(**{**config, "layers": layers})
