import random

import keras
import numpy as np
import pytest

from keras_selectaugment.search import Settings
from keras_selectaugment.search.ablations import random_policy
from keras_selectaugment.search.child import (
    IDENTITY_POLICY,
    ChildNetwork,
    build_fast_reward,
    build_scratch_reward,
    split_dataset,
)

INVERT_POLICY = 5 * [(("invert", 1.0, 0), ("invert", 0.0, 0))]


def build_child(shape=(10, 14, 1), **options):
    """Return a child for a dark and a bright class, which inverting the pixels swaps."""
    y = np.arange(60) % 2
    x = np.random.default_rng(0).integers(0, 100, (60, *shape)) + 155 * y.reshape(-1, 1, 1, 1)
    settings = Settings(**{"epochs": 8, "batch_size": 8, **options})
    return ChildNetwork(split_dataset(x, y, settings), settings)


@pytest.mark.core
def test_scratch_reward_detects_a_harmful_policy_and_compiles_once(monkeypatch):
    traces, augment_batch = [], ChildNetwork._augment_batch
    monkeypatch.setattr(
        ChildNetwork, "_augment_batch", lambda *args: traces.append(1) or augment_batch(*args)
    )
    child = build_child()
    train_step = child.model.train_step
    child.model.train_step = lambda *args: traces.append(2) or train_step(*args)
    compute_reward, midpoint_accuracies = build_scratch_reward(child), []
    identity_score = compute_reward(IDENTITY_POLICY, None)
    initial_traces = list(traces)
    assert identity_score.accuracy == 1
    assert compute_reward(INVERT_POLICY, midpoint_accuracies.append).accuracy == 0
    assert midpoint_accuracies == [0]
    # Neither an earlier trial nor the midpoint evaluation affects the score.
    assert compute_reward(IDENTITY_POLICY, midpoint_accuracies.append) == identity_score
    assert traces == initial_traces
    assert set(traces) == {1, 2}


def test_fast_reward_fine_tunes_from_one_shared_state():
    child = build_child(epochs=20)
    compute_reward = build_fast_reward(child)
    identity_score = compute_reward(IDENTITY_POLICY, None)
    assert identity_score.accuracy == 1
    assert compute_reward(INVERT_POLICY, None).loss > 2 * identity_score.loss
    assert compute_reward(IDENTITY_POLICY, None) == identity_score
    assert int(child.model.optimizer.iterations.numpy()) == 120 + 6


def test_identity_policy_feeds_every_sample_unchanged_once_per_epoch():
    child, batches = build_child((10, 14, 4)), []
    child.model.train_on_batch = lambda x, y: batches.append((keras.ops.convert_to_numpy(x), y))
    child.train(IDENTITY_POLICY, np.ones(6))
    inputs = sorted((x.tobytes(), y) for batch in batches for x, y in zip(*batch, strict=True))
    samples = zip(child.dataset.x_train.astype("float32"), child.dataset.y_train, strict=True)
    assert inputs == sorted((x.tobytes(), y) for x, y in samples)


def test_seed_determines_initial_weights_and_preserves_global_random_state():
    state = random.getstate()
    initial_kernel = build_child().model.get_weights()[0]
    assert random.getstate() == state
    keras.utils.set_random_seed(123)
    np.testing.assert_array_equal(build_child().model.get_weights()[0], initial_kernel)
    assert not np.array_equal(build_child(seed=1).model.get_weights()[0], initial_kernel)


def test_diverged_child_has_zero_accuracy_and_infinite_loss():
    child = build_child()
    child.model.set_weights([np.nan * weight for weight in child.model.get_weights()])
    assert child.evaluate() == (0, np.inf)


def test_channels_first_images_keep_their_layout():
    keras.config.set_image_data_format("channels_first")
    child, batches = build_child((3, 10, 14)), []
    child.model.train_on_batch = lambda x, y: batches.append(tuple(x.shape))
    child.train(INVERT_POLICY, np.ones(1))
    assert child.dataset.x_train.shape[1:] == (10, 14, 3)
    assert batches == [(8, *child.model.input_shape[1:])] == [(8, 3, 10, 14)]


@pytest.mark.slow
def test_wrn_40_2_child_trains():
    child = build_child((12, 12, 3), child="wrn-40-2", flip=True, padding=1)
    assert sum(np.prod(w.shape) for w in child.model.trainable_weights) == 2_243_546 - 8 * 129
    compute_reward = build_scratch_reward(child)
    assert compute_reward(IDENTITY_POLICY, None).accuracy == 1
    assert np.isfinite(compute_reward(random_policy(5), None).loss)
