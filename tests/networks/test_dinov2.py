from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from dinov2_reference import SIZES, make_images

from keras_selectaugment.networks import dinov2


@pytest.mark.parametrize("size", [SIZES[0], pytest.param(SIZES[1], marks=pytest.mark.core)])
def test_features_equal_those_of_transformers(size):
    expected = np.load(Path(__file__).with_name("dinov2_reference.npz"))["{}x{}".format(*size)]
    images = make_images(*size)
    features = dinov2.compute_features([images[:1], images[1:]])
    np.testing.assert_allclose(features, expected, atol=2e-3)


def test_missing_weights_without_a_connection_name_the_alternative(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConnectionError, match="--network small-cnn") as error:
        dinov2.download_weights()
    assert "\n" not in str(error.value)


def test_invalid_weights_file_is_named(tmp_path):
    (path := tmp_path / "other.safetensors").write_bytes(b"not a checkpoint")
    with pytest.raises(ValueError, match=r"other\.safetensors is not"):
        dinov2.build_backbone((14, 14, 1), path)
