"""Recognizing masks and detection annotations, so that they are not read as classes."""

import contextlib
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from keras_selectaugment.data.decoding import UnreadableImageError, open_image

_MIN_MASK_SHARE = 0.1  # of all images, in the directories of one name
_MIN_AGREEMENT = 0.8  # the fraction of the inspected files for which a property must hold
_INSPECTED_COUNT = 10
_MIN_MASK_FLATNESS, _MAX_PHOTO_FLATNESS = 0.75, 0.4
_MIN_PURITY = 0.97
_JPEG_RINGING = 16  # in uint8 levels

# The suffix of each format's files, and a pattern of their first bytes.
_ANNOTATION_FORMATS = {
    "YOLO": (".txt", rb"\A\d+( +[01]?\.\d+(e-\d+)?| +[01]\b){4,}"),
    "COCO": (".json", rb'\A\s*\{(?=.*"(licenses|categories|images)")(?=.*"(file_name|bbox)")'),
    "Pascal VOC": (".xml", rb"<annotation[ >].*<bndbox>"),
}


class _Texture(NamedTuple):
    flatness: float  # the fraction of the pixels that equal their right and lower neighbours
    is_pure: bool  # Nearly every pixel has the value of such a pixel, unlike in a smooth drawing.
    aspect_ratio: float


def _read_texture(path: Path) -> _Texture:
    with open_image(path) as image:
        subsampled = image.resize(np.minimum(image.size, 128).tolist(), Image.Resampling.NEAREST)
        pixels = np.atleast_3d(subsampled).astype("float64")
        if image.format == "JPEG":
            pixels = pixels.clip(_JPEG_RINGING, 255 - _JPEG_RINGING)
        values = pixels @ 256.0 ** np.arange(pixels.shape[2])
        is_flat = (values == np.roll(values, -1, 0)) & (values == np.roll(values, -1, 1))
        is_pure = bool(np.isin(values, values[is_flat]).mean() >= _MIN_PURITY)
        return _Texture(is_flat.mean(), is_pure, round(image.width / image.height, 1))


def _is_simpler(mask: _Texture, image: _Texture) -> bool:
    is_simpler = image.flatness < _MAX_PHOTO_FLATNESS or (mask.is_pure and not image.is_pure)
    return is_simpler and mask.aspect_ratio == image.aspect_ratio


def _compute_sample_keys(paths: list[Path]) -> list[tuple[str, ...]]:
    """Return each name's numbers, or else its words, except those that all the names have."""
    tokens = [re.findall(r"\d+|[^\W\d_]+", path.stem.casefold()) for path in paths]
    common = set.intersection(*map(set, tokens))
    tokens = [[token for token in each if token not in common] for each in tokens]
    return [tuple(t.lstrip("0") for t in each if t.isdigit()) or tuple(each) for each in tokens]


def _find_mask_pair(masks: list[Path], others: list[Path]) -> tuple[Path, Path] | None:
    """Return a mask and its image, if most `masks` are masks of equally named `others`."""
    images = dict(zip(_compute_sample_keys(others), others, strict=True))
    keys, pairs = _compute_sample_keys(masks), {}
    indices = np.unique(np.linspace(0, len(masks) - 1, _INSPECTED_COUNT).astype(int))
    for index in indices:
        with contextlib.suppress(UnreadableImageError):  # Decoding reports all such files at once.
            if (image := images.get(keys[index])) is None:
                continue
            mask = _read_texture(masks[index])
            if mask.flatness > _MIN_MASK_FLATNESS and _is_simpler(mask, _read_texture(image)):
                pairs[masks[index], image] = mask.flatness
    # Single-coloured images alone may be a class, such as blank frames.
    is_found = len(pairs) >= _MIN_AGREEMENT * len(indices) and min(pairs.values()) < 1
    return next(iter(pairs)) if is_found else None


def check_no_masks(root: Path, images: list[Path]) -> None:
    """Raise if the directories of some name hold the segmentation masks of the other `images`."""
    names = [set(image.relative_to(root).parts[:-1]) for image in images]
    for name, count in Counter(name for each in names for name in sorted(each)).items():
        if _MIN_MASK_SHARE * len(images) <= count < len(images):
            masks = [image for image, each in zip(images, names, strict=True) if name in each]
            others = [image for image, each in zip(images, names, strict=True) if name not in each]
            if pair := _find_mask_pair(masks, others):
                mask, image = (path.relative_to(root) for path in pair)
                raise ValueError(
                    f"{root} holds segmentation masks, such as {mask} for {image}, and the command "
                    "trains only classifiers. Train on them in Python: model = "
                    'ksa.SelectAugment(network); model.compile("adam", '
                    '"sparse_categorical_crossentropy"); model.fit(images, masks). If the '
                    "directories are classes, give --class-level 1."
                )


def find_annotations(paths: list[Path]) -> str | None:
    """Return the object-detection format of some of `paths` with an example, or None."""
    for name, (suffix, pattern) in _ANNOTATION_FORMATS.items():
        candidates = [path for path in paths if path.suffix.lower() == suffix and path.is_file()]
        for path in candidates[:: len(candidates) // 50 + 1]:
            with path.open("rb") as file:
                if re.search(pattern, file.read(2**14).removeprefix(b"\xef\xbb\xbf"), re.DOTALL):
                    return f"{name} annotations for object detection, such as {path}"
    return None
