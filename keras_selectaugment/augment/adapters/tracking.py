"""Masks, boxes and keypoints under the layers of `keras.layers`.

Those layers interpolate masks bilinearly and fill them with a constant, which creates classes that
do not exist, and they take no keypoints. So a layer never receives the targets: it transforms
images whose values are their own pixel coordinates, with the same seeds as the real images.
"""

from collections.abc import Callable

import keras
from keras import ops

from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.targets import Targets, Warp, move_targets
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
    elif targets.border == "fill" and fill_mode not in (None, "constant"):
        remedy = (
            'The border would show a second, unlabeled object: use fill_mode="constant". '
            f"Received: {fill_mode=}"
        )
    elif targets.border == "reflect" and fill_mode not in (None, "reflect", "nearest"):
        remedy = (
            'Pixels from outside the image would have no label: use fill_mode="reflect", and no '
            f"padding. Received: {fill_mode=}"
        )
    elif layer.compute_dtype != "float32":
        remedy = f'Pass dtype="float32" to it. Received: compute_dtype={layer.compute_dtype!r}'
    else:
        return True
    raise ValueError(f"{description} cannot transform {targets.describe()}. {remedy}")


def _track_pixels(transform: Callable[[Tensor], Tensor], shape: tuple) -> list[Tensor]:
    """Return the `(B, H, W, 1)` row and column from which `transform` reads each pixel."""
    return [
        transform(ops.broadcast_to(ops.cast(indices, "float32"), shape))[..., :1]
        for indices in geometry.build_pixel_grid(None, shape[1:3])
    ]


def move_masks(transform: Callable[[Tensor], Tensor], masks: Tensor, channel_count: int) -> Tensor:
    """Move `(B, H, W, K)` masks as the geometric `transform` moves images of `channel_count`."""
    y, x = map(ops.round, _track_pixels(transform, (*ops.shape(masks)[:3], channel_count)))
    return geometry.gather_pixels(masks, ops.cast(y, "int32"), ops.cast(x, "int32"), None)


def move_targets_like(
    transform: Callable[[Tensor], Tensor], targets: Targets, images: Tensor
) -> Targets:
    """Move `targets` as the affine `transform` moves the pixels of `images`."""
    if targets.coordinates is None:
        return Targets(move_masks(transform, targets.masks, images.shape[-1]))
    source_y, source_x = _track_pixels(transform, ops.shape(images))
    coverage = transform(ops.ones_like(images)) - transform(ops.zeros_like(images))
    weights = ops.cast(coverage[..., :1] > 1 - 1e-4, "float32")  # 0 for a partly filled pixel

    def compute_mean(values: Tensor) -> Tensor:
        total, count = (ops.sum(v, (1, 2, 3), keepdims=True) for v in (weights * values, weights))
        return total / count  # NaN if nothing is left of the image, and so of its targets

    # Each row of the matrix is a least-squares fit of a source coordinate to the output's.
    y, x = (ops.cast(v, "float32") + 0.5 for v in geometry.build_pixel_grid(weights))
    dx, dy = x - compute_mean(x), y - compute_mean(y)
    xx, xy, yy = map(compute_mean, (dx * dx, dx * dy, dy * dy))
    entries = []
    for source in (source_x + 0.5, source_y + 0.5):
        sx, sy = compute_mean(source * dx), compute_mean(source * dy)
        a, b = (v / (xx * yy - xy * xy) for v in (sx * yy - sy * xy, sy * xx - sx * xy))
        entries += [a, b, compute_mean(source - a * x - b * y)]
    return move_targets(targets, (Warp(ops.concatenate(entries, axis=3)[:, 0, 0]),), weights)
