"""The sections that time augmentation alone."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
from keras import ops

from keras_selectaugment import augment
from keras_selectaugment.augment.tuned.sampling import TUNABLE
from keras_selectaugment.backend import kernels
from keras_selectaugment.backend.kernels import JAX

from . import peers
from .tools import (
    SHAPES,
    Clock,
    Shape,
    format_shape,
    is_installed,
    load_photo_batch,
    measure_runners,
    print_table,
    wait_for_device,
)

OURS = "Ours"  # the key of this package among the runners
POLICIES = ("RandAugment", "AutoAugment", "TrivialAugment", "Tuned")
OTHER_SHAPES = ((128, 28, 28, 1), (8, 32, 32, 3), (64, 96, 96, 3), (16, 300, 451, 3))


@functools.cache
def get_layer(name: str) -> keras.Layer:
    """Return one layer for each name, so that it compiles once for each shape."""
    if name == "Tuned":  # a flip, a shift and on average one other operation per sample
        settings = {n: {"strength": 0.5, "rate": 1 / 14} for n in TUNABLE}
        settings |= {"shift": {"strength": 1, "rate": 1}, "mirror": {"strength": 1, "rate": 0.5}}
        return augment.Tuned(settings=settings, seed=0)
    return getattr(augment, name)(seed=0)


def load_inputs(name: str, shape: Shape) -> object:
    """Return a uint8 array, with labels for the layers that mix them."""
    images, labels = load_photo_batch(shape)
    return {"images": images, "labels": labels} if name in ("MixUp", "CutMix") else images


def build_eager_runner(layer: Callable, data: object) -> Callable[[], None]:
    return lambda: wait_for_device(layer(data))


def build_compiled_runner(layer: keras.Layer, data: object) -> Callable[[], None]:
    """Run `layer` in `jax.jit`, or in a `tf.function` without XLA, which Keras's layers need."""
    data = keras.tree.map_structure(ops.convert_to_tensor, data)
    if not JAX:
        import tensorflow as tf

        return build_eager_runner(tf.function(functools.partial(layer, training=True)), data)
    if not layer.built:
        layer(data)
    state = [variable.value for variable in layer.non_trainable_variables]
    step = kernels.jit(lambda state, x: layer.stateless_call([], state, x, training=True))

    def run() -> None:
        result, state[:] = step(state, data)
        wait_for_device(result)

    return run


def build_tf_data_runner(layer: keras.Layer, data: object) -> Callable[[], object]:
    import tensorflow as tf

    # By default, tf.data would prefetch while the other runners are being timed.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    source = tf.data.Dataset.from_tensors(data)
    return functools.partial(next, iter(source.repeat().map(layer).with_options(options)))


def _print_comparison(title: str, rows: list[tuple[str, str, dict[str, float]]]) -> None:
    """Print each row's times, and this package's speedup over the fastest other runner."""
    names = list(dict.fromkeys(name for *_, times in rows for name in times))

    def build_cells(shape: str, layer: str, times: dict[str, float]) -> list:
        fastest = min((ms for name, ms in times.items() if name != OURS), default=None)
        speedup = f"{fastest / times[OURS]:.1f}x" if fastest else ""
        return [shape, layer, *(times.get(name, "") for name in names), speedup]

    header = ["Batch", "Layer", *names, "Speedup"]
    print_table(f"{title}: ms per batch", header, (build_cells(*row) for row in rows))


def measure_policy(name: str, shape: Shape, clock: Clock) -> dict[str, float]:
    """Time one of `POLICIES` and the libraries that sample for each image."""
    images = load_photo_batch(shape)[0]
    return measure_runners(
        {OURS: build_compiled_runner(get_layer(name), images)}
        | peers.build_per_image_runners(name, images),
        clock,
    )


def benchmark_policies(clock: Clock) -> None:
    """The layers that sample operations, compared with Pillow, Albumentations and torchvision."""
    rows = [
        (format_shape(s), name, measure_policy(name, s, clock)) for s in SHAPES for name in POLICIES
    ]
    _print_comparison("Policies", rows)


def benchmark_threads(clock: Clock) -> None:
    """A parallel `tf.data` map, compared with Albumentations on as many threads (wall clock)."""
    if not (is_installed("tensorflow") and is_installed("albumentations")):
        print("\nThreads were not timed: that needs TensorFlow and Albumentations.")
        return
    import tensorflow as tf

    thread_count = len(os.sched_getaffinity(0))
    batch_count = 8 * thread_count

    def measure_layer(name: str, shape: Shape) -> dict[str, float]:
        images = load_photo_batch(shape)[0]
        dataset = tf.data.Dataset.from_tensors(images).repeat(batch_count)
        dataset = dataset.map(get_layer(name), num_parallel_calls=thread_count)
        run_peer = peers.build_per_image_runners(name, images)["Albumentations"]
        with ThreadPoolExecutor(thread_count) as pool:
            runners = {
                OURS: lambda: sum(1 for _ in dataset),
                "Albumentations": lambda: list(
                    pool.map(lambda _: len(run_peer()), range(batch_count))
                ),
            }
            return {key: ms / batch_count for key, ms in measure_runners(runners, clock).items()}

    cases = itertools.product((SHAPES[1], OTHER_SHAPES[-1]), ("RandAugment", "Tuned"))
    rows = [(format_shape(shape), name, measure_layer(name, shape)) for shape, name in cases]
    _print_comparison(f"On {thread_count} threads", rows)


def benchmark_recipe(clock: Clock) -> None:
    """torchvision's ImageNet recipe, in its layers and in ours."""
    shape = 32, 256, 256, 3
    images, labels = load_photo_batch(shape)
    mean, std = 255 * np.float32(peers.MEAN), 255 * np.float32(peers.STD)
    standardize = kernels.jit(lambda x: (x - mean) / std)

    class Standardize(keras.Layer):
        def call(self, data: dict) -> dict:
            return data | {"images": standardize(data["images"])}

    layers = [
        augment.RandomResizedCrop(224, flip=True),
        augment.TrivialAugment("wide", interpolation="bilinear", fill=0),
        augment.RandomErasing(0.1),
        augment.RandomChoice([augment.MixUp(0.2), augment.CutMix(1.0)]),
        Standardize(),
    ]
    runners = {
        OURS: build_compiled_runner(
            keras.layers.Pipeline(layers), {"images": images, "labels": labels}
        )
    }
    times = measure_runners(runners | peers.build_imagenet_runners(images, labels), clock)
    _print_comparison("The ImageNet recipe", [(format_shape(shape), "All, to 224 pixels", times)])


def benchmark_keras_layers(clock: Clock) -> None:
    """Layers compared with their counterparts in keras.layers and KerasCV."""

    def measure_layers(name: str, shape: Shape) -> dict[str, float]:
        layers = {OURS: get_layer(name)} | peers.build_keras_layers(name)
        return measure_runners(
            {key: build_compiled_runner(x, load_inputs(name, shape)) for key, x in layers.items()},
            clock,
        )

    names = "RandAugment", "CutMix", "MixUp", "RandomErasing"
    _print_comparison(
        "Keras layers", [(format_shape(s), n, measure_layers(n, s)) for s in SHAPES for n in names]
    )


def benchmark_shapes(clock: Clock) -> None:
    """Shapes that nothing was tuned on."""
    name = "RandAugment"
    rows = [
        (format_shape(shape), name, measure_policy(name, shape, clock)) for shape in OTHER_SHAPES
    ]
    _print_comparison("Other shapes", rows)


def benchmark_interfaces(clock: Clock) -> None:
    """The ways to call a layer."""
    runner_builders = {
        "Called on an array": build_eager_runner,
        "In `jax.jit`" if JAX else "In `tf.function`": build_compiled_runner,
    }
    if is_installed("tensorflow"):
        runner_builders["In `tf.data.map`"] = build_tf_data_runner

    def generate_rows() -> Iterator[list]:
        for shape in SHAPES:
            for name in ("RandAugment", "CutMix", "FlipCrop"):
                layer, data = get_layer(name), load_inputs(name, shape)
                runners = {
                    key: build_runner(layer, data) for key, build_runner in runner_builders.items()
                }
                floats = keras.tree.map_structure(lambda x: ops.cast(x, "float32"), data)
                runners["floats"] = build_compiled_runner(layer, floats)
                yield [format_shape(shape), name, *measure_runners(runners, clock).values()]

    print_table(
        "Interfaces: ms per batch",
        ["Batch", "Layer", *runner_builders, "Compiled, from float32"],
        generate_rows(),
    )


def benchmark_selection(clock: Clock) -> None:
    """Whether the time is proportional to the fraction of selected samples."""
    ratios, layer = (0, 0.1, 0.5, 1), augment.AutoAugment()
    transform = kernels.jit(lambda *inputs: layer.transform(*inputs, (0, 255)).images)

    def build_runner(shape: Shape, ratio: float) -> Callable[[], None]:
        rng, images = np.random.default_rng(0), ops.cast(load_photo_batch(shape)[0], "float32")
        mask = ops.convert_to_tensor(np.arange(shape[0]) < int(ratio * shape[0]))
        return lambda: wait_for_device(transform(images, rng.integers(0, 2**31, 2, "int32"), mask))

    rows = (
        [format_shape(s), *measure_runners({r: build_runner(s, r) for r in ratios}, clock).values()]
        for s in SHAPES
    )
    print_table("AutoAugment by ratio selected: ms per batch", ["Batch", *map(str, ratios)], rows)
