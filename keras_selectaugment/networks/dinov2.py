"""DINOv2-small (Oquab et al. 2023, Apache 2.0), a ViT-S/14, built from `keras.layers`."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_selectaugment.augment.pixel_scales import IMAGENET_MEAN, IMAGENET_STD
from keras_selectaugment.rng import Tensor

NAME = "dinov2-small"
REPOSITORY = "facebook/dinov2-small"
REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
PATCH_SIZE, WIDTH, HEAD_COUNT, BLOCK_COUNT = 14, 384, 6, 12
FEATURE_BLOCKS = 6, 9, 12
"""The blocks that the command reads. Earlier ones keep textures, which the last discards."""
_MEAN, _STD = np.array(IMAGENET_MEAN), np.array(IMAGENET_STD)


@keras.saving.register_keras_serializable("keras_selectaugment")
class TokenEmbedding(layers.Layer):
    """Prepends the class token to `(batch, patches, width)` and adds the position embeddings."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        # The first row is the class token plus its position embedding.
        shape = (input_shape[1] + 1, input_shape[2])
        self.embeddings = self.add_weight(shape, "random_normal", name="embeddings")

    def call(self, patches: Tensor) -> Tensor:
        return ops.pad(patches, ((0, 0), (1, 0), (0, 0))) + self.embeddings


@keras.saving.register_keras_serializable("keras_selectaugment")
class TransformerBlock(layers.Layer):
    """A pre-normalization transformer block with LayerScale."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        options = {"dtype": self.dtype_policy}
        self.attention_scale = self.add_weight((WIDTH,), "ones", name="attention_scale")
        self.mlp_scale = self.add_weight((WIDTH,), "ones", name="mlp_scale")
        self.attention_norm = layers.LayerNormalization(epsilon=1e-6, **options)
        self.query = layers.Dense(WIDTH, **options)
        self.key = layers.Dense(WIDTH, **options)
        self.value = layers.Dense(WIDTH, **options)
        self.projection = layers.Dense(WIDTH, **options)
        self.mlp_norm = layers.LayerNormalization(epsilon=1e-6, **options)
        self.expansion = layers.Dense(4 * WIDTH, **options)
        self.contraction = layers.Dense(WIDTH, **options)
        for layer in (self.attention_norm, self.query, self.key, self.value, self.projection):
            layer.build((None, WIDTH))
        self.mlp_norm.build((None, WIDTH))
        self.expansion.build((None, WIDTH))
        self.contraction.build((None, 4 * WIDTH))

    def call(self, tokens: Tensor) -> Tensor:
        token_count, head_width = tokens.shape[1], WIDTH // HEAD_COUNT

        def split_heads(x: Tensor) -> Tensor:
            x = ops.reshape(x, (-1, token_count, HEAD_COUNT, head_width))
            return ops.transpose(x, (0, 2, 1, 3))

        # Dense layers get 2D inputs: that is one matrix product in every runtime.
        x = ops.reshape(tokens, (-1, WIDTH))
        normalized = self.attention_norm(x)
        query = split_heads(self.query(normalized) / math.sqrt(head_width))
        key, value = split_heads(self.key(normalized)), split_heads(self.value(normalized))
        attention = ops.softmax(ops.matmul(query, ops.transpose(key, (0, 1, 3, 2))))
        attended = ops.transpose(ops.matmul(attention, value), (0, 2, 1, 3))
        x = x + self.attention_scale * self.projection(ops.reshape(attended, (-1, WIDTH)))
        hidden = ops.gelu(self.expansion(self.mlp_norm(x)), approximate=False)
        x = x + self.mlp_scale * self.contraction(hidden)
        return ops.reshape(x, (-1, token_count, WIDTH))

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return input_shape


def download_weights() -> Path:
    """Return the path of the published weights (88 MB), which are downloaded once and cached."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(REPOSITORY, "model.safetensors", revision=REVISION))
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise ConnectionError(
            f"The weights of {REPOSITORY} are not cached and cannot be downloaded. Connect to the "
            "internet, or train from scratch with --network small-cnn."
        ) from error


def _compute_bicubic_matrix(source_size: int, target_size: int) -> np.ndarray:
    """Return PyTorch's bicubic resampling (a = -0.75, no antialiasing) as `(target, source)`."""
    centers = (np.arange(target_size) + 0.5) * source_size / target_size - 0.5
    taps = np.floor(centers)[:, None] + np.arange(-1, 3)
    distance = np.abs(taps - centers[:, None])
    near = (1.25 * distance - 2.25) * distance**2 + 1
    far = -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    one_hot = np.eye(source_size)[taps.clip(0, source_size - 1).astype(int)]
    return np.einsum("tk,tks->ts", np.where(distance <= 1, near, far), one_hot)


def _load_weights(backbone: keras.Model, path: str | Path, grid: tuple[int, int]) -> None:
    """Load a checkpoint in the layout of Transformers, for a `grid` of patches."""
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    def assign(layer: keras.Layer, name: str) -> None:
        weight = tensors[f"{name}.weight"]
        kernel = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
        layer.set_weights([kernel, tensors[f"{name}.bias"]])

    try:
        tensors = load_file(Path(path).expanduser())
        assign(backbone.get_layer("patches"), "embeddings.patch_embeddings.projection")
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not the model.safetensors of {REPOSITORY}: {error}") from error
    positions = tensors["embeddings.position_embeddings"][0]
    side = math.isqrt(len(positions) - 1)
    vertical, horizontal = (_compute_bicubic_matrix(side, size) for size in grid)
    resampled = horizontal @ np.tensordot(vertical, positions[1:].reshape(side, side, WIDTH), 1)
    class_token = tensors["embeddings.cls_token"][0] + positions[:1]
    backbone.get_layer("tokens").set_weights([np.vstack([class_token, *resampled])])
    for index in range(BLOCK_COUNT):
        block, prefix = backbone.get_layer(f"block_{index}"), f"encoder.layer.{index}"
        block.attention_scale.assign(tensors[f"{prefix}.layer_scale1.lambda1"])
        block.mlp_scale.assign(tensors[f"{prefix}.layer_scale2.lambda1"])
        assign(block.attention_norm, f"{prefix}.norm1")
        for name in ("query", "key", "value"):
            assign(getattr(block, name), f"{prefix}.attention.attention.{name}")
        assign(block.projection, f"{prefix}.attention.output.dense")
        assign(block.mlp_norm, f"{prefix}.norm2")
        assign(block.expansion, f"{prefix}.mlp.fc1")
        assign(block.contraction, f"{prefix}.mlp.fc2")
    assign(backbone.get_layer("norm"), "layernorm")


def build_backbone(
    input_shape: Any,
    weights: str | Path | None,
    resolution: int | None = None,
    feature_blocks: Sequence[int] = (BLOCK_COUNT,),
) -> keras.Model:
    """Return a model from pixels in 0-255 to the class token and mean patch of `feature_blocks`.

    `input_shape` is `(H, W, C)`, and `weights` is a `model.safetensors` or None for random ones.
    The input is scaled so that `sqrt(H * W)` is about `resolution`, and always to whole patches.
    """
    height, width, channels = input_shape
    if channels not in (1, 3):
        raise ValueError(f"DINOv2 takes 1 or 3 channels. Received: input_shape={input_shape}")
    scale = resolution / math.sqrt(height * width) if resolution else 1
    rows, columns = (max(1, round(scale * side / PATCH_SIZE)) for side in (height, width))
    size, layout = (rows * PATCH_SIZE, columns * PATCH_SIZE), {"data_format": "channels_last"}

    x = images = keras.Input(tuple(input_shape), name="images")
    if size != (height, width):
        x = layers.Resizing(*size, **layout)(x)
    if channels == 1:
        x = layers.concatenate([x] * 3)
    x = layers.Normalization(mean=(255 * _MEAN).tolist(), variance=((255 * _STD) ** 2).tolist())(x)
    x = layers.Conv2D(WIDTH, PATCH_SIZE, PATCH_SIZE, name="patches", **layout)(x)
    x = TokenEmbedding(name="tokens")(layers.Reshape((rows * columns, WIDTH))(x))
    norm, features = layers.LayerNormalization(epsilon=1e-6, name="norm"), []
    for index in range(BLOCK_COUNT):
        x = TransformerBlock(name=f"block_{index}")(x)
        if index + 1 in feature_blocks:
            tokens = norm(x)
            features += [tokens[:, 0], ops.mean(tokens[:, 1:], axis=1)]
    backbone = keras.Model(images, layers.concatenate(features), name="dinov2_small")
    if weights is not None:
        _load_weights(backbone, weights, (rows, columns))
    return backbone


def freeze_blocks(classifier: keras.Model, trained_blocks: int) -> None:
    """Freeze all of the backbone in `classifier` that precedes its last `trained_blocks` blocks."""
    backbone = classifier.get_layer("dinov2_small")
    names = [f"block_{index}" for index in range(BLOCK_COUNT - trained_blocks)]
    for name in ["patches", "tokens", *names] if names else []:
        backbone.get_layer(name).trainable = False


def compute_features(
    batches: Iterable[np.ndarray],
    resolution: int | None = None,
    feature_blocks: Sequence[int] = (BLOCK_COUNT,),
) -> np.ndarray:
    """Return float32 outputs of `build_backbone` for uint8 batches of one image shape."""
    backbone, features = None, []
    for batch in batches:
        if backbone is None:
            weights = download_weights()
            backbone = build_backbone(batch.shape[1:], weights, resolution, feature_blocks)
        features.append(backbone.predict_on_batch(batch.astype("float32")))
    return np.concatenate(features, dtype="float32")
