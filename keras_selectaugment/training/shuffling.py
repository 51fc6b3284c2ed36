"""The order of the samples in each epoch, as a function of the seed and the epoch alone.

On TensorFlow, Keras gives arrays the same batches in every epoch, so a sample would always be mixed
with the same partners. Its order also does not survive resuming.
"""

import dataclasses
import math

import numpy as np


def compute_permutation(seed: int, pass_index: int, sample_count: int) -> np.ndarray:
    """Return the order of the samples in one pass over them."""
    return np.random.default_rng([seed, pass_index]).permutation(sample_count)


@dataclasses.dataclass(eq=False)
class Shuffler:
    """The sample indices of each batch of the current epoch.

    If a pass has more than `steps_per_epoch` batches, each epoch continues where the last ended.
    `drop_remainder` drops a last batch that is smaller than `batch_size`, and `fill_remainder`
    fills it up with the first samples of the pass.
    """

    sample_count: int
    batch_size: int
    seed: int
    steps_per_epoch: int | None = None
    drop_remainder: bool = False
    fill_remainder: bool = False
    shuffle: bool = True

    def __post_init__(self) -> None:
        round_steps = math.floor if self.drop_remainder else math.ceil
        self.steps_per_pass = round_steps(self.sample_count / self.batch_size)
        self.set_epoch(0)

    def __len__(self) -> int:
        return min(self.steps_per_epoch or self.steps_per_pass, self.steps_per_pass)

    def set_epoch(self, epoch: int) -> None:
        first_pass, self._first_step = divmod(epoch * len(self), max(self.steps_per_pass, 1))
        pass_count = 1 + (self._first_step + len(self) > self.steps_per_pass)
        self._permutations = [self._order_pass(first_pass + offset) for offset in range(pass_count)]

    def _order_pass(self, pass_index: int) -> np.ndarray:
        order = np.arange(self.sample_count)
        if self.shuffle:
            order = compute_permutation(self.seed, pass_index, self.sample_count)
        filled_count = self.steps_per_pass * self.batch_size
        return np.resize(order, filled_count) if self.fill_remainder else order

    def get_batch_indices(self, batch_index: int) -> np.ndarray:
        pass_offset, step = divmod(self._first_step + batch_index, self.steps_per_pass)
        return self._permutations[pass_offset][step * self.batch_size :][: self.batch_size]
