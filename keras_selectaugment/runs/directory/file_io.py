"""Reading and writing a run's files. Every failure is one line that names the file."""

import contextlib
import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from keras_selectaugment.files import write_atomically

History = list[dict[str, float]]

_REQUIRED_COLUMNS = {"epoch", "loss", "augment_ratio", "seconds", "cpu_seconds"}


@contextlib.contextmanager
def write_run_file(path: Path) -> Iterator[Path]:
    """As `write_atomically`. The disk errors of HDF5 and TensorFlow become an `OSError`."""
    try:
        with write_atomically(path) as temporary_path:
            yield temporary_path
    except Exception as error:
        if not isinstance(error, OSError) and "No space left" not in str(error):
            raise
        raise OSError(
            f"{path} could not be written ({error}). The last checkpoint is kept: fix the cause "
            "and run the command again."
        ) from error


@contextlib.contextmanager
def explain_load_errors(path: Path, advice: str) -> Iterator[None]:
    """Name a corrupt file. The readers of zip and HDF5 files raise errors of many types."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"{path} cannot be loaded ({reason}). {advice}") from error


def write_json(path: Path, content: Any) -> None:
    with write_run_file(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def read_history(path: Path) -> History:
    """Read `history.csv`, also if a spreadsheet has saved it with semicolons and decimal commas."""
    try:
        table = pd.read_csv(path, sep=None, engine="python", dtype=str, encoding="utf-8-sig")
        if missing := _REQUIRED_COLUMNS - set(table):
            raise ValueError(f"the columns {sorted(missing)} are missing")
        table = table.replace(",", ".", regex=True).astype(float).sort_values("epoch")
        if table["epoch"].tolist() != list(range(1, len(table) + 1)):
            raise ValueError("epochs are missing")
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path} is no longer the history that the run wrote: {error}.") from error
    return [logs.dropna().to_dict() for _, logs in table.iterrows()]


def write_history(path: Path, history: History) -> None:
    with write_run_file(path) as temporary_path:
        pd.DataFrame(history).astype({"epoch": int}).to_csv(temporary_path, index=False)
