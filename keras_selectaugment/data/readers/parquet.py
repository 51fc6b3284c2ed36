"""Hugging Face's Parquet files of encoded images, such as `data/train-00000-of-00001.parquet`."""

import io
import json
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet

from keras_selectaugment.data.readers.classes import clean_labels, encode_labels
from keras_selectaugment.data.readers.plain_table import Table
from keras_selectaugment.data.readers.split_names import describe_pooled_splits, infer_split
from keras_selectaugment.data.readers.table_files import build_frame
from keras_selectaugment.data.sources import Layout, Listing, Source, format_truncated_list


class _BlobStore:
    """A temporary file of encoded images. Parquet itself is read only by whole row groups."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append_blob(self, name: str, blob: bytes) -> "_Blob":
        offset = self._file.seek(0, io.SEEK_END)
        return _Blob(self, name, offset, self._file.write(blob))

    def read_bytes(self, offset: int, length: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)


@dataclass(frozen=True, slots=True)
class _Blob:
    store: _BlobStore
    name: str
    offset: int
    length: int

    def open(self, mode: str) -> IO[bytes]:
        return io.BytesIO(self.store.read_bytes(self.offset, self.length))

    def __str__(self) -> str:
        return self.name


def find_image_columns(path: Path) -> list[str]:
    """Return the columns of a Parquet file that contain encoded images."""
    try:
        schema = pyarrow.parquet.read_schema(path)
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"{path} is not a Parquet file: {error}") from error
    structs = [column for column in schema if pyarrow.types.is_struct(column.type)]
    return [column.name for column in structs if column.type.get_field_index("bytes") >= 0]


def _read_file(
    path: Path, name: str, store: _BlobStore, layout: Layout
) -> tuple[pd.DataFrame, list[str] | None]:
    """Return the samples of one file, and its class names if its labels are indices."""
    file, image_columns = pyarrow.parquet.ParquetFile(path), find_image_columns(path)
    if len(image_columns) > 1 and layout.file_column not in image_columns:
        raise ValueError(f"{path} has several images. Give --file-column, one of: {image_columns}.")
    image_column = layout.file_column if len(image_columns) > 1 else image_columns[0]
    blobs, records = list[_Blob](), []
    for batch in file.iter_batches(64):
        for record in batch.to_pylist():
            blob = (record[image_column] or {}).get("bytes") or b""
            blobs.append(store.append_blob(f"{name}[{len(blobs)}]", blob))
            records.append({key: record[key] for key in record if key not in image_columns})
    table = Table(path, "Hugging Face", build_frame(path, records))
    labels, label_columns = table.read_labels(layout.label_column)
    samples = pd.DataFrame({"item": blobs, "label": labels, "split": None}, labels.index)
    samples["group"] = table.read_groups(layout.group_column, label_columns)[0]
    if split_column := table.find_split_column():
        samples["split"] = table.read_splits(split_column, labels != "")
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(label_columns[0], {})
    return samples, feature.get("names")


def read_parquet_images(root: Path, paths: list[Path], layout: Layout) -> Source:
    """Read the Parquet files `paths`, whose names relative to `root` state their splits."""
    store, frames, notes = _BlobStore(), [], list[str]()
    names = [path.relative_to(root).as_posix() for path in paths]
    splits, class_names = dict[str, str | None](), None
    for path, name in zip(paths, names, strict=True):
        samples, stored_names = _read_file(path, name, store, layout)
        if class_names and stored_names != class_names:
            raise ValueError(
                f"{path} has other classes than {paths[0]}. Give one subset as --data."
            )
        class_names = stored_names
        split = infer_split(name) if len(paths) > 1 else None
        splits[name.partition("-0")[0]] = split
        frames.append(samples.assign(split=[cell or split or "train" for cell in samples["split"]]))
    samples = pd.concat(frames)
    samples = samples[samples["split"] != "unlabelled"]
    labels = np.array(clean_labels(samples["label"].tolist(), notes))
    if class_names:
        labels = np.where(labels == "", "-1", labels).astype(int)
    labels, class_names = encode_labels(labels, class_names)
    columns = (
        samples["item"].to_numpy(),
        labels,
        np.array(list(map(str, samples["item"]))),
        np.array(samples["group"].tolist()),
    )
    listings = {
        split: Listing(*(column[samples["split"] == split] for column in columns))
        for split in samples["split"].unique()
    }
    description = f"Read as Hugging Face Parquet files: {format_truncated_list(names)}."
    return Source(listings, class_names, 3, description, notes + describe_pooled_splits(splits))
