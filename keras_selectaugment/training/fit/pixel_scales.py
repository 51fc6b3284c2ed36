"""The part of `augment.pixel_scales` that `inspection` uses."""

from keras_selectaugment.augment.pixel_scales import (
    UINT8_SCALE,
    recognize_scale,
    suggest_value_range,
)

__all__ = ["UINT8_SCALE", "recognize_scale", "suggest_value_range"]
