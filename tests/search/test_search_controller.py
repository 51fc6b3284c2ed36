import datetime

import numpy as np
import optuna
import pytest
from keras import ops
from optuna.trial import TrialState

from keras_selectaugment.search import PPOSampler, space
from keras_selectaugment.search.child import take_snapshot
from keras_selectaugment.search.samplers import (
    ENTROPY_WEIGHT,
    TRIALS_PER_UPDATE,
    Controller,
    compute_ppo_loss,
)

OPTIMUM = np.random.default_rng(5).integers(space.CHOICE_SIZES)


def compute_match_fraction(choices):
    return np.mean(np.asarray(choices) == OPTIMUM, axis=-1)


def run_trial(trial):
    space.suggest_policy(trial)
    return compute_match_fraction(space.encode_params(trial.params))


def flatten_weights(controller):
    return np.concatenate([w.ravel() for w in controller.network.get_weights()])


def create_trial(completion_seconds, choices, value, state=TrialState.COMPLETE):
    trial = optuna.create_trial(
        params=space.decode_params(choices),
        distributions=space.DISTRIBUTIONS,
        value=value,
        state=state,
    )
    trial.datetime_start = datetime.datetime(2020, 1, 1)
    trial.datetime_complete = trial.datetime_start + datetime.timedelta(seconds=completion_seconds)
    return trial


@pytest.fixture(scope="module")
def shared_controller():
    controller = Controller(seed=0)
    return controller, take_snapshot(controller.network)


@pytest.fixture
def controller(shared_controller):
    controller, restore_initial_state = shared_controller
    restore_initial_state()
    controller.baseline = None
    return controller


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected_objective"),
    [(1.1, 2, 2.2), (2, 1, 1.2), (2, -1, -2), (0.5, -1, -0.8)],
)
def test_loss_matches_the_clipped_ppo_objective(ratio, advantage, expected_objective):
    uniform = np.full((1, 1, 16), -np.log(16), "float32")
    targets = np.array([[[3, -np.log(16 * ratio), advantage]]], "float32")
    loss = ops.convert_to_numpy(compute_ppo_loss(targets, uniform))
    assert loss.item() == pytest.approx(-expected_objective - ENTROPY_WEIGHT * np.log(16), abs=2e-6)


def test_initial_controller_samples_every_value(controller):
    assert 0.099 < np.abs(flatten_weights(controller)).max() <= 0.1
    choices = controller.sample_choices(300, np.random.default_rng(0))
    for values, size in zip(choices.T, space.CHOICE_SIZES, strict=True):
        assert set(values) == set(range(size))


def test_choice_affects_only_later_choices(controller):
    choices = np.zeros((2, 30), "int32")
    choices[1, 12] = 5
    first, second = controller.network.predict_on_batch(choices)
    np.testing.assert_allclose(first[:13], second[:13], atol=1e-6)
    assert np.abs(first[13] - second[13]).max() > 1e-3


@pytest.mark.slow
def test_controller_finds_a_planted_optimum_under_noise(controller):
    rng, sampled_rewards = np.random.default_rng(0), []
    for _ in range(2000 // TRIALS_PER_UPDATE):
        choices = controller.sample_choices(TRIALS_PER_UPDATE, rng)
        sampled_rewards.extend(compute_match_fraction(choices))
        controller.update_weights(
            choices, compute_match_fraction(choices) + rng.normal(0, 0.03, TRIALS_PER_UPDATE)
        )
    random_search = compute_match_fraction(rng.integers(space.CHOICE_SIZES, size=(2000, 30)))
    assert np.mean(sampled_rewards[-200:]) > max(8 * random_search.mean(), random_search.max())


@pytest.mark.core
def test_new_sampler_reproduces_the_state_of_the_original():
    study = optuna.create_study(direction="maximize", sampler=PPOSampler(seed=3))
    untrained = flatten_weights(study.sampler.controller)
    study.optimize(run_trial, n_trials=2 * TRIALS_PER_UPDATE + 1)
    resumed = optuna.create_study(direction="maximize", sampler=PPOSampler(seed=3))
    resumed.add_trials(study.trials[:-1])
    resumed.optimize(run_trial, n_trials=1)
    assert resumed.trials[-1].params == study.trials[-1].params
    trained = flatten_weights(study.sampler.controller)
    np.testing.assert_array_equal(flatten_weights(resumed.sampler.controller), trained)
    assert np.abs(trained - untrained).max() > 1e-3


def test_sampler_processes_each_finished_trial_once_in_completion_order(controller):
    choices = np.random.default_rng(0).integers(
        space.CHOICE_SIZES, size=(2 * TRIALS_PER_UPDATE, 30)
    )
    rewards = np.linspace(0.3, 0.9, 2 * TRIALS_PER_UPDATE)
    trials = [create_trial(i, choices[i], -rewards[i]) for i in range(2 * TRIALS_PER_UPDATE)]
    trials[4] = create_trial(4, choices[4], -1.0, TrialState.PRUNED)
    rewards[4] = rewards[0]
    study, sampler = optuna.create_study(direction="minimize"), PPOSampler(seed=0)
    study.ask()  # Never finished.
    study.add_trial(create_trial(0, choices[0], None, TrialState.FAIL))
    for trial in trials[1:] + trials[:1]:  # The last one added has the earliest timestamp.
        study.add_trial(trial)
        sampler.update_controller(study)
    controller.update_weights(choices[:TRIALS_PER_UPDATE], rewards[:TRIALS_PER_UPDATE])
    controller.update_weights(choices[TRIALS_PER_UPDATE:], rewards[TRIALS_PER_UPDATE:])
    np.testing.assert_array_equal(flatten_weights(sampler.controller), flatten_weights(controller))


def test_baseline_is_an_exponential_moving_average(controller):
    choices = np.zeros((TRIALS_PER_UPDATE, 30))
    controller.update_weights(choices, np.full(TRIALS_PER_UPDATE, 0.5))
    controller.update_weights(choices, np.ones(TRIALS_PER_UPDATE))
    assert controller.baseline == pytest.approx(1 - 0.5 * 0.95**TRIALS_PER_UPDATE)
