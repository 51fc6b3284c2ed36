"""Images, timing and tables for this package and accelerator.py."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import time
from collections.abc import Callable, Iterable, Mapping

import keras
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from keras_selectaugment.backend import kernels

type Shape = tuple[int, int, int, int]
type Clock = Callable[[], float]

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
SHAPES = ((128, 32, 32, 3), (32, 224, 224, 3))
CLASS_COUNT = 10


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@functools.cache
def load_photo_batch(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 crops of scikit-learn's two photographs, and random one-hot labels."""
    batch_size, height, width, channel_count = shape
    rng = np.random.default_rng(0)
    photos = [Image.fromarray(photo) for photo in load_sample_images().images]
    corners = rng.integers(0, (400, 187), (batch_size, 2))
    crops = [
        photos[index % 2].resize((width, height), box=(x, y, x + 240, y + 240))
        for index, (x, y) in enumerate(corners)
    ]
    labels = np.eye(CLASS_COUNT, dtype="float32")[rng.integers(0, CLASS_COUNT, batch_size)]
    return np.stack(crops)[..., :channel_count].copy(), labels


def wait_for_device(result: object) -> None:
    """Wait until the device has computed `result`."""
    if kernels.JAX:
        import jax

        jax.block_until_ready(result)
    else:
        import tensorflow as tf

        tf.test.experimental.sync_devices()


def measure_runners(runners: Mapping[object, Callable[[], object]], clock: Clock) -> dict:
    """Return each runner's milliseconds per call, after warming up.

    The runners alternate for five rounds. A round is at least 40 ms and, up to 0.2 s, at least
    eight calls, since some peers sample one operation per batch. The result is the mean.
    """
    total_seconds, call_counts = dict.fromkeys(runners, 0.0), dict.fromkeys(runners, 0)
    for run in runners.values():
        run()
    for _ in range(5):
        for name, run in runners.items():
            start, call_count, elapsed = clock(), 0, 0.0
            while elapsed < (0.2 if call_count < 8 else 0.04):
                run()
                call_count, elapsed = call_count + 1, clock() - start
            total_seconds[name] += elapsed
            call_counts[name] += call_count
    return {name: 1e3 * total_seconds[name] / call_counts[name] for name in runners}


def format_shape(shape: Shape) -> str:
    return " x ".join(map(str, shape[:3])) + (" gray" if shape[3] == 1 else "")


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def describe_environment(clock_name: str) -> str:
    """Return a line about the clock, the devices and the versions."""
    backend, versions = keras.backend.backend(), []
    for package in ("keras", backend, "keras-cv", "pillow", "albumentations", "torchvision"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    device = "no accelerator" if kernels.is_on_cpu() else keras.distribution.list_devices()[0]
    return f"{clock_name}; cores: {len(os.sched_getaffinity(0))}; {device}; {', '.join(versions)}."


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    header = list(header)
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        cells = (format_number(cell) if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
