"""Value ranges: their normalization, and scaling between them."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.validation import build_argument_error
from keras_selectaugment.rng import Tensor

type ValueRange = tuple[Any, Any]  # two floats, or two tuples with a float for each channel
type Fill = float | tuple[float, ...] | None  # None is mid-gray
UINT8_RANGE = (0.0, 255.0)
_MID_GRAY = 128 / 255


def _to_python(values: np.ndarray) -> Any:
    return values.item() if values.size == 1 else tuple(values.tolist())


def normalize_value_range(value_range: Any) -> ValueRange:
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
    """
    mean, std = np.asarray(mean, float).squeeze(), np.asarray(std, float).squeeze()
    if not (std > 0).all() or (mean.ndim and std.ndim and mean.shape != std.shape):
        raise build_argument_error("std", "positive, with one value or one for each mean", std)
    if before is None:
        before = (0, 1) if mean.max() <= 1 else UINT8_RANGE
    ends = map(np.asarray, normalize_value_range(before))
    return normalize_value_range([(end - mean) / std for end in ends])


def normalize_fill(fill: Any) -> Fill:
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


def get_bounds(value_range: ValueRange, images: Tensor) -> tuple[Any, Any]:
    """Return the minimum and the maximum in a form that broadcasts over channels-last `images`."""
    low, high = (match_channels("value_range", end, images.shape[-1]) for end in value_range)
    return low, high


def is_uint8(images: Tensor, value_range: ValueRange) -> bool:
    """Return whether `images` are uint8 with range (0, 255), which needs no check or scaling."""
    return keras.backend.standardize_dtype(images.dtype) == "uint8" and value_range == UINT8_RANGE


def to_float32(images: Tensor) -> Tensor:
    if keras.backend.standardize_dtype(images.dtype) == "uint8":
        images = ops.cast(images, "int32") & 255  # otherwise TensorFlow's XLA does not vectorize
    return ops.cast(images, "float32")


def to_uint8_range(images: Tensor, value_range: ValueRange, clip: bool = True) -> Tensor:
    """Scale `(B, H, W, C)` images from `value_range` to (0, 255), without rounding."""
    low, high = get_bounds(value_range, images)
    if value_range != UINT8_RANGE:
        images = ops.multiply(ops.subtract(images, low), 255 / (high - low))
    return ops.clip(images, 0.0, 255.0) if clip else images


def from_uint8_range(images: Tensor, value_range: ValueRange) -> Tensor:
    """Invert `to_uint8_range`."""
    low, high = get_bounds(value_range, images)
    if value_range == UINT8_RANGE:
        return images
    return ops.minimum(ops.add(ops.multiply(images, (high - low) / 255), low), high)
