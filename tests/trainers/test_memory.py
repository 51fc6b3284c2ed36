"""Memory is flat over a long run, and grows no faster than the batch."""

import ctypes
import gc
import os
import platform
from pathlib import Path

import keras
import pytest
import toy

pytestmark = pytest.mark.slow


def get_resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_memory_is_flat_over_ten_thousand_steps():
    sizes = []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: sizes.append(get_resident_megabytes())
    )
    model = toy.build_wrapper(toy.build_linear(), "cutmix", "adaptive")
    toy.fit_model(
        model,
        *toy.generate_data(4000),
        batch_size=8,
        epochs=28,
        validation_data=toy.generate_data(),
        callbacks=[watch],
    )
    # Resident memory settles during the first 4,000 steps.
    print(f"{sizes[7]:.0f} MB after 4,000 steps, {sizes[-1]:.0f} MB after 14,000")
    assert sizes[-1] - sizes[7] < 20


def test_step_needs_at_most_ten_times_the_memory_at_ten_times_the_size():
    """XLA's own count of the bytes in the step's buffers."""
    script = """
import jax, keras, toy

def step_bytes(rows, side, classes):
    x, y = toy.generate_data(rows, (side, side, 3), classes)
    stack = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(classes)]
    classifier = keras.Sequential([keras.Input(x.shape[1:]), *stack])
    model = toy.build_wrapper(classifier, ["autoaugment", "cutmix"], "adaptive")
    lowered = jax.jit(model.train_step).lower(toy.build_jax_state(model, x, y), (x, y))
    used = lowered.compile().memory_analysis()
    total = used.temp_size_in_bytes + used.argument_size_in_bytes
    print(f"batch {rows}, {side} pixels, {classes} classes: {total / 2**20:.1f} MB")
    return total

usual, more_classes = step_bytes(128, 32, 100), step_bytes(128, 32, 1000)
assert usual < step_bytes(1280, 32, 100) <= 10 * usual
assert usual < step_bytes(128, 101, 100) <= 10 * usual
assert more_classes <= 10 * usual
assert more_classes < step_bytes(128, 32, 10_000) <= 10 * more_classes
"""
    print(toy.run_python_checked("-c", script, KERAS_BACKEND="jax"))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_each_of_ten_models_leaves_less_than_ten_megabytes():
    sizes, data = [], toy.generate_data(16)
    for _ in range(10):
        model = toy.build_wrapper(augmentation="auto", selector="adaptive")
        toy.fit_model(model, *data, validation_data=data)
        del model
        keras.backend.clear_session()
        gc.collect()
        if platform.libc_ver()[0] == "glibc":  # which keeps freed memory
            ctypes.CDLL(None).malloc_trim(0)
        sizes.append(get_resident_megabytes())
    print([round(size) for size in sizes])
    assert sizes[-1] - sizes[1] < 10 * 8
