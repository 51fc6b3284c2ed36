"""Layers in an augmentation that also act in inference: every image meets the same ones."""

import keras
import numpy as np
import pytest
import toy
from keras import layers, ops

import keras_selectaugment as ksa
from keras_selectaugment.augment import Cutout, MixUp, RandomResizedCrop
from keras_selectaugment.selectors import Fixed

X, Y = toy.generate_data(8)
X = X.astype("float32")
MEAN, DEVIATION = np.array([120.0, 110.0, 100.0]), np.array([60.0, 50.0, 40.0])


def chain(*stages):
    return keras.Sequential(list(stages))


def mirror():
    return layers.RandomFlip("horizontal")


def assert_each_is_one_of(images, *choices):
    """Return, for each image, which choice it is."""
    close = np.stack([np.isclose(images, c, atol=1e-4).all(axis=(1, 2, 3)) for c in choices])
    assert close.any(axis=0).all()
    return close.argmax(axis=0)


class ScalesAndMirrors(keras.Layer):
    def call(self, images, training=False):
        return ops.flip(images, 2) / 255 if training else images / 255


def build_functional_block():
    images = keras.Input(toy.SHAPE)
    return keras.Model(images, mirror()(layers.Rescaling(1 / 255)(images)))


def build_normalization():
    return layers.Normalization(mean=MEAN, variance=DEVIATION**2)


BLOCKS = {
    "Rescaling": (lambda: chain(mirror(), layers.Rescaling(1 / 255)), X / 255),
    "Normalization": (
        lambda: layers.Pipeline([build_normalization(), mirror()]),
        (X - MEAN) / DEVIATION,
    ),
    "Lambda": (lambda: chain(mirror(), layers.Lambda(lambda x: x[..., ::-1])), X[..., ::-1]),
    "own": (ScalesAndMirrors, X / 255),
    "Functional": (build_functional_block, X / 255),
    "CenterCrop": (lambda: chain(layers.CenterCrop(6, 4), mirror()), X[:, 1:7, 2:6]),
}


@pytest.mark.parametrize(
    ("block", "argument"),
    [(block, "augmentation") for block in BLOCKS] + [("Rescaling", "base_augmentation")],
)
def test_selected_clean_and_inference_samples_are_on_one_scale(block, argument):
    make, expected = BLOCKS[block]
    classifier = toy.build_linear(expected.shape[1:])
    given = {"augmentation": layers.Identity(), argument: make()}
    model = toy.build_wrapper(classifier, selector=Fixed(0.75), **given)
    batch = model.select(X, Y)
    mirrored = assert_each_is_one_of(batch.images, expected, expected[:, :, ::-1])
    assert mirrored.any()
    assert argument == "base_augmentation" or not mirrored[~batch.selected].any()
    np.testing.assert_allclose(model(X), classifier(expected), atol=1e-5)


@pytest.mark.core
def test_adapted_block_trains_validates_saves_and_exports_on_one_scale(tmp_path):
    tf = pytest.importorskip("tensorflow")
    normalization = layers.Normalization()
    block = chain(layers.Resizing(4, 4), ksa.augment.FlipCrop(padding=0), normalization)
    classifier = keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(3)])
    model = toy.build_wrapper(classifier, block, Fixed(0.5), optimizer=keras.optimizers.SGD(0.0))
    normalization.adapt(X)
    small = X.reshape(8, 4, 2, 4, 2, 3).mean(axis=(2, 4))
    outputs = classifier((small - X.mean(axis=(0, 1, 2))) / X.std(axis=(0, 1, 2)))
    trained_on = classifier(model.select(X, Y).images)

    logs = toy.fit_model(model, X, Y, validation_data=(X, Y))
    losses = [toy.compute_cross_entropy(Y, item) for item in (trained_on, outputs)]
    assert [*logs["loss"], *logs["val_loss"]] == pytest.approx(losses, rel=1e-4)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict(X, verbose=0), outputs, atol=1e-4)
    loaded.export(tmp_path / "saved", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "saved"))
    np.testing.assert_allclose(served.serve(X), outputs, atol=1e-4)


def test_selector_that_never_augments_still_scales():
    model = toy.build_wrapper(augmentation=BLOCKS["Rescaling"][0](), selector="none")
    np.testing.assert_allclose(model.select(X, Y).images, X / 255, atol=1e-6)


def test_layers_after_a_scaling_get_the_new_range_and_scaled_partners():
    def images(scaling):
        block = chain(scaling, Cutout(), MixUp())
        return toy.build_wrapper(augmentation=block, selector=Fixed(0.5)).select(X, Y).images

    scaled = images(build_normalization())
    np.testing.assert_allclose(scaled * DEVIATION + MEAN, images(layers.Identity()), atol=1e-2)


def test_keras_layer_is_checked_against_the_range_of_the_pixels_that_reach_it():
    def select(value_range):
        block = chain(layers.Rescaling(1 / 255), layers.RandomInvert(value_range=value_range))
        return toy.build_wrapper(augmentation=block).select(X, Y).images

    assert_each_is_one_of(select((0, 1)), X / 255, 1 - X / 255)
    with pytest.raises(ValueError, match=r"from 0 to 1, and RandomInvert expects"):
        select((0, 255))


class Mirror(keras.Layer):
    def call(self, images):
        return ops.flip(images, 2)


class NoisyUnits(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, images, training=None):
        return (images + keras.random.normal(ops.shape(images), seed=self.seeds)) / 255


@pytest.mark.parametrize("make", [Mirror, layers.AutoContrast])
def test_fixed_change_is_the_augmentation_if_nothing_else_is(make):
    x = X / 2
    model = toy.build_wrapper(augmentation=make(), selector=Fixed(0.5))
    batch = model.select(x, Y)
    mirrored = assert_each_is_one_of(batch.images, x, make()(x))
    np.testing.assert_array_equal(mirrored, batch.selected)
    np.testing.assert_array_equal(model(x), model.classifier(x))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            lambda: {"augmentation": ["cutout", layers.Rescaling(0.5, name="half")]},
            "Rescaling layer 'half' also acts in inference.*classifier or base_augmentation",
        ),
        (lambda: {"base_augmentation": NoisyUnits()}, "NoisyUnits.*Move its scaling"),
        (lambda: {"augmentation": lambda x: x / 255}, "function.*to 1, where.*to 255"),
        (lambda: {"augmentation": chain(mirror(), layers.Flatten())}, "Flatten.*not an image"),
        (lambda: {"augmentation": chain(layers.Conv2D(3, 1, name="c"))}, "'c' has weights"),
        (
            lambda: {"augmentation": ksa.augment.Tuned(extra=[layers.Rescaling(0.5)])},
            "Rescaling.*acts in inference",
        ),
    ],
    ids=["pool", "random scaling", "function", "no image", "weights", "extra"],
)
def test_what_cannot_be_on_one_scale_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        toy.fit_model(toy.build_wrapper(selector="adaptive", **given()), X, Y)


@pytest.mark.core
def test_base_augmentation_sets_the_size_and_inference_crops_the_center(tmp_path):
    tf = pytest.importorskip("tensorflow")
    crop, classifier = RandomResizedCrop(4, crop_pct=0.5), toy.build_linear((4, 4, 3))
    model = toy.build_wrapper(
        classifier, base_augmentation=crop, optimizer=keras.optimizers.SGD(0.0)
    )
    wide = toy.generate_data(8, (8, 12, 3))[0].astype("float32")
    outputs = classifier(wide[:, 2:6, 4:8])
    logs = toy.fit_model(model, X, Y, validation_data=(wide, Y))
    assert logs["val_loss"][0] == pytest.approx(toy.compute_cross_entropy(Y, outputs), rel=1e-4)
    np.testing.assert_allclose(model.predict(wide, verbose=0), outputs, atol=1e-4)
    model.export(tmp_path / "saved", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "saved"))
    np.testing.assert_allclose(served.serve(wide), outputs, atol=1e-4)
    np.testing.assert_allclose(served.serve(X[:1]), classifier(X[:1, 2:6, 2:6]), atol=1e-4)


def test_random_crop_from_keras_gives_other_samples_the_center_crop():
    model = toy.build_wrapper(toy.build_linear((4, 4, 3)), layers.RandomCrop(4, 4), Fixed(0.5))
    batch, middle = model.select(X, Y), X[:, 2:6, 2:6]
    windows = [X[:, top : top + 4, left : left + 4] for top in range(5) for left in range(5)]
    assert_each_is_one_of(batch.images[batch.selected], *(w[batch.selected] for w in windows))
    np.testing.assert_allclose(batch.images[~batch.selected], middle[~batch.selected])
    np.testing.assert_allclose(model(X), model.classifier(middle), atol=1e-5)
