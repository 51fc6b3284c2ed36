"""Decoding an image file to the uint8 pixels that a viewer would show."""

import contextlib
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, Protocol

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, ImageStat, PngImagePlugin

from keras_selectaugment.augment.pixel_range import ValueRange
from keras_selectaugment.augment.pixel_scales import resolve_image_range

pillow_heif.register_heif_opener()
Image.init()
# Pillow identifies these but cannot decode them, or does so by executing the file (EPS).
FORMATS = [name for name in Image.ID if name not in {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}]

MAX_PIXELS = 300_000_000
MAX_METADATA_BYTES = 2**26
MAX_IMAGE_SIZE = 1024
"""The largest side that images are resized to."""
RESIZE_MODES = ("crop", "pad", "squash")

WORKER_COUNT = min(8, os.cpu_count() or 1)
# Images of more pixels than this are decoded one at a time, to bound the memory.
_MAX_CONCURRENT_PIXELS = 2**24
_large_image_lock = threading.Lock()

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class EncodedImage(Protocol):
    """A path, or a record with a path's `open`. Its `str()` identifies it in errors."""

    def open(self, mode: Any) -> IO[Any]: ...


class UnreadableImageError(ValueError):
    """A file cannot be decoded. The message names the file and the cause."""


class _PillowLimits:
    """A context in which Pillow accepts `MAX_PIXELS` and `MAX_METADATA_BYTES`.

    Pillow's defaults reject a 200-megapixel photo and a printer's colour profile, and exist only as
    module globals. The first thread to enter raises them, and the last to exit restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._thread_count:
                self._previous = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
                Image.MAX_IMAGE_PIXELS = MAX_PIXELS
                PngImagePlugin.MAX_TEXT_CHUNK = MAX_METADATA_BYTES
            self._thread_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._thread_count -= 1
            if not self._thread_count:
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = self._previous


_pillow_limits = _PillowLimits()


def map_in_threads[T](
    function: Callable[[Any], T], items: Iterable[Any]
) -> Iterator[T | UnreadableImageError]:
    """Yield `function(item)`, or the `UnreadableImageError` that it raises, in order.

    At most 256 results are computed ahead of the consumer.
    """

    def call_function(item: Any) -> T | UnreadableImageError:
        try:
            return function(item)
        except UnreadableImageError as error:
            return UnreadableImageError(str(error))  # The traceback would keep the image alive.

    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        chunks = itertools.batched(items, 4)
        futures = (pool.submit(list, map(call_function, chunk)) for chunk in chunks)
        pending: list[Any] = list(itertools.islice(futures, 64))
        while pending:
            pending += itertools.islice(futures, 1)
            yield from pending.pop(0).result()


@contextlib.contextmanager
def open_image(item: EncodedImage) -> Iterator[Any]:
    """Yield the image with only its header read. Any failure raises `UnreadableImageError`."""
    try:
        with _pillow_limits, item.open("rb") as file, Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
            yield image
    except UnreadableImageError:
        raise
    except Image.UnidentifiedImageError as error:
        reason = "it is corrupt, or its format is unsupported"
        raise UnreadableImageError(f"{item}: {reason}") from error
    except Exception as error:  # Pillow's decoders raise a dozen exception types.
        reason = str(getattr(error, "strerror", None) or error)
        raise UnreadableImageError(f"{item}: {reason}") from error


def read_image_size(item: EncodedImage) -> tuple[int, int]:
    """Return the height and width after the EXIF orientation is applied."""
    with open_image(item) as image:
        width, height = image.size
        if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself.
            return height, width
        swaps_axes = _get_exif_orientation(image) in (5, 6, 7, 8)
        return (width, height) if swaps_axes else (height, width)


def _get_exif_orientation(image: Image.Image) -> int:
    with contextlib.suppress(Exception):  # A viewer ignores corrupt EXIF data.
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def read_high_depth_values(
    item: EncodedImage, image: Any, invert_white_is_zero: bool = True
) -> np.ndarray | None:
    """Return the values of an `image` of more than 8 bits per channel, or None for any other."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        photometric = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
        if photometric == 0 and invert_white_is_zero:  # Pillow inverts only up to 8 bits.
            return (1 if image.mode == "F" else 65535) - values
        return values
    arguments = image.tile[0].args if image.format in ("PNG", "TIFF") else ""
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    if not (match := re.fullmatch(r"(RGB[AX]?;16)([BLN])", raw_mode)):
        return None
    # Pillow keeps the high byte of 16-bit colour. With the byte order swapped, it keeps the low.
    byte_order = sys.byteorder[0].upper() if match[2] == "N" else match[2]
    swapped_mode = match[1] + ("L" if byte_order == "B" else "B")
    with open_image(item) as low_bytes:
        arguments = swapped_mode if isinstance(arguments, str) else (swapped_mode, *arguments[1:])
        low_bytes.tile = [tile._replace(args=arguments) for tile in low_bytes.tile]
        return (np.asarray(image).astype("uint16") << 8 | np.asarray(low_bytes))[..., :3]


def rescale_to_uint8(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    start, stop = value_range
    result = values.astype("float64" if values.dtype == "float64" else "float32")
    result -= start
    result *= 255 / (stop - start)
    return np.rint(result, out=result).clip(0, 255, out=result).astype("uint8")


@dataclass(frozen=True)
class DecodeConfig:
    """How an image becomes uint8 pixels. A run stores it, to decode new files in the same way.

    Attributes:
        shape: The height, width and channel count of the result.
        integers: The value range of integer files of more than 8 bits per channel.
        floats: The value range of floating-point files.
        light_on_black: Whether a light drawing on a transparent background is composited on black.
            Any other transparency is composited on white.
        resize: `"crop"` scales the image to cover `shape` and keeps its centre, `"pad"` scales it
            to fit and centres it on black, and `"squash"` scales each axis separately.
        jpeg_draft: Whether a large JPEG is decoded at a reduced scale. This is faster, but the
            pixels differ from those of an exported model's preprocessing.
        invert_white_is_zero: Whether a TIFF of more than 8 bits in which 0 is white is inverted.
        legacy_reading: Whether files are labelled and grouped as for run formats 1 to 3, so that
            such a run gets the splits that it was trained on.
    """

    shape: tuple[int, int, int]
    integers: ValueRange | None = None
    floats: ValueRange | None = None
    light_on_black: bool = True
    resize: str = "crop"
    jpeg_draft: bool = False
    invert_white_is_zero: bool = True
    legacy_reading: bool = False

    def __post_init__(self) -> None:
        if self.resize not in RESIZE_MODES:
            raise ValueError(
                f"`resize` must be one of {', '.join(RESIZE_MODES)}. "
                f"Received: resize={self.resize!r}"
            )

    def pixels(self, item: EncodedImage | np.ndarray) -> np.ndarray:
        """Return a file, or a uint8 array `(H, W, C)`, as a uint8 array of `shape`."""
        if not isinstance(item, np.ndarray):
            with self.decode_image(item) as image:
                return self.resize_image(image)
        if item.shape == self.shape:
            return item
        if item.shape[2] != self.shape[2]:
            item = np.asarray(self._convert_mode(Image.fromarray(item.squeeze())))
        bands = map(Image.fromarray, np.moveaxis(np.atleast_3d(item), 2, 0))
        return np.dstack([np.asarray(self._apply_resize_mode(band)) for band in bands])

    @contextlib.contextmanager
    def decode_image(self, item: EncodedImage) -> Iterator[Image.Image]:
        """Yield the file as an upright, opaque, 8-bit image of its own size."""
        with open_image(item) as stored:
            if self.jpeg_draft:
                stored.draft(None, (2 * max(self.shape[:2]),) * 2)
            is_large = stored.width * stored.height > _MAX_CONCURRENT_PIXELS
            with _large_image_lock if is_large else contextlib.nullcontext():
                image = self._convert_mode(self._remove_alpha(self._load_8_bits(item, stored)))
                transpose = _EXIF_TRANSPOSES.get(_get_exif_orientation(stored))
                yield image if transpose is None else image.transpose(transpose)

    def resize_image(self, image: Image.Image) -> np.ndarray:
        pixels = np.atleast_3d(np.asarray(self._apply_resize_mode(image)))
        return np.broadcast_to(pixels, self.shape)

    def _apply_resize_mode(self, image: Image.Image) -> Image.Image:
        height, width, _ = self.shape
        if self.resize == "crop":
            return ImageOps.fit(image, (width, height))
        if self.resize == "squash":
            return image.resize((width, height))
        scale = min(width / image.width, height / image.height)
        new_width, new_height = (max(1, int(side * scale + 0.5)) for side in image.size)
        padded = Image.new(image.mode, (width, height))
        offset = (width - new_width) // 2, (height - new_height) // 2
        padded.paste(image.resize((new_width, new_height)), offset)
        return padded

    def _convert_mode(self, image: Image.Image) -> Image.Image:
        if image.mode not in ("L", "RGB"):
            image = image.convert("RGB")
        return image.convert("L") if self.shape[2] == 1 and image.mode != "L" else image

    def _load_8_bits(self, item: EncodedImage, stored: Image.Image) -> Image.Image:
        values = None
        if not (stored.mode.startswith("RGB") and self.integers == (0, 65535)):
            values = read_high_depth_values(item, stored, self.invert_white_is_zero)
        stored.load()
        if values is None:
            return stored
        value_range = self.floats if values.dtype.kind == "f" else self.integers
        image = Image.fromarray(rescale_to_uint8(values, resolve_image_range(values, value_range)))
        if stored.mode == "RGBA":
            image.putalpha(stored.getchannel("A"))
        return image

    def _remove_alpha(self, image: Image.Image) -> Image.Image:
        if not image.has_transparency_data:
            return image
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        alpha = image.getchannel("A")
        foreground = ImageStat.Stat(image.convert("L"), alpha)
        is_light = self.light_on_black and foreground.sum[0] > 191 * foreground.count[0]
        background = Image.new("RGB", image.size, "black" if is_light else "white")
        background.paste(image, mask=alpha)
        return background
