"""The user's files under a directory, and which of them are images."""

import os
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from keras_selectaugment.data.decoding import FORMATS, UnreadableImageError, open_image
from keras_selectaugment.data.outputs import is_unmodified_output, list_outputs
from keras_selectaugment.data.sources import normalize_name

# Archivers, Synology and Windows store thumbnails and deleted files under these names.
_IGNORED_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
_CANON_SUFFIXES = (".cr2", ".cr3", ".crw")
_RAW_SUFFIXES = {*_CANON_SUFFIXES, ".arw", ".dng", ".nef", ".orf", ".pef", ".raf", ".rw2", ".srw"}
IMAGE_SUFFIXES = {
    *(suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS),
    *_RAW_SUFFIXES,
    *(".avif", ".dcm", ".jxl"),
}
"""A file with one of these extensions is an image, so failing to decode it is an error."""


def list_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the visible files in sorted order, following links that do not form a cycle.

    Run directories and the command's outputs are skipped, except a table that the user has edited.
    """
    is_run = (directory / "settings.json").exists() and (directory / "class_names.json").exists()
    if directory.resolve() in ancestors or is_run:
        return
    outputs = list_outputs(directory)
    for name in sorted(os.listdir(directory)):
        path = directory / name
        if name.startswith((".", "~$")) or name in _IGNORED_NAMES:
            continue
        is_output = normalize_name(name) in outputs
        if is_output and (path.suffix != ".csv" or is_unmodified_output(path)):
            continue
        if path.is_dir():
            yield from list_files(path, (*ancestors, directory.resolve()))
        else:
            yield path


def is_image(path: Path) -> bool:
    """Decide by the extension, else by the header. A raw file that has a JPEG is not counted."""
    if (suffix := path.suffix.lower()) in _RAW_SUFFIXES:
        return not any(path.with_suffix(jpeg).exists() for jpeg in (".jpg", ".JPG", ".jpeg"))
    if suffix in IMAGE_SUFFIXES or not path.is_file():
        return suffix in IMAGE_SUFFIXES
    try:
        with open_image(path):
            return True
    except UnreadableImageError:
        return False
