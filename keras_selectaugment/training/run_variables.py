"""The variables of a run other than the classifier's: the progress and the selector's state."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import Arrays
from keras_selectaugment.selectors.progress import TrainingProgress
from keras_selectaugment.selectors.protocol import State
from keras_selectaugment.training.arguments import Arguments

type Read = Callable[[keras.Variable], Tensor]  # returns a variable's value in the current step
type Assignments = list[tuple[keras.Variable, Tensor]]

PROGRESS_FIELDS = TrainingProgress._fields


class RunVariables(keras.layers.Layer):
    """Non-trainable weights, so that no optimizer updates them and every checkpoint has them."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(name="selection", dtype="float32")
        self.arguments, seed = arguments, arguments.seed
        generator = np.random.default_rng(seed)
        initial: dict[str, np.ndarray] = {}
        for component in arguments.selector.build_components(arguments.build_action_space()):
            initial |= component.build_state(generator)
        self.keys = tuple(sorted(initial))
        progress = np.array([seed if field == "seed" else 0 for field in PROGRESS_FIELDS])
        self.progress = self._add_entry("clock", progress, "int", "only_first_replica")
        self.values = [self._add_entry(key, initial[key], "float32", "mean") for key in self.keys]
        self.built = True

    def _add_entry(
        self, key: str, value: np.ndarray, dtype: str, aggregation: str
    ) -> keras.Variable:
        return self.add_weight(
            name=key.replace("/", "_"),
            shape=value.shape,
            initializer=lambda shape, dtype: ops.convert_to_tensor(value.astype(dtype)),
            dtype=dtype,
            trainable=False,
            autocast=False,
            aggregation=aggregation,
        )

    def get_variables(self) -> dict[str, keras.Variable]:
        """Return the selector's variables by key."""
        return dict(zip(self.keys, self.values, strict=True))

    def read_state(self, read: Read = ops.convert_to_tensor) -> State:
        return {key: read(variable) for key, variable in self.get_variables().items()}

    def to_numpy(self) -> dict[str, np.ndarray]:
        return self.read_state(ops.convert_to_numpy)

    def build_assignments(self, updates: State) -> Assignments:
        variables = self.get_variables()
        return [(variables[key], updates[key]) for key in self.keys if key in updates]

    def finish_step(self, progress: Tensor, before: State, after: State) -> Assignments:
        """Return the assignments that increment the step counters and store what has changed."""
        state = {key: value for key, value in after.items() if value is not before[key]}
        increment = [field in ("step", "epoch_step") for field in PROGRESS_FIELDS]
        progress = ops.add(progress, np.array(increment, self.progress.dtype))
        return [(self.progress, progress), *self.build_assignments(state)]

    def find_changes(self, before: Arrays, after: Arrays) -> Assignments:
        """Return the assignments that turn the NumPy state `before` into `after`."""
        after = {key: np.asarray(value, "float32") for key, value in after.items()}
        changed = {key: value for key, value in after.items() if (value != before[key]).any()}
        return self.build_assignments(changed)

    def get_progress(self) -> dict[str, int]:
        """Return the fields of `TrainingProgress` as integers."""
        return dict(zip(PROGRESS_FIELDS, self.progress.numpy().tolist(), strict=True))

    def set_progress(self, **fields: int) -> None:
        self.progress.assign(
            np.array(list((self.get_progress() | fields).values()), self.progress.dtype)
        )

    def get_policy(self) -> dict[str, np.ndarray]:
        """Return what the selector has learned, without what is specific to one run."""
        return {
            key: variable.numpy()
            for key, variable in self.get_variables().items()
            if key.endswith("/weights") or key.startswith("policy/")
        }
