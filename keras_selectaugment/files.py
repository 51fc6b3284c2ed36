"""Atomic file writes: an interrupted process leaves either the old content or the new."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

TEMPORARY_PREFIX = ".draft-"
"""The prefix of the temporary directory, which remains if the process is killed."""


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success."""
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=target.parent) as directory:
        temporary_path = Path(directory, target.name)
        yield temporary_path
        temporary_path.replace(target)
