"""What a `fit` needs from the backend between two executions of the training step."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_selectaugment.rng import Tensor
from keras_selectaugment.selectors.monitoring import RawBatch
from keras_selectaugment.training.run_variables import Assignments
from keras_selectaugment.training.step import Step


class Backend:
    """Reads, assigns, peeks and compiles. Each trainer has a subclass.

    `iterator` is the stream, which is empty outside a training step, and `lookahead` keeps the
    items that were read from it and have not been trained on yet.
    """

    def __init__(self, model: keras.Model, iterator: Iterable = (), lookahead: Any = None) -> None:
        self.model, self.iterator = model, iter(iterator)
        self.lookahead: collections.deque = collections.deque() if lookahead is None else lookahead

    def read(self, variable: keras.Variable) -> Tensor:
        """Return the value of `variable`, which is valid until it is assigned or trained."""
        return keras.ops.convert_to_tensor(variable)

    def assign(self, assignments: Assignments) -> None:
        for variable, value in assignments:
            variable.assign(value)  # under a strategy, the mean over the replicas

    def compile_score(self, step: Step) -> Callable:
        """Return `step.score` for the classifier, with the values that `read` returns."""
        raise NotImplementedError

    def copy_to_host(self, batch: Any) -> RawBatch:
        """Return every shard of a batch of a stream, as NumPy `(x, y, sample_weight)`."""
        raise NotImplementedError

    def get_local_batch(self, item: Any) -> Any:
        """Return this process's shard of the first batch in an `item` of a stream."""
        return self.copy_to_host(item)

    def peek_execution(self) -> list[RawBatch]:
        batches = itertools.islice(self.peek_items(), self.model.steps_per_execution)
        return list(map(self.copy_to_host, batches))

    def peek_local(self) -> Iterator[tuple]:
        """Iterate over this process's shard of the next batches, as `(x, y)`."""
        batches = map(self.get_local_batch, self.peek_items())
        return (keras.utils.unpack_x_y_sample_weight(batch)[:2] for batch in batches)

    def peek_items(self) -> Iterator:
        """Iterate over the next items of the stream, and keep them. Raise if it is exhausted."""
        if not self.lookahead:
            self.lookahead.append(next(self.iterator))

        def keep_item(item: Any) -> Any:
            self.lookahead.append(item)
            return item

        return itertools.chain(list(self.lookahead), map(keep_item, self.iterator))

    def restore_stream(self) -> Iterator:
        """Return the stream with the kept items back in front."""
        kept = (self.lookahead.popleft() for _ in range(len(self.lookahead)))
        return itertools.chain(kept, self.iterator) if self.lookahead else self.iterator
