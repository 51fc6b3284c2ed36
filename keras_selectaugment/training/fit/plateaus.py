"""Keeps callbacks that monitor a training metric from taking more augmentation for a plateau."""

from collections.abc import Iterable

import keras


class PlateauReferences:
    """A training metric is computed on augmented batches, so it worsens when they get harder.

    Such a callback compares each epoch with its best one. If this epoch was augmented more, the
    two are not comparable, and this epoch becomes the reference.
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
