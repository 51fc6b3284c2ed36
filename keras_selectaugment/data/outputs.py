"""The command's output files, which never overwrite the user's and are not read as data."""

import csv
import hashlib
import io
import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from keras_selectaugment.data.sources import normalize_name
from keras_selectaugment.files import write_atomically

MANIFEST = ".selectaugment"
"""A file in each output directory, with a line of SHA-256 and name for each file written."""


def _compute_entry(path: Path) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {normalize_name(path.name)}"


def _read_entries(directory: Path) -> list[str]:
    manifest = directory / MANIFEST
    return manifest.read_text("utf-8", "replace").splitlines() if manifest.is_file() else []


def list_outputs(directory: Path) -> set[str]:
    return {entry.partition(" ")[2] for entry in _read_entries(directory)}


def is_unmodified_output(path: Path) -> bool:
    return path.is_file() and _compute_entry(path) in _read_entries(path.parent)


def _is_available(path: Path) -> bool:
    return not path.is_symlink() and (not path.exists() or is_unmodified_output(path))


def check_path_available(path: Path) -> None:
    """Raise `FileExistsError` unless `path` is unused or an unmodified output."""
    if not _is_available(path):
        raise FileExistsError(
            f"{path} exists, and is not a file as this command wrote it. Choose another --out."
        )


def check_outside(data: str | Path, output_path: str | Path) -> None:
    data = Path(data).expanduser()
    if data.is_dir() and Path(output_path).expanduser().resolve().is_relative_to(data.resolve()):
        raise ValueError(f"{output_path} is inside the data directory. Choose an --out outside it.")


def save_output(path: Path, write: Callable[[Path], object]) -> Path:
    """Call `write` to create `path`, with a numeric suffix if it is taken. Return the path used."""
    alternatives = (path.with_stem(f"{path.stem}-{index}") for index in itertools.count(2))
    path = next(filter(_is_available, itertools.chain([path], alternatives)))
    with write_atomically(path) as temporary_path:
        write(temporary_path)
        if (entry := _compute_entry(temporary_path)) not in _read_entries(path.parent):
            with (path.parent / MANIFEST).open("a", encoding="utf-8") as manifest:
                print(entry, file=manifest)
    return path


def save_text(path: Path, text: str) -> Path:
    return save_output(path, lambda target: target.write_text(text, "utf-8"))


def save_csv(path: Path, rows: Iterable[Iterable[object]], encoding: str, newline: str) -> Path:
    csv.writer(buffer := io.StringIO(), lineterminator=newline).writerows(rows)
    return save_output(path, lambda target: target.write_bytes(buffer.getvalue().encode(encoding)))


def escape_cell(cell: str) -> str:
    """Prefix an apostrophe to a `cell` that a spreadsheet would read as a formula."""
    is_formula = cell.lstrip(" \t\r\n").startswith(tuple("=+-@"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"-\d+", cell) else cell
