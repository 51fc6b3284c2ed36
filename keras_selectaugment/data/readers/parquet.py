"""Hugging Face's Parquet files of images or their paths, such as `train-00000-of-00001.parquet`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet

from keras_selectaugment.data.blobs import Blob, BlobStore
from keras_selectaugment.data.readers.classes import encode_labels
from keras_selectaugment.data.readers.plain_table import LabelTable
from keras_selectaugment.data.readers.split_names import describe_pooled_splits, infer_split
from keras_selectaugment.data.readers.table_files import build_frame
from keras_selectaugment.data.readers.targets import clean_labels, encode_targets
from keras_selectaugment.data.sources import DirectoryLayout, Listing, Source, format_truncated_list


def find_image_columns(path: Path) -> list[str]:
    try:
        schema = pyarrow.parquet.read_schema(path)
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"{path} is not a Parquet file: {error}") from error
    structs = [column for column in schema if pyarrow.types.is_struct(column.type)]
    return [column.name for column in structs if column.type.get_field_index("bytes") >= 0]


def _locate_image(stored_path: str, *directories: Path) -> Path:
    """Return the file at `stored_path`, or where that is under `directories` if it has moved."""
    parts = stored_path.replace("\\", "/").split("/")
    # A file's name alone, without its class directory, may be that of another image.
    tails = ["/".join(parts[start:]) for start in range(max(1, len(parts) - 1))]
    candidates = [directory / tail for tail in tails for directory in directories]
    return next(filter(Path.is_file, candidates), candidates[0])


def _read_file(
    path: Path, root: Path, store: BlobStore, layout: DirectoryLayout, is_legacy: bool
) -> tuple[pd.DataFrame, list[str] | None]:
    """Return the samples of one file, and its class names if its labels are indices."""
    file, image_columns = pyarrow.parquet.ParquetFile(path), find_image_columns(path)
    if len(image_columns) > 1 and layout.file_column not in image_columns:
        raise ValueError(f"{path} has several images. Give --file-column, one of: {image_columns}.")
    image_column = layout.file_column if len(image_columns) > 1 else image_columns[0]
    name, items, records = path.relative_to(root).as_posix(), list[Blob | Path](), []
    for batch in file.iter_batches(64):
        for record in batch.to_pylist():
            image = record[image_column] or {}
            if not image.get("bytes") and image.get("path"):
                items.append(_locate_image(image["path"], path.parent, root))
            else:
                items.append(store.append_blob(f"{name}[{len(items)}]", image.get("bytes") or b""))
            records.append({key: record[key] for key in record if key not in image_columns})
    cells = build_frame(path, records)
    table = LabelTable(path, "Hugging Face", cells, layout=layout, is_legacy=is_legacy)
    if layout.group_column not in (None, "none"):
        table.check_column(layout.group_column, "--group-column")
    labels, label_columns = table.read_labels()
    samples = pd.DataFrame({"item": items, "label": labels, "split": None}, labels.index)
    samples["group"] = table.read_groups(label_columns)[0]
    if split_column := table.find_split_column():
        samples["split"] = table.read_splits(split_column, labels != "")
    metadata = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(label_columns[0], {})
    return samples, feature.get("feature", feature).get("names")  # nested for a list of tags


def read_parquet_images(
    root: Path, paths: list[Path], layout: DirectoryLayout, is_legacy: bool
) -> Source:
    """Read the Parquet files `paths`, whose names relative to `root` state their splits."""
    # Parquet is read only by whole row groups, so the images are copied for random access.
    store, frames, notes = BlobStore(), [], list[str]()
    names = [path.relative_to(root).as_posix() for path in paths]
    splits, class_names = dict[str, str | None](), None
    for path, name in zip(paths, names, strict=True):
        samples, stored_names = _read_file(path, root, store, layout, is_legacy)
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
    cells = clean_labels(samples["label"].tolist(), layout.task, notes)
    if class_names and all(isinstance(cell, str) for cell in cells):
        indices = np.array([cell or "-1" for cell in cells]).astype(int)
        labels, class_names, targets = *encode_labels(indices, class_names), None
    else:
        labels, class_names, targets = encode_targets(cells, class_names)
    items, groups, split_names = (samples[key].tolist() for key in ("item", "group", "split"))
    item_names = np.array(list(map(str, items)))
    listing = Listing(np.array(items), labels, item_names, np.array(groups), np.array(split_names))
    description = f"Read as Hugging Face Parquet files: {format_truncated_list(names)}."
    notes += describe_pooled_splits(splits)
    return Source(listing, class_names, 3, description, notes, targets=targets)
