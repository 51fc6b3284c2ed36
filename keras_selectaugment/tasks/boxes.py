"""A fixed number of bounding boxes in each image."""

import dataclasses
from typing import Any, Self

import numpy as np
from keras import ops

from keras_selectaugment.augment.base import register
from keras_selectaugment.augment.functional.coordinates import BOX_FORMATS, from_xyxy, to_xyxy
from keras_selectaugment.augment.validation import check_choice
from keras_selectaugment.rng import Tensor
from keras_selectaugment.tasks.base import OutputSample
from keras_selectaugment.tasks.movers import Mover
from keras_selectaugment.tasks.regression import PooledRegression, check_positions

DETECTOR_MESSAGE = (
    "A detector with a variable number of boxes cannot be wrapped. Apply the layers of "
    '`ksa.augment` to {"images": ..., "bounding_boxes": ...} in its input pipeline.'
)


@register
@dataclasses.dataclass(frozen=True)
class Boxes(PooledRegression):
    """Boxes that move with the image: targets of shape `(B, 4)`, or `(B, N, 4)` for a fixed N.

    A box is clipped to the image. A warp that would leave nothing of it is not applied to that
    sample. A box without area, such as four zeros for an absent object, stays as it is.

    Args:
        format: A format of `keras.utils.bounding_boxes`, such as "xyxy" or "rel_center_xywh".
    """

    format: str

    def __post_init__(self) -> None:
        check_choice("format", self.format, BOX_FORMATS)

    def resolve(self, sample: OutputSample) -> Self:
        y = sample.y
        if y.ndim not in (2, 3) or y.shape[-1] != 4 or not sample.has_equal_sizes:
            raise ValueError(
                "Boxes and the network's output must have shape (batch, 4) or (batch, boxes, 4). "
                f"Received: {sample.describe_shapes()}. {DETECTOR_MESSAGE}"
            )
        rows = y.reshape(-1, 4)
        rows = rows[np.ptp(rows, axis=1) > 0]  # without padding and NaN
        boxes = ops.convert_to_numpy(to_xyxy(rows, self.format, sample.image_size))
        if np.isnan(boxes).any(axis=1).sum() > len(boxes) / 10:
            raise ValueError(
                f"Many boxes have no area under format={self.format!r}, the first of them "
                f"{rows[np.isnan(boxes).any(axis=1)][0]}. Pass the format of the targets."
            )
        check_positions(boxes.reshape(-1, 2), sample.image_size, f"format={self.format!r}")
        return super().resolve(sample)

    def move_targets(self, y: Tensor, sample_weight: Tensor, mover: Mover) -> tuple[Any, Any]:
        size = mover.height, mover.width
        boxes = ops.reshape(ops.cast(y, "float32"), (-1, int(np.prod(y.shape[1:])) // 4, 4))
        moved = from_xyxy(mover.move("boxes", to_xyxy(boxes, self.format, size)), self.format, size)
        return ops.reshape(ops.where(ops.isnan(moved), boxes, moved), ops.shape(y)), sample_weight
