"""A trained model's report: its tables, and one HTML page that needs no other file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from keras_selectaugment.analysis.pages import render_image, render_page, render_pixels
from keras_selectaugment.analysis.plots import plot_confusion
from keras_selectaugment.analysis.scores import BaseScores, Scores, TextTable
from keras_selectaugment.text import render_table

MAX_TABLE_CLASSES = 60
"""With more classes, the confusion matrix is an image."""
MAX_MATRIX_CLASSES = 500
"""With more classes, there is no confusion matrix, whose size is quadratic in the class count."""


class Mistake(NamedTuple):
    file: str
    label: str
    predicted: str
    pixels: np.ndarray


@dataclass(frozen=True, eq=False)
class RunReport:
    """The content of a report, for the terminal or for a page."""

    title: str
    summary: list[str]  # The first item is the headline.
    data_description: list[str]
    scores: BaseScores
    class_names: Sequence[str]
    mistakes: list[Mistake]
    curves: Figure | None  # None if no epoch has trained the model.
    augmentation: str
    selector_report: Any = None  # `model.report()`, under the default selector.
    operations: Figure | None = None  # The plot of `selector_report`.
    audit_url: str | None = None

    @property
    def confusion_size(self) -> int:
        """The number of classes in the confusion matrix, or 0 for a task that has none."""
        return len(self.scores.classes) if isinstance(self.scores, Scores) else 0

    def tabulate_confusion(self, use_indices: bool = False) -> TextTable:
        """With `use_indices`, columns are headed by class indices, and rows by index and name."""
        assert isinstance(self.scores, Scores)
        columns = rows = [self.class_names[index] for index in self.scores.classes]
        if use_indices:
            columns = [f"#{index}" for index in self.scores.classes]
            rows = [f"{index} {name}" for index, name in zip(columns, rows, strict=True)]
        named_counts = zip(rows, self.scores.compute_confusion_matrix(), strict=True)
        header = ["Label \\ predicted", *columns]
        return [header] + [[name, *map(str, counts)] for name, counts in named_counts]

    def _render_confusion_matrix(self) -> Iterator[str]:
        assert isinstance(self.scores, Scores)
        matrix = self.scores.compute_confusion_matrix()
        if len(matrix) > MAX_TABLE_CLASSES:
            yield render_image(plot_confusion(matrix), "The confusion matrix")
            return
        header, *rows = self.tabulate_confusion(use_indices=len(matrix) > 10)
        yield f'<div class="wide"><table class="matrix{" dense" * (len(matrix) > 15)}"><tr>'
        yield "".join(f"<th>{escape(cell)}</th>" for cell in header) + "</tr>"
        for row_index, (row, counts) in enumerate(zip(rows, matrix, strict=True)):
            yield f"<tr><th>{escape(row[0])}</th>"
            for column_index, count in enumerate(counts):
                color = "46,139,87" if column_index == row_index else "214,69,65"
                opacity = 0.7 * (count / counts.sum()) ** 0.6 if count else 0
                yield f'<td style="background:rgba({color},{opacity:.2f})">{count or ""}</td>'
            yield "</tr>"
        yield "</table></div>"

    def _render_body(self) -> Iterator[str]:
        headline, *sentences = map(escape, self.summary)
        yield f'<h1>{escape(self.title)}</h1><p class="headline">{headline}</p>'
        yield from (f"<p>{sentence}</p>" for sentence in sentences)
        yield "<h2>The data</h2><ul>"
        yield from (f"<li>{escape(line)}</li>" for line in self.data_description)
        if self.audit_url:
            yield f'<li><a href="{escape(self.audit_url)}">The audit</a> lists duplicates and '
            yield "suspected wrong labels.</li>"
        yield "</ul>"
        for title, table in self.scores.tabulate(self.class_names).items():
            yield f"<h2>{title}</h2>{render_table(table)}"
            if "Recall" in table[0]:
                yield "<p>Precision is the fraction of its predictions that are correct. Recall is "
                yield "the fraction of its images that were found.</p>"
        if 0 < self.confusion_size <= MAX_MATRIX_CLASSES:
            yield "<h2>Confusion between classes</h2>"
            yield from self._render_confusion_matrix()
        if self.mistakes:
            yield "<h2>The worst mistakes</h2>"
            yield "<p>As the network received them. Wrong labels show here first.</p>"
        for file, label, predicted, pixels in self.mistakes:
            yield f"<figure>{render_pixels(pixels, file)}<figcaption><b>{escape(label)}</b>, "
            yield f"predicted as <b>{escape(predicted)}</b><br>"
            yield f"<small>{escape(file)}</small></figcaption></figure>"
        if self.curves is None:
            yield f"<h2>The model</h2><p>{escape(self.augmentation)}</p>"
            return
        yield "<h2>Learning curves</h2>"
        yield render_image(self.curves, "Loss, accuracy and augmentation")
        yield f"<h2>What the augmentation chose</h2><p>{escape(self.augmentation)}</p>"
        if self.selector_report:
            yield f'<div class="wide">{self.selector_report._repr_html_()}</div>'
        if self.operations:
            yield render_image(self.operations, "Each operation, and its strength over time")

    def to_html(self) -> str:
        return render_page(self.title, self._render_body())
