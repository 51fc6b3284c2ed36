"""Parsing CSV, JSON and Parquet files into frames of strings, indexed by line number."""

import io
import json
from pathlib import Path
from typing import Any

import pandas as pd

MAX_TABLE_BYTES = 2**28
MAX_CELL_COUNT = 50_000_000
DELIMITED_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (*DELIMITED_SUFFIXES, ".json", ".jsonl", ".parquet", ".xlsx", ".xls", ".ods")


def _check_file_size(path: Path) -> None:
    if (size := path.stat().st_size) > MAX_TABLE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes. A table has at most {MAX_TABLE_BYTES:,}.")


def _check_cell_count(path: Path, cell_count: int) -> None:
    if cell_count > MAX_CELL_COUNT:
        raise ValueError(
            f"{path} has {cell_count:,} cells. A table has at most {MAX_CELL_COUNT:,}."
        )


def _read_text(path: Path) -> str:
    _check_file_size(path)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save the table as CSV UTF-8.") from error


def read_delimited(path: Path) -> pd.DataFrame:
    """Return the non-empty lines and columns of a CSV file, with any title and header lines."""
    text = _read_text(path)
    lines = text.split("\n")
    delimiter = max("\t;,|", key=lambda candidate: sum(candidate in line for line in lines[:1000]))
    column_count = 1 + max(line.count(delimiter) for line in lines)
    _check_cell_count(path, column_count * len(lines))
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


def read_json_records(path: Path) -> Any:
    """Return the value of a JSON file, or the list of the values in a JSON Lines file."""
    text = _read_text(path)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text)
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def read_parquet_records(path: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    _check_file_size(path)
    file = pyarrow.parquet.ParquetFile(path)
    _check_cell_count(path, file.metadata.num_rows * file.metadata.num_columns)
    return file.read().to_pylist()


def format_cell(value: Any) -> str:
    """Return a JSON value as a cell. A list of one value is that value."""
    if isinstance(value, list) and len(value) < 2:
        return format_cell(value[0]) if value else ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()


def build_frame(path: Path, records: list[dict[str, Any]]) -> pd.DataFrame:
    """Return `records` with a column for each key, numbered from 1."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    _check_cell_count(path, len(keys) * len(records))
    rows = [[format_cell(record.get(key)) for key in keys] for record in records]
    return pd.DataFrame(rows, range(1, len(rows) + 1), keys, object)
