import re
import shutil
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from fakes import Interrupt, make_data, train_run

from keras_selectaugment.model import SelectAugment
from keras_selectaugment.runs import Run
from keras_selectaugment.runs.execution import get_baseline_settings, train_model
from keras_selectaugment.runs.pipeline import write_report
from keras_selectaugment.runs.plan import load_run_data
from keras_selectaugment.runs.settings import Settings


class ScaleKernel(keras.callbacks.Callback):
    """Multiplies the last layer's kernel by `factor` after training."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def on_train_end(self, logs=None):
        self.step_count = int(self.model.optimizer.iterations)
        kernel = self.model.trainable_weights[-2]
        kernel.assign(self.factor * kernel)


@pytest.mark.parametrize("selector", [pytest.param("adaptive", marks=pytest.mark.slow), "linear"])
def test_resumed_run_equals_uninterrupted_run(selector, settings, tmp_path):
    settings = replace(settings, selector=selector, ema=True, label_smoothing=0.1, padding=0)
    settings = replace(settings, calibrate=True, balance_classes=True)
    if selector == "adaptive":
        settings = replace(settings, augmentation="auto")
    expected = train_run(settings, tmp_path / "expected")
    with pytest.raises(KeyboardInterrupt):
        train_run(settings, tmp_path / "run", callbacks=[Interrupt()], watch=True)
    first_epochs = Run(tmp_path / "run").history
    moved = replace(settings, data=str(shutil.move(settings.data, tmp_path / "moved.npz")))
    run = train_run(moved, tmp_path / "run", watch=True)

    assert first_epochs
    assert run.history[: len(first_epochs)] == first_epochs
    assert [logs["loss"] for logs in run.history] == [logs["loss"] for logs in expected.history]
    np.testing.assert_equal(run.load_model().get_weights(), expected.load_model().get_weights())
    assert [path.name for path in run.checkpoint_directory.iterdir()] == ["epoch-4.weights.h5"]


def test_learning_rate_advised_after_divergence_is_accepted(settings, tmp_path):
    settings = replace(get_baseline_settings(settings), learning_rate=1e12)
    with pytest.raises(FloatingPointError, match="lower learning rate") as error:
        train_run(settings, tmp_path / "run")
    assert not Run(tmp_path / "run").is_finished
    advised_rate = float(re.search(r"--learning-rate (\S+)", str(error.value))[1])
    run = train_run(replace(settings, learning_rate=advised_rate), tmp_path / "run")
    assert [logs["epoch"] for logs in run.history] == [1, 2, 3, 4]
    with pytest.raises(FileExistsError, match="learning_rate"):
        train_run(settings, run.path)


def test_added_epochs_replace_the_model_only_if_it_improves(finished_run, monkeypatch):
    run, replace_path = finished_run, Path.replace
    first_model, first_history = run.model_path.read_bytes(), run.history
    extended = replace(run.settings, epochs=13, learning_rate=0.05)
    with pytest.raises(KeyboardInterrupt):
        train_run(extended, run.path, callbacks=[Interrupt()])
    assert (run.is_finished, run.model_path.read_bytes()) == (False, first_model)

    def interrupt_at_result(source, target):
        if target == run.path / "result.json":
            raise KeyboardInterrupt
        return replace_path(source, target)

    # A kill between model.keras and result.json must not make the new model the "earlier" one.
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt_at_result)
        train_run(extended, run.path)
    second_model = run.model_path.read_bytes()
    assert second_model != first_model
    train_run(extended, run.path)
    assert [logs["epoch"] for logs in run.history] == list(range(1, 14))
    assert run.history[:1] == first_history
    assert (run.result["kept"], run.result["test_accuracy"]) == ("trained", 1)

    train_run(replace(extended, epochs=14), run.path, callbacks=[corrupt := ScaleKernel(-1)])
    assert corrupt.step_count == 3  # The added epoch has a schedule of its own.
    assert (run.result["kept"], run.result["test_accuracy"]) == ("earlier", 1)
    assert (run.is_finished, run.model_path.read_bytes()) == (True, second_model)
    assert run.model_epochs == 13


def test_linear_head_is_kept_and_calibrated_if_fine_tuning_is_worse(settings, tmp_path):
    settings = replace(get_baseline_settings(settings), head_first=True, calibrate=True, epochs=1)
    run = train_run(settings, tmp_path / "run", callbacks=[ScaleKernel(0)])
    images, labels = load_run_data(settings).validation.arrays()
    probabilities = np.array(keras.ops.softmax(run.load_model()(images.astype("float32"))))
    assert (run.result["kept"], run.result["probe_val_accuracy"]) == ("probe", 1)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), labels)
    target = 51 / 52  # calibrated on the 50 training and validation images
    assert probabilities.max(axis=1).mean() == pytest.approx(target, abs=0.03)

    (run.path / "audit.html").touch()
    page = write_report(run, run.load_model(), load_run_data(settings))[1].read_text()
    assert "The model is the linear head" in page and 'href="audit.html"' in page
    assert "Learning curves" not in page and "The selector" not in page


def test_full_disk_loses_no_training(finished_run, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    run, expected = finished_run, finished_run.result
    (run.path / "result.json").unlink()
    run.model_path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(SelectAugment, "save", raise_disk_full)
        with pytest.raises(OSError, match=r"could not be written.*No space"):
            train_run(run.settings, run.path)
    train_run(run.settings, run.path)
    assert run.result == expected


@pytest.mark.slow
def test_policy_pretrained_with_another_network_stays_frozen(settings, tmp_path):
    options = {"pretrain_beside": "wrn-10-1", "pretrain_epochs": 2, "freeze_policy": True}
    settings = replace(settings, selector="paper", augmentation="mixup+cutout", **options)
    run = train_run(settings, tmp_path / "run")
    first = Run(run.path / "pretraining")
    assert (first.settings.network, len(first.history)) == ("wrn-10-1", 2)
    np.testing.assert_equal(dict(np.load(run.policy_path)), dict(np.load(first.policy_path)))


def test_balanced_classes_give_a_rare_class_recall(tmp_path):
    """One sample in twenty is a little brighter, so the unweighted optimum finds few of them."""
    labels = (np.arange(1200) % 20 == 0).astype(int)
    noise = np.random.default_rng(0).normal(size=len(labels))
    images = np.broadcast_to((100 + 10 * noise + 15 * labels)[:, None, None, None], (1200, 4, 4, 1))
    data = make_data(images.astype("uint8"), labels, 2)
    settings = get_baseline_settings(Settings("-", epochs=3, batch_size=100))
    data = replace(data, validation=data.validation.take(slice(0)))
    results = [
        train_model(replace(settings, balance_classes=flag), Run(tmp_path / str(flag)), data).result
        for flag in (False, True)
    ]
    assert results[0]["test_balanced_accuracy"] < 0.62 < 0.72 < results[1]["test_balanced_accuracy"]
