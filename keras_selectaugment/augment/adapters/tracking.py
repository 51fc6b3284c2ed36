"""Segmentation masks under the layers of `keras.layers`.

Those layers interpolate masks bilinearly and fill them with a constant, which creates classes
that do not exist. So a layer never receives the masks: it transforms images whose values are their
own pixel coordinates, with the same seeds as the real images, and the masks are read from those.
"""

from collections.abc import Callable

import keras
from keras import ops

from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.targets import Targets
from keras_selectaugment.rng import Tensor

_GEOMETRIC_LAYERS = (
    *("CenterCrop", "RandomCrop", "RandomFlip", "RandomRotation", "RandomShear"),
    *("RandomTranslation", "RandomZoom", "Resizing"),
)
_PHOTOMETRIC_LAYERS = (
    *("AutoContrast", "Equalization", "GaussianDropout", "GaussianNoise", "Identity"),
    *("Normalization", "RandomBrightness", "RandomColorDegeneration", "RandomColorJitter"),
    *("RandomContrast", "RandomErasing", "RandomGaussianBlur", "RandomGrayscale", "RandomHue"),
    *("RandomInvert", "RandomPosterization", "RandomSaturation", "RandomSharpness"),
    *("Rescaling", "Solarization"),
)


def check_target_support(layer: keras.Layer, targets: Targets, description: str) -> bool:
    """Return whether `layer` moves pixels, or raise a ValueError if `targets` cannot follow it."""
    name = type(layer).__name__
    is_keras_layer = type(layer) is getattr(keras.layers, name, None)
    if is_keras_layer and name in _PHOTOMETRIC_LAYERS:
        return False
    pads = getattr(layer, "pad_to_aspect_ratio", name != "Resizing")
    fill_mode = getattr(layer, "fill_mode", None) if pads else None
    if not is_keras_layer or name not in _GEOMETRIC_LAYERS:
        remedy = (
            "Use layers of keras_selectaugment.augment, geometric or color layers of keras.layers, "
            "or a subclass of Augmentation whose `transform` returns its `geometry`."
        )
    elif targets.coordinates is not None:
        remedy = "Use the geometric layers of keras_selectaugment.augment."
    elif fill_mode not in (None, "reflect", "nearest"):
        remedy = (
            'Pixels from outside the image would have no label: use fill_mode="reflect", and no '
            f"padding. Received: {fill_mode=}"
        )
    elif layer.compute_dtype != "float32":
        remedy = f'Pass dtype="float32" to it. Received: compute_dtype={layer.compute_dtype!r}'
    else:
        return True
    raise ValueError(f"{description} cannot transform {targets.describe()}. {remedy}")


def move_masks(transform: Callable[[Tensor], Tensor], masks: Tensor, channel_count: int) -> Tensor:
    """Move `(B, H, W, K)` masks as the geometric `transform` moves images of `channel_count`."""
    shape = (*ops.shape(masks)[:3], channel_count)
    y, x = (
        ops.round(transform(ops.broadcast_to(ops.cast(coordinate, "float32"), shape))[..., :1])
        for coordinate in geometry.build_pixel_grid(masks)
    )
    return geometry.gather_pixels(masks, ops.cast(y, "int32"), ops.cast(x, "int32"), None)
