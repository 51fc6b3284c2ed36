"""`FitSession`: the state of one `fit`, and what happens around its steps."""

import collections
import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_selectaugment.backend.host import broadcast_from_first_process
from keras_selectaugment.selectors import Adaptive
from keras_selectaugment.selectors.adaptive.monitor import AdaptiveMonitor
from keras_selectaugment.selectors.monitoring import Arrays, Samples, Scorer
from keras_selectaugment.selectors.protocol import TrainingProgress
from keras_selectaugment.tasks.inference import describe_inference
from keras_selectaugment.training.backend import Backend
from keras_selectaugment.training.fit import inputs, validation
from keras_selectaugment.training.fit.callbacks import NonFiniteCallback, PlateauReferences
from keras_selectaugment.training.fit.evaluation_weights import EvaluationWeights
from keras_selectaugment.training.fit.inputs import FitArguments
from keras_selectaugment.training.fit.inspection import Inspection, inspect_batches
from keras_selectaugment.training.network_layers import SAMPLE_COUNT, find_random_layers
from keras_selectaugment.training.shuffling import Shuffler
from keras_selectaugment.training.step import Step, StepCache

logger = logging.getLogger("keras_selectaugment")


class FitSession(keras.callbacks.Callback):
    """Keras calls the `on_` hooks before those of the user. The trainer calls the other two.

    A model keeps its latest session, whose inspection serves `report` and `train_on_batch`.
    """

    def __init__(
        self, model: keras.Model, cache: StepCache, inspection: Inspection | None = None
    ) -> None:
        super().__init__()
        # Reading `Callback.model` would copy JAX's training state into the variables.
        self.wrapper, self.run, self.cache = model, model.selection, cache
        self.inspection = inspection  # that of the previous session, until this one has its own
        self.inspected_loss: tuple = ()  # holds the loss for which this session was inspected
        self.lookahead, self.is_verbose, self.epoch_step = collections.deque[Any](), False, 0
        self.validation_batches: Sequence[tuple] = ()  # the first ones, until they are inspected
        self.validation_samples: Samples | None = None
        self.layer_samples: Samples | None = None  # on which `report` measures the random layers
        self.holds_out = False  # whether the selector needs held-out samples, and has no others
        self.shuffler: Shuffler | None = None
        self.monitor: AdaptiveMonitor | None = None
        self.weights: EvaluationWeights | None = None
        self.plateaus = PlateauReferences(())

    @property
    def step(self) -> Step:
        """The step for the first batch. It exists once the data has been inspected."""
        assert self.inspection is not None
        return self.inspection.step

    def get_step(self, x: Any) -> Step:
        """Return the step for the inputs `x`, whose images may differ in size from the first."""
        shape = tuple(self.step.layout.get_images(x).shape[1:])
        return self.cache.get_resized_step(self.step, shape)

    # Before Keras's `fit`, and after it.

    @contextlib.contextmanager
    def prepare_fit(self, fit_kwargs: FitArguments) -> Iterator[FitArguments]:
        """Yield the arguments for Keras. Arrays are checked now, and a stream at its first step."""
        inputs.check_declared_structure(self.wrapper.classifier, fit_kwargs["x"], fit_kwargs["y"])
        self.is_verbose = bool(fit_kwargs["verbose"])
        try:
            is_stream = inputs.is_stream(fit_kwargs["x"], fit_kwargs["y"])
            fit_kwargs = (self._prepare_stream if is_stream else self._prepare_arrays)(fit_kwargs)
            self._build_monitors(inputs.get_callbacks(fit_kwargs))
            yield self._add_callbacks(fit_kwargs)
        except KeyboardInterrupt:
            self._swap_in_evaluation_weights(tests=False)
            raise
        finally:
            self.monitor = self.weights = self.validation_samples = self.shuffler = None
            self.validation_batches, self.lookahead = (), collections.deque()
            self.plateaus = PlateauReferences(())

    def _prepare_arrays(self, fit_kwargs: FitArguments) -> FitArguments:
        y = fit_kwargs["y"]
        is_split = bool(fit_kwargs["validation_split"]) and fit_kwargs["validation_data"] is None
        fit_kwargs = self._prepare_validation(inputs.apply_validation_split(fit_kwargs))
        self.inspect([(fit_kwargs["x"], y)])
        if is_split and self.validation_samples is not None and self.inspection:
            labels = fit_kwargs["y"], fit_kwargs["validation_data"][1]
            if not validation.is_split_representative(self.step.task, *labels):
                self.validation_samples = None
                self.holds_out = self.wrapper.selector.uses_held_out_data
                step = self.cache.get_step(self.step.spec, self.holds_out)
                self.inspection = self.inspection._replace(step=step)
        seed = self.run.get_progress()["seed"]
        fit_kwargs, self.shuffler = inputs.shuffle_arrays(fit_kwargs, seed)
        self._shuffle(epoch=0)
        return fit_kwargs

    def _prepare_stream(self, fit_kwargs: FitArguments) -> FitArguments:
        fit_kwargs = self._prepare_validation(fit_kwargs)
        if self.wrapper.can_read_ahead:
            return fit_kwargs
        batches, stream = inputs.peek_stream(fit_kwargs["x"])
        self.inspect(batches)
        return fit_kwargs | {"x": stream}

    def _prepare_validation(self, fit_kwargs: FitArguments) -> FitArguments:
        fit_kwargs, self.validation_batches = inputs.peek_validation_batches(fit_kwargs)
        uses_held_out_data = self.wrapper.selector.uses_held_out_data
        if uses_held_out_data or self.run.average:
            fit_kwargs, self.validation_samples = validation.sample_validation_data(
                fit_kwargs, self.wrapper.build_backend().copy_to_host
            )
            self.holds_out = uses_held_out_data and self.validation_samples is None
        return fit_kwargs

    def _build_monitors(self, user_callbacks: Sequence[keras.callbacks.Callback]) -> None:
        classifier, selector = self.wrapper.classifier, self.wrapper.selector
        if self.run.average:
            self.weights = EvaluationWeights(self.wrapper, self.validation_samples, user_callbacks)
        if isinstance(selector, Adaptive):
            trainable_count = sum(math.prod(w.shape) for w in classifier.trainable_weights)
            count = sum(math.prod(weight.shape) for weight in classifier.weights)
            self.plateaus = PlateauReferences(user_callbacks)
            self.has_random_layers = bool(find_random_layers(classifier))
            may_stop = any(isinstance(c, keras.callbacks.EarlyStopping) for c in user_callbacks)
            fraction = trainable_count / count if count else 1
            rule = selector.build_rule(self.cache.arguments.build_action_space())
            self.monitor = AdaptiveMonitor(rule, self.validation_samples, may_stop, fraction)

    def _add_callbacks(self, fit_kwargs: FitArguments) -> FitArguments:
        # Keras gives no `params` to the members of a user's `CallbackList`.
        steps = len(self.shuffler) if self.shuffler else fit_kwargs["steps_per_epoch"]
        self.set_params({"epochs": fit_kwargs["epochs"], "steps": steps})
        user_callbacks = inputs.get_callbacks(fit_kwargs)
        self.saves_wrapper = any(
            isinstance(callback, keras.callbacks.ModelCheckpoint)
            and str(callback.filepath).endswith(".keras")
            for callback in user_callbacks
        )
        guard = NonFiniteCallback(self.wrapper, lambda: self.step.adapters, user_callbacks)
        return inputs.replace_callbacks(fit_kwargs, [guard, self, *user_callbacks])

    # The inspection of the first batches.

    def needs_inspection(self) -> bool:
        return self.inspected_loss != (self.wrapper.loss,)

    def inspect(self, batches: Iterable[tuple]) -> None:
        model, validation_batches = self.wrapper, self.validation_batches
        self.inspection = inspect_batches(
            model, self.cache, batches, self.announce, validation_batches, self.holds_out
        )
        self.inspected_loss, self.validation_batches = (self.wrapper.loss,), ()
        if description := describe_inference(self.step.task, self.cache.arguments.task):
            self.announce(f"the inferred task is {description}.")

    # The hooks, in the order in which they run.

    def on_train_begin(self, logs: Any = None) -> None:
        if self.saves_wrapper:
            self.announce(
                "a checkpoint loads after `import keras_selectaugment`. Without this package, pass "
                "it to the network's `load_weights`."
            )
        if self.monitor and not self.run.get_progress()["frozen"]:
            self.announce(self.monitor.describe_plan())

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Everything here follows from `epoch` and the variables, so a resumed run is the same."""
        last_epoch_steps = self.run.get_progress()["epoch_steps"] if epoch else 0
        self.run.set_progress(
            epoch=epoch,
            epochs=self.params["epochs"],
            epoch_steps=self.params.get("steps") or last_epoch_steps,
            epoch_step=0,
        )
        self._shuffle(epoch)
        self.epoch_start = TrainingProgress(**self.run.get_progress())
        if monitor := self.monitor:
            self._update_state(lambda values: monitor.begin_epoch(values, self.epoch_start))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.epoch_step = batch

    def before_step(self, backend: Backend) -> None:
        """Run before each execution of the step. Unless work is due, the device does not wait."""
        if self.needs_inspection():
            self.lookahead.clear()  # without a batch that `train_on_batch` has refused
            self.inspect(backend.peek_local())
        if self.weights and self.inspection:
            if not self.weights.is_training:
                self.weights.begin_epoch(backend, self.epoch_start, self.inspection.call_counts)
            self.weights.before_step(backend, self.epoch_start.step + self.epoch_step)
        if self.monitor and self.monitor.needs_batch(self.epoch_step):
            self._run_monitor(self.monitor, backend)

    def after_step(self, backend: Backend) -> None:
        if self.weights:
            next_step = self.epoch_step + self.wrapper.steps_per_execution
            self.weights.after_step(backend, next_step >= self.epoch_start.epoch_steps)

    def on_test_begin(self, logs: Any = None) -> None:
        self._swap_in_evaluation_weights()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._swap_in_evaluation_weights()
        self.run.set_progress(epoch_steps=self.run.get_progress()["epoch_step"])
        if self.monitor:
            self._update_state(self.monitor.end_epoch)
            self.plateaus.end_epoch(self.monitor.epoch_amount)

    def on_train_end(self, logs: Any = None) -> None:
        self.run.set_progress(epoch=0, epochs=0, epoch_step=0)
        if self.weights:
            self.weights.end_fit(self.wrapper.build_backend())
        if self.monitor and (message := self.monitor.describe_outcome(self.run.to_numpy())):
            self.announce(message)

    def use_evaluation_weights(self) -> contextlib.AbstractContextManager:
        """Return a context in which the variables hold them, also in the middle of an epoch."""
        if self.weights and self.weights.is_training:
            return self.weights.swap_in_temporarily(self.wrapper.build_backend())
        return contextlib.nullcontext()

    def announce(self, message: str) -> None:
        """Log `message`, and print it if `fit` prints its progress."""
        logger.info("SelectAugment: %s", message)
        if self.is_verbose and keras.config.is_interactive_logging_enabled():
            print(f"SelectAugment: {message}")

    def _shuffle(self, epoch: int) -> None:
        if self.shuffler is not None:
            progress = self.run.get_progress()
            self.shuffler.seed = progress["seed"]  # a restored backup brings its own
            # A second `fit` counts its epochs from 0 again, and must not repeat the orders.
            self.shuffler.set_epoch(max(epoch, math.ceil(progress["step"] / len(self.shuffler))))

    def _swap_in_evaluation_weights(self, tests: bool = True) -> None:
        if self.weights and self.weights.is_training:
            backend = self.wrapper.build_backend()
            scorer = self._build_scorer(backend) if tests else None
            self.weights.end_epoch(backend, self.run.get_progress()["step"], scorer)

    def _build_scorer(self, backend: Backend) -> Scorer:
        """Validation images may have another size than training images, and so another step."""
        step, state = self.step, self.run.read_state(backend.read)

        def score_batch(data: tuple, *arguments: Any) -> tuple:
            score = backend.compile_score(self.get_step(data[0]))
            return score((step.layout.select_inputs(data[0]), *data[1:]), *arguments)

        def find_held_out(data: tuple) -> Any:
            data = step.layout.select_inputs(data[0]), *data[1:]
            return ops.convert_to_numpy(self.get_step(data[0]).find_held_out(state, data)[0])

        shape = step.chains.members[0].output_spec.shape
        return Scorer(step.actions, step.task.class_heads, shape, score_batch, find_held_out)

    def _run_monitor(self, monitor: AdaptiveMonitor, backend: Backend) -> None:
        batches, scorer = backend.peek_execution(), self._build_scorer(backend)
        samples = Samples.concatenate(list(map(Samples.from_data, batches)))
        if self.has_random_layers and len(self.layer_samples or ()) < SAMPLE_COUNT:
            parts = [*filter(None, [self.layer_samples]), samples]
            kept = self.validation_samples or Samples.concatenate(parts)
            self.layer_samples = kept.take(np.arange(len(kept))[:SAMPLE_COUNT])
        values = self.run.read_state(lambda variable: ops.convert_to_numpy(backend.read(variable)))
        average = self.run.average
        with contextlib.ExitStack() as stack:
            if average and average.statistics and monitor.may_score(self.epoch_step):
                step = self.epoch_start.step + self.epoch_step
                stack.enter_context(average.use_recent_statistics(backend, step))
            updated = monitor.observe(values, self.epoch_step, len(batches), samples, scorer)
        # Each process may have sampled other validation data.
        backend.assign(self.run.find_changes(values, broadcast_from_first_process(updated)))

    def _update_state(self, update: Callable[[Arrays], Arrays]) -> None:
        values = self.run.to_numpy()
        self.wrapper.build_backend().assign(self.run.find_changes(values, update(values)))
