"""Checks the first batches, before anything is traced, and selects the step that trains on them."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_selectaugment.augment import pixel_scales
from keras_selectaugment.backend.hooks import record_calls
from keras_selectaugment.backend.kernels import map_tensors
from keras_selectaugment.tasks.base import Task
from keras_selectaugment.tasks.inference import infer_task
from keras_selectaugment.tasks.movers import Mover
from keras_selectaugment.training.arguments import Arguments, has_custom_step
from keras_selectaugment.training.features import find_feature_source
from keras_selectaugment.training.fit import pixel_checks
from keras_selectaugment.training.fit.inputs import check_structure, convert_to_array
from keras_selectaugment.training.fit.pixel_checks import subsample
from keras_selectaugment.training.layout import Layout, find_image_path, get_entry, infer_layout
from keras_selectaugment.training.preprocessing import Chains, build_chains
from keras_selectaugment.training.step import BatchSpec, Step, StepCache
from keras_selectaugment.training.weight_average import find_normalizations

_EXAMPLE_COUNT = 8


class Inspection(NamedTuple):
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
    arrays = map_tensors(lambda array: convert_to_array(array[:2]), layout.pack_inputs(examples, x))
    few_inputs = map_tensors(keras.ops.convert_to_tensor, arrays)
    model.build(layout.input_shape)
    spec = _infer_batch_spec(model, cache.arguments, layout, few_inputs, y)

    # The batches of a distributed data set are not arrays.
    validation = [(x, y) for x, y in validation_batches if hasattr(layout.get_images(x), "shape")]
    for _, validation_y in validation:
        try:
            spec.task.check_targets(convert_to_array(validation_y))
        except ValueError as error:
            raise ValueError(f"In the validation data: {error}") from None
    chains = spec.chains.get_training_chains(cache.arguments.selector.augments)
    validation_images = [layout.get_images(x) for x, _ in validation]
    pixel_checks.check_images(layout, chains, training, validation_images, range_advice)
    step = cache.get_step(spec, holds_out)
    pixel_checks.check_scale_is_kept(step.adapters, chains, subsample(layout, examples))
    targets = keras.tree.map_structure(lambda part: np.array(part[:_EXAMPLE_COUNT]), y)
    return Inspection(step, np.array(examples), targets, _count_calls(model, few_inputs))


def _count_calls(model: keras.Model, x: Any) -> Mapping[int, int]:
    """A normalization layer that is called twice in a step also updates its statistics twice."""
    if not (model.selection.average and (layers := find_normalizations(model.classifier))):
        return {}
    with record_calls(*layers) as calls:
        model(x, training=False)
    return collections.Counter(id(call.layer) for call in calls)


def _infer_value_range(
    arguments: Arguments, layout: Layout, batches: Iterable, announce: Callable[[str], None]
) -> str:
    """Set `value_range` from the first images. Return advice if their scale is not standard."""
    samples = []
    for batch in itertools.islice(batches, pixel_checks.MAX_BATCH_COUNT):
        samples.append(subsample(layout, batch))
        pixels = pixel_checks.pool_pixels(samples)[0, :, 0]
        scale = pixel_scales.recognize_scale(pixels)
        # Any other scale may be that of a few dark or flat images at the start of a stream.
        is_bright = pixels.max() > pixel_scales.MAX_STANDARDIZED_LEVEL
        is_certain = scale is pixel_scales.UINT8_SCALE and is_bright
        if is_certain or sum(map(len, samples)) >= pixel_checks.SAMPLE_COUNT:
            break
    if scale is None:
        return pixel_scales.suggest_value_range(pixels)
    if scale.value_range != arguments.value_range:
        arguments.value_range = scale.value_range
        announce(f"the pixels are scaled {scale.description}. `value_range` overrides this.")
    return ""


def _infer_batch_spec(
    model: keras.Model, arguments: Arguments, layout: Layout, x: Any, y: Any
) -> BatchSpec:
    """Return the spec of a few inputs `x` and all targets `y`, or raise `ValueError`."""
    chains, selector = build_chains(arguments, layout), arguments.selector
    outputs = model(x, training=False)
    task = infer_task(model, y, outputs, layout.canonical_shape[:2], arguments.task)
    _check_targets_stay_aligned(task, y, chains, layout)
    if has_custom_step(model.classifier):
        task = dataclasses.replace(task, loss_kind="batch", can_mix=False)
    elif layout.other_inputs:  # a float input may be a category, which must not be interpolated
        task = dataclasses.replace(task, can_mix=False)
    if not selector.probes_each_batch:
        return BatchSpec(layout, chains, task, None)
    return BatchSpec(layout, chains, task, find_feature_source(model, x, selector.feature_layer))


def _check_targets_stay_aligned(task: Task, y: Any, chains: Chains, layout: Layout) -> None:
    """`evaluate` reads the targets and other inputs as they are, so no pixel may move."""
    first = keras.tree.map_structure(lambda targets: keras.ops.convert_to_tensor(targets[:1]), y)
    collector = Mover(keras.ops.zeros((1, *layout.canonical_shape)))
    task.move_targets(first, None, collector)
    if not (collector.arrays or any(spec.is_aligned for spec in layout.other_inputs)):
        return
    height, width, _ = layout.canonical_shape
    positions = np.arange(height * width, dtype="float32").reshape(1, height, width, 1)
    moved = chains.inference_chain.masks_at_inference(keras.ops.convert_to_tensor(positions))
    if not np.array_equal(keras.ops.convert_to_numpy(moved), positions):
        raise ValueError(
            "The augmentation crops or resizes images in inference, so they would not match "
            "their masks, coordinates or aligned inputs. Crop or resize in the input pipeline."
        )
