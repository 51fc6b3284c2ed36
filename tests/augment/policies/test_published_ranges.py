"""The ranges of published, loaded and stored policies."""

import copy
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

from keras_selectaugment.augment import OPERATIONS, AutoAugment, load_policy, save_policy
from keras_selectaugment.augment.policies.tables import RANGES, build_amount_table, read_policy

FIXTURES = Path(__file__).parents[2] / "fixtures/policies"


def test_cifar_ranges_match_reference_implementation():
    v = np.arange(10)
    actual = dict(
        zip(OPERATIONS, build_amount_table(RANGES["cifar"], v / 9).transpose(0, 2, 1), strict=True)
    )
    signed = {"shear_x": 0.03 * v, "shear_y": 0.03 * v, "rotate": 3 * v}
    signed |= {"translate_x": v / 32, "translate_y": v / 32}
    plain = dict.fromkeys(("color", "contrast", "brightness", "sharpness"), 0.1 + 0.18 * v)
    plain |= {"posterize": 4 - v * 4 // 10, "solarize": 256 - v * 256 // 10, "cutout": 2 * v / 32}
    for name, values in (signed | plain).items():
        expected = [-values if name in signed else values, values]
        np.testing.assert_allclose(actual[name], expected, atol=1e-6, err_msg=name)


def test_cifar_policy_rarely_produces_black_or_mostly_filled_images():
    images = np.random.default_rng(0).integers(60, 200, (3000, 32, 32, 1), "uint8")
    result = ops.convert_to_numpy(AutoAugment(fill=0, seed=0)(images))
    assert np.mean((result == 0).mean((1, 2, 3)) > 0.4) < 0.03
    assert result.max((1, 2, 3)).min() > 100


def test_policy_file_stores_its_ranges(tmp_path):
    names = [read_policy(name)[1] for name in ("cifar10", "svhn", "imagenet")]
    assert names == ["cifar", "cifar", "standard"]
    assert AutoAugment(FIXTURES / "policy_v1.json").ranges == "standard"
    save_policy(load_policy("svhn"), tmp_path / "p.json", ranges="cifar")
    assert AutoAugment.from_config(AutoAugment(tmp_path / "p.json").get_config()).ranges == "cifar"
    assert AutoAugment(tmp_path / "p.json", ranges="wide").ranges == "wide"
    assert AutoAugment.from_config(AutoAugment("svhn").get_config()).ranges is None


@pytest.mark.smoke
def test_stored_layers_without_ranges_use_standard_ranges():
    policy, rand, trivial, *_ = keras.saving.load_model(FIXTURES / "layers_v1.keras").layers
    assert policy.ranges == rand.ranges == trivial.ranges == "standard" and rand.level == 2.5
    images = (np.arange(16 * 20 * 24 * 3) ** 2 % 211).reshape(16, 20, 24, 3).astype("uint8")
    result = ops.convert_to_numpy(policy(images)).astype(int).ravel()
    assert int(result @ (np.arange(result.size) % 97)) == 132955408


def test_loaded_policy_gives_same_images_as_its_name():
    images = np.random.default_rng(0).integers(0, 256, (32, 8, 8, 3), "uint8")
    expected = AutoAugment("cifar10", seed=0)(images)
    np.testing.assert_array_equal(AutoAugment(load_policy("cifar10"), seed=0)(images), expected)


def test_loaded_policy_keeps_its_ranges_when_edited_and_saved(tmp_path):
    edited = [*load_policy("cifar10")[:3], [("rotate", 1, 9), ("invert", 0, 0)]]
    assert AutoAugment(copy.deepcopy(edited)).get_config()["ranges"] == "cifar"
    assert AutoAugment(edited, ranges="wide").ranges == "wide"
    save_policy(edited, tmp_path / "p.json")
    assert read_policy(tmp_path / "p.json")[1] == "cifar"
    with pytest.raises(ValueError, match="different ranges: cifar, standard"):
        AutoAugment(edited + load_policy("imagenet"))
