"""Execution of the operations sampled for a batch: a loop on a CPU, masked on an accelerator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_selectaugment.augment import pixel_range
from keras_selectaugment.augment.functional import color, geometry
from keras_selectaugment.augment.functional.geometry import broadcast_per_sample
from keras_selectaugment.augment.pixel_range import from_uint8_range, is_uint8, to_float32
from keras_selectaugment.backend import kernels
from keras_selectaugment.backend.gradients import dispatch_by_device
from keras_selectaugment.backend.kernels import take
from keras_selectaugment.rng import Tensor

SKIP = -1
_IDENTITY_MATRIX = np.array([1, 0, 0, 0, 1, 0], "float32")


class OperationPlan(NamedTuple):
    """The sequence of operations for each sample."""

    kernels: Sequence[str]  # "warp", "box", "sample_pairing" or the name of a color operation
    kernel_indices: Tensor  # int32 (B, length): an index into `kernels`, or SKIP
    # float32 (B, length, 6): the matrix of a warp; the edges of a box; or the operation's amount,
    # followed for "sample_pairing" by the index of the other sample.
    parameters: Tensor


class PlanOptions(NamedTuple):
    value_range: pixel_range.ValueRange
    fill: Any  # in `value_range`
    interpolation: str = "nearest"
    # If False, "equalize" estimates its histogram, and it and "auto_contrast" are blended in with
    # their amount as the weight.
    matches_pillow: bool = True
    reflects: bool = False  # whether warps reflect at the borders instead of using `fill`


def pad_parameters(parameters: Tensor) -> Tensor:
    """Pad `(B, length, n)` to the six parameters of an `OperationPlan`."""
    return ops.pad(parameters, ((0, 0), (0, 0), (0, 6 - parameters.shape[-1])))


def _to_color_range(images: Tensor, is_quantized: Tensor, options: PlanOptions) -> Tensor:
    """Return `images` with values from 0 to 255, as the functions of `color` expect."""
    if is_uint8(images, options.value_range):
        return images
    scaled = pixel_range.to_uint8_range(images, options.value_range)
    is_unscaled = options.value_range == pixel_range.UINT8_RANGE
    return scaled if is_unscaled else color.quantize(scaled, is_quantized)


def _apply_color_kernel(
    kernel: str, x: Tensor, amount: Tensor, is_quantized: Tensor, options: PlanOptions
) -> Tensor:
    if kernel in color.DEGENERATE_IMAGES:
        return color.enhance(kernel, x, amount, is_quantized)
    if kernel in ("posterize", "solarize"):
        return getattr(color, kernel)(x, amount)
    if kernel == "equalize":
        result = color.equalize(x, is_exact=options.matches_pillow)
    else:
        result = color.auto_contrast(x, is_quantized)
    return result if options.matches_pillow else color.blend(x, result, amount, is_quantized)


def _run_in_loop(
    images: Tensor, plan: OperationPlan, is_quantized: Tensor, options: PlanOptions
) -> Tensor:
    """Iterate over the operations that are not skipped, and run only the kernel of each."""
    fill = ops.cast(options.fill, images.dtype)

    def build_branch(kernel: str, is_quantized: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        def run_kernel(image: Tensor, parameters: Tensor) -> Tensor:
            if kernel == "warp":
                warp_fill = None if options.reflects else fill
                return geometry.warp(image, parameters, warp_fill, options.interpolation)
            if kernel == "box":
                return geometry.paste_box(image, fill, parameters[:, :4])
            x, amount = _to_color_range(image, is_quantized, options), parameters[:, 0]
            if kernel == "sample_pairing":
                partner = take(images, ops.cast(parameters[:, 1], "int32"))
                partner = _to_color_range(partner, is_quantized, options)
                x = color.blend(x, partner, amount, is_quantized)
            else:
                x = _apply_color_kernel(kernel, x, amount, is_quantized, options)
            if is_uint8(images, options.value_range):
                return ops.cast(x, "uint8")
            return from_uint8_range(to_float32(x), options.value_range)

        return run_kernel

    if kernels.TORCH:  # its eager calls are slow, so each one serves all samples of a kernel
        batch = ops.copy(images)
        for position, indices in enumerate(plan.kernel_indices.T):
            for index in set(indices.tolist()) - {SKIP}:
                mask = indices == index
                flag = is_quantized if isinstance(is_quantized, bool) else is_quantized[mask]
                run = build_branch(plan.kernels[index], flag)
                batch[mask] = run(batch[mask], plan.parameters[mask, position])
        return batch
    kernel_indices = ops.reshape(plan.kernel_indices, (-1,))
    parameters = ops.reshape(plan.parameters, (-1, 6))

    def run_operation(index: Tensor, batch: Tensor) -> Tensor:
        sample = index // plan.kernel_indices.shape[1]
        flag = is_quantized if isinstance(is_quantized, bool) else take(is_quantized, sample[None])
        branches = [build_branch(kernel, flag) for kernel in plan.kernels]
        # Slicing inside the branches would save a copy, but XLA then vectorizes few of them.
        operands = take(batch, sample[None]), take(parameters, index[None])
        image = ops.switch(take(kernel_indices, index), branches, *operands)
        return kernels.set_sample(batch, sample, image)

    return kernels.for_each(kernel_indices > SKIP, run_operation, images)


def _blend_color_kernels(
    x: Tensor, partners: Tensor, sample_masks: dict, amount: Tensor, is_quantized: Tensor
) -> Tensor:
    """Apply each sample's color kernel, as one blend from a start image to an end image."""
    end_images = {
        "posterize": lambda: color.posterize(x, ops.clip(amount, 0.0, 8.0)),
        "solarize": lambda: color.solarize(x, amount),
        "auto_contrast": lambda: color.auto_contrast(x, is_quantized),
        "equalize": lambda: color.equalize(x),
        "sample_pairing": lambda: partners,
    }
    start, end, factor = x, x, amount
    for kernel, sample_mask in sample_masks.items():
        is_applied = broadcast_per_sample(sample_mask)
        if kernel in end_images:
            end = ops.where(is_applied, to_float32(end_images[kernel]()), end)
        else:
            degenerate = color.DEGENERATE_IMAGES[kernel](x, is_quantized)
            start = ops.where(is_applied, to_float32(degenerate), start)
        if kernel in ("posterize", "solarize"):  # their amount is not a blend factor
            factor = ops.where(sample_mask, 1.0, factor)
    return to_float32(color.blend(start, end, factor, is_quantized))


def get_warp_matrix(plan: OperationPlan, position: int) -> Tensor:
    """Return each sample's warp at `position` of the plan, or the identity."""
    is_warp = ops.equal(plan.kernel_indices[:, position, None], plan.kernels.index("warp"))
    return ops.where(is_warp, plan.parameters[:, position], _IDENTITY_MATRIX)


def _run_masked(
    images: Tensor, plan: OperationPlan, is_quantized: Tensor, options: PlanOptions
) -> Tensor:
    """Run every kernel on all samples at each position, and select each sample's result."""
    original_images = images
    for position in range(plan.kernel_indices.shape[1]):
        parameters, previous = plan.parameters[:, position], images
        sample_masks = {
            kernel: ops.equal(plan.kernel_indices[:, position], index)
            for index, kernel in enumerate(plan.kernels)
        }
        warp_mask, box_mask = sample_masks.pop("warp", None), sample_masks.pop("box", None)
        if warp_mask is not None:
            fill = None if options.reflects else options.fill
            matrix = get_warp_matrix(plan, position)
            images = geometry.warp(images, matrix, fill, options.interpolation)
            if options.interpolation != "nearest":
                images = ops.where(broadcast_per_sample(warp_mask), images, previous)
        if sample_masks:
            x, partners = _to_color_range(previous, is_quantized, options), None
            if "sample_pairing" in sample_masks:
                partners = take(original_images, ops.cast(parameters[:, 1], "int32"))
                partners = _to_color_range(partners, is_quantized, options)
            x = _blend_color_kernels(x, partners, sample_masks, parameters[:, 0], is_quantized)
            is_changed = ops.any(ops.stack(list(sample_masks.values())), axis=0)
            x = from_uint8_range(x, options.value_range)
            images = ops.where(broadcast_per_sample(is_changed), x, images)
        if box_mask is not None:
            box = ops.where(box_mask[:, None], parameters[:, :4], 0.0)
            images = geometry.paste_box(images, options.fill, box)
    return images


def run_plan(images: Tensor, plan: OperationPlan, options: PlanOptions) -> Tensor:
    """Apply `plan` as Pillow would, and return float32. A sample that skips it is unchanged.

    `images` are float32, or uint8 with range (0, 255), which a CPU processes faster.
    """
    keeps_integers = options.interpolation == "nearest" and np.isin(options.fill, range(256)).all()

    def run(in_loop: bool, images: Tensor, *tables: Tensor) -> Tensor:
        is_quantized = True
        if not is_uint8(images, options.value_range):
            scaled = pixel_range.to_uint8_range(images, options.value_range, clip=False)
            is_quantized = color.detect_quantized(scaled)
        if not (in_loop and is_quantized is True and keeps_integers):
            images = to_float32(images)
        execute = _run_in_loop if in_loop else _run_masked
        images = execute(images, OperationPlan(plan.kernels, *tables), is_quantized, options)
        return to_float32(images)

    tables = plan.kernel_indices, plan.parameters
    return dispatch_by_device(partial(run, True), partial(run, False), images, *tables)


def run_in_fixed_order(
    images: Tensor, parameters: dict[str, Tensor], is_applied: Tensor, options: PlanOptions
) -> Tensor:
    """Apply color kernels and then "box", each at most once, and return float32 images.

    Args:
        images: float32, or uint8 with range (0, 255), which is rounded after each kernel.
        parameters: For each kernel in order, its `(B, 1)` amounts; for "box", `(B, 4)` edges.
        is_applied: bool `(B, kernels)`.
    """
    is_quantized, kernel_names = is_uint8(images, options.value_range), [*parameters]
    color_kernels = [kernel for kernel in kernel_names if kernel != "box"]

    def run_in_loop(images: Tensor, is_applied: Tensor, table: Tensor) -> Tensor:
        indices = ops.where(is_applied, ops.arange(len(kernel_names), dtype="int32"), SKIP)
        plan = OperationPlan(kernel_names, indices, table)
        return to_float32(_run_in_loop(images, plan, is_quantized, options))

    def run_masked(images: Tensor, is_applied: Tensor, table: Tensor) -> Tensor:
        images = to_float32(images)
        x = pixel_range.to_uint8_range(images, options.value_range)
        for index, kernel in enumerate(color_kernels):
            result = _apply_color_kernel(kernel, x, table[:, index, 0], is_quantized, options)
            x = ops.where(broadcast_per_sample(is_applied[:, index]), to_float32(result), x)
        is_changed = broadcast_per_sample(ops.any(is_applied[:, : len(color_kernels)], axis=1))
        images = ops.where(is_changed, from_uint8_range(x, options.value_range), images)
        if "box" not in kernel_names:
            return images
        box = ops.where(is_applied[:, -1:], table[:, -1, :4], 0.0)
        return geometry.paste_box(images, options.fill, box)

    columns = [ops.stack([parameters[k] for k in color_kernels], 1)] if color_kernels else []
    columns += [parameters["box"][:, None]] if "box" in kernel_names else []
    table = ops.concatenate([pad_parameters(column) for column in columns], axis=1)
    return dispatch_by_device(run_in_loop, run_masked, images, is_applied, table)
