"""The inputs of a standalone layer: images, labels, and the targets that move with the pixels."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.functional import coordinates
from keras_selectaugment.augment.layouts import infer_axes
from keras_selectaugment.augment.targets import Augmented
from keras_selectaugment.rng import Tensor

MASKS = "segmentation_masks"
type Entries = dict[str, Tensor]  # "images", and optionally "labels", MASKS and coordinates
# Inside a layer, the two values of "bounding_boxes" are entries of their own.
BOXES, BOX_LABELS, KEYPOINTS = "bounding_boxes.boxes", "bounding_boxes.labels", "keypoints"
COORDINATE_KEYS = BOXES, BOX_LABELS, KEYPOINTS


def convert_numeric_array(value: Any) -> Any:
    """Convert a numeric NumPy array to a tensor, and return any other value unchanged."""
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return ops.convert_to_tensor(value) if is_numeric else value


def check_ranks(*data: Any) -> None:
    """Raise a ValueError for images or targets that are ragged or of unknown rank in `tf.data`."""
    if isinstance(data[0], Mapping):
        data = tuple(map(data[0].get, ("images", "labels", MASKS, "bounding_boxes", "keypoints")))
        if any(getattr(x, "ragged_rank", 0) for x in keras.tree.flatten(data[-2:])):
            raise ValueError(
                "Boxes and keypoints must not be ragged. Pad the boxes with the label -1, as "
                "keras.layers.MaxNumBoundingBoxes does, and the keypoints with NaN."
            )
    if any(getattr(getattr(x, "shape", None), "rank", 0) is None for x in keras.tree.flatten(data)):
        raise ValueError(
            "The rank of the images or targets is unknown, as it is after tf.numpy_function "
            "or tf.io.decode_image. Set the shape first, with None for a variable size. For a "
            "batch: images = tf.ensure_shape(images, (None, 224, 224, 3))"
        )


def select_entries(data: Mapping[str, Any], includes_labels: bool) -> Entries:
    """Return the entries of `data` that a layer reads, as arrays or tensors."""
    data = {key: value for key, value in data.items() if value is not None}
    if "images" not in data:
        raise ValueError(f'Expected the key "images". Received: keys={list(data)}')
    if (boxes := data.get("bounding_boxes")) is not None:
        if not isinstance(boxes, Mapping) or not {"boxes", "labels"} <= boxes.keys():
            raise ValueError(
                '"bounding_boxes" must be a dict with the keys "boxes" and "labels". Received: '
                f"{list(boxes) if isinstance(boxes, Mapping) else type(boxes).__name__}"
            )
        data |= {BOXES: boxes["boxes"], BOX_LABELS: boxes["labels"]}
    if len(label_shape := getattr(data.get("labels"), "shape", ())) > 2:
        raise ValueError(
            f'Labels must have rank 2 or less. Pass masks as {{"images": images, "{MASKS}": '
            f"masks}}. Received: labels.shape={tuple(label_shape)}"
        )
    entries = {}
    for key in ("images", MASKS, *COORDINATE_KEYS, *["labels"] * includes_labels):
        if (value := data.get(key)) is not None:
            is_tensor = hasattr(value, "dtype") and not hasattr(value, "to_numpy")  # not pandas
            entries[key] = value if is_tensor else np.asarray(value)
            dtype = str(getattr(entries[key].dtype, "name", entries[key].dtype))
            if dtype.startswith(("str", "bytes", "object")):
                raise ValueError(f"`{key}` must be numeric, not text. Received: dtype={dtype}")
    return entries


def infer_mask_axes(entries: Entries, data_format: str) -> str:
    """Name the axes of the masks: those of the images, with or without a channel axis."""
    image_shape, mask_shape = (tuple(entries[key].shape) for key in ("images", MASKS))
    image_axes = infer_axes(image_shape, data_format)
    image_sizes = dict(zip(image_axes, image_shape, strict=True))
    axes = image_axes.replace("C", "")
    if len(mask_shape) > len(axes):
        axes = axes.replace("HW", "CHW" if data_format == "channels_first" else "HWC")
    if len(mask_shape) != len(axes) or any(
        axis != "C" and None not in (size, image_sizes[axis]) and size != image_sizes[axis]
        for axis, size in zip(axes, mask_shape, strict=True)
    ):
        raise ValueError(
            f'"{MASKS}" must have the batch size, height and width of the images. Received: '
            f"images.shape={image_shape}, {MASKS}.shape={mask_shape}"
        )
    return axes


def _has_class_columns(labels: Tensor) -> bool:
    return len(labels.shape) == 2 and labels.shape[1] != 1


def get_class_indices(labels: Tensor) -> Tensor:
    """Return each sample's int32 class index. A multi-label sample gets its first class."""
    values = ops.cast(labels, "float32")
    if _has_class_columns(labels):
        return ops.cast(ops.argmax(values, axis=1), "int32")
    return ops.cast(ops.round(ops.reshape(values, (-1,))), "int32")


def get_all_class_indices(labels: Tensor) -> Tensor:
    """Return int32 `(B, columns)`: each sample's classes, with its first class for absent ones."""
    first_classes = get_class_indices(labels)[:, None]
    if not _has_class_columns(labels):
        return first_classes
    all_classes = ops.arange(ops.shape(labels)[1], dtype="int32")
    return ops.where(get_class_presence(labels), all_classes, first_classes)


def get_class_presence(labels: Tensor) -> Tensor:
    """Return a bool mask of the classes that are present in one-hot or multi-hot `labels`."""
    return ops.cast(labels, "float32") >= 0.5


def to_dense_labels(labels: Tensor, num_classes: int | None) -> tuple[Tensor, Tensor]:
    """Return `labels` as float32 weights that can be mixed, and whether their values are valid."""
    values = ops.cast(labels, "float32")
    if _has_class_columns(labels):
        if num_classes is not None and labels.shape[1] not in (None, num_classes):
            raise ValueError(
                "Labels must have `num_classes` columns. Received: "
                f"num_classes={num_classes}, labels.shape={tuple(labels.shape)}"
            )
        return values, ops.convert_to_tensor(True)
    if num_classes is not None:
        one_hot = ops.equal(ops.reshape(values, (-1, 1)), ops.arange(num_classes, dtype="float32"))
        return ops.cast(one_hot, "float32"), ops.all(ops.any(one_hot, axis=1))
    if keras.backend.is_int_dtype(labels.dtype):
        raise ValueError(
            "Class indices cannot be mixed. Pass `num_classes` to the layer, or use one-hot "
            "labels, or float labels for a binary task."
        )
    return values, ops.all((values >= 0) & (values <= 1))


def merge_entries(data: Mapping[str, Any], entries: Entries) -> dict[str, Any]:
    """Return `data` with the values of `entries`, and their boxes in its "bounding_boxes"."""
    result = {**data, **entries}
    if BOXES in entries:
        moved = {"boxes": result.pop(BOXES), "labels": result.pop(BOX_LABELS)}
        result["bounding_boxes"] = {**data["bounding_boxes"], **moved}
    return result


def compute_coordinate_specs(entries: Entries, batch_shape: tuple) -> Entries:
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
    transform: Callable[[coordinates.Coordinates | None], Augmented],
    entries: Entries,
    images: Tensor,
    layer: Any,
) -> tuple[Augmented, Entries]:
    """Call `transform` with the coordinates of `entries`. Also return the entries that it moved.

    `images` are `(B, H, W, C)`, and `layer` has the `bounding_box_format` and the `flip_pairs`.
    Padding is kept, and a box that has left the image becomes padding.
    """
    batch = {key: ops.cast(entries[key], "float32") for key in entries.keys() & COORDINATE_KEYS}
    if not batch:
        return transform(None), {}
    if len(batch[BOXES if BOXES in batch else KEYPOINTS].shape) == 2:  # of one image
        batch = {key: values[None] for key, values in batch.items()}
    boxes = None
    if BOXES in batch:
        boxes = coordinates.to_xyxy(batch[BOXES], layer.bounding_box_format, ops.shape(images)[1:3])
        boxes = ops.where(batch[BOX_LABELS][..., None] < 0, np.nan, boxes)
    result = transform(coordinates.build_coordinates(images, batch.get(KEYPOINTS), boxes))
    moved = result.coordinates
    assert moved is not None
    if boxes is not None:
        is_padding, is_absent = ops.isnan(boxes[..., :1]), ops.isnan(moved.boxes[..., :1])
        size = ops.shape(result.images)[1:3]
        boxes = coordinates.from_xyxy(moved.boxes, layer.bounding_box_format, size)
        batch[BOXES] = ops.where(is_padding, batch[BOXES], ops.where(is_absent, 0.0, boxes))
        has_left = (is_absent & ops.logical_not(is_padding))[..., 0]
        labels = ops.where(has_left, -1.0, batch[BOX_LABELS])
        batch[BOX_LABELS] = ops.cast(labels, _get_output_dtype(entries, BOX_LABELS))
    if KEYPOINTS in batch:
        batch[KEYPOINTS] = moved.keypoints
        if layer.flip_pairs:
            permutation = coordinates.build_permutation(layer.flip_pairs, moved.keypoints.shape[1])
            batch[KEYPOINTS] = moved.swap_mirrored(moved.keypoints, permutation)
    return result, {key: ops.reshape(x, ops.shape(entries[key])) for key, x in batch.items()}


def _get_output_dtype(entries: Entries, key: str) -> str:
    return "int32" if key == BOX_LABELS and "int" in str(entries[key].dtype) else "float32"
