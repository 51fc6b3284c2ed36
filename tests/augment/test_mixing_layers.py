"""`MixUp` and `CutMix`."""

import keras
import numpy as np
import pytest
from augment.helpers import build_constant_images, build_noise, to_numpy
from keras import ops

from keras_selectaugment.augment import (
    CutMix,
    MixUp,
)
from keras_selectaugment.augment.mixing import to_beta


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1, 8, 1000])
def test_beta_samples_have_expected_mean_and_variance(alpha):
    weights = to_numpy(
        to_beta(ops.convert_to_tensor((np.arange(50000) + 0.5) / 50000, "float32"), alpha)
    )
    assert weights.mean() == pytest.approx(0.5, abs=1e-4)
    assert weights.var() == pytest.approx(
        1 / (4 * (2 * alpha + 1)), rel=0.08 if alpha > 1 else 0.005
    )


@pytest.mark.smoke
def test_mixup_uses_one_weight_per_sample_for_images_and_labels():
    result = to_numpy(
        MixUp(alpha=0.2)(
            {"images": build_constant_images(2000), "labels": np.eye(2000, dtype="float32")}
        )
    )
    assert np.diag(result["labels"]).var() == pytest.approx(0.179, abs=0.008)
    np.testing.assert_allclose(
        result["images"][:, 0, 0, 0], result["labels"] @ np.arange(2000), atol=2e-3
    )


def test_mixup_keep_larger_assigns_larger_weight_to_the_sample():
    result = to_numpy(
        MixUp(keep_larger=True)({"images": build_constant_images(200), "labels": np.eye(200)})
    )
    assert 0.5 <= np.diag(result["labels"]).min() < 0.55


@pytest.mark.core
@pytest.mark.parametrize(
    ("shape", "dtype"), [((24, 40), "float32"), ((256, 256), "float16"), ((7, 5), "bfloat16")]
)
def test_cutmix_label_weights_equal_pasted_pixel_fractions(shape, dtype):
    images = ops.cast(build_constant_images(32, *shape), dtype)
    result = CutMix(dtype=dtype)({"images": images, "labels": np.eye(32)})
    assert keras.backend.standardize_dtype(result["images"].dtype) == dtype
    counts = [
        np.bincount(x.ravel(), minlength=32) for x in to_numpy(ops.cast(result["images"], "int32"))
    ]
    np.testing.assert_allclose(result["labels"], np.divide(counts, np.prod(shape)), atol=2e-7)
    assert len(set(np.diag(result["labels"]))) > 8


@pytest.mark.parametrize("layer_class", [MixUp, CutMix])
def test_single_image_is_not_mixed(layer_class):
    image = build_noise(1, 8, 8, 3)
    result = to_numpy(layer_class(num_classes=3)({"images": image, "labels": [2]}))
    np.testing.assert_array_equal(result["images"], image)
    np.testing.assert_array_equal(result["labels"], [[0, 0, 1]])
    result = to_numpy(layer_class(num_classes=3)({"images": image[0], "labels": 2}))
    np.testing.assert_array_equal(result["labels"], [0, 0, 1])


def test_all_label_encodings_give_same_mixed_labels():
    images, classes = build_noise(6, 4, 4, 3), np.array([0, 1, 1, 0, 1, 0])

    def mix_labels(labels, **options):
        return to_numpy(MixUp(seed=0, **options)({"images": images, "labels": labels})["labels"])

    expected = mix_labels(np.eye(2, dtype="uint8")[classes])
    assert (expected % 1).any()
    for labels in (classes, classes[:, None].astype("uint8"), classes * 1.0, np.eye(2)[classes]):
        np.testing.assert_allclose(mix_labels(labels, num_classes=2), expected, atol=1e-6)
    np.testing.assert_allclose(mix_labels(classes * 1.0), expected[:, 1], atol=1e-6)
    np.testing.assert_allclose(mix_labels(classes[:, None] * 1.0), expected[:, 1:], atol=1e-6)


@pytest.mark.parametrize(
    ("entries", "num_classes", "message"),
    [
        ({"labels": np.array([0, 1, 2])}, None, "num_classes"),
        ({"labels": np.array([0.0, 1.0, 2.0])}, None, "num_classes"),
        ({"labels": np.array([0, 1, 3])}, 3, "num_classes"),
        ({"labels": np.array([0, 1, 0.5])}, 3, "num_classes"),
        ({"labels": np.eye(3)}, 4, "num_classes"),
        ({"labels": np.eye(2)}, None, "2 labels for 3 images"),
        ({"labels": np.array(["a", "b", "c"])}, None, "text"),
        ({"labels": np.zeros((3, 4, 4))}, None, "segmentation_masks"),
        ({"bounding_boxes": np.zeros((3, 1, 4))}, None, "boxes"),
    ],
)
def test_invalid_labels_raise_value_error(entries, num_classes, message):
    with pytest.raises(ValueError, match=message):
        MixUp(num_classes=num_classes)({"images": build_noise(3, 4, 4, 3), **entries})


def test_probability_leaves_other_samples_and_labels_unchanged():
    images = np.random.default_rng(0).integers(0, 256, (1000, 2, 2, 1)).astype("float32")
    result, labels = map(to_numpy, MixUp(probability=0.3)(images, np.eye(1000)))
    kept = np.diag(labels) == 1
    assert kept.mean() == pytest.approx(0.7, abs=0.05)
    np.testing.assert_array_equal(result[kept], images[kept])
