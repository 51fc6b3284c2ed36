"""A split as batches for `fit`."""

from collections.abc import Callable

import keras
import numpy as np

from keras_selectaugment.data.splits import Split
from keras_selectaugment.training.shuffling import Shuffler


class Batches(keras.utils.PyDataset):
    """Pairs of images and `encode(samples)`. Without a `seed`, every sample comes in order.

    With one, full batches come in an order that depends only on it and on `shuffler.set_epoch`.
    """

    def __init__(
        self,
        split: Split,
        size: int,
        encode: Callable[[Split], np.ndarray],
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self.split, self.encode, is_shuffled = split, encode, seed is not None
        self.shuffler = Shuffler(
            len(split),
            min(size, len(split)),
            seed or 0,
            drop_remainder=is_shuffled,
            shuffle=is_shuffled,
        )

    def __len__(self) -> int:
        return len(self.shuffler)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        samples = self.split.take(self.shuffler.get_batch_indices(index))
        return samples.arrays()[0], self.encode(samples)
