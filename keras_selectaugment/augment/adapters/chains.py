"""An augmentation as a chain of layers, and the behavior of each layer at inference.

Blocks of augmentations often contain `Rescaling`, `Resizing` or similar layers. What such a layer
does at inference is applied to every image that it does not augment, so that all have one scale.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.adapters.function import Function
from keras_selectaugment.augment.base import Augmentation
from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.layouts import from_batch, to_batch
from keras_selectaugment.augment.pixel_range import ValueRange, match_channels
from keras_selectaugment.augment.spatial import RandomResizedCrop
from keras_selectaugment.augment.targets import Targets
from keras_selectaugment.backend.host import run_outside_trace
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.rng import Tensor

SCALING_LAYERS = keras.layers.Rescaling, keras.layers.Normalization
_GEOMETRIC_LAYERS = (
    *("CenterCrop", "RandomCrop", "RandomFlip", "RandomRotation", "RandomShear"),
    *("RandomTranslation", "RandomZoom", "Resizing"),
)
_PHOTOMETRIC_LAYERS = (
    *("AutoContrast", "Equalization", "GaussianDropout", "GaussianNoise", "Identity"),
    *("Normalization", "RandomBrightness", "RandomColorDegeneration", "RandomColorJitter"),
    *("RandomContrast", "RandomErasing", "RandomGaussianBlur", "RandomGrayscale", "RandomHue"),
    *("RandomInvert", "RandomPosterization", "RandomSaturation", "RandomSharpness"),
    *("Rescaling", "Solarization"),
)


class PixelSpec(NamedTuple):
    """The images at one position of a chain."""

    value_range: ValueRange
    shape: tuple[int, ...]  # (H, W, C)
    channels_first: bool  # the classifier's data format, assumed for layers that declare none

    def build_images(self, fractions: np.ndarray) -> np.ndarray:
        """Return dummy images whose values are these `fractions` of the value range."""
        low, high = map(np.asarray, self.value_range)
        match_channels("value_range", low, self.shape[2])
        fractions = np.broadcast_to(fractions, (len(fractions), *self.shape))
        return (low + fractions * (high - low)).astype("float32")

    def build_noise(self, batch_size: int = 2) -> np.ndarray:
        """Return dummy images of uniform noise."""
        return self.build_images(np.random.default_rng(0).random((batch_size, *self.shape)))


class InferenceBehavior(NamedTuple):
    """What a layer does at inference. The default is the identity."""

    modifies_inputs: bool = False  # it changes images at inference, deterministically
    is_deterministic: bool = False  # it makes the same change in training
    output_size: tuple[int, int] | None = None  # it sets this size in training only


class Stage(NamedTuple):
    """A layer at its position in a chain."""

    layer: keras.Layer
    input_spec: PixelSpec
    behavior: InferenceBehavior = InferenceBehavior()

    @property
    def axes(self) -> str:
        """The order of the axes in which a third-party layer takes images."""
        formats = [getattr(inner, "data_format", None) for inner in flatten_layers(self.layer)]
        is_first = self.input_spec.channels_first and "channels_last" not in formats
        return "BCHW" if is_first else "BHWC"

    def call_layer(self, inputs: Any, training: bool, seeds: Sequence[Tensor] = ()) -> Any:
        """Call a third-party layer statelessly, with its seed generators set to `seeds`."""
        layer, remaining_seeds = self.layer, iter(seeds)
        if not layer.variables:  # a stateless call would freeze Keras's global generator
            return layer(inputs, training=training)
        if layer.autocast and not isinstance(inputs, dict):  # `stateless_call` does not cast
            inputs = ops.cast(inputs, layer.input_dtype)
        weight_ids = set(map(id, layer.weights))  # of a Normalization, which reads copies of them
        values = [
            ops.cast(next(remaining_seeds), variable.dtype)
            if seeds and id(variable) not in weight_ids
            else ops.zeros(variable.shape, variable.dtype)
            for variable in layer.non_trainable_variables
        ]
        has_training_argument = "training" in inspect.signature(layer.call).parameters
        kwargs = {"training": training} if has_training_argument else {}
        return layer.stateless_call([], values, inputs, **kwargs)[0]

    def at_inference(self, images: Tensor) -> Tensor:
        """Return float32 `(B, H, W, C)` images as they are if the layer does not augment them."""
        if isinstance(self.layer, Augmentation):
            return self.layer.at_inference(images)
        if self.behavior.modifies_inputs:
            outputs = self.call_layer(from_batch(images, self.axes), training=False)
            return to_batch(ops.cast(outputs, "float32"), self.axes)
        return self._get_center_crop().at_inference(images) if self.behavior.output_size else images

    def masks_at_inference(self, masks: Tensor) -> Tensor:
        """Return the `(B, H, W, K)` masks that match the result of `at_inference`."""
        if isinstance(self.layer, Augmentation):
            return self.layer.masks_at_inference(masks)
        if self.behavior.output_size:
            return self._get_center_crop().masks_at_inference(masks)
        if not self.behavior.modifies_inputs or not self.moves_pixels(Targets(masks)):
            return masks
        return move_masks(self.at_inference, masks, self.input_spec.shape[2])

    def moves_pixels(self, targets: Targets) -> bool:
        """Return whether a third-party layer is geometric. Raise if it cannot move `targets`."""
        layer, name = self.layer, type(self.layer).__name__
        is_keras_layer = type(layer) is getattr(keras.layers, name, None)
        if is_keras_layer and name in _PHOTOMETRIC_LAYERS:
            return False
        pads = getattr(layer, "pad_to_aspect_ratio", name != "Resizing")
        fill_mode = getattr(layer, "fill_mode", None) if pads else None
        if not is_keras_layer or name not in _GEOMETRIC_LAYERS:
            remedy = (
                "Use layers of keras_selectaugment.augment, geometric or color layers of keras."
                "layers, or a subclass of Augmentation whose `transform` returns its `geometry`."
            )
        elif targets.coordinates is not None:
            remedy = "Use the geometric layers of keras_selectaugment.augment."
        elif fill_mode not in (None, "reflect", "nearest"):
            remedy = (
                'Pixels from outside the image would have no label: use fill_mode="reflect", and '
                f"no padding. Received: {fill_mode=}"
            )
        elif layer.compute_dtype != "float32":
            remedy = f'Pass dtype="float32" to it. Received: compute_dtype={layer.compute_dtype!r}'
        else:
            return True
        raise ValueError(f"{describe_layer(layer)} cannot transform {targets.describe()}. {remedy}")

    def _get_center_crop(self) -> RandomResizedCrop:
        """Return the inference counterpart of a layer that sets the size in training only."""
        size = self.behavior.output_size
        if any(isinstance(inner, keras.layers.RandomCrop) for inner in flatten_layers(self.layer)):
            fraction = np.max(np.divide(size or 0, self.input_spec.shape[:2]))  # no resizing
            return _build_crop_layer(size, crop_pct=min(float(fraction), 1.0))
        return _build_crop_layer(size)


class Chain(NamedTuple):
    """The layers of one augmentation, in order."""

    stages: tuple[Stage, ...]
    output_spec: PixelSpec

    @property
    def inference_stages(self) -> list[Stage]:
        """The stages that change images at inference."""
        return [stage for stage in self.stages if stage.behavior != InferenceBehavior()]

    @property
    def takes_any_size(self) -> bool:
        """Whether the chain is known to resize images of any size to one size at inference."""
        stages = [s for s in self.inference_stages if not isinstance(s.layer, SCALING_LAYERS)]
        return bool(stages) and (
            isinstance(stages[0].layer, Augmentation | keras.layers.Resizing)
            or bool(stages[0].behavior.output_size)
        )

    def drop_augmentation(self) -> "Chain":
        """Return the chain for a selector that never augments."""
        stages = tuple(
            stage._replace(behavior=stage.behavior._replace(is_deterministic=True))
            for stage in self.inference_stages
        )
        return Chain(stages, self.output_spec)

    def at_inference(self, images: Tensor) -> Tensor:
        """Return float32 `(B, H, W, C)` images as the chain preprocesses them at inference."""
        for stage in self.inference_stages:
            images = stage.at_inference(images)
        return images

    def masks_at_inference(self, masks: Tensor) -> Tensor:
        """Return the `(B, H, W, K)` masks that match the result of `at_inference`."""
        for stage in self.inference_stages:
            masks = stage.masks_at_inference(masks)
        return masks


def get_chained_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layers of a `Sequential` or `Pipeline` in order, or else `[layer]`."""
    if isinstance(layer, keras.Sequential | keras.layers.Pipeline):
        return [leaf for inner in layer.layers for leaf in get_chained_layers(inner)]
    return [layer]


def describe_layer(layer: keras.Layer) -> str:
    """Return a phrase that names `layer` at the start of a sentence."""
    if isinstance(layer, Function):
        return f"The function {layer.key!r}"
    return f"The {type(layer).__name__} layer {layer.name!r}"


@functools.cache
def _build_crop_layer(size: tuple[int, int], **kwargs: Any) -> RandomResizedCrop:
    return run_outside_trace(lambda: RandomResizedCrop(size, seed=0, **kwargs))


def move_masks(transform: Callable[[Tensor], Tensor], masks: Tensor, channel_count: int) -> Tensor:
    """Move `(B, H, W, K)` masks as the geometric `transform` moves images of `channel_count`.

    The layers of `keras.layers` interpolate masks bilinearly and fill them with a constant, which
    creates classes that do not exist. So `transform` receives images whose values are their own
    pixel coordinates, with the same seeds as the real images, and the masks are read from those.
    """
    shape = (*ops.shape(masks)[:3], channel_count)
    y, x = (
        ops.round(transform(ops.broadcast_to(ops.cast(coordinate, "float32"), shape))[..., :1])
        for coordinate in geometry.build_pixel_grid(masks)
    )
    return geometry.gather_pixels(masks, ops.cast(y, "int32"), ops.cast(x, "int32"), None)
