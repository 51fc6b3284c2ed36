"""The order of an image's axes. Augmentations operate on `(B, H, W, C)`."""

from collections.abc import Sequence

import keras
from keras import ops

from keras_selectaugment.rng import Tensor

DATA_FORMATS = "channels_last", "channels_first"
_MAX_COLOR_CHANNELS = 4  # an axis of at most this size is never an image side
_MAX_SPECTRAL_CHANNELS = 16  # a larger axis is never the channel axis of a rank-3 tensor


def infer_axes(
    shape: Sequence[int | None], data_format: str | None, default: str | None = None
) -> str:
    """Name the axes of an image or a batch with B (batch), H, W and C (channels).

    A rank-3 shape is one image if its channel axis has size 4 or less, or size 16 or less and
    differs from the middle axis; otherwise it is a batch of grayscale images. Without a
    `data_format`, `shape` is a batch's, and its channel axis is whichever of axes 1 and 3 has size
    4 or less. If that is ambiguous, `default` or Keras's setting decides.
    """
    if data_format is None:
        if len(shape) == 3:
            return "BHW"
        first, last = (size is not None and size <= _MAX_COLOR_CHANNELS for size in shape[1::2])
        data_format = default or keras.config.image_data_format()
        if first != last:
            data_format = "channels_first" if first else "channels_last"
    image_axes = "CHW" if data_format == "channels_first" else "HWC"
    axes = {2: "HW", 3: image_axes, 4: "B" + image_axes}.get(len(shape))
    if axes is None:
        raise ValueError(
            f"Expected an image ({', '.join(image_axes)}) or a batch (B, {', '.join(image_axes)}); "
            f"grayscale images may omit C. Received: shape={tuple(shape)}"
        )
    if len(shape) == 3:
        size = shape[image_axes.index("C")]
        is_side = size is None or size > _MAX_SPECTRAL_CHANNELS
        is_side = is_side or (size == shape[1] and (size or 0) > _MAX_COLOR_CHANNELS)
        if shape[1] is not None and (is_side or shape[0] is None):
            return "BHW"
    if "C" in axes and shape[axes.index("C")] is None:
        raise ValueError(f"The number of channels must be known. Received: shape={tuple(shape)}")
    return axes


def to_batch(images: Tensor, axes: str) -> Tensor:
    """Rearrange `images`, whose axes are `axes`, as `(B, H, W, C)`."""
    if axes == "BHWC":  # outside XLA, TensorFlow would copy the batch
        return images
    images = ops.transpose(images, [axes.index(axis) for axis in "BHWC" if axis in axes])
    return images[tuple(slice(None) if axis in axes else None for axis in "BHWC")]


def from_batch(images: Tensor, axes: str) -> Tensor:
    """Invert `to_batch`."""
    if axes == "BHWC":
        return images
    kept_axes = [axis for axis in "BHWC" if axis in axes]
    images = images[tuple(slice(None) if axis in axes else 0 for axis in "BHWC")]
    return ops.transpose(images, [kept_axes.index(axis) for axis in axes])
