"""A split as batches for `fit` and `evaluate`."""

import math

import keras
import numpy as np

from keras_selectaugment.data.splits import Split
from keras_selectaugment.training.shuffling import Shuffler


def encode_targets(labels: np.ndarray, class_count: int | None) -> np.ndarray:
    """Return `labels` one-hot, or unchanged if `class_count` is None."""
    return (labels[:, None] == np.arange(class_count)).astype("float32") if class_count else labels


class Batches(keras.utils.PyDataset):
    """Every sample, in order, in batches of `size`. With a `class_count`, labels are one-hot."""

    def __init__(self, split: Split, size: int, class_count: int | None = None) -> None:
        super().__init__()
        self.split, self.class_count = split, class_count
        self.size = min(size, len(split))

    def __len__(self) -> int:
        return math.ceil(len(self.split) / self.size)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        images, labels = self.split.take(self.get_batch_indices(index)).arrays()
        return images, encode_targets(labels, self.class_count)

    def get_batch_indices(self, index: int) -> np.ndarray:
        return np.arange(index * self.size, min((index + 1) * self.size, len(self.split)))


class ShuffledBatches(Batches):
    """Full batches in an order that depends only on `seed` and the epoch, so a run can resume."""

    def __init__(self, split: Split, size: int, seed: int, class_count: int | None = None) -> None:
        super().__init__(split, size, class_count)
        self._shuffler = Shuffler(len(split), self.size, seed, drop_remainder=True)

    def __len__(self) -> int:
        return len(self._shuffler)

    def get_batch_indices(self, index: int) -> np.ndarray:
        return self._shuffler.get_batch_indices(index)

    def shuffle(self, epoch: int) -> None:
        self._shuffler.set_epoch(epoch)
