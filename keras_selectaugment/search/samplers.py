"""The Optuna samplers that propose policies: the PPO controller, TPE and random search."""

from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from keras_selectaugment.search.controller import TRIALS_PER_UPDATE, Controller
from keras_selectaugment.search.space import DISTRIBUTIONS, decode_params, encode_params

SAMPLER_NAMES = ("ppo", "tpe", "random")


def get_finished_trials(study: Study) -> list[FrozenTrial]:
    """Return the complete and pruned trials. A killed worker's trial remains `RUNNING`."""
    return study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))


class PPOSampler(BaseSampler):
    """AutoAugment's LSTM controller as an Optuna sampler, for `search.space.suggest_policy`.

    The sampler stores no state outside the study. The controller's weights are a function of
    `seed` and of the finished trials in order of completion, so a resumed search and every worker
    compute the same weights. It is not thread-safe: use one sampler for each process.

    Args:
        seed: The seed of the initial weights and of the proposals.

    Example:

    ```python
    from keras_selectaugment.search.space import suggest_policy

    study = optuna.create_study(direction="maximize", sampler=PPOSampler(seed=0))
    study.optimize(lambda trial: train_and_evaluate(suggest_policy(trial)), n_trials=60)
    ```
    """

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self.controller = Controller(seed)
        self._processed_trial_numbers: list[int] = []

    def update_controller(self, study: Study) -> None:
        """Train the controller on each full batch of finished trials that it has not processed."""
        trials = sorted(
            get_finished_trials(study), key=lambda trial: (trial.datetime_complete, trial.number)
        )
        trial_numbers = [trial.number for trial in trials]
        processed_count = len(self._processed_trial_numbers)
        if trial_numbers[:processed_count] != self._processed_trial_numbers:
            # Clock skew between workers has inserted a trial before the processed ones.
            self.controller = Controller(self.seed)
            self._processed_trial_numbers, processed_count = [], 0
        sign = 1 if study.direction == StudyDirection.MAXIMIZE else -1
        for start in range(processed_count, len(trials) - TRIALS_PER_UPDATE + 1, TRIALS_PER_UPDATE):
            batch = trials[start : start + TRIALS_PER_UPDATE]
            values = [
                trial.value if trial.state == TrialState.COMPLETE else None for trial in batch
            ]
            rewards = sign * np.array(values, float)
            valid_mask = np.isfinite(rewards)
            if valid_mask.any():  # A pruned trial gets the minimum reward of its batch.
                rewards[~valid_mask] = rewards[valid_mask].min()
                choices = np.array([encode_params(trial.params) for trial in batch])
                self.controller.update_weights(choices, rewards)
            self._processed_trial_numbers += [trial.number for trial in batch]

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return DISTRIBUTIONS

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        self.update_controller(study)
        rng = np.random.default_rng([self.seed, trial.number])
        return decode_params(self.controller.sample_choices(1, rng)[0])

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise ValueError(
            "`PPOSampler` samples only the parameters of `search.space.suggest_policy`. "
            f"Received: param_name={param_name!r}"
        )


def get_trial_sampler(study: Study, name: str, seed: int, trial_number: int) -> BaseSampler:
    """Return the sampler called `name` for one trial of `study`.

    Optuna's built-in samplers get a new seed for each trial. With one seed for the whole search,
    every worker and every resumed search would repeat the same proposals.
    """
    if name == "ppo":
        return study.sampler if isinstance(study.sampler, PPOSampler) else PPOSampler(seed)
    trial_seed = int(np.random.SeedSequence([seed, trial_number]).generate_state(1)[0])
    return TPESampler(seed=trial_seed) if name == "tpe" else RandomSampler(seed=trial_seed)
