"""What protects a user's callbacks: from non-finite weights, and from false plateaus."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np


class NonFiniteCallback(keras.callbacks.Callback):
    """Raises at the first batch with non-finite pixels or loss, before a checkpoint is written."""

    async_safe = True  # Keras then reads the logs in another thread, and the device does not wait

    def __init__(
        self, model: keras.Model, get_adapters: Callable[[], Iterable], user_callbacks: Iterable
    ) -> None:
        super().__init__()
        self.classifier, self.get_adapters, self.epoch = model.classifier, get_adapters, 0
        self.checks_logs = not any(
            isinstance(callback, keras.callbacks.TerminateOnNaN) for callback in user_callbacks
        )
        # Under loss scaling, the optimizer skips a batch that overflows, so training can go on.
        self.skips_overflows = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        self.overflow_error: ValueError | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch, self.overflow_error = epoch, None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for adapter in self.get_adapters():  # on JAX, a step only records such an error
            adapter.raise_recorded_error()
        if not self.checks_logs:
            return
        if math.isnan(logs.get("augment_ratio", 0.0)):
            raise self._build_error(batch, "Some pixels are", "Drop or impute such images.")
        if not np.isfinite(logs.get("loss", 0.0)).all() and self.overflow_error is None:
            advice = "Check that batch's targets and weights, or lower the learning rate."
            self.overflow_error = self._build_error(batch, "The loss is", advice)
            if not self.skips_overflows:
                raise self.overflow_error

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        weights = self.classifier.get_weights() if self.overflow_error else []
        if self.overflow_error and not all(np.isfinite(weight).all() for weight in weights):
            raise self.overflow_error

    def _build_error(self, batch: int, subject: str, advice: str) -> ValueError:
        return ValueError(
            f"{subject} NaN or infinite in batch {batch + 1} of epoch {self.epoch + 1}. {advice} "
            "`fit` stopped before a checkpoint could store the corrupted weights: reload the last "
            "one. To stop without an error, pass `keras.callbacks.TerminateOnNaN()`."
        )


class PlateauReferences:
    """A training metric is computed on augmented batches, so it worsens when they get harder.

    A callback that monitors one compares each epoch with its best one. If this epoch was augmented
    more, the two are not comparable, and this epoch becomes the reference.
    """

    def __init__(self, user_callbacks: Iterable[keras.callbacks.Callback]) -> None:
        types = keras.callbacks.EarlyStopping | keras.callbacks.ReduceLROnPlateau
        self.reference_amounts = {
            callback: 0.0
            for callback in user_callbacks
            if isinstance(callback, types) and not callback.monitor.startswith("val_")
        }
        self.previous_amount = 0.0

    def end_epoch(self, amount: float) -> None:
        """Run before those callbacks, with the `amount` of augmentation in this epoch."""
        for callback in self.reference_amounts:
            if callback.wait == 0:  # the previous epoch was its best
                self.reference_amounts[callback] = self.previous_amount
            if amount > self.reference_amounts[callback]:
                callback.best = None
        self.previous_amount = amount
