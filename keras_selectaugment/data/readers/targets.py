"""Labels other than one class: several tags for an image, or measurements."""

import ast
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from keras_selectaugment.data.readers.classes import MISSING_VALUE, encode_labels, unify_spellings
from keras_selectaugment.data.sources import UNLABELLED, Label, Targets, format_truncated_list

_MAX_GRADE_COUNT = 10  # This many distinct fractions, such as doses or ratings, are classes.
_MIN_NUMERIC_FRACTION = 0.8
_QUANTITY = r"^([$€£<>~]?) ?([-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?) ?([^\W\d]{1,5}|%|°\w?|)$"
_SEPARATORS = r"\s*[,;|/]\s*", r"\s+"
_LIST = re.compile(r"[\[{].*[,:]")  # as JSON and Python write one


def _parse_quantities(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return the number, or NaN, and the unit of each cell that is not missing."""
    cells = cells[[bool(cell) and not MISSING_VALUE.fullmatch(cell) for cell in cells]]
    parts = cells.astype(object).str.extract(_QUANTITY).fillna("")
    return pd.to_numeric(parts[1].str.replace(",", ".")), (parts[0] + parts[2]).str.lower()


def has_measurements(cells: pd.Series) -> bool:
    """Return whether a table's column holds many distinct numbers that are not all integers."""
    numbers, _ = _parse_quantities(cells)
    is_numeric = numbers.count() > _MIN_NUMERIC_FRACTION * len(numbers)
    return is_numeric and numbers.nunique() > _MAX_GRADE_COUNT and bool((numbers % 1).any())


def read_measurements(cells: pd.DataFrame, path: Path) -> pd.Series:
    """Return each line's pairs of column name and number, or "" if a number is missing."""
    columns = {}
    for name, column in cells.items():
        columns[name], units = _parse_quantities(column)
        units, with_comma = set(units) - {""}, column[column.str.contains(",")]
        prefix = f"The column {name!r} of {path} has"
        if len(lines := columns[name].index[~(columns[name].abs() < 1e18)]):
            cell = column[lines[0]][:100]
            raise ValueError(f"{prefix} {cell!r} in line {lines[0]}, which is not a number.")
        if len(units) > 1 or units & set("<>"):
            listing = format_truncated_list(sorted(units))
            raise ValueError(f"{prefix} the units or signs {listing}. Write numbers of one unit.")
        if len(with_comma) and with_comma.str.contains(r"\d,\d{3}(?!\d)").all():
            advice = "Write a decimal point, and no thousands separator."
            raise ValueError(f"{prefix} {with_comma.iloc[0]!r}. {advice}")
    rows = pd.DataFrame(columns).dropna().to_dict("index")
    return pd.Series([tuple(rows.get(line, {}).items()) or "" for line in cells.index], cells.index)


def _find_separator(labels: set[str]) -> str | None:
    """Return the pattern at which some of the `labels` split into other labels, if there is one."""
    for separator in _SEPARATORS:
        tokens = {label: frozenset(re.split(separator, label)) for label in labels}
        counts = Counter(tokens.values())
        # In "clear primary" and "clear primary water", no token needs to occur alone.
        has_more_labels_than_tokens = len(labels) > len(frozenset().union(*counts))
        extensions = [each for each in tokens.values() if any(each - {w} in counts for w in each)]
        is_combinatorial = has_more_labels_than_tokens and 3 * len(extensions) > len(labels)
        if is_combinatorial or any(
            len(words) > 1 and (words <= labels or count > 1) for words, count in counts.items()
        ):
            return separator
    return None


def _split_tags(cell: str, separator: str) -> list[str]:
    if not cell.startswith(("[", "{")):
        return re.split(separator, cell)
    try:
        tags = ast.literal_eval(cell)
    except (ValueError, SyntaxError, RecursionError):
        tags = None
    if not (isinstance(tags, list) and all(isinstance(tag, str | int) for tag in tags)):
        raise ValueError(
            f"The label {cell[:100]!r} is not a list of names. The command trains no detectors."
        )
    return list(map(str, tags))


def clean_labels(cells: list[Label], task: str | None, notes: list[str]) -> list[Label]:
    """Return a table's labels with one spelling for each name, and "" for no label."""
    if any(isinstance(cell, tuple) for cell in cells):
        return cells
    texts = [cell for cell in cells if isinstance(cell, str)]
    distinct = {text for text in texts if text and not MISSING_VALUE.fullmatch(text)}
    has_lists = len(texts) < len(cells) or any(map(_LIST.match, distinct))
    if task == "classification" and has_lists:
        raise ValueError("Some images have several labels, so --task cannot be classification.")
    separator = None if task == "classification" else _find_separator(distinct)
    if not (has_lists or separator or task == "multi-label"):
        return list(unify_spellings(texts, notes))
    if separator is None:
        separator = _SEPARATORS[not has_lists and not re.search(_SEPARATORS[0], " ".join(distinct))]
    tag_lists = {text: _split_tags(text, separator) for text in distinct}
    rows = [[*cell] if isinstance(cell, frozenset) else tag_lists.get(cell, [""]) for cell in cells]  # type: ignore[arg-type]
    spelled = iter(unify_spellings([tag for row in rows for tag in row], notes))
    tag_sets = [frozenset(next(spelled) for _ in row) for row in rows]
    return ["" if tags == {""} else tags - {""} for tags in tag_sets]


def encode_targets(
    labels: Sequence[Label], class_names: Sequence[str] | None
) -> tuple[np.ndarray, list[str], Targets | None]:
    """Return what `encode_labels` does. With `Targets`, an index is one of their rows."""
    others = [label for label in labels if not isinstance(label, str)]
    if not others:
        return *encode_labels(np.array(labels), class_names), None
    is_labelled = np.array([label != "" for label in labels])
    indices = np.where(is_labelled, np.cumsum(is_labelled) - 1, UNLABELLED)
    if isinstance(others[0], tuple):
        table = pd.DataFrame(map(dict, others))  # type: ignore[arg-type]
        if table.isna().any(axis=None):
            raise ValueError(f"Each table must have the columns {format_truncated_list(table)}.")
        return indices, list(table), Targets("regression", table.to_numpy("float32"))
    columns, class_names = encode_labels(np.array([*itertools.chain(*others)], str), class_names)
    values = np.zeros((len(others), len(class_names)), "float32")
    values[np.repeat(range(len(others)), list(map(len, others))), columns] = 1
    return indices, class_names, Targets("multi-label", values)
