import warnings

import huggingface_hub.constants
import keras
import numpy as np
import pytest
from PIL import Image

from keras_selectaugment import runs


@pytest.fixture
def wide_photos(tmp_path):
    """The class shows only at the left end, which a center crop removes."""
    random = np.random.default_rng(0)
    for index in range(80):
        pixels = random.integers(0, 100, (24, 96, 3), "uint8")
        pixels[:, :20, index % 2] += 150
        (directory := tmp_path / "photos" / ("red", "green")[index % 2]).mkdir(
            exist_ok=True, parents=True
        )
        Image.fromarray(pixels).save(directory / f"{index}.png")
    return tmp_path / "photos"


def test_default_without_weights_names_the_alternative(wide_photos, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    with pytest.raises(ConnectionError, match="--network small-cnn"):
        runs.train(wide_photos, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.tensorflow
@pytest.mark.slow
def test_default_network_sees_the_whole_of_a_wide_image(wide_photos, tmp_path, monkeypatch):
    monkeypatch.delattr(runs.evaluation, "score_run")  # The report reuses the result's scores.
    lines, options = [], {"epochs": 1, "trained_blocks": 1, "selector": "none"}
    run = runs.train(wide_photos, tmp_path / "run", log=lines.append, **options)
    assert (run.settings.pretrained, run.result["test_accuracy"]) == ("dinov2-small", 1)
    plan_index = next(
        index for index, line in enumerate(lines) if line.startswith("Fine-tuning the last")
    )
    assert lines[plan_index + 1].startswith("epoch 1/1")
    assert any("accuracy 100.00%" in line for line in lines)
    first, second = runs.Predictor(run)(wide_photos / "red/0.png", top_k=5)
    assert (first.class_name, first.probability + second.probability) == ("red", pytest.approx(1))
    with warnings.catch_warnings(action="error", category=UserWarning):
        classifier = keras.saving.load_model(run.model_path).classifier
    assert len(classifier.trainable_weights) == 18 + 2 + 2  # One block, the norm, the last layer.


@pytest.mark.slow
@pytest.mark.tensorflow
def test_default_network_exports_to_every_runtime(wide_photos, tmp_path):
    pytest.importorskip("onnxruntime")
    run = runs.train(wide_photos, tmp_path / "run", epochs=1, trained_blocks=0)
    for format in ("onnx", "litert"):
        assert runs.export(run, tmp_path / format, format).max_difference < 0.01
