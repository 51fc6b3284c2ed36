"""From a reader's listing to decoded, deduplicated and split samples."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_selectaugment.augment.pixel_scales import Extent, compute_extent, infer_value_range
from keras_selectaugment.augment.validation import check_choice
from keras_selectaugment.data import decoding, duplicates, sources, splits
from keras_selectaugment.data.blobs import PixelCache
from keras_selectaugment.data.decoding import DecodeConfig, UnreadableImageError
from keras_selectaugment.data.readers import read_source
from keras_selectaugment.data.readers.classes import map_to_known_classes
from keras_selectaugment.data.sources import SPLIT_NAMES, Source, format_truncated_list
from keras_selectaugment.data.splits import Data, Split, compute_digest


def _sample_image_sizes(items: np.ndarray) -> np.ndarray:
    """Return the heights and widths `(K, 2)` of up to 32 evenly spaced items."""
    if isinstance(items[0], np.ndarray):
        return np.array([items[0].shape[:2]])
    subset = items[:: math.ceil(len(items) / 32)]
    results = decoding.map_in_threads(decoding.read_image_size, subset)
    return np.array([size for size in results if isinstance(size, tuple)] or [(1, 1)])


def _infer_image_size(sizes: np.ndarray, max_size: int) -> tuple[int, int]:
    if (sizes == sizes[0]).all() and sizes.max() <= max_size:
        return tuple(sizes[0].tolist())
    side = min(max_size, int(np.median(sizes.min(axis=1))))
    return side, side


def _inspect_files(source: Source) -> dict[str, Any]:
    """Return the `integers` and `floats` ranges of a `DecodeConfig`, and add notes to `source`."""
    if source.value_ranges is not None:
        return source.value_ranges

    def inspect_file(item: decoding.EncodedImage) -> tuple[bool, str, Extent | None]:
        with decoding.open_image(item) as image:
            has_pages = image.format != "MPO" and getattr(image, "is_animated", False)
            if (values := decoding.read_high_depth_values(item, image)) is None:
                return has_pages, "", None
            kind = "floats" if values.dtype.kind == "f" else "integers"
            return has_pages, kind, compute_extent(values)

    extents: dict[str, list[tuple[str, Extent]]] = {}
    paged_names = []
    results = decoding.map_in_threads(inspect_file, source.listing.items)
    for name, result in zip(source.listing.names, results, strict=True):
        if not isinstance(result, UnreadableImageError):
            has_pages, kind, extent = result
            paged_names += [name] * has_pages
            if extent:
                extents.setdefault(kind, []).append((name, extent))
    if paged_names:
        listing = format_truncated_list(paged_names)
        source.notes.append(f"Only the first page or frame is read of: {listing}.")
    value_ranges = {}
    for kind, members in extents.items():
        start, stop = infer_value_range([extent for _, extent in members], kind == "floats")
        value_ranges[kind] = start, stop
        if dark := [name for name, e in members if e.maximum - start <= (stop - start) / 16]:
            source.notes.append(
                f"All files are read on one scale, {start:g} to {stop:g}. These use at most a "
                "sixteenth of it, as 12-bit files do among 16-bit ones, and are therefore dark: "
                f"{format_truncated_list(dark)}."
            )
    return value_ranges


def _decode_listing(
    source: Source, listing: sources.Listing, config: DecodeConfig
) -> tuple[Split, np.ndarray]:
    """Decode every sample once. Return all in one `Split` with its groups, and their split names.

    An unreadable test image is excluded with a note. Any other raises `ValueError`.
    """
    items, labels, names, group_names, split_names = listing._replace(items=listing.items.copy())
    digests = np.zeros(len(items), "uint64")
    signatures = np.zeros((len(items), duplicates.SIGNATURE_SIZE), "uint8")
    cache = PixelCache(config.shape, len(items))

    def decode_sample(index: int) -> None:
        item = items[index]
        if isinstance(item, np.ndarray):
            signatures[index] = duplicates.compute_signature(item)
            digests[index] = compute_digest(item)
            pixels = config.pixels(item)
        else:
            with config.decode_image(item) as image:
                signatures[index] = duplicates.compute_signature(image)
                pixels = config.resize_image(image)
            digests[index] = compute_digest(pixels)
        items[index] = cache.store_pixels(index, item, pixels)

    errors = np.fromiter(decoding.map_in_threads(decode_sample, range(len(items))), object)
    is_readable = np.array([error is None for error in errors])
    if len(fatal_errors := errors[~is_readable & (split_names != "test")]):
        causes = format_truncated_list(fatal_errors, 5, "; ")
        raise ValueError(f"Repair, convert or remove these images: {causes}.")
    if not is_readable.all():
        causes = format_truncated_list(errors[~is_readable], 5, "; ")
        if not is_readable[split_names == "test"].any():
            raise ValueError(f"None of the images to score can be read: {causes}.")
        source.notes.append(f"Left out, since they cannot be read: {causes}.")
    if cache.uncached_count and not isinstance(items[0], np.ndarray):
        source.notes.append(
            f"{cache.uncached_count:,} images are decoded again in every epoch, which the "
            "estimated time omits. To cache them, set TMPDIR to a disk with more free space."
        )
    if config.legacy_reading:
        signatures = signatures[:, : duplicates.UPRIGHT_SIGNATURE_SIZE]
    targets = None
    if source.targets:
        targets = source.targets.values[labels]
        labels = splits.compute_strata(source.targets)[labels]
    labels = labels.astype("int32")
    samples = Split(items, labels, config, names, digests, signatures, targets=targets)
    samples = _assign_groups(samples.take(is_readable), group_names[is_readable], source)
    return samples, split_names[is_readable]


def _assign_groups(samples: Split, group_names: np.ndarray, source: Source) -> Split:
    """Return `samples` with `duplicate_ids` and `groups`, and add notes to `source`."""
    clusters, is_fixed_view = duplicates.cluster_near_duplicates(samples.signatures, samples.labels)
    if is_fixed_view.any():
        source.notes.append(
            f"{is_fixed_view.sum():,} images, most of a class, look almost the same and are read "
            "as a fixed view, not as near-duplicates. If they are frames of one recording, the "
            f"accuracy is too high: {format_truncated_list(samples.names[is_fixed_view])}."
        )
    # Roboflow names each augmented version of `a.jpg` `a_jpg.rf.<hash>.jpg`.
    matches = (re.search(r"([^/]+)\.rf\.\w{20,}\.\w+$", name) for name in samples.names)
    originals = [f"{y}/{m[1]}" if m else "" for y, m in zip(samples.labels, matches, strict=True)]
    duplicate_ids = duplicates.merge_groups(clusters, samples.digests, np.array(originals))
    groups = duplicates.merge_groups(duplicate_ids, group_names)

    labelled_digests = np.unique([samples.digests, samples.labels.astype("uint64")], axis=1)[0]
    digests, class_counts = np.unique(labelled_digests, return_counts=True)
    if (is_conflict := np.isin(samples.digests, digests[class_counts > 1])).any():
        names = samples.names[is_conflict][np.argsort(samples.digests[is_conflict], kind="stable")]
        source.notes.append(
            f"{len(names):,} images have an exact duplicate in another class: "
            f"{format_truncated_list(names, 6)}."
        )
    return replace(samples, duplicate_ids=duplicate_ids, groups=groups)


def _describe_overlaps(data: Data) -> Iterator[str]:
    for name, reference_name, reference in (
        ("validation", "training", data.train),
        ("test", "training", data.train),
        ("test", "validation", data.validation),
    ):
        split = data.splits[name]
        is_reported = np.zeros(len(split), bool)
        for column, relation in (
            ("digests", "are exact duplicates of"),
            ("duplicate_ids", "are near-duplicates of"),
            ("groups", "share a group with"),
        ):
            mask = np.isin(getattr(split, column), getattr(reference, column)) & ~is_reported
            is_reported |= mask
            if mask.any():
                yield (
                    f"{mask.sum():,} {name} images {relation} {reference_name} images: "
                    f"{format_truncated_list(split.names[mask])}."
                )


def _check_classes(source: Source, path: str | Path) -> None:
    items, labels, _, _, split_names = source.listing
    if "train" not in split_names:
        raise ValueError(
            f"{path} has no labelled training split, only: "
            f"{format_truncated_list(np.unique(split_names)) or 'none'}. Name the one to train on "
            "train."
        )
    if source.targets:
        if not np.ptp(source.targets.values[labels[split_names == "train"]], axis=0).any():
            raise ValueError(f"The training images of {path} all have the same label.")
        return
    classes, counts = np.unique(labels[split_names == "train"], return_counts=True)
    if len(classes) < 2:
        raise ValueError(
            f"The training images of {path} are all of one class, and two or more classes are "
            f"needed. Classes found: {[source.class_names[classes[0]]]}. {' '.join(source.notes)}"
        )
    if singletons := [source.class_names[index] for index in classes[counts == 1]]:
        source.notes.append(f"Classes of one training image: {format_truncated_list(singletons)}.")
    for name in ("validation", "test"):
        indices = np.setdiff1d(labels[split_names == name], classes)
        if unknown := [source.class_names[index] for index in indices]:
            message = f"{path}: the {name} classes {unknown} have no training images."
            if isinstance(items[0], Path):  # The likely cause is a misspelt name.
                raise ValueError(message)
            source.notes.append(message)


def _check_size(name: str, value: int | None, minimum: int, maximum: float = math.inf) -> None:
    if value is not None and not minimum <= value <= maximum:
        bound = f"at least {minimum}" if value < minimum else f"at most {maximum:,}"
        raise ValueError(f"`{name}` must be {bound}. Received: {name}={value}")


def load_data(
    source: str | Path,
    image_size: int | tuple[int, int] | None = None,
    train_size: int | None = None,
    validation_size: int | None = None,
    test_size: int | None = None,
    seed: int = 0,
    *,
    resize: str = "crop",
    max_image_size: int | Callable[[int], int] = 64,
    decode_config: DecodeConfig | None = None,
    keep_groups: bool = True,
    earlier_splits: Mapping[str, np.ndarray] | None = None,
    **layout: Any,
) -> Data:
    """Read labelled images as a training, a validation and a test split.

    The arguments are the command's options, and `layout` has the fields of `DirectoryLayout`.
    Without `image_size`, arrays keep their size, and files keep theirs up to `max_image_size`. A
    stored run's `decode_config` overrides both and `resize`. Without `keep_groups`, only exact
    duplicates stay in one split. `seed` determines the validation split and the training subset.
    `max_image_size` may be a function of the sample count. An image that is in `earlier_splits`,
    the `Data.split_digests` of an earlier version of the data, keeps its split.
    """
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    for side in size or ():
        _check_size("image_size", side, 1, decoding.MAX_IMAGE_SIZE)
    _check_size("train_size", train_size, 1)
    _check_size("validation_size", validation_size, 0)
    _check_size("test_size", test_size, 1)
    _check_size("class_level", layout.get("class_level"), 1)
    check_choice("task", layout.get("task") or "classification", sources.TASK_NAMES)
    contents = read_source(str(source), sources.DirectoryLayout(**layout), decode_config)
    _check_classes(contents, source)
    indices = [np.flatnonzero(contents.listing.split_names == name) for name in SPLIT_NAMES]
    contents.listing = listing = contents.listing.take(np.concatenate(indices))
    if set(listing.split_names) == {"train", "validation"}:
        listing.split_names[listing.split_names == "validation"] = "test"
        contents.description += " Its validation split is the test split."

    sizes = _sample_image_sizes(listing.items[listing.split_names == "train"])
    if callable(max_image_size):
        held_count = (validation_size or 0) + (test_size or len(listing.items) // 10)
        max_image_size = max_image_size(min(len(listing.items), (train_size or 2**31) + held_count))
    max_size = sizes.max() if isinstance(listing.items[0], np.ndarray) else max_image_size
    shape = (*(size or _infer_image_size(sizes, max_size)), contents.channel_count)
    value_ranges = _inspect_files(contents)
    config = decode_config or DecodeConfig(shape, resize=resize, **value_ranges)
    samples, split_names = _decode_listing(contents, listing, config)
    if not keep_groups:
        samples = replace(samples, groups=samples.digests)

    train, validation, test = (samples.take(split_names == name) for name in SPLIT_NAMES)
    del samples
    known_digests = np.concatenate([*(earlier_splits or {}).values(), train.digests[:0]])

    def divide(split: Split, name: str, count: int, seed: int) -> tuple[Split, Split]:
        if not earlier_splits:
            return splits.hold_out(split, count, seed)
        return splits.extend_hold_out(split, count, earlier_splits[name], known_digests)

    has_own_test, has_own_validation = bool(test), bool(validation)
    if not test:
        # The seed is fixed, so that one run's test samples never control another run or a search.
        train, test = divide(train, "test", max(1, len(train) // 10), seed=0)
    if not validation:
        if validation_size is None:
            validation_size = max(1, min(5000, len(train) // 10, (train_size or len(train)) // 2))
        train, validation = divide(train, "validation", validation_size, seed)
    if earlier_splits:
        parts = train, validation, test
        train, validation, test = (splits.sort_by_digests(part, known_digests) for part in parts)
    split_digests = {"train": train.digests, "validation": validation.digests, "test": test.digests}
    if not (train and test):
        raise ValueError(f"No training or no test image is left in {source}. Choose another --out.")
    if has_own_validation and validation_size is not None:
        validation = validation.sample(validation_size, seed)
    data = Data(
        train.sample(train_size, seed) if train_size else train,
        validation,
        test.sample(test_size) if test_size else test,
        contents.class_names,
        contents.notes,
        contents.description,
        contents.targets.task if contents.targets else "classification",
        has_own_test,
        split_digests,
    )
    data.notes.extend(_describe_overlaps(data))
    return data


def _reorder_targets(source: Source, known_names: list[str]) -> sources.Targets:
    """Return the targets with the columns `known_names`. A tag that `source` lacks is absent."""
    assert source.targets
    (task, values), names = source.targets, source.class_names
    if task == "regression" and len(names) != len(known_names):
        raise ValueError(f"The run predicts {known_names}, and the data has {names}.")
    if task == "regression" and len(names) == 1:
        return source.targets
    reordered = np.zeros((len(values), len(known_names)), "float32")
    reordered[:, map_to_known_classes(np.arange(len(names)), names, known_names)] = values
    return sources.Targets(task, reordered)


def load_evaluation_data(
    source: str | Path, decode_config: DecodeConfig, class_names: list[str], **layout: Any
) -> tuple[Split, list[str]]:
    """Read the test split of `source`, else its validation split, else all of it, for a network.

    Labels are matched to `class_names` by name. The lines returned state how the data was read.
    """
    contents = read_source(str(source), sources.DirectoryLayout(**layout), decode_config)
    if not (available := set(contents.listing.split_names)):
        raise ValueError(f"{source} has no labelled images.")
    channel_counts = contents.channel_count, decode_config.shape[2]
    if len(set(channel_counts)) > 1 and set(channel_counts) != {1, 3}:
        raise ValueError(
            f"{source} has {channel_counts[0]} channels, and the run {channel_counts[1]}."
        )
    name = next(name for name in reversed(SPLIT_NAMES) if name in available)
    if len(available) > 1:
        contents.notes.append(f"Only its {name} split is scored.")
    listing = contents.listing.take(contents.listing.split_names == name)
    if contents.targets:
        labels, contents.targets = listing.labels, _reorder_targets(contents, class_names)
    else:
        labels = map_to_known_classes(listing.labels, contents.class_names, class_names)
    value_ranges = _inspect_files(contents)
    if not (decode_config.integers or decode_config.floats):  # The network was trained on 8 bits.
        decode_config = replace(decode_config, **value_ranges)
    listing = listing._replace(labels=labels, split_names=np.full(len(labels), "test"))
    samples, _ = _decode_listing(contents, listing, decode_config)
    return samples, [contents.description, *contents.notes]
