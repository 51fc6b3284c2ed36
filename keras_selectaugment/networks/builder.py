"""The input, the layers and the head that the convolutional networks share."""

from collections.abc import Sequence

import keras
from keras import layers

from keras_selectaugment.rng import Tensor

Shape = Sequence[int | None]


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
        return layers.Conv2D(
            width,
            size,
            stride,
            padding="same",
            use_bias=False,
            kernel_initializer=self.initializer,
            kernel_regularizer=self.regularizer,
        )(x)

    def apply_norm(self, x: Tensor) -> Tensor:
        """Batch normalisation with PyTorch's constants, which the recipes assume."""
        return layers.BatchNormalization(
            get_channel_axis(),
            momentum=0.9,
            epsilon=1e-5,
            gamma_regularizer=self.regularizer,
            beta_regularizer=self.regularizer,
        )(x)

    def apply_norm_relu(self, x: Tensor) -> Tensor:
        return layers.ReLU()(self.apply_norm(x))

    def apply_conv_block(self, x: Tensor, width: int, size: int = 3, stride: int = 1) -> Tensor:
        return self.apply_norm_relu(self.apply_conv(x, width, size, stride))

    def build_model(self, x: Tensor, num_classes: int, name: str) -> keras.Model:
        """Pool a feature map and classify it, in float32 under any dtype policy."""
        logits = layers.Dense(
            num_classes,
            kernel_regularizer=self.regularizer,
            bias_regularizer=self.regularizer,
            dtype="float32",
            name="logits",
        )(layers.GlobalAveragePooling2D()(x))
        return keras.Model(self.images, logits, name=name)
