"""Selectors that learn nothing: the paper's baselines."""

from collections.abc import Callable
from fractions import Fraction

import keras
from keras import ops

from keras_selectaugment import rng
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors import protocol
from keras_selectaugment.selectors.protocol import Choice, Component, Observation, Selector, State

_DENOMINATOR = 10_000


class ScheduledRatio(Component):
    """A parent whose ratio is `numerator(progress) / denominator`."""

    def __init__(self, numerator: Callable[[Tensor], Tensor], denominator: int) -> None:
        self.numerator, self.denominator = numerator, denominator

    def act(self, observation: Observation, choice: Choice) -> tuple[Choice, State]:
        numerator = self.numerator(observation.progress.completed_fraction)
        ratio = ops.stack([numerator, float(self.denominator)])
        return choice._replace(ratio=ops.cast(ops.round(ratio), "int32")), {}


class RandomSamples(Component):
    """A child that selects random samples, at the ratio that the parent chose."""

    def act(self, observation: Observation, choice: Choice) -> tuple[Choice, State]:
        scores = rng.uniform(observation.seed, (observation.batch_size,))
        return choice._replace(selected=protocol.build_top_mask(scores, choice.ratio)), {}


class BernoulliSamples(Component):
    """Samples one probability from U(0, 1), then selects each sample with that probability."""

    def act(self, observation: Observation, choice: Choice) -> tuple[Choice, State]:
        uniform = rng.uniform(observation.seed, (observation.batch_size + 1,))
        return choice._replace(selected=uniform[1:] < uniform[0]), {}


class RandomOperation(Component):
    """Assigns each sample a uniformly random member of the pool."""

    def __init__(self, member_count: int) -> None:
        self.member_count = member_count

    def act(self, observation: Observation, choice: Choice) -> tuple[Choice, State]:
        uniforms = rng.uniform(observation.seed, (observation.batch_size,))
        members = rng.to_index(uniforms, self.member_count)
        return choice._replace(operation=ops.minimum(members, self.member_count - 1)), {}


@keras.saving.register_keras_serializable("keras_selectaugment")
class Fixed(Selector):
    """Augments exactly `floor(ratio * batch)` random samples. `"all"` and `"none"` are 1 and 0.

    Args:
        ratio: The fraction of each batch to augment, from 0 to 1.
    """

    name = "fixed"

    def __init__(self, ratio: float = 0.8) -> None:
        if not 0 <= ratio <= 1:
            raise ValueError(f"`ratio` must be from 0 to 1. Received: ratio={ratio!r}")
        super().__init__(ratio=float(ratio))
        self.ratio, self.augments = float(ratio), ratio > 0

    def build_components(self, actions: protocol.ActionSpace) -> list[Component]:
        exact = Fraction(self.ratio).limit_denominator(_DENOMINATOR)  # 0.7 is 7/10, not 0.699...
        parent = ScheduledRatio(lambda _: float(exact.numerator), exact.denominator)
        return [parent, RandomSamples(), RandomOperation(len(actions.names))]


@keras.saving.register_keras_serializable("keras_selectaugment")
class Linear(Selector):
    """Augments random samples, at a ratio that rises from 0 to 1 over the `fit`."""

    name = "linear"

    def build_components(self, actions: protocol.ActionSpace) -> list[Component]:
        parent = ScheduledRatio(lambda progress: progress * _DENOMINATOR, _DENOMINATOR)
        return [parent, RandomSamples(), RandomOperation(len(actions.names))]


@keras.saving.register_keras_serializable("keras_selectaugment")
class Random(Selector):
    """Augments each sample with a probability that is drawn from U(0, 1) for each batch."""

    name = "random"

    def build_components(self, actions: protocol.ActionSpace) -> list[Component]:
        return [BernoulliSamples(), RandomOperation(len(actions.names))]
