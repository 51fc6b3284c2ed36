"""The checks of pixel values before the first update."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.adapters.chains import Chain, Stage, describe_layer
from keras_selectaugment.augment.adapters.pool import LayerAdapter
from keras_selectaugment.augment.base import Augmentation
from keras_selectaugment.augment.pixel_range import UINT8_RANGE, ValueRange
from keras_selectaugment.augment.pixel_scales import have_different_scales
from keras_selectaugment.augment.range_check import check_pixels
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.training.fit.inputs import convert_to_array
from keras_selectaugment.training.layout import Layout

SAMPLE_COUNT = 128  # the number of evenly spaced samples that are read of an array or a batch
MAX_BATCH_COUNT = 16  # the batches read of a stream, whose first ones may be dark or flat
_DRY_RUN_COUNT = 8  # a layer is refused only if this many dry runs all change the scale


def check_images(
    layout: Layout, chains: list[Chain], batches: Iterable, validation: list, range_advice: str
) -> None:
    """Raise `ValueError` for pixels that are non-finite, out of range or on two scales.

    A whole array counts as one batch. A stream is read only until its pixels have passed.
    `range_advice` is appended to the error for pixels that are out of range.
    """
    validation_samples = [subsample(layout, batch) for batch in validation]
    training_samples: list[np.ndarray] = []
    non_finite_errors = [e for x in validation for e in _describe_non_finite(x, "validation")][:1]
    for batch in itertools.islice(batches, MAX_BATCH_COUNT):
        training_samples.append(subsample(layout, batch))
        non_finite_errors += _describe_non_finite(batch, "training")
        errors = list(itertools.islice(_describe_range_errors(chains, training_samples), 1))
        errors += [range_advice] if errors and range_advice else []
        pixels = pool_pixels(training_samples)
        if validation_samples and have_different_scales(pixels, pool_pixels(validation_samples)):
            errors.append(
                f"The training pixels run {_format_range(training_samples)}, and the validation "
                f"pixels {_format_range(validation_samples)}. "
                "Scale both alike, or scale inside the classifier."
            )
        if non_finite_errors or (not errors and np.ptp(pixels.astype("float32")) > 0):
            break
    if non_finite_errors or errors:
        raise ValueError(" ".join(non_finite_errors + errors))


def check_scale_is_kept(
    adapters: Sequence[LayerAdapter], chains: Sequence[Chain], x: np.ndarray
) -> None:
    """Raise `ValueError` if a layer returns augmented samples on another scale."""
    by_stage = {
        adapter.stage: adapter
        for adapter in adapters  # Keras's random layers, which hold seeds, are known to keep it
        if adapter.runs_user_code or not adapter.stage.layer.variables
    }
    for chain in chains:
        for index, stage in enumerate(chain.stages):
            if stage in by_stage and not stage.behavior.is_deterministic:
                images = _apply_stages(chain.stages[:index], x[:8])
                clean = _apply_stages([stage], images)
                for seed_offset in range(_DRY_RUN_COUNT):
                    augmented = by_stage[stage].dry_run(images, seed_offset)
                    changed = ops.convert_to_numpy(augmented.images)
                    if not have_different_scales(clean, changed):
                        break
                else:
                    raise ValueError(
                        f"{describe_layer(stage.layer)} gives pixels {_format_range([changed])}, "
                        "where those that it does not augment run "
                        f"{_format_range([clean])}. Move its scaling into "
                        "the classifier, or into a keras.layers.Rescaling of its own."
                    )


def subsample(layout: Layout, x: Any) -> np.ndarray:
    """Return evenly spaced samples of `x`, as `(B, H, W, C)` in their own dtype."""
    samples = convert_to_array(x[:: max(x.shape[0] // SAMPLE_COUNT, 1)])
    if samples.ndim == 3:
        return samples[..., None]
    return np.moveaxis(samples, 1, -1) if layout.channels_first else samples


def pool_pixels(batches: Sequence[np.ndarray]) -> np.ndarray:
    """Return the finite pixels of batches of any sizes, as one image."""
    pixels = np.concatenate([batch.reshape(-1, batch.shape[-1]) for batch in batches])
    finite = np.isfinite(pixels)
    pixels = pixels if finite.all() else pixels[finite.all(axis=1)]
    return pixels[None, :, None] if len(pixels) else np.zeros((1, 1, 1, pixels.shape[1]))


def _format_range(batches: Sequence[np.ndarray]) -> str:
    pixels = pool_pixels(batches)
    return f"from {float(pixels.min()):.4g} to {float(pixels.max()):.4g}"


def _describe_non_finite(x: Any, kind: str) -> Iterator[str]:
    """Yield a message for the first non-finite sample of `x`, reading it in chunks."""
    if "float" not in str(x.dtype):
        return
    for start in range(0, x.shape[0], SAMPLE_COUNT):
        finite = np.isfinite(convert_to_array(x[start : start + SAMPLE_COUNT]))
        if not finite.all():
            index = start + np.argmin(finite.reshape(len(finite), -1).all(axis=1))
            yield (
                f"Some {kind} pixels are NaN or infinite, the first in sample {index} of "
                f"{x.shape[0]}. Drop such images, or fill them in with np.nan_to_num."
            )
            return


def _apply_stages(stages: Sequence[Stage], images: np.ndarray) -> np.ndarray:
    for stage in stages:
        if stage.behavior.modifies_inputs or stage.behavior.output_size:
            tensor = stage.at_inference(ops.convert_to_tensor(images.astype("float32")))
            images = ops.convert_to_numpy(tensor)
    return images


def _get_value_ranges(stage: Stage) -> Iterator[tuple[keras.Layer, ValueRange]]:
    """Yield each layer in `stage` whose result depends on the range of pixels, with its range."""
    for inner in [] if stage.behavior.is_deterministic else flatten_layers(stage.layer):
        declared_range = getattr(inner, "value_range", None)
        if isinstance(inner, Augmentation):
            if inner.needs_value_range:
                default = stage.input_spec.value_range if inner is stage.layer else UINT8_RANGE
                yield inner, declared_range or default
        elif declared_range is not None:
            yield inner, tuple(declared_range)


def _describe_range_errors(chains: Sequence[Chain], batches: Sequence[np.ndarray]) -> Iterator[str]:
    """Yield a message for each layer whose range does not fit the pixels that reach them."""
    for chain in chains:
        scaling: list[Stage] = []
        for stage in chain.stages:
            # A block that scales may do so before or after the layers in it.
            scales = stage.behavior.modifies_inputs and not isinstance(stage.layer, Augmentation)
            candidates = [scaling, [*scaling, stage]] if scales else [scaling]
            for inner, value_range in _get_value_ranges(stage):
                errors = []
                for before in candidates:
                    pixels = pool_pixels([_apply_stages(before, batch) for batch in batches])
                    try:
                        check_pixels(pixels, value_range, type(inner).__name__)
                    except ValueError as error:
                        errors.append(str(error))
                if len(errors) == len(candidates):
                    yield errors[0]
            scaling = candidates[-1]
