"""What the backends' trainers share."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_selectaugment.backend.private import KeepsStepLogs
from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import Arrays, Data
from keras_selectaugment.tasks.base import MixedTargets
from keras_selectaugment.tasks.mixed_loss import blend_batch
from keras_selectaugment.training.batch_spec import has_custom_step
from keras_selectaugment.training.fit import inspection
from keras_selectaugment.training.monitoring import StepScorer
from keras_selectaugment.training.preprocessing import Preprocessing
from keras_selectaugment.training.run_variables import Read
from keras_selectaugment.training.step import Step
from keras_selectaugment.training.step_cache import StepCache


class BaseTrainer(KeepsStepLogs):
    """A model that inspects the first batches of each `fit` before anything is traced."""

    _cache: StepCache
    _preprocessing: Preprocessing
    train_function: Callable | None
    can_read_ahead = True  # whether `_train` receives the iterator of a stream

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            self._get_functions = functools.cache(self._build_functions)
            self._get_score_function = functools.cache(self._build_score_function)
            self.train_function = self._train

    def get_extra_log_names(self) -> Sequence[str]:
        return self.epoch_logs.names

    def unwrap_data(self, data: Any) -> Any:
        """Return a training or test batch as the classifier's own step takes it."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        if isinstance(y, MixedTargets):
            y, sample_weight = blend_batch(self._cache.current.task, y, sample_weight)
        return keras.utils.pack_x_y_sample_weight(self._preprocessing(x), y, sample_weight)

    def run_keras_train_step(self, data: tuple) -> dict:
        """Run Keras's step, or the classifier's own, on a backend with stateful variables."""
        if not has_custom_step(self.classifier):
            return keras.Model.train_step(self, data)
        logs = self.classifier.train_step(self.unwrap_data(data))
        return {**logs, **self.epoch_logs.compute_means()}

    def test_step(self, data: Any) -> dict:
        if has_custom_step(self.classifier):
            return self.classifier.test_step(self.unwrap_data(data))
        return super().test_step(data)

    def write_export(self, served: keras.Model, path: str, format: str, **options: Any) -> None:
        served.export(path, format, **options)

    def copy_to_host(self, batch: Any) -> Data:
        """Return every shard of a batch of a stream, as NumPy `(x, y, sample_weight)`."""
        raise NotImplementedError

    def open_variable_scope(self) -> Any:
        """Return the context in which to create variables."""
        return contextlib.nullcontext()

    def build_inference_function(self, read: Read) -> Callable[[Tensor], Tensor]:
        """Return the model in inference mode, as a function that changes no variable."""

        def forward(x: Tensor) -> Tensor:
            groups = self.trainable_variables, self.non_trainable_variables
            values = ([read(variable) for variable in group] for group in groups)
            return self.stateless_call(*values, x, training=False)[0]

        return forward

    def _build_keras_function(self) -> Callable:
        """Return a new train function of Keras's, with `train_step` inside it."""
        outer = self.train_function
        # A new object, so that JAX does not reuse an earlier trace.
        self.__dict__["train_step"] = functools.partial(self.train_step)
        try:
            super().make_train_function(force=True)
            return self.train_function  # type: ignore[return-value]
        finally:
            del self.__dict__["train_step"]
            self.train_function = outer

    def _is_monitor_due(self) -> bool:
        return self._cache.monitoring is not None and self._cache.monitoring.is_due()

    def _peek_batches(self, iterator: Iterator, count: int) -> list:
        """Return the next `count` items of `iterator`, and keep them for training."""
        lookahead = self._cache.lookahead
        lookahead.extend(itertools.islice(iterator, max(count - len(lookahead), 0)))
        if not lookahead:
            raise StopIteration
        return list(itertools.islice(lookahead, count))

    def _run_monitor(
        self, batches: Sequence[Data], read: Read, get_score_function: Callable[[Step], Callable]
    ) -> tuple[Arrays, Arrays]:
        """Show the next `batches` to the monitor. Return the selector's state before and after."""
        cache, state = self._cache, self.selection.read_state(read)
        assert cache.monitoring is not None
        values = {key: ops.convert_to_numpy(value) for key, value in state.items()}
        scorer = StepScorer(cache.current, state, cache.get_step_for_shape, get_score_function)
        return values, cache.monitoring.observe(values, batches, scorer)

    def _needs_inspection(self) -> bool:
        return inspection.needs_inspection(self, self._cache)

    def _inspect_stream(self, iterator: Iterator, get_local: Callable[[Any], Any]) -> None:
        """Check the first batches of `iterator`. `get_local` returns this process's shard."""
        lookahead = self._cache.lookahead
        lookahead.clear()
        first = next(iterator)

        def iterate_batches() -> Iterator[tuple]:
            for item in itertools.chain([first], iterator):
                lookahead.append(item)
                yield keras.utils.unpack_x_y_sample_weight(get_local(item))[:2]

        inspection.inspect_training_data(self, self._cache, iterate_batches())

    def _restore_lookahead(self, iterator: Iterator) -> Iterator:
        """Return `iterator`, with the batches that were read ahead back in front."""
        lookahead = self._cache.lookahead
        return itertools.chain((lookahead.popleft() for _ in range(len(lookahead))), iterator)
