"""The operations of `Tuned` at given magnitudes."""

import functools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_selectaugment.augment.functional import color
from keras_selectaugment.augment.tuned.operations import apply_magnitudes
from keras_selectaugment.augment.tuned.sampling import NAMES, TUNABLE
from keras_selectaugment.backend import kernels

BATCH_SIZE, HEIGHT, WIDTH = 64, 24, 40
IMAGES = np.random.default_rng(0).uniform(40, 200, (BATCH_SIZE, HEIGHT, WIDTH, 3)).astype("f4")
SQUARE_IMAGES = IMAGES[:, :8, :8]


@functools.cache
def compile_runner(is_on_cpu):
    def run(images, magnitudes, seed):
        with mock.patch.object(kernels, "is_on_cpu", lambda: is_on_cpu):
            return apply_magnitudes(images, magnitudes, seed, (0, 255))[0]

    return kernels.jit(run)


def run_magnitudes(images, magnitudes, seed=1, is_on_cpu=True):
    arguments = map(ops.convert_to_tensor, (images, np.float32(magnitudes), np.int32([seed, 2])))
    return ops.convert_to_numpy(compile_runner(is_on_cpu)(*arguments))


def run_operations(images, seed=1, **magnitudes):
    values = [magnitudes.get(name, 0) for name in NAMES]
    return run_magnitudes(images, np.tile(values, (BATCH_SIZE, 1)), seed)


def build_coordinate_images():
    """Return images whose first two channels hold each pixel's row and column."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    return np.tile(np.stack([y, x, 0 * x], axis=-1), (BATCH_SIZE, 1, 1, 1)).astype("float32")


def test_zero_magnitudes_are_identity():
    np.testing.assert_array_equal(run_operations(IMAGES), IMAGES)


@pytest.mark.parametrize("name", TUNABLE)
def test_half_magnitude_changes_every_sample(name):
    assert (np.abs(run_operations(IMAGES, **{name: 0.5}) - IMAGES).max((1, 2, 3)) > 5).all()


def test_magnitude_is_fraction_of_wide_range_with_random_sign():
    factors = run_operations(IMAGES, brightness=0.2) / IMAGES
    np.testing.assert_allclose(np.abs(factors - 1), 0.2 * 0.99, atol=1e-5)
    assert 20 < (factors[:, 0, 0, 0] > 1).sum() < 44
    translated = run_operations(build_coordinate_images(), translate_x=16 / WIDTH)
    assert set(translated[:, 0, 20, 1]) == {12, 28}
    np.testing.assert_array_equal(run_operations(IMAGES, posterize=1), np.round(IMAGES) // 64 * 64)
    expected = np.where(IMAGES < 127.5, IMAGES, 255 - IMAGES)
    np.testing.assert_array_equal(run_operations(IMAGES, solarize=0.5), expected)


@pytest.mark.parametrize("name", ["auto_contrast", "equalize"])
def test_operations_without_level_are_blended_in(name):
    expected = 0.75 * IMAGES + 0.25 * run_operations(IMAGES, **{name: 1})
    np.testing.assert_allclose(run_operations(IMAGES, **{name: 0.25}), expected, atol=1e-3)


def test_estimated_histogram_is_close_to_exact_one():
    images = ops.convert_to_tensor(
        np.random.default_rng(0).beta(2, 5, (1, 224, 224, 3)) * 255, "float32"
    )
    exact, estimated = (
        ops.convert_to_numpy(color.equalize(images, flag)) for flag in (True, False)
    )
    assert 0 < np.abs(exact - estimated).mean() < 2


@pytest.mark.parametrize("magnitude", [0.3, 1])
def test_erase_covers_up_to_a_third_of_the_area(magnitude):
    covered = (run_operations(0 * IMAGES, erase=magnitude) == 128).mean((1, 2, 3))
    np.testing.assert_allclose(covered, magnitude / 3, rtol=0.13)
    assert covered.mean() == pytest.approx(magnitude / 3, rel=0.02)


def test_shears_fix_the_center():
    sheared = run_operations(build_coordinate_images(), shear_x=0.5)[:, :, 20, 1] - 20
    np.testing.assert_array_equal(sheared, -sheared[:, ::-1])
    assert set(sheared[:, 0]) == {-6, 6}
    sheared = run_operations(build_coordinate_images(), shear_y=0.5)[:, 12, :, 0] - 12
    np.testing.assert_array_equal(sheared, -sheared[:, ::-1])


def test_warps_fill_with_gray_and_compose_with_flips():
    result = run_operations(IMAGES, translate_x=20 / WIDTH, mirror=1)
    padded = np.pad(IMAGES[:, :, ::-1], ((0, 0), (0, 0), (10, 10), (0, 0)), constant_values=128)
    is_left, is_right = (
        (result == x).all((1, 2, 3)) for x in (padded[:, :, 20:], padded[:, :, :40])
    )
    assert (is_left ^ is_right).all() and is_left.any() and is_right.any()


def test_only_three_largest_magnitudes_are_applied():
    largest = {"brightness": 0.5, "rotate": 0.4, "erase": 0.3}
    expected = run_operations(IMAGES, **largest)
    np.testing.assert_array_equal(run_operations(IMAGES, solarize=0.29, **largest), expected)


def test_symmetries_are_exact():
    images = SQUARE_IMAGES
    np.testing.assert_array_equal(run_operations(images, mirror=1), images[:, :, ::-1])
    np.testing.assert_array_equal(run_operations(images, upside_down=1), images[:, ::-1])
    np.testing.assert_array_equal(run_operations(images, transpose=1), images.swapaxes(1, 2))
    rotated = run_operations(images, rotate=90 / 135)
    matches = [(rotated == np.rot90(images, k, (1, 2))).all((1, 2, 3)) for k in (1, -1)]
    assert np.logical_xor(*matches).all()


@given(st.integers(0, 1000))
def test_shift_moves_by_up_to_an_eighth_and_reflects_the_border(seed):
    padded = np.pad(SQUARE_IMAGES, ((0, 0), (1, 1), (1, 1), (0, 0)), "symmetric")
    crops = np.stack([padded[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)])
    matches = (crops == run_operations(SQUARE_IMAGES, seed, shift=1)).all(axis=(2, 3, 4))
    assert (matches.sum(axis=0) == 1).all() and matches.any(axis=1).sum() > 3


def test_full_zoom_shows_a_quarter_of_the_image():
    zoomed = run_operations(SQUARE_IMAGES, zoom=1)
    pixel_counts = [len(np.unique(image.reshape(-1, 3), axis=0)) for image in zoomed]
    assert min(pixel_counts) >= 16 and max(pixel_counts) <= 25


@pytest.mark.core
def test_accelerator_path_equals_cpu_path():
    rng = np.random.default_rng(1)
    for _ in range(5):
        magnitudes = rng.random((BATCH_SIZE, len(NAMES))) * (rng.random((BATCH_SIZE, 21)) < 0.25)
        magnitudes[:3] = 0
        looped, masked = (run_magnitudes(IMAGES, magnitudes, 1, flag) for flag in (True, False))
        # A value at the boundary of a level or at a threshold may be rounded either way.
        assert (np.abs(looped - masked) > 1e-2).mean() < 2e-3
        np.testing.assert_array_equal(looped[:3], IMAGES[:3])
        np.testing.assert_array_equal(masked[:3], IMAGES[:3])


@pytest.mark.parametrize("is_on_cpu", [True, False])
def test_uint8_images_differ_from_float_images_only_by_rounding(is_on_cpu):
    images = IMAGES.astype("uint8")
    magnitudes = 0.6 * np.eye(len(NAMES))[np.arange(BATCH_SIZE) % len(NAMES)]
    expected = run_magnitudes(images.astype("float32"), magnitudes)
    actual = run_magnitudes(images, magnitudes, is_on_cpu=is_on_cpu)
    assert np.abs(actual - expected).max() < 1.5 and not (actual % 1).any()


@pytest.mark.parametrize(
    ("enabled", "is_on_cpu"),
    [(("shift", "mirror"), True), (("rotate", "erase"), False), (("solarize",), True)],
)
def test_disabled_operations_are_not_traced_and_change_no_result(enabled, is_on_cpu):
    magnitudes = np.tile(np.float32([0.7 * (name in enabled) for name in NAMES]), (BATCH_SIZE, 1))
    expected = run_magnitudes(IMAGES, magnitudes, is_on_cpu=is_on_cpu)

    def run(*arguments):
        return apply_magnitudes(*arguments, (0, 255), enabled=enabled).images

    with (
        mock.patch.object(kernels, "is_on_cpu", lambda: is_on_cpu),
        mock.patch.object(color, "equalize") as equalize,
    ):
        arguments = map(ops.convert_to_tensor, (IMAGES, magnitudes, np.int32([1, 2])))
        actual = ops.convert_to_numpy(kernels.jit(run)(*arguments))
    equalize.assert_not_called()
    np.testing.assert_array_equal(actual, expected)
    assert (actual != IMAGES).any()
