"""`Cutout`, `RandomErasing`, and `FlipCrop`, the flip and padded crop of the CIFAR recipes."""

from typing import Any

from keras import ops

from keras_selectaugment.augment.base import Augmentation, register
from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.functional.geometry import broadcast_per_sample
from keras_selectaugment.augment.label_sources import Augmented, labels_kept
from keras_selectaugment.augment.pixel_range import (
    ValueRange,
    from_uint8_range,
    normalize_fill,
    resolve_fill,
)
from keras_selectaugment.augment.targets import Border, Warp
from keras_selectaugment.augment.validation import check_integer, check_interval
from keras_selectaugment.rng import Tensor, fold, to_index, uniform


@register
class Cutout(Augmentation):
    """Fill a random square, which may extend past the border (DeVries and Taylor 2017).

    Args:
        size: The side of the square in pixels. Defaults to half of the image's shorter side.
        fill: A value in the images' range, or one for each channel. Defaults to mid-gray.
        **kwargs: See `Augmentation`.
    """

    def __init__(self, size: int | None = None, fill: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = None if size is None else check_integer("size", size, 1)
        self.fill = normalize_fill(fill)
        self.needs_value_range = fill is None

    def transform(
        self, images: Tensor, seed: Tensor, selected: Tensor, value_range: ValueRange
    ) -> Augmented:
        side = self.size or ops.ceil(ops.minimum(*geometry.get_image_size(images)) / 2)
        side = ops.cast(selected, "float32") * side
        center = uniform(seed, (ops.shape(images)[0], 2))
        box = geometry.compute_centered_box(images, center, side, side)
        fill = resolve_fill(self.fill, value_range, images)
        return labels_kept(geometry.paste_box(images, fill, box), geometry=())

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._get_attributes("size", "fill")


@register
class RandomErasing(Augmentation):
    """Fill a random box inside the image (Zhong et al. 2020), sampled as in torchvision.

    Args:
        probability: The probability that an image gets a box.
        scale: The minimum and maximum fraction of the area that the box covers.
        ratio: The minimum and maximum ratio of its height to its width.
        fill: As for `Cutout`, or "random" for uniform noise over the value range.
        **kwargs: See `Augmentation`.
    """

    def __init__(
        self,
        probability: float = 0.5,
        scale: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        fill: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(probability=probability, **kwargs)
        self.scale = check_interval("scale", scale, 1)
        self.ratio = check_interval("ratio", ratio, 100)
        is_random = isinstance(fill, str) and fill == "random"
        self.fill: Any = fill if is_random else normalize_fill(fill)
        self.needs_value_range = self.fill in (None, "random")

    def transform(
        self, images: Tensor, seed: Tensor, selected: Tensor, value_range: ValueRange
    ) -> Augmented:
        aspect_ratio = 1 / self.ratio[1], 1 / self.ratio[0]
        sides = geometry.sample_box_sides(images, seed, self.scale, aspect_ratio, margin=1)
        position = uniform(fold(seed, 0), (ops.shape(images)[0], 2))
        box = geometry.compute_inner_box(
            images, position, *(ops.where(selected, side, 0.0) for side in sides)
        )
        if self.fill == "random":
            fill = from_uint8_range(255 * uniform(fold(seed, 1), ops.shape(images)), value_range)
        else:
            fill = resolve_fill(self.fill, value_range, images)
        return labels_kept(geometry.paste_box(images, fill, box), geometry=())

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._get_attributes("scale", "ratio", "fill")


@register
class FlipCrop(Augmentation):
    """Flip half of the images horizontally, pad them, and crop them to their size at random.

    Args:
        padding: The number of pixels added on each side, which is the maximum shift.
        flip: Whether to flip. Pass False for digits and text.
        fill: The padding value in the images' range, or one for each channel. Defaults to black.
            With segmentation masks, images and masks are padded by reflection instead.
        **kwargs: See `Augmentation`.
    """

    def __init__(
        self, padding: int = 4, flip: bool = True, fill: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.padding = check_integer("padding", padding, 0)
        self.flip = flip
        self.fill = normalize_fill(fill)
        self.needs_value_range = fill is None and self.padding > 0

    def transform(
        self,
        images: Tensor,
        seed: Tensor,
        selected: Tensor,
        value_range: ValueRange,
        *,
        border: Border = None,
    ) -> Augmented:
        batch_size, _, width, _ = ops.shape(images)
        uniforms = uniform(seed, (batch_size, 3))
        shift = to_index(uniforms[:, :2], 2 * self.padding + 1) - self.padding
        shift = ops.where(selected[:, None], shift, 0)
        is_flipped = ops.logical_and(selected, uniforms[:, 2] < (0.5 if self.flip else 0.0))
        y, x = geometry.build_pixel_grid(images)
        if self.flip:
            x = ops.where(broadcast_per_sample(is_flipped), width - 1 - x, x)
        y, x = y + broadcast_per_sample(shift[:, 0]), x + broadcast_per_sample(shift[:, 1])
        fill = resolve_fill(value_range[0] if self.fill is None else self.fill, value_range, images)
        images = geometry.gather_pixels(images, y, x, None if border == "reflect" else fill)
        flips = ops.cast(is_flipped, "int32")
        left, zeros = shift[:, 1] + flips * width, 0 * flips
        matrix = ops.stack([1 - 2 * flips, zeros, left, zeros, zeros + 1, shift[:, 0]], axis=1)
        return labels_kept(images, geometry=(Warp(ops.cast(matrix, "float32")),))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self._get_attributes("padding", "flip", "fill")
