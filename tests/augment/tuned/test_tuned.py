"""`Tuned` as a standalone layer, and its files."""

import json

import keras
import numpy as np
import pytest
from augment.helpers import build_noise, to_numpy

from keras_selectaugment.augment import Tuned

IMAGES, LABELS = build_noise(16, 8, 8, 3), np.arange(16) % 4
ENABLED = {"strength": 1, "rate": 1}
MIRRORED_EXCEPT_CLASS_1 = np.where(LABELS[:, None, None, None] == 1, IMAGES, IMAGES[:, :, ::-1])


def write_edited_file(path, **changes):
    Tuned(settings={"mirror": ENABLED}).save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path


def test_without_labels_only_operations_that_spare_no_class_apply():
    settings = {"mirror": ENABLED | {"spared": [1]}, "upside_down": ENABLED, "mixup": ENABLED}
    np.testing.assert_array_equal(Tuned(settings=settings, num_classes=4)(IMAGES), IMAGES[:, ::-1])


@pytest.mark.parametrize("offset", [0, 1500])
def test_spared_class_is_excluded_and_labels_are_unchanged(offset):
    layer = Tuned(settings={"mirror": ENABLED | {"spared": [offset + 1]}})
    images, labels = layer(IMAGES, offset + LABELS)
    np.testing.assert_array_equal(images, MIRRORED_EXCEPT_CLASS_1)
    np.testing.assert_array_equal(labels, offset + LABELS, strict=True)


def test_multi_label_sample_is_excluded_if_any_class_is_spared():
    labels = np.stack([np.ones(16), LABELS == 1], axis=1)
    images, _ = Tuned(settings={"mirror": ENABLED | {"spared": [1]}})(IMAGES, labels)
    np.testing.assert_array_equal(images, MIRRORED_EXCEPT_CLASS_1)


def test_labels_are_mixed_with_same_weights_as_pixels():
    constant_images = np.broadcast_to(60.0 * LABELS[:, None, None, None], IMAGES.shape)
    settings = {"mixup": ENABLED, "cutmix": {"strength": 1, "rate": 0.5}}
    images, labels = to_numpy(Tuned(settings=settings, num_classes=4)(constant_images, LABELS))
    assert labels.max(axis=1).min() < 0.9
    expected = labels @ [0, 60, 120, 180]
    np.testing.assert_allclose(np.mean(images, (1, 2, 3)), expected, atol=0.01)


def test_extra_layer_is_applied_and_saved(tmp_path):
    negative = keras.layers.RandomInvert(factor=(1.0, 1.0), name="negative")
    Tuned(extra=[negative], settings={"negative": ENABLED}).save(tmp_path / "tuned.json")
    layer = Tuned.load(tmp_path / "tuned.json")
    np.testing.assert_array_equal(layer(IMAGES.astype("uint8")), 255 - IMAGES)


def test_invalid_operation_names_raise_value_error():
    with pytest.raises(ValueError, match=r"never.*mirror.*'flip'"):
        Tuned(never=["flip"])
    with pytest.raises(ValueError, match="both `never` and `always`"):
        Tuned(never="mirror", always="mirror")


def test_names_added_to_always_and_never_in_a_file_apply(tmp_path):
    settings = {"mirror": ENABLED, "rotate": {"strength": 0.2, "rate": 0.3, "spared": [1]}}
    edits = {"settings": settings, "always": ["upside_down", "rotate"], "never": ["mirror"]}
    assert Tuned.load(write_edited_file(tmp_path / "tuned.json", **edits)).settings == {
        "rotate": {"strength": 1, "rate": 0.3, "spared": []},
        "upside_down": {"strength": 1, "rate": 0.5, "spared": []},
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"allways": ["mirror"]}, "'allways'.*Expected 'always'"),
        ({"always": 3}, "`always` must be a list"),
        ({"settings": None}, "`settings` must be a mapping"),
        ({"settings": {"rotat": ENABLED}}, "'rotat'.*Expected 'rotate'"),
        ({"settings": {"rotate": {"strength": 2, "rate": 1}}}, "settings.rotate.strength"),
        ({"settings": {"rotate": {"strength": 1}}}, "'rate' is missing from `settings.rotate`"),
        ({"settings": {"rotate": ENABLED | {"spare": [1]}}}, "'spare'.*Expected 'spared'"),
        ({"settings": {"rotate": ENABLED | {"spared": 1}}}, "settings.rotate.spared"),
        ({"settings": {"rotate": ENABLED | {"spared": ["cat"]}}}, "spared.*integer.*'cat'"),
        ({"settings": {"rotate": json.loads("[" * 300 + "]" * 300)}}, "settings.rotate"),
        ({"extra": [keras.saving.serialize_keras_object(keras.ops.relu)]}, "list of layers"),
    ],
)
def test_invalid_edit_gives_short_error_that_names_the_key(tmp_path, changes, message):
    path = write_edited_file(tmp_path / "tuned.json", **changes)
    with pytest.raises(ValueError, match=f"tuned.json.*{message}") as error:
        Tuned.load(path)
    assert len(str(error.value)) < len(str(path)) + 300


def test_file_with_code_is_rejected(tmp_path):
    code = keras.saving.serialize_keras_object(keras.layers.Lambda(lambda x: x))
    with pytest.raises(ValueError, match=r"(?s)tuned.json.*[Ll]ambda"):
        Tuned.load(write_edited_file(tmp_path / "tuned.json", extra=[code]))
