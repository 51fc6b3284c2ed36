"""`MixUp` and `CutMix`: each image and its label are mixed with another sample of the batch."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_selectaugment.augment.base import Augmentation, register
from keras_selectaugment.augment.functional import geometry
from keras_selectaugment.augment.functional.geometry import broadcast_per_sample
from keras_selectaugment.augment.pixel_range import ValueRange
from keras_selectaugment.augment.targets import Augmented, Paste
from keras_selectaugment.augment.validation import build_argument_error, check_integer
from keras_selectaugment.backend.kernels import prevent_fusion, take
from keras_selectaugment.rng import Tensor, to_index, to_partner_indices, uniform

_QUANTILE_COUNT = 1024


def to_beta(uniforms: Tensor, alpha: float) -> Tensor:
    """Map uniform samples to Beta(alpha, alpha) with a quantile table, which XLA can compile."""
    # The density of the logit is smooth and bounded for every alpha, so a sum integrates it.
    radius = np.arcsinh(20 / alpha + 10 / math.sqrt(alpha))
    edges = np.sinh(np.linspace(-radius, radius, 8 * _QUANTILE_COUNT + 1))
    half_logits = (edges[1:] + edges[:-1]) / 4
    density = np.exp(-2 * alpha * (np.logaddexp(half_logits, -half_logits) - math.log(2)))
    mass = density * np.diff(edges)
    cdf = np.concatenate([[0], np.cumsum(mass)]) / mass.sum()
    logits = np.interp(np.linspace(0, 1, _QUANTILE_COUNT + 1), cdf, edges)
    quantiles = ((1 + np.tanh(logits / 2)) / 2).astype("float32")
    index = to_index(uniforms, _QUANTILE_COUNT)
    fraction = uniforms * _QUANTILE_COUNT - ops.cast(index, "float32")
    return take(quantiles, index) + take(np.diff(quantiles), index) * fraction


class _MixingLayer(Augmentation):
    """Samples a partner and a weight for each image. Subclasses implement `mix_samples`."""

    needs_value_range = False
    mixes_labels = True

    def __init__(self, alpha: float = 1.0, num_classes: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < alpha < math.inf:
            raise build_argument_error("alpha", "a positive number", alpha)
        self.alpha = float(alpha)
        if num_classes is not None:
            self.num_classes = check_integer("num_classes", num_classes, 2)

    def mix_samples(
        self, images: Tensor, partners: Tensor, weight: Tensor, center: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mixed images, the actual weight of `partners`, and the pasted box or None."""
        raise NotImplementedError

    def transform(
        self, images: Tensor, seed: Tensor, selected: Tensor, value_range: ValueRange
    ) -> Augmented:
        batch_size = ops.shape(images)[0]
        (uniforms,) = prevent_fusion(uniform(seed, (batch_size, 4)))
        indices = ops.arange(batch_size, dtype="int32")
        partner_indices = to_partner_indices(uniforms[:, :1])[:, 0]
        selected = ops.logical_and(selected, ops.not_equal(partner_indices, indices))
        sampled_weight = to_beta(uniforms[:, 1], self.alpha)
        partners = take(images, partner_indices)
        mixed, weight, box = self.mix_samples(images, partners, sampled_weight, uniforms[:, 2:])
        weight = ops.where(selected, weight, 0.0)
        box = None if box is None else ops.where(selected[:, None], box, 0.0)
        return Augmented(
            ops.where(broadcast_per_sample(selected), mixed, images),
            ops.stack([indices, partner_indices], axis=1),
            ops.stack([1 - weight, weight], axis=1),
            geometry=None if box is None else (Paste(box, partner_indices),),
        )


@register
class MixUp(_MixingLayer):
    """Blend each image and its label with another sample of the batch (Zhang et al. 2018).

    Segmentation masks are not supported, because a blended pixel has no single class.

    Args:
        alpha: Each sample's weight is sampled from Beta(alpha, alpha).
        num_classes: If set, a standalone layer accepts class indices and returns mixed one-hot
            labels.
        keep_larger: Whether the sample itself gets the larger of the two weights.
        **kwargs: See `Augmentation`.
    """

    target_requirement = "a blended pixel belongs to two images. For masks, use CutMix."

    def __init__(
        self,
        alpha: float = 1.0,
        num_classes: int | None = None,
        keep_larger: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(alpha, num_classes, **kwargs)
        self.keep_larger = keep_larger

    def mix_samples(
        self, images: Tensor, partners: Tensor, weight: Tensor, center: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self.keep_larger:
            weight = ops.minimum(weight, 1 - weight)
        return images + broadcast_per_sample(weight) * (partners - images), weight, None


@register
class CutMix(_MixingLayer):
    """Paste a box from another sample of the batch into each image and mask (Yun et al. 2019).

    The weight of the other sample's label is exactly the fraction of the pixels that were pasted.

    Args:
        alpha: The box's fraction of the area, before clipping, is sampled from Beta(alpha, alpha).
        **kwargs: `num_classes` as for `MixUp`. See also `Augmentation`.
    """

    def mix_samples(
        self, images: Tensor, partners: Tensor, weight: Tensor, center: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        height, width = geometry.get_image_size(images)
        sides = (ops.round(size * ops.sqrt(weight)) for size in (height, width))
        box = geometry.compute_centered_box(images, center, *sides)
        pasted_fraction = (box[:, 2] - box[:, 0]) / height * ((box[:, 3] - box[:, 1]) / width)
        return geometry.paste_box(images, partners, box), pasted_fraction, box
