"""`selectaugment predict` and `selectaugment export`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from keras_selectaugment import runs
from keras_selectaugment.cli.options import RunPath
from keras_selectaugment.cli.output import console, print_lines
from keras_selectaugment.data import outputs
from keras_selectaugment.data.sources import format_truncated_list
from keras_selectaugment.runs.prediction import Prediction, write_predictions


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
