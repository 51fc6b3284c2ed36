"""Between the arrays that `fit` receives and the `Targets` that an augmentation moves.

`Task.move_targets` passes each array that has a position in the image to a `Mover`. It runs twice:
a `Mover` collects the arrays, and after the augmentation a `Reader` returns their moved versions.
"""

import collections
from typing import Literal

from keras import ops

from keras_selectaugment.augment.functional.coordinates import build_coordinates
from keras_selectaugment.augment.targets import Augmented, Targets
from keras_selectaugment.rng import Tensor

type Kind = Literal["masks", "keypoints", "boxes"]
_AXES: dict[Kind, int] = {"masks": 3, "keypoints": 1, "boxes": 1}  # along which arrays are joined


class Mover:
    """Records the arrays of `images`, and returns them unchanged."""

    def __init__(self, images: Tensor) -> None:
        self.images = images
        _, self.height, self.width, _ = ops.shape(images)
        self.arrays: dict[Kind, list[Tensor]] = collections.defaultdict(list)

    def move(self, kind: Kind, values: Tensor) -> Tensor:
        """Move float32 `(B, H, W, K)` masks, `(B, K, 2)` keypoints or `(B, N, 4)` xyxy boxes."""
        self.arrays[kind].append(values)
        return values

    def swap_mirrored(self, values: Tensor, permutation: list[int]) -> Tensor:
        """Permute axis 1 of `(B, K, n)` values in the samples that were mirrored."""
        return values

    def move_pixels(self, values: Tensor) -> Tensor:
        """Move `(B, H, W)` or `(B, H, W, K)` values of any dtype."""
        has_channels = len(values.shape) == 4
        masks = values if has_channels else values[..., None]
        moved = self.move("masks", ops.cast(masks, "float32"))
        return ops.cast(moved if has_channels else moved[..., 0], values.dtype)

    def build_targets(self) -> Targets:
        masks, keypoints, boxes = (
            ops.concatenate(self.arrays[kind], axis) if self.arrays[kind] else None
            for kind, axis in _AXES.items()
        )
        if keypoints is None and boxes is None:
            return Targets(masks)
        return Targets(masks, build_coordinates(self.images, keypoints, boxes))


class Reader(Mover):
    """Returns the parts of an augmented batch's targets, in the order of their collection."""

    def __init__(self, augmented: Augmented) -> None:
        super().__init__(augmented.images)
        self.masks, self.coordinates = augmented.targets
        self.offsets = dict.fromkeys(_AXES, 0)

    def move(self, kind: Kind, values: Tensor) -> Tensor:
        start = self.offsets[kind]
        stop = self.offsets[kind] = start + values.shape[_AXES[kind]]
        if kind == "masks":
            return self.masks[..., start:stop]
        return getattr(self.coordinates, kind)[:, start:stop]

    def swap_mirrored(self, values: Tensor, permutation: list[int]) -> Tensor:
        assert self.coordinates is not None
        return self.coordinates.swap_mirrored(values, permutation)
