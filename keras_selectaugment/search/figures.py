"""Plots of a search."""

from collections import Counter

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna import Study
from optuna.trial import FrozenTrial, TrialState

from keras_selectaugment.augment.policies.tables import OPERATIONS
from keras_selectaugment.search import space


def _get_reward_points(trials: list[FrozenTrial]) -> tuple[list[int], list[float]]:
    """Return the trial numbers and the rewards in percent."""
    return [trial.number for trial in trials], [100 * trial.values[0] for trial in trials]


def plot_rewards(study: Study) -> Figure:
    """Plot the rewards of `search_policy`'s `study`, their running maximum, and the five best."""
    trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    trial_numbers, rewards = _get_reward_points(trials)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(trial_numbers, rewards, ".", color="grey", label="trial")
    axes.step(trial_numbers, np.maximum.accumulate(rewards), where="post", label="best so far")
    axes.plot(*_get_reward_points(space.get_best_trials(study)), "o", label="in the policy")
    axes.set(xlabel="Trial", ylabel="Validation accuracy (%)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def plot_operations(study: Study) -> Figure:
    """Plot each operation's frequency in all trials of `search_policy`'s `study` and its policy."""
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    positions = np.arange(len(OPERATIONS))
    for offset, label, trials in (
        (-0.2, "all trials", space.get_finished_trials(study)),
        (0.2, "policy", space.get_best_trials(study)),
    ):
        policy = space.concatenate_policies(trials)
        counts = Counter(name for sub_policy in policy for name, _, _ in sub_policy)
        percentages = [100 * counts[name] / counts.total() for name in OPERATIONS]
        axes.barh(positions + offset, percentages, height=0.4, label=label)
    axes.set_yticks(positions, OPERATIONS)
    axes.invert_yaxis()
    axes.set_xlabel("Frequency (% of operations)")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure
