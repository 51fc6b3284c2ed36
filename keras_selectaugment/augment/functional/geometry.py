"""Pure functions that move, resample or replace pixels, for any value range.

Images are `(B, H, W, C)`. A parameter has shape `(B,)` unless its docstring states another. A
`fill` is a number, or one for each channel; None reflects the image at its borders instead.
A box is `(B, 4)`: its top, left, bottom and right in pixels.
"""

import math
from collections.abc import Sequence

from keras import ops

from keras_selectaugment.augment.pixel_range import to_float32
from keras_selectaugment.backend import kernels
from keras_selectaugment.backend.gradients import dispatch_by_device
from keras_selectaugment.backend.kernels import prevent_fusion, take, take_per_sample
from keras_selectaugment.rng import Tensor, sample_uniform_pair

# Coordinates are in 16.16 fixed point, so that every device rounds ties identically.
_FRACTION_BITS = 16
_FIXED_POINT_ONE = 1 << _FRACTION_BITS
_BOX_ATTEMPTS = 10  # as in torchvision
FILTER_RADII = {"nearest": 0.5, "bilinear": 1, "bicubic": 2}  # in pixels, when not downscaling
# The indices and the weights of the input pixels along one axis, each `(B, output size, taps)`.
type _Taps = tuple[Tensor, Tensor]


def broadcast_per_sample(values: Tensor) -> Tensor:
    """Reshape `(B,)` values so that they broadcast over images."""
    return ops.reshape(values, (-1, 1, 1, 1))


def build_pixel_grid(images: Tensor, size: tuple | None = None) -> tuple[Tensor, Tensor]:
    """Return int32 row and column indices that broadcast over `images`, or images of `size`."""
    height, width = size or ops.shape(images)[1:3]
    y, x = ops.arange(height, dtype="int32"), ops.arange(width, dtype="int32")
    return ops.reshape(y, (1, -1, 1, 1)), ops.reshape(x, (1, 1, -1, 1))


def get_image_size(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the height and the width as float32 scalars."""
    _, height, width, _ = ops.shape(images)
    return ops.cast(height, "float32"), ops.cast(width, "float32")


def flatten_rows(images: Tensor) -> Tensor:
    """Reshape to `(B, H, W * C, 1)`. XLA vectorizes a long axis much better than 3 channels."""
    batch_size, height, width, channel_count = ops.shape(images)
    return ops.reshape(images, (batch_size, height, width * channel_count, 1))


def precompute_for_single_image(values: Tensor, images: Tensor) -> Tensor:
    """Keep XLA from fusing `values` into their consumer if `images` is a batch of one.

    In the CPU's loop over images that is up to twice as fast, because they stay in the cache.
    """
    return prevent_fusion(values)[0] if images.shape[0] == 1 else values


def _reflect_indices(indices: Tensor, size: Tensor) -> Tensor:
    """Reflect int32 indices into `[0, size)`. Those more than `size` outside read the border."""
    indices = ops.maximum(indices, -1 - indices)
    return ops.maximum(ops.minimum(indices, 2 * size - 1 - indices), 0)


def _to_pixel_indices(images: Tensor, y: Tensor, x: Tensor, reflects: bool) -> Tensor:
    """Return indices into a flattened image. Outside it they are reflected, or else -1."""
    _, height, width, _ = ops.shape(images)
    if reflects:
        return (_reflect_indices(y, height) * width + _reflect_indices(x, width))[..., 0]
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return ops.where(is_inside, y * width + x, -1)[..., 0]


def read_pixels(images: Tensor, indices: Tensor, fill: Tensor) -> Tensor:
    """Read `(B, new H, new W)` indices into each flattened image. Index -1 reads `fill`."""
    batch_size, height, width, channel_count = ops.shape(images)
    pixels = ops.reshape(images, (batch_size, height * width, channel_count))
    if fill is None:
        return take_per_sample(pixels, indices)
    pixels = take_per_sample(pixels, ops.maximum(indices, 0))
    return ops.where(indices[..., None] >= 0, pixels, fill)


def gather_pixels(images: Tensor, y: Tensor, x: Tensor, fill: Tensor) -> Tensor:
    """Read the pixels at int32 `y` and `x`, which broadcast to `(B, new H, new W, 1)`."""
    indices = _to_pixel_indices(images, y, x, reflects=fill is None)
    return read_pixels(images, precompute_for_single_image(indices, images), fill)


def _compute_sources(images: Tensor, matrix: Tensor, size: tuple | None = None) -> list[Tensor]:
    """Return the fixed-point `y` and `x` from which `warp` reads each pixel."""
    y, x = build_pixel_grid(images, size)

    def compute_coordinate(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        a, b, c = (
            ops.cast(ops.floor(broadcast_per_sample(v) * _FIXED_POINT_ONE + 0.5), "int32")
            for v in (a, b, c + (a + b) / 2)  # at the center of a pixel
        )
        return a * x + b * y + c

    a, b, c, d, e, f = ops.unstack(matrix, 6, axis=1)
    return [compute_coordinate(d, e, f), compute_coordinate(a, b, c)]


def compute_warp_indices(images: Tensor, matrix: Tensor, reflects: bool) -> Tensor:
    """Return the indices for `read_pixels` of a nearest-neighbor `warp`."""
    y, x = (ops.right_shift(v, _FRACTION_BITS) for v in _compute_sources(images, matrix))
    return _to_pixel_indices(images, y, x, reflects)


def warp(
    images: Tensor,
    matrix: Tensor,
    fill: Tensor,
    interpolation: str = "nearest",
    size: tuple | None = None,
) -> Tensor:
    """Read pixel `(x, y)` from `(a x + b y + c, d x + e y + f)`.

    `matrix` is `(B, 6)`, from `a` to `f`. The origin is the top left corner of the image. The
    result has the height and width `size`, which defaults to that of `images`.
    """
    coordinates = _compute_sources(images, matrix, size)
    if interpolation == "nearest":
        y, x = (ops.right_shift(v, _FRACTION_BITS) for v in coordinates)
        return gather_pixels(images, y, x, fill)
    coordinates = [v - _FIXED_POINT_ONE // 2 for v in coordinates]
    top, left = (ops.right_shift(v, _FRACTION_BITS) for v in coordinates)
    y_weight, x_weight = (
        ops.cast(v & (_FIXED_POINT_ONE - 1), "float32") / _FIXED_POINT_ONE for v in coordinates
    )

    def interpolate_row(y: Tensor) -> Tensor:
        left_pixels = gather_pixels(images, y, left, fill)
        return left_pixels + x_weight * (gather_pixels(images, y, left + 1, fill) - left_pixels)

    top_pixels = interpolate_row(top)
    return top_pixels + y_weight * (interpolate_row(top + 1) - top_pixels)


def sample_box_sides(
    images: Tensor, seed: Tensor, scale: Sequence[float], ratio: Sequence[float], margin: int
) -> tuple[Tensor, Tensor]:
    """Sample the height and the width of a box for each image, as torchvision does.

    The fraction of the area is uniform in `scale`, and width / height is log-uniform in `ratio`.
    The result is the first attempt that is `margin` pixels smaller than the image, or zeros.
    """
    height, width = get_image_size(images)
    uniforms = sample_uniform_pair(seed, images, _BOX_ATTEMPTS)
    area = height * width * (scale[0] + uniforms[0] * (scale[1] - scale[0]))
    aspect = ratio[0] * ops.exp(uniforms[1] * math.log(ratio[1] / ratio[0]))
    heights, widths = ops.round(ops.sqrt(area / aspect)), ops.round(ops.sqrt(area * aspect))
    fits = (heights <= height - margin) & (widths <= width - margin) & (heights * widths > 0)
    attempts = ops.arange(_BOX_ATTEMPTS, dtype="int32")
    first_fit = ops.min(ops.where(fits, attempts, _BOX_ATTEMPTS), axis=1, keepdims=True)
    heights, widths = (ops.where(ops.equal(attempts, first_fit), v, 0.0) for v in (heights, widths))
    return ops.sum(heights, axis=1), ops.sum(widths, axis=1)


def compute_centered_box(images: Tensor, center: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Return a box clipped to the image. `center` is `(B, 2)`, in fractions of the image size."""
    size, sides = ops.stack(get_image_size(images)), ops.stack([height, width], axis=-1)
    start = ops.floor(center * size) - ops.floor(sides / 2)
    return ops.concatenate([ops.maximum(start, 0.0), ops.minimum(start + sides, size)], axis=-1)


def compute_inner_box(images: Tensor, position: Tensor, height: Tensor, width: Tensor) -> Tensor:
    """Return a box inside the image. `position` is `(B, 2)`, in fractions of the free space."""
    size, sides = ops.stack(get_image_size(images)), ops.stack([height, width], axis=-1)
    start = ops.floor(position * (size - sides + 1))
    return ops.concatenate([start, start + sides], axis=-1)


def paste_box(images: Tensor, source: Tensor, box: Tensor) -> Tensor:
    """Replace `box` with the same region of `source`, which is a batch of images or a fill."""
    rows, channel_count = flatten_rows(images), images.shape[-1]
    y, x = build_pixel_grid(rows)
    edges = ops.unstack(ops.cast(box, "int32"), 4, axis=1)
    top, left, bottom, right = map(broadcast_per_sample, edges)
    is_inside_x = (x >= left * channel_count) & (x < right * channel_count)
    is_inside = ((y >= top) & (y < bottom)) & is_inside_x
    source = flatten_rows(ops.broadcast_to(source, ops.shape(images)))
    return ops.reshape(ops.where(is_inside, source, rows), ops.shape(images))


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
    return ops.cast(pixels, "int32"), weights / ops.sum(weights, axis=2, keepdims=True)


def _resample_vertically(rows: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Resample `(B, H, W * C)` along its height."""
    rows = to_float32(rows)
    return sum(take_per_sample(rows, y[..., k]) * weights[..., k, None] for k in range(y.shape[2]))


def _resample_horizontally(rows: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """Resample `(B, H, W * C)` along its width, with taps of shape `(B, taps, size * C)`."""
    batch_size, height, row_length = ops.shape(rows)
    offsets = ops.arange(height, dtype="int32")[:, None] * row_length
    values = ops.reshape(rows, (batch_size, height * row_length))
    return sum(
        take_per_sample(values, offsets + x[:, None, k]) * weights[:, None, k]
        for k in range(x.shape[1])
    )


def _resample_in_loop(images: Tensor, y_taps: _Taps, x_taps: _Taps) -> Tensor:
    batch_size, height, width, channel_count = ops.shape(images)
    size = y_taps[0].shape[1], x_taps[0].shape[1]
    rows = ops.reshape(images, (-1, height, width * channel_count))
    # The horizontal taps for the values of a flattened row, as `(B, taps, size * C)`.
    pixels, weights = (ops.repeat(ops.swapaxes(x, 1, 2), channel_count, axis=2) for x in x_taps)
    channels = ops.arange(pixels.shape[2], dtype="int32") % channel_count
    row_taps = pixels * channel_count + channels, weights

    def resize_sample(index: Tensor, result: Tensor) -> Tensor:
        image, y, y_weights, *taps = (take(v, index[None]) for v in (rows, *y_taps, *row_taps))
        image = _resample_vertically(image, y, y_weights)
        image = _resample_horizontally(*prevent_fusion(image, *taps))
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
        (_, y_weights), (_, x_weights) = y_taps, x_taps
        images = ops.einsum("boh,bhwc->bowc", y_weights, to_float32(images))
        return ops.einsum("bow,bhwc->bhoc", x_weights, images)
    if may_loop:
        return dispatch_by_device(_resample_in_loop, _resample_batch, images, y_taps, x_taps)
    return _resample_batch(images, y_taps, x_taps)


def resize_masks(masks: Tensor, box: Tensor, size: Sequence[Tensor]) -> Tensor:
    """Resize as `resize` does, by nearest neighbor and without changing the dtype."""
    top, left, bottom, right = ops.unstack(ops.reshape(box, (-1, 4, 1, 1)), 4, axis=1)
    y = ops.cast(_compute_centers(size[0], top, bottom)[0], "int32")
    x = ops.cast(_compute_centers(size[1], left, right)[0], "int32")
    return gather_pixels(masks, y[:, :, None], x[:, None], None)
