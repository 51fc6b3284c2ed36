"""All of `selectaugment train`: settings, data, training, audit, export, figures and report."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from keras_selectaugment.analysis.audit import audit_data, compute_features
from keras_selectaugment.analysis.report_page import RunReport
from keras_selectaugment.analysis.scores import Scores
from keras_selectaugment.data import Data
from keras_selectaugment.data.outputs import check_outside
from keras_selectaugment.runs import evaluation, figures, plan
from keras_selectaugment.runs.callbacks import EpochLogger
from keras_selectaugment.runs.device import describe_device
from keras_selectaugment.runs.directory.run import Run
from keras_selectaugment.runs.execution import Callbacks, get_baseline_settings, train_model
from keras_selectaugment.runs.exporting.artifact import save_export_samples, save_run_saved_model
from keras_selectaugment.runs.recipes import resolve_settings
from keras_selectaugment.runs.settings import RATIO_POOL_SELECTORS

Log = Callable[[str], object]

_AUDIT_PAGE = "audit.html"


def _write_audit(run: Run, data: Data, log: Log) -> None:
    """Labels are checked only if the run has DINOv2's weights: no other run may download them."""
    settings, features = run.settings, None
    if settings.uses_dinov2 and settings.weights != "random":
        features = compute_features(
            data, None if settings.weights == "imagenet" else settings.weights
        )
    audit = audit_data(data, features)
    for line in [*audit.describe(), f"Audit: {audit.save(run.path)[1]}"]:
        log(line)


def _write_outputs(run: Run, model: keras.Model, data: Data, log: Log) -> None:
    """Write the SavedModel, the figures and the audit of a finished run."""
    save_export_samples(run, data)
    if importlib.util.find_spec("tensorflow"):
        save_run_saved_model(run, model)
        log(f"SavedModel: {run.saved_model_path}")
    plots = {"ratio": figures.plot_ratios({run.path.resolve().name: run})}
    plots |= figures.plot_selections(run, data)
    for line in figures.save_figures(plots.items(), run.path / "figures"):
        log(line)
    if not (run.path / _AUDIT_PAGE).exists():
        _write_audit(run, data, log)


def write_report(
    run: Run, model: keras.Model, data: Data, test_scores: Scores | None = None
) -> tuple[RunReport, Path]:
    """Write the report on the test data, and return it with its path."""
    leak_mask = data.get_leak_mask("test")
    report = evaluation.build_report(
        run, model, data.test, leak_mask, data.describe(), scores=test_scores
    )
    if (run.path / _AUDIT_PAGE).exists():
        report = replace(report, audit_url=_AUDIT_PAGE)
    return report, evaluation.save_report(report, run.report_path)


def train(
    data: str | os.PathLike[str] | None,
    output_directory: str | os.PathLike[str],
    *,
    recipe: str | None = None,
    baseline: bool = False,
    callbacks: Callbacks = (),
    log: Log = print,
    on_report: Callable[[RunReport], object] | None = None,
    **options: Any,
) -> Run:
    """Train a classifier, export it and write its report, as `selectaugment train` does.

    Calling it again resumes an interrupted run, and more `epochs` extend a finished one.

    Args:
        data: A directory of images, an `.npz` file or a name in tensorflow-datasets. `None` takes
            the recipe's.
        output_directory: The run's directory.
        recipe: A name that `selectaugment recipes` lists.
        baseline: Also train without augmentation, and compare the two in the report.
        callbacks: Keras callbacks for `fit`.
        log: Receives each line of text.
        on_report: Receives the report's content, before its summary is logged.
        **options: The command's other options, with underscores: `epochs=5`, `flip=False`.
    """
    run = Run(output_directory)
    settings = resolve_settings(recipe, run.settings if run.exists else None, data=data, **options)
    if options.get("intervals") and settings.selector not in RATIO_POOL_SELECTORS:
        warnings.warn(f"Only {' and '.join(RATIO_POOL_SELECTORS)} use --intervals.", stacklevel=2)
    check_outside(settings.data, run.path)
    with run.lock():
        dataset = plan.load_run_data(settings, run)
        for line in dataset.describe():
            log(line)
        settings = plan.apply_plan(settings, dataset)
        if run.check_settings(settings, dataset, allow_extension=True) and run.trained_epochs:
            log(f"Continuing after epoch {run.trained_epochs}, with a new schedule.")
        if run.trained_epochs != settings.epochs:
            log(describe_device())
            log(plan.describe_plan(settings, dataset))
        callbacks = [EpochLogger(log), *callbacks]
        test_scores: list[Scores] = []
        train_model(
            settings, run, dataset, callbacks, tensorboard=True, on_test_scores=test_scores.append
        )
        log(f"Model: {run.model_path}")
        model = run.load_model()
        try:
            _write_outputs(run, model, dataset, log)
            if baseline:
                log("The baseline, without augmentation:")
                baseline_run = Run(run.path / "baseline")
                train_model(
                    get_baseline_settings(settings), baseline_run, dataset, callbacks, False
                )
        finally:  # Whatever has failed, the report gives the stored model's accuracy.
            report, path = write_report(run, model, dataset, *test_scores)
            if on_report:
                on_report(report)
            for line in [*report.summary, f"Report: {path}"]:
                log(line)
    return run
