"""From labels as users write them to class indices and class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from keras_selectaugment.data.sources import UNLABELLED, format_truncated_list, normalize_name

MAX_LABEL_LENGTH = 256
UNLABELLED_NAME = re.compile(r"(?i)unlabell?ed|no[\W_]*label")
"""What labelling tools call the directory or the column of images without a label."""
MISSING_VALUE = re.compile(r"NA|NULL|null|NaN|nan|<NA>|#?N/A|n/a|\?|-")


def check_label_lengths(labels: Sequence[str]) -> None:
    if len(longest := max(labels, key=len, default="")) > MAX_LABEL_LENGTH:
        raise ValueError(
            f"A label has at most {MAX_LABEL_LENGTH} characters. "
            f"Received: {len(longest):,} characters, starting with {str(longest[:40])!r}"
        )


def unify_spellings(cells: list[str], notes: list[str]) -> list[str]:
    """Return a table's label `cells` with one spelling for each class, and "" for no label."""
    check_label_lengths(cells)
    counts = Counter(cells)
    has_codes = all(re.fullmatch("[A-Z]{2}|", cell) for cell in counts)  # NA beside EU is a class.
    spellings: dict[str, str] = {}
    labels = {}
    for cell, count in counts.most_common():
        label = re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(normalize_name(cell).split()))
        is_missing = MISSING_VALUE.fullmatch(label) or UNLABELLED_NAME.fullmatch(label)
        if is_missing and not has_codes:
            label = ""
        key = unicodedata.normalize("NFKC", label).rstrip(".").casefold()
        usual = spellings.setdefault(key, label)
        # Short labels such as "a" and "A" are two classes, unless one of them is rare.
        if usual != label and (len(key) > 2 or 5 * count <= counts[usual]):
            notes.append(f"The label {label!r} ({count:,} images) is read as {usual!r}.")
            label = usual
        labels[cell] = label
    return [labels[cell] for cell in cells]


def encode_labels(
    labels: np.ndarray, class_names: Sequence[str] | None
) -> tuple[np.ndarray, list[str]]:
    """Return each sample's class index, or `UNLABELLED`, and the class names.

    `labels` are strings or integers. An empty string or a negative number is no label, except that
    -1 and 1 alone are two classes.
    """
    check_label_lengths(class_names or [])
    if labels.dtype.kind != "U":
        return _encode_integers(labels, class_names)
    is_labelled = ~np.isin(labels, ("", "-1", "-100")) | (set(labels) == {"-1", "1"})
    names = np.unique(labels[is_labelled]).tolist()
    are_integers = all(name.removeprefix("-").isdecimal() for name in names)
    if class_names is None:
        check_label_lengths(names)
        class_names = sorted(names, key=int) if are_integers else names
    elif unknown := sorted(set(names) - set(class_names)):
        if not are_integers:
            raise ValueError(f"class_names lacks {format_truncated_list(unknown)}.")
        return _encode_integers(np.where(is_labelled, labels, "-1").astype(int), class_names)
    indices = {name: index for index, name in enumerate(class_names)}
    return np.array([indices.get(label, UNLABELLED) for label in labels]), list(class_names)


def _encode_integers(
    labels: np.ndarray, class_names: Sequence[str] | None
) -> tuple[np.ndarray, list[str]]:
    is_labelled = (labels >= 0) | (set(np.unique(labels)) == {-1, 1})
    classes = np.unique(labels[is_labelled])
    if len(classes) and classes[0] >= 0:
        if class_names is None and classes[-1] < max(1000, len(labels)):
            classes = np.arange(classes[-1] + 1)  # Output i then means label i.
        elif class_names is not None and classes[-1] < len(class_names):
            classes = np.arange(len(class_names))
        elif class_names is not None and classes[0] >= 1 and classes[-1] == len(class_names):
            classes = np.arange(len(class_names)) + 1
    names = classes.astype(str).tolist() if class_names is None else list(class_names)
    if len(classes) and len(names) != len(classes):
        raise ValueError(f"class_names has {len(names)} names for {len(classes)} classes.")
    return np.where(is_labelled, np.searchsorted(classes, labels), UNLABELLED), names


def map_to_known_classes(
    labels: np.ndarray, class_names: list[str], known_names: list[str]
) -> np.ndarray:
    """Convert `labels` from indices into `class_names` to indices into `known_names`."""
    if class_names == known_names:
        return labels
    indices = {normalize_name(name).casefold(): i for i, name in enumerate(known_names)}
    indices |= {normalize_name(name): i for i, name in enumerate(known_names)}
    names = [normalize_name(name) for name in class_names]
    mapping = np.array([indices.get(n, indices.get(n.casefold(), UNLABELLED)) for n in names])
    if unknown := [names[index] for index in np.unique(labels) if mapping[index] == UNLABELLED]:
        raise ValueError(
            f"The run does not know the classes {format_truncated_list(unknown)}. "
            f"It knows {format_truncated_list(known_names, 20)}."
        )
    return mapping[labels]
