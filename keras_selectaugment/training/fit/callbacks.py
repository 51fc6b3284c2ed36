"""The callbacks that `SelectAugment.fit` adds before the user's."""

import copy
import math
from typing import Any

import keras
import numpy as np

from keras_selectaugment.training.fit.inputs import FitArguments, get_callbacks
from keras_selectaugment.training.run_variables import RunVariables
from keras_selectaugment.training.shuffling import Shuffler
from keras_selectaugment.training.step_cache import StepCache


class ProgressCallback(keras.callbacks.Callback):
    """Sets the clock in each epoch. It has no state, so a resumed run is set the same way."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        self.run = model.selection

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        last_epoch_steps = self.run.get_progress()["epoch_steps"] if epoch else 0
        self.run.set_progress(
            epoch=epoch,
            epochs=self.params["epochs"],
            epoch_steps=self.params.get("steps") or last_epoch_steps,
            epoch_step=0,
        )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.run.set_progress(epoch_steps=self.run.get_progress()["epoch_step"])

    def on_train_end(self, logs: Any = None) -> None:
        self.run.set_progress(epoch=0, epochs=0, epoch_step=0)


class NonFiniteCallback(keras.callbacks.Callback):
    """Raises at the first batch with non-finite pixels or loss, before a checkpoint is written."""

    async_safe = True  # Keras then reads the logs in another thread, and the device does not wait

    def __init__(self, model: keras.Model, cache: StepCache, checks_logs: bool) -> None:
        super().__init__()
        self.classifier, self.cache, self.epoch = model.classifier, cache, 0
        self.checks_logs = checks_logs  # False if the user has a callback for a NaN loss
        # Under loss scaling, the optimizer skips a batch that overflows, so training can go on.
        self.skips_overflows = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        self.overflow_error: ValueError | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch, self.overflow_error = epoch, None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        for adapter in self.cache.current.adapters:  # on JAX, a step only records such an error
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


class ShuffleCallback(keras.callbacks.Callback):
    """Advances a `Shuffler` in each epoch."""

    def __init__(self, run: RunVariables, shuffler: Shuffler) -> None:
        super().__init__()
        self.run, self.shuffler = run, shuffler
        self.on_epoch_begin(0)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        progress = self.run.get_progress()
        self.shuffler.seed = progress["seed"]  # a restored backup brings its own
        # A second `fit` counts its epochs from 0 again, and must not repeat the orders.
        self.shuffler.set_epoch(max(epoch, math.ceil(progress["step"] / len(self.shuffler))))


def add_callbacks(
    fit_kwargs: FitArguments,
    model: keras.Model,
    cache: StepCache,
    shuffler: Shuffler | None,
) -> FitArguments:
    """Return `fit_kwargs` with the package's callbacks before the user's."""
    progress, epochs = ProgressCallback(model), fit_kwargs["epochs"]
    shuffling = ShuffleCallback(model.selection, shuffler) if shuffler else None
    user_callbacks = get_callbacks(fit_kwargs)
    handles_nan = any(isinstance(c, keras.callbacks.TerminateOnNaN) for c in user_callbacks)
    guard = NonFiniteCallback(model, cache, checks_logs=not handles_nan)
    callbacks = [*filter(None, [guard, progress, shuffling, cache.monitoring]), *user_callbacks]
    if not isinstance(fit_kwargs["callbacks"], keras.callbacks.CallbackList):
        return fit_kwargs | {"callbacks": callbacks}
    steps = len(shuffler) if shuffler else fit_kwargs["steps_per_epoch"]
    progress.set_params({"epochs": epochs, "steps": steps})
    callback_list = copy.copy(fit_kwargs["callbacks"])
    callback_list.callbacks = callbacks
    return fit_kwargs | {"callbacks": callback_list}
