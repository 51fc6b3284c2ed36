"""The callbacks of a run's `fit`."""

import math
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_selectaugment.analysis.selection_log import SelectionLog, Snapshot
from keras_selectaugment.data import Data
from keras_selectaugment.data.splits import Batches
from keras_selectaugment.runs.directory.file_io import History, explain_load_errors, write_run_file
from keras_selectaugment.runs.directory.run import Run, list_epoch_files
from keras_selectaugment.runs.tasks import build_task

MAX_CHECKPOINT_TIME_FRACTION = 0.03
"""Checkpoints are skipped as needed to keep writing them below this fraction of the time."""

_LOG_FORMATS = {
    "loss": "loss {:.3f}",
    "val_loss": "validation loss {:.3f}",
    "val_accuracy": "validation accuracy {:.3f}",
    "augment_ratio": "{:.0%} augmented",
}


class AsyncTensorBoard(keras.callbacks.TensorBoard):
    """`TensorBoard` for `update_freq="epoch"`, under which no step has to wait for its logs."""

    async_safe = True


class RunRecorder(keras.callbacks.TerminateOnNaN):
    """Shuffles and times each epoch, and stores the history and the checkpoint.

    A non-finite loss raises `FloatingPointError`. The base class disables the wrapper's own check.
    """

    async_safe = True  # `on_batch_end` reads only its logs, so it can run in another thread.

    def __init__(self, run: Run, batches: Batches, history: History) -> None:
        super().__init__()
        self.run, self.batches, self.history = run, batches, history
        self.start_epoch, self.next_checkpoint_time = run.start_epoch, 0.0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.batches.shuffler.set_epoch(self.start_epoch + epoch)
        self.start_time, self.start_cpu_time = time.monotonic(), time.process_time()

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        self._check_finite(logs["loss"])

    def _check_finite(self, *values: float) -> None:
        if not np.isfinite(values).all():
            raise FloatingPointError(f"the loss is not finite in epoch {len(self.history) + 1}")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        now = time.monotonic()
        durations = {"seconds": now - self.start_time}
        durations["cpu_seconds"] = time.process_time() - self.start_cpu_time
        # The last update can make the weights non-finite although every loss was finite.
        last_weight = keras.ops.convert_to_numpy(self.model.trainable_weights[-1])
        self._check_finite(logs["loss"], logs.get("val_loss", 0), last_weight.sum())
        values = {name: float(value) for name, value in logs.items()}
        self.history.append({"epoch": len(self.history) + 1, **values, **durations})
        if now >= self.next_checkpoint_time or epoch + 1 == self.params["epochs"]:
            self.run.save_checkpoint(self.model, self.history)
            duration = time.monotonic() - now
            self.next_checkpoint_time = now + duration / MAX_CHECKPOINT_TIME_FRACTION


class EpochLogger(keras.callbacks.Callback):
    """Passes `log` a line for every tenth of the epochs."""

    def __init__(self, log: Callable[[str], object]) -> None:
        super().__init__()
        self.log = log

    def on_train_begin(self, logs: Any = None) -> None:
        self.is_first_epoch = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.is_first_epoch and epoch:
            self.log(f"Resuming after epoch {epoch}.")
        self.is_first_epoch = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        epochs = self.params["epochs"]
        if 10 * (epoch + 1) // epochs > 10 * epoch // epochs:
            metrics = (text.format(logs[key]) for key, text in _LOG_FORMATS.items() if key in logs)
            self.log(", ".join([f"epoch {epoch + 1}/{epochs}", *metrics]))


class StoredSelectionLog(SelectionLog):
    """A `SelectionLog` of some training samples that stores its snapshots in the run."""

    def __init__(self, run: Run, data: Data) -> None:
        settings = run.settings
        batch_size = min(settings.batch_size, len(data.train))
        samples = data.train.sample(min(max(256, 8 * batch_size), 1024))
        encode = build_task(settings, data.class_names).build_encoder(data.train)
        # A snapshot augments every sample eagerly, which a run of few epochs would notice.
        snapshot_count = min(10, math.ceil((settings.epochs - run.start_epoch) / 4))
        super().__init__(samples.arrays()[0], encode(samples), batch_size, snapshot_count)
        self.directory, self.start_epoch = run.selection_directory, run.start_epoch
        advice = "Remove it: only figures need it."
        for epoch, path in list_epoch_files(self.directory).items():
            with explain_load_errors(path, advice), np.load(path) as npz:
                # The keys count from the current schedule's start, so earlier ones are negative.
                self.snapshots[epoch - self.start_epoch] = Snapshot(**npz)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_begin(epoch)
        if snapshot := self.snapshots.get(epoch):
            images = np.rint(snapshot.images.clip(0, 255)).astype("uint8")
            path = self.directory / f"epoch-{self.start_epoch + epoch}.npz"
            with write_run_file(path) as temporary_path:
                np.savez_compressed(temporary_path, **snapshot._replace(images=images)._asdict())
