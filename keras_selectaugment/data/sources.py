"""What a reader takes and returns, before any image is decoded."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_selectaugment.augment.pixel_range import ValueRange

UNLABELLED = -1
TASK_NAMES = ("classification", "multi-label", "regression")
SPLIT_NAMES = ("train", "validation", "test")

type Label = str | frozenset[str] | tuple[tuple[str, float], ...]
"""A class, or "" for no label; a set of tags; or the name and the value of each measurement."""


@dataclass(frozen=True)
class DirectoryLayout:
    """The command's options that resolve an ambiguous directory of images. None means inferred."""

    labels: str | Path | None = None
    label_column: str | None = None
    file_column: str | None = None
    group_column: str | None = None
    class_level: int | None = None
    group_by_directory: bool | None = None
    task: str | None = None


class Sample(NamedTuple):
    """What class directories or a table state about one file."""

    image: Any  # a `Path`, or None for a table's line whose file is missing
    label: Any  # a `Label`
    split: str | None
    group: str


class Listing(NamedTuple):
    """Samples, as arrays of equal length."""

    items: np.ndarray  # objects: uint8 arrays `(H, W, C)`, or of type `EncodedImage`
    labels: np.ndarray  # class indices, or `UNLABELLED`
    names: np.ndarray
    group_names: np.ndarray  # "" for a sample in no group
    split_names: np.ndarray  # elements of `SPLIT_NAMES`

    def take(self, indices: np.ndarray) -> "Listing":
        return Listing(*(column[indices] for column in self))


class Targets(NamedTuple):
    """The labels of a task other than classification."""

    task: str
    values: np.ndarray  # float32 (samples, names): measurements, or 1 for each tag


@dataclass
class Source:
    """A reader's result."""

    listing: Listing
    class_names: list[str]
    channel_count: int
    description: str  # the format, and the tables and columns that were read
    notes: list[str] = field(default_factory=list)
    value_ranges: dict[str, ValueRange] | None = None  # None if the items are encoded images
    targets: Targets | None = None  # if there are any, `listing.labels` are indices of their rows


def format_truncated_list(
    values: Iterable[object], max_count: int = 5, separator: str = ", "
) -> str:
    """Join the first `max_count` values, and count the rest."""
    values = list(values)
    suffix = f" and {len(values) - max_count:,} more" if len(values) > max_count else ""
    return separator.join(map(normalize_name, values[:max_count])) + suffix


def normalize_name(name: object) -> str:
    """Return `name` as valid Unicode in NFC. macOS stores file names in NFD."""
    text = str(name).encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)
