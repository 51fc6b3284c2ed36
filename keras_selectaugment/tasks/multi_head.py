"""A network whose outputs or targets are a list or a dict. Each head has a task of its own."""

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.base import Augmented
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import ClassScores, MixedTargets, SampleScores, Task
from keras_selectaugment.tasks.movers import Mover


class Head(NamedTuple):
    """One output that has a target."""

    name: str  # its key in a dict of outputs, or the name of its layer
    position: int  # among the flattened outputs
    task: Task


def get_head_entry(structure: Any, name: str, index: int) -> Any:
    """Return one head's entry of targets, losses or sample weights, as Keras matches them."""
    if isinstance(structure, MixedTargets):
        fields = "y", "sample_weight", "clean_outputs"
        parts = {field: get_head_entry(getattr(structure, field), name, index) for field in fields}
        return structure._replace(**parts)
    if not keras.tree.is_nested(structure):
        return structure
    if isinstance(structure, dict):
        return structure.get(name)
    entries = keras.tree.flatten(structure)
    return entries[index] if index < len(entries) else None


@dataclasses.dataclass(frozen=True)
class MultiHead(Task):
    """The scores have the columns of every head. The heads have disjoint class indices."""

    heads: tuple[Head, ...]

    def describe(self) -> str:
        return "; ".join(f"{head.task.describe()}, for {head.name!r}" for head in self.heads)

    @property
    def class_count(self) -> int:
        return sum(head.task.class_count for head in self.heads)

    @property
    def class_heads(self) -> np.ndarray:
        parts = [head.task.class_heads for head in self.heads]
        offsets = np.cumsum([0, *(part.max() + 1 for part in parts[:-1])]).tolist()
        return np.concatenate(list(map(operator.add, parts, offsets)))

    def check_targets(self, y: Any) -> None:
        for task, head_y in self._split(y):
            task.check_targets(head_y)

    def get_class_indices(self, y: Any) -> Tensor:
        return self._join_classes([task.get_class_indices(part) for task, part in self._split(y)])

    def compute_valid_mask(self, y: Any, sample_weight: Any) -> Tensor:
        masks = [task.compute_valid_mask(*parts) for task, *parts in self._split(y, sample_weight)]
        return ops.max(ops.stack(masks), axis=0)

    def compute_class_scores(self, targets: MixedTargets, outputs: Any) -> ClassScores:
        scores = [task.compute_class_scores(*args) for task, *args in self._split(targets, outputs)]
        classes, *other_fields = zip(*scores, strict=True)
        columns = (ops.concatenate(list(field), axis=1) for field in other_fields)
        return ClassScores(self._join_classes(classes), *columns)

    def compute_sample_scores(self, targets: MixedTargets, outputs: Any) -> SampleScores:
        heads = self._split(targets, outputs)
        scores = [task.compute_sample_scores(*args) for task, *args in heads]
        return SampleScores(*(sum(field) / len(scores) for field in zip(*scores, strict=True)))

    def mix_targets(self, targets: MixedTargets) -> Any:
        mixed = [task.mix_targets(part) for task, part in self._split(targets)]
        return _replace_entries(targets.y, self.heads, mixed)

    def blend_targets(self, targets: MixedTargets) -> Any:
        blended = [task.blend_targets(part) for task, part in self._split(targets)]
        return _replace_entries(targets.y, self.heads, blended)

    def move_targets(self, y: Any, sample_weight: Any, mover: Mover) -> tuple[Any, Any]:
        moved = [task.move_targets(*parts, mover) for task, *parts in self._split(y, sample_weight)]
        moved_y, weights = zip(*moved, strict=True)
        y = _replace_entries(y, self.heads, moved_y)
        return y, _replace_entries(sample_weight, self.heads, weights)

    def build_targets(self, y: Any, augmented: Augmented) -> MixedTargets:
        kinds = {head.task.has_pixel_targets for head in self.heads}
        if len(kinds) > 1 and augmented.sources.shape[1] > 1:
            raise ValueError(
                "Samples cannot be mixed for a network that has a segmentation head and another "
                "head. Use an `augmentation` that does not mix, such as 'auto'."
            )
        return super().build_targets(y, augmented)

    def _split(self, *structures: Any) -> Iterator[tuple]:
        """Yield each head's task, followed by its entry of each of `structures`."""
        for head in self.heads:
            yield head.task, *(get_head_entry(s, head.name, head.position) for s in structures)

    def _join_classes(self, classes: Sequence[Tensor]) -> Tensor:
        offsets = np.cumsum([0, *(head.task.class_count for head in self.heads[:-1])]).tolist()
        return ops.concatenate(list(map(operator.add, classes, offsets)), axis=1)


def _replace_entries(structure: Any, heads: Sequence[Head], values: Sequence[Any]) -> Any:
    if not keras.tree.is_nested(structure):
        return values[0]
    pairs = list(zip(heads, values, strict=True))
    if isinstance(structure, dict):
        return structure | {head.name: value for head, value in pairs if head.name in structure}
    entries = dict(enumerate(keras.tree.flatten(structure)))
    entries |= {head.position: value for head, value in pairs if head.position in entries}
    return keras.tree.pack_sequence_as(structure, list(entries.values()))
