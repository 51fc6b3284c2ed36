"""Pretrained backbones under a new last layer, with their preprocessing inside the model."""

import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
from keras import layers

from keras_selectaugment.augment.pixel_scales import IMAGENET_STD
from keras_selectaugment.backend.private import flatten_layers
from keras_selectaugment.networks import dinov2
from keras_selectaugment.networks.convnets import Shape, build_regularizer, get_channel_axis
from keras_selectaugment.rng import Tensor

APPLICATIONS: dict[str, Callable[..., keras.Model]] = dict(
    inspect.getmembers(keras.applications, inspect.isfunction)
)
_MAX_NORM_MOMENTUM = 0.9
"""At 0.99, a short fine-tuning ends with the statistics of the pre-training data."""


@keras.saving.register_keras_serializable("keras_selectaugment")
class PretrainedClassifier(keras.Model):
    """A Functional model whose config has the weight decay and the frozen weights.

    The backbones rebuild their layers from constructor arguments, which include neither.
    """

    def __init__(self, images: Tensor, logits: Tensor, weight_decay: float) -> None:
        super().__init__(images, logits, name="pretrained")
        self.weight_decay = weight_decay
        for weight in self.trainable_weights:
            weight.regularizer = build_regularizer(weight_decay)
        for layer in flatten_layers(self, types=layers.BatchNormalization):
            layer.momentum = min(layer.momentum, _MAX_NORM_MOMENTUM)

    def get_config(self) -> dict[str, Any]:
        graph = keras.Model(self.inputs[0], self.outputs[0], name=self.name)
        return {
            "graph": keras.saving.serialize_keras_object(graph),
            "weight_decay": self.weight_decay,
            "frozen_indices": [i for i, weight in enumerate(self.weights) if not weight.trainable],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        graph = keras.saving.deserialize_keras_object(config["graph"], custom_objects)
        model = cls(graph.inputs[0], graph.outputs[0], config["weight_decay"])
        weights = model.weights
        for index in config["frozen_indices"]:
            weights[index].trainable = False
        for layer in flatten_layers(model):
            if layer.weights and not any(weight.trainable for weight in layer.weights):
                layer.trainable = False
            if isinstance(layer, keras.Model):  # A KerasHub task compiles itself when it is loaded.
                layer.optimizer, layer.compiled = None, False
        return model


def _apply_head(features: Tensor, num_classes: int) -> Tensor:
    return layers.Dense(num_classes, dtype="float32", name="logits")(features)


def _get_size(shape: Shape) -> tuple[Any, ...]:
    return tuple(shape[1:3] if get_channel_axis() == -1 else shape[2:])


def _apply_dinov2(x: Tensor, weights: str | None, *options: Any) -> Tensor:
    if get_channel_axis() != -1:
        x = layers.Permute((2, 3, 1))(x)
    if None in x.shape[1:]:
        raise ValueError(f"{dinov2.NAME} needs a fixed `input_shape`. Received: {x.shape[1:]}")
    path = dinov2.download_weights() if weights == "imagenet" else weights
    return dinov2.build_backbone(x.shape[1:], path, *options)(x)


def _apply_application(name: str, x: Tensor, weights: str | None) -> Tensor:
    build = APPLICATIONS[name]
    family: Any = inspect.getmodule(build)
    backbone = build(include_top=False, weights=weights, input_shape=x.shape[1:], pooling="avg")
    if name.startswith("EfficientNetB") and weights != "imagenet":
        # The published files hold the standard deviation as the variance. Keras corrects that
        # with a `Rescaling` layer, which it adds only for weights="imagenet".
        (norm,) = (layer for layer in backbone.layers if isinstance(layer, layers.Normalization))
        mean, variance, count = norm.get_weights()
        if np.allclose(variance, IMAGENET_STD):
            norm.set_weights([mean, variance**2, count])
            norm.finalize_state()
    return backbone(family.preprocess_input(x))


def _load_preset_task(keras_hub: Any, name: str, num_classes: int, load: bool) -> keras.Model:
    """Return a preset's classifier with all of its published weights but the last layer's."""
    options = {"load_weights": load, "preprocessor": None, "compile": False}
    task = keras_hub.models.ImageClassifier.from_preset(
        name, num_classes=num_classes, activation=None, **options
    )
    # With `num_classes`, KerasHub loads the backbone only. MobileNet and VGG have hidden layers
    # between it and the last layer, which has a kernel and a bias.
    if load and len(task.weights) > len(task.backbone.weights) + 2:
        published = keras_hub.models.ImageClassifier.from_preset(name, **options)
        config = published.get_config() | {"num_classes": num_classes, "compile": False}
        config |= {"activation": None} if "activation" in config else {}
        task = type(published).from_config(config)
        task.set_weights([*published.get_weights()[:-2], *task.get_weights()[-2:]])
    return task


def _load_dinov2_preset(backbone: Any, name: str, size: tuple[Any, ...], load: bool) -> keras.Model:
    """Return the backbone for the square of whole patches that is nearest to `size`."""
    patch_size = backbone.patch_size
    side = patch_size * max(1, round(min(length or 224 for length in size) / patch_size))
    shape = (side, side, 3) if get_channel_axis() == -1 else (3, side, side)
    backbone = type(backbone).from_preset(name, load_weights=load, image_shape=shape)
    # Saving resamples trained position embeddings, so that a loaded model would differ.
    backbone.embeddings.interpolated_position_embeddings.trainable = False
    backbone.embeddings.position_embeddings.trainable = False
    if backbone.use_mask_token:  # Only pre-training uses it.
        backbone.embeddings.mask_token.trainable = False
    return backbone


def _apply_preset(name: str, x: Tensor, num_classes: int, weights: str | None) -> Tensor:
    if weights not in ("imagenet", None):
        raise ValueError(f"A KerasHub preset has its own weights. Received: weights={weights!r}")
    try:
        import keras_hub
    except ImportError as error:
        raise ImportError(
            f"{name} is neither {dinov2.NAME} nor in keras.applications "
            f"({', '.join(APPLICATIONS)}), and a KerasHub preset needs "
            f"keras-selectaugment[kerashub], which keeps Keras below 3.16. ({error})"
        ) from error
    load, size = weights is not None, _get_size(x.shape)
    backbone = keras_hub.models.Backbone.from_preset(name, load_weights=False)
    is_dinov2 = isinstance(backbone, keras_hub.models.DINOV2Backbone)
    if is_dinov2:
        backbone = _load_dinov2_preset(backbone, name, size, load)
    target_size = _get_size(backbone.inputs[0].shape)
    if isinstance(backbone, keras_hub.models.VGGBackbone) and None in target_size:
        target_size = (224, 224)  # Its first hidden layer takes a 7 x 7 feature map.
    if None not in target_size and target_size != size:
        x = layers.Resizing(*target_size)(x)
    if (converter := keras_hub.layers.ImageConverter.from_preset(name)) is None:
        x = _build_transformers_rescaling(name)(x)
    else:
        x = layers.Rescaling(converter.scale or 1.0, converter.offset or 0.0)(x)
    if is_dinov2:  # It has no classifier in KerasHub.
        return _apply_head(backbone({"images": x})[:, 0], num_classes)
    return _load_preset_task(keras_hub, name, num_classes, load)(x)


def _build_transformers_rescaling(name: str) -> keras.Layer:
    """Read the preprocessing of a Transformers model, which KerasHub does not convert."""
    path: str | Path = Path(name, "preprocessor_config.json")
    if name.startswith("hf://"):
        from huggingface_hub import hf_hub_download

        path = hf_hub_download(name.removeprefix("hf://"), "preprocessor_config.json")
    config = json.loads(Path(path).read_bytes())
    mean, std = np.array(config["image_mean"]), np.array(config["image_std"])
    return layers.Rescaling((1 / (255 * std)).tolist(), (-mean / std).tolist())


def pretrained(
    name: str,
    input_shape: Shape = (224, 224, 3),
    num_classes: int = 10,
    weight_decay: float = 0.0,
    weights: str | None = "imagenet",
    resolution: int | None = None,
    feature_blocks: Sequence[int] = (dinov2.BLOCK_COUNT,),
) -> keras.Model:
    """Build a pretrained network of 0-255 pixels with a new last layer. All layers train.

    Args:
        name: "dinov2-small"; a function of `keras.applications`, such as "ResNet50"; or a KerasHub
            preset, such as "hf://timm/resnet18.a1_in1k". A network that takes only certain sizes
            scales its input.
        input_shape: The shape of one image, with three channels or one, which is repeated.
        num_classes: The number of logits.
        weight_decay: The L2 coefficient in the gradient.
        weights: "imagenet" downloads the published weights, and `None` leaves them random. Or a
            path: DINOv2's `model.safetensors`, or an application's weights without the top.
        resolution: For "dinov2-small", the side to which the network scales its input.
        feature_blocks: For "dinov2-small", the blocks that the last layer reads, from 1 to 12.
            They must include 12.
    """
    if resolution and name != dinov2.NAME:
        raise ValueError(f"`resolution` requires name={dinov2.NAME!r}. Received: name={name!r}")
    x = images = keras.Input(tuple(input_shape), name="images")
    channels = images.shape[get_channel_axis()]
    if channels == 1:
        x = layers.concatenate([images] * 3, axis=get_channel_axis())
    elif channels != 3:
        raise ValueError(f"A pretrained network takes 1 or 3 channels. Received: {channels}")
    if name == dinov2.NAME:
        logits = _apply_head(_apply_dinov2(x, weights, resolution, feature_blocks), num_classes)
    elif name in APPLICATIONS:
        logits = _apply_head(_apply_application(name, x, weights), num_classes)
    else:
        logits = _apply_preset(name, x, num_classes, weights)
    return PretrainedClassifier(images, logits, weight_decay)
