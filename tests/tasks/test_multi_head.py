"""Networks with several outputs."""

import keras
import numpy as np
import pytest
import toy
from keras import layers, ops

from keras_selectaugment.augment.base import labels_kept
from keras_selectaugment.tasks.inference import infer_task

X, Y = toy.generate_data(9)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def build_network(pack):
    image = keras.Input(toy.SHAPE)
    features = toy.build_linear(outputs=5)(image)
    heads = {"b": layers.Dense(3, name="b")(features), "a": layers.Dense(2, name="a")(features)}
    return keras.Model(image, pack(heads))


def to_list(entries):
    return [entries["b"], entries["a"]]


@pytest.mark.parametrize(
    ("pack_outputs", "pack_targets"),
    [(to_list, to_list), pytest.param(to_list, dict, marks=pytest.mark.smoke), (dict, dict)],
)
def test_each_head_gets_its_mixed_loss_and_logs_it(pack_outputs, pack_targets):
    model = toy.build_wrapper(
        build_network(pack_outputs),
        loss=pack_targets({"b": LOSS, "a": LOSS}),
        loss_weights=pack_targets({"b": 1.0, "a": 0.25}),
    )
    y = pack_targets({"b": Y, "a": Y % 2})
    batch = model.select(X, y)
    labels, outputs = (
        entries if isinstance(entries, dict) else dict(zip("ba", entries, strict=True))
        for entries in (batch.labels, model(batch.images))
    )
    assert labels["a"].max(axis=1).min() < 0.99
    expected = {k: -(labels[k] * toy.compute_log_softmax(outputs[k])).sum(1).mean() for k in "ab"}
    logs = toy.fit_model(model, X, y, batch_size=9)
    assert [*logs["a_loss"], *logs["b_loss"]] == pytest.approx(list(expected.values()), rel=1e-4)
    assert logs["loss"][0] == pytest.approx(expected["b"] + 0.25 * expected["a"], rel=1e-4)


def test_scores_have_disjoint_classes_and_each_heads_chance_level():
    network = build_network(to_list)
    network.compile(loss=[LOSS, "mse"])
    y = [Y, np.stack([Y, -Y], axis=1).astype("float32")]
    task = infer_task(network, y, network(X), (8, 8))
    assert task.class_heads.tolist() == [0, 0, 0, 1, 2] and not task.can_mix
    y = [ops.convert_to_tensor(targets) for targets in y]
    outputs = [ops.zeros((9, 3)), y[1]]
    scores = task.compute_class_scores(task.build_targets(y, labels_kept(X)), outputs)
    assert np.array(scores.classes).tolist() == [[label, 3, 4] for label in Y]
    np.testing.assert_allclose(scores.value, [[1 / 3, 1, 1]] * 9, rtol=1e-6)
    assert np.array(scores.chance)[0, 0] == pytest.approx(1 / 3)
