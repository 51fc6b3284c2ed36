"""A finished run on new image files."""

import csv
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from keras_selectaugment.data import file_listing
from keras_selectaugment.data.decoding import UnreadableImageError, map_in_threads
from keras_selectaugment.data.outputs import escape_cell
from keras_selectaugment.runs import inference
from keras_selectaugment.runs.directory.run import Run

PathLike = str | os.PathLike[str]


class Prediction(NamedTuple):
    """One class of a file, or its numbers. If the file is unreadable, `error` says why."""

    file: Path
    class_name: str | None = None  # "" for an image without any label, in a multi-label run
    probability: float | None = None
    error: str | None = None
    unknown: bool | None = None  # whether it is unlike the training images, if the run can tell
    values: dict[str, float] | None = None  # of a regression, by name

    def list_cells(self) -> list[tuple[str, str]]:
        """Return the name and the text of each column of the command's output."""
        probability = "" if self.probability is None else f"{self.probability:.4f}"
        cells = [("class", escape_cell(self.class_name or "")), ("probability", probability)]
        if self.values:
            cells = [(escape_cell(name), f"{value:.6g}") for name, value in self.values.items()]
        name = escape_cell(os.fsencode(self.file).decode(errors="backslashreplace"))
        flag = [] if self.unknown is None else [("unknown", str(self.unknown).lower())]
        return [("file", name), *cells, *flag]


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
        model: The run's model, if it is already loaded.

    Attributes:
        classifier: The Keras network.
        class_names: The name of each of its outputs.
        reading: Its `pixels(path)` returns the uint8 array that the network gets for a file.
    """

    def __init__(self, run: PathLike, model: Any = None) -> None:
        run = Run(run)
        self.model, self.task = model or run.load_model(), run.task
        self.classifier, self.class_names = self.model.classifier, run.class_names
        self.reading = run.decode_config
        self.network = inference.build_network(self.classifier, self.task, run.references)
        names = self.task.output_name, "unknown"
        self.output_names = [name for name in names if name in self.network.output]

    def __call__(
        self, *paths: PathLike, top_k: int | Literal["all"] | None = None
    ) -> Iterator[Prediction]:
        """Predict for the image files `paths`, and the images under those that are directories.

        Each file gives its `top_k` most probable classes, which may be "all", in descending order.
        By default that is one class, or each label of probability 0.5 or more. A regression gives
        one prediction with `values`, and an unreadable file one with an `error`.
        """
        if top_k not in (None, "all") and not (isinstance(top_k, int) and top_k >= 1):
            raise ValueError(f"`top_k` must be a positive integer or 'all'. Received: {top_k!r}")
        if (channels := self.reading.shape[2]) not in (1, 3):
            raise ValueError(f"The run takes {channels} channels, and image files have 1 or 3.")
        class_count = len(self.class_names) if top_k == "all" else top_k
        return self._predict_files(_list_images(paths), class_count)

    def _predict_files(self, files: Iterator[Path], top_k: int | None) -> Iterator[Prediction]:
        files, prefetched_files = itertools.tee(files)
        images, prefetched = itertools.tee(map_in_threads(self.reading.pixels, prefetched_files))
        readable = (image for image in prefetched if isinstance(image, np.ndarray))
        rows = itertools.chain.from_iterable(
            zip(*(batch[name] for name in self.output_names), strict=True)
            for batch in inference.predict_batches(self.network, readable)
        )
        for file, image in zip(files, images, strict=True):
            if isinstance(image, UnreadableImageError):
                yield Prediction(file, error=str(image))
                continue
            values, *flags = next(rows)
            for fields in self.task.list_predictions(values, top_k):
                yield Prediction(file, unknown=bool(flags[0]) if flags else None, **fields)


def write_predictions(predictions: Iterable[Prediction], file: IO[str]) -> None:
    """Write predictions, none of which has an error, as CSV."""
    writer = csv.writer(file, lineterminator="\n")
    for index, prediction in enumerate(predictions):
        header, row = zip(*prediction.list_cells(), strict=True)
        writer.writerows([row] if index else [header, row])
