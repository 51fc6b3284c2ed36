"""The policies of AutoAugment's ablations (Cubuk et al. 2019, section 5)."""

import numpy as np

from keras_selectaugment.augment.policies.tables import Policy
from keras_selectaugment.augment.validation import check_integer
from keras_selectaugment.search.space import CHOICE_SIZES, CHOICES_PER_SUB_POLICY, decode_policy


def random_policy(count: int = 25, seed: int = 0) -> Policy:
    """Sample `count` sub-policies with uniformly random operations, probabilities and levels."""
    check_integer("count", count, 1)
    sizes = CHOICE_SIZES[:CHOICES_PER_SUB_POLICY]
    return decode_policy(np.random.default_rng(seed).integers(sizes, size=(count, len(sizes))))


def randomize(policy: Policy, seed: int = 0) -> Policy:
    """Return a policy with the same operations, and uniformly sampled probabilities and levels."""
    return [
        tuple(
            (operation, probability, level)
            for (operation, _, _), (_, probability, level) in zip(original, sampled, strict=True)
        )
        for original, sampled in zip(policy, random_policy(len(policy), seed), strict=True)
    ]


def subset(policy: Policy, count: int, seed: int = 0) -> Policy:
    """Sample `count` sub-policies, in order. For one `seed`, a subset contains each smaller one."""
    if not 1 <= count <= len(policy):
        raise ValueError(
            f"Expected 1 to {len(policy)} sub-policies of this policy. Received: count={count}"
        )
    indices = np.random.default_rng(seed).permutation(len(policy))[:count]
    return [policy[index] for index in sorted(indices)]
