"""Each operation against Pillow, at every level and sign, on both execution paths."""

import functools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from keras import ops
from PIL import Image, ImageEnhance, ImageOps

from keras_selectaugment.augment import OPERATIONS
from keras_selectaugment.augment.functional import color
from keras_selectaugment.augment.functional.plans import SKIP
from keras_selectaugment.augment.policies.layers import apply_operations
from keras_selectaugment.backend import kernels

SEED = np.array([3, 4], "int32")
LEVELS = np.arange(40) % 10
WARPS = OPERATIONS[:5]
# Pillow's blends truncate up to 13.0, as these do, and round from 13.1 on.
TOLERANCE = dict.fromkeys(("color", "contrast", "brightness", "sharpness"), 1)


@functools.cache
def compile_runner(cpu):
    def run(images, operations, levels):
        with mock.patch.object(kernels, "is_on_cpu", lambda: cpu):
            return apply_operations(images, operations, levels, SEED, (0, 255))[0]

    return kernels.jit(run)


def run_operations(images, operations, levels=LEVELS, cpu=True):
    operations = np.broadcast_to(operations, (len(images), np.shape(operations)[-1]))
    levels = np.broadcast_to(np.reshape(levels, (len(images), -1)), operations.shape)
    arguments = images.astype("float32"), operations.astype("int32"), levels.astype("float32")
    return ops.convert_to_numpy(compile_runner(cpu)(*arguments))


def build_skewed_noise(channels=3):
    """Non-square images, each with its own range and a skewed histogram."""
    rng = np.random.default_rng(0)
    low, high = rng.integers(0, 60, (40, 1, 1, channels)), rng.integers(150, 256, (40, 1, 1, 1))
    images = low + (high - low) * rng.random((40, 24, 40, channels)) ** 2
    images[::3, 0, :2] = [[0], [255]]
    return images.astype("uint8")


def apply_pillow(array, name, level, sign=1):
    image = Image.fromarray(array[..., 0] if array.shape[-1] == 1 else array)
    gray, v = (128,) * array.shape[-1], sign * level / 9

    def affine(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=gray)

    factor = (10 + sign * level) / 10
    result = {
        "shear_x": lambda: affine(1, 0.3 * v, 0, 0, 1, 0),
        "shear_y": lambda: affine(1, 0, 0, 0.3 * v, 1, 0),
        "translate_x": lambda: affine(1, 0, 150 / 331 * image.width * v, 0, 1, 0),
        "translate_y": lambda: affine(1, 0, 0, 0, 1, 150 / 331 * image.height * v),
        "rotate": lambda: image.rotate(30 * v, fillcolor=gray),
        "color": lambda: ImageEnhance.Color(image).enhance(factor),
        "contrast": lambda: ImageEnhance.Contrast(image).enhance(factor),
        "brightness": lambda: ImageEnhance.Brightness(image).enhance(factor),
        "sharpness": lambda: ImageEnhance.Sharpness(image).enhance(factor),
        "posterize": lambda: ImageOps.posterize(image, 8 - round(4 * level / 9)),
        "solarize": lambda: ImageOps.solarize(image, 255 * (9 - level) / 9),
        "auto_contrast": lambda: ImageOps.autocontrast(image),
        "equalize": lambda: ImageOps.equalize(image),
        "invert": lambda: ImageOps.invert(image),
    }[name]()
    return np.asarray(result, "float32").reshape(array.shape)


@pytest.mark.parametrize("channels", [pytest.param(3, marks=pytest.mark.core), 1])
@pytest.mark.parametrize("name", [name for name in OPERATIONS[:14] if name != "auto_contrast"])
def test_equals_pillow(name, channels):
    images = build_skewed_noise(channels)
    actual = run_operations(images, [OPERATIONS.index(name)])
    signs = []
    for image, result, level in zip(images, actual, LEVELS.tolist(), strict=True):
        errors = [np.abs(result - apply_pillow(image, name, level, sign)) for sign in (1, -1)]
        invalid = [(error > TOLERANCE.get(name, 0)).mean() for error in errors]
        # A position halfway between two pixels may round either way.
        assert min(invalid) <= (0.005 if name in WARPS else 0), (level, invalid)
        signs.append(np.sign(invalid[0] - invalid[1]))
    if name in OPERATIONS[:9] and (name, channels) != ("color", 1):
        assert min(signs.count(1), signs.count(-1)) >= 10


@pytest.mark.core
def test_auto_contrast_equals_pillow_except_at_integer_quotients():
    images = build_skewed_noise()
    actual = run_operations(images, [OPERATIONS.index("auto_contrast")])
    expected = np.stack([apply_pillow(image, "auto_contrast", 0) for image in images])
    above = images.astype(int) - images.min((1, 2), keepdims=True)
    quotient, remainder = np.divmod(above * 255, above.max((1, 2), keepdims=True))
    np.testing.assert_array_equal(actual, quotient)
    np.testing.assert_array_equal(actual[remainder > 0], expected[remainder > 0])
    assert set(np.unique(actual - expected)) <= {0, 1}


@pytest.mark.parametrize("name", ["equalize", "auto_contrast", "solarize", "invert", "contrast"])
def test_constant_images_equal_pillow(name):
    images = np.empty((40, 24, 40, 3), "uint8")
    images[:] = np.repeat([0, 255, 170, 85], 10).reshape(-1, 1, 1, 1)
    expected = [
        apply_pillow(x, name, level) for x, level in zip(images, LEVELS.tolist(), strict=True)
    ]
    np.testing.assert_array_equal(run_operations(images, [OPERATIONS.index(name)]), expected)


def test_cutout_side_follows_level():
    cut = run_operations(np.zeros((40, 24, 40, 3)), [OPERATIONS.index("cutout")])
    assert set(np.unique(cut)) == {0, 128}
    heights, widths = (cut[..., 0].any(axis).sum(1) for axis in (2, 1))
    np.testing.assert_array_equal((cut[..., 0] > 0).sum((1, 2)), heights * widths)
    sides = np.maximum(heights, widths).reshape(4, 10).max(0)
    np.testing.assert_array_equal(sides, np.round(60 / 331 * 24 * np.arange(10) / 9))


def test_sample_pairing_blends_with_another_unaugmented_sample():
    images = build_skewed_noise()
    actual = run_operations(images, [OPERATIONS.index("sample_pairing")])
    images = [Image.fromarray(image) for image in images]
    for index in np.flatnonzero(LEVELS):
        blends = [Image.blend(images[index], other, 0.4 * LEVELS[index] / 9) for other in images]
        errors = np.abs(np.stack(blends) - actual[index]).max((1, 2, 3))
        assert errors.min() <= 1 and errors.argmin() != index


@pytest.mark.core
def test_accelerator_path_equals_cpu_path():
    rng = np.random.default_rng(1)
    images = build_skewed_noise().astype("float32")
    images[::4] += rng.random((10, 24, 40, 3))
    is_quantized = np.arange(40) % 4 > 0
    for _ in range(10):
        operations, levels = rng.integers(SKIP, 16, (40, 2)), rng.integers(0, 10, (40, 2))
        operations[0] = SKIP
        looped, masked = (run_operations(images, operations, levels, cpu) for cpu in (True, False))
        np.testing.assert_array_equal(looped[is_quantized], masked[is_quantized])
        assert (np.abs(looped - masked) > 1e-3).mean() < 1e-3
        np.testing.assert_array_equal(masked[0], images[0].astype("float32"))


@pytest.mark.parametrize("cpu", [True, False])
def test_16_bit_images_keep_precision_except_under_posterize_and_equalize(cpu):
    fine = build_skewed_noise() * (0.999 + np.random.default_rng(2).random((40, 24, 40, 3)) / 1000)
    fine, two = np.round(fine * 257) / 257, np.ones((40, 2), int)
    for index, name in enumerate(OPERATIONS):
        actual = run_operations(fine, [index, SKIP], 2 * two, cpu)
        levels = min(len(np.unique(np.round(image * 257))) for image in actual)
        if name in ("posterize", "equalize"):
            assert len(np.unique(np.round(actual, 3))) <= 256
        else:
            assert levels > 1000, name
        if name in WARPS:
            assert np.isin(actual, [*np.float32(fine).ravel(), 128]).all()
        elif name == "brightness":
            ratios = actual / np.maximum(fine, 1e-9)
            assert np.abs(np.abs(ratios[(fine > 0) & (actual < 255)] - 1) - 0.2).max() < 1e-5


@pytest.mark.core
def test_uint8_and_float_images_give_same_result():
    rng = np.random.default_rng(1)
    arguments = rng.integers(SKIP, 16, (40, 2), "int32"), rng.integers(0, 10, (40, 2)).astype("f4")
    np.testing.assert_array_equal(
        compile_runner(True)(build_skewed_noise(), *arguments),
        run_operations(build_skewed_noise(), *arguments),
    )


def test_operations_run_in_order():
    images = build_skewed_noise()
    actual = run_operations(images, [OPERATIONS.index("equalize"), OPERATIONS.index("solarize")])
    for image, result, level in zip(images, actual, LEVELS.tolist(), strict=True):
        first = apply_pillow(image, "equalize", level).astype("uint8")
        np.testing.assert_array_equal(result, apply_pillow(first, "solarize", level))


@given(arrays("uint8", st.tuples(st.integers(1, 40), st.integers(1, 40), st.just(3))))
def test_uncompiled_operations_equal_pillow_on_any_image(image):
    batch = ops.convert_to_tensor(image[None].astype("float32"))
    factor = ops.convert_to_tensor([1.7])
    results = {
        "equalize": color.equalize(batch),
        "color": color.enhance("color", batch, factor),
        "contrast": color.enhance("contrast", batch, factor),
        "sharpness": color.enhance("sharpness", batch, factor),
    }
    for name, result in results.items():
        assert np.abs(
            ops.convert_to_numpy(result)[0] - apply_pillow(image, name, 7)
        ).max() <= TOLERANCE.get(name, 0), name


def test_extra_channels_are_independent_and_have_no_saturation():
    images = build_skewed_noise(5)
    np.testing.assert_array_equal(run_operations(images, [OPERATIONS.index("color")]), images)
    for name in ("equalize", "auto_contrast", "sharpness", "rotate"):
        operation = [OPERATIONS.index(name)]
        np.testing.assert_array_equal(
            run_operations(images, operation)[..., 4:], run_operations(images[..., 4:], operation)
        )
