"""The networks of the selection benchmark."""

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras import layers, ops
from safetensors.numpy import load_file

import keras_selectaugment as ksa


def build_small_cnn(shape, classes):
    return ksa.networks.small_cnn(shape, classes, weight_decay=1e-3)


def build_normalized_cnn(shape, classes):
    """Three convolutions with `BatchNormalization()` at its default momentum."""
    stack = [keras.Input(shape), layers.Rescaling(1 / 255)]
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        stack += [layers.Conv2D(width, 3, stride), layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(classes)])


def build_tutorial_cnn(shape, classes):
    """A tutorial's network: pooling, a dense layer and dropout, and no normalisation."""
    stack = [keras.Input(shape), layers.Rescaling(1 / 127.5, -1)]
    for width in (16, 32, 64):
        stack += [layers.Conv2D(width, 3, activation="relu"), layers.MaxPooling2D()]
    head = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dropout(0.2), layers.Dense(classes)]
    return keras.Sequential([*stack, *head])


def build_resnet18(shape, classes, trainable=True):
    """The first three stages of `timm/resnet18.a1_in1k`, from its weights alone."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def convolve(x, convolution_name, normalization_name, stride=1):
        kernel = weights[f"{convolution_name}.weight"].transpose(2, 3, 1, 0)
        convolution = layers.Conv2D(kernel.shape[3], kernel.shape[0], stride, use_bias=False)
        normalization = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
        x = normalization(convolution(layers.ZeroPadding2D(kernel.shape[0] // 2)(x)))
        keys = "weight", "bias", "running_mean", "running_var"
        convolution.set_weights([kernel])
        normalization.set_weights([weights[f"{normalization_name}.{key}"] for key in keys])
        convolution.trainable = normalization.trainable = trainable
        return x

    pixels = keras.Input(shape)
    x = (pixels - np.float32([123.7, 116.3, 103.5])) / np.float32([58.4, 57.1, 57.4])
    x = ops.relu(convolve(x, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for block in (f"layer{stage}.{index}." for stage in range(1, 4) for index in range(2)):
        stride = 2 if block + "downsample.0.weight" in weights else 1
        branch = ops.relu(convolve(x, block + "conv1", block + "bn1", stride))
        if stride == 2:
            x = convolve(x, block + "downsample.0", block + "downsample.1", stride)
        x = ops.relu(x + convolve(branch, block + "conv2", block + "bn2"))
    head = layers.Dense(classes, kernel_initializer="zeros")
    return keras.Model(pixels, head(layers.GlobalAveragePooling2D()(x)))


def build_frozen_resnet18(shape, classes):
    return build_resnet18(shape, classes, trainable=False)
