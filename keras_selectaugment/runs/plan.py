"""Loading a run's data, and choosing DINOv2's resolution, depth and schedule for it."""

import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

import joblib
from keras import ops

from keras_selectaugment.backend import kernels
from keras_selectaugment.data import Data, load_data
from keras_selectaugment.networks import dinov2
from keras_selectaugment.runs.directory.run import Run
from keras_selectaugment.runs.settings import LAYOUT_OPTIONS, Settings

SCRATCH_IMAGE_SIZE = 64
SMALL_IMAGE_SIZE = 64
"""Images up to this side are unlike DINOv2's training data, so every block is trained."""
SMALL_IMAGE_LEARNING_RATE = 2e-3
SMALL_IMAGE_MIN_FLOPS = 2e13
"""Their linear probe is far from the final accuracy, so even a small CPU trains this long."""
LARGE_IMAGE_BATCH_SIZE = 16
"""Few epochs need many small steps: larger ones degrade the pretrained features."""
LARGE_IMAGE_TRAINED_BLOCKS = 4
MIN_RESOLUTION = 56
"""Four patches a side. Smaller images are scaled up to this."""
MIN_EPOCHS, MAX_EPOCHS = 2, 30
STARTUP_SECONDS = 60
"""Tracing, the export and the report."""
RELATIVE_SPEED = 0.8
"""The speed of a run as a fraction of that of a large matrix product."""


class Budget(NamedTuple):
    max_image_size: int
    training_flops: float  # The epochs are as many as fit in this.


BUDGETS = {
    "small-cpu": Budget(126, 8e12),
    "medium-cpu": Budget(126, 2e13),
    "large-cpu": Budget(224, 1e14),
    "accelerator": Budget(224, 2e15),
}


def detect_hardware() -> str:
    """Return the key of `BUDGETS` for this machine.

    A measured speed would vary between runs, and the same command would give another result.
    """
    if not kernels.is_on_cpu():
        return "accelerator"
    core_count = joblib.cpu_count()
    return "large-cpu" if core_count >= 8 else "medium-cpu" if core_count >= 4 else "small-cpu"


def load_run_data(settings: Settings, run: Run | None = None, hardware: str | None = None) -> Data:
    """Return the data of `settings`, decoded as `run` decodes it if that has started.

    The splits do not depend on `settings.seed`, so that runs differ by their training alone.
    """
    max_size = SCRATCH_IMAGE_SIZE
    if settings.uses_dinov2:
        max_size = BUDGETS[hardware or detect_hardware()].max_image_size
    options = {name: getattr(settings, name) for name in (*LAYOUT_OPTIONS, "resize", "keep_groups")}
    sizes = settings.train_size, settings.validation_size, settings.test_size

    def load(image_size: int | None) -> Data:
        return load_data(settings.data, image_size, *sizes, max_image_size=max_size, **options)

    if run is not None and run.exists and not run.is_restartable:
        config = run.decode_config
        options["decode_config"] = replace(
            config, shape=config.shape or load(settings.image_size).shape
        )
        return load(None)
    data = load(settings.image_size)
    # `max_image_size` applies to files only: arrays keep their size.
    if settings.uses_dinov2 and not settings.image_size and _get_side(data) > max_size:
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
    """Return `settings` with DINOv2's open choices made. Planned settings are returned as is."""
    if not settings.uses_dinov2 or settings.resolution:
        return settings
    budget, side = BUDGETS[hardware or detect_hardware()], _get_side(data)
    resolution = settings.image_size or max(side, MIN_RESOLUTION)
    if side <= SMALL_IMAGE_SIZE:
        blocks, flops = dinov2.BLOCK_COUNT, max(budget.training_flops, SMALL_IMAGE_MIN_FLOPS)
        choices = (
            {"learning_rate": SMALL_IMAGE_LEARNING_RATE} if settings.optimizer == "lamb" else {}
        )
    else:
        blocks, flops = LARGE_IMAGE_TRAINED_BLOCKS, budget.training_flops
        choices = {"batch_size": LARGE_IMAGE_BATCH_SIZE}
    blocks = blocks if settings.trained_blocks is None else settings.trained_blocks
    epochs = round(flops / _count_epoch_flops(resolution, blocks, data))
    choices["epochs"] = min(max(epochs, MIN_EPOCHS), MAX_EPOCHS)
    inferred: dict[str, Any] = {name: choices[name] for name in choices.keys() & settings.inferred}
    return replace(settings, resolution=resolution, trained_blocks=blocks, **inferred)


def _measure_flops_per_second() -> float:
    matrix, durations = ops.ones((1536, 1536)), []
    for _ in range(3):
        start = time.perf_counter()
        float(ops.matmul(matrix, matrix)[0, 0])
        durations.append(time.perf_counter() - start)
    return 2 * 1536**3 / min(durations)


def describe_plan(settings: Settings, data: Data) -> str:
    """Return the network and the schedule in a sentence and, for DINOv2, an estimated time."""
    if not (settings.resolution and settings.trained_blocks is not None):
        action = "Fine-tuning" if settings.pretrained else "Training"
        return f"{action} {settings.pretrained or settings.network} for {settings.epochs} epochs."
    flops = settings.epochs * _count_epoch_flops(settings.resolution, settings.trained_blocks, data)
    sample_count = len(data.train) + len(data.validation) + len(data.test)
    flops += 3 * sample_count * _count_forward_flops(settings.resolution)  # Features and scores.
    seconds = STARTUP_SECONDS + flops / (RELATIVE_SPEED * _measure_flops_per_second())
    return (
        f"Fine-tuning the last {settings.trained_blocks} of the {dinov2.BLOCK_COUNT} blocks of "
        f"{dinov2.NAME} at {settings.resolution} pixels for {settings.epochs} epochs. "
        f"Estimated time: {math.ceil(seconds / 60)} minutes."
    )
