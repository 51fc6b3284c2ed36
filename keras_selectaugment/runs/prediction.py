"""A finished run on new image files."""

import csv
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple

import keras
import numpy as np
from scipy.special import softmax

from keras_selectaugment.data import file_listing
from keras_selectaugment.data.decoding import UnreadableImageError, map_in_threads
from keras_selectaugment.data.outputs import escape_cell
from keras_selectaugment.runs.directory.run import Run

PathLike = str | os.PathLike[str]

MAX_BATCH_PIXELS = 2**19
MAX_BATCH_SIZE = 64


class Prediction(NamedTuple):
    """One class of a file. If the file is unreadable, `error` says why and the rest is `None`."""

    file: Path
    class_name: str | None
    probability: float | None
    error: str | None = None


def predict_logits(classifier: keras.Model, images: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the logits of `images`, in batches."""
    pixel_count = np.prod(classifier.input_shape[1:3])
    batch_size = int(np.clip(MAX_BATCH_PIXELS // pixel_count, 1, MAX_BATCH_SIZE))
    for batch in itertools.batched(images, batch_size):
        yield classifier.predict_on_batch(np.array(batch, "float32"))


def _list_images(paths: Iterable[PathLike]) -> Iterator[Path]:
    for path in (Path(path).expanduser() for path in paths):
        if path.is_dir():
            yield from filter(file_listing.is_image, file_listing.list_files(path))
        else:
            yield path


class Predictor:
    """The model of a finished run, loaded once. It reads image files as training did.

    Args:
        run: The `--out` of `selectaugment train`, or the result of `runs.train`.

    Attributes:
        classifier: The Keras network.
        class_names: The name of each of its outputs.
        reading: Its `pixels(path)` returns the uint8 array that the network gets for a file.
    """

    def __init__(self, run: PathLike) -> None:
        run = Run(run)
        self.classifier = run.load_model().classifier
        self.class_names, self.reading = run.class_names, run.decode_config
        if (channels := self.reading.shape[2]) not in (1, 3):
            raise ValueError(f"{run.path} takes {channels} channels, and image files have 1 or 3.")

    def __call__(self, *paths: PathLike, top_k: int | Literal["all"] = 1) -> Iterator[Prediction]:
        """Classify the image files `paths`, and the images under those that are directories.

        Each file gives its `top_k` most probable classes, which may be "all", in descending order.
        An unreadable file gives one prediction with an `error`.
        """
        if top_k != "all" and not (isinstance(top_k, int) and top_k >= 1):
            raise ValueError(f"`top_k` must be a positive integer or 'all'. Received: {top_k!r}")
        return self._predict_files(_list_images(paths), None if top_k == "all" else top_k)

    def _predict_files(self, files: Iterator[Path], top_k: int | None) -> Iterator[Prediction]:
        files, prefetched_files = itertools.tee(files)
        images, prefetched = itertools.tee(map_in_threads(self.reading.pixels, prefetched_files))
        readable = (image for image in prefetched if isinstance(image, np.ndarray))
        logits = itertools.chain.from_iterable(predict_logits(self.classifier, readable))
        for file, image in zip(files, images, strict=True):
            if isinstance(image, UnreadableImageError):
                yield Prediction(file, None, None, str(image))
                continue
            probabilities = softmax(np.asarray(next(logits), "float64"))
            for index in np.argsort(-probabilities, kind="stable")[:top_k]:
                yield Prediction(file, self.class_names[index], float(probabilities[index]))


def write_predictions(predictions: Iterable[Prediction], file: IO[str]) -> None:
    """Write the predictions without an error as CSV."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["file", "class", "probability"])
    for path, class_name, probability, _ in predictions:
        if class_name is not None:
            name = os.fsencode(path).decode(errors="backslashreplace")
            writer.writerow([escape_cell(name), escape_cell(class_name), f"{probability:.4f}"])
