"""A first run that needs no download: digits, whose labels many usual augmentations change."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from keras_selectaugment.files import write_atomically
from keras_selectaugment.runs import Run, figures, pipeline
from keras_selectaugment.runs.callbacks import EpochLogger
from keras_selectaugment.runs.execution import Callbacks, Log, train_model
from keras_selectaugment.runs.exporting.artifact import save_export_samples, save_run_saved_model
from keras_selectaugment.runs.plan import load_run_data
from keras_selectaugment.runs.settings import resolve_settings

_OPTIONS = {"image_size": 24, "train_size": 600, "validation_size": 300, "batch_size": 50}


def load_digit_arrays() -> dict[str, Any]:
    """Return scikit-learn's 1,797 handwritten digits as 8 x 8 uint8 images, 900 for training."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    x, y = np.rint(digits.images[order] * 255 / 16).astype("uint8"), digits.target[order]
    return {"x_train": x[:900], "y_train": y[:900], "x_test": x[900:], "y_test": y[900:]}


def run_demo(
    directory: Path, epochs: int, seed: int, callbacks: Callbacks, log: Log
) -> list[tuple[str, str, str]]:
    """Train under three selectors, write the last run's outputs, and return the results' table."""
    data_path = directory / "digits.npz"  # The other commands can be tried on it too.
    if not data_path.exists():
        with write_atomically(data_path) as temporary_path:
            np.savez_compressed(temporary_path, **load_digit_arrays())
    runs = {selector: Run(directory / selector) for selector in ("all", "none", "adaptive")}
    stored = runs["all"].settings if runs["all"].exists else None
    base = resolve_settings("scratch", stored, data=data_path, epochs=epochs, seed=seed, **_OPTIONS)
    data = load_run_data(base, runs["all"])
    log(f"{len(data.train)} handwritten digits to train on.")
    for selector, run in runs.items():
        log(f"Selector {selector!r}, in {run.path}" + "; already trained" * run.is_finished)
        settings, is_default = replace(base, selector=selector), selector == "adaptive"
        train_model(settings, run, data, [EpochLogger(log), *callbacks], is_default)

    run = runs["adaptive"]
    with run.lock():
        model = run.load_model()
        save_export_samples(run, data)
        save_run_saved_model(run, model)
        report, report_path = pipeline.write_report(run, model, data)
    log(f"\n{report.selector_report}")
    plots = {"ratio": figures.plot_ratios(runs), **figures.plot_selections(run, data)}
    figures.save_figures(plots.items(), directory, log)
    log(f"Report: {report_path}\nSavedModel: {run.saved_model_path}")
    fixed_name = "autoaugment" if base.augmentation == "auto" else base.augmentation
    names = (fixed_name, "a shift alone", base.augmentation)
    return [("Selector", "Augmentation", f"Accuracy on {len(data.test)} test digits")] + [
        (selector, name, f"{run.result['test_accuracy']:.1%}")
        for (selector, run), name in zip(runs.items(), names, strict=True)
    ]
