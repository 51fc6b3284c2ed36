"""Tiny data and classifiers. KSA_JIT=1 makes every test that uses them ask for XLA."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import speedups
from keras import layers

import keras_selectaugment as ksa

JIT = True if os.environ.get("KSA_JIT") else "auto"
SHAPE = (8, 8, 3)
speedups.configure_process()  # as in conftest.py, for the scripts that tests start


def generate_data(sample_count=32, shape=SHAPE, classes=3, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.integers(0, 256, (sample_count, *shape)).astype("uint8")
    return x, generator.permutation(sample_count).astype("int32") % classes


def build_linear(shape=SHAPE, outputs=3, activation=None, **dense):
    """The same function in training and in inference."""
    stack = [layers.Rescaling(1 / 128, -1), layers.Flatten()]
    return keras.Sequential(
        [keras.Input(shape), *stack, layers.Dense(outputs, activation, **dense)]
    )


def build_convnet(shape=SHAPE, outputs=3):
    return keras.Sequential(
        [
            keras.Input(shape),
            layers.Rescaling(1 / 128, -1),
            layers.Conv2D(4, 3, use_bias=False, name="conv"),
            layers.BatchNormalization(momentum=0.9, name="norm"),
            layers.ReLU(name="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dropout(0.2, seed=1),
            layers.Dense(outputs),
        ]
    )


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    """Its layers are declared in another order than they are called, and it adds a loss."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.head = layers.Dense(3)
        self.hidden = layers.Dense(5, "tanh", activity_regularizer="l2")

    def call(self, x):
        hidden = self.hidden(keras.ops.reshape(keras.ops.cast(x, "float32") / 255, (-1, 192)))
        self.add_loss(0.1 * keras.ops.mean(hidden))
        return self.head(hidden)


def build_nested():
    inner = build_convnet(outputs=6)
    inner.get_layer("conv").trainable = False
    pixels = keras.Input(SHAPE)
    outputs = layers.Dense(3, kernel_regularizer="l1")(inner(pixels))
    return compile_model(keras.Model(pixels, outputs), "adam", metrics=["accuracy"])


def compile_model(model, optimizer=None, loss=None, **settings):
    model.compile(
        optimizer or keras.optimizers.SGD(0.05, momentum=0.9),
        loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        **{"jit_compile": JIT, **settings},
    )
    return model


def build_wrapper(classifier=None, augmentation="mixup", selector="all", **settings):
    wrapper_kwargs = {
        k: settings.pop(k) for k in ("base_augmentation", "value_range") if k in settings
    }
    classifier = build_linear() if classifier is None else classifier
    return compile_model(
        ksa.SelectAugment(classifier, augmentation, selector, seed=3, **wrapper_kwargs), **settings
    )


def fit_model(model, *args, **settings):
    return model.fit(*args, **{"verbose": 0, "shuffle": False, **settings}).history


def to_numpy(variables):
    return [np.array(keras.ops.convert_to_numpy(v), "float64") for v in variables]


def get_all_variables(model):
    return to_numpy([*model.variables, *model.optimizer.variables])


def predict(model, x):
    """Call `model` eagerly, and return NumPy arrays."""
    return keras.tree.map_structure(keras.ops.convert_to_numpy, model(x))


def assert_same(first, second, tolerance=0.0):
    assert len(first) == len(second) > 0
    for a, b in zip(first, second, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_policy_learned(model, initial):
    """Every actor and critic has changed. The default has measured, and changed its policy."""
    state, policy = model.selection.to_numpy(), model.selection.get_policy()
    is_changed = {key: (value != initial[key]).any() for key, value in policy.items()}
    if "run/measurements" in state:
        assert state["run/measurements"].any() and any(is_changed.values())
    else:
        assert is_changed and all(is_changed.values())


def build_jax_state(model, x, y):
    """Build `model` as `fit` would, and return the first argument of its `train_step`."""
    model._session.inspect([(x, y)])
    model._symbolic_build(data_batch=(x, y))
    groups = model.trainable_variables, model.non_trainable_variables
    groups += model.optimizer.variables, model.metrics_variables
    return tuple([variable.value for variable in group] for group in groups)


def compute_log_softmax(logits):
    (logits,) = to_numpy([logits])
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def compute_cross_entropy(labels, logits):
    return -compute_log_softmax(logits)[np.arange(len(labels)), labels].mean()


def run_python(*arguments, start=subprocess.run, **environment):
    """Run Python in a subprocess that can import this module."""
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    return start(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run_python_checked(*arguments, **environment):
    result = run_python(*arguments, **environment)
    assert result.returncode == 0, result.stdout
    return result.stdout
