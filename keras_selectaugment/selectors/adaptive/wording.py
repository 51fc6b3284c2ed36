"""The name of each operation of `Tuned` in a report, and its extent at a strength."""

import math
from collections.abc import Callable

from keras_selectaugment.augment.policies.tables import RANGES
from keras_selectaugment.augment.tuned import sampling
from keras_selectaugment.text import format_count


def _get_span(name: str, strength: float) -> float:
    return abs(RANGES["wide"][name].span) * strength


def _describe_angle(degrees: float) -> str:
    return f"up to {format_count(max(degrees, 1), 'degree')}"


def _describe_shear(strength: float) -> str:
    return _describe_angle(math.degrees(math.atan(_get_span("shear_x", strength))))


def _describe_factor(strength: float) -> str:
    return f"up to {_get_span('color', strength):.0%} more or less"


def _describe_posterization(strength: float) -> str:
    bit_count = round(_get_span("posterize", strength))
    return f"up to {format_count(bit_count, 'bit')} of 8 dropped" if bit_count else "no effect"


EFFECTS: dict[str, tuple[str, Callable[[float], str] | None]] = {
    "shear_x": ("Horizontal shear", _describe_shear),
    "shear_y": ("Vertical shear", _describe_shear),
    "translate_x": ("Horizontal translation", lambda s: f"up to {s / 2:.0%} of the width"),
    "translate_y": ("Vertical translation", lambda s: f"up to {s / 2:.0%} of the height"),
    "rotate": ("Rotation", lambda s: _describe_angle(_get_span("rotate", s))),
    "color": ("Saturation", _describe_factor),
    "contrast": ("Contrast", _describe_factor),
    "brightness": ("Brightness", _describe_factor),
    "sharpness": ("Sharpness", _describe_factor),
    "posterize": ("Posterization", _describe_posterization),
    "solarize": ("Solarization", lambda s: f"up to the top {s:.0%} of the range"),
    "auto_contrast": ("Contrast stretch", lambda s: f"blended in up to {s:.0%}"),
    "equalize": ("Equalization", lambda s: f"blended in up to {s:.0%}"),
    "erase": ("Erasing", lambda s: f"up to {s / 3:.0%} of the area"),
    "zoom": ("Zoom", lambda s: f"up to {1 / (1 - sampling.ZOOM * s):.2f}x"),
    "shift": ("Shift", lambda s: f"up to {sampling.SHIFT * s:.1%} of the side"),
    "mirror": ("Horizontal flip", None),
    "upside_down": ("Vertical flip", None),
    "transpose": ("Transposition", None),
    "mixup": ("Mixup", None),
    "cutmix": ("CutMix", None),
}
