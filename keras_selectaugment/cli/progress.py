"""A progress bar for `fit`, shown only in a terminal."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
from rich.progress import Progress

from keras_selectaugment.cli.output import console


class ProgressBar(keras.callbacks.Callback):
    """Advances a Rich progress bar after each step."""

    async_safe = True  # Rich locks each update, so no step has to wait for this callback.

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self.progress = progress

    def on_train_begin(self, logs: Any = None) -> None:
        self.task_id = self.progress.add_task("compiling", total=self.params["epochs"])
        self.progress.start()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        completed = self.epoch + (batch + 1) / self.params["steps"]
        self.progress.update(
            self.task_id, completed=completed, description=f"epoch {self.epoch + 1}"
        )

    def on_train_end(self, logs: Any = None) -> None:
        self.progress.remove_task(self.task_id)
        self.progress.stop()


@contextlib.contextmanager
def show_progress() -> Iterator[ProgressBar]:
    """Yield the callback. It draws only during `fit`, since a download has a bar of its own."""
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    try:
        yield ProgressBar(progress)
    finally:
        progress.stop()
