"""What a `transform` returns besides images: the sources of each label, and the moved targets.

A layer samples its parameters once, transforms the images, and returns its `Geometry`.
`move_targets` applies that to each kind of target.
"""

from typing import Literal, NamedTuple

import keras
from keras import ops

from keras_selectaugment.augment.functional.coordinates import Coordinates, warp_coordinates
from keras_selectaugment.augment.functional.geometry import paste_box, resize_masks, warp
from keras_selectaugment.backend.kernels import take
from keras_selectaugment.rng import Tensor

_MAX_COMPOSED_SOURCES = 8  # the heaviest sources that a label keeps after several mixings
# What replaces pixels from outside the image. None leaves the choice to the layer.
type Border = Literal["reflect", "fill"] | None


class Warp(NamedTuple):
    """The output pixel at `(x, y)` was read from `(a x + b y + c, d x + e y + f)` of the input."""

    matrix: Tensor  # float32 (B, 6), from `a` to `f`; the origin is the top left corner


class Crop(NamedTuple):
    """A box of the input was resized to the output."""

    box: Tensor  # (B, 4): top, left, bottom and right. Swapped edges flip the image.

    def compute_matrix(self, size: tuple) -> Tensor:
        """Return the equivalent `Warp.matrix` for an output of this height and width."""
        top, left, bottom, right = ops.unstack(self.box, 4, axis=1)
        height, width = (ops.cast(side, "float32") for side in size)
        x_scale, y_scale = (right - left) / width, (bottom - top) / height
        zeros = ops.zeros_like(top)
        return ops.stack([x_scale, zeros, left, zeros, y_scale, top], axis=1)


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
        return "segmentation masks" if self.coordinates is None else "boxes or keypoints"


NO_TARGETS = Targets()


def move_targets(targets: Targets, geometry: Geometry, images: Tensor) -> Targets:
    """Return the targets of the `(B, H, W, C)` `images` that `geometry` has produced.

    Masks are read by nearest neighbor. Where the images were filled, they are 0.
    """
    (masks, coordinates), size = targets, ops.shape(images)[1:3]
    for step in geometry:
        if masks is not None and isinstance(step, Crop):
            masks = resize_masks(masks, step.box, size)
        elif masks is not None and isinstance(step, Paste):
            masks = paste_box(masks, take(masks, step.sample_indices), step.box)
        elif masks is not None and isinstance(step, Warp):
            fill = ops.zeros((), masks.dtype) if targets.border == "fill" else None
            masks = warp(masks, step.matrix, fill, size=size)
        if coordinates is not None:
            if isinstance(step, Paste):
                raise ValueError("CutMix cannot transform boxes or keypoints of two images.")
            matrix = step.matrix if isinstance(step, Warp) else step.compute_matrix(size)
            coordinates = warp_coordinates(coordinates, matrix, size)
    return Targets(masks, coordinates)


class Augmented(NamedTuple):
    """The result of `Augmentation.transform`: images, and how their labels are mixed.

    The label of sample `i` is the sum of the labels of samples `sources[i]`, weighted by
    `shares[i]`. A layer that does not mix returns `labels_kept(images)`.

    Args:
        images: float32 `(B, H, W, C)`.
        sources: int32 `(B, k)` sample indices. Column 0 is the sample itself.
        shares: float32 `(B, k)` weights, which sum to 1 for each sample.
        masks: The transformed `(B, H, W, K)` segmentation masks, or None.
        coordinates: The transformed keypoints and boxes, or None.
        geometry: How the pixels have moved, which is `()` if they have not and None if that is
            unknown. The base class applies it to masks, boxes and keypoints.

    Example:

    ```python
    indices = ops.arange(ops.shape(images)[0])
    sources = ops.stack([indices, ops.flip(indices, 0)], axis=1)
    result = Augmented((images + ops.flip(images, 0)) / 2, sources, ops.full(sources.shape, 0.5))
    ```
    """

    images: Tensor
    sources: Tensor
    shares: Tensor
    masks: Tensor = None
    coordinates: Coordinates | None = None
    geometry: Geometry | None = None

    @property
    def targets(self) -> Targets:
        return Targets(self.masks, self.coordinates)


def labels_kept(
    images: Tensor,
    masks: Tensor = None,
    coordinates: Coordinates | None = None,
    geometry: Geometry | None = None,
) -> Augmented:
    """Return the `Augmented` of a `transform` that does not mix labels, with these fields."""
    indices = ops.arange(ops.shape(images)[0], dtype="int32")[:, None]
    shares = ops.ones_like(indices, dtype="float32")
    return Augmented(images, indices, shares, masks, coordinates, geometry)


def compose_mixing(first: Augmented, second: Augmented) -> Augmented:
    """Return `second`, computed from `first.images`, with sources in the input of `first`."""
    if first.sources.shape[1] == 1:
        return second
    source_count = first.sources.shape[1] * second.sources.shape[1]
    sources = ops.reshape(ops.take(first.sources, second.sources, axis=0), (-1, source_count))
    shares = ops.take(first.shares, second.sources, axis=0) * second.shares[:, :, None]
    shares = ops.reshape(shares, (-1, source_count))
    if source_count > _MAX_COMPOSED_SOURCES:
        shares, columns = ops.top_k(shares, _MAX_COMPOSED_SOURCES)
        shares = shares / ops.sum(shares, axis=1, keepdims=True)
        sources = ops.take_along_axis(sources, columns, axis=1)
    return second._replace(sources=sources, shares=shares)


def merge_batches(sample_mask: Tensor, if_true: Augmented, if_false: Augmented) -> Augmented:
    """Return the samples of `if_true` where `sample_mask` is True, and of `if_false` elsewhere."""
    source_count = max(if_true.sources.shape[1], if_false.sources.shape[1])

    def merge_columns(*pair: Tensor) -> Tensor:
        padded = (ops.pad(x, ((0, 0), (0, source_count - x.shape[1]))) for x in pair)
        return ops.where(sample_mask[:, None], *padded)

    def merge_samples(*pair: Tensor) -> Tensor:
        return ops.where(ops.reshape(sample_mask, (-1,) + (1,) * (len(pair[0].shape) - 1)), *pair)

    trees = ((each.images, *each.targets) for each in (if_true, if_false))
    images, masks, coordinates = keras.tree.map_structure(merge_samples, *trees, none_is_leaf=False)
    sources = merge_columns(if_true.sources, if_false.sources)
    shares = merge_columns(if_true.shares, if_false.shares)
    return Augmented(images, sources, shares, masks, coordinates)
