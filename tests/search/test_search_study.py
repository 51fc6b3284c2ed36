import numpy as np
import optuna
import pytest
from optuna.trial import TrialState

from keras_selectaugment.search import Settings, plot_operations, plot_rewards
from keras_selectaugment.search.child import Score
from keras_selectaugment.search.space import (
    concatenate_policies,
    get_best_trials,
    get_finished_trials,
    get_trial_policy,
)
from keras_selectaugment.search.study import open_study, run_trials, select_study_dataset


def compute_mean_probability(policy, on_midpoint=None):
    accuracy = np.mean([operation[1] for sub_policy in policy for operation in sub_policy])
    if on_midpoint:
        on_midpoint(accuracy)
    return Score(accuracy, 0.0)


def run_search(trials, study=None, reward=compute_mean_probability, **options):
    study = study or optuna.create_study(direction="maximize")
    run_trials(study, reward, trials, Settings(**{"sampler": "random", **options}))
    return study


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path / 'study.db'}"


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_resumed_search_equals_an_uninterrupted_search(url, sampler):
    for trials in (3, 12, 12):
        study = run_search(trials, open_study(url, "a", Settings()), sampler=sampler)
    policies = [tuple(get_trial_policy(trial)) for trial in study.trials]
    assert policies == [
        tuple(get_trial_policy(trial)) for trial in run_search(12, sampler=sampler).trials
    ]
    assert len(set(policies)) == 12


def test_seed_changes_the_proposals():
    assert run_search(1, seed=1).trials[0].params != run_search(1).trials[0].params


def test_interrupted_trial_is_not_counted():
    def raise_interrupt(policy, on_midpoint):
        raise KeyboardInterrupt

    study = run_search(2)
    with pytest.raises(KeyboardInterrupt):
        run_search(4, study, raise_interrupt)
    assert [trial.number for trial in get_finished_trials(run_search(4, study))] == [0, 1, 3, 4]


def test_best_trials_are_distinct_and_loss_breaks_ties():
    accuracies, losses = [0.5, 0.9, 0.7, 0.7, 0.1, 0.8, 0.7, 0.7], [0, 9, 4, 1, 0, 9, 3, 2]
    scores = map(Score, accuracies, losses)
    study = run_search(8, reward=lambda *_: next(scores))
    study.add_trial(study.trials[1])
    expected = [
        sub_policy
        for number in (1, 5, 3, 7, 6)
        for sub_policy in get_trial_policy(study.trials[number])
    ]
    assert concatenate_policies(get_best_trials(study)) == expected
    assert len(expected) == 25


def test_pruned_trials_are_counted_but_excluded_from_the_policy():
    study = run_search(14, prune=True)
    pruned = study.get_trials(states=[TrialState.PRUNED])
    assert len(study.trials) == 14
    assert pruned
    assert not {sub_policy for trial in pruned for sub_policy in get_trial_policy(trial)} & set(
        concatenate_policies(get_best_trials(study))
    )
    assert not run_search(14).get_trials(states=[TrialState.PRUNED])


def test_study_rejects_other_settings_or_data(url):
    run_search(1, open_study(url, "a", Settings(epochs=7)))
    with pytest.raises(ValueError, match="started with epochs=7"):
        open_study(url, "a", Settings(epochs=8))
    x, y = np.arange(20).reshape(-1, 1, 1) * 9, np.arange(20) % 2
    study = open_study(url, "a", Settings(epochs=7))
    dataset = select_study_dataset(study, x, y, Settings())
    for other_data in ((x[::-1], y), (x[:10], y[:10])):
        with pytest.raises(ValueError, match="other images"):
            select_study_dataset(study, *other_data, Settings())
    np.testing.assert_equal(
        select_study_dataset(study, x, y, Settings(seed=1)), dataset
    )  # The stored indices apply.
    assert len(open_study(url, "a", Settings(epochs=7)).trials) == 1
    assert not open_study(url, "b", Settings(epochs=8)).trials


def test_study_of_another_program_is_rejected_and_not_modified(url):
    optuna.create_study(storage=url, study_name="a").optimize(lambda _: 1.0, n_trials=1)
    with pytest.raises(ValueError, match="another program"):
        open_study(url, "a", Settings())
    assert optuna.load_study(storage=url, study_name="a").user_attrs == {}


def test_invalid_database_raises_value_error_and_is_not_modified(tmp_path, url, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    (tmp_path / "study.db").write_text("some notes of mine " * 100)
    with pytest.raises(ValueError, match="not a database"):
        open_study(url, "a", Settings())
    assert (tmp_path / "study.db").read_text() == "some notes of mine " * 100
    with pytest.raises(ValueError, match="sqlite:///"):
        open_study("study.db", "a", Settings())


def test_figures_plot_the_rewards_and_operation_frequencies():
    study = run_search(8)
    points, best, _ = plot_rewards(study).axes[0].lines
    np.testing.assert_allclose(points.get_ydata(), [100 * trial.value for trial in study.trials])
    assert best.get_ydata()[-1] == 100 * study.best_value
    axes = plot_operations(study).axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    all_values = [value for trial in study.trials for value in trial.params.values()]
    policy_operations = [
        operation[0]
        for sub_policy in concatenate_policies(get_best_trials(study))
        for operation in sub_policy
    ]
    for bars, values, total in zip(
        axes.containers, (all_values, policy_operations), (80, 50), strict=True
    ):
        np.testing.assert_allclose(bars.datavalues, [100 * values.count(n) / total for n in names])
