"""`Pool`: the user's augmentations as one pure function of a batch and a seed."""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_selectaugment import rng
from keras_selectaugment.augment.adapters.chains import Chain, Stage
from keras_selectaugment.augment.adapters.layer_adapter import LayerAdapter
from keras_selectaugment.augment.base import Augmentation
from keras_selectaugment.augment.choice import RandomChoice
from keras_selectaugment.augment.label_sources import (
    Augmented,
    compose_mixing,
    labels_kept,
    merge_batches,
)
from keras_selectaugment.augment.targets import NO_TARGETS, Targets
from keras_selectaugment.backend.batch_sizes import jit_padded
from keras_selectaugment.backend.kernels import jit
from keras_selectaugment.rng import Tensor

_SEEDS_PER_MEMBER = 1000  # more than the number of stages of any chain


def _supports_padding(layer: Any) -> bool:
    """Return whether only this package's code runs: another `transform` may read any sample."""
    inner = layer.get_members() if isinstance(layer, RandomChoice) else getattr(layer, "extra", ())
    package = __name__.partition(".")[0]
    is_built_in = type(layer).__module__.startswith(f"{package}.")
    return is_built_in and isinstance(layer, Augmentation) and all(map(_supports_padding, inner))


def _compile(fn: Callable[..., Augmented], *layers: Any) -> Callable[..., Augmented]:
    return jit_padded(fn) if all(map(_supports_padding, layers)) else jit(fn)


class Pool:
    """Applies to each selected sample the member with index `operation`.

    The other samples are returned as they are at inference. `apply(images, seed, selected,
    operation, targets)` is compiled as a whole unless a layer needs a `LayerAdapter`.
    """

    def __init__(self, members: Sequence[Chain]) -> None:
        layers = [stage.layer for member in members for stage in member.stages]
        compiles_as_whole = all(isinstance(layer, Augmentation) for layer in layers)

        def build_function(stage: Stage) -> Callable[..., Augmented]:
            if not isinstance(layer := stage.layer, Augmentation):
                return LayerAdapter(stage)
            value_range = layer.value_range or stage.input_spec.value_range

            def augment(
                images: Tensor, seed: Tensor, selected: Tensor, targets: Targets
            ) -> Augmented:
                return layer.augment_batch(images, seed, selected, value_range, *targets)

            return augment if compiles_as_whole else _compile(augment, layer)

        self.chains = [[build_function(stage) for stage in member.stages] for member in members]
        self.adapters = [f for chain in self.chains for f in chain if isinstance(f, LayerAdapter)]
        self.mixes_labels = any(getattr(x, "mixes_labels", False) for x in self.adapters + layers)
        self.apply = _compile(self._apply, *layers) if compiles_as_whole else self._apply

    def _apply(
        self,
        images: Tensor,
        seed: Tensor,
        selected: Tensor,
        operation: Tensor,
        targets: Targets = NO_TARGETS,
    ) -> Augmented:
        merged = None
        for member_index, chain in enumerate(self.chains):
            member_mask = ops.logical_and(selected, operation == member_index)
            result = labels_kept(images, *targets)
            for stage_index, augment in enumerate(chain):
                stage_seed = rng.fold(seed, _SEEDS_PER_MEMBER * member_index + stage_index)
                augmented = augment(result.images, stage_seed, member_mask, result.targets)
                result = compose_mixing(result, augmented)
            merged = result if merged is None else merge_batches(member_mask, result, merged)
        assert merged is not None
        return merged
