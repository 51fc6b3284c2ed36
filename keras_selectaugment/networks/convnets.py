"""Convolutional networks of standard layers: a small one, Wide ResNet and ResNet."""

import keras
from keras import layers

from keras_selectaugment.networks.builder import NetworkBuilder, Shape, get_channel_axis
from keras_selectaugment.rng import Tensor

RESNET_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}


def small_cnn(
    input_shape: Shape = (32, 32, 3), num_classes: int = 10, weight_decay: float = 0.0
) -> keras.Model:
    """Build four 3 x 3 convolutions and a linear classifier: about 0.15M parameters.

    Args:
        input_shape: The shape of one image, whose pixels run from 0 to 255.
        num_classes: The number of logits.
        weight_decay: The L2 coefficient in the gradient.
    """
    builder = NetworkBuilder(input_shape, weight_decay, initializer="glorot_uniform")
    x = builder.scaled_images
    for width, stride in ((24, 2), (48, 2), (96, 2), (112, 1)):
        x = builder.apply_conv_block(x, width, stride=stride)
    return builder.build_model(x, num_classes, "small_cnn")


def _apply_wide_block(builder: NetworkBuilder, x: Tensor, width: int, stride: int) -> Tensor:
    activated = builder.apply_norm_relu(x)
    if x.shape[get_channel_axis()] != width:
        x = builder.apply_conv(activated, width, 1, stride)
    branch = builder.apply_conv_block(activated, width, stride=stride)
    return keras.layers.add([x, builder.apply_conv(branch, width)])


def wide_resnet(
    depth: int = 28,
    width: int = 10,
    input_shape: Shape = (32, 32, 3),
    num_classes: int = 10,
    weight_decay: float = 0.0,
) -> keras.Model:
    """Build WRN-`depth`-`width`: three stages of pre-activation blocks.

    It is that of Zagoruyko and Komodakis (2016), without dropout, as AutoAugment trains it.

    Args:
        depth: 6n + 4, for n blocks in each stage.
        width: The multiplier of the filter counts.
        input_shape: The shape of one image, whose pixels run from 0 to 255.
        num_classes: The number of logits.
        weight_decay: The L2 coefficient in the gradient.
    """
    if depth < 10 or depth % 6 != 4:
        raise ValueError(f"`depth` must be 6n + 4 (10, 16, 22, 28, ...). Received: {depth}")
    builder = NetworkBuilder(input_shape, weight_decay)
    x = builder.apply_conv(builder.scaled_images, 16)
    for stage in range(3):
        for block in range((depth - 4) // 6):
            stride = 2 if stage and not block else 1
            x = _apply_wide_block(builder, x, 16 * width * 2**stage, stride)
    return builder.build_model(builder.apply_norm_relu(x), num_classes, f"wrn_{depth}_{width}")


def _apply_resnet_block(
    builder: NetworkBuilder, x: Tensor, width: int, stride: int, bottleneck: bool
) -> Tensor:
    branch = builder.apply_conv_block(x, width, 1) if bottleneck else x
    branch = builder.apply_conv_block(branch, width, stride=stride)
    width, size = (4 * width, 1) if bottleneck else (width, 3)
    branch = builder.apply_norm(builder.apply_conv(branch, width, size))
    if x.shape[get_channel_axis()] != width:
        x = builder.apply_norm(builder.apply_conv(x, width, 1, stride))
    return layers.ReLU()(layers.add([x, branch]))


def resnet(
    depth: int = 50,
    input_shape: Shape = (224, 224, 3),
    num_classes: int = 1000,
    weight_decay: float = 0.0,
) -> keras.Model:
    """Build ResNet-`depth` (He et al. 2016).

    A bottleneck strides in its 3 x 3 convolution, as in torchvision.
    Images of up to 64 pixels get the stem that is usual on CIFAR, one 3 x 3 convolution at full
    resolution. Larger ones get ImageNet's, which reduces them four-fold.

    Args:
        depth: 18, 34, 50, 101, 152 or 200.
        input_shape: The shape of one image, whose pixels run from 0 to 255.
        num_classes: The number of logits.
        weight_decay: The L2 coefficient in the gradient.
    """
    if depth not in RESNET_BLOCKS:
        raise ValueError(f"`depth` must be one of {list(RESNET_BLOCKS)}. Received: {depth}")
    builder = NetworkBuilder(input_shape, weight_decay)
    if all(side and side <= 64 for side in input_shape):
        x = builder.apply_conv_block(builder.scaled_images, 64)
    else:
        x = builder.apply_conv_block(builder.scaled_images, 64, 7, 2)
        x = layers.MaxPooling2D(3, 2, padding="same")(x)
    for stage, blocks in enumerate(RESNET_BLOCKS[depth]):
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            x = _apply_resnet_block(builder, x, 64 * 2**stage, stride, bottleneck=depth >= 50)
    return builder.build_model(x, num_classes, f"resnet_{depth}")
