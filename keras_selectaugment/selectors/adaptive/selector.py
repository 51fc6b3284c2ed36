"""The default selector: overfitting determines how much to augment, and harm with what."""

import math

import keras
import numpy as np
from keras import ops

from keras_selectaugment import rng
from keras_selectaugment.augment.tuned.sampling import CLASS_BUCKETS
from keras_selectaugment.backend.kernels import take
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors import protocol
from keras_selectaugment.selectors.adaptive.config import SLOT_COUNT, Config
from keras_selectaugment.selectors.adaptive.rules import Rule, build_rule
from keras_selectaugment.selectors.adaptive.state import UNMEASURED, AdaptiveState
from keras_selectaugment.selectors.protocol import Choice, Component, Observation, Selector, State

_GRID_SIZE = 12  # pixels along each side that identify an image


class SettingsSampler(Component):
    """The default's part of the compiled step: it samples operations from the stored settings."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    def build_state(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        return self.rule.apply_prior(AdaptiveState.build_empty(len(self.rule.names))).to_dict()

    def act(self, observation: Observation, choice: Choice) -> tuple[Choice, State]:
        state, seed = observation.state, observation.seed
        strength, rate = state["policy/strength"], state["policy/rate"]
        classes = ops.cast(observation.classes, "float32")[:, :, None, None]
        is_listed = (classes == state["policy/excluded_classes"]) & (classes >= 0)
        is_stopped = ops.logical_and(state["run/is_cooling"] > 0, self.rule.stops_in_cooldown)
        # The initial settings were made before the task was known.
        is_unmeasured = state["policy/standard_error"] >= UNMEASURED
        is_stopped = is_stopped | ops.logical_and(is_unmeasured, self.rule.needs_evidence)
        is_stopped = ops.logical_or(is_stopped, self.rule.is_never)
        is_excluded = ops.any(is_listed, axis=(1, 3)) | is_stopped
        return self.rule.choose(strength, rate, is_excluded, seed), {}


@keras.saving.register_keras_serializable("keras_selectaugment")
class Adaptive(Selector):
    """The default selector: the more the classifier overfits, the more harm is allowed.

    During `fit` it measures overfitting and each operation's harm on held-out samples, and sets
    each operation's strength from them. `model.report()` shows the result.
    """

    name = "adaptive"
    uses_held_out_data = True
    config = Config()

    def __init__(self) -> None:
        super().__init__()

    def build_rule(self, actions: protocol.ActionSpace) -> Rule:
        return build_rule(actions, self.config)

    def build_components(self, actions: protocol.ActionSpace) -> list[Component]:
        return [SettingsSampler(self.build_rule(actions))]


def find_held_out(state: State, images: Tensor, classes: Tensor) -> tuple[Tensor, State]:
    """Return each sample's slot, or -1 if it is trained on, and updates to `state`.

    Samples are held out by a hash of their pixels. Every class and every batch keeps some samples
    for training.
    """
    stride_y, stride_x = (max(size // _GRID_SIZE, 1) for size in images.shape[1:3])
    grid = images[:, ::stride_y, ::stride_x]
    pixels = ops.cast(ops.reshape(grid, (-1, math.prod(grid.shape[1:]))) * 1024, "int32")
    hashes = rng.hash_int32(pixels + rng.hash_int32(ops.arange(pixels.shape[1], dtype="int32")))
    image_hash = rng.hash_int32(ops.sum(hashes, axis=1))
    is_candidate = rng.to_uniform(image_hash) < state["run/hold_out_fraction"]
    buckets = classes % CLASS_BUCKETS
    is_trained = ops.where(is_candidate[:, None], 0.0, ops.ones_like(buckets, "float32"))
    counts = ops.segment_sum(ops.ravel(is_trained), ops.ravel(buckets), CLASS_BUCKETS)
    trained_classes = ops.minimum(state["run/trained_classes"] + counts, 1.0)
    mask = is_candidate & ops.all(take(trained_classes, buckets) > 0, axis=1)
    slots = ops.where(mask & ~ops.all(mask), image_hash % SLOT_COUNT, -1)
    return slots, {"run/trained_classes": trained_classes}
