"""Keypoints and boxes stay on their pixels, in images that are not square."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from augment.helpers import SEED, build_noise, build_pool, to_numpy
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

from keras_selectaugment import augment
from keras_selectaugment.augment.base import labels_kept
from keras_selectaugment.augment.functional.coordinates import build_coordinates
from keras_selectaugment.augment.policies.tables import WARPS
from keras_selectaugment.augment.targets import Crop, Targets, Warp, move_targets

HEIGHT, WIDTH = 40, 64
REFERENCE = json.loads(Path(__file__).with_name("torchvision_boxes.json").read_text())
POLICY = [[(first, 1, 4), (second, 0.5, 3)] for first in WARPS for second in WARPS]
SETTINGS = {name: {"strength": 0.2, "rate": 0.5} for name in WARPS}
UNWARPED = "zoom", "shift", "mirror", "upside_down", "cutmix"
SETTINGS |= {name: {"strength": 1, "rate": 0.5} for name in UNWARPED}
LAYERS = {
    "FlipCrop": lambda: augment.FlipCrop(12, seed=0),
    "RandomResizedCrop": lambda: augment.RandomResizedCrop((48, 56), (0.4, 1), flip=True, seed=0),
    "AutoAugment": lambda: augment.AutoAugment(POLICY, interpolation="bilinear", fill=0, seed=0),
    "RandomChoice": lambda: augment.RandomChoice(
        [augment.FlipCrop(), augment.Cutout(1, 0)], seed=0
    ),
    "Tuned": lambda: augment.Tuned(settings=SETTINGS, value_range=(-128, 127), seed=0),  # fills 0
}


def build_spots(count=32):
    """Return black images with one Gaussian spot each, and its center as `(count, 1, 2)`."""
    centers = np.random.default_rng(0).uniform(6, (WIDTH - 6, HEIGHT - 6), (count, 2))
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    distances = np.hypot(x - centers[:, :1, None], y - centers[:, 1:, None])
    images = 120 * np.exp(-(distances**2) / 4)
    return images[..., None].astype("float32"), centers[:, None].astype("float32")


def assert_on_spots(images, keypoints, tolerance):
    """A visible point is at its spot's centroid, and a hidden point's spot has left."""
    weights, points = images[..., 0], keypoints[:, 0]
    y, x = np.mgrid[: weights.shape[1], : weights.shape[2]] + 0.5
    totals = np.maximum(weights.sum((1, 2)), 1e-9)[:, None]
    centroids = np.stack([(weights * v).sum((1, 2)) for v in (x, y)], axis=1) / totals
    is_interior = ((points > 5) & (points < np.array(weights.shape[:0:-1]) - 5)).all(axis=1)
    assert is_interior.sum() >= 8
    errors = np.abs(centroids - points)[is_interior]
    assert errors.max() < tolerance and np.median(errors) < 0.1
    assert (weights[np.isnan(points[:, 0]), 2:-2, 2:-2] < 60).all()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            n, marks=[pytest.mark.smoke] * (n == "FlipCrop") + [pytest.mark.core] * (n == "Tuned")
        )
        for n in LAYERS
    ],
)
def test_keypoints_and_boxes_stay_on_their_pixels(name):
    images, points = build_spots()
    boxes = {"boxes": np.concatenate([points - 1, points + 1], -1), "labels": np.ones((32, 1), int)}
    data = {"images": images, "keypoints": points, "bounding_boxes": boxes}
    result = to_numpy(LAYERS[name]()(data))
    assert np.nanmax(np.abs(result["keypoints"] - points)) > 3
    # Tuned reads the nearest pixel.
    tolerance = 0.51 if name == "Tuned" else 0.1
    assert_on_spots(result["images"], result["keypoints"], tolerance)
    moved = result["bounding_boxes"]["boxes"]
    centers = np.where(np.isnan(result["keypoints"]), np.nan, (moved[..., :2] + moved[..., 2:]) / 2)
    assert_on_spots(result["images"], centers, tolerance)


def test_color_layers_of_keras_keep_keypoints_and_geometric_ones_raise():
    images, points = map(ops.convert_to_tensor, build_spots())
    targets = Targets(None, build_coordinates(images, points, None))
    arguments = ops.convert_to_tensor(SEED), ops.ones(32, "bool"), ops.zeros(32, "int32"), targets
    result = build_pool(layers.RandomContrast(0.5), images).apply(images, *arguments)
    np.testing.assert_array_equal(*to_numpy([result.coordinates.keypoints, points]))
    with pytest.raises(ValueError, match=r"RandomFlip.* cannot transform boxes or keypoints"):
        build_pool(layers.RandomFlip(), images).apply(images, *arguments)


def build_box_batch(boxes, labels=None, count=8):
    labels = np.arange(len(boxes)) if labels is None else labels
    entries = {"boxes": np.float32([boxes] * count), "labels": np.array([labels] * count)}
    return {"images": build_noise(count, HEIGHT, WIDTH, 1), "bounding_boxes": entries}


@pytest.mark.parametrize("operation", ["rotate", "shear_x", "shear_y", "translate_x"])
def test_warped_boxes_match_torchvision(operation):
    layer = augment.AutoAugment([[(operation, 1, 9), (operation, 0, 0)]], seed=0)
    result = to_numpy(layer(build_box_batch(REFERENCE["boxes"])))["bounding_boxes"]
    expected = np.array(REFERENCE[operation])
    has_area = (expected[..., 2:] > expected[..., :2]).all(axis=-1)
    errors = np.abs(result["boxes"][:, None] - expected * has_area[..., None]).max(axis=(2, 3))
    assert errors.min(axis=1).max() < 2e-3 and set(errors.argmin(axis=1)) == {0, 1}
    expected_labels = np.where(has_area, np.arange(4), -1)[errors.argmin(axis=1)]
    np.testing.assert_array_equal(result["labels"], expected_labels)


def test_cropped_and_flipped_boxes_match_torchvision():
    boxes = build_coordinates(
        ops.zeros((2, HEIGHT, WIDTH, 1)), None, np.float32([REFERENCE["boxes"]] * 2)
    )
    crop = Crop(ops.convert_to_tensor([[6, 12, 34, 52], [6, 52, 34, 12]], "float32"))
    moved = move_targets(Targets(None, boxes), (crop,), ops.zeros((2, 21, 50, 1))).coordinates
    np.testing.assert_allclose(to_numpy(moved.boxes), REFERENCE["crop"], atol=2e-3)


@given(st.integers(1, WIDTH))
def test_point_that_leaves_and_returns_is_hidden(distance):
    images, points = ops.zeros((1, HEIGHT, WIDTH, 1)), np.float32([[[20.5, 5], [np.nan, np.nan]]])
    warps = [Warp(ops.array([[1, 0, x, 0, 1, 0]], "float32")) for x in (distance, -distance)]
    moved = move_targets(Targets(None, build_coordinates(images, points, None)), warps, images)
    expected = points if distance <= 20 else np.nan * points
    np.testing.assert_array_equal(to_numpy(moved.coordinates.keypoints), expected)


def test_flip_swaps_pairs_and_keeps_the_format_and_the_padding():
    data = build_box_batch([[0.25, 0.5, 0.125, 0.25], [-1] * 4, [0.2] * 4], [3, -1, -1])
    data["keypoints"] = np.float32([[[1, 2], [10, 4], [20, 6]]] * 8)
    layer = augment.FlipCrop(0, bounding_box_format="rel_center_xywh", flip_pairs=[(1, 2)], seed=0)
    result = to_numpy(type(layer).from_config(layer.get_config())(data))
    is_flipped = (result["images"] != data["images"]).any(axis=(1, 2, 3))
    assert 0 < is_flipped.sum() < 8
    expected = np.where(is_flipped[:, None, None], [[63, 2], [44, 6], [54, 4]], data["keypoints"])
    np.testing.assert_array_equal(result["keypoints"], expected)
    data["bounding_boxes"]["boxes"][is_flipped, 0, 0] = 0.75
    for key, values in data["bounding_boxes"].items():
        np.testing.assert_allclose(result["bounding_boxes"][key], values, atol=1e-6)


def test_masks_are_filled_beside_boxes():
    data = build_box_batch([[1, 1, 9, 9]]) | {
        "segmentation_masks": np.ones((8, HEIGHT, WIDTH), bool)
    }
    result = to_numpy(augment.FlipCrop(9, fill=-1)(data))
    np.testing.assert_array_equal(result["segmentation_masks"], result["images"][..., 0] >= 0)
    assert not result["segmentation_masks"].all()


def test_center_crop_at_inference_moves_keypoints():
    images, points = build_spots()
    layer = augment.RandomResizedCrop((30, 44))
    result = to_numpy(layer({"images": images, "keypoints": points}, training=False))
    assert_on_spots(result["images"], result["keypoints"], 0.1)


@pytest.mark.core
def test_single_images_in_tf_data():
    tf = pytest.importorskip("tensorflow")
    images, points = build_spots()
    boxes = {"boxes": np.zeros((32, 3, 4)), "labels": np.full((32, 3), -1)}
    data = {"images": images, "keypoints": points, "bounding_boxes": boxes}
    dataset = tf.data.Dataset.from_tensor_slices(data).map(augment.FlipCrop(seed=0)).batch(32)
    assert dataset.element_spec["bounding_boxes"]["labels"] == tf.TensorSpec((None, 3), "int32")
    result = next(dataset.as_numpy_iterator())
    assert_on_spots(result["images"], result["keypoints"], 0.1)
    ragged = {"boxes": tf.ragged.constant([[[0.0] * 4], []], ragged_rank=1), "labels": [[0], []]}
    with pytest.raises(ValueError, match="must not be ragged"):
        augment.FlipCrop()({"images": images[:2], "bounding_boxes": ragged})


def test_symbolic_coordinates_keep_their_shapes():
    inputs = {"images": keras.Input((16, 16, 3)), "keypoints": keras.Input((5, 2))}
    assert augment.RandomResizedCrop(8)(inputs)["keypoints"].shape == (None, 5, 2)


def test_tuned_file_keeps_flip_pairs(tmp_path):
    augment.Tuned(flip_pairs=[(0, 2)]).save(tmp_path / "tuned.json")
    assert augment.Tuned.load(tmp_path / "tuned.json").flip_pairs == ((0, 2),)


class FlipWithMasks(augment.Augmentation):
    def transform(self, images, seed, selected, value_range, masks=None):
        return labels_kept(ops.flip(images, 2), None if masks is None else ops.flip(masks, 2))


POINTS = {"keypoints": np.ones((2, 3, 2))}


@pytest.mark.parametrize(
    ("build_layer", "entries", "message"),
    [
        (augment.CutMix, POINTS, "CutMix cannot transform boxes or keypoints"),
        (augment.MixUp, POINTS, "MixUp layer .* cannot transform boxes or keypoints"),
        (FlipWithMasks, POINTS, "FlipWithMasks layer .*Augmented.geometry"),
        (lambda: augment.FlipCrop(flip_pairs=[(0, 3)]), POINTS, "number of keypoints, 3"),
        (lambda: augment.FlipCrop(flip_pairs=(1, 2)), POINTS, "`flip_pairs` must be pairs"),
        (augment.FlipCrop, {"keypoints": np.ones((2, 6))}, r"must have shape \(2, None, 2\)"),
        (augment.FlipCrop, {"bounding_boxes": np.ones((2, 1, 4))}, 'keys "boxes" and "labels"'),
    ],
)
def test_invalid_coordinates_raise_value_error(build_layer, entries, message):
    with pytest.raises(ValueError, match=message):
        build_layer()({"images": build_noise(2, 8, 8, 3), **entries})
