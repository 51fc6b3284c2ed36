"""Value ranges: their normalization, scaling between them, and checks of pixels against them."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.layouts import infer_axes
from keras_selectaugment.augment.validation import build_argument_error
from keras_selectaugment.rng import Tensor

type ValueRange = tuple[Any, Any]  # two floats, or two tuples with a float for each channel
type Fill = float | tuple[float, ...] | None  # None is mid-gray
UINT8_RANGE = (0.0, 255.0)
_MID_GRAY = 128 / 255
NOT_FINITE_MESSAGE = "Some pixels are NaN or infinite."
VALUE_RANGE_HINT = (
    "Pass the `value_range` of the data, such as (0, 1) or (-1, 1). For pixels standardized as "
    "(x - mean) / std, pass value_range=ksa.augment.standardized_range(mean, std)."
)


def _to_python(values: np.ndarray) -> Any:
    return values.item() if values.size == 1 else tuple(values.tolist())


def normalize_value_range(value_range: Any) -> ValueRange:
    """Return `value_range` as two floats or two tuples of floats, or raise a ValueError."""
    expected = "(min, max), such as (0, 255) or (0, 1), or two sequences with a value per channel"
    try:
        low, high = np.broadcast_arrays(*(np.asarray(end, float).squeeze() for end in value_range))
    except (TypeError, ValueError):
        raise build_argument_error("value_range", expected, value_range) from None
    if low.ndim > 1 or not low.size or not (np.isfinite([low, high]).all() and (low < high).all()):
        raise build_argument_error("value_range", expected, value_range)
    return _to_python(low), _to_python(high)


def standardized_range(mean: Any, std: Any, before: Any = None) -> ValueRange:
    """Compute the `value_range` of pixels that were standardized as `(x - mean) / std`.

    Args:
        mean: A number, or one for each channel, in the channel order of the images.
        std: The standard deviation, in the same form.
        before: The value range of `x`. Defaults to `(0, 1)` if no mean exceeds 1, and to
            `(0, 255)` otherwise.

    Returns:
        `(min, max)`: two floats, or two tuples with a float for each channel.

    Example:

    >>> standardized_range(0.5, 0.25)
    (-2.0, 2.0)
    """
    mean, std = np.asarray(mean, float).squeeze(), np.asarray(std, float).squeeze()
    if not (std > 0).all() or (mean.ndim and std.ndim and mean.shape != std.shape):
        raise build_argument_error("std", "positive, with one value or one for each mean", std)
    if before is None:
        before = (0, 1) if mean.max() <= 1 else UINT8_RANGE
    return normalize_value_range(
        [(np.asarray(end) - mean) / std for end in normalize_value_range(before)]
    )


def normalize_fill(fill: Any) -> Fill:
    """Return `fill` as None, a float or a tuple of floats, or raise a ValueError."""
    if fill is None:
        return None
    values = np.asarray(fill)
    if values.dtype.kind in "iuf" and values.ndim <= 1 and values.size and np.isfinite(fill).all():
        return _to_python(values.astype(float))
    raise build_argument_error("fill", "a pixel value, or one for each channel", fill)


def match_channels(name: str, values: Any, channel_count: int) -> Any:
    """Return the argument `name` as a float, or as a float32 array of `channel_count` values."""
    if np.ndim(values) == 0:
        return float(values)
    if len(values) != channel_count:
        raise ValueError(
            f"`{name}` has values for {len(values)} channels, but the images have {channel_count}."
        )
    return np.asarray(values, "float32")


def resolve_fill(fill: Fill, value_range: ValueRange, images: Tensor) -> Any:
    """Return `fill`, or mid-gray for None, in a form that broadcasts over `(B, H, W, C)`."""
    if fill is not None:
        return match_channels("fill", fill, images.shape[-1])
    low, high = map(np.asarray, value_range)
    return match_channels("value_range", low + (high - low) * _MID_GRAY, images.shape[-1])


def _get_bounds(value_range: ValueRange, images: Tensor) -> tuple[Any, Any]:
    low, high = (match_channels("value_range", end, images.shape[-1]) for end in value_range)
    return low, high


def is_uint8(images: Tensor, value_range: ValueRange) -> bool:
    """Return whether `images` are uint8 with range (0, 255), which needs no check or scaling."""
    return keras.backend.standardize_dtype(images.dtype) == "uint8" and value_range == UINT8_RANGE


def to_float32(images: Tensor) -> Tensor:
    """Cast `images` to float32."""
    if keras.backend.standardize_dtype(images.dtype) == "uint8":
        images = ops.cast(images, "int32") & 255  # otherwise TensorFlow's XLA does not vectorize
    return ops.cast(images, "float32")


def to_uint8_range(images: Tensor, value_range: ValueRange, clip: bool = True) -> Tensor:
    """Scale `(B, H, W, C)` images from `value_range` to (0, 255), without rounding."""
    low, high = _get_bounds(value_range, images)
    if value_range != UINT8_RANGE:
        images = ops.multiply(ops.subtract(images, low), 255 / (high - low))
    return ops.clip(images, 0.0, 255.0) if clip else images


def from_uint8_range(images: Tensor, value_range: ValueRange) -> Tensor:
    """Invert `to_uint8_range`."""
    low, high = _get_bounds(value_range, images)
    if value_range == UINT8_RANGE:
        return images
    return ops.minimum(ops.add(ops.multiply(images, (high - low) / 255), low), high)


class RangeCheck(NamedTuple):
    """Bool scalars that compare a batch with a value range."""

    is_finite: Tensor
    # The tolerance is a quarter of the range at each end, for overshoot from resizing and noise.
    is_in_range: Tensor
    # The pixels are floats near the minimum of the range. In (0, 255) that is true of (0, 1) data
    # and of standardized data, but also of a very dark image.
    is_near_minimum: Tensor
    is_nonconstant: Tensor


def check_value_range(images: Tensor, value_range: ValueRange) -> RangeCheck:
    """Compare channels-last `images` with `value_range`."""
    low, high = _get_bounds(value_range, images)
    # XLA vectorizes the first of the two reductions. Only the sum is guaranteed to propagate NaN.
    rows = ops.reshape(to_float32(images), (-1, math.prod(ops.shape(images)[-2:])))
    column_count, low, span = np.size(low), *map(ops.convert_to_tensor, (low, high - low))
    minimum, maximum, total = (
        reduce((ops.reshape(reduce(rows, axis=0), (-1, column_count)) - low) / span)
        for reduce in (ops.min, ops.max, ops.sum)
    )
    is_finite = ops.isfinite(total)
    is_near_minimum = (maximum < 1.25 / 255) | ((minimum < -0.25 / 255) & (maximum < 16 / 255))
    return RangeCheck(
        is_finite=is_finite,
        is_in_range=is_finite & (minimum >= -0.25) & (maximum <= 1.25),
        is_near_minimum=is_near_minimum & keras.backend.is_float_dtype(images.dtype),
        is_nonconstant=maximum - minimum > 1e-6 * ops.abs(maximum),
    )


def fits_value_range(images: Tensor, value_range: ValueRange) -> Tensor:
    """Return a bool scalar: whether `images`, a subset of a data set, have this value range."""
    check = check_value_range(images, value_range)
    return check.is_in_range & ops.logical_not(check.is_near_minimum & check.is_nonconstant)


def check_pixels(x: np.ndarray, value_range: ValueRange, consumer: str) -> None:
    """Raise a ValueError unless `x` is finite and has the `value_range` that `consumer` expects."""
    x, channel_count = np.asarray(x), np.size(value_range[0])
    if x.ndim == 4 and x.shape[1] == channel_count and infer_axes(x.shape, None) == "BCHW":
        x = np.moveaxis(x, 1, -1)
    errors, finite_mask = [], np.isfinite(x)
    if not finite_mask.all():
        index = np.flatnonzero(~finite_mask.reshape(len(x), -1).all(axis=1))[0]
        errors.append(f"{NOT_FINITE_MESSAGE} The first is in image {index} of those checked.")
        pixels = x.reshape(-1, 1, channel_count)
        x = pixels[np.isfinite(pixels).all(axis=(1, 2))]
    if x.size and not is_uint8(x, value_range):
        minimum, maximum = float(x.min()), float(x.max())
        # (0, 1) data is inside (-1, 1). Only many images reveal that: one bright image, which a
        # standalone layer may receive, has the same statistics.
        is_upper_half = np.max(value_range[0]) < 0 <= minimum < 0.05 * maximum
        if is_upper_half or not bool(fits_value_range(ops.convert_to_tensor(x), value_range)):
            errors.append(
                f"The pixels range from {minimum:g} to {maximum:g}, and {consumer} expects "
                f"value_range={value_range}. {VALUE_RANGE_HINT} SelectAugment and some Keras "
                "layers take that argument."
            )
    if errors:
        raise ValueError(" ".join(errors))
