"""The default on tasks other than a few classes of colour photos."""

import keras
import numpy as np
import pytest
import toy

import keras_selectaugment as ksa
from keras_selectaugment.augment.tuned.sampling import TUNABLE


def generate_symmetric_patterns(count, channels=1):
    """Return patterns of ±1 that a mirror leaves as they are."""
    halves = np.random.default_rng(0).choice([-1.0, 1.0], (count, 8, 4, channels))
    return np.concatenate([halves, halves[:, :, ::-1]], axis=2)


def add_noise(signal, noise, seed):
    return (128 + np.random.default_rng(seed).normal(signal, noise)).clip(0, 255).astype("uint8")


def fit_linear(data, validation, outputs, epochs=45, steps=None, **compiling):
    keras.utils.set_random_seed(0)
    classifier = toy.build_linear(validation[0].shape[1:], outputs)
    model = toy.compile_model(ksa.SelectAugment(classifier, seed=0), **compiling)
    settings = {"epochs": epochs, "validation_freq": 3, "validation_batch_size": 64}
    toy.fit_model(model, *data, validation_data=validation, steps_per_epoch=steps, **settings)
    return model


@pytest.mark.core
def test_labels_that_a_mirror_swaps_are_excluded_in_multi_label_data():
    patterns = generate_symmetric_patterns(14)
    patterns[12, :, 4:] *= -1
    patterns[13] = patterns[12, :, ::-1]

    def generate_tagged(count, seed):
        y = np.eye(14, dtype="float32")[np.arange(count) % 12]
        y[:, 12:] = np.eye(8)[np.random.default_rng(seed).integers(0, 8, count), :2]
        return add_noise(35 * np.tensordot(y, patterns, 1), 40, seed), y

    loss, adam = keras.losses.BinaryCrossentropy(from_logits=True), keras.optimizers.Adam(0.03)
    model = fit_linear(
        generate_tagged(512, 1), generate_tagged(512, 2), 14, 36, loss=loss, optimizer=adam
    )
    mirror = model.report().operations["mirror"]
    assert mirror.in_use and mirror.spared == ("12", "13")
    x, y = generate_tagged(600, 3)
    logits, arrows = model.predict_on_batch(x), y[:, 12:].any(axis=1)
    assert (logits[arrows, 12:].argmax(axis=1) == y[arrows, 12:].argmax(axis=1)).mean() > 0.97


@pytest.mark.slow
def test_thousand_classes_with_at_most_one_validation_sample_are_pooled():
    tf = pytest.importorskip("tensorflow")
    patterns = 40 * generate_symmetric_patterns(1000, channels=5)
    y, few = np.arange(2000) % 1000, np.arange(600)
    data, validation = (add_noise(patterns[y], 70, 1), y), (add_noise(patterns[few], 70, 2), few)
    stream = tf.data.Dataset.from_tensor_slices(data).batch(100)
    model = fit_linear([stream], validation, 1000, 15, optimizer=keras.optimizers.Adam(0.01))
    report = model.report()
    assert report.overfitting > 0.2
    assert report.operations["mirror"].in_use and len(report.operations["mirror"].spared) < 50
    assert report.operations["upside_down"].reason == "harmful"
    assert report.operations["color"].reason == "changes no pixel"  # five channels have no colour


@pytest.mark.slow
def test_pipeline_that_prevents_memorization_gets_little_augmentation():
    tf = pytest.importorskip("tensorflow")
    patterns, y = 15 * generate_symmetric_patterns(8), np.arange(256) % 8
    validation = add_noise(patterns[y], 50, 2), y

    def perturb(signal, label):
        return tf.clip_by_value(tf.random.normal((8, 8, 1), 128 + signal, 50), 0, 255), label

    def count_operations(stream):
        operations = fit_linear([stream.batch(64)], validation, 8, 30, 4).report().operations
        return sum(operations[name].rate for name in TUNABLE)

    samples = tf.data.Dataset.from_tensor_slices((patterns[y].astype("float32"), y))
    fresh, fixed = samples.repeat().map(perturb), samples.map(perturb).cache().repeat()
    assert count_operations(fresh) < count_operations(fixed) / 2
