"""The targets that move with an image's pixels, and the one function that moves them.

A layer samples its parameters once, transforms the images, and returns its `Geometry`.
`move_targets` applies that to each kind of target.
"""

from typing import Literal, NamedTuple

from keras import ops

from keras_selectaugment.augment.functional.coordinates import (
    Coordinates,
    compute_crop_matrix,
    warp_coordinates,
)
from keras_selectaugment.augment.functional.geometry import paste_box, warp
from keras_selectaugment.augment.functional.resampling import resize_masks
from keras_selectaugment.backend.kernels import take
from keras_selectaugment.rng import Tensor

# What replaces pixels from outside the image. None leaves the choice to the layer.
type Border = Literal["reflect", "fill"] | None


class Warp(NamedTuple):
    """The output pixel at `(x, y)` was read from `(a x + b y + c, d x + e y + f)` of the input."""

    matrix: Tensor  # float32 (B, 6), from `a` to `f`; the origin is the top left corner


class Crop(NamedTuple):
    """A box of the input was resized to the output."""

    box: Tensor  # (B, 4): top, left, bottom and right. Swapped edges flip the image.


class Paste(NamedTuple):
    """A box was replaced with the same region of another sample."""

    box: Tensor  # (B, 4): top, left, bottom and right
    sample_indices: Tensor  # int32 (B,)


type Geometry = tuple[Warp | Crop | Paste, ...]  # in order; empty if no pixel has moved


class Targets(NamedTuple):
    """The targets of a batch that have a position in the image."""

    masks: Tensor = None  # (B, H, W, K) of any dtype
    coordinates: Coordinates | None = None

    @property
    def is_empty(self) -> bool:
        return self.masks is None and self.coordinates is None

    @property
    def border(self) -> Border:
        """A filled pixel has no class, but a reflection shows a second, unlabeled object."""
        if self.coordinates is not None:
            return "fill"
        return None if self.masks is None else "reflect"

    def describe(self) -> str:
        """Return the name of the targets for an error message."""
        return "segmentation masks" if self.coordinates is None else "boxes or keypoints"


NO_TARGETS = Targets()


def move_targets(targets: Targets, geometry: Geometry, images: Tensor) -> Targets:
    """Return the targets of the `(B, H, W, C)` `images` that `geometry` has produced.

    Masks are read by nearest neighbor. Where the images were filled, they are 0.
    """
    (masks, coordinates), size = targets, ops.shape(images)[1:3]
    for step in geometry:
        if masks is not None:
            masks = _move_masks(masks, step, size, targets.border)
        if coordinates is not None:
            if isinstance(step, Paste):
                raise ValueError("CutMix cannot transform boxes or keypoints of two images.")
            matrix = step.matrix if isinstance(step, Warp) else compute_crop_matrix(step.box, size)
            coordinates = warp_coordinates(coordinates, matrix, size)
    return Targets(masks, coordinates)


def _move_masks(masks: Tensor, step: Warp | Crop | Paste, size: tuple, border: Border) -> Tensor:
    if isinstance(step, Crop):
        return resize_masks(masks, step.box, size)
    if isinstance(step, Paste):
        return paste_box(masks, take(masks, step.sample_indices), step.box)
    fill = ops.zeros((), masks.dtype) if border == "fill" else None
    return warp(masks, step.matrix, fill, size=size)
