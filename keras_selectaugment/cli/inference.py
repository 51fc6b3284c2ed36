"""The commands that use a finished run's model: `evaluate`, `predict` and `export`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_selectaugment import runs
from keras_selectaugment.analysis.report_page import RunReport
from keras_selectaugment.cli.options import DataSource, RunPath, add_settings_options
from keras_selectaugment.cli.output import console, print_lines, print_table
from keras_selectaugment.data import outputs
from keras_selectaugment.data.sources import format_truncated_list
from keras_selectaugment.runs.evaluation import evaluate_run
from keras_selectaugment.runs.prediction import Prediction, write_predictions
from keras_selectaugment.runs.settings import LAYOUT_OPTIONS

MAX_LISTED_CLASSES = 20


def print_report(report: RunReport) -> None:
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
        report, path = evaluate_run(runs.Run(run), data, out, **layout)
    print_lines(*report.data_description)
    print_report(report)
    print_lines(*report.summary, f"Report: {path}")


def predict(
    run: RunPath,
    files: Annotated[list[Path], typer.Argument(help="Images, or directories to search.")],
    out: Annotated[Path | None, typer.Option(help="A CSV file to write, not the screen.")] = None,
    top_k: Annotated[
        str | None,
        typer.Option(help="The number of classes for each image, or all.", metavar="K|all"),
    ] = None,
) -> None:
    """Give each image's class or numbers, and whether it is unlike the training images, as CSV.

    An unreadable file is named, and the others are still classified.

    selectaugment predict run new-photos --out classes.csv
    """
    if out:
        outputs.check_path_available(out := out.expanduser())
    class_count: Any = int(top_k) if top_k and top_k.isdecimal() else top_k
    predictions = runs.Predictor(run)(*files, top_k=class_count)
    prediction_count = error_count = 0

    def count_predictions() -> Iterator[Prediction]:
        nonlocal prediction_count, error_count
        for prediction in predictions:
            if prediction.error:
                error_count += 1
                print_lines(f"Left out: {prediction.error}", is_error=True)
            else:
                prediction_count += 1
                yield prediction
        if not prediction_count:
            raise ValueError(f"There is no readable image in {format_truncated_list(files)}.")

    def write_file(path: Path) -> None:
        # Without the byte-order mark, Excel misreads accents.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            write_predictions(count_predictions(), file)

    if out:
        path = outputs.save_output(out, write_file)
        print_lines(f"{prediction_count:,} predictions are in {path}.")
    else:
        write_predictions(count_predictions(), sys.stdout)
    if error_count:
        print_lines(f"{error_count:,} files could not be read.", is_error=True)


def export(
    run: RunPath,
    format: Annotated[str, typer.Option(help="onnx, litert or saved_model.")],
    out: Annotated[Path, typer.Option(help="The file to write; for saved_model, a directory.")],
    quantize: Annotated[
        bool, typer.Option(help="Store the weights in 8 bits; for onnx and litert.")
    ] = False,
    data: Annotated[
        str | None, typer.Option(help="Labelled images to verify on; by default the run's own.")
    ] = None,
) -> None:
    """Write a run's model for another runtime, with its resizing and class names inside.

    The result is run in that runtime, and kept only if it agrees with the Keras model.

    selectaugment export run --format onnx --out model.onnx
    """
    with console.status("Exporting"):
        result = runs.export(run, out, format, quantize, data)
    print_lines(result)
