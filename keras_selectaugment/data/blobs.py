"""Encoded images that are not files of their own: records of a container, and cached pixels."""

import io
import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
from PIL import Image

MAX_MEMORY_BYTES = 2**30
"""The decoded pixels that are kept in memory, over all splits."""
MAX_DISK_FRACTION = 0.5
"""The fraction of the temporary directory's free space that the other decoded pixels may take."""


@dataclass(frozen=True, slots=True)
class Blob:
    name: str
    read: Callable[[], bytes]

    def open(self, mode: str) -> IO[bytes]:
        return io.BytesIO(self.read())

    def __str__(self) -> str:
        return self.name


class BlobStore:
    """A thread-safe temporary file, which is deleted with the last of its blobs."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append_blob(self, name: str, contents: bytes) -> Blob:
        with self._lock:
            offset = self._file.seek(0, io.SEEK_END)
            return Blob(name, partial(self._read_bytes, offset, self._file.write(contents)))

    def _read_bytes(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)


class PixelCache:
    """Keeps the decoded pixels of `count` samples: in memory, then on disk, as far as they fit.

    The samples that do not fit are the first ones, so that a user's own test images are cached.
    """

    def __init__(self, shape: tuple[int, int, int], count: int) -> None:
        disk_bytes = int(MAX_DISK_FRACTION * shutil.disk_usage(tempfile.gettempdir()).free)
        self._memory_start = count - MAX_MEMORY_BYTES // math.prod(shape)
        self.uncached_count = max(0, self._memory_start - disk_bytes // math.prod(shape))
        self._store = BlobStore()

    def store_pixels(self, index: int, item: Any, pixels: np.ndarray) -> Any:
        """Return what replaces `item`, the sample at `index`, whose decoded form is `pixels`."""
        if index >= self._memory_start:
            return pixels
        if index < self.uncached_count or isinstance(item, np.ndarray):
            return item
        buffer = io.BytesIO()
        Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).save(buffer, "PPM")
        return self._store.append_blob(str(item), buffer.getvalue())
