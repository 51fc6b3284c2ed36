"""Layers from Keras, from KerasCV and of the user's own as augmentations."""

import keras
import numpy as np
import pytest
import toy
from keras import layers

from keras_selectaugment.selectors import Fixed


def kerascv(name, **settings):
    def make():
        import keras_cv

        return getattr(keras_cv.layers, name)(**settings)

    return pytest.param(
        make, id=f"keras_cv.{name}", marks=[pytest.mark.kerascv, pytest.mark.tensorflow]
    )


def check_first_step(model, x, y, short=False):
    """The step trains on what `select` shows, and another step draws afresh."""
    batch = model.select(x, y)
    np.testing.assert_array_equal(batch.images[~batch.selected], x[~batch.selected])
    assert (batch.images[batch.selected] != x[batch.selected]).any()
    model.optimizer.learning_rate = 0.0
    short = short and keras.backend.backend() == "tensorflow"
    sample_count = len(x) - short  # a short last batch is traced with an unknown size
    loss = toy.fit_model(
        model, x[:sample_count], y[:sample_count], batch_size=len(x) // (1 + short), epochs=3
    )["loss"]
    assert np.isfinite(loss).all() and len(set(loss)) == 3
    return batch


@pytest.mark.smoke
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: layers.MixUp(alpha=1.0, seed=0), id="MixUp"),
        kerascv("MixUp", alpha=1.0),
    ],
)
def test_mixing_layer_mixes_sparse_labels(make):
    y = np.arange(8)
    x = np.broadcast_to(20 * y[:, None, None, None], (8, *toy.SHAPE)).astype("float32")
    batch = check_first_step(
        toy.build_wrapper(toy.build_linear(outputs=8), make(), Fixed(0.75)), x, y
    )
    assert (batch.labels.max(axis=1) < 0.99).any()
    np.testing.assert_allclose(
        batch.images.mean(axis=(1, 2, 3)), batch.labels @ (20 * y), atol=0.01
    )


class Noise(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, images):
        return images + keras.random.normal(keras.ops.shape(images), seed=self.seeds)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(
            lambda: layers.Pipeline([layers.RandomFlip(), layers.RandomRotation(0.2)]),
            id="Pipeline",
            marks=pytest.mark.core,
        ),
        pytest.param(lambda: ["cutout", layers.RandomContrast(0.5)], id="pool"),
        pytest.param(layers.CutMix, id="CutMix"),
        pytest.param(layers.RandAugment, id="RandAugment", marks=pytest.mark.slow),
        pytest.param(
            lambda: layers.AugMix(num_chains=1, chain_depth=1), id="AugMix", marks=pytest.mark.slow
        ),
        pytest.param(Noise, id="own"),
        kerascv("RandAugment", value_range=(0, 255)),
        kerascv("RandomShear", x_factor=0.3),
        kerascv("CutMix"),
        kerascv("Mosaic"),
    ],
)
def test_other_layers_change_only_the_selected_samples(make):
    layer = make()
    short = isinstance(layer, layers.Pipeline | layers.CutMix) or "keras_cv" in str(type(layer))
    batch = check_first_step(
        toy.build_wrapper(toy.build_linear(), layer, Fixed(0.5)), *toy.generate_data(8), short
    )
    assert batch.selected.sum() == 4


def test_block_in_mixed_precision_scales_every_sample_and_adds_noise_to_the_selected():
    keras.config.set_dtype_policy("mixed_bfloat16")
    block = keras.Sequential([layers.Rescaling(1 / 256), layers.GaussianNoise(0.1)])
    x, y = toy.generate_data(8)
    batch = toy.build_wrapper(toy.build_linear(), block, Fixed(0.5)).select(x, y)
    np.testing.assert_allclose((batch.images - x / 256).std((1, 2, 3)), 0.1 * batch.selected, 0.2)


def test_keras_layer_is_checked_against_its_own_value_range():
    x, y = toy.generate_data()
    with pytest.raises(ValueError, match=r"RandomContrast expects value_range=\(0, 255\)"):
        toy.fit_model(
            toy.build_wrapper(toy.build_linear(), layers.RandomContrast(0.5), value_range=(0, 1)),
            x / 255,
            y,
        )
