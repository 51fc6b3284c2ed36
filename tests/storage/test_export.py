"""What is served."""

import keras
import numpy as np
import pytest
import toy

import keras_selectaugment as ksa


@pytest.fixture(scope="module")
def trained():
    flips = [keras.Input(toy.SHAPE), keras.layers.RandomFlip(), *toy.build_convnet().layers]
    model = toy.build_wrapper(
        keras.Sequential(flips), "mixup", "fixed", base_augmentation="flipcrop"
    )
    x, y = toy.generate_data(8)
    toy.fit_model(model, x, y, batch_size=8)
    return model, x.astype("float32"), model.predict(x, verbose=0)


@pytest.mark.smoke
def test_export_holds_the_classifier_once_for_any_batch_size_and_device(tmp_path):
    tf = pytest.importorskip("tensorflow")
    flips = [keras.Input(toy.SHAPE), keras.layers.RandomFlip(), *toy.build_convnet().layers]
    model = toy.build_wrapper(
        keras.Sequential(flips), "mixup", "paper", base_augmentation="flipcrop"
    )
    model.export(tmp_path, verbose=False)
    served, x = tf.saved_model.load(str(tmp_path)), toy.generate_data(8)[0].astype("float32")
    for sample_count in (1, 8):
        np.testing.assert_allclose(
            served.serve(x[:sample_count]), model(x[:sample_count]), atol=1e-5
        )
    reader = tf.train.load_checkpoint(str(tmp_path / "variables/variables"))
    floats = [key for key, dtype in reader.get_variable_to_dtype_map().items() if dtype.is_floating]
    assert sum(reader.get_tensor(key).size for key in floats) == model.classifier.count_params()
    library = served.signatures["serving_default"].graph.as_graph_def().library
    nodes = [n for item in library.function for n in item.node_def if n.op == "XlaCallModule"]
    platforms = {frozenset(node.attr["platforms"].list.s) for node in nodes}
    everywhere = frozenset([b"CPU", b"CUDA", b"ROCM", b"TPU"])
    assert platforms == ({everywhere} if keras.backend.backend() == "jax" else set())


def test_process_with_only_tensorflow_serves_the_export(trained, tmp_path):
    model, x, expected = trained
    model.export(tmp_path / "saved", verbose=False)
    np.savez(tmp_path / "io.npz", x=x, expected=expected)
    script = """
import sys
sys.modules.update(keras=None, keras_selectaugment=None, jax=None)
import numpy as np, tensorflow as tf
io, served = np.load(sys.argv[1] + "/io.npz"), tf.saved_model.load(sys.argv[1] + "/saved")
np.testing.assert_allclose(served.serve(io["x"]), io["expected"], atol=1e-5)
"""
    toy.run_python_checked("-c", script, tmp_path)


def run_litert(model, x, path):
    interpreter = pytest.importorskip("ai_edge_litert.interpreter")
    model.export(path / "model.tflite", format="litert", verbose=False)
    run = interpreter.Interpreter(str(path / "model.tflite")).get_signature_runner()
    (outputs,) = run(**dict.fromkeys(run.get_input_details(), x)).values()
    return outputs


@pytest.mark.tensorflow
def test_export_to_litert(trained, tmp_path):
    model, x, expected = trained
    np.testing.assert_allclose(run_litert(model, x, tmp_path), expected, atol=1e-4)


@pytest.mark.tensorflow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_runs_on_litert_with_its_preprocessing(policy, tmp_path):
    (x, _), plain = toy.generate_data(2, (8, 12, 3)), toy.build_convnet((4, 4, 3))
    keras.config.set_dtype_policy(policy)
    block = [ksa.augment.RandomResizedCrop(4, crop_pct=0.5), keras.layers.Rescaling(0.5)]
    model = toy.build_wrapper(
        toy.build_convnet((4, 4, 3)), base_augmentation=keras.Sequential(block)
    )
    model.classifier.set_weights(plain.get_weights())
    outputs = run_litert(model, x.astype("float32"), tmp_path)
    np.testing.assert_allclose(outputs, plain(x[:, 2:6, 4:8] / 2), atol=1e-4)
    assert keras.backend.standardize_dtype(model(x).dtype) == policy.removeprefix("mixed_")


@pytest.mark.tensorflow
def test_export_to_onnx(trained, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, x, expected = trained
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(
        *session.run(None, {session.get_inputs()[0].name: x}), expected, atol=1e-4
    )
