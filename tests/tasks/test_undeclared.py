"""Without `task`, whatever trains unwrapped trains wrapped, and no target is corrupted."""

import logging

import keras
import numpy as np
import pytest
import toy
from keras import layers, losses, ops

from keras_selectaugment import tasks
from keras_selectaugment.augment.base import labels_kept
from keras_selectaugment.augment.tuned.sampling import CONTINUOUS_OPERATIONS
from keras_selectaugment.tasks.inference import infer_task
from keras_selectaugment.tasks.unknown import Unknown

X, Y = toy.generate_data(8)
GENERATOR = np.random.default_rng(0)
MASKS = GENERATOR.integers(0, 2, (8, 8, 8)).astype("float32")
DEPTHS = GENERATOR.random((8, 8, 8, 1), "float32")
POINTS = GENERATOR.random((8, 5, 2), "float32")


def compute_masked_error(y, outputs):
    return ops.mean(ops.abs(ops.where(ops.isnan(y), ops.stop_gradient(outputs), y) - outputs))


def compute_masked_crossentropy(y, outputs):
    loss = losses.sparse_categorical_crossentropy(ops.where(y == 255, 0.0, y), outputs, True)
    return loss * ops.cast(y != 255, "float32")


def compute_pair_loss(y, outputs):
    distances = ops.sum(ops.square(outputs[:, None] - outputs), axis=-1)
    return ops.mean(ops.where(y[:, None] == y, distances, ops.relu(1 - distances)), axis=1)


def compute_gaussian_loss(y, outputs):
    return ops.square(y - outputs[:, 0]) * ops.exp(-outputs[:, 1]) + outputs[:, 1]


# The loss, the targets, the shape of an output, the task, and whether it needs evidence.
CASES = {
    "classes": ("sparse_categorical_crossentropy", Y, (3,), tasks.Classification, False),
    "attributes": ("binary_crossentropy", MASKS[:, 0], (8,), tasks.Classification, False),
    "void class": (
        compute_masked_crossentropy,
        np.choose(Y, [0, 1, 255]),
        (2,),
        tasks.Classification,
        False,
    ),
    "flat mask": ("binary_crossentropy", MASKS.reshape(8, 64), (64,), tasks.Classification, True),
    "flat heat map": ("categorical_crossentropy", np.eye(64)[Y], (64,), tasks.Classification, True),
    "sigmoid points": ("binary_crossentropy", POINTS[:, 0], (2,), tasks.Classification, True),
    "points": ("mse", POINTS, (5, 2), tasks.Regression, True),
    "hidden points": (
        compute_masked_error,
        np.where(POINTS < 0.2, np.nan, POINTS),
        (5, 2),
        tasks.Regression,
        True,
    ),
    "mask": (compute_masked_error, MASKS, (8, 8), tasks.Segmentation, False),
    "void mask": (compute_masked_crossentropy, 255 * MASKS, (8, 8, 2), tasks.Segmentation, False),
    "void binary mask": (
        compute_masked_error,
        np.where(DEPTHS[..., 0] < 0.1, 255, MASKS),
        (8, 8),
        tasks.Segmentation,
        False,
    ),
    "soft mask": ("binary_crossentropy", DEPTHS, (8, 8, 1), tasks.Segmentation, True),
    "depth": (compute_masked_error, DEPTHS, (8, 8, 1), tasks.DenseRegression, True),
    "autoencoder": ("mse", X, (8, 8, 3), tasks.DenseRegression, True),
    "circle": (losses.Circle(), np.arange(8) // 2, (2,), tasks.Embedding, True),
    "pairs": (compute_pair_loss, Y, (16,), tasks.Embedding, True),
    "distribution": (compute_gaussian_loss, 10 * POINTS[:, 0, 0], (2,), Unknown, True),
    "small mask": (
        losses.SparseCategoricalCrossentropy(from_logits=True),
        MASKS[:, ::2, ::2],
        (4, 4, 2),
        Unknown,
        True,
    ),
}


def build_network(shape):
    network = toy.build_linear(outputs=int(np.prod(shape)), activation="sigmoid")
    network.add(layers.Reshape(shape))
    return network


@pytest.mark.parametrize("case", CASES)
def test_inferred_task_and_its_scores(case):
    loss, y, shape, expected, needs_evidence = CASES[case]
    network = build_network(shape)
    network.compile(loss=loss)
    task = infer_task(network, y, network(X), (8, 8))
    assert (type(task), task.needs_evidence) == (expected, needs_evidence)
    assert ("task=ksa.tasks." in task.describe()) == needs_evidence
    assert not (needs_evidence and task.can_mix)
    assert ("shift" in task.unsafe_operations) == case.startswith("flat")
    targets = task.build_targets(ops.convert_to_tensor(y), labels_kept(X))
    scores = task.compute_class_scores(targets, network(X))
    weight, value = toy.to_numpy([scores.weight, scores.value])
    assert weight.any() and ((value >= 0) & (value <= 1.001)).all()


@pytest.mark.parametrize("case", ["hidden points", "void mask", "circle", "small mask", "depth"])
def test_default_selector_trains_and_prints_the_task(case, caplog):
    loss, y, shape, expected, _ = CASES[case]
    model = toy.build_wrapper(build_network(shape), "auto", "adaptive", loss=loss)
    with caplog.at_level(logging.INFO, "keras_selectaugment"):
        logs = toy.fit_model(model, X, y, 8, 2, validation_data=(X, y))
    assert np.isfinite(logs["loss"]).all() and model.report().is_measured
    assert model._session.step.task.describe() in caplog.text
    if expected is tasks.DenseRegression:
        reasons = {model.report().operations[name].reason for name in CONTINUOUS_OPERATIONS}
        assert "changes the targets" in reasons


def test_weights_of_each_channel_move_with_the_mask():
    """The network is wrong exactly where the weights are 0, which differs between the channels."""
    x = np.stack([MASKS, MASKS[::-1], MASKS], axis=-1)
    weights = GENERATOR.integers(0, 2, x.shape).astype("float32")
    network = keras.Sequential([keras.Input(toy.SHAPE), layers.Rescaling(1 / 255)])
    network.add(
        layers.Conv2D(3, 1, kernel_initializer=keras.initializers.Constant(np.eye(3)[None, None]))
    )
    model = toy.build_wrapper(
        network,
        "flipcrop",
        loss=lambda y, outputs: ops.abs(y - outputs),
        optimizer=keras.optimizers.SGD(0.0),
    )
    y = np.where(weights, x, 1 - x)
    assert toy.fit_model(model, 255 * x, y, sample_weight=weights)["loss"][0] < 1e-6
    assert toy.fit_model(model, 255 * x, y, sample_weight=1 - weights)["loss"][0] > 0.4


@pytest.mark.core
def test_aligned_input_and_two_pixel_outputs_move_together():
    image, prior = keras.Input(toy.SHAPE), keras.Input((8, 8), dtype="int32")
    depth = layers.Conv2D(1, 1, kernel_initializer="ones")(image)
    network = keras.Model([image, prior], {"mask": ops.cast(prior, "float32"), "depth": depth})
    loss = {"mask": "binary_crossentropy", "depth": "mae"}
    model = toy.build_wrapper(network, "cutmix", base_augmentation="flipcrop", loss=loss)
    x, y = [X, MASKS.astype("int32")], {"mask": MASKS, "depth": X.sum(-1, "float32", keepdims=True)}
    assert (model.select(x, y).labels["mask"] != MASKS).mean() > 0.2
    assert toy.fit_model(model, x, y)["loss"][0] < 1e-3


def test_average_map_scores_the_chance_level():
    y = ops.convert_to_tensor(GENERATOR.random((8, 64)) < np.linspace(0, 1, 64), "float32")
    task = tasks.Classification(output_count=64, is_independent=True, needs_evidence=True)
    scores = task.compute_class_scores(
        task.build_targets(y, labels_kept(X)), 0 * y + ops.mean(y, 0)
    )
    value, chance = toy.to_numpy([scores.value, scores.chance])
    assert value.mean() > 0.6 and np.allclose(value, chance)


def test_many_outputs_share_four_heads():
    assert np.bincount(tasks.Regression(output_count=136).class_heads).tolist() == [34] * 4
