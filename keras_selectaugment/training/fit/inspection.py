"""Checks the first batches, before anything is traced, and selects the step that trains on them."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_selectaugment.augment import pixel_scales
from keras_selectaugment.backend.hooks import record_calls
from keras_selectaugment.training.arguments import Arguments
from keras_selectaugment.training.batch_spec import infer_batch_spec
from keras_selectaugment.training.fit import pixel_checks
from keras_selectaugment.training.fit.checks import check_structure
from keras_selectaugment.training.fit.inputs import convert_to_array
from keras_selectaugment.training.layout import Layout, find_image_path, get_entry, infer_layout
from keras_selectaugment.training.step import Step
from keras_selectaugment.training.step_cache import StepCache
from keras_selectaugment.training.weight_average import find_normalizations

_EXAMPLE_COUNT = 8


class Inspection(NamedTuple):
    """What the first batches have shown."""

    step: Step
    # The first samples, for the report's figure.
    images: np.ndarray
    targets: Any
    call_counts: Mapping[int, int]  # in one forward pass, by the id of a normalization layer


def inspect_batches(
    model: keras.Model,
    cache: StepCache,
    batches: Iterable[tuple],
    announce: Callable[[str], None],
    validation_batches: Sequence[tuple] = (),
    holds_out: bool = False,
    may_change_range: bool = True,
) -> Inspection:
    """Check some `(x, y)` batches. Return the step for them, and a few of their samples."""
    remaining = iter(batches)
    x, y = next(remaining)
    images, y = get_entry(x, find_image_path(model.classifier, x)), convert_to_array(y)
    check_structure(images, y)
    layout, examples = infer_layout(model.classifier, x), convert_to_array(images[:_EXAMPLE_COUNT])
    training: Iterator = itertools.chain([images], (layout.get_images(x) for x, _ in remaining))
    range_advice = ""
    if cache.arguments.infers_value_range and may_change_range:
        training, lookahead = itertools.tee(training)
        range_advice = _infer_value_range(cache.arguments, layout, lookahead, announce)
    few_inputs = layout.build_inputs(
        examples[:2], lambda spec: convert_to_array(get_entry(x, spec.path)[:2])
    )
    model.build(layout.input_shape)
    spec = infer_batch_spec(model, cache.arguments, layout, few_inputs, y)

    # The batches of a distributed data set are not arrays.
    validation = [
        pair for pair in validation_batches if hasattr(layout.get_images(pair[0]), "shape")
    ]
    for _, validation_y in validation:
        try:
            spec.task.check_targets(convert_to_array(validation_y))
        except ValueError as error:
            raise ValueError(f"In the validation data: {error}") from None
    chains = spec.chains.get_training_chains(cache.arguments.selector.augments)
    validation_images = [layout.get_images(x) for x, _ in validation]
    pixel_checks.check_images(layout, chains, training, validation_images, range_advice)
    step = cache.get_step(spec, holds_out)
    pixel_checks.check_scale_is_kept(
        step.adapters, chains, pixel_checks.subsample(layout, examples)
    )
    targets = keras.tree.map_structure(lambda part: np.array(part[:_EXAMPLE_COUNT]), y)
    return Inspection(step, np.array(examples), targets, _count_calls(model, few_inputs))


def _count_calls(model: keras.Model, x: Any) -> Mapping[int, int]:
    """A normalization layer that is called twice in a step also updates its statistics twice."""
    if not (model.selection.average and (layers := find_normalizations(model.classifier))):
        return {}
    with record_calls(*layers) as calls:
        model(keras.tree.map_structure(keras.ops.convert_to_tensor, x), training=False)
    return collections.Counter(id(call.layer) for call in calls)


def _infer_value_range(
    arguments: Arguments, layout: Layout, batches: Iterable, announce: Callable[[str], None]
) -> str:
    """Set `value_range` from the first images. Return advice if their scale is not standard."""
    samples = []
    for batch in itertools.islice(batches, pixel_checks.MAX_BATCH_COUNT):
        samples.append(pixel_checks.subsample(layout, batch))
        pixels = pixel_checks.pool_pixels(samples)[0, :, 0]
        scale = pixel_scales.recognize_scale(pixels)
        # Any other scale may be that of a few dark or flat images at the start of a stream.
        is_certain = (
            scale is pixel_scales.UINT8_SCALE and pixels.max() > pixel_scales.MAX_STANDARDIZED_LEVEL
        )
        if is_certain or sum(map(len, samples)) >= pixel_checks.SAMPLE_COUNT:
            break
    if scale is None:
        return pixel_scales.suggest_value_range(pixels)
    if scale.value_range != arguments.value_range:
        arguments.value_range = scale.value_range
        announce(f"the pixels are scaled {scale.description}. `value_range` overrides this.")
    return ""
