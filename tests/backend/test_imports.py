"""Each backend needs nothing of the others."""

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


@pytest.mark.tensorflow
def test_unsupported_backend_is_refused_by_name():
    script = """
import keras
keras.backend.backend = lambda: "numpy"
import keras_selectaugment
"""
    last = toy.run_python("-c", script).stdout.splitlines()[-1]
    assert last.startswith("ImportError: keras-selectaugment does not run on the 'numpy' backend")
