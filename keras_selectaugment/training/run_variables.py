"""The variables of a run other than the classifier's: progress, the selector's state and logs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import Arrays
from keras_selectaugment.selectors.protocol import Choice, State, TrainingProgress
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

    def _add_entry(self, key: str, value: Any, dtype: str, aggregation: str) -> keras.Variable:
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
        progress = self.get_progress() | fields
        self.progress.assign(np.array(list(progress.values()), self.progress.dtype))

    def get_policy(self) -> dict[str, np.ndarray]:
        """Return what the selector has learned, without what is specific to one run."""
        variables = self.get_variables()
        keys = [key for key in self.keys if key.endswith("/weights") or key.startswith("policy/")]
        return {key: variables[key].numpy() for key in keys}


class EpochLogs(keras.metrics.Metric):
    """Sums that Keras resets and replicates like a metric's, and that `evaluate` does not log."""

    def __init__(self, keys: Sequence[str]) -> None:
        super().__init__(name="selection_logs", dtype="float32")
        self.log_keys = tuple(key for key in keys if key.startswith("log/"))
        # The sample count, the augmented sample count, then each log summed over the samples.
        self.sums = self.add_variable((2 + len(self.log_keys),), "zeros", name="sums")
        self.names = "augment_ratio", *(key.removeprefix("log/") for key in self.log_keys)

    def result(self) -> dict:
        return {}

    def add_step(self, read: Read, images: Tensor, choice: Choice, state: State) -> Assignments:
        """Return the assignments that add one training step, which received `images`.

        If a pixel is not finite, `augment_ratio` becomes NaN. `NonFiniteCallback` reads that.
        """
        selected = choice.selected if choice.logged is None else choice.logged
        batch_size = ops.cast(ops.shape(selected)[0], "float32")
        ratio = ops.mean(ops.cast(selected, "float32"))
        if keras.backend.is_float_dtype(images.dtype):
            ratio = ops.where(ops.isfinite(ops.sum(ops.cast(images, "float32"))), ratio, math.nan)
        values = ops.stack([1.0, ratio, *(state[key] for key in self.log_keys)])
        return [(self.sums, read(self.sums) + batch_size * values)]

    def compute_means(self, read: Read = ops.convert_to_tensor) -> dict[str, Tensor]:
        """Return the means over the epoch so far."""
        sums = read(self.sums)
        return dict(zip(self.names, ops.unstack(sums[1:] / sums[0]), strict=True))
