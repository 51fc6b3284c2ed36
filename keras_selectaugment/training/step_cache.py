"""The `Step` for each kind of batch that a model has received."""

import collections
import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_selectaugment.backend.host import run_outside_trace
from keras_selectaugment.backend.kernels import TENSORFLOW
from keras_selectaugment.training.arguments import Arguments
from keras_selectaugment.training.batch_spec import BatchSpec
from keras_selectaugment.training.monitoring import MonitorCallback, announce
from keras_selectaugment.training.step import Step

# TensorFlow never frees a program that XLA has compiled. Models with equal arguments therefore
# share their compiled stages, which saves most of that over k folds. These hold no network.
_shared_steps: dict[tuple, Step] = {}


def _build_step(arguments: Arguments, spec: BatchSpec, holds_out: bool) -> Step:
    if not TENSORFLOW or (fingerprint := arguments.compute_fingerprint()) is None:
        return Step(arguments, spec, holds_out)
    # Unlike its hash, a task's `repr` has its statistics, which a probe compiles into its stages.
    task = repr(spec.task) if arguments.selector.probes_each_batch else spec.task
    key = fingerprint, spec.layout, task, holds_out
    if key not in _shared_steps:
        _shared_steps[key] = Step(arguments, spec._replace(feature_source=None), holds_out)
    step = copy.copy(_shared_steps[key])
    step.spec, step.task = spec, spec.task
    return step


class Examples(NamedTuple):
    """The first training samples, for the report's figure."""

    images: np.ndarray
    targets: Any


class StepCache:
    """A model's steps, and the state of its latest `fit`. Keras does not track it."""

    current: Step  # unset before the first `fit`

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self._steps: dict[tuple, Step] = {}
        self._resized_steps: dict[tuple, Step] = {}  # by `current` and the shape of an image
        self.stored_build_config: dict | None = None  # from the file that the model was loaded from
        # Of the latest `fit`:
        self.checked_loss: tuple = ()  # holds the loss for which `current` was checked
        self.holds_out = False  # whether the selector needs held-out samples, and has no others
        self.monitoring: MonitorCallback | None = None  # while it runs
        self.is_verbose = False
        self.examples: Examples | None = None
        self.validation_batches: Sequence = ()  # its first ones, until they are checked
        self.lookahead: collections.deque = collections.deque()  # checked, not yet trained on

    def get_step(self, spec: BatchSpec, holds_out: bool = False) -> Step:
        if (spec, holds_out) not in self._steps:
            self._steps[spec, holds_out] = _build_step(self.arguments, spec, holds_out)
        return self._steps[spec, holds_out]

    def get_step_for_shape(self, shape: Iterable[int]) -> Step:
        """Return the equivalent of `current` for images of this `shape`."""
        step, shape = self.current, tuple(shape)
        if shape == step.layout.shape:
            return step
        if (step, shape) not in self._resized_steps:
            self._resized_steps[step, shape] = run_outside_trace(
                lambda: self.get_step(step.spec.resize(self.arguments, shape), self.holds_out)
            )
        return self._resized_steps[step, shape]

    def announce(self, message: str) -> None:
        announce(message, self.is_verbose)

    def get_images(self, x: Any) -> Any:
        return self.current.layout.get_images(x)
