"""Numeric targets are never read as classes, and operations that change them are left out."""

import keras
import numpy as np
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st
from keras import ops

from keras_selectaugment.augment.base import labels_kept
from keras_selectaugment.tasks.classification import Classification
from keras_selectaugment.tasks.inference import infer_task
from keras_selectaugment.tasks.regression import Regression

X, Y = toy.generate_data(8)


def compute_custom_loss(y, outputs):
    return ops.mean(ops.abs(ops.cast(y, "float32") - outputs), axis=-1)


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        ("mse", Y / 2, Regression),
        (keras.losses.MeanAbsoluteError(), Y % 2, Regression),
        (keras.losses.Huber(), Y * -40, Regression),
        (compute_custom_loss, Y / 2, Regression),
        (compute_custom_loss, Y % 2, Classification),
        ("binary_crossentropy", Y / 2, Classification),
    ],
)
def test_task_follows_from_the_loss_and_the_targets(loss, y, expected):
    network = toy.build_linear(outputs=1, activation="sigmoid")
    network.compile(loss=loss)
    assert type(infer_task(network, y, network(X), (8, 8))) is expected


@given(st.floats(0.01, 1000), st.floats(-10, 10))
def test_scores_do_not_depend_on_the_unit_and_the_mean_scores_chance(scale, offset):
    def compute_scores(y, outputs):
        task, y = (
            Regression(output_count=2).compute_statistics(y),
            ops.convert_to_tensor(y, "float32"),
        )
        return task.compute_class_scores(task.build_targets(y, labels_kept(y)), outputs)

    y, outputs = np.random.default_rng(0).normal(size=(2, 20, 2))
    converted = compute_scores(scale * (y + offset), scale * (outputs + offset))
    np.testing.assert_allclose(converted.value, compute_scores(y, outputs).value, atol=1e-4)
    constant = compute_scores(y, 0 * y + y.mean(axis=0))
    np.testing.assert_allclose(np.mean(constant.value, axis=0), constant.chance[0], rtol=1e-4)


def test_non_finite_target_is_named():
    with pytest.raises(ValueError, match="target of sample 3 is NaN"):
        y = np.where(np.arange(8) == 3, np.nan, Y)
        toy.fit_model(toy.build_wrapper(toy.build_linear(outputs=1), loss="mse"), X, y)


def test_default_selector_leaves_out_the_flip_that_changes_one_output():
    """The targets are the position of a vertical bar, and its brightness."""

    def generate_bars(count, seed):
        generator = np.random.default_rng(seed)
        position, brightness = generator.integers(0, 8, count), generator.uniform(0.5, 1, count)
        bars = np.eye(8)[position][:, None, :, None] * 200 * brightness[:, None, None, None]
        x = bars + generator.uniform(0, 40, (count, *toy.SHAPE))
        return x, np.stack([position / 7, brightness], axis=1)

    network = toy.build_linear(outputs=2, kernel_initializer="zeros")
    optimizer = keras.optimizers.Adam(0.002)
    model = toy.build_wrapper(network, "auto", "adaptive", loss="mse", optimizer=optimizer)
    toy.fit_model(model, *generate_bars(320, 0), 16, 20, validation_data=generate_bars(96, 1))
    operations = model.report().operations
    assert operations["mirror"].harm > 0.5
    assert operations["upside_down"].in_use and operations["upside_down"].harm < 0.12
    assert not any(operations[name].in_use for name in ("mirror", "transpose", "mixup", "cutmix"))
