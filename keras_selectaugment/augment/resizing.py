"""`RandomResizedCrop`, the crop of the ImageNet recipes."""

from typing import Any

from keras import ops

from keras_selectaugment.augment.base import Augmentation, accepts_uint8, register
from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.functional.resampling import FILTER_RADII, resize, resize_masks
from keras_selectaugment.augment.label_sources import Augmented, labels_kept
from keras_selectaugment.augment.pixel_range import ValueRange, to_float32
from keras_selectaugment.augment.targets import Crop, Geometry
from keras_selectaugment.augment.validation import (
    check_choice,
    check_integer,
    check_interval,
    check_number,
)
from keras_selectaugment.rng import Tensor, fold, uniform


@register
class RandomResizedCrop(Augmentation):
    """Crop a box of random area and aspect ratio and resize it (Szegedy et al. 2015).

    The box is sampled as in torchvision. At inference, a layer with a `size` resizes the images
    and takes a center crop, unless they already have that size.

    Args:
        size: The output side, or `(height, width)`. Defaults to the size of the input.
        scale: The minimum and maximum fraction of the area that the box covers.
        ratio: The minimum and maximum ratio of its width to its height.
        interpolation: "nearest", "bilinear" or "bicubic". The last two are antialiased.
            Segmentation masks always use "nearest".
        flip: Whether to also flip half of the images horizontally, at no additional cost.
        crop_pct: The fraction of the shorter side that the center crop keeps at inference.
        **kwargs: See `Augmentation`.
    """

    needs_value_range = False
    compiles_unknown_sizes = False

    def __init__(
        self,
        size: int | tuple[int, int] | None = None,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
        flip: bool = False,
        crop_pct: float = 0.875,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if size is not None:
            is_pair = isinstance(size, list | tuple) and len(size) == 2
            height, width = size if is_pair else [size] * 2  # type: ignore[misc]
            self.output_size = check_integer("size", height, 1), check_integer("size", width, 1)
        self.scale = check_interval("scale", scale, 1)
        self.ratio = check_interval("ratio", ratio, 100)
        self.interpolation = check_choice("interpolation", interpolation, FILTER_RADII)
        self.flip = flip
        self.crop_pct = check_number("crop_pct", crop_pct, 0.01, 1)

    def _keeps_size(self, images: Tensor) -> bool:
        return self.output_size is None or self.output_size == tuple(images.shape[1:3])

    def _compute_center_box(self, images: Tensor) -> Tensor:
        """Return the `(B, 4)` box that is kept at inference."""
        sides = ops.stack(geometry.get_image_size(images))
        size = ops.convert_to_tensor(self.output_size or sides, "float32")
        scale = self.crop_pct * ops.min(sides / size)
        scale = ops.where(ops.all(ops.equal(sides, size)), 1.0, scale)
        start = ops.round((sides / scale - size) / 2) * scale
        box = ops.concatenate([start, ops.minimum(start + size * scale, sides)])
        return ops.broadcast_to(box, (ops.shape(images)[0], 4))

    def at_inference(self, images: Tensor) -> Tensor:
        if self.output_size is None or self._keeps_size(images):
            return images
        sides, (height, width) = images.shape[1:3], self.output_size
        is_static = all(isinstance(side, int) for side in sides)
        if is_static and self.crop_pct * min(sides[0] / height, sides[1] / width) == 1:
            # No resampling is needed, as for 224 of 256 pixels.
            top, left = round((sides[0] - height) / 2), round((sides[1] - width) / 2)
            return images[:, top : top + height, left : left + width]
        box = self._compute_center_box(images)
        return resize(images, box, self.output_size, self.interpolation)

    def masks_at_inference(self, masks: Tensor) -> Tensor:
        if self.output_size is None or self._keeps_size(masks):
            return masks
        return resize_masks(masks, self._compute_center_box(masks), self.output_size)

    def geometry_at_inference(self, images: Tensor) -> Geometry:
        return () if self._keeps_size(images) else (Crop(self._compute_center_box(images)),)

    @accepts_uint8
    def transform(
        self, images: Tensor, seed: Tensor, selected: Tensor, value_range: ValueRange
    ) -> Augmented:
        box = ops.where(
            selected[:, None], self._sample_box(images, seed), self._compute_center_box(images)
        )
        size = self.output_size or ops.shape(images)[1:3]
        result = resize(images, box, size, self.interpolation, may_loop=True)
        if self._keeps_size(images):
            result = ops.where(geometry.broadcast_per_sample(selected), result, to_float32(images))
        return labels_kept(result, geometry=(Crop(box),))

    def _sample_box(self, images: Tensor, seed: Tensor) -> Tensor:
        height, width = geometry.get_image_size(images)
        box_height, box_width = geometry.sample_box_sides(images, seed, self.scale, self.ratio, 0)
        fits, uniforms = box_height > 0, uniform(fold(seed, 0), (ops.shape(images)[0], 3))
        # If no attempt fits, use the largest centered box with an allowed aspect ratio.
        max_height = ops.clip(ops.round(width / self.ratio[0]), 1.0, height)
        max_width = ops.clip(ops.round(height * self.ratio[1]), 1.0, width)
        box = geometry.compute_inner_box(
            images,
            ops.where(fits[:, None], uniforms[:, :2], 0.499999),
            ops.where(fits, box_height, max_height),
            ops.where(fits, box_width, max_width),
        )
        if self.flip:
            return ops.where(uniforms[:, 2:] < 0.5, ops.take(box, [0, 3, 2, 1], axis=1), box)
        return box

    def get_config(self) -> dict[str, Any]:
        config = self._get_attributes("scale", "ratio", "interpolation", "flip", "crop_pct")
        return super().get_config() | {"size": self.output_size, **config}
