"""What a `FitSession` needs from the backend between two executions of the training step."""

import collections
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from keras_selectaugment.selectors.monitoring import RawBatch
from keras_selectaugment.training.step import Step
from keras_selectaugment.training.weight_average import Variables


class Backend(Variables, Protocol):
    """The primitives that each trainer implements: it reads, assigns, peeks and compiles."""

    def peek_execution(self) -> list[RawBatch]:
        """Return every shard of the next execution's batches as NumPy arrays."""

    def peek_local(self) -> Iterator[tuple]:
        """Iterate over this process's shard of the next batches, as `(x, y)`."""

    def compile_score(self, step: Step) -> Callable:
        """Return `step.score` for the classifier, with the values that `read` returns."""


class Lookahead:
    """The items that were read from a stream, and have not been trained on yet."""

    def __init__(self) -> None:
        self.items: collections.deque = collections.deque()

    def peek(self, iterator: Iterator) -> Iterator:
        """Iterate over the next items of `iterator`, and keep them. Raise if it is exhausted."""
        if not self.items:
            self.items.append(next(iterator))

        def keep_item(item: Any) -> Any:
            self.items.append(item)
            return item

        return itertools.chain(list(self.items), map(keep_item, iterator))

    def restore(self, iterator: Iterator) -> Iterator:
        """Return `iterator` with the kept items back in front."""
        if not self.items:
            return iterator
        return itertools.chain((self.items.popleft() for _ in range(len(self.items))), iterator)
