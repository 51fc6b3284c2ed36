"""The operations of `Tuned` as a pure function of a batch and its magnitudes.

All geometric operations are composed into one gather. The others follow in a fixed order, so each
is traced once and each statistic of an image is computed once.
"""

import math
from collections.abc import Callable, Collection, Sequence

import keras
import numpy as np
from keras import ops

from keras_selectaugment.augment.adapters import chains
from keras_selectaugment.augment.adapters.pool import Pool
from keras_selectaugment.augment.base import Augmented, labels_kept
from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.functional.plans import PlanOptions, run_in_fixed_order
from keras_selectaugment.augment.pixel_range import ValueRange, resolve_fill, to_float32
from keras_selectaugment.augment.policies.tables import RANGES, WARPS, Range
from keras_selectaugment.augment.targets import Border, Targets, Warp, merge_batches, move_targets
from keras_selectaugment.augment.tuned import sampling
from keras_selectaugment.augment.tuned.sampling import MIXING_OPERATIONS, NAMES, TUNABLE
from keras_selectaugment.backend.batch_sizes import jit_padded
from keras_selectaugment.backend.kernels import TORCH, prevent_fusion
from keras_selectaugment.rng import Tensor, fold, uniform

MAX_OPERATIONS_PER_SAMPLE = 3  # of TUNABLE: those with the largest magnitudes
# The two that normalize an image come first, because they would undo the others.
_COLOR_ORDER = (
    *("equalize", "auto_contrast", "contrast", "color", "brightness", "sharpness"),
    *("posterize", "solarize"),
)
_RANGES = RANGES["wide"] | {
    **dict.fromkeys(("translate_x", "translate_y"), Range(0, 0.5, is_signed=True)),
    **dict.fromkeys(("auto_contrast", "equalize"), Range(0, 1)),  # the weight of the result
    "erase": Range(0, 1 / 3),  # the fraction of the area
}
_MAX_ERASE_ASPECT_RATIO = 3


def apply_magnitudes(
    images: Tensor,
    magnitudes: Tensor,
    seed: Tensor,
    value_range: ValueRange,
    border: Border = None,
    enabled: Collection[str] = NAMES,
) -> Augmented:
    """Apply each operation of `NAMES` at its magnitude, a fraction of its wide range.

    Signs and positions are sampled here. uint8 images are rounded after each operation, and
    float32 images only by "posterize" and "equalize". Without a `border`, zooms and shifts reflect
    and other warps fill. Only the `enabled` operations are compiled.
    """
    uniforms = uniform(fold(seed, 0), (ops.shape(images)[0], 7 + len(TUNABLE)))
    (uniforms,) = prevent_fusion(uniforms)  # repeated in each consumer, it slows compilation
    placement_uniforms, box_uniforms, sign_uniforms = ops.split(uniforms, [4, 7], axis=1)
    tunable = magnitudes[:, : len(TUNABLE)]
    ranks = ops.sum(ops.cast(tunable[:, None] > tunable[:, :, None], "int32"), axis=2)
    tunable = ops.where(ranks < MAX_OPERATIONS_PER_SAMPLE, tunable, 0.0)
    ranges = ops.convert_to_tensor(np.array([_RANGES[name][:3] for name in TUNABLE], "float32"))
    start, span, is_signed = ops.unstack(ranges, 3, axis=1)
    amounts = tunable * ops.where(sign_uniforms < is_signed / 2, -span, span) + start
    columns = ops.concatenate([amounts, magnitudes[:, len(TUNABLE) : len(NAMES)]], axis=1)
    (columns,) = prevent_fusion(columns)
    amount = dict(zip(NAMES, ops.split(columns, len(NAMES), axis=1), strict=True))
    fill = resolve_fill(None, value_range, images)

    warp, full_transform = _compose_matrices(images, amount, 2 * placement_uniforms - 1)
    indices = geometry.compute_warp_indices(images, full_transform, reflects=border != "fill")
    fills = border == "fill" or (border is None and any(name in enabled for name in WARPS))
    if fills and border is None:
        is_inside = geometry.compute_warp_indices(images, warp, reflects=False) >= 0
        (indices,) = prevent_fusion(ops.where(is_inside, indices, -1))
    images = geometry.read_pixels(images, indices, ops.cast(fill, images.dtype) if fills else None)

    amount["posterize"] = ops.round(amount["posterize"])
    parameters = {name: amount[name] for name in _COLOR_ORDER if name in enabled}
    if "erase" in enabled:
        (height, width), side = geometry.get_image_size(images), ops.sqrt(amount["erase"][:, 0])
        stretch = ops.exp((box_uniforms[:, 2] - 0.5) * math.log(_MAX_ERASE_ASPECT_RATIO))
        sides = ops.round(height * side * stretch), ops.round(width * side / stretch)
        parameters["box"] = geometry.compute_inner_box(images, box_uniforms[:, :2], *sides)
    if parameters:
        used_columns = [TUNABLE.index(n) for n in (*_COLOR_ORDER, "erase") if n in enabled]
        options = PlanOptions(value_range, fill, matches_pillow=False)
        is_applied = ops.take(tunable, used_columns, axis=1) > 0
        images = run_in_fixed_order(images, parameters, is_applied, options)
    return labels_kept(to_float32(images), geometry=(Warp(full_transform),))


def _compose_matrices(
    images: Tensor, amount: dict[str, Tensor], offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Return two `(B, 6)` matrices: of the warps alone, and of all geometric operations.

    The first determines which pixels are filled: zooms and shifts reflect at the borders instead.
    `amount` holds `(B, 1)` columns, and `offsets` is `(B, 4)`, uniform from -1 to 1.
    """
    height, width = geometry.get_image_size(images)
    # `x` and `y` are the source coordinates relative to the center, as coefficients of (x, y, 1).
    x_axis, y_axis, one = ops.unstack(ops.eye(3, dtype="float32"), 3)
    x_center, y_center = one * (width / 2), one * (height / 2)
    x, y = x_axis - x_center, y_axis - y_center
    x = x + amount["shear_x"] * y
    y = y + amount["shear_y"] * x
    angle = amount["rotate"] * math.radians(1)
    cos, sin = ops.cos(angle), ops.sin(angle)
    x, y = cos * x - sin * y, sin * x + cos * y
    x, y = x + amount["translate_x"] * width * one, y + amount["translate_y"] * height * one
    warp = ops.concatenate([x + x_center, y + y_center], axis=1)

    def zoom_shift_and_flip(coordinate: Tensor, side: Tensor, flip: Tensor, column: int) -> Tensor:
        cropped = sampling.ZOOM * amount["zoom"]
        zoom_offset = side * cropped * offsets[:, column, None] / 2
        max_shift = side * sampling.SHIFT * amount["shift"]
        shift = ops.round(offsets[:, column + 1, None] * (max_shift + 0.49))
        scale = ops.where(flip > 0, cropped - 1, 1 - cropped)
        return coordinate * scale + (zoom_offset + shift + side / 2) * one

    x = zoom_shift_and_flip(x, width, amount["mirror"], 0)
    y = zoom_shift_and_flip(y, height, amount["upside_down"], 2)
    if images.shape[1] is not None and images.shape[1] == images.shape[2]:
        x, y = ops.where(amount["transpose"] > 0, y, x), ops.where(amount["transpose"] > 0, x, y)
    return warp, ops.concatenate([x, y], axis=1)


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
        input_spec: chains.PixelSpec,
    ) -> None:
        members = [chains.build_member_chains([layer], input_spec)[0] for layer in extra]
        if stages := [stage for chain in members for stage in chain.inference_stages]:
            raise ValueError(
                f"{chains.describe_layer(stages[0].layer)} also acts in inference, so Tuned cannot "
                "enable and disable it. Move it into the classifier or base_augmentation."
            )
        self.extra_pools = [Pool([chain]) for chain in members]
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
        self, images: Tensor, seed: Tensor, selected: Tensor, operation: Tensor, targets: Targets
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
