"""The inputs of a standalone layer: images, labels, and the targets that move with the pixels."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment import coordinate_formats
from keras_selectaugment.augment.layouts import infer_axes
from keras_selectaugment.rng import Tensor

MASKS = "segmentation_masks"
type Entries = dict[str, Tensor]  # "images", and optionally "labels", MASKS and coordinates


def convert_numeric_array(value: Any) -> Any:
    """Convert a numeric NumPy array to a tensor, and return any other value unchanged."""
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return ops.convert_to_tensor(value) if is_numeric else value


def check_ranks(*data: Any) -> None:
    """Raise a ValueError for images or targets that are ragged or of unknown rank in `tf.data`."""
    if isinstance(data[0], Mapping):
        data = tuple(
            data[0].get(key) for key in ("images", "labels", MASKS, "bounding_boxes", "keypoints")
        )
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
    data |= coordinate_formats.flatten_boxes(data)
    if len(label_shape := getattr(data.get("labels"), "shape", ())) > 2:
        raise ValueError(
            f'Labels must have rank 2 or less. Pass masks as {{"images": images, "{MASKS}": '
            f"masks}}. Received: labels.shape={tuple(label_shape)}"
        )
    entries = {}
    for key in ("images", MASKS, *coordinate_formats.KEYS, *["labels"] * includes_labels):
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
