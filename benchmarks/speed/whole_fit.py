"""Time a whole `fit` under the default selector, beside one with two of Keras's random layers.

    python -m benchmarks.speed.whole_fit [--tasks classes] [--inputs arrays]

Each `fit` runs in a new process, and is timed from building the network to its return. The second
run of the default has the compilation cache of the first. KERAS_BACKEND selects the backend.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np

import keras_selectaugment as ksa
from keras_selectaugment.backend.kernels import JAX

from .fit import build_unet
from .tools import CLASS_COUNT, describe_environment, load_photo_batch, print_table

TASKS, INPUTS = ("classes", "masks", "regression"), ("arrays", "stream")
VALIDATION_COUNT = 100


class Batches(keras.utils.PyDataset):
    def __init__(self, x: np.ndarray, y: np.ndarray, batch_size: int) -> None:
        super().__init__()
        self.x, self.y, self.batch_size = x, y, batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.x) / self.batch_size)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return self.x[rows], self.y[rows]


def build_task(task: str, images: np.ndarray) -> tuple[keras.Model, object, np.ndarray]:
    """Return a network, its loss, and targets that it can learn, so that every probe runs."""
    shape, brightness = images.shape[1:], images.mean(axis=(1, 2, 3), dtype="float32")
    if task == "masks":
        return build_unet(shape), "sparse_categorical_crossentropy", images[..., 0] // 26
    if task == "regression":
        return ksa.networks.small_cnn(shape, 1), "mse", brightness[:, None] / 64 - 2
    classes = brightness.argsort().argsort() * CLASS_COUNT // len(images)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return ksa.networks.small_cnn(shape, CLASS_COUNT), loss, classes


def build_augmented_dataset(
    x: np.ndarray, y: np.ndarray, batch_size: int, layers: list[keras.Layer]
) -> object:
    import tensorflow as tf

    pipeline = keras.layers.Pipeline(layers)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size)
    return dataset.map(lambda x, y: (pipeline(x), y), tf.data.AUTOTUNE).prefetch(2)


def measure_fit(task: str, kind: str, is_wrapped: bool, options: argparse.Namespace) -> np.ndarray:
    """Return the CPU seconds and the wall-clock seconds."""
    x, _ = load_photo_batch((options.samples + VALIDATION_COUNT, *options.size, 3))
    keras.utils.set_random_seed(0)
    start = np.array([time.process_time(), time.perf_counter()])
    model, loss, y = build_task(task, x)
    training, validation = zip(*(np.split(part, [options.samples]) for part in (x, y)), strict=True)
    arguments = {"x": training[0], "y": training[1], "batch_size": options.batch_size}
    if kind == "stream":
        arguments = {"x": Batches(*training, options.batch_size)}
        validation = Batches(*validation, options.batch_size)
    if is_wrapped:
        model = ksa.SelectAugment(model)
    else:  # these layers do not move the masks, which saves them time
        layers = [
            keras.layers.RandomFlip("horizontal"),
            keras.layers.RandomTranslation(1 / 8, 1 / 8),
        ]
        if JAX:  # inside the model they would turn off compilation, which is ten times slower
            arguments = {"x": build_augmented_dataset(*training, options.batch_size, layers)}
        else:
            model = keras.Sequential([keras.Input(x.shape[1:]), *layers, model])
    model.compile("adam", loss)
    model.fit(**arguments, validation_data=validation, epochs=options.epochs, verbose=0)
    return np.array([time.process_time(), time.perf_counter()]) - start


def generate_rows(options: argparse.Namespace, cache_directory: str) -> Iterator[list]:
    os.environ |= {"XDG_CACHE_HOME": cache_directory, "SELECTAUGMENT_CACHE": "1"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["keras", "sklearn.datasets"])

    def measure_in_new_process(*arguments: object) -> np.ndarray:
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(measure_fit, *arguments, options).result()

    for task, kind in itertools.product(options.tasks, options.inputs):
        for path in Path(cache_directory).glob("*/*"):
            path.unlink()
        plain, *runs = (measure_in_new_process(task, kind, i > 0) for i in range(options.runs + 1))
        for clock, name in enumerate(("CPU", "wall")):
            cells = (f"{run[clock]:.1f} ({run[clock] / plain[clock]:.2f}x)" for run in runs)
            yield [task, kind, name, f"{plain[clock]:.1f}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--size", nargs=2, type=int, default=(28, 36), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--samples", type=int, default=1190)
    parser.add_argument("--batch-size", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--runs", type=int, default=2, help="of the default selector")
    options = parser.parse_args()
    print(describe_environment("CPU and wall-clock time"), flush=True)
    step_count = math.ceil(options.samples / options.batch_size) * options.epochs
    shape = " x ".join(map(str, (options.batch_size, *options.size)))
    header = ["Task", "Input", "Clock", "Keras's layers"]
    header += [f"Default, run {index + 1}" for index in range(options.runs)]
    with tempfile.TemporaryDirectory() as cache_directory:
        rows = generate_rows(options, cache_directory)
        print_table(f"A `fit` of {step_count} steps at {shape}: seconds", header, rows)


if __name__ == "__main__":
    main()
