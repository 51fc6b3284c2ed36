"""Terminal output. Rich's markup is disabled, because names and paths are user input."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
_error_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def _escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, since a file name may contain them."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)


def print_lines(*lines: object, is_error: bool = False) -> None:
    target = _error_console if is_error else console
    for line in lines:
        text = os.fsencode(str(line)).decode(errors="backslashreplace")
        target.print(_escape_control_characters(text))


def print_table(rows: Sequence[Sequence[str]], title: str | None = None) -> None:
    """Print `rows`, of which the first is the header."""
    table = Table(title=title, box=box.SIMPLE_HEAD)
    for heading in rows[0]:
        table.add_column(_escape_control_characters(heading), overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(_escape_control_characters, row))
    console.print(table, soft_wrap=False)


def build_progress() -> Progress:
    """Return a progress display that is shown only in a terminal."""
    return Progress(console=console, transient=True, disable=not console.is_terminal)


class ProgressBar(keras.callbacks.Callback):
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
        description = f"epoch {self.epoch + 1}"
        self.progress.update(self.task_id, completed=completed, description=description)

    def on_train_end(self, logs: Any = None) -> None:
        self.progress.remove_task(self.task_id)
        self.progress.stop()


@contextlib.contextmanager
def show_progress() -> Iterator[ProgressBar]:
    """Yield the callback. It draws only during `fit`, since a download has a bar of its own."""
    progress = build_progress()
    try:
        yield ProgressBar(progress)
    finally:
        progress.stop()
