"""The samples of a data set, and how they are divided into splits and batches."""

import hashlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np

from keras_selectaugment.data.decoding import DecodeConfig, UnreadableImageError, map_in_threads
from keras_selectaugment.data.sources import Targets, format_truncated_list
from keras_selectaugment.training.shuffling import Shuffler

type Encoder = Callable[[Split], np.ndarray]  # from samples to the targets of `fit`

# `StratifiedGroupKFold` loops over groups and folds in Python, so both counts are bounded.
_MAX_BUNDLE_COUNT = 1000
_MAX_FOLD_COUNT = 20


@dataclass(frozen=True, eq=False)
class Split:
    """Samples that can be read in any order, as uint8 images and int32 class indices."""

    items: np.ndarray  # objects that `decode_config.pixels` accepts
    labels: np.ndarray
    decode_config: DecodeConfig
    names: np.ndarray  # of the files or records
    digests: np.ndarray  # equal for exact duplicates
    signatures: Any = None  # the inputs of the near-duplicate search
    duplicate_ids: Any = None  # equal for duplicates and near-duplicates, across all splits
    groups: Any = None  # equal for those too, and for the members of one of the user's groups
    targets: Any = None  # `Targets.values`, if the task has them; `labels` then only stratify

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def columns(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def take(self, indices: np.ndarray | slice) -> "Split":
        return replace(self, **{name: column[indices] for name, column in self.columns.items()})

    def sample(self, count: int, seed: int = 0) -> "Split":
        """Return a stratified random subset of at most `count` samples."""
        return self.take(split_stratified(self.labels, seed)[:count])

    def images(self) -> Iterator[np.ndarray]:
        config = self.decode_config
        is_decoded = all(getattr(item, "shape", None) == config.shape for item in self.items)
        for image in self.items if is_decoded else map_in_threads(config.pixels, self.items):
            if isinstance(image, UnreadableImageError):  # An uncached file has changed.
                raise image
            yield image

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        image_dtype = "uint8", self.decode_config.shape
        return np.fromiter(self.images(), image_dtype, len(self)), self.labels


@dataclass(frozen=True, eq=False)
class Data:
    train: Split
    validation: Split
    test: Split
    class_names: list[str]  # or those of the tags or the measurements
    notes: list[str] = field(default_factory=list)  # what was excluded, merged or duplicated
    description: str = ""  # the format, and the tables and columns that were read
    task: str = "classification"
    has_own_test: bool = True  # False if `test` was held out of the user's training images
    split_digests: Mapping[str, np.ndarray] = field(default_factory=dict)  # before any size limit

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation, "test": self.test}

    @property
    def decode_config(self) -> DecodeConfig:
        return self.train.decode_config

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.decode_config.shape

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the class names and of every split's labels and pixels, in order."""
        hasher = hashlib.sha256(repr((self.shape, self.class_names)).encode())
        for split in self.splits.values():
            hasher.update((split.labels if split.targets is None else split.targets).tobytes())
            hasher.update(split.digests.tobytes())
        return hasher.hexdigest()[:16]

    def join_splits(self, count: int = 3) -> Split:
        """Return the first `count` of the training, validation and test splits as one."""
        parts = [split.columns for split in self.splits.values()][:count]
        columns: dict[str, Any] = {n: np.concatenate([part[n] for part in parts]) for n in parts[0]}
        return replace(self.train, **columns)

    def check_is_classification(self, command: str) -> None:
        if self.task != "classification":
            raise ValueError(
                f"`{command}` needs one class for each image. The task is {self.task}."
            )

    def get_leak_mask(self, split_name: str) -> np.ndarray:
        """Return which samples have a duplicate or near-duplicate that influences the model.

        That is one in the training split or, for `split_name="test"`, in the validation split.
        """
        references = [self.train, self.validation] if split_name == "test" else [self.train]
        reference_ids = np.concatenate([split.duplicate_ids for split in references])
        return np.isin(self.splits[split_name].duplicate_ids, reference_ids)

    def _describe_labels(self) -> str:
        if (targets := self.train.targets) is not None:
            columns = [
                f"{name} ({column.min():g} to {column.max():g}, mean {column.mean():.3g})"
                for name, column in zip(self.class_names, targets.T, strict=True)
            ]
            return f"The task is {self.task}: {format_truncated_list(columns, 20)}"
        counts = [np.bincount(s.labels, minlength=self.num_classes) for s in self.splits.values()]
        classes = [
            f"{name} ({train:,}/{validation:,}/{test:,})"
            for name, train, validation, test in zip(self.class_names, *counts, strict=True)
        ]
        listing = format_truncated_list(classes, 20)
        return f"{self.num_classes} classes (training/validation/test images): {listing}"

    def describe(self) -> list[str]:
        images, _ = self.train.sample(256).arrays()
        value_ranges = filter(None, (self.decode_config.integers, self.decode_config.floats))
        rescaled = " and ".join(f"{start:g} to {stop:g}" for start, stop in value_ranges)
        return [
            *filter(None, [self.description]),
            self._describe_labels(),
            f"{len(self.train):,} training, {len(self.validation):,} validation and "
            f"{len(self.test):,} test images of {' x '.join(map(str, self.shape))}.",
            f"The pixels run from {images.min()} to {images.max()}"
            + (f", with {rescaled} read as 0 to 255." if rescaled else "."),
            *self.notes,
        ]


def compute_digest(pixels: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:8])


def split_stratified(labels: np.ndarray, seed: int) -> np.ndarray:
    """Return a random permutation: one sample of each class, then the classes evenly spread."""
    generator = np.random.default_rng(seed)
    indices = generator.permutation(len(labels))
    indices = indices[np.argsort(labels[indices], kind="stable")]
    _, starts, counts = np.unique(labels[indices], return_index=True, return_counts=True)
    ranks = np.arange(len(indices)) - np.repeat(starts, counts)
    quantiles = (ranks + generator.random(len(indices))) / np.repeat(counts, counts)
    return indices[np.argsort(quantiles - (ranks == 0))]


def _rank_groups(labels: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """Return for each sample the position of its group in a stratified permutation of groups."""
    _, first_indices, inverse = np.unique(groups, return_index=True, return_inverse=True)
    first_indices = np.sort(first_indices)
    first_indices = first_indices[split_stratified(labels[first_indices], seed)]
    return np.argsort(inverse[first_indices])[inverse]


def _move_fold_to_end(labels: np.ndarray, ranks: np.ndarray, count: int) -> np.ndarray:
    """Return new `ranks` whose highest values are a stratified fold of about `count` samples.

    Groups differ in size and may contain several classes, which `_rank_groups` ignores.
    """
    from sklearn.model_selection import StratifiedGroupKFold  # Its import takes a second.

    group_count = ranks.max() + 1
    fold_count = min(len(labels) // count, _MAX_FOLD_COUNT, group_count, np.bincount(labels).max())
    if fold_count < 2:
        return ranks
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about rare classes
        folds = StratifiedGroupKFold(fold_count).split(labels, labels, ranks % _MAX_BUNDLE_COUNT)
        _, fold_indices = next(folds)
    ranks = ranks.copy()
    ranks[fold_indices] += group_count
    return ranks


def hold_out(split: Split, count: int, seed: int) -> tuple[Split, Split]:
    """Return the remaining samples, which include every class, and about `count` held-out ones.

    No group is separated. If most samples are in groups, enough are held out for about one group
    of each class.
    """
    labels = split.labels
    ranks = _rank_groups(labels, split.groups, seed)
    group_count = ranks.max() + 1
    has_groups = group_count < len(np.unique(split.digests))
    target_count = count
    if has_groups and count:
        if 2 * group_count <= len(split):
            class_group_labels = np.unique([labels, ranks], axis=1)[0]
            groups_per_class = np.median(np.unique(class_group_labels, return_counts=True)[1])
            target_count = max(count, int(len(split) / max(3, groups_per_class)))
        ranks = _move_fold_to_end(labels, ranks, target_count)

    # The lowest-ranked group of each class is never held out.
    order = np.argsort(ranks, kind="stable")
    is_reserved = np.isin(ranks, ranks[order][np.unique(labels[order], return_index=True)[1]])
    max_count = int(np.sum(~is_reserved))
    if count > max_count:
        advice = ", or use --no-group-by-directory or --group-column none if those are not groups"
        raise ValueError(
            f"Too few images: cannot hold out {count}. At most {max_count} are available if each "
            "class keeps a training image and duplicates and groups stay together. Reduce "
            f"--validation-size or add images{advice if has_groups else ''}."
        )
    order = order[np.argsort(~is_reserved[order], kind="stable")]
    start = len(order) - min(target_count, max_count)
    if count:
        # A group that straddles `start` is held out, unless most of a user's group precedes it.
        members = np.flatnonzero(ranks[order] == ranks[order[start]])
        is_kept = has_groups and start > members.mean() + 0.5 and members[-1] + 1 < len(order)
        start = members[-1] + 1 if is_kept else members[0]
    return split.take(order[:start]), split.take(order[start:])


def extend_hold_out(
    split: Split, count: int, held_digests: np.ndarray, known_digests: np.ndarray
) -> tuple[Split, Split]:
    """Return what `hold_out` does, but leave each of `known_digests` on its earlier side.

    A new sample follows its group. Of the new groups, their share of `count` samples is held out.
    """
    is_new, is_held = ~np.isin(split.digests, known_digests), np.isin(split.digests, held_digests)
    is_held |= is_new & np.isin(split.groups, split.groups[is_held])
    is_free = ~np.isin(split.groups, split.groups[~is_new])
    if (added_count := min(count - int(is_held.sum()), math.ceil(count * is_free.mean()))) > 0:
        labels = split.labels[is_free]
        ranks = _rank_groups(labels, split.groups[is_free], seed=0)
        is_held[is_free] = ranks >= max(np.sort(ranks)[-added_count:][0], len(np.unique(labels)))
    return split.take(~is_held), split.take(is_held)


def sort_by_digests(split: Split, digests: np.ndarray) -> Split:
    """Return the samples in the order of `digests`, and then the others in that of their own."""
    positions = {digest: position for position, digest in enumerate(digests.tolist())}
    keys = [positions.get(digest, len(digests)) for digest in split.digests.tolist()]
    return split.take(np.lexsort((split.digests, np.array(keys))))


def compute_strata(targets: Targets) -> np.ndarray:
    """Return a class for each row: its rarest tag, or its first number's quintile."""
    values = targets.values
    if targets.task == "regression":
        return np.searchsorted(np.quantile(values[:, 0], (0.2, 0.4, 0.6, 0.8)), values[:, 0])
    return np.where(values.any(axis=1), (values / (values.sum(axis=0) + 1)).argmax(axis=1) + 1, 0)


class Batches(keras.utils.PyDataset):
    """Pairs of images and `encode(samples)`. Without a `seed`, every sample comes in order.

    With one, full batches come in an order that depends only on it and on `shuffler.set_epoch`.
    """

    def __init__(self, split: Split, size: int, encode: Encoder, seed: int | None = None) -> None:
        super().__init__()
        self.split, self.encode = split, encode
        count, shuffle = len(split), seed is not None
        self.shuffler = Shuffler(
            count, min(size, count), seed or 0, drop_remainder=shuffle, shuffle=shuffle
        )

    def __len__(self) -> int:
        return len(self.shuffler)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        samples = self.split.take(self.shuffler.get_batch_indices(index))
        return samples.arrays()[0], self.encode(samples)
