"""Classifiers: pixels in 0-255, logits out.

`weight_decay` is L2 in the gradient (`weight_decay * w` is added to the gradient of every trainable
weight), as in the sources of the paper's recipes. The `weight_decay` of Keras's optimizers is not.
"""

from keras_selectaugment.networks import rates
from keras_selectaugment.networks.pretrained import pretrained
from keras_selectaugment.networks.resnet import resnet
from keras_selectaugment.networks.shake_shake import shake_shake
from keras_selectaugment.networks.small_cnn import small_cnn
from keras_selectaugment.networks.wide_resnet import wide_resnet

__all__ = ["pretrained", "rates", "resnet", "shake_shake", "small_cnn", "wide_resnet"]
