"""Mixed labels and weights give the loss that a calculation in NumPy gives."""

import keras
import numpy as np
import pytest
import toy
from keras import losses, ops

from keras_selectaugment.augment.base import labels_kept
from keras_selectaugment.tasks.classification import Classification
from keras_selectaugment.tasks.inference import infer_task

ONE_HOT = np.eye(3, dtype="float32")


def run_first_step(model, x, y, **settings):
    """Return what the first step trains on, the classifier's outputs for it, and the logs."""
    batch = model.select(x, y)
    outputs = keras.ops.convert_to_numpy(model(batch.images))
    logs = toy.fit_model(model, x, y, batch_size=len(x), **settings)
    return batch, outputs, {key: value[0] for key, value in logs.items()}


@pytest.mark.parametrize(
    ("encode", "loss", "activation", "smoothing"),
    [
        (lambda y: y, losses.SparseCategoricalCrossentropy(from_logits=True), None, 0),
        pytest.param(
            lambda y: y[:, None].astype("uint8"),
            "sparse_categorical_crossentropy",
            "softmax",
            0,
            marks=pytest.mark.smoke,
        ),
        (lambda y: y.astype("float32"), losses.sparse_categorical_crossentropy, "softmax", 0),
        (lambda y: ONE_HOT[y], "categorical_crossentropy", "softmax", 0),
        (lambda y: ONE_HOT[y], losses.CategoricalCrossentropy(True, 0.3), None, 0.3),
    ],
    ids=["integers", "uint8 column", "whole floats", "one-hot", "smoothed"],
)
def test_every_form_of_class_label_gives_the_mixed_cross_entropy(
    encode, loss, activation, smoothing
):
    x, y = toy.generate_data(9)
    model = toy.build_wrapper(
        toy.build_linear(activation=activation), loss=loss, metrics=["accuracy"]
    )
    batch, outputs, logs = run_first_step(model, x, encode(y))
    assert (batch.labels.max(axis=1) < 0.99).any()
    log_p = np.log(outputs) if activation else toy.compute_log_softmax(outputs)
    targets = batch.labels * (1 - smoothing) + smoothing / 3
    assert logs["loss"] == pytest.approx(-(targets * log_p).sum(axis=1).mean(), rel=1e-4)
    assert logs["accuracy"] == pytest.approx(np.mean(outputs.argmax(1) == batch.labels.argmax(1)))
    assert set(logs) == {"loss", "accuracy", "augment_ratio"}


@pytest.mark.parametrize("outputs", [1, 4], ids=["binary", "multi-label"])
def test_independent_labels_give_the_mixed_binary_cross_entropy(outputs):
    x, _ = toy.generate_data(10)
    y = np.random.default_rng(0).integers(0, 2, (10, outputs)).squeeze()
    model = toy.build_wrapper(
        toy.build_linear(outputs=outputs, activation="sigmoid"),
        "mixup",
        "paper" if outputs > 1 else "all",
        loss="binary_crossentropy",
    )
    batch, p, logs = run_first_step(model, x, y)
    expected = -np.mean(batch.labels * np.log(p) + (1 - batch.labels) * np.log(1 - p))
    assert batch.selected.any()
    assert logs["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "reduction"),
    [
        ("sample", "sum_over_batch_size"),
        pytest.param("class", "sum", marks=pytest.mark.core),
        ("sample", "mean_with_sample_weight"),
    ],
)
def test_each_partner_carries_its_own_weight_and_regularisation_counts_once(kind, reduction):
    x, y = toy.generate_data(6, classes=6)
    by_class = np.array([0.0, 0.5, 1.0, 2.0, 3.0, 7.0])
    classifier = toy.build_linear(outputs=6, kernel_regularizer=keras.regularizers.L2(0.1))
    penalty = 0.1 * np.sum(classifier.get_weights()[0] ** 2)
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
    weights = (
        {"class_weight": dict(enumerate(by_class))}
        if kind == "class"
        else {"sample_weight": by_class[y]}
    )
    batch, outputs, logs = run_first_step(toy.build_wrapper(classifier, loss=loss), x, y, **weights)
    weighted = batch.labels * by_class
    divisor = {"sum": 1, "sum_over_batch_size": 6, "mean_with_sample_weight": weighted.sum()}
    expected = -(weighted * toy.compute_log_softmax(outputs)).sum() / divisor[reduction] + penalty
    assert logs["loss"] == pytest.approx(expected, rel=1e-4)


def compute_mean_loss(y, probabilities):
    return ops.mean(losses.sparse_categorical_crossentropy(ops.squeeze(y), probabilities))


class Summed(losses.Loss):
    def call(self, y, probabilities):
        return ops.sum(losses.sparse_categorical_crossentropy(y, probabilities))


@pytest.mark.parametrize(
    ("loss", "divisor"),
    [pytest.param(compute_mean_loss, 6, marks=pytest.mark.core), (Summed(), 1)],
    ids=["mean", "sum"],
)
def test_loss_that_returns_one_value_has_the_value_and_gradient_of_one_for_each_sample(
    loss, divisor
):
    (x, y), by_class = toy.generate_data(6, classes=6), np.array([0.0, 0.5, 1.0, 2.0, 3.0, 7.0])
    classifier = toy.build_linear(outputs=6, activation="softmax")
    kernel, bias = classifier.get_weights()
    if keras.backend.backend() == "tensorflow":  # whose losses reach behind a saturated softmax
        classifier.set_weights([kernel := 30 * kernel, bias])
    model = toy.build_wrapper(classifier, loss=loss, optimizer=keras.optimizers.SGD(1.0))
    batch, outputs, logs = run_first_step(model, x, y, sample_weight=by_class[y])
    inputs, weighted = batch.images.reshape(6, -1) / 128 - 1, batch.labels * by_class / divisor
    assert logs["loss"] == pytest.approx(
        -(weighted * toy.compute_log_softmax(inputs @ kernel)).sum(), 1e-4
    )
    gradient = inputs.T @ (outputs * weighted.sum(axis=1, keepdims=True) - weighted)
    np.testing.assert_allclose(classifier.get_weights()[0], kernel - gradient, atol=1e-3)


def test_loss_of_the_whole_batch_gets_mixed_labels_or_is_refused():
    def dice(y, p):
        return 1 - ops.mean(2 * ops.sum(y * p, axis=0) / ops.sum(y + p, axis=0))

    x, y = toy.generate_data(9)
    model = toy.build_wrapper(toy.build_linear(activation="softmax"), loss=dice)
    batch, outputs, logs = run_first_step(model, x, ONE_HOT[y])
    assert logs["loss"] == pytest.approx(float(dice(batch.labels, outputs)), rel=1e-5)
    toy.compile_model(model, loss=lambda y, p: dice(ops.one_hot(ops.cast(y, "int32"), 3), p))
    with pytest.raises(ValueError, match="Return one value per sample"):
        toy.fit_model(model, x, y)


def test_ignored_class_adds_nothing():
    x, y = toy.generate_data(8)
    y[:2] = -1
    loss = losses.SparseCategoricalCrossentropy(True, ignore_class=-1, reduction="sum")
    batch, outputs, logs = run_first_step(toy.build_wrapper(loss=loss), x, y)
    assert logs["loss"] == pytest.approx(
        -(batch.labels * toy.compute_log_softmax(outputs)).sum(), rel=1e-4
    )


def test_two_mixings_in_a_sample_mix_labels_as_they_mix_pixels():
    from keras_selectaugment import augment

    y = np.arange(6)
    x = np.broadcast_to(40.0 * y[:, None, None, None], (6, *toy.SHAPE)).astype("float32")
    chain = keras.Sequential([augment.CutMix(), augment.MixUp()])
    model = toy.build_wrapper(toy.build_linear(outputs=6), chain, base_augmentation="mixup")
    batch = model.select(x, y)
    np.testing.assert_allclose(
        batch.images.mean(axis=(1, 2, 3)), batch.labels @ (40.0 * y), rtol=1e-4
    )
    assert (batch.labels > 0).sum(axis=1).max() > 2


def score_unmixed(task, y, outputs):
    y, outputs = (ops.convert_to_tensor(np.float32(array)) for array in (y, outputs))
    targets = task.build_targets(y, labels_kept(y))
    return keras.tree.map_structure(
        ops.convert_to_numpy, task.compute_class_scores(targets, outputs)
    )


def test_multi_label_score_weights_a_present_label_as_much_as_all_absent_labels():
    task = Classification(output_count=4, is_sparse=False, is_independent=True, from_logits=False)
    scores = score_unmixed(task, [[0, 1, 1, 0], [1, 1, 1, 1]], [[0.1, 1, 0.2, 0.3]] * 2)
    expected = [0.9, 0.5, 0.1, 1, 0.2, 0.3]
    np.testing.assert_allclose(scores.value[scores.weight > 0], expected, atol=1e-6)
    assert scores.classes.tolist() == [[1, 1, 2, 1], [0, 1, 2, 3]]
    assert scores.is_correct[scores.weight > 0].tolist() == [1, 0.5, 0, 1, 0, 0]


def test_multi_label_sample_without_labels_counts_as_one_measurement():
    task = Classification(output_count=4, is_sparse=False, is_independent=True, from_logits=False)
    scores = score_unmixed(task, [[0, 0, 0, 0]], [[0.1, 0.1, 0.3, 0.3]])
    assert scores.weight.sum() == 1 and scores.classes.tolist() == [[0, 1, 2, 3]]
    assert (scores.weight * scores.value).sum() == pytest.approx(0.8)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:.*from_logits")
@pytest.mark.parametrize(("activation", "from_logits"), [("sigmoid", False), ("softmax", True)])
def test_mismatched_head_is_scored_by_the_probabilities_that_it_learns(activation, from_logits):
    network, (x, y) = toy.build_linear(activation=activation), toy.generate_data(6)
    network.compile(loss=losses.SparseCategoricalCrossentropy(from_logits))
    task = infer_task(network, y, network(x), (8, 8))
    value = score_unmixed(task, y, toy.predict(network, x)).value[:, 0]
    expected = ops.convert_to_numpy(ops.exp(-losses.sparse_categorical_crossentropy(y, network(x))))
    np.testing.assert_allclose(value, expected, rtol=1e-4)


def test_validation_labels_out_of_range_are_refused():
    x, y = toy.generate_data(6)
    with pytest.raises(ValueError, match="validation data: The label 3 is out of range"):
        toy.fit_model(toy.build_wrapper(), x, y, validation_data=(x, y + 1))
