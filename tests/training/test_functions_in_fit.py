"""A plain function of a batch as an augmentation."""

import random
import zipfile

import keras
import numpy as np
import pytest
import toy
from keras import ops

from keras_selectaugment.augment import RandomResizedCrop
from keras_selectaugment.selectors import Fixed

X, Y = toy.generate_data(8)
X = X.astype("float32")
GENERATOR = np.random.default_rng(0)


def keras_noise(images):
    return images + keras.random.uniform(ops.shape(images))


def numpy_noise(images):
    images += np.random.random(images.shape)
    return images


def python_noise(images):
    return images + random.random()


def generator_noise(images):
    return images + GENERATOR.random()


def tensorflow_noise(images):
    tf = pytest.importorskip("tensorflow")
    return images + tf.random.uniform(tf.shape(images))


def window(images):
    top = np.random.randint(5)
    return images[:, top : top + 4, :4]


@pytest.mark.parametrize(
    ("function", "seeded"),
    [
        pytest.param(keras_noise, True, marks=pytest.mark.smoke),
        pytest.param(numpy_noise, True, marks=pytest.mark.smoke),
        (python_noise, True),
        (generator_noise, False),
        (tensorflow_noise, False),
    ],
)
def test_function_augments_the_selected_samples_differently_in_every_step(function, seeded):
    model = toy.build_wrapper(
        toy.build_linear(), function, Fixed(0.5), optimizer=keras.optimizers.SGD(0.0)
    )
    own_draws = np.random.get_state()[1].copy()
    batch = model.select(X, Y)
    added = batch.images - X
    np.testing.assert_array_equal(added.any(axis=(1, 2, 3)), batch.selected)
    assert 0 <= added.min() <= added.max() <= 1
    assert np.array_equal(model.select(X, Y).images, batch.images) == seeded
    np.testing.assert_array_equal(toy.predict(model, X), toy.predict(model.classifier, X))
    if seeded:
        np.testing.assert_array_equal(np.random.get_state()[1], own_draws)
        model.selection.set_progress(step=1)
        assert not np.isin(model.select(X, Y).images - X, added[added > 0]).all()
    if function in (keras_noise, numpy_noise):
        expected = toy.compute_cross_entropy(Y, model.classifier(model.select(X, Y).images))
        loss, clean = toy.fit_model(model, X, Y)["loss"][0], toy.compute_cross_entropy(Y, model(X))
        # From the same seed, TensorFlow draws other numbers under XLA.
        assert loss == pytest.approx(expected, rel=1e-2 if toy.JIT is True else 1e-6)
        assert loss != pytest.approx(clean, rel=1e-6)


def test_file_names_its_functions_and_holds_no_code(tmp_path):
    pool = [lambda x: 255 - x, lambda x: ops.flip(x, 1)]
    model = toy.build_wrapper(toy.build_linear((4, 4, 3)), pool, base_augmentation=window)
    expected, path = model.select(X, Y).images, tmp_path / "model.keras"
    outputs = model.classifier(RandomResizedCrop(4).at_inference(ops.convert_to_tensor(X)))
    model.save(path)
    assert b"lambda" not in zipfile.ZipFile(path).read("config.json")

    bare = keras.saving.load_model(path)
    np.testing.assert_allclose(bare(X), outputs, atol=1e-5)
    with pytest.raises(ValueError, match=r"custom_objects=\{'function': your_function\}"):
        toy.fit_model(bare, X, Y)
    functions = {"function": pool[0], "function_2": pool[1], "window": window}
    whole = keras.saving.load_model(path, custom_objects=functions)
    np.testing.assert_array_equal(whole.select(X, Y).images, expected)


def test_fixed_function_as_the_base_also_runs_in_inference_and_cannot_be_left_out(tmp_path):
    def to_units(images):
        return images / 255

    model = toy.build_wrapper(selector="none", base_augmentation=to_units)
    np.testing.assert_allclose(model(X), model.classifier(X / 255), atol=1e-6)
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="'to_units' is not in the model's file"):
        keras.saving.load_model(tmp_path / "model.keras")(X)


def test_function_that_fails_is_named():
    def with_labels(images, labels):
        return images, labels

    with pytest.raises(ValueError, match=r"function 'with_labels' failed.*'labels'"):
        toy.build_wrapper(augmentation=with_labels).select(X, Y)
