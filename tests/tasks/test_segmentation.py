"""Masks move with their images, in every encoding, and are scored by class."""

import keras
import numpy as np
import pytest
import toy
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, losses, ops

import keras_selectaugment as ksa
from keras_selectaugment.augment.base import labels_kept
from keras_selectaugment.tasks.segmentation import Segmentation

# Each pixel's color is the one-hot encoding of its class.
MASKS = np.random.default_rng(0).integers(0, 3, (8, 8, 8))
ONE_HOT = np.eye(3, dtype="float32")[MASKS]
X = 255 * ONE_HOT


def build_color_reader(channels=3):
    """Its logits are 10 for the pixel's color and -10 for the others."""
    kernel = keras.initializers.Constant(np.eye(3)[None, None, :, :channels])
    head = layers.Conv2D(channels, 1, kernel_initializer=kernel, name="mask")
    return keras.Sequential([keras.Input(toy.SHAPE), layers.Rescaling(20 / 255, -10), head])


ENCODINGS = {
    "sparse": (MASKS.astype("uint8"), 3, losses.SparseCategoricalCrossentropy(True)),
    "column": (MASKS[..., None], 3, losses.SparseCategoricalCrossentropy(True)),
    "one-hot": (ONE_HOT, 3, losses.CategoricalCrossentropy(True)),
    "binary": (ONE_HOT[..., 0], 1, losses.BinaryCrossentropy(True)),
    "dice": (ONE_HOT[..., :1], 1, lambda y, logits: losses.dice(y, ops.sigmoid(logits))),
}


@pytest.mark.parametrize(
    "encoding", [pytest.param(n, marks=[pytest.mark.smoke] * (n == "sparse")) for n in ENCODINGS]
)
def test_perfect_network_keeps_zero_loss_under_crops_flips_and_cutmix(encoding):
    y, channels, loss = ENCODINGS[encoding]
    network = build_color_reader(channels)
    model = toy.build_wrapper(network, "cutmix", base_augmentation="flipcrop", loss=loss)
    batch = model.select(X, y)
    assert batch.labels.shape == y.shape and (batch.labels != y).mean() > 0.2
    logs = toy.fit_model(model, X, y, validation_data=(X, y), shuffle=True)
    assert logs["loss"][0] < 1e-3 and logs["val_loss"][0] < 1e-3


def test_pixel_weights_and_the_ignored_class_move_with_the_mask():
    y = np.choose(MASKS, [0, 2, 255])  # class 1 has a wrong label, and class 2 is ignored
    loss = losses.SparseCategoricalCrossentropy(True, ignore_class=255)
    model = toy.build_wrapper(
        build_color_reader(), "flipcrop", loss=loss, optimizer=keras.optimizers.SGD(0.0)
    )
    assert toy.fit_model(model, X, y, sample_weight=1 - ONE_HOT[..., 1])["loss"][0] < 1e-3
    assert toy.fit_model(model, X, y, sample_weight=ONE_HOT[..., 1])["loss"][0] > 5


def test_mask_head_moves_and_class_head_stays():
    image = keras.Input(toy.SHAPE)
    outputs = {"mask": build_color_reader()(image), "label": toy.build_linear()(image)}
    model = toy.build_wrapper(keras.Model(image, outputs), "flipcrop", "paper")
    y = {"mask": MASKS, "label": np.arange(8) % 3}
    assert toy.fit_model(model, X, y)["mask_loss"][0] < 1e-3
    with pytest.raises(ValueError, match="segmentation head and another"):
        toy.build_wrapper(keras.Model(image, outputs), "cutmix").select(X, y)


@settings(max_examples=5)
@given(st.integers(1, 30))
def test_small_class_scores_as_much_as_a_large_one(pixel_count):
    task = Segmentation(output_count=1, is_sparse=False, is_independent=True, from_logits=False)
    y = ops.convert_to_tensor(np.float32(np.arange(64) < pixel_count).reshape(1, 8, 8))
    targets = task.build_targets(y, labels_kept(X[:1]))
    perfect, constant, empty = (
        task.compute_class_scores(targets, outputs) for outputs in (y, 0 * y + ops.mean(y), 0 * y)
    )
    np.testing.assert_allclose([perfect.value, perfect.weight, perfect.is_correct], 1, atol=1e-5)
    np.testing.assert_allclose(constant.value, constant.chance, rtol=1e-4)
    assert float(empty.value[0, 1]) < 1e-6


def test_default_selector_leaves_out_the_flip_that_the_scene_forbids():
    """The upper half is class 0 and the lower half class 1, whatever the noise in the pixels."""

    def generate_scenes(count, seed):
        x, _ = toy.generate_data(count, seed=seed)
        return x, np.broadcast_to(np.arange(8)[:, None] // 4, (count, 8, 8))

    dense = [layers.Rescaling(1 / 128, -1), layers.Flatten(), layers.Dense(128)]
    network = keras.Sequential([keras.Input(toy.SHAPE), *dense, layers.Reshape((8, 8, 2))])
    model = toy.build_wrapper(network, "auto", "adaptive", optimizer=keras.optimizers.Adam(0.03))
    toy.fit_model(model, *generate_scenes(320, 0), 32, 15, validation_data=generate_scenes(96, 1))
    operations = model.report().operations
    assert operations["upside_down"].harm > 0.5 and not operations["upside_down"].in_use
    assert operations["mirror"].in_use


def test_figure_shows_the_moved_masks_over_the_images():
    model = toy.build_wrapper(
        build_color_reader(), ksa.augment.Tuned(always=["mirror"]), "adaptive"
    )
    toy.fit_model(model, X, MASKS)
    layers_by_title = {axes.get_title(): axes.images for axes in model.report().plot().axes}
    for title, expected in (("as given", MASKS), ("Horizontal flip", MASKS[:, :, ::-1])):
        pixels, overlay = (layer.get_array() for layer in layers_by_title[title])
        np.testing.assert_array_equal(pixels.argmax(axis=-1), np.hstack(expected[:4]))
        np.testing.assert_array_equal(overlay[..., 3] > 0, np.hstack(expected[:4]) > 0)


REFUSED = {
    "boxes": (np.ones((8, 5, 4)), r"loss fails .* target of shape \(5, 4\)"),
    "keypoints": ({"keypoints": np.ones((8, 17, 2))}, "Apply the layers of `ksa.augment`"),
    "smaller masks": (MASKS[:, :7, :7], r"images' size \(8, 8\)"),
    "0 and 255": (255 * (MASKS > 0), "label 255 is out of range"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_unsupported_targets_are_refused(case):
    y, message = REFUSED[case]
    with pytest.raises(ValueError, match=message):
        toy.fit_model(toy.build_wrapper(build_color_reader(), "flipcrop"), X, y)


def test_crops_in_inference_are_refused():
    crop = keras.Sequential([layers.CenterCrop(6, 6), layers.Resizing(8, 8)])
    with pytest.raises(ValueError, match="crops or resizes images in inference"):
        toy.fit_model(
            toy.build_wrapper(build_color_reader(), "flipcrop", base_augmentation=crop), X, MASKS
        )
