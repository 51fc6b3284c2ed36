"""Policies as trials: vectors of 30 integer choices (Cubuk et al. 2019, section 3)."""

from collections.abc import Mapping, Sequence

import numpy as np
from optuna import Study, Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from keras_selectaugment.augment.policies.tables import OPERATIONS, Policy

SUB_POLICY_COUNT = 5
BEST_TRIAL_COUNT = 5  # The number of policies that are concatenated into the result.
_OPERATION_FIELDS = {
    "operation": CategoricalDistribution(OPERATIONS),
    "tenths": IntDistribution(0, 10),  # The probability, multiplied by 10.
    "level": IntDistribution(0, 9),
}
CHOICES_PER_SUB_POLICY = 2 * len(_OPERATION_FIELDS)

# Studies store these parameter names, such as "4.1.level".
DISTRIBUTIONS: dict[str, BaseDistribution] = {
    f"{sub_policy_index}.{operation_index}.{field}": distribution
    for sub_policy_index in range(SUB_POLICY_COUNT)
    for operation_index in range(2)
    for field, distribution in _OPERATION_FIELDS.items()
}
# The number of values of each choice.
CHOICE_SIZES = np.tile([len(OPERATIONS), 11, 10], 2 * SUB_POLICY_COUNT)


def decode_policy(choices: Sequence[int] | np.ndarray) -> Policy:
    """Convert integer choices, six for each sub-policy, to a policy."""
    return [
        tuple((OPERATIONS[index], tenths / 10, level) for index, tenths, level in sub_policy)
        for sub_policy in np.reshape(choices, (-1, 2, len(_OPERATION_FIELDS))).tolist()
    ]


def encode_params(params: Mapping[str, object]) -> list[int]:
    return [int(each.to_internal_repr(params[name])) for name, each in DISTRIBUTIONS.items()]


def decode_params(choices: Sequence[int] | np.ndarray) -> dict[str, object]:
    pairs = zip(DISTRIBUTIONS, choices, strict=True)
    return {name: DISTRIBUTIONS[name].to_external_repr(choice) for name, choice in pairs}


def get_trial_policy(trial: Trial | FrozenTrial) -> Policy:
    return decode_policy(encode_params(trial.params))


def suggest_policy(trial: Trial) -> Policy:
    """Request every parameter of a policy from the sampler of `trial`."""
    for name, distribution in DISTRIBUTIONS.items():
        if isinstance(distribution, IntDistribution):
            trial.suggest_int(name, distribution.low, distribution.high)
        else:
            trial.suggest_categorical(name, OPERATIONS)
    return get_trial_policy(trial)


def get_finished_trials(study: Study) -> list[FrozenTrial]:
    """Return the complete and pruned trials. A killed worker's trial remains `RUNNING`."""
    return study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED))


def get_best_trials(study: Study) -> list[FrozenTrial]:
    """Return the five best trials with distinct policies. Validation loss breaks ties."""
    trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    trials_by_choices: dict[tuple[int, ...], FrozenTrial] = {}
    for trial in sorted(trials, key=lambda trial: (-trial.values[0], trial.user_attrs["loss"])):
        trials_by_choices.setdefault(tuple(encode_params(trial.params)), trial)
    return list(trials_by_choices.values())[:BEST_TRIAL_COUNT]


def concatenate_policies(trials: list[FrozenTrial]) -> Policy:
    return [sub_policy for trial in trials for sub_policy in get_trial_policy(trial)]
