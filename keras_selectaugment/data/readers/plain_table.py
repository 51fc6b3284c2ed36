"""A table of file names and labels: its header, and the meaning of its columns."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from keras_selectaugment.data.readers import split_names
from keras_selectaugment.data.readers.class_directories import GROUP_WORDS
from keras_selectaugment.data.readers.classes import MISSING_VALUE, UNLABELLED_NAME
from keras_selectaugment.data.readers.image_index import ImageIndex, has_image_suffix
from keras_selectaugment.data.readers.split_names import infer_split
from keras_selectaugment.data.readers.targets import has_measurements, read_measurements
from keras_selectaugment.data.sources import DirectoryLayout, format_truncated_list

# Column names, in lower case and without punctuation.
_FILE_NAME = re.compile(r"(file|image|img|path|photo|picture)+(name|id|path|url)?s?")
_LABEL_NAME = re.compile(
    r"(label|class|category|choice|target|species|breed|diagnosis|dx|y)(s|es|name|id|index|idx)?"
)
_SPLIT_NAME = re.compile(r".*split|subset|partition|mluse")
_GROUP_NAME = re.compile(rf"({GROUP_WORDS}|group|k?fold)(id|uid|name|no|number)?")
_COMMENT_NAME = re.compile(r"(note|remark|comment)s?")
_BOOLEANS = dict.fromkeys(("1", "1.0", "true"), True)
_BOOLEANS |= dict.fromkeys(("0", "0.0", "false", ""), False)


class UnrelatedTableError(ValueError):
    """No column of a table names the images."""


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(re.sub(r"[\W_]", "", name.lower())))


def _parse_booleans(cells: pd.Series) -> pd.Series | None:
    values = cells.map(lambda cell: _BOOLEANS.get(cell.lower()))
    return None if values.isna().any() else values.astype(bool)


def _is_line_counter(cells: pd.Series) -> bool:
    """Return whether most `cells` are consecutive integers."""
    steps = pd.to_numeric(cells, errors="coerce").diff()
    return len(cells) > 3 and (steps == 1).mean() > 0.7


def _has_file_names(cells: pd.Series) -> bool:
    subset = cells[cells != ""].iloc[:: len(cells) // 200 + 1]
    return len(subset) > 0 and subset.map(has_image_suffix).mean() >= 0.5


def _find_file_columns(cells: pd.DataFrame, index: ImageIndex, path: Path) -> pd.DataFrame:
    """Return, for each column that may name the images, each cell's first match or None.

    A column with file extensions excludes those without, whose numbers may match by accident.
    """
    columns = [name for name in cells if _has_file_names(cells[name])]
    columns = columns or [name for name in cells if 2 * cells[name].nunique() > len(cells)]
    matches = cells[columns].map(lambda cell: next(iter(index.find_images(cell)[0]), None))
    counts = matches.nunique()
    if not (counts >= min(2, len(index.images))).any():
        example = f", such as {cells[columns[0]].iloc[-1][:200]!r}" if columns else ""
        raise UnrelatedTableError(
            f"No column of {path} names the images in {index.root}: no file matches its "
            f"cells{example}."
        )
    return matches.loc[:, 2 * counts > counts.max()]


def apply_header(cells: pd.DataFrame, index: ImageIndex, path: Path) -> pd.DataFrame:
    """Return the lines of a CSV file below its header, which may follow a title or be absent."""
    matches = _find_file_columns(cells, index, path)
    files = cells[matches.columns]
    if _has_file_names(files.iloc[:, 0]):
        is_sample = files.map(has_image_suffix).any(axis=1)
    else:
        is_header = files.map(lambda cell: _matches(_FILE_NAME, cell)).any(axis=1)
        is_sample = matches.notna().any(axis=1) & ~is_header

    def score_header(line: int) -> tuple[int, int]:
        names = set(cells.loc[line]) - {""}
        return sum(_matches(_FILE_NAME, n) or _matches(_LABEL_NAME, n) for n in names), len(names)

    preamble = cells.index[cells.index < is_sample.idxmax()][:100]
    lines = [line for line in preamble if cells.loc[line].ne("").sum() >= min(2, cells.shape[1])]
    if not lines:
        return cells.drop(preamble).rename(columns=lambda position: f"column {position + 1}")
    header_line = max(lines, key=score_header)
    header, body = cells.loc[header_line], cells.loc[header_line + 1 :]
    last_position = header[header != ""].index[-1]
    if (has_extra := body.loc[:, last_position + 1 :].ne("").any(axis=1)).any():
        raise ValueError(
            f"{path} has {last_position + 1} columns, but more in line {has_extra.idxmax()}. "
            "Name every column, and quote a cell that contains the delimiter."
        )
    names = header.where(header != "", [f"column {position + 1}" for position in header.index])
    numbered_names = names + [f" ({position + 1})" for position in names.index]
    return body.set_axis(list(names.where(~names.duplicated(), numbered_names)), axis=1)


@dataclass(eq=False)
class LabelTable:
    """The lines of one table that describe images."""

    path: Path
    format_name: str  # the tool that exported it, for messages
    cells: pd.DataFrame  # strings, with the header as column names and line numbers as the index
    file_column: str | None = None
    label_columns: list[str] = field(default_factory=list)  # if the format determines them
    notes: list[str] = field(default_factory=list)
    layout: DirectoryLayout = field(default_factory=DirectoryLayout)
    is_legacy: bool = False  # `DecodeConfig.legacy_reading`

    def check_column(self, name: str, option: str) -> str:
        if name not in self.cells:
            raise ValueError(
                f"{self.path} has no column {name!r}. "
                f"{option} takes one of: {format_truncated_list(self.cells, 20)}."
            )
        return name

    def select_file_column(self, index: ImageIndex) -> None:
        """Set `file_column`, and drop the lines that name no file, such as a total."""
        name = self.layout.file_column or self.file_column or self._infer_file_column(index)
        self.file_column = self.check_column(name, "--file-column")
        files = self.cells[name]
        if _has_file_names(files):
            is_sample = files.map(has_image_suffix)
        else:
            is_sample = files.map(lambda cell: any(map(str.isdigit, cell)))
        for line, cell in files[~is_sample].items():
            is_sample[line] = bool(index.find_images(cell)[0]) and not _matches(_FILE_NAME, cell)
        if not is_sample.all():
            lines = format_truncated_list(files.index[~is_sample])
            self.notes.append(f"These lines of {self.path.name} name no image: {lines}.")
        self.cells = self.cells[is_sample]

    def _infer_file_column(self, index: ImageIndex) -> str:
        cells = self.cells
        matches = _find_file_columns(cells, index, self.path)
        names = list(matches)
        counters = [name for name in names if _is_line_counter(cells[name])]
        named = [name for name in cells if _matches(_FILE_NAME, name)]
        named = [name for name in named if 2 * cells[name].nunique() > len(cells)]
        if named:
            names = [name for name in names if name in named or name not in counters]
        if names and (matches[names].nunique(axis=1) <= 1).all():
            name = max(names, key=lambda name: matches[name].count())
            # Line numbers that are offset from the files' numbers match all but a few files.
            is_offset = matches[name].isna().any() and matches[name].nunique() < len(index.images)
            if name not in counters or name in named or not is_offset:
                return name
        raise ValueError(
            f"Which column of {self.path} names the images? Line numbers do not. Give "
            f"--file-column, one of: {format_truncated_list(dict.fromkeys([*named, *matches]))}."
        )

    def _get_other_columns(self) -> list[str]:
        return [name for name in self.cells if name != self.file_column]

    def find_named_label_columns(self) -> list[str]:
        """Return the columns that the format or their names identify as labels."""
        names = [name for name in self._get_other_columns() if _matches(_LABEL_NAME, name)]
        return self.label_columns or names

    def find_split_column(self) -> str | None:
        """Return the column whose name or most of whose cells denote splits, if there is one."""
        for name in self._get_other_columns():
            cells = self.cells[name][self.cells[name] != ""]
            if cells.empty or name in self.find_named_label_columns():
                continue
            is_flag = re.match(r"(?i)is[\W_]", name) and infer_split(name)
            if is_flag and (flags := _parse_booleans(cells)) is not None:
                if infer_split(name) == "train" or flags.mean() < 0.5:  # fastai's `is_valid`
                    return name
            elif _matches(_SPLIT_NAME, name) or (
                cells.nunique() < 20 and cells.map(infer_split).notna().mean() > 0.7
            ):
                return name
        return None

    def read_splits(self, name: str, is_labelled: pd.Series) -> pd.Series:
        cells = self.cells[name]
        if (split := infer_split(name)) and (flags := _parse_booleans(cells)) is not None:
            return flags.map({True: split, False: "test" if split == "train" else "train"})
        splits = {cell: split_names.parse_split_name(cell)[0] for cell in cells.unique()}
        if (is_invalid := cells.map(splits).isna() & is_labelled).any():
            line = is_invalid.idxmax()
            raise ValueError(
                f"The column {name!r} of {self.path} has {cells[line][:100]!r} in line {line}. "
                "Write train, validation or test, or rename the column if it does not state splits."
            )
        self.notes += split_names.describe_pooled_splits(splits)
        return cells.map(lambda cell: splits[cell] or "unlabelled")

    def find_group_columns(self) -> list[str]:
        """Return the columns of groups, the one with the fewest groups first."""
        if name := self.layout.group_column:
            return [name] if name in self.cells else []
        names = [n for n in self._get_other_columns() if _matches(_GROUP_NAME, n)]
        counts = {n: self.cells[n].nunique() for n in names if n != self.find_split_column()}
        return sorted((n for n in counts if counts[n] > 1), key=counts.__getitem__)

    def read_groups(self, label_columns: list[str]) -> tuple[pd.Series, list[str]]:
        """Return each line's group, or "", and the columns read."""
        names = [name for name in self.find_group_columns() if name not in label_columns]
        groups = pd.Series("", self.cells.index, object)
        for name in names:
            cells = self.cells[name].map(lambda cell: "" if MISSING_VALUE.fullmatch(cell) else cell)
            groups = groups.where((groups != "") | (cells == ""), f"{name} " + cells)
        return groups, names

    def find_label_candidates(self) -> list[str]:
        """Return the columns that have no other meaning."""
        split_column = self.find_split_column()
        names = [
            name
            for name in self._get_other_columns()
            if name != split_column
            and not _matches(_COMMENT_NAME, name)
            and self.cells[name].ne("").any()
            and not _is_line_counter(self.cells[name])
            and not _has_file_names(self.cells[name])
        ]
        others = [name for name in names if not _matches(_GROUP_NAME, name)]
        if self.is_legacy:
            return others or names
        return [name for name in others if name != self.layout.group_column]

    def has_labels(self) -> bool:
        return bool(self.find_named_label_columns() or self.find_label_candidates())

    def read_labels(self) -> tuple[pd.Series, list[str]]:
        option, task = self.layout.label_column, self.layout.task
        if option:
            names = [option] if option in self.cells else option.split(",")
            names = [self.check_column(name.strip(), "--label-column") for name in names]
        else:
            names = self.find_named_label_columns() or self.find_label_candidates()
        cells, may_infer = self.cells[names], task is None and not self.is_legacy
        are_measurements = may_infer and all(has_measurements(cells[name]) for name in names)
        if names and (task == "regression" or are_measurements):
            return read_measurements(cells, self.path), names
        flags = {name: _parse_booleans(self.cells[name]) for name in names}
        if all(column is not None for column in flags.values()) and any(
            not cells[name].equals(cells[names[0]]) for name in names
        ):
            return _read_flags(pd.DataFrame(flags), task), names
        # Equivalent columns, such as a class's index and its name, give the name.
        class_count = len(cells.drop_duplicates())
        is_declared = option or task or self.find_named_label_columns()
        is_identifier = class_count == len(cells) > 10 and not is_declared
        if set(cells.nunique()) == {class_count} and not is_identifier:
            name = max(names, key=lambda name: any(map(str.isalpha, "".join(cells[name]))))
            return cells[name], [name]
        raise ValueError(
            f"Which column of {self.path} contains the labels? Give --label-column, one of: "
            f"{format_truncated_list(names, 20) or 'it has only the file names'}. "
            "For one-hot columns give all of them, separated by commas."
        )


def _read_flags(flags: pd.DataFrame, task: str | None) -> pd.Series:
    """Return the labels of a column for each class. Among tags, a line without any has none."""
    is_unlabelled = flags.filter([name for name in flags if UNLABELLED_NAME.fullmatch(name)])
    flags = flags.drop(columns=is_unlabelled.columns)
    if task != "multi-label" and flags.sum(axis=1).max() <= 1:
        return flags.idxmax(axis=1).where(flags.any(axis=1), "")
    tags = pd.Series([frozenset(flags.columns[row]) for row in flags.to_numpy()], flags.index)
    return tags.where(flags.any(axis=1) | ~is_unlabelled.any(axis=1), "")
