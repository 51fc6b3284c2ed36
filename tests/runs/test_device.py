"""The command reports its device, and none of its callbacks makes a step wait for that device."""

import keras
import pytest
from fakes import save_arrays

from keras_selectaugment import SelectAugment, cli
from keras_selectaugment.runs import plan

BACKEND = keras.backend.backend()


@pytest.fixture
def write_nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def write_nvidia_smi(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write_nvidia_smi


def test_unused_nvidia_gpu_is_named_only_if_the_driver_reports_one(write_nvidia_smi, monkeypatch):
    monkeypatch.setattr(plan.kernels, "is_on_cpu", lambda: True)
    assert plan.describe_device() == f"Device: cpu ({BACKEND})."
    write_nvidia_smi("echo No devices were found; exit 6")
    assert plan.describe_device() == f"Device: cpu ({BACKEND})."
    write_nvidia_smi("echo NVIDIA L4")
    assert f"NVIDIA L4 is present, but {BACKEND} cannot use it" in plan.describe_device()


@pytest.mark.tensorflow
def test_accelerator_is_named_without_advice(write_nvidia_smi, monkeypatch):
    write_nvidia_smi("echo NVIDIA L4")
    monkeypatch.setattr(plan.kernels, "is_on_cpu", lambda: False)
    monkeypatch.setattr(keras.distribution, "list_devices", lambda: ["gpu:0"])
    assert plan.describe_device() == "Device: gpu:0 (tensorflow)."
    assert plan.detect_hardware() == "accelerator"


@pytest.mark.tensorflow
def test_train_prints_the_device_and_passes_only_asynchronous_callbacks(
    tmp_path, monkeypatch, capsys
):
    callbacks = []

    def record_callbacks(self, *_, **fit_kwargs):
        callbacks.extend(fit_kwargs["callbacks"])
        raise NotImplementedError

    monkeypatch.setattr(SelectAugment, "fit", record_callbacks)
    arguments = ["--data", save_arrays(tmp_path / "data.npz"), "--out", str(tmp_path / "run")]
    with pytest.raises(NotImplementedError):
        cli.main(["train", "--network", "small-cnn", "--selector", "none", *arguments])
    assert "Device: " in capsys.readouterr().out
    assert any(isinstance(callback, keras.callbacks.TensorBoard) for callback in callbacks)
    # Keras dispatches asynchronously on JAX and PyTorch, and never on TensorFlow.
    monkeypatch.setattr("keras.src.backend.IS_THREAD_SAFE", True)
    assert keras.callbacks.CallbackList(callbacks)._async_train
