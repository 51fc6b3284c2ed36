"""Users' functions inside `SelectAugment.fit`."""

import keras
import numpy as np
import pytest
import toy
from keras import ops


@pytest.mark.core
def test_nan_in_a_later_batch_names_the_function_and_never_reaches_the_weights():
    def divide_by_maximum(images):
        return 255 * images / ops.max(images, axis=(1, 2, 3), keepdims=True)

    x, y = toy.generate_data(16)
    x[12] = 0
    model, reference = (toy.build_wrapper(augmentation=divide_by_maximum) for _ in range(2))
    reference.set_weights(model.get_weights())
    toy.fit_model(reference, x[:8], y[:8], batch_size=8)
    if keras.backend.backend() == "jax":  # which cannot stop the step, and trains on clean images
        reference.classifier.compile(reference.optimizer, reference.loss)
        toy.fit_model(reference.classifier, x[8:], y[8:], batch_size=8)
    with pytest.raises(Exception, match=r"divide_by_maximum.* returned NaN"):
        toy.fit_model(model, x, y, batch_size=8)
    for actual, expected in zip(model.get_weights(), reference.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.tensorflow
def test_crop_of_random_size_augments_under_xla():
    import tensorflow as tf

    def crop_and_resize(images):
        side = tf.random.uniform((), 2, 7, tf.int32)
        return tf.image.resize(images[:, :side, :side], toy.SHAPE[:2])

    x, y = toy.generate_data(8)
    model = toy.build_wrapper(
        augmentation=crop_and_resize, optimizer=keras.optimizers.SGD(0.0), jit_compile=True
    )
    losses = toy.fit_model(model, x, y, epochs=6)["loss"]
    assert len(set(losses)) > 1 and not np.isclose(losses, model.evaluate(x, y, verbose=0)).any()
