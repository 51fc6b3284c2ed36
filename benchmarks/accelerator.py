"""Check and time the package on a GPU or TPU, and print Markdown. It needs JAX, not TensorFlow.

    python benchmarks/accelerator.py [SECTION ...] [--tiny]

It ends with status 1 if pixels or training come out wrong. A speed target that is missed is only
shown. With --tiny it runs the accelerator's code on any device, at sizes too small to time.
"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from unittest import mock

os.environ["KERAS_BACKEND"] = "jax"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torchvision may share the GPU

import jax
import keras
import numpy as np
from speed import fit as speed_fit
from speed import layers as speed_layers
from speed.tools import (
    CLASS_COUNT,
    SHAPES,
    describe_environment,
    format_shape,
    load_photo_batch,
    print_table,
)

import keras_selectaugment as ksa
from keras_selectaugment import augment
from keras_selectaugment.backend import kernels

TINY = (8, 16, 16, 3)
SEED, RANGE = np.int32([1, 2]), (0.0, 255.0)


def format_result(is_met: bool) -> str:
    return "yes" if is_met else "**no**"


def compile_layer(layer: augment.Augmentation) -> jax.stages.Wrapped:
    return jax.jit(lambda x, mask: layer.transform(x, SEED, mask, RANGE).images)


def check_pixels(tiny: bool) -> bool:
    """Each layer's pixels beside the CPU's."""
    shape = TINY if tiny else (64, 96, 128, 3)
    images = load_photo_batch(shape)[0].astype("float32")
    images[::2] *= 0.999  # half of them have more than 256 levels
    layers = {name: speed_layers.get_layer(name) for name in speed_layers.POLICIES}
    layers["TrivialAugment, wide, bilinear"] = augment.TrivialAugment(
        "wide", interpolation="bilinear"
    )
    for name in ("RandomResizedCrop", "RandomErasing", "FlipCrop", "MixUp", "CutMix"):
        layers[name] = speed_layers.get_layer(name)
    rows, apply_mask = [], np.ones(len(images), bool)
    for name, layer in layers.items():
        on_device = np.asarray(compile_layer(layer)(images, apply_mask))
        with (
            jax.default_device(jax.devices("cpu")[0]),
            mock.patch.object(kernels, "is_on_cpu", lambda: True),
        ):
            on_cpu = np.asarray(compile_layer(layer)(images, apply_mask))
        # A position or a value on the edge between two may fall either way on another device.
        mismatch = np.mean(~(np.abs(on_device - on_cpu) < 0.01))
        rows.append(
            [
                name,
                f"{mismatch:.3%}",
                format_result(mismatch < 0.005 and (on_device != images).any()),
            ]
        )
    print_table(
        f"Pixels at {format_shape(shape)}", ["Layer", "Unlike the CPU's", "Under 0.5%"], rows
    )
    return all(row[-1] == format_result(True) for row in rows)


@contextlib.contextmanager
def use_bfloat16() -> Iterator[None]:
    keras.config.set_dtype_policy("mixed_bfloat16")
    yield
    keras.config.set_dtype_policy("float32")


@use_bfloat16()
def check_selectors(tiny: bool) -> bool:
    """A short fit of every selector in bfloat16."""
    shape, rows = TINY if tiny else SHAPES[0], []
    for name in ksa.selectors.NAMES:
        model = speed_fit.build_model(
            "small_cnn", shape, lambda m, s=name: ksa.SelectAugment(m, selector=s)
        )
        history = speed_fit.fit_model(model, shape, 8, 6)
        values = [*history.values(), *(v.numpy().astype("float64") for v in model.variables)]
        finite, loss = all(np.isfinite(each).all() for each in values), history["loss"]
        ratio = float(np.mean(history["augment_ratio"]))
        rows.append([name, loss[0], loss[-1], ratio, format_result(finite and loss[-1] < loss[0])])
    header = ["Selector", "First loss", "Last loss", "Ratio", "Finite, and the loss fell"]
    print_table("small_cnn in bfloat16", header, rows)
    return all(row[-1] == format_result(True) for row in rows)


def time_layers(tiny: bool) -> bool:
    """Layers beside the fastest library that draws for each image."""

    def iterate_rows() -> Iterator[list]:
        for shape in [TINY] if tiny else SHAPES:
            for name in speed_layers.POLICIES:
                times = speed_layers.measure_policy(name, shape, time.perf_counter)
                milliseconds, peer = times.pop("Ours"), min(times, key=times.get, default=None)
                gain = times[peer] / milliseconds if peer else None
                beside = (
                    [peer, times[peer], f"{gain:.1f}x", format_result(gain >= 10)]
                    if peer
                    else [""] * 4
                )
                yield [format_shape(shape), name, milliseconds, *beside]

    header = ["Batch", "Layer", "Ours", "Peer", "Its", "Speed-up", "10x or more"]
    print_table("Layers: ms a batch", header, iterate_rows())
    return True


def build_frozen_mobilenet(shape: tuple[int, ...]) -> keras.Model:
    backbone = keras.applications.MobileNet(shape, include_top=False, weights=None, pooling="avg")
    backbone.trainable = False
    scaling = keras.layers.Rescaling(1 / 127.5, -1)
    return keras.Sequential(
        [keras.Input(shape), scaling, backbone, keras.layers.Dense(CLASS_COUNT)]
    )


@use_bfloat16()
def time_steps(tiny: bool) -> bool:
    """A step with the defaults beside one without augmentation."""
    speed_fit.NETWORKS["Frozen MobileNet"] = build_frozen_mobilenet
    photos = 64, 224, 224, 3
    cases = [("ResNet-50", photos, 1.05), ("Frozen MobileNet", photos, 1.15)]

    def iterate_rows() -> Iterator[list]:
        for network, shape, target in [("small_cnn", TINY, 1.05)] if tiny else cases:
            plain, milliseconds = speed_fit.measure_steps(
                network, shape, ("Plain", "Default"), 50, 1 if tiny else 8, time.perf_counter
            ).values()
            cost = (
                f"{milliseconds / plain:.2f}x",
                f"{target:.2f}x",
                format_result(milliseconds <= target * plain),
            )
            yield [network, format_shape(shape), plain, milliseconds, *cost]

    header = ["Network", "Batch", "Plain", "Default", "Cost", "Target", "Met"]
    print_table("A `fit` step in bfloat16: ms", header, iterate_rows())
    return True


def count_work(tiny: bool) -> bool:
    """XLA's count of the arithmetic in a layer. It compiles nothing, so it ignores --tiny."""
    images, apply_mask = np.zeros(SHAPES[1], "float32"), np.ones(SHAPES[1][0], bool)

    def iterate_rows() -> Iterator[list]:
        for name in speed_layers.POLICIES:
            with jax.default_device(jax.devices("cpu")[0]):
                lowered = compile_layer(speed_layers.get_layer(name)).lower(images, apply_mask)
            flops = lowered.cost_analysis()["flops"]
            yield [name, round(flops / images.size), flops / len(images) / 1e6]

    with mock.patch.object(kernels, "is_on_cpu", lambda: False):
        header = ["Layer", "For each value", "Millions for each image"]
        print_table(f"Operations at {format_shape(SHAPES[1])}", header, iterate_rows())
    return True


def main() -> None:
    functions = check_pixels, check_selectors, time_layers, time_steps, count_work
    sections = {function.__name__.split("_")[1]: function for function in functions}
    listing = "\n".join(f"  {name:12} {section.__doc__}" for name, section in sections.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"sections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", help="default: all")
    parser.add_argument("--tiny", action="store_true", help="try the script out, on any device")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {', '.join(sections)}")
    if kernels.is_on_cpu() and not options.tiny:
        parser.error("JAX sees no GPU or TPU. Install its build for yours, or pass --tiny.")
    print(describe_environment("Wall-clock time"))
    with mock.patch.object(kernels, "is_on_cpu", lambda: False):
        results = [sections[name](options.tiny) for name in options.sections or sections]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
