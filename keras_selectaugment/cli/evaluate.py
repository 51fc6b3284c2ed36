"""`selectaugment evaluate`, and the report in the terminal."""

from pathlib import Path
from typing import Annotated, Any

import typer

from keras_selectaugment.analysis.report_page import RunReport
from keras_selectaugment.cli.options import DataSource, RunPath, add_settings_options
from keras_selectaugment.cli.output import console, print_lines, print_table
from keras_selectaugment.runs import Run
from keras_selectaugment.runs.evaluation import evaluate_run
from keras_selectaugment.runs.settings import LAYOUT_OPTIONS

MAX_LISTED_CLASSES = 20


def print_report(report: RunReport) -> None:
    """Print the report's tables. The summary follows them."""
    print_lines("", report.augmentation, *filter(None, [report.selector_report]), "")
    for title, table in report.scores.tabulate(report.class_names, MAX_LISTED_CLASSES).items():
        print_table(table, title)
    if 0 < report.confusion_size <= 10:
        is_too_wide = sum(max(len(name), 3) + 3 for name in report.tabulate_confusion()[0][1:]) > 55
        print_table(report.tabulate_confusion(use_indices=is_too_wide), "Confusion matrix")
    if rows := [mistake[:3] for mistake in report.mistakes[:5]]:
        print_table([("File", "Label", "Predicted"), *rows], "The worst mistakes")


@add_settings_options(*{*LAYOUT_OPTIONS} - {"task"})
def evaluate(
    run: RunPath,
    data: DataSource,
    out: Annotated[
        Path | None, typer.Option(help="The page to write; by default RUN/report-DATA.html.")
    ] = None,
    **layout: Any,
) -> None:
    """Report a run's accuracy on other labelled data. Classes are matched by name.

    \b
    Of data with splits, the test split is scored:
      selectaugment evaluate run --data new-photos
    """
    with console.status("Scoring"):
        report, path = evaluate_run(Run(run), data, out, **layout)
    print_lines(*report.data_description)
    print_report(report)
    print_lines(*report.summary, f"Report: {path}")
