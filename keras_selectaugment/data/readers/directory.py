"""What a directory of images holds: class directories, label tables, or another task's data.

Masks and detection annotations are recognized, so that they are not read as classes.
"""

import contextlib
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from keras_selectaugment.data import file_listing, sources
from keras_selectaugment.data.decoding import UnreadableImageError, open_image
from keras_selectaugment.data.readers import parquet
from keras_selectaugment.data.readers.class_directories import read_class_directories
from keras_selectaugment.data.readers.image_index import ImageIndex
from keras_selectaugment.data.readers.plain_table import LabelTable, UnrelatedTableError
from keras_selectaugment.data.readers.table_files import TABLE_SUFFIXES
from keras_selectaugment.data.readers.table_set import TableSet
from keras_selectaugment.data.readers.targets import encode_targets
from keras_selectaugment.data.sources import DirectoryLayout, Sample, format_truncated_list

_MIN_MASK_SHARE = 0.1  # of all images, in the directories of one name
_MIN_AGREEMENT = 0.8  # the fraction of the inspected files for which a property must hold
_INSPECTED_COUNT = 10
_MIN_MASK_FLATNESS, _MAX_PHOTO_FLATNESS = 0.75, 0.4
_MIN_PURITY = 0.97
_JPEG_RINGING = 16  # in uint8 levels

# The suffix of each format's files, and a pattern of their first bytes.
_ANNOTATION_FORMATS = {
    "YOLO": (".txt", rb"\A\d+( +[01]?\.\d+(e-\d+)?| +[01]\b){4,}"),
    "COCO": (".json", rb'\A\s*\{(?=.*"(licenses|categories|images)")(?=.*"(file_name|bbox)")'),
    "Pascal VOC": (".xml", rb"<annotation[ >].*<bndbox>"),
}


class _Texture(NamedTuple):
    flatness: float  # the fraction of the pixels that equal their right and lower neighbours
    is_pure: bool  # Nearly every pixel has the value of such a pixel, unlike in a smooth drawing.
    aspect_ratio: float


def _read_texture(path: Path) -> _Texture:
    with open_image(path) as image:
        subsampled = image.resize(np.minimum(image.size, 128).tolist(), Image.Resampling.NEAREST)
        pixels = np.atleast_3d(subsampled).astype("float64")
        if image.format == "JPEG":
            pixels = pixels.clip(_JPEG_RINGING, 255 - _JPEG_RINGING)
        values = pixels @ 256.0 ** np.arange(pixels.shape[2])
        is_flat = (values == np.roll(values, -1, 0)) & (values == np.roll(values, -1, 1))
        is_pure = bool(np.isin(values, values[is_flat]).mean() >= _MIN_PURITY)
        return _Texture(is_flat.mean(), is_pure, round(image.width / image.height, 1))


def _is_simpler(mask: _Texture, image: _Texture) -> bool:
    is_simpler = image.flatness < _MAX_PHOTO_FLATNESS or (mask.is_pure and not image.is_pure)
    return is_simpler and mask.aspect_ratio == image.aspect_ratio


def _compute_sample_keys(paths: list[Path]) -> list[tuple[str, ...]]:
    """Return each name's numbers, or else its words, except those that all the names have."""
    tokens = [re.findall(r"\d+|[^\W\d_]+", path.stem.casefold()) for path in paths]
    common = set.intersection(*map(set, tokens))
    tokens = [[token for token in each if token not in common] for each in tokens]
    return [tuple(t.lstrip("0") for t in each if t.isdigit()) or tuple(each) for each in tokens]


def _find_mask_pair(masks: list[Path], others: list[Path]) -> tuple[Path, Path] | None:
    """Return a mask and its image, if most `masks` are masks of equally named `others`."""
    images = dict(zip(_compute_sample_keys(others), others, strict=True))
    keys, pairs = _compute_sample_keys(masks), {}
    indices = np.unique(np.linspace(0, len(masks) - 1, _INSPECTED_COUNT).astype(int))
    for index in indices:
        with contextlib.suppress(UnreadableImageError):  # Decoding reports all such files at once.
            if (image := images.get(keys[index])) is None:
                continue
            mask = _read_texture(masks[index])
            if mask.flatness > _MIN_MASK_FLATNESS and _is_simpler(mask, _read_texture(image)):
                pairs[masks[index], image] = mask.flatness
    # Single-coloured images alone may be a class, such as blank frames.
    is_found = len(pairs) >= _MIN_AGREEMENT * len(indices) and min(pairs.values()) < 1
    return next(iter(pairs)) if is_found else None


def _check_no_masks(root: Path, images: list[Path]) -> None:
    """Raise if the directories of some name hold the segmentation masks of the other `images`."""
    names = [set(image.relative_to(root).parts[:-1]) for image in images]
    for name, count in Counter(name for each in names for name in sorted(each)).items():
        if _MIN_MASK_SHARE * len(images) <= count < len(images):
            masks = [image for image, each in zip(images, names, strict=True) if name in each]
            others = [image for image, each in zip(images, names, strict=True) if name not in each]
            if pair := _find_mask_pair(masks, others):
                mask, image = (path.relative_to(root) for path in pair)
                raise ValueError(
                    f"{root} holds segmentation masks, such as {mask} for {image}, and the command "
                    "trains only classifiers. Train on them in Python: model = "
                    'ksa.SelectAugment(network); model.compile("adam", '
                    '"sparse_categorical_crossentropy"); model.fit(images, masks). If the '
                    "directories are classes, give --class-level 1."
                )


def _find_annotations(paths: list[Path]) -> str | None:
    """Return the object-detection format of some of `paths` with an example, or None."""
    for name, (suffix, pattern) in _ANNOTATION_FORMATS.items():
        candidates = [path for path in paths if path.suffix.lower() == suffix and path.is_file()]
        for path in candidates[:: len(candidates) // 50 + 1]:
            with path.open("rb") as file:
                if re.search(pattern, file.read(2**14).removeprefix(b"\xef\xbb\xbf"), re.DOTALL):
                    return f"{name} annotations for object detection, such as {path}"
    return None


def _explain_missing_classes(root: Path, tables: list[LabelTable], other_files: list[Path]) -> str:
    """Return why the files under `root` have no classes, or "" if they do not show it."""
    if annotations := _find_annotations(other_files):
        return (
            f"{root} holds {annotations}, and the command trains only classifiers. Export one "
            "class for each image: Folder Structure in Roboflow, or ImageNet in CVAT."
        )
    if any(path.name == "synsets.txt" for path in other_files):
        return (
            f"{root} is CVAT's ImageNet export without its images. Export it with Save images on."
        )
    if tables:
        advice = "".join(
            f" Its column {name!r} holds groups; if they are classes, give --label-column {name}."
            for name in tables[0].find_group_columns()[:1]
        )
        return f"{tables[0].path} names the images, but has no column of labels.{advice}"
    return ""


def _read_samples(table_set: TableSet, other_files: list[Path]) -> tuple[list[Sample], str, bool]:
    """Return the samples, a description, and whether the class names are from tables."""
    index, layout = table_set.index, table_set.layout
    tables, notes = table_set.tables, table_set.notes
    name = layout.group_column
    if name not in (None, "none") and all(name not in t.cells for t in tables):
        if not tables:
            raise ValueError(f"--group-column needs a table that names the images in {index.root}.")
        tables[0].check_column(name, "--group-column")
    samples, directory_notes, directory_error = list[Sample](), list[str](), None
    needs_table = layout.label_column or layout.task in sources.TASK_NAMES[1:]
    has_label_option = needs_table or (layout.labels and table_set.select_label_tables())
    if not has_label_option:
        try:
            if not (layout.class_level or index.is_legacy):
                _check_no_masks(index.root, index.images)
            samples = read_class_directories(index, other_files, layout, directory_notes)
        except ValueError as error:  # A table may still give the labels.
            directory_error = error
    has_classes = len({sample.label for sample in samples}) > 1
    uses_tables = not has_classes and bool(layout.labels or not layout.class_level)
    for path, table_error in table_set.errors.items():
        is_unrelated = isinstance(table_error, UnrelatedTableError)
        if uses_tables and tables and not is_unrelated and index.infer_table_split(path):
            raise table_error  # Skipping it would lose a split.
        if not is_unrelated or (uses_tables and not tables):
            notes.append(str(table_error))
    if uses_tables and (label_tables := table_set.select_label_tables()):
        return *table_set.read_samples(label_tables), True
    unlabelled_tables = tables if uses_tables and not directory_error else []
    if has_classes:
        if annotations := _find_annotations(other_files):
            notes.append(f"The classes are the directories, and not those of the {annotations}.")
    elif explanation := _explain_missing_classes(index.root, unlabelled_tables, other_files):
        if not samples:
            raise ValueError(explanation)
        notes.append(explanation)  # One class suffices for `evaluate`.
    if directory_error:
        raise directory_error
    notes += directory_notes
    return *table_set.apply_tables(samples), False


def read_directory(root: Path, layout: DirectoryLayout, is_legacy: bool = False) -> sources.Source:
    """Read the directory `root`, or a single Parquet file. See `DecodeConfig.legacy_reading`."""
    root, files = (root.parent, [root]) if root.is_file() else (root, file_listing.list_files(root))
    # This order does not depend on the file system, on Unicode normalization or on case.
    files = sorted(files, key=lambda path: (sources.normalize_name(path).casefold(), path))
    if dangling := [path for path in files if not path.exists()]:
        raise ValueError(f"Fix or remove these dangling links: {format_truncated_list(dangling)}.")
    images = list(filter(file_listing.is_image, files))
    other_files = sorted(set(files) - set(images))
    shards = [path for path in other_files if path.suffix == ".parquet"]
    if not layout.labels and (shards := list(filter(parquet.find_image_columns, shards))):
        return parquet.read_parquet_images(root, shards, layout, is_legacy)

    table_set = TableSet(ImageIndex(root, images, is_legacy), other_files, layout)
    samples, description, from_table = _read_samples(table_set, other_files)
    samples, notes = [s for s in samples if s.split != "unlabelled"], table_set.notes
    if not samples:
        raise ValueError(
            f"{' '.join(notes)} {root} needs a directory of images for each of two or more "
            "classes, or a table of file names and labels (--labels).".strip()
        )
    positions = {image: position for position, image in enumerate(images)}
    samples.sort(key=lambda sample: positions[sample.image])
    paths, labels, splits, groups = zip(*samples, strict=True)
    directory_names = None if from_table else sorted(set(labels))
    indices, class_names, targets = encode_targets(labels, directory_names)
    names = np.array([sources.normalize_name(path.relative_to(root).as_posix()) for path in paths])
    items, split_names = np.array(paths, object), np.array(splits)
    listing = sources.Listing(items, indices, names, np.array(groups, object), split_names)
    for reason, excluded in (
        ("have no class", sorted(set(images) - set(paths))),
        ("are not images", [p for p in other_files if p.suffix.lower() not in TABLE_SUFFIXES]),
    ):
        if excluded:
            excluded_names = format_truncated_list(path.relative_to(root) for path in excluded)
            notes.append(f"Left out, since they {reason}: {excluded_names}.")
    description = f"Read from {description}."
    if group_names := sorted(set(groups) - {""}):
        examples = format_truncated_list(group_names, 3)
        description += f" No held-out split divides any of {len(group_names):,} groups: {examples}."
    are_numbers = all(re.fullmatch(r"-?[\d.,]+", name) for name in class_names)
    if from_table and are_numbers and len(class_names) > 2 and not (targets or layout.task):
        description += (
            " The numbers are read as classes. If they are amounts, give --task regression."
        )
    return sources.Source(listing, class_names, 3, description, notes, targets=targets)
