"""The scale of pixel values: which one some pixels have, and whether that is a declared one.

Every threshold of these decisions is here. Layers, `fit` and the data readers all use them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_selectaugment.augment.pixel_range import UINT8_RANGE, ValueRange, standardized_range

# Fractions of the width of a value range.
OVERSHOOT = 0.25  # how far resizing and noise may exceed each end
_UINT8_OVERSHOOT = 0.1  # the same for floats from 0 to 255, which must not be taken for 9 bits
_MIN_FILL = 0.25  # what the images of a data set span at least
_BLACK_TOLERANCE = 0.05  # how far from 0 a pixel of a scale that starts at 0 counts as black
_END_TOLERANCE = 2 / 255  # how close to black or white a pixel counts as reaching it
_SYMMETRIC_TOLERANCE = 0.1  # how close to -1 or 1 the extreme of resized pixels is

# Pixel values.
MAX_STANDARDIZED_LEVEL = 16  # standardized pixels stay below this; real uint8 images exceed it
_SCALE_BOUNDARIES = (8, 400)  # the bulk of unit-range or standardized pixels, and of uint8 pixels

# Ratios of the peaks of two samples.
_MAX_LIGHTING_RATIO = 10  # up to this, lighting explains the difference
_MIN_SCALING_RATIO = 100  # above this, only scaling does

_OUTLIER_DISTANCE = 7  # from the bulk of the values, in widths of that bulk
_SAMPLED_VALUE_COUNT = 100_000
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of RGB from 0 to 1
_CAFFE_MEAN = (103.939, 116.779, 123.68)  # of ImageNet, in BGR order


class PixelScale(NamedTuple):
    description: str
    value_range: ValueRange


UINT8_SCALE = PixelScale("from 0 to 255", UINT8_RANGE)
_UNIT_SCALE = PixelScale("from 0 to 1", (0.0, 1.0))
_SYMMETRIC_SCALE = PixelScale('from -1 to 1 (`preprocess_input` in mode "tf")', (-1.0, 1.0))
_SHIFTED_SCALES = (
    PixelScale(
        'with ImageNet\'s mean and deviation (`preprocess_input` in mode "torch")',
        standardized_range(IMAGENET_MEAN, IMAGENET_STD),
    ),
    PixelScale(
        'to BGR minus ImageNet\'s mean (`preprocess_input` in mode "caffe")',
        standardized_range(_CAFFE_MEAN, 1),
    ),
    PixelScale("to RGB minus ImageNet's mean", standardized_range(_CAFFE_MEAN[::-1], 1)),
    PixelScale("from -0.5 to 0.5", (-0.5, 0.5)),
    _SYMMETRIC_SCALE,
)
# The ranges in which files and arrays store pixels, with the overshoot of each.
_FLOAT_RANGES = {(0.0, 1.0): OVERSHOOT, (-1.0, 1.0): OVERSHOOT, UINT8_RANGE: _UINT8_OVERSHOOT}
_HIGH_DEPTH_RANGES = {(0.0, 2.0**bits - 1): 0.0 for bits in range(9, 17)}


def is_within(low: Any, high: Any, value_range: ValueRange, overshoot: float = OVERSHOOT) -> Any:
    """Return whether `low` and `high`, which are numbers or tensors, are in a scalar range."""
    start, stop = value_range
    return (low >= start - overshoot * (stop - start)) & (high <= stop + overshoot * (stop - start))


def is_near_minimum(low: Any, high: Any) -> Any:
    """Return whether extremes, as fractions of a range, are those of data on a smaller scale.

    In (0, 255) that is true of (0, 1) data and of standardized data, but also of a very dark image.
    """
    is_standardized = (low < -OVERSHOOT / 255) & (high < MAX_STANDARDIZED_LEVEL / 255)
    return (high < (1 + OVERSHOOT) / 255) | is_standardized


def starts_at_zero(low: float, high: float) -> bool:
    """Return whether pixels with these extremes are non-negative and include black."""
    return 0 <= low < _BLACK_TOLERANCE * high


def recognize_scale(pixels: np.ndarray) -> PixelScale | None:
    """Return the scale of finite `(count, channels)` pixels, or None if it is not standard."""
    low, high = float(pixels.min()), float(pixels.max())
    if pixels.dtype.kind == "f" and -_BLACK_TOLERANCE * high <= low < high <= 1 + OVERSHOOT:
        return _UNIT_SCALE
    for scale in _SHIFTED_SCALES if low < 0 else ():
        if np.size(scale.value_range[0]) in (1, pixels.shape[1]) and _matches(pixels, scale):
            return scale
    if low < 0 and abs(max(-low, high) - 1) < _SYMMETRIC_TOLERANCE:
        return _SYMMETRIC_SCALE
    is_uint8 = -_UINT8_OVERSHOOT * high <= low and is_within(0, high, UINT8_RANGE)
    return UINT8_SCALE if is_uint8 else None


def _matches(pixels: np.ndarray, scale: PixelScale) -> bool:
    """Return whether undoing `scale` gives integer levels, or black or white in every channel."""
    black, white = map(np.asarray, scale.value_range)
    levels = (pixels - black) * (255 / (white - black))
    margins = np.minimum(levels.min(axis=0), 255 - levels.max(axis=0)) / 255
    is_quantized = np.abs(levels - levels.round()).max() < 0.01
    return margins.min() >= -_END_TOLERANCE and (is_quantized or margins.max() < _END_TOLERANCE)


def suggest_value_range(pixels: np.ndarray) -> str:
    """Return a sentence with a `value_range` that fits `pixels` on no standard scale."""
    low, high = float(pixels.min()), float(pixels.max())
    if low >= 0 and high < 2**16:
        low, high = 0, 2**12 - 1 if high < 2**12 else 2**16 - 1
    return (
        f"They match no standard scale. If black is {low:.5g} and white is {high:.5g}, pass "
        f"value_range=({low:.5g}, {high:.5g})."
    )


def have_different_scales(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two samples were scaled differently, and not merely lit differently."""
    dim, bright = sorted(map(_sample_values, (first, second)), key=_compute_peak)
    if not (dim.size and bright.size and np.ptp(dim) and np.ptp(bright)):
        return False
    low, high = _compute_peak(dim), _compute_peak(bright)
    crosses_boundary = any(low < boundary < high for boundary in _SCALE_BOUNDARIES)
    if high > (_MAX_LIGHTING_RATIO if crosses_boundary else _MIN_SCALING_RATIO) * low:
        is_dark_uint8 = low > 1 and high < _SCALE_BOUNDARIES[1] and (dim == np.round(dim)).all()
        return not is_dark_uint8
    is_shifted = abs(dim.mean() - bright.mean()) > 0.25 * min(dim.std(), bright.std())
    for one, other in ((dim, bright), (bright, dim)):
        is_centered = np.quantile(one, 0.1) < -0.1 * _compute_peak(one)
        if is_centered and is_shifted and starts_at_zero(other.min(), other.max()):
            return True
    is_symmetric = np.allclose([dim.min(), dim.max()], [-0.96, 0.96], rtol=0, atol=0.05)
    is_standardized = np.quantile(bright, 0.01) < -1.4 and high > 1.75
    return bool(is_symmetric and is_standardized)


def _sample_values(images: np.ndarray) -> np.ndarray:
    flat = images.reshape(-1)
    if flat.size > _SAMPLED_VALUE_COUNT:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLED_VALUE_COUNT)]
    return flat[np.isfinite(flat)].astype("float64")


def _compute_peak(values: np.ndarray) -> float:
    """Return the 99% quantile of the non-zero magnitudes, which ignores a few hot pixels."""
    return float(np.quantile(np.abs(values[values != 0]), 0.99)) if values.any() else 0.0


class Extent(NamedTuple):
    """An image's minimum, 0.1% quantile, 99.9% quantile and maximum."""

    minimum: float
    low: float
    high: float
    maximum: float


def compute_extent(values: np.ndarray) -> Extent:
    minimum, maximum = float(values.min()), float(values.max())
    if not math.isfinite(minimum + maximum):
        raise ValueError(f"its pixels run from {minimum} to {maximum}, and must be finite")
    subset = np.sort(values.ravel()[:: values.size // 2**16 | 1])
    offset = math.ceil(len(subset) / 1000) if len(subset) > 100 else 0
    return Extent(minimum, float(subset[offset]), float(subset[-1 - offset]), maximum)


def infer_value_range(extents: Sequence[Extent], is_float: bool) -> ValueRange:
    """Return the standard range that stored images fill (0 to 1, 12 bits), or their extremes."""
    minima, lows, highs, maxima = np.transpose(extents)
    low, high = float(minima.min()), float(maxima.max())
    # An outlier, such as a hot pixel or a missing-data marker, must not compress the other values.
    bulk = np.quantile(lows, 0.01, method="higher"), np.quantile(highs, 0.99, method="lower")
    if (distance := _OUTLIER_DISTANCE * (bulk[1] - min(bulk[0], 0))) > 0 and bulk[0] < bulk[1]:
        low = float(bulk[0]) if low < min(bulk[0], 0) - distance else low
        high = float(bulk[1]) if high > max(bulk[1] + distance, 255) else high
    if not is_float and is_within(low, high, UINT8_RANGE, overshoot=0):
        return _UNIT_SCALE.value_range if high <= 1 else UINT8_RANGE
    candidates = (_FLOAT_RANGES if is_float else {}) | _HIGH_DEPTH_RANGES
    for (start, stop), overshoot in candidates.items():
        fills_range = high - low >= _MIN_FILL * (stop - start) or low == high
        if fills_range and is_within(low, high, (start, stop), overshoot):
            return start, stop
    return low, high if high > low else low + 1


def resolve_image_range(values: np.ndarray, value_range: ValueRange | None) -> ValueRange:
    """Return `value_range`, or for None the dtype's. Raise if most `values` are outside it."""
    (minimum, low, high, maximum), is_float = compute_extent(values), values.dtype.kind == "f"
    start, stop = expected = value_range or (0.0, 1.0 if is_float else 65535.0)
    if not is_within(minimum, maximum, expected):  # A few outliers are clipped.
        low = high = np.median(values)
    is_too_dark = value_range is None and not is_float and maximum < _MIN_FILL * stop
    if is_too_dark or not is_within(low, high, expected):
        raise ValueError(
            f"its pixels run from {minimum:g} to {maximum:g}, on another scale than "
            f"the training images' ({f'{start:g} to {stop:g}' if value_range else '8 bits'})"
        )
    return expected
