"""The package imports without the other backends, and without the private modules of Keras."""

import pytest
import toy


def test_the_core_imports_and_trains_without_tensorflow():
    pytest.importorskip("jax")
    script = """
import sys
sys.modules["tensorflow"] = None
import toy
data = toy.generate_data(16)
toy.fit_model(toy.build_wrapper(selector="adaptive"), *data, 16, shuffle=True, validation_data=data)
assert not {"optuna", "typer", "tensorflow_datasets"} & sys.modules.keys()
for package in ("analysis", "cli", "experiments", "search"):
    assert f"keras_selectaugment.{package}" not in sys.modules
"""
    toy.run_python_checked("-c", script, KERAS_BACKEND="jax")


def test_import_and_layers_need_no_private_module_of_keras():
    script = """
import builtins, pkgutil
import keras, numpy as np

def import_public_module(name, globals=None, *args, original=builtins.__import__, **kwargs):
    importer = (globals or {}).get("__name__", "")
    assert not (importer.startswith("keras_selectaugment") and name.startswith("keras.src")), name
    return original(name, globals, *args, **kwargs)

builtins.__import__, pkgutil.resolve_name = import_public_module, None
from keras_selectaugment import augment

images = np.random.default_rng(0).uniform(0, 255, (4, 8, 8, 3)).astype("float32")
for layer in (augment.AutoAugment(seed=0), augment.Cutout(seed=0)):
    assert not np.array_equal(layer(images, training=True), images)
"""
    toy.run_python_checked("-c", script)


@pytest.mark.tensorflow
def test_unsupported_backend_is_refused_by_name():
    script = """
import keras
keras.backend.backend = lambda: "numpy"
import keras_selectaugment
"""
    last = toy.run_python("-c", script).stdout.splitlines()[-1]
    assert last.startswith("ImportError: keras-selectaugment does not run on the 'numpy' backend")
