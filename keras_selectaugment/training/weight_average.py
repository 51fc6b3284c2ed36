"""An average of the classifier's weights, and batch-normalization statistics without their lag.

Between epochs the variables hold these *evaluation weights*, and the *training weights* are kept
here. None of this is a Keras variable, because the set of trainable weights may change at any time.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_selectaugment.backend.kernels import TENSORFLOW, jit
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.adaptive.report import AveragingGain
from keras_selectaugment.training.backend import Backend

# Polynomial decay (Shamir and Zhang 2013): the mean age of the average is a tenth of the run.
_DECAY_EXPONENT = 8
_MIN_STATISTICS_STEPS = 4  # the statistics of fewer batches are blended with the earlier ones

type Values = dict[int, Tensor]  # by the variable's index in `classifier.weights`


class Counters(NamedTuple):
    age: int = 0  # the steps that the average covers
    tested_age: int = 0  # `age` when the average was last compared with the training weights
    uses_average: int = 0  # the result of that comparison


class Statistic(NamedTuple):
    """A moving mean or variance."""

    decay: float  # the fraction of its value that it keeps in one step
    minimum: float  # of a valid value


def find_normalizations(classifier: keras.Model) -> list[keras.layers.BatchNormalization]:
    """Return the layers whose moving statistics training may update."""
    layers = flatten_layers(classifier, types=keras.layers.BatchNormalization)
    return [layer for layer in layers if layer.built and layer.trainable and layer.momentum < 1]


def _add_snapshot(
    average: Values, recent: Values, before: Values, now: Values, factors: Mapping[str, Tensor]
) -> tuple[Values, Values, Values]:
    """Return the new `average`, `recent` and `before`. A constant variable stays bit-identical."""
    now = _widen_all(now)
    snapshot = dict(now)
    for position, index in enumerate(sorted(before)):
        value = before[index] + (now[index] - before[index]) * factors["gain"][position]
        # A variance is negative only through rounding, or if a custom step calls a layer again.
        snapshot[index] = ops.where(value > factors["minimum"][position], value, now[index])

    def blend(values: Values, weight: Tensor) -> Values:
        return {i: v + (snapshot[i] - v) * ops.cast(weight, v.dtype) for i, v in values.items()}

    copies = {index: ops.copy(now[index]) for index in before}
    return blend(average, factors["average"]), blend(recent, factors["recent"]), copies


def _widen(value: Tensor) -> Tensor:
    """Return `value` with at least 32 bits, so that small updates of an average do not vanish."""
    return ops.cast(value, "float32") if "float16" in str(value.dtype) else value


def _compare(first: Values, second: Values) -> Tensor:
    return ops.stack([ops.any(_widen(first[i]) != _widen(second[i])) for i in sorted(first)])


def _widen_all(values: Values) -> Values:
    return {index: _widen(value) for index, value in values.items()}


def _copy(values: Values) -> Values:
    return {index: ops.copy(value) for index, value in _widen_all(values).items()}


class WeightAverage:
    """It lasts as long as the model, so a later `fit` continues from the training weights."""

    def __init__(self, classifier: keras.Model) -> None:
        self.classifier, self.counters = classifier, Counters()
        self.variables: dict[int, keras.Variable] = {}  # those that training changes
        self.statistics: dict[int, Statistic] = {}
        self.average: Values = {}
        self.recent: Values = {}  # the statistics of the latest batches alone
        self.training: Values = {}  # empty unless the variables hold the evaluation weights
        self.expected: Values = {}  # what the variables hold, unless the user has set them
        # Set if the optimizer has its own average: only the statistics are averaged, to match it.
        self.ema_momentum: float | None = None
        self.gain: AveragingGain | None = None  # for the report; it is not stored
        self._before: Values = {}  # the moving statistics at the latest snapshot
        self.step = 0  # of the latest snapshot
        # XLA would compile a kernel for each variable, which takes longer than it saves.
        self._add_snapshot, self._compare = jit(_add_snapshot, xla=False), jit(_compare, xla=False)
        # JAX frees a variable's buffer in the next step, and PyTorch overwrites it.
        self._copy: Callable[[Values], Values] = _widen_all if TENSORFLOW else jit(_copy)

    def begin_epoch(self, access: Backend, step: int, call_counts: Mapping[int, int]) -> None:
        """Put the training weights back into the variables, unless another set is now trainable.

        `call_counts` has the calls of each normalization layer in one forward pass, by its id.
        """
        weights = self.classifier.weights
        indices = {id(variable): index for index, variable in enumerate(weights)}
        self.statistics = {
            indices[id(variable)]: Statistic(layer.momentum ** call_counts.get(id(layer), 1), limit)
            for layer in find_normalizations(self.classifier)
            for variable, limit in ((layer.moving_mean, -np.inf), (layer.moving_variance, 0.0))
        }
        trainable = self.classifier.trainable_weights if self.ema_momentum is None else []
        tracked = {*self.statistics, *(indices[id(variable)] for variable in trainable)}
        self.variables = {index: weights[index] for index in sorted(tracked)}
        if self.training.keys() == tracked and self.recent.keys() == self.statistics.keys():
            self.adopt_changes(access)
            self.swap_out(access)
        else:
            self.recent, self.training, self.expected = {}, {}, {}
            self._restart(self._read_copies(access))
        self._before, self.step = self._read_copies(access, self.statistics), step

    def add_snapshot(self, access: Backend, step: int) -> None:
        """Add the training weights after `step` steps."""
        if (span := step - self.step) <= 0 or not self.variables:
            return
        age, statistics = self.counters.age + span, sorted(self.statistics.items())
        weight = span * (_DECAY_EXPONENT + 1) / (age + span * _DECAY_EXPONENT)
        is_first, momentum = age == span, self.ema_momentum
        factors = {
            "average": weight if momentum is None or is_first else 1 - momentum**span,
            "recent": 1 if is_first else min(span / _MIN_STATISTICS_STEPS, 1),
            "gain": [1 / (1 - statistic.decay**span) for _, statistic in statistics],
            "minimum": [statistic.minimum for _, statistic in statistics],
        }
        values = self.average, self.recent, self._before, self._read(access)
        tensors = {key: ops.array(np.array(value, "float32")) for key, value in factors.items()}
        self.average, self.recent, self._before = self._add_snapshot(*values, tensors)
        self.counters, self.step = self.counters._replace(age=age), step

    def swap_in(self, access: Backend, uses_average: bool) -> None:
        """Give the variables the average, or the training weights with the recent statistics."""
        self.training = self.training or self._read_copies(access)
        self.expected = dict(self.average) if uses_average else self.training | self.recent
        self._assign_copies(access, self.expected)

    def swap_out(self, access: Backend) -> None:
        """Give the variables the training weights."""
        self._assign_copies(access, self.training)
        self.training, self.expected = {}, {}

    @contextlib.contextmanager
    def use_recent_statistics(self, access: Backend, step: int) -> Iterator[None]:
        """Add a snapshot. Within this context, the variables hold its `recent` statistics."""
        self.add_snapshot(access, step)
        self._assign_copies(access, self.recent)
        try:
            yield
        finally:
            self._assign_copies(access, self._before)

    def record_values(self, access: Backend, is_complete: bool = True) -> None:
        """Remember the values of the variables, or of the last one alone, for `adopt_changes`."""
        self.expected = self._read_copies(access, None if is_complete else [*self.variables][-1:])

    def adopt_changes(self, access: Backend) -> None:
        """Take each value that the user has set as a training weight, and restart the average."""
        if not (indices := sorted(self.expected)):
            return
        is_changed = ops.convert_to_numpy(self._compare(self._read(access, indices), self.expected))
        if is_changed.any():
            unchanged = {index for index, flag in zip(indices, is_changed, strict=True) if not flag}
            self.record_values(access)
            for values in (self.training, self.recent, self._before):
                values.update({index: self.expected[index] for index in values.keys() - unchanged})
            self._restart(self.training or self.expected)

    def _restart(self, values: Values) -> None:
        self.recent = self.recent or {index: values[index] for index in self.statistics}
        self.average, self.counters = self._copy(values | self.recent), Counters()

    def _read(self, access: Backend, indices: Any = None) -> Values:
        indices = self.variables if indices is None else indices
        return {index: access.read(self.variables[index]) for index in indices}

    def _read_copies(self, access: Backend, indices: Any = None) -> Values:
        return self._copy(self._read(access, indices))

    def _assign_copies(self, access: Backend, values: Values) -> None:
        copies = self._copy(values)
        access.assign([(self.variables[index], value) for index, value in copies.items()])

    # A file holds the evaluation weights as the classifier's, and only the other values here.

    def to_dict(self, access: Backend) -> dict[str, Any]:
        if not self.training:
            return {}
        self.adopt_changes(access)
        stored = {
            f"{name}_{index}": ops.convert_to_numpy(value)
            for name in ("training", "average", "recent")
            for index, value in getattr(self, name).items()
            if value is not self.expected[index]
        }
        indices = {"indices": list(self.variables), "statistics": list(self.recent)}
        arrays = indices | {"counters": self.counters}
        return stored | {key: np.array(value, "int64") for key, value in arrays.items()}

    def load_dict(self, access: Backend, stored: Mapping[str, np.ndarray]) -> None:
        """Restore `to_dict`'s result, once the classifier's weights have been loaded."""
        self.training, self.expected, weights = {}, {}, self.classifier.weights
        indices: Sequence[int] = stored["indices"].tolist() if stored else ()
        if not indices or max(indices) >= len(weights):
            return
        self.variables = {index: weights[index] for index in indices}
        loaded = self._read_copies(access)

        def load_values(name: str, indices: Sequence[int]) -> Values:
            return {i: ops.convert_to_tensor(stored.get(f"{name}_{i}", loaded[i])) for i in indices}

        training, self.average = load_values("training", indices), load_values("average", indices)
        self.recent = load_values("recent", stored["statistics"].tolist())
        self.counters = Counters(*stored["counters"].tolist())
        # Under `skip_mismatch`, the file may be that of another network.
        if all(training[i].shape == self.average[i].shape == loaded[i].shape for i in indices):
            self.training, self.expected = training, loaded
