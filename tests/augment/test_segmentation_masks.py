"""Segmentation masks stay aligned with their images."""

import functools
from unittest import mock

import keras
import numpy as np
import pytest
from augment.helpers import build_noise, build_pool, run_pool, to_numpy
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

from keras_selectaugment.augment import (
    OPERATIONS,
    Augmentation,
    AutoAugment,
    CutMix,
    Cutout,
    FlipCrop,
    MixUp,
    RandomChoice,
    RandomErasing,
    RandomResizedCrop,
    Tuned,
)
from keras_selectaugment.augment.adapters.chains import PixelSpec, build_chain
from keras_selectaugment.augment.base import labels_kept
from keras_selectaugment.augment.policies.layers import apply_operations
from keras_selectaugment.augment.policies.tables import WARPS
from keras_selectaugment.augment.targets import Targets, move_targets
from keras_selectaugment.augment.tuned.sampling import FLIPS
from keras_selectaugment.backend import kernels

MASKS = "segmentation_masks"
ENABLED = {"strength": 1, "rate": 0.6}
GEOMETRIC_SETTINGS = dict.fromkeys((*WARPS, *FLIPS, "zoom", "shift", "cutmix"), ENABLED)
GEOMETRIC_POLICY = [[(first, 1, 9), (second, 0.5, 4)] for first in WARPS for second in WARPS]
GEOMETRIC_LAYERS = {
    "FlipCrop": lambda: FlipCrop(20),
    "RandomResizedCrop": lambda: RandomResizedCrop((9, 21), interpolation="nearest", flip=True),
    "CutMix": CutMix,
    "AutoAugment": lambda: AutoAugment(GEOMETRIC_POLICY, "wide"),
    "RandomChoice": lambda: RandomChoice([FlipCrop(), CutMix()], probability=0.5),
    "Tuned": lambda: Tuned(settings=GEOMETRIC_SETTINGS | {"mixup": ENABLED}),
}


def build_self_describing_batch(seed=0, shape=(8, 16, 16)):
    """Return images in which each channel is twice the mask. The mid-gray fill matches no class."""
    masks = np.random.default_rng(seed).integers(1, 60, (*shape, 1), "int32")
    return 2 * masks.repeat(3, axis=-1).astype("float32"), masks


def build_coordinate_batch(batch_size=8, height=16, width=24):
    """Return images and masks that both hold each pixel's row and column."""
    y, x = np.mgrid[:height, :width]
    images = np.tile(np.stack([y, x, y], axis=-1), (batch_size, 1, 1, 1))
    return images.astype("float32"), images[..., :2].astype("int32")


@functools.cache
def compile_layer(name, is_on_cpu):
    layer = GEOMETRIC_LAYERS[name]()

    def augment(images, masks, seed):
        with mock.patch.object(kernels, "is_on_cpu", lambda: is_on_cpu):
            return layer.augment_batch(images, seed, ops.ones(8, "bool"), (0.0, 255.0), masks)

    return kernels.jit(augment)


@pytest.mark.parametrize("is_on_cpu", [True, False])
@pytest.mark.parametrize("name", GEOMETRIC_LAYERS)
@given(seed=st.integers(0, 2**31 - 1))
def test_image_that_encodes_its_mask_still_matches_it(name, is_on_cpu, seed):
    images, masks = build_self_describing_batch(seed)
    arguments = map(ops.convert_to_tensor, (images, masks, np.int32([seed, 0])))
    result = to_numpy(compile_layer(name, is_on_cpu)(*arguments))
    np.testing.assert_array_equal(result.images, 2 * result.masks.repeat(3, axis=-1))
    assert result.masks.dtype == masks.dtype and np.isin(result.masks, masks).all()


@pytest.mark.parametrize("name", GEOMETRIC_LAYERS)
def test_geometric_layers_move_the_masks(name):
    images, masks = build_self_describing_batch()
    result = compile_layer(name, True)(
        *map(ops.convert_to_tensor, (images, masks, np.int32([1, 2])))
    )
    assert not np.array_equal(to_numpy(result.masks), masks)


def test_only_warps_among_the_policy_operations_change_masks():
    images, masks = build_self_describing_batch(shape=(len(OPERATIONS), 16, 16))
    operations = ops.arange(len(OPERATIONS), dtype="int32")[:, None]

    def augment(images, masks):
        levels, seed = ops.full_like(operations, 9), ops.array([1, 2], "int32")
        result = apply_operations(images, operations, levels, seed, (0.0, 255.0))
        return move_targets(Targets(masks), result.geometry, result.images).masks

    is_changed = (to_numpy(kernels.jit(augment)(images, masks)) != masks).any((1, 2, 3))
    np.testing.assert_array_equal(is_changed, np.isin(OPERATIONS, WARPS))


@pytest.mark.parametrize(
    "build_layer",
    [
        Cutout,
        RandomErasing,
        lambda: Tuned(settings=dict.fromkeys(("erase", "brightness", "equalize"), ENABLED)),
    ],
)
def test_erasing_and_color_operations_keep_the_masks(build_layer):
    images, masks = build_self_describing_batch()
    result = to_numpy(build_layer()({"images": images, MASKS: masks}))
    assert (result["images"] != images).any()
    np.testing.assert_array_equal(result[MASKS], masks)


@pytest.mark.parametrize(
    "build_layer",
    [
        lambda: AutoAugment([[("rotate", 1, 9), ("invert", 0, 0)]], interpolation="bilinear"),
        lambda: RandomResizedCrop(20, scale=(0.1, 0.4), flip=True),
        lambda: layers.RandomRotation(0.3),
        lambda: layers.RandomZoom(0.4),
        lambda: layers.RandomTranslation(0.3, 0.3, fill_mode="nearest"),
        lambda: layers.RandomShear(0.3, 0.3),
        lambda: layers.RandomCrop(8, 10),
        lambda: layers.Pipeline([layers.Resizing(32, 40), layers.RandomFlip(), FlipCrop()]),
    ],
)
def test_masks_are_nearest_neighbors_of_interpolated_images(build_layer):
    images, masks = build_coordinate_batch()
    result = run_pool(build_pool(build_layer(), images), images, masks, np.arange(8) > 1)
    errors = np.abs(result.images[..., :2] - result.masks)
    # A center crop at inference is antialiased, which shifts the values at its border.
    assert errors[2:].max() <= 0.51 and errors[:2].max() < 0.75
    assert result.masks.dtype == masks.dtype and (result.masks[2:] != result.masks[:1]).any()


def test_chain_resizes_masks_at_inference():
    images, masks = build_coordinate_batch()
    block = layers.Pipeline(
        [layers.Resizing(32, 48), layers.CenterCrop(20, 20), layers.Rescaling(2)]
    )
    chain = build_chain(block, PixelSpec((0.0, 255.0), images.shape[1:], False))
    result = to_numpy(chain.masks_at_inference(ops.convert_to_tensor(masks)))
    np.testing.assert_array_equal(result, masks.repeat(2, 1).repeat(2, 2)[:, 6:26, 14:34])


@pytest.mark.parametrize(
    ("data_format", "convert_images", "convert_masks"),
    [
        ("channels_last", lambda x: x, lambda x: x[..., 0].astype("uint8")),
        ("channels_last", lambda x: x[0], lambda x: x[0, ..., 0] > 30),
        ("channels_last", lambda x: x[..., 0], lambda x: np.eye(60, dtype="float32")[x[..., 0]]),
        ("channels_first", *[lambda x: x.transpose(0, 3, 1, 2)] * 2),
    ],
)
def test_masks_keep_their_layout_and_dtype(data_format, convert_images, convert_masks):
    images, masks = build_self_describing_batch(shape=(4, 18, 20))
    expected = to_numpy(FlipCrop(seed=0)({"images": images, MASKS: masks}))
    data = {"images": convert_images(images), MASKS: convert_masks(masks)}
    result = to_numpy(FlipCrop(seed=0, data_format=data_format)(data))
    np.testing.assert_array_equal(result[MASKS], convert_masks(expected[MASKS]), strict=True)


@pytest.mark.core
def test_masks_in_tf_data_and_at_inference():
    tf = pytest.importorskip("tensorflow")
    images, masks = build_self_describing_batch()
    data = {"images": images, MASKS: masks[..., 0].astype("uint8")}
    crop = RandomResizedCrop(10, interpolation="nearest")
    dataset = tf.data.Dataset.from_tensor_slices(data).batch(8).map(crop).map(CutMix())
    assert dataset.element_spec[MASKS] == tf.TensorSpec((None, 10, 10), "uint8")
    for result in (next(dataset.as_numpy_iterator()), to_numpy(crop(data, training=False))):
        np.testing.assert_array_equal(result["images"][..., 0], 2 * result[MASKS])


class FlipWithoutMasks(Augmentation):
    def transform(self, images, seed, selected, value_range):
        return labels_kept(ops.flip(images, 2))


@pytest.mark.parametrize(
    ("build_layer", "message"),
    [
        (lambda: MixUp(name="blend"), "MixUp layer 'blend'.*CutMix"),
        (FlipWithoutMasks, "FlipWithoutMasks layer.*masks=None"),
        (lambda: lambda x: x[:, ::-1], "function 'function' cannot transform"),
        (layers.MixUp, "MixUp layer .* cannot transform"),
        (lambda: layers.RandomRotation(0.1, fill_mode="constant"), "RandomRotation.*fill_mode"),
        (lambda: layers.RandomFlip(dtype="mixed_float16"), 'RandomFlip.*dtype="float32"'),
    ],
)
def test_layer_that_cannot_transform_masks_is_named(build_layer, message):
    images, masks = build_self_describing_batch()
    with pytest.raises(ValueError, match=message):
        run_pool(build_pool(build_layer(), images), images, masks)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({MASKS: np.zeros((2, 4, 4, 1))}, r"height and width.*\(2, 4, 4, 1\)"),
        ({"labels": np.zeros((2, 8, 8))}, f"Pass masks as.*{MASKS}"),
    ],
)
def test_unsupported_targets_raise_value_error(entries, message):
    with pytest.raises(ValueError, match=message):
        FlipCrop()({"images": build_noise(2, 8, 8, 3), **entries})


def test_symbolic_masks_have_the_output_size():
    inputs = {"images": keras.Input((16, 16, 3)), MASKS: keras.Input((16, 16), dtype="int32")}
    masks = RandomResizedCrop(8)(inputs)[MASKS]
    assert (masks.shape, masks.dtype) == ((None, 8, 8), "int32")
