"""Finished runs as a table, in Markdown and CSV, beside the published values."""

import csv
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from keras_selectaugment.data import outputs
from keras_selectaugment.experiments.tables import TABLES, Row
from keras_selectaugment.runs import Run

PUBLISHED = json.loads(Path(__file__).with_name("published.json").read_bytes())["columns"]
_FULL_SIZE_RECIPES = {"cifar10-small": "cifar10-wrn-28-10"}

# For each metric of result.json: its heading, its scale factor and its decimals.
_METRICS = {
    "test_accuracy": ("Accuracy (%)", 100, 2),
    "test_top_5_accuracy": ("Top-5 (%)", 100, 2),
    "test_f1": ("F1 (%)", 100, 2),
    "test_mean_absolute_error": ("Mean absolute error", 1, 4),
    "augment_ratio": ("Augmented (%)", 100, 0),
}
_COST_METRICS = {
    "selector_parameters": ("Selector's parameters", 1, 0),
    "seconds": ("Wall time (s)", 1, 1),
    "cpu_seconds": ("CPU time (s)", 1, 1),
}


class ResultTable(NamedTuple):
    title: str
    caption: str
    text_rows: list[list[str]]
    """The header and the rows, with each metric as "mean ± standard deviation"."""
    numeric_rows: list[list[str | float]]
    """The header and the rows, with the mean and the standard deviation in separate columns."""
    paths: tuple[Path, ...] = ()

    @property
    def markdown(self) -> str:
        header, *rows = ([_escape_markdown(cell) for cell in row] for row in self.text_rows)
        lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
        return "\n".join([f"## {self.title}", "", _escape_markdown(self.caption), "", *lines, ""])

    def save(self, stem: Path) -> "ResultTable":
        def write_markdown(path: Path) -> None:
            path.write_text(self.markdown, "utf-8")

        def write_csv(path: Path) -> None:
            # Without the byte-order mark, Excel misreads the "±" of the published values.
            with path.open("w", encoding="utf-8-sig", newline="") as file:
                csv.writer(file).writerows(self.numeric_rows)

        markdown_path = outputs.save_output(stem.with_suffix(".md"), write_markdown)
        csv_path = outputs.save_output(stem.with_suffix(".csv"), write_csv)
        return self._replace(paths=(markdown_path, csv_path))


def _escape_markdown(text: str) -> str:
    """Escape Markdown's special characters, except an underscore inside a word."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def summarize_runs(
    table: str, rows: Sequence[tuple[Row, list[Run]]], recipe: str | None, caption: str
) -> ResultTable:
    """Summarize each row's runs, of which there is one for each seed."""
    column = _FULL_SIZE_RECIPES.get(recipe or "", recipe)
    published = [PUBLISHED.get(column, {}).get(row.key, "") for row, _ in rows]
    first_result = rows[0][1][0].result
    metrics = _METRICS | (_COST_METRICS if table == "cost" else {})
    metrics = {name: style for name, style in metrics.items() if name in first_result}
    header, headings = TABLES[table].header, [heading for heading, _, _ in metrics.values()]
    text_rows: list[list[str]] = [[*header, *headings]]
    numeric_rows: list[list[str | float]] = [
        [*header, *(heading + suffix for heading in headings for suffix in ("", " SD"))]
    ]
    for row, runs in rows:
        text_rows.append(list(row.labels))
        numeric_rows.append(list(row.labels))
        for name, (_, factor, decimals) in metrics.items():
            values = [factor * run.result[name] for run in runs]
            mean = statistics.fmean(values)
            deviation = statistics.stdev(values) if len(values) > 1 else None
            suffix = f" ± {deviation:.{decimals}f}" if deviation is not None and decimals else ""
            text_rows[-1].append(f"{mean:.{decimals}f}{suffix}")
            numeric_rows[-1] += [round(mean, 4), "" if deviation is None else round(deviation, 4)]
    if any(published):
        caption += f" The published values are those of the paper's set-up {column}."
        for index, value in enumerate(["Published", *published]):
            text_rows[index].append(value)
            numeric_rows[index].append(value)
    return ResultTable(TABLES[table].title, caption, text_rows, numeric_rows)
