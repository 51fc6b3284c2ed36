"""Loading a run's data, and choosing DINOv2's resolution, depth and schedule for the hardware."""

import math
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import keras
import numpy as np
from keras import ops

from keras_selectaugment.analysis.scores import BaseScores
from keras_selectaugment.backend import kernels
from keras_selectaugment.data import Data, Split, load_data
from keras_selectaugment.networks import dinov2
from keras_selectaugment.runs.directory.run import Run
from keras_selectaugment.runs.settings import LAYOUT_OPTIONS, Settings
from keras_selectaugment.text import format_count

SCRATCH_IMAGE_SIZE = 64
SMALL_IMAGE_SIZE = 64
"""Images up to this side are unlike DINOv2's training data, so every block is trained."""
SMALL_IMAGE_LEARNING_RATE = 2e-3
SMALL_IMAGE_MIN_FLOPS = 2e13
"""Their linear head is far from the final accuracy, so even a small CPU trains this long."""
LARGE_IMAGE_BATCH_SIZE = 16
"""Few epochs need many small steps: larger ones degrade the pretrained features."""
LARGE_IMAGE_TRAINED_BLOCKS = 4
MIN_RESOLUTION = 56
"""Four patches a side. Smaller images are scaled up to this."""
MIN_EPOCHS, MAX_EPOCHS = 2, 30
STARTUP_SECONDS = 20
"""Tracing and saving."""
RELATIVE_SPEED = 0.8
"""The speed of a run as a fraction of that of a large matrix product."""


BUDGETS = {"small-cpu": 8e12, "medium-cpu": 2e13, "large-cpu": 1e14, "accelerator": 2e15}
"""The operations of fine-tuning. The epochs are as many as fit in this."""
IMAGE_SIZES = range(126, 225, dinov2.PATCH_SIZE)
HEAD_ONLY_FRACTION, FEATURE_FRACTION = 0.5, 1.6
"""The fractions of the budget that set the image size, with `--epochs 0` and without it."""
MIN_VALIDATION_ERRORS = 20
"""With fewer errors to remove, even removing a third of them could be chance."""

_GPU_SETUP = {
    "tensorflow": 'On Linux or in WSL2, run: pip install "tensorflow[and-cuda]"',
    "jax": 'On Linux or in WSL2, run: pip install "jax[cuda12]"',
    "torch": "Install a CUDA build of torch",
}


def detect_hardware() -> str:
    """Return the key of `BUDGETS` for this machine.

    A measured speed would vary between runs, and the same command would give another result.
    """
    if not kernels.is_on_cpu():
        return "accelerator"
    core_count = joblib.cpu_count()
    return "large-cpu" if core_count >= 8 else "medium-cpu" if core_count >= 4 else "small-cpu"


def load_run_data(
    settings: Settings, run: Run | None = None, hardware: str | None = None, is_update: bool = False
) -> Data:
    """Return the data of `settings`, decoded as `run` decodes it if that has started.

    The splits do not depend on `settings.seed`, so that runs differ by their training alone.
    """

    def compute_max_size(sample_count: int) -> int:
        if not settings.uses_dinov2:
            return SCRATCH_IMAGE_SIZE
        fraction = FEATURE_FRACTION if settings.epochs else HEAD_ONLY_FRACTION
        flops = fraction * BUDGETS[hardware or detect_hardware()] / sample_count
        affordable_sizes = [size for size in IMAGE_SIZES if _count_forward_flops(size) <= flops]
        return max(affordable_sizes, default=IMAGE_SIZES[0])

    options = {name: getattr(settings, name) for name in (*LAYOUT_OPTIONS, "resize", "keep_groups")}
    options["max_image_size"] = compute_max_size
    sizes = settings.train_size, settings.validation_size, settings.test_size

    def load(image_size: int | None) -> Data:
        return load_data(settings.data, image_size, *sizes, **options)

    if run is not None and run.exists and not run.is_restartable:
        shape = run.decode_config.shape or load(settings.image_size).shape
        options["decode_config"] = replace(run.decode_config, shape=shape)
        if is_update or run.is_updated:
            options["earlier_splits"] = run.read_arrays("splits")
        return load(None)
    data = load(settings.image_size)
    # `max_image_size` applies to files only: arrays keep their size.
    max_size = compute_max_size(len(data.join_splits()))
    is_array = Path(settings.data).is_file()
    if settings.uses_dinov2 and is_array and not settings.image_size and _get_side(data) > max_size:
        return load(max_size)
    return data


def _get_side(data: Data) -> int:
    return round(math.sqrt(data.shape[0] * data.shape[1]))


def _count_forward_flops(resolution: int) -> float:
    tokens = round(resolution / dinov2.PATCH_SIZE) ** 2 + 1
    return dinov2.BLOCK_COUNT * tokens * dinov2.WIDTH * (24 * dinov2.WIDTH + 4 * tokens)


def _count_epoch_flops(resolution: int, trained_blocks: int, data: Data) -> float:
    """Augmentation changes the input, so frozen blocks still run forward in every step."""
    passes_per_sample = 1 + 2 * trained_blocks / dinov2.BLOCK_COUNT
    pass_count = passes_per_sample * len(data.train) + len(data.validation)
    return pass_count * _count_forward_flops(resolution)


def apply_plan(settings: Settings, data: Data, hardware: str | None = None) -> Settings:
    """Return `settings` with the task and DINOv2's open choices. Planned ones do not change."""
    if data.task != "classification":
        settings = replace(settings, task=data.task)
    if not settings.uses_dinov2 or settings.resolution:
        return settings
    budget, side = BUDGETS[hardware or detect_hardware()], _get_side(data)
    resolution = settings.image_size or max(side, MIN_RESOLUTION)
    if side <= SMALL_IMAGE_SIZE:
        blocks, flops = dinov2.BLOCK_COUNT, max(budget, SMALL_IMAGE_MIN_FLOPS)
        is_lamb = settings.optimizer == "lamb"
        choices = {"learning_rate": SMALL_IMAGE_LEARNING_RATE} if is_lamb else {}
    else:
        blocks, flops = LARGE_IMAGE_TRAINED_BLOCKS, budget
        choices = {"batch_size": LARGE_IMAGE_BATCH_SIZE}
    blocks = blocks if settings.trained_blocks is None else settings.trained_blocks
    epochs = round(flops / _count_epoch_flops(resolution, blocks, data))
    choices["epochs"] = min(max(epochs, MIN_EPOCHS), MAX_EPOCHS)
    inferred: dict[str, Any] = {name: choices[name] for name in choices.keys() & settings.inferred}
    return replace(settings, resolution=resolution, trained_blocks=blocks, **inferred)


def decide_fine_tuning(scores: BaseScores | None, validation: Split) -> tuple[bool, str]:
    """Return whether to fine-tune from a head with these validation `scores`, and a sentence."""
    count = len(np.unique(validation.groups))
    error_count = count * min(float(scores.errors.mean()), 1) if scores else 0
    images = format_count(count, "validation image")
    evidence = f"The head's error amounts to {error_count:.0f} of {images}"
    if round(error_count) >= MIN_VALIDATION_ERRORS:
        return True, f"{evidence}, so fine-tuning follows. It is kept only if it is better."
    advice = "To fine-tune anyway, give --epochs."
    return False, f"No fine-tuning. {evidence}, too few to show a gain. {advice}"


def _estimate_time(flops: float) -> str:
    matrix, durations = ops.ones((1536, 1536)), []
    for _ in range(3):
        start = time.perf_counter()
        float(ops.matmul(matrix, matrix)[0, 0])
        durations.append(time.perf_counter() - start)
    seconds = STARTUP_SECONDS + flops * min(durations) / (RELATIVE_SPEED * 2 * 1536**3)
    return f" Estimated time: {format_count(math.ceil(seconds / 60), 'minute')}."


def describe_head(settings: Settings, data: Data, run: Run) -> str:
    cached_digests = run.read_arrays("features").get("digests", np.empty(0, "uint64"))
    count = int(np.sum(~np.isin(data.join_splits().digests, cached_digests)))
    sentence = f"Computing the linear head's features of {format_count(count, 'image')}"
    if not settings.resolution:
        return f"{sentence}."
    estimate = _estimate_time(count * _count_forward_flops(settings.resolution))
    return f"{sentence} at {settings.resolution} pixels.{estimate}"


def describe_plan(settings: Settings, data: Data) -> str:
    """Return the network and the schedule in a sentence and, for DINOv2, an estimated time."""
    epochs = format_count(settings.epochs, "epoch")
    if not (settings.resolution and settings.trained_blocks is not None):
        action = "Fine-tuning" if settings.pretrained else "Training"
        return f"{action} {settings.pretrained or settings.network} for {epochs}."
    flops = settings.epochs * _count_epoch_flops(settings.resolution, settings.trained_blocks, data)
    flops += len(data.join_splits()) * _count_forward_flops(settings.resolution)  # for the scores
    return (
        f"Fine-tuning the last {settings.trained_blocks} of the {dinov2.BLOCK_COUNT} blocks of "
        f"{dinov2.NAME} for {epochs}.{_estimate_time(flops)}"
    )


def _list_nvidia_gpus() -> list[str]:
    """Return the names of the GPUs that NVIDIA's driver reports, whatever the backend can use."""
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return []
    return output.splitlines()


def describe_device() -> str:
    """Return the backend and its device, and what to install if an NVIDIA GPU is unused."""
    backend = keras.backend.backend()
    if not kernels.is_on_cpu():
        # Keras 3.13 does not implement `list_devices` for PyTorch.
        is_torch = backend == "torch"
        device = keras.ops.zeros(()).device if is_torch else keras.distribution.list_devices()[0]
        return f"Device: {device} ({backend})."
    text = f"Device: cpu ({backend})."
    if gpu_names := _list_nvidia_gpus():
        text += f" {gpu_names[0]} is present, but {backend} cannot use it. {_GPU_SETUP[backend]}"
    return text
