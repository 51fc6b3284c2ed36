"""The interface between the training step and every selector.

A selector is a list of components. Each one decides one thing, and may learn from a probe.
Components are pure functions of a flat dictionary of tensors that the model owns, so saving,
resuming and replicating the state is the same for every selector.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from keras import ops

from keras_selectaugment import rng
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import SampleScores

type State = dict[str, Tensor]
# The model in inference mode: (inputs, whether to extract features) -> (outputs, features).
type Classify = Callable[[Any, bool], tuple[Any, Tensor]]
FEATURE_WIDTH = 64


class ActionSpace(NamedTuple):
    names: tuple[str, ...]  # of the members of the pool, or of the operations of a `Tuned` layer
    is_tuned: bool = False  # a sample gets a magnitude for each operation, not one member
    never: frozenset[str] = frozenset()  # operations that must not be applied
    always: frozenset[str] = frozenset()  # operations that the user declared safe
    needs_evidence: bool = False  # an operation of `Tuned` may change the targets unnoticed


class TrainingProgress(NamedTuple):
    """The counters as float32 scalars. They are stored in this order, as the vector "clock"."""

    seed: Tensor
    step: Tensor  # training steps since the model was created
    epoch: Tensor
    epochs: Tensor  # of the current `fit`; 0 outside `fit`
    epoch_steps: Tensor  # steps per epoch; 0 while unknown
    epoch_step: Tensor  # steps since the start of this epoch
    frozen: Tensor  # 1 if the selector must not learn

    @classmethod
    def from_vector(cls, vector: Tensor) -> "TrainingProgress":
        return cls(*ops.unstack(ops.cast(vector, "float32"), len(cls._fields)))

    @property
    def completed_fraction(self) -> Tensor:
        """From 0 to 1 over the current `fit`. An epoch of unknown length counts as half done."""
        fraction = ops.minimum(self.epoch_step / ops.maximum(self.epoch_steps, 1), 1.0)
        completed_epochs = self.epoch + ops.where(self.epoch_steps > 0, fraction, 0.5)
        return ops.divide_no_nan(completed_epochs, self.epochs)


class Choice(NamedTuple):
    """What the components have decided so far."""

    ratio: Tensor = None  # int32 numerator and denominator
    selected: Tensor = None  # bool (batch,)
    operation: Tensor = None  # int32 (batch,) member indices, or (batch, operations) magnitudes
    logged: Tensor = None  # bool (batch,): what `augment_ratio` counts, if it is not `selected`


class Observation(NamedTuple):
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
    augments: bool = True
    feature_layer: str | None = None

    def __init__(self, **config: Any) -> None:
        self._config = config

    def build_components(self, actions: ActionSpace) -> list[Component]:
        """Return the components, in the order in which they act."""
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
