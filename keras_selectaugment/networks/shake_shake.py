"""Shake-Shake (Gastaldi 2017), in its best form, "Shake-Shake-Image"."""

from typing import Any

import keras
from keras import layers, ops

from keras_selectaugment.networks.builder import NetworkBuilder, Shape, get_channel_axis
from keras_selectaugment.rng import Tensor


@keras.saving.register_keras_serializable(package="keras_selectaugment")
class Shake(layers.Layer):
    """Blends two branches: by a random weight for each image in training, evenly otherwise.

    The gradient is shared between the branches by a second, independent weight.
    """

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def call(self, branches: list[Tensor], training: bool = False) -> Tensor:
        first, second = branches
        if not training:
            return (first + second) / 2
        shape = (2, ops.shape(first)[0], 1, 1, 1)
        weights = keras.random.uniform(shape, dtype=self.compute_dtype, seed=self.seed_generator)
        forward, backward = weights[0], weights[1]
        difference = first - second
        return second + backward * difference + ops.stop_gradient((forward - backward) * difference)

    def compute_output_shape(self, input_shape: list[Shape]) -> Shape:
        return input_shape[0]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "seed": self.seed}


def _apply_branch(builder: NetworkBuilder, x: Tensor, width: int, stride: int) -> Tensor:
    x = builder.apply_conv_block(layers.ReLU()(x), width, stride=stride)
    return builder.apply_norm(builder.apply_conv(x, width))


def _apply_shortcut(builder: NetworkBuilder, x: Tensor, width: int, stride: int) -> Tensor:
    """Join two strided 1 x 1 convolutions, the second of the map shifted by one pixel."""
    x = layers.ReLU()(x)
    shifted = layers.Cropping2D(((1, 0), (1, 0)))(layers.ZeroPadding2D(((0, 1), (0, 1)))(x))
    halves = [builder.apply_conv(path, width // 2, 1, stride) for path in (x, shifted)]
    return builder.apply_norm(layers.concatenate(halves, axis=get_channel_axis()))


def shake_shake(
    width: int = 32,
    input_shape: Shape = (32, 32, 3),
    num_classes: int = 10,
    weight_decay: float = 0.0,
    depth: int = 26,
) -> keras.Model:
    """Build Shake-Shake `depth` 2x`width`d.

    Args:
        width: The first stage's filter count, an even number. The paper's are 32 and 96.
        input_shape: The shape of one image, whose pixels run from 0 to 255.
        num_classes: The number of logits.
        weight_decay: The L2 coefficient in the gradient.
        depth: 6n + 2, for n blocks in each stage.
    """
    if depth < 8 or depth % 6 != 2 or width % 2:
        raise ValueError(
            f"`width` must be even and `depth` 6n + 2. Received: width={width}, depth={depth}"
        )
    builder = NetworkBuilder(input_shape, weight_decay)
    x = builder.apply_norm(builder.apply_conv(builder.scaled_images, 16))
    for stage in range(3):
        for block in range((depth - 2) // 6):
            filters, stride = width * 2**stage, 2 if stage and not block else 1
            blend = Shake()([_apply_branch(builder, x, filters, stride) for _ in range(2)])
            if stride > 1 or x.shape[get_channel_axis()] != filters:
                x = _apply_shortcut(builder, x, filters, stride)
            x = layers.add([x, blend])
    return builder.build_model(layers.ReLU()(x), num_classes, f"shake_shake_{depth}_2x{width}d")
