"""The reduced data set: the samples that a child trains on, and those that it is evaluated on."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from keras_selectaugment.augment.pixel_range import UINT8_RANGE
from keras_selectaugment.augment.range_check import check_pixels
from keras_selectaugment.data.arrays import to_channels_last, to_single_labels
from keras_selectaugment.data.splits import compute_digest, split_stratified
from keras_selectaugment.search.settings import Settings

# Maps `(images, class_indices, seed)` to sample indices, in the order in which they are used.
type SampleOrder = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


class ChildDataset(NamedTuple):
    """Images of shape `(N, H, W, C)` in `[0, 255]`, and class indices of shape `(N,)`."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_val: np.ndarray
    y_val: np.ndarray
    sample_indices: np.ndarray  # Into the source arrays: training samples, then validation samples.

    def compute_fingerprint(self) -> str:
        """Return the SHA-256 of the images and labels, independent of their dtypes."""
        arrays = self.x_train, self.y_train, self.x_val, self.y_val
        hasher = hashlib.sha256(str([array.shape for array in arrays]).encode())
        for array in arrays:
            for sample in array:
                hasher.update(np.asarray(sample, "<f4").tobytes())
        return hasher.hexdigest()


def order_distinct_samples(x: np.ndarray, y: np.ndarray, seed: int) -> np.ndarray:
    """Return one index for each distinct image, so that none is in both splits, stratified."""
    digests = np.array([compute_digest(image) for image in x], "uint64")
    indices = np.sort(np.unique(digests, return_index=True)[1])
    return indices[split_stratified(y[indices], seed)]


def split_dataset(
    x: np.ndarray,
    y: np.ndarray,
    settings: Settings,
    order_samples: SampleOrder = order_distinct_samples,
) -> ChildDataset:
    """Split samples into a stratified training set and validation set.

    The validation set is a fifth of the samples, or all beyond `settings.train_size` if that is
    more, up to `settings.validation_size`.
    """
    x, y = np.asarray(x), np.unique(to_single_labels(y), return_inverse=True)[1].astype("int32")
    if len(x) != len(y):
        raise ValueError(
            f"`x` and `y` must have the same length. Received: {len(x)} images and {len(y)} labels"
        )
    if x.size and not np.isfinite([x.min(), x.max()]).all():
        raise ValueError(f"Pixel values must be finite. Received: min={x.min()}, max={x.max()}")
    indices = order_samples(x, y, settings.seed)
    sample_count, class_count = len(indices), len(np.unique(y))
    if class_count < 2 or sample_count < 2 * class_count:
        raise ValueError(
            "A search requires at least two classes, and on average two images per class. "
            f"Received: {sample_count} distinct images of {class_count} classes"
        )
    validation_count = min(
        settings.validation_size, max(sample_count // 5, sample_count - settings.train_size, 1)
    )
    train_count = min(settings.train_size, sample_count - validation_count)
    if train_count < class_count:
        raise ValueError(
            f"`train_size` must be at least the number of classes, {class_count}. "
            f"Received: train_size={train_count}"
        )

    indices = indices[: train_count + validation_count]
    x, y = to_channels_last(x[indices]), y[indices]
    low, high = settings.value_range
    check_pixels(np.array([[x.min(), x.max()]], "float32"), (low, high), "the search")
    if (low, high) != UINT8_RANGE:
        x = (x.astype("float32") - low) * (255 / (high - low))
    return ChildDataset(x[:train_count], y[:train_count], x[train_count:], y[train_count:], indices)
