import json
import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from fakes import read_files

from keras_selectaugment import runs
from keras_selectaugment.data import DecodeConfig
from keras_selectaugment.runs import inference
from keras_selectaugment.runs.exporting import saved_model
from keras_selectaugment.runs.plan import load_run_data
from keras_selectaugment.runs.settings import Settings
from keras_selectaugment.runs.tasks import build_task

pytestmark = pytest.mark.tensorflow


def run_onnx(path, images):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    class_names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    return class_names, session.run(None, {"images": images})[0]


def run_litert(path, images):
    from ai_edge_litert.interpreter import Interpreter

    with zipfile.ZipFile(path) as archive:
        class_names = json.loads(archive.read("class_names.json"))
    interpreter = Interpreter(str(path))
    (input_details,) = interpreter.get_input_details()
    output_details = (
        Interpreter(str(path)).get_signature_runner().get_output_details()["probabilities"]
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(input_details["index"], images[:1, :8, :8])  # The run's own size.
    interpreter.invoke()
    expected = Interpreter(str(path)).get_signature_runner()(images=images[:1, :8, :8])
    np.testing.assert_allclose(
        interpreter.get_tensor(output_details["index"]), expected["probabilities"], atol=1e-6
    )
    outputs = Interpreter(str(path)).get_signature_runner()(images=images)
    return class_names, outputs["probabilities"]


def run_saved_model(path, images):
    import tensorflow as tf

    module = tf.saved_model.load(path)
    outputs = module.classify(images)
    encoded = module.classify(tf.io.encode_png(images))
    np.testing.assert_allclose(encoded["probabilities"], outputs["probabilities"], atol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not JPEG, PNG, BMP or GIF"):
        module.signatures["classify_encoded"](images=tf.constant([b"RIFF"]))
    return [name.decode() for name in outputs["class_names"].numpy()[0]], outputs["probabilities"]


def predict_probabilities(run, images):
    pixels = np.array([*map(run.decode_config.pixels, images)], "float32")
    exponentials = np.exp(run.load_model()(pixels))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


@pytest.fixture
def run(finished_run):
    """The run with a larger last layer, so that its probabilities depend on the image."""
    model = finished_run.load_model()
    kernel = model.classifier.get_layer("logits").kernel
    kernel.assign(20 * kernel)
    model.save(finished_run.model_path)
    return finished_run


@pytest.mark.parametrize(
    ("format", "runtime", "run_artifact"),
    [
        ("onnx", "onnxruntime", run_onnx),
        ("litert", "ai_edge_litert", run_litert),
        ("saved_model", "tensorflow", run_saved_model),
    ],
)
def test_artifact_classifies_any_size_with_class_names(
    format, runtime, run_artifact, run, tmp_path
):
    pytest.importorskip(runtime)
    images = np.random.default_rng(0).integers(0, 80, (3, 21, 13, 1), "uint8")
    images += np.uint8([0, 80, 160])[:, None, None, None]
    expected = predict_probabilities(run, images)
    assert np.ptp(expected[:, 0]) > 0.1
    result = runs.export(run, tmp_path / "artifact", format)
    class_names, probabilities = run_artifact(result.path, images)
    assert (class_names, result.agreement) == (run.class_names, 1)
    np.testing.assert_allclose(probabilities, expected, atol=2e-3)
    if format != "saved_model":
        quantized = runs.export(run, tmp_path / "quantized", format, quantize=True)
        assert quantized.byte_count < 0.4 * result.byte_count
        np.testing.assert_allclose(run_artifact(quantized.path, images)[1], expected, atol=0.05)


def test_onnx_converts_normalization_and_gelu(tmp_path):
    onnx = pytest.importorskip("keras_selectaugment.runs.exporting.onnx")
    layers = [
        keras.layers.Normalization(mean=[100, 110, 120], variance=[900, 1000, 1100]),
        keras.layers.Flatten(),
        keras.layers.Dense(3, "gelu"),
    ]
    model = SimpleNamespace(classifier=keras.Sequential([keras.Input((2, 2, 3)), *layers]))
    predictor = SimpleNamespace(
        classifier=model.classifier,
        network=inference.build_network(model.classifier, build_task(Settings("-"), "abc")),
        reading=DecodeConfig((2, 2, 3)),
        class_names=list("abc"),
        output_names=["probabilities"],
    )
    onnx.write_artifact(predictor, tmp_path / "model", False)
    images = np.random.default_rng(0).integers(0, 256, (4, 2, 2, 3), "uint8")
    expected = keras.ops.softmax(model.classifier(images.astype("float32")))
    np.testing.assert_allclose(run_onnx(tmp_path / "model", images)[1], expected, atol=1e-5)


def test_disagreeing_artifact_is_not_written(run, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_model, "resize_images", lambda images, _: np.zeros((1, 8, 8, 1), "f"))
    expected = read_files(tmp_path)
    with pytest.raises(ValueError, match="Nothing was written"):
        runs.export(run, tmp_path / "artifact", "saved_model")
    assert read_files(tmp_path) == expected


def test_invalid_arguments_are_refused_and_no_file_is_replaced(finished_run, tmp_path):
    (path := tmp_path / "model.onnx").write_text("A user's file.")
    with pytest.raises(FileExistsError):
        runs.export(finished_run, path, "onnx")
    with pytest.raises(ValueError, match="Unknown format 'tflite'"):
        runs.export(finished_run, tmp_path / "new", "tflite")
    with pytest.raises(ValueError, match="--quantize requires"):
        runs.export(finished_run, tmp_path / "new", "saved_model", quantize=True)
    assert path.read_text() == "A user's file."


@pytest.mark.slow
def test_saved_model_is_exported_from_jax(run, tmp_path):
    pytest.importorskip("jax")
    script = "import sys; from keras_selectaugment import runs; runs.export(*sys.argv[1:])"
    command = [sys.executable, "-c", script, run.path, tmp_path / "artifact", "saved_model"]
    subprocess.run(command, env=os.environ | {"KERAS_BACKEND": "jax"}, check=True)
    images, _ = load_run_data(run.settings).test.arrays()
    _, probabilities = run_saved_model(tmp_path / "artifact", images)
    np.testing.assert_allclose(probabilities, predict_probabilities(run, images), atol=1e-4)
