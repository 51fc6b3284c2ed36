"""Everything that determines a run's result, and its recipes with the sources of their numbers."""

import math
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from keras_selectaugment import selectors
from keras_selectaugment.augment import NAMED
from keras_selectaugment.data.decoding import RESIZE_MODES
from keras_selectaugment.data.sources import DirectoryLayout
from keras_selectaugment.networks import dinov2

NETWORKS = "small-cnn, wrn-DEPTH-WIDTH, shake-shake-WIDTH or resnet-DEPTH"
AUGMENTATIONS = ("auto", *NAMED, "rotate")
PAPER_POOL = "mixup+cutmix+cutout+autoaugment"
"""The pool of SelectAugment+ in the paper."""

RATIO_POOL_SELECTORS = ("paper", "only_parent")
LEARNED_SELECTORS = ("adaptive", *RATIO_POOL_SELECTORS, "only_child", "online_rl")
NO_POLICY: dict[str, Any] = dict.fromkeys(("policy", "pretrain_beside", "pretrain_epochs"))
NO_POLICY["freeze_policy"] = False
AUTOAUGMENT_OPTIONS = ("autoaugment_policy", "cutout_after_policy", "sub_policies", "randomize")
LAYOUT_OPTIONS = tuple(field.name for field in fields(DirectoryLayout))

_CHOICES = {
    "resize": RESIZE_MODES,
    "optimizer": ("sgd", "nesterov", "adam", "adamw", "lamb"),
    "precision": ("float32", "mixed_float16", "mixed_bfloat16"),
    "randomize": (None, "levels", "all"),
}
# The inclusive minimum and the exclusive maximum of each numeric field.
_RANGES = {
    **dict.fromkeys(("batch_size", "intervals", "pretrain_epochs", "sub_policies"), (1, math.inf)),
    **dict.fromkeys(("epochs", "padding"), (0, math.inf)),
    **dict.fromkeys(("weight_decay", "learning_rate", "clip_norm"), (0, math.inf)),
    **dict.fromkeys(("warmup", "label_smoothing"), (0, 1)),
    "seed": (0, 2**31),
    "trained_blocks": (0, dinov2.BLOCK_COUNT + 1),
}

# Table 6 of the paper names no optimizer; its sources use SGD with momentum. The paper trains on
# all samples, but the default selector needs validation data, so all selectors hold some out.
_PAPER = {"optimizer": "sgd", "warmup": 0.0, "flip": True, "validation_size": 1000}
# As in the code of AutoAugment's CIFAR and SVHN results.
_NESTEROV = {"optimizer": "nesterov", "clip_norm": 5.0}
# Cutout's sizes, and its position after the policy, are AutoAugment's (Cubuk et al. 2019).
_CIFAR = _PAPER | _NESTEROV | {"batch_size": 128, "cutout_after_policy": True}
_CIFAR10 = _CIFAR | {"data": "cifar10", "cutout_size": 16}
_CIFAR100 = _CIFAR | {"data": "cifar100", "cutout_size": 8}
_LARGE = _PAPER | {"image_size": 224, "batch_size": 256, "weight_decay": 1e-4}
_IMAGENET = _LARGE | {"data": "imagenet2012", "validation_size": 5000}
_IMAGENET |= {"learning_rate": 0.1, "epochs": 270, "milestones": (30, 60, 90, 120, 150)}
_FINE = _LARGE | {"learning_rate": 1e-3, "epochs": 200, "milestones": (30, 60, 90)}
_CUB = _FINE | {"data": "caltech_birds2011", "validation_size": 400}
_DOGS = _FINE | {"data": "stanford_dogs", "validation_size": 600}
_SCRATCH: dict[str, Any] = {"augmentation": "auto", "flip": None, "resize": "squash"}
_SCRATCH |= {"balance_classes": True, "calibrate": True}
# LAMB updates each tensor by a fraction of its own norm. Published weights differ ten-fold in
# scale, so no single learning rate of Adam suits them all.
_PRETRAINED = _SCRATCH | {"head_first": True, "optimizer": "lamb", "learning_rate": 6e-4}
_PRETRAINED |= {"label_smoothing": 0.1, "weight_decay": 0.0}


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        listing = ", ".join(str(choice) for choice in choices if choice is not None)
        raise ValueError(f"Unknown {name} {value!r}. Choose from {listing}.")


@dataclass(frozen=True)
class Settings:
    """The options of `selectaugment train`, whose `--help` describes each.

    Run directories store every field. The commented fields have no option.
    """

    data: str
    labels: str | None = None
    label_column: str | None = None
    file_column: str | None = None
    group_column: str | None = None
    class_level: int | None = None
    group_by_directory: bool | None = None
    task: str | None = None  # After `plan`, None is classification.
    keep_groups: bool = True  # If False, splits keep only exact duplicates together.
    image_size: int | None = None
    resize: str = "crop"
    train_size: int | None = None
    validation_size: int | None = None
    test_size: int | None = None

    network: str = "small-cnn"
    pretrained: str | None = None
    weights: str = "imagenet"
    head_first: bool = False
    freeze_norm: bool = False
    trained_blocks: int | None = None
    resolution: int | None = None  # The side to which DINOv2 scales its input. `plan` sets it.

    feature_blocks: tuple[int, ...] = (dinov2.BLOCK_COUNT,)  # Those that its last layer reads.
    augmentation: str = "autoaugment"
    flip: bool | None = False
    padding: int | None = None
    alpha: float = 1.0
    cutout_size: int | None = None
    autoaugment_policy: str = "auto"
    autoaugment_ranges: str | None = None  # Overrides the magnitude ranges of the policy.
    cutout_after_policy: bool = False
    sub_policies: int | None = None
    randomize: str | None = None

    selector: str = "adaptive"
    intervals: int = 10
    policy: str | None = None
    pretrain_beside: str | None = None
    pretrain_epochs: int | None = None
    freeze_policy: bool = False

    epochs: int = 50
    batch_size: int = 32
    optimizer: str = "nesterov"
    learning_rate: float = 0.05
    weight_decay: float = 1e-3
    warmup: float = 0.1
    milestones: tuple[float, ...] = ()  # The epochs at which the learning rate is divided by 10.
    clip_norm: float = 0.0
    label_smoothing: float = 0.0
    balance_classes: bool = False
    calibrate: bool = False
    ema: bool = False
    precision: str = "float32"
    seed: int = 0

    # Fields whose defaults depend on the hardware or the release. A resumed run keeps their values.
    inferred: tuple[str, ...] = ()

    @property
    def is_tuned(self) -> bool:
        """Whether the operations and their strengths are chosen during training."""
        return self.augmentation == "auto" and self.selector == "adaptive"

    @property
    def uses_dinov2(self) -> bool:
        return self.pretrained == dinov2.NAME

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name in self.augmentation.split("+"):
            check_choice("augmentation", name, AUGMENTATIONS)
        check_choice("selector", self.selector.partition(":")[0], selectors.NAMES)
        for name, (minimum, limit) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not minimum <= value < limit:
                upper = f" and below {limit}" if limit < math.inf else ""
                raise ValueError(f"`{name}` must be at least {minimum}{upper}. Received: {value}")
        if "auto" in self.augmentation.split("+") and self.augmentation != "auto":
            raise ValueError(f"'auto' cannot be part of a pool. Received: {self.augmentation!r}")
        if not (self.epochs or self.head_first):
            raise ValueError("`epochs` must be at least 1, unless a linear head is fitted first.")
        if self.weights != "imagenet" and not self.pretrained:
            raise ValueError(f"`weights` requires `pretrained`. Received: weights={self.weights!r}")
        if self.trained_blocks is not None and not self.uses_dinov2:
            raise ValueError(
                f"`trained_blocks` requires pretrained={dinov2.NAME!r}. "
                f"Received: pretrained={self.pretrained!r}"
            )
        has_policy = self.policy or self.pretrain_beside
        if self.policy and self.pretrain_beside:
            raise ValueError("Pass `policy` or `pretrain_beside`, not both.")
        if self.freeze_policy and not has_policy:
            raise ValueError("`freeze_policy` requires `policy` or `pretrain_beside`.")
        if has_policy and self.selector not in LEARNED_SELECTORS:
            raise ValueError(f"Selector {self.selector!r} has no policy to load or pre-train.")


def _make_recipe(network: str, rate: float, weight_decay: float, epochs: int) -> dict[str, Any]:
    schedule = {"learning_rate": rate, "weight_decay": weight_decay, "epochs": epochs}
    return {"network": network, **schedule}


RECIPES: dict[str, dict[str, Any]] = {
    "default": _PRETRAINED
    | {"pretrained": dinov2.NAME, "learning_rate": 4e-4, "feature_blocks": dinov2.FEATURE_BLOCKS}
    | {"inferred": ("resolution", "trained_blocks", "epochs", "batch_size", "learning_rate")},
    "scratch": _SCRATCH,
    "fine-tune": _PRETRAINED
    | {"pretrained": "ResNet50", "freeze_norm": True, "image_size": 224, "epochs": 20},
    # Table 6 of the paper, row by row.
    "cifar10-wrn-28-10": _CIFAR10 | _make_recipe("wrn-28-10", 0.1, 5e-4, 200),
    "cifar10-shake-shake-32": _CIFAR10 | _make_recipe("shake-shake-32", 0.2, 1e-4, 600),
    "cifar100-wrn-28-10": _CIFAR100 | _make_recipe("wrn-28-10", 0.1, 5e-4, 200),
    "cifar100-shake-shake-96": _CIFAR100 | _make_recipe("shake-shake-96", 0.1, 5e-4, 1200),
    "imagenet-resnet-50": _IMAGENET | {"network": "resnet-50"},
    "imagenet-resnet-200": _IMAGENET | {"network": "resnet-200"},
    "cub-resnet-50": _CUB | {"pretrained": "ResNet50"},
    "cub-resnet-152": _CUB | {"pretrained": "ResNet152"},
    "dogs-resnet-50": _DOGS | {"pretrained": "ResNet50"},
    "dogs-resnet-152": _DOGS | {"pretrained": "ResNet152"},
    # AutoAugment's reduced set-ups. Rates, decays and epochs are those of the scripts of Population
    # Based Augmentation (Ho et al. 2019, github.com/arcelien/pba) for the same set-ups.
    "reduced-cifar10": _CIFAR10 | _make_recipe("wrn-28-10", 0.05, 5e-3, 200) | {"train_size": 4000},
    "reduced-svhn": _PAPER
    | _NESTEROV
    | _make_recipe("wrn-28-10", 0.05, 1e-2, 160)
    | {"data": "svhn_cropped", "train_size": 1000, "validation_size": 7325, "batch_size": 128}
    | {"flip": False, "padding": 0, "autoaugment_policy": "svhn", "cutout_size": 20},
    # The first column of Table 1, shrunk until a run takes seconds of one CPU core. Few
    # images for many epochs keep it overfitting, which is where augmentation has work to do.
    "cifar10-small": _make_recipe("small-cnn", 0.2, 1e-3, 80)
    | {"data": "cifar10", "train_size": 300, "validation_size": 300, "batch_size": 100}
    | {"flip": True, "warmup": 0.25, "keep_groups": False},
}


def _select_recipe(recipe: str | None, options: dict[str, Any]) -> str:
    if recipe not in (None, "default"):
        check_choice("recipe", recipe, tuple(RECIPES))
        return recipe
    if "network" in options:
        return "scratch"
    return "default" if options.get("pretrained", dinov2.NAME) == dinov2.NAME else "fine-tune"


def _get_implied_values(recipe: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    implied: dict[str, Any] = {}
    if any(options.get(name) for name in AUTOAUGMENT_OPTIONS):
        if options.get("augmentation") == "auto":
            raise ValueError("AutoAugment's options need --augmentation autoaugment, not auto.")
        implied["augmentation"] = "autoaugment"
    is_sgd_recipe = recipe.get("optimizer", Settings.optimizer) in ("sgd", "nesterov")
    if options.get("optimizer") in ("adam", "adamw") and is_sgd_recipe:
        implied["learning_rate"] = 1e-3
    if options.get("optimizer") == "adamw":
        implied["weight_decay"] = 0.05
    return implied


def resolve_settings(
    recipe: str | None = None, stored: Settings | None = None, **options: Any
) -> Settings:
    """Return the settings of `recipe`, overridden by the `options` that are not `None`.

    The `inferred` fields of `stored`, the settings of a run that is resumed, keep their values.
    """
    if unknown := sorted(options.keys() - {field.name for field in fields(Settings)}):
        raise ValueError(f"Unknown options {unknown}. `selectaugment train --help` lists them.")
    options = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value is not None
    }
    defaults = RECIPES[_select_recipe(recipe, options)]
    if "network" in options and options.setdefault("pretrained", None):
        raise ValueError("Pass --network, to train from scratch, or --pretrained, not both.")
    values = defaults | _get_implied_values(defaults, options)
    # The plan's fields do not apply to another network than the one that they were chosen for.
    if stored and options.get("pretrained", stored.pretrained) == stored.pretrained:
        values |= {name: getattr(stored, name) for name in ("inferred", *stored.inferred)}
        if "epochs" in {*defaults.get("inferred", ())} - {*options, *stored.inferred}:
            values |= {"resolution": None, "inferred": (*stored.inferred, "epochs")}  # plan again
    values |= options
    values["inferred"] = tuple(name for name in values.get("inferred", ()) if name not in options)
    if "data" not in values:
        raise ValueError("Pass --data: a directory of images, an .npz file or a data set's name.")
    # A run's figures read the data again, perhaps from another working directory.
    for name in ("data", "labels"):
        if values.get(name) and (path := Path(values[name]).expanduser()).exists():
            values[name] = str(path.resolve())
    settings = Settings(**values)
    if settings.milestones and "milestones" not in options:
        scale = settings.epochs / defaults["epochs"]
        return replace(settings, milestones=tuple(scale * epoch for epoch in settings.milestones))
    return settings
