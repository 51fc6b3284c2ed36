"""The interface between the training step and every selector.

A selector is a list of components. Each one decides one thing, and may learn from a probe.
Components are pure functions of a flat dictionary of tensors that the model owns, so saving,
resuming and replicating the state is the same for every selector. A selector that learns from
held-out samples also has a `Monitor`: see `monitoring.py`.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from keras import ops

from keras_selectaugment import rng
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import ActionSpace, FitPlan, Monitor
from keras_selectaugment.selectors.progress import TrainingProgress
from keras_selectaugment.tasks.base import SampleScores

type State = dict[str, Tensor]
# The model in inference mode: (inputs, whether to extract features) -> (outputs, features).
type Classify = Callable[[Any, bool], tuple[Any, Tensor]]
FEATURE_WIDTH = 64


class Choice(NamedTuple):
    """What the components have decided so far."""

    ratio: Tensor = None  # int32 numerator and denominator
    selected: Tensor = None  # bool (batch,)
    operation: Tensor = None  # int32 (batch,) member indices, or (batch, operations) magnitudes
    logged: Tensor = None  # bool (batch,): what `augment_ratio` counts, if it is not `selected`


class Observation(NamedTuple):
    """What a selector observes of one batch."""

    state: State
    seed: Tensor  # each component gets its own
    progress: TrainingProgress
    classes: Tensor  # int32 (batch, n): `Task.get_class_indices`
    valid_mask: Tensor  # float32 (batch,): 0.0 for samples that the loss ignores
    # From an inference pass over the clean batch, if the selector has `probes_each_batch`:
    features: Tensor = None  # (batch, FEATURE_WIDTH)
    clean: SampleScores | None = None
    augmented: SampleScores | None = None  # in `learn`: a pass with every sample augmented

    @property
    def batch_size(self) -> Tensor:
        """On TensorFlow it may be known only when the step runs."""
        return ops.shape(self.valid_mask)[0]


class Component:
    """One level of a selector. `act` and `learn` return updates to the state."""

    def build_state(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        return {}

    def act(self, observation: Observation, choice: Choice) -> tuple[Choice, State]:
        """Return `choice` with the decision of this component."""
        return choice, {}

    def learn(self, observation: Observation, choice: Choice) -> State:
        return {}


class Selector:
    """Decides which samples of a batch to augment. Subclasses declare what they need."""

    name: ClassVar[str]
    probes_each_batch: ClassVar[bool] = False  # needs the scores in `Observation` at each step
    uses_held_out_data: ClassVar[bool] = False  # needs validation or held-out training samples
    tunes_operations: ClassVar[bool] = False  # controls the operations of a `Tuned` layer
    augments: bool = True
    feature_layer: str | None = None

    def __init__(self, **config: Any) -> None:
        self._config = config

    def build_components(self, actions: ActionSpace) -> list[Component]:
        """Return the components, in the order in which they act."""
        raise NotImplementedError

    def build_monitor(self, actions: ActionSpace, plan: FitPlan) -> Monitor:
        """Return the monitor of one `fit`. Required if `uses_held_out_data` is True."""
        raise NotImplementedError

    def find_held_out(self, state: State, images: Tensor, classes: Tensor) -> tuple[Tensor, State]:
        """Return an id for each sample not to train on, -1 for the others, and updates to `state`.

        Required if `uses_held_out_data` is True. It runs in steps that have no validation data.
        """
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        return dict(self._config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Selector":
        return cls(**config)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self._config.items())
        return f"{type(self).__name__}({arguments})"


def make_choice(components: list[Component], observation: Observation) -> tuple[Choice, State]:
    """Let each component act in turn. Return the choice, and updates to the state."""
    choice, updates = Choice(), dict[str, Tensor]()
    for index, component in enumerate(components):
        seed = rng.fold(observation.seed, index)
        choice, component_updates = component.act(observation._replace(seed=seed), choice)
        updates |= component_updates
    return choice, discard_non_finite(observation.state, updates)


def compute_updates(components: list[Component], observation: Observation, choice: Choice) -> State:
    """Let each component learn from the same state. Return updates to it."""
    updates: State = {}
    for component in components:
        updates |= component.learn(observation, choice)
    return discard_non_finite(observation.state, updates)


def discard_non_finite(state: State, updates: State) -> State:
    """Return `updates` if all are finite, otherwise the values of the same keys in `state`."""
    is_finite = ops.isfinite(sum(map(ops.sum, updates.values()), 0.0))
    return {key: ops.where(is_finite, value, state[key]) for key, value in updates.items()}


def build_top_mask(scores: Tensor, ratio: Tensor) -> Tensor:
    """Return a mask of the `floor(ratio[0] / ratio[1] * batch_size)` highest `scores`."""
    order = ops.argsort(-ops.where(ops.isnan(scores), 0.0, scores))
    return ops.cast(ops.argsort(order), "int32") < ratio[0] * ops.shape(scores)[0] // ratio[1]
