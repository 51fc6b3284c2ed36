"""The "bounding_boxes" and "keypoints" of a standalone layer's input, to and from `Coordinates`."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.coordinate_formats import build_permutation, from_xyxy, to_xyxy
from keras_selectaugment.augment.functional.coordinates import Coordinates, build_coordinates
from keras_selectaugment.rng import Tensor

# Inside a layer, the two values of "bounding_boxes" are entries of their own.
BOXES, BOX_LABELS, KEYPOINTS = "bounding_boxes.boxes", "bounding_boxes.labels", "keypoints"
KEYS = BOXES, BOX_LABELS, KEYPOINTS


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
            is_integer = key == BOX_LABELS and "int" in str(entries[key].dtype)
            specs[key] = keras.KerasTensor(actual, "int32" if is_integer else "float32")
    return specs


def read_coordinates(
    entries: dict[str, Tensor], images: Tensor, box_format: str
) -> Coordinates | None:
    """Return the coordinates of `entries`, whose images are `images` as `(B, H, W, C)`."""
    if not entries.keys() & KEYS:
        return None
    keypoints, boxes = (_to_batch(entries.get(key)) for key in (KEYPOINTS, BOXES))
    if boxes is not None:
        boxes = to_xyxy(boxes, box_format, ops.shape(images)[1:3])
        boxes = ops.where(_to_batch(ops.expand_dims(entries[BOX_LABELS], -1)) < 0, np.nan, boxes)
    return build_coordinates(images, keypoints, boxes)


def write_coordinates(
    entries: dict[str, Tensor],
    original: Coordinates,
    moved: Coordinates,
    size: Sequence[Tensor],
    box_format: str,
    flip_pairs: Sequence[tuple[int, int]],
) -> dict[str, Tensor]:
    """Return the entries of `moved`. Padding is kept, and a box that left becomes padding."""
    result = {}
    if BOXES in entries:
        is_padding, is_absent = (ops.isnan(each.boxes[..., :1]) for each in (original, moved))
        boxes = ops.where(is_absent, 0.0, from_xyxy(moved.boxes, box_format, size))
        result[BOXES] = ops.where(is_padding, _to_batch(entries[BOXES]), boxes)
        labels = ops.convert_to_tensor(entries[BOX_LABELS])
        labels = ops.cast(labels, "int32" if "int" in str(labels.dtype) else "float32")
        has_left = ops.reshape(is_absent & ops.logical_not(is_padding), ops.shape(labels))
        result[BOX_LABELS] = ops.where(has_left, ops.full_like(labels, -1), labels)
    if KEYPOINTS in entries:
        result[KEYPOINTS] = moved.keypoints
        if flip_pairs:
            permutation = build_permutation(flip_pairs, moved.keypoints.shape[1])
            result[KEYPOINTS] = moved.swap_mirrored(moved.keypoints, permutation)
    return {key: ops.reshape(value, ops.shape(entries[key])) for key, value in result.items()}


def _to_batch(values: Tensor) -> Tensor:
    """Return float32 `(B, N, n)` for the values of a batch or of one image. None stays None."""
    if values is None:
        return None
    values = ops.cast(values, "float32")
    return values if len(values.shape) == 3 else values[None]
