"""Layers that crop or erase a box: `Cutout`, `RandomErasing`, `FlipCrop`, `RandomResizedCrop`."""

from typing import Any

from keras import ops

from keras_selectaugment.augment import pixel_range, validation
from keras_selectaugment.augment.base import Augmentation, accepts_uint8, register
from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.functional.geometry import broadcast_per_sample
from keras_selectaugment.augment.pixel_range import ValueRange, normalize_fill, resolve_fill
from keras_selectaugment.augment.targets import Augmented, Border, Crop, Geometry, Warp, labels_kept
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
        self.size = None if size is None else validation.check_integer("size", size, 1)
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
        self.scale = validation.check_interval("scale", scale, 1)
        self.ratio = validation.check_interval("ratio", ratio, 100)
        is_random = isinstance(fill, str) and fill == "random"
        self.fill: Any = fill if is_random else normalize_fill(fill)
        self.needs_value_range = self.fill in (None, "random")

    def transform(
        self, images: Tensor, seed: Tensor, selected: Tensor, value_range: ValueRange
    ) -> Augmented:
        aspect_ratio = 1 / self.ratio[1], 1 / self.ratio[0]
        sides = geometry.sample_box_sides(images, seed, self.scale, aspect_ratio, margin=1)
        position = uniform(fold(seed, 0), (ops.shape(images)[0], 2))
        height, width = (ops.where(selected, side, 0.0) for side in sides)
        box = geometry.compute_inner_box(images, position, height, width)
        if self.fill == "random":
            noise = 255 * uniform(fold(seed, 1), ops.shape(images))
            fill = pixel_range.from_uint8_range(noise, value_range)
        else:
            fill = resolve_fill(self.fill, value_range, images)
        return labels_kept(geometry.paste_box(images, fill, box), geometry=())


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
        self.padding = validation.check_integer("padding", padding, 0)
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
            sides: Any = size if is_pair else [size] * 2
            height, width = (validation.check_integer("size", side, 1) for side in sides)
            self.output_size = height, width
        self.size = self.output_size
        self.scale = validation.check_interval("scale", scale, 1)
        self.ratio = validation.check_interval("ratio", ratio, 100)
        validation.check_choice("interpolation", interpolation, geometry.FILTER_RADII)
        self.interpolation = interpolation
        self.flip = flip
        self.crop_pct = validation.check_number("crop_pct", crop_pct, 0.01, 1)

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
        return geometry.resize(images, box, self.output_size, self.interpolation)

    def masks_at_inference(self, masks: Tensor) -> Tensor:
        if self.output_size is None or self._keeps_size(masks):
            return masks
        return geometry.resize_masks(masks, self._compute_center_box(masks), self.output_size)

    def geometry_at_inference(self, images: Tensor) -> Geometry:
        return () if self._keeps_size(images) else (Crop(self._compute_center_box(images)),)

    @accepts_uint8
    def transform(
        self, images: Tensor, seed: Tensor, selected: Tensor, value_range: ValueRange
    ) -> Augmented:
        boxes = self._sample_box(images, seed), self._compute_center_box(images)
        box = ops.where(selected[:, None], *boxes)
        size = self.output_size or ops.shape(images)[1:3]
        result = geometry.resize(images, box, size, self.interpolation, may_loop=True)
        if self._keeps_size(images):
            clean = pixel_range.to_float32(images)
            result = ops.where(broadcast_per_sample(selected), result, clean)
        return labels_kept(result, geometry=(Crop(box),))

    def _sample_box(self, images: Tensor, seed: Tensor) -> Tensor:
        height, width = geometry.get_image_size(images)
        box_height, box_width = geometry.sample_box_sides(images, seed, self.scale, self.ratio, 0)
        fits, uniforms = box_height > 0, uniform(fold(seed, 0), (ops.shape(images)[0], 3))
        # If no attempt fits, use the largest centered box with an allowed aspect ratio.
        max_height = ops.clip(ops.round(width / self.ratio[0]), 1.0, height)
        max_width = ops.clip(ops.round(height * self.ratio[1]), 1.0, width)
        position = ops.where(fits[:, None], uniforms[:, :2], 0.499999)
        sides = ops.where(fits, box_height, max_height), ops.where(fits, box_width, max_width)
        box = geometry.compute_inner_box(images, position, *sides)
        if self.flip:
            return ops.where(uniforms[:, 2:] < 0.5, ops.take(box, [0, 3, 2, 1], axis=1), box)
        return box
