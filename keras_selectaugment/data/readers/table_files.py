"""Reading a label file: CSV, JSON or Parquet, also as a labelling tool exports it.

The tools are Label Studio, Roboflow, Vertex AI and Hugging Face. Every cell becomes a string.
"""

import io
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from keras_selectaugment.data.readers import plain_table
from keras_selectaugment.data.readers.image_index import ImageIndex
from keras_selectaugment.data.readers.plain_table import LabelTable, UnrelatedTableError
from keras_selectaugment.data.sources import DirectoryLayout

MAX_TABLE_BYTES = 2**28
MAX_CELL_COUNT = 50_000_000
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xls", ".ods")

type Record = dict[str, Any]

_LABEL_STUDIO_MARKERS = {"annotation_id", "annotator"}
_LABEL_STUDIO_COLUMNS = [*_LABEL_STUDIO_MARKERS, "lead_time", "created_at", "updated_at", "id"]
_VERTEX_SPLIT_KEY = "aiplatform.googleapis.com/ml_use"


def _check_limit(path: Path, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{path} has {count:,} {unit}. A table has at most {limit:,}.")


def _read_text(path: Path) -> str:
    _check_limit(path, path.stat().st_size, "bytes", MAX_TABLE_BYTES)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save the table as CSV UTF-8.") from error


def _read_delimited(path: Path) -> pd.DataFrame:
    """Return the non-empty lines and columns of a CSV file, with any title and header lines."""
    text = _read_text(path)
    lines = text.split("\n")
    delimiter = max("\t;,|", key=lambda candidate: sum(candidate in line for line in lines[:1000]))
    column_count = 1 + max(line.count(delimiter) for line in lines)
    _check_limit(path, column_count * len(lines), "cells", MAX_CELL_COUNT)
    try:
        cells = pd.read_csv(
            io.StringIO(text),
            sep=delimiter,
            names=range(column_count),
            index_col=False,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} is not a valid CSV file: {error}") from error
    cells = cells.set_axis(cells.index + 1).map(str.strip)
    return cells.loc[cells.ne("").any(axis=1), cells.ne("").any()]


def _read_json_records(path: Path) -> Any:
    """Return the value of a JSON file, or the list of the values in a JSON Lines file."""
    text = _read_text(path)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text)
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def _read_parquet_records(path: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    _check_limit(path, path.stat().st_size, "bytes", MAX_TABLE_BYTES)
    file = pyarrow.parquet.ParquetFile(path)
    _check_limit(path, file.metadata.num_rows * file.metadata.num_columns, "cells", MAX_CELL_COUNT)
    return file.read().to_pylist()


def _format_cell(value: Any) -> str:
    """Return a JSON value as a cell. A list of one value is that value."""
    if isinstance(value, list) and len(value) < 2:
        return _format_cell(value[0]) if value else ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()


def build_frame(path: Path, records: list[dict[str, Any]]) -> pd.DataFrame:
    """Return `records` with a column for each key, numbered from 1."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    _check_limit(path, len(keys) * len(records), "cells", MAX_CELL_COUNT)
    rows = [[_format_cell(record.get(key)) for key in keys] for record in records]
    return pd.DataFrame(rows, range(1, len(rows) + 1), keys, object)


def _read_label_studio_tasks(path: Path, tasks: list[Record]) -> LabelTable:
    """Read the JSON export. Each annotation that is not cancelled becomes a line."""
    records, label_columns = [], {}
    for task in tasks:
        annotations = [a for a in task.get("annotations", []) if not a.get("was_cancelled")]
        for annotation in annotations or [{"result": []}]:
            results = [result for result in annotation["result"] if result["type"] == "choices"]
            choices = {result["from_name"]: result["value"]["choices"] for result in results}
            label_columns.update(choices)
            records.append(task["data"] | choices)
    if not label_columns:
        raise ValueError(
            f"{path} is a Label Studio export without `Choices` annotations. Label each image "
            "with the Image Classification template."
        )
    cells = build_frame(path, records)
    return LabelTable(path, "Label Studio", cells, label_columns=list(label_columns))


def _build_vertex_table(path: Path, records: list[Record], lines: Any = None) -> LabelTable:
    cells = build_frame(path, records)
    table = LabelTable(path, "Vertex AI", cells if lines is None else cells.set_axis(lines), "uri")
    is_unassigned = table.cells["ml_use"].map(lambda cell: cell.lower() in ("", "unassigned"))
    table.cells.loc[is_unassigned, "ml_use"] = "" if is_unassigned.all() else "training"
    if is_unassigned.any() and not is_unassigned.all():
        table.notes.append(f"{is_unassigned.sum():,} images without an ML use are training images.")
    return table


def _read_vertex_csv(path: Path, cells: pd.DataFrame) -> LabelTable:
    """Read lines of `[ML_USE,]gs://uri[,label...]`, which have no header."""
    records = []
    for row in cells.to_numpy().tolist():
        ml_use, uri, *labels = ["", *row] if row[0].startswith("gs://") else row
        records.append({"ml_use": ml_use, "uri": uri, "label": list(filter(None, labels))})
    return _build_vertex_table(path, records, cells.index)


def _read_vertex_json(path: Path, items: list[Record]) -> LabelTable:
    records = []
    for item in items:
        single_annotation = item.get("classificationAnnotation")
        annotations = item.get("classificationAnnotations") or [single_annotation]
        ml_use = item.get("dataItemResourceLabels", {}).get(_VERTEX_SPLIT_KEY)
        labels = [annotation["displayName"] for annotation in annotations if annotation]
        records.append({"ml_use": ml_use, "uri": item["imageGcsUri"], "label": labels})
    return _build_vertex_table(path, records)


def _read_named_columns(path: Path, cells: pd.DataFrame) -> LabelTable:
    if _LABEL_STUDIO_MARKERS.issubset(cells):  # Its `id` numbers the tasks, not the files.
        cells = cells.drop(columns=_LABEL_STUDIO_COLUMNS, errors="ignore")
        return LabelTable(path, "Label Studio", cells)
    if {"xmin", "ymin"} <= set(cells):
        raise _build_detection_error(path)
    if path.name == "_classes.csv":  # the file name, then a one-hot column for each class
        return LabelTable(path, "Roboflow", cells, cells.columns[0], list(cells.columns[1:]))
    if path.stem == "metadata" and "file_name" in cells:
        return LabelTable(path, "Hugging Face", cells, "file_name")
    return LabelTable(path, "table", cells)


def _build_detection_error(path: Path) -> ValueError:
    return ValueError(
        f"{path} is an object-detection export (COCO or bounding boxes). Export one class for each "
        "image: Folder Structure in Roboflow, or ImageNet in CVAT."
    )


def _read_records(path: Path, records: Any) -> LabelTable:
    if isinstance(records, dict) and {"images", "annotations"} <= records.keys():
        raise _build_detection_error(path)
    if not (records and isinstance(records, list) and all(isinstance(r, dict) for r in records)):
        raise UnrelatedTableError(f"{path} is not a list of records with file names and labels.")
    try:
        if isinstance(records[0].get("data"), dict):
            return _read_label_studio_tasks(path, records)
        if "imageGcsUri" in records[0]:
            return _read_vertex_json(path, records)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a valid Label Studio or Vertex AI export: {error!r}"
        ) from error
    return _read_named_columns(path, build_frame(path, records))


def _select_reader(path: Path, index: ImageIndex) -> LabelTable:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a spreadsheet. Save it as CSV UTF-8.")
    if suffix == ".xml":
        raise ValueError(f"{path} is an XML export, such as CVAT's. Export as ImageNet instead.")
    if suffix == ".parquet":
        return _read_records(path, _read_parquet_records(path))
    if suffix in (".json", ".jsonl"):
        return _read_records(path, _read_json_records(path))
    cells = _read_delimited(path)
    if len(cells) and cells.iloc[:, :2].map(lambda c: c.startswith("gs://")).any(axis=1).all():
        return _read_vertex_csv(path, cells)
    return _read_named_columns(path, plain_table.apply_header(cells, index, path))


def read_table(path: Path, index: ImageIndex, layout: DirectoryLayout) -> LabelTable:
    table = replace(_select_reader(path, index), layout=layout, is_legacy=index.is_legacy)
    table.select_file_column(index)
    return table
