"""The formats in which users give boxes, and the keypoints that a flip swaps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops
from keras.utils import bounding_boxes

from keras_selectaugment.augment.validation import build_argument_error
from keras_selectaugment.rng import Tensor

BOX_FORMATS = (
    *("xyxy", "yxyx", "xywh", "center_xywh", "center_yxhw"),
    *("rel_xyxy", "rel_yxyx", "rel_xywh", "rel_center_xywh"),
)


def to_xyxy(boxes: Tensor, box_format: str, size: Sequence[Tensor]) -> Tensor:
    """Return `boxes` in pixels of an image of this height and width, or NaN if without area."""
    boxes = bounding_boxes.convert_format(boxes, box_format, "xyxy", *size)
    has_area = ops.all(boxes[..., 2:] > boxes[..., :2], axis=-1, keepdims=True)
    return ops.where(has_area, boxes, np.nan)


def from_xyxy(boxes: Tensor, box_format: str, size: Sequence[Tensor]) -> Tensor:
    """Invert `to_xyxy`."""
    return bounding_boxes.convert_format(boxes, "xyxy", box_format, *size)


def check_flip_pairs(flip_pairs: Any) -> tuple[tuple[int, int], ...]:
    """Return `flip_pairs` as tuples of two indices, or raise a ValueError."""
    pairs = np.asarray(flip_pairs, object)
    indices = pairs.ravel().tolist()
    if indices and not (
        pairs.shape[1:] == (2,)
        and all(isinstance(index, int | np.integer) and index >= 0 for index in indices)
        and len(set(indices)) == len(indices)
    ):
        expected = "pairs of distinct keypoint indices, such as [(1, 2), (3, 4)]"
        raise build_argument_error("flip_pairs", expected, flip_pairs)
    return tuple((int(first), int(second)) for first, second in pairs.reshape(-1, 2))


def build_permutation(flip_pairs: Sequence[tuple[int, int]], point_count: int) -> list[int]:
    """Return for each keypoint the index of its counterpart in a mirrored image."""
    counterparts = {a: b for pair in flip_pairs for a, b in (pair, pair[::-1])}
    if max(counterparts, default=-1) >= point_count:
        expected = f"indices below the number of keypoints, {point_count}"
        raise build_argument_error("flip_pairs", expected, flip_pairs)
    return [counterparts.get(index, index) for index in range(point_count)]
