"""Boxes and keypoints in the forms that users give them, to and from `Coordinates`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.utils import bounding_boxes

from keras_selectaugment.augment.functional.coordinates import Coordinates, build_coordinates
from keras_selectaugment.augment.label_sources import Augmented
from keras_selectaugment.augment.validation import build_argument_error
from keras_selectaugment.rng import Tensor

# Inside a layer, the two values of "bounding_boxes" are entries of their own.
BOXES, BOX_LABELS, KEYPOINTS = "bounding_boxes.boxes", "bounding_boxes.labels", "keypoints"
KEYS = BOXES, BOX_LABELS, KEYPOINTS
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


def flatten_boxes(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries `BOXES` and `BOX_LABELS` of `data`, if it has boxes."""
    if (boxes := data.get("bounding_boxes")) is None:
        return {}
    if not isinstance(boxes, Mapping) or not {"boxes", "labels"} <= boxes.keys():
        raise ValueError(
            '"bounding_boxes" must be a dict with the keys "boxes" and "labels". Received: '
            f"{list(boxes) if isinstance(boxes, Mapping) else type(boxes).__name__}"
        )
    return {BOXES: boxes["boxes"], BOX_LABELS: boxes["labels"]}


def merge_entries(data: Mapping[str, Any], entries: dict[str, Tensor]) -> dict[str, Any]:
    """Return `data` with the values of `entries`, and their boxes in its "bounding_boxes"."""
    result = {**data, **entries}
    if BOXES in entries:
        moved = {"boxes": result.pop(BOXES), "labels": result.pop(BOX_LABELS)}
        result["bounding_boxes"] = {**data["bounding_boxes"], **moved}
    return result


def compute_specs(entries: dict[str, Tensor], batch_shape: tuple) -> dict[str, keras.KerasTensor]:
    """Return the specs of the outputs. Raise unless the shapes start with `batch_shape`."""
    specs, box_counts = {}, tuple(getattr(entries.get(BOXES), "shape", ()))[-2:-1]
    for key, shape in ((BOXES, (None, 4)), (BOX_LABELS, box_counts), (KEYPOINTS, (None, 2))):
        if key in entries:
            expected, actual = (*batch_shape, *shape), tuple(entries[key].shape)
            pairs = zip(expected, actual, strict=False)
            if len(actual) != len(expected) or any(None not in p and p[0] != p[1] for p in pairs):
                raise ValueError(f'"{key}" must have shape {expected}. Received: shape={actual}')
            specs[key] = keras.KerasTensor(actual, _get_output_dtype(entries, key))
    return specs


def transform_entries(
    transform: Callable[[Coordinates | None], Augmented],
    entries: dict[str, Tensor],
    images: Tensor,
    layer: Any,
) -> tuple[Augmented, dict[str, Tensor]]:
    """Call `transform` with the coordinates of `entries`. Also return the entries that it moved.

    `images` are `(B, H, W, C)`, and `layer` has the `bounding_box_format` and the `flip_pairs`.
    Padding is kept, and a box that has left the image becomes padding.
    """
    batch = {key: ops.cast(entries[key], "float32") for key in entries.keys() & KEYS}
    if not batch:
        return transform(None), {}
    if len(batch[BOXES if BOXES in batch else KEYPOINTS].shape) == 2:  # of one image
        batch = {key: values[None] for key, values in batch.items()}
    boxes = None
    if BOXES in batch:
        boxes = to_xyxy(batch[BOXES], layer.bounding_box_format, ops.shape(images)[1:3])
        boxes = ops.where(batch[BOX_LABELS][..., None] < 0, np.nan, boxes)
    result = transform(build_coordinates(images, batch.get(KEYPOINTS), boxes))
    moved = result.coordinates
    assert moved is not None
    if boxes is not None:
        is_padding, is_absent = ops.isnan(boxes[..., :1]), ops.isnan(moved.boxes[..., :1])
        boxes = from_xyxy(moved.boxes, layer.bounding_box_format, ops.shape(result.images)[1:3])
        batch[BOXES] = ops.where(is_padding, batch[BOXES], ops.where(is_absent, 0.0, boxes))
        has_left = (is_absent & ops.logical_not(is_padding))[..., 0]
        labels = ops.where(has_left, -1.0, batch[BOX_LABELS])
        batch[BOX_LABELS] = ops.cast(labels, _get_output_dtype(entries, BOX_LABELS))
    if KEYPOINTS in batch:
        batch[KEYPOINTS] = moved.keypoints
        if layer.flip_pairs:
            permutation = build_permutation(layer.flip_pairs, moved.keypoints.shape[1])
            batch[KEYPOINTS] = moved.swap_mirrored(moved.keypoints, permutation)
    return result, {key: ops.reshape(x, ops.shape(entries[key])) for key, x in batch.items()}


def _get_output_dtype(entries: dict[str, Tensor], key: str) -> str:
    return "int32" if key == BOX_LABELS and "int" in str(entries[key].dtype) else "float32"
