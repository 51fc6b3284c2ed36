"""Executing a run: starting, resuming or extending it, then selecting and storing its model."""

import gc
import importlib.util
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_selectaugment.analysis.scores import Scores, compute_balanced_weights, fit_temperature
from keras_selectaugment.data import Data, Split
from keras_selectaugment.data.batches import Batches, ShuffledBatches
from keras_selectaugment.data.outputs import check_outside
from keras_selectaugment.model import SelectAugment
from keras_selectaugment.runs import builders
from keras_selectaugment.runs.callbacks import AsyncTensorBoard, RunRecorder, StoredSelectionLog
from keras_selectaugment.runs.directory.file_io import History, explain_load_errors, write_run_file
from keras_selectaugment.runs.directory.run import Run, list_epoch_files
from keras_selectaugment.runs.evaluation import score_split
from keras_selectaugment.runs.linear_head import fit_linear_head, get_last_layer
from keras_selectaugment.runs.plan import load_run_data
from keras_selectaugment.runs.prediction import predict_logits
from keras_selectaugment.runs.settings import NO_POLICY, Settings

Callbacks = Sequence[keras.callbacks.Callback]

MAX_VALIDATION_LOGITS = 2**23
"""Candidates are compared and calibrated on as many samples as give this number of logits."""


class Candidate(NamedTuple):
    """Classifier weights that may become the run's model, and their validation results."""

    kind: str  # as stored in result.json: "probe" for the linear head, "earlier" or "trained"
    weights: list[np.ndarray]
    scores: Scores
    temperature: float


def get_pretraining_settings(settings: Settings) -> Settings:
    """Return the settings of the run that pre-trains the selector's policy for `settings`."""
    return replace(
        settings,
        network=settings.pretrain_beside or settings.network,
        pretrained=None,
        weights=Settings.weights,
        head_first=False,
        freeze_norm=False,
        trained_blocks=None,
        resolution=None,
        epochs=settings.pretrain_epochs or settings.epochs,
        milestones=(),
        **NO_POLICY,
    )


def get_baseline_settings(settings: Settings) -> Settings:
    """Return the same training without any augmentation, shifts and flips included."""
    return replace(settings, selector="none", flip=False, padding=0, **NO_POLICY)


def _sample_validation(data: Data) -> Split:
    return data.validation.sample(MAX_VALIDATION_LOGITS // data.num_classes)


def _build_candidate(
    kind: str, weights: list[np.ndarray], logits: np.ndarray, labels: np.ndarray, settings: Settings
) -> Candidate:
    temperature = 1.0
    if settings.calibrate and kind != "earlier":  # The earlier model is stored calibrated.
        sample_weight = compute_balanced_weights(labels) if settings.balance_classes else None
        temperature = fit_temperature(logits, labels, sample_weight)
    return Candidate(kind, weights, Scores.from_logits(logits / temperature, labels), temperature)


def _validate_candidate(
    kind: str, classifier: keras.Model, settings: Settings, data: Data
) -> Candidate:
    split = _sample_validation(data)
    logits = np.concatenate(list(predict_logits(classifier, split.images())))
    return _build_candidate(kind, classifier.get_weights(), logits, split.labels, settings)


def _initialize_weights(
    model: SelectAugment, run: Run, settings: Settings, data: Data
) -> Candidate | None:
    """Set the weights of the schedule's start, and return the candidate that training must beat."""
    if run.start_epoch:
        with explain_load_errors(run.model_path, "Train again in another --out."):
            model.load_weights(run.model_path)
        if data.validation:
            return _validate_candidate("earlier", model.classifier, settings, data)
    elif settings.head_first:
        split = _sample_validation(data)
        weights, logits = fit_linear_head(model.classifier, data, split, settings)
        if split:
            return _build_candidate("probe", weights, logits, split.labels, settings)
    return None


def _select_candidate(
    classifier: keras.Model, settings: Settings, data: Data, initial: Candidate | None
) -> dict[str, Any]:
    """Give `classifier` the better candidate's weights, calibrated, and return the record of it."""
    best = _validate_candidate("trained", classifier, settings, data)
    record: dict[str, Any] = {}
    if initial:
        best = max(initial, best, key=lambda c: c.scores.get_ranking_key(settings.balance_classes))
        classifier.set_weights(best.weights)
        record["kept"] = best.kind
        if initial.kind == "probe":
            record["probe_val_accuracy"] = initial.scores.accuracy
    if settings.calibrate and best.kind != "earlier":
        layer = get_last_layer(classifier)
        layer.set_weights([weight / best.temperature for weight in layer.get_weights()])
        record["temperature"] = best.temperature
    return record | {"val_accuracy": best.scores.accuracy}


def _finish_run(
    model: SelectAugment, run: Run, data: Data, history: History, initial: Candidate | None
) -> Scores:
    """Select the model on validation data, store it, and return its scores on the test data."""
    record = {}
    if data.validation:
        record = _select_candidate(model.classifier, run.settings, data, initial)
    elif run.start_epoch:  # Nothing shows which model is better, so both are kept.
        with write_run_file(run.path / f"model-epoch-{run.start_epoch}.keras") as temporary_path:
            shutil.copyfile(run.model_path, temporary_path)

    scores = score_split(model.classifier, data.test)
    result = {
        "test_accuracy": scores.accuracy,
        "test_balanced_accuracy": scores.balanced_accuracy,
        "augment_ratio": float(np.mean([logs["augment_ratio"] for logs in history])),
        "seconds": sum(logs["seconds"] for logs in history),
        "cpu_seconds": sum(logs["cpu_seconds"] for logs in history),
        "selector_parameters": model.selector_parameters,
        "test_rows": len(scores.labels),
        "epochs": len(history),
    }
    if record.get("kept") in ("probe", "earlier"):
        result["model_epochs"] = run.model_epochs if record["kept"] == "earlier" else 0
    if data.num_classes > 100:
        result["test_top_5_accuracy"] = float(scores.in_top_5.mean())
    run.save_result(result | record, None if record.get("kept") == "earlier" else model)
    return scores


def _fit_model(
    model: SelectAugment, run: Run, data: Data, callbacks: Callbacks, watch: bool
) -> History:
    """Train the epochs after the run's last checkpoint, and return the whole history."""
    settings, start_epoch = run.settings, run.start_epoch
    one_hot_width = builders.get_one_hot_width(settings, data.num_classes)
    batches = ShuffledBatches(data.train, settings.batch_size, settings.seed, one_hot_width)
    builders.compile_model(model, settings, len(batches), start_epoch)
    history, epochs = run.restore_checkpoint(model), settings.epochs - start_epoch
    if len(history) < settings.epochs:
        labels, class_weight = data.train.labels, None
        if settings.balance_classes and np.ptp(weights := compute_balanced_weights(labels)):
            class_weight = dict(zip(labels.tolist(), weights.tolist(), strict=True))
        validation_batches = None
        if data.validation:
            validation_batches = Batches(data.validation, batches.size, one_hot_width)
        selection_logs = [StoredSelectionLog(run, data)] if watch else []
        model.fit(
            batches,
            epochs=epochs,
            initial_epoch=len(history) - start_epoch,
            validation_data=validation_batches,
            validation_freq=1 if watch or model.selector.uses_held_out_data else epochs,
            class_weight=class_weight,
            shuffle=False,
            verbose=0,
            callbacks=[*selection_logs, RunRecorder(run, batches, history), *callbacks],
        )
    # `fit` does this too, but after the last checkpoint.
    model.optimizer.finalize_variable_values(model.trainable_weights)
    return history


def train_model(
    settings: Settings,
    run: Run,
    data: Data,
    callbacks: Callbacks = (),
    watch: bool = True,
    pretraining_directory: Path | None = None,
    tensorboard: bool = False,
    on_test_scores: Callable[[Scores], object] | None = None,
) -> Run:
    """Train into `run`, or resume or extend what it holds, and score on the test data.

    Args:
        settings: Those that `plan.apply_plan` returns.
        watch: Log selections for the figures, and validate after every epoch even if the selector
            does not need it. This changes no weight.
        pretraining_directory: Where the selector's policy is pre-trained; by default inside `run`.
        tensorboard: Also write TensorBoard logs, if TensorFlow is installed.
        on_test_scores: Receives the stored model's scores, unless the run had already finished.
    """
    check_outside(settings.data, run.path)
    with run.lock():
        if not run.check_settings(settings, data, allow_extension=True) and run.is_finished:
            return run
        gc.collect()  # Traced functions hold the previous run's model in a reference cycle.
        model = builders.build_model(settings, data.shape, data.num_classes)
        if settings.policy:
            model.load_policy(Path(settings.policy).expanduser(), freeze=settings.freeze_policy)
        if settings.pretrain_beside:  # An unknown network must raise before any file is written.
            builders.build_network(get_pretraining_settings(settings), data.shape, data.num_classes)
        run.initialize(settings, data, allow_extension=True)
        if settings.pretrain_beside and not run.start_epoch:
            pretraining = Run(pretraining_directory or run.path / "pretraining")
            try:
                train_model(get_pretraining_settings(settings), pretraining, data, watch=False)
            except FloatingPointError:
                run.mark_diverged()
                raise
            model.load_policy(pretraining.policy_path, freeze=settings.freeze_policy)
        initial = _initialize_weights(model, run, settings, data)
        if tensorboard and importlib.util.find_spec("tensorflow"):
            name = f"tensorboard/after-{run.start_epoch}" if run.start_epoch else "tensorboard"
            callbacks = [AsyncTensorBoard(run.path / name, write_graph=False), *callbacks]
        try:
            history = _fit_model(model, run, data, callbacks, watch)
        except FloatingPointError as error:
            run.mark_diverged()
            usual_rate = 0.01 if settings.optimizer in ("sgd", "nesterov") else 3e-4
            raise FloatingPointError(
                f"{run.path} diverged ({error}). It needs a lower learning rate: run the command "
                f"again with --learning-rate {min(settings.learning_rate / 10, usual_rate):g}"
            ) from error
        test_scores = _finish_run(model, run, data, history, initial)
        if on_test_scores:
            on_test_scores(test_scores)
    return run


def load_checkpoint(run: str | Path | Run) -> SelectAugment:
    """Load the last checkpoint of `run`, the `--out` of a finished or unfinished `train`."""
    run = Run(run)
    settings, paths = run.settings, list_epoch_files(run.checkpoint_directory)
    if not paths:
        raise FileNotFoundError(f"{run.checkpoint_directory} has no checkpoint.")
    shape = run.decode_config.shape or load_run_data(settings, run).shape
    model = builders.build_model(settings, shape, len(run.class_names))
    with explain_load_errors(path := paths[max(paths)], "Train again in another --out."):
        model.load_weights(path)
    return model
