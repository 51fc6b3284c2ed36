"""The label files of Label Studio, Roboflow, Vertex AI and Hugging Face, read as label tables."""

from pathlib import Path
from typing import Any

import pandas as pd

from keras_selectaugment.data.readers import table_files
from keras_selectaugment.data.readers.image_index import ImageIndex
from keras_selectaugment.data.readers.plain_table import (
    LabelTable,
    UnrelatedTableError,
    apply_header,
)
from keras_selectaugment.data.sources import DirectoryLayout

type Record = dict[str, Any]

_LABEL_STUDIO_COLUMNS = [
    "annotation_id",
    "annotator",
    "lead_time",
    "created_at",
    "updated_at",
    "id",
]
_VERTEX_SPLIT_KEY = "aiplatform.googleapis.com/ml_use"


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
    cells = table_files.build_frame(path, records)
    return LabelTable(path, "Label Studio", cells, label_columns=list(label_columns))


def _build_vertex_table(path: Path, records: list[Record], lines: Any = None) -> LabelTable:
    cells = table_files.build_frame(path, records)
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
        annotations = item.get("classificationAnnotations") or [
            item.get("classificationAnnotation")
        ]
        ml_use = item.get("dataItemResourceLabels", {}).get(_VERTEX_SPLIT_KEY)
        labels = [annotation["displayName"] for annotation in annotations if annotation]
        records.append({"ml_use": ml_use, "uri": item["imageGcsUri"], "label": labels})
    return _build_vertex_table(path, records)


def _read_named_columns(path: Path, cells: pd.DataFrame) -> LabelTable:
    if {"annotation_id", "annotator"} <= set(cells):  # Its `id` numbers the tasks, not the files.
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
    return _read_named_columns(path, table_files.build_frame(path, records))


def _select_reader(path: Path, index: ImageIndex) -> LabelTable:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a spreadsheet. Save it as CSV UTF-8.")
    if suffix == ".xml":
        raise ValueError(f"{path} is an XML export, such as CVAT's. Export as ImageNet instead.")
    if suffix == ".parquet":
        return _read_records(path, table_files.read_parquet_records(path))
    if suffix in (".json", ".jsonl"):
        return _read_records(path, table_files.read_json_records(path))
    cells = table_files.read_delimited(path)
    if len(cells) and cells.iloc[:, :2].map(lambda c: c.startswith("gs://")).any(axis=1).all():
        return _read_vertex_csv(path, cells)
    return _read_named_columns(path, apply_header(cells, index, path))


def read_table(path: Path, index: ImageIndex, layout: DirectoryLayout) -> LabelTable:
    """Read the label file `path` in its format, and find its column of file names."""
    table = _select_reader(path, index)
    table.group_column, table.is_legacy = layout.group_column, index.is_legacy
    table.select_file_column(index, layout.file_column)
    return table
