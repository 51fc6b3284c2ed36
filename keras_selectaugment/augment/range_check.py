"""The state with which a standalone layer distinguishes a dark batch from data on another scale.

One batch cannot tell the two apart, so a layer rejects dark batches only until it has received a
batch that spans its value range.
"""

import keras
from keras import ops

from keras_selectaugment.augment.pixel_range import RangeCheck
from keras_selectaugment.rng import Tensor


class RangeCheckState(keras.random.SeedGenerator):
    """Two flags in `state`: whether the layer has received a valid batch, and a dark batch.

    It generates no seeds. The base class is Keras's only kind of state that compiled steps update
    on every backend and that is not a weight, so it is not saved and not counted as a parameter.
    """

    def __init__(self) -> None:
        super().__init__(seed=0, name="range_check_state")

    def record(self, flags: Tensor) -> None:
        """Set the flags that are True in `flags`. A flag is never cleared."""
        self.state.assign(self.state.value | ops.cast(flags, self.state.dtype))


def check_dark_batch(
    check: RangeCheck, state: Tensor, allow_first_dark_batch: bool
) -> tuple[Tensor, Tensor]:
    """Return whether to reject a batch as dark, and its flags for `RangeCheckState.record`.

    `state` is the value of `RangeCheckState.state` before this batch.
    """
    had_valid_batch, had_dark_batch = ops.unstack(ops.cast(state, "bool"), 2)
    is_dark = check.is_near_minimum & check.is_nonconstant
    is_valid = check.is_in_range & ops.logical_not(check.is_near_minimum)
    is_rejected = is_dark & ops.logical_not(had_valid_batch)
    if allow_first_dark_batch:
        is_rejected = is_rejected & had_dark_batch
    return is_rejected, ops.stack([is_valid, is_dark])
