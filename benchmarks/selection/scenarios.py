"""The scenarios of the selection benchmark, and the augmentation methods that it compares."""

import dataclasses
from collections.abc import Callable

import data
import keras
import networks
import numpy as np

from keras_selectaugment import augment

FLIPS = "mirror", "upside_down", "transpose"
ORIENTED = data.read_digits, data.read_signs, data.read_letters, data.read_hands


@dataclasses.dataclass(frozen=True)
class Scenario:
    read: Callable
    train_count: int
    epochs: int
    side: int = 32
    modify: Callable | None = None
    network: Callable = networks.build_small_cnn
    batch_size: int = 50
    adam_rate: float = 0.0  # Adam's peak learning rate; 0 selects Nesterov SGD
    validation_count: int = 500
    has_schedule: bool = True  # otherwise the learning rate is constant
    stops_early: bool = False  # under `EarlyStopping(patience=5, restore_best_weights=True)`
    test_count: int = 2000
    reports_classes: bool = False

    def load_splits(self, directory):
        splits = self.read(directory, self.side)
        counts = {"train": self.train_count, "validation": self.validation_count}
        for name, count in (counts | dict.fromkeys(("dev", "test"), self.test_count)).items():
            splits[name] = tuple(part[:count] for part in splits[name])
        if self.modify:
            self.modify(splits, np.random.default_rng(0))
        return {name: (x, y.astype("int32")) for name, (x, y) in splits.items()}

    def get_safe_flips(self):
        """The fixed recipes are told which flips are safe. The default is not."""
        if self.read in ORIENTED or self.modify == data.plant_pairs:
            return ()
        has_no_top = self.read in (data.read_steel, data.read_trashnet)
        return FLIPS[:2] if has_no_top else FLIPS[:1]


def define_script(read, train_count, epochs, network, side=32, **settings):
    """Return a scenario with Keras's defaults: `compile("adam")` and batches of 32."""
    return Scenario(
        read, train_count, epochs, side, None, network, 32, 1e-3, 200, False, **settings
    )


def define_fine_tuning(
    read, train_count, epochs, network=networks.build_resnet18, rate=1e-3, **settings
):
    return Scenario(
        read, train_count, epochs, 48, None, network, 20, rate, 100, test_count=1000, **settings
    )


NORMALIZED, PLAIN = networks.build_normalized_cnn, networks.build_tutorial_cnn
SCRIPTS = {
    "flowers-normalized": define_script(data.read_flowers, 608, 20, NORMALIZED),
    "steel-normalized": define_script(data.read_steel, 384, 25, NORMALIZED),
    "cifar-plain": define_script(data.read_cifar10, 1600, 25, PLAIN),
    "signs-plain": define_script(data.read_signs, 704, 40, PLAIN),
    "cifar-normalized-stopped": define_script(
        data.read_cifar10, 1024, 40, NORMALIZED, stops_early=True
    ),
    "trashnet-plain-stopped": define_script(data.read_trashnet, 992, 40, PLAIN, stops_early=True),
}
TUNED = {
    "cifar-tuned": Scenario(data.read_cifar10, 1000, 30),
    "digits-tuned": Scenario(data.read_digits, 300, 70, 28),
    "noisy-flowers-tuned": Scenario(data.read_flowers, 600, 35, modify=data.add_label_noise),
}
FINE_TUNINGS = {
    "flowers-fine-tuned": define_fine_tuning(data.read_flowers, 200, 8),
    "trashnet-constant-rate": define_fine_tuning(
        data.read_trashnet, 300, 6, rate=3e-4, has_schedule=False
    ),
    "cifar-frozen": define_fine_tuning(
        data.read_cifar10, 800, 5, networks.build_frozen_resnet18, 1e-2
    ),
}
DESIGN = SCRIPTS | TUNED | FINE_TUNINGS
# These data sets had no part in the design.
SET_ASIDE = {
    "letters-normalized": define_script(data.read_letters, 992, 20, NORMALIZED, 28),
    "letters-plain": define_script(data.read_letters, 992, 20, PLAIN, 28),
    "hands-normalized": define_script(data.read_hands, 576, 25, NORMALIZED),
    "hands-plain": define_script(data.read_hands, 576, 25, PLAIN),
}
PLANTED = {
    "planted": Scenario(data.read_cifar10, 2000, 30, modify=data.plant_pairs, reports_classes=True)
}
# Short fine-tunings whose safe flips are known. In "oriented" data all are safe by construction.
CALIBRATION = {
    f"{name}-400": dataclasses.replace(define_fine_tuning(read, 400, 10), modify=modify)
    for name, read, modify in [
        ("oriented-flowers", data.read_flowers, data.randomize_orientation),
        ("oriented-grey-trashnet", data.read_trashnet, data.randomize_grey_orientation),
        ("cifar", data.read_cifar10, None),
        ("signs", data.read_signs, None),
    ]
}
# The default's rules for runs of over 100 epochs exist for this scenario.
LONG = {"long-noisy": Scenario(data.read_digits, 200, 700, 28, modify=data.add_label_noise)}
SCENARIOS = DESIGN | SET_ASIDE | PLANTED | CALIBRATION | LONG


def build_flips(scenario, shift=False):
    """Return the safe flips, and optionally a shift by an eighth with reflected edges."""
    settings = {name: {"strength": 1, "rate": 0.5} for name in scenario.get_safe_flips()}
    return augment.Tuned(settings=settings | {"shift": {"strength": int(shift), "rate": 1}})


def build_padded_crop(scenario):
    flips = scenario.get_safe_flips()
    crop = augment.FlipCrop(round(scenario.side / 8), len(flips) == 1)
    return keras.Sequential([crop, build_flips(scenario)]) if len(flips) > 1 else crop


def build_trivialaugment(scenario):
    return augment.TrivialAugment(ranges="wide")


def define_recipe(*builders):
    return lambda scenario: {
        "augmentation": keras.Sequential([build(scenario) for build in builders]),
        "selector": "all",
    }


# Each maps a scenario to the arguments of SelectAugment.
RECIPES = {
    "nothing": lambda scenario: {"selector": "none"},
    "flip": define_recipe(build_flips),
    "reflect": define_recipe(lambda scenario: build_flips(scenario, shift=True)),
    "trivial": define_recipe(build_padded_crop, build_trivialaugment),
}
METHODS = RECIPES | {
    "default": lambda scenario: {},
    "paper": lambda scenario: {
        "selector": "paper",
        "base_augmentation": build_padded_crop(scenario),
    },
}
