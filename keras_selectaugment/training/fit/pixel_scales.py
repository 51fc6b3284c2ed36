"""Recognizes the standard pixel scales, for a model that was given no `value_range`."""

from typing import NamedTuple

import numpy as np

from keras_selectaugment.augment.pixel_range import UINT8_RANGE, ValueRange, standardized_range

_CAFFE_MEAN = (103.939, 116.779, 123.68)  # of ImageNet, in BGR order
_END_TOLERANCE = 2.0  # in uint8 levels: how close to black or white a pixel counts as reaching it
_OVERSHOOT = 0.25  # of the width of the range: how far resizing and noise may exceed it


class PixelScale(NamedTuple):
    """A range of pixel values, and what produces it."""

    description: str
    value_range: ValueRange


UINT8_SCALE = PixelScale("from 0 to 255", UINT8_RANGE)
_UNIT_SCALE = PixelScale("from 0 to 1", (0.0, 1.0))
_SYMMETRIC_SCALE = PixelScale('from -1 to 1 (`preprocess_input` in mode "tf")', (-1.0, 1.0))
_SHIFTED_SCALES = (
    PixelScale(
        'with ImageNet\'s mean and deviation (`preprocess_input` in mode "torch")',
        standardized_range((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ),
    PixelScale(
        'to BGR minus ImageNet\'s mean (`preprocess_input` in mode "caffe")',
        standardized_range(_CAFFE_MEAN, 1),
    ),
    PixelScale("to RGB minus ImageNet's mean", standardized_range(_CAFFE_MEAN[::-1], 1)),
    PixelScale("from -0.5 to 0.5", (-0.5, 0.5)),
    _SYMMETRIC_SCALE,
)


def recognize_scale(pixels: np.ndarray) -> PixelScale | None:
    """Return the scale of finite `(count, channels)` pixels, or None if it is not standard."""
    low, high = float(pixels.min()), float(pixels.max())
    if pixels.dtype.kind == "f" and -0.05 * high <= low < high <= 1 + _OVERSHOOT:
        return _UNIT_SCALE
    for scale in _SHIFTED_SCALES if low < 0 else ():
        if np.size(scale.value_range[0]) in (1, pixels.shape[1]) and _matches(pixels, scale):
            return scale
    if low < 0 and 0.9 < max(-low, high) < 1.1:  # resized, so perhaps without pure black or white
        return _SYMMETRIC_SCALE
    return UINT8_SCALE if -0.1 * high <= low and high <= 255 * (1 + _OVERSHOOT) else None


def suggest_value_range(pixels: np.ndarray) -> str:
    """Return a sentence with a `value_range` that fits `pixels` on no standard scale."""
    low, high = float(pixels.min()), float(pixels.max())
    if low >= 0 and high < 2**16:
        low, high = 0, 2**12 - 1 if high < 2**12 else 2**16 - 1
    return (
        f"They match no standard scale. If black is {low:.5g} and white is {high:.5g}, pass "
        f"value_range=({low:.5g}, {high:.5g})."
    )


def _matches(pixels: np.ndarray, scale: PixelScale) -> bool:
    """Return whether undoing `scale` gives integer levels, or black or white in every channel."""
    black, white = map(np.asarray, scale.value_range)
    levels = (pixels - black) * (255 / (white - black))
    margins = np.minimum(levels.min(axis=0), 255 - levels.max(axis=0))
    if margins.min() < -_END_TOLERANCE:
        return False
    is_quantized = np.abs(levels - levels.round()).max() < 0.01
    return bool(is_quantized or margins.max() < _END_TOLERANCE)
