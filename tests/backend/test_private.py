"""Each private name of Keras or TensorFlow is still there, and used in one file alone."""

import ast
import inspect
import sys
from pathlib import Path

import keras
import pytest
from packaging.requirements import Requirement

from keras_selectaugment.backend import private

PACKAGE = Path(private.__file__).parents[1]
GCS = "_is_gcs_disabled"  # of tensorflow-datasets
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def find_private_names(path, own):
    """Return the names with an underscore that a file reads and the package does not define."""
    used = {n.attr for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Attribute)}
    hidden = {name for name in used if name.startswith("_") and not name.endswith("__")}
    return hidden - own - OF_NAMED_TUPLES


@pytest.mark.smoke
@pytest.mark.parametrize(
    "name",
    sorted(find_private_names(Path(private.__file__), {GCS}) | {"_get_metrics_result_or_logs"}),
)
def test_keras_still_has(name):
    model = keras.Model()
    model.compile()
    assert hasattr(model, name), f"Keras {keras.__version__} has moved Model.{name}"


@pytest.mark.tensorflow
def test_tensorflow_datasets_still_has_its_switch_for_cloud_storage():
    from tensorflow_datasets.core.utils import gcs_utils

    assert GCS in inspect.getsource(gcs_utils)


@pytest.mark.smoke
@pytest.mark.tensorflow
def test_softmax_still_keeps_its_logits():
    logits = keras.ops.ones((1, 2))
    assert private.get_cached_logits(keras.ops.softmax(logits)) is logits, "_keras_logits has moved"


@pytest.mark.smoke
def test_unseeded_random_numbers_still_come_from_global_seed_generator():
    draws = []
    for _ in range(2):
        with private.override_global_seed_generator(keras.random.SeedGenerator(1)):
            draws.append(float(keras.random.uniform(())))
    assert draws[0] == draws[1], "Keras has moved global_seed_generator"


@pytest.mark.smoke
def test_layer_still_knows_its_outermost_caller():
    seen = []

    class Inner(keras.Layer):
        def call(self, x):
            seen.append(private.get_entry_layer(self))
            return x

    outer = keras.layers.Pipeline([Inner()])
    outer(keras.ops.zeros((1, 1)))
    assert seen[-1] is outer, "Keras has moved entry_layer"


@pytest.mark.smoke
def test_keras_stacks_batches_in_the_expected_versions():
    source = (Path(inspect.getfile(keras.Layer)).parents[1] / "backend/jax/trainer.py").read_text()
    assert ("lax.scan" in source) == private.STACKS_BATCHES


@pytest.mark.smoke
@pytest.mark.tensorflow
def test_tensorflow_still_reports_what_it_is_tracing():
    import tensorflow as tf

    def get_trace_flags(_):
        return private.is_inside_xla(), private.is_tracing_tf_data()

    plain, xla = (tf.function(get_trace_flags, jit_compile=jit)(0) for jit in (False, True))
    (data,) = tf.data.Dataset.range(1).map(get_trace_flags)
    assert [bool(item[0]) for item in (plain, xla, data)] == [False, True, False], "XLA's context"
    assert [bool(item[1]) for item in (plain, xla, data)] == [False, False, True], "graph names"


@pytest.mark.smoke
def test_installed_keras_is_among_the_supported_versions():
    assert keras.__version__ in Requirement(private.SUPPORTED_KERAS).specifier


@pytest.mark.parametrize("is_module_missing", [True, False])
def test_missing_private_name_raises_with_the_supported_versions(is_module_missing, monkeypatch):
    name = "keras.src.trainers.compile_utils"
    if is_module_missing:
        monkeypatch.setitem(sys.modules, name, None)
    else:
        monkeypatch.delattr(sys.modules[name], "CompileLoss")
    with pytest.raises(ImportError, match=f"compile_utils.*{private.SUPPORTED_KERAS}"):
        private.build_compiled_loss("mse")


def test_no_other_file_uses_a_private_name():
    files = [path for path in PACKAGE.rglob("*.py") if path != Path(private.__file__)]
    own = set()
    for node in (node for path in files for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            own.add(node.attr)
    own -= set(dir(keras.Model())) - {"_lock"}  # also the usual name of a threading.Lock
    assert {str(path): names for path in files if (names := find_private_names(path, own))} == {}
    assert not [p for p in files if "keras.src" in p.read_text() or "__internal__" in p.read_text()]
