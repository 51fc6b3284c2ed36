"""Convolutional networks to train from scratch: a small one, Wide ResNet, ResNet, Shake-Shake.

Each takes the `input_shape` of one image, whose pixels run from 0 to 255, `num_classes`, the number
of logits, and `weight_decay`, the L2 coefficient in the gradient.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import layers, ops

from keras_selectaugment.rng import Tensor

Shape = Sequence[int | None]
RESNET_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}


def get_channel_axis() -> int:
    return -1 if keras.config.image_data_format() == "channels_last" else 1


def build_regularizer(weight_decay: float) -> keras.Regularizer | None:
    """Return the penalty whose gradient is `weight_decay * w`. At 0 there is none to compute."""
    return keras.regularizers.L2(weight_decay / 2) if weight_decay else None


class NetworkBuilder:
    """Builds a classifier of 0-255 pixels whose layers all have the same weight decay."""

    def __init__(self, shape: Shape, weight_decay: float, initializer: str = "he_normal") -> None:
        self.regularizer = build_regularizer(weight_decay)
        self.initializer = initializer
        self.images = keras.Input(tuple(shape), name="images")
        # Centered, with a variance near 1 for a photograph.
        self.scaled_images = layers.Rescaling(1 / 64, offset=-127.5 / 64)(self.images)

    def apply_conv(self, x: Tensor, width: int, size: int = 3, stride: int = 1) -> Tensor:
        kernel = {"kernel_initializer": self.initializer, "kernel_regularizer": self.regularizer}
        return layers.Conv2D(width, size, stride, padding="same", use_bias=False, **kernel)(x)

    def apply_norm(self, x: Tensor) -> Tensor:
        """Batch normalisation with PyTorch's constants, which the recipes assume."""
        decay = {"gamma_regularizer": self.regularizer, "beta_regularizer": self.regularizer}
        return layers.BatchNormalization(get_channel_axis(), momentum=0.9, epsilon=1e-5, **decay)(x)

    def apply_norm_relu(self, x: Tensor) -> Tensor:
        return layers.ReLU()(self.apply_norm(x))

    def apply_conv_block(self, x: Tensor, width: int, size: int = 3, stride: int = 1) -> Tensor:
        return self.apply_norm_relu(self.apply_conv(x, width, size, stride))

    def build_model(self, x: Tensor, num_classes: int, name: str) -> keras.Model:
        """Pool a feature map and classify it, in float32 under any dtype policy."""
        decay = {"kernel_regularizer": self.regularizer, "bias_regularizer": self.regularizer}
        head = layers.Dense(num_classes, dtype="float32", name="logits", **decay)
        return keras.Model(self.images, head(layers.GlobalAveragePooling2D()(x)), name=name)


def small_cnn(
    input_shape: Shape = (32, 32, 3), num_classes: int = 10, weight_decay: float = 0.0
) -> keras.Model:
    """Build four 3 x 3 convolutions and a linear classifier: about 0.15M parameters."""
    builder = NetworkBuilder(input_shape, weight_decay, initializer="glorot_uniform")
    x = builder.scaled_images
    for width, stride in ((24, 2), (48, 2), (96, 2), (112, 1)):
        x = builder.apply_conv_block(x, width, stride=stride)
    return builder.build_model(x, num_classes, "small_cnn")


def _list_blocks(width: int, block_counts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield each block's width and stride. A later stage has twice the width and half the size."""
    for stage, block_count in enumerate(block_counts):
        for block in range(block_count):
            yield width * 2**stage, 2 if stage and not block else 1


def wide_resnet(
    depth: int = 28,
    width: int = 10,
    input_shape: Shape = (32, 32, 3),
    num_classes: int = 10,
    weight_decay: float = 0.0,
) -> keras.Model:
    """Build WRN-`depth`-`width`: three stages of pre-activation blocks.

    It is that of Zagoruyko and Komodakis (2016), without dropout, as AutoAugment trains it.
    `depth` is 6n + 4, for n blocks in each stage, and `width` multiplies the filter counts.
    """
    if depth < 10 or depth % 6 != 4:
        raise ValueError(f"`depth` must be 6n + 4 (10, 16, 22, 28, ...). Received: {depth}")
    builder = NetworkBuilder(input_shape, weight_decay)
    x = builder.apply_conv(builder.scaled_images, 16)
    for filters, stride in _list_blocks(16 * width, [(depth - 4) // 6] * 3):
        activated = builder.apply_norm_relu(x)
        if x.shape[get_channel_axis()] != filters:
            x = builder.apply_conv(activated, filters, 1, stride)
        branch = builder.apply_conv_block(activated, filters, stride=stride)
        x = layers.add([x, builder.apply_conv(branch, filters)])
    return builder.build_model(builder.apply_norm_relu(x), num_classes, f"wrn_{depth}_{width}")


def resnet(
    depth: int = 50,
    input_shape: Shape = (224, 224, 3),
    num_classes: int = 1000,
    weight_decay: float = 0.0,
) -> keras.Model:
    """Build ResNet-`depth` (He et al. 2016), of depth 18, 34, 50, 101, 152 or 200.

    A bottleneck strides in its 3 x 3 convolution, as in torchvision.
    Images of up to 64 pixels get the stem that is usual on CIFAR, one 3 x 3 convolution at full
    resolution. Larger ones get ImageNet's, which reduces them four-fold.
    """
    if depth not in RESNET_BLOCKS:
        raise ValueError(f"`depth` must be one of {list(RESNET_BLOCKS)}. Received: {depth}")
    builder = NetworkBuilder(input_shape, weight_decay)
    if all(side and side <= 64 for side in input_shape):
        x = builder.apply_conv_block(builder.scaled_images, 64)
    else:
        x = builder.apply_conv_block(builder.scaled_images, 64, 7, 2)
        x = layers.MaxPooling2D(3, 2, padding="same")(x)
    is_bottleneck = depth >= 50
    for width, stride in _list_blocks(64, RESNET_BLOCKS[depth]):
        branch = builder.apply_conv_block(x, width, 1) if is_bottleneck else x
        branch = builder.apply_conv_block(branch, width, stride=stride)
        output_width, size = (4 * width, 1) if is_bottleneck else (width, 3)
        branch = builder.apply_norm(builder.apply_conv(branch, output_width, size))
        if x.shape[get_channel_axis()] != output_width:
            x = builder.apply_norm(builder.apply_conv(x, output_width, 1, stride))
        x = layers.ReLU()(layers.add([x, branch]))
    return builder.build_model(x, num_classes, f"resnet_{depth}")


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
    """Build Shake-Shake `depth` 2x`width`d (Gastaldi 2017), in its best form, "Shake-Shake-Image".

    `width` is the first stage's filter count, an even number: 32 and 96 in the paper. `depth` is
    6n + 2, for n blocks in each stage.
    """
    if depth < 8 or depth % 6 != 2 or width % 2:
        raise ValueError(
            f"`width` must be even and `depth` 6n + 2. Received: width={width}, depth={depth}"
        )
    builder = NetworkBuilder(input_shape, weight_decay)
    x = builder.apply_norm(builder.apply_conv(builder.scaled_images, 16))
    for filters, stride in _list_blocks(width, [(depth - 2) // 6] * 3):
        blend = Shake()([_apply_branch(builder, x, filters, stride) for _ in range(2)])
        if stride > 1 or x.shape[get_channel_axis()] != filters:
            x = _apply_shortcut(builder, x, filters, stride)
        x = layers.add([x, blend])
    return builder.build_model(layers.ReLU()(x), num_classes, f"shake_shake_{depth}_2x{width}d")
