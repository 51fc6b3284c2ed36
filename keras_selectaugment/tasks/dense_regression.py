"""A number for each pixel: depth, density, or another image."""

import dataclasses
from typing import Self

from keras_selectaugment.augment.base import register
from keras_selectaugment.augment.tuned.sampling import CONTINUOUS_OPERATIONS
from keras_selectaugment.tasks.base import OutputSample
from keras_selectaugment.tasks.regression import PooledRegression


@register
@dataclasses.dataclass(frozen=True)
class DenseRegression(PooledRegression):
    """Targets of shape `(B, H, W)` or `(B, H, W, C)` whose values are numbers, not classes.

    They move with the image. The default selector uses only the flips and the shift: a zoom or a
    warp would change a count or a depth, and a color operation the image to be reconstructed.
    """

    def resolve(self, sample: OutputSample) -> Self:
        if not (sample.has_image_size and sample.has_equal_sizes):
            raise sample.build_shape_error("DenseRegression", "of one shape, at the images' size")
        return dataclasses.replace(
            super().resolve(sample), has_pixel_targets=True, unsafe_operations=CONTINUOUS_OPERATIONS
        )

    def describe(self) -> str:
        return (
            "a number for each pixel, so only flips and shifts are safe (if they are classes, "
            "pass task=ksa.tasks.Segmentation())"
        )
