"""A fixed number of points in each image."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from keras import ops

from keras_selectaugment.augment.base import register
from keras_selectaugment.augment.functional.coordinates import build_permutation
from keras_selectaugment.augment.validation import check_flip_pairs
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import OutputSample
from keras_selectaugment.tasks.movers import Mover
from keras_selectaugment.tasks.regression import PooledRegression, check_positions


@register
@dataclasses.dataclass(frozen=True)
class Keypoints(PooledRegression):
    """Points that move with the image: targets of shape `(B, K, 2)` or `(B, 2 K)`, as `(x, y)`.

    NaN marks a hidden point, which the loss must mask. A warp that would push a point out of the
    image is not applied to that sample.

    Args:
        flip_pairs: Pairs of indices of points that a flip swaps, such as the two eyes.
        is_relative: Whether the points are fractions of the width and the height. Otherwise they
            are in pixels, and the center of the first pixel is `(0.5, 0.5)`.
    """

    flip_pairs: Sequence[tuple[int, int]] = ()
    is_relative: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "flip_pairs", check_flip_pairs(self.flip_pairs))

    def resolve(self, sample: OutputSample) -> Self:
        shape = sample.y.shape[1:]
        if not (shape[1:] == (2,) or (len(shape) == 1 and shape[0] % 2 == 0)):
            raise ValueError(
                "Keypoints must have shape (batch, points, 2) or (batch, 2 * points). Received: "
                f"y.shape={sample.y.shape}"
            )
        points = sample.y.reshape(len(sample.y), -1, 2)
        build_permutation(self.flip_pairs, points.shape[1])
        scale = sample.image_size[::-1] if self.is_relative else 1
        check_positions(points * scale, sample.image_size, f"is_relative={self.is_relative}")
        return super().resolve(sample)

    def move_targets(self, y: Tensor, sample_weight: Tensor, mover: Mover) -> tuple[Any, Any]:
        point_count = int(np.prod(y.shape[1:])) // 2
        permutation = build_permutation(self.flip_pairs, point_count)
        size = (mover.width, mover.height) if self.is_relative else (1, 1)
        scale = ops.stack([ops.cast(side, "float32") for side in size])
        points = ops.reshape(ops.cast(y, "float32"), (-1, point_count, 2))
        points = mover.swap_mirrored(mover.move("keypoints", points * scale) / scale, permutation)
        weight_count = 0 if sample_weight is None else int(np.prod(sample_weight.shape[1:]))
        if weight_count in (point_count, 2 * point_count):  # they belong to the points
            weights = ops.reshape(sample_weight, (-1, point_count, weight_count // point_count))
            weights = mover.swap_mirrored(weights, permutation)
            sample_weight = ops.reshape(weights, ops.shape(sample_weight))
        return ops.reshape(points, ops.shape(y)), sample_weight
