"""Arrays come in a new order in every epoch."""

import keras
import numpy as np
import pytest
import toy
from hypothesis import given
from hypothesis import strategies as st

from keras_selectaugment.backend import feeding
from keras_selectaugment.training.fit import inputs
from keras_selectaugment.training.shuffling import Shuffler

SAMPLE_COUNT = 12


def list_batches(shuffler, epoch):
    shuffler.set_epoch(epoch)
    return [shuffler.get_batch_indices(index) for index in range(len(shuffler))]


@given(st.integers(20, 60), st.integers(1, 25), st.none() | st.integers(1, 70), st.integers(0, 99))
def test_each_pass_has_each_sample_once_and_depends_only_on_seed_and_epoch(
    count, size, steps, seed
):
    shuffler = Shuffler(count, size, seed, steps)
    epochs = [list_batches(shuffler, epoch) for epoch in range(2 * shuffler.steps_per_pass)]
    assert {len(batches) for batches in epochs} == {min(steps or count, -(-count // size))}
    assert max(len(batch) for batches in epochs for batch in batches) == min(size, count)
    passes = np.concatenate([batch for batches in epochs for batch in batches]).reshape(-1, count)
    assert (np.sort(passes) == np.arange(count)).all()
    assert len(np.unique(passes, axis=0)) == len(passes)
    toy.assert_same(list_batches(Shuffler(count, size, seed, steps), 1), epochs[1])
    assert (np.concatenate(list_batches(Shuffler(count, size, seed + 1), 0)) != passes[0]).any()


def test_drop_remainder_omits_only_the_partial_batch():
    complete, dropped = (list_batches(Shuffler(11, 4, 0, None, drop), 3) for drop in (False, True))
    assert list(map(len, complete)) == [4, 4, 3]
    toy.assert_same(dropped, complete[:2])


class Recorder(keras.metrics.Metric):
    """Each step's logs hold its batch: every image's number, label and weight."""

    def __init__(self):
        super().__init__(name="batch")
        self.seen = self.add_variable((3, 4), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        weights = keras.ops.ones_like(y_pred[:, 0]) if sample_weight is None else sample_weight
        columns = y_pred[:, 0], y_true, weights
        self.seen.assign(keras.ops.stack([keras.ops.cast(c, "float32") for c in columns]))

    def result(self):
        return {f"{i} {j}": self.seen[i, j] for i in range(3) for j in range(4)}


@pytest.mark.smoke
def test_fit_reshuffles_and_keeps_labels_and_weights_aligned():
    x = np.broadcast_to(np.arange(16.0)[:, None, None, None], (16, 2, 2, 3))
    y, by_class = np.arange(16) % 3, {0: 2.0, 2: 5.0}
    classifier = keras.Sequential([keras.Input((2, 2, 3)), keras.layers.GlobalMaxPooling2D()])
    classifier.add(keras.layers.Dense(3, kernel_initializer="identity"))
    model = toy.build_wrapper(
        classifier,
        "mixup",
        "none",
        optimizer=keras.optimizers.SGD(0.0),
        weighted_metrics=[Recorder()],
    )
    steps = []

    def record_batch(batch, logs):
        steps.append([[logs[f"{i} {j}"] for j in range(4)] for i in range(3)])

    def epochs(sample_count=SAMPLE_COUNT, **settings):
        steps.clear()
        watch = keras.callbacks.LambdaCallback(on_train_batch_end=record_batch)
        model.fit(
            x[:sample_count], y[:sample_count], 4, 2, verbose=0, callbacks=[watch], **settings
        )
        indices, labels, weights = np.array(steps).transpose(1, 0, 2).reshape(3, 2, SAMPLE_COUNT)
        assert (np.sort(indices) == np.arange(SAMPLE_COUNT)).all() and (labels == indices % 3).all()
        return indices, weights

    plain, _ = epochs()
    split, weights = epochs(16, validation_split=0.25, sample_weight=np.arange(16) + 0.5)
    np.testing.assert_array_equal(weights, split + 0.5)
    class_weighted, weights = epochs(class_weight=by_class)
    np.testing.assert_array_equal(weights, np.array([2, 1, 5])[class_weighted.astype(int) % 3])
    assert len(np.unique([*plain, *split, *class_weighted], axis=0)) == 6
    assert (epochs(shuffle=False)[0] == np.arange(SAMPLE_COUNT)).all()
    model.selection.set_progress(step=0)
    np.testing.assert_array_equal(epochs()[0], plain)


@pytest.mark.tensorflow
@pytest.mark.parametrize("shuffle", [False, True])
def test_tpu_gets_a_static_batch_size_and_every_sample(shuffle, monkeypatch):
    monkeypatch.setattr(feeding, "needs_static_batch_size", lambda: True)
    arrays = np.zeros((10, *toy.SHAPE)), np.arange(10)
    fit_kwargs = inputs.bind_arguments(keras.Model().fit, (*arrays, 4), {"shuffle": shuffle})
    dataset = inputs.shuffle_arrays(fit_kwargs, seed=0)[0]["x"]
    assert dataset.element_spec[0].shape == (4, *toy.SHAPE)
    labels = np.concatenate([y for _, y in dataset])
    assert len(labels) == 12 and sorted(labels[:10]) == list(range(10))
    assert (labels[:10] != np.arange(10)).any() == shuffle
