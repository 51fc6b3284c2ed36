"""Writing a run's artifact, and verifying it in its runtime against the Keras model."""

import importlib
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_selectaugment.data import Data, load_evaluation_data, outputs
from keras_selectaugment.files import write_atomically
from keras_selectaugment.runs.directory.file_io import explain_load_errors, write_run_file
from keras_selectaugment.runs.directory.run import Run
from keras_selectaugment.runs.inference import predict_batches
from keras_selectaugment.runs.prediction import Predictor
from keras_selectaugment.runs.settings import LAYOUT_OPTIONS, check_choice

FORMATS = ("onnx", "litert", "saved_model")
"""Each is a module of this package, with `write_artifact` and `load_artifact`."""

SAMPLE_COUNT = 64
RESIZED_SAMPLE_COUNT = 8
# The limits are on an image's largest difference in an output, in `RunTask.get_output_unit`.
MAX_DIFFERENCE = 0.03
MAX_QUANTIZED_MEAN_DIFFERENCE = 0.03
MAX_QUANTIZED_CHANGED_FRACTION = 0.05


class ExportResult(NamedTuple):
    """A verified artifact."""

    path: Path
    byte_count: int
    latency_seconds: float  # The median for one image.
    sample_count: int
    agreement: float  # The fraction of the samples that get the Keras model's class.
    mean_difference: float
    max_difference: float

    def describe_agreement(self) -> str:
        return (
            f"the Keras model's top output on {self.agreement:.1%} of {self.sample_count} images; "
            f"the outputs differ by {self.mean_difference:.4f} on average and "
            f"{self.max_difference:.4f} at most"
        )

    def __str__(self) -> str:
        return (
            f"{self.path}: {self.byte_count / 1e6:.1f} MB, {1000 * self.latency_seconds:.1f} ms "
            f"for one image.\nIt gives {self.describe_agreement()}."
        )


def _import_format(format: str) -> Any:
    try:
        return importlib.import_module(f"{__package__}.{format}")
    except ImportError as error:
        raise ImportError(f"The format {format} needs keras-selectaugment[all]: {error}") from error


def save_run_saved_model(run: Run, model: keras.Model) -> None:
    if not run.saved_model_path.exists():
        writer = _import_format("saved_model")
        with write_run_file(run.saved_model_path) as temporary_path:
            writer.write_artifact(Predictor(run, model), temporary_path, False)


def save_export_samples(run: Run, data: Data) -> None:
    """Store some images in the run, so that an export can be verified without the data."""
    images, _ = (data.validation or data.train).sample(SAMPLE_COUNT).arrays()
    run.write_arrays("export_samples", images=images)


def _load_samples(run: Run, data: str | None) -> np.ndarray:
    if data is None and (arrays := run.read_arrays("export_samples")):
        return arrays["images"]
    settings = run.settings
    layout = {} if data else {name: getattr(settings, name) for name in LAYOUT_OPTIONS}
    layout["task"] = settings.task or "classification"
    source = data or settings.data
    try:
        split, _ = load_evaluation_data(source, run.decode_config, run.class_names, **layout)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error} Pass --data, to verify the export on.") from error
    return split.sample(SAMPLE_COUNT).arrays()[0]


def _verify_artifact(
    path: Path, classify: Callable, predictor: Predictor, samples: np.ndarray, quantize: bool
) -> ExportResult:
    """Return the measurements, or raise `ValueError` if they exceed the limits."""
    # Images of another size and aspect ratio verify the preprocessing too.
    images = [*samples, *samples[:RESIZED_SAMPLE_COUNT].repeat(2, axis=1).repeat(3, axis=2)]
    batches = predict_batches(predictor.network, map(predictor.reading.pixels, images))
    expected = np.concatenate([batch[predictor.task.output_name] for batch in batches])
    actual, durations = np.empty_like(expected), []
    for index, image in enumerate(images):
        start = time.perf_counter()
        actual[index] = classify(image[None])[0]
        durations.append(time.perf_counter() - start)
    unit = predictor.task.get_output_unit(expected)
    actual, expected = actual / unit, expected / unit
    differences = np.abs(actual - expected).max(axis=1)
    margins = expected.max(axis=1) - expected[np.arange(len(images)), actual.argmax(axis=1)]
    result = ExportResult(
        path=path,
        byte_count=sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file()),
        latency_seconds=statistics.median(durations),
        sample_count=len(images),
        agreement=float(np.mean(margins == 0)),
        mean_difference=float(differences.mean()),
        max_difference=float(differences.max()),
    )
    agrees = result.max_difference <= MAX_DIFFERENCE
    if quantize:
        changed_fraction = np.mean(margins > MAX_DIFFERENCE)  # of the classes, ties aside
        agrees = result.mean_difference <= MAX_QUANTIZED_MEAN_DIFFERENCE
        agrees &= bool(changed_fraction <= MAX_QUANTIZED_CHANGED_FRACTION)
    if not agrees:
        advice = " Export without --quantize." if quantize else ""
        raise ValueError(
            "Nothing was written, since the export disagrees with the Keras model: it gives "
            f"{result.describe_agreement()}.{advice}"
        )
    return result


def export(
    run: str | os.PathLike[str],
    output_path: str | os.PathLike[str],
    format: str,
    quantize: bool = False,
    data: str | None = None,
) -> ExportResult:
    """Write a finished run for another runtime, with its resizing and class names inside.

    The artifact is first run in that runtime. If it disagrees with the Keras model, nothing is
    written and a `ValueError` is raised.

    Args:
        run: The `--out` of `selectaugment train`, or the result of `runs.train`.
        output_path: The file to write or, for a SavedModel, a new directory.
        format: "onnx", "litert" or "saved_model".
        quantize: Store the weights in 8 bits. For "onnx" and "litert".
        data: Labelled images to verify on. By default those that the run has stored.
    """
    check_choice("format", format, FORMATS)
    if quantize and format == "saved_model":
        raise ValueError("--quantize requires --format onnx or litert. Received: saved_model")
    run, output_path = Run(run), Path(output_path).expanduser()
    outputs.check_outside(data or run.settings.data, output_path)
    outputs.check_path_available(output_path)
    if format == "saved_model" and output_path.exists():
        raise FileExistsError(f"{output_path} exists. Choose another --out.")
    module, predictor, samples = _import_format(format), Predictor(run), _load_samples(run, data)
    # The conversion is slow, so it takes place where a kill leaves nothing among the user's files.
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "artifact")
        module.write_artifact(predictor, path, quantize)
        with explain_load_errors(output_path, "Nothing was written. Try another --format."):
            classify = module.load_artifact(path, predictor.task.output_name)
        result = _verify_artifact(path, classify, predictor, samples, quantize)
        if path.is_dir():
            with write_atomically(output_path) as temporary_path:
                shutil.copytree(path, temporary_path)
        else:
            outputs.save_output(output_path, lambda target: shutil.copyfile(path, target))
    return result._replace(path=output_path)
