"""`TunedPool`: `Tuned`'s extra layers, operations and mixing for given magnitudes."""

from collections.abc import Callable, Collection, Sequence

import keras
from keras import ops

from keras_selectaugment.augment.adapters.chains import PixelSpec, describe_layer
from keras_selectaugment.augment.adapters.dry_run import build_member_chains
from keras_selectaugment.augment.adapters.pool import Pool
from keras_selectaugment.augment.label_sources import Augmented, labels_kept, merge_batches
from keras_selectaugment.augment.pixel_range import to_float32
from keras_selectaugment.augment.targets import NO_TARGETS, Targets, move_targets
from keras_selectaugment.augment.tuned.operations import apply_magnitudes
from keras_selectaugment.augment.tuned.sampling import MIXING_OPERATIONS, NAMES
from keras_selectaugment.backend.batch_sizes import jit_padded
from keras_selectaugment.backend.kernels import TORCH
from keras_selectaugment.rng import Tensor, fold


class TunedPool:
    """The interface of `Pool` for a `Tuned` layer. `operation` holds each sample's magnitudes.

    `mixers` holds the `augment_batch` of each of `MIXING_OPERATIONS`. Only the `enabled`
    built-in operations are compiled, so the magnitudes of the others must be 0.
    """

    def __init__(
        self,
        extra: Sequence[keras.Layer],
        mixers: Sequence[Callable[..., Augmented]],
        enabled: Collection[str],
        input_spec: PixelSpec,
    ) -> None:
        chains = [build_member_chains([layer], input_spec)[0] for layer in extra]
        if stages := [stage for chain in chains for stage in chain.inference_stages]:
            raise ValueError(
                f"{describe_layer(stages[0].layer)} also acts in inference, so Tuned cannot "
                "enable and disable it. Move it into the classifier or base_augmentation."
            )
        self.extra_pools = [Pool([chain]) for chain in chains]
        self.adapters = [adapter for pool in self.extra_pools for adapter in pool.adapters]
        if any(pool.mixes_labels for pool in self.extra_pools):
            raise ValueError(
                "The `extra` layers of Tuned must not mix labels. Tuned has the operations "
                f"{' and '.join(MIXING_OPERATIONS)} for that."
            )
        self.mixers, self.mixes_labels = mixers, any(n in enabled for n in MIXING_OPERATIONS)
        self.value_range, self.enabled = input_spec.value_range, frozenset(enabled)
        self._apply_built_in_compiled = jit_padded(self._apply_built_in)

    def apply(
        self,
        images: Tensor,
        seed: Tensor,
        selected: Tensor,
        operation: Tensor,
        targets: Targets = NO_TARGETS,
    ) -> Augmented:
        """Apply the magnitudes `operation`, which must be 0 for samples that are not `selected`."""
        for index, pool in enumerate(self.extra_pools, len(NAMES)):
            sample_mask = operation[:, index] > 0
            members = ops.zeros_like(sample_mask, "int32")
            images = to_float32(images)
            result = pool.apply(images, fold(seed, index), sample_mask, members, targets)
            images, targets = result.images, result.targets
        return self._apply_built_in_compiled(images, seed, operation, targets)

    def _apply_built_in(
        self, images: Tensor, seed: Tensor, magnitudes: Tensor, targets: Targets
    ) -> Augmented:
        if TORCH and targets.coordinates is None and not magnitudes.any():  # eager, so it can skip
            return labels_kept(to_float32(images), *targets)
        unmixed = apply_magnitudes(
            images, magnitudes, seed, self.value_range, targets.border, self.enabled
        )
        images = unmixed.images
        targets = move_targets(targets, unmixed.geometry or (), images)
        result = labels_kept(images, *targets)
        for name, mix in zip(MIXING_OPERATIONS, self.mixers, strict=True):
            can_mix = targets.is_empty or (name == "cutmix" and targets.coordinates is None)
            sample_mask = magnitudes[:, NAMES.index(name)] > 0
            if can_mix and name in self.enabled and (not TORCH or sample_mask.any()):
                mixed = mix(images, fold(seed, 2), sample_mask, self.value_range, *targets)
                result = merge_batches(sample_mask, mixed, result)
        return result
