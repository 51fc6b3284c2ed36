"""Averaged weights and lag-free statistics, under a selector that does not augment."""

import itertools

import keras
import numpy as np
import pytest
import toy
from keras import callbacks, layers

import keras_selectaugment as ksa
from keras_selectaugment.training.fit import evaluation_weights

X, Y = toy.generate_data(64)
VALIDATION = toy.generate_data(16, seed=1)


def build_network():
    """The first normalization sees the pixels, and the second is frozen."""
    stack = [layers.Rescaling(1 / 128, -1), layers.BatchNormalization(name="norm")]
    stack += [layers.Flatten(), layers.Dense(4, name="frozen", trainable=False)]
    stack += [layers.BatchNormalization(trainable=False), layers.Dense(3, name="head")]
    return keras.Sequential([keras.Input(toy.SHAPE), *stack])


def wrap(network, average_weights=True, **settings):
    model = ksa.SelectAugment(network, "cutout", "none", seed=0, average_weights=average_weights)
    return toy.compile_model(model, **settings)


@pytest.fixture(scope="module")
def restart():
    """Returns one of two compiled models, reset to the same initial variables."""
    models = {}
    for average_weights in (True, False):
        keras.utils.set_random_seed(0)
        models[average_weights] = model = wrap(build_network(), average_weights)
        model.optimizer.build(model.trainable_variables)
    initial = [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]

    def reset_model(average_weights=True):
        model = models[average_weights]
        variables = *model.variables, *model.optimizer.variables
        for variable, value in zip(variables, initial, strict=True):
            variable.assign(value)
        return model

    return reset_model


@pytest.fixture
def set_test_result(monkeypatch):
    return lambda is_worse: monkeypatch.setattr(evaluation_weights, "is_worse", lambda *_: is_worse)


def record_weights(model, epochs=3, hook="on_train_batch_end", **settings):
    """Fit in 16 steps an epoch, and return the weights that a callback sees at `hook`."""
    seen = []

    class Recorder(callbacks.Callback):
        pass

    setattr(Recorder, hook, lambda self, *_, **__: seen.append(self.model.get_weights()))
    toy.fit_model(model, X, Y, 4, epochs, callbacks=[Recorder()], **settings)
    return seen


@pytest.mark.core
def test_training_is_unchanged_and_the_result_is_the_polynomial_average(restart, set_test_result):
    set_test_result(False)
    expected, model = record_weights(restart(False)), restart()
    frozen = model.get_layer("frozen").get_weights()
    toy.assert_same(*(list(itertools.chain(*each)) for each in (record_weights(model), expected)))
    average = 0.0
    for count, weights in enumerate(expected[7::8], 1):
        average += (weights[-2] - average) * 9 / (count + 8)
    np.testing.assert_allclose(model.get_weights()[-2], average, atol=1e-5)
    assert np.abs(average - expected[-1][-2]).max() > 1e-3
    toy.assert_same(model.get_layer("frozen").get_weights(), frozen)
    assert len(model.selection.average.average) == 6  # none for the frozen layers


@pytest.mark.parametrize("is_worse", [True, False])
def test_statistics_do_not_lag(restart, set_test_result, is_worse):
    set_test_result(is_worse)
    plain, model = restart(False), restart()
    for each in (plain, model):
        toy.fit_model(each, X, Y, 4)
    variance = (X / 128 - 1).var(axis=(0, 1, 2))
    np.testing.assert_allclose(model.get_layer("norm").get_weights()[3], variance, rtol=0.05)
    assert (plain.get_layer("norm").get_weights()[3] > 2 * variance).all()
    assert np.array_equal(model.get_weights()[-2], plain.get_weights()[-2]) == is_worse


def test_layer_called_twice_or_in_inference_mode_gets_the_right_statistics():
    pixels, shared, unchanged = keras.Input(toy.SHAPE), *(layers.BatchNormalization() for _ in "ab")
    x = pixels / 128 - 1

    class InInference(layers.Layer):
        def __init__(self):
            super().__init__()
            self.layer = unchanged

        def call(self, x):
            return self.layer(x, training=False)

    outputs = layers.Dense(3)(layers.Flatten()(shared(x) + shared(x) + InInference()(x)))
    model, initial = wrap(keras.Model(pixels, outputs)), unchanged.get_weights()[2:]
    toy.fit_model(model, X, Y, 4)
    np.testing.assert_allclose(shared.get_weights()[3], (X / 128).var(axis=(0, 1, 2)), rtol=0.05)
    toy.assert_same(unchanged.get_weights()[2:], initial)


@pytest.mark.core
def test_validation_checkpoints_and_the_finished_model_agree(restart, set_test_result, tmp_path):
    set_test_result(False)
    model, paths = restart(), [str(tmp_path / f"{name}.weights.h5") for name in ("epoch", "step")]
    checkpoints = [
        callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=frequency)
        for path, frequency in zip(paths, ("epoch", 25), strict=True)
    ]
    logs = toy.fit_model(model, X, Y, 4, 2, validation_data=VALIDATION, callbacks=checkpoints)
    assert model.evaluate(*VALIDATION, 4, verbose=0) == pytest.approx(logs["val_loss"][-1])
    network, final = build_network(), model.get_weights()
    network.load_weights(paths[0])
    toy.assert_same(network.get_weights(), final)
    network.load_weights(paths[1])  # written in the middle of an epoch
    assert network.get_layer("norm").get_weights()[3].max() < 0.4
    toy.fit_model(restart(), X, Y, 4, 2, validation_data=VALIDATION)
    toy.assert_same(model.get_weights(), final)


@pytest.mark.parametrize("is_worse", [True, False])
def test_one_epoch_fits_through_a_file_equal_one_fit(restart, set_test_result, is_worse, tmp_path):
    set_test_result(is_worse)
    model, path = restart(), tmp_path / "model.weights.h5"
    toy.fit_model(model, X, Y, 4, 3)
    expected = model.get_weights()
    toy.fit_model(restart(), X, Y, 4)
    toy.fit_model(model, X, Y, 4)
    model.save_weights(path)
    restart().load_weights(path)
    toy.fit_model(model, X, Y, 4)
    toy.assert_same(model.get_weights(), expected)


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_end", "on_epoch_end"])
def test_weights_that_a_callback_sets_are_kept(restart, set_test_result, hook):
    set_test_result(False)
    model, seen = restart(), []
    expected = [np.full_like(weight, 0.01) for weight in model.get_weights()]

    class Setter(callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            seen.append(self.model.get_weights())

    setattr(Setter, hook, lambda self, *_, **__: self.model.set_weights(expected))
    toy.fit_model(model, X, Y, 4, 2, callbacks=[Setter()])
    # The second step of the second epoch has moved the kernel by one update, from 0.01.
    assert np.abs(seen[17][-2] - 0.01).max() < 0.2 < np.abs(restart(False).get_weights()[-2]).max()
    if hook != "on_epoch_begin":
        toy.assert_same(model.get_weights(), expected)


def test_weights_that_are_set_or_frozen_between_fits_are_kept(set_test_result):
    set_test_result(False)
    model = wrap(build_network(), optimizer=keras.optimizers.SGD(0.05))
    toy.fit_model(model, X, Y, 4)
    head, model.optimizer.learning_rate = model.get_layer("head"), 0.0
    head.set_weights(expected := [np.ones_like(weight) for weight in head.get_weights()])
    toy.fit_model(model, X, Y, 4)
    toy.assert_same(head.get_weights(), expected)

    model.optimizer.learning_rate = 0.05
    toy.fit_model(model, X, Y, 4)
    head.trainable, expected = False, head.get_weights()
    toy.fit_model(toy.compile_model(model), X, Y, 4)
    toy.assert_same(head.get_weights(), expected)


def test_interrupted_fit_ends_on_evaluation_weights(restart):
    def interrupt(batch, logs):
        if batch == 10:
            raise KeyboardInterrupt

    model, callback = restart(), callbacks.LambdaCallback(on_train_batch_end=interrupt)
    with pytest.raises(KeyboardInterrupt):
        toy.fit_model(model, X, Y, 4, callbacks=[callback])
    assert model.get_layer("norm").get_weights()[3].max() < 0.4


def test_under_ema_only_the_statistics_change():
    weights = []
    for average_weights in (False, True):
        keras.utils.set_random_seed(0)
        optimizer = keras.optimizers.SGD(0.05, use_ema=True)
        model = wrap(build_network(), average_weights, optimizer=optimizer)
        toy.fit_model(model, X, Y, 4, 2, validation_data=VALIDATION)
        weights.append(toy.to_numpy(model.trainable_weights))
    toy.assert_same(*weights)
    assert model.get_layer("norm").get_weights()[3].max() < 0.4


@pytest.mark.parametrize("validation", [(X, Y), None], ids=["validation", "no validation"])
@pytest.mark.parametrize(("learning_rate", "uses_average"), [(1e-3, False), (2.0, True)])
def test_average_is_used_under_noise_and_not_during_steady_progress(
    learning_rate, uses_average, validation
):
    keras.utils.set_random_seed(0)
    x = X[:, :2, :2] if uses_average else X  # too few pixels to fit every sample
    optimizer = keras.optimizers.SGD(learning_rate)
    model = wrap(toy.build_linear(x.shape[1:]), optimizer=optimizer)
    toy.fit_model(model, x, Y, 4, 8, validation_data=validation and (x, Y), shuffle=True)
    assert model.selection.average.counters.uses_average == uses_average


def test_average_is_on_under_the_default_selector_alone():
    for name in ksa.selectors.NAMES:
        average = ksa.SelectAugment(toy.build_linear(), selector=name).selection.average
        assert (average is not None) == (name == "adaptive")
    with pytest.raises(ValueError, match="average_weights"):
        ksa.SelectAugment(toy.build_linear(), average_weights="yes")
