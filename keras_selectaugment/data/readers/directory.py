"""A directory of images: selecting its class directories or its tables, and joining them."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from keras_selectaugment.data import file_listing
from keras_selectaugment.data.readers import class_directories, parquet
from keras_selectaugment.data.readers.classes import clean_labels, encode_labels
from keras_selectaugment.data.readers.exports import read_table
from keras_selectaugment.data.readers.image_index import ImageIndex
from keras_selectaugment.data.readers.plain_table import LabelTable, UnrelatedTableError
from keras_selectaugment.data.readers.split_names import (
    describe_pooled_splits,
    infer_split,
    parse_split_name,
)
from keras_selectaugment.data.readers.table_files import TABLE_SUFFIXES
from keras_selectaugment.data.sources import (
    DirectoryLayout,
    Listing,
    Sample,
    Source,
    format_truncated_list,
    normalize_name,
)

_MAX_TABLES_PER_DIRECTORY = 10  # More are sidecar files, one for each image.


def _select_given_tables(labels: Path, paths: list[Path], index: ImageIndex) -> list[Path]:
    """Return `--labels` and, if it is the training split's, the same table of the other splits."""
    if not labels.exists():
        if matches := [path for path in paths if path.match(str(labels))]:
            return matches
        raise FileNotFoundError(f"There is no table {labels}.")
    labels = next((path for path in paths if path.samefile(labels)), labels)
    if index.infer_table_split(labels) != "train":
        return [labels]
    siblings = [
        path
        for path in paths
        if index.infer_table_split(path) in ("validation", "test")
        and path.suffix == labels.suffix
        and parse_split_name(path.stem)[1] == parse_split_name(labels.stem)[1]
    ]
    return [labels, *siblings]


def _read_tables(
    index: ImageIndex, other_files: list[Path], layout: DirectoryLayout
) -> tuple[list[LabelTable], dict[Path, ValueError]]:
    """Return the tables that name the images, and why the others cannot be used."""
    paths = [
        path
        for path in other_files
        if (path.suffix.lower() in TABLE_SUFFIXES or path.name == "annotations.xml")
        and "submission" not in path.stem.lower()
    ]
    counts = Counter((path.parent, path.suffix) for path in paths)
    paths = [p for p in paths if counts[p.parent, p.suffix] <= _MAX_TABLES_PER_DIRECTORY]
    if layout.labels:
        paths = _select_given_tables(Path(layout.labels).expanduser(), paths, index)
    tables, errors = [], {}
    for path in paths:
        try:
            tables.append(read_table(path, index, layout.file_column))
        except ValueError as error:
            if layout.labels and path == paths[0]:
                raise
            errors[path] = error
    return tables, errors


def _read_table_samples(
    table: LabelTable,
    index: ImageIndex,
    layout: DirectoryLayout,
    default_split: str | None,
    has_labels: bool,
) -> tuple[list[Sample], str]:
    """Return the samples of `table`, whose image may be None, and a description of its columns."""
    labels, label_columns = pd.Series("", table.cells.index), list[str]()
    if has_labels:
        labels, label_columns = table.read_labels(layout.label_column)
    splits = pd.Series([default_split] * len(labels), labels.index, object)
    split_column = table.find_split_column()
    if split_column and split_column not in label_columns:
        splits = table.read_splits(split_column, labels.ne("") | (not has_labels))
    groups, group_columns = table.read_groups(layout.group_column, label_columns)
    images = index.match_lines(table.path, table.cells[table.file_column], labels, splits)
    if len(missing := table.cells[table.file_column][[image is None for image in images]]):
        names = format_truncated_list(name[:200] for name in missing)
        table.notes.append(f"In {table.path.name}, but not in the directory: {names}.")
    columns: dict[str, list] = {
        "files": [table.file_column],
        "labels": label_columns,
        "splits": [split_column],
    }
    description = "; ".join(
        f"{meaning} in {format_truncated_list(map(repr, names))}"
        for meaning, names in (columns | {"groups": group_columns}).items()
        if any(names)
    )
    return list(map(Sample, images, labels, splits, groups)), f"{table.format_name}: {description}"


def _join_tables(
    tables: list[LabelTable],
    index: ImageIndex,
    layout: DirectoryLayout,
    has_labels: bool,
    notes: list[str],
) -> tuple[list[Sample], str]:
    """Return the samples of all `tables` whose image exists, and a description."""
    samples, paths = [], defaultdict(list)
    stems = {t.path.stem: infer_split(t.path.stem) if len(tables) > 1 else None for t in tables}
    for table in tables:
        split = stems[table.path.stem]
        table_samples, description = _read_table_samples(table, index, layout, split, has_labels)
        samples += table_samples
        is_inside = table.path.is_relative_to(index.root)
        paths[description].append(table.path.relative_to(index.root) if is_inside else table.path)
        notes += table.notes
    notes += describe_pooled_splits(stems)
    labels = clean_labels([sample.label for sample in samples], notes)
    samples = [s._replace(label=y) for s, y in zip(samples, labels, strict=True) if s.image]
    if lost := set(labels) - {sample.label for sample in samples} - {""}:
        raise ValueError(f"No image of {format_truncated_list(sorted(lost))} is in {index.root}.")
    return samples, " and ".join(
        f"{format_truncated_list(p)} ({text})" for text, p in paths.items()
    )


def _complete_table_samples(
    samples: list[Sample], index: ImageIndex, notes: list[str]
) -> list[Sample]:
    """Give each sample a split, and merge the lines that name one image in one split."""
    samples = [s for s in samples if s.label and s.split != "unlabelled"]
    split_names = {}  # of the directories that are splits, and not a class such as "train"
    for parent, label in {(s.image.parent, s.label) for s in samples if not s.split}:
        parts = map(normalize_name, reversed(parent.relative_to(index.root).parts))
        split_names[parent] = next((n for n in parts if infer_split(n) and n != label), "")
    splits = {name: infer_split(name) for name in split_names.values()}
    splits = splits if len(set(splits.values())) > 1 or any(s.split for s in samples) else {}
    notes += describe_pooled_splits(splits)
    labels: dict[Path, str] = {}
    unique = {}
    for sample in samples:
        if (label := labels.setdefault(sample.image, sample.label)) != sample.label:
            raise ValueError(
                f"{sample.image.relative_to(index.root)} is labelled {label} and {sample.label}. "
                "The command does not train multi-label classifiers: keep one label for each image."
            )
        split = sample.split or splits.get(split_names[sample.image.parent]) or "train"
        unique[sample.image, split] = sample._replace(split=split)
    if repeated := [
        path for path, count in Counter(path for path, _ in unique).items() if count > 1
    ]:
        names = format_truncated_list(path.relative_to(index.root) for path in repeated)
        notes.append(f"{len(repeated):,} files are listed in several splits: {names}.")
    return list(unique.values())


def _select_label_tables(tables: list[LabelTable], layout: DirectoryLayout) -> list[LabelTable]:
    """Return the tables with labels: one, or one for each split or directory."""
    column = (layout.label_column or "").split(",")[0]
    tables = (
        [table for table in tables if {column, layout.label_column} & set(table.cells)]
        or [table for table in tables if table.find_named_label_columns()]
        or [table for table in tables if table.find_label_candidates()]
    )
    keys = {(t.path.parent, infer_split(t.path.stem) and t.path.stem) for t in tables}
    have_splits = all(infer_split(table.path.stem) for table in tables)
    if len(keys) < len(tables) or (len({key[0] for key in keys}) < len(tables) and not have_splits):
        raise ValueError(
            f"Several tables name the images: {format_truncated_list(t.path for t in tables)}. "
            "Give the one with the labels of the training images as --labels."
        )
    return tables


def _merge_metadata(samples: list[Sample], table_samples: list[Sample]) -> list[Sample]:
    """Return the `samples` of class directories with the splits and groups that tables state."""
    lines = defaultdict(list)
    for line in table_samples:
        lines[line.image].append(line)
    return [
        sample._replace(split=line.split or sample.split, group=line.group or sample.group)
        for sample in samples
        for line in lines.get(sample.image, [sample])
    ]


def _merge_labels(
    samples: list[Sample], table_samples: list[Sample], path: Path, index: ImageIndex
) -> list[Sample]:
    """Return the `samples` of class directories, and those that only the table `path` labels."""
    labels = {sample.image: sample.label for sample in samples}
    pairs = {(s.label, labels[s.image]) for s in table_samples if s.label and s.image in labels}
    if not len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):
        raise ValueError(
            f"The directories and {path.name} give different classes. Give --labels {path} for "
            "the table's, or --class-level 1 for the directories'."
        )
    class_names = {name: name for name in labels.values()} | dict(pairs)
    return samples + [
        Sample(
            image,
            class_names[label],
            split or index.infer_directory_split(image.parent) or "train",
            group,
        )
        for image, label, split, group in dict.fromkeys(table_samples)
        if image not in labels and label in class_names
    ]


def _apply_tables(
    samples: list[Sample],
    tables: list[LabelTable],
    index: ImageIndex,
    layout: DirectoryLayout,
    notes: list[str],
) -> tuple[list[Sample], str]:
    """Return the `samples` of class directories completed by `tables`, and a description."""
    description = "class directories"
    # images_1 and images_2 may be the parts of one large directory, not classes.
    are_parts = len({re.sub(r"(?<=\D)\d+$", "", sample.label) for sample in samples}) == 1
    candidates = [t for t in tables if t.find_named_label_columns() or t.find_label_candidates()]
    label_tables = [table for table in candidates if are_parts or table.find_named_label_columns()]
    if layout.class_level:
        label_tables = []
    if label_tables:
        table_samples, columns = _join_tables(label_tables, index, layout, True, [])
        samples = _merge_labels(samples, table_samples, label_tables[0].path, index)
        description += f" and {columns}"
    if unused := [table.path.name for table in candidates if table not in label_tables]:
        notes.append(f"No label is read from {format_truncated_list(unused)}.")

    has_split_tables = len({infer_split(table.path.stem) for table in tables} - {None}) > 1
    metadata_tables = [
        table
        for table in tables
        if has_split_tables
        or table.find_split_column()
        or table.find_group_columns(layout.group_column)
    ]
    if metadata_tables:
        table_samples, columns = _join_tables(metadata_tables, index, layout, False, notes)
        samples = _merge_metadata(samples, table_samples)
        description += f" and {columns}" * (metadata_tables != label_tables)
    elif layout.group_column not in (None, "none"):
        raise ValueError(f"--group-column needs a table that names the images in {index.root}.")
    return list(dict.fromkeys(samples)), description


def _read_samples(
    index: ImageIndex, other_files: list[Path], layout: DirectoryLayout, notes: list[str]
) -> tuple[list[Sample], str, bool]:
    """Return the samples, a description, and whether the class names are from tables."""
    tables, errors = _read_tables(index, other_files, layout)
    samples, directory_notes = list[Sample](), list[str]()
    if not (layout.labels or layout.label_column):
        try:
            samples = class_directories.read_class_directories(
                index.root, index.images, other_files, layout, directory_notes
            )
        except ValueError:
            if layout.class_level or not tables:
                raise
    class_count = len({sample.label for sample in samples})
    uses_tables = class_count < 2 and bool(layout.labels or not layout.class_level)
    for path, error in errors.items():
        is_unrelated = isinstance(error, UnrelatedTableError)
        if uses_tables and tables and not is_unrelated and index.infer_table_split(path):
            raise error  # Skipping it would lose a split.
        if not is_unrelated or (uses_tables and not tables):
            notes.append(str(error))
    if uses_tables and (label_tables := _select_label_tables(tables, layout)):
        samples, description = _join_tables(label_tables, index, layout, True, notes)
        if not (samples := _complete_table_samples(samples, index, notes)):
            raise ValueError(f"Every label is empty in {description}.")
        samples = class_directories.group_by_parent_directory(samples, layout.group_by_directory)
        return samples, description, True
    if uses_tables and tables and not samples:
        raise ValueError(f"{tables[0].path} names the images, but has no column of labels.")
    notes += directory_notes
    return *_apply_tables(samples, tables, index, layout, notes), False


def read_directory(root: Path, layout: DirectoryLayout) -> Source:
    """Read the directory `root`, or a single Parquet file."""
    root, files = (root.parent, [root]) if root.is_file() else (root, file_listing.list_files(root))
    # This order does not depend on the file system, on Unicode normalization or on case.
    files = sorted(files, key=lambda path: (normalize_name(path).casefold(), path))
    if dangling := [path for path in files if not path.exists()]:
        raise ValueError(f"Fix or remove these dangling links: {format_truncated_list(dangling)}.")
    images = list(filter(file_listing.is_image, files))
    other_files = sorted(set(files) - set(images))
    shards = [path for path in other_files if path.suffix == ".parquet"]
    if not layout.labels and (shards := list(filter(parquet.find_image_columns, shards))):
        return parquet.read_parquet_images(root, shards, layout)

    notes: list[str] = []
    samples, description, from_table = _read_samples(
        ImageIndex(root, images), other_files, layout, notes
    )
    samples = [sample for sample in samples if sample.split != "unlabelled"]
    if not samples:
        raise ValueError(
            f"{' '.join(notes)} {root} needs a directory of images for each of two or more "
            "classes, or a table of file names and labels (--labels).".strip()
        )
    positions = {image: position for position, image in enumerate(images)}
    samples.sort(key=lambda sample: positions[sample.image])
    paths, labels, splits, groups = zip(*samples, strict=True)
    indices, class_names = encode_labels(
        np.array(labels), None if from_table else sorted(set(labels))
    )
    names = np.array([normalize_name(path.relative_to(root).as_posix()) for path in paths])
    listing = Listing(
        np.array(paths, object), indices, names, np.array(groups, object), np.array(splits)
    )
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
    return Source(listing, class_names, 3, description, notes)
