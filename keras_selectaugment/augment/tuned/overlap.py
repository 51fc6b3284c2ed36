"""The operations of `Tuned` that a base augmentation already applies."""

import keras
from keras import layers

from keras_selectaugment.augment.mixing import CutMix, MixUp
from keras_selectaugment.augment.policies.layers import AutoAugment, RandAugment, TrivialAugment
from keras_selectaugment.augment.spatial import Cutout, FlipCrop, RandomErasing, RandomResizedCrop
from keras_selectaugment.augment.tuned.sampling import TUNABLE
from keras_selectaugment.backend.private import flatten_layers

_POLICIES = AutoAugment, RandAugment, TrivialAugment, layers.RandAugment, layers.AugMix
_OPERATIONS_BY_LAYER: dict[tuple[type, ...], tuple[str, ...]] = {
    _POLICIES: tuple(name for name in TUNABLE if name != "erase"),
    (Cutout, RandomErasing, layers.RandomErasing): ("erase",),
    (MixUp, CutMix, layers.MixUp, layers.CutMix): ("mixup", "cutmix"),
    (layers.RandomTranslation, layers.RandomCrop): ("shift",),
    (RandomResizedCrop,): ("zoom", "shift"),
    (layers.RandomZoom,): ("zoom",),
    (layers.RandomRotation,): ("rotate",),
    (layers.RandomShear,): ("shear_x", "shear_y"),
    (layers.RandomBrightness,): ("brightness",),
    (layers.RandomContrast,): ("contrast",),
    (layers.RandomSaturation, layers.RandomColorDegeneration): ("color",),
    (layers.RandomColorJitter,): ("brightness", "contrast", "color"),
    (layers.RandomSharpness,): ("sharpness",),
    (layers.RandomPosterization,): ("posterize",),
    (layers.Solarization,): ("solarize",),
}


def find_covered_operations(base: keras.Layer | None) -> set[str]:
    """Return the names of the operations that `base`, or a layer in it, is known to apply."""
    covered: set[str] = set()
    for layer in [] if base is None else flatten_layers(base):
        covered.update(
            *(names for types, names in _OPERATIONS_BY_LAYER.items() if isinstance(layer, types))
        )
        if isinstance(layer, FlipCrop) and layer.padding:
            covered.add("shift")
        if isinstance(layer, FlipCrop | RandomResizedCrop) and layer.flip:
            covered.add("mirror")
        elif isinstance(layer, layers.RandomFlip):
            covered.update(["mirror"] * ("horizontal" in layer.mode))
            covered.update(["upside_down"] * ("vertical" in layer.mode))
    return covered
