"""Everything that determines a run's result."""

import math
from dataclasses import dataclass, fields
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
NO_POLICY: dict[str, Any] = {
    **dict.fromkeys(("policy", "pretrain_beside", "pretrain_epochs")),
    "freeze_policy": False,
}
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
    **dict.fromkeys(("batch_size", "intervals"), (1, math.inf)),
    **dict.fromkeys(("pretrain_epochs", "sub_policies"), (1, math.inf)),
    **dict.fromkeys(
        ("epochs", "padding", "weight_decay", "learning_rate", "clip_norm"), (0, math.inf)
    ),
    **dict.fromkeys(("warmup", "label_smoothing"), (0, 1)),
    "seed": (0, 2**31),
    "trained_blocks": (0, dinov2.BLOCK_COUNT + 1),
}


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
