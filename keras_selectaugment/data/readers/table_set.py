"""The label tables of a directory: selecting them, and joining their lines as samples."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

from keras_selectaugment.data import sources
from keras_selectaugment.data.readers import split_names
from keras_selectaugment.data.readers.class_directories import group_by_parent_directory
from keras_selectaugment.data.readers.image_index import ImageIndex
from keras_selectaugment.data.readers.plain_table import LabelTable
from keras_selectaugment.data.readers.split_names import describe_pooled_splits, infer_split
from keras_selectaugment.data.readers.table_files import TABLE_SUFFIXES, read_table
from keras_selectaugment.data.readers.targets import clean_labels
from keras_selectaugment.data.sources import DirectoryLayout, Sample, format_truncated_list

_MAX_TABLES_PER_DIRECTORY = 10  # More are sidecar files, one for each image.
_CVAT_EXPORT = "annotations.xml"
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
    _, words = split_names.parse_split_name(labels.stem)
    paths = [p for p in paths if index.infer_table_split(p) in ("validation", "test")]
    paths = [p for p in paths if split_names.parse_split_name(p.stem)[1] == words]
    return [labels, *(path for path in paths if path.suffix == labels.suffix)]


def _read_table_samples(
    table: LabelTable, index: ImageIndex, default_split: str | None, has_labels: bool
) -> tuple[list[Sample], str]:
    """Return the samples of `table`, whose image may be None, and a description of its columns."""
    labels, label_columns = pd.Series("", table.cells.index), list[str]()
    if has_labels:
        labels, label_columns = table.read_labels()
    splits = pd.Series([default_split] * len(labels), labels.index, object)
    split_column = table.find_split_column()
    if split_column and split_column not in label_columns:
        splits = table.read_splits(split_column, labels.ne("") | (not has_labels))
    groups, group_columns = table.read_groups(label_columns)
    images = index.match_lines(table.path, table.cells[table.file_column], labels, splits)
    if len(missing := table.cells[table.file_column][[image is None for image in images]]):
        names = format_truncated_list(name[:200] for name in missing)
        table.notes.append(f"In {table.path.name}, but not in the directory: {names}.")
    columns: dict[str, list] = {"files": [table.file_column], "labels": label_columns}
    columns |= {"splits": [split_column], "groups": group_columns}
    description = "; ".join(
        f"{meaning} in {format_truncated_list(map(repr, names))}"
        for meaning, names in columns.items()
        if any(names)
    )
    return list(map(Sample, images, labels, splits, groups)), f"{table.format_name}: {description}"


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
        Sample(image, class_names[label], split or index.get_split(image) or "train", group)
        for image, label, split, group in dict.fromkeys(table_samples)
        if image not in labels and label in class_names
    ]


class TableSet:
    """The `tables` that name the images of `index`, and in `errors` why others cannot be used."""

    def __init__(self, index: ImageIndex, other_files: list[Path], layout: DirectoryLayout) -> None:
        self.index, self.root, self.layout, self.notes = index, index.root, layout, list[str]()
        self.tables, self.errors = list[LabelTable](), dict[Path, ValueError]()
        paths = [path for path in other_files if "submission" not in path.stem.lower()]
        paths = [p for p in paths if p.suffix.lower() in TABLE_SUFFIXES or p.name == _CVAT_EXPORT]
        counts = Counter((p.parent, p.suffix) for p in paths if not _SHARD_SUFFIX.search(p.stem))
        paths = [p for p in paths if counts[p.parent, p.suffix] <= _MAX_TABLES_PER_DIRECTORY]
        given_paths = []
        if layout.labels:
            given_paths = _select_given_tables(Path(layout.labels).expanduser(), paths, index)
            paths = given_paths + [p for p in paths if not (p in given_paths or index.is_legacy)]
        for path in paths:
            is_eligible = path in given_paths or not layout.labels
            try:
                table = read_table(path, index, layout)
            except ValueError as error:
                if path in given_paths[:1]:
                    raise
                if is_eligible:
                    self.errors[path] = error
                continue
            # Beside `--labels`, another table can only add groups.
            if is_eligible or (table.find_group_columns() and not table.has_labels()):
                self.tables.append(table)

    def select_label_tables(self) -> list[LabelTable]:
        """Return the tables with labels: one, its shards, or one for each split or directory."""
        names = {self.layout.label_column, (self.layout.label_column or "").split(",")[0]}
        tables = (
            [table for table in self.tables if names & set(table.cells)]
            or [table for table in self.tables if table.find_named_label_columns()]
            or [table for table in self.tables if table.find_label_candidates()]
        )
        are_vertex = all(t.format_name == "Vertex AI" and t.path.suffix == ".jsonl" for t in tables)
        if are_vertex or all(_SHARD_SUFFIX.search(table.path.stem) for table in tables):
            return tables
        keys = {(t.path.parent, infer_split(t.path.stem) and t.path.stem) for t in tables}
        have_splits = all(infer_split(table.path.stem) for table in tables)
        share_directory = len({key[0] for key in keys}) < len(tables)
        if len(keys) < len(tables) or (share_directory and not have_splits):
            raise ValueError(
                f"Several tables name the images: {format_truncated_list(t.path for t in tables)}. "
                "Give the one with the labels of the training images as --labels."
            )
        return tables

    def _join_tables(
        self, tables: list[LabelTable], has_labels: bool, notes: list[str]
    ) -> tuple[list[Sample], str]:
        """Return the samples of all `tables` whose image exists, and a description."""
        samples, paths = [], defaultdict(list)
        stems = dict.fromkeys(table.path.stem for table in tables)
        stems = {stem: infer_split(stem) if len(tables) > 1 else None for stem in stems}
        for table in tables:
            split = stems[table.path.stem]
            table_samples, description = _read_table_samples(table, self.index, split, has_labels)
            samples += table_samples
            is_inside = table.path.is_relative_to(self.root)
            path = table.path.relative_to(self.root) if is_inside else table.path
            paths[description].append(path)
            notes += table.notes
        notes += describe_pooled_splits(stems)
        labels = clean_labels([sample.label for sample in samples], self.layout.task, notes)
        samples = [s._replace(label=y) for s, y in zip(samples, labels, strict=True) if s.image]
        lost = set(labels) - {sample.label for sample in samples} - {""}
        if names := sorted(label for label in lost if isinstance(label, str)):
            raise ValueError(f"No image of {format_truncated_list(names)} is in {self.root}.")
        descriptions = (f"{format_truncated_list(p)} ({text})" for text, p in paths.items())
        return samples, " and ".join(descriptions)

    def _complete_samples(self, samples: list[Sample]) -> list[Sample]:
        """Give each sample a split, and merge the lines that name one image in one split."""
        samples = [s for s in samples if s.label != "" and s.split != "unlabelled"]
        directory_names = {}  # of the directories that are splits, and not a class such as "train"
        for parent, label in {(s.image.parent, s.label) for s in samples if not s.split}:
            parts = map(sources.normalize_name, reversed(parent.relative_to(self.root).parts))
            directory_names[parent] = next((n for n in parts if infer_split(n) and n != label), "")
        splits = {name: infer_split(name) for name in directory_names.values()}
        splits = splits if len(set(splits.values())) > 1 or any(s.split for s in samples) else {}
        self.notes += describe_pooled_splits(splits)
        labels: dict[Path, Any] = {}
        unique = {}
        for sample in samples:
            if isinstance(label := labels.setdefault(sample.image, sample.label), frozenset):
                labels[sample.image] |= sample.label
            elif label != sample.label:
                raise ValueError(
                    f"{sample.image.relative_to(self.root)} is labelled {label} and "
                    f"{sample.label}. Keep one label for each image or, if both are right, give "
                    "--task multi-label."
                )
            split = sample.split or splits.get(directory_names[sample.image.parent]) or "train"
            unique[sample.image, split] = sample._replace(split=split)
        split_counts = Counter(path for path, _ in unique)
        if repeated := [path for path, count in split_counts.items() if count > 1]:
            names = format_truncated_list(path.relative_to(self.root) for path in repeated)
            self.notes.append(f"{len(repeated):,} files are listed in several splits: {names}.")
        return [sample._replace(label=labels[sample.image]) for sample in unique.values()]

    def read_samples(self, label_tables: list[LabelTable]) -> tuple[list[Sample], str]:
        """Return the samples of `label_tables` with the other tables' groups, described."""
        samples, description = self._join_tables(label_tables, True, self.notes)
        if not (samples := self._complete_samples(samples)):
            raise ValueError(f"Every label is empty in {description}.")
        group_tables = [t for t in self.tables if t not in label_tables and t.find_group_columns()]
        if group_tables and not self.index.is_legacy:
            lines, columns = self._join_tables(group_tables, False, self.notes)
            groups = {line.image: line.group for line in lines}
            samples = [s._replace(group=s.group or groups.get(s.image, "")) for s in samples]
            description += f" and {columns}"
        return group_by_parent_directory(samples, self.layout.group_by_directory), description

    def apply_tables(self, samples: list[Sample]) -> tuple[list[Sample], str]:
        """Return the `samples` of class directories completed by the tables, and a description."""
        description, tables = "class directories", self.tables
        # images_1 and images_2 may be the parts of one large directory, not classes.
        are_parts = len({re.sub(r"(?<=\D)\d+$", "", sample.label) for sample in samples}) == 1
        candidates = list(filter(LabelTable.has_labels, tables))
        label_tables = [t for t in candidates if are_parts or t.find_named_label_columns()]
        if self.layout.class_level:
            label_tables = []
        if label_tables:
            table_samples, columns = self._join_tables(label_tables, True, [])
            samples = _merge_labels(samples, table_samples, label_tables[0].path, self.index)
            description += f" and {columns}"
        if unused := [table.path.name for table in candidates if table not in label_tables]:
            self.notes.append(f"No label is read from {format_truncated_list(unused)}.")

        has_split_tables = len({infer_split(table.path.stem) for table in tables} - {None}) > 1
        metadata_tables = [
            t for t in tables if has_split_tables or t.find_split_column() or t.find_group_columns()
        ]
        if metadata_tables:
            table_samples, columns = self._join_tables(metadata_tables, False, self.notes)
            samples = _merge_metadata(samples, table_samples)
            description += f" and {columns}" * (metadata_tables != label_tables)
        return list(dict.fromkeys(samples)), description
