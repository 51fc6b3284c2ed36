"""Inference of what the layers of an augmentation do at inference, from calls on dummy images."""

import contextlib
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment import pixel_range
from keras_selectaugment.augment.adapters.chains import (
    SCALING_LAYERS,
    Chain,
    InferenceBehavior,
    PixelSpec,
    Stage,
    describe_layer,
    get_chained_layers,
)
from keras_selectaugment.augment.adapters.function import Function
from keras_selectaugment.augment.adapters.introspection import call_or_error, is_random
from keras_selectaugment.augment.adapters.resolve import check_weights
from keras_selectaugment.augment.base import Augmentation
from keras_selectaugment.augment.layouts import from_batch, to_batch
from keras_selectaugment.backend.private import flatten_layers

_PREPROCESSING_LAYERS = (*SCALING_LAYERS, keras.layers.Resizing, keras.layers.CenterCrop)


def modifies_inputs_at_inference(layer: keras.Layer) -> bool:
    """Return False if `layer` is known, without a dry run, to be the identity at inference."""
    return any(
        not isinstance(inner, Augmentation) or inner.output_size
        for inner in get_chained_layers(layer)
    )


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
    layers = [inner for stage in chain.stages for inner in flatten_layers(stage.layer)]
    if (
        not all(stage.behavior.is_deterministic for stage in chain.stages)
        or any(isinstance(layer, _PREPROCESSING_LAYERS) for layer in layers)
        or chain.output_spec.shape != input_spec.shape
    ):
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
            value_range = pixel_range.normalize_value_range(
                ends[:, 0] if np.ptp(ends, 1).max() == 0 else ends
            )
            if not _is_close(np.array(value_range), np.array(spec.value_range)):
                spec = spec._replace(value_range=value_range)
    return spec._replace(shape=(*size, spec.shape[2])) if size else spec


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two arrays are equal up to a cast to half precision."""
    return first.shape == second.shape and np.allclose(first, second, rtol=0.008, atol=1e-6)
