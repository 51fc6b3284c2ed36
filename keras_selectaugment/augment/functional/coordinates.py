"""Pure functions that convert keypoints and boxes, and move them as `geometry.warp` moves pixels.

A position is `(x, y)` in pixels, and the center of the first pixel is `(0.5, 0.5)`. A `size` is a
height and a width.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops
from keras.utils import bounding_boxes

from keras_selectaugment.augment.validation import build_argument_error
from keras_selectaugment.rng import Tensor

BOX_FORMATS = (
    *("xyxy", "yxyx", "xywh", "center_xywh", "center_yxhw"),
    *("rel_xyxy", "rel_yxyx", "rel_xywh", "rel_center_xywh"),
)
_EDGE_TOLERANCE = 1e-2  # in pixels, for float32 rounding of a point on the edge of the image


class Coordinates(NamedTuple):
    """The keypoints and boxes of a batch. NaN marks one that is absent, or has left the image."""

    keypoints: Tensor  # float32 (B, K, 2); K may be 0
    boxes: Tensor  # float32 (B, N, 4) as left, top, right and bottom; N may be 0
    is_mirrored: Tensor  # bool (B,): whether the image was reflected an odd number of times
    is_inside: Tensor  # bool (B, K): whether a keypoint is in the image, and so can leave it

    def swap_mirrored(self, values: Tensor, permutation: Sequence[int]) -> Tensor:
        """Permute axis 1 of `(B, K, n)` values in the samples that were mirrored."""
        swapped = ops.take(values, np.array(permutation, "int32"), axis=1)
        return ops.where(self.is_mirrored[:, None, None], swapped, values)


def build_coordinates(images: Tensor, keypoints: Tensor, boxes: Tensor) -> Coordinates:
    """Return the coordinates of `(B, H, W, C)` images. `keypoints` or `boxes` may be None."""
    batch_size, *size, _ = ops.shape(images)
    keypoints, boxes = (
        ops.zeros((batch_size, 0, width), "float32") if x is None else ops.cast(x, "float32")
        for x, width in ((keypoints, 2), (boxes, 4))
    )
    is_mirrored = ops.zeros((batch_size,), "bool")
    return Coordinates(keypoints, boxes, is_mirrored, _is_inside(keypoints, size))


def count_absent(coordinates: Coordinates) -> Tensor:
    """Return the int32 number of absent keypoints and boxes in each sample."""
    values = ops.concatenate([coordinates.keypoints[..., 0], coordinates.boxes[..., 0]], axis=1)
    return ops.sum(ops.cast(ops.isnan(values), "int32"), axis=1)


def _to_extent(size: Sequence[Tensor]) -> Tensor:
    """Return the float32 position of the bottom right corner."""
    return ops.stack([ops.cast(side, "float32") for side in size[::-1]])


def _is_inside(points: Tensor, size: Sequence[Tensor]) -> Tensor:
    is_inside = (points >= -_EDGE_TOLERANCE) & (points <= _to_extent(size) + _EDGE_TOLERANCE)
    return ops.all(is_inside, axis=-1)


def warp_coordinates(coordinates: Coordinates, matrix: Tensor, size: Sequence) -> Coordinates:
    """Move `coordinates` into the images of `size` that were read through the `(B, 6)` `matrix`.

    A box becomes the smallest one around its four corners, clipped to the image.
    """
    a, b, c, d, e, f = ops.split(matrix, 6, axis=1)
    determinant = a * e - b * d

    def move_points(x: Tensor, y: Tensor) -> Tensor:
        x, y = x - c, y - f
        return ops.stack([e * x - b * y, a * y - d * x], axis=-1) / determinant[..., None]

    keypoints = move_points(coordinates.keypoints[..., 0], coordinates.keypoints[..., 1])
    is_inside = _is_inside(keypoints, size)
    has_left = coordinates.is_inside & ops.logical_not(is_inside)

    left, top, right, bottom = (coordinates.boxes[..., index] for index in range(4))
    corners = [move_points(x, y) for x in (left, right) for y in (top, bottom)]
    start = ops.maximum(functools.reduce(ops.minimum, corners), 0.0)
    stop = ops.minimum(functools.reduce(ops.maximum, corners), _to_extent(size))
    # The second test is for NaN, which `minimum` does not propagate on every device.
    has_area = ops.all(stop - start > _EDGE_TOLERANCE, axis=-1) & (left <= right)
    return Coordinates(
        ops.where(has_left[..., None], np.nan, keypoints),
        ops.where(has_area[..., None], ops.concatenate([start, stop], axis=-1), np.nan),
        ops.logical_xor(coordinates.is_mirrored, determinant[:, 0] < 0),
        is_inside,
    )


def to_xyxy(boxes: Tensor, box_format: str, size: Sequence[Tensor]) -> Tensor:
    """Return `boxes` in pixels of an image of this height and width, or NaN if without area."""
    boxes = bounding_boxes.convert_format(boxes, box_format, "xyxy", *size)
    has_area = ops.all(boxes[..., 2:] > boxes[..., :2], axis=-1, keepdims=True)
    return ops.where(has_area, boxes, np.nan)


def from_xyxy(boxes: Tensor, box_format: str, size: Sequence[Tensor]) -> Tensor:
    """Invert `to_xyxy`."""
    return bounding_boxes.convert_format(boxes, "xyxy", box_format, *size)


def build_permutation(flip_pairs: Sequence[tuple[int, int]], point_count: int) -> list[int]:
    """Return for each keypoint the index of its counterpart in a mirrored image."""
    counterparts = {a: b for pair in flip_pairs for a, b in (pair, pair[::-1])}
    if max(counterparts, default=-1) >= point_count:
        expected = f"indices below the number of keypoints, {point_count}"
        raise build_argument_error("flip_pairs", expected, flip_pairs)
    return [counterparts.get(index, index) for index in range(point_count)]
