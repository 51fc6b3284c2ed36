"""The sections that time training."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np

import keras_selectaugment as ksa
from keras_selectaugment.backend import kernels

from .tools import (
    CLASS_COUNT,
    SHAPES,
    Clock,
    Shape,
    format_shape,
    load_photo_batch,
    print_table,
)


def build_unet(shape: tuple[int, ...]) -> keras.Model:
    """Return a U-Net with two levels, which outputs probabilities."""

    def apply_convolution(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
        x = keras.layers.Conv2D(width, 3, padding="same", use_bias=False)(x)
        return keras.layers.ReLU()(keras.layers.BatchNormalization()(x))

    inputs = keras.Input(shape)
    skipped = apply_convolution(keras.layers.Rescaling(1 / 255)(inputs), 16)
    x = apply_convolution(apply_convolution(keras.layers.MaxPooling2D()(skipped), 32), 16)
    x = apply_convolution(keras.layers.Concatenate()([keras.layers.UpSampling2D()(x), skipped]), 16)
    return keras.Model(inputs, keras.layers.Conv2D(CLASS_COUNT, 1, activation="softmax")(x))


NETWORKS = {
    "small_cnn": lambda shape: ksa.networks.small_cnn(shape, CLASS_COUNT),
    "ResNet-18": lambda shape: ksa.networks.resnet(18, shape, CLASS_COUNT),
    "ResNet-50": lambda shape: ksa.networks.resnet(50, shape, CLASS_COUNT),
    "U-Net": lambda shape: build_unet(shape),
    "Regressor": lambda shape: ksa.networks.small_cnn(shape, CLASS_COUNT),
}
LOSSES = {"U-Net": "categorical_crossentropy", "Regressor": "mse"}
WRAPPERS: dict[str, Callable[[keras.Model], keras.Model]] = {
    "Plain": lambda model: model,
    "Wide TrivialAugment on all": lambda model: ksa.SelectAugment(
        model, ksa.augment.TrivialAugment("wide"), "all"
    ),
    "Default": ksa.SelectAugment,
    "`paper`": lambda model: ksa.SelectAugment(model, selector="paper"),
}


def build_model(
    network: str, shape: Shape, wrap: Callable[[keras.Model], keras.Model]
) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = wrap(NETWORKS[network](shape[1:]))
    loss = LOSSES.get(network, keras.losses.CategoricalCrossentropy(from_logits=True))
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), loss)
    return model


def fit_model(
    model: keras.Model, shape: Shape, batch_count: int, epochs: int, **options: object
) -> dict:
    """Train on arrays, with one batch to validate on, and return the history."""
    validation = images, _ = load_photo_batch(shape)
    if len(model.output_shape) == 4:  # a pixel's class is its level of red
        validation = images, np.eye(CLASS_COUNT, dtype="float32")[images[..., 0] // 26]
    data = [np.concatenate([part] * batch_count) for part in validation]
    options |= {"batch_size": shape[0], "epochs": epochs, "validation_data": validation}
    return model.fit(*data, verbose=0, **options).history


def measure_steps(
    network: str,
    shape: Shape,
    wrapper_names: Iterable[str],
    batch_count: int,
    epochs: int,
    clock: Clock,
) -> dict[str, float]:
    """Return ms per step over an entire `fit`, probes and validation included, but not compilation.

    The wrappers alternate twice, after one `fit` that compiles, and the result is the minimum.
    """
    models = {
        wrapper_name: build_model(network, shape, WRAPPERS[wrapper_name])
        for wrapper_name in wrapper_names
    }
    times: dict[str, list[float]] = {wrapper_name: [] for wrapper_name in models}
    for model in models.values():
        fit_model(model, shape, batch_count, 1)
    for _ in range(2):
        for wrapper_name, model in models.items():
            start = clock()
            fit_model(model, shape, batch_count, epochs)
            times[wrapper_name].append(1e3 * (clock() - start) / (batch_count * epochs))
    return {wrapper_name: min(values) for wrapper_name, values in times.items()}


def _print_step_times(network: str, batch_count: int, epochs: int, clock: Clock) -> None:
    times = measure_steps(network, SHAPES[0], WRAPPERS, batch_count, epochs, clock)
    rows = ([wrapper_name, ms, f"{ms / times['Plain']:.2f}x"] for wrapper_name, ms in times.items())
    title = (
        f"A step of {network} at {format_shape(SHAPES[0])}, over a `fit` of {batch_count * epochs}"
    )
    print_table(title, ["Model", "ms", "Ratio"], rows)


def benchmark_steps(clock: Clock) -> None:
    """A step of small_cnn under three selectors."""
    _print_step_times("small_cnn", 32, 3, clock)


def benchmark_resnet(clock: Clock) -> None:
    """A step of ResNet-18 under three selectors."""
    _print_step_times("ResNet-18", 16, 2, clock)


def benchmark_tasks(clock: Clock) -> None:
    """A step of the default beside a fixed recipe's, for classes, numbers and masks."""
    names, shape = ("Wide TrivialAugment on all", "Default"), (32, 32, 32, 3)

    def generate_rows() -> Iterator[list]:
        for network in ("small_cnn", "Regressor", "U-Net"):
            fixed, default = measure_steps(network, shape, names, 40, 5, clock).values()
            yield [network, fixed, default, f"{default / fixed:.2f}x"]

    title = f"A step at {format_shape(shape)}, over a `fit` of 200: ms"
    print_table(title, ["Network", *names, "Ratio"], generate_rows())


def _get_peak_megabytes() -> float:
    if kernels.is_on_cpu():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
    if kernels.TENSORFLOW:
        import tensorflow as tf

        return tf.config.experimental.get_memory_info("GPU:0")["peak"] / 2**20
    import jax

    return jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**20


def _measure_first_step(
    network: str, shape: Shape, wrapper_name: str, clock: Clock
) -> tuple[float, float]:
    load_photo_batch(shape)
    start, end_times = clock(), []

    def record_time(batch: int, logs: dict) -> None:
        float(logs["loss"])  # waits for the device
        end_times.append(clock())

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=record_time)
    fit_model(
        build_model(network, shape, WRAPPERS[wrapper_name]), shape, 2, 1, callbacks=[callback]
    )
    return end_times[0] - start, _get_peak_megabytes()


def benchmark_start(clock: Clock) -> None:
    """The first step's time and the peak memory, each in a new process."""

    def measure_in_new_process(*arguments: object) -> tuple[float, float]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_measure_first_step, *arguments, clock).result()

    def generate_rows() -> Iterator[list]:
        for network, shape in zip(("small_cnn", "ResNet-18"), SHAPES, strict=True):
            plain, plain_peak = measure_in_new_process(network, shape, "Plain")
            wrapped, peak = measure_in_new_process(network, shape, "Default")
            memory = plain_peak, peak, f"{peak / plain_peak:.2f}x"
            yield [network, format_shape(shape), plain, wrapped, f"{wrapped - plain:+.1f}", *memory]

    header = ["Network", "Batch", "Plain, s", "Default, s", "Added, s"]
    header += ["Plain, MB", "Default, MB", "Ratio"]
    print_table("Building and the first step; peak memory", header, generate_rows())
