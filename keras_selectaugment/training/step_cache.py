"""The `Step` for each kind of batch that a model has received."""

import copy
import functools

from keras_selectaugment.backend.host import run_outside_trace
from keras_selectaugment.backend.kernels import TENSORFLOW
from keras_selectaugment.training.arguments import Arguments
from keras_selectaugment.training.preprocessing import build_chains
from keras_selectaugment.training.step import BatchSpec, Step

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
        self.get_step = functools.cache(functools.partial(_build_step, arguments))
        self.get_resized_step = functools.cache(self._resize_step)

    def _resize_step(self, step: Step, shape: tuple[int, ...]) -> Step:
        """Return the equivalent of `step` for images of another `shape` in the same stream."""
        layout = step.layout._replace(shape=shape)

        def build_step() -> Step:
            spec = step.spec._replace(layout=layout, chains=build_chains(self.arguments, layout))
            return self.get_step(spec, step.holds_out)

        return step if layout == step.layout else run_outside_trace(build_step)
