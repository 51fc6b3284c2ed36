"""All of `selectaugment train`: settings, data, training, audit, export, figures and report."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_selectaugment.analysis.audit import audit_data
from keras_selectaugment.analysis.linear import FOLD_VARIANCE_FACTOR
from keras_selectaugment.analysis.report_page import RunReport
from keras_selectaugment.data import Data
from keras_selectaugment.data.outputs import check_outside, save_text
from keras_selectaugment.runs import evaluation, figures, plan
from keras_selectaugment.runs.callbacks import EpochLogger
from keras_selectaugment.runs.directory.run import Run
from keras_selectaugment.runs.execution import Callbacks, Log, get_baseline_settings, train_model
from keras_selectaugment.runs.exporting.artifact import save_export_samples, save_run_saved_model
from keras_selectaugment.runs.linear_head import load_features
from keras_selectaugment.runs.plan import describe_device
from keras_selectaugment.runs.settings import RATIO_POOL_SELECTORS, Settings, resolve_settings
from keras_selectaugment.text import format_count

_AUDIT_PAGE = "audit.html"


def _write_audit(run: Run, data: Data, log: Log) -> None:
    """Labels are checked only on DINOv2's cached features: no other run may download it."""
    settings, features = run.settings, {}
    if settings.uses_dinov2 and settings.weights != "random" and data.task == "classification":
        features = {name: load_features(run, split) for name, split in data.splits.items() if split}
    audit = audit_data(data, {name: v for name, v in features.items() if v is not None})
    for line in [*audit.describe(), f"Audit: {audit.save(run.path)[1]}"]:
        log(line)


def _write_outputs(run: Run, model: keras.Model, data: Data, log: Log) -> None:
    run.write_arrays("splits", **data.split_digests)  # Formats 1 to 4 lack them.
    save_export_samples(run, data)
    if importlib.util.find_spec("tensorflow"):
        save_run_saved_model(run, model)
        log(f"SavedModel: {run.saved_model_path}")
    if run.trained_epochs:
        plots = {"ratio": figures.plot_ratios({run.path.resolve().name: run})}
        plots |= figures.plot_selections(run, data)
        figures.save_figures(plots.items(), run.path / "figures", log)
    if not (run.path / _AUDIT_PAGE).exists():
        _write_audit(run, data, log)


def write_report(run: Run, model: keras.Model, data: Data) -> tuple[RunReport, Path]:
    """Write the report on the test data, or on the cross-validation. Return it with its path."""
    split, leak_mask, prefix, factor = data.test, data.get_leak_mask("test"), "test ", 1.0
    if run.result.get("is_cross_validated"):
        split, prefix, factor = data.join_splits(), "cross-validated ", FOLD_VARIANCE_FACTOR
        leak_mask = np.zeros(len(split), bool)  # A group is in one fold.
    scored = evaluation.load_scores(run, split, model)
    report = evaluation.build_report(
        run, model, split, scored, leak_mask, data.describe(), prefix, factor
    )
    if (run.path / _AUDIT_PAGE).exists():
        report = replace(report, audit_url=_AUDIT_PAGE)
    return report, save_text(run.report_path, report.to_html())


def _prepare_run(
    run: Run, recipe: str | None, options: dict[str, Any], is_update: bool, log: Log
) -> tuple[Settings, Data]:
    """Return the planned settings and the data. `is_update` restarts a run on changed data."""
    stored = run.settings if run.exists else None
    settings = resolve_settings(recipe, stored, **options)
    if options.get("intervals") and settings.selector not in RATIO_POOL_SELECTORS:
        warnings.warn(f"Only {' and '.join(RATIO_POOL_SELECTORS)} use --intervals.", stacklevel=3)
    data = plan.load_run_data(settings, run, is_update=is_update)
    for line in data.describe():
        log(line)
    if is_update and stored and not run.matches_data(data):
        if not (earlier := run.read_arrays("splits")):
            raise ValueError(
                f"{run.path} has not stored its splits. Run its `train` command once on the "
                "unchanged data, and then --update on the changed data."
            )
        stored = replace(stored, inferred=tuple({*stored.inferred} - {"epochs"}))  # to plan again
        settings = plan.apply_plan(resolve_settings(recipe, stored, **options), data)
        old, new = ({*np.concatenate([*each.values()])} for each in (earlier, data.split_digests))
        log(
            f"Update: {format_count(len(new - old), 'new image')}, and {len(old - new):,} removed. "
            f"The earlier run is in {run.start_update(settings, data)}."
        )
    return plan.apply_plan(settings, data), data


def train(
    data: str | os.PathLike[str] | None,
    output_directory: str | os.PathLike[str],
    *,
    recipe: str | None = None,
    baseline: bool = False,
    update: bool = False,
    callbacks: Callbacks = (),
    log: Log = print,
    on_report: Callable[[RunReport], object] | None = None,
    **options: Any,
) -> Run:
    """Train a model, export it and write its report, as `selectaugment train` does.

    Calling it again resumes an interrupted run, and more `epochs` extend a finished one.

    Args:
        data: A directory of images, an `.npz` file or a name in tensorflow-datasets. `None` takes
            the recipe's.
        output_directory: The run's directory.
        recipe: A name that `selectaugment recipes` lists.
        baseline: Also train without augmentation, and compare the two in the report.
        update: Train the run again on changed data. Each earlier image keeps its split.
        callbacks: Keras callbacks for `fit`.
        log: Receives each line of text.
        on_report: Receives the report's content, before its summary is logged.
        **options: The command's other options, with underscores: `epochs=5`, `flip=False`.
    """
    run = Run(output_directory)
    options["data"] = data
    check_outside(resolve_settings(recipe, **options).data, run.path)
    with run.lock():
        settings, dataset = _prepare_run(run, recipe, options, update, log)
        if run.check_settings(settings, dataset, allow_extension=True) and run.trained_epochs:
            log(f"Continuing after epoch {run.trained_epochs}, with a new schedule.")
        if not run.has_result or run.trained_epochs != settings.epochs:
            log(describe_device())
        callbacks = [EpochLogger(log), *callbacks]
        try:
            train_model(
                settings, run, dataset, callbacks, tensorboard=True, is_comparison=baseline, log=log
            )
        except KeyboardInterrupt:
            if run.has_result:
                log(f"{run.path} keeps its last finished model. The same command resumes.")
            raise
        log(f"Model: {run.model_path}")
        model = run.load_model()
        try:
            _write_outputs(run, model, dataset, log)
            if baseline and (run.result.get("is_cross_validated") or not run.trained_epochs):
                log("The linear head has no augmentation, so it needs no baseline.")
            elif baseline:
                log("The baseline, without augmentation:")
                settings, baseline_run = get_baseline_settings(settings), Run(run.path / "baseline")
                train_model(settings, baseline_run, dataset, callbacks, watch=False)
        finally:  # Whatever has failed, the report gives the stored model's accuracy.
            report, path = write_report(run, model, dataset)
            if on_report:
                on_report(report)
            for line in [*report.summary, f"Report: {path}"]:
                log(line)
    return run
