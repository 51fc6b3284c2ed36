"""The step counters of a model, which are stored as one integer vector named "clock"."""

from typing import NamedTuple

from keras import ops

from keras_selectaugment.rng import Tensor


class TrainingProgress(NamedTuple):
    """The counters as float32 scalars, in their stored order."""

    seed: Tensor
    step: Tensor  # training steps since the model was created
    epoch: Tensor
    epochs: Tensor  # of the current `fit`; 0 outside `fit`
    epoch_steps: Tensor  # steps per epoch; 0 while unknown
    epoch_step: Tensor  # steps since the start of this epoch
    frozen: Tensor  # 1 if the selector must not learn

    @classmethod
    def from_vector(cls, vector: Tensor) -> "TrainingProgress":
        return cls(*ops.unstack(ops.cast(vector, "float32"), len(cls._fields)))

    @property
    def completed_epochs(self) -> Tensor:
        """Includes the fraction of this epoch, which is 0.5 while its length is unknown."""
        fraction = ops.minimum(self.epoch_step / ops.maximum(self.epoch_steps, 1), 1.0)
        return self.epoch + ops.where(self.epoch_steps > 0, fraction, 0.5)

    @property
    def completed_fraction(self) -> Tensor:
        """From 0 to 1 over the current `fit`."""
        return ops.divide_no_nan(self.completed_epochs, self.epochs)
