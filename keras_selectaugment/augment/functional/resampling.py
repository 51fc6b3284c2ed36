"""Resizing a box of each image, with antialiasing, as pure functions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from keras_selectaugment.augment.functional.geometry import gather_pixels
from keras_selectaugment.augment.pixel_range import to_float32
from keras_selectaugment.backend import kernels
from keras_selectaugment.backend.gradients import dispatch_by_device
from keras_selectaugment.backend.kernels import take, take_per_sample
from keras_selectaugment.rng import Tensor

FILTER_RADII = {"nearest": 0.5, "bilinear": 1, "bicubic": 2}  # in pixels, when not downscaling


class _Taps(NamedTuple):
    """The input pixels of each output pixel along one axis. Both are `(B, output size, taps)`."""

    indices: Tensor
    weights: Tensor


def _evaluate_filter(distance: Tensor, interpolation: str) -> Tensor:
    d = ops.abs(distance)
    if interpolation == "bilinear":
        return ops.maximum(1 - d, 0.0)
    outer_lobe = ops.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0.0)
    return ops.where(d < 1, (1.5 * d - 2.5) * d * d + 1, outer_lobe)


def _compute_centers(size: Tensor, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input coordinates `(B, size, 1)` of the output pixels, and their spacing."""
    spacing = (stop - start) / ops.cast(size, "float32")
    return start + (ops.cast(ops.arange(size), "float32")[:, None] + 0.5) * spacing, spacing


def _compute_taps(
    side: Tensor, size: Tensor, start: Tensor, stop: Tensor, interpolation: str, is_static: bool
) -> _Taps:
    """Return the taps that resample from `start` to `stop` of `side` pixels to `size` pixels.

    Unless `side` and `size` are static, every input pixel is a tap.
    """
    centers, spacing = _compute_centers(size, start, stop)
    filter_scale = ops.maximum(ops.abs(spacing), 1.0)  # a wider filter prevents aliasing
    if not is_static:
        pixels = ops.cast(ops.arange(side), "float32")
    elif interpolation == "nearest":
        pixels = ops.floor(centers)
    else:
        tap_count = math.ceil(2 * FILTER_RADII[interpolation] * max(side / size, 1))
        first_pixel = ops.floor(centers - FILTER_RADII[interpolation] * filter_scale + 0.5)
        pixels = first_pixel + ops.arange(tap_count, dtype="float32")
    if interpolation == "nearest":
        weights = ops.cast(ops.equal(pixels, ops.floor(centers)), "float32")
    else:
        is_in_box = (pixels + 1 > ops.minimum(start, stop)) & (pixels < ops.maximum(start, stop))
        weights = _evaluate_filter((pixels + 0.5 - centers) / filter_scale, interpolation)
        weights = ops.where(is_in_box, weights, 0.0)
    pixels = ops.clip(pixels, 0.0, ops.cast(side, "float32") - 1)
    return _Taps(ops.cast(pixels, "int32"), weights / ops.sum(weights, axis=2, keepdims=True))


def _repeat_for_channels(taps: _Taps, channel_count: int) -> tuple[Tensor, Tensor]:
    """Return horizontal taps for the values of a flattened row, as `(B, taps, size * C)`."""
    pixels, weights = (ops.repeat(ops.swapaxes(x, 1, 2), channel_count, axis=2) for x in taps)
    channels = ops.arange(pixels.shape[2], dtype="int32") % channel_count
    return pixels * channel_count + channels, weights


def _resample_vertically(rows: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Resample `(B, H, W * C)` along its height."""
    rows = to_float32(rows)
    return sum(take_per_sample(rows, y[..., k]) * weights[..., k, None] for k in range(y.shape[2]))


def _resample_horizontally(rows: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """Resample `(B, H, W * C)` along its width, with taps from `_repeat_for_channels`."""
    batch_size, height, row_length = ops.shape(rows)
    offsets = ops.arange(height, dtype="int32")[:, None] * row_length
    values = ops.reshape(rows, (batch_size, height * row_length))
    return sum(
        take_per_sample(values, offsets + x[:, None, k]) * weights[:, None, k]
        for k in range(x.shape[1])
    )


def _resample_in_loop(images: Tensor, y_taps: _Taps, x_taps: _Taps) -> Tensor:
    batch_size, height, width, channel_count = ops.shape(images)
    size = y_taps.indices.shape[1], x_taps.indices.shape[1]
    rows = ops.reshape(images, (-1, height, width * channel_count))
    row_taps = _repeat_for_channels(x_taps, channel_count)

    def resize_sample(index: Tensor, result: Tensor) -> Tensor:
        image, y, y_weights, *taps = (take(v, index[None]) for v in (rows, *y_taps, *row_taps))
        image = _resample_vertically(image, y, y_weights)
        image = _resample_horizontally(*kernels.prevent_fusion(image, *taps))
        return kernels.set_sample(result, index, image)

    result = ops.zeros((batch_size, size[0], size[1] * channel_count), "float32")
    result = kernels.for_each(ops.ones((batch_size,), "bool"), resize_sample, result)
    return ops.reshape(result, (-1, *size, channel_count))


def _resample_batch(images: Tensor, y_taps: _Taps, x_taps: _Taps) -> Tensor:
    """Resample the height, transpose, and repeat: accelerators gather whole rows much faster."""
    for taps in (y_taps, x_taps):
        _, height, width, channel_count = images.shape
        rows = _resample_vertically(ops.reshape(images, (-1, height, width * channel_count)), *taps)
        images = ops.swapaxes(ops.reshape(rows, (-1, rows.shape[1], width, channel_count)), 1, 2)
    return images


def resize(
    images: Tensor, box: Tensor, size: Sequence[Tensor], interpolation: str, may_loop: bool = False
) -> Tensor:
    """Resize the `(B, 4)` box of each image to `size`, as Pillow does. Swapped edges flip it.

    With `may_loop=True`, a CPU processes one sample at a time, which is seven times faster under
    XLA. Inference does not, since exported graphs run without XLA.
    """
    _, height, width, _ = ops.shape(images)
    top, left, bottom, right = ops.unstack(ops.reshape(box, (-1, 4, 1, 1)), 4, axis=1)
    is_static = all(isinstance(side, int) for side in (height, width, *size))
    y_taps = _compute_taps(height, size[0], top, bottom, interpolation, is_static)
    x_taps = _compute_taps(width, size[1], left, right, interpolation, is_static)
    if not is_static:
        images = ops.einsum("boh,bhwc->bowc", y_taps.weights, to_float32(images))
        return ops.einsum("bow,bhwc->bhoc", x_taps.weights, images)
    if may_loop:
        return dispatch_by_device(_resample_in_loop, _resample_batch, images, y_taps, x_taps)
    return _resample_batch(images, y_taps, x_taps)


def resize_masks(masks: Tensor, box: Tensor, size: Sequence[Tensor]) -> Tensor:
    """Resize as `resize` does, by nearest neighbor and without changing the dtype."""
    top, left, bottom, right = ops.unstack(ops.reshape(box, (-1, 4, 1, 1)), 4, axis=1)
    y = ops.cast(_compute_centers(size[0], top, bottom)[0], "int32")
    x = ops.cast(_compute_centers(size[1], left, right)[0], "int32")
    return gather_pixels(masks, y[:, :, None], x[:, None], None)
