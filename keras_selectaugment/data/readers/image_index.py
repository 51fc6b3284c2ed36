"""Which image files a table cell refers to."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandas as pd

from keras_selectaugment.data.file_listing import IMAGE_SUFFIXES
from keras_selectaugment.data.readers.split_names import infer_split
from keras_selectaugment.data.sources import format_truncated_list, normalize_name

_UPLOAD_PREFIX = re.compile(r"(^|upload/\d+/)[0-9a-f]{8}-")  # Label Studio adds it to a name.


def strip_image_suffix(name: str) -> str:
    stem, suffix = posixpath.splitext(name)
    return stem if suffix.lower() in IMAGE_SUFFIXES else name


def _compute_keys(path: str) -> tuple[str, ...]:
    """Return the lookup keys of `path`, from exact to loose.

    A loose key ignores the case, the leading zeros that spreadsheets drop, and the spaces that
    uploads replace.
    """
    loose = re.sub(r"(^|/)0+(?=\d)", r"\1", path.casefold().replace(" ", "_"))
    return path, strip_image_suffix(path), loose, strip_image_suffix(loose)


def _iterate_paths(cell: str) -> Iterator[str]:
    """Yield the paths that `cell` may encode, starting with the literal one."""
    path = re.sub(r"^'(?=[=+@-])|(?<=\d)\.0$", "", normalize_name(cell).replace("\\", "/"))
    yield path
    path = re.sub(r"^.*/local-files/\?d=", "", path)  # Label Studio's local storage
    path = normalize_name(unquote(path.partition("?")[0]))  # a signed URL
    yield path
    yield _UPLOAD_PREFIX.sub("", path)


def has_image_suffix(cell: str) -> bool:
    return any(strip_image_suffix(path) != path for path in _iterate_paths(cell))


class ImageIndex:
    """The images under `root`, indexed by every trailing part of their paths.

    `is_legacy` is `DecodeConfig.legacy_reading`.
    """

    def __init__(self, root: Path, images: list[Path], is_legacy: bool = False) -> None:
        self.root, self.images, self.is_legacy = root, images, is_legacy
        parents = {image.parent for image in images}
        names = {name for parent in parents for name in parent.relative_to(root).parts}
        self._directory_names = {normalize_name(name).casefold() for name in names}
        self._splits = {parent: self._infer_directory_split(parent) for parent in parents}

    @cached_property
    def _indices(self) -> list[dict[str, list[Path]]]:
        """One dictionary for each of `_compute_keys`, built only if a table needs it."""
        indices: list[dict[str, list[Path]]] = [defaultdict(list) for _ in _compute_keys("")]
        for image in self.images:
            parts = normalize_name(image.relative_to(self.root).as_posix()).split("/")
            for start in range(len(parts)):
                for index, key in zip(indices, _compute_keys("/".join(parts[start:])), strict=True):
                    index[key].append(image)
        return indices

    @cached_property
    def _upload_names(self) -> dict[str, list[Path]]:
        """The images by the name that Django, and so Label Studio, gives them in an upload."""
        images = defaultdict(list)
        for image in [] if self.is_legacy else self.images:
            name = normalize_name(image.name).strip().replace(" ", "_")
            images[re.sub(r"[^-\w.]", "", name)].append(image)
        return images

    def find_images(
        self, cell: str, parents: Collection[Path] | None = None
    ) -> tuple[list[Path], bool]:
        """Return the images in `parents` that match `cell` best, and whether the match is exact.

        Leading directories are ignored only if they do not exist here, so `test/1.png` never
        matches `train/1.png`.
        """
        for path in dict.fromkeys(_iterate_paths(cell)):
            parts = path.split("/")
            for start in range(len(parts)):
                keys = _compute_keys("/".join(parts[start:]))
                for level, (index, key) in enumerate(zip(self._indices, keys, strict=True)):
                    images = index.get(key, [])
                    if images := [i for i in images if i.parent in parents] if parents else images:
                        return images, level == 0 or (level == 1 and key == keys[0])
                is_last_directory = start == len(parts) - 2
                if is_last_directory and parts[start].casefold() in self._directory_names:
                    break
        images = self._upload_names.get(parts[-1], []) if _UPLOAD_PREFIX.search(cell) else []
        return [image for image in images if not parents or image.parent in parents], False

    def _infer_directory_split(self, directory: Path) -> str | None:
        """Return the split that the innermost split directory of `directory` names, or None."""
        if not directory.is_relative_to(self.root):
            return None
        parts = directory.relative_to(self.root).parts
        return next(filter(None, map(infer_split, reversed(parts))), None)

    def get_split(self, image: Path) -> str | None:
        return self._splits[image.parent]

    def infer_table_split(self, path: Path) -> str | None:
        """Return the split that the name or the directory of the table `path` states, or None."""
        return infer_split(path.stem) or self._infer_directory_split(path.parent)

    def match_lines(
        self, path: Path, cells: pd.Series, labels: pd.Series, splits: pd.Series
    ) -> list[Path | None]:
        """Return the image of each of the `cells` of the table `path`, or None if it is missing.

        A table in a directory of images labels only those. An image that one cell matches exactly
        is not matched loosely by another.
        """
        table_split, scope = self.infer_table_split(path), path.parent
        parents = {parent for parent in self._splits if parent.is_relative_to(scope)}
        # Kaggle numbers the files of train/ and test/ alike, so test.csv never labels train/1.png.
        has_own_directory = table_split and table_split in self._splits.values()

        def match_line(line: int, cell: str, label: str, split: str | None) -> tuple[Any, bool]:
            images, is_exact = self.find_images(cell, None if "../" in cell else parents)
            if has_own_directory and not re.search(r"[/\\]", cell):
                images = [i for i in images if self.get_split(i) in (table_split, split, None)]
            for is_preferred in (
                lambda image: self.get_split(image) == (split or table_split or ""),
                lambda image: image == scope / cell,
                lambda image: normalize_name(image.parent.name) == label,
            ):
                if len(images) > 1:
                    images = list(filter(is_preferred, images)) or images
            if len(images) > 1:
                raise ValueError(
                    f"{cell} in line {line} of {path} may be any of "
                    f"{format_truncated_list(images)}. Write paths in the table, or move it into "
                    "the directory of its images."
                )
            return next(iter(images), None), is_exact

        matches = list(map(match_line, cells.index, cells, labels, splits))
        exact = {image for image, is_exact in matches if is_exact}
        return [image if is_exact or image not in exact else None for image, is_exact in matches]
