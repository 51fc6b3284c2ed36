"""Classifiers: pixels in 0-255, logits out.

`weight_decay` is L2 in the gradient (`weight_decay * w` is added to the gradient of every trainable
weight), as in the sources of the paper's recipes. The `weight_decay` of Keras's optimizers is not.
"""

from keras_selectaugment.networks import rates
from keras_selectaugment.networks.convnets import resnet, shake_shake, small_cnn, wide_resnet
from keras_selectaugment.networks.pretrained import pretrained

__all__ = ["pretrained", "rates", "resnet", "shake_shake", "small_cnn", "wide_resnet"]
