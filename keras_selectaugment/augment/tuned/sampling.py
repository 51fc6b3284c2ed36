"""The names of `Tuned`'s operations, and the sampling of their magnitudes.

Magnitudes are float32 `(B, operations)`, from 0 to 1. A magnitude of 0 skips the operation.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_selectaugment.augment.policies.tables import RAND_AUGMENT_OPERATIONS, WARPS
from keras_selectaugment.rng import Tensor, sample_uniform_pair

TUNABLE = (*RAND_AUGMENT_OPERATIONS, "erase")
FLIPS = ("mirror", "upside_down", "transpose")
GEOMETRIC_OPERATIONS = (*WARPS, "zoom", "shift", *FLIPS)
MIXING_OPERATIONS = ("mixup", "cutmix")
NAMES = (*TUNABLE, "zoom", "shift", *FLIPS, *MIXING_OPERATIONS)
CONTINUOUS_OPERATIONS = (*TUNABLE, "zoom")  # their magnitude is uniform from 0 to the strength
# At magnitude 1, as fractions of the side: the maximum shift, and the part that a zoom crops off.
SHIFT, ZOOM = 1 / 8, 1 / 2
CLASS_BUCKETS = 1024  # tables by class are indexed by the class index modulo this number


class Settings(NamedTuple):
    strength: Tensor  # (operations,): the maximum magnitude, from 0 to 1
    rate: Tensor  # (operations,): the probability that a sample gets the operation
    spared: Tensor  # bool (CLASS_BUCKETS, operations): the classes that are excluded from it


def build_settings(settings: Mapping[str, Mapping], names: Sequence[str]) -> Settings:
    """Convert `Tuned.settings` to arrays with an entry for each of `names`."""
    strength, rate = np.zeros((2, len(names)), "float32")
    spared = np.zeros((CLASS_BUCKETS, len(names)), bool)
    for name, setting in settings.items():
        index = names.index(name)
        strength[index], rate[index] = setting["strength"], setting["rate"]
        spared[[class_index % CLASS_BUCKETS for class_index in setting["spared"]], index] = True
    return Settings(strength, rate, spared)


def build_name_mask(names: Collection[str], chosen_names: Collection[str]) -> np.ndarray:
    return np.array([name in chosen_names for name in names])


def sample_magnitudes(
    settings: Settings, exclusion_mask: Tensor, names: Collection[str], seed: Tensor
) -> Tensor:
    """Sample magnitudes, which are 0 where the bool `(B, operations)` `exclusion_mask` is True."""
    uniforms, fractions = sample_uniform_pair(seed, exclusion_mask, len(names))
    is_applied = ops.logical_and(ops.less(uniforms, settings.rate), ops.logical_not(exclusion_mask))
    fractions = ops.where(build_name_mask(names, CONTINUOUS_OPERATIONS), fractions, 1.0)
    return ops.where(is_applied, ops.multiply(settings.strength, fractions), 0.0)
