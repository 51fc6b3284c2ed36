"""Keras layers that augment a batch, with random parameters for each image."""

from keras_selectaugment.augment.adapters.function import NAMED
from keras_selectaugment.augment.base import Augmentation
from keras_selectaugment.augment.choice import RandomChoice
from keras_selectaugment.augment.mixing import CutMix, MixUp
from keras_selectaugment.augment.pixel_range import standardized_range
from keras_selectaugment.augment.policies.layers import AutoAugment, RandAugment, TrivialAugment
from keras_selectaugment.augment.policies.tables import OPERATIONS, load_policy, save_policy
from keras_selectaugment.augment.spatial import Cutout, FlipCrop, RandomErasing, RandomResizedCrop
from keras_selectaugment.augment.targets import Augmented
from keras_selectaugment.augment.tuned.layer import Tuned

__all__ = [
    "NAMED",
    "OPERATIONS",
    "Augmentation",
    "Augmented",
    "AutoAugment",
    "CutMix",
    "Cutout",
    "FlipCrop",
    "MixUp",
    "RandAugment",
    "RandomChoice",
    "RandomErasing",
    "RandomResizedCrop",
    "TrivialAugment",
    "Tuned",
    "load_policy",
    "save_policy",
    "standardized_range",
]
