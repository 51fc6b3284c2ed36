"""When a `fit` updates its `WeightAverage`, and whether it uses the average or the last weights."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np

from keras_selectaugment.backend.host import broadcast_from_first_process
from keras_selectaugment.selectors.adaptive.report import AveragingGain
from keras_selectaugment.selectors.monitoring import Samples, Scorer
from keras_selectaugment.selectors.protocol import TrainingProgress
from keras_selectaugment.tasks.base import ClassScores
from keras_selectaugment.training.backend import Backend
from keras_selectaugment.training.weight_average import WeightAverage

_MIN_SNAPSHOT_INTERVAL = 8  # steps; a snapshot costs up to a fifth of a small network's step
_SNAPSHOT_SPACING = 0.02  # the interval as a fraction of the average's age, if that is longer
_TEST_SIZE = 128  # samples in one paired test
# The growth of the average's age from one test to the next, and to one at the end of a `fit`.
_TEST_SPACING, _LAST_TEST_SPACING = 2.0, 1.2
_MIN_SCORE = 1e-3  # so that no single sample decides the test
_BATCH_HOOKS = "on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end"


def is_worse(scores: np.ndarray, reference: np.ndarray, weights: np.ndarray) -> bool:
    """Return whether the mean log score is below the reference's by over a standard error.

    All arrays are `(samples, classes)`. A score that is not finite counts as 0.
    """
    logs = [np.log(np.maximum(np.nan_to_num(each), _MIN_SCORE)) for each in (scores, reference)]
    differences = np.sum(weights * (logs[0] - logs[1]), axis=1)
    return bool(differences.mean() < -differences.std() / np.sqrt(len(differences)))


def _may_set_weights(callback: keras.callbacks.Callback) -> bool:
    """Return whether `callback` runs code other than Keras's between two steps."""
    modules = (getattr(getattr(callback, hook), "__module__", None) for hook in _BATCH_HOOKS)
    known_prefixes = "keras.", "keras_selectaugment."
    return not all((module or "").startswith(known_prefixes) for module in modules)


class EvaluationWeights:
    """Exists for one `fit`. Without `validation`, the test uses each epoch's first samples."""

    def __init__(
        self, model: keras.Model, validation: Samples | None, user_callbacks: Sequence
    ) -> None:
        self.average: WeightAverage = model.selection.average
        self.validation, self.is_training = validation, False
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        self.has_ema = getattr(optimizer, "use_ema", False)
        self.average.ema_momentum = optimizer.ema_momentum if self.has_ema else None
        self.swaps_ema = any(isinstance(c, keras.callbacks.SwapEMAWeights) for c in user_callbacks)
        self.watches_steps = any(map(_may_set_weights, user_callbacks))

    def begin_epoch(
        self, backend: Backend, progress: TrainingProgress, call_counts: Mapping[int, int]
    ) -> None:
        """Run before the first step, and so after the `on_epoch_begin` of the user's callbacks."""
        self.average.begin_epoch(backend, progress.step, call_counts)
        age, tested_age, _ = self.average.counters
        spacing = _LAST_TEST_SPACING if progress.epoch + 1 == progress.epochs else _TEST_SPACING
        self.is_test_due = not self.has_ema and age + progress.epoch_steps >= spacing * tested_age
        self.batches: list[Samples] = []
        self.is_training = True

    def before_step(self, backend: Backend, step: int) -> None:
        average = self.average
        average.adopt_changes(backend)
        interval = max(_MIN_SNAPSHOT_INTERVAL, _SNAPSHOT_SPACING * average.counters.age)
        if step - average.step >= interval:
            average.add_snapshot(backend, step)
        # With validation data, the first batch only gives the size at which samples are scored.
        required_count = 1 if self.validation else _TEST_SIZE
        if self.is_test_due and sum(map(len, self.batches)) < required_count:
            self.batches += map(Samples.from_data, backend.peek_execution())

    def after_step(self, backend: Backend, may_be_last: bool) -> None:
        """Before the last step, one variable shows whether a callback has replaced all weights."""
        if self.watches_steps:
            self.average.record_values(backend, is_complete=may_be_last)

    def end_epoch(self, backend: Backend, step: int, scorer: Scorer | None) -> None:
        """Give the variables the evaluation weights. Without a `scorer`, the last test stands."""
        average, self.is_training = self.average, False
        average.adopt_changes(backend)
        average.add_snapshot(backend, step)
        if scorer and self.batches:
            self._test_average(backend, scorer)
        average.swap_in(backend, self._uses_average())

    def end_fit(self, backend: Backend) -> None:
        """Keras has just replaced the weights by the optimizer's average, if it has one."""
        if self.has_ema and self.average.training:
            self.average.adopt_changes(backend)
            self.average.swap_in(backend, uses_average=True)

    @contextlib.contextmanager
    def swap_in_temporarily(self, backend: Backend) -> Iterator[None]:
        """Within this context, the variables of an unfinished epoch hold the evaluation weights."""
        self.average.adopt_changes(backend)
        self.average.swap_in(backend, self._uses_average())
        try:
            yield
        finally:
            self.average.swap_out(backend)
            self.after_step(backend, may_be_last=True)

    def _uses_average(self) -> bool:
        return self.swaps_ema if self.has_ema else bool(self.average.counters.uses_average)

    def _test_average(self, backend: Backend, scorer: Scorer) -> None:
        samples = self.validation or Samples.concatenate(self.batches)
        indices = np.arange(len(samples))[:_TEST_SIZE]

        def score_weights(uses_average: bool | None) -> ClassScores:
            if uses_average is not None:
                self.average.swap_in(backend, uses_average)
            return scorer.score(samples, indices, len(self.batches[0]))[0]

        lagging = score_weights(None) if self.validation and self.average.statistics else None
        scores = score_weights(True), score_weights(False)
        is_rejected = is_worse(scores[0].value, scores[1].value, scores[1].weight)
        if self.validation and (weight := scores[1].weight).any():
            pair = scores[is_rejected], lagging or scores[1]
            score, last_score = (np.average(each.is_correct, weights=weight) for each in pair)
            self.average.gain = AveragingGain(float(score), float(last_score), len(indices))
        counters = self.average.counters
        is_accepted = int(broadcast_from_first_process(not is_rejected))
        self.average.counters = counters._replace(tested_age=counters.age, uses_average=is_accepted)
