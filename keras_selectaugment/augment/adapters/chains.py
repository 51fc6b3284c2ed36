"""An augmentation as a chain of layers, and the behavior of each at inference, from dry runs.

Blocks of augmentations often contain `Rescaling`, `Resizing` or similar layers. What such a layer
does at inference is applied to every image that it does not augment, so that all have one scale.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment import pixel_range
from keras_selectaugment.augment.adapters.function import Function, check_weights
from keras_selectaugment.augment.adapters.introspection import call_or_error, is_random
from keras_selectaugment.augment.base import Augmentation
from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.layouts import from_batch, to_batch
from keras_selectaugment.augment.spatial import RandomResizedCrop
from keras_selectaugment.augment.targets import Targets
from keras_selectaugment.backend.host import run_outside_trace
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.rng import Tensor

SCALING_LAYERS = keras.layers.Rescaling, keras.layers.Normalization
_PREPROCESSING_LAYERS = (*SCALING_LAYERS, keras.layers.Resizing, keras.layers.CenterCrop)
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

    value_range: pixel_range.ValueRange
    shape: tuple[int, ...]  # (H, W, C)
    channels_first: bool  # the classifier's data format, assumed for layers that declare none

    def build_images(self, fractions: np.ndarray) -> np.ndarray:
        """Return dummy images whose values are these `fractions` of the value range."""
        low, high = map(np.asarray, self.value_range)
        pixel_range.match_channels("value_range", low, self.shape[2])
        fractions = np.broadcast_to(fractions, (len(fractions), *self.shape))
        return (low + fractions * (high - low)).astype("float32")

    def build_noise(self, batch_size: int = 2) -> np.ndarray:
        return self.build_images(np.random.default_rng(0).random((batch_size, *self.shape)))


class InferenceBehavior(NamedTuple):
    """What a layer does at inference. The default is the identity."""

    modifies_inputs: bool = False  # it changes images at inference, deterministically
    is_deterministic: bool = False  # it makes the same change in training
    output_size: tuple[int, int] | None = None  # it sets this size in training only


class Stage(NamedTuple):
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
        if flatten_layers(self.layer, types=keras.layers.RandomCrop):
            fraction = np.max(np.divide(size or 0, self.input_spec.shape[:2]))  # no resizing
            return _build_crop_layer(size, crop_pct=min(float(fraction), 1.0))
        return _build_crop_layer(size)


class Chain(NamedTuple):
    """The layers of one augmentation, in order. It has the inference methods of `Augmentation`."""

    stages: tuple[Stage, ...]
    output_spec: PixelSpec

    @property
    def inference_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.behavior != InferenceBehavior()]

    @property
    def takes_any_size(self) -> bool:
        """Whether the chain is known to resize images of any size to one size at inference."""
        stages = [s for s in self.inference_stages if not isinstance(s.layer, SCALING_LAYERS)]
        resizing_types = Augmentation, keras.layers.Resizing
        return any(
            isinstance(s.layer, resizing_types) or s.behavior.output_size for s in stages[:1]
        )

    def drop_augmentation(self) -> "Chain":
        """Return the chain for a selector that never augments."""
        stages = tuple(
            stage._replace(behavior=stage.behavior._replace(is_deterministic=True))
            for stage in self.inference_stages
        )
        return Chain(stages, self.output_spec)

    def at_inference(self, images: Tensor) -> Tensor:
        for stage in self.inference_stages:
            images = stage.at_inference(images)
        return images

    def masks_at_inference(self, masks: Tensor) -> Tensor:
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


def modifies_inputs_at_inference(layer: keras.Layer) -> bool:
    """Return False if `layer` is known, without a dry run, to be the identity at inference."""
    layers = get_chained_layers(layer)
    return any(not isinstance(inner, Augmentation) or inner.output_size for inner in layers)


def build_chain(layer: keras.Layer | None, input_spec: PixelSpec) -> Chain:
    """Dry-run the layers of an augmentation. This cannot be traced."""
    stages, spec = [], input_spec
    for inner in [] if layer is None else get_chained_layers(layer):
        stages.append(Stage(inner, spec, _infer_behavior(Stage(inner, spec))))
        spec = _infer_output_spec(stages[-1])
    return Chain(tuple(stages), spec)


def build_member_chains(pool: Sequence[keras.Layer], input_spec: PixelSpec) -> tuple[Chain, ...]:
    """Return the chains of a pool, whose members must all do the same at inference."""
    chains = tuple(_to_member(build_chain(member, input_spec), input_spec) for member in pool)
    stages = [stage for chain in chains for stage in chain.inference_stages]
    if stages and len(chains) > 1:
        images = input_spec.build_noise()
        first, *others = (ops.convert_to_numpy(chain.at_inference(images)) for chain in chains)
        if not all(_is_close(first, other) for other in others):
            raise ValueError(
                f"{describe_layer(stages[0].layer)} also acts in inference, and the other members "
                "of the list do not do the same. Move it into the classifier or base_augmentation."
            )
    return chains


def is_user_defined(layer: keras.Layer) -> bool:
    """Return whether `layer` runs code that is neither Keras's nor this package's."""
    return not isinstance(layer, Augmentation) and any(
        isinstance(inner, keras.layers.Lambda) or not type(inner).__module__.startswith("keras.")
        for inner in flatten_layers(layer)
    )


def _to_member(chain: Chain, input_spec: PixelSpec) -> Chain:
    """Treat a fully deterministic chain, such as a flip, as the augmentation itself."""
    is_deterministic = all(stage.behavior.is_deterministic for stage in chain.stages)
    preprocessing = flatten_layers(*(s.layer for s in chain.stages), types=_PREPROCESSING_LAYERS)
    if not is_deterministic or preprocessing or chain.output_spec.shape != input_spec.shape:
        return chain
    for stage in chain.stages:
        if isinstance(stage.layer, Function):
            stage.layer.behavior = InferenceBehavior()
    return Chain(tuple(Stage(stage.layer, input_spec) for stage in chain.stages), input_spec)


def _infer_behavior(stage: Stage) -> InferenceBehavior:
    layer = stage.layer
    if isinstance(layer, Augmentation):
        return InferenceBehavior(modifies_inputs=layer.output_size is not None)
    if not isinstance(layer, Function):
        return _observe_behavior(stage)
    if layer.function is not None or layer.behavior is None:
        images = from_batch(stage.input_spec.build_noise(3), stage.axes)
        layer.inspect_function(ops.convert_to_numpy(images))
        layer.behavior = _observe_behavior(stage)
    modifies_inputs, is_deterministic, size = layer.behavior
    return InferenceBehavior(modifies_inputs, is_deterministic, size and tuple(size))


def _observe_behavior(stage: Stage) -> InferenceBehavior:
    layer, images = stage.layer, stage.input_spec.build_noise()
    inputs = ops.convert_to_tensor(from_batch(images, stage.axes))

    def call(training: bool) -> np.ndarray:
        result = ops.cast(layer(inputs, training=training), "float32")
        return ops.convert_to_numpy(to_batch(result, stage.axes) if result.ndim == 4 else result)

    def call_in_both_modes() -> tuple[np.ndarray, np.ndarray]:
        at_inference = call(False)
        is_identity = (
            not is_user_defined(layer)
            and _is_close(at_inference, images)
            and tuple(layer.compute_output_shape(inputs.shape)) == tuple(inputs.shape)
        )
        return at_inference, images if is_identity else call(True)

    is_preprocessing = isinstance(layer, _PREPROCESSING_LAYERS)
    outputs = call_in_both_modes() if is_preprocessing else call_or_error(call_in_both_modes)
    if isinstance(outputs, Exception):
        return InferenceBehavior()  # it may require a dict; `LayerAdapter` reports other errors
    at_inference, in_training = outputs
    check_weights(layer, "augmentation")  # it may have been built only now
    if at_inference.ndim != 4 or in_training.ndim != 4:
        raise ValueError(
            f"{describe_layer(layer)} turns images of shape {images.shape[1:]} into "
            f"{in_training.shape[1:]}, which is not an image. Move it into the classifier."
        )
    if is_preprocessing:
        return InferenceBehavior(modifies_inputs=True, is_deterministic=True)
    if not _is_close(at_inference, images) and not is_random(lambda _: call(False)):
        is_same = np.array_equal(at_inference, in_training) and not is_random(lambda _: call(True))
        return InferenceBehavior(modifies_inputs=True, is_deterministic=is_same)
    size = in_training.shape[1:3]
    return InferenceBehavior(output_size=None if size == images.shape[1:3] else size)


def _infer_output_spec(stage: Stage) -> PixelSpec:
    spec, size = stage.input_spec, stage.behavior.output_size
    if isinstance(stage.layer, Augmentation):
        size = stage.layer.output_size
    elif stage.behavior.modifies_inputs:
        black_and_white = spec.build_images(np.arange(2.0).reshape(2, 1, 1, 1))
        outputs = ops.convert_to_numpy(stage.at_inference(black_and_white))
        _, height, width, _ = outputs.shape
        spec, ends = spec._replace(shape=outputs.shape[1:]), outputs[:, height // 2, width // 2]
        with contextlib.suppress(ValueError):  # black and white may not form a range any more
            ends = ends[:, 0] if np.ptp(ends, 1).max() == 0 else ends
            value_range = pixel_range.normalize_value_range(ends)
            if not _is_close(np.array(value_range), np.array(spec.value_range)):
                spec = spec._replace(value_range=value_range)
    return spec._replace(shape=(*size, spec.shape[2])) if size else spec


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays are equal up to a cast to half precision."""
    return first.shape == second.shape and np.allclose(first, second, rtol=0.008, atol=1e-6)
