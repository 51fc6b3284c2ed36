"""`AutoAugment`, `RandAugment` and `TrivialAugment`: three ways to sample the same operations."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_selectaugment.augment import pixel_range
from keras_selectaugment.augment.base import Augmentation, accepts_uint8, register
from keras_selectaugment.augment.functional import geometry, plans
from keras_selectaugment.augment.functional.plans import SKIP
from keras_selectaugment.augment.pixel_range import Fill, ValueRange
from keras_selectaugment.augment.policies import tables
from keras_selectaugment.augment.policies.tables import MAX_LEVEL, OPERATIONS, RANGES, WARPS
from keras_selectaugment.augment.targets import Augmented, Border, Warp, labels_kept
from keras_selectaugment.augment.validation import check_choice, check_integer, check_number
from keras_selectaugment.backend.kernels import take
from keras_selectaugment.rng import Tensor, fold, to_index, to_partner_indices, uniform

LEVEL_MAGNITUDES = tuple(level / MAX_LEVEL for level in range(MAX_LEVEL + 1))
_KERNELS = dict.fromkeys(WARPS, "warp") | {"invert": "solarize", "cutout": "box"}
_MAX_MAGNITUDE = 30  # of torchvision's scale
_MAX_CIFAR_POLICY_SIDE = 64  # policy="auto" uses the ImageNet policy for larger images


def _compute_warp_matrices(
    images: Tensor, operations: Tensor, amount: Tensor, ranges: tables.Ranges
) -> list[Tensor]:
    """Return the six entries of each operation's matrix. Shears fix the top left corner."""
    height, width = geometry.get_image_size(images)
    shear_x, shear_y, x, y, degrees = (
        ops.where(ops.equal(operations, index), amount, 0.0) for index in range(len(WARPS))
    )
    if not ranges["translate_x"].in_pixels:
        x, y = x * width, y * height
    angle = degrees * math.radians(1)
    cos, sin = ops.cos(angle), ops.sin(angle)
    x = x + ((1 - cos) * width + sin * height) / 2
    y = y + ((1 - cos) * height - sin * width) / 2
    return [cos, shear_x - sin, x, shear_y + sin, cos, y]


def apply_operations(
    images: Tensor,
    operations: Tensor,
    levels: Tensor,
    seed: Tensor,
    value_range: ValueRange,
    ranges: str = "standard",
    *,
    border: Border = None,
    magnitudes: Sequence[float] = LEVEL_MAGNITUDES,
    candidates: Sequence[str] = OPERATIONS,
    interpolation: str = "nearest",
    fill: Fill = None,
) -> Augmented:
    """Apply `operations[i]` at `levels[i]` to sample `i`, in order, as Pillow would.

    `operations` are int32 `(B, length)` indices into `OPERATIONS`, or `SKIP`. `levels` index
    `magnitudes`, the fractions of an operation's range. Only the `candidates` are compiled.
    """
    uniforms = uniform(fold(seed, 0), (ops.shape(images)[0], operations.shape[1], 4))
    table_index = (ops.maximum(operations, 0) * len(magnitudes) + ops.cast(levels, "int32")) * 2
    table_index = table_index + ops.cast(uniforms[..., 0] >= 0.5, "int32")
    amount = take(tables.build_amount_table(RANGES[ranges], magnitudes).ravel(), table_index)
    partners = ops.cast(to_partner_indices(uniforms[..., 3]), "float32")
    parameters = plans.pad_parameters(ops.stack([amount, partners], axis=-1))
    matrices = _compute_warp_matrices(images, operations, amount, RANGES[ranges])
    is_warp = operations < len(WARPS)
    parameters = ops.where(is_warp[..., None], ops.stack(matrices, axis=-1), parameters)
    if "cutout" in candidates:
        side = ops.round(amount * ops.minimum(*geometry.get_image_size(images)))
        box = geometry.compute_centered_box(images, uniforms[..., 1:3], side, side)
        is_cutout = ops.equal(operations, OPERATIONS.index("cutout"))
        parameters = ops.where(is_cutout[..., None], plans.pad_parameters(box), parameters)
    kernels = list(dict.fromkeys(_KERNELS.get(name, name) for name in candidates))
    table = [kernels.index(_KERNELS.get(n, n)) if n in candidates else SKIP for n in OPERATIONS]
    kernel_indices = take(np.array([SKIP, *table], "int32"), operations + 1)
    plan = plans.OperationPlan(kernels, kernel_indices, parameters)
    fill = pixel_range.resolve_fill(fill, value_range, images)
    options = plans.PlanOptions(value_range, fill, interpolation, reflects=border == "reflect")
    positions = range(operations.shape[1] if "warp" in kernels else 0)
    warps = tuple(Warp(plans.get_warp_matrix(plan, position)) for position in positions)
    return labels_kept(plans.run_plan(images, plan, options), geometry=warps)


def _sample_sub_policies(table: Tensor, seed: Tensor, batch_size: Tensor) -> tuple[Tensor, Tensor]:
    """Sample `(B, 2)` operations and levels from a table of `build_policy_table`."""
    uniforms = uniform(seed, (batch_size, 3))
    sub_policies = take(table, to_index(uniforms[:, 0], ops.shape(table)[0]))
    operations, probabilities, levels = ops.unstack(sub_policies, 3, axis=2)
    return ops.where(uniforms[:, 1:] < probabilities, ops.cast(operations, "int32"), SKIP), levels


def apply_policy(images: Tensor, table: Tensor, seed: Tensor, selected: Tensor) -> Tensor:
    """Apply a random sub-policy, with standard ranges, to selected images with range (0, 255).

    `table` is from `build_policy_table`. It may be a tensor, so that one compiled function serves
    every policy of the same length.
    """
    operations, levels = _sample_sub_policies(table, seed, ops.shape(images)[0])
    operations = ops.where(selected[:, None], operations, SKIP)
    return apply_operations(images, operations, levels, seed, pixel_range.UINT8_RANGE).images


def _to_operations(uniforms: Tensor) -> Tensor:
    """Map uniform samples to the identity or one of `RAND_AUGMENT_OPERATIONS`."""
    return to_index(uniforms, 1 + len(tables.RAND_AUGMENT_OPERATIONS)) + SKIP


class _PolicyLayer(Augmentation):
    def __init__(
        self, ranges: str | None, interpolation: str = "nearest", fill: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.ranges = None if ranges is None else check_choice("ranges", ranges, RANGES)
        self.interpolation = check_choice("interpolation", interpolation, ("nearest", "bilinear"))
        self.fill = pixel_range.normalize_fill(fill)

    def sample_operations(self, images: Tensor, seed: Tensor) -> tuple[Tensor, Tensor, dict]:
        """Return the `operations`, the `levels` and keyword arguments of `apply_operations`."""
        raise NotImplementedError

    @accepts_uint8
    def transform(
        self,
        images: Tensor,
        seed: Tensor,
        selected: Tensor,
        value_range: ValueRange,
        *,
        border: Border = None,
    ) -> Augmented:
        operations, levels, kwargs = self.sample_operations(images, seed)
        operations = ops.where(selected[:, None], operations, SKIP)
        kwargs |= {"interpolation": self.interpolation, "fill": self.fill, "border": border}
        if self.ranges:
            kwargs["ranges"] = self.ranges
        return apply_operations(images, operations, levels, seed, value_range, **kwargs)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_PolicyLayer":
        return cls(**{"ranges": "standard", **config})  # for a stored layer without the key


@register
class AutoAugment(_PolicyLayer):
    """Apply a random sub-policy of an AutoAugment policy to each image (Cubuk et al. 2019).

    Args:
        policy: "cifar10", "svhn" or "imagenet"; "auto", which is "cifar10" for images of up to
            64 pixels a side and "imagenet" otherwise; the path of a JSON file; or a list of
            sub-policies, each two `(operation, probability, level)` entries. The config holds
            the contents of a file, so a saved model does not need it.
        ranges: The table that maps levels to amounts: "standard", "wide" or "cifar". Defaults to
            the ranges of a published, stored or loaded policy, and otherwise to "standard".
        interpolation: The interpolation of warps: "nearest" or "bilinear".
        fill: The value of pixels from outside the image, in the images' range, or one for each
            channel. Defaults to mid-gray. With segmentation masks, warps reflect instead.
        **kwargs: See `Augmentation`.
    """

    def __init__(
        self,
        policy: str | os.PathLike[str] | tables.Policy = "cifar10",
        ranges: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(ranges, **kwargs)
        self.policy: str | tables.Policy
        if isinstance(policy, str) and policy in (*tables.PUBLISHED_POLICIES, "auto"):
            self.policy = policy
        elif isinstance(policy, str | os.PathLike):
            self.policy, stored_ranges = tables.read_policy(policy)
            self.ranges = self.ranges or stored_ranges
        else:
            self.policy = tables.check_policy(policy)
            self.ranges = self.ranges or tables.infer_ranges(policy)

    def sample_operations(self, images: Tensor, seed: Tensor) -> tuple[Tensor, Tensor, dict]:
        policy = self.policy
        if policy == "auto":
            sides = images.shape[1:3]
            is_small = all(side is not None and side <= _MAX_CIFAR_POLICY_SIDE for side in sides)
            policy = "cifar10" if is_small else "imagenet"
        ranges = "standard"
        if isinstance(policy, str):
            policy, ranges = tables.read_policy(policy)
        candidates = sorted({name for sub_policy in policy for name, _, _ in sub_policy})
        table = tables.build_policy_table(policy)
        sampled = _sample_sub_policies(table, seed, ops.shape(images)[0])
        return *sampled, {"ranges": ranges, "candidates": candidates}

    def get_config(self) -> dict[str, Any]:
        policy = self.policy if isinstance(self.policy, str) else tables.check_policy(self.policy)
        return super().get_config() | {"policy": policy}


@register
class RandAugment(_PolicyLayer):
    """Apply random operations at one strength to each image (Cubuk et al. 2020).

    Args:
        num_ops: The number of operations, each sampled from 13 operations and the identity.
        level: The strength on AutoAugment's scale, from 0 to 9. Defaults to 5.
        magnitude: The strength on torchvision's scale, from 0 to 30, instead of `level`.
        ranges: The table that maps the strength to amounts: "standard", "wide" or "cifar".
        **kwargs: `interpolation` and `fill` as for `AutoAugment`. See also `Augmentation`.
    """

    def __init__(
        self,
        num_ops: int = 2,
        level: float | None = None,
        magnitude: float | None = None,
        ranges: str = "standard",
        **kwargs: Any,
    ) -> None:
        super().__init__(ranges, **kwargs)
        self.num_ops = check_integer("num_ops", num_ops, 1)
        self.level = self.magnitude = None
        if magnitude is None:
            try:
                self.level = check_number("level", 5 if level is None else level, 0, MAX_LEVEL)
            except ValueError as error:
                hint = f"For the scale from 0 to {_MAX_MAGNITUDE}, pass `magnitude`."
                raise ValueError(f"{error}. {hint}") from None
            self._range_fraction = self.level / MAX_LEVEL
        elif level is None:
            self.magnitude = check_number("magnitude", magnitude, 0, _MAX_MAGNITUDE)
            self._range_fraction = self.magnitude / _MAX_MAGNITUDE
        else:
            raise ValueError(
                f"Pass only one of `level` and `magnitude`. Received: {level=}, {magnitude=}"
            )

    def sample_operations(self, images: Tensor, seed: Tensor) -> tuple[Tensor, Tensor, dict]:
        operations = _to_operations(uniform(seed, (ops.shape(images)[0], self.num_ops)))
        candidates = tables.RAND_AUGMENT_OPERATIONS
        kwargs = {"magnitudes": [self._range_fraction], "candidates": candidates}
        return operations, ops.zeros_like(operations), kwargs


@register
class TrivialAugment(_PolicyLayer):
    """Apply one of RandAugment's operations at a random strength (Müller and Hutter 2021).

    Args:
        ranges: "standard" or "cifar", with 10 levels; or "wide", with 31, which is torchvision's
            `TrivialAugmentWide`.
        **kwargs: `interpolation` and `fill` as for `AutoAugment`. See also `Augmentation`.
    """

    def __init__(self, ranges: str = "standard", **kwargs: Any) -> None:
        super().__init__(ranges, **kwargs)

    def sample_operations(self, images: Tensor, seed: Tensor) -> tuple[Tensor, Tensor, dict]:
        wide_magnitudes = [level / _MAX_MAGNITUDE for level in range(_MAX_MAGNITUDE + 1)]
        magnitudes = wide_magnitudes if self.ranges == "wide" else LEVEL_MAGNITUDES
        uniforms = uniform(seed, (ops.shape(images)[0], 2))
        kwargs = {"magnitudes": magnitudes, "candidates": tables.RAND_AUGMENT_OPERATIONS}
        return _to_operations(uniforms[:, :1]), to_index(uniforms[:, 1:], len(magnitudes)), kwargs
