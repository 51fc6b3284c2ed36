"""Reading and writing a run's files. Every failure is one line that names the file."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_selectaugment.files import write_atomically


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
