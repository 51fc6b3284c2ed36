"""The `Step` for each kind of batch that a model has received."""

import copy
from collections.abc import Iterable

from keras_selectaugment.backend.host import run_outside_trace
from keras_selectaugment.backend.kernels import TENSORFLOW
from keras_selectaugment.training.arguments import Arguments
from keras_selectaugment.training.batch_spec import BatchSpec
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


class StepCache:
    """A model's steps, so that each is traced once. Keras does not track it."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self._steps: dict[tuple, Step] = {}
        self._resized_steps: dict[tuple, Step] = {}

    def get_step(self, spec: BatchSpec, holds_out: bool = False) -> Step:
        if (spec, holds_out) not in self._steps:
            self._steps[spec, holds_out] = _build_step(self.arguments, spec, holds_out)
        return self._steps[spec, holds_out]

    def get_resized_step(self, step: Step, shape: Iterable[int]) -> Step:
        """Return the equivalent of `step` for images of this `shape`."""
        if (shape := tuple(shape)) == step.layout.shape:
            return step
        if (step, shape) not in self._resized_steps:
            self._resized_steps[step, shape] = run_outside_trace(
                lambda: self.get_step(step.spec.resize(self.arguments, shape), step.holds_out)
            )
        return self._resized_steps[step, shape]
