"""Conversion of operations and their levels to an `OperationPlan`, and its execution."""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.functional.plans import (
    SKIP,
    OperationPlan,
    PlanOptions,
    get_warp_matrix,
    pad_parameters,
    run_plan,
)
from keras_selectaugment.augment.label_sources import Augmented, labels_kept
from keras_selectaugment.augment.pixel_range import Fill, ValueRange, resolve_fill
from keras_selectaugment.augment.policies.ranges import (
    MAX_LEVEL,
    OPERATIONS,
    RANGES,
    WARPS,
    Ranges,
    build_amount_table,
)
from keras_selectaugment.augment.targets import Border, Warp
from keras_selectaugment.backend.kernels import take
from keras_selectaugment.rng import Tensor, fold, to_partner_indices, uniform

LEVEL_MAGNITUDES = tuple(level / MAX_LEVEL for level in range(MAX_LEVEL + 1))
_KERNELS = dict.fromkeys(WARPS, "warp") | {"invert": "solarize", "cutout": "box"}


def _to_kernel_indices(operations: Tensor, candidates: Sequence[str]) -> tuple[Tensor, list[str]]:
    """Return the kernel index of each operation, and the kernels that `candidates` need."""
    kernels = list(dict.fromkeys(_KERNELS.get(name, name) for name in candidates))
    table = [kernels.index(_KERNELS.get(n, n)) if n in candidates else SKIP for n in OPERATIONS]
    return take(np.array([SKIP, *table], "int32"), operations + 1), kernels


def _compute_warp_matrices(
    images: Tensor, operations: Tensor, amount: Tensor, ranges: Ranges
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
    amount = take(build_amount_table(RANGES[ranges], magnitudes).ravel(), table_index)
    partners = ops.cast(to_partner_indices(uniforms[..., 3]), "float32")
    parameters = pad_parameters(ops.stack([amount, partners], axis=-1))
    matrices = _compute_warp_matrices(images, operations, amount, RANGES[ranges])
    is_warp = operations < len(WARPS)
    parameters = ops.where(is_warp[..., None], ops.stack(matrices, axis=-1), parameters)
    if "cutout" in candidates:
        side = ops.round(amount * ops.minimum(*geometry.get_image_size(images)))
        box = geometry.compute_centered_box(images, uniforms[..., 1:3], side, side)
        is_cutout = ops.equal(operations, OPERATIONS.index("cutout"))
        parameters = ops.where(is_cutout[..., None], pad_parameters(box), parameters)
    kernel_indices, kernels = _to_kernel_indices(operations, candidates)
    plan = OperationPlan(kernels, kernel_indices, parameters)
    fill = resolve_fill(fill, value_range, images)
    options = PlanOptions(value_range, fill, interpolation, reflects=border == "reflect")
    positions = range(operations.shape[1] if "warp" in kernels else 0)
    warps = tuple(Warp(get_warp_matrix(plan, position)) for position in positions)
    return labels_kept(run_plan(images, plan, options), geometry=warps)
