"""An `.npz` of images and labels, with keys such as `x_train`, `y_train` or `test_images`."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from keras_selectaugment.augment.layouts import infer_axes
from keras_selectaugment.augment.pixel_range import ValueRange
from keras_selectaugment.augment.pixel_scales import compute_extent, infer_value_range
from keras_selectaugment.augment.range_check import fits_value_range
from keras_selectaugment.data.arrays import to_single_labels
from keras_selectaugment.data.decoding import DecodeConfig, rescale_to_uint8
from keras_selectaugment.data.readers.classes import encode_labels
from keras_selectaugment.data.readers.split_names import infer_split, parse_split_name
from keras_selectaugment.data.sources import Listing, Source, format_truncated_list

_CONTENTS = {"x": "x|images?|imgs?|data", "y": "y|labels?|targets?", "groups": "groups?"}
_MAX_PEAK_RATIO = 8  # Splits share one range, so a dimmer split would lose 3 of its 8 bits.
_DATA_FORMATS = (None, "channels_first", "channels_last")


def _match_keys(keys: list[str], path: Path) -> dict[str, dict[str, str]]:
    """Return for each split the keys of its `"x"`, `"y"` and, if present, `"groups"`."""
    splits: dict[str, dict[str, str]] = {}
    for key in sorted(keys, key=len):  # `x_test` precedes `x_test_external`.
        for content, words in _CONTENTS.items():
            match = re.fullmatch(rf"(?i)(?:{words})[\W_]*(.*)", key)
            match = match or re.fullmatch(rf"(?i)(.+?)[\W_]*(?:{words})", key)
            if match and (split := infer_split(match[1]) if match[1] else "train"):
                splits.setdefault(split, {}).setdefault(content, key)
                break
    for key in keys:
        if (split := infer_split(key)) and not parse_split_name(key)[1][1:]:
            splits.setdefault(split, {})
    for split, contents in (splits or {"train": {}}).items():
        if missing := [f"{content}_{split}" for content in "xy" if content not in contents]:
            raise ValueError(
                f"{path} lacks {', '.join(missing)}. It has: {format_truncated_list(keys, 20)}."
            )
    return {split: splits[split] for split in ("train", "test", "validation") if split in splits}


def _to_image_batch(x: np.ndarray, key: str, data_format: str | None) -> np.ndarray:
    """Check the images `x`, and return them as `(N, H, W, C)`."""
    if x.ndim not in (3, 4) or not x.size or x.dtype.kind not in "buif":
        raise ValueError(f"{key} must be numbers of shape (N, H, W[, C]), not {x.dtype} {x.shape}.")
    if x.dtype.kind == "f" and len(bad := np.flatnonzero([not np.isfinite(i).all() for i in x])):
        raise ValueError(f"{key}[{bad[0]}] has nan or infinite pixels ({len(bad)} images have).")
    if x.ndim == 3:
        return x[..., None]
    default = "channels_last"
    first, middle, last = x.shape[1:]
    if not data_format and min(first, last) > 4:  # multispectral images
        if first != last and middle in (first, last):  # square ones
            default = "channels_first" if middle == last else default
        elif 2 * min(first, last) <= min(middle, max(first, last)):
            default = "channels_first" if first < last else default
        else:
            raise ValueError(
                f"{key} has shape {x.shape}, so it may have {first} channels or {last}. Save "
                'data_format="channels_first" or "channels_last" in the file too.'
            )
    return x if infer_axes(x.shape, data_format, default) == "BHWC" else np.moveaxis(x, 1, 3)


def _infer_range(x: dict[str, np.ndarray], stored: ValueRange | None, is_float: bool) -> ValueRange:
    """Return the value range of the arrays `x`, which must match a run's `stored` range."""
    peaks = {key: max(float(part.max()), -float(part.min())) for key, part in x.items()}
    if max(peaks.values()) > _MAX_PEAK_RATIO * min(peaks.values()):
        ranges = ", ".join(f"{key} runs to {peak:g}" for key, peak in peaks.items())
        raise ValueError(f"{ranges}: scale both alike.")
    span = [min(part.min() for part in x.values()), max(part.max() for part in x.values())]
    if all(part.dtype == "uint8" for part in x.values()):
        return 0.0, 1.0 if span[1] <= 1 else 255.0
    if stored and not fits_value_range(np.array([span], "float32"), stored):
        raise ValueError(
            f"The pixels run from {span[0]:g} to {span[1]:g}, on another scale than the "
            f"training images' ({stored[0]:g} to {stored[1]:g})."
        )
    images = (image for part in x.values() for image in part)
    return stored or infer_value_range(list(map(compute_extent, images)), is_float)


def _load_arrays(path: Path) -> tuple[dict[str, dict[str, str]], dict[str, np.ndarray], list[str]]:
    """Return the result of `_match_keys`, the arrays that are used, and the other keys."""
    try:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw, allow_pickle=False) as file:
            splits = _match_keys(list(file), path)
            keys = {key: key for contents in splits.values() for key in contents.values()}
            keys |= {k: k.lower() for k in file if k.lower() in ("class_names", "data_format")}
            try:
                arrays = {name: file[key] for key, name in keys.items()}
            except ValueError as error:  # An object array needs pickle.
                raise zipfile.BadZipFile(error) from error
            return splits, arrays, [key for key in file if key not in keys]
    except (EOFError, zipfile.BadZipFile, zlib.error) as error:
        advice = "A table of labels is given as --labels, with its directory of images as --data."
        raise ValueError(f"{path} is not an .npz of plain arrays: {error}. {advice}") from error


def read_npz(path: Path, decode_config: DecodeConfig | None = None) -> Source:
    """Read `path`. If `decode_config` is a run's, the pixels must be in its value range."""
    splits, arrays, unused_keys = _load_arrays(path)
    data_format = str(arrays["data_format"]) if "data_format" in arrays else None
    if data_format not in _DATA_FORMATS:
        raise ValueError(f"data_format must be channels_first or channels_last: {data_format!r}.")
    x = {k["x"]: _to_image_batch(arrays.pop(k["x"]), k["x"], data_format) for k in splits.values()}
    y = [to_single_labels(arrays[keys["y"]], keys["y"]) for keys in splits.values()]
    first_key, shape = next((key, images.shape[1:]) for key, images in x.items())
    for keys, (key, images) in zip(splits.values(), x.items(), strict=True):
        for other_key in {keys["y"], keys.get("groups", keys["y"])}:
            if (count := len(arrays[other_key])) != len(images):
                raise ValueError(
                    f"{other_key} has {count} values: {len(images)} images need one class each."
                )
        if images.shape[1:] != shape:
            raise ValueError(f"{first_key}'s images are {shape}, but {key}'s {images.shape[1:]}.")

    is_float = any(images.dtype.kind == "f" for images in x.values())
    kind = "floats" if is_float else "integers"
    value_range = _infer_range(x, getattr(decode_config, kind, None), is_float)
    is_high_depth = any(images.dtype != "uint8" for images in x.values())
    if is_high_depth or value_range != (0, 255):
        x = {key: np.stack([rescale_to_uint8(i, value_range) for i in x[key]]) for key in x}

    if len({part.dtype.kind for part in y if part.dtype.kind == "U" or part.max() >= 0}) > 1:
        raise ValueError(f"In {path}, the labels of one split are names and of another numbers.")
    class_names = None
    if "class_names" in arrays:
        class_names = to_single_labels(arrays["class_names"].ravel()).astype(str).tolist()
    labels, class_names = encode_labels(np.concatenate(y), class_names)
    items = np.fromiter((image for images in x.values() for image in images), object)
    names = np.array([f"{key}[{index}]" for key in x for index in range(len(x[key]))])
    groups = [
        arrays[keys["groups"]].astype(str) if "groups" in keys else np.full(len(part), "")
        for keys, part in zip(splits.values(), y, strict=True)
    ]
    split_names = np.repeat(list(splits), list(map(len, y)))
    listing = Listing(items, labels, names, np.concatenate(groups), split_names)
    used_keys = ", ".join(key for keys in splits.values() for key in keys.values())
    notes = [f"These keys are not read: {format_truncated_list(unused_keys)}."] * bool(unused_keys)
    value_ranges = {kind: value_range} if is_high_depth else {}
    description = f"Read from the arrays {used_keys}."
    return Source(listing, class_names, shape[-1], description, notes, value_ranges)
