"""Color operations as pure functions, with Pillow's arithmetic.

Images are float32 or uint8 `(B, H, W, C)` with values from 0 to 255. A parameter has shape `(B,)`.
`is_quantized` is a bool, or a bool for each sample: 8-bit images are rounded as Pillow rounds
them, and other images keep their precision. A result that is known to be integral has an integer
dtype, which saves a CPU two conversions, and any other result is float32.
"""

from collections.abc import Callable

import keras
from keras import ops

from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.functional.geometry import broadcast_per_sample, flatten_rows
from keras_selectaugment.augment.pixel_range import to_float32
from keras_selectaugment.backend import kernels
from keras_selectaugment.rng import Tensor

_MIN_HISTOGRAM_GRID_SIDE = 64  # 4,096 pixels estimate a quantile to about 2 of 256 levels


def quantize(values: Tensor, is_quantized: Tensor, offset: Tensor = 0.5) -> Tensor:
    """Return `floor(values + offset)` for quantized samples. `values` must be non-negative."""
    if is_quantized is False:
        return values
    # XLA would fuse `floor` into a reduction, which is then ten times slower.
    floor = ops.cast(values + offset, "int32")
    if is_quantized is True:
        return floor
    return ops.where(broadcast_per_sample(is_quantized), to_float32(floor), values)


def detect_quantized(images: Tensor) -> Tensor:
    """Return which samples hold only integers, to within a quarter of a 16-bit level."""
    values = ops.reshape(images, (ops.shape(images)[0], -1))
    return ops.all(ops.abs(values - ops.round(values)) < 1e-3, axis=1)


def _reduce_pixels(reduce: Callable[..., Tensor], images: Tensor) -> Tensor:
    """Reduce to `(B, 1, 1, C)`, first over the rows and then over the columns."""
    batch_size, _, width, channel_count = ops.shape(images)
    columns = reduce(flatten_rows(images)[..., 0], axis=1)
    columns = ops.reshape(columns, (batch_size, 1, width, channel_count))
    # The division keeps XLA from merging the two reductions into one that it cannot vectorize.
    return reduce(to_float32(columns) / 2, axis=2, keepdims=True) * 2


def _tile_for_rows(values: Tensor, images: Tensor) -> Tensor:
    """Repeat `(B, 1, 1, C)` values so that they broadcast over `flatten_rows(images)`."""
    batch_size, _, width, channel_count = ops.shape(images)
    tiled = flatten_rows(ops.broadcast_to(values, (batch_size, 1, width, channel_count)))
    return geometry.precompute_for_single_image(tiled, images)


def _unflatten_rows(rows: Tensor, images: Tensor) -> Tensor:
    """Give `rows` the shape and dtype of `images`. Fused, that would shorten XLA's inner loop."""
    rows = geometry.precompute_for_single_image(ops.cast(rows, images.dtype), images)
    return ops.reshape(rows, ops.shape(images))


def blend(start: Tensor, end: Tensor, factor: Tensor, is_quantized: Tensor = True) -> Tensor:
    """Interpolate from `start` at factor 0 to `end` at factor 1, or extrapolate."""
    start = to_float32(start)
    change = broadcast_per_sample(factor) * (to_float32(end) - start)
    # The `where` changes no result. It prevents a fused multiply-add, which rounds differently.
    result = start + ops.where(change < -255, -255.0, change)
    if is_quantized is True:  # a CPU clips integers much faster, because they cannot be NaN
        return ops.clip(ops.cast(result, "int32"), 0, 255)
    return quantize(ops.clip(result, 0.0, 255.0), is_quantized, 0.0)


def compute_luma(images: Tensor, is_quantized: Tensor) -> Tensor:
    """Convert RGB images to grayscale. Images with another channel count are unchanged."""
    images = to_float32(images)
    if images.shape[-1] != 3:
        return images
    red, green, blue = ops.split(images, 3, axis=-1)
    return quantize((red * 19595 + green * 38470 + blue * 7471) / 65536, is_quantized)


def compute_mean_luma(images: Tensor, is_quantized: Tensor) -> Tensor:
    """Return the mean luma of each image, as `(B, 1, 1, 1)`."""
    height, width = geometry.get_image_size(images)
    if is_quantized is False:  # without rounding the two commute, and this is ten times faster
        totals = compute_luma(_reduce_pixels(ops.sum, to_float32(images)), is_quantized)
    else:
        totals = _reduce_pixels(ops.sum, compute_luma(images, is_quantized))
    return quantize(ops.mean(totals, axis=3, keepdims=True) / (height * width), is_quantized)


def smooth(images: Tensor, is_quantized: Tensor) -> Tensor:
    """Apply Pillow's 3 x 3 smoothing filter. The outermost pixels are unchanged."""
    batch_size, height, width, stride = ops.shape(images)
    row_length = width * stride
    values = ops.reshape(images, (batch_size, height * row_length))
    # Only the outermost pixels read the padding. A CPU concatenates much faster than it pads.
    padding = ops.zeros((batch_size, row_length + stride), values.dtype)
    padded = ops.concatenate([padding, values, padding], 1)
    padded = geometry.precompute_for_single_image(padded, images)
    if not keras.backend.is_float_dtype(images.dtype):
        padded = ops.cast(padded, "int32")
    columns = padded[:, : -2 * row_length] + padded[:, row_length:-row_length]
    columns = columns + padded[:, 2 * row_length :]
    total = columns[:, : -2 * stride] + columns[:, stride:-stride] + columns[:, 2 * stride :]
    rows = flatten_rows(to_float32(images))
    y, x = geometry.build_pixel_grid(rows)
    is_inner = (y > 0) & (y < height - 1) & (x >= stride) & (x < row_length - stride)
    total = to_float32(ops.reshape(total, ops.shape(rows)))
    smoothed = quantize((total + 4 * rows) / 13, is_quantized)
    return ops.reshape(ops.where(is_inner, to_float32(smoothed), rows), ops.shape(images))


# For each of Pillow's enhancements, the function that returns its result at factor 0.
DEGENERATE_IMAGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "color": compute_luma,
    "contrast": compute_mean_luma,
    "brightness": lambda images, is_quantized: ops.zeros(()),
    "sharpness": smooth,
}


def enhance(name: str, images: Tensor, factor: Tensor, is_quantized: Tensor = True) -> Tensor:
    """Scale the difference from the image of `DEGENERATE_IMAGES[name]`."""
    degenerate = DEGENERATE_IMAGES[name](images, is_quantized)
    if name != "sharpness":
        return blend(degenerate, images, factor, is_quantized)
    rows = blend(flatten_rows(degenerate), flatten_rows(images), factor, is_quantized)
    return _unflatten_rows(rows, images)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    """Keep the highest `bits` of the 8 bits of each value."""
    bit_mask = ops.left_shift(-1, 8 - ops.cast(broadcast_per_sample(bits), "int32"))
    return _to_levels(images) & bit_mask


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    """Invert the values at or above `threshold`."""
    return ops.where(to_float32(images) < broadcast_per_sample(threshold), images, 255 - images)


def auto_contrast(images: Tensor, is_quantized: Tensor = True) -> Tensor:
    """Stretch each channel to the range from 0 to 255. A constant channel is unchanged."""
    minimum = _reduce_pixels(ops.min, images)
    span = _reduce_pixels(ops.max, images) - minimum
    is_nonconstant = span > 1e-3
    scale = ops.where(is_nonconstant, 255 / ops.maximum(span, 1e-3), 1.0)
    offset = _tile_for_rows(ops.where(is_nonconstant, minimum, 0.0), images)
    stretched = (flatten_rows(to_float32(images)) - offset) * _tile_for_rows(scale, images)
    # The offset absorbs rounding error in an integer quotient. Others are at least 1/255 from one.
    stretched = quantize(stretched, is_quantized, 1 / 512)
    return _unflatten_rows(ops.minimum(stretched, 255), images)


def _to_levels(images: Tensor) -> Tensor:
    return ops.cast(images + 0.5 if keras.backend.is_float_dtype(images.dtype) else images, "int32")


def _to_table_indices(images: Tensor) -> Tensor:
    """Return each value's index in its sample's flattened `(C, 256)` table."""
    return _to_levels(images) + ops.arange(images.shape[-1], dtype="int32") * 256


def _count_darker_pixels(images: Tensor) -> Tensor:
    """Return int32 `(B, C, 256)`: the number of pixels of each channel below each level."""
    batch_size, height, width, channel_count = ops.shape(images)
    if kernels.TORCH or kernels.is_on_single_cpu():  # PyTorch would not fuse the reduction below
        offsets = ops.arange(batch_size, dtype="int32") * (channel_count * 256)
        bins = ops.reshape(_to_table_indices(images) + broadcast_per_sample(offsets), (-1,))
        bin_count = batch_size * channel_count * 256
        counts = ops.segment_sum(ops.ones_like(bins), bins, num_segments=bin_count)
        counts = ops.reshape(counts, (batch_size, channel_count, 256))
        return ops.cumsum(counts, axis=2) - counts
    # One fused reduction. A scatter is serialized on a TPU, and contends for its bins on a GPU.
    levels = ops.reshape(_to_levels(images), (batch_size, height * width, channel_count, 1))
    return ops.sum(ops.cast(levels < ops.arange(256, dtype="int32"), "int32"), axis=1)


def equalize(images: Tensor, is_exact: bool = True) -> Tensor:
    """Equalize each channel's histogram of 256 levels. One with too few values is only rounded.

    With `is_exact=False`, the histogram of a large image is estimated from a grid of its pixels.
    """
    strides = (max((side or 0) // _MIN_HISTOGRAM_GRID_SIDE, 1) for side in images.shape[1:3])
    y_stride, x_stride = (1, 1) if is_exact else strides
    counted_pixels = images[:, ::y_stride, ::x_stride]
    batch_size, height, width, channel_count = ops.shape(counted_pixels)
    darker_counts = _count_darker_pixels(counted_pixels)
    step = ops.where(darker_counts < height * width, darker_counts, 0)
    step = ops.max(step, axis=2, keepdims=True) // 255
    table = ops.minimum((darker_counts + step // 2) // ops.maximum(step, 1), 255)
    table = ops.where(step > 0, table, ops.arange(256, dtype="int32"))
    table = ops.reshape(ops.cast(table, images.dtype), (batch_size, channel_count * 256))
    (table,) = kernels.prevent_fusion(table, on_any_device=True)  # or each pixel would divide
    return kernels.take_per_sample(table, _to_table_indices(images))
