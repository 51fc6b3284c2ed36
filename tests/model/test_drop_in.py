"""Several inputs, a compiled network, and a network with its own step."""

import copy

import keras
import numpy as np
import pytest
import toy
from keras import layers, ops

import keras_selectaugment as ksa

INDICES = np.arange(6)
X = np.broadcast_to(40.0 * INDICES[:, None, None, None], (6, *toy.SHAPE)).astype("float32")


def build_two_input_network(dtype="float32"):
    """Its first output is the mean pixel minus 40 times the second input."""
    image, index = (
        keras.Input(toy.SHAPE, name="image"),
        keras.Input((1,), dtype=dtype, name="index"),
    )
    mean = layers.GlobalAveragePooling2D()(image)[:, :1]
    difference = mean - 40 * ops.cast(index, "float32")
    output = layers.Dense(1, kernel_initializer="ones")(difference)
    return keras.Model({"image": image, "index": index}, output)


@pytest.mark.parametrize("augmentation", ["mixup", layers.RandomFlip()], ids=["mixup", "flip"])
def test_other_inputs_stay_with_their_sample_or_are_mixed_like_the_images(augmentation):
    model = toy.build_wrapper(
        build_two_input_network(), augmentation, loss="mae", optimizer=keras.optimizers.SGD(0.0)
    )
    x = {"image": X, "index": INDICES[:, None].astype("float32")}
    logs = toy.fit_model(model, x, np.zeros(6), batch_size=3, shuffle=True)
    assert logs["loss"][0] < 1e-3 and logs["augment_ratio"] == [1]


def test_integer_input_is_never_mixed():
    x = {"image": X, "index": INDICES[:, None].astype("int32")}
    with pytest.raises(ValueError, match=r"input \['index'\].*cannot be mixed"):
        toy.fit_model(toy.build_wrapper(build_two_input_network("int32"), loss="mae"), x, INDICES)
    model = toy.build_wrapper(
        build_two_input_network("int32"), "auto", "adaptive", loss="binary_crossentropy"
    )
    assert model.select(x, INDICES % 2).labels.tolist() == (INDICES % 2).tolist()


@pytest.mark.tensorflow
def test_export_and_features_take_every_input(tmp_path):
    import tensorflow as tf

    network, base = build_two_input_network(), layers.Rescaling(0.5)
    model = toy.build_wrapper(network, "cutout", base_augmentation=base, loss="mae")
    x = {"image": X, "index": np.ones((6, 1), "float32")}
    np.testing.assert_allclose(model.features(x, batch_size=4)[:, 0], 20 * INDICES - 40)
    model.export(tmp_path / "saved", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "saved"))
    np.testing.assert_allclose(served.serve(x), model(x))


def test_the_most_recent_compile_of_the_network_or_the_wrapper_is_used():
    network = toy.compile_model(toy.build_linear(), metrics=["accuracy"])
    model = ksa.SelectAugment(network, selector="none")
    assert model.optimizer is network.optimizer
    toy.compile_model(model, "adam", metrics=["acc"])
    assert "acc" in toy.fit_model(model, *toy.generate_data(8))
    toy.compile_model(network, "sgd", metrics=["accuracy"])
    assert "accuracy" in toy.fit_model(model, *toy.generate_data(8))
    assert int(network.optimizer.iterations) == 1


@keras.saving.register_keras_serializable("tests")
class PixelLoss(keras.Model):
    """Its loss is the error between the mean pixel and the one that the labels imply."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = toy.build_linear(outputs=6)
        self.brightest = keras.metrics.Mean(name="largest_label")

    def call(self, x):
        return self.inner(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        self.brightest.update_state(ops.max(y, axis=-1))
        expected = ops.sum(y * 40 * ops.arange(6, dtype="float32"), axis=-1)
        return ops.mean(ops.abs(ops.mean(x, axis=(1, 2, 3)) - expected)) + 0 * ops.sum(y_pred)


@pytest.mark.smoke
def test_custom_loss_receives_the_augmented_batch_with_mixed_labels(tmp_path):
    model, y = ksa.SelectAugment(PixelLoss(), "mixup", "all"), np.eye(6, dtype="float32")
    model.compile("adam")
    logs = toy.fit_model(model, X, y, validation_data=(X, y))
    assert logs["loss"][0] < 1e-3 and logs["largest_label"][0] < 0.99
    assert logs["val_largest_label"] == logs["augment_ratio"] == [1]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    toy.assert_same(toy.get_all_variables(loaded), toy.get_all_variables(model))


def test_custom_step_that_cannot_work_names_the_alternative():
    class WithoutCall(keras.Model):
        def train_step(self, *arguments):
            return {}

    class OwnMetrics(keras.Sequential):
        def compute_metrics(self, *arguments, **kwargs):
            return super().compute_metrics(*arguments, **kwargs)

    with pytest.raises(ValueError, match="Define `call`, or apply a layer"):
        ksa.SelectAugment(WithoutCall())
    model = toy.build_wrapper(OwnMetrics([keras.Input(toy.SHAPE), toy.build_linear()]))
    with pytest.raises(ValueError, match="pass one-hot labels"):
        toy.fit_model(model, *toy.generate_data(8))


def test_deepcopy_keeps_a_lambda():
    model = toy.build_wrapper(augmentation=lambda images: ops.flip(images, axis=2))
    x, y = toy.generate_data(4)
    np.testing.assert_array_equal(copy.deepcopy(model).select(x, y).images, x[:, :, ::-1])


@pytest.mark.tensorflow
def test_resizing_that_xla_cannot_compile_runs_outside_it():
    base, (x, y) = layers.Resizing(8, 8, "bicubic"), toy.generate_data(8, (12, 12, 3))
    model = toy.build_wrapper(augmentation="cutout", base_augmentation=base, jit_compile=True)
    logs = toy.fit_model(model, x, y, validation_data=(x, y))
    expected = toy.compute_cross_entropy(y, model.predict(x, verbose=0))
    assert logs["val_loss"][0] == pytest.approx(expected, rel=1e-5)
