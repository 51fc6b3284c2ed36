"""A directory for each class, with split directories above or below, and groups below."""

import itertools
import re
from collections import Counter, defaultdict
from pathlib import Path

from keras_selectaugment.data import sources
from keras_selectaugment.data.readers.classes import UNLABELLED_NAME
from keras_selectaugment.data.readers.image_index import ImageIndex
from keras_selectaugment.data.readers.split_names import describe_pooled_splits, parse_split_name
from keras_selectaugment.data.sources import Sample, format_truncated_list

type Ancestors = dict[Path, tuple[Path, ...]]
"""For each directory with images, its ancestors whose meaning is still open, outermost first."""

GROUP_WORDS = "patient|subject|participant|person|case|study|lesion|video|clip|slide|scan"
# Subdirectories of a class that state when, of whom or with what its images were taken.
_GROUP_NAME = re.compile(
    rf"(?i)({GROUP_WORDS}|day|week|month|batch|session|run|part|cam|camera)[\W_]*\d+"
    r"|(.*\D)?(19|20)\d\d(\D.*|\d{4})?"
)
_WRAPPER_NAME = re.compile(r"(?i)unknown|images?|imgs?|all|data")
# A directory with only such files is not a class whose images cannot be read.
_METADATA_SUFFIX = re.compile(
    r"\.(txt|md|[ct]sv|xlsx?|jsonl?|parquet|xml|ya?ml|html?|py|ipynb|log|db|docx?)"
)


def _get_name(directory: Path) -> str:
    return sources.normalize_name(directory.name)


def _list_ancestors(directory: Path, root: Path) -> tuple[Path, ...]:
    parts = directory.relative_to(root).parts
    return tuple(itertools.accumulate(parts, Path.joinpath, initial=root))[1:]


def _strip_common_ancestors(ancestors: Ancestors) -> Ancestors:
    """Drop the directories that contain all the others, such as an unpacked archive's root."""
    while len({chain[0] for chain in ancestors.values() if chain}) == 1 and any(
        len(chain) > 1 for chain in ancestors.values()
    ):
        ancestors = {directory: chain[1:] for directory, chain in ancestors.items()}
    return ancestors


def _find_splits_by_name(ancestors: Ancestors, level: int) -> dict[str, str | None]:
    """Map the names at `level` to splits, unless they are classes: "train", "test tube", "bus"."""
    chains = [chain for chain in ancestors.values() if len(chain) > level]
    parsed = {name: parse_split_name(name) for name in (_get_name(c[level]) for c in chains)}
    nested = [parsed[_get_name(chain[level])] for chain in chains if len(chain) > 1]
    train_words = {words for split, words in nested if split == "train"}
    other_words = {words for split, words in parsed.values() if split not in ("train", None)}
    are_all_splits = all(split for split, _ in parsed.values())
    # Names such as seg_train and seg_test differ only in the split.
    counts = Counter(
        words for split, words in set(parsed.values()) if split not in ("unlabelled", None)
    )
    has_pair = max(counts.values(), default=0) > 1
    if has_pair or train_words & other_words or (are_all_splits and other_words and train_words):
        return {name: split for name, (split, _) in parsed.items()}
    return {}


def _find_splits_by_structure(ancestors: Ancestors, root: Path) -> dict[str, str | None]:
    """Map to splits the outer directories that contain the same class directories."""
    children: dict[str, set[str]] = defaultdict(set)
    for chain in filter(None, ancestors.values()):
        names = map(_get_name, chain[1:2])
        children[_get_name(chain[0])].update(itertools.filterfalse(_GROUP_NAME.fullmatch, names))
    nested = {name: names for name, names in children.items() if len(names) > 1}
    candidates = {
        name
        for a, b in itertools.combinations(itertools.islice(nested, 200), 2)
        if len(nested[a] & nested[b]) >= max(2, min(len(nested[a]), len(nested[b])) * 0.8)
        for name in (a, b)
    }
    splits = {name: parse_split_name(name)[0] for name in children}
    only_train_is_nested = len(children) == 2 and [splits[name] for name in nested] == ["train"]
    if not only_train_is_nested and 2 * len(candidates) < max(len(children), 1):
        return {}
    if len(children) == len(candidates) == 2 and list(splits.values()).count(None) == 1:
        other_split = "test" if "train" in splits.values() else "train"
        return {name: split or other_split for name, split in splits.items()}
    if candidates and all(splits[name] for name in candidates):
        return splits
    raise ValueError(
        f"In {root}, the roles of {format_truncated_list(sorted(candidates or children))} are "
        "unclear: they may be splits that contain the classes "
        f"{format_truncated_list(sorted(set().union(*nested.values())))}. Name them train, val and "
        "test, or give --class-level 1 if they are the classes, or 2 to pool them."
    )


def _divide_by_split(
    root: Path, directories: set[Path], class_level: int | None, notes: list[str]
) -> dict[str, Ancestors]:
    """Return each split's `directories`, with ancestors that start at the class directory."""
    ancestors = _strip_common_ancestors({d: _list_ancestors(d, root) for d in directories})
    level, splits = 0, _find_splits_by_name(ancestors, 0)
    if not splits and (splits := _find_splits_by_name(ancestors, 1)):
        level = 1
    if not splits and not class_level:
        splits = _find_splits_by_structure(ancestors, root)
    notes += describe_pooled_splits(splits)

    members: dict[str, Ancestors] = defaultdict(dict, {} if splits else {"train": ancestors})
    for directory, chain in ancestors.items():
        if len(chain) > level and (split := splits.get(_get_name(chain[level]))):
            members[split][directory] = chain[:level] + chain[level + 1 :]
    members.pop("unlabelled", None)
    for split, chains in members.items():
        outer_names = {_get_name(chain[0]) for chain in chains.values() if chain}
        only_name = next(iter(outer_names)) if splits and len(outer_names) == 1 else ""
        # Archives often unpack as train/train/cats, and test/unknown is not a class.
        is_wrapper = parse_split_name(only_name)[0] in (split, "unlabelled")
        depth = (class_level or 1) - 1 + (is_wrapper or bool(_WRAPPER_NAME.fullmatch(only_name)))
        members[split] = {
            directory: chain[depth:]
            for directory, chain in chains.items()
            if len(chain) > depth and not UNLABELLED_NAME.fullmatch(chain[depth].name)
        }
    return members


def _find_groups(ancestors: Ancestors, group_by_directory: bool | None) -> dict[Path, str]:
    """Return each directory's group: the name of its ancestor below the class directory.

    Equal names in two classes are one group, since a patient may have images of both.
    """
    by_class: dict[Path, Ancestors] = defaultdict(dict)
    for directory, chain in ancestors.items():
        by_class[chain[0]][directory] = chain[1:]
    classes = [
        {d: _get_name(chain[0]) for d, chain in _strip_common_ancestors(chains).items() if chain}
        for chains in by_class.values()
    ]
    if group_by_directory is None:
        group_by_directory = any(len(set(groups.values())) > 1 for groups in classes)
    return {d: name for groups in classes for d, name in groups.items() if group_by_directory}


def _check_empty_classes(
    parents: set[Path], directories: set[Path], other_files: list[Path]
) -> None:
    """Raise if a child of `parents` has files, but none in the image `directories`."""
    with_images = {ancestor for path in directories for ancestor in (path, *path.parents)}
    if without_images := {
        directory
        for path in other_files
        if not _METADATA_SUFFIX.fullmatch(path.suffix.lower())
        for directory in path.parents
        if directory.parent in parents and directory not in with_images
    }:
        raise ValueError(
            f"No image that can be read is in {format_truncated_list(sorted(without_images))}. "
            "Convert the files, or move the directory away if it is not a class."
        )


def read_class_directories(
    index: ImageIndex, other_files: list[Path], layout: sources.DirectoryLayout, notes: list[str]
) -> list[Sample]:
    root, images = index.root, index.images
    directories = {image.parent for image in images}
    samples, class_parents = {}, set()
    for split, ancestors in _divide_by_split(root, directories, layout.class_level, notes).items():
        groups = _find_groups(ancestors, layout.group_by_directory)
        for directory, chain in ancestors.items():
            samples[directory] = _get_name(chain[0]), split, groups.get(directory, "")
            class_parents |= {root, chain[0].parent}
    _check_empty_classes(class_parents, directories, other_files)
    return [Sample(image, *samples[image.parent]) for image in images if image.parent in samples]


def group_by_parent_directory(
    samples: list[Sample], group_by_directory: bool | None
) -> list[Sample]:
    """Return `samples`, which a table labels, with each image's directory as its group.

    By default this applies if the directories are named like groups or far outnumber the classes.
    """
    directories = {sample.image.parent for sample in samples}
    if group_by_directory is None:
        names, labels = set(map(_get_name, directories)), {sample.label for sample in samples}
        are_named = all(re.match(rf"(?i)({GROUP_WORDS})[\W_]*\d", name) for name in names)
        has_many = len(directories) >= max(10, 4 * len(labels)) and not names & labels
        group_by_directory = len(directories) > 1 and (are_named or has_many)
    if not group_by_directory:
        return samples
    return [sample._replace(group=sample.group or str(sample.image.parent)) for sample in samples]
