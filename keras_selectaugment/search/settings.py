"""The settings of a search."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import keras

from keras_selectaugment import networks
from keras_selectaugment.augment.validation import build_argument_error, check_choice
from keras_selectaugment.search.samplers import SAMPLER_NAMES

# For each child: the function that builds it, its peak learning rate and its L2 coefficient.
CHILD_CONFIGS: dict[str, tuple[Callable[..., keras.Model], float, float]] = {
    "small_cnn": (networks.small_cnn, 0.1, 1e-3),
    "wrn-40-2": (partial(networks.wide_resnet, 40, 2), 0.05, 5e-4),
}
_MIN_VALUES = {
    "epochs": 1,
    "batch_size": 2,
    "train_size": 2,
    "validation_size": 1,
    "padding": 0,
    "seed": 0,
}


@dataclass(frozen=True)
class Settings:
    """The settings of a search. A study stores them, and resumes only with equal settings.

    Args:
        sampler: The algorithm that proposes policies: `"ppo"`, `"tpe"` or `"random"`.
        reward: `"scratch"` trains the child from its initial weights for each policy. `"fast"`
            trains it once, and fine-tunes a copy for each policy.
        child: The network that evaluates a policy: `"small_cnn"` or `"wrn-40-2"`.
        epochs: The number of epochs of a training from scratch.
        batch_size: The child's batch size.
        train_size: The maximum number of samples that the child trains on.
        validation_size: The maximum number of samples that it is evaluated on.
        flip: Whether to flip half of the images horizontally before the policy.
        padding: The maximum random shift before the policy, in pixels.
        prune: Whether to stop a trial whose accuracy after half of its steps is below the median.
            Requires `reward="scratch"`.
        value_range: The minimum and maximum pixel value.
        seed: The seed of the split, the child's initial weights, its batches and the proposals.
    """

    sampler: str = "ppo"
    reward: str = "scratch"
    child: str = "small_cnn"
    epochs: int = 60
    batch_size: int = 64
    train_size: int = 4000
    validation_size: int = 2000
    flip: bool = False
    padding: int = 0
    prune: bool = False
    value_range: tuple[float, float] = (0, 255)
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("sampler", self.sampler, SAMPLER_NAMES)
        check_choice("reward", self.reward, ("scratch", "fast"))
        check_choice("child", self.child, CHILD_CONFIGS)
        for name, min_value in _MIN_VALUES.items():
            value = getattr(self, name)
            if not isinstance(value, int) or not min_value <= value < 2**31:
                raise build_argument_error(name, f"an integer from {min_value} to 2**31 - 1", value)
        if self.prune and self.reward != "scratch":
            raise ValueError(
                "`prune=True` requires `reward='scratch'`, because other trials are too short to "
                f"prune. Received: reward={self.reward!r}"
            )
