"""Executing a run: starting, resuming or extending it, then selecting and storing its model."""

import gc
import importlib.util
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_selectaugment.analysis.linear import LinearModel
from keras_selectaugment.analysis.scores import BaseScores
from keras_selectaugment.data import Data, Split
from keras_selectaugment.data.outputs import check_outside
from keras_selectaugment.data.splits import Batches, split_stratified
from keras_selectaugment.model import SelectAugment
from keras_selectaugment.runs import builders, inference, linear_head, plan
from keras_selectaugment.runs.callbacks import AsyncTensorBoard, RunRecorder, StoredSelectionLog
from keras_selectaugment.runs.directory.file_io import History, explain_load_errors, write_run_file
from keras_selectaugment.runs.directory.run import Outcome, Run, list_epoch_files
from keras_selectaugment.runs.settings import NO_POLICY, Settings
from keras_selectaugment.runs.tasks import build_task

Callbacks = Sequence[keras.callbacks.Callback]
Log = Callable[[str], object]

MAX_VALIDATION_LOGITS = 2**23
"""Candidates are compared and calibrated on as many samples as give this number of logits."""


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
        feature_blocks=Settings.feature_blocks,
        epochs=settings.pretrain_epochs or settings.epochs or 1,
        milestones=(),
        **NO_POLICY,
    )


def get_baseline_settings(settings: Settings) -> Settings:
    """Return the same training without any augmentation, shifts and flips included."""
    return replace(settings, selector="none", flip=False, padding=0, **NO_POLICY)


def _sample_validation(data: Data) -> Split:
    return data.validation.sample(MAX_VALIDATION_LOGITS // data.num_classes)


def _rescale_outputs(classifier: keras.Model, scale: Any, offset: Any) -> None:
    layer = inference.find_last_layer(classifier).layer
    layer.set_weights(LinearModel(*layer.get_weights()).rescale(scale, offset))


def _summarize_training(model: SelectAugment, history: History) -> dict[str, Any]:
    return {
        "augment_ratio": sum(logs["augment_ratio"] for logs in history) / max(len(history), 1),
        "seconds": sum(logs["seconds"] for logs in history),
        "cpu_seconds": sum(logs["cpu_seconds"] for logs in history),
        "selector_parameters": model.selector_parameters,
        "epochs": len(history),
    }


def _record_validation(scores: BaseScores, prefix: str = "") -> dict[str, float]:
    return {f"{prefix}val_{name}": value for name, value in [*scores.metrics.items()][:1]}


def _start_from_head(
    model: SelectAugment, run: Run, data: Data, is_comparison: bool, log: Log
) -> BaseScores | None:
    """Store the linear head as the run's model, and decide whether fine-tuning follows.

    Return the validation scores of a head that was fitted without them, which `model` then has.
    """
    settings, task, split = run.settings, run.task, _sample_validation(data)
    has_fixed_test = data.has_own_test or settings.train_size or settings.test_size
    may_use_test = not (is_comparison or has_fixed_test)
    outcome, features = linear_head.build_head_outcome(model, run, data, task, may_use_test)
    head, scores = linear_head.fit_head(features[: len(data.train)], data.train, task), None
    if split:
        indices = len(data.train) + split_stratified(data.validation.labels, 0)[: len(split)]
        scores = task.score(head(features[indices]), split)
        outcome.record.update(_record_validation(scores) | _record_validation(scores, "probe_"))
    run.save_result(_summarize_training(model, run.history[: run.start_epoch]), outcome)
    log(f"The linear head is stored in {run.path}.")
    is_open = settings.uses_dinov2 and "epochs" in settings.inferred and not is_comparison
    if is_open and settings.epochs and not list_epoch_files(run.checkpoint_directory):
        is_worthwhile, sentence = plan.decide_fine_tuning(scores, split)
        log(sentence)
        if not is_worthwhile:
            run.store_settings(replace(settings, epochs=0), data)
    if run.settings.epochs:
        linear_head.initialize_last_layer(model.classifier, head, data, task)
    return scores


def _finish_run(
    model: SelectAugment, run: Run, data: Data, history: History, stored_scores: BaseScores | None
) -> None:
    """Calibrate `model` and store it, unless the stored model's validation scores are as good."""
    task, settings, split = run.task, run.settings, _sample_validation(data)
    _rescale_outputs(model.classifier, *task.compute_target_transform(data.train))
    network = inference.build_network(model.classifier)
    summary = _summarize_training(model, history)
    previous, parts = run.result if run.has_result else {}, []
    record = {key: value for key, value in previous.items() if key.startswith("probe_")}
    if split:
        outputs, features = inference.predict_split(network, split, "outputs", "features")
        scale, offset = task.calibrate(outputs, split) if settings.calibrate else (1.0, 0.0)
        scores, parts = task.score(scale * outputs + offset, split), [(features, split.groups)]
        if stored_scores:
            balanced = settings.balance_classes
            if scores.get_ranking_key(balanced) <= stored_scores.get_ranking_key(balanced):
                kept = "earlier" if run.model_epochs else "probe"
                summary |= {"kept": kept, "model_epochs": run.model_epochs}
                return run.save_result(previous | summary)
            record["kept"] = "trained"
        _rescale_outputs(model.classifier, scale, offset)
        record |= _record_validation(scores)
        record |= {"temperature": 1 / scale} if settings.calibrate else {}
    elif run.start_epoch:  # Nothing shows which model is better, so both are kept.
        with write_run_file(run.path / f"model-epoch-{run.start_epoch}.keras") as temporary_path:
            shutil.copyfile(run.model_path, temporary_path)
    samples = data.train.sample(inference.MAX_REFERENCE_COUNT)
    (features,) = inference.predict_split(network, samples, "features")
    references, _ = inference.build_references((features, samples.groups), *parts)
    scored = inference.score_split(network, task, data.test, references)
    run.save_result(summary, Outcome(model, data.join_splits(2), references, *scored, record))


def _fit_model(
    model: SelectAugment, run: Run, data: Data, callbacks: Callbacks, watch: bool
) -> History:
    """Train the epochs after the run's last checkpoint, and return the whole history."""
    settings, start_epoch = run.settings, run.start_epoch
    task, encode = run.task, run.task.build_encoder(data.train)
    scale, offset = task.compute_target_transform(data.train)
    if run.has_result:  # The stored model and the linear head predict in the targets' units.
        _rescale_outputs(model.classifier, 1 / scale, -offset / scale)
    batches = Batches(data.train, settings.batch_size, encode, settings.seed)
    builders.compile_model(model, task, len(batches), start_epoch)
    history, epochs = run.restore_checkpoint(model), settings.epochs - start_epoch
    if len(history) < settings.epochs:
        class_weight = validation_batches = None
        if np.ptp(weights := task.compute_weights(data.train)):
            class_weight = dict(zip(data.train.labels.tolist(), weights.tolist(), strict=True))
        if data.validation:
            validation_batches = Batches(data.validation, batches.shuffler.batch_size, encode)
        logs_selections = watch and data.task == "classification"
        selection_logs = [StoredSelectionLog(run, data)] if logs_selections else []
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
    is_comparison: bool = True,
    log: Log = lambda line: None,
) -> Run:
    """Train into `run`, or resume or extend what it holds, and score on the test data.

    Args:
        settings: Those that `plan.apply_plan` returns.
        watch: Log selections for the figures, and validate after every epoch even if the selector
            does not need it. This changes no weight.
        pretraining_directory: Where the selector's policy is pre-trained; by default inside `run`.
        tensorboard: Also write TensorBoard logs, if TensorFlow is installed.
        is_comparison: Always fine-tune, and never fit the linear head on the test split.
        log: Receives the decision about fine-tuning, and the plan.
    """
    check_outside(settings.data, run.path)
    with run.lock():
        if not run.check_settings(settings, data, allow_extension=True) and run.is_finished:
            return run
        gc.collect()  # Traced functions hold the previous run's model in a reference cycle.
        model = builders.build_model(task := build_task(settings, data.class_names), data.shape)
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
        scores = None  # of the stored model, on the validation samples
        if run.has_result and run.model_epochs:
            with explain_load_errors(run.model_path, "Train again in another --out."):
                model.load_weights(run.model_path)
            if split := _sample_validation(data):
                network = inference.build_network(model.classifier)
                scores, _ = inference.score_split(network, task, split)
        elif settings.head_first:
            log(plan.describe_head(settings, data, run))
            scores = _start_from_head(model, run, data, is_comparison, log)
            if not run.settings.epochs:
                return run
        log(plan.describe_plan(settings, data))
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
        _finish_run(model, run, data, history, scores)
    return run


def load_checkpoint(run: str | Path | Run) -> SelectAugment:
    """Load the last checkpoint of `run`, the `--out` of a finished or unfinished `train`."""
    run = Run(run)
    settings, paths = run.settings, list_epoch_files(run.checkpoint_directory)
    if not paths:
        raise FileNotFoundError(f"{run.checkpoint_directory} has no checkpoint.")
    shape = run.decode_config.shape or plan.load_run_data(settings, run).shape
    model = builders.build_model(run.task, shape)
    with explain_load_errors(path := paths[max(paths)], "Train again in another --out."):
        model.load_weights(path)
    return model
