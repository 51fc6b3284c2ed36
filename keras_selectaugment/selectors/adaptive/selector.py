"""The default selector: overfitting determines how much to augment, and harm with what."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.adaptive import holding_out
from keras_selectaugment.selectors.adaptive.config import Config
from keras_selectaugment.selectors.adaptive.monitor import AdaptiveMonitor
from keras_selectaugment.selectors.adaptive.rules import Rule, build_rule
from keras_selectaugment.selectors.adaptive.state import STORED_KEYS, AdaptiveState
from keras_selectaugment.selectors.monitoring import FitPlan, Monitor
from keras_selectaugment.selectors.protocol import (
    ActionSpace,
    Choice,
    Component,
    Observation,
    Selector,
    State,
)


class SettingsSampler(Component):
    """The default's part of the compiled step: it samples operations from the stored settings."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def build_state(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        return self.rule.apply_prior(AdaptiveState.build_empty(len(self.rule.names))).to_dict()

    def act(
        self, state: State, observation: Observation, choice: Choice, seed: Tensor
    ) -> tuple[Choice, State]:
        current = AdaptiveState.from_dict(state)
        classes = ops.cast(observation.classes, "float32")[:, :, None, None]
        is_listed = (classes == current.excluded_classes) & (classes >= 0)
        is_stopped = ops.logical_and(current.is_cooling > 0, self.rule.stops_in_cooldown)
        exclusion_mask = ops.logical_or(
            ops.any(is_listed, axis=(1, 3)) | is_stopped, self.rule.is_never
        )
        return self.rule.choose(current.strength, current.rate, exclusion_mask, seed), {}


@keras.saving.register_keras_serializable("keras_selectaugment")
class Adaptive(Selector):
    """The default selector: the more the classifier overfits, the more harm is allowed.

    During `fit` it measures overfitting and each operation's harm on held-out samples, and sets
    each operation's strength from them. `model.report()` shows the result.

    Example:

    ```python
    model = ksa.SelectAugment(network, selector=ksa.selectors.Adaptive())
    ```
    """

    name = "adaptive"
    uses_held_out_data = True
    tunes_operations = True
    config = Config()

    def __init__(self) -> None:
        super().__init__()

    def build_rule(self, actions: ActionSpace) -> Rule:
        return build_rule(actions, self.config)

    def build_components(self, actions: ActionSpace) -> Sequence[Component]:
        return [SettingsSampler(self.build_rule(actions))]

    def build_monitor(self, actions: ActionSpace, plan: FitPlan) -> Monitor:
        return AdaptiveMonitor(self.build_rule(actions), plan)

    def find_held_out(self, state: State, images: Tensor, classes: Tensor) -> tuple[Tensor, State]:
        current = AdaptiveState.from_dict(state)
        slots, trained_classes = holding_out.find_held_out(current, images, classes)
        return slots, {STORED_KEYS["trained_classes"]: trained_classes}
