"""The search space: a policy as a vector of 30 integer choices (Cubuk et al. 2019, section 3)."""

from collections.abc import Mapping, Sequence

import numpy as np
from optuna import Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial

from keras_selectaugment.augment.policies.tables import OPERATIONS, Policy

SUB_POLICY_COUNT = 5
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
    """Convert the parameters of an Optuna trial to integer choices."""
    return [
        int(distribution.to_internal_repr(params[name]))
        for name, distribution in DISTRIBUTIONS.items()
    ]


def decode_params(choices: Sequence[int] | np.ndarray) -> dict[str, object]:
    """Convert integer choices to the parameters of an Optuna trial."""
    return {
        name: distribution.to_external_repr(choice)
        for (name, distribution), choice in zip(DISTRIBUTIONS.items(), choices, strict=True)
    }


def get_trial_policy(trial: Trial | FrozenTrial) -> Policy:
    """Return the policy that the parameters of `trial` specify."""
    return decode_policy(encode_params(trial.params))


def suggest_policy(trial: Trial) -> Policy:
    """Request every parameter of a policy from the sampler of `trial`."""
    for name, distribution in DISTRIBUTIONS.items():
        if isinstance(distribution, IntDistribution):
            trial.suggest_int(name, distribution.low, distribution.high)
        else:
            trial.suggest_categorical(name, OPERATIONS)
    return get_trial_policy(trial)
