"""Checks of a batch of pixels against a declared value range, also inside a compiled step."""

import math

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment import pixel_scales
from keras_selectaugment.augment.pixel_range import ValueRange, get_bounds, is_uint8, to_float32
from keras_selectaugment.rng import Tensor

NOT_FINITE_MESSAGE = "Some pixels are NaN or infinite."
VALUE_RANGE_HINT = (
    "Pass the `value_range` of the data, such as (0, 1) or (-1, 1). For pixels standardized as "
    "(x - mean) / std, pass value_range=ksa.augment.standardized_range(mean, std)."
)


def _compare_with_range(images: Tensor, value_range: ValueRange) -> tuple[Tensor, ...]:
    """Return whether channels-last `images` are finite, in range, spread over it, and dark.

    Dark images are floats that are not constant, and for which `is_near_minimum` holds.
    """
    low, high = get_bounds(value_range, images)
    # XLA vectorizes the first of the two reductions. Only the sum is guaranteed to propagate NaN.
    rows = ops.reshape(to_float32(images), (-1, math.prod(ops.shape(images)[-2:])))
    column_count, low, span = np.size(low), *map(ops.convert_to_tensor, (low, high - low))
    minimum, maximum, total = (
        reduce((ops.reshape(reduce(rows, axis=0), (-1, column_count)) - low) / span)
        for reduce in (ops.min, ops.max, ops.sum)
    )
    is_finite, is_float = ops.isfinite(total), keras.backend.is_float_dtype(images.dtype)
    is_in_range = is_finite & pixel_scales.is_within(minimum, maximum, (0, 1))
    is_near_minimum = pixel_scales.is_near_minimum(minimum, maximum) & is_float
    is_dark = is_near_minimum & (maximum - minimum > 1e-6 * ops.abs(maximum))
    return is_finite, is_in_range, is_in_range & ops.logical_not(is_near_minimum), is_dark


def fits_value_range(x: np.ndarray, value_range: ValueRange) -> bool:
    """Return whether `x`, finite channels-last pixels of many images, has this value range."""
    if is_uint8(x, value_range):
        return True
    # (0, 1) data is inside (-1, 1). Only many images reveal that: one bright image, which a
    # standalone layer may receive, has the same statistics.
    if np.max(value_range[0]) < 0 and pixel_scales.starts_at_zero(x.min(), x.max()):
        return False
    _, is_in_range, _, is_dark = _compare_with_range(ops.convert_to_tensor(x), value_range)
    return bool(is_in_range and not is_dark)


def check_pixels(x: np.ndarray, value_range: ValueRange, consumer: str) -> None:
    """Raise a ValueError unless `fits_value_range` holds for the range that `consumer` expects."""
    if not fits_value_range(x, value_range):
        raise ValueError(
            f"The pixels range from {float(x.min()):g} to {float(x.max()):g}, and {consumer} "
            f"expects value_range={value_range}. {VALUE_RANGE_HINT} SelectAugment and some Keras "
            "layers take that argument."
        )


class RangeCheckState(keras.random.SeedGenerator):
    """Two flags in `state`: whether the layer has received a valid batch, and a dark batch.

    One batch cannot tell a dark image from data on another scale, so a standalone layer rejects
    dark batches only until it has received a batch that spans its value range.

    It generates no seeds. The base class is Keras's only kind of state that compiled steps update
    on every backend and that is not a weight, so it is not saved and not counted as a parameter.
    """

    def __init__(self) -> None:
        super().__init__(seed=0, name="range_check_state")

    def record(self, flags: Tensor) -> None:
        """Set the flags that are True in `flags`. A flag is never cleared."""
        self.state.assign(self.state.value | ops.cast(flags, self.state.dtype))


def check_batch(
    images: Tensor, value_range: ValueRange, state: Tensor, allow_dark_batch: bool
) -> dict[str, Tensor]:
    """Return whether a batch passes each check, and its flags for `RangeCheckState.record`.

    `state` is `RangeCheckState.state` before this batch. `allow_dark_batch` accepts the first one.
    """
    is_finite, is_in_range, is_valid, is_dark = _compare_with_range(images, value_range)
    had_valid_batch, had_dark_batch = ops.unstack(ops.cast(state, "bool"), 2)
    is_rejected = is_dark & ops.logical_not(had_valid_batch)
    if allow_dark_batch:
        is_rejected = is_rejected & had_dark_batch
    fits = (is_in_range & ops.logical_not(is_rejected)) | ops.logical_not(is_finite)
    return {"finite": is_finite, "range": fits, "range_flags": ops.stack([is_valid, is_dark])}
