"""A directory of images: selecting its class directories or its tables, and joining them."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from keras_selectaugment.data import file_listing
from keras_selectaugment.data.readers import class_directories, other_tasks, parquet
from keras_selectaugment.data.readers.exports import read_table
from keras_selectaugment.data.readers.image_index import ImageIndex
from keras_selectaugment.data.readers.plain_table import LabelTable, UnrelatedTableError
from keras_selectaugment.data.readers.split_names import (
    describe_pooled_splits,
    infer_split,
    parse_split_name,
)
from keras_selectaugment.data.readers.table_files import TABLE_SUFFIXES
from keras_selectaugment.data.readers.targets import clean_labels, encode_targets
from keras_selectaugment.data.sources import (
    TASK_NAMES,
    DirectoryLayout,
    Listing,
    Sample,
    Source,
    format_truncated_list,
    normalize_name,
)

_MAX_TABLES_PER_DIRECTORY = 10  # More are sidecar files, one for each image.
_SHARD_SUFFIX = re.compile(r"[-_]\d+-of-\d+$")  # as in data-00001-of-00003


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
    counts = Counter((p.parent, p.suffix) for p in paths if not _SHARD_SUFFIX.search(p.stem))
    paths = [p for p in paths if counts[p.parent, p.suffix] <= _MAX_TABLES_PER_DIRECTORY]
    given_paths = []
    if layout.labels:
        given_paths = _select_given_tables(Path(layout.labels).expanduser(), paths, index)
        paths = given_paths + [p for p in paths if p not in given_paths and not index.is_legacy]
    tables, errors = [], {}
    for path in paths:
        try:
            table = read_table(path, index, layout)
        except ValueError as error:
            if path in given_paths[:1]:
                raise
            if path in given_paths or not layout.labels:
                errors[path] = error
            continue
        # Beside `--labels`, another table can only add groups.
        if path in given_paths or not layout.labels or table.has_only_groups():
            tables.append(table)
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
        labels, label_columns = table.read_labels(layout)
    splits = pd.Series([default_split] * len(labels), labels.index, object)
    split_column = table.find_split_column()
    if split_column and split_column not in label_columns:
        splits = table.read_splits(split_column, labels.ne("") | (not has_labels))
    groups, group_columns = table.read_groups(label_columns)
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
    labels = clean_labels([sample.label for sample in samples], layout.task, notes)
    samples = [s._replace(label=y) for s, y in zip(samples, labels, strict=True) if s.image]
    lost = set(labels) - {sample.label for sample in samples} - {""}
    if names := sorted(label for label in lost if isinstance(label, str)):
        raise ValueError(f"No image of {format_truncated_list(names)} is in {index.root}.")
    return samples, " and ".join(
        f"{format_truncated_list(p)} ({text})" for text, p in paths.items()
    )


def _complete_table_samples(
    samples: list[Sample], index: ImageIndex, notes: list[str]
) -> list[Sample]:
    """Give each sample a split, and merge the lines that name one image in one split."""
    samples = [s for s in samples if s.label != "" and s.split != "unlabelled"]
    split_names = {}  # of the directories that are splits, and not a class such as "train"
    for parent, label in {(s.image.parent, s.label) for s in samples if not s.split}:
        parts = map(normalize_name, reversed(parent.relative_to(index.root).parts))
        split_names[parent] = next((n for n in parts if infer_split(n) and n != label), "")
    splits = {name: infer_split(name) for name in split_names.values()}
    splits = splits if len(set(splits.values())) > 1 or any(s.split for s in samples) else {}
    notes += describe_pooled_splits(splits)
    labels: dict[Path, Any] = {}
    unique = {}
    for sample in samples:
        if isinstance(label := labels.setdefault(sample.image, sample.label), frozenset):
            labels[sample.image] |= sample.label
        elif label != sample.label:
            raise ValueError(
                f"{sample.image.relative_to(index.root)} is labelled {label} and {sample.label}. "
                "Keep one label for each image or, if both are right, give --task multi-label."
            )
        split = sample.split or splits.get(split_names[sample.image.parent]) or "train"
        unique[sample.image, split] = sample._replace(split=split)
    if repeated := [
        path for path, count in Counter(path for path, _ in unique).items() if count > 1
    ]:
        names = format_truncated_list(path.relative_to(index.root) for path in repeated)
        notes.append(f"{len(repeated):,} files are listed in several splits: {names}.")
    return [sample._replace(label=labels[sample.image]) for sample in unique.values()]


def _select_label_tables(tables: list[LabelTable], layout: DirectoryLayout) -> list[LabelTable]:
    """Return the tables with labels: one, its shards, or one for each split or directory."""
    column = (layout.label_column or "").split(",")[0]
    tables = (
        [table for table in tables if {column, layout.label_column} & set(table.cells)]
        or [table for table in tables if table.find_named_label_columns()]
        or [table for table in tables if table.find_label_candidates()]
    )
    if all(t.format_name == "Vertex AI" and t.path.suffix == ".jsonl" for t in tables) or (
        all(_SHARD_SUFFIX.search(table.path.stem) for table in tables)
    ):
        return tables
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
        t for t in tables if has_split_tables or t.find_split_column() or t.find_group_columns()
    ]
    if metadata_tables:
        table_samples, columns = _join_tables(metadata_tables, index, layout, False, notes)
        samples = _merge_metadata(samples, table_samples)
        description += f" and {columns}" * (metadata_tables != label_tables)
    return list(dict.fromkeys(samples)), description


def _check_group_column(tables: list[LabelTable], name: str | None, root: Path) -> None:
    if name not in (None, "none") and not any(name in table.cells for table in tables):
        if not tables:
            raise ValueError(f"--group-column needs a table that names the images in {root}.")
        tables[0].check_column(name, "--group-column")


def _read_labelled_tables(
    label_tables: list[LabelTable],
    tables: list[LabelTable],
    index: ImageIndex,
    layout: DirectoryLayout,
    notes: list[str],
) -> tuple[list[Sample], str]:
    """Return the samples of `label_tables` with the groups in the other `tables`, described."""
    samples, description = _join_tables(label_tables, index, layout, True, notes)
    if not (samples := _complete_table_samples(samples, index, notes)):
        raise ValueError(f"Every label is empty in {description}.")
    group_tables = [t for t in tables if t not in label_tables and t.find_group_columns()]
    if group_tables and not index.is_legacy:
        lines, columns = _join_tables(group_tables, index, layout, False, notes)
        groups = {line.image: line.group for line in lines}
        samples = [s._replace(group=s.group or groups.get(s.image, "")) for s in samples]
        description += f" and {columns}"
    samples = class_directories.group_by_parent_directory(samples, layout.group_by_directory)
    return samples, description


def _explain_missing_classes(root: Path, tables: list[LabelTable], other_files: list[Path]) -> str:
    """Return why the files under `root` have no classes, or "" if they do not show it."""
    if annotations := other_tasks.find_annotations(other_files):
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


def _read_samples(
    index: ImageIndex, other_files: list[Path], layout: DirectoryLayout, notes: list[str]
) -> tuple[list[Sample], str, bool]:
    """Return the samples, a description, and whether the class names are from tables."""
    tables, errors = _read_tables(index, other_files, layout)
    _check_group_column(tables, layout.group_column, index.root)
    samples, directory_notes, directory_error = list[Sample](), list[str](), None
    needs_table = layout.label_column or layout.task in TASK_NAMES[1:]
    has_label_option = needs_table or (layout.labels and _select_label_tables(tables, layout))
    if not has_label_option:
        try:
            if not (layout.class_level or index.is_legacy):
                other_tasks.check_no_masks(index.root, index.images)
            samples = class_directories.read_class_directories(
                index.root, index.images, other_files, layout, directory_notes
            )
        except ValueError as error:  # A table may still give the labels.
            directory_error = error
    has_classes = len({sample.label for sample in samples}) > 1
    uses_tables = not has_classes and bool(layout.labels or not layout.class_level)
    for path, table_error in errors.items():
        is_unrelated = isinstance(table_error, UnrelatedTableError)
        if uses_tables and tables and not is_unrelated and index.infer_table_split(path):
            raise table_error  # Skipping it would lose a split.
        if not is_unrelated or (uses_tables and not tables):
            notes.append(str(table_error))
    if uses_tables and (label_tables := _select_label_tables(tables, layout)):
        return *_read_labelled_tables(label_tables, tables, index, layout, notes), True
    unlabelled_tables = tables if uses_tables and not directory_error else []
    if has_classes:
        if annotations := other_tasks.find_annotations(other_files):
            notes.append(f"The classes are the directories, and not those of the {annotations}.")
    elif explanation := _explain_missing_classes(index.root, unlabelled_tables, other_files):
        if not samples:
            raise ValueError(explanation)
        notes.append(explanation)  # One class suffices for `evaluate`.
    if directory_error:
        raise directory_error
    notes += directory_notes
    return *_apply_tables(samples, tables, index, layout, notes), False


def read_directory(root: Path, layout: DirectoryLayout, is_legacy: bool = False) -> Source:
    """Read the directory `root`, or a single Parquet file. See `DecodeConfig.legacy_reading`."""
    root, files = (root.parent, [root]) if root.is_file() else (root, file_listing.list_files(root))
    # This order does not depend on the file system, on Unicode normalization or on case.
    files = sorted(files, key=lambda path: (normalize_name(path).casefold(), path))
    if dangling := [path for path in files if not path.exists()]:
        raise ValueError(f"Fix or remove these dangling links: {format_truncated_list(dangling)}.")
    images = list(filter(file_listing.is_image, files))
    other_files = sorted(set(files) - set(images))
    shards = [path for path in other_files if path.suffix == ".parquet"]
    if not layout.labels and (shards := list(filter(parquet.find_image_columns, shards))):
        return parquet.read_parquet_images(root, shards, layout, is_legacy)

    notes: list[str] = []
    samples, description, from_table = _read_samples(
        ImageIndex(root, images, is_legacy), other_files, layout, notes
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
    indices, class_names, targets = encode_targets(
        labels, None if from_table else sorted(set(labels))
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
    are_numbers = all(re.fullmatch(r"-?[\d.,]+", name) for name in class_names)
    if from_table and are_numbers and len(class_names) > 2 and not (targets or layout.task):
        description += (
            " The numbers are read as classes. If they are amounts, give --task regression."
        )
    return Source(listing, class_names, 3, description, notes, targets=targets)
